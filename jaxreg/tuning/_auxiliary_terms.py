"""Recognizes the weight of an auxiliary term, such as a z-loss, in the trace of a loss.

The loss is `rest + weight * term`, so at weight 0 it is `rest`. That is a fair validation loss
unless the two parts cover different examples, as they do under a class weight. In that case the
term reads a value from the batch, such as `labels == 1`, which `rest` does not read.
"""

from collections.abc import Callable, Hashable

import jax

from jaxreg._core import PyTree
from jaxreg.graph import Graph, select_ops
from jaxreg.training import LINEAR_UNARY_OPS, make_value_identifier


def is_auxiliary_weight(
    loss_fn: Callable[..., jax.Array], weight: jax.Array, params: PyTree, examples: PyTree
) -> bool:
    """Return whether `weight` only scales auxiliary terms in `loss_fn(weight, ...)`."""
    graph = Graph(jax.make_jaxpr(loss_fn)(weight, params, examples))
    identify_value = make_value_identifier(graph)
    batch_start = 1 + len(jax.tree.leaves(params))
    trainable = graph.find_dependents(graph.inputs[:batch_start])
    data = graph.find_dependents(graph.inputs[batch_start:]) - trainable

    def list_reads(value: int, other: int) -> set[Hashable]:
        """Identify the data that enter `value`, except through its part shared with `other`."""
        ops = set(select_ops(graph, [value], ())[0]) - set(select_ops(graph, [other], ())[0])
        operands = {x for op in ops if not trainable.isdisjoint(op.inputs) for x in op.inputs}
        return set(map(identify_value, operands & data))

    zeros = {graph.inputs[0]}  # The values that are 0 if the weight is.
    for op in (x for x in graph.ops if not zeros.isdisjoint(x.inputs)):
        others = [x for x in op.inputs[op.name == "select_n" :] if x not in zeros]
        if op.name in ("add", "sub") and others:
            (rest,), (term,) = others, zeros.intersection(op.inputs)
            if not list_reads(term, rest) <= list_reads(rest, term):
                return False
        elif (
            op.name in ("add", "sub", "mul", "dot_general", *LINEAR_UNARY_OPS)
            or (op.name == "div" and op.inputs[1] not in zeros)
            or (
                op.name == "select_n" and all(identify_value(x) in ("0", "0.0") for x in others)
            )
        ):
            zeros.update(op.outputs)
        else:
            return False
    return zeros.isdisjoint(graph.outputs)
