"""Reduces the held-out scores of a run to one sum per *row group*.

So the size of a trial's outcome does not depend on the data, and the diagnosis resamples the
groups. A score that is not a plain mean over rows is linearized: its sums are such that their
total, divided by the total weight, is the score, and their variance is that of the score.
"""

import contextlib
import dataclasses
import warnings

import numpy as np

from jaxreg.training import OutputLayout, PooledPredictions, RowScores

GROUP_COUNT = 128
# A `DatasetMetric` is computed once without each group, so it has fewer of them.
_JACKKNIFE_GROUP_COUNT = 32


@dataclasses.dataclass(frozen=True)
class Grouping:
    """Assigns rows to `count` groups. With `by_batch`, each batch lies in one group."""

    count: int
    by_batch: bool

    @classmethod
    def from_layout(cls, layout: OutputLayout, monitor: str) -> "Grouping":
        count = GROUP_COUNT if monitor in layout.averaged else _JACKKNIFE_GROUP_COUNT
        return cls(count, monitor in layout.scalars)

    def assign_batch(self, batch_index: int, first_row: int, row_count: int) -> np.ndarray:
        """Return the group of each row of one batch of a stream."""
        if self.by_batch:
            return np.full(row_count, batch_index % self.count)
        return np.arange(first_row, first_row + row_count) % self.count


class GroupAccumulator:
    """Sums the rows of one evaluation.

    Args:
        grouping: Assigns the rows of a stream.
        group_ids: For a table, the group of each row. For a stream, None.
    """

    def __init__(self, grouping: Grouping, group_ids: np.ndarray | None) -> None:
        self._grouping, self._table_ids = grouping, group_ids
        self._batch_count = self._row_count = 0
        self._is_plain = True
        self._ids: list[np.ndarray] = []
        self._sums, self.weights = np.zeros((2, GROUP_COUNT))

    def add_rows(self, scores: RowScores) -> None:
        """Add one batch of a stream, or all rows of a table followed by padding."""
        ids = self._table_ids
        if ids is None:
            position = self._batch_count, self._row_count
            ids = self._grouping.assign_batch(*position, len(scores.weights))
        self._batch_count, self._row_count = self._batch_count + 1, self._row_count + len(ids)
        weights = np.asarray(scores.weights, float)[: len(ids)]
        with np.errstate(invalid="ignore"):
            if scores.counts is not None:
                self._is_plain = False
                weights = np.where(weights == 0, 0, weights * scores.counts[: len(ids)])
            if scores.values is not None:
                values = np.where(weights == 0, 0, weights * scores.values[: len(ids)])
                self._sums += np.bincount(ids, values, GROUP_COUNT)
        self.weights += np.bincount(ids, weights, GROUP_COUNT)
        self._ids += [ids] if scores.predictions else []

    def compute_sums(
        self, score: float, group_weights: np.ndarray, pooled: PooledPredictions | None
    ) -> np.ndarray:
        """Return the sums for `score`. `pooled` has the arguments of a `DatasetMetric`."""
        if not np.isfinite(score):
            return np.full(GROUP_COUNT, np.nan)
        total = group_weights.sum()
        if pooled is None and self._is_plain and np.allclose(self.weights, group_weights):
            return self._sums  # Equal accuracies must stay exactly tied.
        if pooled is None:
            residuals = self._sums - self.weights * self._sums.sum() / self.weights.sum()
            return score * group_weights + residuals * total / self.weights.sum()
        ids, residuals = np.concatenate(self._ids)[pooled.rows], np.zeros(GROUP_COUNT)
        for group in np.unique(ids):
            # A metric is undefined without a group that holds, say, all rows of one class.
            with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
                change = score - pooled.compute_metric(ids != group)
                residuals[group] = (total - group_weights[group]) * change
        residuals = np.where(np.isfinite(residuals), residuals, 0)
        return (score - residuals.sum() / total) * group_weights + residuals
