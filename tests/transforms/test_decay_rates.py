"""A decay uses each leaf's learning rate, is applied once, and stops at the center."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import adam, adamw, chain, contrib, inject_hyperparams, sgd

import jaxreg
from jaxreg import L1, L2, decay, decoupled, shrink
from jaxreg.transforms import OptimizerAdapter
from tests.helpers import assert_close, train

RIDGE = L2(0.1)
PARAMS = {"u": np.ones((2, 8), np.float32), "v": np.ones((8, 2), np.float32)}
ZEROS = jax.tree.map(np.zeros_like, PARAMS)
COSINE = optax.cosine_decay_schedule(0.1, 500)
ONE_CYCLE = optax.cosine_onecycle_schedule(600, 0.1)
WARM_UP = optax.warmup_cosine_decay_schedule(0, 0.1, 10, 500)


def make_partition(u_optimizer, v_optimizer):
    return optax.partition({"u": u_optimizer, "v": v_optimizer}, {"u": "u", "v": "v"})


def check_chain(tx):
    OptimizerAdapter(tx).check_chain("fit", PARAMS)


def test_rate_tree_decays_each_part_at_its_rate():
    optimizer, rates = make_partition(contrib.muon(0.02), adam(3e-4)), {"u": 0.02, "v": 3e-4}
    result = train(decoupled(optimizer, RIDGE, rates), PARAMS, 500)
    assert_close(result, {"u": 0.998**500, "v": 0.985112}, rtol=1e-4)
    with pytest.raises(ValueError, match=r"rate is 0.02 on 'u' and 0.0003 on 'v'.*a tree"):
        decoupled(optimizer, RIDGE, 0.02).init(PARAMS)


@pytest.mark.parametrize("is_chained", [False, True])
def test_rate_tree_of_schedules_matches_partitioned_adamw(is_chained):
    rates, params = {"u": COSINE, "v": 0.01}, {"u": PARAMS, "v": PARAMS}
    optimizer = make_partition(*map(adam, rates.values()))
    tx = decoupled(optimizer, RIDGE, rates)
    tx = chain(optimizer, decay(RIDGE, rates)) if is_chained else tx
    reference = make_partition(*(adamw(x, weight_decay=0.1) for x in rates.values()))
    assert_close(*(train(x, params, 20, lambda w, _: w) for x in (tx, reference)), atol=1e-5)


def test_rate_tree_missing_entry_raises():
    with pytest.raises(ValueError, match="learning_rate has no entry for 'v'"):
        decoupled(adam(0.1), RIDGE, {"u": 0.1}).init(PARAMS)


@pytest.mark.parametrize(
    "optimizer",
    [
        make_partition(sgd(0.1, momentum=0.9), optax.rmsprop(0.01, momentum=0.9)),
        make_partition(adam(COSINE), adam(0.1)),
        make_partition(adam(WARM_UP), adam(ONE_CYCLE)),
        make_partition(inject_hyperparams(adam)(0.1), adam(0.01)),
        chain(adam(0.1), optax.masked(optax.scale(0.1), {"u": True, "v": False})),
        chain(optax.masked(optax.scale(0.1), {"u": True, "v": False}), sgd(0.1)),
        optax.apply_if_finite(make_partition(adam(0.1), adam(0.01)), 2),
        jaxreg.keep_zeros(make_partition(adam(0.1), adam(0.01))),
    ],
)
def test_one_rate_for_different_rates_raises(optimizer):
    with pytest.raises(ValueError, match="decoupled has one learning_rate"):
        decoupled(optimizer, RIDGE, 0.1).init(PARAMS)
    with pytest.raises(ValueError, match="decay has one learning_rate"):
        check_chain(chain(optimizer, decay(RIDGE, 0.1)))
    decoupled(optimizer, RIDGE, 1).init(PARAMS)
    decoupled(optimizer, L2(0.1, where="u"), 0.1).init(PARAMS)


def test_multi_steps_and_shrink_check_rates():
    optimizer = make_partition(adam(0.1), adam(0.01))
    with pytest.raises(ValueError, match="decoupled has one learning_rate"):
        decoupled(optax.MultiSteps(optimizer, 4), RIDGE, 0.1).init(PARAMS)
    with pytest.raises(ValueError, match="shrink has one learning_rate"):
        check_chain(chain(optimizer, shrink(RIDGE, 0.1)))
    check_chain(chain(optimizer, decay(RIDGE, 1)))
    check_chain(chain(optimizer, decay(L2({"u": 0.1, "v": 0.0}), 0.1)))


DEFAULT_OPTIMIZERS = "adafactor adamw lamb lion muon sgd"
SLOW_OPTIMIZERS = """adabelief adadelta adagrad adam adamax adamaxw adan amsgrad lars
nadam nadamw novograd radam rmsprop sign_sgd sm3 yogi fromage acprop ademamix adopt"""


@pytest.mark.parametrize(
    "name",
    DEFAULT_OPTIMIZERS.split()
    + [pytest.param(x, marks=pytest.mark.slow) for x in SLOW_OPTIMIZERS.split()],
)
def test_default_optimizer_with_common_rate_is_accepted(name):
    make_optimizer = getattr(optax, name, None) or getattr(contrib, name)
    for rate in (0.1, WARM_UP) if name != "sm3" else (0.1,):
        decoupled(make_partition(make_optimizer(rate), adam(rate)), RIDGE, rate).init(PARAMS)


@pytest.mark.parametrize("rate", [0.0, 0.025, 0.3])
def test_injected_rate_decay_matches_adamw(rate):
    tx = decoupled(inject_hyperparams(adam)(0.1), L2(0.5), 0.1)
    reference = inject_hyperparams(adamw)(0.1, weight_decay=0.5)
    state, reference_state = tx.init(PARAMS), reference.init(PARAMS)
    state.inner_state.hyperparams["learning_rate"] = rate
    reference_state.hyperparams["learning_rate"] = rate
    actual, _ = tx.update(PARAMS, state, PARAMS)
    assert_close(actual, reference.update(PARAMS, reference_state, PARAMS)[0], atol=0)


def test_injected_rate_affects_only_its_partition():
    def compute_updates(initial_rate):
        parts = (inject_hyperparams(sgd)(initial_rate, momentum=0.1) for _ in "uv")
        tx = decoupled(make_partition(*parts), L2(0.5), initial_rate)
        state = tx.init(PARAMS)
        state.inner_state.inner_states["u"].inner_state.hyperparams["learning_rate"] = 0.02
        state.inner_state.inner_states["v"].inner_state.hyperparams["momentum"] = 0.5
        return tx.update(ZEROS, state, PARAMS)[0]

    assert_close(jax.jit(compute_updates)(0.1), {"u": -0.01, "v": -0.05})


@pytest.mark.parametrize(
    ("optimizer", "learning_rate", "expected"),
    [
        (inject_hyperparams(sgd)(0.1), 1, -0.5),
        (inject_hyperparams(sgd)(1.0), 1, -0.25),
        (inject_hyperparams(sgd)(COSINE), COSINE, -0.05),
        (inject_hyperparams(lambda x: chain(sgd(COSINE), optax.scale(x)))(1.0), COSINE, -0.025),
    ],
    ids=["independent", "unit rate", "injected schedule", "injected factor"],
)
def test_decay_after_halving_injected_value(optimizer, learning_rate, expected):
    tx = decoupled(optimizer, L2(0.5), learning_rate)
    state = tx.init(PARAMS)
    hyperparams = state.inner_state.hyperparams
    hyperparams.update(optax.tree.scale(0.5, hyperparams))
    assert_close(tx.update(ZEROS, state, PARAMS)[0]["u"], expected)


@pytest.mark.parametrize(
    ("optimizer", "learning_rate", "cause"),
    [
        (inject_hyperparams(sgd)(0.0), 0.1, "starts at 0"),
        (inject_hyperparams(adam)(0.1), COSINE, "learning_rate is a schedule"),
        (inject_hyperparams(lambda x: adam(10**x))(-1.0), 0.1, "not proportional"),
    ],
)
def test_ambiguous_injected_rate_raises(optimizer, learning_rate, cause):
    with pytest.raises(ValueError, match=f"{cause}.*inject_hyperparams"):
        decoupled(optimizer, RIDGE, learning_rate).init(PARAMS)


@pytest.mark.parametrize(
    "optimizer",
    [
        adamw(0.1, weight_decay=1),
        adamw(1e-5, weight_decay=2e-3),
        adamw(WARM_UP, weight_decay=0.01),
        inject_hyperparams(adamw)(0.1, weight_decay=0.1),
        optax.lion(0.1, weight_decay=0.1),
        optax.lars(0.1, weight_decay=0.1),
        optax.lamb(0.1, weight_decay=0.1),
        contrib.muon(0.1, weight_decay=0.1),
        chain(optax.add_decayed_weights(5e-3), sgd(0.1, momentum=0.9)),
    ],
)
def test_double_decay_raises(optimizer):
    with pytest.raises(ValueError, match=r"decay 'u' twice.*weight_decay=0"):
        decoupled(optimizer, RIDGE, 0.1).init(PARAMS)
    for make_transform in (decay, shrink):
        with pytest.raises(ValueError, match=r"twice.*weight_decay=0"):
            check_chain(chain(optimizer, make_transform(RIDGE, 0.1)))


def test_small_inner_decay_is_compared_with_strength():
    optimizer, penalty = adamw(0.1, weight_decay=5e-4), L2(5e-4)
    with pytest.raises(ValueError, match="twice"):
        jax.jit(decoupled(optimizer, penalty, 0.1).init)(PARAMS)
    with pytest.raises(ValueError, match="twice"):
        check_chain(chain(optimizer, decay(penalty, 0.1)))
    jax.jit(lambda x: decoupled(optimizer, L2(x), 0.1).init(PARAMS))(0.1)
    decoupled(adamw(0.1), L2(1e-5), 0.1).init(PARAMS)


def test_rate_tree_accepts_one_cycle_schedule():
    rates = {"u": ONE_CYCLE, "v": 0.1}
    tx = decoupled(make_partition(*map(adam, rates.values())), RIDGE, rates)
    assert_close(train(tx, PARAMS, 1), {"u": 1 - 0.1 * ONE_CYCLE(0), "v": 0.99})


def test_non_overlapping_inner_decay_is_accepted():
    optimizer = adamw(0.1, weight_decay=1, mask={"u": True, "v": False})
    result = train(decoupled(optimizer, L2(0.1, where="v"), 0.1), PARAMS, 1)
    assert_close(result, {"u": 0.9, "v": 0.99})
    decoupled(optimizer, jaxreg.Orthogonal(0.1, layout="in_out"), 0.1).init(PARAMS)


@pytest.mark.parametrize("is_chained", [False, True])
def test_large_strength_stops_at_center(is_chained):
    center, fisher = np.float32([1, -2, 3]), np.float32([1, 150, 1000])
    penalty = L2(fisher, center=center)
    tx = decoupled(adam(0.01), penalty, 0.01)
    tx = chain(adam(0.01), decay(penalty, 0.01)) if is_chained else tx
    assert_close(train(tx, center + 1, 30), center + np.r_[0.99**30, 0, 0])


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        (L2(8.0, center=1.0) + 3 * L2(8.0, center=-1.0), [-0.5, -0.5]),
        (L1(10.0), [2, 0]),
        (L1(10.0) + L2(5.0), [0.5, 0]),
        (L2(5.0) + L1(10.0), [0.5, 0]),
        (L1(10.0) + L2(50.0), [0, 0]),
        (jaxreg.LogSum(30.0, 1.0), [2.25, 0]),
        (jaxreg.GroupLasso(50.0, axis=0), [0, 0]),
    ],
)
def test_decay_step_stops_at_minimum(penalty, expected):
    tx, w = decay(penalty, 0.1), np.float32([3, -0.25])
    assert_close(w + tx.update(0 * w, tx.init(w), w)[0], np.array(expected))


def test_complex_decay_step_stops_at_zero():
    tx, w = decay(L1(10.0), 0.1), jnp.array([3 + 4j, 0.3j])
    assert_close(w + tx.update(0 * w, tx.init(w), w)[0], np.array([2.4 + 3.2j, 0]))
