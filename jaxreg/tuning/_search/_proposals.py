"""Proposes the next point of a search, by expected improvement under a Gaussian process.

It uses two properties of regularizers that a general-purpose optimizer cannot assume:

- Each range extends from too little to too much, and a combination is best at a moderate value
  of each. So the first trials lie on the diagonal of the unit cube, the prior mean has its
  minimum there, and candidates are sampled near the best trials. That avoids the corners in
  which the model does not train.
- Regularizers substitute for each other, so good settings form a narrow valley that is not
  aligned with the axes. Training loss is a low-noise measure of the combined regularization
  strength. One Gaussian process predicts it, and a second predicts the score from the point
  and that prediction, which lets the search move along the valley.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from jaxreg.tuning._search._gaussian_process import GaussianProcess

# The coordinates of the first three trials: (for a regularizer, for any other setting).
_INITIAL_COORDINATES = (0.2, 0.5), (0.4, 0.25), (0.6, 0.75)
# The coordinate of a regularizer at which the prior mean is lowest.
_PRIOR_OPTIMUM = 0.3
# Prior length scale of the training loss, per sqrt(number of ranges).
_LOSS_LENGTH_SCALE = 1.0
# Prior length scale of the score along the standardized training loss.
_LOSS_FEATURE_LENGTH_SCALE = 1.5
# To bound the cost, the processes are fitted to this many trials, those nearest the best.
_MAX_FITTED_TRIALS = 60
# After trial 24, every fourth trial draws its candidates from the whole cube.
_EXPLORATION_START, _EXPLORATION_PERIOD = 24, 4

type TrialResults = Sequence[tuple[float, float]]
"""For each finished trial, its validation score (lower is better) and its training loss."""
type _PointFunction = Callable[[np.ndarray], np.ndarray]


class _ScorePrior(NamedTuple):
    """The assumptions about the normalized score.

    Attributes:
        quadratic: The prior mean's coefficient of the squared offset from its minimum.
        cubic: For a regularizer, the coefficient of the cube, which penalizes too much.
        length_scale: The prior length scale, per sqrt(number of ranges).
        signal_std: The prior standard deviation around the mean.
        std_inflation: A process fitted to few trials underestimates its standard deviation.
    """

    quadratic: float
    cubic: float
    length_scale: float
    signal_std: float
    std_inflation: float


# Without training losses, a steeper mean finds moderate settings sooner, distant ones later.
_PRIOR_WITH_LOSSES = _ScorePrior(0.8, 0.0, 0.35, 1.0, 1.6)
_PRIOR_WITHOUT_LOSSES = _ScorePrior(1.8, 1.8, 0.27, 1.3, 1.4)


def propose_initial_point(
    trial_index: int, is_regularizer: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the point of a trial that has too few results to fit a model to."""
    range_count = len(is_regularizer)
    if trial_index >= len(_INITIAL_COORDINATES):
        return rng.random(range_count) * np.where(is_regularizer, 0.7, 1)
    center = np.where(is_regularizer, *_INITIAL_COORDINATES[trial_index])
    noise = 0.08 * (range_count > 1) * rng.normal(size=range_count)
    return np.clip(center + noise, 0.02, 0.98)


def propose_point(
    points: Sequence[np.ndarray],
    results: TrialResults,
    is_regularizer: np.ndarray,
    rng: np.random.Generator,
    *,
    project: _PointFunction = np.asarray,
) -> np.ndarray:
    """Return the point of the next trial, in the unit cube.

    Args:
        points: The points of all earlier trials.
        results: The results of a prefix of `points`, with NaN for a failed trial. The other
            trials are pending.
        is_regularizer: For each range, whether a larger coordinate regularizes more.
        rng: The random generator of this trial.
        project: Maps rows of the cube to the nearest valid points, such as those of a grid.
    """
    trial_index, range_count = len(points), len(is_regularizer)
    has_losses = any(np.isfinite(loss) for _, loss in results)
    model = _PRIOR_WITH_LOSSES if has_losses else _PRIOR_WITHOUT_LOSSES
    # With training losses, the fourth trial is random, which separates the ranges' effects.
    if trial_index < len(_INITIAL_COORDINATES) + has_losses or len(results) < 2 + has_losses:
        return project(propose_initial_point(trial_index, is_regularizer, rng)[None])[0]
    all_points, (scores, losses) = np.array(points), np.transpose(results)

    def compute_min_distance(candidates: np.ndarray) -> np.ndarray:
        return scipy.spatial.distance.cdist(candidates, all_points).min(1)

    if np.isnan(scores).all() or np.all(scores == scores[0]):
        candidates = project(rng.random((100, range_count)))
        return candidates[np.argmax(compute_min_distance(candidates))]

    def compute_prior_mean(x: np.ndarray) -> np.ndarray:
        offsets = x[:, :range_count] - np.where(is_regularizer, _PRIOR_OPTIMUM, 0.5)
        return np.sum(
            offsets**2 * (model.quadratic + model.cubic * is_regularizer * offsets), 1
        )

    finished, pending = np.split(all_points, [len(scores)])
    distances = np.linalg.norm(finished - finished[np.nanargmin(scores)], axis=1)
    nearest = np.argsort(distances, stable=True)[:_MAX_FITTED_TRIALS]
    finished, prior = finished[nearest], compute_prior_mean(finished[nearest])
    scores, losses = _normalize_scores(scores[nearest]), _normalize_scores(losses[nearest])
    append_loss = _fit_loss_feature(finished, losses, is_regularizer)
    scales = [model.length_scale * range_count**0.5] * range_count
    scales.append(_LOSS_FEATURE_LENGTH_SCALE)
    process = GaussianProcess.fit(
        append_loss(finished), scores - prior + prior.mean(), scales, model.signal_std
    )
    process = process.condition_on_pending_points(append_loss(pending))
    predicted = process.predict(process.points)[0] + compute_prior_mean(process.points)

    def compute_expected_improvement(candidates: np.ndarray) -> np.ndarray:
        mean, std = process.predict(append_loss(candidates))
        z = (predicted.min() - mean - compute_prior_mean(candidates)) / (
            model.std_inflation * std
        )
        gain = std * (z * scipy.special.ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))
        # Trials are deterministic, so repeating a point gains nothing.
        return np.where(compute_min_distance(candidates) > 1e-4, gain, -1)

    centers = rng.choice(process.points[np.argsort(predicted)[:3], :range_count], 300)
    candidates = centers + 0.2 * rng.random((300, 1)) * rng.normal(size=centers.shape)
    if trial_index > _EXPLORATION_START and trial_index % _EXPLORATION_PERIOD == 1:
        candidates = rng.random(candidates.shape)
    return _maximize_acquisition(compute_expected_improvement, candidates, project, rng)


def _fit_loss_feature(
    points: np.ndarray, losses: np.ndarray, is_regularizer: np.ndarray
) -> _PointFunction:
    """Return a function that appends the predicted training loss to points, as a column.

    The model is linear in the sum of the regularizers' coordinates, plus a Gaussian process.
    """
    totals, range_count = points @ is_regularizer, len(is_regularizer)
    coefficients = np.linalg.lstsq(np.vander(totals, 2, increasing=True), losses)[0]
    trend = np.polynomial.Polynomial(coefficients)
    scales = [_LOSS_LENGTH_SCALE * range_count**0.5] * range_count
    residual = GaussianProcess.fit(points, losses - trend(totals), scales)
    return lambda x: np.c_[x, trend(x @ is_regularizer) + residual.predict(x)[0]]


def _normalize_scores(scores: np.ndarray) -> np.ndarray:
    """Log-transform and standardize `scores` to limit outliers. NaN ranks as the worst."""
    if np.isnan(scores).all():
        return np.zeros_like(scores)
    excess = scores - np.nanmin(scores)
    positive = excess[excess > 0]
    scale = 3 * (np.nanmedian(excess) or (np.median(positive) if positive.size else 1))
    logs = np.log1p(np.minimum(excess / scale, 30))
    logs = np.where(np.isnan(logs), np.nanmax(logs) + 0.5, logs)
    return (logs - logs.mean()) / (logs.std() or 1)


def _maximize_acquisition(
    acquisition: _PointFunction,
    candidates: np.ndarray,
    project: _PointFunction,
    rng: np.random.Generator,
) -> np.ndarray:
    """Refine the five best `candidates` by two rounds of random search, and return the best."""
    candidates = project(np.clip(candidates, 0, 1))
    for step_size in (0.1, 0.03):
        best = candidates[np.argsort(-acquisition(candidates), stable=True)[:5]]
        centers = np.repeat(best, 30, 0)
        neighbors = centers + step_size * rng.normal(size=centers.shape)
        candidates = np.r_[best, project(np.clip(neighbors, 0, 1))]
    return candidates[np.argmax(acquisition(candidates))]
