"""The dtypes and shapes of image batches.

A *batch* has the shape (N, H, W, C). Arithmetic runs in the *working dtype*, a float of at
least 32 bits, but keeps the units of the user's dtype: a uint8 image is still in 0 to 255 while
it is held as floats. The *white level* is the largest intensity in those units.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxreg._core import get_compute_dtype, is_float

type Size = tuple[int, ...]
"""A height and a width in pixels: `images.shape[1:3]`."""
type Batch = tuple[jax.Array, jax.Array | None]
"""A batch of images, and their segmentation masks if there are any."""


def flatten_batch_axes(x: jax.Array, batch_shape: tuple[int, ...]) -> jax.Array:
    """Merge the leading axes of `x`, which have the shape `batch_shape`, into one."""
    return x.reshape(math.prod(batch_shape), *x.shape[len(batch_shape) :])


def expand_to_batch(values: jax.Array) -> jax.Array:
    """Reshape one value per image to (N, 1, 1, 1), which broadcasts against a batch."""
    return values[:, None, None, None]


def get_working_dtype(images: jax.Array) -> np.dtype:
    """Return float64 for float64 `images`, and float32 otherwise."""
    return get_compute_dtype(images) if is_float(images) else np.dtype(np.float32)


def convert_to_float(images: jax.Array) -> jax.Array:
    """Cast `images` to their working dtype, without rescaling."""
    return images.astype(get_working_dtype(images))


def get_white_level(dtype: DTypeLike) -> int:
    """Return 1 for a float `dtype`, 255 for uint8 and 65535 for uint16. Raise for others."""
    if jnp.issubdtype(dtype, jnp.floating):
        return 1
    if dtype not in (np.uint8, np.uint16):
        raise TypeError(f"The range of {dtype} images is unknown. Cast them to uint8 or float.")
    return int(jnp.iinfo(dtype).max)


def clip_to_dtype(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Clip the floats `x` to the range of `dtype` if that is an integer dtype."""
    if jnp.issubdtype(dtype, jnp.floating):
        return x
    return jnp.clip(x, float(jnp.iinfo(dtype).min), float(jnp.iinfo(dtype).max))


def cast_saturating(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Cast `x` to `dtype`. Floats that become integers are clipped and rounded to nearest."""
    if x.dtype != dtype and is_float(x) and jnp.issubdtype(dtype, jnp.integer):
        x = clip_to_dtype(x, dtype)
        if x.dtype == np.float32 and np.dtype(dtype).itemsize <= 2:
            # Adding 1.5 · 2²³ rounds x to an integer and leaves it in the low mantissa bits.
            # A float-to-integer cast is slower, because XLA checks the range again.
            return jax.lax.bitcast_convert_type(x + 1.5 * 2**23, jnp.int32).astype(dtype)
        x = jnp.rint(x)
    return x.astype(dtype)
