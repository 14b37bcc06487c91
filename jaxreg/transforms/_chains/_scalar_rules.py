"""The result of each JAX primitive on arrays whose entries are all equal.

A *rule* maps one scalar per operand to one scalar, vectorized over the probes. NaN means
unknown, and 0 × unknown is 0. A primitive without a rule has an unknown result.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreg._core import JaxprEqn

type Lanes = np.ndarray | np.float64
"""The scalar that represents an array in each probe. It broadcasts to the grid of probes."""

type ScalarRule = Callable[..., Lanes]


def _multiply_lanes(a: Lanes, b: Lanes) -> Lanes:
    return np.where((a == 0) | (b == 0), 0.0, a * b)


def _make_comparison(compare: np.ufunc) -> ScalarRule:
    return lambda a, b: np.where(np.isnan(a + b), np.nan, compare(a, b))


def select_case(selector: Lanes, *cases: Lanes) -> Lanes:
    """Return `cases[selector]`. An unknown `selector` gives NaN unless the cases are equal."""
    result = np.where(np.isnan(selector) & (cases[0] != cases[-1]), np.nan, cases[0])
    for index, case in enumerate(cases[1:], 1):
        result = np.where(selector == index, case, result)
    return result


def return_unknown(*_: Lanes) -> Lanes:
    return np.float64(np.nan)


def average_operands(*operands: Lanes) -> Lanes:
    return functools.reduce(np.add, operands) / len(operands)


# The result of these primitives is their first operand.
_IDENTITY_PRIMITIVES = {
    *("broadcast_in_dim", "dynamic_slice", "reshape", "rev", "slice", "squeeze", "transpose"),
    *("split", "tile", "unstack", "reduce_and", "reduce_max", "reduce_min", "reduce_or"),
    *("conj", "copy", "name", "real", "reduce_precision", "stop_gradient"),
    *("mesh_cast", "pvary", "reshard", "sharding_constraint"),
}
RULES: dict[str, ScalarRule] = {
    **{name: getattr(np, name) for name in ("abs", "add", "ceil", "floor", "round", "sign")},
    **{name: getattr(np, name) for name in ("cos", "exp", "expm1", "log", "log1p", "sin")},
    **{name: getattr(np, name) for name in ("cbrt", "sqrt", "square", "tanh")},
    "add_any": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "mul": _multiply_lanes,
    "div": lambda a, b: np.where(a == 0, 0.0, a / b),
    "rem": np.fmod,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "imag": np.zeros_like,
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "select_n": select_case,
    "concatenate": average_operands,
    "stack": average_operands,
    "eq": _make_comparison(np.equal),
    "ne": _make_comparison(np.not_equal),
    "lt": _make_comparison(np.less),
    "le": _make_comparison(np.less_equal),
    "gt": _make_comparison(np.greater),
    "ge": _make_comparison(np.greater_equal),
}
# By primitive and by the `dtype.kind` of the result. These take precedence over `RULES`.
_TYPED_RULES: dict[tuple[str, str], ScalarRule] = {
    **{("div", kind): lambda a, b: np.trunc(a / b) for kind in "iu"},
    **{("convert_element_type", kind): np.trunc for kind in "iu"},
    ("convert_element_type", "b"): lambda x: np.abs(np.sign(x)),
    ("and", "b"): _multiply_lanes,
    ("or", "b"): np.maximum,
    ("not", "b"): lambda x: 1 - x,
}


@functools.cache
def _make_power(exponent: int) -> ScalarRule:
    return lambda x: x ** float(exponent)


@functools.cache
def _make_sum_of_products(term_count: int) -> ScalarRule:
    return lambda *factors: term_count * functools.reduce(_multiply_lanes, factors)


def find_rule(equation: JaxprEqn) -> ScalarRule | None:
    """Return the rule of `equation`, or None if its result is its first operand.

    Equal operations get the identical object, so that the interpreter can memoize on it.
    """
    name, params = equation.primitive.name, equation.params
    if name in _IDENTITY_PRIMITIVES:
        return None
    if not (equation.invars and equation.outvars):
        return return_unknown
    operand: Any = equation.invars[0].aval
    kind = getattr(getattr(equation.outvars[0].aval, "dtype", None), "kind", "")
    if rule := _TYPED_RULES.get((name, kind), RULES.get(name)):
        return rule
    match name:
        case "convert_element_type":
            return None
        case "integer_pow":
            return _make_power(params["y"])
        case "reduce_sum" | "dot_general":
            axes = params["axes"] if name == "reduce_sum" else params["dimension_numbers"][0][0]
            return _make_sum_of_products(math.prod(operand.shape[axis] for axis in axes))
    return return_unknown
