"""The standardized design matrix, which the solver uses without materializing it.

The solver always works on columns of mean 0 and scale 1, whatever `standardize` is. `beta`
denotes the coefficients of those columns, and `coef = inverse_scale * beta` those of X. Both
have shape (columns, outputs). `indices` selects columns, and None selects all of them.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from jaxreg.linear._families import GAUSSIAN
from jaxreg.linear._problem import SolverData
from jaxreg.linear._tables._device import ColumnIndices
from jaxreg.linear._tables._scales import get_min_scale


@dataclasses.dataclass(frozen=True)
class StandardizedDesign:
    """The matrix `(data.x - mean) * inverse_scale`.

    Attributes:
        weights: The row weights, of shape (rows, 1). They sum to 1.
        mean: Each column's mean, or 0 without an intercept.
        scale: Each column's root mean square about `mean`. It is 0 for a constant column, and
            NaN outside the supported range. Without `standardize`, a scale below that range is
            raised to `get_min_scale` instead.
        inverse_scale: `1 / scale`, or 0 for a constant column.
        gram: The weighted Gram matrix of all columns, if it is precomputed.
    """

    data: SolverData
    weights: jax.Array
    mean: jax.Array
    scale: jax.Array
    inverse_scale: jax.Array
    gram: jax.Array | None = None

    @classmethod
    def from_data(cls, data: SolverData, precompute_gram: bool) -> Self:
        """Standardize `data`. `precompute_gram` applies only to the Gaussian family."""
        weights = jnp.where(data.weights >= 0, data.weights, jnp.nan) / jnp.sum(data.weights)
        gram = None
        if precompute_gram and data.family == GAUSSIAN:
            mean = jnp.zeros_like(data.x_origin)
            if data.intercept:
                mean = data.x.multiply_transposed(weights[:, None])[:, 0]
            raw_scale, gram = data.x.compute_correlations(weights, mean)
        else:
            mean, raw_scale = data.x.compute_moments(weights, data.intercept)
        # A column is constant if centering leaves no more than the rounding error of its mean.
        rounding_error = max(100 * jnp.finfo(mean.dtype).eps.item(), 1e-6) * jnp.abs(mean)
        is_constant, min_scale = raw_scale <= rounding_error, get_min_scale(data.standardize)
        scale = jnp.maximum(raw_scale, min_scale)
        is_unsupported = (scale > 1 / min_scale) | (data.standardize & (scale == min_scale))
        scale = jnp.where(is_constant, 0, jnp.where(is_unsupported, jnp.nan, scale))
        inverse_scale = jnp.where(scale == 0, 0, 1 / scale)
        if gram is not None:
            ratio = raw_scale * inverse_scale
            gram = gram * ratio[None] * ratio[:, None]
        return cls(data, weights[:, None], mean, scale, inverse_scale, gram)

    def select_columns(self, indices: ColumnIndices) -> "StandardizedDesign":
        if indices is None:
            return self
        data = dataclasses.replace(self.data, x=self.data.x.select_columns(indices))
        moments = (x[indices] for x in (self.mean, self.scale, self.inverse_scale))
        return StandardizedDesign(data, self.weights, *moments)

    def compute_gram(
        self, indices: ColumnIndices, weights: jax.Array, center: jax.Array
    ) -> jax.Array:
        """Return the Gram matrix of the columns `indices` minus `center`, under `weights`."""
        mean, scale = take_rows(self.mean, indices), take_rows(self.scale, indices)
        center, factors = mean + scale * center.ravel(), take_rows(self.inverse_scale, indices)
        return self.data.x.compute_gram(indices, weights[:, 0], center, factors)

    def compute_predictor(self, beta: jax.Array, intercept: jax.Array) -> jax.Array:
        """Return the linear predictor `matrix @ beta + intercept + offset`."""
        coef = self.inverse_scale[:, None] * beta
        product = self.data.x.multiply(coef) - (self.mean @ coef)[None]
        return self.data.add_offset(product + intercept[None])

    def multiply_transposed(self, values: jax.Array) -> jax.Array:
        """Return `matrix.T @ values`, for `values` of shape (rows, outputs)."""
        shift = self.mean[:, None] * values.sum(0, keepdims=True)
        return self.inverse_scale[:, None] * (self.data.x.multiply_transposed(values) - shift)

    def apply_weights(self, values: jax.Array) -> jax.Array:
        """Return `weights * values`, with 0 in each row of weight 0, even if it overflowed."""
        return jnp.where(self.weights == 0, 0, self.weights * values)

    def compute_loss(self, eta: jax.Array) -> jax.Array:
        """Return the weighted mean loss at the linear predictor `eta`."""
        losses, weights = self.data.family.compute_loss(eta, self.data.y), self.weights[:, 0]
        return jnp.sum(jnp.where(weights == 0, 0, weights * losses))

    def compute_row_gradients(self, eta: jax.Array) -> jax.Array:
        """Return the gradient of `compute_loss` with respect to `eta`."""
        return self.apply_weights(self.data.family.compute_gradient(eta, self.data.y))


def take_rows(x: jax.Array, indices: ColumnIndices) -> jax.Array:
    """Return `x[indices]`, or `x` if `indices` is None or `x` broadcasts over the rows."""
    return x if indices is None or x.ndim == 0 or len(x) == 1 else x[indices]
