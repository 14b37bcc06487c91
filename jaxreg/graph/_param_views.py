"""Views, biases and stacks: how the values of a graph derive from its parameters.

A *view* is a value that only rearranges the entries of a parameter, as a transposed or reshaped
kernel does. A *bias* is a view that is added to the result of a dot product or convolution. A
*stack* is a parameter whose first axis enumerates layers, each of which is read separately.
"""

import copy
import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreg._core import Shape
from jaxreg.graph._graph import Graph, Op


@dataclasses.dataclass(frozen=True, eq=False)
class ParamView:
    """A view of the parameter `value`. `steps` lists its operations, each with its result."""

    graph: Graph
    value: int
    steps: tuple[tuple[Op, int], ...]

    @property
    def flat_indices(self) -> np.ndarray:
        """For each entry of the view, its index in the flattened parameter."""
        shape = self.graph.shapes[self.value]
        size = math.prod(shape)
        indices = np.arange(size, dtype=np.int32 if size < 2**31 else int).reshape(shape)
        for op, result in self.steps:
            if layers := find_stack_layers(self.graph, op.inputs[0]):
                indices = indices[layers[result]]
            indices = op.info.rearrange_array(op.params, indices, self.graph.shapes[result])
        return indices

    @property
    def is_writable(self) -> bool:
        """Whether its entries have a single reader, and a float dtype of at least 16 bits."""
        graph, dtype = self.graph, self.graph.types[self.value].dtype
        values = self.value, *(result for _, result in self.steps)
        return (
            len(graph.readers[values[-1]]) == 1
            and all(len(graph.readers[x]) == 1 or find_stack_layers(graph, x) for x in values)
            and jnp.issubdtype(dtype, jnp.floating)
            and jnp.finfo(dtype).bits >= 16
        )


def is_rearrangement(op: Op, graph: Graph) -> bool:
    """Return whether `op` only reorders the entries of its operand, or casts them to float."""
    return op.info.rearranges(graph.get_signature(op))


def find_param_view(
    graph: Graph, value: int, *, allow_broadcast: bool = False
) -> ParamView | None:
    """Return `value` as a view, if it is one. With `allow_broadcast`, entries may repeat."""
    steps: tuple[tuple[Op, int], ...] = ()
    while (op := graph.producer.get(value)) is not None:
        if not (
            is_rearrangement(op, graph)
            or (allow_broadcast and op.name == "broadcast_in_dim")
            or (op.inputs and find_stack_layers(graph, op.inputs[0]))
        ):
            return None
        value, steps = op.inputs[0], ((op, value), *steps)
    return ParamView(graph, value, steps) if value in graph.params else None


class BiasTerm(NamedTuple):
    """A view that is added, times `sign`, to a product after the rearrangements in `path`."""

    source: ParamView
    path: list[Op]
    sign: int


def find_bias(graph: Graph, product: Op) -> BiasTerm | None:
    """Return the writable bias or BatchNorm mean that is the only reader of `product`."""
    value, path = product.outputs[0], []
    while len(graph.readers[value]) == 1 and (op := graph.readers[value][0]) is not None:
        if is_rearrangement(op, graph):
            value = op.outputs[0]
            path.append(op)
            continue
        if op.info.is_shift and graph.shapes[op.outputs[0]] == graph.shapes[value]:
            (other,) = (v for v in op.inputs if v != value)
            view = find_param_view(graph, other, allow_broadcast=True)
            if view and view.is_writable:
                return BiasTerm(view, path, 1 if op.name == "add" else -1)
        break
    return None


def compute_bias_update(graph: Graph, bias: BiasTerm, offset: np.ndarray) -> np.ndarray | None:
    """Return the update of the flat bias parameter that adds `offset` to the product.

    The result is None if `offset` varies along an axis over which the bias is broadcast.
    """
    for op in bias.path:
        offset = op.info.rearrange_array(op.params, offset, graph.shapes[op.outputs[0]])
    indices = np.broadcast_to(bias.source.flat_indices, offset.shape)
    update = np.zeros(math.prod(graph.shapes[bias.source.value]))
    update[indices] = offset
    tolerance = 1e-5 * abs(offset).max(initial=0)
    return bias.sign * update if np.allclose(update[indices], offset, 0, tolerance) else None


class ParamSlice(NamedTuple):
    """The parameter with index `param`, or its `layer` if it is a stack."""

    param: int
    layer: int | None


def _find_selected_layers(op: Op, shape: Shape) -> list[int]:
    """Return the layer in each result of `op`, if it selects whole layers of `shape`."""
    if op.name == "unstack" and op.params["axis"] == 0:
        return list(range(shape[0]))
    if op.name == "slice" and set(op.params["strides"] or ()) <= {1}:
        (first, *starts), (end, *ends) = op.params["start_indices"], op.params["limit_indices"]
        if end == first + 1 and not any(starts) and tuple(ends) == shape[1:]:
            return [first]
    return []


def find_stack_layers(graph: Graph, value: int) -> dict[int, int]:
    """Map each value that is a layer of `value` to its index. Return {} for a non-stack."""
    shape, layers = graph.shapes[value], dict[int, int]()
    for op in graph.readers[value] if len(shape) > 1 else ():
        if not (op and (indices := _find_selected_layers(op, shape))):
            return {}
        layers.update(zip(op.outputs, indices, strict=True))
    return layers if len(set(layers.values())) == len(layers) else {}


def split_stacks(graph: Graph) -> tuple[Graph, dict[int, ParamSlice]]:
    """Return `graph` with each layer of a stack as a parameter, and each parameter's origin."""
    slices: dict[int, ParamSlice] = {}
    for index, value in enumerate(graph.params):
        layers = {x: ParamSlice(index, i) for x, i in find_stack_layers(graph, value).items()}
        slices |= layers or {value: ParamSlice(index, None)}
    split = copy.copy(graph)
    split.params = list(slices)
    split.ops = [op for op in graph.ops if slices.keys().isdisjoint(op.outputs)]
    split.producer = {x: op for x, op in graph.producer.items() if x not in slices}
    return split, slices
