"""Host callbacks through which the compiled solver multiplies by a `HostMatrix`.

The compiled program holds a `CallbackMatrix`: an integer key and the padded shape of X. Each of
its products calls the `HostMatrixHandle` that is registered under that key. X is thus never
copied, and the program does not depend on the storage format or the number of non-zeros.
"""

import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxreg._core import STATIC, buffer_callback, get_default_float_dtype
from jaxreg.linear._tables._device import ArrayPair, ColumnIndices
from jaxreg.linear._tables._host import HostMatrix, Indices, SparseMatrix

_HANDLES: weakref.WeakValueDictionary[int, "HostMatrixHandle"] = weakref.WeakValueDictionary()
_KEYS = itertools.count()


def _can_square_in_float32(scales: NDArray) -> NDArray:
    """Return a mask of the `scales` at which float32 can sum weighted squares."""
    return (scales > 1e-12) & (scales < 1e12)


class HostMatrixHandle:
    """The host side of the callbacks. Programs can use `matrix` while the handle is alive.

    Each callback takes the padded arguments of the `CallbackMatrix` method of the same name,
    and writes the unpadded part of its result to `out`, which is initially zero.
    """

    def __init__(self, matrix: HostMatrix) -> None:
        self.matrix, self.key = matrix, next(_KEYS)
        self._last_copy: tuple[bytes, HostMatrix | None] | None = None
        self._gram_lock = threading.Lock()
        _HANDLES[self.key] = self

    def make_callback_matrix(
        self, shape: tuple[int, int], keep_alive: bool
    ) -> "CallbackMatrix":
        """Return a matrix of the padded `shape`. With `keep_alive`, programs own the handle."""
        is_sparse, owner = isinstance(self.matrix, SparseMatrix), self if keep_alive else None
        return CallbackMatrix(np.int32(self.key), None, shape, is_sparse, owner)

    def _drop_padding(self, indices: Indices) -> tuple[slice, Indices]:
        """Return the slice of the sorted `indices` that are real columns, and those indices."""
        if indices is None:
            return slice(self.matrix.shape[1]), None
        real = slice(indices.searchsorted(self.matrix.shape[1]))
        return real, indices[real]

    def _get_submatrix(self, indices: Indices) -> HostMatrix | None:
        """Return `matrix.copy_columns(indices)`, reusing the result of the previous call."""
        if indices is None:
            return self.matrix
        if (copy := self._last_copy) is None or copy[0] != indices.tobytes():
            self._last_copy = copy = indices.tobytes(), self.matrix.copy_columns(indices)
        return copy[1]

    def multiply(self, out: NDArray, indices: Indices, coef: NDArray) -> None:
        real, indices = self._drop_padding(indices)
        matrix, coef = self._get_submatrix(indices), coef[real]
        if matrix is None:
            full_coef = np.zeros((self.matrix.shape[1], coef.shape[1]), coef.dtype)
            full_coef[indices] = coef
            matrix, coef = self.matrix, full_coef
        out[: matrix.shape[0]] = matrix.multiply(coef)

    def multiply_transposed(self, out: NDArray, indices: Indices, values: NDArray) -> None:
        real, indices = self._drop_padding(indices)
        submatrix = self._get_submatrix(indices)
        product = (submatrix or self.matrix).multiply_transposed(values[: self.matrix.shape[0]])
        out[real] = product if submatrix else product[indices]

    def compute_moments(self, out: NDArray, weights: NDArray, centered: NDArray) -> None:
        """Write the column means to `out[0]`, and the standard deviations to `out[1]`."""
        matrix, weights = self.matrix, weights[: self.matrix.shape[0]]
        weights = weights.astype(float) / weights.sum(dtype=float)
        squares = matrix.sum_squares(weights)
        mean = matrix.multiply_transposed(weights[:, None])[:, 0] if centered else 0 * squares
        out[:, : len(mean)] = mean, np.sqrt(np.maximum(squares - mean**2, 0))

    def compute_correlations(self, out: NDArray, weights: NDArray, center: NDArray) -> None:
        """Write the correlation matrix to `out[:-1]`, and the column scales to `out[-1]`."""
        row_count, column_count = self.matrix.shape
        weights, center = weights[:row_count], center[:column_count]
        with self._gram_lock:
            gram = self.matrix.compute_gram(None, weights, center)
            # Each of these columns is constant, or its squares left the range of float32.
            extreme = np.flatnonzero(~_can_square_in_float32(np.sqrt(gram.diagonal())))
            if extreme.size and weights.dtype == np.float32:
                weights = weights.astype(float)
                if self.matrix.compute_gram(extreme, weights, center[extreme]).any():
                    gram = self.matrix.compute_gram(None, weights, center)
        out[-1, :column_count] = norms = np.sqrt(np.maximum(gram.diagonal(), 0))
        inverse = np.where(norms == 0, 0, 1 / norms)
        gram *= inverse
        np.multiply(gram, inverse[:, None], out=out[:column_count, :column_count])

    def compute_gram(
        self,
        out: NDArray,
        indices: Indices,
        weights: NDArray,
        center: NDArray,
        factors: NDArray,
    ) -> None:
        real, indices = self._drop_padding(indices)
        weights = weights[: self.matrix.shape[0]]
        if not _can_square_in_float32(factors[factors != 0]).all():
            weights = weights.astype(float)
        with self._gram_lock:
            gram = self.matrix.compute_gram(indices, weights, center[real])
        gram *= factors[real]
        np.multiply(gram, factors[real, None], out=out[real, real])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CallbackMatrix:
    """The traced side of the callbacks. See `DeviceMatrix` for what each method returns.

    Attributes:
        key: The key of the handle in `_HANDLES`. It is an operand, so it causes no compilation.
        indices: The sorted indices of the selected columns, or None for all of them.
        shape: The padded shape.
        is_sparse: Whether X is sparse.
        owner: The handle, if the program may run after the call that created it has returned.
    """

    key: jax.Array | np.int32
    indices: ColumnIndices
    shape: tuple[int, int] = dataclasses.field(metadata=STATIC)
    is_sparse: bool = dataclasses.field(metadata=STATIC)
    owner: HostMatrixHandle | None = dataclasses.field(metadata=STATIC)

    def multiply(self, coef: jax.Array) -> jax.Array:
        shape = self.shape[0], coef.shape[1]
        return self._call_host(HostMatrixHandle.multiply, shape, self.indices, coef)

    def multiply_transposed(self, values: jax.Array) -> jax.Array:
        method, shape = HostMatrixHandle.multiply_transposed, (self.shape[1], values.shape[1])
        return self._call_host(method, shape, self.indices, values)

    def select_columns(self, indices: jax.Array) -> "CallbackMatrix":
        return dataclasses.replace(self, indices=indices, shape=(self.shape[0], len(indices)))

    def compute_moments(self, weights: jax.Array, centered: bool) -> ArrayPair:
        method, shape = HostMatrixHandle.compute_moments, (2, self.shape[1])
        out = self._call_host(method, shape, weights, jnp.array(centered))
        return out[0], out[1]

    def compute_correlations(self, weights: jax.Array, center: jax.Array) -> ArrayPair:
        shape = len(center) + 1, len(center)
        out = self._call_host(HostMatrixHandle.compute_correlations, shape, weights, center)
        return out[-1], out[:-1]

    def compute_gram(
        self, indices: ColumnIndices, weights: jax.Array, center: jax.Array, factors: jax.Array
    ) -> jax.Array:
        operands = indices, weights, center, factors
        return self._call_host(HostMatrixHandle.compute_gram, (len(center),) * 2, *operands)

    def _call_host(
        self, method: Callable[..., None], shape: tuple[int, int], *args: object
    ) -> jax.Array:
        """Return the array of `shape` that `method(handle, out, *args)` writes on the host."""
        result, owner = jax.ShapeDtypeStruct(shape, get_default_float_dtype()), self.owner

        def write_result(_context: object, buffer: object, key: object, *args: object) -> None:
            out, arrays = np.asarray(buffer), [x if x is None else np.asarray(x) for x in args]
            out[...] = 0
            with np.errstate(all="ignore"):
                method(owner or _HANDLES[int(np.asarray(key))], out, *arrays)

        def make_result(*args: object) -> NDArray:
            write_result(None, out := np.empty(shape, result.dtype), *args)
            return out

        def call_with_copies(*args: jax.Array) -> jax.Array:
            return jax.pure_callback(make_result, result, *args, vmap_method="sequential")

        # On a CPU, `buffer_callback` uses XLA's buffers and has a twentieth of the overhead.
        cpu = buffer_callback(write_result, result, vmap_method="sequential")
        return jax.lax.platform_dependent(self.key, *args, cpu=cpu, default=call_with_copies)
