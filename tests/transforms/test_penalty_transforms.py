"""`penalize`, `decay` and `shrink` against closed forms and Optax."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.core import FrozenDict

import jaxreg
from jaxreg import L1, L2, decay, penalize, shrink
from tests.helpers import (
    apply_step,
    assert_close,
    assert_identical,
    compute_squared_error,
    make_regression,
    train,
)

X, Y = (a.astype(np.float32) for a in make_regression(30, 5, 3))
INITIAL_PARAMS = {"w": np.linspace(-1, 1, 5, dtype=np.float32), "b": np.float32(0.5)}


def compute_gradient(params, step=None):
    return jax.grad(lambda p: compute_squared_error(p, X, Y).mean())(params)


def make_decayed_sgd(penalty, rate):
    return optax.chain(optax.sgd(rate), decay(penalty, rate))


@pytest.mark.parametrize("coupled", [True, False])
def test_textbook_weight_decay(coupled):
    alpha, lambda_, m = 0.1, 6.0, 30
    penalty = L2.from_lambda(lambda_, m)
    tx = optax.chain(penalize(penalty), optax.sgd(alpha))
    result = train(
        tx if coupled else make_decayed_sgd(penalty, alpha), INITIAL_PARAMS, 1, compute_gradient
    )
    g = compute_gradient(INITIAL_PARAMS)
    assert_close(result["w"], INITIAL_PARAMS["w"] * (1 - alpha * lambda_ / m) - alpha * g["w"])
    assert_close(result["b"], INITIAL_PARAMS["b"] - alpha * g["b"])
    objective_gradient = jax.grad(jaxreg.objective(compute_squared_error, penalty))
    assert_close(
        result,
        train(optax.sgd(alpha), INITIAL_PARAMS, 1, lambda p, _: objective_gradient(p, X, Y)),
    )


def test_adam_then_decay_matches_masked_adamw():
    rate = optax.cosine_decay_schedule(0.1, 50)
    tx = optax.chain(optax.adam(rate), decay(L2(0.3), rate))
    reference = optax.adamw(rate, weight_decay=0.3, mask=jaxreg.mask)
    assert_close(
        train(tx, INITIAL_PARAMS, 50, compute_gradient),
        train(reference, INITIAL_PARAMS, 50, compute_gradient),
    )


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (optax.chain(optax.adam(0.1), decay(L2(0.1), 0.1)), 1.98),
        (optax.chain(penalize(L2(0.1)), optax.adam(0.1)), 1.9),
        (optax.chain(optax.adam(0.1), decay(L2(0.1), 1)), 1.8),
    ],
)
def test_decay_position_in_chain(tx, expected):
    assert_close(train(tx, jnp.array(2.0), 1), expected)


def test_scheduled_strength():
    tx = make_decayed_sgd(L2(lambda t: 0.1 * (t + 1)), 1.0)
    assert_close([train(tx, jnp.array(1.0), n) for n in (1, 2, 3)], [0.9, 0.72, 0.504])


def test_equinox_module_mask():
    layer = eqx.nn.Linear(1, 1, key=jax.random.key(0))
    layer = jax.tree.map(lambda x: jnp.full_like(x, 2), layer)
    mask = eqx.tree_at(lambda m: (m.weight, m.bias), layer, (True, False))
    result = train(make_decayed_sgd(L2(0.5, where=mask), 0.1), layer, 1)
    assert_close(result.weight, 1.9)
    assert result.bias == 2


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit])
def test_nnx_state_mask(wrap):
    two = nnx.initializers.constant(2.0)
    model = nnx.Linear(1, 1, kernel_init=two, bias_init=two, rngs=nnx.Rngs(0))
    model.extra = nnx.Variable(jnp.array([[2.0]]))
    params = nnx.state(model, nnx.Param)
    mask = jax.tree.map(lambda x: x.ndim > 1, params)
    optimizer = nnx.Optimizer(model, make_decayed_sgd(L2(0.5, where=mask), 0.1), wrt=nnx.Param)
    wrap(lambda o, m, g: o.update(m, g))(optimizer, model, optax.tree.zeros_like(params))
    assert_close(model.kernel[...], 1.9)
    assert model.bias[...] == model.extra[...] == 2


@pytest.mark.parametrize("container", [dict, FrozenDict])
@pytest.mark.parametrize(
    "tx",
    [
        make_decayed_sgd(L2(1.0, where={"kernel": True, "table": False}), 0.1),
        optax.partition(
            {"kernel": make_decayed_sgd(L2(1.0), 0.1), "table": optax.set_to_zero()},
            lambda params: type(params)({name: name for name in params}),
        ),
    ],
)
def test_frozen_table_does_not_decay(tx, container):
    result = train(tx, container(kernel=jnp.ones((1, 1)), table=jnp.ones((1, 1))), 10)
    assert_close(result["kernel"], 0.9**10)
    assert result["table"] == 1


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "tx",
    [
        make_decayed_sgd(L2(0.1), 1e-3),
        optax.chain(optax.sgd(1e-3), shrink(L2(0.1), 1e-3)),
        jaxreg.proximal(optax.sgd(1e-3), L2(0.1)),
    ],
)
def test_small_steps_do_not_round_away(tx, dtype):
    assert train(tx, jnp.ones(1, dtype), 1000) == jnp.asarray(0.904833, dtype)


def test_penalize_accumulates_term_below_gradient_precision():
    tx, w = penalize(L2(1e-4)), jnp.ones(1, jnp.bfloat16)
    gradients = jax.lax.scan(lambda s, _: tx.update(w, s, w)[::-1], tx.init(w), length=2000)[1]
    assert gradients.dtype == jnp.bfloat16
    assert np.mean(np.asarray(gradients, float)) - 1 == pytest.approx(1e-4, rel=0.05)


def test_shrink_reaches_and_keeps_zero():
    tx = optax.chain(optax.sgd(0.1), shrink(L1(1.0), 0.1))
    for steps in (1, 5):
        assert_identical(train(tx, jnp.array([0.03]), steps), jnp.zeros(1))


def test_shrink_at_rate_zero_is_identity():
    w = jnp.array([1, -0.3, 0.02])
    assert_identical(train(shrink(L1(0.5), 0.0), w, 1), w)


def test_low_precision_gradient_gives_exact_zeros():
    tx, w = shrink(L1(1.0), 1.0), jnp.array([0.123456])
    assert apply_step(tx, w, tx.init(w), jnp.zeros(1, jnp.bfloat16))[0] == 0


def test_complex_weights_decay_towards_zero():
    assert_close(train(make_decayed_sgd(L2(1.0), 0.1), jnp.array([1 + 2j]), 1), 0.9 + 1.8j)


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="learning_rate must be"):
        decay(L2(1.0), -0.1)
    with pytest.raises(TypeError, match="needs a penalty"):
        decay(1e-4, 0.1)
    with pytest.raises(ValueError, match="no proximal map"):
        shrink(jaxreg.Custom(jnp.sum), 0.1).init(jnp.ones(2))
    tx = decay(L2(1.0), 0.1)
    with pytest.raises(ValueError, match=r"shape \(3,\) for 'w'"):
        tx.update(INITIAL_PARAMS | {"w": jnp.ones(3)}, tx.init(INITIAL_PARAMS), INITIAL_PARAMS)
    low_precision = optax.tree.cast(jax.tree.map(jnp.asarray, INITIAL_PARAMS), jnp.bfloat16)
    with pytest.raises(ValueError, match=r"state has no entry .* for 'w'"):
        tx.update(low_precision, tx.init(INITIAL_PARAMS), low_precision)


def test_hyperparameters_are_not_rounded_to_weight_dtype():
    # 1e-9 is zero in float16, and 1e7 is infinite.
    assert_close(train(decay(L2(1e-9), 1e7), jnp.ones(1, jnp.float16), 10), 0.99**10, 1e-3)


def test_restored_state_continues_schedule():
    tx, w = make_decayed_sgd(L2(lambda t: 0.1 * (t + 1)), 1.0), jnp.ones(1)
    run = w, tx.init(w)
    for _ in range(2):
        run = apply_step(tx, *run, 0 * w)
    w, state = serialization.from_bytes((w, tx.init(w)), serialization.to_bytes(run))
    assert optax.tree.get(state, "step") == 2
    w, _ = jax.lax.cond(True, lambda: apply_step(tx, w, state, 0 * w), lambda: (w, tx.init(w)))
    assert_close(w, 0.504)


def test_inject_hyperparams_with_penalty_argument():
    arguments, w = {"penalty": L2(1.0), "learning_rate": 0.1}, jnp.ones(1)
    assert_close(train(optax.inject_hyperparams(decay, "penalty")(**arguments), w, 1), 0.9)
    with pytest.raises(TypeError, match="static_args='penalty'"):
        optax.inject_hyperparams(decay)(**arguments).init(w)
