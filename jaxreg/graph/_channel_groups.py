"""Channel groups: the units that lie along the same axes, such as the channels of one layer."""

import collections
import dataclasses
from typing import Literal

import numpy as np

from jaxreg.graph._matmuls import WeightMatmul
from jaxreg.graph._rules import Axes
from jaxreg.graph._units import Units, ValueAxis


@dataclasses.dataclass(frozen=True, eq=False)
class ChannelGroup:
    """Interchangeable units: permuting them along all of `axes` preserves the function.

    Attributes:
        members: The units, in ascending order.
        axes: Every axis of the graph that they lie along.
    """

    units: Units
    members: np.ndarray
    axes: frozenset[ValueAxis]

    def get_indices(self, axis: ValueAxis) -> np.ndarray:
        """Return the ascending indices of each member along `axis`, with one row per member."""
        return self.locate_members(self.units.get_axis_units(axis))

    def locate_members(self, units: np.ndarray) -> np.ndarray:
        """Return the ascending indices of each member in `units`, with one row per member."""
        indices = np.flatnonzero(np.isin(units, self.members))
        return indices[np.argsort(units[indices], stable=True)].reshape(len(self.members), -1)

    def has_any_axis(self, value: int, axes: Axes) -> bool:
        return any((value, axis) in self.axes for axis in axes)


def find_channel_groups(units: Units) -> list[ChannelGroup]:
    """Return the groups that have at least two unpinned units."""
    # Hash a unit as the sum of a random number for each of its axes. Units with equal hashes
    # lie along the same axes, equally often.
    rng, hashes = np.random.default_rng(0), np.zeros(len(units.pinned), np.uint64)
    for axis in units.axes:
        np.add.at(hashes, units.get_axis_units(axis), rng.integers(1, 2**63, dtype=np.uint64))

    def get_unpinned_units(axis: ValueAxis) -> np.ndarray:
        axis_units = units.get_axis_units(axis)
        return axis_units[~units.pinned[axis_units]]

    axes_by_hash = collections.defaultdict(set)
    for axis in units.axes:
        for key in np.unique(hashes[get_unpinned_units(axis)]).tolist():
            axes_by_hash[key].add(axis)
    groups = []
    for key, axes in axes_by_hash.items():
        candidates = get_unpinned_units(min(axes))
        members = np.unique(candidates[hashes[candidates] == key])
        if len(members) > 1:
            groups.append(ChannelGroup(units, members, frozenset(axes)))
    return groups


@dataclasses.dataclass(frozen=True, eq=False)
class HiddenGroup:
    """A channel group that kernels produce, and that is no input or output of the model.

    Attributes:
        kind: "heads" if it is a batch axis of a product of two activations, as in attention.
        producers: The matmuls that have it as an output or group axis.
        readers: The matmuls that sum over it.
        has_other_reader: Whether a product without a parameter also sums over it.
    """

    group: ChannelGroup
    kind: Literal["channels", "heads"]
    producers: list[WeightMatmul]
    readers: list[WeightMatmul]
    has_other_reader: bool

    @property
    def producer_axes(self) -> dict[WeightMatmul, int]:
        """The axis of each producer's kernel that the group lies along."""
        pairs = ((x, a) for x in self.producers for a in x.result_axes)
        return {x: axis for x, axis in pairs if (x.value, axis) in self.group.axes}


def find_hidden_groups(units: Units, matmuls: list[WeightMatmul]) -> list[HiddenGroup]:
    """Return the hidden groups in trace order. No two share an entry of a producer's kernel."""
    graph, matmul_ops = units.graph, {x.op for x in matmuls}
    # The axes that products without a parameter sum over, and those that they batch.
    summed, batched = set[ValueAxis](), set[ValueAxis]()
    for op in graph.ops:
        if op.info.contraction and op not in matmul_ops:
            contraction = graph.get_contraction(op)
            summed |= {(op.inputs[0], axis) for axis in contraction.summed_axes[0]}
            if graph.activations.issuperset(op.inputs):
                batched |= {(op.inputs[0], axis) for axis in contraction.batch_axes}

    candidates = []
    for group in find_channel_groups(units):
        producers = [x for x in matmuls if group.has_any_axis(x.value, x.result_axes)]
        if producers and not any(value in graph.inputs for value, _ in group.axes):
            readers = [x for x in matmuls if group.has_any_axis(x.value, x.axes.inputs)]
            kind: Literal["channels", "heads"] = "heads" if group.axes & batched else "channels"
            is_summed = bool(group.axes & summed)
            candidates.append(HiddenGroup(group, kind, producers, readers, is_summed))

    # A kernel may have several output axes, such as (heads, head size). Select groups along
    # only one of them: heads first, and then the outermost axis.
    selected, selected_axes = [], dict[WeightMatmul, int]()
    candidates.sort(key=lambda x: (x.kind != "heads", min(x.producer_axes.values())))
    for x in candidates:
        if all(selected_axes.get(matmul, a) == a for matmul, a in x.producer_axes.items()):
            selected_axes |= x.producer_axes
            selected.append(x)
    return sorted(selected, key=lambda x: (matmuls.index(x.producers[0]), x.group.members[0]))
