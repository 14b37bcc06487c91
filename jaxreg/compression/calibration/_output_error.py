"""`pruning_error`: the relative error of a compressed model, for each layer and in total."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import (
    Partition,
    PyTree,
    describe_path_difference,
    format_table,
    upcast_to_float32,
)
from jaxreg.compression.calibration._batches import trace_batches
from jaxreg.compression.calibration._layers import Layer, ParameterStore, find_layers
from jaxreg.graph import ApplyFn, TracedModel, Values, evaluate_ops, select_ops


class LayerError(NamedTuple):
    """A layer's fraction of `zeros`, and the relative `error` of its output."""

    zeros: float
    error: float


@dataclasses.dataclass(frozen=True, repr=False)
class PruningError:
    """The result of `pruning_error`. It prints as a table."""

    layers: dict[str, LayerError]
    output: float | None

    def __repr__(self) -> str:
        rows = [(name, f"{x.zeros:.1%}", f"{x.error:.1%}") for name, x in self.layers.items()]
        table = format_table(("layer", "zeros", "error"), rows)
        output = "no float output to compare" if self.output is None else f"{self.output:.1%}"
        return f"{table}\nerror of the output: {output}"


def pruning_error(
    apply_fn: ApplyFn,
    params: PyTree,
    pruned: PyTree,
    batches: Iterable[PyTree],
    *,
    mask: Callable[..., PyTree] | None = None,
) -> PruningError:
    """Compare a pruned model with the dense one, on rows that `prune` has not seen.

    An error is the root mean square of the difference, divided by the standard deviation of the
    dense values. A layer's error is measured after its bias and any residual sum, over the
    outputs that it still has. It includes the error from earlier layers.

    Args:
        apply_fn: The model, as for `prune`.
        params: The dense parameters.
        pruned: The parameters from `prune` or `sparsify`.
        batches: Held-out inputs, as for `prune`.
        mask: Maps one batch's inputs to a mask that is false for padding, as for `prune`.

    Returns:
        A result that prints as a table. Its `output` is the error of the model's float outputs,
        and its `layers` maps each layer's name to its fraction of `zeros` and its `error`.

    Examples:
        >>> w, x = jnp.array([[4.0], [3.0]]), np.array([[1.0, 0], [-1, 0], [0, 1], [0, -1]])
        >>> pruning_error(lambda w, x: x @ w, w, w.at[1].set(0), [x])
        layer    zeros  error
        (array)  50.0%  60.0%
        error of the output: 60.0%
    """
    partitions = Partition.from_tree(params), Partition.from_tree(pruned)
    shapes = [list(map(np.shape, jax.tree.leaves(x))) for x in partitions]
    if (difference := describe_path_difference(params, pruned)) or shapes[0] != shapes[1]:
        raise ValueError(
            "params and pruned must have the same structure and shapes, but "
            f"{difference or 'their shapes differ'}. Compare them before you call compact."
        )
    traced_batches = trace_batches("pruning_error", apply_fn, partitions[0], batches, mask)
    stores = [ParameterStore(traced_batches[0].model, x) for x in partitions]
    layers, _ = find_layers(traced_batches[0].model)
    get_comparison = functools.cache(lambda model: _compile_comparison(model, layers, stores))
    totals: PyTree = None
    for batch in traced_batches:
        masks = [batch.compute_row_mask(x.index) for x in layers]
        masks += map(batch.compute_output_mask, batch.model.float_outputs)
        moments = get_comparison(batch.model)(batch.inputs, masks)
        sums = [
            (n, n * mean, scatter + n * mean**2, error)
            for n, mean, scatter, error in jax.tree.map(np.float64, moments)
        ]
        totals = sums if totals is None else jax.tree.map(np.add, totals, sums)

    scatters = [second - first**2 / count for count, first, second, _ in totals]
    errors, by_layer = [error for *_, error in totals], {}
    for layer, error, scatter in zip(layers, errors, scatters, strict=False):
        kernel = np.asarray(stores[1].get_kernel(layer))
        is_live = kernel.any(1) | (not kernel.any())
        relative_error = _compute_relative_error(error[is_live].sum(), scatter[is_live].sum())
        by_layer[layer.name] = LayerError(float(np.mean(kernel == 0)), relative_error)
    error, scatter = (sum(x.sum() for x in sums[len(layers) :]) for sums in (errors, scatters))
    output = _compute_relative_error(error, scatter) if len(totals) > len(layers) else None
    return PruningError(by_layer, output)


def _compile_comparison(
    model: TracedModel, layers: list[Layer], stores: list[ParameterStore]
) -> Callable[..., PyTree]:
    """Return a function from inputs and masks to the moments of each layer and model output."""
    graph, outputs = model.graph, model.float_outputs
    layers = [Layer(model, x.index) for x in layers]
    ops, sources = select_ops(graph, [*outputs, *(x.output for x in layers)], graph.inputs)

    def compute_outputs(values: Values) -> list[jax.Array]:
        """Return the output of each layer and of the model, as (groups, rows, columns)."""
        values = evaluate_ops(graph, ops, values)
        arrays = (upcast_to_float32(values[x]) for x in outputs)
        reshaped = [x.reshape(1, -1, x.shape[-1] if x.ndim > 1 else 1) for x in arrays]
        return [x.reshape_output(values[x.output]) for x in layers] + reshaped

    @jax.jit
    def compare(loaded: list[Values], inputs: Values, masks: list[jax.Array | None]) -> PyTree:
        dense, pruned = (compute_outputs(x | inputs) for x in loaded)
        return list(map(_compute_moments, dense, pruned, masks))

    return functools.partial(compare, [x.load_values(model, sources) for x in stores])


def _compute_moments(dense: jax.Array, pruned: jax.Array, mask: jax.Array | None) -> PyTree:
    """Return the row count, and each column's mean, squared deviation and squared error."""
    mask = (jnp.ones(dense.shape[1], bool) if mask is None else mask).reshape(1, -1, 1)
    dense, pruned = (x.reshape(len(x), mask.size, -1) for x in (dense, pruned))
    mean = jnp.sum(dense, 1, where=mask) / jnp.maximum(mask.sum(dtype=dense.dtype), 1)
    scatter, error = (jnp.sum((dense - x) ** 2, 1, where=mask) for x in (mean[:, None], pruned))
    return mask.sum(), mean, scatter, error


def _compute_relative_error(squared_error: float, scatter: float) -> float:
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.sqrt(np.float64(squared_error) / scatter))
