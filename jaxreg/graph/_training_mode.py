"""Detects the operations that a model runs only in training mode: batch norm and dropout."""

import math

import jax.numpy as jnp

from jaxreg.graph._graph import Graph, Op
from jaxreg.graph._units import Units


def check_inference_mode(graph: Graph) -> None:
    """Raise `ValueError` if `graph` runs batch normalization or dropout in training mode."""
    advice = (
        "Pass the model in inference mode: model.eval() before nnx.split, "
        "eqx.nn.inference_mode(model), or your model's own flag."
    )
    if op := _find_batch_normalization(graph):
        raise ValueError(
            f"apply_fn is in training mode: {op.label} normalizes with the statistics of the "
            f"batch, although the model has running statistics. {advice} If it has no such "
            "mode, remove the unused statistics from params."
        )
    if op := _find_dropout(graph):
        raise ValueError(
            f"apply_fn is in training mode: {op.label} draws random numbers from a key that is "
            f"not an input, as dropout does, so each call repeats that draw. {advice} If the "
            "randomness is intended, pass the key as an input."
        )
    for op in graph.ops:
        if op.name == "scan":
            indices = {i for i, v in enumerate(op.inputs) if v in graph.param_dependents}
            check_inference_mode(Graph(op.params["jaxpr"], param_indices=indices))


def _find_batch_normalization(graph: Graph) -> Op | None:
    """Find the square root of a per-channel batch statistic that has a running statistic.

    The running statistic is an array that the trace averages with the batch statistic, or an
    unread parameter of the same length. Without one, the function has no inference mode.
    """
    stored = set(graph.params) | {v for v in graph.constants if graph.shapes[v]}
    products = {op.outputs[0] for op in graph.traced_ops if op.name == "mul"}
    # For each function of per-channel sums of activations, the sums that it depends on.
    sums_by_value: dict[int, set[int]] = {}
    averaged: set[int] = set()
    for op in graph.traced_ops:
        if graph.activations.isdisjoint(op.inputs):
            if not stored.isdisjoint(op.inputs):
                stored.update(op.outputs)
        elif op.info.is_sum:
            sums_by_value |= {v: {v} for v in op.outputs if len(graph.shapes[v]) == 1}
        elif sums := _propagate_sums(graph, op, sums_by_value):
            # A traced flag may select the running statistics instead.
            if op.name == "select_n" and not stored.isdisjoint(op.inputs[1:]):
                continue
            sums_by_value[op.outputs[0]] = sums
            # momentum * running + (1 - momentum) * batch, or running + rate * (batch - running)
            is_average = op.name == "sub" or (op.name == "add" and products & set(op.inputs))
            running = stored.intersection(op.inputs)
            if is_average and any(_count_entries(graph, v) > 1 for v in running):
                averaged |= sums
    for op in graph.ops:
        sums = sums_by_value.get(op.inputs[0], set()) if op.info.is_root else set()
        if sums & averaged or any(_has_unread_running_statistic(graph, v) for v in sums):
            return op
    return None


def _propagate_sums(graph: Graph, op: Op, sums_by_value: dict[int, set[int]]) -> set[int]:
    """Return the sums that `op` depends on, if it maps statistics to a statistic."""
    operands = [v for v in op.inputs if v in graph.activations]
    is_elementwise = op.info.is_elementwise or op.info.is_reshape
    if not is_elementwise or op.info.is_root or not all(v in sums_by_value for v in operands):
        return set()
    if _count_entries(graph, op.outputs[0]) != _count_entries(graph, operands[0]):
        return set()
    return set().union(*(sums_by_value[v] for v in operands))


def _count_entries(graph: Graph, value: int) -> int:
    return math.prod(graph.shapes[value])


def _has_unread_running_statistic(graph: Graph, statistic: int) -> bool:
    """Return whether `statistic` is per channel, and matches an unread float parameter."""
    (length,) = graph.shapes[statistic]
    read = {v for op in graph.traced_ops for v in op.inputs} | graph.fixed_values
    if not any(
        v not in read
        and jnp.issubdtype(graph.types[v].dtype, jnp.floating)
        and graph.shapes[v][-1:] == (length,)
        and _count_entries(graph, v) == length
        for v in graph.params
    ):
        return False
    # A LayerNorm's statistics lie along the rows, which are not tied to a parameter's axis.
    units = Units(graph)
    unit = units.get_axis_units((statistic, 0))[0]
    return any(unit in axis for v in graph.params for axis in units.get_value_units(v))


def _find_dropout(graph: Graph) -> Op | None:
    """Find a random draw that affects activations and has a parameter as key, or forms a mask.

    Other draws from a constant key, such as random features, are part of the function.
    """
    draw_by_value: dict[int, Op] = {}
    dropout_values: set[int] = set()
    for op in graph.ops:
        if not graph.activations.isdisjoint(op.inputs):
            if operands := dropout_values.intersection(op.inputs):
                return draw_by_value[min(operands)]
        elif op.name == "random_bits":
            draw_by_value[op.outputs[0]] = op
            dropout_values.update(op.outputs if op.inputs[0] in graph.param_dependents else ())
        elif draws := [draw_by_value[v] for v in op.inputs if v in draw_by_value]:
            draw_by_value |= dict.fromkeys(op.outputs, draws[0])
            if op.info.is_threshold or not dropout_values.isdisjoint(op.inputs):
                dropout_values.update(op.outputs)
    return None
