"""The compressible layers of a traced model, and the store that holds their parameters.

A *layer* is a matrix product or a convolution of activations with a parameter, its *kernel*.
Its *epilogue* is the chain of operations after it that only rearrange, shift or scale the
result. The epilogue may end in a *residual* sum with activations that were computed before the
product.

A graph refers to a parameter by its *value* number. That value is a whole leaf of the parameter
tree, or one layer of a stacked leaf.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreg._core import (
    Leaf,
    PyTree,
    get_compute_dtype,
    get_leaf_values,
    replace_leaves,
    upcast_to_float32,
)
from jaxreg._storage import copy_to_host
from jaxreg.graph import (
    BiasTerm,
    Op,
    TracedModel,
    apply_unsharded,
    compute_bias_update,
    find_bias,
    is_rearrangement,
    shard_like,
)


class Layer:
    """The layer at `index` among the products of `model`. The index is equal in all traces.

    Attributes:
        matmul: The product, viewed as a batch of matrix products.
        name: The path of the kernel, followed by its index if the leaf is stacked.
        leaf: The leaf of the parameter tree that holds the kernel.
    """

    def __init__(self, model: TracedModel, index: int) -> None:
        self.model, self.index = model, index
        self.matmul = model.matmuls[index]
        self.name = model.get_kernel_name(self.matmul)
        self.leaf = model.get_kernel_leaf(self.matmul)

    @property
    def flat_indices(self) -> np.ndarray:
        """The flat index in the parameter of each weight, as (groups, inputs, outputs)."""
        return self.matmul.reshape_kernel(self.matmul.source.flat_indices)

    @functools.cached_property
    def bias(self) -> BiasTerm | None:
        """The bias after the product, if it has a separate entry for each output."""
        graph, (groups, _, outputs) = self.model.graph, self.matmul.shape
        bias = find_bias(graph, self.matmul.op)
        noise = np.random.default_rng(0).normal(size=(groups, outputs))
        shift = self.matmul.broadcast_to_output(noise)
        return bias if bias and compute_bias_update(graph, bias, shift) is not None else None

    @functools.cached_property
    def epilogue(self) -> list[tuple[Op, int]]:
        """The operations of the epilogue, each with the operand that comes from the product."""
        graph, product, value = self.model.graph, self.matmul.op, self.matmul.op.outputs[0]
        steps: list[tuple[Op, int]] = []
        while len(graph.readers[value]) == 1 and (op := graph.readers[value][0]) is not None:
            others = [x for x in op.inputs if x != value and x in graph.activations]
            is_divisor = op.name == "div" and op.inputs[0] != value
            is_affine = (op.info.is_shift or op.info.is_scale) and not is_divisor
            is_affine &= graph.shapes[op.outputs[0]] == graph.shapes[value]
            if not others and (is_affine or (is_rearrangement(op, graph) and op.name != "rev")):
                steps.append((op, value))
                value = op.outputs[0]
                continue
            if others and is_affine and op.name == "add":
                producer = graph.producer.get(others[0])
                if producer is None or graph.ops.index(producer) < graph.ops.index(product):
                    steps.append((op, value))
            break
        return steps

    @property
    def residual(self) -> int | None:
        """The activation that the epilogue adds the result to, if any."""
        operands = (x for op, value in self.epilogue[-1:] for x in op.inputs if x != value)
        return next((x for x in operands if x in self.model.graph.activations), None)

    @property
    def output(self) -> int:
        """The value that the epilogue produces."""
        return (self.epilogue[-1][0] if self.epilogue else self.matmul.op).outputs[0]

    def reshape_output(self, x: jax.Array) -> jax.Array:
        """Return `x`, which broadcasts to the shape of `output`, as (groups, rows, outputs)."""
        shapes = self.model.graph.shapes
        x = jnp.broadcast_to(upcast_to_float32(x), shapes[self.output])
        for op, value in reversed(self.epilogue):
            order = op.params.get("permutation")
            x = x.transpose(*np.argsort(order)) if order else x.reshape(shapes[value])
        return self.matmul.reshape_output(x)

    def compute_epilogue_scale(self, values: dict[int, jax.Array]) -> jax.Array:
        """Return the epilogue's factor on each output. `values` has its other operands."""
        aval = self.model.graph.types[self.matmul.op.outputs[0]]
        x = jnp.ones(aval.shape, aval.dtype)
        for op, value in self.epilogue:
            if not op.info.is_shift:
                (x,) = apply_unsharded(op, *(x if v == value else values[v] for v in op.inputs))
            elif op.name == "sub" and op.inputs[1] == value:
                x = -x
        return self.reshape_output(x)


def find_layers(
    model: TracedModel, selected: list[Leaf] | None = None
) -> tuple[list[Layer], dict[str, str]]:
    """Return the supported layers in `selected`, and by path why other leaves are not."""
    layers = [Layer(model, index) for index in range(len(model.matmuls))]
    indices = {x.index for x in (model.leaves if selected is None else selected)}
    kernels = {layer.leaf for layer in layers}
    reason = "it is not a direct operand of a product, or is one only inside a loop"
    reasons = {leaf: reason for leaf in model.leaves if leaf not in kernels}
    for layer in layers:
        dtype = layer.leaf.value.dtype
        if not jnp.issubdtype(dtype, jnp.floating) or jnp.finfo(dtype).bits < 16:
            reasons[layer.leaf] = f"its dtype is {dtype}"
        elif not layer.matmul.source.is_writable:
            reasons[layer.leaf] = "it is used by more than one operation"
    supported = [x for x in layers if x.leaf.index in indices and x.leaf not in reasons]
    return supported, {leaf.path: reason for leaf, reason in reasons.items()}


class ParameterStore:
    """A copy-on-write view of the leaves of `arrays`. Modified leaves are held on the host."""

    def __init__(self, model: TracedModel, arrays: PyTree) -> None:
        leaves = jax.tree.leaves(arrays)
        self._model = model
        self._leaves: PyTree = [x if hasattr(x, "dtype") else np.asarray(x) for x in leaves]
        self._modified: dict[int, np.ndarray] = {}

    def _get_value(self, model: TracedModel, value: int) -> np.ndarray:
        """Return the current array of the parameter `value` of `model`, on the host."""
        index, layer = model.get_param_slice(value)
        x = self._modified[index] if index in self._modified else self._leaves[index]
        if isinstance(x, jax.Array):
            x = np.asarray(x if x.is_fully_addressable else copy_to_host(x))
        return x if layer is None else x[layer].reshape(model.graph.shapes[value])

    def load_values(self, model: TracedModel, values: list[int]) -> dict[int, jax.Array]:
        """Return the parameters and constants `values` of `model`, on the device."""
        constants = model.graph.constants
        arrays = (constants[x] if x in constants else self._get_value(model, x) for x in values)
        return dict(zip(values, map(jax.device_put, arrays), strict=True))

    def get_mutable_leaf(self, index: int) -> np.ndarray:
        """Return the array of `model.leaves[index]`, for modification in place."""
        if index not in self._modified:
            self._modified[index] = np.array(copy_to_host(self._leaves[index]), order="C")
        return self._modified[index]

    def _get_mutable_entries(self, model: TracedModel, value: int) -> np.ndarray:
        self.get_mutable_leaf(model.get_param_slice(value).param)
        return self._get_value(model, value).reshape(-1)

    def get_kernel(self, layer: Layer) -> jax.Array:
        """Return the kernel of `layer` as (groups, inputs, outputs), in at least float32."""
        x = self._get_value(layer.model, layer.matmul.source.value).ravel()[layer.flat_indices]
        return jax.device_put(x.astype(get_compute_dtype(x), copy=False))

    def set_kernel(self, layer: Layer, kernel: ArrayLike, bias_shift: ArrayLike) -> None:
        """Store `kernel` in `layer`, and add `bias_shift` to its bias if it has one."""
        entries = self._get_mutable_entries(layer.model, layer.matmul.source.value)
        # Rounding to a low-precision dtype must not create additional zeros.
        kernel, tiny = np.asarray(kernel), float(jnp.finfo(entries.dtype).tiny)
        nonzero = np.copysign(np.maximum(abs(kernel), tiny), kernel)
        entries[layer.flat_indices] = np.where(kernel == 0, 0, nonzero)
        if layer.bias is not None:
            shift = layer.matmul.broadcast_to_output(np.asarray(bias_shift, float))
            update = compute_bias_update(layer.model.graph, layer.bias, shift)
            entries = self._get_mutable_entries(layer.model, layer.bias.source.value)
            entries[:] = entries.astype(float) + update

    def merge_into(self, params: PyTree) -> PyTree:
        """Return `params` with the modified leaves, in their original types and shardings."""
        originals = get_leaf_values(params)
        modified = ((self._model.leaves[i].index, x) for i, x in self._modified.items())
        leaves = {
            i: shard_like(x, originals[i]) if isinstance(originals[i], jax.Array) else x
            for i, x in modified
        }
        return replace_leaves(params, leaves)
