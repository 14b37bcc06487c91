"""Tests `jaxreg.weights` on real models, against each library's parameter names."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxreg
from jaxreg._core import flatten_with_paths

KEY = jax.random.key(0)
TOKENS = jnp.zeros((2, 5), int)


def get_selected_paths(params, where=None):
    return {x.path for x in flatten_with_paths(jaxreg.mask(params, where)) if x.value}


def find_paths_by_leaf_name(params, *names):
    return {
        x.path
        for x in flatten_with_paths(params)
        if x.keys[-1] in names and x.value is not None
    }


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
        return nn.Dense(4, kernel_init=init)(nn.LayerNorm()(x)), None


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Conv(4, (3,))(nn.Embed(7, 4)(tokens))
        x = nn.BatchNorm(use_running_average=False)(nn.GroupNorm(2)(nn.RMSNorm()(x)))
        x = nn.MultiHeadDotProductAttention(2)(x)
        x = nn.RNN(nn.GRUCell(4))(nn.RNN(nn.LSTMCell(4))(x))
        stack = nn.scan(
            LinenBlock,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=3,
            metadata_params={nn.PARTITION_NAME: None},
        )
        return stack()(x, None)[0]


def test_linen_weights_and_biases():
    variables = jax.eval_shape(LinenModel().init, KEY, TOKENS)
    assert get_selected_paths(variables) == find_paths_by_leaf_name(
        variables, "kernel", "embedding"
    )
    assert get_selected_paths(variables, jaxreg.biases) == find_paths_by_leaf_name(
        variables, "bias"
    )
    assert "params/MultiHeadDotProductAttention_0/value/kernel" in get_selected_paths(variables)
    assert "params/ScanLinenBlock_0/Dense_0/kernel" in get_selected_paths(variables)


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(7, 4, rngs=rngs)
        self.conv = nnx.Conv(4, 4, (3,), rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
        self.first = nnx.BatchNorm(4, rngs=rngs)
        self.cell = nnx.LSTMCell(4, 4, rngs=rngs)
        self.lora = nnx.LoRA(4, 2, 4, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.table = nnx.Variable(jnp.ones((4, 4)))
        self.stack = nnx.vmap(
            lambda key: nnx.Sequential(
                nnx.Linear(4, 4, rngs=nnx.Rngs(key)), nnx.LayerNorm(4, rngs=nnx.Rngs(key))
            )
        )(jax.random.split(KEY, 3))


def test_nnx_weights_in_module_state_and_pure_dict():
    model = nnx.eval_shape(lambda: NnxModel(nnx.Rngs(0)))
    params = nnx.state(model, nnx.Param)
    expected = find_paths_by_leaf_name(params, "kernel", "embedding", "lora_a", "lora_b")
    assert "attention/value/kernel" in expected
    for tree in (model, nnx.state(model), params, nnx.to_pure_dict(params)):
        assert get_selected_paths(tree) == expected


def test_equinox_weights():
    def build_block(key):
        return {"dense": eqx.nn.Linear(4, 4, key=key), "after": eqx.nn.LayerNorm(4)}

    def build_model():
        return {
            "embed": eqx.nn.Embedding(7, 4, key=KEY),
            "conv": eqx.nn.Conv2d(3, 4, 3, key=KEY),
            "attention": eqx.nn.MultiheadAttention(2, 4, key=KEY),
            "gru": eqx.nn.GRUCell(4, 4, key=KEY),
            "mlp": eqx.nn.MLP(4, 4, 4, 1, key=KEY),
            "image": eqx.nn.LayerNorm((4, 4)),
            "stack": eqx.filter_vmap(build_block)(jax.random.split(KEY, 3)),
        }

    model = eqx.filter_eval_shape(build_model)
    assert get_selected_paths(model) == {
        *(f"{x}/weight" for x in ("embed", "conv", "stack/dense")),
        *(f"attention/{x}_proj/weight" for x in ("query", "key", "value", "output")),
        *("gru/weight_ih", "gru/weight_hh", "mlp/layers/0/weight", "mlp/layers/1/weight"),
    }


def test_module_python_numbers_are_not_selected():
    model = eqx.nn.Sequential([eqx.nn.Linear(1, 1, key=KEY), eqx.nn.Dropout(0.5)])
    shrunk = jaxreg.L1(9.0, where=jaxreg.everything).prox(model, 1.0)
    assert shrunk.layers[1].p == 0.5
    assert shrunk.layers[0].bias == 0


def test_haiku_weights():
    def apply_model(tokens):
        x = hk.Conv1D(4, 3)(hk.Embed(7, 4)(tokens))
        x = hk.BatchNorm(True, True, 0.9)(hk.LayerNorm(-1, True, True)(x), True)
        init = hk.initializers.TruncatedNormal()
        x = hk.MultiHeadAttention(2, 2, w_init=init)(x, x, x)[:, 0]
        x = hk.GRU(4)(x, x)[0]
        return hk.nets.MLP([4, 4])(x)

    params, _ = jax.eval_shape(hk.transform_with_state(apply_model).init, KEY, TOKENS)
    assert get_selected_paths(params) == find_paths_by_leaf_name(
        params, "w", "w_i", "w_h", "embeddings"
    )


def test_flat_checkpoint_weights():
    weights = {
        "wte.weight": (9, 4),
        "h.0.attn.c_attn.weight": (4, 12),
        "layer1.0.conv1.weight": (4, 4, 3, 3),
        "lora.B": (2, 4),
        "rnn.weight_hh_l0": (4, 4),
        "normalizing_flow.weight": (4, 4),
    }
    others = {
        "h.0.ln_1.weight": (4,),
        "h.0.attn.bias": (1, 1, 8, 8),
        "layers.input_layernorm.weight": (3, 4),
        "blocks/ln_f/g": (3, 4),
        "embeddings.LayerNorm.beta": (3, 4),
        "layer1.0.bn1.running_var": (3, 4),
        "layer1.0.downsample.1.weight": (4,),
        "rnn.b_h": (3, 4),
        "temperature": (),
    }
    params = {name: np.ones(shape) for name, shape in (weights | others).items()}
    assert get_selected_paths(params | {"position_ids": np.ones((1, 8), int)}) == set(weights)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        (np.ones(3), {""}),
        (jnp.array(2.0), {""}),
        ({"w": np.ones(3), "b": np.ones(3)}, {"w"}),
        ({"beta": np.ones(3), "intercept": 1.0}, {"beta"}),
        ({"W1": np.ones((2, 2)), "b1": np.ones((1, 2)), "w2": np.ones(2)}, {"W1", "w2"}),
        ([(np.ones((2, 2)), np.ones(2))], {"0/0"}),
        ({"weights": [np.ones((2, 2))], "biases": [np.ones((2, 1))]}, {"weights/0"}),
    ],
)
def test_plain_tree_weights(params, expected):
    assert get_selected_paths(params) == expected


def test_stacked_biases_and_scales_are_excluded():
    params = {"kernel": np.ones((2, 3, 3)), "bias": np.ones((2, 3)), "scale": np.ones((2, 3))}
    assert jaxreg.L2(1.0)(params) == 9
