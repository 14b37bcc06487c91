"""The interpreter's representation of an array, and how each operation changes it.

Besides its lanes, an `AbstractValue` records how the array depends on the gradient and on the
weights, and the optimizer's learning rate and weight decay.

The *rate* of an update is the product of the scalars that multiply it last: those that depend
on neither the gradient nor the weights. It is negative, since the update descends.
"""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from jaxreg.transforms._chains._scalar_rules import (
    RULES,
    Lanes,
    ScalarRule,
    average_operands,
    return_unknown,
    select_case,
)

# Allows for a rate that was rounded to bfloat16.
_RATE_TOLERANCE = 1.01
# Replaces a non-finite result of arithmetic on tables, such as 0/0 between two of its entries.
_PLACEHOLDER_RATE = 0.7
_SELECTING_RULES = (select_case, average_operands, RULES["max"], RULES["min"], RULES["clamp"])
_SIGNED_RULES = (RULES["mul"], RULES["neg"], RULES["div"])


@dataclasses.dataclass(frozen=True, eq=False)
class Rate:
    """The scalar factor of a value in the jaxpr.

    Attributes:
        lanes: Its value in each probe, or NaN where that is unknown.
        injected: The indices of the state leaves of `inject_hyperparams` among its factors.
        is_nonlinear: Whether it depends on such a leaf other than as a factor.
        is_derived: Whether it results from operations other than products of constants.
        weight_decay: The s of a term s·w that was added before the learning rate, or 0.
        sign: The product of the known signs of its factors.
    """

    lanes: Lanes | float = 1.0
    injected: tuple[int, ...] = ()
    is_nonlinear: bool = False
    is_derived: bool = False
    weight_decay: float = 0.0
    sign: int = 1

    @property
    def is_constant_one(self) -> bool:
        """Whether it is ±1 on every step. A schedule is not, whatever its probed values."""
        return is_unit_rate(self.lanes) and not (self.is_derived and np.ndim(self.lanes))

    @functools.cached_property
    def is_descending(self) -> bool:
        """Whether it is negative or −0.0 in some probe, and so includes the learning rate."""
        if self.injected and np.all(np.isnan(self.lanes)):
            return self.sign < 0  # The initial value of an injected rate is traced.
        return bool(np.any(np.signbit(self.lanes) & (self.lanes <= 0)))


_UNIT_RATE, _NEGATION = Rate(), Rate(-1.0, sign=-1)


class GradientFlow(enum.IntEnum):
    """How a value depends on the gradient, by the structure of the jaxpr."""

    NONE = 0
    TIMES_ZERO = 1
    BETWEEN_SYNCS = 2  # Only through SAM's perturbation, which each sync step reverts.
    FULL = 3


@dataclasses.dataclass(eq=False, slots=True)
class AbstractValue:
    """The interpreter's representation of one array.

    Attributes:
        lanes: Its entry in each probe, or NaN where that is unknown.
        is_zero: Whether it is zero for all inputs, and not only in the probes.
        period: The longest cycle of a counter that it depends on.
        is_approximate: Whether it derives from a table and not from the gradient, as some
            schedules do. Only its sign and its equality to another value are then reliable.
        uses_weights: Whether it depends on the parameters.
        uses_copy: Whether it depends on a copy of the parameters in the optimizer's state.
        rate: Its scalar factor, which for an update is the learning rate.
        weight_coefficient: The c of its term c·w, or NaN if that is unknown. An update
            `target − w` has −1.
        on_sam_sync: The exact value on SAM's sync steps of a constant, or of a function of
            SAM's counter. Otherwise NaN.
    """

    lanes: Lanes
    flow: GradientFlow = GradientFlow.NONE
    is_zero: bool = False
    period: int = 1
    is_approximate: bool = False
    uses_weights: bool = False
    uses_copy: bool = False
    rate: Rate = _UNIT_RATE
    weight_coefficient: float = 0.0
    on_sam_sync: float = np.nan


class SamCounter(AbstractValue):
    """The `steps_since_sync` of SAM's state."""


type Values = Sequence[AbstractValue]
TRUE, FALSE = AbstractValue(np.float64(1)), AbstractValue(np.float64(0))


def get_dependencies(values: Values) -> Hashable:
    """Return the attributes of `values` that determine whether a leaf is frozen."""
    return tuple((x.flow, x.is_zero) for x in values)


def apply_rule(rule: ScalarRule, operands: Values) -> AbstractValue:
    """Apply `rule` to the lanes of `operands`, and propagate their other attributes."""
    result = AbstractValue(rule(*(x.lanes for x in operands)))
    flow = max((x.flow for x in operands), default=GradientFlow.NONE)
    result.is_zero = _is_zero_result(rule, [x.is_zero for x in operands])
    result.period = max((x.period for x in operands), default=1)
    result.uses_weights = any(x.uses_weights for x in operands)
    result.uses_copy = any(x.uses_copy for x in operands)
    result.rate = _propagate_rate(rule, operands)
    result.weight_coefficient = _propagate_weight_coefficient(rule, operands)
    if not flow:
        result.is_approximate = rule is return_unknown or any(
            x.is_approximate for x in operands
        )
        if result.period > 1:
            result.on_sam_sync = float(rule(*(np.float64(x.on_sam_sync) for x in operands)))
    if result.is_approximate and rule not in _SIGNED_RULES:
        # Such a value is a positive rate, and gets its sign from a later product.
        is_degenerate = ~np.isfinite(result.lanes) & ~np.isnan(sum(x.lanes for x in operands))
        result.lanes = np.where(is_degenerate, _PLACEHOLDER_RATE, np.abs(result.lanes))
    if rule is RULES["mul"] and any(x.on_sam_sync == 0 for x in operands):
        flow = min(flow, GradientFlow.BETWEEN_SYNCS)
    result.flow = min(flow, GradientFlow.TIMES_ZERO) if result.is_zero else flow
    return result


def _is_zero_result(rule: ScalarRule, are_zero: list[bool]) -> bool:
    """Return whether `rule` gives 0 for all inputs, given which operands are always 0."""
    if not any(are_zero):
        return False
    if rule is RULES["mul"]:
        return True
    if rule is RULES["div"]:
        return are_zero[0]
    if rule is select_case:
        return all(are_zero[1:])
    return all(are_zero) and bool(rule(*np.zeros(len(are_zero))) == 0)


def _propagate_weight_coefficient(rule: ScalarRule, operands: Values) -> float:
    """Return the `weight_coefficient` of a result. Of alternatives, the lowest counts."""
    coefficients = [x.weight_coefficient for x in operands]
    if not any(coefficients):
        return 0.0
    # An unknown blend with a stored copy, as in schedule-free, counts as that copy.
    unknown = 0.0 if any(x.uses_copy for x in operands) else np.nan
    coefficients = [unknown if np.isnan(x) else x for x in coefficients]
    if rule in (RULES["add"], RULES["sub"], RULES["neg"]):
        return float(rule(*coefficients))
    if rule is select_case:
        selector, coefficients = operands[0], coefficients[1:]
        # A guard on the values, such as `where(master == w, master, w)`, keeps the term.
        if selector in (TRUE, FALSE) or (selector.uses_weights and not selector.flow):
            return max(coefficients, key=abs)
    if rule in _SELECTING_RULES:
        return np.fmin.reduce(coefficients)
    if rule is RULES["mul"]:
        factor = operands[1] if coefficients[0] else operands[0]
        if not (factor.flow or factor.uses_weights or factor.is_approximate):
            return sum(coefficients) * max(
                np.nan_to_num(factor.lanes, nan=unknown).flat, key=abs
            )
    return unknown


def _propagate_rate(rule: ScalarRule, operands: Values) -> Rate:
    """Return the rate of the result of `rule` on `operands`."""
    if not any(x.flow or x.uses_weights for x in operands):
        return _propagate_scalar(rule, operands)
    operands = operands[1:] if rule is select_case else operands
    gradient_rates = {x.rate for x in operands if x.flow}
    if rule is RULES["mul"]:
        rate = _multiply_rates([_get_factor(x) for x in operands])
    elif rule is RULES["neg"]:
        rate = _multiply_rates([operands[0].rate, _NEGATION])
    elif len(gradient_rates) == 1 and next(iter(gradient_rates)).is_descending:
        # An operation after the learning rate, such as a mask, momentum or a decay, keeps it.
        (rate,) = gradient_rates
    else:
        rate = _UNIT_RATE
    # The minimum, since a global norm carries the decay of other leaves.
    decay = min((x.weight_decay for x in gradient_rates), default=0.0)
    if gradient_rates and rule is RULES["add"] and not rate.is_descending:
        decay += sum(find_finite_max(x.rate.lanes) for x in operands if _is_scaled_weights(x))
    return rate if decay == rate.weight_decay else dataclasses.replace(rate, weight_decay=decay)


def _is_scaled_weights(operand: AbstractValue) -> bool:
    return operand.uses_weights and not operand.flow and operand.rate is not _UNIT_RATE


def find_finite_max(lanes: Lanes | float) -> float:
    """Return the largest finite entry of `lanes`, but at least 0."""
    return float(np.max(lanes, initial=0, where=np.isfinite(lanes)))


def _propagate_scalar(rule: ScalarRule, operands: Values) -> Rate:
    """Return the rate of a result that depends on neither the gradient nor the weights."""
    rates = [x.rate for x in operands]
    is_linear_division = rule is RULES["div"] and not rates[1].injected
    if is_linear_division or rule in (RULES["mul"], RULES["neg"]):
        sign = math.prod(map(_get_sign, operands), start=-1 if rule is RULES["neg"] else 1)
        return dataclasses.replace(_multiply_rates(rates), sign=sign)
    return Rate(is_nonlinear=any(x.injected or x.is_nonlinear for x in rates), is_derived=True)


def _get_factor(operand: AbstractValue) -> Rate:
    """Return the factor that `operand` contributes to the rate of a product."""
    if operand.flow or operand.uses_weights:
        return operand.rate
    # Not rates: a constant mask, or a normalization such as Muon's √(fan-out/fan-in).
    is_positive_constant = np.ndim(operand.lanes) == 0 and operand.lanes > 0
    if is_positive_constant and (operand.is_approximate or operand.rate.is_derived):
        return operand.rate
    # An approximate value of 0 does not mean that the rate is 0.
    lanes = np.where(operand.is_approximate & (operand.lanes == 0), np.nan, operand.lanes)
    return dataclasses.replace(operand.rate, lanes=lanes, sign=_get_sign(operand))


def _get_sign(operand: AbstractValue) -> int:
    return -1 if np.all(operand.lanes < 0) else operand.rate.sign


def _multiply_rates(rates: list[Rate]) -> Rate:
    return Rate(
        math.prod(x.lanes for x in rates),
        sum((x.injected for x in rates), ()),
        any(x.is_nonlinear for x in rates),
        any(x.is_derived for x in rates),
        sign=math.prod(x.sign for x in rates),
    )


def is_double_decay(rate: Rate, strength: float) -> bool:
    """Return whether `rate.weight_decay` is significant beside the decay of `L2(strength)`.

    The default of `optax.adamw`, 1e-4, never is. That of `optax.lion`, 1e-3, is if it exceeds
    1% of `strength`.
    """
    return rate.weight_decay > _RATE_TOLERANCE * float(np.clip(0.01 * strength, 1e-4, 1e-3))


def is_unit_rate(lanes: Lanes | float) -> bool:
    """Return whether a rate is always ±1, which requests a decay independent of the rate."""
    return bool(np.all(np.abs(lanes) == 1))


def check_common_rate(transform: str, rates: Iterable[tuple[str, Rate]]) -> None:
    """Raise if the `rates` differ, by path, of leaves that share one `learning_rate`."""
    paths = {rate: path for path, rate in rates if rate.is_descending}
    for (first, first_path), (rate, path) in itertools.pairwise(paths.items()):
        expected, actual = np.abs(np.broadcast_arrays(first.lanes, rate.lanes))
        differs = np.maximum(expected, actual) > _RATE_TOLERANCE * np.minimum(expected, actual)
        if differs.any():
            raise ValueError(
                f"jaxreg.{transform} has one learning_rate, but the optimizer's rate is "
                f"{expected[differs][0]:g} on {first_path!r} and {actual[differs][0]:g} on "
                f"{path!r}. Write jaxreg.decoupled(optimizer, penalty, rates), where rates is "
                "a tree like the parameters with a number or schedule for each leaf or "
                "subtree, or 1 for a decay that does not depend on the rates."
            )
