"""Units: the sets of indices, along axes all over a graph, that can only be removed together.

Each index along each axis of each value is a *node*. The tie rules of the operations connect
nodes, and a *unit* is a connected component, identified by its lowest node. A hidden neuron and
an attention head are units. A mask `is_live`, indexed by unit, says which units are kept.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jaxreg.graph._graph import Graph, Op
from jaxreg.graph._param_views import find_stack_layers
from jaxreg.graph._rules import KeptIndices, compute_size

type ValueAxis = tuple[int, int]
"""A value of a graph, and one of its axes."""
type _Edges = tuple[np.ndarray, np.ndarray]
"""Two arrays of nodes that are connected index by index."""
type KeptByValue = Mapping[int, KeptIndices]


def gather_kept_indices[Array: (jax.Array, np.ndarray)](x: Array, kept: KeptIndices) -> Array:
    """Return `x` restricted to `kept` along each axis, or `x` itself if nothing is removed."""
    for axis, indices in enumerate(kept):
        if (count := len(indices)) == x.shape[axis]:
            continue
        if isinstance(x, jax.Array) and indices[-1] < count:
            x = jax.lax.slice_in_dim(x, 0, count, axis=axis)
        else:
            x = x.take(indices, axis, mode="clip")
    return x


class Units:
    """The units of a graph. They depend only on shapes, not on the values of the parameters.

    Attributes:
        axes: Every axis of every value.
        pinned: The mask of the units that cannot be removed, whatever the parameters are.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.axes = [(v, a) for v, shape in enumerate(graph.shapes) for a in range(len(shape))]
        offsets = [0, *itertools.accumulate(graph.shapes[v][a] for v, a in self.axes)]
        self._nodes = dict(zip(self.axes, map(np.arange, offsets, offsets[1:]), strict=True))
        params = set(graph.params)
        # The axes that derive from an axis of a parameter.
        self._channels = {axis for axis in self.axes if axis[0] in params}
        # The axes that an operation does not tie, each with that operation.
        self._untied_axes: list[tuple[Op, ValueAxis]] = []
        edges = [edge for op in graph.ops for edge in self._connect_op(op)]
        self._unit_by_node = _label_components(offsets[-1], edges)

        self.pinned = np.ones(offsets[-1], bool)
        for value in graph.params:
            for units in self.get_value_units(value):
                self.pinned[units] = False
        fixed = [x for x in self.axes if x[0] in graph.fixed_values or len(self._nodes[x]) == 1]
        for axis in fixed + [axis for _, axis in self._untied_axes]:
            self.pinned[self.get_axis_units(axis)] = True
        for value in graph.params:
            self._pin_unread_suffix(value)

    def get_axis_units(self, axis: ValueAxis) -> np.ndarray:
        """Return the unit of each index along `axis`."""
        return self._unit_by_node[self._nodes[axis]]

    def get_value_units(self, value: int) -> list[np.ndarray]:
        """Return, for each axis of `value`, the unit of each index."""
        return [self.get_axis_units((value, a)) for a in range(len(self.graph.shapes[value]))]

    def get_kept_indices(self, value: int, is_live: np.ndarray) -> KeptIndices:
        return [np.flatnonzero(is_live[units]) for units in self.get_value_units(value)]

    def get_kept_shape(self, value: int, is_live: np.ndarray) -> tuple[int, ...]:
        return tuple(map(len, self.get_kept_indices(value, is_live)))

    def matches_kept_indices(self, is_live: np.ndarray, kept: Sequence[KeptIndices]) -> bool:
        """Return whether `is_live` keeps exactly the indices `kept` of each parameter."""
        return all(
            all(map(np.array_equal, indices, self.get_kept_indices(value, is_live)))
            for value, indices in zip(self.graph.params, kept, strict=True)
        )

    def infer_live_mask(self, kept: Sequence[KeptIndices]) -> np.ndarray | None:
        """Return the mask that keeps the indices `kept` of each parameter.

        The result is None if this graph pins a removed index, or ties one to a kept index.
        """
        is_live = np.ones_like(self.pinned)
        for value, axes in zip(self.graph.params, kept, strict=True):
            for units, indices in zip(self.get_value_units(value), axes, strict=True):
                is_live[np.delete(units, indices)] = False
        is_valid = self.matches_kept_indices(is_live, kept) and is_live[self.pinned].all()
        return is_live if is_valid else None

    def describe_pinning_ops(self) -> list[str]:
        """Return the labels of the operations that prevent the removal of channels."""
        # Skip the spatial axes of a convolution and the layer axis of a stack: neither is
        # expected to shrink.
        labels = (
            op.label
            for op, (value, axis) in self._untied_axes
            if (value, axis) in self._channels and op.name != "conv_general_dilated"
            if axis or not find_stack_layers(self.graph, value)
        )
        return list(dict.fromkeys(labels))

    def _pin_unread_suffix(self, value: int) -> None:
        """Pin the end of a table that is read as `table[:length]`, for longer inputs."""
        readers = self.graph.readers[value]
        limits = [op.params["limit_indices"] for op in readers if op and op.name == "slice"]
        if limits and len(limits) == len(readers):
            for axis, limit in enumerate(np.max(limits, 0)):
                self.pinned[self.get_axis_units((value, axis))[limit:]] = True

    def _connect_op(self, op: Op) -> list[_Edges]:
        """Return the arrays of nodes that `op` ties, and record its channel and untied axes."""
        if not (values := op.inputs + op.outputs):
            return []
        signature = self.graph.get_signature(op)
        shapes = signature.shapes
        if op.name == "reshape":
            channels = [a for a in range(len(shapes[0])) if (values[0], a) in self._channels]
            indexed = _find_indexed_axes(self.graph, op.outputs[0])
            signature = signature._replace(channel_axes=channels, indexed_axes=indexed)
        untied = {(slot, a) for slot, x in enumerate(shapes) for a in range(len(x)) if x[a] > 1}
        edges = []
        for tie in op.info.tie_rule(signature) if op.info.tie_rule else ():
            ends = [(values[slot], axis) for slot, axis in (tie.first, tie.second)]
            first, second = (self._nodes[axis] for axis in ends)
            if tie.mapping is None and len(first) != len(second):
                continue  # One end is a broadcast of the other.
            untied -= {tie.first, tie.second}
            edges.append((first, second if tie.mapping is None else second[tie.mapping]))
            if not self._channels.isdisjoint(ends):
                self._channels.update(axis for axis in ends if axis[0] in op.outputs)
        self._untied_axes += [(op, (values[slot], axis)) for slot, axis in sorted(untied)]
        return edges


def count_flops(units: Units, is_live: np.ndarray) -> int:
    """Count two FLOPs per multiply-add of the dot products and convolutions under `is_live`."""
    total = 0
    for op in units.graph.ops:
        if op.info.contraction:
            right = units.get_kept_shape(op.inputs[1], is_live)
            result = units.get_kept_shape(op.outputs[0], is_live)
            axes = units.graph.get_contraction(op).flop_axes
            total += 2 * math.prod(result) * compute_size(right, axes)
    return total


def _find_indexed_axes(graph: Graph, value: int) -> set[int]:
    """Return the axes of `value` from which readers select single indices, after transposes."""
    axes = set[int]()
    for op in filter(None, graph.readers[value]):
        if op.name == "transpose":
            permutation = op.params["permutation"]
            axes |= {permutation[a] for a in _find_indexed_axes(graph, op.outputs[0])}
        axes.update(op.info.find_indexed_axes(graph.get_signature(op)))
    return axes


def _label_components(node_count: int, edges: list[_Edges]) -> np.ndarray:
    """Return, for each node, the lowest node that `edges` connect it to."""
    labels = np.arange(node_count)
    if not edges:
        return labels
    left, right = map(np.concatenate, zip(*edges, strict=True))
    while np.any(labels[left] != labels[right]):
        low, high = np.sort([labels[left], labels[right]], axis=0)
        np.minimum.at(labels, high, low)
        while np.any(labels[labels] != labels):
            labels = labels[labels]
    return labels
