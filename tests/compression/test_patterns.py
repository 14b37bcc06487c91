"""Tests that each `structure=` selects the same pattern of zeros in `prune` and `sparsify`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from jaxreg.compression.pruning._patterns import parse_structure
from tests.compression.models import get_model, sample_correlated, sample_normal
from tests.helpers import train
from tests.marks import mark_slow

X = sample_correlated(64, 8)
PARAMS = {"w1": sample_normal(8, 16) / 3, "w2": sample_normal(16, 4) / 4}


def apply_mlp(params, x):
    return jnp.tanh(x @ params["w1"]) @ params["w2"]


def run_prune(structure, apply_fn=apply_mlp, params=PARAMS, x=X, where="w1", target=0.5):
    options = {"structure": structure, "where": where, "per_layer": True}
    return jaxreg.prune(apply_fn, params, [x], target, **options)


def run_sparsify(structure, apply_fn=apply_mlp, params=PARAMS, x=X, where="w1", target=0.5):
    options = {"structure": structure, "where": where, "per_layer": True}
    layout = jaxreg.find_units(apply_fn, params, x)
    return train(jaxreg.sparsify(optax.sgd(0), target, 1, layout=layout, **options), params, 1)


both_methods = pytest.mark.parametrize("method", [run_prune, run_sparsify])


@both_methods
@pytest.mark.parametrize(
    ("structure", "tile_shape", "expected_counts"),
    [
        mark_slow(None, (1, 1), {0, 1}),
        ("2:4", (4, 1), {2}),
        ((2, 4), (2, 4), {0, 8}),
        mark_slow([2, 4], (2, 4), {0, 8}),
        ("units", (8, 1), {0, 8}),
        mark_slow("channels", (8, 1), {0, 8}),
        ("traced", (8, 1), {0, 8}),
    ],
)
def test_zeros_follow_pattern(method, structure, tile_shape, expected_counts):
    structure = jaxreg.find_units(apply_mlp, PARAMS, X) if structure == "traced" else structure
    is_zero, (height, width) = np.asarray(method(structure)["w1"]) == 0, tile_shape
    counts = is_zero.reshape(8 // height, height, 16 // width, width).sum((1, 3))
    assert set(counts.ravel()) == expected_counts
    assert is_zero.mean() == 0.5


@pytest.mark.slow
@both_methods
def test_n_of_m_follows_inputs_of_transposed_kernel(method):
    result = method("2:4", lambda p, x: x @ p["w1"].T, {"w1": PARAMS["w1"].T})
    assert (np.count_nonzero(result["w1"].reshape(-1, 4), axis=1) == 2).all()


@pytest.mark.slow
@both_methods
def test_heads_are_removed_from_all_projections(method):
    result = method("heads", *get_model("attention"), where="*Attention*/kernel")
    layer = result["params"]["MultiHeadDotProductAttention_0"]
    is_live = layer["out"]["kernel"].any((1, 2))
    assert is_live.sum() == 2
    for name in ("query", "key", "value"):
        assert (layer[name]["kernel"].any((0, 2)) == is_live).all()


@both_methods
@pytest.mark.parametrize(
    ("structure", "target", "message"),
    [
        *((x, 0.5, "structure must be") for x in ("4:2", "2:64", "rows", (4,), (0, 4), 4)),
        ("2:4", 0.3, "means target=0.5"),
        ("3:6", 0.5, "does not divide 'w1'"),
        ((3, 4), 0.5, "does not divide 'w1'"),
        ("heads", 0.5, "no .*heads"),
    ],
)
def test_invalid_structure_raises(method, structure, target, message):
    with pytest.raises(ValueError, match=message):
        method(structure, target=target)


def test_inputs_are_supported_only_by_sparsify():
    assert sorted(np.count_nonzero(run_sparsify("inputs")["w1"], axis=1)) == [0] * 4 + [16] * 4
    with pytest.raises(ValueError, match="Pass structure='units'"):
        run_prune("inputs")


def test_prune_rejects_inputs_before_tracing():
    with pytest.raises(ValueError, match="Pass structure='units'"):
        run_prune("inputs", lambda params, x: pytest.fail("apply_fn was traced"))


@pytest.mark.parametrize(
    ("structure", "expected"),
    [
        (None, "None"),
        ("2:4", "NOfM(kept=2, run=4)"),
        ([2, 4], "(2, 4)"),
        *((name, name) for name in ("units", "channels", "inputs", "heads")),
    ],
)
def test_checkpoint_text_matches_released_versions(structure, expected):
    assert parse_structure(structure).get_identity_string() == expected


def test_checkpoint_text_of_traced_units_is_digest_of_sets():
    units = jaxreg.find_units(apply_mlp, PARAMS, X)
    assert parse_structure(units).get_identity_string() == "5fb24b1ac777e96f"


@pytest.mark.parametrize("structure", ["units", "channels"])
def test_sparsify_rejects_named_units_in_attention_by_default(structure):
    attention = nn.SelfAttention(2, qkv_features=8).init(jax.random.key(0), jnp.ones((3, 6)))
    params = {"attention": attention["params"], "head": {"kernel": jnp.ones((6, 3))}}
    with pytest.raises(ValueError, match=r"attention kernel .* only whole heads"):
        jaxreg.sparsify(optax.sgd(0.1), 0.5, 10, structure=structure).init(params)
    jaxreg.sparsify(optax.sgd(0.1), 0.5, 10, structure=structure, where="*y/kernel").init(
        params
    )
