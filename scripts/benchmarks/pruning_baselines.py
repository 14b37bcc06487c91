"""Two published pruning methods in plain JAX, as baselines for `sparsify`."""

import jax
import jax.numpy as jnp
import optax

import jaxreg


def map_kernels(function, *trees):
    return jax.tree.map(
        lambda is_kernel, *x: function(*x) if is_kernel else x[0], jaxreg.mask(trees[0]), *trees
    )


def find_threshold(params, sparsity):
    """Bisect for the global magnitude below which the fraction `sparsity` of weights lies."""
    magnitudes = [abs(w) for w in jax.tree.leaves(params) if w.ndim > 1]
    pruned_count = sparsity * sum(x.size for x in magnitudes)

    def bisect(_, bounds):
        middle = jnp.mean(bounds)
        return bounds.at[
            (sum(jnp.sum(x <= middle) for x in magnitudes) >= pruned_count).astype(int)
        ].set(middle)

    return jax.lax.fori_loop(0, 24, bisect, jnp.array([0, 1.0]) * optax.tree.max(magnitudes))[1]


def compute_ramp(step, steps):
    return 1 - jnp.maximum(1 - 2 * step / steps, 0) ** 3


def make_magnitude_pruning(optimizer, target, steps):
    """Zhu and Gupta's cubic ramp over half the run, with one threshold for all layers."""

    def update(grads, state, params):
        step, keep, inner = state
        updates, inner = optimizer.update(map_kernels(jnp.multiply, grads, keep), inner, params)
        new = map_kernels(jnp.multiply, optax.apply_updates(params, updates), keep)
        is_due = (step % max(steps // 100, 1) == 0) & (step <= 0.52 * steps)
        threshold = jax.lax.cond(
            is_due, lambda: find_threshold(new, target * compute_ramp(step, steps)), lambda: 0.0
        )
        keep = jax.tree.map(lambda w: abs(w) > threshold, new)
        return optax.tree.sub(map_kernels(jnp.multiply, new, keep), params), (
            step + 1,
            keep,
            inner,
        )

    return optax.GradientTransformation(
        lambda params: (0, optax.tree.ones_like(params, bool), optimizer.init(params)), update
    )


def make_feather(optimizer, target, steps):
    """After arXiv 2310.02448: thresholded latent weights, with half the gradient if pruned."""

    def update(grads, state, params):
        step, threshold, latent, inner = state
        grads = map_kernels(lambda g, w: jnp.where(w == 0, g / 2, g), grads, params)
        updates, inner = optimizer.update(grads, inner, latent)
        latent = optax.apply_updates(latent, updates)
        is_due = (step % min(max(steps // 100, 1), 16) == 0) | (step == steps - 1)
        threshold = jax.lax.cond(
            is_due,
            lambda: find_threshold(latent, target * compute_ramp(step, steps)),
            lambda: threshold,
        )

        def shrink_latent(z):
            return jnp.where(
                abs(z) > threshold,
                jnp.sign(z) * jnp.exp(jnp.log(jnp.maximum(abs(z) ** 3 - threshold**3, 0)) / 3),
                0,
            )

        return optax.tree.sub(map_kernels(shrink_latent, latent), params), (
            step + 1,
            threshold,
            latent,
            inner,
        )

    return optax.GradientTransformation(
        lambda params: (0, 0.0, params, optimizer.init(params)), update
    )


METHODS = {
    "sparsify": jaxreg.sparsify,
    "Feather-style": make_feather,
    "magnitude": make_magnitude_pruning,
}
