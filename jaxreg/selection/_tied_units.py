"""Defines the result of `find_units`, and maps between leaves and per-unit arrays.

A *unit* is a channel or an attention head. It occupies slices of several leaves: the outputs of
the kernels that produce it, entries of biases and scales, and the inputs of the kernels that
consume it. These slices are *tied*: they can only be removed together.

The records hold plain values, so that `jit` can hash and compare them. Checkpoints store a hash
of `repr(TiedUnits.sets)`, so the class names, field names and values of `UnitSet` and `Slices`
are part of the checkpoint format.
"""

import dataclasses
import functools
import hashlib
import operator
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import (
    Leaf,
    PyTree,
    escape_control_characters,
    flatten_with_paths,
    format_table,
    join_truncated,
)
from jaxreg.selection._layout_spec import LayoutTable

type SliceRole = Literal["makes", "reads", "adjusts"]


class Slices(NamedTuple):
    """The location of the units of one `UnitSet` in one leaf.

    Attributes:
        path: The path of the leaf.
        shape: The shape of the leaf.
        layer: The index along the leaf's first axis if that is a stack of layers, else None.
        axis: The axis along which the units lie.
        role: "makes" for a kernel that produces the units, "reads" for one that consumes them,
            and "adjusts" for a bias or a normalization parameter.
        places: The bytes of an int32 array of indices along `axis`, with one row per unit.
    """

    path: str
    shape: tuple[int, ...]
    layer: int | None
    axis: int
    role: SliceRole
    places: bytes

    @property
    def name(self) -> str:
        return (self.path or "(array)") + ("" if self.layer is None else f"[{self.layer}]")


class UnitSet(NamedTuple):
    """`size` interchangeable units, such as the channels or the heads of one layer."""

    kind: Literal["channels", "heads"]
    size: int
    slices: tuple[Slices, ...]

    @property
    def producer_paths(self) -> set[str]:
        """The paths of the kernels whose outputs are these units."""
        return {x.path for x in self.slices if x.role == "makes"}

    @property
    def stack_key(self) -> frozenset[Slices]:
        """Equal for corresponding sets in the layers of a stack, which must keep one width."""
        return frozenset(x._replace(layer=x.layer and 0) for x in self.slices)


@dataclasses.dataclass(frozen=True, repr=False)
class TiedUnits:
    """The result of `find_units`. It prints as a table, and compares by value.

    Attributes:
        sets: The sets of units. Each has a `kind` ("channels" or "heads"), its `size` in
            units, and its `slices`. Those have a leaf's `path`, the `axis`, the `layer` in a
            stack, and a `role`.
        layouts: The axes of every kernel, in the form that `layout=` takes.
        kept_by: The operations that prevent the removal of channels, because they mix channels
            or are not supported.

    Examples:
        >>> net = lambda p, x: jax.nn.relu(x @ p["W1"]) @ p["W2"]
        >>> params = {"W1": jnp.ones((2, 8)), "W2": jnp.ones((8, 1))}
        >>> [(x.kind, x.size) for x in jaxreg.find_units(net, params, jnp.ones(2)).sets]
        [('channels', 8)]
    """

    sets: tuple[UnitSet, ...]
    layouts: LayoutTable
    kept_by: tuple[str, ...] = dataclasses.field(compare=False)

    def _select_sets(self, params: PyTree, selected: list[Leaf] | None) -> list[UnitSet]:
        """Return the sets whose producers are all in `selected`, or in `params` if it is None.

        Raises `ValueError` if `params` is not the traced tree, or if no set qualifies.
        """
        leaves = {leaf.path: leaf for leaf in flatten_with_paths(params)}
        for slices in (x for unit_set in self.sets for x in unit_set.slices):
            leaf = leaves.get(slices.path)
            is_missing = leaf is None and slices.role == "makes"
            if is_missing or (leaf and leaf.is_float and leaf.shape != slices.shape):
                actual = f"have it in shape {leaf.shape}" if leaf else "have no such leaf"
                raise ValueError(
                    f"The units were found with {slices.path!r} of shape {slices.shape}, but "
                    f"these parameters {actual}. Give find_units the same tree that is trained."
                )
        candidates = leaves.values() if selected is None else selected
        paths = {leaf.path for leaf in candidates if leaf.is_float}
        if complete := [x for x in self.sets if x.producer_paths <= paths]:
            return complete
        if partial := [x.producer_paths for x in self.sets if x.producer_paths & paths]:
            raise ValueError(
                f"The outputs of {join_truncated(sorted(map(repr, partial[0])), ', ', 8)} are "
                "tied, and can only be removed together. Select all these kernels with where=."
            )
        cause = f" Channels are kept by {self._format_kept_by()}." if self.kept_by else ""
        raise ValueError(
            "No selected kernel produces removable units. A model's own outputs are never "
            f"removed.{cause} Print jaxreg.find_units(...) to list the removable units."
        )

    def _format_kept_by(self) -> str:
        return join_truncated(list(map(escape_control_characters, self.kept_by)), ", ", 12)

    def _compute_digest(self) -> str:
        """Return the hash of `sets` that checkpoints store."""
        return hashlib.sha256(repr(self.sets).encode()).hexdigest()[:16]

    def __repr__(self) -> str:
        rows = [
            (*(("", "", "") if i else (number, size, kind)), x.role, x.name, x.axis)
            for number, (kind, size, slices) in enumerate(self.sets)
            for i, x in enumerate(slices)
        ]
        table = format_table(("set", "units", "kind", "role", "leaf", "axis"), rows)
        return f"{table}\nchannels kept by: {self._format_kept_by()}" if self.kept_by else table


class UnitIndexer:
    """Numbers the units of `sets` from 0, to convert between leaves and per-unit arrays.

    Only the slices that have one of `roles` and lie in one of `leaves` count.

    Attributes:
        starts: The id of the first unit of each set, followed by `count`.
        count: The total number of units.
        ids: For each leaf and unit axis, an array of unit ids that broadcasts against the leaf.
            Entries that belong to no unit have the id `count`.
    """

    def __init__(
        self, sets: list[UnitSet], leaves: list[Leaf], roles: tuple[SliceRole, ...]
    ) -> None:
        self.starts = np.cumsum([0, *(unit_set.size for unit_set in sets)])
        self.count = int(self.starts[-1])
        self.ids: dict[Leaf, dict[int, np.ndarray]] = {}
        leaf_by_path = {leaf.path: leaf for leaf in leaves if leaf.is_float}
        for start, (_, size, slices) in zip(self.starts, sets, strict=False):
            for x in (x for x in slices if x.role in roles and x.path in leaf_by_path):
                axes = {x.axis} if x.layer is None else {0, x.axis}
                shape = [n if axis in axes else 1 for axis, n in enumerate(x.shape)]
                ids_by_axis = self.ids.setdefault(leaf_by_path[x.path], {})
                ids = ids_by_axis.setdefault(x.axis, np.full(shape, self.count, np.int32))
                indices = np.frombuffer(x.places, np.int32).reshape(size, -1)
                layer_ids = ids.reshape(-1, x.shape[x.axis])[x.layer or 0]  # A view.
                layer_ids[indices] = start + np.arange(size)[:, None]

    @property
    def leaves(self) -> list[Leaf]:
        """The leaves that contain units, in tree order."""
        return sorted(self.ids, key=lambda leaf: leaf.index)

    @property
    def entry_counts(self) -> np.ndarray:
        """The number of array entries in each unit."""
        counts = np.zeros(self.count + 1)
        for leaf, ids_by_axis in self.ids.items():
            for ids in ids_by_axis.values():
                np.add.at(counts, ids, np.prod(leaf.shape) / ids.size)
        return counts[:-1]

    def sum_per_unit(self, arrays: Mapping[int, jax.Array]) -> jax.Array:
        """Sum the entries of each unit in `arrays`, which are keyed by leaf index."""
        dtype = jnp.result_type(*(arrays[leaf.index] for leaf in self.ids))
        totals = jnp.zeros(self.count + 1, dtype)
        for leaf, ids_by_axis in self.ids.items():
            for ids in ids_by_axis.values():
                axes = tuple(axis for axis, size in enumerate(ids.shape) if size == 1)
                sums = arrays[leaf.index].sum(axes, keepdims=True)
                if any((sharding := jax.typeof(sums).sharding).spec):
                    # Scatter has no Explicit-mode sharding rule for sharded updates.
                    sums = jax.reshard(sums, sharding.update(spec=jax.P()))
                totals = totals.at[ids].add(sums)
        return totals[:-1]

    def broadcast_to_leaf(self, leaf: Leaf, per_unit: Any) -> Any:
        """Return, for each entry of `leaf`, the product of `per_unit` over the entry's units.

        `per_unit` is a NumPy or JAX array. The result has its type, broadcasts against `leaf`,
        and is 1 for entries outside all units.
        """
        array_api = per_unit.__array_namespace__()
        padded = array_api.concat([per_unit, array_api.ones(1, per_unit.dtype)])
        return functools.reduce(operator.mul, (padded[ids] for ids in self.ids[leaf].values()))
