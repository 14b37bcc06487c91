"""Presents each product of activations with a parameter as a batched matrix multiplication.

In that *matrix form* the kernel has shape (groups, inputs, outputs), the activations have shape
(groups, rows, inputs), and the result has shape (groups, rows, outputs). The rows of a
convolution are its patches.
"""

import dataclasses
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import Shape
from jaxreg.graph._graph import Graph, Op
from jaxreg.graph._param_views import ParamView, find_param_view
from jaxreg.graph._rules import Axes, compute_size


class KernelAxes(NamedTuple):
    """The axes of a kernel by role. In matrix form, `window` is part of the inputs."""

    groups: Axes
    window: Axes
    inputs: Axes
    outputs: Axes


@dataclasses.dataclass(frozen=True, eq=False)
class WeightMatmul:
    """A dot product or convolution `op` whose operand `side` (0 or 1) is the view `source`."""

    graph: Graph
    op: Op
    side: int
    source: ParamView

    @property
    def value(self) -> int:
        """The operand that is the kernel."""
        return self.op.inputs[self.side]

    @property
    def data(self) -> int:
        """The operand that holds the activations."""
        return self.op.inputs[1 - self.side]

    @property
    def is_convolution(self) -> bool:
        return self.op.name == "conv_general_dilated"

    @property
    def axes(self) -> KernelAxes:
        if self.is_convolution:
            outputs, inputs, *window = self.op.params["dimension_numbers"].rhs_spec
            return KernelAxes((), tuple(window), (inputs,), (outputs,))
        groups, summed, free = self._get_dot_axes(self.side)
        return KernelAxes(groups, (), summed, free)

    @property
    def result_axes(self) -> Axes:
        """The axes of the kernel that are also axes of the result."""
        return self.axes.groups + self.axes.outputs

    @property
    def shape(self) -> tuple[int, int, int]:
        """The kernel's (groups, inputs, outputs) in matrix form."""
        shape = self.graph.shapes[self.value]
        groups, window, inputs, outputs = (compute_size(shape, axes) for axes in self.axes)
        feature_groups = self.op.params.get("feature_group_count", 1)
        return groups * feature_groups, window * inputs, outputs // feature_groups

    @property
    def row_axes(self) -> Axes:
        """The axes of the activations that enumerate the rows."""
        if self.is_convolution:
            batch, _, *spatial = self.op.params["dimension_numbers"].lhs_spec
            return batch, *spatial
        return self._get_dot_axes(1 - self.side)[2]

    @property
    def row_shape(self) -> Shape:
        """The shape of the rows before they are flattened."""
        if self.is_convolution:
            batch, _, *spatial = self.op.params["dimension_numbers"].out_spec
            return tuple(self.graph.shapes[self.op.outputs[0]][a] for a in (batch, *spatial))
        return tuple(self.graph.shapes[self.data][a] for a in self.row_axes)

    def _get_dot_axes(self, side: int) -> tuple[Axes, Axes, Axes]:
        """Return an operand's batch axes, summed axes in the kernel's order, and free axes."""
        summed, batched = self.op.params["dimension_numbers"]
        inputs = tuple(summed[side][i] for i in np.argsort(summed[self.side]))
        rank = len(self.graph.shapes[self.op.inputs[side]])
        free = tuple(a for a in range(rank) if a not in (*inputs, *batched[side]))
        return tuple(batched[side]), inputs, free

    def reshape_kernel[Array: (jax.Array, np.ndarray)](self, kernel: Array) -> Array:
        """Convert an array with the kernel's shape to (groups, inputs, outputs)."""
        groups, inputs, outputs = self.shape
        ordered = kernel.transpose(*itertools.chain(*self.axes))
        if self.is_convolution:
            return ordered.reshape(inputs, groups, outputs).transpose(1, 0, 2)
        return ordered.reshape(groups, inputs, outputs)

    def reshape_input(self, data: jax.Array) -> jax.Array:
        """Convert the activations to (groups, rows, inputs), extracting convolution patches."""
        groups, inputs, _ = self.shape
        if not self.is_convolution:
            batched, summed, free = self._get_dot_axes(1 - self.side)
            return data.transpose(*batched, *free, *summed).reshape(groups, -1, inputs)
        params, strides = self.op.params, self.op.params["window_strides"]
        batch, channels, *spatial = params["dimension_numbers"].lhs_spec
        pairs = zip(params["padding"], params["lhs_dilation"], strict=True)
        padding = [(low, high, dilation - 1) for (low, high), dilation in pairs]
        data = data.transpose(batch, *spatial, channels)
        data = jax.lax.pad(data, jnp.zeros((), data.dtype), [(0, 0, 0), *padding, (0, 0, 0)])

        def slice_window_offset(offset: Shape) -> jax.Array:
            starts = np.multiply(offset, params["rhs_dilation"])
            ends = starts + np.subtract(self.row_shape[1:], 1) * strides + 1
            limits = len(data), *ends, data.shape[-1]
            pixels = jax.lax.slice(data, (0, *starts, 0), limits, (1, *strides, 1))
            return pixels.reshape(-1, groups, data.shape[-1] // groups)

        offsets = np.ndindex(*(self.graph.shapes[self.value][a] for a in self.axes.window))
        return jnp.concatenate(list(map(slice_window_offset, offsets)), 2).transpose(1, 0, 2)

    def reshape_output[Array: (jax.Array, np.ndarray)](self, result: Array) -> Array:
        """Convert an array with the result's shape to (groups, rows, outputs)."""
        groups, _, outputs = self.shape
        if self.is_convolution:
            batch, channels, *spatial = self.op.params["dimension_numbers"].out_spec
            ordered = result.transpose(batch, *spatial, channels)
            return ordered.reshape(-1, groups, outputs).transpose(1, 0, 2)
        if self.side == 0:
            return result.reshape(groups, outputs, -1).transpose(0, 2, 1)
        return result.reshape(groups, -1, outputs)

    def broadcast_to_output(self, x: np.ndarray) -> np.ndarray:
        """Broadcast `x` of shape (groups, outputs) over the rows, to the result's shape."""
        shape = self.graph.shapes[self.op.outputs[0]]
        if self.is_convolution:
            axes = [self.op.params["dimension_numbers"].out_spec[1]]
        else:
            group_rank, output_rank = len(self.axes.groups), len(self.axes.outputs)
            first = group_rank if self.side == 0 else len(shape) - output_rank
            axes = [*range(group_rank), *range(first, first + output_rank)]
        x = x.reshape([size if axis in axes else 1 for axis, size in enumerate(shape)])
        return np.broadcast_to(x, shape)

    def find_param_axes(self) -> KernelAxes | None:
        """Return the roles of the parameter's axes, or None if an axis has several roles.

        An axis of size 1 has no role.
        """
        indices, shape = self.source.flat_indices, self.graph.shapes[self.source.value]

        def locate_in_kernel(index: int) -> np.ndarray:
            return np.array(np.unravel_index(np.argmax(indices == index), indices.shape))

        first, param_axes = int(indices.min()), [list[int]() for _ in self.axes]
        for axis, size in enumerate(shape):
            last = first + (size - 1) * math.prod(shape[axis + 1 :])
            changed = np.flatnonzero(locate_in_kernel(last) != locate_in_kernel(first)).tolist()
            roles = [i for i, axes in enumerate(self.axes) if set(axes).intersection(changed)]
            if len(roles) > 1:
                return None
            if roles:
                param_axes[roles[0]].append(axis)
        return KernelAxes(*map(tuple, param_axes))


def find_weight_matmuls(graph: Graph) -> list[WeightMatmul]:
    """Return the products of activations with a non-empty parameter, in trace order."""
    return [
        WeightMatmul(graph, op, side, view)
        for op in graph.ops
        if op.info.contraction and op.params.get("batch_group_count", 1) == 1
        for side in ((1, 0) if op.name == "dot_general" else (1,))
        if op.inputs[1 - side] in graph.activations
        and (view := find_param_view(graph, op.inputs[side]))
        and 0 not in graph.shapes[op.inputs[side]]
    ]
