"""Defines `GroupLasso`, on groups within one leaf or on tied units that span several leaves.

Its proximal map is block soft thresholding: it reduces the norm of each group by a threshold,
and sets the group to zero if its norm is smaller.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import (
    NON_NEGATIVE,
    STATIC,
    Leaf,
    PyTree,
    compute_squared_modulus,
    convert_lists_to_arrays,
    flatten_with_paths,
    multiply_by_real,
)
from jaxreg.penalties._families._grouped import (
    GroupedPenalty,
    GroupSpec,
    IdGroups,
    compute_safe_sqrt,
    scale_entries,
)
from jaxreg.penalties._labels import strip_labels
from jaxreg.penalties._leaf_terms import Arrays, LeafTerm, MultiLeafTerm
from jaxreg.penalties._settings import Setting, check_no_schedule
from jaxreg.selection import TiedUnits, UnitIndexer, select_leaves, weights


class GroupLasso(GroupedPenalty):
    """The group lasso, strength · Σ ω_g‖w_g‖, which zeroes whole groups.

    The sum is over the groups g, and ‖w_g‖ is the Euclidean norm of a group's entries.

    Args:
        strength: At least 0: a number, an array, a pytree of them or a schedule. It must be
            the same within a group.
        groups: `"outputs"` (units or channels; the default), `"inputs"` or `"heads"`. Or the
            result of `find_units`: then a group is a unit in all the kernels that produce it,
            with its biases and norm entries.
        where: The leaves that it applies to; see `select`. The weights by default.
        allow_empty: Accept a selection that matches nothing.
        axis: Instead of `groups`, the axes that each norm is taken over.
        group_ids: Instead of `groups`, a label for each entry: an array that broadcasts
            against the leaf, or a tree of them.
        layout: `"in_out"` or `"out_in"`, if the tree is ambiguous; or a dict from path
            globs to these, or to axes such as `{"inputs": 0, "outputs": (1, 2)}`; or the result
            of `find_units`.
        group_weights: ω: `"sqrt_size"`, None for 1, or an array with one entry per group (in
            the order of the sorted labels, or a Series by label), or a tree of them.

    References:
        Yuan and Lin (2006), "Model Selection and Estimation in Regression with Grouped
        Variables".

    Examples:
        >>> rows = jnp.array([[0.0, 0.0], [3.0, 4.0]])
        >>> float(GroupLasso(1.0, axis=1, group_weights=None)(rows))
        5.0
    """

    strength: Setting
    groups: GroupSpec = dataclasses.field(default=None, metadata=STATIC)
    group_weights: Setting = dataclasses.field(
        default="sqrt_size",
        kw_only=True,
        metadata={"range": NON_NEGATIVE, "per_group": True, "options": ("sqrt_size",)},
    )

    def __post_init__(self) -> None:
        if not isinstance(self.group_weights, str):
            vars(self)["group_weights"] = convert_lists_to_arrays(self.group_weights)
        super().__post_init__()
        if self.group_ids is not None:
            names = [[grouping.names for grouping in self.group_ids[1]]]
            factors = strip_labels("GroupLasso group_weights", self.group_weights, names)
            vars(self)["group_weights"] = factors
        if self._spans_leaves and not isinstance(self.group_weights, str | None):
            raise ValueError("With groups=units, group_weights must be 'sqrt_size' or None.")

    def _build_leaf_terms(self, params: PyTree) -> list[LeafTerm]:
        if not isinstance(self.groups, TiedUnits):
            return super()._build_leaf_terms(params)
        check_no_schedule("GroupLasso strength", self.strength)
        if not jnp.isscalar(self.strength):
            raise ValueError("With groups=units, GroupLasso strength must be a scalar.")
        if not (selected := select_leaves(params, self.where, allow_empty=self.allow_empty)):
            return []
        sets = self.groups._select_sets(params, None if self.where == weights else selected)
        # Excludes the "reads" slices: they would overlap with the next layer's groups.
        indexer = UnitIndexer(sets, flatten_with_paths(params), ("makes", "adjusts"))
        return [_TiedUnitsLeafTerm(self, self, tuple(indexer.leaves), indexer)]

    def for_leaf(self, leaf: Leaf) -> Self:
        local = super().for_leaf(leaf)
        grouping, factors = local._grouping, local.group_weights
        if factors is None or isinstance(factors, str):
            factors = np.sqrt(grouping.sizes) if factors else 1
        elif factors.ndim:
            if np.squeeze(factors).shape != tuple(n for n in grouping.shape if n != 1):
                raise ValueError(
                    f"group_weights has shape {factors.shape}, but {leaf.label} has {grouping}."
                )
            factors = factors.reshape(grouping.shape)
        return local._replace(group_weights=jnp.asarray(factors, local.strength.dtype))

    def leaf_value(self, w: jax.Array) -> jax.Array:
        return self.strength * self.group_weights * self._compute_norms(w)

    def leaf_prox(self, w: jax.Array, step_size: jax.Array) -> jax.Array:
        if jnp.ndim(step_size) and isinstance(self._grouping, IdGroups):
            # `proximal` passes one step size per entry, which is constant within a group.
            step_size = self._average_groups(step_size)
        threshold = step_size * self.strength * self.group_weights
        return self._scale_groups(w, _compute_shrinkage(self._compute_norms(w), threshold))


def _compute_shrinkage(norms: jax.Array, threshold: jax.Array) -> jax.Array:
    """Return the factors max(0, 1 − threshold / norms), with finite gradients at norm 0."""
    is_zeroed = (norms <= threshold) & (threshold > 0)
    divisors = jnp.where(is_zeroed | (norms == 0), 1, norms)
    return jnp.where(is_zeroed, 0, 1 - threshold / divisors)


@dataclasses.dataclass(frozen=True, eq=False)
class _TiedUnitsLeafTerm(MultiLeafTerm):
    """A `GroupLasso` whose groups are the units of `indexer`."""

    indexer: UnitIndexer

    def _compute_norms_and_strengths(self, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
        squares = {index: compute_squared_modulus(arrays[index]) for index in self.indices}
        norms = compute_safe_sqrt(self.indexer.sum_per_unit(squares))
        factors = np.sqrt(self.indexer.entry_counts) if self.local.group_weights else 1
        return norms, self._apply_strength(jnp.asarray(factors, norms.dtype))

    def compute_value(self, arrays: Arrays) -> jax.Array:
        return jnp.sum(jnp.multiply(*self._compute_norms_and_strengths(arrays)))

    def prox(self, arrays: Arrays, step_size: jax.Array) -> Arrays:
        norms, strengths = self._compute_norms_and_strengths(arrays)
        factors = _compute_shrinkage(norms, multiply_by_real(step_size, strengths))
        return {
            x.index: scale_entries(self.indexer.broadcast_to_leaf(x, factors), arrays[x.index])
            for x in self.leaves
        }
