"""An abstract interpreter that evaluates an optimizer's jaxpr in NumPy, one scalar per array.

It compiles nothing, takes the same time for any array size, and works under `jit`.

- A *probe* is one choice of gradient, weights and step count. All probes run at once, as the
  *lanes* of a NumPy array.
- A *sync step* is a call on which a periodic counter, such as that of `MultiSteps` or SAM,
  completes its cycle. No short run reaches one, so `counter == last` is forced to be true in
  the sync lanes and false in the others.
- A *table* is a constant array. Its mean represents it, so values that derive from it are
  approximate.

The lanes are samples, and may contain placeholders, so they serve to reject a chain. What
decides an update (`flow`, `is_zero`, `weight_coefficient`) follows from the jaxpr's structure.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxreg._core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, is_traced, split_closed_jaxpr
from jaxreg.transforms._chains._marks import TraceMark, parse_mark
from jaxreg.transforms._chains._scalar_rules import (
    RULES,
    ScalarRule,
    average_operands,
    find_rule,
    return_unknown,
    select_case,
)
from jaxreg.transforms._chains._values import (
    FALSE,
    TRUE,
    AbstractValue,
    GradientFlow,
    SamCounter,
    Values,
    apply_rule,
    get_dependencies,
)

type MarkHandler = Callable[[TraceMark, AbstractValue], AbstractValue]

_MAX_SCAN_LENGTH = 16
MAX_TABLE_SIZE = 2**16
# The result of an operation with side effects, which may be a gradient stored earlier.
_STORED_GRADIENT = AbstractValue(np.float64(np.nan), GradientFlow.FULL)


class ScalarInterpreter:
    """Evaluates jaxprs. Results are memoized, so that many leaves cost little more than one.

    Attributes:
        handle_mark: Receives each mark and its value, and returns the value to continue with.
    """

    def __init__(self, is_sync_lane: np.ndarray) -> None:
        self.handle_mark: MarkHandler = lambda _, value: value
        self._is_sync_lane = is_sync_lane
        self._values: dict[Hashable, AbstractValue] = {}
        self._calls: dict[Hashable, Values] = {}
        self._mark_count = 0

    def evaluate_jaxpr(self, closed: ClosedJaxpr | Jaxpr, arguments: Values) -> Values:
        jaxpr, consts = split_closed_jaxpr(closed)
        values = dict(zip(jaxpr.constvars, map(self._convert_constant, consts), strict=True))
        values.update(zip(jaxpr.invars, arguments, strict=True))

        def read_atoms(atoms: Sequence[Any]) -> Values:
            convert = self._convert_constant
            return tuple([convert(x.val) if type(x) is Literal else values[x] for x in atoms])

        for equation in jaxpr.eqns:
            results = self._evaluate_equation(equation, read_atoms(equation.invars))
            values.update(zip(equation.outvars, results, strict=True))
        return read_atoms(jaxpr.outvars)

    def _convert_constant(self, x: Any) -> AbstractValue:
        """Represent the constant `x`. A tracer or a very large table is unknown."""
        is_literal = isinstance(x, np.ndarray) and not x.ndim
        if is_literal and (cached := self._values.get((x.item(), False))):
            return cached
        is_opaque = jax.dtypes.issubdtype(getattr(x, "dtype", float), jax.dtypes.extended)
        is_table, scalar = bool(np.shape(x)) or is_opaque, np.nan
        if not (is_traced(x) or np.size(x) > MAX_TABLE_SIZE):
            scalar = 1.0 if is_opaque else _summarize_table(x) if is_table else _get_real(x)
        if (key := (scalar, is_table)) not in self._values:
            value = self._values[key] = AbstractValue(np.float64(scalar), is_zero=scalar == 0)
            value.is_approximate, value.on_sam_sync = is_table, np.nan if is_table else scalar
        return self._values[key]

    def _evaluate_equation(self, equation: JaxprEqn, operands: Values) -> Values:
        name, params = equation.primitive.name, equation.params
        match name:
            case "mul" | "add" | "sub":  # A fast path for the most frequent primitives.
                return [self._apply_rule(RULES[name], operands)]
            case "name" if mark := parse_mark(str(params["name"])):
                self._mark_count += 1
                return [self.handle_mark(mark, operands[0])]
            case "device_put" | "optimization_barrier":
                return operands
            # The analysis describes finite inputs, so guards against NaN never trigger.
            case "is_finite":
                return [TRUE]
            case "ne" if equation.invars[0] is equation.invars[1]:
                return [FALSE]
            case "eq" if _is_counter_comparison(equation, operands[0]):
                return [self._compare_counter(*operands)]
            case "cond":
                return self._evaluate_cond(params["branches"], *operands)
            case "scan":
                return self._evaluate_scan(equation, list(operands))
            case "while":
                return self._evaluate_while(params, operands)
            case "dynamic_slice":
                return [self._slice_dynamically(operands[0], operands[1:])]
            case "get" | "swap" | "freeze":  # These read a mutable array.
                return [_STORED_GRADIENT]
            case "io_callback" if any(getattr(x.aval, "ndim", 0) for x in equation.outvars):
                return [_STORED_GRADIENT] * len(equation.outvars)
        body = params.get("jaxpr") or params.get("call_jaxpr")
        if body and len(body.invars) == len(operands):
            return self._evaluate_call(body, operands)
        rule = find_rule(equation)
        result = operands[0] if rule is None else self._apply_rule(rule, operands)
        return [result] * len(equation.outvars)

    def _apply_rule(self, rule: ScalarRule, operands: Values) -> AbstractValue:
        if (result := self._values.get((rule, operands))) is None:
            result = self._values[rule, operands] = apply_rule(rule, operands)
        return result

    def _evaluate_call(self, body: ClosedJaxpr | Jaxpr, operands: Values) -> Values:
        """Evaluate `body`, memoized unless it has marks, which `handle_mark` must receive."""
        if (results := self._calls.get((id(body), operands))) is None:
            mark_count, results = self._mark_count, self.evaluate_jaxpr(body, operands)
            if mark_count == self._mark_count:
                self._calls[id(body), operands] = results
        return results

    def _compare_counter(self, counter: AbstractValue, last: AbstractValue) -> AbstractValue:
        """Evaluate `counter == last`: true in the sync lanes, but computed if `last` is 0."""
        period = int(np.nan_to_num(np.min(last.lanes))) + 1
        lanes = np.where(last.lanes == 0, counter.lanes == 0, self._is_sync_lane)
        result = AbstractValue(lanes.astype(float), max(counter.flow, last.flow), period=period)
        result.on_sam_sync = 1.0 if isinstance(counter, SamCounter) and period > 1 else np.nan
        return result

    def _slice_dynamically(self, array: AbstractValue, indices: Values) -> AbstractValue:
        """Return a slice of `array`. That of a table varies with the lanes of its `indices`."""
        if not array.is_zero and any(x.flow for x in indices):
            return self._join_values(array, *indices)
        shape = np.broadcast_shapes(*(np.shape(x.lanes) for x in indices))
        if not (shape and array.is_approximate):
            return array
        rate = dataclasses.replace(array.rate, is_derived=True)
        return dataclasses.replace(array, lanes=array.lanes + np.zeros(shape), rate=rate)

    def _join_values(self, *values: AbstractValue) -> AbstractValue:
        """Return an unknown value that depends on all `values`, or zero if they all are."""
        is_zero = all(x.is_zero for x in values)
        return values[0] if is_zero else self._apply_rule(return_unknown, values)

    def _evaluate_cond(
        self, branches: Sequence[ClosedJaxpr], selector: AbstractValue, *operands: AbstractValue
    ) -> Values:
        """Evaluate all `branches`. An unknown `selector` is 1 in the sync lanes, and else 0."""
        lanes = np.where(np.isnan(selector.lanes), self._is_sync_lane, selector.lanes)
        selector = dataclasses.replace(selector, lanes=lanes)
        outputs = zip(*(self._evaluate_call(x, operands) for x in branches), strict=True)
        return [self._apply_rule(select_case, (selector, *cases)) for cases in outputs]

    def _evaluate_scan(self, equation: JaxprEqn, operands: list[AbstractValue]) -> Values:
        """Unroll a short scan. Of a long one, compute only the dependencies."""
        body, length = equation.params["jaxpr"], equation.params.get("length", np.inf)
        # Scanned inputs and stacked outputs come last, and have one more axis than in `body`.
        carry_end = sum(map(_has_same_rank, equation.invars, body.invars))
        carry_count = sum(map(_has_same_rank, equation.outvars, body.outvars))
        carry, stacked = slice(carry_end - carry_count, carry_end), []
        if length > _MAX_SCAN_LENGTH:
            return list(map(self._join_values, self._solve_loop(body, operands, carry)))
        for _ in range(max(length, 1)):
            results = self.evaluate_jaxpr(body, operands)
            operands[carry] = results[:carry_count]
            stacked.append(results[carry_count:])
        return operands[carry] + [
            rows[0] if len(set(rows)) == 1 else self._apply_rule(average_operands, rows)
            for rows in zip(*stacked, strict=True)
        ]

    def _evaluate_while(self, params: dict[str, Any], operands: Values) -> Values:
        """Compute the dependencies of a `while` loop, including those of its condition."""
        start = params["cond_nconsts"]
        carry = slice(params["body_nconsts"], None)
        results = self._solve_loop(params["body_jaxpr"], list(operands[start:]), carry)
        (condition,) = self.evaluate_jaxpr(params["cond_jaxpr"], [*operands[:start], *results])
        return [x if x.is_zero else self._join_values(x, condition) for x in results]

    def _solve_loop(
        self, body: ClosedJaxpr, operands: list[AbstractValue], carry: slice
    ) -> Values:
        """Iterate `body` until the dependencies of `operands[carry]` reach a fixed point.

        Return that carry, followed by the other outputs. Marks in `body` are not recorded.
        """
        interpreter = ScalarInterpreter(self._is_sync_lane)
        while True:
            old, results = operands[carry], interpreter.evaluate_jaxpr(body, operands)
            operands[carry] = new = list(map(self._join_values, old, results))
            if get_dependencies(new) == get_dependencies(old):
                return [*new, *results[len(new) :]]


def _get_real(x: complex) -> float:
    """Return the real part of `x`, or NaN if that is 0 although `x` is not."""
    return (complex(x).real or np.nan) if x else 0.0


def _summarize_table(table: np.ndarray) -> float:
    """Return |mean| of `table`, or NaN if that is 0 although some entry is not."""
    # With the maximum, a polynomial such as Muon's would overflow.
    entries = np.asarray(table)
    return (abs(entries.real.astype(float).mean()) or np.nan) if entries.any() else 0.0


def _has_same_rank(outer: Any, inner: Any) -> bool:
    return outer.aval.ndim == inner.aval.ndim


def _is_counter_comparison(equation: JaxprEqn, left: AbstractValue) -> bool:
    """Return whether the `left` operand is an integer scalar that varies between probes."""
    aval: Any = equation.invars[0].aval
    is_integer = jax.dtypes.issubdtype(aval.dtype, np.integer)
    return is_integer and not aval.shape and np.ndim(left.lanes) > 0
