"""`Calibration`: the validated arguments of a layer-wise compression method."""

import collections
import logging
import os
import sys
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp

from jaxreg._core import (
    Partition,
    PyTree,
    find_non_finite_leaf,
    get_compute_dtype,
    is_traced,
    join_truncated,
)
from jaxreg.compression.calibration._batches import trace_batches
from jaxreg.compression.calibration._layers import Layer, ParameterStore, find_layers
from jaxreg.compression.calibration._sensitivity import (
    InputSets,
    SensitivityAnalysis,
    analyze_sensitivity,
)
from jaxreg.graph import ApplyFn, Values, evaluate_ops, select_ops
from jaxreg.selection import Where, select_leaves

# The eigendecomposition of a larger matrix has a workspace size that overflows 32 bits.
_MAX_INPUT_COUNT = 32_766
# The Gram matrix, its scaled copy, its eigenvectors, and the workspaces of the solvers.
_GRAM_COPY_COUNT = 8


class Calibration:
    """A traced model, its parameters and its calibration batches.

    Args:
        caller: The name of the public function, for errors and warnings.
        apply_fn: The model in inference mode, as `apply_fn(params, *inputs)`.
        params: The parameters. They are not modified.
        batches: A re-iterable of inputs. Each item is the one input, or a tuple of them.
        where: The leaves that `select_layers` selects from.
        mask: Maps one batch's inputs to a mask that is false for padding.

    Attributes:
        arrays: The original parameters, without their static leaves.
        selected: The leaves that `where=` selects, or None without `where=`.
        batches: The non-empty batches, each with the trace for its shapes.
        model: The trace of the first batch.
        parameters: The current parameters, which change as layers are compressed.
    """

    def __init__(
        self,
        caller: str,
        apply_fn: ApplyFn,
        params: PyTree,
        batches: Iterable[PyTree],
        where: Where = None,
        mask: Callable[..., PyTree] | None = None,
    ) -> None:
        if any(map(is_traced, jax.tree.leaves(params))):
            raise TypeError(f"{caller} needs concrete params: call it outside jit.")
        partition = Partition.from_tree(params)
        self.caller, self._params, self.arrays = caller, params, partition.arrays
        if label := find_non_finite_leaf(self.arrays):
            raise ValueError(f"{caller} got NaN or inf in {label}.")
        self.selected = None if where is None else select_leaves(self.arrays, where)
        self.batches = trace_batches(caller, apply_fn, partition, batches, mask)
        self.model = self.batches[0].model
        self.parameters = ParameterStore(self.model, self.arrays)

    def get_params(self) -> PyTree:
        """Return the current parameters, in the structure and array types of `params`."""
        return self.parameters.merge_into(self._params)

    def select_layers(self) -> list[Layer]:
        """Return the supported layers of the selected leaves, and report the other leaves.

        Without `where=`, it selects every matrix that multiplies activations.
        """
        layers, reasons = find_layers(self.model, self.selected)
        if self.selected is None:
            weights = {x.index for x in select_leaves(self.arrays, allow_empty=True)}
            layers = [x for x in layers if len(x.leaf.shape) > 1 or x.leaf.index in weights]
        self.report_skipped_leaves(reasons, is_fatal=not layers)
        return layers

    def report_skipped_leaves(self, reasons: dict[str, str], is_fatal: bool) -> None:
        """Log the selected leaves whose paths are in `reasons`, or raise if `is_fatal`."""
        labels = collections.defaultdict(list)
        for leaf in self.selected or select_leaves(self.arrays, allow_empty=True):
            if leaf.path in reasons:
                labels[reasons[leaf.path]].append(leaf.label)
        text = "; ".join(f"{join_truncated(x, ', ')}: {reason}" for reason, x in labels.items())
        if is_fatal:
            raise ValueError(f"{self.caller} found no supported kernel. {text}".strip())
        if text:
            logging.getLogger("jaxreg").warning("%s skips %s.", self.caller, text)

    def analyze_sensitivity(
        self, layers: list[Layer], fallback: str | None, input_sets: InputSets | None = None
    ) -> SensitivityAnalysis:
        """Return the sensitivity of `layers`, and warn of those that too few rows reach.

        Args:
            fallback: A sentence for the warning, which says how the caller handles such layers.
                None suppresses the warning.
            input_sets: The sets of inputs whose correlation matrices to estimate.
        """
        self.check_input_counts(layers)
        input_sets = input_sets or {}
        with jax.default_matmul_precision("highest"):
            analysis = analyze_sensitivity(layers, self.batches, self.parameters, input_sets)
        coverages = ((x.name, analysis.layers[x.index].coverage) for x in layers)
        names = [text for name, x in coverages for text in x.describe_undersampled(name)]
        if names and fallback is not None:
            logging.getLogger("jaxreg").warning(
                "Too few calibration rows reach the output through %s. %s",
                join_truncated(names, ", "),
                f"{fallback} Add batches that use them.",
            )
        return analysis

    def check_input_counts(self, layers: list[Layer]) -> None:
        """Raise `ValueError` if a layer's Gram matrix is too large to factorize."""
        memory = get_memory_limit()
        for layer in layers:
            groups, inputs, _ = layer.matmul.shape
            itemsize = get_compute_dtype(layer.leaf.value).itemsize
            entry_bytes = _GRAM_COPY_COUNT * groups * itemsize
            if inputs > (limit := min(int((memory / entry_bytes) ** 0.5), _MAX_INPUT_COUNT)):
                raise ValueError(
                    f"{layer.name!r} has {inputs:,} inputs, and {self.caller}'s limit for it "
                    f"is {limit:,}. The refit needs {entry_bytes * inputs**2 / 1e9:,.1f} GB "
                    f"for matrices of inputs × inputs; the device has {memory / 1e9:,.1f} GB. "
                    "Exclude the layer with where= (with units, the kernels whose outputs it "
                    "reads), or compress it during training, as sparsify does."
                )

    def has_nan_output(self) -> bool:
        """Return whether the current parameters give a NaN output on the first batch."""
        graph, outputs = self.model.graph, self.model.float_outputs
        ops, sources = select_ops(graph, outputs, graph.inputs)

        @jax.jit
        def detect_nan(values: Values) -> jax.Array:
            values = evaluate_ops(graph, ops, values)
            return jnp.array([jnp.isnan(values[x]).any() for x in outputs], bool).any()

        parameters = self.parameters.load_values(self.model, sources)
        return bool(detect_nan(parameters | self.batches[0].inputs))


def get_memory_limit() -> int:
    """Return the memory of the default device in bytes, or that of the host for a CPU."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["bytes_limit"]
    if not hasattr(os, "sysconf"):  # Windows.
        return sys.maxsize
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
