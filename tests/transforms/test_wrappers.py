"""`decoupled`, and the properties of an inner optimizer that every wrapper preserves."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import MultiSteps, adam, chain, contrib, sgd

import jaxreg
from jaxreg import L1, L2, decoupled, keep_zeros, proximal, sparsify
from tests.helpers import apply_step, assert_close, assert_identical, train

RIDGE, ONE = L2(0.1), jnp.ones(1)
INITIAL_PARAMS = dict(
    zip("uv", np.random.default_rng(0).normal(size=(2, 8, 8)).astype("f"), strict=True)
)


def sample_gradient(params, step):
    """Return noise for `step` < 30 from NumPy, since JAX's generator is slow to compile."""
    rng = np.random.default_rng(1)
    return jax.tree.map(
        lambda w: jnp.asarray(rng.normal(size=(30, *w.shape)).astype(w.dtype))[step], params
    )


def test_decoupled_adam_matches_adamw():
    rate, params = (
        optax.warmup_cosine_decay_schedule(0, 0.1, 5, 30),
        INITIAL_PARAMS | {"b": ONE},
    )
    reference = optax.adamw(rate, weight_decay=0.1, mask=jaxreg.weights)
    tx = decoupled(adam(rate), RIDGE, rate)
    assert_close(
        train(tx, params, 30, sample_gradient), train(reference, params, 30, sample_gradient)
    )


@pytest.mark.parametrize(
    ("optimizer", "steps"),
    [
        (adam(0.1), 1),
        (sgd(0.0), 1),
        (chain(optax.scale_by_adam(), optax.scale_by_learning_rate(0.1)), 1),
        (optax.inject_hyperparams(sgd)(0.1), 1),
        (MultiSteps(sgd(0.1), 4), 4),
        (MultiSteps(sgd(0.1), 4), 7),
    ],
)
def test_decay_applies_once_per_step(optimizer, steps):
    assert_close(train(decoupled(optimizer, RIDGE, 0.1), ONE, steps), 0.99)


@pytest.mark.parametrize(
    "wrap", [lambda tx: MultiSteps(tx, 3), lambda tx: optax.apply_if_finite(tx, 9)]
)
def test_schedule_counts_applied_steps_in_both_nestings(wrap):
    def compute_gradient(params, step):
        is_nan = (step == 4) & (not isinstance(wrap(sgd(1)), MultiSteps))
        return optax.tree.scale(jnp.where(is_nan, jnp.nan, 1), sample_gradient(params, step))

    rate = optax.linear_schedule(0.3, 0, 8)
    inside, outside = (
        decoupled(wrap(adam(rate)), RIDGE, rate),
        decoupled(adam(rate), RIDGE, rate),
    )
    assert_close(
        train(inside, INITIAL_PARAMS, 12, compute_gradient),
        train(wrap(outside), INITIAL_PARAMS, 12, compute_gradient),
    )


def test_decay_follows_reduce_on_plateau():
    plateau = contrib.reduce_on_plateau(0.5, patience=1)
    results = []
    for tx in (
        decoupled(chain(adam(0.1), plateau), RIDGE, 0.1),
        chain(optax.adamw(0.1, weight_decay=0.1), plateau),
    ):
        w, state = ONE, tx.init(ONE)
        for _ in range(4):
            updates, state = tx.update(0 * w, state, w, value=1.0)
            w += updates
        results.append(w)
    assert_close(*results)
    assert results[0] > 0.98


def test_cautious_decay_never_opposes_step():
    tx, w = decoupled(sgd(0.1), L2(1.0), 0.1, cautious=True), jnp.array([1.0, 1.0, -1.0])
    assert_close(
        apply_step(tx, w, tx.init(w), jnp.array([1.0, -1.0, -1.0]))[0], np.r_[0.8, 1.1, -0.8]
    )


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (sparsify(sgd(0.1), 0.5, 10), r"undo the decay.*sparsify\(jaxreg.decoupled"),
        (contrib.schedule_free_sgd(0.1), "undo the decay"),
        (proximal(sgd(0.1), jaxreg.Box(1, 2)), "break its constraint"),
        (chain(sgd(0.1), optax.apply_every(2)), "cannot follow the steps"),
        (optax.masked(MultiSteps(sgd(0.1), 2), True), "cannot follow the steps"),
        (optax.lookahead(sgd(0.1), 2, 0.5), r"Write optax.lookahead\(jaxreg.decoupled"),
        (optax.lbfgs(), "L-BFGS"),
    ],
)
def test_decoupled_rejects_incompatible_optimizer(optimizer, message):
    with pytest.raises(ValueError, match=message):
        decoupled(optimizer, RIDGE, 0.1).init(ONE)


def apply_soft_threshold(params, t):
    return jax.tree.map(lambda w: w - jnp.clip(w, -t, t), params)


WRAPPERS = {
    "decoupled": lambda tx: decoupled(
        tx, L2(1.0, center=optax.tree.ones_like(INITIAL_PARAMS)), 0.1
    ),
    "proximal": lambda tx: proximal(tx, L1(0.1) + L2(1.0, center=1.0)),
    "constraint": lambda tx: proximal(tx, jaxreg.Box(0.5, 1)),
    "multi-leaf prox": lambda tx: proximal(
        tx, jaxreg.Custom(optax.tree.norm, 1, apply_soft_threshold)
    ),
    "sparsify": lambda tx: sparsify(tx, 0.125, 10),
}
parametrize_wrappers = pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(
            wrap, id=name, marks=() if name in ("decoupled", "proximal") else pytest.mark.slow
        )
        for name, wrap in WRAPPERS.items()
    ],
)
FREEZE_V = optax.freeze({"u": False, "v": True})
FREEZING_OPTIMIZERS = [
    optax.partition({"u": adam(0.1), "v": optax.set_to_zero()}, {"u": "u", "v": "v"}),
    optax.partition({"u": adam(0.1), "v": sgd(0.0)}, {"u": "u", "v": "v"}),
    chain(FREEZE_V, optax.clip_by_global_norm(1), adam(0.1)),
    MultiSteps(chain(adam(0.1), FREEZE_V), 2),
]


@pytest.mark.parametrize(
    ("wrap", "optimizer"),
    [
        pytest.param(
            wrap,
            optimizer,
            id=f"{name}-{j}",
            marks=() if i % len(FREEZING_OPTIMIZERS) == j else pytest.mark.slow,
        )
        for i, (name, wrap) in enumerate(WRAPPERS.items())
        for j, optimizer in enumerate(FREEZING_OPTIMIZERS)
    ],
)
def test_frozen_leaf_is_unchanged(wrap, optimizer):
    result = train(wrap(optimizer), INITIAL_PARAMS, 10, sample_gradient)
    assert_identical(result["v"], INITIAL_PARAMS["v"])
    assert (result["u"] != INITIAL_PARAMS["u"]).all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_sparsify_counts_only_trained_leaves(dtype):
    params = optax.tree.cast(jax.tree.map(jnp.asarray, INITIAL_PARAMS), dtype)
    result = train(sparsify(FREEZING_OPTIMIZERS[0], 0.5, 10), params, 10, sample_gradient)
    assert_identical(result["v"], params["v"])
    assert jnp.sum(result["u"] == 0) == 32
    with pytest.raises(ValueError, match=r"nothing to prune.*sgd\(0\)"):
        sparsify(optax.set_to_zero(), 0.5, 10).init(params)


@parametrize_wrappers
def test_held_zeros_are_preserved(wrap):
    sparse = jax.tree.map(lambda w: np.where(w < 0, 0, w), INITIAL_PARAMS)
    result = train(wrap(keep_zeros(adam(0.1))), sparse, 10, sample_gradient)
    for name, w in sparse.items():
        assert not result[name][w == 0].any()
        assert (result[name][w != 0] != w[w != 0]).all()


def make_quadratic_gradient(*target):
    return lambda w, _: w - jnp.array(target)


def test_decoupled_preserves_proximal_zeros():
    tx = decoupled(proximal(sgd(0.1), L1(1.0)), L2(1.0), 0.1)
    result = train(tx, jnp.ones(2), 200, make_quadratic_gradient(3, 0.4))
    assert_close(result, np.r_[1, 0], atol=0)


@pytest.mark.parametrize(
    "penalty", [L1(1.0), jaxreg.GroupLasso(1.0, axis=())], ids=["entries", "groups"]
)
def test_lookahead_releases_zero_weights(penalty):
    tx = optax.lookahead(proximal(sgd(0.2), penalty), 5, 0.5)
    params, compute_gradient = (
        optax.LookaheadParams.init_synced(jnp.ones(3)),
        make_quadratic_gradient(3, 0.4, -2),
    )
    result = train(tx, params, 303, lambda both, step: compute_gradient(both.fast, step))
    assert_close(result.fast, np.r_[2, 0, -1], atol=0, rtol=1e-3)


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        (lambda tx: proximal(tx, L1(1.0)), [0, 2]),
        (lambda tx: proximal(tx, jaxreg.GroupLasso(1.0, axis=())), [0, 2]),
        (lambda tx: proximal(tx, jaxreg.Box(0.75, 5)), [0.75, 3]),
        (lambda tx: sparsify(tx, 0.5, 1000), [0, 3]),
    ],
)
def test_schedule_free_eval_params_keep_zeros_and_bounds(wrap, expected):
    tx, w = wrap(contrib.schedule_free(sgd(0.1), 0.1)), jnp.array([1.0, 2.0])
    w, state = jax.lax.fori_loop(
        0,
        1000,
        lambda _, run: apply_step(tx, *run, make_quadratic_gradient(0.5, 3)(run[0], 0)),
        (w, tx.init(w)),
    )
    evaluated = contrib.schedule_free_eval_params(state.inner_state, w)
    assert_close(evaluated[0], expected[0], atol=0)
    assert_close(evaluated[1], expected[1], rtol=0.02)


@parametrize_wrappers
def test_traced_inner_rate_matches_concrete(wrap):
    def train_at_rate(rate):
        return train(
            wrap(chain(jaxreg.penalize(L2(rate)), sgd(rate))),
            INITIAL_PARAMS,
            3,
            sample_gradient,
        )

    assert_close(jax.jit(train_at_rate)(0.125), train_at_rate(0.125), atol=1e-5)


def test_leaf_with_only_sam_perturbation_is_frozen():
    tx = sparsify(contrib.sam(FREEZING_OPTIMIZERS[0], sgd(0.01)), 0.5, 10)
    result = train(tx, INITIAL_PARAMS, 10, sample_gradient)
    assert_close(result["v"], INITIAL_PARAMS["v"])
    assert jnp.sum(result["u"] == 0) == 32


def test_constraint_must_follow_sparsify():
    box, inner = jaxreg.Box(-1.5, 1.5), sparsify(sgd(0.1), 0.5, 300)
    for tx in (proximal(inner, box), sparsify(proximal(sgd(0.1), box), 0.5, 300)):
        with pytest.raises(ValueError, match=r"chain\(jaxreg.sparsify\(...\), jaxreg.shrink"):
            tx.init(jnp.ones(4))
    tx = chain(inner, jaxreg.shrink(box, 1))
    assert_close(
        train(tx, jnp.ones(4), 300, make_quadratic_gradient(3, 0.4, -2, 0.1)),
        np.r_[1.5, 0, -1.5, 0],
    )
