"""Conversion of user arrays to real matrices, and casts to the solver's dtype.

The *solver dtype* is float32, or float64 under `jax_enable_x64`. Inputs keep their own dtype
until `shift_and_pad` subtracts an origin from them, so that a large offset such as a timestamp
does not consume the float32 mantissa. Concrete arrays are processed in NumPy, which compiles
nothing for a new shape.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from numpy.typing import ArrayLike

from jaxreg._core import (
    as_host_array,
    describe_column,
    get_column_dtypes,
    get_default_float_dtype,
    is_float,
    is_pandas,
    is_traced,
    raise_if,
)

type Array = jax.Array | np.ndarray
type SparseArray = scipy.sparse.sparray
type HostArray = np.ndarray | SparseArray
type MatrixLike = ArrayLike | SparseArray

# Up to this size, letting JAX copy an array is faster than allocating an aligned one.
_MAX_UNALIGNED_SIZE = 2**16
_MAX_TRACED_INTEGER = 2**24


def is_sparse(values: object) -> bool:
    return hasattr(values, "tocsc")


def is_on_host(x: object) -> bool:
    """Return whether NumPy can read `x` without a copy."""
    if not isinstance(x, jax.Array):
        return True
    return not is_traced(x) and [device.platform for device in x.devices()] == ["cpu"]


def to_dense(x: Any) -> np.ndarray:
    return x.toarray() if is_sparse(x) else np.asarray(x)


def fetch_if_concrete(x: Array) -> Array:
    """Return `x` as a NumPy array, whose indexing compiles nothing, unless `x` is traced."""
    return x if is_traced(x) else np.asarray(x)


def as_real_array(name: str, values: object) -> Array:
    """Convert the argument `name` to a real array, keeping its dtype and its device."""
    for index, dtype in enumerate(get_column_dtypes(values)):
        if dtype.startswith(("category", "dictionary<")):
            raise TypeError(
                f"{name} must be numeric, but has categories{describe_column(values, index)}. "
                "Encode them with pandas.get_dummies."
            )
    array = values if isinstance(values, jax.Array) else as_host_array(name, values)
    _check_real(name, array.dtype)
    return array


def _check_real(name: str, dtype: np.dtype) -> None:
    if dtype.kind == "c":
        raise TypeError(f"{name} must hold real numbers, got dtype {dtype}.")


def as_matrix(X: Any) -> Array | HostArray:
    """Convert `X` like `as_real_array`, or to canonical float64 CSC if it is sparse."""
    if is_pandas(X) and X.ndim == 2:
        mask = np.array([getattr(dtype, "fill_value", None) == 0 for dtype in X.dtypes], bool)
        if mask.any():
            # Stack the sparse and the dense columns, then restore the column order.
            parts = X.iloc[:, mask].sparse.to_coo(), as_real_array("X", X.iloc[:, ~mask])
            X = scipy.sparse.hstack([scipy.sparse.csc_array(x, dtype=float) for x in parts])
            X = X[:, np.argsort(np.argsort(~mask, kind="stable"))]
    if not is_sparse(X):
        return as_real_array("X", X)
    _check_real("X", X.dtype)
    if X.ndim != 2:
        return X  # The caller reports the shape.
    x = scipy.sparse.csc_array(X)
    if not x.has_canonical_format:
        x = x.copy()
        x.sum_duplicates()
    return scipy.sparse.csc_array((np.asarray(x.data, float), x.indices, x.indptr), x.shape)


def check_finite(name: str, values: object) -> None:
    """Raise an error that locates the first NaN or inf in `values`, unless it is traced."""
    array: Any = as_matrix(values) if name == "X" else as_real_array(name, values)
    if is_traced(array):
        return
    is_finite = np.isfinite(array.data if is_sparse(array) else np.asarray(array))
    if is_finite.all():
        return
    if is_sparse(array):
        row, *column = np.transpose(array.tocoo().coords)[~is_finite][0].tolist()
    else:
        row, *column = np.argwhere(~is_finite)[0].tolist()
    location = describe_column(values, column[0]) if column else ""
    raise ValueError(f"{name} has NaN or inf at row {row}{location}.")


def may_be_truncated(values: Array) -> bool:
    """Return whether `values` may be the low 32 bits of 64-bit integers passed to `jit`."""
    is_32_bit = is_traced(values) and values.dtype in (np.int32, np.uint32)
    return is_32_bit and not jax.enable_x64.value


def check_not_truncated(name: str, values: Array) -> None:
    """Raise at run time if traced 32-bit `values` have the large entries left by truncation."""
    if not may_be_truncated(values):
        return
    message = (
        f"{name} is a traced {values.dtype} array with entries beyond 2**24. JAX keeps only "
        "the low 32 bits of an int64 argument, so they may be truncated. Close over the NumPy "
        f"array, set jax_enable_x64, or pass {name}.astype(float) after subtracting any large "
        "offset."
    )
    magnitude = jnp.abs(values.astype(float)).max(initial=0)
    # The traced operand keeps `ensure_compile_time_eval` from running the callback at once.
    raise_if(magnitude > _MAX_TRACED_INTEGER, lambda _: ValueError(message), magnitude)


@np.errstate(all="ignore")
def subtract_into(values: np.ndarray, origin: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Write `values - origin` to `out`, in float64 if casting `values` first would round."""
    is_exact = values.dtype.itemsize <= 2 or values.dtype == out.dtype
    return np.subtract(values, origin, dtype=out.dtype if is_exact else float, out=out)


def shift_and_pad(values: Array, origin: Array | int = 0, shape: tuple[int, ...] = ()) -> Any:
    """Return `values - origin` in the solver dtype, padded with zeros to `shape`.

    The result is a NumPy array, unless `values` is a JAX array or `origin` is traced.
    """
    dtype, shape = get_default_float_dtype(), shape or values.shape
    if isinstance(values, jax.Array) or is_traced(origin):
        common = dtype if is_float(values) or is_float(origin) else int
        result = (jnp.asarray(values, common) - jnp.asarray(origin, common)).astype(dtype)
        padding = [(0, new - old) for new, old in zip(shape, values.shape, strict=True)]
        return result if shape == values.shape else jnp.pad(result, padding)
    allocate = _allocate_aligned_zeros if values.size > _MAX_UNALIGNED_SIZE else np.zeros
    padded = allocate(shape, dtype)
    subtract_into(values, np.asarray(origin), padded[tuple(map(slice, values.shape))])
    return padded


def crop_padding(x: Array, lengths: tuple[int, ...]) -> Array:
    """Slice the leading axes of `x` to `lengths`. It blocks until a concrete `x` is ready."""
    result = fetch_if_concrete(x)[tuple(map(slice, lengths))]
    if is_traced(result):
        return result
    if result.shape == x.shape:
        return x
    is_large = result.size > _MAX_UNALIGNED_SIZE
    return jax.device_put(shift_and_pad(result) if is_large else result)


def _allocate_aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocate zeros at a 64-byte boundary, which JAX on a CPU uses without a copy."""
    size = math.prod(shape) * dtype.itemsize
    buffer = np.zeros(size + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
