"""`minimize`, `max_strength` and `regularization_path`, for any smooth loss over a pytree.

Each public function validates its arguments, calls a jitted function that is cached for its
`loss_fn`, and checks the returned status. The jitted functions use the highest matmul
precision, because the default on accelerators has fewer digits than `tol` requires.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreg._core import (
    PyTree,
    Scalar,
    WeakFunction,
    WeakJit,
    filter_arrays,
    is_traced,
    jit_weakly,
)
from jaxreg.penalties import (
    Penalty,
    align_penalty,
    align_penalty_factory,
    check_penalty,
    check_plain_loss,
)
from jaxreg.solvers import _grid
from jaxreg.solvers._convergence import solve_problem
from jaxreg.solvers._flat_model import FlatModel, LossFunction
from jaxreg.solvers._grid import MakePenalty
from jaxreg.solvers._implicit import attach_implicit_derivatives
from jaxreg.solvers._inputs import SolverInputs, get_column_labels, prepare_inputs
from jaxreg.solvers._proximal_gradient import ProxFunction
from jaxreg.solvers._solution import Path, Solution

_DEFAULT_MAX_STEPS = 20_000


def minimize(
    loss_fn: LossFunction,
    params: PyTree,
    penalty: Penalty,
    args: tuple[PyTree, ...] = (),
    *,
    tol: Scalar | None = None,
    max_steps: int = _DEFAULT_MAX_STEPS,
    throw: bool = True,
) -> Solution:
    """Minimize `mean(loss_fn(params, *args)) + penalty(params)`.

    The solver chooses its own step sizes. It works under `jit` and `vmap`, and the solution is
    differentiable with respect to the penalty's settings and `args`.

    Args:
        loss_fn: A smooth function that returns a scalar or one loss per example. To compile
            only once, pass the same function in every call and put the data in `args`.
        params: The starting point. All float leaves are optimized.
        penalty: Any penalty or constraint.
        args: Further arguments of `loss_fn`.
        tol: The relative optimality residual at which to stop. The default is 1e-6 in float32
            and 1e-10 in float64.
        max_steps: The maximum number of gradient evaluations.
        throw: Whether to raise `ConvergenceError` if the solve does not converge, or to return
            NaN under `jit` or `vmap`. If false, the last iterate is returned, so check
            `.converged`.

    Returns:
        A `Solution` whose `params` is the minimizer.

    Examples:
        >>> target = jnp.array([3.0, 0.5])
        >>> loss = lambda w: jnp.sum((w - target) ** 2) / 2
        >>> minimize(loss, jnp.zeros(2), jaxreg.L1(1.0)).params.round(4)
        Array([2., 0.], dtype=float32)
    """
    check_penalty(penalty, "minimize")
    check_plain_loss(loss_fn, "minimize")
    inputs = prepare_inputs(params, args, tol, max_steps)
    penalty = align_penalty(penalty, lambda: get_column_labels(args))
    penalty._check_strength_patterns(filter_arrays(params))
    solution = _solve_once(WeakFunction(loss_fn), penalty, inputs)
    return _finalize_solution("minimize", solution, inputs, throw)


def max_strength(
    loss_fn: LossFunction,
    params: PyTree,
    make_penalty: MakePenalty,
    args: tuple[PyTree, ...] = (),
    *,
    tol: Scalar | None = None,
    max_steps: int = _DEFAULT_MAX_STEPS,
) -> jax.Array:
    """Return the smallest strength at which all selected weights are zero at the optimum.

    The other parameters are fitted. For `L1` the result is max|∇loss| over the selected
    weights, evaluated where they are zero. A penalty that produces no exact zeros, such as
    `L2`, has no such strength and raises `ValueError`.

    Args:
        loss_fn: The smooth loss, as for `minimize`.
        params: The starting point.
        make_penalty: A function from a strength to a penalty, such as `jaxreg.L1`.
        args: Further arguments of `loss_fn`.
        tol: The residual at which to stop fitting the other parameters, as for `minimize`.
        max_steps: The maximum number of gradient evaluations.

    Returns:
        The strength, as a scalar. It includes a margin of a few times the default `tol`, so
        that a solve at this strength gives all zeros.

    Examples:
        >>> loss = lambda w: jnp.sum((w - jnp.array([3.0, -4.0])) ** 2) / 2
        >>> round(float(max_strength(loss, jnp.zeros(2), jaxreg.L1)), 3)
        4.0
    """
    _grid.check_grid("max_strength", make_penalty)
    check_plain_loss(loss_fn, "max_strength")
    inputs = prepare_inputs(params, args, tol, max_steps)
    make_penalty = align_penalty_factory(make_penalty, lambda: get_column_labels(args))
    return _compute_max_strength("max_strength", loss_fn, make_penalty, inputs, throw=True)


def regularization_path(
    loss_fn: LossFunction,
    params: PyTree,
    make_penalty: MakePenalty,
    args: tuple[PyTree, ...] = (),
    strengths: ArrayLike | Sequence[Scalar] | None = None,
    *,
    num_strengths: int = 50,
    min_ratio: float = 1e-3,
    tol: Scalar | None = None,
    max_steps: int = _DEFAULT_MAX_STEPS,
    throw: bool = True,
) -> Path:
    """Solve at each strength in descending order, warm-starting from the previous solution.

    Args:
        loss_fn: The smooth loss, as for `minimize`.
        params: The starting point.
        make_penalty: A function from a strength to a penalty, such as `jaxreg.L1`.
        args: Further arguments of `loss_fn`.
        strengths: Absolute strengths, in any order. The default is a grid that is evenly spaced
            in log scale and starts at `max_strength`.
        num_strengths: The size of the default grid.
        min_ratio: The ratio of the default grid's smallest strength to its largest.
        tol: The residual at which to stop each solve, as for `minimize`.
        max_steps: The maximum number of gradient evaluations in each solve.
        throw: Whether to raise `ConvergenceError` if a solve does not converge, or to return
            NaN for that solve under `jit` or `vmap`. If false, check `.converged`.

    Returns:
        A `Path` with one `Solution` for each strength.

    Examples:
        >>> loss = lambda w: jnp.sum((w - jnp.array([3.0, 1.0])) ** 2) / 2
        >>> path = regularization_path(loss, jnp.zeros(2), jaxreg.L1, strengths=[0.5, 2])
        >>> path.strengths.tolist(), (path.params != 0).sum(1).tolist()
        ([2.0, 0.5], [1, 2])
    """
    caller = "regularization_path"
    _grid.check_grid(caller, make_penalty, num_strengths, min_ratio)
    check_plain_loss(loss_fn, caller)
    inputs = prepare_inputs(params, args, tol, max_steps)
    make_penalty = align_penalty_factory(make_penalty, lambda: get_column_labels(args))
    if strengths is None:
        upper = _compute_max_strength(caller, loss_fn, make_penalty, inputs, throw)
        fractions = _grid.make_relative_grid(num_strengths, min_ratio).astype(upper.dtype)
        strengths = _grid.get_grid_start(upper) * fractions
    else:
        strengths = _grid.sort_strengths(strengths)
    solutions = _solve_path(WeakFunction(loss_fn), make_penalty, inputs, strengths)
    return Path(_finalize_solution(caller, solutions, inputs, throw), jnp.asarray(strengths))


def _finalize_solution(
    caller: str, solution: Solution, inputs: SolverInputs, throw: bool
) -> Solution:
    """Check convergence if `throw` is true, and restore the static leaves of the parameters."""
    value, arrays = solution.value, solution.params
    if throw:
        value, arrays = inputs.check_convergence(caller, solution.status, (value, arrays))
    params = inputs.params.static_leaves.combine(arrays)
    return dataclasses.replace(solution, value=value, params=params)


def _compute_max_strength(
    caller: str,
    loss_fn: LossFunction,
    make_penalty: MakePenalty,
    inputs: SolverInputs,
    throw: bool,
) -> jax.Array:
    """Return the max strength. Raise if none exists, or with `throw` if the fit failed."""
    strength, status = _fit_null_model(WeakFunction(loss_fn), make_penalty, inputs)
    if throw:
        strength = inputs.check_convergence(caller, status, strength)
    if not is_traced(strength) and jnp.isinf(strength):
        raise ValueError(
            "No strength of this penalty sets a weight to exactly zero, so it has no "
            "max_strength. For a path, pass strengths=."
        )
    return strength


@jit_weakly(static_count=2)
def _fit_null_model(
    loss_fn: LossFunction, make_penalty: MakePenalty, inputs: SolverInputs
) -> tuple[jax.Array, jax.Array]:
    """Fit with the zeroable entries at 0; return the max strength (or inf) and the status."""
    model = FlatModel(loss_fn, inputs.params, inputs.args)

    def make_prox(strength: jax.Array) -> ProxFunction:
        return model.make_problem(make_penalty(strength)).prox

    is_zeroable = _grid.find_zeroable_entries(make_prox, model.initial_point)
    with jax.default_matmul_precision("highest"):
        problem = model.make_problem(make_penalty(_grid.STRENGTH_UPPER_BOUND))
        x = jnp.where(is_zeroable, 0, model.initial_point)
        iterate, _, outcome = solve_problem(problem, x, inputs.tol, inputs.max_steps)
    strength = _grid.find_max_strength(make_prox, iterate.gradient, is_zeroable)
    strength = jnp.where(jnp.any(is_zeroable), strength, jnp.inf)
    return jax.lax.stop_gradient(strength), outcome.status


@WeakJit
def _solve_once(loss_fn: LossFunction, penalty: Penalty, inputs: SolverInputs) -> Solution:
    model = FlatModel(loss_fn, inputs.params, inputs.args)
    with jax.default_matmul_precision("highest"):
        return _solve_warm_started(model.initial_point, model, penalty, inputs)[1]


@jit_weakly(static_count=2)
def _solve_path(
    loss_fn: LossFunction, make_penalty: MakePenalty, inputs: SolverInputs, strengths: jax.Array
) -> Solution:
    """Return the solutions at all `strengths`, stacked along the first axis."""
    model = FlatModel(loss_fn, inputs.params, inputs.args)

    def solve_next(x: jax.Array, strength: jax.Array) -> tuple[jax.Array, Solution]:
        return _solve_warm_started(x, model, make_penalty(strength), inputs)

    with jax.default_matmul_precision("highest"):
        return jax.lax.scan(solve_next, model.initial_point, strengths)[1]


def _solve_warm_started(
    x: jax.Array, model: FlatModel, penalty: Penalty, inputs: SolverInputs
) -> tuple[jax.Array, Solution]:
    """Solve from `x`; return the minimizer as a warm-start vector and as a `Solution`."""
    problem = model.make_problem(penalty)
    result = solve_problem(problem, x, inputs.tol, inputs.max_steps)
    iterate, step_size, outcome = jax.lax.stop_gradient(result)
    unfolded_problem = model.make_problem(penalty, fold_quadratics=False)
    x = attach_implicit_derivatives(unfolded_problem, iterate.x, step_size)
    recomputed_value = problem.smooth_and_gradient(x)[0] + problem.penalty(x)
    value = _attach_tangent(outcome.value, recomputed_value)
    params = model.unflatten_params(x)
    return x, Solution(value, outcome.status, outcome.residual, outcome.steps, params)


@jax.custom_jvp
def _attach_tangent(value: jax.Array, recomputed: jax.Array) -> jax.Array:
    """Return `value`. The equal `recomputed` is evaluated only for its derivatives."""
    return value


_attach_tangent.defjvp(lambda primals, tangents: (primals[1], tangents[1]))
