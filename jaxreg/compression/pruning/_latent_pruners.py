"""The update rule of `sparsify`: dense latent weights, masked by a rising cutoff.

It follows Feather (Glentis Georgoulakis, Retsinas and Maragos, arXiv 2310.02448). The inner
optimizer trains dense *latent* weights, including the pruned ones, so a pruned weight can
return. Unlike in Feather, the gradient of pruned weights fades out, kept weights take longer
steps as sparsity rises, and the mask is fixed before the end. Only unstructured weights are
shrunk near the cutoff: units, blocks and N:M runs have similar scores, so all of them would be
shrunk.

`LatentPruner` implements the rule for patterns with one cutoff per leaf. `NOfMPruner` ranks
within runs instead, and `TracedUnitPruner` has one cutoff per set of tied units.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import Leaf, PyTree, Scalar, mask_preserving_nan
from jaxreg.compression.pruning import _leaf_updates as leaf_updates
from jaxreg.compression.pruning._cutoffs import (
    DENSE_CUTOFF,
    Cutoffs,
    ScorePool,
    allocate_global_budget,
    find_cutoffs,
    is_above_cutoff,
)
from jaxreg.compression.pruning._patterns import TARGET_RANGE, NOfM, TracedUnits, UnitPattern
from jaxreg.compression.pruning._schedule import SchedulePhase
from jaxreg.compression.pruning._scope import SparsifyOptions, SparsifyScope
from jaxreg.penalties import Arrays
from jaxreg.selection import UnitIndexer
from jaxreg.transforms import ChainProperties, LeafState

type MaskedWeights = dict[Leaf, leaf_updates.MaskedWeight]

# Tuned on a validation split of Fashion-MNIST.
# Adam cancels a factor on the gradient, so the step of pruned weights is scaled as well.
_PRUNED_STEP_SCALE = 0.55
_STEP_SCALE_POWER = 0.38
# The minimum density of a leaf, relative to the overall density.
_MIN_RELATIVE_DENSITY = 0.125


class SparsifyInputs(NamedTuple):
    """The traced inputs of one update. The last three are those of `SparsifyState`."""

    target: Scalar
    steps: Scalar
    params: PyTree
    grads: PyTree
    step: jax.Array
    latent: PyTree
    cutoffs: Cutoffs


class LatentPruner:
    """One update of the leaves `scope.pruned`, computed in at least float32.

    Attributes:
        budgets: The final number of non-zeros: one in total, or one per set with `per_layer`.
        stored_latent: The latent weights of the pruned leaves, before this update.
        stored_cutoffs: The cutoffs of the pruned leaves or unit sets, before this update.
        is_dense: For each embedding table among the pruned leaves, whether it stays dense.
    """

    def __init__(
        self, options: SparsifyOptions, chain: ChainProperties, inputs: SparsifyInputs
    ) -> None:
        self.pattern, self.per_layer = options.pattern, options.per_layer
        self.scope = scope = SparsifyScope(options, chain, inputs.params)
        is_unstructured = self.pattern.is_unstructured
        self.phase = SchedulePhase.from_step(inputs.step, inputs.steps, is_unstructured)
        exact_target = inputs.target if options.target is None else options.target
        self.budgets = jnp.asarray(scope.compute_budgets(exact_target))
        target = jnp.asarray(inputs.target, jnp.float32)
        self.target = TARGET_RANGE.replace_invalid_with_nan(target)
        self.stored_latent = LeafState(inputs.latent, scope.pruned).read()
        self.stored_cutoffs = jax.tree.map(lambda x: x[scope.cutoff_indices], inputs.cutoffs)
        # The state decides, so that a stored run that was pruning a table finishes doing so.
        self.is_dense = {
            leaf.index: inputs.cutoffs.scores[int(index)] == DENSE_CUTOFF
            for leaf, index in zip(scope.pruned, scope.cutoff_indices, strict=False)
            if leaf in scope.dense_tables
        }
        self._removes_units = isinstance(self.pattern, UnitPattern)
        # A step that leads back to a stored copy of the weights must keep its length.
        self._scales_steps = not chain.overwritten

    def restore_dense_tables(self, arrays: Arrays, dense: Arrays) -> dict[int, jax.Array]:
        """Return `arrays`, with the entries of `dense` for the tables that are not pruned."""
        tables = {i: jnp.where(x, dense[i], arrays[i]) for i, x in self.is_dense.items()}
        return {**arrays, **tables}

    def scale_gradients(self, grads: Arrays) -> Arrays:
        """Return the gradients for the latent weights."""
        scale = self.phase.pruned_gradient_scale
        return {
            x.index: leaf_updates.scale_pruned_gradient(scale, x.value, grads[x.index])
            for x in self.scope.pruned
        }

    def adopt_weights(self, latent: Arrays, cutoffs: Cutoffs) -> Arrays:
        """Return `latent` with the caller's changes to the weights since the last update."""
        phase, weights = self.phase, {leaf: leaf.value for leaf in self.scope.pruned}
        if not self.pattern.is_unstructured:
            for position, (leaf, groups) in enumerate(self.scope.groups.items()):
                weights[leaf] = leaf_updates.undo_legacy_shrinkage(
                    groups, phase, leaf.value, latent[leaf.index], cutoffs.scores[position]
                )
        return {
            x.index: leaf_updates.adopt_weight(phase, weights[x], expected, latent[x.index])
            for x, (expected, _) in self._mask_weights(latent, cutoffs).items()
        }

    def update_cutoffs(self, latent: Arrays) -> Cutoffs:
        """Search for new cutoffs every few steps, which averages one pass per step."""
        old = self.stored_cutoffs
        if not self.scope.pruned:
            return old
        is_search_step = self.phase.is_search_step
        if self._removes_units:
            # Newly loaded units would decay while they are below a stale cutoff.
            for index, stored in self.stored_latent.items():
                change = abs(latent[index] - stored)
                is_replaced = change > leaf_updates.REPLACEMENT_THRESHOLD * abs(stored)
                is_search_step |= ~self.phase.was_fixed & (is_replaced.mean() > 0.5)

        def search_cutoffs(stored: Arrays) -> Cutoffs:
            # As the branch's operand, `latent` would be written to memory on every step.
            return self._find_cutoffs(self.adopt_weights(stored, old))

        return jax.lax.cond(is_search_step, search_cutoffs, lambda _: old, self.stored_latent)

    def apply_updates(
        self, latent: Arrays, updates: Arrays, cutoffs: Cutoffs
    ) -> tuple[Arrays, Arrays]:
        """Return the updates of the model's weights, and `latent` after the inner `updates`."""
        scale = (1 - self.target * self.phase.ramp) ** -_STEP_SCALE_POWER
        scales = (scale, _PRUNED_STEP_SCALE * scale) if self._scales_steps else None
        masked = self._mask_weights(latent, cutoffs)
        phase, new_latent, weight_updates = self.phase, {}, {}
        for leaf, pair in masked.items():
            i = leaf.index
            new_latent[i] = leaf_updates.update_latent(
                self._removes_units, phase, scales, latent[i], updates[i], pair
            )
        for leaf, (weight, _) in self._remask_weights(new_latent, cutoffs, masked).items():
            arrays = leaf.value, new_latent[leaf.index], weight
            weight_updates[leaf.index] = leaf_updates.compute_weight_update(phase, *arrays)
        return weight_updates, new_latent

    def _mask_weights(self, latent: Arrays, cutoffs: Cutoffs) -> MaskedWeights:
        """Return the model's weights that `latent` maps to, each with its keep mask."""
        shrinks, leaves = self.pattern.is_unstructured, self.scope.pruned
        # A constant position would make each leaf's loop distinct, and compile separately.
        positions = jax.lax.optimization_barrier([np.int32(i) for i in range(len(leaves))])
        return {
            x: leaf_updates.apply_cutoff(
                shrinks, self.scope.groups[x], self.phase, latent[x.index], scores, cutoffs, i
            )
            for x, scores, i in zip(leaves, self._score_leaves(latent), positions, strict=True)
        }

    def _remask_weights(
        self, latent: Arrays, cutoffs: Cutoffs, old: MaskedWeights
    ) -> MaskedWeights:
        """Return `_mask_weights` after the step. `old` is its result before the step."""
        return self._mask_weights(latent, cutoffs)

    def _score_leaves(self, latent: Arrays) -> list[jax.Array]:
        """Return the scores of each leaf. Linked leaves share their root mean square."""
        scores = [x.compute_scores(latent[leaf.index]) for leaf, x in self.scope.groups.items()]
        for linked in (x for x in self.scope.leaf_sets if len(x) > 1):
            shared = jnp.sqrt(sum(scores[i].ravel() ** 2 for i in linked) / len(linked))
            for i in linked:
                scores[i] = shared.reshape(scores[i].shape)
        return scores

    def _score_sets(self, latent: Arrays) -> tuple[list[jax.Array], list[int], np.ndarray]:
        """Return each set's scores, each set's weights per group, and each cutoff's set."""
        scores, sets = self._score_leaves(latent), self.scope.leaf_sets
        sizes = [groups.size for groups in self.scope.groups.values()]
        set_indices = {i: index for index, linked in enumerate(sets) for i in linked}
        return (
            [scores[linked[0]] for linked in sets],
            [sum(sizes[i] for i in linked) for linked in sets],
            np.array([set_indices[i] for i in range(len(scores))]),
        )

    def _equalize_counts(self, keep_counts: jax.Array) -> jax.Array:
        """Return `keep_counts`, averaged over sets that must keep equally many groups."""
        return keep_counts

    def _find_cutoffs(self, latent: Arrays) -> Cutoffs:
        """Return the cutoffs at which `latent` has the sparsity that is scheduled now."""
        scores, group_sizes, set_indices = self._score_sets(latent)
        pool = ScorePool(scores)
        counts, sizes = jnp.array(pool.sizes, int), jnp.array(group_sizes, int)
        is_exact = self.phase.is_fixing | self._removes_units
        totals = counts * sizes if self.per_layer else counts @ sizes
        surplus = (1 - self.phase.ramp) * (totals - self.budgets).astype(jnp.float32)
        budgets = jnp.minimum(self.budgets + surplus.astype(int), totals)
        if self.per_layer:
            keep_counts = jnp.maximum((budgets + sizes // 2) // sizes, 1)
        else:
            minimum = _MIN_RELATIVE_DENSITY * (1 - self.target) * counts.astype(jnp.float32)
            minimum = jnp.maximum(minimum.astype(int), 1)
            ranked = ScorePool([*map(_divide_by_rms, scores)]) if self._removes_units else pool
            keep_counts = allocate_global_budget(ranked, sizes, budgets[0], minimum, is_exact)
            keep_counts = self._equalize_counts(keep_counts)
        return jax.tree.map(lambda x: x[set_indices], find_cutoffs(pool, keep_counts, is_exact))


def _divide_by_rms(scores: jax.Array) -> jax.Array:
    """Divide by the root mean square, which reflects a layer's fan-in, not its importance."""
    return scores / jnp.maximum(jnp.sqrt(jnp.mean(scores**2)), leaf_updates.TINY)


class NOfMPruner(LatentPruner):
    """Ranks the weights within each run, and so needs no cutoffs."""

    pattern: NOfM

    def adopt_weights(self, latent: Arrays, cutoffs: Cutoffs) -> Arrays:
        def adopt_leaves(latent: Arrays) -> Arrays:
            return {
                x.index: leaf_updates.adopt_n_of_m_weight(
                    self.pattern, groups, self.phase, x.value, latent[x.index]
                )
                for x, groups in self.scope.groups.items()
            }

        # Ranking the runs costs as much as the rest of the update, so it needs a change.
        has_changes = self.phase.is_first
        for leaf, groups in self.scope.groups.items():
            arrays = leaf.value, latent[leaf.index]
            has_changes |= leaf_updates.has_n_of_m_changes(self.pattern, groups, *arrays)
        return jax.lax.cond(has_changes, adopt_leaves, lambda x: x, dict(latent))

    def update_cutoffs(self, latent: Arrays) -> Cutoffs:
        return self.stored_cutoffs

    def _mask_weights(self, latent: Arrays, cutoffs: Cutoffs) -> MaskedWeights:
        return {
            x: leaf_updates.apply_n_of_m(self.pattern, groups, self.phase, latent[x.index])
            for x, groups in self.scope.groups.items()
        }

    def _remask_weights(
        self, latent: Arrays, cutoffs: Cutoffs, old: MaskedWeights
    ) -> MaskedWeights:
        # Ranking the runs again would cost another pass, for a mask that is one step newer.
        return {
            leaf: (mask_preserving_nan(~is_kept, latent[leaf.index]), is_kept)
            for leaf, (_, is_kept) in old.items()
        }


class TracedUnitPruner(LatentPruner):
    """Gives each of `scope.unit_sets` a cutoff. Every unit counts as 1 towards the budget."""

    def _score_sets(self, latent: Arrays) -> tuple[list[jax.Array], list[int], np.ndarray]:
        # A unit's score is the root mean square of its entries in all kernels.
        sets = self.scope.unit_sets
        units = UnitIndexer(sets, self.scope.pruned, ("makes", "reads"))
        squares = {x.index: abs(latent[x.index]).astype(jnp.float32) ** 2 for x in units.leaves}
        scores = jnp.sqrt(units.sum_per_unit(squares) / units.entry_counts.astype(np.float32))
        return jnp.split(scores, units.starts[1:-1]), [1] * len(sets), np.arange(len(sets))

    def _equalize_counts(self, keep_counts: jax.Array) -> jax.Array:
        # The layers of a stacked leaf must remain equally wide.
        stacks = [x.stack_key for x in self.scope.unit_sets]
        is_same_stack = np.array([[a == b for b in stacks] for a in stacks])
        depths = is_same_stack.sum(1).astype(keep_counts.dtype)
        totals = jnp.sum(jnp.where(is_same_stack, keep_counts[None], 0), 1)
        return (totals + depths // 2) // depths

    def _mask_weights(self, latent: Arrays, cutoffs: Cutoffs) -> MaskedWeights:
        leaves, scores = self.scope.pruned, enumerate(self._score_sets(latent)[0])
        units = UnitIndexer(self.scope.unit_sets, leaves, ("makes", "adjusts", "reads"))
        by_set = [is_above_cutoff(x, cutoffs.scores[i], cutoffs.ties[i]) for i, x in scores]
        is_unit_kept, masked = jnp.concatenate(by_set), {}
        for leaf in leaves:
            x, is_kept = latent[leaf.index], units.broadcast_to_leaf(leaf, is_unit_kept)
            is_kept = jnp.where(self.phase.was_fixed, x != 0, is_kept)
            masked[leaf] = jnp.where(is_kept, x, 0), is_kept
        return masked


def create_pruner(
    options: SparsifyOptions, chain: ChainProperties, inputs: SparsifyInputs
) -> LatentPruner:
    """Return the pruner that implements the update rule for `options.pattern`."""
    classes: dict[type, type[LatentPruner]] = {NOfM: NOfMPruner, TracedUnits: TracedUnitPruner}
    return classes.get(type(options.pattern), LatentPruner)(options, chain, inputs)
