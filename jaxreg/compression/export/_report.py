"""`sparsity_report`: counts the zeros, the dead units and the packed bytes of each weight.

A *unit* is an output neuron or channel. It is *dead* if all its incoming weights are zero.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import Leaf, PyTree, filter_arrays, flatten_with_paths, format_table
from jaxreg.compression.export._pack import pack_leaf
from jaxreg.selection import (
    AmbiguousLayoutError,
    LayoutSpec,
    Where,
    get_reduction_axes,
    has_weight_name,
    parse_layout,
    select,
    select_leaves,
)


class SparsityRow(NamedTuple):
    """The counts of one leaf, or their total. Unit counts are None if the layout is unknown."""

    path: str
    shape: tuple[int, ...] | None
    size: int
    zeros: int
    units: int | None
    dead_units: int | None
    dense_bytes: int
    packed_bytes: int

    @property
    def fraction(self) -> float:
        return self.zeros / max(self.size, 1)


@dataclasses.dataclass(frozen=True, repr=False)
class SparsityReport:
    """The result of `sparsity_report`. It prints as a table."""

    rows: tuple[SparsityRow, ...]

    @property
    def total(self) -> SparsityRow:
        """The sum of all `rows`."""
        fields = SparsityRow._fields[2:]
        sums = (sum(getattr(row, field) or 0 for row in self.rows) for field in fields)
        return SparsityRow("total", None, *sums)

    @property
    def fraction(self) -> float:
        """The fraction of zeros among the selected weights."""
        return self.total.fraction

    def __repr__(self) -> str:
        header = "path", "shape", "zeros", "share", "dead units", "dense bytes", "packed bytes"
        return format_table(header, map(_format_row, (*self.rows, self.total)))


def _format_row(row: SparsityRow) -> list[object]:
    shape = "" if row.shape is None else row.shape
    zeros = f"{row.zeros:,}", f"{row.fraction:.1%}"
    dead_units = f"{row.dead_units}/{row.units}" if row.units else "-"
    sizes = f"{row.dense_bytes:,}", f"{row.packed_bytes:,}"
    return [row.path or "(array)", shape, *zeros, dead_units, *sizes]


def sparsity_report(
    params: PyTree, where: Where = None, *, layout: LayoutSpec = None
) -> SparsityReport:
    """Count the zeros, dead units and bytes of each selected leaf, and in total.

    A unit is dead if all its incoming weights are zero. Call this outside `jit`.

    Args:
        params: The parameter tree.
        where: The leaves to count; see `select`. By default the weights, including
            quantized integer ones.
        layout: The input and output axes, if they cannot be inferred; see `GroupLasso`. A
            leaf whose axes are unknown has no unit counts.

    Returns:
        A report that prints as a table. Its `fraction` is the overall fraction of zeros. Each
        of its `rows`, and its `total`, has `path`, `shape`, `size`, `zeros`, `fraction`,
        `units`, `dead_units`, `dense_bytes` and `packed_bytes`.

    Examples:
        >>> sparsity_report({"kernel": jnp.eye(8, 10), "bias": jnp.zeros(10)})
        path    shape    zeros  share  dead units  dense bytes  packed bytes
        kernel  (8, 10)  72     90.0%  2/10        320          46
        total            72     90.0%  2/10        320          46
    """
    layout = parse_layout(layout)
    leaves = _select_leaves(filter_arrays(params), where)
    return SparsityReport(tuple(_count_zeros(leaf, layout) for leaf in leaves))


class _IntegerWeightLeaf(Leaf):
    """An integer array that selectors treat like a float array."""

    @property
    def is_float(self) -> bool:
        return True


def _is_integer_array(leaf: Leaf) -> bool:
    return bool(leaf.shape) and jnp.issubdtype(leaf.value.dtype, jnp.integer)


def _may_be_quantized(leaf: Leaf) -> bool:
    """Return whether `leaf` may be an integer weight.

    Integers of 32 or more bits may also be indices, counters or keys, so their name decides.
    """
    return _is_integer_array(leaf) and (
        leaf.value.dtype.itemsize < 4 or not leaf.keys or has_weight_name(leaf)
    )


def _select_leaves(params: PyTree, where: Where) -> list[Leaf]:
    """Return the float and the integer arrays of `params` that `where` selects."""
    leaves = [
        _IntegerWeightLeaf(x.index, x.keys, x.value, x.parent_type, x.box_type, x.tree)
        if _may_be_quantized(x)
        else x
        for x in flatten_with_paths(params)
    ]
    if not any(map(_is_integer_array, leaves)):
        return select_leaves(params, where)
    selector = select(where)
    indices = selector._match_leaves(params, leaves)
    selected = [
        x for x in leaves if x.index in indices and (x.is_float or _is_integer_array(x))
    ]
    if not selected or not all(
        glob._match_leaves(params, leaves) for glob in selector._get_globs()
    ):
        select_leaves(params, where)  # Raises the error that lists the paths.
    return selected


def _count_zeros(leaf: Leaf, layout: LayoutSpec) -> SparsityRow:
    values = np.asarray(leaf.value)
    is_zero = values == 0
    try:
        is_dead = is_zero.all(get_reduction_axes(leaf, "outputs", layout))
        units, dead_units = is_dead.size, int(is_dead.sum())
    except AmbiguousLayoutError:
        units = dead_units = None
    counts = values.size, int(is_zero.sum()), units, dead_units
    packed_bytes = sum(part.nbytes for part in jax.tree.leaves(pack_leaf(values)))
    return SparsityRow(leaf.path, leaf.shape, *counts, values.nbytes, packed_bytes)
