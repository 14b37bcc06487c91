"""Small models for each way of tying units. Each is (apply_fn, params, 64 input rows)."""

import functools
import zlib

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

KEY = jax.random.key(0)


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def sample_correlated(*shape, seed=0):
    """Sample features of approximate rank 3, so that some can be predicted from others."""
    mixing = sample_normal(3, shape[-1], seed=99)
    return (
        sample_normal(*shape[:-1], 3, seed=seed) @ mixing
        + 0.2 * sample_normal(*shape, seed=seed + 1)
        + 0.5
    )


def jitter_params(params):
    """Add noise to `params`, so that no bias is 0 and no scale is 1."""
    leaves, tree = jax.tree.flatten(params)
    return tree.unflatten(
        x + 0.1 * sample_normal(*x.shape, seed=i) if eqx.is_inexact_array(x) else x
        for i, x in enumerate(leaves)
    )


def sample_param(path, x):
    """Sample a parameter like `x` in NumPy: Flax's initializers take seconds to compile."""
    noise = sample_normal(*x.shape, seed=zlib.crc32(str(path).encode()))
    if path[-1].key == "kernel":
        return noise / np.float32(x.size / x.shape[-1]) ** 0.5
    return (path[-1].key in ("scale", "var")) + noise / 10


def build_linen_model(forward_fn, *shape):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return forward_fn(x)

    x = sample_correlated(64, *shape)
    shapes = jax.eval_shape(Net().init, KEY, x[:1])
    return jax.jit(Net().apply), jax.tree.map_with_path(sample_param, shapes), x


def apply_mlp(x):
    return nn.Dense(4)(nn.relu(nn.Dense(12)(nn.tanh(nn.Dense(16)(x)))))


def apply_gated_mlp(x):
    x = x + nn.Dense(8)(nn.silu(nn.Dense(16)(nn.RMSNorm()(x))) * nn.Dense(16)(x))
    gate, up = jnp.split(nn.Dense(24, use_bias=False)(x), 2, -1)
    return nn.Dense(4, use_bias=False)(nn.gelu(gate) * up)


def apply_resnet(x):
    def apply_conv(x, width, size=3, stride=1):
        return nn.BatchNorm(True)(nn.Conv(width, (size, size), stride, use_bias=False)(x))

    x = nn.relu(apply_conv(x, 8))
    x = nn.relu(x + apply_conv(nn.relu(apply_conv(x, 12)), 8))
    x = nn.relu(apply_conv(nn.relu(apply_conv(x, 4, stride=2)), 16) + apply_conv(x, 16, 1, 2))
    return nn.Dense(4)(x.mean((1, 2)))


def apply_branches(x):
    a = nn.relu(nn.Conv(8, (3, 3), kernel_dilation=2)(x))
    b = nn.relu(
        nn.ConvTranspose(4, (2, 2), (2, 2), transpose_kernel=True)(nn.Conv(12, (2, 2), 2)(x))
    )
    x = nn.relu(nn.Conv(16, (1, 1))(jnp.concatenate([a, b], -1)))
    x = nn.relu(nn.Conv(8, (3, 3), feature_group_count=2)(x))
    return nn.Dense(4)(nn.avg_pool(x, (2, 2), (2, 2)).reshape(len(x), -1))


def apply_attention(x):
    return nn.Dense(4)(
        nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(4, qkv_features=16)(x))
    )


def apply_fused_attention(x):
    rows, length, _ = x.shape
    qkv = nn.Dense(48)(x).reshape(rows, length, 3, 4, 4)
    heads = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
    return x + nn.Dense(8)(heads.reshape(rows, length, 16))


def apply_grouped_queries(x):
    q, k, v = (nn.DenseGeneral((heads, 4))(x) for heads in (4, 2, 2))
    return nn.DenseGeneral(8, (-2, -1))(jax.nn.dot_product_attention(q, k, v))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = x + nn.MultiHeadDotProductAttention(4, qkv_features=16)(nn.LayerNorm()(x))
        return x + nn.Dense(8)(nn.gelu(nn.Dense(16)(nn.LayerNorm()(x)))), None


def apply_stacked_blocks(x):
    options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
    return nn.scan(nn.remat(Block), **options)()(x, None)[0]


def build_nnx_model():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.blocks = nnx.vmap(
                lambda key: nnx.Sequential(
                    nnx.Linear(8, 12, rngs=nnx.Rngs(key)),
                    nnx.BatchNorm(12, use_running_average=True, rngs=nnx.Rngs(key)),
                    nnx.relu,
                    nnx.Linear(12, 8, rngs=nnx.Rngs(key)),
                )
            )(jax.random.split(rngs(), 2))

        def __call__(self, x):
            step = nnx.scan(
                lambda block, x: x + block(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry
            )
            return step(self.blocks, x)

    graph, state = nnx.split(Net(nnx.Rngs(0)))
    return (
        lambda state, x: nnx.merge(graph, state, copy=True)(x),
        jitter_params(state),
        sample_correlated(64, 8),
    )


def build_equinox_model():
    keys = jax.random.split(KEY, 3)
    layers = [
        eqx.nn.Conv1d(4, 8, 3, padding=1, key=keys[0]),
        eqx.nn.Lambda(jax.nn.relu),
        eqx.nn.Lambda(jnp.ravel),
        eqx.nn.MLP(40, 4, 12, 1, key=keys[1]),
    ]
    x = sample_correlated(64, 5, 4).transpose(0, 2, 1)
    return lambda get_model, x: jax.vmap(get_model)(x), eqx.nn.Sequential(layers), x


def build_haiku_model():
    net = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([16, 12, 4])(x)))
    x = sample_correlated(64, 8)
    return net.apply, jitter_params(net.init(KEY, x)), x


# Each model's builder, and the sizes of its unit sets in trace order.
MODELS = {
    "mlp": (lambda: build_linen_model(apply_mlp, 8), [16, 12]),
    "gated": (lambda: build_linen_model(apply_gated_mlp, 8), [16, 12]),
    "resnet": (lambda: build_linen_model(apply_resnet, 6, 6, 4), [8, 12, 4, 16]),
    "branches": (lambda: build_linen_model(apply_branches, 4, 4, 4), [8, 12, 4, 8, 4]),
    "attention": (lambda: build_linen_model(apply_attention, 5, 8), [4]),
    "fused attention": (lambda: build_linen_model(apply_fused_attention, 5, 8), [4]),
    "grouped queries": (lambda: build_linen_model(apply_grouped_queries, 5, 8), [2]),
    "stacked": (lambda: build_linen_model(apply_stacked_blocks, 5, 8), [4, 16] * 3),
    "nnx": (build_nnx_model, [12, 12]),
    "equinox": (build_equinox_model, [8, 12]),
    "haiku": (build_haiku_model, [16, 12]),
}


@functools.cache
def get_model(name):
    return MODELS[name][0]()


def get_compact_widths(units, compacted):
    """Return the number of units of each set that remain in the model `compacted`."""
    shapes = (
        (x, compacted.report.shapes[x.slices[0].path], x.slices[0].axis) for x in units.sets
    )
    return [x.size * after[axis] // before[axis] for x, (before, after), axis in shapes]
