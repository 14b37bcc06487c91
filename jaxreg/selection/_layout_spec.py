"""Defines layouts, and parses the `layout=` argument.

The *layout* of a weight says which of its axes are inputs, outputs, attention heads and stack
axes. `layout=` gives either an *order*, "in_out" or "out_in", or a table that maps path globs
to an order or to named axes. `_layout_inference.py` combines it with the evidence in the tree.
"""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any, Literal, TypeGuard

from jaxreg._core import Leaf, join_truncated, matches_glob

type Axes = tuple[int, ...]
type AxisOrder = Literal["in_out", "out_in"]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The meaning of each axis of a weight. Axes not listed form a convolution's window.

    Attributes:
        inputs: The input axes.
        outputs: The output axes.
        heads: The input or output axes that index attention heads.
        stacked: The number of leading axes that index stacked layers.
    """

    inputs: Axes
    outputs: Axes
    heads: Axes = ()
    stacked: int = 0


@dataclasses.dataclass(frozen=True, repr=False)
class NamedAxes:
    """The axes of one `layout=` entry, not yet checked against a leaf. They may be negative."""

    inputs: Axes
    outputs: Axes
    heads: Axes = ()
    stacked: Axes = ()

    def __repr__(self) -> str:
        return repr({name: axes for name, axes in vars(self).items() if axes})

    def to_layout(self, leaf: Leaf) -> Layout:
        """Normalize the axes for the rank of `leaf`. Raise `ValueError` if they are invalid."""
        rank = len(leaf.shape)
        if all(-rank <= axis < rank for axes in vars(self).values() for axis in axes):
            inputs, outputs, heads, stack = (
                tuple(sorted(axis % rank for axis in axes)) for axes in vars(self).values()
            )
            named = inputs + outputs + stack
            is_leading = stack == tuple(range(len(stack)))
            if len(set(named)) == len(named) and is_leading and {*heads} <= {*inputs, *outputs}:
                return Layout(inputs, outputs, heads, len(stack))
        raise ValueError(
            f"layout= gives {self} for {leaf.label}, of shape {leaf.shape}. Name only axes "
            "that it has, each once, with the stacked ones leading and the heads among the "
            "inputs or the outputs."
        )


@dataclasses.dataclass(frozen=True, repr=False)
class LayoutTable:
    """The hashable form of a `layout=` dict.

    Attributes:
        entries: The (glob, entry) pairs. The first glob that matches a leaf applies.
        is_traced: Whether `find_units` built the table. Its globs are then exact paths, its
            entries override the bias shapes, and it also applies to a part of the tree.
        lookup_paths: The paths of the embedding tables, which the model indexes by activations.
    """

    entries: tuple[tuple[str, AxisOrder | NamedAxes], ...]
    is_traced: bool = False
    lookup_paths: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return repr(dict(self.entries))

    def has_explicit_entry(self, leaf: Leaf) -> bool:
        """Return whether the glob that applies to `leaf` contains the name of its layer."""
        globs = (glob for glob, _ in self.entries if matches_glob(leaf.path, glob))
        return (leaf.layer_name or leaf.name) in next(globs, "")

    def get_entry(self, leaf: Leaf) -> AxisOrder | NamedAxes | None:
        """Return the entry for `leaf`, if any. Raise if the table does not fit its tree."""
        if self.is_traced:
            entries = dict(self.entries)
            is_unlisted = entries and leaf.path not in entries
            if is_unlisted and entries.keys().isdisjoint(leaf.tree.paths):
                raise ValueError(
                    f"layout= is from a tree with paths like {self.entries[0][0]!r}, but this "
                    f"one has {leaf.label}. Give find_units the same tree that is trained."
                )
            return entries.get(leaf.path)
        for glob, _ in self.entries:
            if not leaf.tree.has_match(glob):
                raise ValueError(
                    f"The glob {glob!r} in layout= matches no leaf. Correct or remove it. The "
                    f"paths are {join_truncated(list(map(repr, leaf.tree.paths)), ', ')}."
                )
        return next((x for glob, x in self.entries if matches_glob(leaf.path, glob)), None)


type LayoutSpec = AxisOrder | Mapping[str, object] | LayoutTable | None


def parse_layout(layout: object) -> AxisOrder | LayoutTable | None:
    """Validate the argument `layout`, and return it in a form that hashes by value."""
    layout = getattr(layout, "layouts", layout)  # Unwraps the result of find_units.
    if layout is None or isinstance(layout, LayoutTable) or _is_order(layout):
        return layout
    if not isinstance(layout, Mapping) or not all(isinstance(glob, str) for glob in layout):
        raise ValueError(
            "layout must be 'in_out', 'out_in', a dict from path globs to layouts, the result "
            f"of find_units, or None, got {layout!r}."
        )
    return LayoutTable(tuple((glob, _parse_entry(glob, x)) for glob, x in layout.items()))


def _is_order(x: object) -> TypeGuard[AxisOrder]:
    return isinstance(x, str) and x in ("in_out", "out_in")


def _parse_entry(glob: str, entry: object) -> AxisOrder | NamedAxes:
    if _is_order(entry):
        return entry
    if isinstance(entry, Mapping) and set(entry) <= {"inputs", "outputs", "heads", "stacked"}:
        axes = {name: a for name, x in entry.items() if (a := _parse_axes(x)) is not None}
        if len(axes) == len(entry) and axes.get("inputs") and axes.get("outputs"):
            return NamedAxes(**axes)
    raise ValueError(
        f"layout= has {entry!r} for the glob {glob!r}. Give each glob 'in_out', 'out_in' or "
        "its axes, as in {'*/kernel': {'inputs': 0, 'outputs': (1, 2)}}; 'heads' and "
        "'stacked' are optional keys."
    )


def _parse_axes(axes: Any) -> Axes | None:
    """Return an integer or a sequence of integers as a tuple, and None for other values."""
    try:
        return tuple(map(operator.index, axes if isinstance(axes, (tuple, list)) else [axes]))
    except TypeError:
        return None
