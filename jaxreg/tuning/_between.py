"""A range of values to search, `Between`, and its constructor `between`.

A *coordinate* in [0, 1] is a position within one range, from its weakest regularization to its
strongest. The *off value* of a range is the value that disables its regularizer.
"""

import dataclasses
from typing import Literal

import numpy as np

from jaxreg._core import FINITE, Interval, check_scalar, is_traced

_EXTENDED_REALS = Interval(include_low=True, include_high=True)
# A coordinate within this distance of 0 or 1 is at the edge of its range.
_EDGE_MARGIN = 0.05


@dataclasses.dataclass(frozen=True)
class Between:
    """A range of values to search, as returned by `between`.

    Attributes:
        low: The lower bound.
        high: The upper bound.
        log: Whether the range is searched on a logarithmic scale.
        off: The value that disables the regularizer, or None if the setting is no regularizer.
        static: Whether `tune` passes the value as a Python number.

    Examples:
        >>> jaxreg.between(0, 0.5).high
        0.5
    """

    low: float
    high: float
    log: bool
    off: float | None
    static: bool = False

    @property
    def _endpoints(self) -> tuple[float, float]:
        """The values at the coordinates 0 and 1. They are reversed for a keep probability."""
        is_reversed = self.off is not None and self.off >= self.high
        return (self.high, self.low) if is_reversed else (self.low, self.high)

    def _decode_coordinate(self, coordinate: np.ndarray) -> np.ndarray:
        """Interpolate between the endpoints, which are returned without rounding error."""
        weakest, strongest = self._endpoints
        if self.log:
            value = np.exp((1 - coordinate) * np.log(weakest) + coordinate * np.log(strongest))
        else:
            value = (1 - coordinate) * weakest + coordinate * strongest
        value = np.clip(value, self.low, self.high)
        return np.select([coordinate == 0, coordinate == 1], [weakest, strongest], value)

    def _encode_value(self, value: float | np.ndarray) -> np.ndarray:
        """Invert `_decode_coordinate`."""
        x, weakest, strongest = map(np.log if self.log else np.array, (value, *self._endpoints))
        return (x - weakest) / (strongest - weakest)

    def _find_edge(self, value: float) -> Literal["low", "high"] | None:
        """Return the bound that `value` is near, unless that bound is the off value."""
        coordinate = self._encode_value(value)
        endpoint = self._endpoints[int(coordinate > 0.5)]
        if _EDGE_MARGIN < coordinate < 1 - _EDGE_MARGIN or endpoint == self.off:
            return None
        return "low" if endpoint == self.low else "high"

    def __repr__(self) -> str:
        options = ", log=True" * self.log + f", off={self.off}" * (self.off != 0)
        options += ", static=True" * self.static
        return f"between({self.low:.4g}, {self.high:.4g}{options})"


def between(
    low: float,
    high: float,
    log: bool = False,
    *,
    off: float | Literal["auto"] | None = "auto",
    static: bool = False,
) -> Between:
    """Define a closed range of values for `tune` or `tune_function` to search.

    The range should extend from too little regularization to too much. `jaxreg.ranges` has
    ranges for the common regularizers.

    Args:
        low: The lower bound.
        high: The upper bound.
        log: Whether to search on a logarithmic scale, for a range of several powers of ten.
        off: The value that disables this regularizer, which the diagnosis uses to measure its
            gain. It may lie outside the range. Pass 1 for a keep probability, and None for a
            setting that is no regularizer, such as a learning rate. The default is 0, or None
            if `low` is negative.
        static: Whether `tune` passes the value as a Python number instead of a tracer, for code
            that branches on it, such as Flax's dropout. Each value then compiles separately.

    Returns:
        A `Between`.

    Examples:
        >>> between(1e-3, 10, log=True)
        between(0.001, 10, log=True)
    """
    arguments = {"low": low, "high": high} | ({} if off in (None, "auto") else {"off": off})
    for name, value in arguments.items():
        if is_traced(value):
            raise TypeError(f"between needs a concrete {name}; call it outside jit.")
        check_scalar(f"between's {name}", value, _EXTENDED_REALS if name == "off" else FINITE)
    low, high = float(low), float(high)
    call = f"between({low:g}, {high:g})"
    if low == high:
        raise ValueError(f"{call} is empty. For a fixed setting, pass the number itself.")
    if low > high:
        raise ValueError(f"{call} is reversed. Write between({high:g}, {low:g}).")
    if log:
        if low <= 0:
            raise ValueError(
                f"log=True requires low > 0, got low={low:g}. Use a positive value that is too "
                "small to have an effect, or omit log=True."
            )
        Interval(0).check_as_float("between's low", low)
    for endpoint in (low, high):
        FINITE.check_as_float("Each end of between", endpoint)
    if off == "auto":
        off = 0.0 if low >= 0 else None
    return Between(low, high, bool(log), None if off is None else float(off), bool(static))
