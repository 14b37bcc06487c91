"""Products with a feature matrix that is an operand of the compiled solver.

Coefficients have shape (columns, outputs), and per-row values have shape (rows, outputs). Row
weights sum to 1. The *Gram matrix* of a matrix A is Aᵀ · diag(weights) · A.
"""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxreg._core import call_with_full_precision
from jaxreg.linear._tables._scales import get_min_scale

type ArrayPair = tuple[jax.Array, jax.Array]
# The indices of some columns, or None for all of them.
type ColumnIndices = jax.Array | None

# The row count of a `DeviceMatrix` must be a multiple of this.
SUM_BLOCK_ROWS = 32
_CHUNK_SIZE = 2**16
_MIN_COLUMNS_TO_MIRROR = 200


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeviceMatrix:
    """A padded copy `x` of X minus its origin. `CallbackMatrix` has the same methods."""

    x: jax.Array

    is_sparse: ClassVar[bool] = False

    def multiply(self, coef: jax.Array) -> jax.Array:
        """Return `x @ coef`."""
        return call_with_full_precision(jnp.matmul, self.x, coef)

    def multiply_transposed(self, values: jax.Array) -> jax.Array:
        """Return `x.T @ values`."""
        return _sum_weighted_rows(self.x, values).T

    def select_columns(self, indices: jax.Array) -> "DeviceMatrix":
        return DeviceMatrix(_take_columns(self.x, indices))

    def compute_moments(self, weights: jax.Array, centered: bool) -> ArrayPair:
        """Return each column's mean (0 unless `centered`) and root mean square about it."""
        mean = jnp.zeros(self.x.shape[1], self.x.dtype)
        mean = _sum_weighted_rows(self.x, weights[:, None])[0] if centered else mean
        divisors = self._compute_divisors(weights)

        def sum_squares(x: jax.Array, weights: jax.Array) -> jax.Array:
            squares = ((x - mean[None]) * (1 / divisors)[None]) ** 2
            return _sum_weighted_rows(squares, weights[:, None])[0]

        chunk_rows = SUM_BLOCK_ROWS * max(_CHUNK_SIZE // SUM_BLOCK_ROWS // len(mean), 1)
        return mean, divisors * jnp.sqrt(self._sum_chunks(sum_squares, weights, chunk_rows))

    def compute_correlations(self, weights: jax.Array, center: jax.Array) -> ArrayPair:
        """Return each column's root mean square about `center`, and the correlation matrix."""
        divisors = self._compute_divisors(weights)
        gram = self.compute_gram(None, weights, center, 1 / divisors)
        norms = jnp.sqrt(jnp.diag(gram))
        inverse = jnp.where(norms == 0, 0, 1 / norms)
        return divisors * norms, gram * inverse[None] * inverse[:, None]

    def compute_gram(
        self, indices: ColumnIndices, weights: jax.Array, center: jax.Array, factors: jax.Array
    ) -> jax.Array:
        """Return the Gram matrix of `(x[:, indices] - center) * factors`. None selects all."""

        def compute_chunk_gram(x: jax.Array, weights: jax.Array) -> jax.Array:
            columns = (_take_columns(x, indices).T - center[:, None]) * factors[:, None]
            columns *= jnp.sqrt(weights)[None]
            if len(columns) < _MIN_COLUMNS_TO_MIRROR:
                return columns @ columns.T
            # XLA has no symmetric product, so the upper right block is mirrored.
            half = len(columns) // 2
            top, bottom = columns[:half] @ columns[:half].T, columns[half:] @ columns.T
            return jnp.block([[top, bottom[:, :half].T], [bottom]])

        chunk_rows = max(_CHUNK_SIZE // len(center), 1024)
        return self._sum_chunks(compute_chunk_gram, weights, chunk_rows)

    def _compute_divisors(self, weights: jax.Array) -> jax.Array:
        """Return a divisor per column that keeps its squares from underflow and overflow."""
        magnitudes = (weights > 0).astype(self.x.dtype) @ jnp.abs(self.x)
        limit = get_min_scale(standardize=True)
        return jnp.where(magnitudes == 0, 1, jnp.clip(magnitudes, limit, 1 / limit))

    def _sum_chunks(
        self, function: Callable[..., jax.Array], weights: jax.Array, chunk_rows: int
    ) -> jax.Array:
        """Sum `function(x, weights)` over row chunks, so no temporary is as large as `x`."""
        size = min(chunk_rows, len(self.x))
        count, remainder = divmod(len(self.x), size)

        def evaluate_chunk(index: int | jax.Array, rows: int = size) -> jax.Array:
            start, arrays = index * size, (self.x, weights)
            return function(*(jax.lax.dynamic_slice_in_dim(a, start, rows) for a in arrays))

        last = evaluate_chunk(count, remainder)
        return jax.lax.fori_loop(0, count, lambda i, total: total + evaluate_chunk(i), last)


def _sum_weighted_rows(x: jax.Array, weights: jax.Array) -> jax.Array:
    """Return `weights.T @ x`, summed by blocks of `SUM_BLOCK_ROWS` rows on a CPU.

    A CPU sums the rows of a product sequentially. With repeated values the rounding errors do
    not cancel, and in float32 they reach 20 times the default `tol` at 6,000 rows.
    """

    def sum_by_blocks() -> jax.Array:
        shape = len(x) // SUM_BLOCK_ROWS, SUM_BLOCK_ROWS
        blocks = (a.reshape(*shape, a.shape[1]) for a in (weights, x))
        return jnp.einsum("brk,brp->bkp", *blocks, precision="default").sum(0)

    return jax.lax.platform_dependent(cpu=sum_by_blocks, default=lambda: weights.T @ x)


def _take_columns(x: jax.Array, indices: ColumnIndices) -> jax.Array:
    return x if indices is None else x.at[:, indices].get(mode="promise_in_bounds")
