"""Tests of `sparsify` with units, blocks, N:M and heads."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from jaxreg import sparsify
from tests.helpers import assert_identical, train
from tests.marks import mark_slow

ZERO_RATE_SGD, KEY = optax.sgd(0), jax.random.key(0)


@pytest.mark.parametrize("steps", [mark_slow(1), 20])
@pytest.mark.parametrize(
    ("structure", "kernel", "expected"),
    [
        ("units", [[1, 1.01]], [[0, 1.01]]),
        mark_slow("inputs", [[1], [1.01]], [[0], [1.01]]),
        ("2:4", [[1], [1.01], [1.02], [1.03]], [[0], [0], [1.02], [1.03]]),
        ((1, 2), [[1, 1, 1.01, 1.01]], [[0, 0, 1.01, 1.01]]),
    ],
)
def test_kept_weights_are_not_shrunk(structure, kernel, expected, steps):
    tx = sparsify(ZERO_RATE_SGD, 0.5, steps, structure=structure)
    result = train(tx, {"kernel": jnp.array(kernel)}, steps)
    assert_identical(result["kernel"], jnp.array(expected))


def make_layers(**shapes):
    rng = np.random.default_rng(0)
    return {
        name: {"kernel": jnp.asarray(rng.normal(size=shape)), "bias": jnp.zeros(shape[-1])}
        for name, shape in shapes.items()
    }


def make_mlp_params(*widths):
    return make_layers(**{f"Dense_{i}": x for i, x in enumerate(itertools.pairwise(widths))})


@pytest.mark.parametrize("per_layer", [False, mark_slow(True)])
@pytest.mark.parametrize(
    ("params", "outputs"),
    [
        (make_mlp_params(20, 64, 4), ["Dense_1"]),
        mark_slow(make_mlp_params(20, 32, 32, 32, 4), ["Dense_3"]),
        mark_slow(make_mlp_params(40, 16, 16), ["Dense_1"]),
        mark_slow(
            make_layers(trunk=(30, 16), policy=(16, 4), value=(16, 1)), ["policy", "value"]
        ),
        mark_slow(
            make_layers(Conv_0=(3, 3, 3, 8), Conv_1=(3, 3, 8, 16), Dense_0=(64, 4)), ["Dense_0"]
        ),
        mark_slow(
            make_layers(Conv_0=(3, 3, 3, 8), Conv_1=(3, 3, 8, 16), Conv_2=(1, 1, 16, 4)),
            ["Conv_2"],
        ),
    ],
)
def test_output_layers_are_not_pruned(params, outputs, per_layer):
    params = params | {name: optax.tree.scale(0.01, params[name]) for name in outputs}
    result = train(
        sparsify(ZERO_RATE_SGD, 0.5, 1, structure="units", per_layer=per_layer), params, 1
    )
    assert_identical([result[name] for name in outputs], [params[name] for name in outputs])
    counted = {name: x for name, x in result.items() if not (per_layer and name in outputs)}
    assert jaxreg.sparsity_report(counted).fraction == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    "params",
    [
        make_mlp_params(4, 64, 4),
        make_mlp_params(10, 16, 16, 16),
        make_mlp_params(10, 4),
        make_layers(a=(10, 16), b=(3, 8), both=(24, 64), head=(64, 3)),
        make_layers(a=(3, 16), with_input=(19, 64), head=(64, 3)),
        make_mlp_params(4, 8, 100),
        make_layers(trunk=(8, 16), policy=(16, 8), value=(16, 1)),
        make_layers(trunk=(8, 16), policy=(16, 16), value=(16, 1)),
    ],
)
def test_ambiguous_output_layers_raise(params):
    with pytest.raises(ValueError, match=r"must not prune a model's outputs.*where="):
        sparsify(ZERO_RATE_SGD, 0.5, 1, structure="units").init(params)


@pytest.mark.parametrize("per_layer", [mark_slow(False), True])
def test_head_is_removed_from_all_projections(per_layer):
    model, x = nn.MultiHeadDotProductAttention(8), jax.random.normal(KEY, (4, 5, 32))
    init = jax.jit(model.init)
    params = {f"layer{i}": init(jax.random.key(i), x)["params"] for i in range(2)}

    def loss_fn(params):
        return sum(jnp.mean((model.apply({"params": p}, x) - x) ** 2) for p in params.values())

    tx = sparsify(optax.adam(1e-3), 0.5, 10, structure="heads", per_layer=per_layer)
    kept = []
    for layer in train(tx, params, 10, lambda p, _: jax.grad(loss_fn)(p)).values():
        kept.append(layer["out"]["kernel"].any((1, 2)))
        for name in ("query", "key", "value"):
            assert_identical(layer[name]["kernel"].any((0, 2)), kept[-1])
    assert np.sum(kept) == 8
    assert not per_layer or kept[0].sum() == 4


@pytest.mark.parametrize("widths", [(12, 64, 8), mark_slow((8, 64, 8))])
def test_blocks_keep_weights_for_every_output(widths):
    params = make_mlp_params(*widths)
    params["Dense_1"]["kernel"] *= np.repeat([1e-3, 1], 4)
    result = train(sparsify(ZERO_RATE_SGD, 0.875, 1, structure=(4, 4)), params, 1)
    assert result["Dense_1"]["kernel"].any(0).all()
    assert jaxreg.sparsity_report(result).fraction == 0.875


@pytest.mark.slow
def test_unit_allocation_ignores_layer_scale():
    params = make_mlp_params(20, 64, 48, 4)
    params["Dense_1"] = optax.tree.scale(0.1, params["Dense_1"])
    result = train(sparsify(ZERO_RATE_SGD, 0.5, 1, structure="units"), params, 1)
    for name in ("Dense_0", "Dense_1"):
        assert 0.35 < (result[name]["kernel"] == 0).mean() < 0.65


@pytest.mark.slow
def test_pruned_units_before_batch_norm_stay_pruned():
    x, y = jax.random.normal(KEY, (64, 10)), jax.random.normal(jax.random.key(1), (64, 3))
    tx = sparsify(optax.adamw(0.02, weight_decay=0.5), 0.75, 1500, structure="units")

    def loss_fn(p):
        hidden = jax.nn.standardize(x @ p["Dense_0"]["kernel"], 0) + 0.1
        return jnp.mean((jax.nn.relu(hidden) @ p["Dense_1"]["kernel"] - y) ** 2)

    def run_step(carry, _):
        updates, state = tx.update(jax.grad(loss_fn)(carry[0]), carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), (params["Dense_0"]["kernel"] != 0).any(0)

    initial = make_mlp_params(10, 64, 3)
    is_live = jax.lax.scan(run_step, (initial, tx.init(initial)), length=1500)[1][300:]
    assert is_live[-1].any() and (is_live == is_live[-1]).all()
