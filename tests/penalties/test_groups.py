"""Tests how `GroupLasso` partitions the entries of a leaf into groups."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from jaxreg import GroupLasso
from tests.helpers import assert_close

KEY = jax.random.key(0)


def make_linen_init(module, *shape):
    return lambda: module.init(KEY, jnp.ones(shape))


def make_stacked_init(build):
    return lambda: jax.tree.map(lambda x: jnp.stack([x, x]), build())


def make_named_init(name, build):
    return lambda: {name: build()["params"]}


ATTENTION = make_linen_init(nn.SelfAttention(2, qkv_features=6), 1, 4, 5)
MODELS = {
    "dense": (make_linen_init(nn.Dense(3), 5), 3, 5),
    "conv": (make_linen_init(nn.Conv(3, (3, 3)), 1, 4, 4, 5), 3, 5),
    "conv1d": (make_named_init("Conv_0", make_linen_init(nn.Conv(3, (2,)), 1, 4, 5)), 3, 5),
    "stacked dense": (make_stacked_init(make_linen_init(nn.Dense(3), 5)), 6, 10),
    "embedding": (lambda: nn.Embed(5, 3).init(KEY, jnp.zeros(1, int)), 3, 5),
    "transposed": (
        make_named_init(
            "ConvTranspose_0",
            make_linen_init(nn.ConvTranspose(3, (2,), transpose_kernel=True), 1, 4, 5),
        ),
        3,
        5,
    ),
    "attention": (ATTENTION, 3 * 6 + 5, 3 * 5 + 6),
    "stacked attention": (make_stacked_init(ATTENTION), 46, 42),
    "haiku": (lambda: {"mlp/~/linear_0": {"w": np.ones((5, 3)), "b": np.ones(3)}}, 3, 5),
    "equinox dense": (lambda: eqx.nn.Linear(5, 3, key=KEY), 3, 5),
    "equinox conv": (lambda: eqx.nn.Conv2d(5, 3, 2, key=KEY), 3, 5),
    "equinox stacked": (make_stacked_init(lambda: eqx.nn.Linear(5, 3, key=KEY)), 6, 10),
    "equinox embedding": (lambda: eqx.nn.Embedding(5, 3, key=KEY), 3, 5),
}


def count_groups(params, groups, **options):
    """Count the groups by the gradient at all ones, whose square sums to 1 in each group."""
    ones = jax.tree.map(lambda x: np.ones(x.shape, np.float32), params)
    gradient = jax.jit(jax.grad(GroupLasso(1, groups, group_weights=None, **options)))(ones)
    return round(sum(float(np.square(x).sum()) for x in jax.tree.leaves(gradient)))


@pytest.mark.parametrize(("build", "outputs", "inputs"), MODELS.values(), ids=MODELS)
def test_group_counts_of_real_layers(build, outputs, inputs):
    params = jax.eval_shape(build)
    assert count_groups(params, "outputs") == outputs
    assert count_groups(params, "inputs") == inputs


def test_head_groups():
    params = jax.eval_shape(ATTENTION)
    assert count_groups(params, "heads") == 4 * 2
    ones = jax.tree.map(lambda x: jnp.ones(x.shape), params)
    notes = {row.path: row.note for row in jaxreg.explain(ones, GroupLasso(1, "heads")).rows}
    assert notes["params/value/kernel"] == "2 groups, each over axes (0, 2)"
    assert notes["params/out/kernel"] == "2 groups, each over axes (1, 2)"


@pytest.mark.parametrize(
    "params",
    [
        np.ones((3, 5)),
        {"weight": np.ones((3, 5))},
        {"kernel": np.ones((3, 2, 5))},
        {"deconv": {"kernel": np.ones((3, 2, 5))}},
    ],
)
def test_ambiguous_layout_raises(params):
    with pytest.raises(ValueError, match=r"Cannot infer the input and output axes.*layout="):
        GroupLasso(1)(params)
    assert count_groups(params, "outputs", layout="out_in") == 3
    assert count_groups(params, "outputs", layout="in_out") == 5


def test_group_ids_and_group_weights(strict):
    w = np.array([3.0, 1.0, 4.0])
    assert_close(GroupLasso(2, group_ids=["b", "a", "b"])(w), 2 * (1 + 5 * np.sqrt(2)))
    assert_close(GroupLasso(1, group_ids=[7, 0, 7], group_weights=[10, 1])(w), 15)
    params = {"w": np.stack([w, w])}
    by_column = GroupLasso(1, group_ids={"w": np.array([[0, 1, 2]])})
    assert_close(by_column.prox(params, 2.0), GroupLasso(1, axis=0).prox(params, 2.0))
    assert_close(GroupLasso(1, axis=0, group_weights=[1, 0, 0])(params), 3 * np.sqrt(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": "rows"}, "groups must be"),
        ({"groups": "inputs", "axis": 0}, "only one of"),
        ({"groups": "heads"}, "'w'.*no axis of attention heads"),
        ({"axis": 2}, "axis for 'w'"),
        ({"group_ids": [0, 1]}, r"group_ids has shape \(2,\) for 'w'"),
        ({"group_weights": [1, 2]}, "group_weights has shape.*3 groups"),
        ({"group_weights": "size"}, "group_weights must be"),
        ({"strength": np.ones((2, 3))}, "same within a group"),
    ],
)
def test_invalid_group_options_raise(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        GroupLasso(**{"strength": 1} | options)({"w": np.ones((2, 3))})
