"""Determines which leaves `sparsify` prunes, and how many non-zeros they may keep.

The *selected* leaves are those that `where=` or the tied units name. Of these, the *spared*
leaves are frozen leaves and output layers, and the others are *pruned*. All of this is static.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import Leaf, PyTree, Scalar, flatten_with_paths, is_float, is_traced
from jaxreg.compression.pruning._layer_inference import create_output_error, find_output_layers
from jaxreg.compression.pruning._patterns import GroupsByLeaf, SparsityPattern
from jaxreg.selection import LayoutSpec, Selector, UnitSet, select_leaves, weights
from jaxreg.transforms import SPARSIFY_CONSTRAINT_HINT, ChainProperties


@dataclasses.dataclass(frozen=True)
class SparsifyOptions:
    """The static arguments of `sparsify`.

    Attributes:
        target: None if it is traced. A concrete target gives an exact count of zeros.
    """

    pattern: SparsityPattern
    where: Selector | None
    layout: LayoutSpec
    per_layer: bool
    target: float | None

    def select_leaves(self, params: PyTree) -> tuple[list[Leaf], list[UnitSet]]:
        """Return the leaves of `params` that get latent weights, and any sets of tied units."""
        if unit_sets := self.pattern.select_unit_sets(params, self.where):
            paths = _get_paths(unit_sets)
            leaves = [x for x in flatten_with_paths(params) if x.path in paths and x.is_float]
            return leaves, unit_sets
        return [leaf for leaf in select_leaves(params, self.where) if _get_size(leaf)], []

    def find_spared_outputs(self, leaves: list[Leaf]) -> list[Leaf]:
        """Return the output layers among `leaves`, unless `where` names leaves explicitly."""
        if not (leaves and self.pattern.removes_outputs and self.where in (None, weights)):
            return []
        # A single array is not a model with an output layer, so it is the array to prune.
        is_single_array = sum(map(is_float, leaves[0].tree.values.values())) == 1
        if is_single_array or (len(leaves) == 1 and self.where is not None):
            return []
        return find_output_layers(leaves, self.layout)


def _get_size(leaf: Leaf) -> int:
    return math.prod(leaf.shape)


def _get_paths(unit_sets: list[UnitSet]) -> set[str]:
    return {x.path for unit_set in unit_sets for x in unit_set.slices}


class SparsifyScope:
    """The selected leaves of `params`, divided into `pruned` and `spared` ones.

    `chain` describes the inner optimizer.

    Attributes:
        cutoff_indices: The index in `Cutoffs` of each pruned leaf, or of each of `unit_sets`.
        totals: The counts of weights, or of tied units, that the target is a fraction of: one
            in total, or one per set with `per_layer`.
        reserved: The number of weights in spared output layers, which count as non-zeros.
        groups: The groups of each pruned leaf. Empty for tied units.
        leaf_sets: The positions in `pruned` of the leaves that share their scores.
        unit_sets: The sets of tied units to prune.
        dense_tables: The embedding tables, pruned or spared, that a new run leaves dense.
    """

    def __init__(
        self, options: SparsifyOptions, chain: ChainProperties, params: PyTree
    ) -> None:
        selected, unit_sets = options.select_leaves(params)
        self.groups: GroupsByLeaf = {}
        self.unit_sets: list[UnitSet] = []
        self.dense_tables: list[Leaf] = []
        outputs: list[Leaf] = []
        if unit_sets:
            is_trained = [chain.frozen.isdisjoint(x.producer_paths) for x in unit_sets]
            self.cutoff_indices = np.flatnonzero(is_trained)
            self.unit_sets = [unit_sets[i] for i in self.cutoff_indices]
            paths = _get_paths(self.unit_sets) - chain.frozen
            self.pruned = [x for x in selected if x.path in paths]
        else:
            groups = self._group_weights(options, chain, selected)
            spared_outputs = set(options.find_spared_outputs(selected))
            outputs = [x for x in groups if x in spared_outputs]
            self.groups = {leaf: x for leaf, x in groups.items() if leaf not in spared_outputs}
            self.cutoff_indices = np.flatnonzero([x in self.groups for x in selected])
            self.pruned = list(self.groups)
        self.spared = sorted(set(selected) - set(self.pruned), key=lambda x: x.index)
        self.leaf_sets = options.pattern.partition_leaves(self.groups)
        set_sizes = [sum(_get_size(self.pruned[i]) for i in x) for x in self.leaf_sets]
        self.totals = set_sizes or [x.size for x in self.unit_sets]
        self.reserved = 0
        if not (options.per_layer or options.pattern.is_uniform):
            self.reserved = sum(map(_get_size, outputs))
            self.totals = [sum(self.totals) + self.reserved]
        self._validate(options, chain, outputs)

    def _group_weights(
        self, options: SparsifyOptions, chain: ChainProperties, selected: list[Leaf]
    ) -> GroupsByLeaf:
        """Return the groups of the `selected` leaves that train, and set `dense_tables`."""
        pattern, layout = options.pattern, options.layout
        trained = [x for x in selected if x.path not in chain.frozen]
        if options.where is None:
            pattern.check_default_selection(trained, layout)
        self.dense_tables, groups = pattern.find_dense_tables(trained, layout), {}
        for leaf in trained:
            try:
                groups[leaf] = pattern.group_weights(leaf, layout)
            except ValueError:
                # A table has groups only for stored runs that prune it, and those fit it.
                if leaf not in self.dense_tables:
                    raise
        if options.where in (None, weights):
            axes = pattern.find_protected_axes(selected, layout)
            for leaf in axes.keys() & groups.keys():
                groups[leaf] = dataclasses.replace(groups[leaf], protected_axis=axes[leaf])
        return groups

    def compute_budgets(self, target: Scalar) -> np.ndarray | jax.Array:
        """Return the non-zeros left for the pruned leaves after round(target · total) zeros."""
        if not is_traced(target):
            return np.array([n - round(float(target) * n) for n in self.totals]) - self.reserved
        # Splitting both factors at 4096 keeps the leading digits of their product exact.
        target, zero_counts = jnp.asarray(target, float), []
        for total in self.totals:
            high, low = divmod(total, 4096)
            whole, fraction = divmod(target * 4096, 1)
            remainder = jnp.rint(fraction * high + target * low).astype(int)
            zero_counts.append(whole.astype(int) * high + remainder)
        return jnp.array(self.totals, int) - jnp.stack(zero_counts) - self.reserved

    def _validate(
        self, options: SparsifyOptions, chain: ChainProperties, outputs: list[Leaf]
    ) -> None:
        """Raise `ValueError` if the target cannot be met while `outputs` are spared."""
        largest = max(map(_get_size, self.pruned), default=0)
        if largest >= 2**31 or max(self.totals, default=0) > jnp.iinfo(int).max:
            raise ValueError(
                "sparsify supports fewer than 2³¹ weights per leaf. The same limit applies to "
                "the total, unless per_layer=True or jax_enable_x64 is set."
            )
        if outputs and not self.pruned:
            raise create_output_error("Every selected layer is an output layer", outputs)
        if self.spared and not self.pruned:
            raise ValueError(
                f"sparsify has nothing to prune: its optimizer freezes {self.spared[0].label} "
                "and every other selected leaf. To prune without training, use optax.sgd(0)."
            )
        minimum, target = sum(x.size for x in self.groups.values()), options.target
        if self.reserved and target and self.compute_budgets(target)[0] < minimum:
            cause = f"target={target:g} leaves too few weights outside the output layers"
            raise create_output_error(cause, outputs)
        for leaf in (x for x in self.pruned if x.path in chain.constrained):
            raise ValueError(
                f"The constraint on {leaf.label} would be broken by the longer steps of "
                f"{SPARSIFY_CONSTRAINT_HINT}"
            )
