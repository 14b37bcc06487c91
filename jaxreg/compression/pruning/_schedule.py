"""The schedule of `sparsify`, as a function of the step.

Sparsity first rises along a cubic *ramp*. Then the gradient of pruned weights fades out. On the
*fixing step* the zeros become exact and permanent, and only the kept weights train after it.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxreg._core import Scalar

# Tuned on a validation split of Fashion-MNIST. The first four are fractions of the run.
_UNSTRUCTURED_RAMP_END = 0.45
# A pretrained model needs the rest of the run to recover from losing whole groups.
_STRUCTURED_RAMP_END = 0.15
_FADE_START = 0.55
# Pruned latent weights keep crossing the cutoff, so the kept ones need steps without them.
_FIXED_START = 0.7
_PRUNED_GRADIENT_SCALE = 0.8
_MAX_CUTOFF_INTERVAL = 32


def compute_fixing_step(steps: Scalar) -> jax.Array:
    """Return the index of the update that fixes the zeros, in a run of `steps` updates."""
    return jnp.floor(_FIXED_START * (jnp.asarray(steps, jnp.float32) - 1))


def compute_ramp(progress: jax.Array, end: float) -> jax.Array:
    """Return a cubic that rises from 0 to 1 as `progress` goes from 0 to `end`."""
    return 1 - jnp.maximum(1 - progress / end, 0) ** 3


class SchedulePhase(NamedTuple):
    """The values of the schedule for one update.

    Attributes:
        ramp: The fraction of the target sparsity to apply.
        legacy_ramp: The `ramp` of the previous update under release 0.1.0.
        pruned_gradient_scale: The factor on the gradient of pruned weights.
        is_first: Whether this is the first update.
        is_search_step: Whether this update searches for new cutoffs.
        is_fixing: Whether this is the fixing step.
        was_fixed: Whether the zeros were fixed before this update.
        is_fixed: Whether the zeros are fixed after this update.
    """

    ramp: jax.Array
    legacy_ramp: jax.Array
    pruned_gradient_scale: jax.Array
    is_first: jax.Array
    is_search_step: jax.Array
    is_fixing: jax.Array
    was_fixed: jax.Array
    is_fixed: jax.Array

    @classmethod
    def from_step(cls, step: jax.Array, steps: Scalar, is_unstructured: bool) -> Self:
        """Return the phase of update `step` in a run of `steps` updates."""
        steps = jnp.asarray(steps, jnp.float32)
        fixing_step = compute_fixing_step(steps).astype(step.dtype)
        progress = (step + 1).astype(jnp.float32) / steps
        ramp_end = _UNSTRUCTURED_RAMP_END if is_unstructured else _STRUCTURED_RAMP_END
        fade = jnp.clip((_FIXED_START - progress) / (_FIXED_START - _FADE_START), 0, 1)
        interval = jnp.clip(steps // 50, 1, _MAX_CUTOFF_INTERVAL).astype(step.dtype)
        is_fixing, is_fixed = step == fixing_step, step >= fixing_step
        return cls(
            ramp=jnp.where(is_fixed, 1, compute_ramp(progress, ramp_end)),
            legacy_ramp=compute_ramp(step.astype(jnp.float32) / steps, _UNSTRUCTURED_RAMP_END),
            pruned_gradient_scale=_PRUNED_GRADIENT_SCALE * fade,
            is_first=step == 0,
            is_search_step=is_fixing | ((step < fixing_step) & (step % interval == 0)),
            is_fixing=is_fixing,
            was_fixed=step > fixing_step,
            is_fixed=is_fixed,
        )
