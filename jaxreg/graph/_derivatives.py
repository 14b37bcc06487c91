"""Preserves the derivative rule of a custom call whose operands have lost units.

The rule of a `jax.custom_jvp` or `jax.custom_vjp` function is traced at the dense shapes, so it
receives operands with zeros at the removed indices. That padding is dead code unless the result
is differentiated.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import PyTree, Shape
from jaxreg.graph._graph import Graph, Op
from jaxreg.graph._rowwise import compare_traces
from jaxreg.graph._rules import KeptIndices
from jaxreg.graph._sharding import match_sharding
from jaxreg.graph._tracing import wrap_errors
from jaxreg.graph._units import KeptByValue, gather_kept_indices


def attach_custom_derivative(
    graph: Graph, body: list[Op], kept: KeptByValue, values: dict[int, jax.Array]
) -> dict[int, jax.Array]:
    """Return the results in `values` of the custom call around `body`, with its derivative."""
    call = body[0].custom_call
    assert call is not None
    outputs = [value for value in call.outputs if value in values]

    def call_dense(kept: KeptByValue, *operands: jax.Array) -> list[jax.Array]:
        pairs = zip(call.inputs, operands, strict=True)
        dense = (_expand_to_dense(x, kept[v], graph.shapes[v]) for v, x in pairs)
        # A compact axis is replicated if the mesh does not divide it, unlike the dense one.
        sharded = map(match_sharding, dense, (graph.types[v] for v in call.inputs))
        results = dict(zip(call.outputs, call(*sharded), strict=True))
        results = {v: match_sharding(results[v], jax.typeof(values[v])) for v in outputs}
        return [gather_kept_indices(results[value], kept[value]) for value in outputs]

    def call_for_jvp(*operands: jax.Array) -> list[jax.Array]:
        # An elementwise rule ignores order, and a pad and a slice are cheaper than two gathers.
        leading = {v: [np.arange(len(axis)) for axis in axes] for v, axes in kept.items()}
        return call_dense(leading if _is_elementwise_call(graph, call) else kept, *operands)

    def raise_unsupported(*_: jax.Array) -> NoReturn:
        raise ValueError(
            f"The custom derivative in {call.scope!r} spans layers that have lost units, so "
            "it is invalid for the compact model. Fine-tune before compact, with keep_zeros."
        )

    results, operands = [values[v] for v in outputs], [values[v] for v in call.inputs]
    if not _is_zero_padding_exact(graph, body, kept, set(call.inputs)):
        results = replace_derivative(raise_unsupported, results, operands)
    elif call.info.custom_derivative == "jvp":
        results = replace_derivative(call_for_jvp, results, operands)
    else:  # A VJP rule cannot be called inside a JVP rule, so call it outside.
        results = replace_derivative(lambda *xs: list(xs), results, call_dense(kept, *operands))
    return dict(zip(outputs, results, strict=True))


def replace_derivative[Results](
    function: Callable[..., Results], results: Results, operands: list[PyTree]
) -> Results:
    """Return `results` with the derivative of `function(*operands)`."""
    select = jax.custom_jvp(lambda results, operands: results)
    select.defjvp(lambda xs, dxs: (select(*xs), jax.jvp(function, xs[1], dxs[1])[1]))
    return select(results, operands)


def _expand_to_dense(x: jax.Array, kept: KeptIndices, shape: Shape) -> jax.Array:
    """Return an array of `shape` with `x` at the indices `kept`, and zeros elsewhere."""
    for axis, (indices, size) in enumerate(zip(kept, shape, strict=True)):
        if (count := len(indices)) < size:
            x = jnp.pad(x, [(0, size - count if a == axis else 0) for a in range(x.ndim)])
            if indices[-1] >= count:
                sources = np.full(size, count)
                sources[indices] = np.arange(count)
                x = jnp.take(x, sources, axis, mode="clip")
    return x


def _is_zero_padding_exact(
    graph: Graph, body: list[Op], kept: KeptByValue, padded: set[int]
) -> bool:
    """Return whether each product in `body` that sums over removed units reads padded zeros.

    `padded` holds the zero-padded values, and is extended with those that derive from them.
    """
    for op in body:
        preserves_zeros = op.info.is_movement or op.name == "convert_element_type"
        if preserves_zeros and padded.issuperset(op.inputs):
            padded.update(op.outputs)
        if op.info.contraction and padded.isdisjoint(op.inputs):
            left, axes = op.inputs[0], graph.get_contraction(op).summed_axes[0]
            if any(len(kept[left][axis]) < graph.shapes[left][axis] for axis in axes):
                return False
    return True


def _is_inexact(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _is_elementwise_call(
    graph: Graph, call: Op, compute_jvp: Callable[..., PyTree] = jax.jvp
) -> bool:
    """Return whether `call` and its JVP apply the same scalar function to every entry."""
    types = [graph.types[value] for value in call.inputs]
    if not all(map(_is_inexact, types)):
        return False
    jvp = Graph.from_function(lambda _, xs: compute_jvp(call, xs, xs), [], types)
    return not any(jvp.shapes[value] for value in jvp.constants) and all(
        op.info.is_elementwise
        or (op.name == "broadcast_in_dim" and not jvp.shapes[op.inputs[0]])
        for op in jvp.ops
    )


def are_derivatives_rowwise(pair: Graph, graph: Graph, batch_size: int) -> bool:
    """Return whether the custom derivatives of two row-wise traces are row-wise too.

    Raises:
        RejectedInputsError: If a derivative rule raises an exception.
    """
    for small, large in zip(pair.custom_calls, graph.custom_calls, strict=True):
        slots = [
            slot
            for slot, v in enumerate(small.inputs)
            if pair.shapes[v] != graph.shapes[v] and _is_inexact(pair.types[v])
        ]
        is_jvp = small.info.custom_derivative == "jvp"
        if is_jvp and _is_elementwise_call(pair, small, wrap_errors(jax.jvp)):
            continue
        if slots and not compare_traces(
            _trace_vjp(pair, small, slots), _trace_vjp(graph, large, slots), batch_size
        ):
            return False
    return all(
        are_derivatives_rowwise(Graph(small_body), Graph(large_body), batch_size)
        for small, large in zip(pair.ops, graph.ops, strict=True)
        for small_body, large_body in zip(small.bodies, large.bodies, strict=True)
    )


def _trace_vjp(graph: Graph, call: Op, slots: list[int]) -> Graph:
    """Trace the VJP of `call` with respect to its operands in `slots`."""

    def compute_vjp(_: object, operands: Sequence[jax.Array]) -> PyTree:
        def call_with_primals(primals: dict[int, jax.Array]) -> list[jax.Array]:
            results = call(*(primals.get(slot, x) for slot, x in enumerate(operands)))
            return list(filter(_is_inexact, results))

        results, pullback = jax.vjp(call_with_primals, {slot: operands[slot] for slot in slots})
        return pullback(results)

    types = [graph.types[value] for value in call.inputs]
    return Graph.from_function(wrap_errors(compute_vjp), [], types)
