"""The sparsity patterns that `structure=` selects, shared by `prune` and `sparsify`.

A pattern defines which weights become zero together:

| `structure=` | class | zeroed together |
|---|---|---|
| `None` | `Unstructured` | a single weight |
| `"2:4"` | `NOfM` | a single weight; N remain in each *run* of M consecutive inputs |
| `(4, 4)` | `Blocks` | a block over the last two axes of the leaf |
| `"units"`, `"channels"` | `OutputUnits` | the weights that produce one output |
| `"inputs"` | `InputUnits` | the weights that read one input |
| `"heads"` | `AttentionHeads` | one head, in all projections of its layer |
| a `TiedUnits` | `TracedUnits` | one unit, in all leaves that the trace ties to it |

`sparsify` sees only the parameter tree, and calls the methods of `SparsityPattern` on leaves.
`prune` sees the trace, and calls those of `WeightPattern` and `UnitPattern`. To add a pattern,
subclass one of those two and add it to `parse_structure`.
"""

import abc
import collections
import dataclasses
import math
import re
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import Interval, Leaf, PyTree
from jaxreg.compression.calibration import Layer
from jaxreg.compression.pruning._cutoffs import (
    ScorePool,
    WeightGroups,
    find_cutoffs,
    is_above_cutoff,
)
from jaxreg.compression.pruning._layer_inference import guess_output_matrices
from jaxreg.selection import (
    Axes,
    Layout,
    LayoutSpec,
    Selector,
    TiedUnits,
    UnitSet,
    drop_singleton_axes,
    find_candidate_layouts,
    get_reduction_axes,
    is_embedding_table,
    resolve_layout,
    select_leaves,
)

type Structure = str | Sequence[int] | TiedUnits | None
type GroupsByLeaf = dict[Leaf, WeightGroups]

TARGET_RANGE = Interval(0, 1, include_low=True)


class KernelBudget(NamedTuple):
    """The non-zeros that `prune` may keep in a kernel of shape (groups, inputs, outputs).

    Attributes:
        keep_count: The number of weights, or of blocks. N:M ignores it.
        block_ids: The index of each weight's block, or None if weights are pruned singly.
    """

    keep_count: int
    block_ids: np.ndarray | None


class SparsityPattern(abc.ABC):
    """A parsed `structure=`. Instances are hashable, so they can be static under `jit`.

    Attributes:
        is_unstructured: Whether every weight is pruned independently of the others.
        is_uniform: Whether the pattern itself fixes the sparsity of every layer.
        removes_outputs: Whether it removes outputs without a trace to identify the model's own.
    """

    is_unstructured: ClassVar[bool] = False
    is_uniform: ClassVar[bool] = False
    removes_outputs: ClassVar[bool] = False

    @abc.abstractmethod
    def get_identity_string(self) -> str:
        """Return the text that identifies the pattern in checkpoints. It must never change."""

    def check_target(self, target: float) -> None:  # noqa: B027
        """Raise `ValueError` if the pattern cannot have the sparsity `target`."""

    def check_default_selection(self, leaves: list[Leaf], layout: LayoutSpec) -> None:  # noqa: B027
        """Raise `ValueError` if the pattern needs a trace to match `prune` on `leaves`."""

    def group_weights(self, leaf: Leaf, layout: LayoutSpec) -> WeightGroups:
        """Return the groups of `leaf`. Raise `ValueError` if the pattern does not fit it."""
        return WeightGroups(leaf.shape)

    def find_dense_tables(self, leaves: list[Leaf], layout: LayoutSpec) -> list[Leaf]:
        """Return the embedding tables among `leaves` that the pattern does not apply to."""
        return []

    def find_protected_axes(self, leaves: list[Leaf], layout: LayoutSpec) -> dict[Leaf, int]:
        """Return the `WeightGroups.protected_axis` that leaves each model output a weight."""
        return {}

    def partition_leaves(self, groups: GroupsByLeaf) -> list[list[int]]:
        """Partition the positions in `groups` into sets of leaves that share their scores."""
        return [[position] for position in range(len(groups))]

    def select_unit_sets(self, params: PyTree, where: Selector | None) -> list[UnitSet]:
        """Return the traced unit sets to prune, if the pattern carries a trace."""
        return []


class WeightPattern(SparsityPattern):
    """A pattern that scatters zeros within kernels, so that every layer keeps its shape."""

    run_length: int = 1

    @property
    def block_size(self) -> int:
        """The number of weights that are pruned together."""
        return 1

    def check_layer(self, layer: Layer) -> None:
        """Raise `ValueError` if the pattern does not fit the kernel of `layer`."""
        self.group_weights(layer.leaf, None)

    def compute_block_ids(self, layer: Layer) -> np.ndarray | None:
        """Return the `block_ids` of the kernel of `layer`."""
        return None

    def compute_kernel_mask(
        self, scores: jax.Array, budget: KernelBudget, ramp: jax.Array, is_exact: jax.Array
    ) -> jax.Array:
        """Return which weights to keep, when a fraction `ramp` of the pruning is applied."""
        keep_count, block_ids = budget
        if block_ids is not None:
            totals = jnp.zeros(scores.size // self.block_size, jnp.float32)
            scores = totals.at[block_ids].add(scores)
        count = keep_count + ((1 - ramp) * (scores.size - keep_count)).astype(int)
        cutoff, ties = find_cutoffs(ScorePool([scores]), count[None], is_exact)
        is_kept = is_above_cutoff(scores, cutoff[0], ties[0])
        return is_kept if block_ids is None else is_kept[block_ids]

    def compute_magnitude_mask(self, kernel: np.ndarray, budget: KernelBudget) -> np.ndarray:
        """Return the mask of the largest weights or blocks. NumPy avoids a compilation."""
        keep_count, block_ids = budget
        order = np.argsort(-sum_blocks(np.square(kernel, dtype=float), block_ids), stable=True)
        is_kept = np.zeros(len(order), bool)
        is_kept[order[:keep_count]] = True
        return is_kept.reshape(kernel.shape) if block_ids is None else is_kept[block_ids]


def sum_blocks(values: np.ndarray, block_ids: np.ndarray | None) -> np.ndarray:
    """Return the sum of `values` in each block, or the flat `values` if there are no blocks."""
    flat = values.ravel()
    return flat if block_ids is None else np.bincount(block_ids.ravel(), flat)


def _split_axes(leaf: Leaf, axes: Axes, length: int, pattern_name: str) -> tuple[int, int]:
    """Return the shape `(count, length)` that the adjacent `axes` of `leaf` reshape to."""
    size = math.prod(leaf.shape[axes[0] : axes[-1] + 1])
    if axes[0] < 0 or size % length:
        subject = f"axis {axes[0]}" if len(axes) == 1 else f"the product of axes {axes}"
        raise ValueError(
            f"{pattern_name} does not divide {leaf.label}, of shape {leaf.shape}: {subject} "
            f"must be a multiple of {length}. Exclude the leaf with where=."
        )
    return size // length, length


@dataclasses.dataclass(frozen=True)
class Unstructured(WeightPattern):
    """Any weight can be zero."""

    is_unstructured = True

    def get_identity_string(self) -> str:
        return "None"


@dataclasses.dataclass(frozen=True)
class NOfM(WeightPattern):
    """Each output keeps `keep_count` weights in every run of `run_length` inputs."""

    keep_count: int
    run_length: int
    is_uniform = True

    def __str__(self) -> str:
        return f"{self.keep_count}:{self.run_length}"

    def get_identity_string(self) -> str:
        return f"NOfM(kept={self.keep_count}, run={self.run_length})"

    def check_target(self, target: float) -> None:
        if abs(target - (expected := 1 - self.keep_count / self.run_length)) > 1e-3:
            raise ValueError(f"structure '{self}' means target={expected:g}, got {target:g}.")

    def check_layer(self, layer: Layer) -> None:
        shape = layer.matmul.graph.shapes[layer.matmul.value]
        input_count = math.prod(shape[axis] for axis in layer.matmul.axes.inputs)
        if input_count % self.run_length:
            raise ValueError(
                f"{self} sparsity does not divide {layer.leaf.label}, which has {input_count} "
                "inputs. Exclude the leaf with where=."
            )

    def group_weights(self, leaf: Leaf, layout: LayoutSpec) -> WeightGroups:
        def find_divisible_axes(candidate: Layout) -> Axes | None:
            # If the runs fit no candidate layout, asking the user for the true one is useless.
            axes = self._find_run_axes(leaf, candidate)
            return None if math.prod(leaf.shape[a] for a in axes) % self.run_length else axes

        axes = self._find_run_axes(leaf, resolve_layout(leaf, layout, find_divisible_axes))
        runs = _split_axes(leaf, axes, self.run_length, f"{self} sparsity")
        shape = (*leaf.shape[: axes[0]], *runs, *leaf.shape[axes[-1] + 1 :])
        return WeightGroups(shape, run_axis=axes[0] + 1)

    def _find_run_axes(self, leaf: Leaf, layout: Layout) -> Axes:
        """Return the last input axis, and as many input axes before it as whole runs need."""
        last_axis = len(leaf.shape) - 1
        inputs = drop_singleton_axes(leaf, layout.inputs) or layout.inputs or (last_axis,)
        start, stop = inputs[-1], inputs[-1] + 1
        while start > inputs[0] and math.prod(leaf.shape[start:stop]) % self.run_length:
            if start - 1 not in inputs and leaf.shape[start - 1] != 1:
                break
            start -= 1
        return tuple(range(start, stop))

    def find_dense_tables(self, leaves: list[Leaf], layout: LayoutSpec) -> list[Leaf]:
        # Hardware uses N:M in matrix products, but not in lookups.
        tables = [leaf for leaf in leaves if is_embedding_table(leaf, layout)]
        if tables and len(tables) == len(leaves):
            raise ValueError(
                f"sparsify has nothing to prune: {tables[0].label} is an embedding table, and "
                "N:M applies to matrix products. Select kernels with where=, or name the "
                f"table's axes: layout={ {tables[0].path: {'inputs': 1, 'outputs': 0}} }."
            )
        return tables

    def compute_run_mask(self, scores: jax.Array, axis: int, ramp: jax.Array) -> jax.Array:
        """Keep the N best `scores` along `axis`, and all above `ramp` times the next best."""
        indices = jax.lax.broadcasted_iota(jnp.int32, scores.shape, axis)
        rank = scaled_rank = jnp.zeros_like(scores, jnp.int32)
        for index in range(self.run_length):
            other = jax.lax.index_in_dim(scores, index, axis)
            is_better = (other > scores) | ((other == scores) & (index < indices))
            rank += is_better.astype(jnp.int32)
            scaled_rank += (ramp * other >= scores).astype(jnp.int32)
        return (rank < self.keep_count) | (scaled_rank <= self.keep_count)

    def compute_kernel_mask(
        self, scores: jax.Array, budget: KernelBudget, ramp: jax.Array, is_exact: jax.Array
    ) -> jax.Array:
        runs = scores.reshape(len(scores), -1, self.run_length, scores.shape[2])
        return self.compute_run_mask(runs, 2, ramp).reshape(scores.shape)

    def compute_magnitude_mask(self, kernel: np.ndarray, budget: KernelBudget) -> np.ndarray:
        runs = abs(kernel).reshape(len(kernel), -1, self.run_length, kernel.shape[2])
        ranks = np.argsort(np.argsort(-runs, 2, stable=True), 2)
        return ranks.reshape(kernel.shape) < self.keep_count


@dataclasses.dataclass(frozen=True)
class Blocks(WeightPattern):
    """Blocks of `height` × `width` weights tile the last two axes of each leaf."""

    height: int
    width: int

    @property
    def block_size(self) -> int:
        return self.height * self.width

    def get_identity_string(self) -> str:
        return f"({self.height}, {self.width})"

    def group_weights(self, leaf: Leaf, layout: LayoutSpec) -> WeightGroups:
        rank, name = len(leaf.shape), f"A block of {self.height, self.width}"
        rows = _split_axes(leaf, (rank - 2,), self.height, name)
        columns = _split_axes(leaf, (rank - 1,), self.width, name)
        return WeightGroups((*leaf.shape[:-2], *rows, *columns), (rank - 1, rank + 1))

    def find_protected_axes(self, leaves: list[Leaf], layout: LayoutSpec) -> dict[Leaf, int]:
        # `group_weights` splits each axis of a matrix in two, which doubles the axis index.
        return {x: 2 * axis for x, axis in guess_output_matrices(leaves, layout).items()}

    def compute_block_ids(self, layer: Layer) -> np.ndarray:
        column_count = layer.leaf.shape[-1]
        rows, columns = np.divmod(layer.flat_indices, column_count)
        block_ids = rows // self.height * (column_count // self.width) + columns // self.width
        return block_ids - block_ids.min()


@dataclasses.dataclass(frozen=True)
class UnitPattern(SparsityPattern):
    """A pattern that removes whole units, so that `compact` can narrow the layers.

    Attributes:
        name: The value of `structure=`.
        axis_role: The field of `Layout` that names the axes along which units are indexed.
    """

    name: str
    axis_role: ClassVar[str]

    def get_identity_string(self) -> str:
        return self.name

    def group_weights(self, leaf: Leaf, layout: LayoutSpec) -> WeightGroups:
        return WeightGroups(leaf.shape, get_reduction_axes(leaf, self.axis_role, layout))

    def filter_unit_sets(self, units: TiedUnits) -> tuple[UnitSet, ...]:
        """Return the sets of the traced `units` that `prune` may remove units from."""
        sets = tuple(x for x in units.sets if self.name in ("units", x.kind))
        if units.sets and not sets:
            raise ValueError(f"The trace has no {self.name} to prune. Its units are:\n{units}")
        return sets


class OutputUnits(UnitPattern):
    """Neurons or output channels. With a trace, `"units"` also includes attention heads."""

    axis_role, removes_outputs = "outputs", True

    def check_default_selection(self, leaves: list[Leaf], layout: LayoutSpec) -> None:
        for leaf in leaves:
            if all(candidate.heads for candidate in find_candidate_layouts(leaf, layout)):
                raise ValueError(
                    f"structure={self.name!r} would zero single outputs of the attention "
                    f"kernel {leaf.label}, but only whole heads can be removed. Pass "
                    "structure=jaxreg.find_units(apply_fn, params, x), or set where=."
                )


class InputUnits(UnitPattern):
    """The inputs of each layer. `prune` refuses this pattern."""

    axis_role = "inputs"


class AttentionHeads(UnitPattern):
    """Attention heads, each of which spans all the projections of its layer."""

    axis_role = "heads"

    def partition_leaves(self, groups: GroupsByLeaf) -> list[list[int]]:
        leaves, layers = list(groups), collections.defaultdict(list)
        for position, leaf in enumerate(leaves):
            layers[leaf.layer[:-1]].append(position)
            first = leaves[layers[leaf.layer[:-1]][0]]
            if groups[leaf].count != groups[first].count:
                raise ValueError(
                    "sparsify removes a head from all of a layer's projections at once, but "
                    f"{first.label} has {groups[first].count} and {leaf.label} has "
                    f"{groups[leaf].count}. Exclude one with where=, or pass "
                    "structure=jaxreg.find_units(apply_fn, params, x)."
                )
        return list(layers.values())


@dataclasses.dataclass(frozen=True)
class TracedUnits(UnitPattern):
    """The result of `find_units`, whose units span leaves and may intersect within one."""

    units: TiedUnits

    def get_identity_string(self) -> str:
        return self.units._compute_digest()

    def select_unit_sets(self, params: PyTree, where: Selector | None) -> list[UnitSet]:
        # `optax.tree.map_params` calls `init` with a tree that has no leaves.
        if not jax.tree.leaves(params):
            return []
        selected = None if where is None else select_leaves(params, where)
        return self.units._select_sets(params, selected)

    def filter_unit_sets(self, units: TiedUnits) -> tuple[UnitSet, ...]:
        if self.units.sets != units.sets:
            raise ValueError("structure holds another model's units. Pass structure='units'.")
        return units.sets


_NAMED_PATTERNS = {
    "units": OutputUnits,
    "channels": OutputUnits,
    "inputs": InputUnits,
    "heads": AttentionHeads,
}


def parse_structure(structure: Structure) -> WeightPattern | UnitPattern:
    """Return the pattern that the argument `structure` selects."""
    if structure is None:
        return Unstructured()
    if isinstance(structure, TiedUnits):
        return TracedUnits("units", structure)
    if isinstance(structure, str):
        if structure in _NAMED_PATTERNS:
            return _NAMED_PATTERNS[structure](structure)
        match = re.fullmatch(r"(\d+):(\d+)", structure)
        if match and 0 < int(match[1]) < int(match[2]) <= 32:
            return NOfM(int(match[1]), int(match[2]))
    elif isinstance(structure, (tuple, list)) and len(structure) == 2 and min(structure) >= 1:
        return Blocks(int(structure[0]), int(structure[1]))
    raise ValueError(
        "structure must be None, 'N:M' such as '2:4' (0 < N < M ≤ 32), a block such as (4, 4), "
        f"the result of find_units, or one of {', '.join(map(repr, _NAMED_PATTERNS))}; "
        f"got {structure!r}."
    )
