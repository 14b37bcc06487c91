"""The forms in which `loss_fn` returns a loss or a metric, and their conversion to rows.

Each *output* is an array with a leading axis of rows, a scalar, a `Weighted` or a
`DatasetMetric`. All but the last become one value per row. If the rows do not count equally,
as under a padding mask, each also has a *count*, by which its value is weighted.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreg._core import (
    NON_NEGATIVE,
    STATIC,
    PyTreeDataclass,
    as_array,
    check_function,
    upcast_to_float32,
)

type Metrics = dict[str, jax.Array]
"""A value for the loss and for each metric, by name."""


class Weighted(PyTreeDataclass):
    """A loss or a metric whose entries have weights, such as a padding mask.

    Return it from the `loss_fn` of `fit` or `tune`. A step minimizes the weighted mean of its
    batch, and a reported value is the weighted mean over all batches. An entry of weight 0 in
    the loss is also ignored in each metric of the same shape.

    Args:
        values: An array whose first axis is the batch. Or a scalar, the mean of the batch.
        weights: Booleans or non-negative numbers, with the shape of `values` or of its leading
            axes. An entry of weight 0 is ignored.

    Examples:
        >>> loss_fn = lambda w, x, key: jaxreg.Weighted((w - x) ** 2, x != 0)
        >>> x = np.array([[1.0, 0, 0], [1, 1, 5]])
        >>> run = jaxreg.fit(loss_fn, 0.0, optax.sgd(0.5), x, key=jax.random.key(0), epochs=1)
        >>> float(run.params)
        2.0
    """

    values: ArrayLike
    weights: ArrayLike


class DatasetMetric(PyTreeDataclass):
    """A metric of the whole validation set that is not a mean over rows, such as AUC or F1.

    Return it among the metrics of `loss_fn`. `fit` and `tune` collect `arrays` over all
    validation batches, and call `function` once on the host. If the rows have weights, it also
    receives them as `sample_weight=`. If the loss is `Weighted` with one value per row, the
    rows of weight 0 are removed.

    Args:
        function: Maps NumPy arrays to a number, as the functions of `sklearn.metrics` do.
        arrays: The arguments of `function` for one batch, each with one row per example.
        mask: Booleans with the leading axes of each array, such as `(batch, time)`. Those axes
            are then flattened into one, without the entries where `mask` is false.

    Examples:
        >>> from sklearn.metrics import roc_auc_score
        >>> def loss_fn(w, batch, key):
        ...     x, y = batch
        ...     losses = optax.sigmoid_binary_cross_entropy(w * x, y)
        ...     return losses, {"auc": jaxreg.DatasetMetric(roc_auc_score, y, w * x)}
        >>> data = np.array([-2.0, -1, 1, 2]), np.array([0, 1, 0, 1])
        >>> run = jaxreg.fit(loss_fn, 0.0, optax.sgd(1), data, validation=data, batch_size=2,
        ...                  has_aux=True, key=jax.random.key(0), epochs=1, shuffle=False)
        >>> run.history["validation_auc"].tolist()
        [0.75]
    """

    function: Callable[..., Any] = dataclasses.field(metadata=STATIC)
    arrays: tuple[ArrayLike, ...]
    mask: ArrayLike | None

    def __init__(
        self, function: Callable[..., Any], *arrays: ArrayLike, mask: ArrayLike | None = None
    ) -> None:
        check_function("DatasetMetric", "its first argument", function)
        if not arrays:
            raise TypeError("DatasetMetric needs the arrays to pass to its function.")
        vars(self).update(function=function, arrays=arrays, mask=mask)


type Output = jax.Array | Weighted | DatasetMetric


class Predictions(NamedTuple):
    """The `arrays` of a `DatasetMetric`, and the `mask` of their leading axes, if any."""

    arrays: tuple[jax.Array, ...]
    mask: jax.Array | None


class RowOutputs(NamedTuple):
    """The outputs of one batch by name, each with a leading axis of rows."""

    values: Metrics
    counts: Metrics
    predictions: dict[str, Predictions]


@dataclasses.dataclass(frozen=True)
class OutputLayout:
    """The names and the forms of the outputs, which must be equal for all batches.

    Attributes:
        averaged: The outputs that are averaged over the rows, including "loss".
        counted: Those of them that have counts.
        scalars: Those of them that `loss_fn` has already averaged over its batch.
        dataset_metrics: The name and the function of each `DatasetMetric`.
    """

    averaged: tuple[str, ...] = ()
    counted: tuple[str, ...] = ()
    scalars: tuple[str, ...] = ()
    dataset_metrics: tuple[tuple[str, Callable[..., Any]], ...] = ()

    @classmethod
    def from_outputs(cls, outputs: Mapping[str, Output]) -> "OutputLayout":
        items = sorted(outputs.items())
        averaged = {k: x for k, x in items if not isinstance(x, DatasetMetric)}
        scalars = tuple(k for k, x in averaged.items() if not get_values(x).ndim)
        counted = (k for k, x in averaged.items() if k in scalars or isinstance(x, Weighted))
        functions = ((k, x.function) for k, x in items if isinstance(x, DatasetMetric))
        return cls(tuple(averaged), tuple(counted), scalars, tuple(functions))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(sorted((*self.averaged, *dict(self.dataset_metrics))))

    def describe_form(self, name: str) -> str:
        if name not in self.averaged:
            return "a DatasetMetric" if name in self.names else "missing"
        if name in self.scalars:
            return "a scalar"
        return "Weighted" if name in self.counted else "an array"

    def check_outputs(self, outputs: Mapping[str, Output]) -> None:
        """Raise if one of `names` has another form in `outputs`."""
        actual = OutputLayout.from_outputs(outputs)
        for name in self.names:
            if (new := actual.describe_form(name)) != (old := self.describe_form(name)):
                raise TypeError(
                    f"The {name} from loss_fn is {old} in one call and {new} in another. It "
                    "must have one form for all batches, in training and in evaluation."
                )


def get_values(output: Output) -> jax.Array:
    """Return the values of a validated `output` that is not a `DatasetMetric`."""
    return output.values if isinstance(output, Weighted) else output  # type: ignore[return-value]


def validate_outputs(loss: object, metrics: object, row_count: int) -> dict[str, Output]:
    """Return all outputs by name, as JAX arrays, with the weights broadcast to their values."""
    metrics = metrics if isinstance(metrics, Mapping) else {"metric": metrics}
    if "loss" in metrics:
        raise ValueError("The metric name 'loss' is reserved. Rename it in loss_fn.")
    if isinstance(loss, DatasetMetric):
        raise TypeError("The loss cannot be a DatasetMetric. Return it among the metrics.")
    outputs = {
        k: _validate_output(k, x, row_count) for k, x in {"loss": loss, **metrics}.items()
    }
    if isinstance(loss := outputs["loss"], Weighted) and (shape := get_values(loss).shape):
        for name, x in outputs.items():
            if isinstance(x, jax.Array) and x.shape == shape:
                outputs[name] = Weighted(x, _compute_mask(loss))
    return outputs


def _compute_mask(output: Weighted) -> jax.Array:
    """Return 1 where `output` has a weight, and 0 for padding. Class weights thus drop out."""
    return jnp.not_equal(output.weights, 0).astype(float)


def _validate_output(name: str, output: object, row_count: int) -> Output:
    label = f"The {name} from loss_fn"

    def convert_rows(x: object, allows_scalar: bool) -> jax.Array:
        array = as_array(label, x)
        if array.shape[:1] != (row_count,) and (array.ndim or not allows_scalar):
            raise ValueError(
                f"{label} must have one row per example, shape ({row_count}, ...), got shape "
                f"{array.shape}. Keep the batch as its first axis."
            )
        return array

    if isinstance(output, DatasetMetric):
        arrays = tuple(convert_rows(x, False) for x in output.arrays)
        mask = None if output.mask is None else convert_rows(output.mask, False) != 0
        if mask is not None and any(x.shape[: mask.ndim] != mask.shape for x in arrays):
            raise ValueError(
                f"{label} has a mask of shape {mask.shape}, which must be the leading axes of "
                f"its arrays, {[x.shape for x in arrays]}."
            )
        return output._replace(arrays=arrays, mask=mask)
    if not isinstance(output, Weighted):
        return convert_rows(output, True)
    values = convert_rows(output.values, True)
    weights = as_array(f"The weights of the {name}", output.weights)
    pairs = zip(weights.shape, values.shape, strict=False)
    if weights.ndim > values.ndim or any(a not in (1, b) for a, b in pairs):
        raise ValueError(
            f"{label} has shape {values.shape}, but its weights have shape {weights.shape}. "
            "They must have its shape, or that of its leading axes."
        )
    weights = jnp.expand_dims(weights.astype(float), range(weights.ndim, values.ndim))
    weights = NON_NEGATIVE.replace_invalid_with_nan(weights)
    return Weighted(values, jnp.broadcast_to(weights, values.shape))


def convert_to_rows(outputs: Mapping[str, Output], row_count: int) -> RowOutputs:
    """Reduce validated `outputs` to one value per row. Each scalar must be `Weighted`."""
    rows, loss = RowOutputs({}, {}, {}), outputs["loss"]
    for name, output in outputs.items():
        if isinstance(output, DatasetMetric):
            mask = None if output.mask is None else jnp.asarray(output.mask)
            if mask is None and isinstance(loss, Weighted) and get_values(loss).ndim == 1:
                mask = _compute_mask(loss)
            rows.predictions[name] = Predictions(tuple(map(jnp.asarray, output.arrays)), mask)
            continue
        values = get_values(output)
        axes = tuple(range(1, values.ndim))
        if not isinstance(output, Weighted):
            rows.values[name] = values.mean(axes, float) if axes else values
        elif not values.ndim:
            rows.values[name] = jnp.full(row_count, values)
            rows.counts[name] = jnp.full(row_count, output.weights / row_count)
        else:
            weights = jnp.asarray(output.weights)
            sums = jnp.sum(
                weights * jnp.where(weights == 0, 0, upcast_to_float32(values)), axes
            )
            rows.counts[name] = counts = weights.sum(axes)
            rows.values[name] = sums / jnp.where(counts == 0, 1, counts)
    return rows
