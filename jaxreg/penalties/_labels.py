"""Keeps the labels of a setting that was given as a pandas Series or DataFrame.

Such a setting is stored as a `LabelledArray` until the feature names are known, and is then
reordered to match them. Labels that cannot be matched are an error, never ignored.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxreg._core import (
    STATIC,
    Labels,
    PyTree,
    as_host_array,
    flatten_with_paths,
    get_axis_labels,
    is_pandas,
    join_truncated,
    make_index_labels,
    replace_leaves,
)

type AxisNames = Sequence[Sequence[Labels]]
"""For each axis of a setting, the candidate lists of names that its labels may match."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LabelledArray:
    """An array with `labels` for each axis. None stands for pandas' default index 0, 1, 2…"""

    # A sole field named `value` makes this class a box, which adds no key to the array's path.
    value: Any
    labels: tuple[Labels | None, ...] = dataclasses.field(metadata=STATIC)

    @classmethod
    def from_frame(cls, value: np.ndarray, frame: object) -> Self:
        """Label `value` like `frame`, sorted by label so that two bounds compare entrywise."""
        axis_labels: list[Labels | None] = []
        for axis, labels in enumerate(get_axis_labels(frame)):
            if labels == make_index_labels(len(labels)):
                axis_labels.append(None)
            else:
                order = sorted(range(len(labels)), key=labels.__getitem__)
                value = value.take(order, axis)
                axis_labels.append(tuple(labels[i] for i in order))
        return cls(value, tuple(axis_labels))

    def reorder(self, name: str, axis_names: AxisNames = ()) -> Any:
        """Return the plain array in the order of `axis_names`. `name` is for error messages."""
        value = self.value
        for axis, labels in enumerate(self.labels):
            candidates = axis_names[axis] if axis < len(axis_names) else ()
            if labels is None:
                labels = make_index_labels(value.shape[axis])
                # A default index means positions, unless the names are numbers too.
                candidates = [x for x in candidates if len(x) == len(labels) and _has_number(x)]
                if not candidates:
                    continue
            # A frame's only column broadcasts to all outputs, regardless of its label.
            if not (axis and len(labels) == 1):
                value = value.take(_find_permutation(name, labels, candidates), axis)
        return value


def _has_number(names: Labels) -> bool:
    return any(map(str.isdigit, names))


def _find_permutation(name: str, labels: Labels, candidates: Sequence[Labels]) -> np.ndarray:
    """Return the indices that put `labels` in the order of the most similar candidate."""
    indices = {label: index for index, label in enumerate(labels)}
    expected = min(candidates, key=lambda x: len(indices.keys() ^ set(x)), default=None)
    is_unnamed = expected == make_index_labels(len(labels)) and not _has_number(labels)
    if expected is None or is_unnamed:
        cause = "there are no names to match them with. Put it in the order of the weights"
    elif unmatched := sorted(indices.keys() ^ set(expected)):
        cause = (
            f"they must be {join_truncated(list(expected), ', ', 6)}, and only one of the two "
            f"has {unmatched[0]!r}. Relabel it, or put it in that order"
        )
    elif not len(labels) == len(indices) == len(expected):
        cause = "some name occurs twice. Rename it, or put it in order"
    else:
        return np.array([indices[label] for label in expected])
    raise ValueError(f"{name} has pandas labels (an index), but {cause} and pass .to_numpy().")


def is_labelled(x: object) -> bool:
    return isinstance(x, LabelledArray)


def attach_labels(name: str, setting: PyTree) -> PyTree:
    """Return `setting` with each pandas object replaced by a `LabelledArray`."""
    if not any(map(is_pandas, jax.tree.leaves(setting))):
        return setting
    arrays = {
        x.index: LabelledArray.from_frame(as_host_array(x.format_label(name), x.value), x.value)
        for x in flatten_with_paths(setting)
        if is_pandas(x.value)
    }
    return replace_leaves(setting, arrays)


def strip_labels(name: str, setting: PyTree, names: AxisNames = ()) -> PyTree:
    """Return `setting` with plain arrays in the order of `names`. Raise on a mismatch."""
    return jax.tree.map(
        lambda x: x.reorder(name, names) if is_labelled(x) else x, setting, is_leaf=is_labelled
    )
