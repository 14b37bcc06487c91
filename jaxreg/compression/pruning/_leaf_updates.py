"""The per-leaf arithmetic of `sparsify`. Each function is jitted, so a shape is traced once.

`weight` is a leaf of the model, and `latent` is its dense copy in the optimizer state. To
*adopt* a weight is to copy into `latent` a change that the caller made to it between updates.
"""

import functools

import jax
import jax.numpy as jnp

from jaxreg._core import (
    is_low_precision,
    mask_preserving_nan,
    multiply_by_real,
    upcast_to_float32,
)
from jaxreg.compression.pruning._cutoffs import Cutoffs, WeightGroups, is_above_cutoff
from jaxreg.compression.pruning._patterns import NOfM
from jaxreg.compression.pruning._schedule import SchedulePhase
from jaxreg.transforms import round_to_dtype

type MaskedWeight = tuple[jax.Array, jax.Array]
"""The weights that a latent leaf maps to, and the mask of those that are kept."""

TINY = 2.0**-60
# A larger relative change replaces a latent weight. A smaller one, as from a constraint,
# shifts it.
REPLACEMENT_THRESHOLD = 0.1
# Before a BatchNorm, pruned units that continued to train would keep displacing useful ones.
_PRUNED_UNIT_DECAY = 0.9
_SHRINKAGE_POWER = 6
_MIN_SHRINKAGE_FACTOR = 0.01
# Bounds the rounding error of the shrinkage factor, which is computed in float32.
_SHRINKAGE_TOLERANCE = 2.0**-18


@jax.jit
def scale_pruned_gradient(scale: jax.Array, weight: jax.Array, grad: jax.Array) -> jax.Array:
    """Multiply `grad` by `scale` where `weight` is zero."""
    return jnp.where(weight == 0, multiply_by_real(scale, grad), grad)


@functools.partial(jax.jit, static_argnums=(0, 1))
def apply_cutoff(
    shrinks: bool,
    groups: WeightGroups,
    phase: SchedulePhase,
    latent: jax.Array,
    scores: jax.Array,
    cutoffs: Cutoffs,
    position: jax.Array,
) -> MaskedWeight:
    """Zero the groups below `cutoffs[position]`. If `shrinks`, shrink those just above it."""
    grouped = latent.reshape(groups.shape)
    cutoff, ties = (
        jax.lax.dynamic_index_in_dim(x, position, keepdims=False, allow_negative_indices=False)
        for x in cutoffs
    )
    is_kept = jnp.where(phase.was_fixed, grouped != 0, is_above_cutoff(scores, cutoff, ties))
    if shrinks:
        grouped = multiply_by_real(_compute_shrinkage(cutoff, scores), grouped)
    return jnp.where(is_kept, grouped, 0).reshape(latent.shape), is_kept.reshape(latent.shape)


@functools.partial(jax.jit, static_argnums=(0, 1))
def apply_n_of_m(
    pattern: NOfM, groups: WeightGroups, phase: SchedulePhase, latent: jax.Array
) -> MaskedWeight:
    """Zero the smallest weights of each run, as far as `phase.ramp` has progressed."""
    grouped, scores = latent.reshape(groups.shape), groups.compute_scores(latent)
    is_kept = pattern.compute_run_mask(scores, groups.run_axis, phase.ramp)
    is_kept = jnp.where(phase.was_fixed, grouped != 0, is_kept)
    return jnp.where(is_kept, grouped, 0).reshape(latent.shape), is_kept.reshape(latent.shape)


def _compute_shrinkage(cutoff: jax.Array, scores: jax.Array) -> jax.Array:
    """Return the factor on a kept weight: near 0 at `cutoff`, and near 1 at twice `cutoff`."""
    ratio = cutoff / jnp.maximum(scores, TINY)
    return jnp.maximum(1 - ratio**_SHRINKAGE_POWER, _MIN_SHRINKAGE_FACTOR)


def _is_unchanged(weight: jax.Array, expected: jax.Array, latent: jax.Array) -> jax.Array:
    """Return where `weight` equals `expected`, up to the rounding of the previous update."""
    limits = jnp.finfo(weight.dtype)
    tolerance = (float(limits.eps) + _SHRINKAGE_TOLERANCE) * abs(latent) + float(limits.tiny)
    return abs(upcast_to_float32(weight) - expected) <= tolerance


@functools.partial(jax.jit, static_argnums=0)
def undo_legacy_shrinkage(
    groups: WeightGroups,
    phase: SchedulePhase,
    weight: jax.Array,
    latent: jax.Array,
    cutoff: jax.Array,
) -> jax.Array:
    """Replace `weight` by `latent` where it has the value that release 0.1.0 derived from that.

    That release shrank the kept weights of every pattern. When its state is resumed, such a
    weight would otherwise be adopted as if the caller had loaded it.
    """
    shrinkage = _compute_shrinkage(cutoff, groups.compute_scores(latent))
    shrunk = multiply_by_real(shrinkage, latent.reshape(groups.shape)).reshape(latent.shape)
    is_shrunk = (weight != 0) & _is_unchanged(weight, shrunk, latent)
    restored = jnp.where(is_shrunk, latent.astype(weight.dtype), weight)
    return jnp.where(phase.is_first | phase.was_fixed, weight, restored)


@functools.partial(jax.jit, static_argnums=(0, 1))
def adopt_n_of_m_weight(
    pattern: NOfM,
    groups: WeightGroups,
    phase: SchedulePhase,
    weight: jax.Array,
    latent: jax.Array,
) -> jax.Array:
    """Return `adopt_weight` for N:M, whose previous mask is not stored and must be inferred."""
    scores, axis = groups.compute_scores(latent), groups.run_axis
    is_best = pattern.compute_run_mask(scores, axis, jnp.ones_like(phase.legacy_ramp))
    cutoff = phase.legacy_ramp * jnp.max(jnp.where(is_best, 0, scores), axis, keepdims=True)
    weight = undo_legacy_shrinkage(groups, phase, weight, latent, cutoff)
    # A zero counts as pruned if its run still has N unchanged non-zero weights.
    is_intact = (weight != 0) & _is_unchanged(weight, latent, latent)
    intact_counts = is_intact.reshape(groups.shape).sum(axis, keepdims=True)
    is_pruned = (intact_counts >= pattern.keep_count) & (weight == 0).reshape(groups.shape)
    expected = jnp.where(is_pruned.reshape(latent.shape), 0, latent)
    return adopt_weight(phase, weight, expected, latent)


@functools.partial(jax.jit, static_argnums=(0, 1))
def has_n_of_m_changes(
    pattern: NOfM, groups: WeightGroups, weight: jax.Array, latent: jax.Array
) -> jax.Array:
    """Return whether a non-zero `weight` differs from `latent`, or a run has fewer than N."""
    # Slices fuse into one pass, whereas XLA on CPU stores the operand of a sum over an axis.
    weights, latents = (
        [jax.lax.index_in_dim(x, i, groups.run_axis) for i in range(pattern.run_length)]
        for x in (weight.reshape(groups.shape), latent.reshape(groups.shape))
    )
    # A weight that has just approached zero has the rounding error of its former magnitude.
    scale = functools.reduce(jnp.maximum, map(abs, latents))
    intact_counts = sum(
        jnp.where(w == 0, 0, jnp.where(_is_unchanged(w, z, scale), 1, -pattern.run_length))
        for w, z in zip(weights, latents, strict=True)
    )
    return jnp.min(intact_counts) < pattern.keep_count


@jax.jit
def adopt_weight(
    phase: SchedulePhase, weight: jax.Array, expected: jax.Array, latent: jax.Array
) -> jax.Array:
    """Return `latent`, updated where the caller has changed `weight` from `expected`."""
    actual, expected = upcast_to_float32(weight), jnp.where(phase.was_fixed, latent, expected)
    # Replacing a latent weight by its shrunk value at every step would compound the shrinkage.
    is_shifted = abs(actual - expected) < REPLACEMENT_THRESHOLD * abs(expected)
    adopted = jnp.where(is_shifted, actual + (latent - expected), actual)
    # The zeros of `latent` store the fixed mask.
    fixed = mask_preserving_nan(latent == 0, _replace_zeros(adopted))
    adopted = jnp.where(phase.was_fixed, fixed, adopted)
    adopted = jnp.where(_is_unchanged(weight, expected, latent), latent, adopted)
    return jnp.where(phase.is_first, actual, adopted)


@functools.partial(jax.jit, static_argnums=0)
def update_latent(
    decays_pruned: bool,
    phase: SchedulePhase,
    step_scales: tuple[jax.Array, jax.Array] | None,
    latent: jax.Array,
    update: jax.Array,
    masked: MaskedWeight,
) -> jax.Array:
    """Return `latent` after the inner optimizer's `update`.

    Args:
        decays_pruned: Whether pruned entries decay towards zero instead of training.
        step_scales: The factors on `update` for kept and for pruned entries.
    """
    weight, is_kept = masked
    # From the fixing step on, the latent weights equal the model's weights.
    latent = jnp.where(phase.is_fixing, weight, latent)
    if step_scales is not None:
        update = multiply_by_real(jnp.where(is_kept, *step_scales), update)
    new = latent + update
    if decays_pruned:
        new = jnp.where(is_kept, new, _PRUNED_UNIT_DECAY * latent)
    return jnp.where(phase.is_fixed, mask_preserving_nan(~is_kept, _replace_zeros(new)), new)


def _replace_zeros(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, TINY, x)


@jax.jit
def compute_weight_update(
    phase: SchedulePhase, weight: jax.Array, latent: jax.Array, masked: jax.Array
) -> jax.Array:
    """Return the update from `weight` to its new value, which never rounds a kept one to 0."""
    old, new = upcast_to_float32(weight), jnp.where(phase.is_fixed, latent, masked)
    update = round_to_dtype(new - old, weight.dtype) if is_low_precision(weight) else new - old
    fallback = jnp.where(old == 0, max(TINY, float(jnp.finfo(weight.dtype).tiny)), 0 * old)
    return jnp.where((new != 0) & (update == -old), fallback, update)
