"""Inverted dropout: kept entries are rescaled in training, so evaluation is the identity."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from jaxreg._core import (
    PROBABILITY,
    Scalar,
    as_array,
    as_float,
    check_key,
    check_scalar,
    get_compute_dtype,
    get_real_dtype,
    is_traced,
    multiply_by_real,
    upcast_to_float32,
)
from jaxreg.noise._bits import draw_seed, generate_bits


def dropout(
    key: jax.Array | None,
    x: ArrayLike,
    rate: Scalar,
    *,
    deterministic: bool | jax.Array = False,
    broadcast_dims: Sequence[int] | int = (),
) -> jax.Array:
    """Zero each entry with probability `rate`, and scale the rest by 1/(1 − rate).

    The backward pass recomputes the mask instead of storing it.

    Args:
        key: A JAX random key. It may be None if nothing is dropped.
        x: The input array.
        rate: The probability of a zero, in `[0, 1]`; may be traced.
        deterministic: Return `x` unchanged; may be traced.
        broadcast_dims: Axes that share one mask: the spatial axes for channel dropout, and
            all but the batch axis for stochastic depth.

    Returns:
        An array with the shape and dtype of `x`, except that integers become floats.

    References:
        Srivastava et al. (2014), "Dropout: A Simple Way to Prevent Neural Networks from
        Overfitting".

    Examples:
        >>> dropped = dropout(jax.random.key(0), jnp.ones(100), 0.5)
        >>> jnp.unique(dropped)
        Array([0., 2.], dtype=float32)
    """
    is_disabled = is_dropout_disabled(rate, deterministic)
    if not is_disabled:
        check_key("dropout in training", key)
    x = as_float(as_array("The input of dropout", x))
    shared_axes = normalize_axis_tuple(
        () if broadcast_dims is None else broadcast_dims, x.ndim, "broadcast_dims"
    )
    if is_disabled:
        return x
    traced_flag = deterministic if is_traced(deterministic) else None
    return _apply_dropout(key, x, rate, traced_flag, shared_axes)


def check_dropout_rate(rate: Scalar) -> None:
    check_scalar("The dropout rate", rate, PROBABILITY)


def is_dropout_disabled(rate: Scalar, deterministic: bool | jax.Array) -> bool:
    """Validate both arguments, and return whether they disable dropout at trace time."""
    check_dropout_rate(rate)
    if shape := getattr(deterministic, "shape", ()):
        raise ValueError(f"deterministic must be one bool, got shape {shape}.")
    if not is_traced(deterministic) and deterministic:
        return True
    return not is_traced(rate) and float(rate) == 0


@functools.partial(jax.jit, static_argnums=4)
def _apply_dropout(
    key: jax.Array, x: jax.Array, rate: Scalar, is_off: jax.Array | None, axes: tuple[int, ...]
) -> jax.Array:
    """Apply dropout with one mask along `axes`. `is_off` is a traced `deterministic`."""
    rate = PROBABILITY.replace_invalid_with_nan(jnp.asarray(rate, get_real_dtype(x)))
    rate = rate if is_off is None else jnp.where(is_off, 0, rate)
    # 2³² overflows uint32, so at rate 1 a few entries are kept, and a scale of 0 zeroes them.
    threshold = jnp.fmin(rate * 2.0**32, 2.0**32 - 256).astype(jnp.uint32)
    scale = jnp.where(rate == 1, 0, 1 / jnp.where(rate == 1, 1, 1 - rate))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))

    @jax.checkpoint
    def apply_mask(
        seed: jax.Array, threshold: jax.Array, scale: jax.Array, x: jax.Array
    ) -> jax.Array:
        keep = generate_bits(seed, shape) >= threshold
        # A NaN is never dropped. In this form the backward pass does not need `x`.
        nans = jnp.where(jnp.isnan(x), jnp.nan, jnp.zeros((), get_compute_dtype(x)))
        scaled = multiply_by_real(scale, upcast_to_float32(x))
        return (jnp.where(keep, scaled, 0) + nans).astype(x.dtype)

    # A traced rate out of range keeps every entry, so that its NaN scale reaches all.
    return apply_mask(draw_seed(key), jnp.where(jnp.isnan(rate), 0, threshold), scale, x)
