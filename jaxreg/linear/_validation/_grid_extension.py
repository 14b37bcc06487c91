"""Extension of the default grid of `cross_validate` until it contains the best strength.

The grid grows by one decade at a time, at its own spacing, first upwards and then downwards.
Strengths descend, so index 0 is the upper edge of the grid and index -1 the lower edge.
"""

import math
import operator

import jax
import numpy as np

from jaxreg._core import Status
from jaxreg.linear._solving._programs import StrengthGrid
from jaxreg.linear._validation._scoring import GridScorer, GridScores
from jaxreg.validation import average_over_folds

_EDGES = _UPPER_EDGE, _LOWER_EDGE = 0, -1
_MAX_DECADES = 24
# A smaller relative decrease of the validation loss does not justify more fits.
_LOSS_RTOL = 1e-4
# On separable classes the log loss decreases forever, so it also needs an absolute limit.
_MIN_LOG_LOSS_GAIN = 1e-5
# Correlated columns can together gain this many times the estimate for a single column.
_COLLINEAR_GAIN_FACTOR = 1000


def extend_grid(scorer: GridScorer, scores: GridScores) -> tuple[GridScores, bool, np.ndarray]:
    """Add strengths to `scores` while a better one may lie beyond an edge.

    Returns:
        The extended scores, whether they are known to contain the best strength, and the
        statuses of the fits whose failure stopped the extension while the loss still fell.
    """
    if len(scores.strengths) < 2 or np.isnan(_compute_means(scorer, scores)).all():
        return scores, False, np.zeros(0, int)
    length, spacing = len(scores.strengths), scores.strengths[0] / scores.strengths[1]
    count = min(math.ceil(math.log(10, spacing)), length)
    factors = float(spacing) ** np.arange(1, count + 1)
    statuses: list[int] = []
    for edge in _EDGES:
        is_lower = edge == _LOWER_EDGE
        for _ in range(_MAX_DECADES):
            if not _may_extension_help(edge, scorer, scores):
                break
            # NaN padding to the original length reuses the compiled path.
            values = np.full(length, np.nan, scores.strengths.dtype)
            end = scores.strengths[edge]
            values[:count] = end / factors if is_lower else end * factors[::-1]
            new = scorer.score_grid(StrengthGrid(values, False), warm_start=is_lower)
            # The user did not request these strengths, so those that fail are dropped.
            is_converged = np.all(new.statuses == Status.CONVERGED, 1)
            converged = jax.tree.map(operator.itemgetter(is_converged), new)
            parts = (scores, converged) if is_lower else (converged, scores)
            scores = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
            if is_converged.mean() <= 0.5:
                if _is_loss_decreasing(edge, scorer, scores):
                    statuses += new.statuses.ravel().tolist()
                break
    may_improve = any(_may_extension_help(edge, scorer, scores) for edge in _EDGES)
    return scores, not may_improve, np.array(statuses, int)


def _compute_means(scorer: GridScorer, scores: GridScores) -> np.ndarray:
    return average_over_folds(scores.validation, scorer.fold_sizes)


def _compute_min_gain(scorer: GridScorer, means: np.ndarray) -> float:
    """Return the smallest decrease of the validation loss `means` worth more fits."""
    floor = _MIN_LOG_LOSS_GAIN * scorer.data.family.is_classifier
    return max(_LOSS_RTOL * np.nanmin(means), floor)


def _is_loss_decreasing(edge: int, scorer: GridScorer, scores: GridScores) -> bool:
    """Return whether the loss decreases over the last factor of two before `edge`."""
    means = _compute_means(scorer, scores)
    strengths, means = scores.strengths[~np.isnan(means)], means[~np.isnan(means)]
    distances = np.abs(np.log2(strengths / strengths[edge]))
    inner = np.argmin(np.where(distances >= 1, distances, np.inf))
    return bool(means[inner] - means[edge] > _compute_min_gain(scorer, means))


def _may_extension_help(edge: int, scorer: GridScorer, scores: GridScores) -> bool:
    """Return whether a strength beyond `edge` may have a lower validation loss."""
    means = _compute_means(scorer, scores)
    min_gain = _compute_min_gain(scorer, means)
    if edge == _UPPER_EDGE:
        if np.isclose(scores.fits.outcome.value[0], scorer.max_objective, _LOSS_RTOL, 0):
            return False  # Larger strengths give the same fit.
        if scores.gains[0] <= min_gain:
            return True  # Even the largest strength has no effect.
    elif np.isnan(means[-1]) and np.all(scores.statuses[-1] == Status.CONVERGED):
        return False  # Leave-one-out cannot score this strength, nor any lower one.
    elif scores.gains[-1] > min_gain + (means[-1] - np.nanmin(means)) / _COLLINEAR_GAIN_FACTOR:
        return True  # The loss can be flat for decades before a small-scale column enters.
    return _is_loss_decreasing(edge, scorer, scores)
