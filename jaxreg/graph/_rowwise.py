"""Proves from two traces that a function maps each row of a batch independently.

One trace has a batch of `PAIR_SIZE` rows, and the other a larger one. They must be equal except
for their sizes. The axis of a value that grows between them is its *row axis*. No operation may
mix the indices along a row axis, or treat them differently.
"""

import math
from collections.abc import Iterable

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxreg._core import eval_context, is_key, jaxprs_in_params
from jaxreg.graph._graph import Graph, Op
from jaxreg.graph._rules import OpSignature, RowAxes

PAIR_SIZE = 2
"""The batch size of the smaller trace. JAX squeezes and broadcasts one row differently."""

# The static parameters that may grow with the batch size.
_SIZE_PARAMS = {"shape", "new_sizes", "limit_indices", "slice_sizes", "reps"}


def is_rowwise(pair: Graph, graph: Graph, batch_size: int) -> bool:
    """Return whether `graph` maps each of its `batch_size` rows as `pair` maps its two rows.

    Every output must have its rows along axis 0.
    """
    return compare_traces(pair, graph, batch_size) and all(
        pair.shapes[v][:1] == (PAIR_SIZE,) and graph.shapes[v][:1] == (batch_size,)
        for v in pair.outputs
    )


def are_constants_equal(first: ArrayLike, second: ArrayLike) -> bool:
    """Return whether two arrays or PRNG keys are equal, also while a caller is being traced."""
    if first is second:
        return True
    with eval_context():
        first, second = (
            jax.random.key_data(x) if isinstance(x, jax.Array) and is_key(x) else x
            for x in (first, second)
        )
    return np.array_equal(first, second, equal_nan=True)


def compare_traces(pair: Graph, graph: Graph, batch_size: int | None = None) -> bool:
    """Return whether two traces are equal except for independent rows, along any axis.

    If `batch_size` is None, their shapes must be equal too.
    """

    def get_topology(graph: Graph) -> tuple[object, ...]:
        ops = [(op.name, op.inputs, op.outputs, op.params.keys()) for op in graph.ops]
        dtypes = [getattr(x, "dtype", None) for x in graph.types]
        ranks = list(map(len, graph.shapes))
        return ops, dtypes, ranks, graph.outputs, graph.constants.keys(), graph.result_structure

    if get_topology(pair) != get_topology(graph):
        return False
    row_axes: RowAxes = []
    for old, new in zip(pair.shapes, graph.shapes, strict=True):
        grown = [a for a in range(len(old)) if old[a] != new[a]]
        is_proportional = all(new[a] * PAIR_SIZE == old[a] * (batch_size or 0) for a in grown)
        if len(grown) > 1 or not is_proportional:
            return False
        row_axes.append(grown[0] if grown else None)
    for value, constant in pair.constants.items():
        if not _are_rows_equal(constant, graph.constants[value], row_axes[value]):
            return False
    for old_op, new_op in zip(pair.ops, graph.ops, strict=True):
        has_rows = [row_axes[value] is not None for value in old_op.outputs]
        if not _are_params_equal(old_op, new_op, batch_size, has_rows):
            return False
    return _are_rows_independent(pair, row_axes)


def _are_rows_equal(first: jax.Array, second: jax.Array, row_axis: int | None) -> bool:
    """Return whether two versions of a constant repeat the same row along `row_axis`."""
    if row_axis is None:
        return are_constants_equal(first, second)
    if is_key(first):
        return False
    rows = np.concatenate([np.asarray(first), np.asarray(second)], row_axis)
    return bool(np.all(rows == rows.take([0], row_axis)))


def _are_params_equal(old: Op, new: Op, batch_size: int | None, has_rows: list[bool]) -> bool:
    """Compare the static parameters of two operations. `has_rows` has a flag per result."""
    # "precision" changes only the rounding.
    ignored = {"precision"} | (_SIZE_PARAMS if any(has_rows) else set())
    if old.name == "scan" and old.params["length"] != new.params["length"]:
        # A scan over the rows is a map if it has no carry, and its body sees one row.
        if old.has_effects or not all(has_rows):
            return False
        ignored, batch_size = ignored | {"length"}, None
    for name in old.params.keys() - ignored:
        first, second = old.params[name], new.params[name]
        old_bodies, new_bodies = (list(jaxprs_in_params({name: x})) for x in (first, second))
        if len(old_bodies) != len(new_bodies):
            return False
        # NaN, which is the fill value of a gather, counts as equal to NaN.
        if not (old_bodies or first == second or (first != first and second != second)):
            return False
        bodies = zip(old_bodies, new_bodies, strict=True)
        if not all(compare_traces(Graph(a), Graph(b), batch_size) for a, b in bodies):
            return False
    return True


def _are_rows_independent(pair: Graph, row_axes: RowAxes) -> bool:
    """Return whether no operation of `pair` mixes rows. `row_axes` is indexed by value."""

    def has_one_index_per_row(values: Iterable[int]) -> bool:
        return all(
            pair.shapes[v][a] == PAIR_SIZE for v in values if (a := row_axes[v]) is not None
        )

    # Index i along a row axis belongs to row i // stride % batch_size. A value without a
    # stride is equal in all rows.
    strides = {value: 1 for value in pair.inputs if row_axes[value] is not None}
    for op in pair.ops:
        values = op.inputs + op.outputs
        axes = [row_axes[v] for v in values]
        if all(axis is None for axis in axes):
            continue
        signature = pair.get_signature(op)
        op_strides = {strides[v] for v in op.inputs if v in strides}
        if op.info.is_control_flow:
            is_independent, op_strides = has_one_index_per_row(values), {1}
        else:
            is_independent = _is_op_rowwise(op, signature, axes)
        if not is_independent or len(op_strides) > 1:
            return False
        if op.name == "reshape":
            if not (stride := _reshape_stride(max(op_strides, default=None), signature, axes)):
                return False
            op_strides = {stride}
        strides |= {v: x for x in op_strides for v in op.outputs if row_axes[v] is not None}
    return has_one_index_per_row(pair.inputs + pair.outputs)


def _is_op_rowwise(op: Op, signature: OpSignature, row_axes: RowAxes) -> bool:
    if op.has_effects or None in row_axes[len(op.inputs) :]:
        return False
    if op.info.row_rule:
        return op.info.row_rule(signature, row_axes)
    # Rows are independent along any axis that a tie maps index by index.
    ties = op.info.tie_rule(signature) if op.info.tie_rule else ()
    tied = {axis for tie in ties if tie.mapping is None for axis in (tie.first, tie.second)}
    return all(axis is None or (slot, axis) in tied for slot, axis in enumerate(row_axes))


def _reshape_stride(stride: int | None, op: OpSignature, row_axes: RowAxes) -> int | None:
    """Return the row stride after a reshape, or None if rows no longer align with an axis."""
    pairs = zip(op.shapes, row_axes, strict=True)
    (old_size, *old_inner), (new_size, *new_inner) = (shape[axis:] for shape, axis in pairs)
    flat_stride = (stride or old_size // PAIR_SIZE) * math.prod(old_inner)
    stride, remainder = divmod(flat_stride, math.prod(new_inner) or 1)
    return stride if stride and not remainder and new_size % (stride * PAIR_SIZE) == 0 else None
