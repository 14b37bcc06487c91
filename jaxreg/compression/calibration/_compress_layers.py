"""`compress_layers`, the loop over a model's layers, and the protocol of a compression method.

Layers are compressed one at a time, in the order of the trace. Each one receives the
activations of the model as compressed so far, so it can compensate for the error of the layers
before it.
"""

from contextlib import nullcontext
from typing import Protocol

import jax
import numpy as np

from jaxreg._core import PyTree, create_progress_bar
from jaxreg.compression.calibration._calibration import Calibration
from jaxreg.compression.calibration._layers import Layer, ParameterStore
from jaxreg.compression.calibration._statistics import (
    ActivationCache,
    LayerStatistics,
    Matrices,
    accumulate_layer_statistics,
    advance_caches,
)


class LayerCompressor(Protocol):
    """A method that compresses one kernel at a time. Subclass it to inherit the defaults.

    Attributes:
        layers: The layers to compress, in the order of the trace.
    """

    layers: list[Layer]

    def compress_layer(
        self, layer: Layer, kernel: jax.Array, statistics: LayerStatistics
    ) -> tuple[Matrices, Matrices]:
        """Return the new kernel of `layer`, and the change of its bias.

        Kernels have shape (groups, inputs, outputs) and at least float32 precision.
        `statistics.compute_bias_shift` gives the bias change, of shape (groups, outputs).
        """

    def should_match_dense(self, layer: Layer) -> bool:
        """Return whether `layer` should also compensate for the error of earlier layers."""
        return True

    def finalize(self) -> None:
        """Run after the last layer, for example to change other leaves or to log a summary."""
        return None


def compress_layers(
    calibration: Calibration, compressor: LayerCompressor, progress: bool = False
) -> PyTree:
    """Return the parameters of `calibration`, with `compressor` applied to each of its layers.

    All products run at the highest matmul precision, including those of `compressor`. If
    `progress` is true, a progress bar counts the layers.
    """
    layers, parameters = compressor.layers, calibration.parameters
    calibration.check_input_counts(layers)
    original = ParameterStore(calibration.model, calibration.arrays)
    dense = ActivationCache(calibration.batches, original)
    compressed = ActivationCache(calibration.batches, parameters)
    needs_dense = any(map(compressor.should_match_dense, layers))
    context = create_progress_bar(0, len(layers), "layer") if progress else nullcontext()
    with jax.default_matmul_precision("highest"), context as bar:
        for layer in layers:
            advance_caches([dense, compressed] if needs_dense else [compressed], layer.index)
            kernel = parameters.get_kernel(layer)
            target = dense if compressor.should_match_dense(layer) else compressed
            statistics = accumulate_layer_statistics(layer, kernel, target, compressed)
            new_kernel, bias_shift = compressor.compress_layer(layer, kernel, statistics)
            _check_result(layer, "kernel", new_kernel, kernel.shape)
            _check_result(layer, "bias change", bias_shift, kernel.shape[::2])
            parameters.set_kernel(layer, new_kernel, bias_shift)
            if bar is not None:
                bar.update()
        compressor.finalize()
    return calibration.get_params()


def _check_result(layer: Layer, name: str, array: Matrices, shape: tuple[int, ...]) -> None:
    if np.shape(array) != shape or not np.isfinite(array).all():
        raise ValueError(
            f"The compressed {name} of {layer.name!r} must be finite and have shape {shape}, "
            f"got shape {np.shape(array)} and sum {np.sum(array)}. params is unchanged."
        )
