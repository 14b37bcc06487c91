"""Traces a user's `apply_fn(params, *inputs)`, on real or on synthetic inputs.

Parameters and inputs are `Partition`s: their arrays are traced, and their other leaves are
static. A *synthetic* input is one that jaxreg derives from the user's, such as the same batch
with another number of rows. `apply_fn` may reject it by raising any exception.
"""

from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jaxreg._core import Partition, PyTree, Shape, convert_lists_to_arrays, get_abstract_array
from jaxreg.graph._graph import Graph

type ApplyFn = Callable[..., PyTree]
type BatchIndices = list[int]
"""The indices of the input arrays whose first axis is the batch axis."""


class RejectedInputsError(ValueError):
    """A model does not accept the inputs that it was called with."""


def trace_model(
    apply_fn: ApplyFn, param_shapes: Sequence[Shape], params: Partition, inputs: Partition
) -> Graph:
    """Trace `apply_fn` on `inputs`, with the arrays of `params` resized to `param_shapes`."""
    arrays, structure = jax.tree.flatten((params, inputs))
    pairs = zip(arrays, param_shapes, strict=False)
    param_types = [get_abstract_array(x, shape=shape) for x, shape in pairs]
    input_types = list(map(get_abstract_array, arrays[len(param_shapes) :]))

    def apply_flat(param_arrays: list[jax.Array], input_arrays: list[jax.Array]) -> PyTree:
        params, inputs = jax.tree.unflatten(structure, param_arrays + input_arrays)
        return apply_fn(params.tree, *inputs.tree)

    return Graph.from_function(apply_flat, param_types, input_types)


def wrap_errors(apply_fn: ApplyFn) -> ApplyFn:
    """Return a version of `apply_fn` that raises its exceptions as `RejectedInputsError`."""

    def apply_wrapped(*arguments: PyTree) -> PyTree:
        try:
            return apply_fn(*arguments)
        except Exception as error:
            raise RejectedInputsError(str(error)) from error

    return apply_wrapped


def try_trace[T](trace: Callable[..., T], apply_fn: ApplyFn, *arguments: object) -> T | None:
    """Return `trace(apply_fn, *arguments)`, or None if `apply_fn` rejects its inputs.

    An exception that `trace` raises outside of `apply_fn` propagates.
    """
    try:
        return trace(wrap_errors(apply_fn), *arguments)
    except RejectedInputsError:
        return None


def partition_inputs(inputs: tuple[PyTree, ...]) -> Partition:
    """Split `inputs` into arrays and static leaves. A list of numbers becomes an array."""
    return Partition.from_tree(convert_lists_to_arrays(inputs, keep_tuples=True))


def find_batch_candidates(inputs: PyTree) -> Iterator[BatchIndices]:
    """Yield the sets of arrays in `inputs` that may share a batch axis, most likely first."""
    lengths = [np.shape(x)[:1] for x in jax.tree.leaves(inputs)]
    groups = [[i for i, x in enumerate(lengths) if x == n] for n in dict.fromkeys(lengths) if n]
    yield from groups
    # One array, such as a key or a table, may have the length of the batch by coincidence.
    for group in groups:
        yield from ([i for i in group if i != excluded] for excluded in group if len(group) > 1)


def get_batch_size(inputs: PyTree, batch_indices: BatchIndices) -> int:
    return jax.tree.leaves(inputs)[batch_indices[0]].shape[0] if batch_indices else 0


def replace_batch_size(inputs: PyTree, batch_indices: BatchIndices, batch_size: int) -> PyTree:
    """Return abstract `inputs` with `batch_size` rows, unsharded so that any size is valid."""
    arrays, structure = jax.tree.flatten(inputs)
    types = [get_abstract_array(x, sharding=None) for x in arrays]
    for index in batch_indices:
        types[index] = types[index].update(shape=(batch_size, *types[index].shape[1:]))
    return jax.tree.unflatten(structure, types)
