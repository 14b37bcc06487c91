"""Search ranges for `tune`. Each extends from no regularization to too much."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike

from jaxreg._core import FINITE, NON_NEGATIVE, as_host_array, check_count
from jaxreg.transforms import as_schedule
from jaxreg.tuning import Between, between

__all__ = ["decay", "dropout", "geometry", "noise", "smoothing"]

# Longer schedules and larger inputs are subsampled.
_MAX_SAMPLED_STEPS = 10_000
_MAX_SAMPLED_ENTRIES = 10_000_000


def decay(learning_rate: optax.ScalarOrSchedule, steps: int) -> Between:
    """Return a range of `L2` strengths for `decoupled` or `decay`.

    Weight decay has a timescale of about 1 / (rate · strength) steps. Over this range, that
    timescale falls from 100 times the length of the run to 1% of it, and in the middle it
    equals the run. The upper bound is capped so that no step more than halves a weight.

    Args:
        learning_rate: The learning rate or schedule that you pass to `decoupled`.
        steps: The number of updates in a run: epochs times batches per epoch.

    Returns:
        A logarithmic range.

    References:
        Wang and Aitchison (2024), "How to set AdamW's weight decay as you scale model and
        dataset size", arXiv 2405.13698.

    Examples:
        >>> jaxreg.ranges.decay(1e-3, steps=10_000)
        between(0.001, 10, log=True)
    """
    check_count("steps", steps)
    schedule = as_schedule(learning_rate)
    sampled_steps = np.linspace(0, steps - 1, min(steps, _MAX_SAMPLED_STEPS)).round()
    rates = np.asarray(jax.vmap(schedule)(jnp.asarray(sampled_steps, int)), float)
    NON_NEGATIVE.check("learning_rate", rates)
    if not rates.any():
        raise ValueError(f"learning_rate is 0 in all {steps} steps, so nothing would decay.")
    rate_sum = rates.mean() * steps
    return between(0.01 / rate_sum, min(100 / rate_sum, 0.5 / rates.max()), log=True)


def dropout() -> Between:
    """Return a range of rates for `dropout`.

    Returns:
        A linear range.

    Examples:
        >>> jaxreg.ranges.dropout()
        between(0, 0.8)
    """
    return between(0, 0.8)


def smoothing() -> Between:
    """Return a range of `alpha` for `optax.smooth_labels`.

    Returns:
        A linear range.

    Examples:
        >>> jaxreg.ranges.smoothing()
        between(0, 0.5)
    """
    return between(0, 0.5)


def noise(inputs: ArrayLike) -> Between:
    """Return a range of standard deviations for Gaussian noise on `inputs`.

    The upper bound is the median standard deviation of the non-constant features. For uint8 and
    uint16 images it is a fraction of the dtype's maximum, as `augment.Noise` expects.

    Args:
        inputs: The training inputs, with one row per example, in the units in which the noise
            is added. One noise level suits all features only if they have the same scale.

    Returns:
        A linear range.

    Examples:
        >>> jaxreg.ranges.noise([[0.0, 1.0], [4.0, 5.0]])
        between(0, 2)
    """
    x = as_host_array("inputs", inputs)
    if not x.ndim or len(x) < 2:
        raise ValueError(f"inputs must have at least 2 rows, got shape {x.shape}.")
    FINITE.check("inputs", x)
    if x.size > _MAX_SAMPLED_ENTRIES:
        row_count = max(_MAX_SAMPLED_ENTRIES // x[0].size, 2)
        x = x[np.random.default_rng(0).choice(len(x), row_count, replace=False)]
    is_image = x.ndim >= 3 and x.dtype in (np.uint8, np.uint16)
    is_varying = (x != x[0]).any(0)
    if not is_varying.any():
        raise ValueError("All rows of inputs are equal, so they have no variance.")
    std = np.median(np.asarray(x.astype(float).std(0))[is_varying])
    return between(0, std / (np.iinfo(x.dtype).max if is_image else 1))


def geometry() -> dict[str, Between]:
    """Return ranges of magnitudes for `augment.Rotate`, `augment.Zoom` and `augment.Shift`.

    Returns:
        A range for each, under the keys "rotate", "zoom" and "shift".

    Examples:
        >>> jaxreg.ranges.geometry()
        {'rotate': between(0, 30), 'zoom': between(0, 0.3), 'shift': between(0, 0.2)}
    """
    return {"rotate": between(0, 30), "zoom": between(0, 0.3), "shift": between(0, 0.2)}
