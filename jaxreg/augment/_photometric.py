"""Steps that change pixel values, and leave masks and alpha channels unchanged.

*White* is the white level: 1 for floats, 255 for uint8 and 65535 for uint16. An *arithmetic*
step computes in floats; it clips integer images to their range without rounding them, and does
not clip float images. A *tonal* step maps each intensity through a curve, which requires known
black and white levels; it first rounds integer images and clips float images to [0, 1].
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import FINITE, NON_NEGATIVE, POSITIVE, PROBABILITY, Interval, Scalar
from jaxreg.augment import _color
from jaxreg.augment._context import PipelineContext
from jaxreg.augment._images import Batch, clip_to_dtype, expand_to_batch, get_white_level
from jaxreg.augment._pipeline import Step
from jaxreg.augment._random import Bounds, StepSampler
from jaxreg.augment._ranged_step import RangedStep


class _ArithmeticStep(Step):
    def _apply(self, context: PipelineContext, sampler: StepSampler, batch: Batch) -> Batch:
        images, dtype = batch[0].astype(sampler.dtype), context.dtype
        images = context.map_colors(lambda x: self._adjust_colors(sampler, x, dtype), images)
        return clip_to_dtype(images, dtype), batch[1]

    def _adjust_colors(self, sampler: StepSampler, x: jax.Array, dtype: np.dtype) -> jax.Array:
        """Transform `x`, a float batch of color channels in the units of the user's `dtype`."""
        raise NotImplementedError


class Brightness(RangedStep, _ArithmeticStep):
    """Add a uniformly sampled offset b to the whole image: x + b · white.

    White is 1 for floats, 255 for uint8 and 65535 for uint16. Only integers are clipped.

    Args:
        low: The minimum of b. Without `high`, a number m means the range −m to m, and a pair
            is the range.
        high: The maximum of b.
        p: The probability of applying the step to each image.

    Examples:
        >>> Brightness(0.2, 0.2)(jax.random.key(0), np.uint8([[[10], [250]]])).ravel().tolist()
        [61, 255]
    """

    def _adjust_colors(self, sampler: StepSampler, x: jax.Array, dtype: np.dtype) -> jax.Array:
        return x + expand_to_batch(self._sample_magnitude(sampler) * get_white_level(dtype))


class _EnhancementStep(RangedStep, _ArithmeticStep):
    """Scales the distance from a reference image by a factor, like Pillow's `ImageEnhance`."""

    _identity = 1.0
    _valid_range = NON_NEGATIVE

    def _sample_factor(self, sampler: StepSampler) -> jax.Array:
        return expand_to_batch(self._sample_magnitude(sampler))


class Contrast(_EnhancementStep):
    """Scale the distance from each channel's mean: mean + c · (x − mean).

    Args:
        low: The minimum of the uniformly sampled factor c, at least 0. Without `high`, a number
            m means the range 1 − m to 1 + m, and a pair is the range.
        high: The maximum of c.
        p: The probability of applying the step to each image.

    Examples:
        >>> Contrast(2, 2)(jax.random.key(0), np.uint8([[[40], [60]]])).ravel().tolist()
        [30, 70]
    """

    def _adjust_colors(self, sampler: StepSampler, x: jax.Array, dtype: np.dtype) -> jax.Array:
        means = _color.compute_channel_means(x)
        return _color.scale_around_center(x, means, self._sample_factor(sampler))


class Saturation(_EnhancementStep):
    """Scale each pixel's distance from gray: gray + c · (x − gray).

    Gray is the BT.601 luma for three channels, and the mean for any other number of channels.

    Args:
        low: The minimum of the uniformly sampled factor c, at least 0. Without `high`, a number
            m means the range 1 − m to 1 + m, and a pair is the range.
        high: The maximum of c.
        p: The probability of applying the step to each image.

    Examples:
        >>> Saturation(0, 0)(jax.random.key(0), np.uint8([[[100, 0, 0]]])).ravel().tolist()
        [30, 30, 30]
    """

    def _adjust_colors(self, sampler: StepSampler, x: jax.Array, dtype: np.dtype) -> jax.Array:
        return _color.scale_around_center(
            x, _color.convert_to_grayscale(x), self._sample_factor(sampler)
        )


class Sharpness(_EnhancementStep):
    """Scale the distance from a blurred copy: blurred + c · (x − blurred).

    The blur is Pillow's 3×3 filter. The outermost pixels are unchanged.

    Args:
        low: The minimum of the uniformly sampled factor c, at least 0. Below 1 it blurs, and
            above 1 it sharpens. Without `high`, a number m means the range 1 − m to 1 + m, and
            a pair is the range.
        high: The maximum of c.
        p: The probability of applying the step to each image.

    Examples:
        >>> dot = np.pad(np.uint8([[130]]), 1)[..., None]
        >>> int(Sharpness(0, 0)(jax.random.key(0), dot)[1, 1, 0])
        50
    """

    def _adjust_colors(self, sampler: StepSampler, x: jax.Array, dtype: np.dtype) -> jax.Array:
        return _color.adjust_sharpness(x, self._sample_factor(sampler))


class Noise(_ArithmeticStep):
    """Add Gaussian noise to every value: x + std · white · N(0, 1).

    Args:
        std: The standard deviation, as a fraction of white: 1 for floats and 255 for uint8.
        p: The probability of applying the step to each image.

    Examples:
        >>> noisy = Noise(0.1)(jax.random.key(0), jnp.zeros((32, 32, 3)))
        >>> round(float(noisy.std()), 1)
        0.1
    """

    std: Scalar

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_setting("std", self.std, NON_NEGATIVE)

    def _adjust_colors(self, sampler: StepSampler, x: jax.Array, dtype: np.dtype) -> jax.Array:
        std = sampler.select_if_active(self.std, 0) * get_white_level(dtype)
        noise = sampler.sample_normal(math.prod(x.shape[1:])).reshape(x.shape)
        return x + expand_to_batch(std) * noise


class Erase(_ArithmeticStep):
    """Overwrite a random rectangle of the image. Masks are unchanged.

    Args:
        scale: The range of the rectangle's area, as a fraction of the image's.
        ratio: The range of the rectangle's width over its height.
        p: The probability of applying the step to each image.
        fill: The value to write, in the units of the image.

    References:
        Zhong et al. (2017), "Random Erasing Data Augmentation", arXiv 1708.04896.

    Examples:
        >>> step = Erase(scale=(0.25, 0.25), ratio=(1, 1))
        >>> float(step(jax.random.key(0), jnp.ones((8, 8, 1))).mean())
        0.75
    """

    scale: Bounds = (0.02, 0.33)
    ratio: Bounds = (0.3, 3.3)
    fill: Scalar = dataclasses.field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_bounds("scale", self.scale, PROBABILITY)
        self._check_bounds("ratio", self.ratio, POSITIVE)
        self._check_setting("fill", self.fill, FINITE)

    def _adjust_colors(self, sampler: StepSampler, x: jax.Array, dtype: np.dtype) -> jax.Array:
        sides, _ = sampler.sample_rectangle(x.shape[1:3], self.scale, self.ratio)
        sides = [sampler.select_if_active(jnp.rint(side), 0) for side in sides]
        is_erased = sampler.sample_box_mask(x.shape[1:3], sides)
        return jnp.where(is_erased, sampler.as_array(self.fill), x)


class _TonalStep(Step):
    _needs_unit_range = True

    def _apply(self, context: PipelineContext, sampler: StepSampler, batch: Batch) -> Batch:
        def adjust_colors(x: jax.Array) -> jax.Array:
            white = get_white_level(context.dtype)
            mapped = self._map_tones(sampler, _color.clip_to_unit_range(x, white), white)
            return jnp.where(expand_to_batch(sampler.is_active), mapped, x)

        return context.map_colors(adjust_colors, context.canonicalize_dtype(batch[0])), batch[1]

    def _map_tones(self, sampler: StepSampler, x: jax.Array, white: int) -> jax.Array:
        """Apply the tone curve to all images of `x`, whose values range from 0 to `white`."""
        raise NotImplementedError


class _RangedTonalStep(RangedStep, _TonalStep):
    """A tonal step for which a single argument is a fixed magnitude, not a symmetric range."""

    def _expand_to_bounds(self, value: Scalar) -> Bounds:
        return value, value


class Posterize(_RangedTonalStep):
    """Quantize each value to 8 bits and keep only the highest bits.

    Args:
        low: The minimum number of bits to keep, from 0 to 8. Without `high`, a number is the
            exact count, and a pair is the range. Both bounds are rounded to integers.
        high: The maximum number of bits. The count is sampled uniformly, bounds included.
        p: The probability of applying the step to each image.

    Examples:
        >>> Posterize(2)(jax.random.key(0), np.uint8([[[63], [64], [255]]])).ravel().tolist()
        [0, 64, 192]
    """

    _valid_range = Interval(0, 8, include_low=True, include_high=True)

    def _map_tones(self, sampler: StepSampler, x: jax.Array, white: int) -> jax.Array:
        low, high = (jnp.rint(sampler.as_array(bound)) for bound in (self.low, self.high))
        bits = low + sampler.sample_integers(high - low)
        return _color.apply_posterize(x, expand_to_batch(bits), white)


class Solarize(_RangedTonalStep):
    """Invert every value at or above a uniformly sampled threshold: white − x.

    Args:
        low: The minimum threshold, as a fraction of white. Without `high`, a number is the
            exact threshold, and a pair is the range.
        high: The maximum threshold.
        p: The probability of applying the step to each image.

    Examples:
        >>> Solarize(0.5)(jax.random.key(0), np.uint8([[[100], [200]]])).ravel().tolist()
        [100, 55]
    """

    _valid_range = PROBABILITY
    _range_name = "threshold, as a fraction of white,"

    def _map_tones(self, sampler: StepSampler, x: jax.Array, white: int) -> jax.Array:
        threshold = sampler.sample_uniform(self.low, self.high)
        return _color.apply_solarize(x, expand_to_batch(threshold), white)


class AutoContrast(_TonalStep):
    """Rescale each channel so that its minimum is black and its maximum is white.

    Args:
        p: The probability of applying the step to each image.

    Examples:
        >>> AutoContrast()(jax.random.key(0), np.uint8([[[50], [60], [100]]])).ravel().tolist()
        [0, 51, 255]
    """

    def _map_tones(self, sampler: StepSampler, x: jax.Array, white: int) -> jax.Array:
        return _color.apply_autocontrast(x, white)


class Equalize(_TonalStep):
    """Equalize the histogram of each channel over 256 levels, preserving the order of values.

    As in Pillow, a channel is unchanged unless at least 255 pixels are below its maximum.

    Args:
        p: The probability of applying the step to each image.

    Examples:
        >>> dim = np.repeat(np.uint8([10, 11, 12]), 255).reshape(45, 17, 1)
        >>> np.unique(Equalize()(jax.random.key(0), dim)).tolist()
        [0, 128, 255]
    """

    def _map_tones(self, sampler: StepSampler, x: jax.Array, white: int) -> jax.Array:
        return _color.apply_equalize(x, white)
