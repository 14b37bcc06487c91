"""Accumulates the least-squares problem of one layer over the calibration rows.

The inputs x are those of the model as compressed so far. The regression target is x·W + e. W is
the current kernel, and the *upstream error* e is the dense model's output at this layer minus
the compressed model's. So a new kernel W + Δ has the squared error ‖x·Δ − e‖².

The model runs one segment at a time, so that no layer is computed twice. An `ActivationCache`
stands at one position in the trace. For every batch, it holds the *live* activations there:
those that were computed before that position and are read after it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import upcast_to_float32
from jaxreg.compression.calibration._batches import CalibrationBatch
from jaxreg.compression.calibration._layers import Layer, ParameterStore
from jaxreg.graph import TracedModel, Values, evaluate_ops, select_ops

type Matrices = jax.Array | np.ndarray
"""An array on the device or on the host, whose first axis indexes a kernel's groups."""
type _Rows = tuple[jax.Array, jax.Array, jax.Array]
type _Segment = tuple[Callable[[Values], Values], list[int], list[int]]


class LayerStatistics(NamedTuple):
    """Means over the rows. The least-squares change of the kernel is `gram⁻¹ @ cross`.

    If the layer has a bias, the first three are centered, since the bias absorbs the mean. The
    uncentered mean of xᵀx is `gram + bias_fraction * input_meanᵀ @ input_mean`.

    Attributes:
        gram: The mean of xᵀx, of shape (groups, inputs, inputs).
        cross: The mean of xᵀe, of shape (groups, inputs, outputs).
        squared_error: The mean of ‖e‖².
        input_mean: The mean of x, of shape (groups, 1, inputs).
        error_mean: The mean of e, of shape (groups, 1, outputs).
        bias_fraction: The fraction of the mean error that the bias absorbs; 0 without a bias.
        row_count: The number of valid rows.
    """

    gram: Matrices
    cross: Matrices
    squared_error: jax.Array
    input_mean: jax.Array
    error_mean: jax.Array
    bias_fraction: jax.Array
    row_count: jax.Array

    def compute_bias_shift(self, old: Matrices, new: Matrices) -> jax.Array:
        """Return the change of the bias that goes with changing the kernel `old` to `new`."""
        return self.bias_fraction * (self.error_mean - self.input_mean @ (new - old))[:, 0]


class ScaledProblem(NamedTuple):
    """A layer's problem with each input divided by `scale`, and `kernel` multiplied by it."""

    gram: Matrices
    cross: Matrices
    kernel: jax.Array
    scale: jax.Array


@jax.jit
def scale_inputs(statistics: LayerStatistics, kernel: jax.Array) -> ScaledProblem:
    """Rescale `statistics` and `kernel`, so that each input has about unit variance."""
    variance = jnp.maximum(jnp.diagonal(statistics.gram, axis1=1, axis2=2), 0)
    median = jnp.nanmedian(jnp.where(variance > 0, variance, jnp.nan))
    # An input with little variance on the calibration rows may have more on other data.
    floor = jnp.nan_to_num(median, nan=1) * (1e-3 + 4 / statistics.row_count)
    scale = jnp.sqrt(variance + floor)[..., None]
    gram, cross = statistics.gram / scale / scale.mT, statistics.cross / scale
    return ScaledProblem(gram, cross, kernel * scale, scale)


def compute_damping(statistics: LayerStatistics) -> jax.Array:
    """Return a ridge penalty for a `ScaledProblem`. It grows with the inputs per row."""
    return 0.003 + 0.25 * statistics.gram.shape[1] / statistics.row_count


class _MomentSums(NamedTuple):
    """Sums over rows. x is relative to `origin`, since a large mean hides the variance."""

    origin: jax.Array
    row_count: jax.Array
    x: jax.Array
    xx: jax.Array
    xe: jax.Array
    e: jax.Array
    ee: jax.Array


class ActivationCache:
    """The live activations of each of `batches` under `parameters`, in the list `values`."""

    def __init__(self, batches: list[CalibrationBatch], parameters: ParameterStore) -> None:
        self.batches, self.parameters = batches, parameters
        self.values = [batch.inputs for batch in batches]


def advance_caches(caches: list[ActivationCache], layer_index: int) -> None:
    """Run `caches` up to the product of a layer, with shared programs that are not retained."""

    @functools.cache
    def compile_segment(model: TracedModel, cached: frozenset[int]) -> _Segment:
        """Return the program, the parameters that it reads, and what is live after it."""
        graph = model.graph
        later = graph.ops[graph.ops.index(model.matmuls[layer_index].op) :]
        operands = {x for op in later for x in op.inputs} & graph.activations
        live = sorted(operands.difference(x for op in later for x in op.outputs))
        ops, sources = select_ops(graph, live, cached)

        def run_segment(values: Values) -> Values:
            values = evaluate_ops(graph, ops, values)
            return {x: values[x] for x in live if x not in cached}

        return jax.jit(run_segment), sources, live

    for cache in caches:
        loaded: dict[TracedModel, Values] = {}
        for i, batch in enumerate(cache.batches):
            run, sources, live = compile_segment(batch.model, frozenset(cache.values[i]))
            if batch.model not in loaded:
                loaded[batch.model] = cache.parameters.load_values(batch.model, sources)
            values = cache.values[i] | run(cache.values[i] | loaded[batch.model])
            cache.values[i] = {x: values[x] for x in live}


def accumulate_layer_statistics(
    layer: Layer, kernel: jax.Array, target: ActivationCache, compressed: ActivationCache
) -> LayerStatistics:
    """Return the statistics of `layer`. The upstream error is 0 if `target` is `compressed`."""

    @functools.cache
    def compile_rows(model: TracedModel) -> tuple[Callable[..., _Rows], list[int]]:
        """Return `_compute_rows` for one trace, and the activations to pass to it."""
        local, graph = Layer(model, layer.index), model.graph
        residual = None if target is compressed else local.residual
        factors = (x for op, _ in local.epilogue if op.info.is_scale for x in op.inputs)
        scales = [x for x in factors if x not in graph.activations and residual is not None]
        ops, sources = select_ops(graph, scales, ())
        run = jax.jit(lambda x, *args: _compute_rows(local, evaluate_ops(graph, ops, x), *args))
        run_loaded = functools.partial(run, compressed.parameters.load_values(model, sources))
        return run_loaded, [x for x in (local.matmul.data, residual) if x is not None]

    sums = None
    for i, batch in enumerate(compressed.batches):
        run, operands = compile_rows(batch.model)
        if (mask := batch.compute_row_mask(layer.index)) is None or mask.any():
            activations = ([x.values[i][v] for v in operands] for x in (target, compressed))
            rows = run(kernel, *activations, mask)
            sums = _add_rows(sums or _initialize_sums(*rows), *rows)
    statistics, is_finite = _compute_means(sums, layer.bias is not None)
    if not is_finite:
        raise ValueError(
            f"The activations that reach {layer.name!r} contain NaN or inf, or overflow when "
            "squared. params is unchanged. If padding causes this, mark it with mask=."
        )
    return statistics


def _compute_rows(
    layer: Layer,
    scales: Values,
    kernel: jax.Array,
    target: list[jax.Array],
    compressed: list[jax.Array],
    mask: jax.Array | None,
) -> _Rows:
    """Return x, e and the row mask of one batch, each with the rows on axis 1.

    Args:
        scales: The factors in the layer's epilogue.
        target: The layer's input in the target model, and its residual if e includes that.
        compressed: The same activations in the compressed model.
    """
    target, compressed = jax.tree.map(upcast_to_float32, (target, compressed))
    x = layer.matmul.reshape_input(compressed[0]).astype(kernel.dtype)
    error = layer.matmul.reshape_input(target[0] - compressed[0]).astype(kernel.dtype) @ kernel
    if len(target) > 1:
        scale = layer.compute_epilogue_scale(scales)
        residual_error = layer.reshape_output(target[1] - compressed[1])
        # The division is damped, since an output with a scale near 0 cannot compensate.
        denominator = scale**2 + 0.01 * jnp.mean(scale**2) + 1e-30
        error += (residual_error * scale / denominator).astype(error.dtype)
    mask = jnp.ones(x.shape[1], bool) if mask is None else mask
    return x, error, mask[None, :, None]


@jax.jit
def _initialize_sums(x: jax.Array, e: jax.Array, mask: jax.Array) -> _MomentSums:
    (groups, _, inputs), outputs = x.shape, e.shape[2]
    shapes = (), (1, inputs), (inputs, inputs), (inputs, outputs), (1, outputs), ()
    zeros = (jnp.zeros(shape and (groups, *shape), x.dtype) for shape in shapes)
    return _MomentSums(jnp.mean(x, 1, keepdims=True, where=mask), *zeros)


@functools.partial(jax.jit, donate_argnums=0)
def _add_rows(sums: _MomentSums, x: jax.Array, e: jax.Array, mask: jax.Array) -> _MomentSums:
    x, e = jnp.where(mask, x - sums.origin, 0), jnp.where(mask, e, 0)
    x_sum, e_sum = x.sum(1, keepdims=True), e.sum(1, keepdims=True)
    terms = mask.sum(dtype=x.dtype), x_sum, x.mT @ x, x.mT @ e, e_sum, jnp.sum(e**2)
    return _MomentSums(sums.origin, *map(jnp.add, sums[1:], terms))


@jax.jit
def _compute_means(sums: _MomentSums, has_bias: bool) -> tuple[LayerStatistics, jax.Array]:
    """Return the statistics for `sums`, and whether they are finite."""
    x, xx, xe, e, ee = (total / sums.row_count for total in sums[2:])
    # The mean of very few rows is too noisy to move into the bias.
    kernel_fraction = jnp.where(has_bias, 16 / (16 + sums.row_count**2), 1)
    mean, bias_fraction = sums.origin + x, 1 - kernel_fraction
    gram = xx - x.mT * x + kernel_fraction * mean.mT * mean
    cross = xe - x.mT * e + kernel_fraction * mean.mT * e
    error = ee - bias_fraction * jnp.sum(e**2)
    statistics = LayerStatistics(gram, cross, error, mean, e, bias_fraction, sums.row_count)
    return statistics, jnp.isfinite(gram.trace(axis1=1, axis2=2).sum() + error)
