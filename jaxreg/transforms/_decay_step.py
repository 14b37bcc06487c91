"""The step rate·∇R(w) of a weight decay, limited so that it cannot overshoot."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxreg._core import get_real_dtype, multiply_by_real
from jaxreg.penalties import Arrays, GroupLasso, LeafTerm, SparsePenalty, sum_gradients


def compute_decay_steps(
    leaf_terms: list[LeafTerm], weights: Arrays, rates: Mapping[int, jax.Array]
) -> dict[int, jax.Array]:
    """Return the amount to subtract from each leaf in `rates`.

    The quadratic terms stop at their common minimum, and the sparse terms at zero. Past the
    minimum, an explicit step oscillates, and from rate·strength = 2 on it diverges.
    """
    quadratics: dict[int, list[LeafTerm]] = {i: [] for i in weights}
    sparse_terms, other_terms = [], []
    for leaf_term in leaf_terms:
        if leaf_term.is_quadratic:
            quadratics[leaf_term.indices[0]].append(leaf_term)
        elif isinstance(leaf_term.term, (SparsePenalty, GroupLasso)):
            sparse_terms.append(leaf_term)
        else:
            other_terms.append(leaf_term)
    sparse_gradients = sum_gradients(sparse_terms, weights)
    other_gradients = sum_gradients(other_terms, weights)

    steps = {}
    for i, rate in rates.items():
        w = weights[i]
        parts = _compute_quadratic_steps(quadratics[i], w, jnp.asarray(rate, get_real_dtype(w)))
        if i in sparse_gradients:
            remainder = functools.reduce(jnp.subtract, parts, w)
            parts.append(_stop_at_zero(remainder, multiply_by_real(rate, sparse_gradients[i])))
        if i in other_gradients:
            parts.append(multiply_by_real(rate, other_gradients[i]))
        steps[i] = functools.reduce(jnp.add, parts)
    return steps


def _compute_quadratic_steps(
    leaf_terms: list[LeafTerm], w: jax.Array, rate: jax.Array
) -> list[jax.Array]:
    """Return each term's step, scaled so that Σ rate·curvature is at most 1."""
    quadratics = (leaf_term.get_quadratic() for leaf_term in leaf_terms)
    terms = [(rate * curvature, center) for curvature, center in quadratics]
    divisor = jnp.maximum(sum(fraction for fraction, _ in terms), 1)
    return [
        multiply_by_real(
            fraction / divisor, w if center is None else w - jnp.asarray(center, w.dtype)
        )
        for fraction, center in terms
    ]


def _stop_at_zero(w: jax.Array, step: jax.Array) -> jax.Array:
    """Shorten `step` so that `w − step` does not cross zero."""
    distance = jnp.maximum(jnp.real(w * jnp.conj(jnp.sign(step))), 0)
    return multiply_by_real(jnp.minimum(jnp.abs(step), distance), jnp.sign(step))
