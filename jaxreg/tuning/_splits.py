"""The training and validation data of `tune`: one validation set, or cross-validation folds."""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxreg._core import PyTree
from jaxreg.training import (
    BatchStream,
    DataSource,
    Placement,
    RowCounts,
    RowScores,
    RowSelection,
    Source,
    count_batches,
)
from jaxreg.tuning._compiled_sweep import CompiledSweep
from jaxreg.tuning._row_groups import GROUP_COUNT, GroupAccumulator, Grouping
from jaxreg.validation import Folds


class _PytreeRows:
    """Presents a pytree of arrays as a splitter's X: its length is the number of rows."""

    def __init__(self, tree: PyTree, row_count: int) -> None:
        self._tree, self.shape = tree, (row_count,)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: object) -> PyTree:
        return self._tree[key]


def run_splitter(
    splitter: Any, data: PyTree, row_count: int, stratify: ArrayLike | None
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Call a scikit-learn `splitter`, with `data[0]` as X and `stratify` or `data[1]` as y."""
    x, y = (*data, None)[:2] if isinstance(data, (tuple, list)) else (data, None)
    y = y if stratify is None else stratify
    if not (hasattr(x, "__array__") or isinstance(x, list)):
        x = _PytreeRows(x, row_count)
    try:
        return list(splitter.split(x, y))
    except (TypeError, ValueError) as error:
        if y is not None:
            raise
        raise ValueError(
            f"folds={splitter!r} failed with y=None, since data is not a tuple (X, y). Pass "
            "the labels as stratify=."
        ) from error


class DataSplit(NamedTuple):
    """The data of one fold.

    Attributes:
        group_ids: The row group of each validation row, or None for a stream.
        group_weights: The total weight of the validation rows in each group.
    """

    training: Source
    validation: Source
    group_ids: np.ndarray | None
    group_weights: np.ndarray


class DataSplits:
    """Iterates over the splits, padded to one shape so that they use one compilation.

    Attributes:
        data: The training data. A table is on the devices.
        validation: The validation set, or `data` with folds.
        folds: The folds, or None with a validation set.
        fold_weights: The total weight of the validation rows of each split.
        group_weights: The total weight of each row group.
    """

    def __init__(
        self,
        data: DataSource,
        held_out: Folds | DataSource,
        placement: Placement,
        sweep: CompiledSweep,
    ) -> None:
        loop, self.data = sweep.loop, placement.put_tree(data)
        self.folds = held_out if isinstance(held_out, Folds) else None
        source = data if isinstance(held_out, Folds) else held_out
        self.validation = self.data if self.folds else placement.put_tree(source)
        self.has_stream = any(isinstance(x, BatchStream) for x in (data, source))
        self._grouping = Grouping.from_layout(loop.layout, loop.monitor)
        self._batch_size = sweep.group_batch_size or loop.batch_size
        if isinstance(source, BatchStream):
            self._weights = self._weigh_groups(source) if sweep.is_search else np.ones(1)
        else:
            row_count, weights = source.num_rows, source.weights
            self._weights = np.ones(row_count) if weights is None else np.asarray(weights)
            permutation = np.random.default_rng(0).permutation(row_count)
            self._group_ids = permutation % self._grouping.count
        if self.folds:
            self._sizes = np.array([list(map(len, pair)) for pair in self.folds])
            # The training capacity includes all rows, so the refit has the same shape.
            self._capacities = np.maximum(self._sizes.max(0), (row_count, 0))
            counts = {*self._sizes[:, 0].tolist(), row_count}, self._sizes[:, 1].tolist()
            has_scalars = loop.layout.scalars
            self._counts = [RowCounts(frozenset(x)) if has_scalars else None for x in counts]
            if not all(self._weights[rows].any() for pair in self.folds for rows in pair):
                raise ValueError(
                    "sample_weight is 0 for all training rows or all validation rows of a fold."
                )
        weights = np.array([x.group_weights for x in self])
        self.fold_weights, self.group_weights = weights.sum(1), weights.sum(0)

    def _weigh_groups(self, stream: BatchStream) -> np.ndarray:
        groups = GroupAccumulator(self._grouping, None)
        for table in stream.iterate_epoch(0):
            weights = np.ones(table.num_rows) if table.weights is None else table.weights
            groups.add_rows(RowScores(weights, None, None, {}))
        return groups.weights

    def _select_rows(self, indices: np.ndarray, part: int) -> RowSelection:
        """Select rows of `data` for training (`part` is 0) or for validation (1)."""
        rows = RowSelection.from_indices(self.data, indices, self._capacities[part])
        return rows._replace(possible_counts=self._counts[part])

    def select_all_rows(self) -> RowSelection:
        return self._select_rows(np.arange(self.data.num_rows), 0)

    def __iter__(self) -> Iterator[DataSplit]:
        if self.folds is None:
            training, validation = (
                x if isinstance(x, BatchStream) else RowSelection(x)
                for x in (self.data, self.validation)
            )
            if isinstance(validation, BatchStream):
                yield DataSplit(training, validation, None, self._weights)
            else:
                indices = np.arange(validation.capacity)
                yield DataSplit(training, validation, *self._group_rows(indices, 0))
            return
        first_group = 0
        for train, held_out in self.folds:
            ids, weights = self._group_rows(held_out, first_group)
            yield DataSplit(
                self._select_rows(train, 0), self._select_rows(held_out, 1), ids, weights
            )
            first_group = ids[-1] + 1

    def _group_rows(
        self, indices: np.ndarray, first_group: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the group of each of the validation rows `indices`, and their weights."""
        ids = self._group_ids[indices]
        if self._grouping.by_batch:
            batch_indices = np.arange(len(indices)) // (self._batch_size or len(indices))
            ids = (first_group + batch_indices) % self._grouping.count
        return ids, np.bincount(ids, self._weights[indices], GROUP_COUNT)

    def start_accumulator(self, split: DataSplit) -> GroupAccumulator:
        return GroupAccumulator(self._grouping, split.group_ids)

    def count_training_batches(self, batch_size: int | None) -> np.ndarray:
        """Return the number of batches in a pass over each split. `data` must be a table."""
        sizes = self._sizes[:, 0] if self.folds else np.array([self.data.num_rows])
        return count_batches(sizes, batch_size)

    def compute_digest(self) -> str:
        """Return a hash of the folds' indices, which identifies them in a saved search."""
        digest = hashlib.sha256()
        for pair in self.folds or ():
            for rows in pair:
                digest.update(np.append(rows, -1).astype("<i8").tobytes())
        return digest.hexdigest()
