"""Distributes the sparsity target of `prune` over layers, or over sets of units.

Each of them has a *cost*: the marginal output error per amount removed. Its sparsity is a
logistic function of a global level, offset by its log cost. Bisection finds the level that
meets the target.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

# The change in the log-odds of sparsity per unit of log cost, and its limit. Both are small,
# because the sensitivity analysis cannot predict how much error a refit will compensate for.
_COST_SLOPE, _MAX_OFFSET = 0.25, 1.5
_REFINEMENT_TOLERANCE = 0.002
_TARGET_TOLERANCE = 0.02

type _Measure = Callable[[np.ndarray], float]


class PruningTarget(NamedTuple):
    """The arguments `target`, `per_layer` and `share_of == "flops"` of `prune`."""

    fraction: float
    per_layer: bool
    counts_flops: bool

    @property
    def undersampling_fallback(self) -> str | None:
        """The sentence that completes the warning about undersampled layers."""
        text = "prune gives each the average sparsity, by magnitude where it cannot refit."
        return text if self.fraction else None

    def check_reachable(self, maximum: float) -> None:
        """Raise `ValueError` if the target exceeds the `maximum` that can be removed."""
        if self.fraction > maximum + _TARGET_TOLERANCE:
            total = "FLOPs" if self.counts_flops else "selected weights or units"
            raise ValueError(
                f"target={self.fraction:g} exceeds the maximum, {maximum:.1%} of the {total}, "
                "because each layer keeps at least one weight, block or unit. Lower target, or "
                "select more layers with where=. jaxreg.find_units lists the removable units."
            )

    def check_achieved(self, achieved: float) -> None:
        """Raise if no unit is removed, and warn if `achieved` is far from the target."""
        if self.fraction and not achieved:
            raise ValueError(f"target={self.fraction:g} is less than one unit. Increase it.")
        if abs(achieved - self.fraction) > _TARGET_TOLERANCE:
            logging.getLogger("jaxreg").warning(
                "prune removes %.1f%%, the closest to target=%g that whole units allow.",
                100 * achieved,
                self.fraction,
            )

    def allocate_per_layer(self, sizes: np.ndarray) -> np.ndarray:
        """Return how many of its `sizes` each layer keeps, if each meets the target."""
        return np.maximum(sizes - np.rint(self.fraction * sizes).astype(int), 1)

    def allocate_by_cost(
        self,
        sizes: np.ndarray,
        costs: np.ndarray | None,
        measure_removed: _Measure,
        limits: np.ndarray,
        is_fixed: np.ndarray,
    ) -> np.ndarray:
        """Return how many of its `sizes` each layer keeps, from 1 to its entry in `limits`.

        Args:
            costs: None treats all layers equally.
            measure_removed: Returns the overall fraction that given keep counts remove.
            is_fixed: The layers that keep what they would without `costs`.
        """
        uniform, offsets = None, np.zeros(len(sizes))
        if costs is not None and is_fixed.any():
            uniform = self.allocate_by_cost(sizes, None, measure_removed, limits, is_fixed)
        if costs is not None and (costs > 0).any():
            logs = np.log(np.maximum(costs, 1e-30))
            offsets = _COST_SLOPE * (np.median(logs[costs > 0]) - logs)
            offsets = offsets.clip(-_MAX_OFFSET, _MAX_OFFSET)

        def compute_counts(level: float) -> np.ndarray:
            removed = np.rint(scipy.special.expit(level + offsets) * sizes).astype(int)
            counts = np.clip(sizes - removed, 1, np.maximum(limits, 1))
            return counts if uniform is None else np.where(is_fixed, uniform, counts)

        low, high = -40.0, 40.0
        for _ in range(60):
            middle = (low + high) / 2
            is_below = measure_removed(compute_counts(middle)) < self.fraction
            low, high = (middle, high) if is_below else (low, middle)
        candidates = compute_counts(high), compute_counts(low)
        return min(candidates, key=lambda x: abs(measure_removed(x) - self.fraction))


def refine_counts(
    counts: np.ndarray, sizes: np.ndarray, stacks: np.ndarray, measure_gap: _Measure
) -> np.ndarray:
    """Change `counts` one unit at a time, while that reduces the gap to the target.

    Args:
        stacks: Each row is a mask of the entries of `counts` that must change together.
    """
    while (gap := abs(measure_gap(counts))) > _REFINEMENT_TOLERANCE:
        moves = (np.clip(counts + sign * mask, 1, sizes) for mask in stacks for sign in (1, -1))
        best = min(moves, key=lambda x: abs(measure_gap(x)))
        if abs(measure_gap(best)) >= gap:
            break
        counts = best
    return counts
