"""Tests Flax NNX filters as `where=`, against `nnx.state(model, filter)`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxreg
from jaxreg._core import flatten_with_paths


class AdapterModel(nnx.Module):
    def __init__(self, rngs):
        self.adapter = nnx.LoRALinear(3, 4, lora_rank=2, rngs=rngs)
        self.blocks = nnx.List([nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)])
        self.gain = nnx.Param(jnp.ones(4), tag="gain")
        self.pair = nnx.Cache({"first": jnp.ones(2), "second": jnp.ones(2)})


@pytest.fixture(scope="module")
def model():
    graph, state = nnx.split(nnx.eval_shape(lambda: AdapterModel(nnx.Rngs(0))))
    return nnx.merge(graph, jax.tree.map(lambda x: np.ones(x.shape, x.dtype), state))


def get_selected_paths(params, where):
    return {leaf.path for leaf in flatten_with_paths(jaxreg.mask(params, where)) if leaf.value}


PATH_FILTERS = [
    nnx.PathContains("adapter"),
    nnx.PathContains(0),
    nnx.Not(nnx.PathContains("lo", exact=False)),
    nnx.filterlib.PathIn(("blocks", 1, "scale"), ("gain",)),
    nnx.Everything(),
    ...,
]
VARIABLE_FILTERS = [
    nnx.Not(nnx.LoRAParam),
    nnx.Param,
    nnx.LoRAParam,
    nnx.BatchStat,
    nnx.Cache,
    nnx.WithTag("gain"),
    nnx.Any("gain", nnx.BatchStat),
    nnx.All(nnx.Param, nnx.Not(nnx.PathContains("bias"))),
    nnx.All(lambda path, variable: path[-1] == "kernel" and isinstance(variable, nnx.Param)),
    (nnx.LoRAParam, [nnx.BatchStat, nnx.PathContains("gain")]),
]


@pytest.mark.parametrize("nnx_filter", PATH_FILTERS + VARIABLE_FILTERS)
def test_selection_matches_nnx(model, nnx_filter):
    expected = {leaf.path for leaf in flatten_with_paths(nnx.state(model, nnx_filter))}
    assert get_selected_paths(nnx.state(model), nnx_filter) == expected
    assert get_selected_paths(model, nnx_filter) == expected


@pytest.mark.parametrize("nnx_filter", PATH_FILTERS)
def test_path_filter_accepts_plain_arrays(model, nnx_filter):
    state = nnx.state(model)
    expected = jax.tree.leaves(jaxreg.mask(state, nnx_filter))
    assert jax.tree.leaves(jaxreg.mask(nnx.as_pure(state), nnx_filter)) == expected


@pytest.mark.parametrize("nnx_filter", VARIABLE_FILTERS)
def test_variable_filter_rejects_plain_arrays(model, nnx_filter):
    with pytest.raises(ValueError, match=r"plain arrays.*where=jaxreg.mask\(nnx.state"):
        jaxreg.mask(nnx.as_pure(nnx.state(model)), nnx_filter)


def test_filter_combines_with_selectors_and_compares_by_value(model):
    first, second = (jaxreg.weights & nnx.Not(nnx.LoRAParam) for _ in range(2))
    assert first == second and hash(first) == hash(second)
    penalty = jaxreg.L1(1.0, where=first)
    assert jax.jit(lambda penalty, state: penalty(state))(penalty, nnx.state(model)) == 12 + 16


def test_mask_of_filter_works_in_nnx_optimizer(model):
    model = nnx.clone(model)
    penalty = jaxreg.L2(1.0, where=jaxreg.mask(nnx.state(model), nnx.LoRAParam))
    tx = jaxreg.decoupled(optax.sgd(0.5), penalty, 0.5)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    grads = jax.tree.map(np.zeros_like, nnx.state(model, nnx.Param))
    nnx.jit(lambda optimizer, model: optimizer.update(model, grads))(optimizer, model)
    decayed = {x.path for x in flatten_with_paths(nnx.state(model)) if np.all(x.value == 0.5)}
    assert decayed == {"adapter/lora/lora_a", "adapter/lora/lora_b"}
