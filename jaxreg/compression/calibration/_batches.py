"""Validates calibration batches, traces the model on them, and applies their padding masks.

A *row* is one input vector of a layer, such as a token or an image patch. The user's mask marks
the *valid* positions of a batch, and is broadcast or pooled to the rows of each layer.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import (
    Partition,
    PyTree,
    as_host_array,
    check_function,
    convert_host_arrays,
    convert_lists_to_arrays,
    find_non_finite_leaf,
    get_abstract_array,
)
from jaxreg.graph import (
    ApplyFn,
    TracedModel,
    find_batch_candidates,
    get_batch_size,
    partition_inputs,
    replace_batch_size,
    try_trace,
    unshard_array,
)


@dataclasses.dataclass(frozen=True, eq=False)
class CalibrationBatch:
    """One batch and the trace for its shapes.

    Attributes:
        enlarged_model: The trace with a batch size larger by 1. It is needed only to identify
            the batch axis of a square mask.
        inputs: The input arrays, by their value numbers in the graph.
        mask: False for padding, or None without `mask=`.
    """

    model: TracedModel
    enlarged_model: TracedModel | None
    inputs: dict[int, jax.Array]
    mask: np.ndarray | None

    def compute_row_mask(self, layer_index: int) -> np.ndarray | None:
        """Return the flat mask of the valid rows of a layer, or None without `mask=`."""
        if (mask := self.mask) is None:
            return None
        matmul = self.model.matmuls[layer_index]
        oriented = mask.swapaxes(0, 1) if self._is_time_major(mask, layer_index) else mask
        if (row_mask := _fit_mask(oriented, matmul.row_shape)) is None:
            raise ValueError(
                f"mask has shape {mask.shape}, but the rows that reach "
                f"{self.model.get_kernel_name(matmul)!r} have shape {matmul.row_shape}. "
                "Select that kernel with where= in a separate call, with a mask that fits it."
            )
        return row_mask

    def _is_time_major(self, mask: np.ndarray, layer_index: int) -> bool:
        """Return whether a layer's square or flattened rows swap axes 0 and 1 of `mask`."""
        length = _get_outer_length(self.model, layer_index)
        if self.enlarged_model is not None:
            return length == len(mask) == _get_outer_length(self.enlarged_model, layer_index)
        return mask.ndim == 2 and len(mask) != length == mask.shape[1]

    def compute_output_mask(self, value: int) -> np.ndarray | None:
        """Return the flat mask of the leading axes of output `value`, or None if none fits."""
        shape = self.model.graph.shapes[value]
        if self.mask is None or not shape:
            return None
        has_feature_axis = len(shape) > 1 and shape != self.mask.shape
        return _fit_mask(self.mask, shape[:-1] if has_feature_axis else shape)


def _get_outer_length(model: TracedModel, layer_index: int) -> int:
    """Return the length of a layer's outermost row axis, before any flattening."""
    matmul = model.matmuls[layer_index]
    axes = [axis for axis in matmul.row_axes if model.graph.shapes[matmul.data][axis] > 1]
    return len(np.unique(model.units.get_axis_units((matmul.data, axes[0])))) if axes else 1


def _fit_mask(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return `mask`, broadcast or pooled to `shape` and flattened, or None if neither fits."""
    mask, shape = np.squeeze(mask), tuple(n for n in shape if n != 1)
    for candidate in [mask, mask.T] if mask.ndim == 2 else [mask]:
        if shape[: mask.ndim] == candidate.shape:
            return candidate.repeat(math.prod(shape[mask.ndim :]))
    if shape == (mask.size,):
        return mask.ravel()
    if mask.shape[: len(shape)] == shape:
        return mask.reshape(math.prod(shape), -1).any(1)
    return None


def trace_batches(
    caller: str,
    apply_fn: ApplyFn,
    params: Partition,
    batches: Iterable[PyTree],
    mask_fn: Callable[..., PyTree] | None,
) -> list[CalibrationBatch]:
    """Validate `batches` and return the non-empty ones. Those of equal shapes share a trace."""
    check_function(caller, "apply_fn", apply_fn)
    if mask_fn is not None:
        check_function(caller, "mask", mask_fn)
    if isinstance(batches, Iterator):
        raise TypeError(
            f"batches is a one-shot iterator, which {caller} would exhaust. Pass list(batches)."
        )
    if hasattr(batches, "__array__") or isinstance(batches, Mapping) or callable(batches):
        raise TypeError(
            f"{caller} needs a list of batches, got one {type(batches).__name__}. For a single "
            "batch, pass [x]."
        )
    traces, result = {}, []
    for index, item in enumerate(batches):
        arguments = item if type(item) is tuple else (item,)
        converted = convert_lists_to_arrays(arguments, keep_tuples=True)
        inputs = partition_inputs(convert_host_arrays(converted, "batches"))
        inputs = jax.tree.map(jnp.asarray, inputs)
        arrays, structure = jax.tree.flatten(inputs)
        if any(0 in x.shape for x in arrays):
            continue
        mask = None if mask_fn is None else as_host_array("mask", mask_fn(*arguments)) != 0
        if mask is None and (label := find_non_finite_leaf(inputs.arrays)):
            raise ValueError(f"Batch {index} has NaN or inf in input {label}.")
        if (key := (structure, *map(get_abstract_array, arrays))) not in traces:
            is_square = mask is not None and mask.ndim > 1 and len(mask) == mask.shape[1]
            traces[key] = _trace_model(apply_fn, params, inputs, is_square)
        values = dict(zip(traces[key][0].graph.inputs, map(unshard_array, arrays), strict=True))
        result.append(CalibrationBatch(*traces[key], values, mask))
    if not result:
        raise ValueError(f"{caller} got no batches. It needs inputs, without labels.")
    if mask_fn is not None and not any(np.any(x.mask) for x in result):
        raise ValueError(
            "mask marks every position as padding. It must be True for valid ones."
        )
    if len({tuple(map(x.get_kernel_name, x.matmuls)) for x, _ in traces.values()}) > 1:
        raise ValueError("apply_fn must use the same kernels on every item of batches.")
    return result


def _trace_model(
    apply_fn: ApplyFn, params: Partition, inputs: Partition, has_square_mask: bool
) -> tuple[TracedModel, TracedModel | None]:
    """Return the `model` and the `enlarged_model` of a `CalibrationBatch`."""
    try:
        model = TracedModel.from_function(apply_fn, params, inputs)
    except Exception as error:
        if (count := len(inputs.tree)) > 1:
            error.add_note(f"A batch was passed as {count} inputs. Remove any labels.")
        raise
    if not has_square_mask:
        return model, None
    batched = next(find_batch_candidates(inputs), [])
    enlarged = replace_batch_size(inputs, batched, get_batch_size(inputs, batched) + 1)
    return model, try_trace(TracedModel.from_function, apply_fn, params, enlarged)
