"""Steps that select an operation at random for each image.

`OneOf` selects among the user's steps, and a *policy* among torchvision's fourteen operations.
A policy's *magnitude* ranges from 0 to 30. Dividing it by 30 and attaching a random sign gives
a *fraction* in [−1, 1]. An operation's parameter is that fraction of its limit, which the
policy defines in `_OperationLimits`.
"""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxreg._core import STATIC, Interval, PyTree, Scalar
from jaxreg.augment import _color
from jaxreg.augment._batching import switch_per_example
from jaxreg.augment._context import PipelineContext
from jaxreg.augment._images import (
    Batch,
    Size,
    cast_saturating,
    convert_to_float,
    expand_to_batch,
    get_white_level,
)
from jaxreg.augment._pipeline import Step, apply_steps, check_steps, list_leaf_steps
from jaxreg.augment._random import StepSampler
from jaxreg.augment._warp import Warp

# Takes a batch, a parameter per image and the white level.
type _ColorOperation = Callable[[jax.Array, jax.Array, int], jax.Array]

_COLOR_OPERATIONS: dict[str, _ColorOperation] = {
    "brightness": lambda x, factor, _: cast_saturating(convert_to_float(x) * factor, x.dtype),
    "color": lambda x, factor, _: _color.scale_around_center(
        x, _color.convert_to_grayscale(x), factor
    ),
    "contrast": lambda x, factor, _: _color.scale_around_center(
        x, _color.convert_to_grayscale(_color.compute_channel_means(x)), factor
    ),
    "sharpness": lambda x, factor, _: _color.adjust_sharpness(x, factor),
    "posterize": _color.apply_posterize,
    "solarize": _color.apply_solarize,
    "autocontrast": lambda x, _, white: _color.apply_autocontrast(x, white),
    "equalize": lambda x, _, white: _color.apply_equalize(x, white),
}
_GEOMETRIC_OPERATIONS = "shear_x", "shear_y", "shift_x", "shift_y", "rotate"
_OPERATIONS = "identity", *_GEOMETRIC_OPERATIONS, *_COLOR_OPERATIONS
_MAX_MAGNITUDE = 30
_MAGNITUDE_RANGE = Interval(0, _MAX_MAGNITUDE, include_low=True, include_high=True)


class _OperationLimits(NamedTuple):
    """The parameters of the operations at magnitude 30.

    Attributes:
        shear: The slope of a shear.
        shift: The vertical and the horizontal translation, in pixels.
        degrees: The angle of a rotation.
        enhance: The distance from 1 of the brightness, color, contrast and sharpness factors.
        dropped_bits: The number of bits that posterizing removes.
    """

    shear: float
    shift: tuple[float, float]
    degrees: float
    enhance: float
    dropped_bits: int


def _compute_parameters(
    indices: jax.Array, fractions: jax.Array, limits: _OperationLimits, size: Size
) -> jax.Array:
    """Return a row per image: a color parameter, and a warp's 2×2 matrix and offset.

    `indices` holds each image's index into `_OPERATIONS`, and `fractions` its fraction.
    """

    def select_magnitude(name: str, value: jax.Array, default: Scalar = 0) -> jax.Array:
        return jnp.where(indices == _OPERATIONS.index(name), value, default)

    def compute_shift(name: str, limit: float) -> jax.Array:
        # The factor 1 + 1e-6 prevents rounding error from truncating away a whole pixel.
        return select_magnitude(name, jnp.trunc(limit * (1 + 1e-6) * fractions))

    color = select_magnitude("solarize", 1 - abs(fractions), 1 + limits.enhance * fractions)
    color = select_magnitude(
        "posterize", 8 - jnp.rint(limits.dropped_bits * abs(fractions)), color
    )
    shear_x = select_magnitude("shear_x", limits.shear * fractions)
    shear_y = select_magnitude("shear_y", limits.shear * fractions)
    angle = select_magnitude("rotate", jnp.deg2rad(limits.degrees * fractions))
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    # The fixed point of a shear is the top left corner, but a `Warp` is about the center.
    down = shear_y * (size[1] / 2) - compute_shift("shift_y", limits.shift[0])
    right = shear_x * (size[0] / 2) - compute_shift("shift_x", limits.shift[1])
    return jnp.stack([color, cos, sin + shear_y, shear_x - sin, cos, down, right], 1)


class _Policy(Step):
    """The base class of the policies. Each subclass has a `magnitude` field."""

    interpolation: Literal["nearest", "bilinear"] = dataclasses.field(
        default="nearest", kw_only=True, metadata=STATIC
    )
    _needs_unit_range = _needs_gray_or_rgb = _reads_border = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_setting("magnitude", vars(self)["magnitude"], _MAGNITUDE_RANGE)
        if self.interpolation not in ("nearest", "bilinear"):
            raise ValueError(
                f"interpolation must be 'nearest' or 'bilinear', got {self.interpolation!r}."
            )

    def _get_limits(self, size: Size) -> _OperationLimits:
        """Return the parameters at magnitude 30 for images of `size`."""
        raise NotImplementedError

    def _sample_magnitudes(self, sampler: StepSampler) -> list[jax.Array]:
        """Return one magnitude for each operation that is applied in sequence."""
        raise NotImplementedError

    def _apply(self, context: PipelineContext, sampler: StepSampler, batch: Batch) -> Batch:
        indices, fractions = [], []
        for magnitude in self._sample_magnitudes(sampler):
            index = sampler.sample_integers(len(_OPERATIONS) - 1)
            indices.append(sampler.select_if_active(index, 0))
            fractions.append((2 * sampler.sample_integers(1) - 1) * magnitude / _MAX_MAGNITUDE)
        if not indices:
            return batch
        size, white = batch[0].shape[1:3], get_white_level(context.dtype)
        limits, use_nearest = self._get_limits(size), self.interpolation == "nearest"

        def apply_warp(example: Batch, parameters: jax.Array) -> Batch:
            _, a, b, c, d, down, right = parameters.T
            warp = Warp(size, ((a, b), (c, d)), (down, right), use_nearest=use_nearest)
            images, masks = context.apply_warps([warp], example)
            return context.canonicalize_dtype(images), masks

        def apply_color(
            operation: _ColorOperation, example: Batch, parameters: jax.Array
        ) -> Batch:
            def adjust_colors(x: jax.Array) -> jax.Array:
                x = _color.clip_to_unit_range(x, white)
                x = operation(x, expand_to_batch(parameters[:, 0]), white)
                return _color.clip_to_unit_range(x, white)

            return context.map_colors(adjust_colors, example[0]), example[1]

        # The identity is branch 0, and all geometric operations share branch 1.
        branches: list[Callable[..., Batch]] = [lambda example, _: example, apply_warp]
        branches += [functools.partial(apply_color, x) for x in _COLOR_OPERATIONS.values()]

        def apply_operation(carry: Batch, sample: PyTree) -> tuple[PyTree, None]:
            index, fraction = sample
            branch = jnp.maximum(index - len(_GEOMETRIC_OPERATIONS) + 1, 1)
            branch = jnp.where(index == 0, 0, branch)
            parameters = _compute_parameters(index, fraction, limits, size)
            return switch_per_example(branches, branch, carry, parameters), None

        samples = jnp.stack(indices).astype(jnp.int32), jnp.stack(fractions)
        batch = context.canonicalize_dtype(batch[0]), batch[1]
        return jax.lax.scan(apply_operation, batch, samples)[0]


class TrivialAugment(_Policy):
    """Apply one of fourteen operations at one of 31 magnitudes, both sampled uniformly.

    It has the operations and ranges of torchvision's `TrivialAugmentWide`.

    Args:
        magnitude: The maximum magnitude, from 0 to 30. A lower value scales down all ranges.
        p: The probability of applying the step to each image.
        interpolation: `"nearest"`, as in torchvision, or `"bilinear"`.

    References:
        Müller and Hutter (2021), "TrivialAugment", arXiv 2103.10158.

    Examples:
        >>> TrivialAugment()(jax.random.key(0), np.zeros((5, 8, 8, 3), np.uint8)).shape
        (5, 8, 8, 3)
    """

    magnitude: Scalar = _MAX_MAGNITUDE

    def _get_limits(self, size: Size) -> _OperationLimits:
        return _OperationLimits(0.99, shift=(32, 32), degrees=135, enhance=0.99, dropped_bits=6)

    def _sample_magnitudes(self, sampler: StepSampler) -> list[jax.Array]:
        magnitudes = sampler.sample_integers(_MAX_MAGNITUDE)
        return [magnitudes * (sampler.as_array(self.magnitude) / _MAX_MAGNITUDE)]


class RandAugment(_Policy):
    """Apply `num_ops` of fourteen operations in sequence to each image, at a fixed magnitude.

    It has the operations and ranges of torchvision's `RandAugment`.

    Args:
        num_ops: The number of operations, which are sampled with replacement. With 0, the
            images are unchanged.
        magnitude: The magnitude, from 0 to 30. It need not be an integer.
        p: The probability of applying the step to each image.
        interpolation: `"nearest"`, as in torchvision, or `"bilinear"`.

    References:
        Cubuk et al. (2020), "RandAugment", arXiv 1909.13719.

    Examples:
        >>> RandAugment(2, 9)(jax.random.key(0), np.zeros((5, 8, 8, 3), np.uint8)).shape
        (5, 8, 8, 3)
    """

    num_ops: int = dataclasses.field(default=2, metadata=STATIC)
    magnitude: Scalar = 9

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.num_ops, numbers.Integral) or self.num_ops < 0:
            raise ValueError(f"num_ops must be a non-negative integer, got {self.num_ops!r}.")

    def _list_leaf_steps(self) -> list[Step]:
        # With num_ops=0, the requirements on the images and masks do not apply.
        return [self] if self.num_ops else []

    def _get_limits(self, size: Size) -> _OperationLimits:
        shift = 150 / 331 * size[0], 150 / 331 * size[1]
        return _OperationLimits(shear=0.3, shift=shift, degrees=30, enhance=0.9, dropped_bits=4)

    def _sample_magnitudes(self, sampler: StepSampler) -> list[jax.Array]:
        return [sampler.as_array(self.magnitude)] * self.num_ops


class OneOf(Step):
    """Apply one of `steps`, selected uniformly at random, to each image.

    Args:
        steps: Steps that produce images of the same size. The selected step applies with its
            own probability `p`.
        p: The probability of applying any step to each image.

    Examples:
        >>> step = OneOf(jaxreg.augment.Solarize(0), jaxreg.augment.Posterize(1))
        >>> np.unique(step(jax.random.key(0), np.full((20, 1, 1, 1), 200, np.uint8))).tolist()
        [55, 128]
    """

    steps: tuple[Step, ...]

    def __init__(self, *steps: Step, p: Scalar = 1.0) -> None:
        vars(self).update(steps=steps, p=p, _is_valid=None)
        super().__post_init__()
        if not steps:
            raise ValueError("OneOf needs at least one step, got none.")
        check_steps("OneOf", steps)
        for step in steps:
            if step._is_valid is not None:
                self._add_traced_check(step._is_valid)

    def _list_leaf_steps(self) -> list[Step]:
        return list_leaf_steps(self.steps)

    def _apply(self, context: PipelineContext, sampler: StepSampler, batch: Batch) -> Batch:
        def apply_branch(
            step: Step, example: Batch, seed: jax.Array, is_active: jax.Array
        ) -> tuple[Batch, jax.Array]:
            """Return `example` after `step`, and whether the step's size checks passed."""
            # An inactive step runs with p=0, because it may still have to change the size.
            p = jnp.where(is_active, sampler.as_array(step.p), 0)
            step_sampler = StepSampler(seed[0], 1, sampler.dtype, p)
            images, masks = apply_steps(context, [(step, step_sampler)], example)
            example = context.canonicalize_dtype(images), masks
            return example, jnp.array(step_sampler.size_checks, bool).all()[None]

        branches = [functools.partial(apply_branch, step) for step in self.steps]
        inputs = batch, sampler.sample_seeds(), sampler.is_active
        specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), inputs)
        sizes = [jax.eval_shape(branch, *specs)[0][0].shape[1:3] for branch in branches]
        if len(set(sizes)) > 1:
            pairs = zip(self.steps, sizes, strict=True)
            details = ", ".join(f"{type(step).__name__} gives {size}" for step, size in pairs)
            raise ValueError(
                f"The steps of OneOf must give the same size, but {details}. Move the step "
                "that changes the size before or after OneOf."
            )
        indices = sampler.sample_integers(len(branches) - 1).astype(jnp.int32)
        batch, is_valid = switch_per_example(branches, indices, *inputs)
        if any(step._has_size_checks for step in self._list_leaf_steps()):
            sampler.size_checks.append(is_valid.all())
        return batch

    def __repr__(self) -> str:
        return f"OneOf({', '.join(map(repr, self.steps))}, p={self.p!r})"
