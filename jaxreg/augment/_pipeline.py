"""`Step` and `Pipeline`, and the compiled function that runs a pipeline.

A *step* is one random transformation. It is a pytree whose numeric settings are leaves, so they
can be traced and changing them causes no recompilation. A *pipeline* validates its inputs,
gives each step its own `StepSampler`, and applies the steps in order. Calling a step runs a
pipeline of that one step, which is why both classes are in this module.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreg._core import (
    FINITE,
    PROBABILITY,
    STATIC,
    Interval,
    PyTreeDataclass,
    Scalar,
    as_array,
    check_key,
    check_scalar,
    is_float,
    is_traced,
)
from jaxreg.augment import _checks
from jaxreg.augment._context import PipelineContext
from jaxreg.augment._images import (
    Batch,
    Size,
    cast_saturating,
    flatten_batch_axes,
    get_working_dtype,
)
from jaxreg.augment._random import Bounds, StepSampler
from jaxreg.augment._resampling import Border
from jaxreg.augment._warp import Warp
from jaxreg.noise import derive_seed, draw_seed


class Step(PyTreeDataclass):
    """The base class of all augmentation steps. Its numeric settings may be traced.

    Attributes:
        p: The probability of applying the step to each image.
    """

    p: Scalar = dataclasses.field(default=1.0, kw_only=True)
    # Whether all traced settings are in range, or None if no setting is traced.
    _is_valid: jax.Array | None = dataclasses.field(default=None, init=False, repr=False)

    # Whether float images must have 0 as black and 1 as white.
    _needs_unit_range = False
    _needs_gray_or_rgb = False
    # Whether the step may read from outside the image. Traced if a traced setting decides it.
    _reads_border: ClassVar[bool | jax.Array] = False
    # Whether the step appends to `StepSampler.size_checks`.
    _has_size_checks = False

    def __post_init__(self) -> None:
        self._check_setting("p", self.p, PROBABILITY)

    def __call__(
        self, key: jax.Array, images: ArrayLike, masks: ArrayLike | None = None
    ) -> Any:
        """Apply this step, as a `Pipeline` of only this step would.

        Args:
            key: A JAX random key. Each image gets independent random parameters from it.
            images: An array of shape (..., H, W, C).
            masks: Label maps of shape (..., H, W) or (..., H, W, K), to warp with the images.

        Returns:
            The augmented images, or `(images, masks)`, each in its input dtype.

        Examples:
            >>> jaxreg.augment.Flip()(jax.random.key(0), jnp.ones((5, 8, 8, 3))).shape
            (5, 8, 8, 3)
        """
        return Pipeline(self)(key, images, masks)

    def _apply(self, context: PipelineContext, sampler: StepSampler, batch: Batch) -> Batch:
        """Transform `batch`. A `GeometricStep` implements `_sample_warp` instead."""
        raise NotImplementedError

    def _list_leaf_steps(self) -> list["Step"]:
        """Return the steps that this step can apply: itself, unless it contains others."""
        return [self]

    def _check_setting(self, name: str, value: Scalar, valid_range: Interval) -> None:
        """Raise if `value` is outside `valid_range`. For a traced one, update `_is_valid`."""
        name = f"{type(self).__name__} {name}"
        check_scalar(name, value, valid_range)
        if is_traced(value):
            self._add_traced_check(valid_range.contains(value))
        else:
            valid_range.check_as_float(name, value)

    def _check_bounds(self, name: str, bounds: Bounds, valid_range: Interval) -> None:
        """Check that `bounds` is an ordered pair of settings in `valid_range`."""
        if not hasattr(bounds, "__len__") or len(bounds) != 2:
            raise TypeError(f"{type(self).__name__} {name} must be a pair, got {bounds!r}.")
        for bound in bounds:
            self._check_setting(name, bound, valid_range)
        low, high = bounds
        if is_traced(low) or is_traced(high):
            self._add_traced_check(low <= high)
        elif np.greater(low, high):
            raise ValueError(f"{type(self).__name__} {name} is reversed: {low} exceeds {high}.")

    def _add_traced_check(self, condition: bool | jax.Array) -> None:
        previous = self._is_valid
        vars(self)["_is_valid"] = condition if previous is None else previous & condition

    def __repr__(self) -> str:
        fields = sorted(self._get_fields(), key=lambda field: bool(field.kw_only))
        arguments = (f"{f.name}={getattr(self, f.name)!r}" for f in fields if f.repr)
        return f"{type(self).__name__}({', '.join(arguments)})"


class GeometricStep(Step):
    """A step that moves pixels. Adjacent ones are composed and share one resampling."""

    _reads_border = True

    def _sample_warp(self, sampler: StepSampler, size: Size) -> Warp:
        """Return the random warp of a batch of images of `size`."""
        raise NotImplementedError


class Pipeline(PyTreeDataclass):
    """A sequence of augmentation steps, called as `pipeline(key, images, masks=None)`.

    Adjacent geometric steps are composed into one resampling, so pixels are interpolated once.

    Args:
        steps: Steps such as `Flip()`, applied in order.
        border: The values outside the image: `"constant"` (`fill` and `mask_fill`),
            `"nearest"` (the edge pixel) or `"reflect"`.
        fill: The constant for images, in their units: one number, or one per channel. An alpha
            channel gets 0 unless `fill` has a number for it.
        mask_fill: The constant for masks. The default is 255, the usual ignore label, for
            integer masks (−1 for int8), and 0 for float and boolean masks. It is required for
            masks in which 255 may be a class.
        alpha: Whether the last channel is an alpha channel, which geometric steps move and
            color steps leave unchanged. The default is true for four channels.

    Examples:
        >>> pipeline = Pipeline(jaxreg.augment.Flip(p=1.0), jaxreg.augment.Brightness(0.2, 0.2))
        >>> image = np.array([[[10], [250]]], np.uint8)
        >>> pipeline(jax.random.key(0), image).ravel()
        Array([255,  61], dtype=uint8)
    """

    steps: tuple[Step, ...]
    border: Border = dataclasses.field(metadata=STATIC)
    fill: _checks.Fill
    mask_fill: int | float | None = dataclasses.field(metadata=STATIC)
    alpha: bool | None = dataclasses.field(metadata=STATIC)

    def __init__(
        self,
        *steps: Step,
        border: Border = "constant",
        fill: ArrayLike | Sequence[float] = 0,
        mask_fill: int | float | None = None,
        alpha: bool | None = None,
    ) -> None:
        hint = " To concatenate pipelines, use Pipeline(*first.steps, *second.steps)."
        check_steps("Pipeline", steps, hint)
        if border not in get_args(Border):
            raise ValueError(f"border must be one of {get_args(Border)}, got {border!r}.")
        FINITE.check("fill", fill)
        if mask_fill is not None and np.ndim(mask_fill):
            raise ValueError(f"mask_fill must be one number, got {mask_fill!r}.")
        if alpha not in (None, True, False):
            raise ValueError(f"alpha must be True, False or None, got {alpha!r}.")
        vars(self).update(steps=steps, border=border, mask_fill=mask_fill, alpha=alpha)
        vars(self)["fill"] = None if isinstance(fill, (int, float)) and fill == 0 else fill

    def __call__(
        self, key: jax.Array, images: ArrayLike, masks: ArrayLike | None = None
    ) -> Any:
        """Apply the steps in order.

        Args:
            key: A JAX random key. Each image gets independent random parameters from it.
            images: An array of shape (..., H, W, C).
            masks: Label maps of shape (..., H, W) or (..., H, W, K), to warp with the images.

        Returns:
            The augmented images, or `(images, masks)`, each in its input dtype.

        Examples:
            >>> pipeline = Pipeline(jaxreg.augment.Flip(p=1.0))
            >>> _, mask = pipeline(jax.random.key(0), jnp.ones((1, 2, 1)), jnp.array([[3, 7]]))
            >>> mask.tolist()
            [[7, 3]]
        """
        check_key("Augmentation", key)
        x = _checks.convert_images(images)
        names = [type(s).__name__ for s in list_leaf_steps(self.steps) if s._needs_unit_range]
        if names:
            # Under jit, the converted array is traced, but a NumPy input is still concrete.
            _checks.check_unit_range(names[0], images if isinstance(images, np.ndarray) else x)
        check_output = None
        if self.fill is not None:
            has_alpha = self._has_alpha(x)
            check_output = _checks.check_image_fill(self.fill, x, has_alpha, bool(names))
        masks = None if masks is None else self._convert_masks(masks, x)
        x, masks = _run_pipeline(self, key, x, masks)
        x = check_output(x) if check_output else x
        return x if masks is None else (x, masks)

    def _convert_masks(self, masks: ArrayLike, images: jax.Array) -> jax.Array:
        """Return `masks` as an array, after checking their shape and labels."""
        array = as_array("masks", masks)
        if images.shape[:-1] not in (array.shape, array.shape[:-1]):
            raise ValueError(
                f"masks must have shape {images.shape[:-1]}, with or without a channel axis, "
                f"to match the images, got shape {array.shape}."
            )
        if self.border == "constant" and self.mask_fill is None:
            labels = masks if isinstance(masks, np.ndarray) else array
            reads_border = [step._reads_border for step in list_leaf_steps(self.steps)]
            _checks.check_default_mask_fill(labels, reads_border)
        return array

    def _has_alpha(self, images: jax.Array) -> bool:
        """Return whether the last channel of `images` is an alpha channel."""
        if self.alpha and images.shape[-1] == 1:
            raise ValueError("alpha=True, but images have only one channel.")
        return images.shape[-1] == 4 if self.alpha is None else self.alpha

    def _create_context(self, images: jax.Array) -> PipelineContext:
        """Return the context for `images`. Raise if a step does not support their channels."""
        has_alpha = self._has_alpha(images)
        color_count = images.shape[-1] - has_alpha
        for step in list_leaf_steps(self.steps):
            name = type(step).__name__
            if self.alpha is None and color_count == 2 and step._needs_unit_range:
                raise ValueError(
                    f"{name} cannot infer whether the second of 2 channels is alpha. Pass "
                    "alpha=True or alpha=False to Pipeline."
                )
            if step._needs_gray_or_rgb and color_count not in (1, 3):
                raise ValueError(
                    f"{name} needs gray or RGB images, with or without alpha, but images have "
                    f"{color_count} color channels. Use OneOf with steps that support them."
                )
        return PipelineContext(images.dtype, has_alpha, self.border, self.fill, self.mask_fill)

    def __repr__(self) -> str:
        return f"Pipeline({', '.join(map(repr, self.steps))})"


def check_steps(caller: str, steps: Sequence[object], hint: str = "") -> None:
    """Raise unless all `steps` are `Step` instances. `hint` is appended to the message."""
    for step in steps:
        if not isinstance(step, Step):
            raise TypeError(
                f"{caller} takes steps such as Flip(), each as an argument, got {step!r}.{hint}"
            )


def list_leaf_steps(steps: Sequence[Step]) -> list[Step]:
    """Return `steps` with each container, such as `OneOf`, replaced by the steps in it."""
    return [leaf for step in steps for leaf in step._list_leaf_steps()]


def apply_steps(
    context: PipelineContext, steps: Sequence[tuple[Step, StepSampler]], batch: Batch
) -> Batch:
    """Apply (step, sampler) pairs in order, with one resampling per run of geometric steps."""
    warps: list[Warp] = []  # Sampled, and not yet applied.
    for step, sampler in steps:
        if isinstance(step, GeometricStep):
            size = warps[-1].size if warps else batch[0].shape[1:3]
            warps.append(step._sample_warp(sampler, size))
        else:
            batch = step._apply(context, sampler, context.apply_warps(warps, batch))
            warps = []
    return context.apply_warps(warps, batch)


@jax.jit
def _run_pipeline(
    pipeline: Pipeline, key: jax.Array, images: jax.Array, masks: jax.Array | None
) -> Batch:
    """Call `_augment_batch`, and preserve the sharding of `images` on an Explicit mesh."""
    run, sharding = functools.partial(_augment_batch, pipeline), jax.typeof(images).sharding
    if not sharding.mesh.explicit_axes:
        return run(key, images, masks)
    # Random parameters are sampled unsharded, so the compiler has to infer their sharding.
    mask_sharding = sharding.update(spec=jax.P(*sharding.spec[: images.ndim - 1]))
    out_sharding = sharding, None if masks is None else mask_sharding
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.auto_axes(run, out_sharding=out_sharding)(key, images, masks)


def _augment_batch(
    pipeline: Pipeline, key: jax.Array, images: jax.Array, masks: jax.Array | None
) -> Batch:
    """Flatten the batch axes, apply the steps, report invalid traced values, and unflatten."""
    context = pipeline._create_context(images)
    batch_shape, dtype, seed = images.shape[:-3], images.dtype, draw_seed(key)
    working_dtype = get_working_dtype(images)
    inputs, labels = flatten_batch_axes(images, batch_shape), None
    if masks is not None:
        labels = masks if masks.ndim == images.ndim else masks[..., None]
        labels = flatten_batch_axes(labels, batch_shape)
    steps = [
        (step, StepSampler(derive_seed(seed, i), len(inputs), working_dtype, step.p))
        for i, step in enumerate(pipeline.steps)
    ]
    x, labels = apply_steps(context, steps, (inputs, labels))

    for step, sampler in steps:
        for is_valid in jax.tree.leaves([step._is_valid, sampler.size_checks]):
            names = dict.fromkeys(type(s).__name__ for s in [step, *step._list_leaf_steps()])
            message = (
                f"A traced setting of {' or '.join(names)} is out of range. To find which, "
                "construct the step from Python numbers, outside jit."
            )
            x = _checks.fill_nan_or_raise(is_valid, message, x, dtype)
    if is_float(images) and any(s._needs_unit_range for s in list_leaf_steps(pipeline.steps)):
        x = jnp.where(_checks.is_in_unit_range(inputs), x, jnp.nan)

    x = cast_saturating(x, dtype).reshape(*batch_shape, *x.shape[1:])
    if masks is None or labels is None:
        return x, None
    return x, labels.reshape(x.shape[:-1] + masks.shape[x.ndim - 1 :])
