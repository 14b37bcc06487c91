"""Constant propagation: finds the entries of each value that do not depend on the inputs."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import is_key
from jaxreg.graph._evaluation import Values, evaluate_ops
from jaxreg.graph._graph import Graph, Op
from jaxreg.graph._sharding import apply_unsharded


class PartialValue(NamedTuple):
    """A JAX or NumPy array of which only some entries are known.

    Attributes:
        value: The known entries, and zeros elsewhere.
        is_variable: The mask of the entries that may depend on the inputs.
    """

    value: Any
    is_variable: Any

    @property
    def may_be_nonzero(self) -> Any:
        return self.is_variable | (self.value != 0)


def propagate_constants(graph: Graph, params: list[np.ndarray]) -> dict[int, PartialValue]:
    """Return what `params` determine of each operand of a dot product or convolution."""
    shapes = graph.shapes

    def make_unknown(value: int) -> PartialValue:
        shape, dtype = shapes[value], getattr(graph.types[value], "dtype", bool)
        return PartialValue(jnp.zeros(shape, dtype), jnp.ones(shape, bool))

    def propagate_op(op: Op, operands: list[PartialValue]) -> list[PartialValue]:
        if _is_opaque(graph, op):
            return list(map(make_unknown, op.outputs))
        results = apply_unsharded(op, *(x.value for x in operands))
        masks = _find_variable_entries(op, operands)
        return [_make_partial_value(*pair) for pair in zip(results, masks, strict=True)]

    # `inputs` is an argument because XLA is slow to fold large constants.
    @jax.jit
    def propagate_graph(params: list[jax.Array], inputs: Values) -> Values:
        arrays = graph.constants | dict(zip(graph.params, params, strict=True))
        known = {v: PartialValue(x, jnp.zeros(shapes[v], bool)) for v, x in arrays.items()}
        values = evaluate_ops(graph, graph.ops, inputs | known, replace=propagate_op)
        return {v: values[v] for op in graph.ops if op.info.contraction for v in op.inputs}

    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        inputs = {value: make_unknown(value) for value in graph.inputs}
        return jax.tree.map(np.asarray, propagate_graph(params, inputs))


def _is_opaque(graph: Graph, op: Op) -> bool:
    """Return whether `op` is unsafe to run: it may loop, call back or read placeholders."""
    return not op.info.tie_rule and (
        op.has_effects
        or not graph.activations.isdisjoint(op.inputs)
        or not op.params.keys().isdisjoint(("_prim", "callback"))
        or bool(op.bodies)
    )


def _make_partial_value(value: jax.Array, is_variable: jax.Array) -> PartialValue:
    value = jnp.asarray(value)
    is_variable = jnp.broadcast_to(is_variable, value.shape)
    if not is_key(value):
        value = jnp.where(is_variable, jnp.zeros_like(value), value)
    return PartialValue(value, is_variable)


def _find_variable_entries(op: Op, operands: list[PartialValue]) -> list[jax.Array]:
    """Return, for each result of `op`, a mask that covers its input-dependent entries."""
    masks = [x.is_variable for x in operands]
    if op.info.contraction:
        left, right = operands
        apply = functools.partial(
            _apply_to_masks, op, preferred_element_type=None, precision=None
        )
        return [
            apply(left.is_variable, right.may_be_nonzero)[0]
            | apply(left.may_be_nonzero, right.is_variable)[0]
        ]
    if op.info.is_movement:
        # Use both signs, because a minimum ignores the positive entries of a mask.
        positive, negative = (_apply_to_masks(op, *masks, sign=sign) for sign in (1, -1))
        return list(map(jnp.logical_or, positive, negative))
    if not op.info.is_elementwise:
        return [jnp.any(jnp.array(list(map(jnp.any, masks)), bool))] * len(op.outputs)
    is_variable = functools.reduce(jnp.logical_or, masks)
    if op.name == "mul":
        is_variable &= operands[0].may_be_nonzero & operands[1].may_be_nonzero
    return [is_variable] * len(op.outputs)


def _apply_to_masks(
    op: Op, *masks: jax.Array, sign: int = 1, **overrides: object
) -> list[jax.Array]:
    """Return masks of the result entries that a True entry of `masks` contributes to."""
    operands = (sign * mask.astype(jnp.float32) for mask in masks)
    return [sign * x > 0 for x in apply_unsharded(op, *operands, **overrides)]
