"""Approximate leave-one-out losses, from one Newton step away from the fit on all rows.

Removing a row changes the Hessian by a low-rank term, so the Woodbury identity gives the step
for every row from one factorization. The step is exact if the objective is quadratic. See Rad
and Maleki (2020), "A scalable estimate of the out-of-sample prediction error via approximate
leave-one-out cross-validation".

`_linearization` differentiates the objective, `_influence` solves the linear systems, and this
module takes the step.
"""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import PyTree, Status
from jaxreg.linear._families import GAUSSIAN, ResponseFamily
from jaxreg.linear._problem import LinearProblem
from jaxreg.linear._solving._programs import FitArrays
from jaxreg.linear._tables._device import ArrayPair
from jaxreg.linear._tables._host import DenseMatrix
from jaxreg.linear._validation._influence import InfluenceSolver
from jaxreg.linear._validation._linearization import LinearizedFit
from jaxreg.penalties import L1, L2, Box, GroupLasso, NonNegative
from jaxreg.solvers import MakePenalty

# The largest 1 / (1 − leverage) at which the step is trusted, by the kind of objective.
_MAX_FACTOR_QUADRATIC, _MAX_FACTOR_SMOOTH, _MAX_FACTOR_NONSMOOTH = 1e8, 100, 10


@functools.partial(jax.jit, static_argnums=0)
def _evaluate_loss(family: ResponseFamily, eta: jax.Array, y: jax.Array) -> ArrayPair:
    """Return each row's loss, and its gradient with respect to `eta`."""
    return family.compute_loss(eta, y), family.compute_gradient(eta, y)


@functools.partial(jax.jit, static_argnums=0)
def _compute_hessians(family: ResponseFamily, eta: jax.Array, y: jax.Array) -> jax.Array:
    """Return each row's Hessian with respect to `eta`."""
    _, jvp_fn = jax.linearize(lambda x: family.compute_gradient(x, y), eta)
    basis = jnp.broadcast_to(jnp.eye(y.shape[1])[:, None], (y.shape[1], *y.shape))
    return jax.vmap(jvp_fn, out_axes=2)(basis)


class LeaveOneOutScorer:
    """Computes the leave-one-out losses of paths fitted to `problem`, on the host."""

    def __init__(self, problem: LinearProblem, make_penalty: MakePenalty) -> None:
        inputs, data, terms = problem.inputs, problem.data, make_penalty(1.0).terms
        if np.count_nonzero(inputs.weights) < 2:
            raise ValueError('folds="loo" needs at least 2 rows with a positive sample_weight.')
        for term in terms:
            if type(term) not in (L1, L2, GroupLasso, NonNegative, Box):
                raise ValueError(
                    f'folds="loo" does not support {type(term).__name__}, whose solution can '
                    "jump when a row is removed. It supports L1, L2, GroupLasso, NonNegative, "
                    "Box and their sums. Pass a number of folds instead."
                )
        self._data, self._make_penalty = data, make_penalty
        self._weights = np.asarray(inputs.weights / inputs.weights.sum())
        if problem.handle:
            self._matrix = problem.handle.matrix
        else:
            self._matrix = DenseMatrix(np.asarray(inputs.x), np.asarray(problem.origin))
        entrywise = all(term.entrywise for term in terms)
        self._solver = InfluenceSolver(self._matrix, self._weights, data.intercept, entrywise)
        limit = _MAX_FACTOR_QUADRATIC if data.family == GAUSSIAN else _MAX_FACTOR_SMOOTH
        is_smooth = all(isinstance(term, L2) for term in terms)
        self._max_factor = limit if is_smooth else _MAX_FACTOR_NONSMOOTH

    def compute_losses(
        self, strengths: np.ndarray, fits: FitArrays, is_constant: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the training and the leave-one-out loss of each row with a positive weight.

        Both have shape (strengths, rows). The second is NaN at a strength where the step is
        unreliable. `is_constant` marks the constant columns.
        """
        data, (row_count, column_count) = self._data, self._matrix.shape
        count, output_count = len(strengths), data.y.shape[1]
        coef = np.asarray(fits.coef, float).reshape(count, -1, output_count)[:, :column_count]
        eta = self._matrix.multiply(np.hstack(list(coef))).reshape(row_count, count, -1)
        origin_eta = np.asarray(fits.origin_eta, float) - np.asarray(data.y_origin)
        offset = 0 if data.offset is None else np.asarray(data.offset)[:row_count]
        eta = (eta + origin_eta.reshape(count, -1)).swapaxes(0, 1) + offset

        weights, validation = self._weights[:, None, None], np.full((count, row_count), np.nan)
        can_move = np.append(~is_constant[:column_count], data.intercept)
        with jax.enable_x64(True), np.errstate(all="ignore"):
            results = (self._evaluate_rows(_evaluate_loss, x) for x in eta)
            train, gradients = map(np.stack, zip(*results, strict=True))
            linearized = self._linearize_fits(strengths, fits, can_move, eta, gradients)
            influences = self._solver.iterate_influences(linearized, data.family == GAUSSIAN)
            for fit, leverage, newton_step in influences:
                hessians = 1 if fit.row_hessians is None else fit.row_hessians
                hat = leverage * hessians if output_count == 1 else leverage @ hessians
                complement = np.eye(output_count) - weights * hat
                factor = 1 / complement if output_count == 1 else np.linalg.inv(complement)
                diagonal = factor.diagonal(0, 1, 2)
                if ((diagonal > 0) & (diagonal < self._max_factor)).all():
                    step = np.sum(weights * leverage * gradients[fit.index, :, None], 2)
                    new_eta = eta[fit.index] + np.sum(factor * (step - newton_step)[:, None], 2)
                    validation[fit.index], _ = self._evaluate_rows(_evaluate_loss, new_eta)
        return train[:, self._weights > 0], validation[:, self._weights > 0]

    def _evaluate_rows(self, function: Callable, eta: np.ndarray) -> PyTree:
        """Call `function(family, eta, y)` on the padded rows, and unpad its results."""
        y, padded = np.asarray(self._data.y, float), np.zeros(self._data.y.shape)
        padded[: len(eta)] = eta
        results = function(self._data.family, padded, y)
        # A row of weight 0 may overflow.
        is_used, count = self._weights > 0, len(eta)
        return jax.tree.map(lambda x: np.where(is_used, np.asarray(x)[:count].T, 0).T, results)

    def _linearize_fits(
        self,
        strengths: np.ndarray,
        fits: FitArrays,
        can_move: np.ndarray,
        eta: np.ndarray,
        row_gradients: np.ndarray,
    ) -> Iterator[LinearizedFit]:
        """Yield the converged `fits` one at a time, since their row Hessians can be large."""
        weighted = self._weights[:, None] * row_gradients
        gradients = self._matrix.multiply_transposed(np.hstack(list(weighted)))
        gradients = gradients.reshape(len(gradients), len(strengths), -1)
        for index in np.flatnonzero(fits.outcome.status == Status.CONVERGED).tolist():
            coef = np.asarray(fits.coef[index], float)
            scales = np.ones(len(coef)) if fits.scales is None else fits.scales[index]
            scales = np.where(scales == 0, 1, scales).astype(float)
            arguments = self._make_penalty, np.float64(strengths[index]), (scales * coef.T).T
            gradient, hessians = np.vstack([gradients[:, index], weighted[index].sum(0)]), None
            if self._data.family != GAUSSIAN:
                hessians = self._evaluate_rows(_compute_hessians, eta[index])
            yield LinearizedFit(index, arguments, scales[:, None], can_move, gradient, hessians)
