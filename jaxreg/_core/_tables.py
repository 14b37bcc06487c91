"""Reads the columns of tables (pandas, Polars, PyArrow), and checks that labels are aligned.

Only the values of a frame reach JAX, where rows and columns are paired by position. Frames
whose labels disagree would be paired incorrectly without an error, so they are rejected here.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import jax

from jaxreg._core._arrays import PyTree
from jaxreg._core._paths import Keys, flatten_with_paths

type Labels = tuple[str, ...]
type Table = Any
"""A pandas, Polars or PyArrow object. Not being dependencies, they are duck-typed."""
type Frames = Mapping[str, Table]
"""DataFrames and Series, keyed by their name in error messages."""


def is_pandas(x: object) -> bool:
    """Return whether `x` is a Series or a data frame."""
    return hasattr(type(x), "iloc")


def get_axis_labels(frame: Table) -> tuple[Labels, ...]:
    return tuple(tuple(map(str, axis)) for axis in frame.axes)


def make_index_labels(count: int) -> Labels:
    return tuple(map(str, range(count)))


def get_column_names(table: Table) -> Labels | None:
    """Return the column names of a pandas, Polars or PyArrow table, and otherwise None."""
    if _is_arrow_table(table):
        return tuple(table.column_names)
    return tuple(map(str, table.columns)) if hasattr(table, "columns") else None


def _is_arrow_table(x: object) -> bool:
    """Detect a PyArrow `Table` or `RecordBatch`, whose `columns` are arrays, not names."""
    return hasattr(type(x), "column_names") and hasattr(type(x), "schema")


def get_column_dtypes(table: Table) -> Labels:
    """Return each column's dtype name, or `()` if `table` has no named columns."""
    if _is_arrow_table(table):
        return tuple(map(str, table.schema.types))
    return tuple(map(str, table.dtypes)) if get_column_names(table) else ()


def select_columns(table: Table, indices: list[int]) -> Table:
    if _is_arrow_table(table):
        return table.select(indices)
    return (table.iloc if is_pandas(table) else table)[:, indices]


def describe_column(table: Table, index: int) -> str:
    """Return a suffix for an error message, such as ` in column 'age'`."""
    is_series = is_pandas(table) and table.ndim == 1
    names = (str(table.name),) if is_series else get_column_names(table)
    return f" in column {names[index] if names else index!r}"


def find_frames(**trees: PyTree) -> dict[str, Table]:
    """Return the pandas leaves of `trees`, keyed by argument name and path."""
    return {
        leaf.format_label(name): leaf.value
        for name, tree in trees.items()
        if any(map(is_pandas, jax.tree.leaves(tree)))
        for leaf in flatten_with_paths(tree)
        if is_pandas(leaf.value)
    }


def check_same_rows(columns: Frames) -> None:
    """Raise unless all pandas objects in `columns` have equal indexes. Others are skipped."""
    frames = ((name, x) for name, x in columns.items() if is_pandas(x))
    for (first_name, first), (second_name, second) in itertools.pairwise(frames):
        if not first.index.equals(second.index):
            raise ValueError(
                f"The index of {second_name} differs from that of {first_name}, so their rows "
                "may be misaligned. Align them with .loc[other.index], or pass .to_numpy() to "
                "pair the rows by position."
            )


def check_frames_aligned(frames: Frames) -> None:
    """Check the labels of `frames`, which may be several datasets and per-column Series.

    Frames of equal length must have equal indexes, unless they belong to separate datasets.
    """
    check_column_order(frames, frames)
    column_names = [get_column_names(x) for x in frames.values()]
    row_indexed = {
        name: x
        for name, x in frames.items()
        if x.ndim == 2 or get_axis_labels(x)[0] not in column_names
    }

    def is_index_shared(name: str) -> bool:
        return sum(frames[name].index.equals(x.index) for x in row_indexed.values()) > 1

    for names in itertools.combinations(row_indexed, 2):
        first, second = (frames[name].index for name in names)
        if len(first) != len(second) or first.equals(second):
            continue
        # Separate datasets, such as the two halves of a split, have disjoint indexes, and
        # each index is shared by that dataset's features and targets.
        if not all(map(is_index_shared, names)) or first.isin(second).any():
            check_same_rows({name: frames[name] for name in names})


def check_column_order(frames: Frames, tables: Frames) -> None:
    """Raise if an axis of one of `frames` is a permutation of the columns of a table."""
    for (name, frame), (table_name, table) in itertools.product(frames.items(), tables.items()):
        for axis, labels in enumerate(frame.axes) if table.ndim == 2 else ():
            if len(labels) != len(table.columns) or labels.equals(table.columns):
                continue
            is_row_index = axis == 0 and labels.equals(table.index)
            if not is_row_index and set(labels) == set(table.columns):
                raise ValueError(
                    f"{name} has the columns of {table_name} in another order. Index it with "
                    "that frame's .columns."
                )


class ColumnOrderChecker:
    """Checks that the frame at each path of a batch has the same columns in all batches.

    A pandas object in the `per_column` trees, such as the parameters, that is labelled by those
    columns must also have their order.
    """

    def __init__(self, **per_column: PyTree) -> None:
        self._per_column = find_frames(**per_column)
        self._first_columns: dict[Keys, Labels] = {}

    def check(self, name: str, batch: PyTree) -> None:
        """Compare the frames in `batch`, from the argument `name`, with the first ones seen."""
        if not any(hasattr(x, "columns") for x in jax.tree.leaves(batch)):
            return
        for leaf in flatten_with_paths(batch):
            if not (columns := get_column_names(leaf.value)):
                continue
            if columns != self._first_columns.setdefault(leaf.keys, columns):
                raise ValueError(
                    f"{leaf.format_label(name)} has other columns than the first frame of the "
                    "data, or has them in another order. Index it with that frame's .columns."
                )
            if is_pandas(leaf.value):
                check_column_order(self._per_column, {leaf.format_label(name): leaf.value})
