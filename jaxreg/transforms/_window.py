"""The window length of the running mean of −g that `proximal` keeps for each entry.

A mean of g can be distinguished from a threshold λ after about Var(g)/λ² steps. The window
length N converges to a multiple of that: each step adds 2c·(deviation/λ)² to N², then
subtracts 1 from N. An outlier raises N before it enters the mean, so it moves the mean by at
most λ/√(2c), while a persistent change of any size crosses λ within a few dozen steps.

N² is stored in the low byte of the dual's mantissa, as an 8-bit float. A separate array
would add up to a fifth to the memory traffic of an update, and change the stored state's
structure. Every byte decodes to a valid length.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import bitcast_convert_type

from jaxreg._core import Interval, Scalar

WINDOW_RANGE = Interval(1, include_low=True)

_MIN_LENGTH = 10
# c: at equilibrium, the standard error of the mean is λ/√(2c).
_VARIANCE_FACTOR = 16

# The 8-bit float has 6 exponent bits and 2 mantissa bits.
_MIN_ENCODED, _MAX_ENCODED = np.float32(2.0**6), np.float32(2.0**69)
_DROPPED_BITS = 21
_BYTE_MASK = 0xFF
_ONE_BITS = np.float32(1).view(np.uint32)
# 2³²/φ. Its multiples modulo 2³² are a low-discrepancy sequence.
_GOLDEN_RATIO_INCREMENT = np.uint32(0x9E3779B9)


class MeanWindow(NamedTuple):
    """The limits of the squared window length in one update, and its rounding dither."""

    min_squared_length: jax.Array
    max_squared_length: jax.Array
    dither: jax.Array

    @classmethod
    def from_step(cls, step: jax.Array, fixed_length: Scalar | None) -> Self:
        """Return the window of update number `step`. `fixed_length` sets both limits."""
        limits: tuple[Scalar, Scalar]
        if fixed_length is None:
            # At most the plain mean of all gradients so far.
            limits = _MIN_LENGTH, jnp.maximum(step, _MIN_LENGTH)
        else:
            length = jnp.asarray(fixed_length, jnp.float32)
            limits = (WINDOW_RANGE.replace_invalid_with_nan(length),) * 2
        low, high = (jnp.square(jnp.asarray(x, jnp.float32)) for x in limits)
        return cls(low, high, jnp.asarray(step, jnp.uint32) * _GOLDEN_RATIO_INCREMENT)

    def update_squared_length(
        self, dual: jax.Array, relative_deviation: jax.Array
    ) -> jax.Array:
        """Return N² for this step, given (g − mean)/λ. A NaN deviation gives the maximum."""
        increment = 2 * _VARIANCE_FACTOR * jnp.square(relative_deviation.astype(jnp.float32))
        return self._clip(_decode_squared_length(dual) + increment)

    def decode_length(self, dual: jax.Array) -> jax.Array:
        """Return the N stored in `dual`, to within 6%."""
        # Halving the exponent approximates the root, and is cheap enough for XLA to fuse.
        bits = _bitcast_to_uint(self._clip(_decode_squared_length(dual)))
        root = bitcast_convert_type((bits >> 1) + (_ONE_BITS >> 1), jnp.float32)
        # The maximum propagates the NaN of an invalid fixed length.
        return jnp.maximum(root, jnp.sqrt(self.min_squared_length))

    def _clip(self, squared_length: jax.Array) -> jax.Array:
        low, high = self.min_squared_length, self.max_squared_length
        return jnp.maximum(jnp.where(squared_length < high, squared_length, high), low)

    def encode_dual(self, value: jax.Array, squared_length: jax.Array) -> jax.Array:
        """Pack `value` and the next N². Both are dithered, so small increments accumulate."""
        if jnp.iscomplexobj(value):
            return jax.lax.complex(self.encode_dual(value.real, squared_length), value.imag)
        decayed = squared_length * (1 - 2 * jax.lax.rsqrt(squared_length))
        length_bits = _bitcast_to_uint(jnp.clip(decayed, _MIN_ENCODED, _MAX_ENCODED))
        length_bits += (self.dither >> (32 - _DROPPED_BITS)) - _MIN_ENCODED.view(np.uint32)
        bits = _bitcast_to_uint(value)
        bits = _clear_low_byte(bits + (self.dither >> 24).astype(bits.dtype))
        low_byte = (length_bits >> _DROPPED_BITS).astype(bits.dtype)
        return bitcast_convert_type(bits | low_byte, value.dtype)


def decode_dual(dual: jax.Array) -> jax.Array:
    """Return the value stored in `dual`, without the window length."""
    if jnp.iscomplexobj(dual):
        return jax.lax.complex(decode_dual(dual.real), dual.imag)
    return bitcast_convert_type(_clear_low_byte(_bitcast_to_uint(dual)), dual.dtype)


def _decode_squared_length(dual: jax.Array) -> jax.Array:
    low_byte = (_bitcast_to_uint(dual.real) & _BYTE_MASK).astype(jnp.uint32)
    bits = (low_byte << _DROPPED_BITS) + _MIN_ENCODED.view(np.uint32)
    return bitcast_convert_type(bits, jnp.float32)


def _bitcast_to_uint(x: jax.Array) -> jax.Array:
    return bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))


def _clear_low_byte(bits: jax.Array) -> jax.Array:
    return bits & ~bits.dtype.type(_BYTE_MASK)
