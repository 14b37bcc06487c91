"""Random bits that are cheap enough to compute inside the loop that uses them.

A *seed* is a pair of uint32 words. Each entry is a keyed hash of its flat index: two rounds of
MurmurHash3's 32-bit finalizer (Austin Appleby, public domain), with one word of the seed mixed
in before each. With one round, the streams of all seeds would be permutations of each other.
The bits are suitable for masks and noise, not for cryptography.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import compute_flat_index

_COUNTER_RANGE = 2**32


def draw_seed(key: jax.Array) -> jax.Array:
    """Draw a seed from `key` with JAX's generator, which decorrelates related keys."""
    return jax.random.bits(key, (2,), jnp.uint32)


def mix_bits(x: jax.Array) -> jax.Array:
    """Apply MurmurHash3's 32-bit finalizer to `x`. The checksums that `pack` stores use it."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _hash_counter(
    seed: jax.Array | tuple[jax.Array, jax.Array], counter: jax.Array
) -> jax.Array:
    return mix_bits(mix_bits(counter ^ seed[0]) + seed[1])


def generate_bits(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Return uniform uint32s that depend only on `seed` and `shape`."""
    if max(shape, default=0) > _COUNTER_RANGE:
        raise ValueError(f"Each axis must have at most 2³² entries, got shape {shape}.")
    split_axis = next(
        a for a in range(len(shape) + 1) if math.prod(shape[a:]) <= _COUNTER_RANGE
    )
    counter = compute_flat_index(shape, range(split_axis, len(shape)))
    if split_axis == 0:
        return _hash_counter(seed, counter)
    # Past 2³² entries the counter would wrap, so each leading slice gets its own seed.
    slice_index = 2 * compute_flat_index(shape, range(split_axis))
    return _hash_counter(
        (_hash_counter(seed, slice_index), _hash_counter(seed, slice_index + 1)), counter
    )


def sample_uniform(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Return float32s of `shape` that are uniform on the open interval (0, 1)."""
    mantissa = (generate_bits(seed, shape) >> 9).astype(jnp.int32)
    return (mantissa.astype(jnp.float32) + 0.5) * 2.0**-23


def sample_normal(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Return standard normal float32s of `shape`."""
    return math.sqrt(2) * jax.lax.erf_inv(2 * sample_uniform(seed, shape) - 1)


def derive_seed(seed: jax.Array, index: int) -> jax.Array:
    """Return the independent child `index` of `seed`, at less cost than splitting a key."""
    return _hash_counter(seed, jnp.array([2 * index, 2 * index + 1], jnp.uint32))
