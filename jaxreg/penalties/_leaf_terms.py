"""Applies a penalty to a parameter tree, as one `LeafTerm` for each term and selected leaf.

Leaf terms are built at trace time. They read their inputs from a dict keyed by leaf index, so a
caller can evaluate the same leaf terms at several points without rebuilding the tree.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxreg._core import (
    NON_NEGATIVE,
    Leaf,
    PyTree,
    get_real_dtype,
    promote_dtypes,
    upcast_to_float32,
)

type Term = Any
"""A `Penalty`. That class cannot be named here, because its module imports this one."""
type Arrays = Mapping[int, jax.Array]
"""Arrays of at least float32, keyed by leaf index."""


@dataclasses.dataclass(frozen=True, eq=False)
class LeafTerm:
    """One term of a penalty, applied to one leaf.

    Attributes:
        term: The term as the user created it.
        local: A copy of `term` whose settings are the arrays for this leaf.
        leaves: The leaf. Only a `MultiLeafTerm` has several.
        setting_keys: For each setting that has globs, the key that applies to the leaf.
    """

    term: Term
    local: Term
    leaves: tuple[Leaf, ...]
    setting_keys: Mapping[str, str] = dataclasses.field(default_factory=dict, kw_only=True)

    @property
    def indices(self) -> tuple[int, ...]:
        return tuple(leaf.index for leaf in self.leaves)

    @property
    def is_quadratic(self) -> bool:
        return self.local.leaf_quadratic() is not None

    def get_quadratic(self) -> tuple[jax.Array, jax.Array | None]:
        """Return the curvature and the center (None for zero) of a quadratic term."""
        curvature, center = self.local.leaf_quadratic()
        return self.local._apply_factor(curvature), center

    def compute_value(self, arrays: Arrays) -> jax.Array:
        return _compute_leaf_value(self.local, arrays[self.leaves[0].index])

    def compute_gradient(self, arrays: Arrays) -> Arrays:
        """Return the gradient in the convention of `jax.grad`: conjugated if complex."""
        index = self.leaves[0].index
        return {index: _compute_leaf_gradient(self.local, arrays[index])}

    def prox(self, arrays: Arrays, step_size: jax.Array) -> Arrays:
        """Apply the proximal map, and return the new values of `leaves`."""
        index = self.leaves[0].index
        return {index: _apply_leaf_prox(self.local, arrays[index], step_size)}


class MultiLeafTerm(LeafTerm):
    """The base of leaf terms that couple several leaves. Their `strength` is a scalar."""

    def compute_gradient(self, arrays: Arrays) -> Arrays:
        return jax.grad(self.compute_value)({index: arrays[index] for index in self.indices})

    def _apply_strength(self, x: jax.Array) -> jax.Array:
        strength = jnp.asarray(self.local.strength, x.dtype)
        return self.local._apply_factor(NON_NEGATIVE.replace_invalid_with_nan(strength) * x)


# The per-leaf functions are jitted so that leaves of equal shape are traced only once.
@jax.jit
def _compute_leaf_value(local: Term, w: jax.Array) -> jax.Array:
    return local._apply_factor(jnp.sum(local.leaf_value(w)))


_compute_leaf_gradient = jax.jit(jax.grad(_compute_leaf_value, argnums=1))


@jax.jit
def _apply_leaf_prox(local: Term, w: jax.Array, step_size: jax.Array) -> jax.Array:
    return local.leaf_prox(w, local._apply_factor(jnp.asarray(step_size, get_real_dtype(w))))


def build_leaf_terms(penalty: Term, params: PyTree) -> list[LeafTerm]:
    """Return the leaf terms of all terms of `penalty` on the tree `params`."""
    return [leaf_term for term in penalty.terms for leaf_term in term._build_leaf_terms(params)]


def collect_leaves(leaf_terms: Iterable[LeafTerm]) -> list[Leaf]:
    """Return the leaves that `leaf_terms` apply to, without duplicates."""
    return list({leaf.index: leaf for x in leaf_terms for leaf in x.leaves}.values())


def get_leaf_arrays(leaf_terms: Iterable[LeafTerm]) -> dict[int, jax.Array]:
    """Return the values of the leaves that `leaf_terms` were built on, in at least float32."""
    return {leaf.index: upcast_to_float32(leaf.value) for leaf in collect_leaves(leaf_terms)}


def _stack_scalars(scalars: list[jax.Array]) -> jax.Array:
    """Stack `scalars` in their common dtype, at least float32. An empty list gives one zero."""
    dtype = promote_dtypes(jnp.float32, *scalars)
    return jnp.stack([jnp.asarray(x, dtype) for x in scalars or [jnp.zeros(())]])


def sum_values(leaf_terms: Iterable[LeafTerm], arrays: Arrays) -> jax.Array:
    return jnp.sum(_stack_scalars([x.compute_value(arrays) for x in leaf_terms]))


def sum_gradients(leaf_terms: Iterable[LeafTerm], arrays: Arrays) -> dict[int, jax.Array]:
    """Return the direction of steepest ascent of `sum_values`, for each affected leaf."""
    totals: dict[int, jax.Array] = {}
    for leaf_term in leaf_terms:
        for index, gradient in leaf_term.compute_gradient(arrays).items():
            # For complex leaves, jax.grad gives the conjugate of what Optax expects.
            ascent = jnp.conj(gradient)
            totals[index] = totals[index] + ascent if index in totals else ascent
    return totals


@jax.jit
def compute_penalty(penalty: Term, params: PyTree) -> jax.Array:
    leaf_terms = build_leaf_terms(penalty, params)
    return sum_values(leaf_terms, get_leaf_arrays(leaf_terms))


@jax.jit
def compute_violation(penalty: Term, params: PyTree) -> jax.Array:
    """Return the largest change that the projection of any constraint makes to an entry."""
    constraints = [x for x in build_leaf_terms(penalty, params) if x.term.is_constraint]
    arrays = get_leaf_arrays(constraints)
    distances = [
        jnp.max(jnp.abs(projected - arrays[index]), initial=0)
        for constraint in constraints
        for index, projected in constraint.prox(arrays, jnp.zeros(())).items()
    ]
    return jnp.max(_stack_scalars(distances))
