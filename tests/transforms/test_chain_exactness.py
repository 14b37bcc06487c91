"""No approximation in the chain analysis changes the update that a wrapper computes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import adam, chain, contrib, inject_hyperparams, sgd

from jaxreg import L2, decoupled, sparsify
from jaxreg.transforms import OptimizerAdapter
from tests.helpers import assert_close, train

RIDGE = L2(0.5)
PARAMS = {"u": np.ones((2, 2), np.float32), "v": np.ones((2, 2), np.float32)}
ZEROS = jax.tree.map(np.zeros_like, PARAMS)
WEIGHTS = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)


def make_partition(u_optimizer, v_optimizer):
    return optax.partition({"u": u_optimizer, "v": v_optimizer}, {"u": "u", "v": "v"})


def make_stateless(function):
    return optax.stateless_with_tree_map(lambda g, _: function(g))


def make_delay():
    """Return a transformation that emits each gradient three calls later."""
    return optax.GradientTransformation(
        lambda params: (optax.tree.zeros_like(params),) * 3,
        lambda grads, state, params=None: (state[0], (*state[1:], grads)),
    )


def make_rewind():
    """Return SGD that resets the weights to their initial values on call 1,000."""

    def update(grads, state, params):
        count, initial = state
        updates = jax.tree.map(
            lambda g, w, w0: jnp.where(count == 1000, w0 - w, -0.1 * g), grads, params, initial
        )
        return updates, (count + 1, initial)

    return optax.GradientTransformation(lambda params: (jnp.int32(0), params), update)


def make_dual_averaging(rate):
    """Return an optimizer that sets the weights to −rate × the sum of all gradients."""

    def update(grads, total, params):
        total = optax.tree.add(total, grads)
        return jax.tree.map(lambda x, w: -rate * x - w, total, params), total

    return optax.GradientTransformation(optax.tree.zeros_like, update)


def copy_through_ref(g):
    ref = jax.new_ref(jnp.zeros_like(g))
    ref[...] = -0.1 * g
    return ref[...]


def look_up_step(g):
    return jnp.broadcast_to(
        jnp.array([0.1, 0.0, -0.2])[jnp.sign(g.sum()).astype(int) + 1], g.shape
    )


def decay_once(optimizer):
    """Return the change of each leaf's first entry in one decayed step without a gradient."""
    tx = decoupled(optimizer, RIDGE, 0.1)
    return {k: x[0, 0] for k, x in tx.update(ZEROS, tx.init(PARAMS), PARAMS)[0].items()}


def find_properties(optimizer):
    return OptimizerAdapter(optimizer).check_chain("fit", PARAMS).chain


@pytest.mark.parametrize(
    "optimizer",
    [
        chain(make_delay(), sgd(0.1)),
        make_stateless(copy_through_ref),
        make_stateless(look_up_step),
        make_stateless(lambda g: jnp.real(0.1j * g * 1j)),
        make_stateless(lambda g: -0.1 * g * jnp.isnan(jnp.array(np.nan))),
    ],
    ids=["delay", "mutable array", "table lookup", "imaginary factor", "isnan"],
)
def test_trained_leaf_is_not_frozen(optimizer):
    assert not find_properties(make_partition(sgd(0.1), optimizer)).frozen


def test_delayed_gradient_is_decayed():
    assert_close(decay_once(chain(make_delay(), sgd(0.1))), {"u": -0.05, "v": -0.05})


@pytest.mark.parametrize("loop", ["scan", "while"])
def test_leaf_frozen_inside_loop_is_not_decayed(loop):
    inner = make_partition(sgd(0.005), optax.set_to_zero())

    def update(grads, state, params):
        def add_substep(_, total):
            return optax.tree.add(total, inner.update(grads, state, params)[0])

        count = 20 if loop == "scan" else jnp.array(10) + 10
        return jax.lax.fori_loop(0, count, add_substep, optax.tree.zeros_like(grads)), state

    optimizer = optax.GradientTransformation(inner.init, update)
    assert_close(decay_once(optimizer), {"u": -0.05, "v": 0})


def test_leaf_trained_in_one_scan_iteration_is_decayed():
    def sum_substeps(g):
        return jax.lax.scan(lambda x, _: (jnp.zeros_like(x), x), -0.1 * g, length=2)[1].sum(0)

    optimizer = make_partition(sgd(0.1), make_stateless(sum_substeps))
    assert_close(decay_once(optimizer), {"u": -0.05, "v": -0.05})


@pytest.mark.parametrize("convert", [float, jnp.float32])
def test_extra_args_of_each_call_decide_frozen_leaves(convert):
    def update(grads, state, params=None, *, v_rate=0.0, **_):
        return {"u": -0.1 * grads["u"], "v": -v_rate * grads["v"]}, state

    tx = decoupled(optax.GradientTransformationExtraArgs(lambda _: (), update), RIDGE, 0.1)
    state = tx.init(PARAMS)
    for v_rate, expected in [(0.1, -0.05), (0.0, 0.0), (0.1, -0.05)]:
        assert_close(tx.update(ZEROS, state, PARAMS, v_rate=convert(v_rate))[0]["v"], expected)


@pytest.mark.parametrize("convert", [int, float, np.float32, np.array, jnp.float32])
def test_changing_extra_arg_is_not_analyzed_on_every_call(convert):
    trace_count = 0

    def update(grads, state, params=None, *, gain=1.0, v_frozen=0.0, **_):
        nonlocal trace_count
        trace_count += isinstance(grads["u"], jax.core.Tracer)
        return {"u": -gain * grads["u"], "v": (v_frozen - 1) * grads["v"]}, state

    tx = decoupled(optax.GradientTransformationExtraArgs(lambda _: (), update), RIDGE, 0.1)
    state = tx.init(PARAMS)
    for step in range(10):
        updates, _ = tx.update(ZEROS, state, PARAMS, gain=convert(step + 1), v_frozen=1.0)
        assert_close(updates, {"u": -0.05, "v": 0})
    assert trace_count <= 3


def test_python_branch_on_extra_arg_decides_frozen_leaves():
    def update(grads, state, params=None, *, epoch=0, **_):
        return {"u": -0.1 * grads["u"], "v": (-0.1 if epoch > 2 else 0) * grads["v"]}, state

    tx = decoupled(optax.GradientTransformationExtraArgs(lambda _: (), update), RIDGE, 0.1)
    state = tx.init(PARAMS)
    for epoch, expected in [(1, 0), (2, 0), (3, -0.05), (1, 0)]:
        assert_close(tx.update(ZEROS, state, PARAMS, epoch=epoch)[0]["v"], expected)


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize(
    ("compute_weights", "is_overwritten"),
    [
        (lambda w, g, rate: (1 - 1e-5 * rate) * w - rate * g, False),
        (lambda w, g, rate: (w - rate * g) / (1 + 1e-5 * rate), False),
        (lambda w, g, rate: w * jnp.exp(-rate * jnp.tanh(g) * jnp.sign(w)), False),
        (lambda w, g, rate: jnp.clip(w - rate * jnp.sign(g), -5, 5), True),
    ],
    ids=["factor", "divisor", "multiplicative", "inactive bound"],
)
def test_difference_of_weights_is_decayed(compute_weights, is_overwritten, is_traced):
    def compute_updates(rate):
        optimizer = optax.stateless_with_tree_map(lambda g, w: compute_weights(w, g, rate) - w)
        assert bool(find_properties(optimizer).overwritten) == is_overwritten
        return decay_once(optimizer)

    updates = (jax.jit(compute_updates) if is_traced else compute_updates)(0.1)
    np.testing.assert_allclose(list(updates.values()), -0.05, atol=1e-5)


def test_rewound_leaf_is_not_frozen():
    with pytest.raises(ValueError, match="overwrites it from a stored copy"):
        decoupled(make_rewind(), RIDGE, 0.1).init(PARAMS)


def test_sam_with_zero_rate_at_probed_steps_is_not_frozen():
    def compute_rate(step):
        return jnp.where((step > 400) & (step < 4000), 0.1, 0)

    assert not find_properties(contrib.sam(sgd(compute_rate), sgd(0.01))).frozen


def test_sam_with_traced_rate_keeps_frozen_leaf():
    def check_frozen(rate):
        optimizer = contrib.sam(make_partition(sgd(rate), optax.set_to_zero()), sgd(rate))
        assert find_properties(optimizer).frozen == {"v"}

    jax.eval_shape(check_frozen, 0.1)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda rate: contrib.schedule_free(sgd(rate), rate),
        lambda rate: optax.MultiSteps(contrib.schedule_free(sgd(rate), rate), 2),
        lambda rate: contrib.sam(sgd(rate), sgd(0.01)),
        make_dual_averaging,
        lambda rate: chain(sgd(rate), optax.keep_params_nonnegative()),
        contrib.prodigy,
    ],
    ids=["schedule-free", "MultiSteps", "SAM", "dual averaging", "projection", "Prodigy"],
)
def test_overwritten_leaves_are_equal_for_traced_rate(make_optimizer):
    def check_overwritten(rate):
        assert find_properties(make_optimizer(rate)).overwritten == expected

    expected = find_properties(make_optimizer(0.1)).overwritten
    jax.eval_shape(check_overwritten, 0.1)


def test_master_weights_are_not_overwriting():
    def check_not_overwritten(rate):
        adapter = OptimizerAdapter(decoupled(adam(rate), RIDGE, rate))
        params = optax.tree.cast(PARAMS, jnp.bfloat16)
        assert not adapter.check_chain("fit", params).chain.overwritten

    jax.eval_shape(check_not_overwritten, 0.1)


def test_sparsify_ignores_unused_entries_of_rate_table():
    def train_with(last_rate):
        rates = jnp.full(21, 0.01).at[-1].set(last_rate)
        optimizer = optax.adamw(lambda step: rates[step], weight_decay=1.0)
        return train(sparsify(optimizer, 0.5, 20), WEIGHTS, 20, lambda w, _: w - WEIGHTS.T)

    assert_close(train_with(100.0), train_with(0.01))


def test_decay_follows_injected_rate_with_traced_initial_value():
    def compute_updates(initial_rate):
        optimizer = optax.apply_if_finite(inject_hyperparams(adam)(initial_rate), 2)
        tx = decoupled(optimizer, RIDGE, initial_rate)
        state = tx.init(PARAMS)
        state.inner_state.inner_state.hyperparams["learning_rate"] = 0.02
        return tx.update(ZEROS, state, PARAMS)[0]

    assert_close(jax.jit(compute_updates)(0.1), {"u": -0.01, "v": -0.01})


def test_rate_table_is_not_unit_rate():
    schedule = optax.scale_by_schedule(lambda step: jnp.array([0.5, 1.5])[step])
    tx = decoupled(chain(inject_hyperparams(sgd)(1.0), schedule), RIDGE, 1)
    state = tx.init(PARAMS)
    state.inner_state[0].hyperparams["learning_rate"] = 0.5
    assert_close(tx.update(ZEROS, state, PARAMS)[0]["u"], -0.5)
