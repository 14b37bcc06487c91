"""Steps that move pixels. All but `Crop` preserve the image size.

Each step samples a `Warp`, which maps output coordinates to source coordinates. That is the
inverse of the motion of the image: zooming in by 2 has the matrix I / 2.

`Crop` selects a *window* of each image, and copies it after padding or resizes it. There,
`size` is the input size and `target` the output size. The *slack* along an axis is the padded
input length minus the window length, which is the range of the window's start.
"""

import functools
import itertools
from dataclasses import KW_ONLY, field
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import (
    NON_NEGATIVE,
    POSITIVE,
    STATIC,
    Interval,
    Scalar,
    check_count,
    is_traced,
)
from jaxreg.augment._images import Size, expand_to_batch
from jaxreg.augment._pipeline import GeometricStep
from jaxreg.augment._random import Bounds, StepSampler
from jaxreg.augment._ranged_step import RangedStep
from jaxreg.augment._resampling import resize_windows
from jaxreg.augment._warp import Warp

Direction = Literal["horizontal", "vertical", "both"]


class _DirectionalStep(GeometricStep):
    """A geometric step that acts on the vertical axis, the horizontal axis or both."""

    direction: Direction = field(default="both", kw_only=True, metadata=STATIC)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.direction not in get_args(Direction):
            raise ValueError(
                f"direction must be one of {get_args(Direction)}, got {self.direction!r}. "
                "A probability is passed as p=."
            )

    @property
    def _axis_mask(self) -> tuple[bool, bool]:
        """Whether the step changes the row coordinate, and whether the column coordinate."""
        return self.direction != "horizontal", self.direction != "vertical"


class Flip(_DirectionalStep):
    """Mirror the image.

    Args:
        direction: `"horizontal"` swaps left and right, and `"vertical"` swaps top and bottom.
            `"both"` samples the two flips independently.
        p: The probability of each flip.

    Examples:
        >>> Flip(p=1.0)(jax.random.key(0), np.uint8([[[1], [2], [3]]])).ravel().tolist()
        [3, 2, 1]
    """

    direction: Direction = field(default="horizontal", metadata=STATIC)
    p: Scalar = field(default=0.5, kw_only=True)
    _reads_border = False

    def _sample_warp(self, sampler: StepSampler, size: Size) -> Warp:
        axes = itertools.compress((1, 2), self._axis_mask)
        flips = {axis: sampler.sample_uniform() < sampler.probability for axis in axes}

        def flip_batch(batch: jax.Array) -> jax.Array:
            for axis, is_flipped in flips.items():
                batch = jnp.where(expand_to_batch(is_flipped), jnp.flip(batch, axis), batch)
            return batch

        row, column = (1 - 2 * sampler.as_array(flips[a]) if a in flips else 1 for a in (1, 2))
        return Warp(size, ((row, 0), (0, column)), use_nearest=True, fast_path=flip_batch)


class Rotate(RangedStep, GeometricStep):
    """Rotate counter-clockwise about the center, by a uniformly sampled angle.

    Args:
        low: The minimum angle, in degrees. Without `high`, a number m means the range −m to m,
            and a pair is the range.
        high: The maximum angle.
        p: The probability of applying the step to each image.

    Examples:
        >>> image = np.uint8([[1, 2], [3, 4]])[..., None]
        >>> Rotate(90, 90)(jax.random.key(0), image)[..., 0].tolist()
        [[2, 4], [1, 3]]
    """

    def _sample_warp(self, sampler: StepSampler, size: Size) -> Warp:
        angle = jnp.deg2rad(self._sample_magnitude(sampler))
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        return Warp(size, ((cos, sin), (-sin, cos)))


class Zoom(RangedStep, GeometricStep):
    """Scale about the center by a uniformly sampled factor, preserving the image size.

    Args:
        low: The minimum factor, above 0. Without `high`, a number m means the range 1 − m to
            1 + m, and a pair is the range.
        high: The maximum factor.
        p: The probability of applying the step to each image.

    Examples:
        >>> Zoom(2, 2)(jax.random.key(0), np.uint8([[[0], [20], [40]]])).ravel().tolist()
        [10, 20, 30]
    """

    _identity = 1.0
    _valid_range = POSITIVE

    def _sample_warp(self, sampler: StepSampler, size: Size) -> Warp:
        inverse = 1 / self._sample_magnitude(sampler)
        return Warp(size, ((inverse, 0), (0, inverse)))


class Shift(RangedStep, _DirectionalStep):
    """Translate down and right by uniformly sampled fractions of the height and the width.

    Args:
        low: The minimum fraction. Without `high`, a number m means the range −m to m, and a
            pair is the range.
        high: The maximum fraction.
        p: The probability of applying the step to each image.
        direction: `"horizontal"`, `"vertical"` or `"both"`, which samples a fraction for each.

    Examples:
        >>> step = Shift(0.25, 0.25, direction="horizontal")
        >>> step(jax.random.key(0), np.uint8([[[1], [2], [3], [4]]])).ravel().tolist()
        [0, 1, 2, 3]
    """

    def _sample_warp(self, sampler: StepSampler, size: Size) -> Warp:
        offset = [
            -length * self._sample_magnitude(sampler) if is_shifted else 0
            for length, is_shifted in zip(size, self._axis_mask, strict=True)
        ]
        return Warp(size, offset=offset)


class Shear(RangedStep, _DirectionalStep):
    """Shear by a uniformly sampled angle. A positive angle moves the top to the right.

    Args:
        low: The minimum angle, in degrees, above −90. Without `high`, a number m means the
            range −m to m, and a pair is the range.
        high: The maximum angle, below 90.
        p: The probability of applying the step to each image.
        direction: `"horizontal"`, `"vertical"` or `"both"`, which samples an angle for each.

    Examples:
        >>> bar = np.uint8([[0, 9, 0], [0, 9, 0], [0, 9, 0]])[..., None]
        >>> Shear(45, 45)(jax.random.key(0), bar)[..., 0].tolist()
        [[0, 0, 9], [0, 9, 0], [9, 0, 0]]
    """

    direction: Direction = field(default="horizontal", kw_only=True, metadata=STATIC)
    _valid_range = Interval(-90, 90)

    def _sample_warp(self, sampler: StepSampler, size: Size) -> Warp:
        vertical, horizontal = (
            jnp.tan(jnp.deg2rad(self._sample_magnitude(sampler))) if is_sheared else 0
            for is_sheared in self._axis_mask
        )
        # The product of the two shear matrices has determinant 1, so it preserves the area.
        return Warp(size, ((1 + vertical * horizontal, vertical), (horizontal, 1)))


class Distort(GeometricStep):
    """Apply an elastic distortion: a smooth random displacement of every pixel.

    Args:
        magnitude: The standard deviation of the displacements on the coarse grid from which
            the field is interpolated, as a fraction of the shorter side.
        cells: The number of grid points along the shorter side.
        p: The probability of applying the step to each image.

    References:
        Simard, Steinkraus and Platt (2003), "Best Practices for Convolutional Neural Networks
        Applied to Visual Document Analysis". Here the field is interpolated from a coarse grid.

    Examples:
        >>> Distort(0.05)(jax.random.key(0), jnp.ones((5, 8, 8, 3))).shape
        (5, 8, 8, 3)
    """

    magnitude: Scalar = 0.03
    cells: int = field(default=4, metadata=STATIC)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_setting("magnitude", self.magnitude, NON_NEGATIVE)
        self._check_setting("cells", self.cells, Interval(1, include_low=True))

    def _sample_warp(self, sampler: StepSampler, size: Size) -> Warp:
        grid_shape = (round(self.cells * length / min(size)) for length in size)
        std = expand_to_batch(sampler.select_if_active(self.magnitude, 0) * min(size))
        return Warp(size, displacements=std * sampler.sample_normal(2, *grid_shape))


class Crop(GeometricStep):
    """Crop a random window.

    `Crop(padding=4)` pads and crops at integer offsets, as is usual for CIFAR.
    `Crop(224, scale=(0.08, 1))` resizes a window of random area, as for ImageNet. An image to
    which the step does not apply gets the central window, or is resized as a whole.

    Args:
        size: The side length of the output, or (height, width). The default is the input size.
        p: The probability of applying the step to each image.
        padding: The number of fill pixels on each side. It cannot be combined with `scale`.
        scale: The range of the window's area, as a fraction of the image's.
        ratio: With `scale`, the range of the window's width over its height.
        antialias: With `scale`, whether to crop at integer offsets and resize as Pillow and
            torchvision do, averaging over all pixels when downscaling. This resampling is not
            shared with adjacent geometric steps.

    Examples:
        >>> Crop(4, scale=(0.5, 1))(jax.random.key(0), jnp.ones((5, 8, 8, 3))).shape
        (5, 4, 4, 3)
    """

    size: Any = field(default=None, metadata=STATIC)
    _: KW_ONLY
    padding: Scalar = 0
    scale: Bounds | None = None
    ratio: Bounds = (3 / 4, 4 / 3)
    antialias: bool = field(default=False, metadata=STATIC)
    # A static copy of a concrete `padding`, to reject an oversized window at trace time. It is
    # set only if `size` is, because each value of a static field compiles separately.
    _known_padding: int | None = field(default=None, init=False, repr=False, metadata=STATIC)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_setting("padding", self.padding, NON_NEGATIVE)
        self._check_bounds("ratio", self.ratio, POSITIVE)
        padding = None if is_traced(self.padding) else int(self.padding)
        if self.scale is not None:
            self._check_bounds("scale", self.scale, Interval(0, 1, include_high=True))
            if padding != 0:
                raise ValueError("Crop takes padding= or scale=, not both.")
        elif self.antialias:
            raise ValueError("Crop supports antialias=True only with scale=, which resizes.")
        if (size := self.size) is not None:
            if np.shape(size) not in ((), (2,)):
                raise ValueError(f"Crop size must be a side or (height, width), got {size}.")
            size = tuple(np.broadcast_to(size, 2).tolist())
            for side in size:
                check_count("Crop size", side)
            vars(self).update(size=size, _known_padding=padding)

    @property
    def _reads_border(self) -> bool | jax.Array:  # type: ignore[override]
        if self.scale is not None:
            return False
        padding = self.padding if self._known_padding is None else self._known_padding
        return padding >= 1 if is_traced(padding) else float(padding) >= 1

    @property
    def _has_size_checks(self) -> bool:  # type: ignore[override]
        return self.size is not None and self._known_padding is None

    def _sample_warp(self, sampler: StepSampler, size: Size) -> Warp:
        target = self.size or size
        if self.scale is None:
            return self._sample_padded_warp(sampler, size, target)
        sides, is_found = sampler.sample_rectangle(size, self.scale, self.ratio)
        # If no attempt fits, use the largest central window whose aspect ratio is in range.
        low, high = map(sampler.as_array, self.ratio)
        max_sides = jnp.minimum(size[0], size[1] / low), jnp.minimum(size[1], size[0] * high)
        sides = [
            sampler.select_if_active(jnp.where(is_found, side, max_side), length)
            for side, max_side, length in zip(sides, max_sides, size, strict=True)
        ]
        sample_warp = _sample_antialiased_warp if self.antialias else _sample_bilinear_warp
        return sample_warp(sampler, size, target, sides, is_found)

    def _sample_padded_warp(self, sampler: StepSampler, size: Size, target: Size) -> Warp:
        """Return the warp that copies a window of size `target` from the padded image."""
        padding, starts, offset = jnp.floor(sampler.as_array(self.padding)), [], []
        for length, side in zip(size, target, strict=True):
            if self._known_padding is not None and side > length + 2 * self._known_padding:
                raise ValueError(
                    f"Crop size {target} is larger than the padded image: size {size} with "
                    f"padding={self._known_padding}. To resize, pass scale=."
                )
            slack = length - side + 2 * padding
            if self._has_size_checks:
                sampler.size_checks.append(slack >= 0)
            starts.append(sampler.select_if_active(sampler.sample_integers(slack), slack // 2))
            offset.append(starts[-1] - slack / 2)

        def slice_window(image: jax.Array, top: jax.Array, left: jax.Array) -> jax.Array:
            corner = jnp.stack([top, left, 0 * top]).astype(jnp.uint32)
            return jax.lax.dynamic_slice(image, corner, (*target, image.shape[-1]))

        def slice_windows(batch: jax.Array) -> jax.Array:
            return jax.vmap(slice_window)(batch, *starts)

        fast_path = slice_windows if self._known_padding == 0 else None
        return Warp(target, offset=offset, use_nearest=True, fast_path=fast_path)


def _sample_bilinear_warp(
    sampler: StepSampler, size: Size, target: Size, sides: list[jax.Array], is_found: jax.Array
) -> Warp:
    """Return the warp that scales a window with `sides`, at a random offset, to `target`."""
    strides, offset = [], []
    for side, length, target_length in zip(sides, size, target, strict=True):
        # The first and last samples lie on pixel centers, so that no fill is interpolated in.
        span = jnp.maximum(side - 1, 0)
        strides.append(span / max(target_length - 1, 1))
        position = jnp.where(is_found, sampler.sample_uniform(-0.5, 0.5), 0)
        offset.append(position * (length - 1 - span))
    return Warp(target, ((strides[0], 0), (0, strides[1])), offset)


def _sample_antialiased_warp(
    sampler: StepSampler, size: Size, target: Size, sides: list[jax.Array], is_found: jax.Array
) -> Warp:
    """Return the warp that filters a window with rounded `sides` to the size `target`."""
    sides = [jnp.maximum(jnp.rint(side), 1) for side in sides]
    slacks = [length - side for length, side in zip(size, sides, strict=True)]
    starts = [jnp.where(is_found, sampler.sample_integers(x), x // 2) for x in slacks]
    matrix = (sides[0] / target[0], 0), (0, sides[1] / target[1])
    offset = starts[0] - slacks[0] / 2, starts[1] - slacks[1] / 2
    resize = functools.partial(resize_windows, starts=starts, sides=sides, size=target)
    return Warp(target, matrix, offset, resize=resize)
