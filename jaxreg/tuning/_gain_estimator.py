"""Estimates scores and gains without selection bias, with errors over both rows and keys.

The best of many trials has an *optimistic* score for two reasons: its random key, and the
held-out rows that selected it. *Replicates*, which are runs with new keys, remove the first.
The second is estimated as in Tsamardinos, Greasidou and Borboudakis (2018), "Bootstrapping the
out-of-sample predictions for efficient and accurate cross-validation": select a trial on a
bootstrap sample of the rows, and score it on the out-of-bag rows.

Rows are resampled in the groups of `_row_groups`. Lower scores are better throughout.
"""

from typing import NamedTuple

import numpy as np

_BOOTSTRAP_COUNT = 1000
_MAX_PAIRED_VARIANCE = 0.1


class Estimate(NamedTuple):
    """A value, its standard error, and the degrees of freedom of that error."""

    value: float
    error: float
    degrees_of_freedom: float


class ReplicateScores(NamedTuple):
    """The scores of one setting's replicates, with one row per key.

    Attributes:
        by_group: The sum over each row group.
        by_fold: Each fold's contribution to the mean. Folds have independent keys.
    """

    by_group: np.ndarray
    by_fold: np.ndarray


type _Variances = list[tuple[float, int]]
"""Independent components of a variance, each with its degrees of freedom."""


class GainEstimator:
    """Measures the optimism of a search, and corrects the replicates' scores for it.

    Args:
        trials: The scores of the trials that did not fail, summed over each row group, of shape
            (trials, groups).
        best: The row of `trials` that the search selected.
        weights: The total weight of each group. If it is None, the scores have one column, and
            the errors cover only the keys.
    """

    def __init__(
        self, trials: np.ndarray, best: np.ndarray, weights: np.ndarray | None
    ) -> None:
        self._has_rows, weights = (
            weights is not None,
            np.ones(1) if weights is None else weights,
        )
        self._is_used = weights > 0
        self._weights, self._best = weights[self._is_used], best[self._is_used]
        trials, group_count = trials[:, self._is_used], len(self._weights)
        rng, probabilities = np.random.default_rng(0), [1 / group_count] * group_count
        samples = rng.multinomial(group_count, probabilities, _BOOTSTRAP_COUNT)
        samples = samples[(samples == 0).any(1)]
        # `_bias_direction` is the pattern over the groups by which the best trial is favored.
        self._optimism, self._bias_direction = 0.0, np.zeros(group_count)
        if not len(samples):
            return
        # Subtract the best trial, so that the variation common to all trials adds no noise.
        selected = (trials - self._best)[np.argmin(samples @ trials.T, 1)]
        is_out_of_bag = samples == 0
        optimism = (selected * is_out_of_bag).sum() / (is_out_of_bag @ self._weights).sum()
        self._optimism = max(float(optimism), 0)
        self._bias_direction = self._center_sums(selected.mean(0))

    def estimate_score(self, best: ReplicateScores) -> Estimate:
        """Estimate the score of a new run of the best setting, on new rows."""
        sums = self._average_over_keys(best.by_group)
        bias = self._optimism * (1 - self._compute_bias_fraction(sums - self._best))
        variances = _split_key_variance(best, 1 / len(best.by_fold))
        estimate = self._build_estimate(sums, bias, variances)
        return estimate._replace(error=float(np.maximum(estimate.error, bias / 2)))

    def estimate_gain(self, best: ReplicateScores, other: ReplicateScores) -> Estimate:
        """Estimate how much better `best` is than `other`, which has its first keys."""
        key_count = len(other.by_fold)
        differences = self._average_over_keys(other.by_group - best.by_group[:key_count])
        if key_count > 1:
            factor = 1 / key_count
            variances = _split_key_variance(best, factor) + _split_key_variance(other, factor)
            paired = _split_key_variance(
                other._replace(by_fold=other.by_fold - best.by_fold), factor
            )
            # Pairing halves the degrees of freedom, so it pays only if the keys act alike.
            if not self._has_rows and paired[0][0] < _MAX_PAIRED_VARIANCE * sum(
                x for x, _ in variances
            ):
                variances = [(max(paired[0][0], np.finfo(float).tiny), paired[0][1])]
        else:
            # Under the null hypothesis, `other` has the same variance as `best`.
            variances = _split_key_variance(best, 2)
        bias = -self._optimism * self._compute_bias_fraction(differences)
        return self._build_estimate(differences, bias, variances)

    def _average_over_keys(self, by_group: np.ndarray) -> np.ndarray:
        """Average the rows of `by_group`, without rounding error if they are all equal."""
        return (by_group[0] + (by_group - by_group[0]).mean(0))[self._is_used]

    def _center_sums(self, sums: np.ndarray) -> np.ndarray:
        return sums - self._weights * sums.sum() / self._weights.sum()

    def _compute_bias_fraction(self, differences: np.ndarray) -> float:
        """Return the fraction of the best trial's selection bias that is in `differences`."""
        direction = self._bias_direction
        if not (squared_norm := direction @ direction):
            return 0
        return np.clip(self._center_sums(differences) @ direction / squared_norm, 0, 1)

    def _build_estimate(self, sums: np.ndarray, bias: float, by_key: _Variances) -> Estimate:
        """Return the mean of `sums` plus `bias`, with the variances over groups and keys."""
        count, total = len(sums), self._weights.sum()
        value = float(sums.sum() / total + bias)
        if self._has_rows:
            if count < 2:
                return Estimate(value, np.nan, np.nan)
            squares = np.sum(self._center_sums(sums) ** 2)
            by_key = [(squares * count / (count - 1) / total**2, count - 1), *by_key]
        variances, degrees = np.transpose(by_key)
        if not (variance := variances.sum()):
            # Without rows, nothing has varied, so a gain cannot be told from selection noise.
            return Estimate(value, 0.0 if self._has_rows else np.nan, count - 1)
        # The Welch–Satterthwaite approximation.
        effective_degrees = 1 / np.sum((variances / variance) ** 2 / degrees)
        return Estimate(value, float(np.sqrt(variance)), float(effective_degrees))


def _split_key_variance(scores: ReplicateScores, factor: float) -> _Variances:
    """Return `factor` times the variance between keys, with a component for each fold."""
    centered = scores.by_fold - scores.by_fold[0]
    return [(factor * x, len(centered) - 1) for x in centered.var(0, ddof=1)]
