"""Color operations on batches of shape (N, H, W, C), which match Pillow's up to rounding.

`white` is the white level of the batch: 1 for floats, 255 for uint8 and 65535 for uint16.
`factor`, `bits` and `threshold` are float arrays that broadcast against the batch. Every
`adjust_*` and `apply_*` function returns the dtype of its input.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxreg.augment._batching import gather_in_bounds, map_examples, materialize_on_cpu
from jaxreg.augment._images import cast_saturating, convert_to_float

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_UINT8_MAX = 255


def clip_to_unit_range(x: jax.Array, white: int) -> jax.Array:
    """Clip float images to [0, 1]. Unlike in `jnp.clip`, the gradient at 0 and 1 is 1."""
    return jnp.where(x < 0, 0, jnp.where(x > 1, 1, x)) if white == 1 else x


def convert_to_grayscale(x: jax.Array) -> jax.Array:
    """Return the BT.601 luma of three channels, or the mean of any other number, as floats."""
    x = convert_to_float(x)
    if x.shape[-1] == len(_LUMA_WEIGHTS):
        return jnp.asarray(sum(w * x[..., c : c + 1] for c, w in enumerate(_LUMA_WEIGHTS)))
    return jnp.mean(x, -1, keepdims=True)


def _flatten_rows(x: jax.Array) -> jax.Array:
    """Reshape `x` to (N, H, W · C), whose long contiguous last axis vectorizes well."""
    return x.reshape(*x.shape[:2], x.shape[2] * x.shape[3])


def _reduce_pixels(reduce: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
    """Apply `reduce` over the height and then the width, giving (N, 1, 1, C) floats."""
    columns = convert_to_float(materialize_on_cpu(reduce(_flatten_rows(x), 1)))
    return reduce(columns.reshape(len(x), 1, *x.shape[2:]), 2, keepdims=True)


def compute_channel_means(x: jax.Array) -> jax.Array:
    """Return the mean of each channel of each image, with shape (N, 1, 1, C)."""
    return _reduce_pixels(jnp.sum, x) / (x.shape[1] * x.shape[2])


def scale_around_center(x: jax.Array, center: jax.Array, factor: jax.Array) -> jax.Array:
    """Return center + factor · (x − center), in the dtype of `x`."""
    # With factor == 1 the result must equal x bitwise, even if the center is NaN.
    center = jnp.where((factor == 1) & ~jnp.isfinite(center), 0, center)
    return cast_saturating(
        convert_to_float(x) + (factor - 1) * (convert_to_float(x) - center), x.dtype
    )


def adjust_sharpness(x: jax.Array, factor: jax.Array) -> jax.Array:
    """Scale the interior pixels of `x` about their blurred values by `factor`.

    The blur is Pillow's 3×3 SMOOTH filter: weight 5 for the pixel and 1 for each neighbor.
    """
    _, height, width, channels = x.shape
    if min(height, width) < 3:
        return x

    def slice_interior(top: int, left: int) -> jax.Array:
        rows = _flatten_rows(x)[:, top : top + height - 2]
        return rows[..., left * channels : (left + width - 2) * channels]

    total = sum(convert_to_float(slice_interior(i, j)) for i in range(3) for j in range(3))
    interior = slice_interior(1, 1)
    blurred = (total + 4 * convert_to_float(slice_interior(1, 1))) / 13
    interior = scale_around_center(interior, blurred, factor[..., 0])
    rows = jax.lax.dynamic_update_slice(_flatten_rows(x), interior, (0, 1, channels))
    return rows.reshape(x.shape)


def _convert_to_uint8(x: jax.Array, white: int) -> jax.Array:
    """Rescale `x` from the range 0 to `white` to uint8."""
    if x.dtype == jnp.uint8:
        return x
    return cast_saturating(convert_to_float(x) * (_UINT8_MAX / white), jnp.uint8)


def _convert_from_uint8(x: jax.Array, dtype: DTypeLike, white: int) -> jax.Array:
    """Rescale the uint8 `x` to the range 0 to `white`, in `dtype`."""
    if dtype == jnp.uint8:
        return x
    return cast_saturating(convert_to_float(x) * (white / _UINT8_MAX), dtype)


def apply_posterize(x: jax.Array, bits: jax.Array, white: int) -> jax.Array:
    """Quantize `x` to 8 bits and keep the highest `bits`. With 8 bits, `x` is unchanged."""
    bit_mask = (0xFF00 >> bits.astype(jnp.int32)).astype(jnp.uint8)
    quantized = _convert_from_uint8(_convert_to_uint8(x, white) & bit_mask, x.dtype, white)
    return jnp.where((bits == 8) | jnp.isnan(x), x, quantized)


def apply_solarize(x: jax.Array, threshold: jax.Array, white: int) -> jax.Array:
    """Invert the values of `x` that are at least threshold · white."""
    # The margin of 1e-6 covers thresholds such as 128/255, which floats cannot represent.
    return jnp.where(convert_to_float(x) >= (threshold - 1e-6) * white, white - x, x)


def apply_autocontrast(x: jax.Array, white: int) -> jax.Array:
    """Rescale each channel of `x` to span 0 to `white`. A constant channel is unchanged."""
    low, high = _reduce_pixels(jnp.min, x), _reduce_pixels(jnp.max, x)
    low, span = jnp.where(high == low, 0, low), jnp.where(high == low, white, high - low)
    return cast_saturating((convert_to_float(x) - low) * (white / span), x.dtype)


def apply_equalize(x: jax.Array, white: int) -> jax.Array:
    """Equalize the histogram of each channel of `x` over 256 output levels.

    As in Pillow, a channel is unchanged unless at least 255 pixels are below its maximum.
    """
    # Floats are rescaled first, because they might otherwise occupy only a few of the 256 bins.
    rescaled = apply_autocontrast(x, white) if white == 1 else x
    channels, bin_count = x.shape[3], max(white, _UINT8_MAX) + 1

    def equalize_image(image: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the equalized integer `image`, and for each channel whether it changes."""
        bins = image.astype(jnp.int32)
        bins += bin_count * jnp.arange(channels, dtype=jnp.int32)[None, None]
        entries = jnp.zeros(bin_count * channels, jnp.int32).at[bins.ravel()]
        counts = entries.add(1, mode="promise_in_bounds", wrap_negative_indices=False)
        counts = counts.reshape(channels, bin_count)
        counts_below = jnp.cumsum(counts, 1, jnp.int32) - counts
        step = jnp.max(jnp.where(counts > 0, counts_below, 0), 1, keepdims=True) // _UINT8_MAX
        table = jnp.minimum((counts_below + step // 2) // jnp.maximum(step, 1), _UINT8_MAX)
        table = materialize_on_cpu(
            _convert_from_uint8(table.astype(jnp.uint8), x.dtype, white).ravel()
        )
        return gather_in_bounds(table, bins.ravel()).reshape(image.shape), step.T[None] > 0

    integer_images = _convert_to_uint8(rescaled, white) if white == 1 else x
    equalized, is_changed = map_examples(equalize_image, integer_images)
    equalized = jnp.where(is_changed, materialize_on_cpu(equalized), x)
    return jnp.where(jnp.isnan(rescaled), rescaled, equalized)
