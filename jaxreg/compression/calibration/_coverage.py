"""Counts the calibration rows that reach each expert, and handles experts with too few.

An *expert* is a slice of a kernel along its batch axes, and along the outermost of several
input or output axes. A plain matrix or a convolution is a single expert. A row is *active* for
an expert unless its input is the most frequent one, which routing leaves in unused rows.
An expert is *undersampled* if too few rows reach it to estimate its statistics.
"""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.compression.calibration._statistics import LayerStatistics, Matrices
from jaxreg.graph import WeightMatmul

# An expert with fewer active rows has no usable statistics, provided that most rows bypass it.
_MIN_ROW_COUNT = 32

type ExpertKey = tuple[int, ...]
"""An expert's position in the grid of experts along groups, inputs and outputs."""


def _get_expert_grid(matmul: WeightMatmul) -> tuple[int, int, int]:
    """Return the number of experts along the kernel's groups, inputs and outputs."""
    if matmul.is_convolution:
        return 1, 1, 1

    def get_outer_size(axes: tuple[int, ...]) -> int:
        shape = matmul.graph.shapes[matmul.value]
        sizes = [shape[axis] for axis in axes if shape[axis] > 1]
        return sizes[0] if len(sizes) > 1 else 1

    axes = matmul.axes
    return matmul.shape[0], get_outer_size(axes.inputs), get_outer_size(axes.outputs)


def summarize_rows(
    matmul: WeightMatmul, inputs: jax.Array, gradients: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return, by row and expert, a hash of the input and whether the gradient is non-zero.

    Args:
        inputs: The layer's inputs, of shape (groups, rows, inputs).
        gradients: The gradient at the layer's outputs, of shape (groups, rows, outputs).
    """
    groups, input_count, output_count = _get_expert_grid(matmul)

    def split_experts(x: jax.Array, count: int) -> jax.Array:
        return x.swapaxes(0, 1).reshape(x.shape[1], groups, count, -1)

    inputs = split_experts(inputs, input_count).astype(jnp.float32)
    # Integer sums are exact, so equal rows get equal hashes. -0.0 counts as 0.
    bits = jnp.where(inputs == 0, 0, jax.lax.bitcast_convert_type(inputs, jnp.uint32))
    factors = np.random.default_rng(0).integers(2**32, size=bits.shape[-1], dtype=np.uint32) | 1
    hashes = jnp.sum((bits ^ (bits >> 15)) * factors[None, None, None], -1, jnp.uint32)
    return hashes, jnp.any(split_experts(gradients, output_count) != 0, -1)


def _is_undersampled(counts: np.ndarray, total: int) -> np.ndarray:
    return (counts < _MIN_ROW_COUNT) & (4 * counts < total)


class RowCoverage:
    """The row counts of one kernel. The arrays have the shape of its expert grid.

    Args:
        kernel: The layer's weights, of shape (groups, inputs, outputs).
        hashes: The first result of `summarize_rows`, for all rows.
        has_gradient: The second result of `summarize_rows`, for all rows.
        output_rows: The number of rows in the model's outputs, which pooling reduces.

    Attributes:
        expert_indices: Each expert's index into the kernel, by its `ExpertKey`.
        has_weights: False for an expert that is all zero, and so needs no rows.
        distinct_counts: The number of distinct inputs of the expert.
        active_fractions: The fraction of the rows that are active for the expert.
        is_undersampled: Whether the expert has too few rows for a refit.
        is_routed: Whether most rows bypass some expert, whose statistics then understate it.
        is_sufficient: Whether enough rows reach the model's outputs through every expert.
        is_unreliable: Whether the layer's sensitivity must not be compared with other layers'.
    """

    def __init__(
        self, kernel: np.ndarray, hashes: np.ndarray, has_gradient: np.ndarray, output_rows: int
    ) -> None:
        row_count, grid = len(hashes), (*hashes.shape[1:], has_gradient.shape[2])
        groups, inputs, outputs = (
            [slice(start, start + size // count) for start in range(0, size, size // count)]
            for count, size in zip(grid, kernel.shape, strict=True)
        )
        indices = itertools.product(groups, inputs, outputs)
        self.expert_indices = dict(zip(np.ndindex(grid), indices, strict=True))
        has_weights = [kernel[index].any() for index in self.expert_indices.values()]
        self.has_weights = np.reshape(has_weights, grid)

        active_counts, self.distinct_counts = np.zeros(grid, int), np.zeros(grid, int)
        for group, block in np.ndindex(grid[:2]):
            frequencies = np.unique_counts(hashes[:, group, block]).counts
            active_counts[group, block] = row_count - frequencies.max(initial=0)
            self.distinct_counts[group, block] = len(frequencies)
        self.active_fractions = np.maximum(active_counts, 1) / max(row_count, 1)
        # The number of rows in which each expert affects the model's outputs.
        gradient_counts = np.broadcast_to(has_gradient.sum(0)[:, None], grid)
        self._usable_counts = np.minimum(active_counts, gradient_counts)

        peak = gradient_counts.max()
        is_scarce = _is_undersampled(active_counts, row_count) | _is_undersampled(
            gradient_counts, peak
        )
        self.is_undersampled = self.has_weights & is_scarce
        is_bypassed = (2 * active_counts < row_count) | (2 * gradient_counts < peak)
        self.is_routed = bool((self.has_weights & is_bypassed).any())
        # Too few rows may show how much the whole kernel affects the outputs.
        lacks_gradient = _is_undersampled(peak, min(row_count, output_rows)) and any(
            has_weights
        )
        self.is_sufficient = not (lacks_gradient or self.is_undersampled.any())
        self.is_unreliable = bool(self.is_routed or lacks_gradient)

    def describe_undersampled(self, name: str) -> list[str]:
        """Describe, for a warning, the experts of the layer `name` that have too few rows."""
        counts = self._usable_counts.ravel()
        if counts.size == 1 or not self.is_undersampled.any():
            return [] if self.is_sufficient else [f"{name!r} ({counts.max()} rows)"]
        return [
            f"expert {index} of {name!r} ({counts[index]} rows)"
            for index in np.flatnonzero(self.is_undersampled)
        ]


def compress_experts(
    compress_expert: Callable[[ExpertKey, LayerStatistics | None], Matrices],
    kernel: Matrices,
    statistics: LayerStatistics,
    coverage: RowCoverage,
) -> tuple[np.ndarray, np.ndarray]:
    """Compress `kernel` one expert at a time, and return it with the change of its bias.

    In one joint problem, an expert with few rows would appear unimportant.

    Args:
        compress_expert: Returns the new weights of an expert, given its key in
            `coverage.expert_indices` and its statistics. These are None if the expert is
            undersampled or all zero.
    """
    kernel, host = np.asarray(kernel), jax.tree.map(np.array, statistics)
    new = kernel.copy()
    for expert, index in coverage.expert_indices.items():
        groups, inputs, outputs = index
        expert_statistics = host._replace(
            gram=host.gram[groups, inputs, inputs],
            cross=host.cross[index],
            input_mean=host.input_mean[groups, :, inputs],
            error_mean=host.error_mean[groups, :, outputs],
            row_count=host.row_count * float(coverage.active_fractions[expert]),
        )
        can_refit = coverage.has_weights[expert] and not coverage.is_undersampled[expert]
        new[index] = compress_expert(expert, expert_statistics if can_refit else None)
        # Experts that add to the same outputs must not each compensate for the same error.
        change = new[index] - kernel[index]
        host.cross[groups, :, outputs] -= host.gram[groups, :, inputs] @ change
    bias_shift = np.array(host.compute_bias_shift(kernel, new))
    for (group, _, output), (groups, _, outputs) in coverage.expert_indices.items():
        if coverage.is_undersampled[group, :, output].all():
            bias_shift[groups, outputs] = 0
    return new, bias_shift


def drop_undersampled_experts(
    statistics: LayerStatistics, coverage: RowCoverage
) -> LayerStatistics:
    """Return `statistics` such that a refit leaves the undersampled experts unchanged."""
    host, is_sampled = jax.tree.map(np.array, statistics), ~coverage.is_undersampled.all(2)
    for (group, block, _), (groups, inputs, _) in coverage.expert_indices.items():
        if not is_sampled[group, block]:
            host.gram[groups, inputs] = host.gram[groups, :, inputs] = 0
            host.cross[groups, inputs] = host.input_mean[groups, :, inputs] = 0
    if not is_sampled.any():
        return host
    active_fraction = float(coverage.active_fractions[is_sampled].mean())
    return host._replace(row_count=host.row_count * active_fraction)
