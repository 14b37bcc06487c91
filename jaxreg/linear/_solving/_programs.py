"""The compiled programs behind `fit`, `path` and `cross_validate`.

They take a `SolverData`, and return coefficients on the scale of X, still with padded columns.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxreg._core import PyTree, Scalar, Status
from jaxreg.linear._families import MULTINOMIAL
from jaxreg.linear._problem import SolverData
from jaxreg.linear._solving._design import StandardizedDesign
from jaxreg.linear._solving._scaled_penalty import ScaledPenalty
from jaxreg.linear._solving._solver import WorkingSetSolver
from jaxreg.linear._solving._subproblems import MAX_GRAM_SIZE, SolverPoint
from jaxreg.linear._tables._conversion import Array
from jaxreg.penalties import Penalty
from jaxreg.solvers import (
    STRENGTH_UPPER_BOUND,
    MakePenalty,
    SolverOutcome,
    find_max_strength,
    find_zeroable_entries,
    get_grid_start,
)

# `PathArrays.gains` are estimated at this multiple of each strength.
_GAIN_STRENGTH_RATIO = 1e-12


class FitArrays(NamedTuple):
    """One fit, or fits stacked over strengths.

    Attributes:
        origin_eta: The linear predictor at the row `SolverData.x_origin`.
        scales: The column scales with `standardize`, or else None.
    """

    coef: jax.Array
    intercept: jax.Array
    origin_eta: jax.Array
    scales: jax.Array | None
    outcome: SolverOutcome


class StrengthGrid(NamedTuple):
    """The strengths of a path. The flags are operands, so they cause no compilation.

    Attributes:
        values: Descending strengths. Trailing NaNs are skipped, so that a shorter grid can
            reuse a compiled program.
        is_relative: Whether `values` are fractions of the largest useful strength.
        needs_gains: Whether to compute `PathArrays.gains`.
    """

    values: Array
    is_relative: bool | jax.Array
    needs_gains: bool | jax.Array = False


class WarmStart(NamedTuple):
    """The fit from which a path starts, and its strength."""

    strength: Array
    coef: Array
    origin_eta: Array

    @classmethod
    def make_placeholder(cls, data: SolverData) -> Self:
        """Return the value that starts from the null model, in the same compiled program."""
        shape, dtype = data.y.shape[1:] if data.family == MULTINOMIAL else (), data.y.dtype
        coef = np.zeros(data.x_origin.shape + shape, dtype)
        return cls(np.asarray(STRENGTH_UPPER_BOUND, dtype), coef, np.zeros(shape, dtype))


class PathArrays(NamedTuple):
    """The fits along a grid.

    Attributes:
        gains: For each fit, an estimate of how much a far lower strength would reduce the loss.
            0 unless `StrengthGrid.needs_gains`.
        start_objective: The objective at the strength of the `WarmStart`.
        is_constant: Whether the solver treats each column as constant.
    """

    strengths: jax.Array
    fits: FitArrays
    gains: jax.Array
    start_objective: jax.Array
    is_constant: jax.Array


def _unstandardize_fit(
    design: StandardizedDesign, point: SolverPoint, outcome: SolverOutcome
) -> FitArrays:
    """Convert `point` to the scale of X. A non-finite result becomes NaN throughout."""
    data = design.data
    coef = jnp.where(design.scale == 0, 1, design.inverse_scale)[:, None] * point.beta
    origin_eta = point.intercept + data.y_origin - design.mean @ coef
    intercept = origin_eta - data.x_origin @ coef
    if data.family == MULTINOMIAL:
        # Only differences between classes matter, so shift the intercepts to a sum of 0.
        arrays = coef, intercept - jnp.mean(intercept), origin_eta - jnp.mean(intercept)
    else:
        arrays = coef[:, 0], intercept[0], origin_eta[0]
    # The conversion itself can overflow.
    is_invalid = (outcome.status == int(Status.NON_FINITE)) | ~jnp.isfinite(intercept).all()
    status = jnp.where(is_invalid, int(Status.NON_FINITE), outcome.status)
    outcome = dataclasses.replace(outcome, status=status)
    coef, intercept, origin_eta = (jnp.where(is_invalid, jnp.nan, x) for x in arrays)
    scales = design.scale if data.standardize else None
    return FitArrays(coef, intercept, origin_eta, scales, outcome)


def _standardize_fit(design: StandardizedDesign, start: WarmStart) -> SolverPoint:
    """Convert `start` to the solver's coordinates: the inverse of `_unstandardize_fit`."""
    coef = start.coef.reshape(len(start.coef), -1)
    beta = jnp.where(design.scale == 0, 1, design.scale)[:, None] * coef
    intercept = jnp.ravel(start.origin_eta) - design.data.y_origin + design.mean @ coef
    return SolverPoint(beta, intercept, design.compute_predictor(beta, intercept), 0 * beta)


@jax.jit
@jax.default_matmul_precision("highest")
def solve_once(
    data: SolverData, penalty: Penalty, tol: Scalar | None, max_steps: int
) -> FitArrays:
    """Fit `data` under `penalty`, starting from the null model."""
    # For a single fit on more columns, the Gram matrices of the working sets cost less.
    solver = WorkingSetSolver.from_data(data, tol, max_steps, gram_size=112)
    scaled, start = ScaledPenalty.from_penalty(penalty, solver.design), solver.null_point
    point, _, outcome = solver.solve(scaled, start, solver.null_loss, start.beta)
    return _unstandardize_fit(solver.design, point, outcome)


@functools.partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def solve_path(
    make_penalty: MakePenalty,
    data: SolverData,
    grid: StrengthGrid,
    tol: Scalar | None,
    max_steps: int,
    start: WarmStart,
) -> PathArrays:
    """Fit `data` at each strength of `grid`, beginning from `start`.

    Iteration 0 solves at `start.strength`, and iteration i at `grid.values[i - 1]`. For the
    placeholder `start`, iteration 0 fits only the unpenalized coefficients, and its gradient
    determines the largest strength of a relative grid.
    """
    solver = WorkingSetSolver.from_data(data, tol, max_steps, MAX_GRAM_SIZE)
    design = solver.design

    def scale_penalty(strength: Scalar) -> ScaledPenalty:
        return ScaledPenalty.from_penalty(make_penalty(strength), design)

    def solve_next(carry: PyTree, index: jax.Array) -> tuple[PyTree, PyTree]:
        point, loss, max_strength, previous_beta = carry
        older, old, new = (grid.values[index - lag] for lag in (3, 2, 1))
        strength = jnp.where(index == 0, start.strength, max_strength * new)
        # Extrapolate the last two fits: a lasso path is piecewise linear, and others nearly so.
        ratio = jnp.where((index > 2) & (older > old), (old - new) / (older - old), 0)
        guess = point.beta + jnp.minimum(ratio, 2) * (point.beta - previous_beta)
        guess = jnp.where(guess * point.beta > 0, guess, 0)
        # A NaN loss makes the solver return immediately, which skips a NaN strength.
        loss = loss._replace(value=jnp.where(jnp.isnan(strength), jnp.nan, loss.value))
        solution, loss, outcome = solver.solve(scale_penalty(strength), point, loss, guess)
        max_strength = jax.lax.cond(
            (index == 0) & grid.is_relative,
            lambda: _find_grid_start(scale_penalty, design, loss.gradient),
            lambda: max_strength,
        )
        low_strength = _GAIN_STRENGTH_RATIO * strength
        gain = jax.lax.cond(
            grid.needs_gains,
            lambda: solver.estimate_gain(scale_penalty(low_strength), solution, loss),
            lambda: jnp.zeros_like(loss.value),
        )
        fit = _unstandardize_fit(design, solution, outcome)
        return (solution, loss, max_strength, point.beta), (strength, fit, gain)

    is_warm = start.strength < STRENGTH_UPPER_BOUND
    point = optax.tree.where(is_warm, _standardize_fit(design, start), solver.null_point)
    carry = (point, solver.evaluate_loss(point), jnp.ones((), data.y.dtype), point.beta)
    (strengths, fits, gains), start_objective = _scan_path(solve_next, carry, len(grid.values))
    return PathArrays(strengths, fits, gains, start_objective, design.scale == 0)


def _scan_path(solve_next: Callable, carry: PyTree, length: int) -> tuple[PyTree, jax.Array]:
    """Return the stacked outputs of iterations 1 to `length`, and the objective of iteration 0.

    Iteration 1 overwrites the output of iteration 0, since slicing that off the result of a
    `lax.scan` would copy all the others.
    """
    jitted = jax.jit(solve_next)

    def run_iteration(index: jax.Array, state: PyTree) -> PyTree:
        carry, stacks, start_objective = state
        carry, row = jitted(carry, index)
        stacks = jax.tree.map(lambda x, y: x.at[jnp.maximum(index - 1, 0)].set(y), stacks, row)
        return carry, stacks, jnp.where(index == 0, row[1].outcome.value, start_objective)

    row = jitted.eval_shape(carry, jnp.int32(0))[1]
    stacks = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), row)
    state = carry, stacks, jnp.zeros((), row[1].outcome.value.dtype)
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(length + 1), run_iteration, state)[1:]


def _find_grid_start(
    make_penalty: Callable[..., ScaledPenalty], design: StandardizedDesign, gradient: jax.Array
) -> jax.Array:
    """Return the smallest strength that keeps the penalized coefficients at 0."""

    def make_prox(strength: Scalar) -> Callable:
        return make_penalty(strength).prox

    metric, is_zeroed = make_penalty(1.0).metric, find_zeroable_entries(make_prox, gradient)
    strength = find_max_strength(make_prox, metric * gradient, is_zeroed)
    # A ridge zeroes nothing, but at ten times the largest variance little is left to shrink.
    variance = 1 if design.data.standardize else get_grid_start(jnp.max(design.scale) ** 2)
    return jnp.where(jnp.any(is_zeroed), get_grid_start(strength), 10 * variance)


@jax.jit
def compute_mean_losses(data: SolverData, fits: FitArrays, weights: Array) -> jax.Array:
    """Return the mean loss of each of the stacked `fits` under each row of `weights`."""

    def evaluate_fit(fit: tuple[jax.Array, jax.Array]) -> jax.Array:
        coef, origin_eta = fit
        eta = data.add_offset(data.x.multiply(coef.reshape(len(coef), -1)))
        eta += (origin_eta - data.y_origin).reshape(1, -1)
        losses = data.family.compute_loss(eta, data.y)
        return jnp.sum(jnp.where(weights == 0, 0, weights * losses[None]), 1) / weights.sum(1)

    return jax.lax.map(evaluate_fit, (fits.coef, fits.origin_eta), batch_size=16)
