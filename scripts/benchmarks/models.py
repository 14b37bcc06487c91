"""Parameter trees and small networks in plain JAX, which several benchmarks use."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax


def sample_normal(shape, seed=0, scale=1.0, dtype=jnp.float32):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return jnp.asarray(scale * values, dtype)


def make_random_tree(shapes, seed=0, dtype=jnp.float32):
    """Return a tree with a kernel for each of `shapes`, or a bias if the shape is 1-D."""
    return {
        f"layer{i}": {
            "kernel" if len(shape) > 1 else "bias": sample_normal(shape, (seed, i), 0.05, dtype)
        }
        for i, shape in enumerate(shapes)
    }


def make_kernel_mask(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


_GPT2_BLOCK = [(768, 2304), (768, 768), (768, 3072), (3072, 768), (2304,), (3072,)] + [
    (768,)
] * 6
TREES = {
    "small": ("200 leaves of 64x64", [(64, 64)] * 200),
    "large": ("25M weights in 12 leaves", [(1024, 2048)] * 12),
    "tenfold": ("250M weights in 12 leaves", [(4096, 5120)] * 12),
    "odd": ("30 odd shapes", [(37 + 31 * i, 1001 - 17 * i) for i in range(30)]),
    "leaves": ("1,000 leaves", [(23 + i % 7, 41 + i % 5)[i % 2 :] for i in range(1000)]),
    "gpt2": ("GPT-2's 124M parameters", [(50257, 768), (1024, 768), *_GPT2_BLOCK * 12]),
}


def _init_layer(shape, seed):
    scale = np.prod(shape[:-1]) ** -0.5
    return {"kernel": sample_normal(shape, seed, scale), "bias": jnp.zeros(shape[-1])}


def init_mlp(*widths):
    return [_init_layer(shape, i) for i, shape in enumerate(itertools.pairwise(widths))]


def init_cnn(side, *channels, hidden=()):
    """Initialize 3x3 convolutions of stride 2 and dense layers, for ten classes."""
    convolutions = [
        _init_layer((3, 3, *x), i) for i, x in enumerate(itertools.pairwise(channels))
    ]
    side = -(-side // 2 ** len(convolutions))
    return convolutions + init_mlp(side**2 * channels[-1], *hidden, 10)


def compute_logits(params, x):
    for index, layer in enumerate(params):
        x = jax.nn.relu(x) if index else x
        if layer["kernel"].ndim == 4:
            layout = "NHWC", "HWIO", "NHWC"
            x = jax.lax.conv_general_dilated(
                x, layer["kernel"], (2, 2), "SAME", None, None, layout
            )
        else:
            x = x.reshape(len(x), -1) @ layer["kernel"]
        x += layer["bias"]
    return x


def make_labelled_data(rows, *shape):
    """Return random inputs, labelled by the argmax of their first ten features."""
    x = sample_normal((rows, *shape), seed=99)
    return x, x.reshape(rows, -1)[:, :10].argmax(1)


def loss_fn(params, batch, key=None):
    return optax.softmax_cross_entropy_with_integer_labels(
        compute_logits(params, batch[0]), batch[1]
    )


def train_step(tx, carry, batch):
    params, state = carry
    loss, grads = jax.value_and_grad(lambda p: loss_fn(p, batch).mean())(params)
    updates, state = tx.update(grads, state, params)
    return (optax.apply_updates(params, updates), state), loss
