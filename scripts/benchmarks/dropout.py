"""Dropout against Flax's and a Bernoulli mask, through each interface."""

import functools

import jax
import jax.numpy as jnp

import jaxreg
from scripts.benchmarks.models import sample_normal
from scripts.benchmarks.timing import Call, Job

RATE = 0.1


def apply_jaxreg_dropout(key, x):
    return jaxreg.dropout(key, x, RATE)


def apply_flax_dropout(key, x):
    import flax.linen as nn

    return nn.Dropout(RATE, deterministic=False).apply({}, x, rng=key)


def apply_bernoulli_dropout(key, x):
    return jnp.where(jax.random.bernoulli(key, 1 - RATE, x.shape), x / (1 - RATE), 0)


def with_backward(forward):
    def run_forward_and_backward(key, x):
        y, vjp_fn = jax.vjp(lambda x: forward(key, x), x)
        return y, vjp_fn(x)

    return run_forward_and_backward


def wrap_in_scan(forward):
    def run_scan(key, x):
        keys = jax.random.split(key, 100)
        return jax.lax.scan(lambda x, key: (forward(key, x), None), x, keys)

    return run_scan


def generate_shape_jobs(shape, dtype=jnp.float32):
    key, x = jax.random.key(0), sample_normal(shape, dtype=dtype)
    title = f"{'x'.join(map(str, shape))} {dtype.__name__}"
    forward = {
        "jaxreg": apply_jaxreg_dropout,
        "Flax": apply_flax_dropout,
        "plain JAX": apply_bernoulli_dropout,
    }
    yield Job.from_functions(f"{title}: jit", forward, key, x)
    backward = {name: with_backward(f) for name, f in forward.items()}
    yield Job.from_functions(f"{title}: with the backward pass", backward, key, x)
    if x.size < 10**6:
        scanned = {name: wrap_in_scan(f) for name, f in forward.items()}
        yield Job.from_functions(f"{title}: 100 times in one loop", scanned, key, x)
    yield Job.from_functions(f"{title}: eager", forward, key, x, jit=False)

    from flax import nnx

    def make_nnx_call(layer, transform):
        call = transform(lambda layer, x: layer(x))
        return Call(call, (layer(RATE, rngs=nnx.Rngs(0)), x), jit=False)

    layers = {"jaxreg": jaxreg.layers.nnx.Dropout, "Flax": nnx.Dropout}
    for job, transform in (("NNX, eager", lambda f: f), ("nnx.jit", nnx.jit)):
        calls = {
            name: functools.partial(make_nnx_call, f, transform) for name, f in layers.items()
        }
        yield Job(f"{title}: {job}", calls)


def generate_linen_jobs():
    import flax.linen as nn

    class Block(nn.Module):
        dropout: type

        @nn.compact
        def __call__(self, x):
            def apply_dropout(x):
                return self.dropout(RATE, deterministic=False)(x)

            q, k, v = nn.DenseGeneral((3, 4, 64))(nn.LayerNorm()(x)).transpose(2, 0, 3, 1, 4)
            attended = apply_dropout(nn.softmax(q @ k.mT / 8)) @ v
            x += apply_dropout(nn.DenseGeneral(256, (-2, -1))(attended.swapaxes(1, 2)))
            return x + apply_dropout(nn.Dense(256)(nn.gelu(nn.Dense(1024)(nn.LayerNorm()(x)))))

    def make_gradient_fn(layer):
        return jax.grad(lambda p, key, x: jnp.mean(Block(layer).apply(p, x, rngs=key) ** 2))

    key, x = jax.random.key(0), sample_normal((16, 128, 256))
    steps = {
        "jaxreg": make_gradient_fn(jaxreg.layers.linen.Dropout),
        "Flax": make_gradient_fn(nn.Dropout),
    }
    params = jax.jit(Block(nn.Dropout).init)(key, x)
    yield Job.from_functions(
        "transformer block, forward and backward", steps, params, key, x, budget_seconds=4
    )


CASES = {
    "small": functools.partial(generate_shape_jobs, (128, 300)),
    "large": functools.partial(generate_shape_jobs, (32, 128, 768)),
    "tenfold": functools.partial(generate_shape_jobs, (320, 128, 768)),
    "bfloat16": functools.partial(generate_shape_jobs, (37, 29, 31, 33), jnp.bfloat16),
    "linen": generate_linen_jobs,
}
