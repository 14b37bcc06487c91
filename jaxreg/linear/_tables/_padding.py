"""Padding of X and of the penalty, so that similar shapes reuse one compiled program.

A *bucket* is a size of a fixed series, and a row or column count is rounded up to the next one.
Padded rows have weight 0, and padded columns are all zeros.
"""

import dataclasses

import jax
import numpy as np

from jaxreg._core import Scalar
from jaxreg.linear._tables._conversion import Array, fetch_if_concrete
from jaxreg.linear._tables._device import SUM_BLOCK_ROWS
from jaxreg.penalties import L1, L2, MCP, SCAD, GroupLasso, LogSum, NonNegative, Penalty
from jaxreg.solvers import MakePenalty

# Under these, the coefficient of a zero column is 0 and adds nothing to the penalty's value.
_PADDABLE_PENALTIES = L1, L2, MCP, SCAD, LogSum, NonNegative, GroupLasso


def round_up_rows(row_count: int) -> int:
    """Return the padded row count. Buckets are 64 rows or 12.5% apart, whichever is more."""
    return _find_bucket(row_count, first=96, min_step=64, divisor=8, multiple=SUM_BLOCK_ROWS)


def round_up_columns(column_count: int) -> int:
    """Return the padded column count. Buckets are 16 or 6.25% apart, whichever is more."""
    # Multiples of 8 fill whole vector registers.
    return _find_bucket(column_count, first=8, min_step=16, divisor=16, multiple=8)


def _find_bucket(count: int, first: int, min_step: int, divisor: int, multiple: int) -> int:
    """Return the smallest bucket of at least `count`.

    The padded shape changes the rounding errors, so it must not depend on earlier calls.
    """
    size = first
    while size < count:
        size += max(min_step, size // divisor // multiple * multiple)
    return size


def can_pad_term(term: Penalty, column_count: int) -> bool:
    """Return whether `pad_penalty` can extend `term` to zero columns without any effect."""
    shapes = map(np.shape, jax.tree.leaves(term))
    return (
        type(term) in _PADDABLE_PENALTIES
        and vars(term).get("center") is None
        and (term.entrywise or (isinstance(term, GroupLasso) and term.groups == "inputs"))
        and all(not x or (term.entrywise and x[0] == column_count > 1) for x in shapes)
    )


def pad_penalty(penalty: Penalty, column_count: int) -> Penalty:
    """Extend each per-feature array of `penalty` to `column_count`, repeating its last row."""

    def pad_array(x: Array) -> Array:
        if not np.ndim(x):
            return x
        return fetch_if_concrete(x)[np.minimum(np.arange(column_count), len(x) - 1)]

    return jax.tree.map(pad_array, penalty)


@dataclasses.dataclass(frozen=True)
class PaddedPenaltyFactory:
    """`make_penalty` followed by `pad_penalty`. Equal instances reuse one compiled program."""

    make_penalty: MakePenalty
    column_count: int

    def __call__(self, strength: Scalar) -> Penalty:
        return pad_penalty(self.make_penalty(strength), self.column_count)
