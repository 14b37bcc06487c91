"""Composes the proximal map of a sum of penalties from the maps of its terms.

The proximal map (prox) of R at w is the x that minimizes ½‖x − w‖² + step_size · R(x). For a
sum on one leaf, it has a closed form in two cases:

- A quadratic term c/2 · ‖x − w₀‖² *folds* into the other terms' map: it moves w to
  (w + step_size·c·w₀) / (1 + step_size·c), and divides the step size by 1 + step_size·c.
- If `b.follows(a)`, the map of a + b is the map of b applied after the map of a.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from jaxreg._core import NON_NEGATIVE, Leaf, PyTree, Scalar, get_real_dtype, multiply_by_real
from jaxreg.penalties._leaf_terms import (
    Arrays,
    LeafTerm,
    Term,
    build_leaf_terms,
    get_leaf_arrays,
)


@dataclasses.dataclass(frozen=True)
class JointProx:
    """The proximal map of the sum of all leaf terms on the same leaves.

    Attributes:
        leaves: One leaf, or all leaves of a `MultiLeafTerm`.
        quadratics: The quadratic terms, which are folded in first.
        maps: The other terms, in the order in which their maps apply.
    """

    leaves: tuple[Leaf, ...]
    quadratics: tuple[LeafTerm, ...]
    maps: tuple[LeafTerm, ...]

    def prox(self, arrays: Arrays, step_size: Scalar) -> Arrays:
        """Apply the map, and return the new values of `leaves`."""
        folded = {}
        for leaf in self.leaves:
            w = arrays[leaf.index]
            # `_check_foldable` ensures that `step` ends up equal for all leaves.
            step = jnp.asarray(step_size, get_real_dtype(w))
            for quadratic in (x for x in self.quadratics if x.indices == (leaf.index,)):
                curvature, center = quadratic.get_quadratic()
                factor = 1 / (1 + step * curvature)
                if center is not None:
                    w = w + multiply_by_real(step * curvature, jnp.asarray(center, w.dtype))
                w, step = multiply_by_real(factor, w), factor * step
            folded[leaf.index] = w
        result: Arrays = folded
        for leaf_term in self.maps:
            result = leaf_term.prox(result, step)
        return result


def split_smooth(
    leaf_terms: list[LeafTerm], *, fold_quadratics: bool = False
) -> tuple[list[LeafTerm], list[LeafTerm]]:
    """Split `leaf_terms` into those applied by their gradient and those applied by their prox.

    Quadratic terms are in the first list, unless `fold_quadratics` is set.
    """
    smooth, proximal = list[LeafTerm](), list[LeafTerm]()
    for leaf_term in leaf_terms:
        uses_prox = leaf_term.term.has_prox and (fold_quadratics or not leaf_term.is_quadratic)
        (proximal if uses_prox else smooth).append(leaf_term)
    return smooth, proximal


def build_joint_proxes(leaf_terms: Iterable[LeafTerm]) -> list[JointProx]:
    """Group `leaf_terms` by leaf. Raise `ValueError` if a sum has no closed-form prox."""
    quadratics: dict[int, list[LeafTerm]] = collections.defaultdict(list)
    maps: dict[int, list[LeafTerm]] = collections.defaultdict(list)
    leaves = {}
    for leaf_term in leaf_terms:
        if not leaf_term.term.has_prox:
            raise ValueError(
                f"{leaf_term.term!r} has no proximal map. jaxreg.proximal, jaxreg.penalize and "
                "jaxreg.minimize apply such a term through its gradient."
            )
        for leaf in leaf_term.leaves:
            leaves[leaf.index] = leaf
            (quadratics if leaf_term.is_quadratic else maps)[leaf.index].append(leaf_term)

    joints = []
    for index, leaf in sorted(leaves.items()):
        ordered = _sort_maps(maps[index], leaf)
        joint_leaves = ordered[0].leaves if ordered else (leaf,)
        if index == joint_leaves[0].index:  # A MultiLeafTerm is added once, at its first leaf.
            folded = tuple(leaf_term for x in joint_leaves for leaf_term in quadratics[x.index])
            joints.append(JointProx(joint_leaves, folded, ordered))
            _check_foldable(joints[-1])
    return joints


def _sort_maps(leaf_terms: list[LeafTerm], leaf: Leaf) -> tuple[LeafTerm, ...]:
    """Order the terms on `leaf` so that each `follows` all earlier ones, or raise."""
    ordered = sorted(
        leaf_terms, key=lambda a: sum(a.term.follows(b.term) for b in leaf_terms if b is not a)
    )
    for first, second in itertools.combinations(ordered, 2):
        if not second.term.follows(first.term):
            raise _make_sum_error(first, second, leaf, "Give them disjoint leaves with where=.")
    return tuple(ordered)


def _check_foldable(joint: JointProx) -> None:
    """Raise unless folding leaves one step size for all entries that a map couples."""
    for coupled in (leaf_term for leaf_term in joint.maps if not leaf_term.term.entrywise):
        for quadratic in joint.quadratics:
            covered = {x.indices for x in joint.quadratics if x.term is quadratic.term}
            curvature, _ = quadratic.term.leaf_quadratic()
            is_uniform = len(joint.leaves) == 1 or (
                len(covered) == len(joint.leaves) and jnp.isscalar(curvature)
            )
            if quadratic.get_quadratic()[0].size > 1 or not is_uniform:
                fix = "Give the quadratic term one scalar strength on all coupled entries."
                raise _make_sum_error(coupled, quadratic, quadratic.leaves[0], fix)


def _make_sum_error(first: LeafTerm, second: LeafTerm, leaf: Leaf, fix: str) -> ValueError:
    return ValueError(
        f"{first.term!r} and {second.term!r} both apply to {leaf.label}, and their sum "
        f"has no closed-form proximal map. {fix}"
    )


def apply_joint_proxes(
    joints: Iterable[JointProx], arrays: Arrays, step_size: Scalar
) -> Arrays:
    return {i: x for joint in joints for i, x in joint.prox(arrays, step_size).items()}


@jax.jit
def apply_prox(penalty: Term, params: PyTree, step_size: Scalar) -> Arrays:
    """Return the new values of the leaves that `penalty` selects, in their original dtypes."""
    leaf_terms = build_leaf_terms(penalty, params)
    dtypes = {x.index: x.value.dtype for leaf_term in leaf_terms for x in leaf_term.leaves}
    step_size = NON_NEGATIVE.replace_invalid_with_nan(jnp.asarray(step_size))
    joints = build_joint_proxes(leaf_terms)
    results = apply_joint_proxes(joints, get_leaf_arrays(leaf_terms), step_size)
    return {index: x.astype(dtypes[index]) for index, x in results.items()}
