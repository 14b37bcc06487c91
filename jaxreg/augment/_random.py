"""Samples the random parameters of one augmentation step, independently for each image."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxreg._core import Scalar
from jaxreg.augment._images import Size
from jaxreg.noise import derive_seed, generate_bits, sample_normal, sample_uniform

type Bounds = tuple[Scalar, Scalar]

_RECTANGLE_ATTEMPTS = 10


class StepSampler:
    """The random stream of one step on a batch of `count` images.

    Each `sample_*` call derives a new seed from a counter, so the order of the calls determines
    the values. The results have one value per image.

    Attributes:
        dtype: The float dtype of the samples.
        probability: The probability that the step applies to an image.
        is_active: For each image, whether the step applies to it.
        size_checks: Traced booleans that a step appends, which are false if a traced setting is
            invalid for the image size. The pipeline reports them after the last step.
    """

    def __init__(self, seed: jax.Array, count: int, dtype: DTypeLike, p: Scalar) -> None:
        self._seeds = (derive_seed(seed, index) for index in itertools.count())
        self._count, self.dtype = count, dtype
        self.size_checks: list[jax.Array] = []
        self.probability = self.as_array(p)
        self.is_active = self.sample_uniform() < self.probability

    def as_array(self, value: ArrayLike) -> jax.Array:
        """Convert `value` to an array of the samples' dtype."""
        return jnp.asarray(value, self.dtype)

    def select_if_active(self, value: ArrayLike, default: ArrayLike) -> jax.Array:
        """Return `value` for the images that the step applies to, and `default` for others."""
        return jnp.where(self.is_active, self.as_array(value), self.as_array(default))

    def sample_seeds(self) -> jax.Array:
        """Sample a seed for each image, with shape (N, 2)."""
        return generate_bits(next(self._seeds), (self._count, 2))

    def sample_uniform(self, low: Scalar = 0, high: Scalar = 1, *shape: int) -> jax.Array:
        """Sample uniformly between `low` and `high`, with shape `(*shape, N)`."""
        fraction = self.as_array(sample_uniform(next(self._seeds), (*shape, self._count)))
        return self.as_array(low) + fraction * (self.as_array(high) - self.as_array(low))

    def sample_integers(self, high: Scalar) -> jax.Array:
        """Sample integers from 0 to `high` inclusive, as floats."""
        return jnp.minimum(jnp.floor(self.sample_uniform(0, high + 1)), high)

    def sample_normal(self, *shape: int) -> jax.Array:
        """Sample standard normal values, with shape `(N, *shape)`."""
        return self.as_array(sample_normal(next(self._seeds), (self._count, *shape)))

    def sample_rectangle(
        self, size: Size, scale: Bounds, ratio: Bounds
    ) -> tuple[list[jax.Array], jax.Array]:
        """Sample `[heights, widths]`, and return whether a sample fitted an image of `size`.

        `scale` bounds the fraction of the image's area, and `ratio` the width over the height.
        As in torchvision, the first of ten attempts that fits to the nearest pixel is used. A
        rectangle that still exceeds the image is shrunk, preserving its aspect ratio.
        """
        area = self.sample_uniform(*scale, _RECTANGLE_ATTEMPTS) * (size[0] * size[1])
        low, high = (jnp.log(self.as_array(bound)) for bound in ratio)
        sqrt_ratio = jnp.exp(self.sample_uniform(low, high, _RECTANGLE_ATTEMPTS) / 2)
        heights, widths = jnp.sqrt(area) / sqrt_ratio, jnp.sqrt(area) * sqrt_ratio
        fits = (heights < size[0] + 0.5) & (widths < size[1] + 0.5)
        first_fit = jnp.argmax(fits, 0, keepdims=True)
        height, width = (jnp.take_along_axis(x, first_fit, 0)[0] for x in (heights, widths))
        excess = jnp.maximum(jnp.maximum(height / size[0], width / size[1]), 1)
        return [height / excess, width / excess], fits.any(0)

    def sample_box_mask(self, size: Size, sides: Sequence[jax.Array]) -> jax.Array:
        """Return an (N, H, W, 1) mask of a box with integer `sides` at a uniform position."""
        starts = [self.sample_integers(n - side) for n, side in zip(size, sides, strict=True)]
        is_inside = []
        for length, start, side in zip(size, starts, sides, strict=True):
            offset = jnp.arange(length, dtype=start.dtype)[None] - start[:, None]
            is_inside.append((offset >= 0) & (offset < side[:, None]))
        return is_inside[0][:, :, None, None] & is_inside[1][:, None, :, None]
