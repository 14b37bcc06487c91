"""Resamples a batch of images: by nearest neighbor, bilinearly, or with an antialiasing filter.

`source` holds the source row and column of each output pixel, with pixel centers at integers.
`border` decides what lies outside the image: the constant `fill` (0 if it is None), the nearest
edge pixel, or a reflection of the image.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxreg._core import is_float
from jaxreg.augment._batching import gather_in_bounds, map_examples, materialize_on_cpu
from jaxreg.augment._checks import Fill
from jaxreg.augment._images import Size, cast_saturating
from jaxreg.augment._warp import Coordinates

Border = Literal["constant", "nearest", "reflect"]

# For more multi-channel pixels, allocating the coordinates costs as much as reusing them saves.
_MAX_MATERIALIZED_PIXELS = 2**20


def _apply_border(position: jax.Array, length: int, border: Border) -> jax.Array:
    """Map `position` into [0, length − 1]. For "constant", the caller replaces the value."""
    if border == "reflect":
        period = 2 * length
        wrapped = position + 0.5 - period * jnp.floor((position + 0.5) / period)
        position = jnp.minimum(wrapped, period - wrapped) - 0.5
    return jnp.clip(position, 0, length - 1)


def _compute_pixel_index(images: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Return the row-major pixel index of the in-range, integer-valued `rows` and `columns`."""
    index = rows.astype(jnp.int32) * images.shape[2] + columns.astype(jnp.int32)
    return jnp.broadcast_to(index, (len(images), *index.shape[1:]))


def _convert_fill(fill: Fill, dtype: DTypeLike) -> jax.Array:
    """Return `fill` as an array of `dtype` that broadcasts against a batch."""
    return cast_saturating(jnp.asarray(0 if fill is None else fill), dtype).reshape(1, 1, 1, -1)


def resample_nearest(
    images: jax.Array, source: Coordinates, border: Border, fill: Fill
) -> jax.Array:
    """Copy the pixel nearest to each `source` coordinate, preserving the dtype and values."""
    count, height, width, channels = images.shape
    rounded = [jnp.floor(position + 0.5) for position in source]
    rows, columns = map(_apply_border, rounded, (height, width), [border] * 2)
    pixels = images.reshape(count, height * width, channels)
    index = _compute_pixel_index(images, rows, columns)
    if border == "constant":
        # The fill is appended as an extra pixel, so that the gather alone produces the output.
        index = jnp.where((rows == rounded[0]) & (columns == rounded[1]), index, height * width)
        fill_pixel = jnp.broadcast_to(_convert_fill(fill, images.dtype)[0], pixels[:, :1].shape)
        pixels = jnp.concatenate([pixels, fill_pixel], 1)
    return map_examples(gather_in_bounds, materialize_on_cpu(pixels), materialize_on_cpu(index))


def resample_bilinear(
    images: jax.Array, source_fn: Callable[[int], Coordinates], border: Border, fill: Fill
) -> jax.Array:
    """Interpolate `images` bilinearly at `source_fn(n)`, which repeats each column n times.

    On a GPU each channel computes its own coordinates, because XLA would write coordinates that
    the channels share to memory.
    """

    def interpolate(repeats: int) -> jax.Array:
        return _interpolate_bilinear(images, source_fn(repeats), repeats, border, fill)

    return jax.lax.platform_dependent(
        cuda=lambda: interpolate(images.shape[-1]), default=lambda: interpolate(1)
    )


def _interpolate_bilinear(
    images: jax.Array, source: Coordinates, repeats: int, border: Border, fill: Fill
) -> jax.Array:
    """Interpolate at `source`, whose columns are repeated once or once per channel.

    The 2×2 neighborhood is clamped to lie inside the image, so the index of its top left corner
    determines all four indices. With a constant border, the weight that is missing from a total
    of 1 goes to `fill`.
    """
    count, height, width, channels = images.shape
    dtype, corner, offsets = source[0].dtype, [], []
    for position, length in zip(source, (height, width), strict=True):
        if border != "constant":
            position = _apply_border(position, length, border)
        corner.append(jnp.clip(jnp.floor(position), 0, max(length - 2, 0)))
        offset = position - corner[-1]
        # The weights are not differentiable at integer positions. Use the derivative 0 there.
        is_integer = offset == jnp.floor(offset)
        offsets.append(jnp.where(is_integer, jax.lax.stop_gradient(offset), offset))
    corner_index = _compute_pixel_index(images, *corner)
    if channels == 1 or corner_index.size <= _MAX_MATERIALIZED_PIXELS:
        corner_index, offsets = materialize_on_cpu((corner_index, offsets))
    pixels = images.reshape(count, height * width * repeats, channels // repeats)
    row_weights, column_weights = (
        [jnp.maximum(1 - jnp.abs(offset[..., None] - i), 0) for i in range(min(length, 2))]
        for offset, length in zip(offsets, (height, width), strict=True)
    )

    def compute_term(row: int, column: int) -> jax.Array:
        if repeats == 1:
            index = corner_index + row * width + column
        else:
            channel = jax.lax.broadcasted_iota(jnp.int32, corner_index.shape, 2) % repeats
            index = _compute_pixel_index(images, corner[0] + row, corner[1] + column)
            index = index * repeats + channel
        values = map_examples(gather_in_bounds, pixels, index)
        weight = row_weights[row] * column_weights[column]
        # 0 · NaN is NaN, but a neighbor with weight 0 must not affect the result.
        return jnp.where(weight == 0, 0, weight * values.astype(dtype))

    neighbors = np.ndindex(len(row_weights), len(column_weights))
    total = jnp.asarray(sum(compute_term(row, column) for row, column in neighbors))
    shape = count, corner_index.shape[1], corner_index.shape[2] // repeats, channels
    if border != "constant" or fill is None:
        return total.reshape(shape)
    fill_weight = jnp.broadcast_to(1 - sum(row_weights) * sum(column_weights), total.shape)
    return total.reshape(shape) + fill_weight.reshape(shape) * _convert_fill(fill, dtype)


def resize_windows(
    images: jax.Array, starts: Sequence[jax.Array], sides: Sequence[jax.Array], size: Size
) -> jax.Array:
    """Resize one window per image to `size` with Pillow's antialiasing filter, giving floats.

    `starts` and `sides` are the integer-valued top left corners and sizes of the windows.
    """
    rows, columns = map(_compute_filter_weights, starts, sides, images.shape[1:3], size)

    def resize_batch(x: jax.Array) -> jax.Array:
        x = x.astype(rows.dtype)
        return jnp.einsum("nih,nhwc,njw->nijc", rows, x, columns, precision="highest")

    if not is_float(images):
        return resize_batch(images)
    # The matrix products would spread one NaN over the whole image, so NaN is resized apart.
    is_non_finite = ~jnp.isfinite(images)
    result = resize_batch(jnp.where(is_non_finite, 0, images))
    return jax.lax.cond(
        is_non_finite.any(),
        lambda: jnp.where(resize_batch(is_non_finite) > 0, jnp.nan, result),
        lambda: result,
    )


def _compute_filter_weights(
    start: jax.Array, side: jax.Array, input_length: int, output_length: int
) -> jax.Array:
    """Return the (N, output_length, input_length) weights that resize a window along one axis.

    The filter is a triangle, widened by the downscaling factor and truncated to the window.
    """
    start, side = start[:, None, None], side[:, None, None]
    source = jnp.arange(input_length, dtype=start.dtype)[None, None] + 0.5 - start
    stride = side / output_length
    centers = (jnp.arange(output_length, dtype=start.dtype)[None, :, None] + 0.5) * stride
    # Compiled division is inexact, but a window of the output's size must be copied exactly.
    centers = jnp.where(side == output_length, jnp.floor(centers) + 0.5, centers)
    radius = jnp.where(side <= output_length, 1, stride)
    weights = jnp.maximum(radius - jnp.abs(source - centers), 0)
    weights = jnp.where((source > 0) & (source < side), weights, 0)
    return weights / weights.sum(2, keepdims=True)
