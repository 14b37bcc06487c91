"""One-shot pruning of whole channels and attention heads.

A *unit set* holds the units that run along the same axes, such as the channels of one layer.
Its *producers* are the kernels that compute the units, and its *readers* are the layers that
take them as inputs. `UnitPruner` assigns each set a keep count, refits each reader without the
removed units, and finally zeroes those units in their producers, biases and norms.
"""

import collections
import functools
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxreg.compression.calibration import (
    Calibration,
    Layer,
    LayerCompressor,
    LayerStatistics,
    Matrices,
    compute_damping,
    drop_undersampled_experts,
    find_layers,
    scale_inputs,
)
from jaxreg.compression.pruning._allocation import PruningTarget, refine_counts
from jaxreg.compression.pruning._least_squares import refit_kept_inputs
from jaxreg.compression.pruning._patterns import UnitPattern
from jaxreg.compression.pruning._unit_selection import select_removed_units
from jaxreg.graph import ChannelGroup, HiddenGroup, WeightMatmul, count_flops
from jaxreg.selection import UnitIndexer, UnitSet


@dataclass(eq=False)
class _PrunableSet:
    """A unit set whose readers can all be refitted.

    Attributes:
        hidden: The set in terms of the graph.
        units: The set in terms of the parameter leaves.
        inputs: By the index of each reader, its inputs of each unit, as (units, width).
        excess: The number of units to remove.
        is_removed: The mask of the removed units, once they are selected.
    """

    hidden: HiddenGroup
    units: UnitSet
    inputs: dict[int, np.ndarray]
    excess: int = 0
    is_removed: np.ndarray | None = None


class UnitPruner(LayerCompressor):
    """Removes the units of `calibration` that `pattern` selects. `layers` are their readers.

    A set with one reader is pruned when that layer's statistics arrive. A set with several is
    pruned in advance, using the correlations from the sensitivity analysis.
    """

    def __init__(
        self, calibration: Calibration, pattern: UnitPattern, target: PruningTarget
    ) -> None:
        self._calibration, self._sets = calibration, _find_prunable_sets(calibration, pattern)
        sets, indices = self._sets, sorted({i for x in self._sets for i in x.inputs})
        self.layers = [Layer(calibration.model, index) for index in indices]
        # A unit is represented by its middle input, the centre of a convolution's window.
        input_sets = {
            position: {i: inputs[:, inputs.shape[1] // 2] for i, inputs in x.inputs.items()}
            for position, x in enumerate(sets)
            if len(x.inputs) > 1
        }
        self._sensitivities, correlations = calibration.analyze_sensitivity(
            self.layers, target.undersampling_fallback, input_sets
        )
        by_input = {}
        for layer in self.layers:
            kernel, index = calibration.parameters.get_kernel(layer), layer.index
            by_input[index] = self._sensitivities[index].compute_saliency(kernel).sum((0, 2))
        by_reader = ([by_input[i][j].sum(1) for i, j in x.inputs.items()] for x in sets)
        saliencies = [np.sum(x, 0) for x in by_reader]
        counts = self._allocate_keep_counts(target, saliencies)
        target.check_achieved(self._measure_removed(target.counts_flops, counts))
        for x, count in zip(sets, counts.tolist(), strict=True):
            x.excess = x.units.size - count
        for position, correlation in correlations.items():
            x, gram = sets[position], correlation + 0.01 * np.eye(len(correlation))
            weights = np.diag(np.sqrt(saliencies[position], dtype=float))
            inputs = np.arange(x.units.size)[:, None]
            x.is_removed = select_removed_units(gram[None], weights[None], inputs, x.excess)

    @functools.cached_property
    def _dense_flops(self) -> int:
        units = self._calibration.model.units
        return count_flops(units, np.ones_like(units.pinned))

    def _measure_removed(self, counts_flops: bool, keep_counts: np.ndarray) -> float:
        """Return the fraction of the FLOPs, or of the units, that `keep_counts` removes."""
        if not counts_flops:
            return 1 - keep_counts.sum() / sum(x.units.size for x in self._sets)
        units = self._calibration.model.units
        is_live = np.ones_like(units.pinned)
        for x, count in zip(self._sets, keep_counts, strict=True):
            is_live[x.hidden.group.members[count:]] = False
        return 1 - count_flops(units, is_live) / self._dense_flops

    def _allocate_keep_counts(
        self, target: PruningTarget, saliencies: list[np.ndarray]
    ) -> np.ndarray:
        """Return the number of units that each set keeps, given each unit's saliency."""
        sizes = np.array([x.units.size for x in self._sets])
        measure = functools.partial(self._measure_removed, target.counts_flops)
        measure_flops = functools.partial(self._measure_removed, True)
        target.check_reachable(measure(np.ones_like(sizes)))
        if target.per_layer and not target.counts_flops:
            return target.allocate_per_layer(sizes)
        # The cost is the error per FLOP saved. The layers of a stack share one cost and count.
        stacks, unreliable = [x.units.stack_key for x in self._sets], set()
        stack_costs = collections.defaultdict(list)
        for i, (x, saliency) in enumerate(zip(self._sets, saliencies, strict=True)):
            saved = measure_flops(sizes - (np.arange(len(sizes)) == i))
            stack_costs[stacks[i]].append(np.quantile(saliency, target.fraction) / saved)
            if all(self._sensitivities[j].coverage.is_unreliable for j in x.inputs):
                unreliable.add(stacks[i])
        costs = np.array([np.mean(stack_costs[x]) for x in stacks])
        masks = np.array([[x == stack for x in stacks] for stack in stack_costs])
        is_unreliable = np.array([x in unreliable for x in stacks])

        def allocate_counts(costs: np.ndarray | None) -> np.ndarray:
            counts = target.allocate_by_cost(sizes, costs, measure, sizes, is_unreliable)
            return refine_counts(counts, sizes, masks, lambda x: measure(x) - target.fraction)

        uniform = allocate_counts(None)
        # Units are removed for speed, so favouring sensitive sets must not save fewer FLOPs.
        for power in () if target.per_layer else (1, 0.5, 0.25):
            counts = allocate_counts(costs**power)
            if target.counts_flops or measure_flops(counts) >= measure_flops(uniform):
                return counts
        return uniform

    def should_match_dense(self, layer: Layer) -> bool:
        """Return False if `layer` adds to an unpruned residual stream, as in a transformer.

        Such a layer's response already cancels some of the stream's error. Fitting its dense
        output would lose that, and fitting the stream's whole error overfits.
        """
        is_producer = any(layer.matmul in x.hidden.producers for x in self._sets)
        return layer.residual is None or is_producer

    def compress_layer(
        self, layer: Layer, kernel: jax.Array, statistics: LayerStatistics
    ) -> tuple[Matrices, Matrices]:
        if (coverage := self._sensitivities[layer.index].coverage).is_routed:
            statistics = drop_undersampled_experts(statistics, coverage)
        removed = np.zeros(0, int)
        # Sets that are already pruned come first, since the selection depends on them.
        for x in sorted(self._sets, key=lambda x: x.is_removed is None):
            if (inputs := x.inputs.get(layer.index)) is None:
                continue
            if x.is_removed is None:
                problem = scale_inputs(statistics, kernel)
                damping = 0.1 * float(compute_damping(statistics))
                gram = np.asarray(problem.gram, float) + damping * np.eye(kernel.shape[1])
                weights = np.asarray(problem.kernel, float)
                x.is_removed = select_removed_units(gram, weights, inputs, x.excess, removed)
            removed = np.append(removed, inputs[x.is_removed])
        kept = np.setdiff1d(np.arange(kernel.shape[1]), removed)
        return refit_kept_inputs(kernel, statistics, kept)

    def finalize(self) -> None:
        """Zero the removed units in the leaves that produce and adjust them."""
        leaves, backups = self._calibration.model.leaves, []
        indexer = UnitIndexer([x.units for x in self._sets], leaves, ("makes", "adjusts"))
        is_live = ~np.concatenate([x.is_removed for x in self._sets])
        for leaf in indexer.leaves:
            array = self._calibration.parameters.get_mutable_leaf(leaves.index(leaf))
            is_removed = ~np.broadcast_to(indexer.broadcast_to_leaf(leaf, is_live), array.shape)
            backups.append((array, is_removed, array[is_removed]))
            array[is_removed] = 0
        # A head that is divided by its norm would give 0/0. No layer reads it, so `compact`
        # removes it even if it is not zero.
        if self._calibration.has_nan_output():
            for array, is_removed, values in backups:
                array[is_removed] = values


def _find_prunable_sets(calibration: Calibration, pattern: UnitPattern) -> list[_PrunableSet]:
    """Return the sets that `pattern` and `where=` select, and report the skipped kernels."""
    model, selected = calibration.model, calibration.selected
    units = model.build_tied_units()
    matching = pattern.filter_unit_sets(units)
    chosen = replace(units, sets=matching)._select_sets(calibration.arrays, selected)
    layers, unsupported = find_layers(model)
    indices, sets = {x.matmul: x.index for x in layers}, []
    reasons = {x.leaf.path: "it produces no removable unit" for x in layers}
    for hidden, unit_set in zip(model.hidden_groups, units.sets, strict=True):
        if unit_set not in chosen:
            reason = "its outputs are tied to a kernel that is not selected"
        elif hidden.has_other_reader or not hidden.readers or hidden.readers - indices.keys():
            reason = "an operation that reads its outputs cannot be refitted"
        else:
            inputs = {indices[x]: _find_unit_inputs(hidden.group, x) for x in hidden.readers}
            sets.append(_PrunableSet(hidden, unit_set, inputs))
            continue
        reasons |= dict.fromkeys(unit_set.producer_paths, reason)
    # Without `where=`, kernels that hold another kind of unit are not reported as skipped.
    others = {part.path for x in units.sets if x not in matching for part in x.slices}
    reasons = {k: x for k, x in reasons.items() if selected or k not in others} | unsupported
    # Without `where=`, a kernel that loses inputs counts as pruned.
    roles = ("makes", "reads") if selected is None else ("makes",)
    pruned = {part.path for x in sets for part in x.units.slices if part.role in roles}
    reasons = {path: reason for path, reason in reasons.items() if path not in pruned}
    calibration.report_skipped_leaves(reasons, is_fatal=not sets)
    return sets


def _find_unit_inputs(group: ChannelGroup, matmul: WeightMatmul) -> np.ndarray:
    """Return the inputs of `matmul` that belong to each unit of `group`, as (units, width)."""
    shape = matmul.graph.shapes[matmul.value]
    axis = next(a for a in matmul.axes.inputs if group.has_any_axis(matmul.value, (a,)))
    unit_ids = group.units.get_axis_units((matmul.value, axis))
    unit_ids = np.broadcast_to(unit_ids.reshape(-1, *[1] * (len(shape) - axis - 1)), shape)
    return group.locate_members(matmul.reshape_kernel(unit_ids)[0, :, 0])
