"""Reads from the trace of `loss_fn` how its outputs combine across batches.

A scalar is a *mean* if it is linear in sums over the rows, and a *ratio* if it divides one such
value by another, as a mean under a padding mask does. The mean of the whole data set is that of
its batches weighted by their rows, and its ratio is theirs weighted by their denominators. No
weights give any other scalar, such as a root mean square or a maximum.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import PyTree, is_traced, jaxpr_as_fun
from jaxreg.graph import Graph, Op, evaluate_ops, select_ops
from jaxreg.training._loss_outputs import Output, Weighted

type OutputFunction = Callable[[PyTree], tuple[dict[str, Output], PyTree]]
"""Maps a batch to the validated outputs, and to the model's new state."""
type _AbstractFunction = Callable[[PyTree, PyTree], dict[str, Output]]
"""Maps a model and a batch to the validated outputs."""
type _Denominators = tuple[int | None, ...]
"""A value of the graph for each ratio in a sum of terms, and None for each other term."""

_IDENTITY_OPS = {"convert_element_type", "copy", "name", "sharding_constraint", "stop_gradient"}
_REARRANGEMENT_OPS = _IDENTITY_OPS | {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
LINEAR_UNARY_OPS = _REARRANGEMENT_OPS | {"neg", "reduce_sum"}


def make_value_identifier(graph: Graph) -> Callable[[int], Hashable]:
    """Return a function that maps two values to equal keys if they are computed alike.

    The key of a scalar constant is its text.
    """

    @functools.cache
    def identify_value(value: int) -> Hashable:
        if (op := graph.producer.get(value)) is None:
            x = graph.constants.get(value)
            return value if x is None or is_traced(x) or np.ndim(x) else str(x)
        if op.name in _REARRANGEMENT_OPS:
            return identify_value(op.inputs[0])
        operands = map(identify_value, op.inputs)
        return hash((op.name, str(op.params), op.outputs.index(value), *operands))

    return identify_value


class _ScalarAnalysis:
    """Classifies the scalars of `graph`, whose inputs `batch` have `row_count` rows."""

    def __init__(self, graph: Graph, batch: list[int], row_count: int) -> None:
        self._graph, self._row_count = graph, row_count
        self._identify_value = make_value_identifier(graph)
        self.from_batch = graph.find_dependents(batch)
        self.find_denominators = functools.cache(self._find_denominators)

    def _has_rows(self, value: int) -> bool:
        shape = self._graph.shapes[value]
        return bool(shape) and math.prod(shape) % self._row_count == 0

    def _get_operands(self, op: Op) -> list[int]:
        """Return the operands of `op` that depend on the batch, except for a predicate."""
        operands = op.inputs[1:] if op.name == "select_n" else op.inputs
        return [x for x in operands if x in self.from_batch]

    def _find_denominators(self, value: int) -> _Denominators | None:
        """Return the denominators of `value`, or None unless it sums means and ratios."""
        if value not in self.from_batch:
            return ()
        operands = self._get_operands(op := self._graph.producer[value])
        if any(map(self._has_rows, operands)):
            return (None,) if op.name in ("reduce_sum", "dot_general") or op.bodies else None
        if op.name == "div" and op.inputs[1] in operands:
            pair = op.inputs[0], self._remove_guard(op.inputs[1])
            is_ratio = all(set(self.find_denominators(x) or ()) == {None} for x in pair)
            return pair[1:] if is_ratio and not self._graph.shapes[value] else None
        terms = list(map(self.find_denominators, operands))
        if None in terms:
            return None
        values = (x for term in terms for x in term or ())
        denominators = tuple({x and self._identify_value(x): x for x in values}.values())
        if op.name == "select_n":  # As in `where(count > 0, total / count, 0)`.
            return denominators if len(terms) == 1 and None not in denominators else None
        is_scaled = op.name in ("mul", "div") and len(operands) == 1
        is_linear = is_scaled or op.name in ("add", "sub") or op.name in LINEAR_UNARY_OPS
        return denominators if is_linear else None

    def is_exact(self, value: int) -> bool:
        """Return whether weighting the batches' `value` gives that of the whole data set."""
        graph, denominators = self._graph, self.find_denominators(value)
        if denominators is None or len(denominators) > 1 or self._is_total(value):
            return False
        # No summand may depend on a statistic of its batch, as that of a variance does.
        statistics = graph.find_dependents(x for x in self.from_batch if not self._has_rows(x))
        ops, _ = select_ops(graph, [value], ())
        return not any(self._has_rows(x) and x in statistics for op in ops for x in op.outputs)

    def _is_total(self, value: int) -> bool:
        """Return whether `value` has a term that sums the rows and is divided by nothing."""
        op = self._graph.producer.get(value)
        if op is None or op.name not in ("add", "sub", "dot_general", *LINEAR_UNARY_OPS):
            return False
        return any(self._has_rows(x) or self._is_total(x) for x in self._get_operands(op))

    def _remove_guard(self, value: int) -> int:
        """Return `count` from a guard against division by zero, such as `max(count, 1)`."""
        while op := self._graph.producer.get(value):
            operands = self._get_operands(op)
            is_guard = op.name in ("max", "select_n", "convert_element_type")
            if not is_guard or len(operands) != 1:
                break
            (value,) = operands
        return value

    def evaluate_denominator(self, value: int, inputs: list[jax.Array]) -> jax.Array:
        """Compute `value` from `inputs`, with each mean in it scaled to a sum over the rows."""
        graph = self._graph

        def scale_mean(op: Op, operands: list[jax.Array]) -> list[jax.Array] | None:
            source = graph.producer.get(op.inputs[0]) if op.name == "div" else None
            if source is None or source.name != "reduce_sum":
                return None
            size, divisor = math.prod(graph.shapes[source.inputs[0]]), operands[1]
            is_mean = op.inputs[1] in graph.constants and jnp.equal(divisor, size)
            return [operands[0] / divisor * jnp.where(is_mean, self._row_count, 1)]

        ops, required = select_ops(graph, [value], ())
        known = graph.constants | dict(zip(graph.inputs, inputs, strict=True))
        values = {x: jax.lax.stop_gradient(known[x]) for x in required}
        return evaluate_ops(graph, ops, values, replace=scale_mean)[value].astype(float)


def _find_plain_outputs(outputs: dict[str, Output], graph: Graph) -> Iterator[tuple[str, int]]:
    """Yield the name and the value in `graph` of each abstract output that is a bare array."""
    values = jax.tree.unflatten(
        jax.tree.structure(outputs), graph.outputs[: len(jax.tree.leaves(outputs))]
    )
    return ((name, x) for name, x in values.items() if isinstance(x, int))


def weigh_scalars(
    function: OutputFunction, examples: PyTree
) -> tuple[dict[str, Output], PyTree]:
    """Return `function(examples)`, with each scalar `Weighted` by its rows or denominator."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(examples)
    graph, inputs = Graph(jaxpr), jax.tree.leaves(examples)
    outputs, state = jax.tree.unflatten(
        jax.tree.structure(shapes), jaxpr_as_fun(jaxpr)(*inputs)
    )
    analysis = _ScalarAnalysis(graph, graph.inputs, row_count := len(inputs[0]))
    for name, value in _find_plain_outputs(shapes[0], graph):
        if not graph.shapes[value]:
            weight = jnp.array(row_count, float)
            match analysis.find_denominators(value):
                case (int(denominator),):
                    weight = analysis.evaluate_denominator(denominator, inputs)
            outputs[name] = Weighted(outputs[name], weight)
    return outputs, state


def check_averaging(function: _AbstractFunction, model: PyTree, examples: PyTree) -> None:
    """Raise if an output of `function(model, examples)` would be averaged wrongly."""
    trace = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)
    jaxpr, outputs = trace(model, examples)
    row_count, model_size = jax.tree.leaves(examples)[0].shape[0], len(jax.tree.leaves(model))
    graph = Graph(jaxpr)
    from_model = graph.find_dependents(graph.inputs[:model_size])
    analysis = _ScalarAnalysis(graph, graph.inputs[model_size:], row_count)
    values = dict(_find_plain_outputs(outputs, graph))
    is_scalar = "loss" in values and not graph.shapes[values["loss"]]
    has_ratio_loss = is_scalar and any(analysis.find_denominators(values["loss"]) or ())
    for name, value in values.items():
        shape = graph.shapes[value]
        if len(shape) > 1 and _is_masked(graph, value, analysis.from_batch, from_model):
            raise ValueError(
                f"The {name} from loss_fn has shape {shape}, and is multiplied or selected by "
                "an array from the batch. If that is a padding mask, return "
                "jaxreg.Weighted(values, mask), so that padding does not count in the mean. "
                "Otherwise reduce it to one value per row."
            )
        if len(shape) > 1 and has_ratio_loss:
            raise ValueError(
                f"The metric {name!r} has shape {shape}, but the loss is a masked mean, whose "
                "mask cannot apply to it. Return jaxreg.Weighted(values, mask), or reduce it "
                "to one value per row."
            )
        if not shape and name != "loss" and not analysis.is_exact(value):
            raise ValueError(
                f"The metric {name!r} is a scalar that is neither a mean of per-example values "
                "nor a ratio of two such sums, so its average over batches is not its value on "
                "the data set. Return a value per example, or "
                "jaxreg.DatasetMetric(function, *arrays)."
            )
    _check_broadcast(function, model, examples, outputs)


def _is_masked(graph: Graph, value: int, from_batch: set[int], from_model: set[int]) -> bool:
    """Return whether `value` scales a product with batch data, or a selection by batch data."""
    if (op := graph.producer.get(value)) is None:
        return False
    data = [x for x in op.inputs if x in from_batch and x not in from_model]
    if op.name == "select_n":
        return op.inputs[0] in data and not from_model.issuperset(op.inputs[1:])
    operands = [x for x in op.inputs if x in from_batch]
    if op.name in ("mul", "and") and len(operands) == 2:
        return bool(data)
    is_scaled = op.name in ("mul", "div", "neg", *_REARRANGEMENT_OPS)
    return is_scaled and any(_is_masked(graph, x, from_batch, from_model) for x in operands[:1])


def _check_broadcast(
    function: _AbstractFunction, model: PyTree, examples: PyTree, outputs: dict[str, Output]
) -> None:
    """Raise if a second axis of an output grows with the number of rows."""
    row_count = jax.tree.leaves(examples)[0].shape[0]
    if not any(row_count in x.shape[1:] for x in jax.tree.leaves(outputs)):
        return
    larger = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((2 * row_count, *x.shape[1:]), x.dtype), examples
    )
    try:
        resized = jax.eval_shape(lambda *args: function(*args), model, larger)
    except (TypeError, ValueError):  # The user's function accepts only one batch size.
        return
    for name, output in outputs.items():
        for old, new in zip(*map(jax.tree.leaves, (output, resized[name])), strict=True):
            if old.shape[1:] != new.shape[1:]:
                raise ValueError(
                    f"The {name} from loss_fn has shape {old.shape}, with an entry for each "
                    "pair of examples. That usually comes from an (n, 1) - (n,) broadcast."
                )
