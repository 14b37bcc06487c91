"""`Graph`: a traced function as a flat list of operations.

A *value* is an integer that identifies an argument, a constant or the result of an operation.
Nested calls are inlined, and a scan over stacked layers is unrolled, so that each layer has its
own operations. A *custom call* is an inlined `jax.custom_jvp` or `jax.custom_vjp` function.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from jaxreg._core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    PyTree,
    Shape,
    apply_primitive,
    copy_p,
    get_name_stack,
    is_ref_type,
    jaxpr_as_fun,
    jaxprs_in_params,
    split_closed_jaxpr,
)
from jaxreg.graph._primitives import PrimitiveInfo, get_primitive_info, get_table_key
from jaxreg.graph._rules import Contraction, OpParams, OpSignature


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """One application of a primitive, from the values `inputs` to the values `outputs`.

    Attributes:
        scope: The names of the enclosing modules and functions, joined by slashes.
        custom_call: The outermost custom call whose body contains this operation.
    """

    primitive: Primitive
    params: OpParams
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    scope: str
    custom_call: "Op | None" = None
    has_effects: bool = False

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def label(self) -> str:
        """The name and the scope, for messages."""
        return f"{self.name} in {self.scope}" if self.scope else self.name

    @functools.cached_property
    def info(self) -> PrimitiveInfo:
        return get_primitive_info(self.primitive, self.params)

    @property
    def bodies(self) -> list[Jaxpr]:
        """The jaxprs among the static parameters, such as the body of a loop."""
        return list(jaxprs_in_params(self.params))

    def __call__(self, *operands: object, **overrides: object) -> list[jax.Array]:
        """Apply the primitive to `operands`, with `overrides` replacing static parameters."""
        return apply_primitive(self.primitive, self.params | overrides, *operands)


class Graph:
    """A flattened jaxpr. The values 0, 1, … are its arguments.

    The first `param_count` arguments and those in `param_indices` are model parameters, and the
    others are inputs.

    Attributes:
        types: The abstract value of each value.
        shapes: The shape of each value.
        constants: The arrays and literals that the function closes over, by value.
        ops: The operations that have effects or contribute to `outputs`, in trace order.
        traced_ops: `ops`, and also the operations whose results are unused.
        activations: The values that depend on an input or an effect.
        param_dependents: The parameters, and the other non-activations that depend on them.
        fixed_values: The values that must keep their shape: the outputs, and the operands that
            only a custom derivative reads.
        producer: The operation that computes each value, if there is one.
        readers: The operations that read each value, and None if it is in `fixed_values`.
    """

    def __init__(
        self,
        jaxpr: ClosedJaxpr | Jaxpr,
        param_count: int = 0,
        result_structure: PyTreeDef | None = None,
        param_indices: Collection[int] = (),
    ) -> None:
        self.result_structure = result_structure
        self.types: list[Any] = []
        self.shapes: list[Shape] = []
        self.constants: dict[int, Any] = {}
        self.traced_ops: list[Op] = []
        arguments = [self._add_value(var.aval) for var in split_closed_jaxpr(jaxpr)[0].invars]
        self.params = [v for v in arguments if v < param_count or v in param_indices]
        self.inputs = sorted(set(arguments) - set(self.params))
        self.activations, self.param_dependents = set(self.inputs), set(self.params)
        self.outputs = self._inline_jaxpr(jaxpr, arguments, "", None)
        self.ops = self._find_used_ops()

        self.producer = {value: op for op in self.ops for value in op.outputs}
        self.readers: list[list[Op | None]] = [[] for _ in self.shapes]
        for op in self.ops:
            for value in op.inputs:
                self.readers[value].append(op)
        self.custom_calls = list(dict.fromkeys(filter(None, (x.custom_call for x in self.ops))))
        self.fixed_values = set(self.outputs) | {
            value
            for call in self.custom_calls
            for value in call.inputs
            if not any(op and op.custom_call is call for op in self.readers[value])
        }
        for value in self.fixed_values:
            self.readers[value].append(None)

    @classmethod
    def from_function(
        cls, function: Callable[..., PyTree], params: Sequence[object], inputs: Sequence[object]
    ) -> Self:
        """Trace `function(params, inputs)` on two lists of arrays or abstract arrays."""
        jaxpr, result = jax.make_jaxpr(function, return_shape=True)(params, inputs)
        return cls(jaxpr, len(params), jax.tree.structure(result))

    @property
    def input_types(self) -> list[jax.ShapeDtypeStruct]:
        """The types of `inputs`, without shardings."""
        avals = (self.types[value] for value in self.inputs)
        return [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals]

    def get_signature(self, op: Op) -> OpSignature:
        return OpSignature(op.params, [self.shapes[v] for v in op.inputs + op.outputs])

    def get_contraction(self, op: Op) -> Contraction:
        """Return the axes of `op`, which must be a dot product or a convolution."""
        assert op.info.contraction is not None
        return op.info.contraction(self.get_signature(op))

    def find_dependents(self, values: Iterable[int]) -> set[int]:
        """Return `values`, and every value that is computed from one of them."""
        dependents = set(values)
        for op in self.ops:
            if not dependents.isdisjoint(op.inputs):
                dependents.update(op.outputs)
        return dependents

    def _find_used_ops(self) -> list[Op]:
        needed, used = set(self.outputs), []
        for op in reversed(self.traced_ops):
            if op.has_effects or needed.intersection(op.outputs):
                needed.update(op.inputs, op.custom_call.inputs if op.custom_call else ())
                used.append(op)
        return used[::-1]

    def _add_value(self, aval: object) -> int:
        self.types.append(aval)
        self.shapes.append(getattr(aval, "shape", ()))
        return len(self.shapes) - 1

    def _add_constant(self, aval: object, constant: object) -> int:
        if is_ref_type(aval):
            raise TypeError(
                "apply_fn closes over a Ref, which can change after tracing. Pass its value, "
                "ref[...], as an input, and return the new value instead of writing it."
            )
        value = self._add_value(aval)
        self.constants[value] = constant
        return value

    def _inline_jaxpr(
        self, body: ClosedJaxpr | Jaxpr, arguments: Sequence[int], scope: str, call: Op | None
    ) -> list[int]:
        """Add the equations of `body` inside the custom call `call`. Return its results."""
        jaxpr, constants = split_closed_jaxpr(body)
        values: dict[object, int] = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, constant in zip(jaxpr.constvars, constants, strict=True):
            values[var] = self._add_constant(var.aval, constant)

        def read_atom(atom: object) -> int:
            if isinstance(atom, Literal):
                return self._add_constant(atom.aval, atom.val)
            return values[atom]

        for equation in jaxpr.eqns:
            inputs = tuple(map(read_atom, equation.invars))
            inner_scope = "/".join(filter(None, (scope, get_name_stack(equation))))
            outputs = self._add_equation(equation, inputs, inner_scope, call)
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read_atom, jaxpr.outvars))

    def _add_equation(
        self, equation: JaxprEqn, inputs: tuple[int, ...], scope: str, call: Op | None
    ) -> Sequence[int]:
        """Add `equation` as one operation or as its inlined body, and return its results."""
        primitive, params, body = equation.primitive, equation.params, _get_call_body(equation)
        if any(inputs[i] in self.param_dependents for i in _find_stacked_operands(equation)):
            body = _unroll_scan(equation)
        if body is not None:
            scope = "/".join(filter(None, (scope, params.get("name"))))
            if call or not get_primitive_info(primitive, params).custom_derivative:
                return self._inline_jaxpr(body, inputs, scope, call)
        outputs = tuple(self._add_value(var.aval) for var in equation.outvars)
        op = Op(primitive, params, inputs, outputs, scope, call, bool(equation.effects))
        if body is None:
            _check_scan_supported(equation)
            self._add_op(op)
            return outputs
        # Copy the results: a body may return its argument, which has no custom derivative.
        results = self._inline_jaxpr(body, inputs, scope, op)
        for result, output in zip(results, outputs, strict=True):
            self._add_op(Op(copy_p, {}, (result,), (output,), scope, op))
        return outputs

    def _add_op(self, op: Op) -> None:
        self.traced_ops.append(op)
        if op.has_effects or not self.activations.isdisjoint(op.inputs):
            self.activations.update(op.outputs)
        elif not self.param_dependents.isdisjoint(op.inputs):
            self.param_dependents.update(op.outputs)


def _get_call_body(equation: JaxprEqn) -> ClosedJaxpr | Jaxpr | None:
    """Return the jaxpr that `equation` calls, or None if it must remain one operation."""
    params = equation.params
    info = get_primitive_info(equation.primitive, params)
    if not info.is_call or (info.custom_derivative and equation.effects):
        return None
    if (hijax := params.get("_prim")) is None:
        return params["jaxpr" if "jaxpr" in params else "call_jaxpr"]
    expand = jax.make_jaxpr(lambda *flat: hijax.expand(*hijax.in_tree.unflatten(flat)))
    return expand(*(var.aval for var in equation.invars))


def _check_scan_supported(equation: JaxprEqn) -> None:
    """Raise if `equation` is or contains a scan that was traced under `jax_scan3`."""
    if get_table_key(equation.primitive, equation.params) == "hijax.Scan3":
        raise NotImplementedError(
            "Under jax_scan3, jit drops a scan's writes to its carry, and a compact model is "
            'always compiled. Call jax.config.update("jax_scan3", False).'
        )
    body = _get_call_body(equation) if "_prim" in equation.params else None
    for jaxpr in jaxprs_in_params(equation.params) if body is None else [body]:
        for inner in jaxpr.eqns:
            _check_scan_supported(inner)


def _get_rank_pairs(outer: Sequence[Any], inner: Sequence[Any]) -> list[tuple[int, int]]:
    """Return the rank of each variable of a scan, outside and inside its body."""
    return [(x.aval.ndim, y.aval.ndim) for x, y in zip(outer, inner, strict=True)]


def _find_stacked_operands(equation: JaxprEqn) -> list[int]:
    """Return the indices of the stacks of matrices that an unrollable scan iterates over."""
    if equation.primitive.name != "scan" or equation.effects or not equation.params["length"]:
        return []
    pairs = enumerate(_get_rank_pairs(equation.invars, equation.params["jaxpr"].invars))
    return [i for i, (outer, inner) in pairs if outer > inner >= 2]


def _unroll_scan(equation: JaxprEqn) -> ClosedJaxpr:
    """Return a jaxpr that computes the scan `equation` with one copy of its body per step."""
    body, steps = equation.params["jaxpr"], range(equation.params["length"])
    # The operands are (constants, carry, xs), and the results (carry, ys). Only xs and ys have
    # one more axis outside the body than inside.
    xs_start, carry_count = (
        sum(outer == inner for outer, inner in _get_rank_pairs(*pair))
        for pair in ((equation.invars, body.invars), (equation.outvars, body.outvars))
    )
    carry_start = xs_start - carry_count

    def run_steps(*operands: jax.Array) -> list[jax.Array]:
        carry, ys = operands[carry_start:xs_start], {}
        for step in reversed(steps) if equation.params["reverse"] else steps:
            xs = (jax.lax.index_in_dim(x, step, keepdims=False) for x in operands[xs_start:])
            results = jaxpr_as_fun(body)(*operands[:carry_start], *carry, *xs)
            carry, ys[step] = results[:carry_count], results[carry_count:]
        return [*carry, *map(jnp.stack, zip(*(ys[step] for step in steps), strict=True))]

    return jax.make_jaxpr(run_steps)(*(var.aval for var in equation.invars))
