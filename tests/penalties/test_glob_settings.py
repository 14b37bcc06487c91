"""Tests settings that are dicts from path globs to values."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxreg
from jaxreg import L1, L2
from tests.helpers import assert_close, train

ONES = np.ones((2, 2), np.float32)
PARAMS = {
    "embed": {"embedding": ONES},
    "body": {"kernel": ONES, "bias": ONES[0]},
    "head": {"kernel": ONES, "bias": ONES[0]},
}
GLOBS = {"*/embedding": 0.0, "*": 0.1}
TREE = {"embed": 0.0, "body": 0.1, "head": 0.1}


def compute_strengths(penalty, params=PARAMS):
    """Return the strength of an L2 on each leaf, which is its gradient at 1."""
    return [float(x.ravel()[0]) for x in jax.tree.leaves(jax.grad(penalty)(params))]


def compute_loss(params):
    return sum(jnp.sum((x - 2) ** 2) / 2 for x in jax.tree.leaves(params))


@pytest.mark.parametrize(
    ("strength", "expected"),
    [
        ({"*/embedding": 0, "*": 1}, (1, 0, 1)),
        ({"*": 1}, (1, 1, 1)),
        ({"head": 2, "*": 1}, (1, 1, 2)),
        ({"head/kernel": 3, "head/*": 2, "*": 1}, (1, 1, 3)),
        ({"head/*": 3, "*/kernel": 2, "*": 1}, (2, 1, 3)),
        ({"embed/embedding": 3, "embed": 2, "*": 1}, (1, 3, 1)),
        ({"[bh]*": {"kernel": 2}, "embed": {"*": 3}}, (2, 3, 2)),
        ({"body": 1, "head": 1, "embed": 1, "h??d/kernel": 2}, (1, 1, 2)),
        ({"body/kernel": 1, "embed/embedding": 2, "head/kernel": 3}, (1, 2, 3)),
        ({"*/bias": 0, "*": 1}, (1, 1, 1)),
    ],
    ids=str,
)
def test_narrowest_key_applies_in_any_order(strength, expected):
    body, embed, head = expected
    for items in itertools.permutations(strength.items()):
        assert compute_strengths(L2(dict(items))) == [0, body, embed, 0, head]
    restored = pickle.loads(pickle.dumps(jax.tree.map(lambda x: x, L2(strength))))
    assert jaxreg.explain(PARAMS, restored).value == 2 * sum(expected)


def test_default_yields_to_glob_with_equal_matches():
    assert compute_strengths(L2({"*/kernel": 2, "*": 1}), {"a": {"kernel": ONES}}) == [2]


def test_where_selects_biases():
    penalty = L2({"*/bias": 2, "*": 1}, where=jaxreg.weights | "*/bias")
    assert compute_strengths(penalty) == [2, 1, 1, 2, 1]


@pytest.mark.parametrize("key", ["*", "w*", "w?", "w[1]", "w1/kernel", "[ab]"])
def test_parameter_key_with_glob_characters_is_literal(key):
    params = {key: ONES, "w1": {"kernel": ONES}}
    gradient = jax.grad(L2({key: 2, "w1": 3, "unused[0]": 4}))(params)
    assert_close(gradient, {key: 2 * ONES, "w1": {"kernel": 3 * ONES}})


@pytest.mark.parametrize(
    ("strength", "message"),
    [
        ({"*/embeding": 0, "*": 1}, r"key '\*/embeding' of L2 strength matches no leaf"),
        ({"haed": 0, "*": 1}, "key 'haed' of L2 strength matches no leaf"),
        ({**TREE, "*/embeding": 0}, r"key '\*/embeding'"),
        ({"*/kernel": 1}, "no key that matches the selected leaf 'embed/embedding'"),
        (
            {"[eh]*": 1, "*/kernel": 2, "*": 3},
            r"keys '\*/kernel' and '\[eh\]\*' of L2 strength conflict for 'head/kernel'",
        ),
        ({"embed/*": 1, "*/embedding": 2, "*": 3}, "conflict for 'embed/embedding'"),
        ({"*/bias": 1, "*": 1}, r"where=jaxreg.weights \| '\*/bias'"),
        ({"*/embedding": None, "*": 1}, "None for the selected leaf 'embed/embedding'"),
    ],
)
@pytest.mark.parametrize(
    "apply_penalty",
    [
        lambda penalty: penalty(PARAMS),
        lambda penalty: penalty.prox(PARAMS, 1.0),
        lambda penalty: jaxreg.explain(PARAMS, penalty),
        lambda penalty: train(jaxreg.decoupled(optax.sgd(0.1), penalty, 0.1), PARAMS, 1),
    ],
)
def test_invalid_keys_raise(strength, message, apply_penalty):
    with pytest.raises(ValueError, match=message):
        apply_penalty(L2(strength))


@pytest.mark.parametrize(
    "strength", [{"[eh]*": 1, "*/kernel": 2}, {"head/*": 1, "h*": 1, "*d/*l": 2, "*": 1}]
)
def test_path_of_leaf_resolves_conflict(strength):
    assert compute_strengths(L2(strength | {"head/kernel": 5}))[-1] == 5


def test_allow_empty_accepts_unmatched_key():
    assert L2({"decoder/*": 5, "*": 1}, allow_empty=True)(PARAMS) == 6


def test_traced_nonzero_strength_of_unselected_leaves_gives_nan():
    values = jax.vmap(lambda s: L2({"*/bias": s, "*": 1})(PARAMS))(jnp.array([0.0, 1.0]))
    np.testing.assert_array_equal(values, [6, np.nan])


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        ("*/bais", ValueError, "matches no leaf"),
        ("*/bias", ValueError, "only leaves that are not weights"),
    ],
)
def test_minimize_rejects_key_without_effect(key, error, message):
    with pytest.raises(error, match=message):
        jaxreg.minimize(compute_loss, PARAMS, L2({key: 1, "*": 1}))


CONSUMERS = {
    "objective": lambda p: jax.grad(jaxreg.objective(compute_loss, p))(PARAMS),
    "prox": lambda p: p.prox(PARAMS, 1.0),
    "decoupled": lambda p: train(jaxreg.decoupled(optax.adam(0.1), p, 0.1), PARAMS, 3),
    "proximal": lambda p: train(jaxreg.proximal(optax.sgd(0.1), p), PARAMS, 3),
    "penalize": lambda p: train(optax.chain(jaxreg.penalize(p), optax.sgd(0.1)), PARAMS, 3),
    "minimize": lambda p: jaxreg.minimize(compute_loss, PARAMS, p).params,
}


@pytest.mark.parametrize("consume", CONSUMERS.values(), ids=CONSUMERS)
def test_globs_match_equivalent_tree(consume):
    expected = consume(L1(TREE))
    assert_close(consume(L1(GLOBS)), expected)
    traced = jax.jit(lambda s: consume(L1({"*/embedding": 0.0, "*/bias": 0.0, "*": s})))(0.1)
    assert_close(traced, expected)


@pytest.mark.parametrize(
    "make_penalty",
    [
        lambda expand: L2(1.0, center=expand(ONES, 3.0)),
        lambda expand: L2.from_lambda(expand(1.0, 2.0), 4),
        lambda expand: L1(expand(lambda step: step / 4, 0.25)).at(2),
        lambda expand: L1(lambda step: expand(step / 4, 0.25)).at(2),
        lambda expand: jaxreg.MCP(0.5, expand(3.0, 9.0)),
        lambda expand: jaxreg.Box(expand(2.0, -1.0), expand(3.0, 0.5)),
        lambda expand: jaxreg.MaxNorm(expand(0.5, 1.0)),
        lambda expand: jaxreg.GroupLasso(0.1, group_weights=expand(np.arange(2.0), 1.0)),
        lambda expand: jaxreg.GroupLasso(0.1, group_ids=expand(np.tri(2, dtype=int), [[0, 1]])),
    ],
)
def test_other_settings_accept_globs(make_penalty):
    actual = make_penalty(lambda embed, rest: {"*/embedding": embed, "*": rest})
    expected = make_penalty(lambda embed, rest: {"embed": embed, "body": rest, "head": rest})
    assert_close(actual.prox(PARAMS, 1.0), expected.prox(PARAMS, 1.0))


def test_box_rejects_empty_interval_across_keys():
    with pytest.raises(ValueError, match="lo is larger for 'head/kernel'"):
        jaxreg.explain(PARAMS, jaxreg.Box({"*": 0}, {"head/*": -1, "*": 1}))


def test_globs_in_partition_that_hides_their_matches():
    tx = jaxreg.decoupled(optax.sgd(1.0), L2({"*/embedding": 0.5, "*": 0.25}), 1.0)
    labels = jax.tree.map(str, jaxreg.mask(PARAMS, "embed/*"))
    partitioned = optax.partition({"True": tx, "False": tx}, labels)
    assert_close(train(partitioned, PARAMS, 1), train(tx, PARAMS, 1))


def test_globs_match_nnx_paths():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Embed(5, 3, rngs=rngs), nnx.Linear(3, 2, rngs=rngs))
    expected = 0.05 * np.sum(model.layers[1].kernel[...] ** 2)
    assert_close(L2(GLOBS)(nnx.state(model, nnx.Param)), expected)
    assert_close(L2(GLOBS)(model), expected)


def test_explain_names_applied_key():
    notes = {row.path: row.note for row in jaxreg.explain(PARAMS, L2(GLOBS)).rows}
    assert notes["embed/embedding"] == "strength from '*/embedding'"
    assert notes["head/kernel"] == "strength from '*'"
    assert notes["head/bias"] == "left out: a bias"
