"""The rules that describe how channels and the rows of a batch pass through a primitive.

A *slot* numbers the operands of an operation and then its results. A *tie* pairs the indices
along one (slot, axis) with those along another: tied indices can only be removed together. A
*tie rule* yields the ties of one operation. An axis without a tie is mixed by the operation,
and keeps its size.

A *row rule* returns whether an operation processes each row independently. It also receives
`row_axes`: for each slot, the axis that grows with the batch size, or None. `_rowwise.py` calls
it only if every result has a row axis and the other static parameters do not depend on the
batch size. That already excludes operations that reduce, split or transform along the rows.

`_primitives.py` assigns these rules to primitives.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxreg._core import Shape

type Axes = tuple[int, ...]
type OpParams = dict[str, Any]
type KeptIndices = list[np.ndarray]
"""For each axis of a value, the sorted indices that are not removed."""


class AxisTie(NamedTuple):
    """Ties index `i` of the (slot, axis) `first` to index `mapping[i]` of `second`.

    A `mapping` of None is the identity.
    """

    first: tuple[int, int]
    second: tuple[int, int]
    mapping: np.ndarray | None = None


class OpSignature(NamedTuple):
    """The description of one operation that a rule receives.

    Attributes:
        params: The static parameters of the primitive.
        shapes: The shape in each slot.
        channel_axes: The axes of the first operand that derive from a model parameter.
        indexed_axes: The axes of the first result that later operations index one by one.
    """

    params: OpParams
    shapes: list[Shape]
    channel_axes: Collection[int] = ()
    indexed_axes: Collection[int] = ()


class Contraction(NamedTuple):
    """The axes of a dot product or convolution.

    Attributes:
        summed_axes: For each operand, the channel axes that are summed over.
        batch_axes: The batch axes of the left operand of a dot product.
        flop_axes: The axes of the right operand that one result entry sums over, including a
            convolution's window. Their size is the number of multiply-adds per entry.
        is_uniform: Whether constant channels add the same value at every spatial position.
    """

    summed_axes: tuple[Axes, Axes]
    batch_axes: Axes
    flop_axes: Axes
    is_uniform: bool


type TieRule = Callable[[OpSignature], Iterator[AxisTie]]
type RowAxes = list[Any]
"""For each slot, an axis or None."""
type RowRule = Callable[[OpSignature, RowAxes], bool]


def tie_equal_axes(op: OpSignature, excluded: Collection[int] = ()) -> Iterator[AxisTie]:
    """Tie each operand axis to the same axis of the result, unless broadcast or `excluded`."""
    last, result = len(op.shapes) - 1, op.shapes[-1]
    for slot, shape in enumerate(op.shapes[:-1]):
        for axis, size in enumerate(shape):
            if axis not in excluded and size == result[axis]:
                yield AxisTie((slot, axis), (last, axis))


def _tie_in_order(operand_axes: Iterable[int]) -> Iterator[AxisTie]:
    return (AxisTie((0, old), (1, new)) for new, old in enumerate(operand_axes))


def tie_transpose(op: OpSignature) -> Iterator[AxisTie]:
    return _tie_in_order(op.params["permutation"])


def make_reduction_rule(param: str) -> TieRule:
    """Return the rule of a primitive that drops the axes in `params[param]`."""
    return lambda op: _tie_in_order(
        axis for axis in range(len(op.shapes[0])) if axis not in op.params[param]
    )


def make_mixing_rule(param: str) -> TieRule:
    """Return the rule of a primitive that keeps the shape, but mixes `params[param]`."""
    return lambda op: tie_equal_axes(op, np.atleast_1d(op.params[param]).tolist())


def tie_broadcast(op: OpSignature) -> Iterator[AxisTie]:
    for old, new in enumerate(op.params["broadcast_dimensions"]):
        yield AxisTie((0, old), (1, new))
    # A repeated axis can have any size, so a tie to itself keeps it from being pinned.
    yield from (AxisTie((1, axis), (1, axis)) for axis in range(len(op.shapes[1])))


def tie_reshape(op: OpSignature) -> Iterator[AxisTie]:
    """Match runs of axes with equal total size, and tie one axis of each merge or split."""
    if op.params["dimensions"] is not None or 0 in op.shapes[0]:
        return
    operand, result = op.shapes
    old, new = ([a for a, size in enumerate(shape) if size != 1] for shape in op.shapes)
    while old:
        merged, split = [old.pop(0)], [new.pop(0)]
        while excess := compute_size(operand, merged) - compute_size(result, split):
            shorter, rest = (merged, old) if excess < 0 else (split, new)
            shorter.append(rest.pop(0))
        if len(split) == 1:
            # Only one of the merged axes can shrink: prefer the channel axis.
            axis = next((a for a in merged if a in op.channel_axes), merged[0])
            yield AxisTie((1, split[0]), (0, axis), _unravel_axis(operand, merged, axis))
        elif len(merged) == 1:
            # Prefer the outermost axis (the heads), but skip the query/key/value axis of a
            # fused projection.
            axis = next((a for a in split if a not in op.indexed_axes), split[0])
            yield AxisTie((0, merged[0]), (1, axis), _unravel_axis(result, split, axis))


def compute_size(shape: Shape, axes: Iterable[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


def _unravel_axis(shape: Shape, axes: list[int], axis: int) -> np.ndarray:
    """Return, for each index of the flattened `axes`, the index along `axis`."""
    stride = compute_size(shape, axes[axes.index(axis) + 1 :])
    return np.arange(compute_size(shape, axes)) // stride % shape[axis]


def tie_reduce_window(op: OpSignature) -> Iterator[AxisTie]:
    names = "window_dimensions", "window_strides", "base_dilation", "padding"
    settings = zip(*(op.params[name] for name in names), strict=True)
    return tie_equal_axes(op, [a for a, x in enumerate(settings) if x != (1, 1, 1, (0, 0))])


def tie_pad(op: OpSignature) -> Iterator[AxisTie]:
    return tie_equal_axes(op, [a for a, x in enumerate(op.params["padding_config"]) if any(x)])


def tie_concatenation(op: OpSignature, joined_slot: int, axis: int) -> Iterator[AxisTie]:
    """Tie the other slots to `joined_slot`, which is their concatenation along `axis`."""
    start = 0
    for slot, shape in enumerate(op.shapes):
        if slot != joined_slot:
            for other in range(len(shape)):
                mapping = start + np.arange(shape[axis]) if other == axis else None
                yield AxisTie((slot, other), (joined_slot, other), mapping)
            start += shape[axis]


def tie_stack(op: OpSignature, stacked_slot: int) -> Iterator[AxisTie]:
    """Tie the other slots to `stacked_slot`, which is their stack."""
    for slot, shape in enumerate(op.shapes):
        if slot != stacked_slot:
            for axis in range(len(shape)):
                yield AxisTie((slot, axis), (stacked_slot, axis + (axis >= op.params["axis"])))


def tie_tile(op: OpSignature) -> Iterator[AxisTie]:
    for axis, (old, new) in enumerate(zip(*op.shapes, strict=True)):
        yield AxisTie((1, axis), (0, axis), np.arange(new) % old)


def tie_slice(op: OpSignature) -> Iterator[AxisTie]:
    starts, strides = op.params["start_indices"], op.params["strides"]
    for axis, size in enumerate(op.shapes[1]):
        # A slice of size 1 selects a fixed index, so the operand's axis keeps its size.
        if size > 1 and (not strides or strides[axis] == 1):
            yield AxisTie((1, axis), (0, axis), starts[axis] + np.arange(size))


def resize_slice(op: OpSignature, kept: list[KeptIndices]) -> OpParams:
    return {
        name: tuple(map(int, map(np.searchsorted, kept[0], op.params[name])))
        for name in ("start_indices", "limit_indices")
    }


def find_singleton_axes(op: OpSignature) -> list[int]:
    return [axis for axis, size in enumerate(op.shapes[1]) if size == 1]


def tie_dot(op: OpSignature) -> Iterator[AxisTie]:
    summed, batched = op.params["dimension_numbers"]
    yield from (AxisTie((0, left), (1, right)) for left, right in zip(*summed, strict=True))
    free_result_axes = itertools.count(len(batched[0]))
    for slot in (0, 1):
        yield from (AxisTie((slot, old), (2, new)) for new, old in enumerate(batched[slot]))
    for slot in (0, 1):
        for axis in range(len(op.shapes[slot])):
            if axis not in (*summed[slot], *batched[slot]):
                yield AxisTie((slot, axis), (2, next(free_result_axes)))


def describe_dot(op: OpSignature) -> Contraction:
    (left, right), (batch_axes, _) = op.params["dimension_numbers"]
    return Contraction((tuple(left), tuple(right)), tuple(batch_axes), tuple(right), True)


def _is_depthwise(op: OpSignature) -> bool:
    input_axis = op.params["dimension_numbers"].rhs_spec[1]
    return op.params["feature_group_count"] > 1 and op.shapes[1][input_axis] == 1


def tie_convolution(op: OpSignature) -> Iterator[AxisTie]:
    # The specs start with (batch, channel) axes, and the kernel's with (output, input).
    image, kernel, result = op.params["dimension_numbers"]
    if op.params["batch_group_count"] != 1:
        return
    group_count = op.params["feature_group_count"]
    inputs, outputs = np.arange(op.shapes[0][image[1]]), np.arange(op.shapes[2][result[1]])
    yield AxisTie((0, image[0]), (2, result[0]))
    yield AxisTie((1, kernel[0]), (2, result[1]))
    if _is_depthwise(op):
        yield AxisTie((2, result[1]), (0, image[1]), outputs // (len(outputs) // group_count))
    else:
        # Groups must have equal sizes, so an index is removed from all groups or from none.
        yield AxisTie((0, image[1]), (1, kernel[1]), inputs % (len(inputs) // group_count))
        yield AxisTie((2, result[1]), (2, result[1]), outputs % (len(outputs) // group_count))


def resize_convolution(op: OpSignature, kept: list[KeptIndices]) -> OpParams:
    image, kernel, _ = op.params["dimension_numbers"]
    return {"feature_group_count": op.shapes[0][image[1]] // op.shapes[1][kernel[1]]}


def describe_convolution(op: OpSignature) -> Contraction:
    image, kernel, _ = op.params["dimension_numbers"]
    summed_axes = ((), ()) if _is_depthwise(op) else ((image[1],), (kernel[1],))
    is_dilated = any(factor != 1 for factor in op.params["lhs_dilation"])
    is_padded = is_dilated or np.any(np.array(op.params["padding"]) > 0)
    return Contraction(summed_axes, (), kernel[1:], not is_padded)


def make_other_axis_rule(param: str) -> RowRule:
    """Return a rule that requires that `params[param]` does not name the row axis."""
    return lambda op, row_axes: row_axes[-1] not in np.atleast_1d(op.params[param])


def has_all_rows(slot: int, op: OpSignature, row_axes: RowAxes) -> bool:
    """Return whether the operand in `slot` has as many rows as the result."""
    axis = row_axes[slot]
    return axis is not None and op.shapes[slot][axis] == op.shapes[-1][row_axes[-1]]


def is_tile_rowwise(op: OpSignature, row_axes: RowAxes) -> bool:
    return op.shapes[0][row_axes[-1]] in (1, op.shapes[-1][row_axes[-1]])


def is_gather_rowwise(op: OpSignature, row_axes: RowAxes) -> bool:
    axis, index_axis, _ = row_axes
    if axis is None or axis in op.params["dimension_numbers"].operand_batching_dims:
        return True
    return index_axis is None and op.params["slice_sizes"][axis] == op.shapes[0][axis]


def is_scatter_rowwise(op: OpSignature, row_axes: RowAxes) -> bool:
    axis, index_axis, *_ = row_axes
    numbers = op.params["dimension_numbers"]
    indexed_axes = numbers.scatter_dims_to_operand_dims + numbers.inserted_window_dims
    return axis in numbers.operand_batching_dims or (
        index_axis is None and axis not in indexed_axes and has_all_rows(2, op, row_axes)
    )


def is_decomposition_rowwise(op: OpSignature, row_axes: RowAxes) -> bool:
    """Return whether the row axis is a batch axis, rather than one of the two matrix axes."""
    return row_axes[0] is not None and row_axes[0] < len(op.shapes[0]) - 2
