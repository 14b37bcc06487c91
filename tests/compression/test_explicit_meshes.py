"""`sparsify` and `prune` give the same result under Explicit mesh axes as on one device."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxreg
from tests.compression.models import sample_correlated, sample_normal
from tests.helpers import assert_close, make_cpu_mesh, train
from tests.marks import mark_slow

MESH = make_cpu_mesh((4,), ("d",), (AxisType.Explicit,))
X = sample_correlated(64, 8)
PARAMS = {
    "hidden": {"kernel": sample_normal(8, 16) / 3, "bias": sample_normal(16)},
    "out": {"kernel": sample_normal(16, 4) / 4, "bias": sample_normal(4)},
}


def apply_mlp(params, x):
    hidden = jnp.tanh(x @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    return hidden @ params["out"]["kernel"] + params["out"]["bias"]


def shard_tree(tree, axis):
    """Shard each array of `tree` along `axis`, modulo its rank."""

    def shard_array(x):
        spec = jax.P(*("d" if i == axis % x.ndim else None for i in range(x.ndim)))
        return jax.device_put(x, jax.NamedSharding(MESH, spec))

    return jax.tree.map(shard_array, tree)


def enter_mesh(has_context):
    return jax.set_mesh(MESH) if has_context else contextlib.nullcontext()


def run_sparsify(structure, params):
    where = "hidden/kernel" if structure == "units" else None
    if structure == "tied":
        structure = jaxreg.find_units(apply_mlp, PARAMS, X)
    tx = jaxreg.sparsify(optax.sgd(0.1), 0.5, 4, structure=structure, where=where)
    return jax.jit(lambda p: train(tx, p, 4, lambda p, _: jax.tree.map(jnp.cos, p)))(params)


@pytest.mark.parametrize(
    ("structure", "axis", "has_context"),
    [
        ("2:4", 0, True),
        mark_slow((4, 4), -1, False),
        mark_slow("tied", -1, True),
        mark_slow("2:4", 0, False),
        mark_slow("2:4", -1, True),
        mark_slow((4, 4), 0, True),
        mark_slow("tied", 0, False),
        *(mark_slow(x, axis, axis == 0) for x in (None, "units", "inputs") for axis in (0, -1)),
    ],
)
def test_sparsify_matches_single_device(structure, axis, has_context):
    expected, params = run_sparsify(structure, PARAMS), shard_tree(PARAMS, axis)
    with enter_mesh(has_context):
        result = run_sparsify(structure, params)
    assert_close(result, expected)
    assert jax.tree.map(jax.typeof, result) == jax.tree.map(jax.typeof, params)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_sparsify_heads_matches_single_device(axis):
    params = {name: {"kernel": sample_normal(4, 4, 4, seed=i)} for i, name in enumerate("ab")}
    layout = {"*": {"inputs": 0, "outputs": (1, 2), "heads": 1}}
    tx = jaxreg.sparsify(optax.sgd(0.1), 0.5, 2, structure="heads", layout=layout)
    assert_close(train(tx, shard_tree(params, axis), 2), train(tx, params, 2))


def test_keep_zeros_matches_single_device():
    tx, params = jaxreg.keep_zeros(optax.sgd(0.1)), np.maximum(sample_normal(8, 16), 0)
    results = [
        train(tx, x, 2, lambda w, _: jnp.cos(w)) for x in (shard_tree(params, 0), params)
    ]
    assert_close(*results)


def test_group_lasso_of_tied_units_matches_single_device():
    penalty = jaxreg.GroupLasso(0.1, jaxreg.find_units(apply_mlp, PARAMS, X))
    evaluate = jax.jit(lambda params: (penalty(params), penalty.prox(params, 1.0)))
    assert_close(evaluate(shard_tree(PARAMS, -1)), evaluate(PARAMS))


def test_prune_accepts_sharded_rows():
    kernel = PARAMS["hidden"]["kernel"]
    result, expected = (
        jaxreg.prune(lambda w, x: x @ w, kernel, [x], 0.5) for x in (shard_tree(X, 0), X)
    )
    assert_close(result, expected, atol=1e-4)


def apply_after_loop(params, x):
    return apply_mlp(params, jax.lax.fori_loop(0, 2, lambda _, x: jnp.sin(x), x))


def apply_tensor_parallel(params, x):
    hidden = jnp.tanh(x @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    spec = jax.P() if jax.sharding.get_abstract_mesh().explicit_axes else None
    return jnp.dot(hidden, params["out"]["kernel"], out_sharding=spec)


@pytest.mark.parametrize(
    ("apply_fn", "structure", "has_context"),
    [
        mark_slow(apply_mlp, None, False),
        mark_slow(apply_after_loop, "units", True),
        mark_slow(apply_mlp, "2:4", True),
        mark_slow(apply_after_loop, (4, 4), False),
    ],
)
def test_prune_on_sharded_rows_matches_single_device(apply_fn, structure, has_context):
    def run_prune(x):
        options = {"mask": lambda x: x[:, 0] < 3}
        pruned = jaxreg.prune(apply_fn, PARAMS, [x], 0.5, structure=structure, **options)
        return pruned, jaxreg.pruning_error(apply_fn, PARAMS, pruned, [x], **options).output

    expected = run_prune(X)
    with enter_mesh(has_context):
        assert_close(run_prune(shard_tree(X, 0)), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["2:4", "units"])
def test_prune_on_sharded_kernels_matches_single_device(structure):
    expected = jaxreg.prune(apply_tensor_parallel, PARAMS, [X], 0.5, structure=structure)
    params = {"hidden": shard_tree(PARAMS["hidden"], -1), "out": shard_tree(PARAMS["out"], 0)}
    x = jax.device_put(X, jax.NamedSharding(MESH, jax.P()))
    with jax.set_mesh(MESH):
        result = jaxreg.prune(apply_tensor_parallel, params, [x], 0.5, structure=structure)
    assert_close(result, expected, atol=1e-4)
    assert jax.tree.map(jax.typeof, result) == jax.tree.map(jax.typeof, params)
