"""`minimize` and `jaxreg.linear` against their peers, at an equal duality gap.

Each solver runs at the loosest tolerance that brings the gap, computed here in float64,
below 1e-6 of the objective at zero. Dense data are centred and no intercept is fitted, since
not every peer has one. Each library gets its preferred memory layout. All run in float64:
in float32 such a gap is at the level of rounding, and JAXopt never reaches it.

Each `make_*_solver` takes a `LassoProblem` and the strengths, and returns a function from a
tolerance to the coefficients at each strength.
"""

import functools
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from scripts.benchmarks.lasso import (
    load_shirts_problem,
    make_correlated_problem,
    make_word_count_problem,
)
from scripts.benchmarks.timing import Call, Job, NotConvergedError, time_call

GAP = 1e-6
TOLERANCES = [10 ** (-k / 2) for k in range(4, 23)]
TIMEOUT_SECONDS = 10
MAX_STEPS = 50_000


def compute_squared_loss(w, x, y):
    return jnp.mean((x @ w - y) ** 2) / 2


def compute_logistic_loss(w, x, y):
    return jnp.mean(jax.nn.softplus((1 - 2 * y) * (x @ w)))


def move_to_device(problem):
    """Return the loss, the initial point and the loss's other arguments."""
    loss = compute_squared_loss if problem.is_gaussian else compute_logistic_loss
    return loss, jnp.zeros(problem.x.shape[1]), (jnp.asarray(problem.x), jnp.asarray(problem.y))


def make_minimize_solver(problem, strengths):
    loss, start, args = move_to_device(problem)
    if len(strengths) > 1:
        solve = functools.partial(
            jaxreg.regularization_path, loss, start, jaxreg.L1, args, strengths
        )
        return lambda tol: solve(tol=tol, throw=False).params
    penalty = jaxreg.L1(strengths[0])
    return lambda tol: [
        jaxreg.minimize(loss, start, penalty, args, tol=tol, throw=False).params
    ]


def make_warm_started_solver(solve, problem, strengths):
    """Run `solve(loss, w, strength, tol, args)` over `strengths` in one compiled scan."""
    loss, start, args = move_to_device(problem)

    @jax.jit
    def solve_path(tol, args):
        return jax.lax.scan(lambda w, s: (solve(loss, w, s, tol, args),) * 2, start, strengths)[
            1
        ]

    return lambda tol: solve_path(tol, args)


def make_jaxopt_solver(problem, strengths, *, line_search):
    import jaxopt

    step = 0.0 if line_search else 1 / problem.curvature

    def solve(loss, w, strength, tol, args):
        solver = jaxopt.ProximalGradient(
            loss, jaxopt.prox.prox_lasso, stepsize=step, tol=tol, maxiter=MAX_STEPS
        )
        return solver.run(w, strength, *args).params

    return make_warm_started_solver(solve, problem, strengths)


def make_fista_solver(problem, strengths):
    """Return FISTA in plain JAX, with O'Donoghue and Candès's restart."""
    step = 1 / problem.curvature

    def solve(loss, w, strength, tol, args):
        def iterate(state):
            old, extrapolated, momentum_steps, _, steps = state
            new = extrapolated - step * jax.grad(loss)(extrapolated, *args)
            new -= jnp.clip(new, -step * strength, step * strength)
            momentum_steps = jnp.where(
                (extrapolated - new) @ (new - old) > 0, 0, momentum_steps + 1
            )
            error = jnp.linalg.norm(new - extrapolated) / step
            return (
                new,
                new + momentum_steps / (momentum_steps + 3) * (new - old),
                momentum_steps,
                error,
                steps + 1,
            )

        first = w, w, 0, jnp.inf, 0
        return jax.lax.while_loop(lambda s: (s[3] > tol) & (s[4] < MAX_STEPS), iterate, first)[
            0
        ]

    return make_warm_started_solver(solve, problem, strengths)


def make_linear_solver(problem, strengths):
    x, y, options = problem.x, problem.y, {"family": problem.family, "intercept": False}
    if len(strengths) > 1:
        return lambda tol: (
            jaxreg.linear.path(x, y, jaxreg.L1, strengths, tol=tol, **options).coef
        )
    return lambda tol: [
        jaxreg.linear.fit(x, y, jaxreg.L1(strengths[0]), tol=tol, **options).coef
    ]


def make_estimator_solver(estimator, x, y, name, values, **settings):
    def solve(tol):
        model = estimator(tol=tol, fit_intercept=False, warm_start=True, **settings)
        return [model.set_params(**{name: value}).fit(x, y).coef_.copy() for value in values]

    return solve


def make_sklearn_solver(problem, strengths):
    from sklearn.linear_model import LogisticRegression, lasso_path

    if not problem.is_gaussian:
        inverse, settings = (
            1 / (len(problem.y) * strengths),
            {"solver": "liblinear", "l1_ratio": 1},
        )
        return make_estimator_solver(
            LogisticRegression, problem.x, problem.y, "C", inverse, random_state=0, **settings
        )
    options = {"alphas": strengths, "max_iter": 10**5, "copy_X": False}
    options["precompute"] = "auto" if len(strengths) > 1 else False
    return lambda tol: lasso_path(problem.x_column_major, problem.y, tol=tol, **options)[1].T


def make_skglm_solver(problem, strengths):
    import skglm

    estimator = skglm.Lasso if problem.is_gaussian else skglm.SparseLogisticRegression
    return make_estimator_solver(
        estimator, problem.x_column_major, problem.y, "alpha", strengths
    )


def make_celer_solver(problem, strengths):
    from celer import celer_path

    y, options = problem.y, {"pb": "lasso", "alphas": strengths}
    if not problem.is_gaussian:
        y, options = 2 * y - 1, {"pb": "logreg", "alphas": len(y) * strengths, "use_PN": True}
    return lambda tol: (
        celer_path(problem.x_column_major, y, tol=tol, prune=True, **options)[1].T
    )


GENERIC = {
    "jaxreg": make_minimize_solver,
    "JAXopt": functools.partial(make_jaxopt_solver, line_search=True),
    "JAXopt, step 1/L": functools.partial(make_jaxopt_solver, line_search=False),
    "plain JAX": make_fista_solver,
}
LINEAR = {
    "jaxreg": make_linear_solver,
    "scikit-learn": make_sklearn_solver,
    "skglm": make_skglm_solver,
    "celer": make_celer_solver,
}


def calibrate_tolerance(solver, problem, strengths):
    solve = solver(problem, strengths)
    first = time_call(functools.partial(solve, TOLERANCES[0]))
    for tol in TOLERANCES:
        start = time.perf_counter()
        coefs = np.asarray(solve(tol))
        elapsed, gap = time.perf_counter() - start, problem.compute_max_gap(coefs, strengths)
        if tol == TOLERANCES[0]:
            overhead = first - elapsed
        if gap <= GAP:
            args, note = (tol, problem.x), f"tol {tol:.0e}, gap {gap:.1e}"
            return Call(lambda tol, _: solve(tol), args, False, False, overhead + elapsed, note)
        if elapsed > TIMEOUT_SECONDS:
            break
    raise NotConvergedError(f"gap {gap:.1e} after {elapsed:.1f} s")


def generate_jobs(make_problem, *shape, generic_path=False):
    warnings.simplefilter("ignore")
    jax.config.update("jax_enable_x64", True)
    problem = make_problem(*shape)
    single, grid = (
        problem.max_strength * np.array([0.05]),
        problem.max_strength * np.geomspace(1, 0.01, 50),
    )
    rows = [
        *[("minimize", GENERIC, single)] * (not problem.is_sparse),
        ("linear.fit", LINEAR, single),
        ("linear.path", LINEAR, grid),
    ]
    for title, solvers, strengths in (
        rows + [("regularization_path", GENERIC, grid)] * generic_path
    ):
        calls = {
            name: functools.partial(calibrate_tolerance, f, problem, strengths)
            for name, f in solvers.items()
        }
        yield Job(
            f"{len(problem.y)}x{problem.x.shape[1]}: {title}",
            calls,
            budget_seconds=4,
            pause_seconds=0.15,
        )


CASES = {
    "small": functools.partial(
        generate_jobs, make_correlated_problem, 300, 70, 0.8, generic_path=True
    ),
    "large": functools.partial(
        generate_jobs, make_correlated_problem, 5000, 500, generic_path=True
    ),
    "wide": functools.partial(generate_jobs, make_correlated_problem, 500, 5000),
    "tenfold": functools.partial(generate_jobs, make_correlated_problem, 50_000, 500),
    "odd": functools.partial(generate_jobs, make_correlated_problem, 1300, 1700, 0.8),
    "fashion": functools.partial(generate_jobs, load_shirts_problem),
    "words": functools.partial(generate_jobs, make_word_count_problem, 100_000, 300_000, 21),
    "words-logistic": functools.partial(
        generate_jobs, make_word_count_problem, 20_000, 50_000, 60, "binomial"
    ),
}
