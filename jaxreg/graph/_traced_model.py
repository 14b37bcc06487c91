"""`TracedModel`, a graph together with its parameter tree, and `find_units`, which uses it."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import Leaf, Partition, PyTree, check_function, flatten_with_paths, is_absent
from jaxreg.graph._channel_groups import HiddenGroup, find_hidden_groups
from jaxreg.graph._graph import Graph
from jaxreg.graph._matmuls import KernelAxes, WeightMatmul, find_weight_matmuls
from jaxreg.graph._param_views import ParamSlice, find_param_view, split_stacks
from jaxreg.graph._tracing import ApplyFn, partition_inputs, trace_model
from jaxreg.graph._units import Units, ValueAxis
from jaxreg.selection import LayoutTable, NamedAxes, Slices, TiedUnits, UnitSet, is_model_state


@dataclasses.dataclass(frozen=True, eq=False)
class TracedModel:
    """A traced model, with its matmuls, units and hidden groups computed on demand.

    Attributes:
        graph: The trace, in which each layer of a stacked leaf is a separate parameter.
        param_slices: For each parameter of `graph`, its index in `leaves` and its layer.
        leaves: The array leaves of the parameter tree.
    """

    graph: Graph
    param_slices: dict[int, ParamSlice]
    leaves: list[Leaf]

    @classmethod
    def from_function(cls, apply_fn: ApplyFn, params: Partition, inputs: Partition) -> Self:
        shapes = [np.shape(x) for x in jax.tree.leaves(params)]
        leaves = [x for x in flatten_with_paths(params.arrays) if not is_absent(x.value)]
        return cls(*split_stacks(trace_model(apply_fn, shapes, params, inputs)), leaves)

    @functools.cached_property
    def matmuls(self) -> list[WeightMatmul]:
        return find_weight_matmuls(self.graph)

    @functools.cached_property
    def units(self) -> Units:
        return Units(self.graph)

    @functools.cached_property
    def hidden_groups(self) -> list[HiddenGroup]:
        return find_hidden_groups(self.units, self.matmuls)

    @property
    def float_outputs(self) -> list[int]:
        graph = self.graph
        return [x for x in graph.outputs if jnp.issubdtype(graph.types[x].dtype, jnp.floating)]

    def get_param_slice(self, value: int) -> ParamSlice:
        return self.param_slices[value]

    def get_kernel_leaf(self, matmul: WeightMatmul) -> Leaf:
        return self._get_leaf(matmul.source.value)

    def get_kernel_name(self, matmul: WeightMatmul) -> str:
        """Return the path of the kernel's leaf, followed by `[layer]` if that is a stack."""
        path = self.get_kernel_leaf(matmul).path or "(array)"
        layer = self.param_slices[matmul.source.value].layer
        return path if layer is None else f"{path}[{layer}]"

    def build_tied_units(self) -> TiedUnits:
        """Return the result of `find_units`, with one set for each of `hidden_groups`."""
        layouts: dict[str, set[NamedAxes | None]] = collections.defaultdict(set)
        for matmul in self.matmuls:
            layouts[self.get_kernel_leaf(matmul).path].add(self._infer_layout(matmul))
        # A leaf that two matmuls read with different layouts has no layout.
        unique = ((path, axes.pop()) for path, axes in layouts.items() if len(axes) == 1)
        entries = tuple((path, axes) for path, axes in unique if axes)
        return TiedUnits(
            tuple(map(self._build_unit_set, self.hidden_groups)),
            LayoutTable(entries, is_traced=True, lookup_paths=self._find_lookup_paths()),
            tuple(self.units.describe_pinning_ops()),
        )

    def _get_leaf(self, value: int) -> Leaf:
        return self.leaves[self.param_slices[value].param]

    def _get_axis_offset(self, value: int) -> int:
        """Return 1 if the parameter `value` lacks the layer axis of its leaf, or else 0."""
        return len(self._get_leaf(value).shape) - len(self.graph.shapes[value])

    @functools.cached_property
    def _affine_params(self) -> set[int]:
        """The biases and scales. Variances and divisors are excluded, as 0 is invalid."""
        graph = self.graph
        views = (
            find_param_view(graph, value, allow_broadcast=True)
            for op in graph.ops
            if op.name == "mul" or (op.info.is_shift and op.outputs[0] in graph.activations)
            for value in op.inputs
        )
        return {view.value for view in views if view}

    @functools.cached_property
    def _param_axes(self) -> dict[WeightMatmul, KernelAxes | None]:
        return {x: x.find_param_axes() for x in self.matmuls}

    def _build_unit_set(self, hidden: HiddenGroup) -> UnitSet:
        """List the parameter slices of the group `hidden`, each with its role."""
        group, roles = hidden.group, dict[ValueAxis, Literal["makes", "adjusts", "reads"]]()
        for matmul in hidden.producers + hidden.readers:
            value, axes = matmul.source.value, self._param_axes[matmul]
            for axis in (a for v, a in group.axes if v == value):
                is_input = axis in axes.inputs if axes else matmul in hidden.readers
                roles.setdefault((value, axis), "reads" if is_input else "makes")
        affine_axes = sorted(x for x in group.axes if x[0] in self._affine_params)
        slices = [
            Slices(
                leaf.path,
                leaf.shape,
                self.param_slices[value].layer,
                axis + self._get_axis_offset(value),
                roles.get((value, axis), "adjusts"),
                group.get_indices((value, axis)).astype(np.int32).tobytes(),
            )
            for value, axis in dict.fromkeys([*affine_axes, *roles])
            if not is_model_state(leaf := self._get_leaf(value))
        ]
        slices.sort(key=lambda x: ("makes", "adjusts", "reads").index(x.role))
        return UnitSet(hidden.kind, len(group.members), tuple(slices))

    def _infer_layout(self, matmul: WeightMatmul) -> NamedAxes | None:
        """Return the roles of the axes of the kernel's leaf, if they are unambiguous."""
        if not (param_axes := self._param_axes[matmul]):
            return None
        value, shape = matmul.source.value, self.get_kernel_leaf(matmul).shape
        offset = self._get_axis_offset(value)
        groups, window, inputs, outputs = (tuple(a + offset for a in x) for x in param_axes)
        heads = tuple(
            axis + offset
            for hidden in self.hidden_groups
            if hidden.kind == "heads"
            for owner, axis in sorted(hidden.group.axes)
            if owner == value and len(hidden.group.members) == shape[axis + offset]
        )
        # Leading axes without a role in the product are stack axes, unless their size is 1.
        first = min(window + inputs + outputs, default=0)
        stacked = tuple(range(first)) if math.prod(shape[:first]) > 1 else ()
        outputs += tuple(a for a in groups if a not in stacked)
        return NamedAxes(inputs, outputs, tuple(a for a in heads if a not in stacked), stacked)

    def _find_lookup_paths(self) -> tuple[str, ...]:
        """Return the paths of the leaves that activations index, such as embedding tables."""
        graph = self.graph
        lookups = (
            x for x in graph.ops if x.info.is_lookup and x.outputs[0] in graph.activations
        )
        views = (find_param_view(graph, op.inputs[0]) for op in lookups)
        return tuple(sorted({self._get_leaf(view.value).path for view in views if view}))


def find_units(
    apply_fn: Callable[..., PyTree], params: PyTree, *example_inputs: PyTree
) -> TiedUnits:
    """Trace `apply_fn` to find the slices of `params` that can only be removed together.

    A channel is tied to its bias, to its normalization parameters, to the kernel rows that read
    it, and to every channel that a residual sum or a gate combines it with. An attention head
    spans its four projections. The model's own inputs and outputs are excluded.

    Args:
        apply_fn: The model, as `apply_fn(params, *inputs)`.
        params: The tree that you train. Only its shapes and dtypes are used.
        example_inputs: One example of each input.

    Returns:
        A `TiedUnits`, for `sparsify(structure=)`, `GroupLasso(groups=)` and any `layout=`.

    Examples:
        >>> def net(p, x):
        ...     return jax.nn.relu(x @ p["W1"] + p["b1"]) @ p["W2"]
        >>> params = {"W1": jnp.ones((2, 8)), "b1": jnp.ones(8), "W2": jnp.ones((8, 1))}
        >>> find_units(net, params, jnp.ones(2))
        set  units  kind      role     leaf  axis
        0    8      channels  makes    W1    1
                              adjusts  b1    0
                              reads    W2    0
    """
    check_function("find_units", "apply_fn", apply_fn)
    if not example_inputs:
        raise TypeError(
            "find_units needs example inputs: find_units(apply_fn, params, *inputs)."
        )
    partitions = Partition.from_tree(params), partition_inputs(example_inputs)
    return TracedModel.from_function(apply_fn, *partitions).build_tied_units()
