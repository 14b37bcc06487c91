"""Products with X minus its origin, computed by NumPy and SciPy on the user's own memory.

A `HostMatrix` represents `x - origin` without a copy of a dense `x`. Coefficients have shape
(columns, outputs), and `row_values`, such as loss gradients, have shape (rows, outputs).
`indices` selects columns, and None selects all of them. The *Gram matrix* of a matrix A is
Aᵀ · diag(weights) · A.
"""

from collections.abc import Iterator
from typing import Self

import numpy as np
import scipy
from numpy.typing import DTypeLike, NDArray

from jaxreg.linear._tables._conversion import HostArray, SparseArray, subtract_into, to_dense
from jaxreg.linear._tables._origin import compute_origin

type HostMatrix = DenseMatrix | SparseMatrix
type Indices = NDArray | None
type RowBlocks = Iterator[tuple[slice, HostArray]]

# A row block of this many entries fits in the CPU cache.
_BLOCK_SIZE = 2**16
# `GramCache` may copy a third of X, or this many bytes if that is more.
_MIN_CACHE_BYTES = 2**23
_SUM_BLOCK_ROWS = 128


def compute_block_gram(block: HostArray, weights: NDArray) -> NDArray:
    """Return the dense Gram matrix of `block` under non-negative row `weights`."""
    weighted = block * np.sqrt(weights, dtype=block.dtype)[:, None]
    return to_dense(weighted.T @ weighted)


def _sum_weighted_rows(x: NDArray, weights: NDArray) -> NDArray:
    """Return `weights.T @ x`. In float32, summing by row blocks limits the rounding error."""
    if x.dtype != np.float32 or len(x) <= 4 * _SUM_BLOCK_ROWS:
        return weights.T @ x
    end = len(x) - len(x) % _SUM_BLOCK_ROWS
    left, right = (a[:end].reshape(-1, _SUM_BLOCK_ROWS, a.shape[1]) for a in (weights, x))
    return (left.mT @ right).sum(0, dtype=float) + weights[end:].T @ x[end:]


def _center_gram(gram: NDArray, x: HostArray, weights: NDArray, center: NDArray) -> NDArray:
    """Convert `gram`, the Gram matrix of `x`, to that of `x - center`."""
    center = center.astype(float)
    cross_terms = np.outer(weights @ x - weights.sum(dtype=float) * center / 2, center)
    return gram - cross_terms - cross_terms.T


def _is_uniform(weights: NDArray) -> bool:
    return bool((weights == weights[0]).all())


class GramCache:
    """The Gram matrix of all columns requested so far, for one vector of row weights.

    Successive working sets differ by few columns, so only the products of the new ones are
    computed. Each column gets the next free *slot*: its row and column in the cached matrix.
    """

    def __init__(self, weights: NDArray, column_count: int, capacity: int) -> None:
        self._weights = weights.copy()
        self._slots, self._count = np.full(column_count, -1), 0
        self._centers = np.zeros(column_count, weights.dtype)
        self._batches: list[NDArray] = []
        self._gram = np.empty((capacity, capacity), weights.dtype)

    def find_missing_columns(self, indices: NDArray) -> NDArray:
        """Return a mask of the `indices` that have no slot."""
        return self._slots[indices] < 0

    def is_valid_for(self, indices: NDArray, weights: NDArray, center: NDArray) -> bool:
        """Return whether `weights` and `center` match, and the missing `indices` fit."""
        is_missing = self.find_missing_columns(indices)
        return (
            self._count + is_missing.sum() <= len(self._gram)
            and weights.dtype == self._weights.dtype
            and np.array_equal(weights, self._weights)
            and np.array_equal(center[~is_missing], self._centers[indices[~is_missing]])
        )

    def add_columns(self, indices: NDArray, center: NDArray, batch: NDArray) -> None:
        """Cache `batch`: the columns `indices` minus `center`, times `sqrt(weights)`."""
        new = slice(self._count, self._count + len(indices))
        self._batches.append(batch)
        self._gram[new, : new.stop] = np.hstack([batch.T @ x for x in self._batches])
        self._gram[: new.start, new] = self._gram[new, : new.start].T
        self._slots[indices], self._centers[indices] = np.arange(new.start, new.stop), center
        self._count = new.stop

    def get_gram(self, indices: NDArray) -> NDArray:
        """Return a copy of the Gram matrix of the cached columns `indices`."""
        slots = self._slots[indices]
        return self._gram[slots, : self._count].take(slots, 1, mode="wrap")


class DenseMatrix:
    """A NumPy array of any real dtype. Each product subtracts `origin` itself."""

    def __init__(self, x: NDArray, origin: NDArray) -> None:
        self.x, self.origin, self.shape = x, origin, x.shape
        self._is_blas_array = x.dtype in (np.float32, np.float64) and x.flags.forc
        self._has_origin = bool(origin.any())
        self._cache: GramCache | None = None

    def _can_use_blas(self, dtype: np.dtype) -> bool:
        """Return whether BLAS can read `x` directly for a result of `dtype`.

        Subtracting the origin after the product is accurate only if `x` is wider than `dtype`.
        """
        spare = self.x.dtype.itemsize - dtype.itemsize
        return self._is_blas_array and (spare > 0 or (spare == 0 and not self._has_origin))

    def iterate_blocks(
        self,
        indices: Indices = None,
        block_rows: int = 16,
        dtype: DTypeLike = float,
        center: NDArray | int = 0,
    ) -> RowBlocks:
        """Yield row slices of at least `block_rows`, and their blocks minus `center`."""
        origin = self.origin if indices is None else self.origin[indices]
        shift = origin.astype(float) + center
        block_rows = max(block_rows, _BLOCK_SIZE // max(len(shift), 1))
        needs_conversion = self.x.dtype != dtype or shift.any()
        for start in range(0, len(self.x), block_rows):
            block = self.x[rows := slice(start, start + block_rows)]
            if indices is not None and block.flags.c_contiguous:
                block = block.take(indices, 1, mode="wrap")
            elif indices is not None:
                block = block[:, indices]
            if needs_conversion:
                block = subtract_into(block, shift, np.empty_like(block, dtype))
            yield rows, block

    def multiply(self, coef: NDArray) -> NDArray:
        """Return `(x - origin) @ coef`."""
        if not self._can_use_blas(coef.dtype):
            return np.concatenate([x @ coef for _, x in self.iterate_blocks(dtype=coef.dtype)])
        return self.x @ coef.astype(self.x.dtype) - self.origin @ coef

    def multiply_transposed(self, row_values: NDArray) -> NDArray:
        """Return `(x - origin).T @ row_values`."""
        if not self._can_use_blas(row_values.dtype):
            blocks = self.iterate_blocks(dtype=row_values.dtype)
            parts = (_sum_weighted_rows(x, row_values[rows]) for rows, x in blocks)
            return sum(parts, np.zeros(())).T
        values = row_values.astype(self.x.dtype)
        return _sum_weighted_rows(self.x, values).T - np.outer(self.origin, values.sum(0))

    def compute_gram(self, indices: Indices, weights: NDArray, center: NDArray) -> NDArray:
        """Return the Gram matrix of the columns `indices` minus `center`."""
        row_count, column_count = self.shape
        max_columns = max(self.x.nbytes // 3, _MIN_CACHE_BYTES) // weights.nbytes
        if indices is None or len(indices) > max_columns:
            return self._recompute_gram(indices, weights, center)
        if self._cache is None or not self._cache.is_valid_for(indices, weights, center):
            self._cache = None  # Free the old cache before allocating the new one.
            capacity = min(max_columns, column_count, 4 * len(indices))
            self._cache = GramCache(weights, column_count, capacity)
        if (is_missing := self._cache.find_missing_columns(indices)).any():
            missing, center = indices[is_missing], center[is_missing]
            batch, roots = np.empty((row_count, len(missing)), weights.dtype), np.sqrt(weights)
            for rows, block in self.iterate_blocks(missing, 16, weights.dtype, center):
                factor = roots[0] if _is_uniform(roots[rows]) else roots[rows, None]
                np.multiply(block, factor, out=batch[rows])
            self._cache.add_columns(missing, center, batch)
        return self._cache.get_gram(indices)

    def _recompute_gram(self, indices: Indices, weights: NDArray, center: NDArray) -> NDArray:
        """Compute the Gram matrix without the cache: in one BLAS call, or by row blocks."""
        is_uniform = _is_uniform(weights)
        # A column whose origin is 0 has no large offset, so float64 can center it afterwards.
        can_center_later = self.x.dtype == float and not self._has_origin
        if indices is None and is_uniform and can_center_later and self._is_blas_array:
            gram = self.x.T @ self.x
            gram *= weights[0]
            return _center_gram(gram, self.x, weights, center) if center.any() else gram
        gram, block_rows = np.zeros((len(center),) * 2), 256 if len(center) <= 128 else 2048
        for rows, x in self.iterate_blocks(indices, block_rows, weights.dtype, center):
            if is_uniform:
                gram += weights[0] * (x.T @ x)
            else:
                gram += compute_block_gram(x, weights[rows])
        return gram

    def copy_columns(self, indices: NDArray) -> HostMatrix | None:
        """Return a copy of the columns `indices`, or None if it exceeds a quarter of `x`."""
        is_small = 4 * len(indices) <= self.shape[1]
        return DenseMatrix(self.x[:, indices], self.origin[indices]) if is_small else None

    def sum_squares(self, weights: NDArray) -> NDArray:
        """Return the weighted sum of squares of each column."""
        if _is_uniform(weights):
            parts = (weights[0] * np.einsum("ij,ij->j", x, x) for _, x in self.iterate_blocks())
        else:
            parts = (weights[rows] @ np.square(x) for rows, x in self.iterate_blocks())
        return sum(parts, np.zeros(()))


class SparseMatrix:
    """A float64 CSC array, from which `origin` has already been subtracted.

    It has the methods of `DenseMatrix`, and its row blocks are sparse.
    """

    def __init__(self, x: SparseArray, origin: NDArray) -> None:
        self.x, self.origin, self.shape, self._transposed = x, origin, x.shape, x.T

    @classmethod
    def from_csc(cls, x: SparseArray, weights: NDArray, centered: bool) -> Self:
        """Wrap `x`, and if `centered`, subtract an origin from its mostly non-zero columns.

        Shifting only those columns at most doubles the number of stored entries.
        """
        origin = np.zeros(x.shape[1])
        indices = np.flatnonzero(2 * np.diff(x.indptr) > np.count_nonzero(weights))
        if centered and indices.size:
            origin[indices] = compute_origin(x[:, indices], weights, skip_near_zero=True)
        if origin.any():
            ones = scipy.sparse.csc_array(np.ones((x.shape[0], 1)))
            x = (x - ones @ scipy.sparse.csc_array(origin[None])).tocsc()
        return cls(x, origin)

    def multiply(self, coef: NDArray) -> NDArray:
        return self.x @ np.asarray(coef, float)

    def multiply_transposed(self, row_values: NDArray) -> NDArray:
        return self._transposed @ np.asarray(row_values, float)

    def iterate_blocks(self, indices: Indices, block_rows: int) -> RowBlocks:
        x = (self.x if indices is None else self.x[:, indices]).tocsr()
        for start in range(0, self.shape[0], block_rows):
            yield (rows := slice(start, start + block_rows)), x[rows]

    def compute_gram(self, indices: Indices, weights: NDArray, center: NDArray) -> NDArray:
        x, weights = self.x if indices is None else self.x[:, indices], weights.astype(float)
        return _center_gram(compute_block_gram(x, weights), x, weights, center)

    def copy_columns(self, indices: NDArray) -> HostMatrix:
        return SparseMatrix(self.x[:, indices], self.origin[indices])

    def sum_squares(self, weights: NDArray) -> NDArray:
        x = self._transposed
        return type(x)((x.data**2, x.indices, x.indptr), x.shape) @ weights
