"""`proximal` against scikit-learn's optimum."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.linear_model import ElasticNet

import jaxreg
from jaxreg import L1, L2, proximal
from tests.helpers import apply_step, assert_close, assert_identical, make_regression, train

X, Y = make_regression(400, 100, 20)
STRENGTH, STEPS = 0.1, 4000


def make_annealed_rate(rate, steps=STEPS):
    return optax.exponential_decay(rate, steps, 1e-4)


OPTIMIZERS = {
    "sgd": optax.sgd(0.03),
    "momentum": optax.sgd(0.01, momentum=0.9),
    "adam": optax.adam(make_annealed_rate(0.05)),
    "rmsprop": optax.rmsprop(make_annealed_rate(0.05)),
    "adagrad": optax.adagrad(0.3),
    "lion": optax.lion(make_annealed_rate(0.02), weight_decay=0),
    "adafactor": optax.adafactor(make_annealed_rate(0.1), min_dim_size_to_factor=4),
    "lamb": optax.lamb(make_annealed_rate(0.1)),
    "muon": optax.contrib.muon(make_annealed_rate(0.1)),
}
SLOW_OPTIMIZERS = {"rmsprop", "adagrad", "adafactor", "momentum", "lamb"}


def init_params(dtype=jnp.float32):
    # A matrix, so that Muon and Adafactor treat it as one.
    w = 0.3 * np.random.default_rng(1).normal(size=(10, 10))
    return {"w": jnp.asarray(w, dtype), "b": jnp.full(1, 0.1, dtype)}


def compute_gradient(params, step=None, rows=slice(None)):
    def compute_loss(p):
        x, y = jnp.asarray(X)[rows], jnp.asarray(Y)[rows]
        return 0.5 * jnp.mean((x @ p["w"].ravel() + p["b"] - y) ** 2)

    return jax.grad(compute_loss)(params)


def compute_minibatch_gradient(params, step):
    key = jax.random.fold_in(jax.random.key(0), step)
    return compute_gradient(params, rows=jax.random.randint(key, (32,), 0, len(X)))


@functools.cache
def fit_reference(ridge=0.0):
    total = STRENGTH + ridge
    model = ElasticNet(alpha=total, l1_ratio=STRENGTH / total, tol=1e-13, max_iter=10**5)
    model.fit(X, Y)
    return {"w": model.coef_.reshape(10, 10), "b": np.array([model.intercept_])}


def compute_optimality_gap(params, ridge=0.0):
    def compute_objective(p):
        w, b = np.asarray(p["w"], float).ravel(), np.asarray(p["b"], float)
        return np.mean((X @ w + b - Y) ** 2) / 2 + STRENGTH * abs(w).sum() + ridge * w @ w / 2

    return compute_objective(params) / compute_objective(fit_reference(ridge)) - 1


def assert_optimal(params, ridge=0.0):
    np.testing.assert_array_equal(params["w"] != 0, fit_reference(ridge)["w"] != 0)
    assert compute_optimality_gap(params, ridge) < 1e-6


@pytest.mark.parametrize(
    "optimizer",
    [
        pytest.param(x, id=name, marks=pytest.mark.slow if name in SLOW_OPTIMIZERS else ())
        for name, x in OPTIMIZERS.items()
    ],
)
def test_lasso_and_elastic_net_reach_optimum(optimizer):
    run = jax.jit(
        lambda r: train(
            proximal(optimizer, L1(STRENGTH) + L2(r)), init_params(), STEPS, compute_gradient
        )
    )
    for ridge in (0.0, 0.2):
        assert_optimal(run(ridge), ridge)


@pytest.mark.parametrize(
    "name",
    ["adam", *(pytest.param(x, marks=pytest.mark.slow) for x in ("momentum", "lion", "muon"))],
)
def test_custom_prox_reaches_optimum(name):
    def apply_soft_threshold(params, t):
        return jax.tree.map(lambda w: w - jnp.clip(w, -t, t), params)

    penalty = jaxreg.Custom(lambda p: abs(p["w"]).sum(), STRENGTH, apply_soft_threshold)
    assert_optimal(
        train(proximal(OPTIMIZERS[name], penalty), init_params(), STEPS, compute_gradient)
    )


@pytest.mark.parametrize("rate", [3e-3, optax.cosine_decay_schedule(0.02, STEPS)])
def test_support_recovery_under_noise(rate):
    w = train(
        proximal(optax.adam(rate), L1(STRENGTH)),
        init_params(),
        STEPS,
        compute_minibatch_gradient,
    )["w"]
    support = fit_reference()["w"] != 0
    assert np.sum((w != 0) & ~support) <= 3
    assert_close(w, fit_reference()["w"], atol=0.1)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.clip_by_global_norm(0.1), OPTIMIZERS["adam"]),
        optax.adam(optax.warmup_cosine_decay_schedule(0, 0.03, 200, STEPS)),
        optax.MultiSteps(optax.adam(make_annealed_rate(0.05, STEPS // 2)), 2),
    ],
    ids=["clipping", "warm-up", "accumulation"],
)
def test_inner_transformations_reach_optimum(optimizer):
    assert_optimal(
        train(proximal(optimizer, L1(STRENGTH)), init_params(), STEPS, compute_gradient)
    )


@pytest.mark.parametrize(
    ("add_guard", "spike"),
    [
        (lambda tx: optax.chain(optax.clip_by_global_norm(1.0), tx), 1e8),
        (lambda tx: optax.apply_if_finite(tx, 1), jnp.nan),
        (lambda _: optax.adam(make_annealed_rate(0.1), b2=0.95), 1e6),
    ],
)
def test_recovery_from_gradient_spike(add_guard, spike):
    def compute_spiked_gradient(params, step):
        return jax.tree.map(
            lambda g: g + jnp.where(step == 500, spike, 0), compute_gradient(params)
        )

    tx = proximal(add_guard(OPTIMIZERS["adam"]), L1(STRENGTH))
    assert_optimal(train(tx, init_params(), STEPS, compute_spiked_gradient))


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_loss_scale_invariance(scale):
    tx = proximal(OPTIMIZERS["adam"], L1(scale * STRENGTH))
    assert_optimal(
        train(
            tx, init_params(), STEPS, lambda p, _: optax.tree.scale(scale, compute_gradient(p))
        )
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_low_precision_weights_converge(dtype):
    result = train(
        proximal(optax.adam(make_annealed_rate(0.05)), L1(STRENGTH)),
        init_params(dtype),
        STEPS,
        compute_gradient,
    )
    assert compute_optimality_gap(result) < 1e-3


def test_restart_from_optimum_keeps_zeros():
    params = jax.tree.map(jnp.float32, fit_reference())
    zeros = params["w"] == 0
    tx = proximal(optax.adam(1e-4), L1(STRENGTH))
    state, step = (
        tx.init(params),
        jax.jit(lambda p, s: apply_step(tx, p, s, compute_gradient(p))),
    )
    for _ in range(100):
        params, state = step(params, state)
        assert not params["w"][zeros].any()


def test_frozen_leaves_are_unchanged():
    inner = optax.partition(
        {"w": optax.set_to_zero(), "b": optax.adam(0.1)}, {"w": "w", "b": "b"}
    )
    for dtype in (jnp.float32, jnp.bfloat16):
        result = train(
            proximal(inner, L1(5.0) + L2(1.0)), init_params(dtype), 50, compute_gradient
        )
        assert_identical(result["w"], init_params(dtype)["w"])


def test_zero_strength_matches_inner_optimizer():
    inner, params = optax.adam(0.3), init_params()
    tx = proximal(inner, L1(0.0))
    actual, expected = (params, tx.init(params)), (params, inner.init(params))
    for _ in range(20):
        actual = apply_step(tx, *actual, compute_gradient(actual[0]))
        expected = apply_step(inner, *expected, compute_gradient(expected[0]))
    assert_identical(actual[0], expected[0])


def test_small_weight_reaches_and_keeps_zero():
    for steps in (1, 2, 50):
        assert_identical(
            train(proximal(optax.sgd(0.1), L1(1)), jnp.array([0.03]), steps), jnp.zeros(1)
        )


def test_complex_weights():
    target = jnp.array([3 + 4j, 0.3j])
    result = train(
        proximal(optax.adam(make_annealed_rate(0.1)), L1(1.0)),
        jnp.ones(2, complex),
        STEPS,
        lambda w, _: w - target,
    )
    assert_close(result, np.array([2.4 + 3.2j, 0]), atol=1e-3)
    assert result[1] == 0


def test_memory_is_one_copy_of_selected_weights():
    params = {"w": jnp.ones((256, 256)), "b": jnp.ones(256)}
    tx = proximal(optax.adam(0.1), L1(0.1))
    state = tx.init(params)
    assert optax.tree.size(state) - optax.tree.size(state.inner_state) == 256**2 + 1
    step = jax.jit(apply_step, static_argnums=0, donate_argnums=(1, 2))
    memory = step.lower(tx, params, state, params).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.02 * params["w"].nbytes


def test_lbfgs_is_rejected():
    with pytest.raises(ValueError, match="L-BFGS"):
        proximal(optax.lbfgs(), L1(0.1)).init(init_params())
