"""Shuffles and batches arrays on the device.

An `ExampleTable` holds a data set, a `RowSelection` is the subset of it that a run or a fold
uses, and a `TrainingBatch` is the input of one step. Compiled code needs static shapes, so
selections and batches are padded.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import PyTree
from jaxreg.noise import draw_seed, generate_bits

type Array = jax.Array | np.ndarray


class TrainingBatch(NamedTuple):
    """`size` examples with their `weights`. Further rows are padding, and have weight 0."""

    examples: PyTree
    weights: Array
    size: Array

    @classmethod
    def from_mask(cls, examples: PyTree, weights: Array, is_valid: Array) -> Self:
        """Build a batch whose padding is where `is_valid` is false."""
        size = is_valid.sum(-1, dtype=weights.dtype)
        return cls(examples, weights * is_valid.astype(weights.dtype), size)

    def apply_to_rows[Result](
        self, function: Callable[["TrainingBatch"], Result], sizes: tuple[int, ...]
    ) -> Result:
        """Call `function` on the batch without its padding, or with it if `sizes` is empty.

        `sizes` has every possible value of `self.size`, in increasing order.
        """

        def call_truncated(size: int) -> Result:
            examples, weights = jax.tree.map(lambda x: x[:size], (self.examples, self.weights))
            return function(TrainingBatch(examples, weights, self.size))

        if not sizes:
            return function(self)
        branches = [functools.partial(call_truncated, size) for size in sizes]
        return jax.lax.switch(jnp.sum(np.array(sizes) < self.size), branches)


class ExampleTable(NamedTuple):
    """A pytree of `arrays` with one row per example, and optionally a weight for each row."""

    arrays: PyTree
    weights: Array | None

    @property
    def num_rows(self) -> int:
        return len(jax.tree.leaves(self.arrays)[0])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class RowCounts:
    """The `values` that the `valid_count` of a selection can have, known at trace time."""

    values: frozenset[int]


class RowSelection(NamedTuple):
    """An ordered subset of the rows of `table`.

    Attributes:
        indices: The selected rows, or None for all rows in order. It may be padded, so that
            folds of different sizes share one compilation. Its length is the *capacity*.
        valid_count: The number of `indices` before the padding, or None if there is none.
            None keeps the number of batches static: on a GPU, a loop of traced length
            synchronizes with the host in each iteration.
        possible_counts: With `valid_count`, what `list_batch_sizes` needs to know of it.
    """

    table: ExampleTable
    indices: Array | None = None
    valid_count: jax.Array | np.integer | None = None
    possible_counts: RowCounts | None = None

    @classmethod
    def from_indices(cls, table: ExampleTable, indices: np.ndarray, capacity: int = 0) -> Self:
        """Select the rows `indices` of `table`, and pad the selection to `capacity`."""
        padded = np.zeros(max(capacity, len(indices)), np.int32)
        padded[: len(indices)] = indices
        return cls(table, padded, np.int32(len(indices)))

    @property
    def size(self) -> jax.Array | np.integer | int:
        return self.capacity if self.valid_count is None else self.valid_count

    @property
    def capacity(self) -> int:
        return self.table.num_rows if self.indices is None else len(self.indices)

    def clip_batch_size(self, batch_size: int | None) -> int:
        """Limit `batch_size` to the capacity. None means a single batch."""
        return min(batch_size or self.capacity, self.capacity)

    def list_batch_sizes(self, batch_size: int | None) -> tuple[int, ...]:
        """Return each number of rows that a batch can have without its padding, in order."""
        size = self.clip_batch_size(batch_size)
        counts = self.possible_counts.values if self.possible_counts else {self.capacity}
        sizes = {min(count, size) for count in counts} | {count % size for count in counts}
        return tuple(sorted(sizes - {0}))

    def _get_indices(self) -> Array:
        indices = self.indices
        return jnp.arange(self.capacity, dtype=jnp.int32) if indices is None else indices

    def shuffle_rows(self, key: jax.Array, batch_size: int | None) -> Self:
        """Permute the rows, unless they form one batch. Padding does not affect the order."""
        if (size := self.clip_batch_size(batch_size)) == self.capacity:
            return self
        permutes = (jnp.arange(self.capacity) < self.size) & (self.size > size)
        # The sort is stable, so rows of the maximum rank stay in order, at the end.
        ranks = jnp.where(
            permutes, generate_bits(draw_seed(key), permutes.shape), np.uint32(2**32 - 1)
        )
        return self._replace(indices=jax.lax.sort_key_val(ranks, self._get_indices())[1])

    def stack_batches(self, batch_size: int | None) -> TrainingBatch:
        """Return all batches along a leading axis, with row indices as their `examples`.

        The last batch is padded with real rows, which keeps batch statistics valid.
        """
        size = self.clip_batch_size(batch_size)
        slots = jnp.arange(-(-self.capacity // size) * size, dtype=jnp.int32).reshape(-1, size)
        indices, weights = self._get_indices()[slots % self.size], self.table.weights
        weights = jnp.ones(indices.shape) if weights is None else weights[indices]
        return TrainingBatch.from_mask(indices, weights, slots < self.size)

    def gather_examples(self, indices: jax.Array) -> PyTree:
        """Return the rows of the table for one batch of `indices` from `stack_batches`."""
        arrays = self.table.arrays
        if self.indices is None and len(indices) == self.capacity:
            return arrays  # A gather would copy all the data.
        return jax.tree.map(lambda x: x.at[indices].get(mode="promise_in_bounds"), arrays)
