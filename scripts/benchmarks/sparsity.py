"""What `sparsify` and `keep_zeros` add to training, and `pack` against JAX's sparse arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxreg
from scripts.benchmarks.models import (
    TREES,
    init_cnn,
    init_mlp,
    make_labelled_data,
    sample_normal,
    train_step,
)
from scripts.benchmarks.pruning_baselines import METHODS
from scripts.benchmarks.timing import Call, Job
from scripts.benchmarks.transforms import make_update_job

BATCH, ADAM = 128, optax.adam(2e-3)


def make_training_job(title, params, shape, steps):
    """Time whole training runs, to include the periodic threshold search."""
    batches = jax.tree.map(
        lambda a: a.reshape(8, BATCH, *a.shape[1:]), make_labelled_data(8 * BATCH, *shape)
    )
    batches = [jax.tree.map(lambda a, i=i: a[i], batches) for i in range(8)]

    def make_training_fn(tx):
        jitted = jax.jit(lambda carry, batch: train_step(tx, carry, batch)[0], donate_argnums=0)

        def train_model(params):
            carry = jax.tree.map(jnp.copy, (params, tx.init(params)))
            for step in range(steps):
                carry = jitted(carry, batches[step % len(batches)])
            return carry

        return train_model

    optimizers = {name: method(ADAM, 0.95, steps) for name, method in METHODS.items()}
    optimizers = {"dense": ADAM} | optimizers | {"keep_zeros": jaxreg.keep_zeros(ADAM)}
    runs = {name: make_training_fn(tx) for name, tx in optimizers.items()}
    return Job.from_functions(f"{title}: {steps:,} steps", runs, params, jit=False)


def generate_packing_jobs(shape):
    w = sample_normal(shape)
    w, title = jnp.where(abs(w) > 1.96, w, 0), f"{w.size / 1e6:.1f}M weights, 95% zeros"

    def make_unpack_call(function, packed):
        size = sum(np.asarray(part).nbytes for part in jax.tree.leaves(packed))
        return Call(function, (packed,), note=f"{w.nbytes / size:.1f} times smaller")

    def import_bcoo():
        from jax.experimental.sparse import BCOO  # It needs SciPy.

        return BCOO

    calls = {
        "jaxreg": lambda: Call(jaxreg.pack, (w,), jit=False),
        "BCOO": lambda: Call(import_bcoo().fromdense, (w,), jit=False),
    }
    yield Job(f"{title}: pack", calls)
    calls = {
        "jaxreg": lambda: make_unpack_call(jaxreg.unpack, jax.device_put(jaxreg.pack(w))),
        "BCOO": lambda: make_unpack_call(import_bcoo().todense, import_bcoo().fromdense(w)),
    }
    yield Job(f"{title}: unpack", calls)


def generate_cnn_jobs():
    yield make_training_job("CNN", init_cnn(28, 1, 16, 32, hidden=(64,)), (28, 28, 1), 400)
    yield from generate_packing_jobs((784, 300))


def generate_mlp_jobs(widths, steps, shape):
    yield make_training_job(
        f"MLP {'-'.join(map(str, widths))}", init_mlp(*widths), (784,), steps
    )
    yield from generate_packing_jobs(shape)


def generate_compile_jobs():
    """Yield a job on 200 leaves, where compile time is the measurement of interest."""
    optimizers = {"Adam": ADAM} | {
        f"sparsify, {x or 'single weights'}": jaxreg.sparsify(
            ADAM, 0.5, 1000, structure=x, where="*/kernel", layout="in_out"
        )
        for x in (None, "2:4", "units")
    }
    title, shapes = TREES["small"]
    yield make_update_job(f"update, {title}", shapes, optimizers=optimizers)


CASES = {
    "leaves": generate_compile_jobs,
    "small": generate_cnn_jobs,
    "large": functools.partial(generate_mlp_jobs, (784, 300, 100, 10), 1600, (2048, 2048)),
    "tenfold": functools.partial(generate_mlp_jobs, (784, 1500, 1000, 10), 200, (8192, 5120)),
}
