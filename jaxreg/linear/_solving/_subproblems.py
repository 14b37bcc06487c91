"""The inner solver: minimizes the objective over the coefficients of one working set.

A *working set* is a subset of the columns, outside which all coefficients are 0. A small one
takes a proximal Newton step: it minimizes a quadratic model of the loss, whose iterations use
only the Gram matrix. Any other runs proximal gradient descent on the loss itself. A *violation*
is the absolute value of gradient plus subgradient, which is 0 at the optimum.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg._core import Scalar, call_with_full_precision
from jaxreg.linear._families import GAUSSIAN, MULTINOMIAL
from jaxreg.linear._solving._design import StandardizedDesign, take_rows
from jaxreg.linear._solving._scaled_penalty import ScaledPenalty
from jaxreg.linear._tables._device import ColumnIndices
from jaxreg.solvers import (
    CompositeProblem,
    Iterate,
    StallCounter,
    compute_max_norm,
    init_iterate,
    take_step,
)

type _ValueAndGradient = tuple[jax.Array, jax.Array]
type _DescentState = tuple[Iterate, StallCounter, jax.Array, jax.Array, jax.Array]

MAX_GRAM_SIZE = 2048
_MAX_STALLED_STEPS = 50
_WELL_CONDITIONED_STEPS = 1000
# The inner tolerance is half of `tol`, so a violation this many times larger still converges.
_FINAL_SLACK = 1.5


class SolverPoint(NamedTuple):
    """Standardized coefficients, with their linear predictor and the penalty's subgradient.

    `eta` is not updated if the design has a precomputed Gram matrix.
    """

    beta: jax.Array
    intercept: jax.Array
    eta: jax.Array
    subgradient: jax.Array


@dataclasses.dataclass(frozen=True)
class WorkingSetProblem:
    """The objective restricted to the columns `indices`, and when to stop minimizing it.

    Attributes:
        design: The design of all columns.
        penalty: The penalty, restricted to `indices`.
        indices: The sorted working set, or None for all columns.
        guess: The coefficients of the working set from which the descent starts.
        tolerance: The violation at which to stop.
        max_steps: The maximum number of iterations.
        previous_steps: The iterations that earlier working sets took for the same strength.
    """

    design: StandardizedDesign
    penalty: ScaledPenalty
    indices: ColumnIndices
    guess: jax.Array
    tolerance: jax.Array
    max_steps: jax.Array
    previous_steps: jax.Array

    def solve(self, point: SolverPoint, gradient: jax.Array) -> tuple[SolverPoint, jax.Array]:
        """Improve `point`, whose loss has `gradient`. Return it with the iteration count."""
        data, point = self.design.data, point._replace(beta=take_rows(point.beta, self.indices))
        uses_gram = len(point.beta) <= min(MAX_GRAM_SIZE, max(2 * len(point.eta), 64))
        # A sparse Gram matrix takes longer to compute than the iterations that it would save.
        uses_gram &= data.family != MULTINOMIAL and not data.x.is_sparse
        if self.design.gram is not None or uses_gram:
            point, steps = self._take_newton_step(point, take_rows(gradient, self.indices))
        else:
            point, steps = self._minimize_loss(point.intercept)
        beta, subgradient = map(self._scatter_rows, (point.beta, point.subgradient))
        return point._replace(beta=beta, subgradient=subgradient), steps

    def _scatter_rows(self, rows: jax.Array) -> jax.Array:
        """Expand the `rows` of the working set to all columns, with zeros elsewhere."""
        if self.indices is None:
            return rows
        zeros = jnp.zeros((len(self.design.mean), rows.shape[1]), rows.dtype)
        return zeros.at[self.indices].set(rows)

    def _take_newton_step(
        self, point: SolverPoint, gradient: jax.Array
    ) -> tuple[SolverPoint, jax.Array]:
        """Minimize the penalty plus the quadratic model of the loss at `point`."""
        design, indices, family = self.design, self.indices, self.design.data.family
        if design.gram is not None:
            gram = design.gram if indices is None else _take_submatrix(design.gram, indices)
            beta, subgradient, steps = self._minimize_quadratic(gram, gradient, point.beta)
            return point._replace(beta=beta, subgradient=subgradient), steps

        curvature = design.apply_weights(family.compute_curvature(point.eta))
        center, shift = jnp.zeros_like(point.beta), jnp.zeros_like(point.intercept)
        if design.data.intercept:
            # Centering the columns under the weights `curvature` eliminates the intercept.
            intercept_gradient = design.compute_row_gradients(point.eta).sum(0)
            shift = -intercept_gradient / curvature.sum()
            if family != GAUSSIAN:
                center = take_rows(design.multiply_transposed(curvature), indices)
                center /= curvature.sum()
                gradient = gradient - center * intercept_gradient[None]
        gram = design.compute_gram(indices, curvature, center)
        beta, subgradient, steps = self._minimize_quadratic(gram, gradient, point.beta)
        intercept = point.intercept + shift - jnp.sum(center * (beta - point.beta), 0)
        eta = design.compute_predictor(self._scatter_rows(beta), intercept)
        new = SolverPoint(beta, intercept, eta, subgradient)
        return new if family == GAUSSIAN else self._search_line(point, new), steps

    def _minimize_quadratic(
        self, gram: jax.Array, gradient: jax.Array, beta: jax.Array
    ) -> tuple[jax.Array, ...]:
        """Run `_run_descent` on the quadratic with Hessian `gram` and `gradient` at `beta`."""

        def evaluate_model(x: jax.Array) -> _ValueAndGradient:
            # Rounding errors are proportional to `change`, which is smaller than `x`.
            change = x - beta
            product = call_with_full_precision(jnp.matmul, gram, change)
            return jnp.sum(change * (gradient + product / 2)), gradient + product

        step_size = 1 / jnp.maximum(jnp.max(jnp.diag(gram)), 1e-20)
        return self._run_descent(evaluate_model, self.guess, step_size)

    def _search_line(self, old: SolverPoint, new: SolverPoint) -> SolverPoint:
        """Halve the step from `old` to `new` until the objective is no larger than at `old`."""

        def interpolate_point(fraction: jax.Array) -> SolverPoint:
            arrays = jax.tree.map(lambda a, b: b + (1 - fraction) * (a - b), old[:3], new[:3])
            # The subgradient is valid only at the minimizer of the quadratic model.
            return SolverPoint._make((*arrays, jnp.where(fraction == 1, new.subgradient, 0)))

        def compute_objective(point: SolverPoint) -> jax.Array:
            loss = self.design.compute_loss(point.eta)
            return self.penalty.compute_objective(loss, point.beta)

        limit = compute_objective(old) * (1 + 100 * jnp.finfo(old.beta.dtype).eps)
        fraction = jax.lax.while_loop(
            lambda x: ~(compute_objective(interpolate_point(x)) <= limit) & (x > 1e-6),
            lambda x: x / 2,
            jnp.ones((), old.beta.dtype),
        )
        return interpolate_point(fraction)

    def _minimize_loss(self, intercept: jax.Array) -> tuple[SolverPoint, jax.Array]:
        """Run `_run_descent` on the loss itself, with `intercept` as a last row of `beta`."""
        design = self.design.select_columns(self.indices)

        def evaluate_loss(x: jax.Array) -> _ValueAndGradient:
            eta = design.compute_predictor(x[:-1], x[-1])
            row_gradients = design.compute_row_gradients(eta)
            last_row = row_gradients.sum(0, keepdims=True) * float(design.data.intercept)
            gradient = jnp.concatenate([design.multiply_transposed(row_gradients), last_row])
            return design.compute_loss(eta), gradient

        x = jnp.concatenate([self.guess, intercept[None]])
        x, subgradient, steps = self._run_descent(evaluate_loss, x, 1.0)
        eta = design.compute_predictor(x[:-1], x[-1])
        return SolverPoint(x[:-1], x[-1], eta, subgradient[:-1]), steps

    def _run_descent(
        self, loss_fn: Callable[[jax.Array], _ValueAndGradient], x: jax.Array, step_size: Scalar
    ) -> tuple[jax.Array, ...]:
        """Minimize `loss_fn` plus the penalty from `x`, by proximal gradient descent.

        Rows of `x` beyond the working set are not penalized. Return the minimizer, the
        subgradient at it, and the iteration count.
        """
        penalty, size = self.penalty, len(self.penalty.factors)
        padding = ((0, len(x) - size), (0, 0))
        metric = jnp.pad(penalty.metric, padding, constant_values=1)

        def evaluate_smooth_part(z: jax.Array) -> _ValueAndGradient:
            value, gradient = loss_fn(metric * z)
            if penalty.smooth_terms:
                term_value, term_gradient = penalty.evaluate_smooth_terms((metric * z)[:size])
                value, gradient = value + term_value, gradient + jnp.pad(term_gradient, padding)
            return value, metric * gradient

        problem = CompositeProblem(
            evaluate_smooth_part,
            lambda z: penalty.evaluate_prox_terms((metric * z)[:size]),
            lambda z, step: jnp.concatenate([penalty.prox(z[:size], step), z[size:]]),
        )

        def is_running(state: _DescentState) -> jax.Array:
            _, stalls, violation, steps, last_step = state
            is_improving = stalls.stalled_steps <= _MAX_STALLED_STEPS + steps // 2
            is_accurate = (steps >= last_step) & (violation <= _FINAL_SLACK * self.tolerance)
            return ~is_accurate & is_improving & (steps < self.max_steps)

        def run_iteration(state: _DescentState) -> _DescentState:
            iterate, stalls, violation, steps, last_step = state
            iterate, trial = take_step(problem, iterate)
            new_violation = compute_max_norm((iterate.gradient + iterate.subgradient) / metric)
            violation, steps = jnp.where(trial.accepted, new_violation, violation), steps + 1
            # The error in x is the violation divided by the lowest curvature. A long solve
            # indicates a low curvature, so it continues for `extra` steps. A lower tolerance
            # instead could be below the rounding error.
            extra = jnp.maximum(self.previous_steps + steps - _WELL_CONDITIONED_STEPS, 0) // 3
            is_met = violation <= self.tolerance
            last_step = jnp.where(is_met, jnp.minimum(last_step, steps + extra), last_step)
            stalls = stalls.record_step(iterate.value, violation)
            return iterate, stalls, violation, steps, last_step

        z = problem.prox(x / metric, jnp.zeros((), x.dtype))
        first = init_iterate(problem, z, step_size)
        stalls, infinity = StallCounter.from_value(first.value), jnp.asarray(jnp.inf, x.dtype)
        state = (first, stalls, infinity, jnp.int32(0), self.max_steps)
        last, _, _, steps, _ = jax.lax.while_loop(is_running, run_iteration, state)
        return metric * last.x, last.subgradient / metric, steps


def _take_submatrix(gram: jax.Array, indices: jax.Array) -> jax.Array:
    """Return the rows and columns `indices` of `gram`."""
    # On a CPU, one large gather wakes the thread pool, which is slower than a loop over rows.
    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.map(lambda row: gram[row, indices], indices),
        default=lambda: gram[indices][:, indices],
    )
