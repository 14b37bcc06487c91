"""Validates the user's data, which is either a table or a stream.

A *table* is a pytree of arrays with one row per example, which is batched on the device. A
*stream* supplies ready-made batches: it is an iterable, or a function from the epoch to one.
"""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxreg._core import (
    NON_NEGATIVE,
    ColumnOrderChecker,
    PyTree,
    as_host_array,
    check_same_rows,
    convert_host_arrays,
    convert_lists_to_arrays,
    describe_path_difference,
    do_integers_fit,
    filter_arrays,
    find_frames,
    find_non_finite_leaf,
    flatten_with_paths,
    is_float,
)
from jaxreg.training._batches import ExampleTable

type Data = PyTree | Iterable[PyTree] | Callable[[int], Iterable[PyTree]]
type SampleWeights = ArrayLike | Callable[[PyTree], ArrayLike] | None

# Grain reports the length of an infinite dataset as 2**63 divided by its batch size.
_INFINITE_LENGTH = 2**36


@dataclasses.dataclass
class BatchStream:
    """Reads and validates the batches of a stream.

    Attributes:
        name: The argument that passed the stream, for messages.
        source: An iterable of batches, or a function from the epoch to one. It may have
            state, so batches that are read ahead are buffered for the first epoch.
        weight_fn: Maps a batch to its weights.
    """

    name: str
    source: Any
    weight_fn: SampleWeights
    columns: ColumnOrderChecker
    _buffer: list[ExampleTable] = dataclasses.field(default_factory=list, init=False)
    _unread: Iterator[ExampleTable] | None = dataclasses.field(default=None, init=False)
    _first_iterator: object = dataclasses.field(default=None, init=False)
    _valid_types: set[Hashable] = dataclasses.field(default_factory=set, init=False)

    @property
    def is_one_shot(self) -> bool:
        return isinstance(self.source, Iterator)

    def iterate_epoch(self, epoch: int) -> Iterator[ExampleTable]:
        """Return the batches of `epoch`, and release the read-ahead buffer."""
        buffer, unread, self._buffer, self._unread = self._buffer, self._unread, [], None
        if epoch == 0 and unread is not None:
            return itertools.chain(buffer, unread)
        return self._read_epoch(epoch)

    def read_ahead(self) -> Iterator[ExampleTable]:
        """Yield the batches of the first epoch without consuming them."""
        if isinstance(self.source, list):
            yield from self._read_epoch(0)
            return
        self._unread = self._unread or self._read_epoch(0)
        yield from tuple(self._buffer)
        for table in self._unread:
            # A loader may write its next batch into the same arrays.
            self._buffer.append(jax.tree.map(lambda x: x.copy(), table))
            yield self._buffer[-1]

    def _read_epoch(self, epoch: int) -> Iterator[ExampleTable]:
        is_empty = True
        batches = self.source if _is_iterable(self.source) else self._call_source(epoch)
        for batch in batches:
            is_empty = False
            yield self._validate_batch(batch)
        if is_empty:
            raise ValueError(
                f"{self.name} is empty in epoch {epoch + 1}. It must yield batches each time "
                "that it is iterated."
            )

    def _call_source(self, epoch: int) -> Iterable[PyTree]:
        batches = self.source(epoch)
        if epoch == 0 and isinstance(batches, Iterator):
            if batches is self._first_iterator:
                raise ValueError(
                    f"{self.name}(0) returned the same iterator twice, so it cannot be read "
                    "from the start again. Create a new iterator in each call."
                )
            self._first_iterator = batches
        return batches

    def _validate_batch(self, batch: PyTree) -> ExampleTable:
        """Check the structure of `batch` only if it is new, since that can outlast a step."""
        name, (leaves, structure) = f"A batch of {self.name}", jax.tree.flatten(batch)
        is_plain = all(type(x) is np.ndarray or isinstance(x, jax.Array) for x in leaves)
        types = is_plain and (structure, *[(x.shape, x.dtype) for x in leaves])
        if types in self._valid_types and all(map(do_integers_fit, leaves)):
            weights = _convert_weights(name, batch, self.weight_fn, len(leaves[0]))
            return ExampleTable(batch, weights)
        table = build_table(name, batch, self.weight_fn, self.columns, rescale=False)
        if is_plain and all(map(operator.is_, leaves, jax.tree.leaves(table.arrays))):
            self._valid_types.add(types)
        return table


type DataSource = ExampleTable | BatchStream


def _is_iterable(x: object) -> bool:
    return isinstance(x, Iterable) or hasattr(x, "__getitem__")


def _is_ambiguous_pair(data: list[object]) -> bool:
    """Return whether `data` is two arrays that could equally be `(x, y)` or two batches."""
    if len(data) != 2 or not all(
        hasattr(x, "__array__") for x in convert_lists_to_arrays(tuple(data), keep_tuples=True)
    ):
        return False
    first, second = (getattr(x, "shape", None) for x in data)
    return first is None or second is None or first == second


def is_stream(data: Data) -> bool:
    """Return whether `data` is a stream. Raise if it is a list that could also be a table."""
    if isinstance(data, (tuple, Mapping)) or hasattr(data, "__array__"):
        return False
    if isinstance(data, list):
        if _is_ambiguous_pair(data):
            raise TypeError(
                "A list of two arrays could be (x, y) or two batches. Pass a tuple for the "
                "former, and a function from the epoch to the list for the latter."
            )
        # Arrays with different row shapes, as in [x, y], cannot be batches of one stream.
        return len({np.shape(x)[1:] for x in data if hasattr(x, "__array__")}) < 2
    return _is_iterable(data) or callable(data)


def build_data_source(
    name: str,
    data: Data,
    weights: SampleWeights,
    is_single_pass: bool,
    columns: ColumnOrderChecker,
) -> DataSource:
    """Validate the argument `name`. A one-shot iterator is allowed only if `is_single_pass`."""
    if not is_stream(data):
        return build_table(name, data, weights, columns)
    if isinstance(data, Iterator) and not is_single_pass:
        raise ValueError(
            f"{name} is a one-shot iterator, which would be empty after the first "
            "epoch. Pass a list, a re-iterable, or a function from the epoch to an iterator."
        )
    if weights is not None and not callable(weights):
        raise TypeError(
            f"For a stream of batches, the weights of {name} must be a function of the batch."
        )
    return BatchStream(name, data, weights, columns)


def build_table(
    name: str,
    data: PyTree,
    weights: SampleWeights,
    columns: ColumnOrderChecker,
    rescale: bool = True,
) -> ExampleTable:
    """Convert the argument `name` and its `weights` to arrays, and validate them.

    `rescale` sets the largest weight to 1. Turn it off for one part of a data set, whose
    weights must stay comparable with those of the other parts, and may all be zero.
    """
    data = convert_lists_to_arrays(data, keep_tuples=True)
    arrays, lengths = filter_arrays(convert_host_arrays(data, name), name), {}
    for leaf, original in zip(*map(flatten_with_paths, (arrays, data)), strict=True):
        if leaf.shape:
            lengths[leaf.label] = leaf.shape[0]
        elif original.value is not None:
            raise ValueError(
                f"{name} must hold arrays with a row per example, but {leaf.label} is not one."
            )
    if len(set(lengths.values())) > 1:
        listing = ", ".join(f"{label} has {length}" for label, length in lengths.items())
        raise ValueError(f"{name} has leaves of unequal length: {listing} rows.")
    if not (row_count := next(iter(lengths.values()), 0)):
        raise ValueError(f"{name} is empty.")
    weights = weights(arrays) if callable(weights) else weights
    check_same_rows(find_frames(**{name: data}) | {f"the weights of {name}": weights})
    columns.check(name, data)
    weights = _convert_weights(name, arrays, weights, row_count)
    if weights is None or not rescale:
        return ExampleTable(arrays, weights)
    if not weights.any():
        raise ValueError(f"The weights of {name} are all zero.")
    # Only the ratios matter, and rescaled weights do not overflow float32.
    return ExampleTable(arrays, weights / weights.max())


def _convert_weights(
    name: str, arrays: PyTree, weights: SampleWeights, row_count: int
) -> np.ndarray | None:
    if (weights := weights(arrays) if callable(weights) else weights) is None:
        return None
    array = as_host_array(f"The weights of {name}", weights).astype(float)
    if array.shape != (row_count,):
        hint = " To weight tokens, return jaxreg.Weighted(losses, mask) from loss_fn."
        raise ValueError(
            f"{name} has {row_count} rows, but weights of shape {array.shape}."
            + hint * (array.ndim > 1)
        )
    NON_NEGATIVE.check(f"The weights of {name}", array)
    return array


def get_batch_types(source: DataSource, batch_size: int | None) -> PyTree:
    """Return the abstract examples of the first batch of `source`."""
    if isinstance(source, BatchStream):
        source, batch_size = next(source.read_ahead()), None
    row_count = min(batch_size or source.num_rows, source.num_rows)
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((row_count, *x.shape[1:]), jnp.result_type(x)),
        source.arrays,
    )


def count_stream_batches(stream: object) -> int:
    """Return the length of `stream`, or 0 if it has none."""
    # Unlike len, length_hint accepts a loader whose __len__ raises TypeError.
    return operator.length_hint(stream) if isinstance(stream, Sized) else 0


def check_finite_stream(name: str, data: Data, remedy: str) -> None:
    """Raise if `data` reports an infinite length, as a repeated Grain dataset does."""
    if is_stream(data) and count_stream_batches(data) >= _INFINITE_LENGTH:
        raise ValueError(f"{name} is infinite, so a pass over it would not end. {remedy}")


def concatenate_tables(
    data: PyTree, weights: SampleWeights, validation: PyTree, validation_weight: SampleWeights
) -> ExampleTable:
    """Return the rows of `data` and then of `validation`, whose weights share one scale."""
    columns = ColumnOrderChecker()
    first = build_table("data", data, weights, columns, rescale=False)
    second = build_table("validation", validation, validation_weight, columns, rescale=False)
    if difference := describe_path_difference(first.arrays, second.arrays):
        raise ValueError(f"data and validation cannot be joined: {difference}.")
    for a, b in zip(*map(flatten_with_paths, (first.arrays, second.arrays)), strict=True):
        if a.shape and (a.shape[1:], a.is_float) != (b.shape[1:], b.is_float):
            raise ValueError(
                f"data and validation cannot be joined: {a.label} is {a.value.dtype}"
                f"{list(a.shape)} in data and {b.value.dtype}{list(b.shape)} in validation."
            )
    arrays = jax.tree.map(
        lambda a, b: np.concatenate([a, np.asarray(b, a.dtype if is_float(a) else None)]),
        first.arrays,
        second.arrays,
    )
    if first.weights is None and second.weights is None:
        return ExampleTable(arrays, None)
    parts = [np.ones(x.num_rows) if x.weights is None else x.weights for x in (first, second)]
    return build_table("data", arrays, np.concatenate(parts), columns)


def explain_divergence(params: PyTree, data: object, validation: object) -> str:
    """Name a non-finite array in `params` or in a table, or else advise a lower rate."""
    sources = {"data": data, "validation": validation}
    arrays = {name: x.arrays for name, x in sources.items() if isinstance(x, ExampleTable)}
    label = find_non_finite_leaf({"params": params} | arrays)
    return f"There is NaN or inf in {label}." if label else "Lower the learning rate."
