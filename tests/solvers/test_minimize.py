import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import skglm
from scipy.optimize import lsq_linear
from sklearn.linear_model import ElasticNet, Lasso, LogisticRegression, Ridge

import jaxreg
from jaxreg import (
    L1,
    L2,
    MCP,
    SCAD,
    Box,
    GroupLasso,
    LogSum,
    MaxNorm,
    NonNegative,
    Status,
    minimize,
)
from tests.helpers import assert_close, compute_squared_error, make_regression, train

X, Y = make_regression()
GROUP_IDS = np.arange(40) // 4
make_slow_case = functools.partial(pytest.param, marks=pytest.mark.slow)


def make_zero_params(column_count=40):
    return {"w": np.zeros(column_count), "b": np.zeros(())}


def compute_logistic_loss(params, x, y):
    return optax.sigmoid_binary_cross_entropy(x @ params["w"] + params["b"], y)


def assert_matches_oracle(solution, oracle, atol=2e-4):
    assert solution.converged
    assert_close(
        solution.params, {"w": oracle.coef_.ravel(), "b": oracle.intercept_}, atol=atol
    )
    np.testing.assert_array_equal(solution.params["w"] != 0, oracle.coef_.ravel() != 0)


def make_skglm_model(penalty):
    solver = skglm.solvers.AndersonCD(tol=1e-10)
    return skglm.GeneralizedLinearEstimator(skglm.datafits.Quadratic(), penalty, solver)


@pytest.mark.parametrize(
    ("penalty", "oracle"),
    [
        (L1(0.05), Lasso(0.05, tol=1e-12)),
        make_slow_case(L2(0.3), Ridge(0.3 * len(X))),
        make_slow_case(L1(0.05) + L2(0.15), ElasticNet(0.2, l1_ratio=0.25, tol=1e-12)),
        make_slow_case(L1(0.05) + NonNegative(), Lasso(0.05, positive=True, tol=1e-12)),
        make_slow_case(
            GroupLasso(0.1, group_ids=GROUP_IDS),
            skglm.GroupLasso(4, 0.1, np.full(10, 2.0), tol=1e-10),
        ),
        make_slow_case(MCP(0.1, 3), make_skglm_model(skglm.penalties.MCPenalty(0.1, 3))),
        make_slow_case(SCAD(0.1, 3.7), make_skglm_model(skglm.penalties.SCAD(0.1, 3.7))),
    ],
    ids=lambda x: type(x).__name__,
)
def test_minimize_matches_oracles(penalty, oracle):
    oracle.fit(X, Y)
    expected = np.mean((oracle.predict(X) - Y) ** 2) / 2 + penalty(oracle.coef_)
    solution = minimize(compute_squared_error, make_zero_params(), penalty, (X, Y))
    assert_matches_oracle(solution, oracle)
    assert_close(solution.value, expected)
    model = jaxreg.linear.fit(X, Y, penalty)
    assert_close([model.coef, model.value], [solution.params["w"], expected], atol=2e-4)
    np.testing.assert_array_equal(model.coef != 0, oracle.coef_ != 0)


def test_l1_logistic_regression_matches_sklearn():
    y = 1.0 * (Y > 1)
    oracle = LogisticRegression(
        l1_ratio=1, alpha=0.02 * len(X), solver="saga", tol=1e-10, max_iter=10**5
    )
    assert_matches_oracle(
        minimize(compute_logistic_loss, make_zero_params(), L1(0.02), (X, y)), oracle.fit(X, y)
    )


def test_box_constraint_matches_scipy_in_float64(x64, strict):
    solution = minimize(
        compute_squared_error,
        make_zero_params(),
        Box(-0.5, 0.7, where=jaxreg.everything),
        (X, Y),
    )
    expected = lsq_linear(np.c_[X, np.ones(len(X))], Y, (-0.5, 0.7), "bvls").x
    assert_close(solution.params, {"w": expected[:-1], "b": expected[-1]}, 0, 1e-8)


CONVEX_PENALTIES = [
    make_slow_case(L2(0.3)),
    make_slow_case(GroupLasso(0.1, group_ids=GROUP_IDS)),
    GroupLasso(0.05, group_ids=GROUP_IDS) + L1(0.05),
    make_slow_case(NonNegative()),
    Box(-0.5, 0.7),
    make_slow_case(Box(-0.5, 0.7) + L1(0.05) + L2(0.1)),
    MaxNorm(1.0, group_ids=GROUP_IDS),
    make_slow_case(MaxNorm(2.0) + L1(0.05)),
]


def train_with_proximal_adam(penalty, start):
    tx = jaxreg.proximal(optax.adam(optax.exponential_decay(0.05, 4000, 1e-4)), penalty)
    grad_fn = jax.grad(lambda p: compute_squared_error(p, X, Y).mean())
    return train(tx, jax.tree.map(jnp.asarray, start), 4000, lambda p, _: grad_fn(p))


@pytest.mark.parametrize("penalty", CONVEX_PENALTIES, ids=repr)
def test_proximal_adam_reaches_same_optimum(penalty):
    start = {"w": 2 * np.random.default_rng(0).normal(size=40), "b": np.zeros(())}
    expected = minimize(compute_squared_error, start, penalty, (X, Y)).params
    result = train_with_proximal_adam(penalty, start)
    assert_close(result, expected, atol=1e-3)
    np.testing.assert_array_equal(result["w"] != 0, expected["w"] != 0)
    assert penalty.violation(result) < 1e-6


@pytest.mark.parametrize(
    "penalty",
    [MCP(0.1), make_slow_case(SCAD(0.1)), make_slow_case(LogSum(0.03, 0.3))],
    ids=repr,
)
def test_proximal_adam_reaches_stationary_point(penalty):
    result = train_with_proximal_adam(penalty, make_zero_params())
    gradient = jax.grad(lambda p: compute_squared_error(p, X, Y).mean())(result)
    next_params = penalty.prox(optax.tree.add_scale(result, -0.1, gradient), 0.1)
    assert_close(next_params, result, atol=2e-5)
    assert 0 < np.count_nonzero(result["w"]) < 20


def test_term_without_prox_uses_gradient():
    target = jnp.diag(jnp.array([2.0, 0.5]))

    def loss_fn(w):
        return jnp.sum((w - target) ** 2) / 2

    penalty = jaxreg.Orthogonal(0.25)
    # Each diagonal entry solves x − t + x(x² − 1) = 0.
    assert_close(minimize(loss_fn, target, penalty).params, np.cbrt(target), atol=1e-5)
    tx = jaxreg.proximal(optax.sgd(0.1), penalty)
    assert_close(train(tx, target, 300, lambda w, _: w - target), np.cbrt(target))


def test_minimize_traces_once_and_supports_jit_and_vmap():
    traces = []

    def loss_fn(params, x, y):
        traces.append(x)
        return compute_squared_error(params, x, y)

    def solve_lasso(strength):
        return minimize(loss_fn, make_zero_params(), L1(strength), (X, Y))

    unbatched = [solve_lasso(0.5).params["w"]]
    trace_count = len(traces)
    unbatched.append(solve_lasso(0.05).params["w"])
    assert len(traces) == trace_count
    assert_close(
        jax.jit(jax.vmap(solve_lasso))(jnp.array([0.5, 0.05])).params["w"],
        np.stack(unbatched),
        atol=1e-4,
    )
    assert (
        jax.jit(lambda s: solve_lasso(s).params).lower(0.1).as_text().count("stablehlo.while")
        == 1
    )


def test_minimize_supports_modules_and_mixed_dtypes():
    model = eqx.nn.MLP(2, "scalar", 4, 1, jnp.tanh, key=jax.random.key(0))

    def loss_fn(model, frame, power):
        return (jax.vmap(model)(frame) - frame[:, 0]) ** power

    solution = minimize(loss_fn, model, L2(0.1), (pd.DataFrame(X[:, :2]), 2))
    gradient = eqx.filter_grad(jaxreg.objective(loss_fn, L2(0.1)))(solution.params, X[:, :2], 2)
    assert optax.tree.norm(gradient) < 1e-4
    assert solution.params.activation is jnp.tanh

    mixed = {"z": jnp.ones(2, complex), "h": jnp.ones(2, jnp.bfloat16), "n": jnp.array(2)}

    def mixed_loss_fn(p):
        return jnp.sum(abs(p["z"] - jnp.array([3 + 4j, 0.5])) ** 2 + (p["h"] - p["n"]) ** 2) / 2

    result = minimize(mixed_loss_fn, mixed, L1(1.0)).params
    assert_close(result, {"z": np.array([2.4 + 3.2j, 0]), "h": np.ones(2), "n": 2})
    assert result["h"].dtype == jnp.bfloat16


@pytest.mark.parametrize(
    "make_penalty",
    [
        lambda s: L1({"w": s * jnp.linspace(0.5, 2, 40)}),
        make_slow_case(lambda s: L1(s) + L2(s)),
        lambda s: GroupLasso(s, group_ids=GROUP_IDS),
        make_slow_case(lambda s: MCP(3 * s, 6.0)),
        make_slow_case(lambda s: Box(-10 * s, 10 * s)),
        make_slow_case(lambda s: MaxNorm(20 * s)),
    ],
)
def test_implicit_gradients_match_finite_differences(make_penalty, x64):
    direction = np.random.default_rng(1).normal(size=X.shape)

    @jax.jit
    def compute_summary(theta):
        args = X + theta[1] * direction, Y
        solution = minimize(
            compute_squared_error, make_zero_params(), make_penalty(theta[0]), args, tol=1e-13
        )
        return jnp.sum(jnp.sin(solution.params["w"])) + solution.params["b"] + solution.value

    theta = np.array([0.08, 0.0])
    expected = [
        (compute_summary(theta + h) - compute_summary(theta - h)) / 2e-6
        for h in 1e-6 * np.eye(2)
    ]
    assert_close(jax.grad(compute_summary)(theta), np.array(expected), 1e-4)


def test_implicit_derivatives_forward_mode_second_order_and_closures():
    def solve_ridge(strength, target):
        return minimize(
            lambda w: jnp.sum((w - target) ** 2) / 2, jnp.zeros(1), L2(strength)
        ).params[0]

    # The solution is target / (1 + strength).
    assert_close(jax.jacfwd(solve_ridge, (0, 1))(1.0, 2.0), (-0.5, 0.5))
    assert_close(jax.grad(jax.grad(solve_ridge))(1.0, 2.0), 0.5)


COLUMN_SCALES = np.logspace(-3, 3, 40)


@pytest.mark.parametrize(
    ("x", "y", "strength", "must_converge"),
    [
        (X, Y + 1e3, 0.05, True),
        (np.c_[X[:, :38], X[:, 0], np.zeros(200)], Y, 0.05, True),
        (X, np.full(200, 3.0), 0.05, True),
        (X, Y, 0.0, True),
        (X + 1e3, Y, 0.05, False),
        (X + 1e4, Y + 1e4, 0.05, False),
        (X * COLUMN_SCALES, Y, 1e-4, False),
        (X * np.where(COLUMN_SCALES < 1e3, 1e-3, 1e3), Y, 1e-5, False),
        (X * 1e3, Y * 1e3, 5e4, False),
    ],
)
def test_ill_conditioned_data_reaches_optimum_or_reports_failure(x, y, strength, must_converge):
    solution = minimize(
        compute_squared_error, make_zero_params(), L1(strength), (x, y), throw=False
    )
    oracle = Lasso(max(strength, 1e-9), tol=1e-9, max_iter=10**5).fit(x, y)
    assert solution.converged or not must_converge
    if solution.converged:
        fitted = x @ np.asarray(solution.params["w"], float) + float(solution.params["b"])
        assert_close(fitted, oracle.predict(x), 0, 2e-3 * y.std() + 1e-5)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_solution_invariant_to_loss_scale_and_start(scale):
    def loss_fn(params, scale):
        return scale * compute_squared_error(params, X, Y)

    distant_start = {"w": np.full(40, 1e4), "b": np.zeros(())}
    solution = minimize(loss_fn, distant_start, L1(0.05 * scale), (scale,))
    assert_matches_oracle(solution, Lasso(0.05, tol=1e-12).fit(X, Y))
    assert minimize(loss_fn, solution.params, L1(0.05 * scale), (scale,)).steps < 20


def test_separable_classes_do_not_converge_without_penalty():
    args = X, 1.0 * (X[:, 0] > 0)
    assert not minimize(
        compute_logistic_loss, make_zero_params(), L1(0.0), args, throw=False
    ).converged
    assert minimize(compute_logistic_loss, make_zero_params(), L1(1e-3), args).converged


def test_vmap_gives_nan_value_and_gradient_only_for_failed_solves():
    def solve_for_target(target, steps):
        def loss_fn(w, target):
            return jnp.sum(jnp.cosh(w - target))

        return minimize(loss_fn, jnp.zeros(1), L1(0.5), (target,), max_steps=steps).params[0]

    batched = jax.vmap(jax.value_and_grad(solve_for_target), (None, 0))
    values, gradients = batched(3.0, jnp.array([1, 1000]))
    assert np.isnan(values[0]) and np.isnan(gradients[0])
    assert_close((values[1], gradients[1]), (3 - np.arcsinh(0.5), 1), atol=1e-4)


def test_minimize_reports_failures():
    def solve_lasso(x=X, **options):
        return minimize(compute_squared_error, make_zero_params(), L1(0.05), (x, Y), **options)

    assert solve_lasso(max_steps=3, throw=False).status == Status.MAX_STEPS
    with pytest.raises(jaxreg.ConvergenceError, match="max_steps"):
        solve_lasso(max_steps=3)
    with pytest.raises(ValueError, match="NaN or inf in 'args/0'"):
        solve_lasso(np.where(X > 3, np.inf, X))
    traced = jax.jit(lambda x: solve_lasso(x, max_steps=3))(X)
    assert "max_steps" in traced.message and np.isnan(traced.value)
    assert all(np.isnan(x).all() for x in jax.tree.leaves(traced.params))
    assert minimize(jnp.sum, jnp.ones(2), L1(0.5), throw=False).status == Status.UNBOUNDED
    with pytest.raises(TypeError, match="counted twice"):
        minimize(
            jaxreg.objective(compute_squared_error, L1(1)), make_zero_params(), L1(1), (X, Y)
        )
    with pytest.raises(TypeError, match="args must be a tuple"):
        minimize(compute_squared_error, make_zero_params(), L1(1), X)
