"""The loop that runs proximal gradient steps to convergence, and its stopping criteria.

The *violation* is |gradient + subgradient|, which is zero at an optimum. The *residual* is the
largest violation relative to the scales of the problem, so that it does not depend on units. A
solve converges when the residual is at most `tol` and the estimated duality gap is small. It
*stalls* when neither the objective nor the residual improves for many steps.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from jaxreg._core import NON_NEGATIVE, POSITIVE, Scalar, Status, check_scalar
from jaxreg.solvers._proximal_gradient import (
    MAX_STEP_SIZE,
    CompositeProblem,
    Iterate,
    TrialStep,
    compute_max_norm,
    init_iterate,
    take_step,
)
from jaxreg.solvers._solution import RUNNING, SolverOutcome, select_status

_MAX_STALLED_STEPS = 200


def get_default_tolerance(dtype: DTypeLike) -> float:
    """Return the default `tol` of a solve in `dtype`."""
    return 1e-6 if jnp.finfo(dtype).bits < 64 else 1e-10


def check_stopping_criteria(tol: Scalar | None, max_steps: int) -> None:
    """Raise unless `tol` is None or non-negative and `max_steps` is positive."""
    if tol is not None:
        check_scalar("tol", tol, NON_NEGATIVE)
    check_scalar("max_steps", max_steps, POSITIVE)


class StallCounter(NamedTuple):
    """Counts the steps since the objective or the residual last reached a new minimum."""

    min_value: jax.Array
    min_residual: jax.Array
    stalled_steps: jax.Array

    @classmethod
    def from_value(cls, value: jax.Array) -> Self:
        """Return the counter of a solve whose initial objective is `value`."""
        return cls(value, jnp.full_like(value, jnp.inf), jnp.int32(0))

    def record_step(self, value: jax.Array, residual: jax.Array, ratio: float = 1) -> Self:
        """Return the counter after a step that ended with `value` and `residual`.

        `residual` counts as an improvement only if it is below `ratio` times its minimum.
        """
        has_improved = (value < self.min_value) | (residual < ratio * self.min_residual)
        return type(self)(
            jnp.minimum(value, self.min_value),
            jnp.fmin(residual, self.min_residual),
            jnp.where(has_improved, 0, self.stalled_steps + 1),
        )


class _ResidualScales(NamedTuple):
    """The reference scales that make the residual independent of the problem's units.

    Attributes:
        origin_gradient: The max-norm of the gradient at 0, which is the same for any start.
        min_norm: The max-norm below which x counts as zero.
        long_step: The largest recent step size, an estimate of 1 / (smallest curvature).
        sensitivity: For each entry, the largest change of its gradient in any step so far,
            relative to the largest change of any entry in that step.
    """

    origin_gradient: jax.Array
    min_norm: jax.Array
    long_step: jax.Array
    sensitivity: jax.Array

    def record_step(self, iterate: Iterate, trial: TrialStep) -> "_ResidualScales":
        """Return the scales after the step `trial`, which resulted in `iterate`."""
        change = jnp.abs(trial.gradient_change) / compute_max_norm(trial.gradient_change)
        long_step = jnp.maximum(0.98 * self.long_step, iterate.step_size)
        return self._replace(
            long_step=jnp.where(trial.accepted, long_step, self.long_step),
            sensitivity=jnp.fmax(self.sensitivity, change),
        )

    def has_zero_curvature(self, iterate: Iterate) -> jax.Array:
        """Return whether the curvature has vanished, as it does when x tends to infinity."""
        norm, eps = compute_max_norm(iterate.x), jnp.finfo(iterate.x.dtype).eps
        is_vanishing = (norm > 0) & (iterate.step_size * self.origin_gradient * eps**2 > norm)
        return is_vanishing | (iterate.step_size >= MAX_STEP_SIZE)

    def compute_residual(self, iterate: Iterate) -> jax.Array:
        """Return the largest violation at `iterate`, relative to these scales."""
        sensitivity = jnp.where(compute_max_norm(self.sensitivity) == 0, 1, self.sensitivity)
        violations = jnp.abs(iterate.gradient + iterate.subgradient)
        # A feature on a small scale has a small gradient even if its weight is far off.
        violations /= jnp.where(violations == 0, 1, jnp.minimum(30 * sensitivity, 1))
        violation = compute_max_norm(violations)
        x_scale = compute_max_norm(sensitivity * iterate.x) + self.min_norm
        x_scale += 0.1 * jnp.sqrt(jnp.abs(iterate.value) * self.long_step)
        local_scale = compute_max_norm(iterate.gradient) + x_scale / self.long_step
        relative = violation / jnp.maximum(self.origin_gradient, local_scale)
        # With low curvature, a gradient far below `origin_gradient` can still be far from the
        # optimum. The squared term detects that.
        residual = jnp.maximum(relative, (violation / local_scale) ** 2)
        return jnp.where(violation == 0, 0, residual)


def _estimate_duality_gap(problem: CompositeProblem, iterate: Iterate) -> jax.Array:
    """Return the relative duality gap to first order. It is 0 without a penalty."""
    x, violations = iterate.x, iterate.gradient + iterate.subgradient
    gap = jnp.sum(jnp.where(jax.grad(problem.penalty)(x) != 0, jnp.abs(violations * x), 0))
    return jnp.where(gap == 0, 0, gap / jnp.maximum(jnp.abs(iterate.value), problem.penalty(x)))


class _DescentLoopState(NamedTuple):
    iterate: Iterate
    accepted_step_size: jax.Array
    scales: _ResidualScales
    counter: StallCounter
    residual: jax.Array
    steps: jax.Array
    status: jax.Array


def solve_problem(
    problem: CompositeProblem, x: jax.Array, tol: Scalar | None, max_steps: int
) -> tuple[Iterate, jax.Array, SolverOutcome]:
    """Solve from `x`; return the last iterate, the last accepted step size and the outcome."""
    tol = get_default_tolerance(x.dtype) if tol is None else tol

    def run_iteration(state: _DescentLoopState) -> _DescentLoopState:
        iterate, trial = take_step(problem, state.iterate)
        scales = state.scales.record_step(iterate, trial)
        step_size, residual = optax.tree.where(
            trial.accepted,
            (state.iterate.step_size, scales.compute_residual(iterate)),
            (state.accepted_step_size, state.residual),
        )
        counter, steps = state.counter.record_step(iterate.value, residual), state.steps + 1
        # A large offset in the data inflates every scale of the residual, but not the gap.
        # The gap's limit is relaxed once the solve cannot reduce it further.
        is_final = (counter.stalled_steps > 10) | (steps >= max_steps)
        max_gap = jnp.maximum(100 * tol, jnp.where(is_final, 0.25, 0))
        is_flat = scales.has_zero_curvature(iterate) & (residual > 0)
        has_small_gap = _estimate_duality_gap(problem, iterate) <= max_gap
        status = select_status(
            ((compute_max_norm(iterate.x) > 1e18) | is_flat, Status.UNBOUNDED),
            ((residual <= tol) & has_small_gap, Status.CONVERGED),
            (counter.stalled_steps > _MAX_STALLED_STEPS + steps // 4, Status.STALLED),
            (steps >= max_steps, Status.MAX_STEPS),
        )
        return _DescentLoopState(iterate, step_size, scales, counter, residual, steps, status)

    state = _init_loop_state(problem, x)
    state = jax.lax.while_loop(lambda state: state.status == RUNNING, run_iteration, state)
    outcome = SolverOutcome(state.iterate.value, state.status, state.residual, state.steps)
    return state.iterate, state.accepted_step_size, outcome


def _init_loop_state(problem: CompositeProblem, x: jax.Array) -> _DescentLoopState:
    """Project `x` onto the constraints, and size the first step to change it by about 10%."""
    zero = jnp.zeros((), x.dtype)
    iterate = init_iterate(problem, problem.prox(x, zero), 1.0)
    norm = compute_max_norm(iterate.x)
    step_size = 0.1 * jnp.where(norm > 0, norm, 1) / compute_max_norm(iterate.gradient)
    step_size = jnp.where(step_size < MAX_STEP_SIZE, step_size, 1)
    iterate = iterate._replace(step_size=step_size)
    at_origin = compute_max_norm(problem.smooth_and_gradient(0 * x)[1])
    at_origin = jnp.nan_to_num(at_origin, posinf=0)
    scales = _ResidualScales(at_origin, jnp.finfo(x.dtype).eps * norm, zero, jnp.zeros_like(x))
    is_finite = jnp.isfinite(iterate.value) & jnp.isfinite(iterate.gradient + iterate.x).all()
    status = select_status((~is_finite, Status.NON_FINITE))
    counter, steps = StallCounter.from_value(iterate.value), jnp.int32(0)
    return _DescentLoopState(iterate, step_size, scales, counter, zero + jnp.inf, steps, status)
