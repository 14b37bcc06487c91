"""`Model`, the result of a fit: its predictions and its printed table.

A `Path` holds one `Model` whose arrays have a leading axis for the strengths.
"""

import dataclasses
import functools
from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxreg._core import (
    STATIC,
    check_same_rows,
    format_table,
    get_column_names,
    is_traced,
    select_columns,
)
from jaxreg.linear._families import get_family
from jaxreg.linear._inputs import Classes, validate_offset
from jaxreg.linear._tables._conversion import (
    Array,
    MatrixLike,
    as_matrix,
    check_finite,
    fetch_if_concrete,
    is_on_host,
    is_sparse,
    shift_and_pad,
)
from jaxreg.linear._tables._host import DenseMatrix
from jaxreg.linear._tables._origin import Origin
from jaxreg.linear._tables._padding import round_up_rows
from jaxreg.solvers import SolverOutcome

_MAX_TABLE_ROWS = 40
_UNSTACKED_FIELDS = "_origin", "family", "feature_names", "classes"


@functools.partial(jax.jit, static_argnums=0)
def _compute_mean(family: str, eta: Array) -> jax.Array:
    return get_family(family).compute_mean(jnp.asarray(eta))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Model(SolverOutcome):
    """A fitted linear model, as `fit` returns it. It is a pytree, and prints as a table.

    Attributes:
        value: The mean loss plus the penalty.
        status: A `Status`, as an integer array.
        residual: The relative violation of the optimality conditions.
        steps: The number of inner iterations.
        coef: The coefficients on the scale of X, of shape (features,) or (features, classes).
        intercept: A scalar, or an array of shape (classes,).
        family: The name of the family, such as `"gaussian"`.
        feature_names: The column names of X, or None if it had none.
        classes: The labels in y of class 0, 1 and so on, or None if they are those indices.

    Examples:
        >>> model = jaxreg.linear.fit([[0], [2]], [10, 14], jaxreg.L1(1.0))
        >>> model.selected, round(float(model.coef[0]), 3), bool(model.converged)
        (['x0'], 1.0, True)
    """

    coef: jax.Array
    intercept: jax.Array
    # The predictor is (X − _origin) @ coef + _level, which is accurate for large offsets in X.
    _origin: Origin
    _level: jax.Array
    _spread: jax.Array | None  # The column scales, with `standardize=True`.
    family: str = dataclasses.field(metadata=STATIC)
    feature_names: tuple[str, ...] | None = dataclasses.field(metadata=STATIC)
    classes: Classes = dataclasses.field(metadata=STATIC)

    @property
    def _names(self) -> tuple[str, ...]:
        return self.feature_names or tuple(f"x{j}" for j in range(len(self._origin.coarse)))

    @property
    def _is_selected(self) -> np.ndarray:
        """Whether each feature has a non-zero coefficient, after any axis of strengths."""
        is_nonzero = np.asarray(self.coef) != 0
        return is_nonzero.any(-1) if self.family == "multinomial" else is_nonzero

    @property
    def selected(self) -> list[str]:
        """The names of the features with a non-zero coefficient: `x0`, `x1`, … for an array."""
        if np.ndim(self.status):
            raise AttributeError("A path has a selection per strength. Use path[i].selected.")
        return np.array(self._names, object)[self._is_selected].tolist()

    def predict(self, X: MatrixLike, offset: ArrayLike | None = None) -> jax.Array:
        """Predict the mean response: a value, a probability or a rate.

        Args:
            X: The features, of shape (rows, features). A data frame's columns are matched by
                name.
            offset: The offset of these rows, as for `fit`. It defaults to 0, for which a
                Poisson model gives the rate per unit of exposure.

        Returns:
            An array of shape (rows,). The binomial family gives the probability of class 1,
            and the multinomial family that of each class, of shape (rows, classes). A path
            adds a leading axis for its strengths.

        Examples:
            >>> model = jaxreg.linear.fit([[0], [2]], [10, 14], jaxreg.L1(1.0))
            >>> [round(y, 3) for y in model.predict([[1], [3]]).tolist()]
            [12.0, 14.0]
        """
        eta = self._compute_predictor(X, offset)
        if isinstance(eta, jax.Array):
            means = _compute_mean(self.family, eta)
            return means if self.family == "multinomial" else means[..., 0]
        # Pad the rows to a bucket, so that a similar row count compiles nothing.
        *path_shape, row_count, output_count = eta.shape
        padded = shift_and_pad(eta, 0, (*path_shape, round_up_rows(row_count), output_count))
        means = fetch_if_concrete(_compute_mean(self.family, padded))
        return jax.device_put(means[..., :row_count, slice(None) if output_count > 1 else 0])

    def _validate_features(self, X: MatrixLike) -> Any:
        """Return `as_matrix(X)`, with a frame's columns in the order of `feature_names`."""
        names = get_column_names(X)
        if names and self.feature_names and names != self.feature_names:
            indices, counts = {name: index for index, name in enumerate(names)}, Counter(names)
            for name, fitted_count in Counter(self.feature_names).items():
                if counts[name] != 1 or fitted_count != 1:
                    raise ValueError(f"X has no column {name!r}, or several of that name.")
            X = select_columns(X, [indices[name] for name in self.feature_names])
        x, feature_count = as_matrix(X), len(self._origin.coarse)
        if x.ndim != 2 or x.shape[1] != feature_count:
            raise ValueError(f"X must have shape (rows, {feature_count}), got {x.shape}.")
        if is_sparse(x):
            check_finite("X", x)
            if is_traced(self.coef):
                raise TypeError("predict accepts a sparse X only if the model is not traced.")
        return x

    def _compute_predictor(self, X: MatrixLike, offset: ArrayLike | None = None) -> Array:
        """Return the linear predictor, of shape (rows, outputs) after any axis of strengths.

        NumPy computes it if `X` is on the host and the model is not traced.
        """
        check_same_rows({"X": X, "offset": offset})
        x = self._validate_features(X)
        uses_numpy = is_sparse(x) or (is_on_host(x) and not is_traced(self.coef) and x.size)
        coef, level = (np.asarray(a) if uses_numpy else a for a in (self.coef, self._level))
        if self.family != "multinomial":
            coef, level = coef[..., None], level[..., None]
        if uses_numpy:
            # One product serves all strengths and outputs.
            flat_coef = np.asarray(coef).swapaxes(0, -2).reshape(x.shape[1], -1)
            origin = np.asarray(self._origin.to_array())
            if is_sparse(x):
                eta = x @ flat_coef.astype(float) - origin.astype(float) @ flat_coef
            else:
                eta = DenseMatrix(np.asarray(x), origin).multiply(flat_coef)
            eta = eta.reshape(-1, *level.shape).swapaxes(0, -2)
        else:
            x = self._origin.subtract_from(x)
            sharding, out_sharding = jax.typeof(x).sharding, None
            if sharding.mesh.explicit_axes:
                # A product over sharded columns has no default sharding.
                spec = jax.P(*[None] * (coef.ndim - 2), sharding.spec[0], None)
                out_sharding = (sharding if is_traced(x) else x.sharding).update(spec=spec)
            eta = jnp.einsum(
                "rp,...pk->...rk", x, coef, precision="highest", out_sharding=out_sharding
            )
        eta = eta + level[..., None, :]
        if offset is None:
            return eta
        offsets = validate_offset(offset, eta.shape[-2:], self.classes)
        return eta + offsets[(None,) * (eta.ndim - 2)]

    def __repr__(self) -> str:
        if is_traced(self.coef) or np.ndim(self.status):
            return f"Model(family={self.family!r}, coef={self.coef!r})"
        names, selected = self._names, np.flatnonzero(self._is_selected)
        coef = np.asarray(self.coef).reshape(count := len(names), -1)
        shown = range(count) if count <= _MAX_TABLE_ROWS else selected[:_MAX_TABLE_ROWS]
        rows = [("(intercept)", np.ravel(self.intercept))]
        rows += [(names[j], coef[j]) for j in shown]
        if coef.shape[1] > 1:
            labels = self.classes or [f"class {k}" for k in range(coef.shape[1])]
        else:
            labels = [f"coef for {self.classes[-1]}" if self.classes else "coef"]
        cells = [(name, *(f"{x: .6g}" for x in values)) for name, values in rows]
        footer = f"\n({count - len(shown)} more in .coef)" if len(shown) < count else ""
        title = f"{self.family} model with {len(selected)} of {count} features: {self.message}"
        return f"{title}\n{format_table(['feature', *map(str, labels)], cells)}{footer}"

    def _select_fit(self, index: int) -> "Model":
        """Return the model at strength `index` of a path."""
        stacked = {name: x for name, x in vars(self).items() if name not in _UNSTACKED_FIELDS}
        arrays = jax.tree.map(lambda x: fetch_if_concrete(x)[index], stacked)
        return dataclasses.replace(self, **jax.device_put(arrays))

    def _format_columns(self) -> dict[str, list[str]]:
        """Return the columns that a path prints after its strengths."""
        names, is_selected = np.array(self._names, object), self._is_selected
        entering = (names[x] for x in np.diff(is_selected.astype(int), axis=0, prepend=0) > 0)
        return {
            "features": [str(count) for count in is_selected.sum(1)],
            **super()._format_columns(),
            "entering": [", ".join(x[:4]) + ", ..." * (len(x) > 4) for x in entering],
        }
