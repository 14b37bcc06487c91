"""Selecting, replacing and resizing operations in the evaluator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreg.graph import Graph, Units, apply_op, evaluate_ops, gather_kept_indices, select_ops
from tests.helpers import assert_close

W1, W2, X = (np.random.default_rng(0).random(x, np.float32) for x in [(3, 4), (4, 2), (5, 3)])


def trace_mlp(activation=jnp.tanh):
    """Return the graph of a two-layer network, and the values of its arguments."""
    graph = Graph.from_function(lambda w, x: activation(x[0] @ w[0]) @ w[1], [W1, W2], [X])
    return graph, graph.constants | dict(enumerate([W1, W2, X]))


def compute_output(graph, values, **options):
    return evaluate_ops(graph, graph.ops, values, **options)[graph.outputs[0]]


def test_evaluate_ops_matches_function_and_copies_values():
    graph, values = trace_mlp()
    assert_close(compute_output(graph, values), np.tanh(X @ W1) @ W2)
    assert list(values) == [0, 1, 2]


def test_replace_hook_substitutes_one_op():
    graph, values = trace_mlp()

    def round_first_kernel(op, operands):
        return [operands[0] @ operands[1].round()] if op is graph.ops[0] else None

    actual = compute_output(graph, values, replace=round_first_kernel)
    assert_close(actual, np.tanh(X @ W1.round()) @ W2)


def test_replaced_op_is_not_applied():
    calls = []

    def record_call(h):
        jax.debug.callback(calls.append, h)
        return h

    graph, values = trace_mlp(record_call)
    actual = compute_output(graph, values, replace=lambda op, _: [] if op.has_effects else None)
    jax.effects_barrier()
    assert not calls
    assert_close(actual, X @ W1 @ W2)


def test_replace_hook_wraps_original_under_jit_and_grad():
    graph, values = trace_mlp()

    def compute_total(offset):
        def add_offset(op, operands):
            return [apply_op(graph, op, operands)[0] + offset] if op.name == "tanh" else None

        return compute_output(graph, values, replace=add_offset).sum()

    assert_close(jax.jit(jax.grad(compute_total))(0.0), len(X) * W2.sum())


def test_replace_hook_with_wrong_result_count_raises():
    with pytest.raises(ValueError, match="zip"):
        compute_output(*trace_mlp(), replace=lambda *_: [])


def test_resize_combines_with_replace():
    graph, values = trace_mlp(lambda h: jnp.tanh(h.reshape(5, 4, 1)).reshape(5, 4))
    units = Units(graph)
    is_live = np.ones_like(units.pinned)
    is_live[units.get_axis_units((0, 1))[[0, 2]]] = False
    kept = {value: units.get_kept_indices(value, is_live) for value in range(len(graph.shapes))}
    values = {value: gather_kept_indices(x, kept[value]) for value, x in values.items()}
    actual = compute_output(
        graph, values, kept=kept, replace=lambda op, xs: xs if op.name == "tanh" else None
    )
    assert_close(actual, X @ W1[:, 1::2] @ W2[1::2])


def test_select_ops_stops_at_known_values():
    graph, _ = trace_mlp()
    assert select_ops(graph, graph.outputs, ()) == (graph.ops, [0, 1, 2])
    assert select_ops(graph, graph.outputs, graph.ops[0].outputs) == (graph.ops[1:], [1])
    assert select_ops(graph, graph.ops[0].outputs, graph.inputs) == (graph.ops[:1], [0])


def test_select_ops_rejects_ref():
    graph, _ = trace_mlp(lambda h: jax.new_ref(h)[...])
    with pytest.raises(TypeError, match="writes to a Ref"):
        select_ops(graph, graph.outputs, graph.inputs)
