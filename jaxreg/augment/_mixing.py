"""`mixup` and `cutmix`: mix each image and its target with those of a random *partner*.

The partner is another image of the same batch. The *fraction* λ is the partner's weight in the
result. *Targets* are float vectors of length K; class labels are converted to one-hot targets.
"""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreg._core import (
    NON_NEGATIVE,
    PROBABILITY,
    Scalar,
    as_array,
    check_key,
    check_scalar,
    get_compute_dtype,
    is_float,
    is_traced,
)
from jaxreg.augment._checks import convert_images
from jaxreg.augment._images import (
    cast_saturating,
    expand_to_batch,
    flatten_batch_axes,
    get_working_dtype,
)
from jaxreg.augment._random import StepSampler
from jaxreg.noise import draw_seed

# Below this, the logarithms inside `jax.random.beta` overflow.
_MIN_ALPHA = 1e-30


def mixup(
    key: jax.Array,
    images: ArrayLike,
    labels: ArrayLike,
    num_classes: int | None = None,
    *,
    alpha: Scalar = 0.2,
    p: Scalar = 1.0,
) -> tuple[jax.Array, jax.Array]:
    """Blend each image with another, with a weight λ sampled from Beta(alpha, alpha).

    An image x and its partner x′ from the same batch give (1 − λ)x + λx′. Their targets are
    blended with the same weight.

    Args:
        key: A JAX random key.
        images: An array of shape (..., H, W, C), with at least one batch axis.
        labels: Class indices of shape (...), or target vectors of shape (..., K).
        num_classes: The number of classes K. Required if `labels` are class indices.
        alpha: The concentration. Larger values give λ closer to 0.5, and 0 disables mixing.
        p: The probability of mixing each image.

    Returns:
        The images in their input dtype, and float targets of shape (..., K).

    References:
        Zhang, Cissé, Dauphin and Lopez-Paz (2018), "mixup: Beyond Empirical Risk Minimization",
        arXiv 1710.09412.

    Examples:
        >>> images = jnp.stack([jnp.zeros((8, 8, 1)), jnp.ones((8, 8, 1))])
        >>> mixed, targets = mixup(jax.random.key(0), images, [0, 1], num_classes=2)
        >>> bool(jnp.allclose(mixed[:, 0, 0, 0], targets[:, 1], atol=1e-6))
        True
    """
    return _run_mixing("mixup", key, images, labels, num_classes, alpha, p)


def cutmix(
    key: jax.Array,
    images: ArrayLike,
    labels: ArrayLike,
    num_classes: int | None = None,
    *,
    alpha: Scalar = 1.0,
    p: Scalar = 1.0,
) -> tuple[jax.Array, jax.Array]:
    """Paste a box from another image into each image, and mix the targets by area.

    The box's fraction of the area is sampled from Beta(alpha, alpha), and its sides are rounded
    to integers. With λ for the fraction after rounding, the target is (1 − λ)y + λy′.

    Args:
        key: A JAX random key.
        images: An array of shape (..., H, W, C), with at least one batch axis.
        labels: Class indices of shape (...), or target vectors of shape (..., K).
        num_classes: The number of classes K. Required if `labels` are class indices.
        alpha: The concentration. Larger values give λ closer to 0.5, and 0 disables mixing.
        p: The probability of mixing each image.

    Returns:
        The images in their input dtype, and float targets of shape (..., K).

    References:
        Yun et al. (2019), "CutMix: Regularization Strategy to Train Strong Classifiers with
        Localizable Features", arXiv 1905.04899.

    Examples:
        >>> images = jnp.stack([jnp.zeros((8, 8, 1)), jnp.ones((8, 8, 1))])
        >>> mixed, targets = cutmix(jax.random.key(0), images, [0, 1], num_classes=2)
        >>> bool(jnp.all(mixed.mean((1, 2, 3)) == targets[:, 1]))
        True
    """
    return _run_mixing("cutmix", key, images, labels, num_classes, alpha, p)


def _run_mixing(
    method: str,
    key: jax.Array,
    images: ArrayLike,
    labels: ArrayLike,
    num_classes: int | None,
    alpha: Scalar,
    p: Scalar,
) -> tuple[jax.Array, jax.Array]:
    """Validate the arguments of `method`, which is "mixup" or "cutmix", and apply it."""
    check_key(method, key)
    check_scalar("alpha", alpha, NON_NEGATIVE)
    check_scalar("p", p, PROBABILITY)
    images, labels = convert_images(images), as_array("labels", labels)
    num_classes = None if num_classes is None else operator.index(num_classes)
    batch_shape = images.shape[:-3]
    if not batch_shape:
        raise ValueError(f"{method} needs a batch of images, got one of shape {images.shape}.")
    # An integer column holds class indices. It is a valid target only if all values are 0 or 1.
    if labels.shape == (*batch_shape, 1) and not is_float(labels):
        if num_classes not in (None, 1):
            labels = labels[..., 0]
        elif is_traced(labels):
            labels = jnp.where((labels == 0) | (labels == 1), labels.astype(float), jnp.nan)
        elif len(np.setdiff1d(labels, (0, 1))):
            raise ValueError(f"{method} needs num_classes, or float targets as labels.")
    if labels.shape == batch_shape:
        if num_classes is None:
            raise ValueError(f"{method} needs num_classes, or labels of shape (..., K).")
        if not is_traced(labels) and len(bad := np.setdiff1d(labels, np.arange(num_classes))):
            raise ValueError(f"labels must be integers in [0, {num_classes}), got {bad[0]}.")
    elif labels.shape[:-1] != batch_shape or num_classes not in (None, labels.shape[-1]):
        raise ValueError(
            f"labels must have shape {batch_shape}, with or without a last axis of "
            f"{num_classes or 'K'} classes, got shape {labels.shape}."
        )
    return _mix_batch(method, num_classes, key, images, labels, alpha, p)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _mix_batch(
    method: str,
    num_classes: int,
    key: jax.Array,
    images: jax.Array,
    labels: jax.Array,
    alpha: Scalar,
    p: Scalar,
) -> tuple[jax.Array, jax.Array]:
    """Return the mixed images and targets. Invalid traced arguments give NaN targets."""
    batch_shape, dtype = images.shape[:-3], get_working_dtype(images)
    x, targets = (flatten_batch_axes(array, batch_shape) for array in (images, labels))
    if targets.ndim == 1:
        one_hot = targets[:, None].astype(dtype) == jnp.arange(num_classes, dtype=dtype)[None]
        targets = jnp.where(one_hot.any(1, keepdims=True), one_hot.astype(dtype), jnp.nan)
    targets = targets.astype(get_compute_dtype(targets) if is_float(targets) else dtype)

    key, beta_key = jax.random.split(key)
    is_valid = NON_NEGATIVE.contains(alpha) & PROBABILITY.contains(p)
    is_enabled = is_valid & (alpha > _MIN_ALPHA)
    alpha = jnp.where(is_enabled, alpha, 1)
    sampler = StepSampler(draw_seed(key), len(x), dtype, jnp.where(is_enabled, p, 0))
    # Partners are neighbors in a random cycle, so that no image is paired with itself.
    cycle = jnp.argsort(sampler.sample_uniform())
    partners = jnp.zeros_like(cycle).at[cycle].set(jnp.roll(cycle, 1))
    fraction = jax.random.beta(beta_key, alpha, alpha, (len(x),), dtype)
    fraction = sampler.select_if_active(fraction, 0)
    other = x[partners]
    if method == "mixup":
        base = x.astype(dtype)
        mixed = base + expand_to_batch(fraction) * (other.astype(dtype) - base)
        mixed = cast_saturating(mixed, x.dtype)
        mixed = jnp.where(expand_to_batch(sampler.is_active), mixed, x)
    else:
        size = x.shape[1:3]
        sides = [jnp.rint(length * jnp.sqrt(fraction)) for length in size]
        mixed = jnp.where(sampler.sample_box_mask(size, sides), other, x)
        fraction = sides[0] * sides[1] / (size[0] * size[1])
    weight = fraction.astype(targets.dtype)[:, None]
    targets = (1 - weight) * targets + weight * jnp.where(weight == 0, 0, targets[partners])
    targets = jnp.where(is_valid, targets, jnp.nan)
    return mixed.reshape(images.shape), targets.reshape(*batch_shape, targets.shape[1])
