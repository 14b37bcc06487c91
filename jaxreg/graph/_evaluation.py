"""The evaluator of graphs, which can resize or replace operations.

`evaluate_ops` runs a list of operations on a dictionary of values. An operation is *resized* if
indices were removed from its operands, so that its static parameters have to change. It is
*replaced* if a hook computes its results instead. `select_ops` chooses the operations that some
values need, and `evaluate_compacted` runs a whole graph without its removed units.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxreg._core import ClosedJaxpr, PyTree, is_ref_type, jaxprs_in_params
from jaxreg.graph._derivatives import attach_custom_derivative
from jaxreg.graph._graph import Graph, Op
from jaxreg.graph._rules import OpParams, OpSignature
from jaxreg.graph._sharding import (
    apply_unsharded,
    fit_sharding_params,
    has_explicit_mesh,
    unshard_array,
)
from jaxreg.graph._units import KeptByValue, Units, gather_kept_indices

type Values = dict[int, Any]
"""Arrays by value. Under a hook that replaces every operation, they can be any objects."""
type ReplaceHook = Callable[[Op, list[Any]], Sequence[object] | None]
"""Returns the results of an operation on its operands, or None to apply it unchanged."""


def select_ops(
    graph: Graph, targets: Iterable[int], known: Iterable[int]
) -> tuple[list[Op], list[int]]:
    """Select the operations that compute the values `targets` from the values `known`.

    Returns:
        The operations in trace order, and the other values that the caller has to supply:
        the parameters, constants and inputs that are needed and not `known`.
    """
    known, ops = set(known), []
    needed = set(targets) - known
    for op in reversed(graph.ops):
        if not needed.isdisjoint(op.outputs):
            if any(is_ref_type(graph.types[value]) for value in op.inputs):
                raise TypeError(
                    "apply_fn writes to a Ref, so it cannot be evaluated layer by layer. "
                    "Compute with arrays instead."
                )
            needed.update(value for value in op.inputs if value not in known)
            ops.append(op)
    return ops[::-1], sorted(needed - graph.producer.keys())


def evaluate_ops(
    graph: Graph,
    ops: Iterable[Op],
    values: Values,
    *,
    replace: ReplaceHook | None = None,
    kept: KeptByValue | None = None,
) -> Values:
    """Run `ops` unsharded, and return a copy of `values` that also has their results.

    Args:
        graph: The graph that `ops` belong to.
        ops: The operations to run.
        values: Every value that `ops` read and do not compute.
        replace: Called as `replace(op, operands)` before each operation. Unless it returns
            None, it returns the results. It can call `apply_op` to obtain the original ones.
        kept: The kept indices of every value, to which the operations are resized.
    """
    values = dict(values)
    for op in ops:
        operands = [values[value] for value in op.inputs]
        results = replace(op, operands) if replace else None
        if results is None:
            overrides = _resize_params(graph, op, kept) if kept else {}
            results = apply_op(graph, op, operands, **overrides)
        values.update(zip(op.outputs, results, strict=True))
    return values


def apply_op(
    graph: Graph, op: Op, operands: Sequence[jax.Array], **overrides: object
) -> list[jax.Array]:
    """Return the unsharded results of `op`, with `overrides` replacing static parameters."""
    if not op.bodies or op in graph.custom_calls:
        return apply_unsharded(op, *operands, **overrides)
    # The body of a loop or a branch requires the operand shardings that it was traced with.
    pairs = zip(operands, (graph.types[value].sharding for value in op.inputs), strict=True)
    results = op(*(jax.reshard(x, traced) if any(traced.spec) else x for x, traced in pairs))
    return list(map(unshard_array, results))


def _resize_params(graph: Graph, op: Op, kept: KeptByValue) -> OpParams:
    """Return the static parameters of `op` that change if only the indices `kept` remain."""
    indices = [kept[value] for value in op.inputs + op.outputs]
    shapes = [tuple(map(len, axes)) for axes in indices]
    resize = op.info.resize_rule
    overrides = resize(OpSignature(op.params, shapes), indices) if resize else {}
    if op.outputs and (shape := shapes[len(op.inputs)]) != graph.shapes[op.outputs[0]]:
        overrides |= fit_sharding_params(op, shape)
    return overrides


def evaluate_compacted(
    units: Units,
    is_live: np.ndarray,
    params: Sequence[jax.Array],
    inputs: Sequence[jax.Array],
    *,
    on_mesh: bool = True,
) -> PyTree:
    """Return the result of `units.graph` with only the units in the mask `is_live`.

    `params` have the compact shapes, and `inputs` the original ones. Custom calls keep their
    derivative rules. Unless `on_mesh`, the result is a program for a single device.
    """
    graph = units.graph
    kept = {value: units.get_kept_indices(value, is_live) for value in range(len(graph.shapes))}
    # The types in a nested jaxpr name the mesh, so such a jaxpr is inlined or traced again.
    removes_mesh = not on_mesh and any(map(has_explicit_mesh, graph.types))

    def is_resized(value: int) -> bool:
        return tuple(map(len, kept[value])) != graph.shapes[value]

    def replace_op(op: Op, operands: list[jax.Array]) -> list[jax.Array] | None:
        if on_mesh:
            return op(*operands, **_resize_params(graph, op, kept))
        return _apply_retraced(op, operands) if removes_mesh and op.bodies else None

    dense = graph.constants | dict(zip(graph.inputs, inputs, strict=True))
    values = {value: gather_kept_indices(x, kept[value]) for value, x in dense.items()}
    values.update(zip(graph.params, params, strict=True))
    for call, group in itertools.groupby(graph.ops, lambda op: op.custom_call):
        ops = list(group)
        if call and (removes_mesh or any(map(is_resized, call.inputs + call.outputs))):
            operands = values | {v: jax.lax.stop_gradient(values[v]) for v in call.inputs}
            results = evaluate_ops(graph, ops, operands, replace=replace_op, kept=kept)
            values |= attach_custom_derivative(graph, ops, kept, results | values)
        else:
            ops = [call] if call else ops
            values = evaluate_ops(graph, ops, values, replace=replace_op, kept=kept)
    outputs, structure = [values[value] for value in graph.outputs], graph.result_structure
    return outputs if structure is None else structure.unflatten(outputs)


def _apply_retraced(op: Op, operands: list[jax.Array]) -> list[jax.Array] | None:
    """Apply `op` with its bodies traced again without a mesh, unless it has its own devices."""
    if isinstance(op.params.get("mesh"), jax.sharding.Mesh):
        return None
    if op.name == "shard_map" or any(isinstance(x, jax.Ref) for x in operands):
        raise ValueError(
            f"{op.label} needs the active Explicit mesh, but a model is saved without a mesh. "
            "Pass mesh= to shard_map, and use no Ref inside a loop or a branch."
        )

    def retrace_body(body: ClosedJaxpr) -> ClosedJaxpr:
        units = Units(Graph(body))
        run = functools.partial(evaluate_compacted, units, np.ones_like(units.pinned), [])
        return jax.make_jaxpr(lambda xs: run(xs, on_mesh=False))(units.graph.input_types)

    bodies = {name: x for name, x in op.params.items() if any(jaxprs_in_params({name: x}))}
    return op(*operands, **jax.tree.map(retrace_body, bodies))
