"""The user's penalty as a function of `beta`, the coefficients of the standardized columns.

Without `standardize`, columns of different scales need different step sizes in a proximal map,
also within one group. The maps of `GroupLasso` and `MaxNorm` then have no closed form, but
reduce to finding one scalar root per group.
"""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.linear._families import MULTINOMIAL
from jaxreg.linear._solving._design import StandardizedDesign, take_rows
from jaxreg.linear._tables._device import ColumnIndices
from jaxreg.penalties import (
    Arrays,
    GroupedPenalty,
    GroupLasso,
    LeafTerm,
    MaxNorm,
    Penalty,
    Sum,
    apply_joint_proxes,
    build_joint_proxes,
    build_leaf_terms,
    split_smooth,
    sum_gradients,
    sum_values,
)
from jaxreg.selection import Selector, select_leaves, weights

type _NewtonState = tuple[jax.Array, jax.Array, jax.Array]

_MAX_ITERATIONS = 40


@dataclasses.dataclass(frozen=True)
class ScaledPenalty:
    """The function `penalty(factors * beta)`.

    Attributes:
        smooth_terms: The terms without a proximal map, which contribute a gradient.
        prox_terms: The terms with a proximal map.
        factors: Shape (columns, 1). 1 with `standardize`, or else the inverse column scales.
        is_vector: Whether the penalty expects coefficients without an axis of outputs.
    """

    smooth_terms: list[LeafTerm]
    prox_terms: list[LeafTerm]
    factors: jax.Array
    is_vector: bool

    @classmethod
    def from_penalty(cls, penalty: Penalty, design: StandardizedDesign) -> Self:
        data, is_vector = design.data, design.data.family != MULTINOMIAL
        shape = design.scale.shape + (() if is_vector else data.y.shape[1:])
        if data.intercept:
            _check_intercept_not_selected(penalty, shape)
        leaf_terms = bind_penalty(penalty, jnp.zeros(shape, design.scale.dtype))
        smooth_terms, prox_terms = split_smooth(leaf_terms, fold_quadratics=True)
        if not data.standardize:
            prox_terms = list(map(_enable_entry_steps, prox_terms))
        factors = jnp.where(data.standardize | (design.scale == 0), 1, design.inverse_scale)
        return cls(smooth_terms, prox_terms, factors[:, None], is_vector)

    @property
    def is_entrywise(self) -> bool:
        """Whether the penalty is separable, so that it can be restricted to a working set."""
        return not self.smooth_terms and all(x.term.entrywise for x in self.prox_terms)

    @property
    def _has_entry_steps(self) -> bool:
        """Whether every proximal map accepts a separate step size for each entry."""
        return all(x.term.entrywise or isinstance(x, _EntryStepTerm) for x in self.prox_terms)

    @property
    def metric(self) -> jax.Array:
        """The scaling of the rows of `beta` such that `prox` is Euclidean in `beta / metric`.

        It differs from 1 only if a term, such as `Custom`, needs one step size for all of the
        user's coefficients.
        """
        if self._has_entry_steps:
            return jnp.ones_like(self.factors)
        return jnp.min(self.factors) / self.factors

    def select_rows(self, indices: ColumnIndices) -> Self:
        """Restrict an entrywise penalty to the rows `indices` of `beta`."""

        def restrict_term(leaf_term: LeafTerm) -> LeafTerm:
            local = jax.tree.map(lambda x: take_rows(x, indices), leaf_term.local)
            return dataclasses.replace(leaf_term, local=local)

        terms, factors = map(restrict_term, self.prox_terms), take_rows(self.factors, indices)
        return dataclasses.replace(self, prox_terms=list(terms), factors=factors)

    def _squeeze_outputs(self, x: jax.Array) -> jax.Array:
        return x[:, 0] if self.is_vector else x

    def evaluate_prox_terms(self, beta: jax.Array) -> jax.Array:
        arrays = {0: self._squeeze_outputs(self.factors * beta)}
        return sum_values(self.prox_terms, arrays).astype(beta.dtype)

    def evaluate_smooth_terms(self, beta: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the value of `smooth_terms`, and its gradient with respect to `beta`."""
        arrays = {0: self._squeeze_outputs(self.factors * beta)}
        gradient = sum_gradients(self.smooth_terms, arrays).get(0, 0 * arrays[0])
        value = sum_values(self.smooth_terms, arrays).astype(beta.dtype)
        return value, self.factors * gradient.reshape(beta.shape)

    def compute_objective(self, loss: jax.Array, beta: jax.Array) -> jax.Array:
        """Return `loss` plus the whole penalty at `beta`."""
        return loss + self.evaluate_prox_terms(beta) + self.evaluate_smooth_terms(beta)[0]

    def prox(self, z: jax.Array, step: jax.Array) -> jax.Array:
        """Apply the proximal map of `prox_terms` in the variable `z = beta / metric`."""
        scale = self._squeeze_outputs(self.factors * self.metric)
        if not self._has_entry_steps:
            scale = jnp.min(self.factors)
        coef = scale * self._squeeze_outputs(z)
        proxes = build_joint_proxes(self.prox_terms)
        coef = apply_joint_proxes(proxes, {0: coef}, step * scale**2).get(0, coef)
        return (coef / scale).reshape(z.shape)


def _calls_function(node: object) -> bool:
    """Return whether `node`, a selector or one of its fields, contains a user's function."""
    if isinstance(node, Selector):
        node = tuple(vars(node).values())
    return any(map(_calls_function, node)) if isinstance(node, tuple) else callable(node)


def _check_intercept_not_selected(penalty: Penalty, shape: tuple[int, ...]) -> None:
    """Raise if a `where=` of `penalty` selects the bias of a layer with a kernel of `shape`.

    A user's function is written for the coefficient array, so it is not called on the layer.
    """
    layer = {"kernel": np.zeros(shape), "bias": np.zeros(shape[1:])}
    for term in penalty.terms:
        if term.where == weights or _calls_function(term.where):
            continue
        leaves = select_leaves(layer, term.where, allow_empty=True)
        if any(leaf.path == "bias" for leaf in leaves):
            raise ValueError(
                f"where= of {term!r} selects biases, but the intercept is never penalized. "
                "Omit where=, or add a column of ones to X and pass intercept=False."
            )


def bind_penalty(penalty: Penalty, coef: jax.Array) -> list[LeafTerm]:
    """Bind `penalty` to `coef`. The axes of a matrix default to (inputs, outputs)."""
    terms = (
        x._replace(layout="in_out") if isinstance(x, GroupedPenalty) and x.layout is None else x
        for x in penalty.terms
    )
    return build_leaf_terms(Sum(tuple(terms)), coef)


@dataclasses.dataclass(frozen=True, eq=False)
class _EntryStepTerm(LeafTerm):
    """A group term whose `prox` accepts a `step_size` with the shape of the coefficients."""

    def prox(self, arrays: Arrays, step_size: jax.Array) -> Arrays:
        index = self.leaves[0].index
        return {index: _PROXES[type(self.local)](self.local, arrays[index], step_size)}


def _enable_entry_steps(leaf_term: LeafTerm) -> LeafTerm:
    """Return a version of `leaf_term` with per-entry step sizes, if this module has one."""
    if type(leaf_term.term) not in _PROXES:
        return leaf_term
    return _EntryStepTerm(leaf_term.term, leaf_term.local, leaf_term.leaves)


def _broadcast_to_entries(term: GroupedPenalty, group_values: jax.Array) -> jax.Array:
    grouping = term._grouping
    return grouping.broadcast_to_entries(jnp.broadcast_to(group_values, grouping.shape))


@jax.jit
def _shrink_groups(term: GroupLasso, w: jax.Array, steps: jax.Array) -> jax.Array:
    """Return the proximal map of the group lasso `term` at `w`."""
    strengths = _broadcast_to_entries(term, term.strength * term.group_weights)
    thresholds = term._apply_factor(steps) * strengths
    norms = _find_group_roots(term, w, thresholds)
    result = jnp.where(thresholds == 0, w, w * (norms / (norms + thresholds)))
    return jnp.where(result == 0, 0, result)  # Converts -0.0 to 0.0.


@jax.jit
def _project_groups(term: MaxNorm, w: jax.Array, steps: jax.Array) -> jax.Array:
    """Project each group of `w` onto the ball of `term.radius`, in the metric of `steps`."""
    # A projection depends only on the ratios of the steps, which may all be zero.
    max_step = jnp.max(steps)
    ratios = jnp.where(max_step == 0, 1, steps / max_step)
    radii = _broadcast_to_entries(term, term.radius)
    roots = _find_group_roots(term, jnp.where(radii == 0, 0, w / (ratios * radii)), 1 / ratios)
    return jnp.where(radii == 0, 0 * w, w / (1 + roots * ratios))


_PROXES: dict[type, Callable] = {GroupLasso: _shrink_groups, MaxNorm: _project_groups}


def _find_group_roots(term: GroupedPenalty, values: jax.Array, offsets: jax.Array) -> jax.Array:
    """Return, per entry, its group's smallest r ≥ 0 with ‖values / (r + offsets)‖ ≤ 1.

    The reciprocal of that norm is concave in r, so Newton's method converges from below.
    """
    info, grouping = jnp.finfo(values.dtype), term._grouping

    def take_step(state: _NewtonState) -> _NewtonState:
        roots, _, count = state
        divisors = jnp.maximum(grouping.broadcast_to_entries(roots) + offsets, info.tiny)
        squares = (values / divisors) ** 2
        total = grouping.sum_per_group(squares)
        step = (jnp.sqrt(total) - 1) * total / grouping.sum_per_group(squares / divisors)
        step = jnp.where(total <= 1, 0, step)
        return roots + step, jnp.any((total > 1 + 4 * info.eps) & (step > 0)), count + 1

    excess = jnp.maximum(jnp.abs(values) - offsets, 0)
    lower_bound = jnp.sqrt(grouping.sum_per_group(excess**2))
    state = (lower_bound, jnp.array(True), jnp.int32(0))
    state = jax.lax.while_loop(lambda s: s[1] & (s[2] < _MAX_ITERATIONS), take_step, state)
    return grouping.broadcast_to_entries(state[0])
