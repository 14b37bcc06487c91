"""`compact` rejects a model in training mode, and accepts similar functions."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxreg
from jaxreg.graph import Graph, check_inference_mode
from tests.compression.export.networks import draw_normal

KEY = jax.random.key(0)


def check_trace(apply_fn, params, *inputs):
    """Run the check alone, which needs no compilation."""
    leaves, structure = jax.tree.flatten(params)
    check_inference_mode(
        Graph.from_function(
            lambda p, x: apply_fn(structure.unflatten(p), *x), leaves, list(inputs)
        )
    )


def split_nnx_model(create_layer, is_training):
    def create_model():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Linear(4, 6, rngs=rngs), create_layer(rngs), nnx.Linear(6, 2, rngs=rngs)
        )

    model = nnx.eval_shape(create_model)
    (model.train if is_training else model.eval)()
    graph, state = nnx.split(model)
    return lambda state, x: nnx.merge(graph, state)(x), state


@pytest.mark.parametrize("row_count", [1, 6])
def test_compact_rejects_batch_norm_in_training_mode(row_count):
    apply_fn, state = split_nnx_model(lambda rngs: nnx.BatchNorm(6, rngs=rngs), True)
    state = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), state)
    with pytest.raises(ValueError, match=r"training mode.*statistics.*model\.eval\(\)"):
        jaxreg.compact(apply_fn, state, draw_normal(row_count, 4))


NNX_LAYERS = {
    "batch norm": lambda rngs: nnx.BatchNorm(6, rngs=rngs),
    "plain batch norm": lambda rngs: nnx.BatchNorm(
        6, use_fast_variance=False, use_scale=False, use_bias=False, rngs=rngs
    ),
    "dropout": lambda rngs: nnx.Dropout(0.5, rngs=rngs),
    "jaxreg dropout": lambda rngs: jaxreg.layers.nnx.Dropout(0.5, rngs=rngs),
}


def create_nnx_case(create_layer):
    return lambda is_training: (
        *split_nnx_model(create_layer, is_training),
        draw_normal(1, 3, 4),
    )


def create_linen_case(is_training, returns_state=False, closes_over_state=False):
    model, x = nn.BatchNorm(not is_training), draw_normal(1, 3, 3, 4)
    variables = jax.tree.map(
        lambda x: np.ones(x.shape, x.dtype), jax.eval_shape(model.init, KEY, x)
    )

    def apply_fn(given, x):
        y, state = model.apply(variables | given, x, mutable=["batch_stats"])
        return (y, state) if returns_state else y

    return apply_fn, {"params": variables["params"]} if closes_over_state else variables, x


def create_equinox_case(is_training, mode):
    model, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(
        4, "batch", inference=not is_training, mode=mode
    )
    arrays, static = eqx.partition((model, state), eqx.is_array)

    def apply_fn(arrays, x):
        model, state = eqx.combine(arrays, static)
        return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)[0]

    return apply_fn, arrays, draw_normal(1, 4, 3)


def create_plain_case(is_training):
    """Create a batch norm that never updates its running statistics."""

    def apply_fn(p, x):
        h = x @ p["w"]
        mean, variance = (h.mean(0), h.var(0)) if is_training else (p["m"], p["v"])
        return (h - mean) / jnp.sqrt(variance + 1e-5)

    return (
        apply_fn,
        {"w": draw_normal(4, 6), "m": draw_normal(6), "v": draw_normal(6)},
        draw_normal(1, 4),
    )


def create_stacked_case(is_training):
    def layer_fn(h, p):
        h = h @ p["w"]
        variance = h.var(0) if is_training else p["v"]
        return h * jax.lax.rsqrt(variance), p["v"] + 0.1 * (variance - p["v"])

    params = {"w": draw_normal(2, 4, 4), "v": draw_normal(2, 4)}
    return lambda p, x: jax.lax.scan(layer_fn, x, p)[0], params, draw_normal(1, 4)


def create_recurrent_case(is_training):
    def apply_fn(p, x):
        def step(h, x):
            return jaxreg.dropout(
                p["key"], h + x * p["w"], 0.5, deterministic=not is_training
            ), None

        return jax.lax.scan(step, jnp.zeros(4), x)[0]

    return apply_fn, {"key": KEY, "w": draw_normal(4)}, draw_normal(3, 4)


def create_fixed_key_case(is_training):
    model = nn.Dropout(0.5, deterministic=not is_training)
    return (
        lambda w, x: model.apply({}, x @ w, rngs={"dropout": KEY}),
        draw_normal(4, 6),
        draw_normal(1, 4),
    )


CASES = {
    **{f"nnx {name}": create_nnx_case(create) for name, create in NNX_LAYERS.items()},
    "linen": create_linen_case,
    "linen returning state": lambda flag: create_linen_case(flag, returns_state=True),
    "linen closing over state": lambda flag: create_linen_case(flag, closes_over_state=True),
    "equinox ema": lambda flag: create_equinox_case(flag, "ema"),
    "equinox batch": lambda flag: create_equinox_case(flag, "batch"),
    "plain": create_plain_case,
    "stacked": create_stacked_case,
    "recurrent": create_recurrent_case,
    "dropout with a fixed key": create_fixed_key_case,
}


@pytest.mark.parametrize("name", CASES)
def test_only_training_mode_rejected(name):
    check_trace(*CASES[name](False))
    with pytest.raises(ValueError, match="apply_fn is in training mode"):
        check_trace(*CASES[name](True))


def standardize_axis(h, axis):
    return (h - h.mean(axis, keepdims=True)) / jnp.sqrt(h.var(axis, keepdims=True) + 1e-5)


def select_statistics(p, h, is_training):
    variance = jnp.where(is_training, h.var(0), p["b"])
    return h / jnp.sqrt(variance), 0.9 * p["b"] + 0.1 * h.var(0)


@pytest.mark.parametrize(
    "layer_fn",
    [
        # There are as many rows as "unused" has entries.
        lambda p, h, key: standardize_axis(h, 1) + p["b"],
        lambda p, h, key: standardize_axis(h, 0) * p["b"],
        lambda p, h, key: (h.mean(0) - p["b"]) * jax.lax.rsqrt(p["b"] + 1e-5),
        lambda p, h, key: h * jax.lax.rsqrt((h * h).mean(0) + abs(p["b"])),
        lambda p, h, key: select_statistics(p, h, False),
        lambda p, h, key: jaxreg.dropout(key, h, 0.5),
        lambda p, h, key: h @ jax.random.normal(KEY, (6, 6)),
    ],
    ids=[
        "layer norm",
        "no running statistics",
        "pooling before batch norm",
        "learned epsilon",
        "flag in arithmetic",
        "key among the inputs",
        "random features",
    ],
)
def test_similar_inference_function_accepted(layer_fn):
    params = {"w": draw_normal(4, 6), "b": draw_normal(6), "unused": draw_normal(5)}
    check_trace(lambda p, x, key: layer_fn(p, x @ p["w"], key), params, draw_normal(5, 4), KEY)


def test_layer_norm_with_unread_dropout_key_accepted():
    def create_layer(rngs):
        return nnx.Sequential(nnx.LayerNorm(6, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    check_trace(*split_nnx_model(create_layer, False), draw_normal(3, 4))
