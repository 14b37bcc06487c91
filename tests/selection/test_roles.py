"""Tests the roles of leaves whose names or shapes are misleading."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import unflatten_dict

import jaxreg
from jaxreg.selection import select_leaves


def get_weight_paths(params):
    return {x.path.replace("/", ".") for x in select_leaves(params, allow_empty=True)}


def assert_weights(weights, others):
    flat = {name: np.ones(shape) for name, shape in (weights | others).items()}
    assert (
        get_weight_paths(flat)
        == get_weight_paths(unflatten_dict(flat, sep="."))
        == set(weights)
    )


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("A_log", (2, 2)),
        ("cls_token", (1, 1, 2)),
        ("mask_token", (1, 2)),
        ("register_tokens", (1, 4, 2)),
        ("pos_embed", (1, 5, 2)),
        ("posembed_input.pos_embedding", (1, 5, 2)),
        ("positional_embedding", (5, 2)),
        ("attn.rel_pos_h", (5, 2)),
        ("grn.weight", (1, 1, 1, 2)),
        ("relative_attention_bias.weight", (4, 2)),
        ("relpos_bias.rel_embedding", (4, 2)),
        ("attn.causal_mask", (4, 4)),
        ("attn.mask", (1, 4, 4)),
        ("rope.cos_cached", (4, 2)),
        ("conv.weight_g", (1, 1, 2)),
        ("conv.parametrizations.weight.original0", (2, 1, 1)),
        ("snake.alpha", (1, 2, 1)),
        ("fc.weight_scale", (4, 2)),
        ("in_proj_bias", (3, 2)),
        ("ln_weight", (3, 2)),
    ],
)
def test_non_weight_name_is_excluded(name, shape):
    assert_weights({"head.kernel": (2, 2)}, {name: shape})


@pytest.mark.parametrize(
    "name",
    [
        *("W_mean", "W_var", "W_offset", "W_mask", "mean_head", "scale_kernel"),
        *("lora.b", "b_proj", "offset_conv_weight", "conv_bn.w", "post_norm_proj.weight"),
        *("wpe.weight", "pos_embed.embedding", "embed_tokens", "tokens", "to_bias.weight"),
    ],
)
def test_weight_name_is_selected(name):
    assert_weights({name: (2, 2), "W": (2, 2)}, {})


@pytest.mark.parametrize(
    ("weights", "others"),
    [
        ({"a": (4, 2), "b": (2, 4)}, {}),
        ({"w_proj": (3, 2, 2)}, {"b_proj": (3, 2)}),
        ({"w": (3, 2, 2)}, {"a": (3, 2), "b": (3, 2), "ln.scale": (3, 2)}),
        ({"conv.weight": (3, 2, 2, 5)}, {"conv_norm.weight": (3, 2)}),
        ({}, {"fc_norm.weight": (3, 2), "fc_norm.bias": (3, 2)}),
        ({"ada_ln.weight": (3, 2)}, {"ada_ln.bias": (3,)}),
        ({"conv.weight": (4, 4, 3, 3), "A": (4, 2)}, {"conv.bias": (4, 1, 1)}),
    ],
)
def test_siblings_distinguish_stacked_vector_from_matrix(weights, others):
    assert_weights(weights, others)


def test_weight_in_class_ending_in_norm():
    class LinearNorm(eqx.Module):
        weight: jax.Array
        gain: jax.Array

    assert get_weight_paths(LinearNorm(np.ones((2, 2)), np.ones(2))) == {"weight"}


@pytest.mark.parametrize(
    ("weight", "bias"),
    [
        ((3, 3, 2, 4), (1, 1, 1, 4)),
        ((4, 2, 3, 3), (1, 4, 1, 1)),
        ((4, 2), (4, 1)),
        ((4, 4), (4, 1)),
        ((2, 4), (1, 4)),
        ((3, 2, 4), (3, 4)),
    ],
)
def test_second_of_unnamed_pair_is_bias(weight, bias):
    pair = np.ones(weight), np.ones(bias)
    assert jaxreg.mask([pair], jaxreg.biases) == [(False, True)]
    assert get_weight_paths(pair) == {"0"}


@pytest.mark.parametrize(
    "shapes",
    [[(2, 4), (4, 1)], [(4, 4), (4, 1)], [(4, 2), (1, 4)], [(3, 3, 2, 4), (1, 1, 4, 1)]],
)
def test_single_output_last_layer_is_weight(shapes):
    assert get_weight_paths(list(map(np.ones, shapes))) == {"0", "1"}


def find_penalized_in_partition(params, labels, penalty):
    tx = optax.partition({"in": jaxreg.penalize(penalty), "out": optax.identity()}, labels)
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    return {name for name, update in updates.items() if np.any(update)}


def test_vector_role_unchanged_inside_partition():
    params = {"kernel": np.ones((2, 2)), "slope": np.ones(2), "coef": np.ones(2)}
    labels = {"kernel": "out", "slope": "in", "coef": "in"}
    assert find_penalized_in_partition(params, labels, jaxreg.L2(1.0)) == {"coef"}
    params, labels = {"beta": np.ones(2), "b": np.ones(())}, {"beta": "in", "b": "out"}
    assert find_penalized_in_partition(params, labels, jaxreg.L2(1.0)) == {"beta"}


def test_ambiguous_role_inside_partition_raises():
    params, labels = {"A": np.ones((2, 2)), "slope": np.ones(2)}, {"A": "out", "slope": "in"}
    with pytest.raises(ValueError, match=r"whether 'slope' is a weight.*where="):
        find_penalized_in_partition(params, labels, jaxreg.L2(1.0))
    assert find_penalized_in_partition(params, labels, jaxreg.L2(1.0, where="slope")) == {
        "slope"
    }
    whole = jaxreg.L2(1.0, where=jaxreg.mask(params, jaxreg.weights), allow_empty=True)
    assert not find_penalized_in_partition(params, labels, whole)


def test_matrices_named_after_outputs_and_column_biases():
    names = "to_token hidden_to_token norm_head.weight post_norm_mlp.weight mean_layer Wxh"
    matrices = dict.fromkeys(names.split(), np.ones((4, 9)))
    mask = jaxreg.mask(matrices | {"bh": np.ones((4, 1)), "by": np.ones((4, 1))})
    assert {name for name in mask if mask[name]} == set(matrices)
