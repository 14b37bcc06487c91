"""Estimates how sensitive the dense model's outputs are to each layer, before compression.

One backward pass propagates a random Gaussian cotangent from the model's outputs. The squared
gradient at a layer's output then estimates its *importance*: the squared change of the model's
outputs per unit change of that output. The same pass measures the variance of the layer's
inputs.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreg._core import PyTree, upcast_to_float32
from jaxreg.compression.calibration._batches import CalibrationBatch
from jaxreg.compression.calibration._coverage import RowCoverage, summarize_rows
from jaxreg.compression.calibration._layers import Layer, ParameterStore
from jaxreg.graph import Op, TracedModel, Values, apply_op, evaluate_ops, select_ops

type InputSets = Mapping[int, Mapping[int, np.ndarray]]
"""For each set of features, their input indices in each reading layer, by layer index."""
type _Masks = dict[int, np.ndarray | None]

# Means over this many rows are accurate enough to compare layers.
_SAMPLE_ROW_COUNT = 2048


class LayerSensitivity(NamedTuple):
    """The sensitivity of one layer.

    Attributes:
        variance: The variance of each input, of shape (groups, inputs, 1).
        importance: The importance of each output, of shape (groups, 1, outputs).
        coverage: The numbers of rows that both estimates rest on.
    """

    variance: np.ndarray
    importance: np.ndarray
    coverage: RowCoverage

    def compute_saliency(self, kernel: ArrayLike) -> np.ndarray:
        """Estimate the squared output error from zeroing each weight of `kernel` alone."""
        return self.variance * self.importance * np.asarray(kernel) ** 2


class SensitivityAnalysis(NamedTuple):
    """The result of `analyze_sensitivity`.

    Attributes:
        layers: The sensitivity of each layer, by its index.
        correlations: The correlation matrix of each of the `InputSets`, averaged over layers.
    """

    layers: dict[int, LayerSensitivity]
    correlations: dict[int, np.ndarray]


def analyze_sensitivity(
    layers: list[Layer],
    batches: list[CalibrationBatch],
    parameters: ParameterStore,
    input_sets: InputSets,
) -> SensitivityAnalysis:
    """Analyze `layers` on evenly spaced `batches` of the most frequent shape.

    If that sample leaves a layer or an expert undersampled, all batches are used.
    """
    batches = [x for x in batches if x.mask is None or x.mask.any()]
    models = [x.model for x in batches]
    model = max(dict.fromkeys(models), key=models.count)
    candidates = [x for x in batches if x.model is model]
    row_count = min(math.prod(model.matmuls[x.index].row_shape) for x in layers)
    sample_size = min(len(candidates), math.ceil(_SAMPLE_ROW_COUNT / row_count))
    seeds = np.linspace(0, len(candidates) - 1, sample_size, dtype=int).tolist()
    sample = {seed: candidates[seed] for seed in seeds}
    get_pass = functools.cache(lambda x: _compile_pass(x, layers, parameters, input_sets))
    totals, summaries, output_row_counts = None, [], []

    def add_batches(by_seed: dict[int, CalibrationBatch]) -> dict[int, RowCoverage]:
        """Add to `totals`, and return each layer's coverage by all batches so far."""
        nonlocal totals
        for seed, batch in by_seed.items():
            sums, summary = get_pass(batch.model)(batch, seed)
            totals = sums if totals is None else jax.tree.map(np.add, totals, sums)
            summaries.append(summary)
            shapes = (batch.model.graph.shapes[x] for x in batch.model.float_outputs)
            output_row_counts.append(max((math.prod(x[:-1] or x) for x in shapes), default=0))
        rows = jax.tree.map(lambda *by_batch: np.concatenate(by_batch), *summaries)
        # In a model without any gradient, every row counts as having one.
        has_no_gradient = not any(has_gradient.any() for _, has_gradient in rows.values())
        coverages, output_rows = {}, sum(output_row_counts)
        for layer in layers:
            kernel = np.asarray(parameters.get_kernel(layer))
            hashes, has_gradient = rows[layer.index]
            has_gradient = has_gradient | has_no_gradient
            coverages[layer.index] = RowCoverage(kernel, hashes, has_gradient, output_rows)
        return coverages

    coverages = add_batches(sample)
    skipped = [x for x in batches if x not in sample.values()]
    if skipped and not all(x.is_sufficient for x in coverages.values()):
        coverages = add_batches(dict(enumerate(skipped, len(batches))))
    moments, correlations = jax.tree.map(lambda x: np.asarray(x, float), totals)
    has_gradients = all(0 < importance.sum() < np.inf for *_, importance in moments.values())
    sensitivities = {}
    for layer in layers:
        count, first, second, importance = moments[layer.index]
        coverage = coverages[layer.index]
        variance = np.nan_to_num(second / count - (first / count) ** 2, posinf=0).clip(0).mT
        if not has_gradients:
            # Each layer gets a total saliency of 1, so that all relative errors count equally.
            uniform = LayerSensitivity(variance, np.ones_like(importance), coverage)
            total = uniform.compute_saliency(parameters.get_kernel(layer)).sum()
            importance = uniform.importance / (total or 1)
        variance, importance = variance.astype(np.float32), importance.astype(np.float32)
        sensitivities[layer.index] = LayerSensitivity(variance, importance, coverage)
    correlations = {key: np.nan_to_num(x) / len(summaries) for key, x in correlations.items()}
    return SensitivityAnalysis(sensitivities, correlations)


def _compile_pass(
    model: TracedModel, layers: list[Layer], parameters: ParameterStore, input_sets: InputSets
) -> Callable[[CalibrationBatch, int], tuple[PyTree, PyTree]]:
    """Return a function from a batch and a seed to its sums and its row summaries."""
    graph, outputs = model.graph, model.float_outputs
    matmuls = {x.index: model.matmuls[x.index] for x in layers}
    layer_indices = {x.op: index for index, x in matmuls.items()}
    targets = [*outputs, *(x.data for x in matmuls.values())]
    ops, sources = select_ops(graph, targets, graph.inputs)
    loaded = parameters.load_values(model, sources)

    def run_model(values: Values, offsets: Values) -> tuple[list[jax.Array], Values]:
        """Return the outputs and each layer's input, with `offsets` added to the products."""

        def add_offset(op: Op, operands: list[jax.Array]) -> list[jax.Array] | None:
            if op not in layer_indices:
                return None
            return [apply_op(graph, op, operands)[0] + offsets[layer_indices[op]]]

        values = evaluate_ops(graph, ops, values, replace=add_offset)
        return [values[x] for x in outputs], {i: values[x.data] for i, x in matmuls.items()}

    @jax.jit
    def sum_batch(values: Values, masks: _Masks, out_masks: _Masks, key: jax.Array) -> PyTree:
        avals = {i: graph.types[x.op.outputs[0]] for i, x in matmuls.items()}
        zeros = {i: jnp.zeros(x.shape, x.dtype) for i, x in avals.items()}
        keys = zip(jax.random.split(key, len(outputs)), outputs, strict=True)
        cotangents = [_sample_cotangent(k, graph.types[x], out_masks[x]) for k, x in keys]
        run = functools.partial(run_model, values)
        try:
            _, pullback, inputs = jax.vjp(run, zeros, has_aux=True)
            (grads,) = pullback(cotangents)
        except (ValueError, NotImplementedError):
            # JAX cannot differentiate while loops and callbacks. Other errors recur below.
            inputs, grads = run(zeros)[1], zeros
        moments, centred, summaries = {}, {}, {}
        for i, matmul in matmuls.items():
            x = matmul.reshape_input(upcast_to_float32(inputs[i]))
            grad = matmul.reshape_output(upcast_to_float32(grads[i]))
            summaries[i] = summarize_rows(matmul, x, grad)
            is_valid = True if (mask := masks[i]) is None else mask[None, :, None]
            count = x.shape[1] if mask is None else mask.sum(dtype=x.dtype)
            mean = jnp.sum(jnp.where(is_valid, x, 0), 1, keepdims=True) / jnp.maximum(count, 1)
            centred[i] = jnp.where(is_valid, x - mean, 0)
            squares = jnp.sum(centred[i] ** 2, 1, keepdims=True) + count * mean**2
            importance = jnp.sum(jnp.where(is_valid, grad, 0) ** 2, 1, keepdims=True)
            moments[i] = count, count * mean, squares, importance
        correlations = {
            name: sum(_compute_correlation(centred[i][:, :, x]) for i, x in readers.items())
            / len(readers)
            for name, readers in input_sets.items()
        }
        return (moments, correlations), summaries

    def run_batch(batch: CalibrationBatch, seed: int) -> tuple[PyTree, PyTree]:
        masks = {i: batch.compute_row_mask(i) for i in matmuls}
        out_masks = {x: batch.compute_output_mask(x) for x in outputs}
        result = sum_batch(loaded | batch.inputs, masks, out_masks, jax.random.key(seed))
        sums, summaries = jax.device_get(result)
        for i in (i for i, mask in masks.items() if mask is not None):
            summaries[i] = tuple(x[masks[i]] for x in summaries[i])
        return sums, summaries

    return run_batch


def _sample_cotangent(
    key: jax.Array, aval: jax.ShapeDtypeStruct, mask: np.ndarray | None
) -> jax.Array:
    """Return Gaussian noise of type `aval`, with zeros in the rows that `mask` excludes."""
    noise = jax.random.normal(key, aval.shape, jnp.float32).astype(aval.dtype)
    if mask is None:
        return noise
    return jnp.where(mask[:, None], noise.reshape(len(mask), -1), 0).reshape(noise.shape)


def _compute_correlation(x: jax.Array) -> jax.Array:
    """Return the correlation matrix of the last axis of the centred `x`."""
    x = x.reshape(-1, x.shape[2])
    x /= jnp.maximum(jnp.linalg.norm(x, axis=0, keepdims=True), 1e-30)
    return x.T @ x
