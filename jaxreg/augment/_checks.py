"""Validates images, masks and fill values.

Some steps require floats in the *unit range*, where 0 is black and 1 is white. The *fill* is
the value of the pixels that a geometric step reads from outside the image. An invalid concrete
value raises immediately. An invalid traced value gives NaN, or raises at run time if the result
is an integer array.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxreg._core import as_array, is_float, is_traced, raise_if

type Fill = ArrayLike | Sequence[float] | None
"""One number or one per channel. None stands for 0, which needs no check and no arithmetic."""

# Resizing and noise overshoot [0, 1] slightly. Normalized images exceed it by much more.
_MIN_UNIT_VALUE, _MAX_UNIT_VALUE = -0.25, 1.25
_IGNORE_LABEL = 255


def convert_images(images: ArrayLike) -> jax.Array:
    """Return `images` as an array, after checking for real numbers of shape (..., H, W, C)."""
    images = as_array("images", images)
    shape, dtype = images.shape, images.dtype
    # Three axes could be (H, W, C) or (N, H, W). Only the former has a short last axis.
    is_gray_batch = len(shape) == 3 and shape[2] > 4 and shape[2] >= min(shape[1], 17)
    if len(shape) < 3 or is_gray_batch:
        raise ValueError(
            f"images must be (..., H, W, C), but shape {shape} has no channel axis. Add one "
            "with images[..., None]. For one image of many channels, use images[None]."
        )
    is_gray_square = shape[-3] == 1 and shape[-2] == shape[-1]
    if (shape[-3] == 3 or is_gray_square) and shape[-1] > 16:
        raise ValueError(
            f"images must be (..., H, W, C), but shape {shape} has its channel axis first. "
            "Use jnp.moveaxis(images, -3, -1)."
        )
    if 0 in shape[-3:]:
        raise ValueError(f"images must have non-zero H, W and C, got shape {shape}.")
    if not (jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.floating)):
        raise TypeError(f"images must be floats or integers, got dtype {dtype}.")
    return images


def is_in_unit_range(images: jax.Array | np.ndarray) -> jax.Array:
    """Return for each of the float `images` whether it lies in [0, 1], within a margin."""
    is_outside = (images < _MIN_UNIT_VALUE) | (images > _MAX_UNIT_VALUE)
    return ~jnp.any(is_outside, (-3, -2, -1), keepdims=True)


def check_unit_range(step_name: str, images: jax.Array | np.ndarray) -> None:
    """Raise if `images` are concrete floats outside the unit range."""
    if is_traced(images) or not is_float(images):
        return
    with jax.ensure_compile_time_eval():
        if not is_in_unit_range(images).all():
            raise ValueError(
                f"{step_name} needs floats from 0 to 1, but images range from "
                f"{float(jnp.nanmin(images)):.3g} to {float(jnp.nanmax(images)):.3g}. Pass "
                "uint8 or divide by 255, and normalize after the augmentation."
            )


def fill_nan_or_raise(
    is_valid: jax.Array, message: str, x: jax.Array, dtype: DTypeLike
) -> jax.Array:
    """Return `x`. If the traced `is_valid` is false, give NaN, or raise if `dtype` has none."""
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.where(is_valid, x, jnp.nan)
    raise_if(~is_valid, lambda: ValueError(message))
    return x


def check_image_fill(
    fill: Fill, images: jax.Array, has_alpha: bool, needs_unit_range: bool
) -> Callable[[jax.Array], jax.Array]:
    """Raise if `fill` is invalid. Return a function that checks a traced one on the output."""
    channel_count = images.shape[-1]
    values = (jnp if any(map(is_traced, jax.tree.leaves(fill))) else np).asarray(fill)
    if values.size not in (1, channel_count, channel_count - has_alpha):
        raise ValueError(f"fill must be one number or {channel_count}, got {values.size}.")
    if not is_float(images):
        limits = jnp.iinfo(images.dtype)
        low, high = float(limits.min), float(limits.max)
        expected = f"{images.dtype}, from {limits.min} to {limits.max}"
    elif needs_unit_range:
        low, high, expected = _MIN_UNIT_VALUE, _MAX_UNIT_VALUE, "floats from 0 to 1"
    else:
        low, high, expected = -np.inf, np.inf, "finite floats"
    values = values.astype(float)
    is_valid = ((low <= values) & (values <= high) & (abs(values) < np.inf)).all()
    message = f"fill must be in the units of images: {expected}."
    if is_traced(is_valid):
        return lambda x: fill_nan_or_raise(is_valid, message, x, x.dtype)
    if not is_valid:
        raise ValueError(f"{message} Got fill={fill}.")
    return lambda x: x


def resolve_mask_fill(mask_fill: float | None, dtype: DTypeLike) -> np.ndarray:
    """Return `mask_fill`, or its default, as a scalar of the masks' `dtype`."""
    if not jnp.issubdtype(dtype, jnp.integer):
        return np.asarray(mask_fill or 0, dtype)
    limits = jnp.iinfo(dtype)
    if mask_fill is None:
        mask_fill = _IGNORE_LABEL if limits.max >= _IGNORE_LABEL else -1
    if not limits.min <= mask_fill <= limits.max or mask_fill % 1:
        raise ValueError(f"mask_fill={mask_fill} does not fit masks of dtype {dtype}.")
    return np.asarray(mask_fill, dtype)


def check_default_mask_fill(
    masks: jax.Array | np.ndarray, reads_border: Sequence[bool | jax.Array]
) -> None:
    """Raise if the default fill of 255 may be a class label in `masks`.

    `reads_border` says for each step whether it may read from outside the image. If no step
    does, the fill is unused.
    """
    reads_border = [x for x in reads_border if is_traced(x) or x]
    if masks.dtype.kind not in "iu" or not masks.size or not reads_border:
        return
    dtype_max = np.iinfo(masks.dtype).max
    if dtype_max < _IGNORE_LABEL:
        return
    with jax.ensure_compile_time_eval():
        max_label = masks.max()
        # A label of 254 indicates gray levels or very many classes, which would include 255.
        max_below = masks.max(initial=0, where=masks < _IGNORE_LABEL)
        is_ambiguous = ((max_label > _IGNORE_LABEL) & (max_label < dtype_max)) | (
            (max_label == _IGNORE_LABEL) & ((max_below == 0) | (max_below == _IGNORE_LABEL - 1))
        )
        is_invalid = is_ambiguous & functools.reduce(operator.or_, reads_border)
    raise_if(is_invalid, _create_mask_fill_error, max_label, max_below)


def _create_mask_fill_error(max_label: int, max_below: int) -> ValueError:
    """Describe masks with the largest label `max_label`, and `max_below` among those < 255."""
    if max_label > _IGNORE_LABEL:
        cause = f"labels up to {max_label}"
    else:
        cause = "both 254 and 255" if max_below else "only 0 and 255"
    return ValueError(
        f"mask_fill defaults to 255, the usual ignore label, but masks contain {cause}, so 255 "
        "may be a class. Set the border label, as in Pipeline(*steps, mask_fill=0)."
    )
