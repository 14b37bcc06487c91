"""Dtype predicates and conversions, and small array operations.

The *compute dtype* of a floating-point array is its own dtype, but at least float32.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

type PyTree = Any
type Scalar = float | jax.Array
type ShapedArray = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct


def is_float(x: object) -> bool:
    """Return whether `x` is a real or complex floating-point array or number."""
    if isinstance(x, (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)):
        return jnp.issubdtype(x.dtype, jnp.inexact)
    return isinstance(x, (float, complex))


def is_key(x: ShapedArray) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_low_precision(x: ArrayLike | ShapedArray) -> bool:
    """Return whether `x` is a float of fewer than 32 bits."""
    return is_float(x) and jnp.finfo(jnp.result_type(x)).bits < 32


def get_compute_dtype(x: ArrayLike | ShapedArray) -> np.dtype:
    """Return the dtype of the floating-point `x`, but at least float32."""
    return np.dtype(np.float32) if is_low_precision(x) else jnp.result_type(x)


def get_real_dtype(x: ArrayLike | ShapedArray) -> np.dtype:
    """Return the real compute dtype of `x`, which hyperparameters applied to `x` use."""
    return jnp.finfo(get_compute_dtype(x)).dtype


def get_default_float_dtype() -> np.dtype:
    """Return float32, or float64 if `jax_enable_x64` is set."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def upcast_to_float32(x: ArrayLike) -> jax.Array:
    """Return `x` in its compute dtype. float64 and complex arrays keep theirs."""
    return jnp.asarray(x, get_compute_dtype(x))


def as_float(x: jax.Array) -> jax.Array:
    return x if is_float(x) else x.astype(float)


def promote_dtypes(*dtypes: DTypeLike | ArrayLike) -> np.dtype:
    """Return the common dtype of `dtypes`, even under strict dtype promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)


def multiply_by_real(factor: ArrayLike, x: jax.Array) -> jax.Array:
    """Multiply the real or complex `x` by the real `factor`, in the dtype of `x`."""
    return jnp.asarray(factor, x.dtype) * x


def compute_weighted_sum(weights: jax.Array, x: jax.Array) -> jax.Array:
    """Return the sum of `weights * x`."""
    # XLA on CPU materializes a scalar that is broadcast inside a reduction.
    return jnp.sum(weights * x) if weights.ndim else weights * jnp.sum(x)


def call_with_full_precision[R](function: Callable[..., R], *args: PyTree) -> R:
    """Return `function(*args)`, with products in full float32 or float64 on every platform."""

    def call_with_precision(precision: str) -> R:
        with jax.default_matmul_precision(precision):
            return function(*args)

    # The CPU's default is exact, and jax 0.12.2 compiles its matrix-vector products to loops
    # that are up to 5 times slower under "highest".
    return jax.lax.platform_dependent(
        cpu=lambda: call_with_precision("default"),
        default=lambda: call_with_precision("highest"),
    )


def compute_squared_modulus(x: jax.Array) -> jax.Array:
    return jnp.real(x * jnp.conj(x))


def compute_modulus(x: jax.Array) -> jax.Array:
    """Return `abs(x)` with gradient 0 at 0, where `jnp.abs` has gradient 1."""
    return jnp.where(x == 0, 0, jnp.abs(x))


def mask_preserving_nan(condition: jax.Array, x: jax.Array) -> jax.Array:
    """Set `x` to zero where `condition` is true, but keep each NaN."""
    return jnp.where(condition & ~jnp.isnan(x), 0, x)


def compute_flat_index(shape: tuple[int, ...], axes: range | None = None) -> jax.Array:
    """Return the row-major uint32 index over `axes`, from iotas that shard without copies."""
    axes = range(len(shape)) if axes is None else axes
    index = jnp.zeros((1,) * len(shape), jnp.uint32)
    for axis in axes:
        axis_shape = tuple(n if a == axis else 1 for a, n in enumerate(shape))
        stride = np.uint32(math.prod(shape[axis + 1 : axes.stop]) % 2**32)
        index += jax.lax.broadcasted_iota(jnp.uint32, axis_shape, axis) * stride
    return index


def get_abstract_array(x: object, **changes: object) -> jax.ShapeDtypeStruct:
    """Return the shape, dtype and Explicit sharding of `x`, with `changes` applied."""
    if not isinstance(x, jax.ShapeDtypeStruct):
        aval = jax.typeof(x)
        sharding = aval.sharding if any(aval.sharding.spec) else None
        x = jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type
        )
    return x.update(**changes)
