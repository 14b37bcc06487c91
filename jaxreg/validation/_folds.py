"""Cross-validation folds: pairs of training and validation row indices.

A *splitter* is an object with scikit-learn's `split(X, y)` method.
"""

import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxreg._core import Frames, check_key, check_same_rows, encode_labels, is_pandas

type _IndexPair = tuple[np.ndarray, np.ndarray]


class Folds:
    """A sequence of `(train, validation)` row indices.

    Folds that partition the rows are stored as one fold id per row, so leave-one-out needs
    O(rows) memory.

    Args:
        folds: A number of folds, a fold label for each row, an iterable of
            `(train, validation)` index pairs, or a splitter.
        row_count: The number of rows to split.
        key: Shuffles the rows if `folds` is a number. None uses a fixed shuffle.
        stratify: A class label for each row. Each class is spread evenly over the folds.
        frames: The pandas arguments by name. `folds` and `stratify` must have the same index.
        splitter_data: The X and y to pass to a splitter.
    """

    def __init__(
        self,
        folds: Any,
        row_count: int,
        key: jax.Array | None = None,
        stratify: ArrayLike | None = None,
        frames: Frames | None = None,
        splitter_data: tuple[object, object] = (None, None),
    ) -> None:
        frames = {**(frames or {}), "stratify": stratify, "folds": folds}
        check_same_rows(frames)
        self._pairs: list[_IndexPair] = []
        self._fold_ids = np.zeros(0, int)
        classes = None if stratify is None else _encode_rows("stratify", stratify, row_count)
        if is_splitter(folds):
            folds = folds.split(*splitter_data)
        if isinstance(folds, numbers.Integral):
            self._fold_ids = _assign_folds(int(folds), row_count, key, classes)
        elif not hasattr(folds, "__iter__"):
            raise TypeError(
                "folds must be a number, a label for each row, or (train, validation) index "
                f"pairs such as splitter.split(X, y), got {folds!r}."
            )
        else:
            items = np.asarray(folds) if hasattr(folds, "__array__") else list(folds)
            if len(items) and np.isscalar(items[0]):
                self._fold_ids = _encode_rows("folds", np.asarray(items), row_count)
                if not self._fold_ids.any():
                    raise ValueError("folds must have at least 2 different labels, got 1.")
            else:
                self._pairs = [_validate_pair(pair, row_count, frames) for pair in items]
        if not len(self):
            raise ValueError("folds is empty. A generator of splits can be used only once.")

    def __len__(self) -> int:
        return len(self._pairs) or int(self._fold_ids.max(initial=-1)) + 1

    def __getitem__(self, index: int) -> _IndexPair:
        if self._pairs:
            return self._pairs[index]
        return np.flatnonzero(self._fold_ids != index), np.flatnonzero(self._fold_ids == index)

    def __iter__(self) -> Iterator[_IndexPair]:
        return (self[index] for index in range(len(self)))


def is_splitter(folds: object) -> bool:
    """Return whether `folds` has scikit-learn's `split(X, y)` method."""
    return not isinstance(folds, (str, bytes)) and callable(getattr(folds, "split", None))


def _assign_folds(
    fold_count: int, row_count: int, key: jax.Array | None, classes: np.ndarray | None
) -> np.ndarray:
    """Return a fold id per row: shuffle the rows, sort by `classes`, and assign round-robin."""
    if fold_count < 2:
        raise ValueError(f"folds must be at least 2, got {fold_count}.")
    if fold_count > row_count:
        raise ValueError(f"There are more folds ({fold_count}) than rows ({row_count}).")
    if key is not None:
        check_key("Shuffling into folds", key)
    seed = 0 if key is None else np.asarray(jax.random.key_data(key))
    order = np.random.default_rng(seed).permutation(row_count)
    if classes is not None:
        order = order[np.argsort(classes[order], kind="stable")]
    fold_ids = np.empty(row_count, int)
    fold_ids[order] = np.arange(row_count) % fold_count
    return fold_ids


def _encode_rows(name: str, labels: ArrayLike, row_count: int) -> np.ndarray:
    """Check that the argument `name` has one label per row, and return integer codes."""
    if np.shape(labels) != (row_count,):
        raise ValueError(f"{name} has labels of shape {np.shape(labels)} for {row_count} rows.")
    return encode_labels(name, labels)[1]


def _convert_row_indices(rows: ArrayLike, frames: Frames) -> np.ndarray:
    """Convert indices or a mask to NumPy. Reject pandas labels that differ from positions."""
    array = np.asarray(rows)
    if array.dtype == bool:
        check_same_rows({**frames, "a fold's mask": rows})
    elif hasattr(rows, "get_indexer"):
        for name, frame in frames.items():
            if is_pandas(frame) and list(frame.index) != list(range(len(frame))):
                raise ValueError(
                    "A fold is a pandas Index, but folds select rows by position, and the "
                    f"index of {name} is not 0, 1, 2, ... Pass frame.index.get_indexer(labels)."
                )
    return array


def _validate_pair(pair: Iterable[ArrayLike], row_count: int, frames: Frames) -> _IndexPair:
    """Convert a `(train, validation)` pair to non-empty, disjoint arrays of row indices."""
    train, test = (_convert_row_indices(rows, frames) for rows in pair)
    if train.dtype == test.dtype == bool and train.shape == test.shape == (row_count,):
        train, test = np.flatnonzero(train), np.flatnonzero(test)
    for rows in (train, test):
        is_indices = rows.ndim == 1 and rows.size and rows.dtype.kind in "iu"
        if not is_indices or rows.min() < 0 or rows.max() >= row_count:
            raise ValueError(f"Both parts of a fold need row indices in [0, {row_count}).")
    if overlap := np.intersect1d(train, test).tolist():
        raise ValueError(f"A fold both trains and validates on row {overlap[0]}.")
    return train, test
