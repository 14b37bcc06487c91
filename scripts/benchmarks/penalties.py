"""A penalty's value, gradient and prox, against plain JAX implementations."""

import functools

import jax
import jax.numpy as jnp

import jaxreg
from scripts.benchmarks.models import TREES, make_random_tree
from scripts.benchmarks.timing import Job

STRENGTH = 1e-2


def compute_l2_reference(params):
    return STRENGTH / 2 * sum(jnp.sum(w**2) for w in jax.tree.leaves(params) if w.ndim > 1)


def apply_soft_threshold(params):
    def shrink_leaf(w):
        return jnp.sign(w) * jnp.maximum(abs(w) - STRENGTH, 0) if w.ndim > 1 else w

    return jax.tree.map(shrink_leaf, params)


def apply_group_threshold(params):
    def shrink_leaf(w):
        threshold = STRENGTH * len(w) ** 0.5
        return (
            w * jnp.maximum(1 - threshold / jnp.linalg.norm(w, axis=0), 0) if w.ndim > 1 else w
        )

    return jax.tree.map(shrink_leaf, params)


def generate_jobs(name):
    title, shapes = TREES[name]
    params, l2 = make_random_tree(shapes), jaxreg.L2(STRENGTH)
    pairs = {
        "L2, value and gradient": (
            jax.value_and_grad(l2),
            jax.value_and_grad(compute_l2_reference),
        ),
        "L1, prox": (lambda p: jaxreg.L1(STRENGTH).prox(p, 1.0), apply_soft_threshold),
        "GroupLasso, prox": (
            lambda p: jaxreg.GroupLasso(STRENGTH).prox(p, 1.0),
            apply_group_threshold,
        ),
    }
    for job, (jaxreg_fn, reference_fn) in pairs.items():
        yield Job.from_functions(
            f"{title}: {job}", {"jaxreg": jaxreg_fn, "plain JAX": reference_fn}, params
        )
    yield Job.from_functions(
        f"{title}: L2, eager",
        {"jaxreg": l2, "plain JAX": compute_l2_reference},
        params,
        jit=False,
    )


CASES = {
    name: functools.partial(generate_jobs, name)
    for name in ("small", "large", "tenfold", "leaves")
}
