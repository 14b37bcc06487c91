"""Fitting of a strength grid on all rows and on each fold, and its held-out losses.

A fold is the same `SolverData` with weight 0 on the held-out rows, so it needs no compilation.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxreg._core import PyTree, Scalar, Status
from jaxreg.linear._families import MULTINOMIAL
from jaxreg.linear._problem import LinearProblem, SolverData
from jaxreg.linear._solving import _programs
from jaxreg.linear._solving._programs import FitArrays, PathArrays, StrengthGrid, WarmStart
from jaxreg.linear._validation._influence import MAX_FREE_COEFFICIENTS
from jaxreg.linear._validation._leave_one_out import LeaveOneOutScorer
from jaxreg.solvers import MakePenalty
from jaxreg.validation import Folds, average_over_folds


class GridScores(NamedTuple):
    """NumPy arrays with a leading axis of strengths.

    Attributes:
        fits: The fits on all rows.
        gains: The `PathArrays.gains` of those fits.
        statuses: The status of the fit on all rows, followed by that of each fold.
        train: The training loss of each fold.
        validation: The held-out loss of each fold, or NaN where it did not converge.
    """

    strengths: np.ndarray
    fits: FitArrays
    gains: np.ndarray
    statuses: np.ndarray
    train: np.ndarray
    validation: np.ndarray


class GridScorer:
    """Scores successive grids on the folds `splits`, or by leave-one-out if that is None.

    Attributes:
        max_objective: The objective at an infinite strength, once a grid has been scored.
    """

    def __init__(
        self,
        problem: LinearProblem,
        make_penalty: MakePenalty,
        splits: Folds | None,
        tol: Scalar | None,
        max_steps: int,
    ) -> None:
        self.data, self.max_objective = jax.device_put(problem.data), np.nan
        self._problem, self._splits, self._make_penalty = problem, splits, make_penalty
        self._limits = tol, max_steps
        self._loo = LeaveOneOutScorer(problem, make_penalty) if splits is None else None
        self._warm_starts: list[WarmStart] = []
        self._check_training_classes()

    @functools.cached_property
    def fold_sizes(self) -> np.ndarray:
        """The total weight of the held-out rows of each fold."""
        if self._splits is None:
            return (weights := np.asarray(self.data.weights))[weights > 0]
        return np.array([held_out.sum() for _, held_out in self._iterate_fold_weights()])

    def _iterate_fold_weights(self) -> Iterator[np.ndarray]:
        """Yield the stacked training and validation weights of each fold that holds out any."""
        row_weights = np.asarray(self._problem.data.weights)
        for split in self._splits or ():
            counts = np.stack([np.bincount(rows, minlength=len(row_weights)) for rows in split])
            weights = counts.astype(row_weights.dtype) * row_weights
            if not weights[0].any():
                raise ValueError("A fold has no training row with a positive sample_weight.")
            if weights[1].any():
                yield weights

    def _check_training_classes(self) -> None:
        """Raise if a fold holds out a class, or a positive count, that it never trains on.

        Such a fold has an infinite validation loss at every strength.
        """
        data, y = self._problem.data, np.asarray(self._problem.data.y)
        if data.family.name == "poisson":
            names = ["a positive count"]
        elif data.family.is_classifier:
            y = y if data.family == MULTINOMIAL else np.c_[1 - y, y]
            names = [f"class {x!r}" for x in self._problem.inputs.classes or range(y.shape[1])]
        else:
            return
        counts = np.count_nonzero(np.asarray(data.weights)[:, None] * y, 0)
        presence = [tuple(weights @ y > 0) for weights in self._iterate_fold_weights()]
        for is_trained, is_held_out in presence if self._splits else [(counts > 1, counts > 0)]:
            for index in np.flatnonzero(is_held_out & ~is_trained):
                raise ValueError(
                    f"A fold holds out {names[index]} (total rows: {counts[index]}) but never "
                    "trains on it, so no strength can be scored. Drop or merge those rows, or "
                    "pass folds= as (train, validation) pairs with one in every training set."
                )

    def score_grid(self, grid: StrengthGrid, warm_start: bool = False) -> GridScores:
        """Score `grid`. With `warm_start`, continue from the lowest strength scored so far."""
        starts, last_fits = iter(self._warm_starts if warm_start else ()), []
        count = np.count_nonzero(~np.isnan(grid.values))

        def fetch_rows(tree: PyTree) -> PyTree:
            return jax.tree.map(lambda x: np.asarray(x)[:count], tree)

        def solve_grid(data: SolverData, grid: StrengthGrid) -> PathArrays:
            start = next(starts, None) or WarmStart.make_placeholder(data)
            path = _programs.solve_path(self._make_penalty, data, grid, *self._limits, start)
            arrays = fetch_rows((path.strengths, path.fits.coef, path.fits.origin_eta))
            last_fits.append(WarmStart(*(np.array(x[-1]) for x in arrays)))
            return path

        path = solve_grid(self.data, grid._replace(needs_gains=True))
        losses, statuses = [], [path.fits.outcome.status]
        for weights in self._iterate_fold_weights():
            training = dataclasses.replace(self.data, weights=jax.device_put(weights[0]))
            fits = solve_grid(training, StrengthGrid(path.strengths, False)).fits
            losses.append(_programs.compute_mean_losses(self.data, fits, weights))
            statuses.append(fits.outcome.status)
        if not self._warm_starts:
            self.max_objective = float(path.start_objective)
        if warm_start or not self._warm_starts:
            self._warm_starts = last_fits

        strengths, fits, gains = fetch_rows((path.strengths, path.fits, path.gains))
        status = np.transpose(statuses)
        if self._loo:
            is_constant = np.asarray(path.is_constant)
            train, validation = self._loo.compute_losses(strengths, fits, is_constant)
        else:
            train, validation = np.transpose(losses, (2, 1, 0))
            validation = np.where(status[:, 1:] == Status.CONVERGED, validation, np.nan)
        return GridScores(strengths, fits, gains, *fetch_rows((status, train, validation)))


def check_loo_scores(scores: GridScores, weights: np.ndarray) -> None:
    """Raise if the best strength may be unscored. `weights` are the positive row weights.

    A strength is *unscored* if its leave-one-out losses are NaN.
    """
    unscored = np.flatnonzero(np.isnan(scores.validation).any(1))
    if not unscored.size:
        return
    nonzeros = np.count_nonzero(scores.fits.coef.reshape(len(scores.strengths), -1), 1)
    if unscored.size < len(nonzeros) and _is_best_scored(scores, weights, unscored, nonzeros):
        return
    first, cause = unscored[0], "a single row has a leverage close to 1"
    if np.any(scores.statuses[first] != Status.CONVERGED):
        cause = "the fit did not converge"
    elif nonzeros[first] >= MAX_FREE_COEFFICIENTS:
        cause = f"more than {MAX_FREE_COEFFICIENTS:,} coefficients are free"
    raise ValueError(
        f'folds="loo" cannot score {unscored.size} strengths, and the best may be among them. '
        f"At the largest, {scores.strengths[first]:.4g}, {cause}. Pass a number of folds."
    )


def _is_best_scored(
    scores: GridScores, weights: np.ndarray, unscored: np.ndarray, nonzeros: np.ndarray
) -> bool:
    """Return whether the `unscored` indices are unlikely to beat the best scored strength.

    `nonzeros` is the number of non-zero coefficients at each strength.
    """
    means, strengths = average_over_folds(scores.validation, weights), scores.strengths
    best = int(np.nanargmin(means))
    lower = unscored[unscored > best]
    if 1 in abs(unscored - best) or np.any(strengths[lower] > strengths[best] / 2):
        return False
    # A fit with a coefficient for every third target nearly interpolates, and only gets worse.
    target_count = len(weights) * scores.fits.origin_eta[0].size
    if not lower.size or 3 * nonzeros[lower[0]] >= target_count:
        return True
    # The loss must rise by 2.5 standard errors: a few overshot Newton steps also raise it.
    increases = scores.validation[best + 1 : lower[0]] - scores.validation[best]
    mean = average_over_folds(increases, weights)
    variance = average_over_folds((increases - mean[:, None]) ** 2, weights) / len(weights)
    return bool(np.any(mean > 2.5 * np.sqrt(variance)))
