"""The outer solver: checks optimality on all features, then solves for a working set.

A *working set* holds the features with a non-zero coefficient (the *support*), and those most
likely to join them. Working sets have a few fixed sizes under one `lax.switch`, so nothing is
recompiled as the support grows. The *violation* of a feature is its distance from the
optimality condition. The *null model* has only an intercept.
"""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxreg._core import Scalar, Status, call_with_full_precision
from jaxreg.linear._problem import SolverData
from jaxreg.linear._solving._design import StandardizedDesign, take_rows
from jaxreg.linear._solving._scaled_penalty import ScaledPenalty
from jaxreg.linear._solving._subproblems import MAX_GRAM_SIZE, SolverPoint, WorkingSetProblem
from jaxreg.linear._tables._device import ColumnIndices
from jaxreg.linear._tables._scales import get_min_scale
from jaxreg.solvers import (
    RUNNING,
    SolverOutcome,
    StallCounter,
    compute_max_norm,
    compute_violation_at_zero,
    get_default_tolerance,
    select_status,
)

type _PointAndSteps = tuple[SolverPoint, jax.Array]

_MIN_WORKING_SET_SIZE = 64
_MAX_STALLED_ROUNDS = 6


class LossEvaluation(NamedTuple):
    """The loss at a point, its gradients, and the `scale` that `tol` is relative to."""

    value: jax.Array
    gradient: jax.Array
    intercept_gradient: jax.Array
    scale: jax.Array

    def compute_max_violation(self, violations: jax.Array) -> jax.Array:
        """Return the maximum of the features' `violations` and of the intercept's."""
        return jnp.maximum(*map(compute_max_norm, (violations, self.intercept_gradient)))


class _RoundState(NamedTuple):
    point: SolverPoint
    guess: jax.Array
    loss: LossEvaluation
    violations: jax.Array
    residual: jax.Array
    stalls: StallCounter
    steps: jax.Array
    status: jax.Array


@dataclasses.dataclass(frozen=True)
class WorkingSetSolver:
    """Solves one design for any number of penalties."""

    design: StandardizedDesign
    tol: Scalar
    max_steps: int
    null_point: SolverPoint
    null_loss: LossEvaluation

    @classmethod
    def from_data(
        cls, data: SolverData, tol: Scalar | None, max_steps: int, gram_size: int
    ) -> Self:
        """Create a solver. It precomputes the Gram matrix of at most `gram_size` columns."""
        column_count = len(data.x_origin)
        design = StandardizedDesign.from_data(data, column_count <= min(len(data.y), gram_size))
        intercept = data.family.apply_link(jnp.sum(design.weights * data.y, 0))
        if data.offset is not None:
            intercept -= data.family.average_offset(data.offset, design.weights)
        intercept *= float(data.intercept)
        zeros = jnp.zeros((column_count, len(intercept)), intercept.dtype)
        eta = data.add_offset(jnp.broadcast_to(intercept, data.y.shape))
        tol = get_default_tolerance(data.y.dtype) if tol is None else tol
        null_point = SolverPoint(zeros, intercept, eta, zeros)
        return cls(design, tol, max_steps, null_point, _evaluate_rows(design, eta, eta))

    def evaluate_loss(self, point: SolverPoint) -> LossEvaluation:
        """Evaluate the loss at `point`, through the Gram matrix if it is precomputed."""
        if self.design.gram is None:
            return _evaluate_rows(self.design, point.eta, self.null_point.eta)
        null = self.null_loss
        change = call_with_full_precision(jnp.matmul, self.design.gram, point.beta)
        value = null.value + jnp.sum(point.beta * (null.gradient + change / 2))
        gradient = null.gradient + change
        return LossEvaluation(value, gradient, 0 * null.intercept_gradient, null.scale)

    def solve(
        self, penalty: ScaledPenalty, point: SolverPoint, loss: LossEvaluation, guess: jax.Array
    ) -> tuple[SolverPoint, LossEvaluation, SolverOutcome]:
        """Minimize the objective from `point`, at which the loss is `loss`.

        The first inner solve starts at `guess`, which must be 0 wherever `point.beta` is.
        """
        infinity, zero = jnp.full_like(loss.value, jnp.inf), jnp.int32(0)
        gradient_norm, max_scale = map(compute_max_norm, (loss.gradient, self.design.scale))
        is_finite = jnp.isfinite(loss.value + gradient_norm + max_scale)
        if not self.design.data.standardize:
            # A column below the supported scale is harmless only if the penalty suppresses it.
            is_tiny = (self.design.scale == get_min_scale(standardize=False))[:, None]
            probe = jnp.where(is_tiny, 1, jnp.zeros_like(point.beta))
            shrunk_probe = penalty.prox(probe, jnp.ones_like(infinity))
            is_finite &= jnp.all(~is_tiny | (jnp.abs(shrunk_probe) < 1e-3))
        violations = _compute_violations(penalty, point, loss)
        status = select_status((~is_finite, Status.NON_FINITE))
        stalls = StallCounter.from_value(infinity)
        state = _RoundState(point, guess, loss, violations, infinity, stalls, zero, status)
        run_round = functools.partial(self._run_round, penalty)
        state = jax.lax.while_loop(lambda state: state.status == RUNNING, run_round, state)
        point, loss = state.point, state.loss
        value = penalty.compute_objective(loss.value, point.beta)
        return point, loss, SolverOutcome(value, state.status, state.residual, state.steps)

    def estimate_gain(
        self, penalty: ScaledPenalty, point: SolverPoint, loss: LossEvaluation
    ) -> jax.Array:
        """Estimate the largest decrease of the loss by one coefficient, under `penalty`."""
        row_curvatures = self.design.data.family.compute_curvature(self.null_point.eta)
        curvature = jnp.mean(self.design.apply_weights(row_curvatures).sum(0))
        gradient = loss.gradient + penalty.evaluate_smooth_terms(point.beta)[1]
        z, step = point.beta / penalty.metric, 1 / curvature
        new_z = penalty.prox(z - step * penalty.metric * gradient, step)
        slope = compute_max_norm((z - new_z) / penalty.metric) * curvature
        return jnp.where(slope <= 10 * self.tol * loss.scale, 0, slope**2 / (2 * curvature))

    def _run_round(self, penalty: ScaledPenalty, state: _RoundState) -> _RoundState:
        """Solve for one working set, and update the status from the violations."""
        point, steps = self._solve_subproblem(penalty, state)
        steps += state.steps
        loss = self.evaluate_loss(point)
        violations = _compute_violations(penalty, point, loss)
        max_violation = loss.compute_max_violation(violations)
        residual = jnp.where(max_violation == 0, 0, max_violation / loss.scale)
        value = penalty.compute_objective(loss.value, point.beta)
        stalls = state.stalls.record_step(value, residual, ratio=0.9)
        status = select_status(
            (jnp.isnan(residual + value), Status.NON_FINITE),
            (self.design.data.family.is_classifier & (loss.value < 1e-12), Status.UNBOUNDED),
            (residual <= self.tol, Status.CONVERGED),
            (stalls.stalled_steps > _MAX_STALLED_ROUNDS, Status.STALLED),
            (steps >= self.max_steps, Status.MAX_STEPS),
        )
        return _RoundState(point, point.beta, loss, violations, residual, stalls, steps, status)

    def _solve_subproblem(self, penalty: ScaledPenalty, state: _RoundState) -> _PointAndSteps:
        """Choose a working set and solve for it. Return the point and the iteration count."""
        point, loss, violations = state.point, state.loss, state.violations
        tolerance = 0.5 * self.tol * loss.scale
        if self.design.data.family.name in ("binomial", "poisson"):
            # The quadratic model is inexact far from the optimum, so solve it only roughly.
            tolerance = jnp.maximum(tolerance, 0.02 * loss.compute_max_violation(violations))
        steps = jnp.asarray(self.max_steps - state.steps, jnp.int32), state.steps

        def solve_columns(indices: ColumnIndices, tol: jax.Array) -> _PointAndSteps:
            restricted, guess = penalty.select_rows(indices), take_rows(state.guess, indices)
            problem = WorkingSetProblem(self.design, restricted, indices, guess, tol, *steps)
            return problem.solve(point, loss.gradient)

        if not penalty.is_entrywise:
            return solve_columns(None, tolerance)

        # Rank the support first, then the violators, then the rest by gradient (strong rule).
        in_support, is_violated = jnp.any(point.beta != 0, 1), violations > 0
        gradient_sizes = jnp.max(jnp.abs(loss.gradient) / penalty.factors, 1)
        priority = jnp.where(is_violated, violations, -1 / gradient_sizes)
        priority = jnp.where(in_support, jnp.inf, priority).astype(jnp.float32)

        def solve_top_columns(size: int) -> _PointAndSteps:
            # Sorted indices read the columns in storage order.
            indices = jnp.sort(jax.lax.top_k(priority, size)[1])
            # While violators remain outside the set, the next round discards any precision.
            outside_violation = compute_max_norm(violations.at[indices].set(0))
            return solve_columns(indices, jnp.maximum(tolerance, 0.1 * outside_violation))

        support_size, new_count = jnp.sum(in_support), jnp.sum(is_violated & ~in_support)
        min_size = support_size + jnp.minimum(new_count, jnp.maximum(support_size // 3, 32))
        sizes = _list_working_set_sizes(len(priority))
        branches = [functools.partial(solve_top_columns, size) for size in sizes]
        branches.append(functools.partial(solve_columns, None, tolerance))
        return jax.lax.switch(jnp.sum(min_size > jnp.array(sizes, int)), branches)


def _list_working_set_sizes(column_count: int) -> list[int]:
    """Return the sizes to compile for: 64, 128 and so on, up to 2/3 of `column_count`."""
    sizes, size = [], _MIN_WORKING_SET_SIZE
    while 1.5 * size <= column_count:
        sizes.append(size)
        size *= 2 if size < MAX_GRAM_SIZE // 2 else 4
    return sizes


def _compute_violations(
    penalty: ScaledPenalty, point: SolverPoint, loss: LossEvaluation
) -> jax.Array:
    """Return the violation of each feature at `point`, as a maximum over the outputs."""
    gradient = loss.gradient + penalty.evaluate_smooth_terms(point.beta)[1]
    violations = gradient + point.subgradient
    if penalty.is_entrywise:
        at_zero = compute_violation_at_zero(penalty.prox, gradient)
        violations = jnp.where(point.beta == 0, at_zero, violations)
    return jnp.max(jnp.abs(violations), 1)


def _evaluate_rows(
    design: StandardizedDesign, eta: jax.Array, null_eta: jax.Array
) -> LossEvaluation:
    """Evaluate the loss from the linear predictor `eta`, with one product with X."""
    data, row_gradients = design.data, design.compute_row_gradients(eta)
    row_scales = data.family.get_gradient_scale(eta, null_eta, data.y)
    return LossEvaluation(
        design.compute_loss(eta),
        design.multiply_transposed(row_gradients),
        row_gradients.sum(0) * float(data.intercept),
        jnp.sqrt(jnp.sum(design.apply_weights(row_scales**2))),
    )
