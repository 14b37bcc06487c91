"""The origin: a typical row that is subtracted from X before the cast to the solver dtype.

Subtracting it preserves the precision of columns with a large offset, such as timestamps.
`compute_origin` chooses it, and a fitted `Model` stores it as an `Origin` for `predict`.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import STATIC, get_default_float_dtype, is_float, is_traced
from jaxreg.linear._tables._conversion import (
    Array,
    check_not_truncated,
    may_be_truncated,
    shift_and_pad,
    to_dense,
)


def compute_origin(values: Array, weights: Array, skip_near_zero: bool = False) -> Any:
    """Return the median of a few rows of `values` that have non-zero `weights`.

    The median is an entry of its column, so a constant column becomes exactly 0.

    With `skip_near_zero`, the origin is 0 for each column whose median is smaller in magnitude
    than its range. Host matrices use this, because a non-zero origin slows all their products.
    Estimating the range takes 33 rows instead of 5.
    """
    if is_traced(weights) or is_traced(values):
        _, top_rows = jax.lax.top_k(jnp.asarray(weights), min(5, len(values)))
        return jnp.sort(jnp.asarray(values)[top_rows], 0)[len(top_rows) // 2]
    rows, count = np.flatnonzero(weights), 33 if skip_near_zero else 5
    sample = to_dense(values[rows[np.arange(count) * (len(rows) - 1) // (count - 1)]])
    low, median, high = np.sort(sample, 0)[[0, count // 2, -1]]
    if not skip_near_zero:
        return median
    with np.errstate(all="ignore"):
        has_offset = abs(median.astype(float)) > high.astype(float) - low.astype(float)
    return np.where(has_offset, median, np.zeros_like(median))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Origin:
    """A row split into parts, so that passing it through `jit` loses no precision.

    Pickled models and estimators refer to this class by its module path and field names.

    Attributes:
        coarse: The row itself if it fits the solver dtype, or else its rounding to float32.
        rest: The row minus `coarse`, or None if the row is not split.
        wrapped: The low 32 bits of a split integer row. `jit` keeps only those of an int64 X.
        dtype: The dtype of a split row.
    """

    coarse: Array
    rest: Array | None = None
    wrapped: Array | None = None
    dtype: np.dtype | None = dataclasses.field(default=None, metadata=STATIC)

    @classmethod
    @np.errstate(all="ignore")
    def from_array(cls, row: Array) -> Self:
        if isinstance(row, jax.Array) or row.itemsize <= get_default_float_dtype().itemsize:
            return cls(row)
        coarse = row.astype(np.float32)
        wrapped = None if is_float(row) else row.astype(np.int32)
        return cls(coarse, row - coarse.astype(float), wrapped, row.dtype)

    def to_array(self) -> Array:
        """Return the row in its original dtype. A split row must not be traced."""
        if self.rest is None:
            return self.coarse
        return (np.asarray(self.coarse, float) + np.asarray(self.rest)).astype(self.dtype)

    def subtract_from(self, x: Array) -> Any:
        """Return `x` minus the row in the solver dtype. Either may be traced."""
        if may_be_truncated(x):
            low_bits = self.coarse if self.wrapped is None else self.wrapped
            if not is_float(low_bits):
                # The difference of the low bits is exact if the true difference is small.
                difference = x.astype(np.int32) - low_bits.astype(np.int32)[None]
                check_not_truncated("X", difference)
                return shift_and_pad(difference)
            check_not_truncated("X", x)
        if self.rest is None or not is_traced(self.coarse):
            return shift_and_pad(x, self.to_array())
        if self.wrapped is not None and is_traced(x) and not is_float(x):
            return shift_and_pad(x, self.wrapped)
        parts = Origin.from_array(x)
        rest = 0 * parts.coarse if parts.rest is None else parts.rest
        return shift_and_pad(parts.coarse, self.coarse) + shift_and_pad(rest, self.rest)
