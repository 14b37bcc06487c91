"""One-shot pruning of single weights, N:M runs and blocks. Every layer keeps its shape.

`WeightPruner` first assigns each layer a *keep count*, in weights or in blocks. When the
layer's statistics arrive, `_admm.py` selects the weights to keep and refits them.
"""

import logging
import math

import jax
import numpy as np

from jaxreg._core import join_truncated
from jaxreg.compression.calibration import (
    Calibration,
    ExpertKey,
    Layer,
    LayerCompressor,
    LayerStatistics,
    Matrices,
    RowCoverage,
    compress_experts,
)
from jaxreg.compression.pruning._admm import prune_kernel
from jaxreg.compression.pruning._allocation import PruningTarget
from jaxreg.compression.pruning._patterns import KernelBudget, WeightPattern, sum_blocks
from jaxreg.graph import count_flops


class WeightPruner(LayerCompressor):
    """Prunes the selected kernels of `calibration` to `pattern`."""

    def __init__(
        self, calibration: Calibration, pattern: WeightPattern, target: PruningTarget
    ) -> None:
        self.layers, self._pattern = calibration.select_layers(), pattern
        for layer in self.layers:
            pattern.check_layer(layer)
        analysis = calibration.analyze_sensitivity(self.layers, target.undersampling_fallback)
        self._sensitivities = analysis.layers
        counts = self._allocate_keep_counts(calibration, target).tolist()
        self._keep_counts = dict(zip(self.layers, counts, strict=True))
        self._removed_inputs: list[str] = []

    def _allocate_keep_counts(
        self, calibration: Calibration, target: PruningTarget
    ) -> np.ndarray:
        """Return the number of weights or blocks that each of `layers` keeps."""
        layers, block_size = self.layers, self._pattern.block_size
        sizes = np.array([math.prod(x.matmul.shape) // block_size for x in layers])
        if target.per_layer:
            return target.allocate_per_layer(sizes)
        # For a FLOPs target, a weight counts once for each row that it multiplies.
        uses, total = np.ones_like(sizes), sizes.sum()
        if target.counts_flops:
            units = calibration.model.units
            uses = np.array([math.prod(x.matmul.row_shape) for x in layers])
            total = count_flops(units, np.ones_like(units.pinned)) / (2 * block_size)

        def measure_removed(counts: np.ndarray) -> float:
            return float((sizes - counts) @ uses / total)

        target.check_reachable(measure_removed(np.ones_like(sizes)))
        costs, nonzeros = np.zeros(len(layers)), sizes.copy()
        for i, layer in enumerate(layers):
            kernel = np.asarray(calibration.parameters.get_kernel(layer))
            block_ids = self._pattern.compute_block_ids(layer)
            saliency = self._sensitivities[layer.index].compute_saliency(kernel)
            nonzeros[i] = np.count_nonzero(sum_blocks(kernel != 0, block_ids))
            # If existing zeros already meet the target, the quantile lies among the non-zeros.
            quantile = max(target.fraction, 1 - 0.9 * nonzeros[i] / sizes[i])
            costs[i] = np.quantile(sum_blocks(saliency, block_ids), quantile) / uses[i]
        is_fixed = np.array([x.coverage.is_unreliable for x in self._sensitivities.values()])
        counts = target.allocate_by_cost(sizes, costs, measure_removed, nonzeros, is_fixed)
        if not target.counts_flops:
            # The rounding remainder goes to the layer that can absorb the most of it.
            excess = round((measure_removed(counts) - target.fraction) * total)
            slack = nonzeros - counts if excess > 0 else counts
            index = np.argmax(slack * (~is_fixed | is_fixed.all()))
            counts[index] = np.clip(counts[index] + excess, 1, sizes[index])
        return counts

    def compress_layer(
        self, layer: Layer, kernel: jax.Array, statistics: LayerStatistics
    ) -> tuple[Matrices, Matrices]:
        pattern, (_, importance, coverage) = self._pattern, self._sensitivities[layer.index]
        budget = KernelBudget(self._keep_counts[layer], pattern.compute_block_ids(layer))
        if coverage.is_routed and _can_split(pattern, budget, coverage):
            new, shift = self._prune_experts(layer, np.asarray(kernel), statistics, budget)
        else:
            rows = coverage.distinct_counts.min()
            new, shift = prune_kernel(pattern, budget, kernel, statistics, importance, rows)
        is_inactive = np.diagonal(statistics.gram, axis1=1, axis2=2) <= 0
        is_removed = np.asarray(kernel).any(2) & ~np.asarray(new).any(2)
        if count := np.count_nonzero(is_inactive & is_removed):
            self._removed_inputs.append(f"{count} of {layer.name!r}")
        return new, shift

    def _prune_experts(
        self, layer: Layer, kernel: np.ndarray, statistics: LayerStatistics, total: KernelBudget
    ) -> tuple[Matrices, Matrices]:
        """Prune each expert separately, and an undersampled one by magnitude."""
        pattern, (_, importance, coverage) = self._pattern, self._sensitivities[layer.index]
        budgets = _split_budget(total, kernel, coverage)

        def prune_expert(expert: ExpertKey, statistics: LayerStatistics | None) -> Matrices:
            groups, _, outputs = index = coverage.expert_indices[expert]
            weights, budget = kernel[index], budgets[expert]
            if statistics is None:
                return np.where(pattern.compute_magnitude_mask(weights, budget), weights, 0)
            arguments = importance[groups, :, outputs], coverage.distinct_counts[expert]
            return prune_kernel(pattern, budget, weights, statistics, *arguments)[0]

        return compress_experts(prune_expert, kernel, statistics, coverage)

    def finalize(self) -> None:
        if self._removed_inputs:
            logging.getLogger("jaxreg").warning(
                "prune removed all weights of inputs that are zero in every calibration row: "
                "%s. If other data activates them, add such rows to batches.",
                join_truncated(self._removed_inputs, ", "),
            )


def _can_split(pattern: WeightPattern, budget: KernelBudget, coverage: RowCoverage) -> bool:
    """Return whether every expert consists of whole runs or blocks."""
    indices = coverage.expert_indices.values()
    if budget.block_ids is None:
        return all((x.stop - x.start) % pattern.run_length == 0 for _, x, _ in indices)
    block_ids = (budget.block_ids[index] for index in indices)
    return all(np.unique(x).size * pattern.block_size == x.size for x in block_ids)


def _split_budget(
    budget: KernelBudget, kernel: np.ndarray, coverage: RowCoverage
) -> dict[ExpertKey, KernelBudget]:
    """Return a budget for each expert, with counts as equal as their existing zeros allow."""
    (remaining, block_ids), budgets = budget, {}
    for expert, index in coverage.expert_indices.items():
        ids = None if block_ids is None else np.unique_inverse(block_ids[index]).inverse_indices
        nonzeros = int(np.count_nonzero(sum_blocks(kernel[index] != 0, ids)))
        budgets[expert] = KernelBudget(nonzeros, ids)
    for rank, expert in enumerate(sorted(budgets, key=lambda x: budgets[x].keep_count)):
        count = min(budgets[expert].keep_count, remaining // (len(budgets) - rank))
        budgets[expert] = budgets[expert]._replace(keep_count=count)
        remaining -= count
    return budgets
