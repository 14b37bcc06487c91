"""`CompactFunction`: the user's function, evaluated without its removed units.

The function is traced again for each new shape, dtype and flag of its inputs. A constant that
was folded for one trace may be wrong for another, so each trace is *verified* before it runs:
it must equal a verified trace up to independent rows, or compact to the same parameters.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, get_abstract_mesh, use_abstract_mesh

from jaxreg._core import Partition, PyTree, Shape, eval_context, get_compute_dtype, is_float
from jaxreg._storage import gather_to_numpy
from jaxreg.compression.export._arguments import (
    check_param_shapes,
    describe_inputs,
    find_first_mismatch,
    get_array_paths,
)
from jaxreg.compression.export._liveness import compute_live_units
from jaxreg.graph import (
    PAIR_SIZE,
    ApplyFn,
    BatchIndices,
    Graph,
    KeptIndices,
    RejectedInputsError,
    Units,
    compare_traces,
    evaluate_compacted,
    find_batch_candidates,
    gather_kept_indices,
    get_batch_size,
    is_rowwise,
    replace_batch_size,
    trace_model,
    try_trace,
)


class CompactTrace(NamedTuple):
    """The units of a trace, and the mask of those that the compact model keeps."""

    units: Units
    is_live: np.ndarray


class HostWeights(NamedTuple):
    """The parameter arrays before and after compaction, in host memory."""

    dense: list[np.ndarray]
    compact: list[np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class CompactFunction:
    """`apply_fn` on compact parameters. It rejects inputs whose trace it cannot verify.

    Attributes:
        dense_shapes: The original shape of each parameter array.
        kept: The kept indices of each parameter array.
        params: The compact parameters, of which tracing uses the types and the static leaves.
        examples: The example inputs as abstract arrays.
        verified: The traces for which the compact parameters are known to be correct.
        weights: The arrays that verify a new trace. A model rebuilt from disk has none.
        mesh: The mesh that was active for the examples, which tracing may require.
        enters_mesh: Whether to activate `mesh` only for tracing, and to run on one device.
    """

    apply_fn: ApplyFn
    dense_shapes: list[Shape]
    kept: list[KeptIndices]
    params: Partition
    examples: Partition
    verified: list[Graph] = dataclasses.field(default_factory=list)
    weights: HostWeights | None = None
    mesh: AbstractMesh = dataclasses.field(default_factory=get_abstract_mesh)
    enters_mesh: bool = False

    def run(self, params: Partition, inputs: Partition) -> PyTree:
        trace = self.replace_params(params).trace_compact(inputs)
        arrays = jax.tree.leaves(params), jax.tree.leaves(inputs)
        return evaluate_compacted(*trace, *arrays, on_mesh=not self.enters_mesh)

    def replace_params(self, params: Partition) -> Self:
        """Check `params`, which may be a flat list, and return a copy that has them."""
        arrays, (types, structure) = jax.tree.leaves(params), jax.tree.flatten(self.params)
        expected_paths, paths = get_array_paths(self.params), get_array_paths(params)
        check_param_shapes(expected_paths, [x.shape for x in types], arrays)
        if paths != expected_paths:
            if paths != list(map(str, range(len(paths)))):
                old, new = find_first_mismatch(expected_paths, paths)
                raise ValueError(
                    f"The compact model has {old!r} where these parameters have {new!r}."
                )
            params = jax.tree.unflatten(structure, arrays)
        return dataclasses.replace(self, params=params)

    def trace_dense(self, inputs: Partition) -> Graph:
        with use_abstract_mesh(self.mesh) if self.enters_mesh else contextlib.nullcontext():
            return trace_model(self.apply_fn, self.dense_shapes, self.params, inputs)

    def trace_resized(self, inputs: Partition, batch: BatchIndices, batch_size: int) -> Graph:
        return self.trace_dense(replace_batch_size(inputs, batch, batch_size))

    def trace_compact(self, inputs: Partition) -> CompactTrace:
        """Trace and verify the function on `inputs`, or raise `RejectedInputsError`."""
        units = Units(self.trace_dense(inputs))
        is_live = units.infer_live_mask(self.kept)
        if is_live is not None and (is_live.all() or self._verify_trace(units.graph, inputs)):
            return CompactTrace(units, is_live)
        raise RejectedInputsError(
            f"The compact model was built for inputs ({describe_inputs(self.examples)}). On "
            f"({describe_inputs(inputs)}) with these parameters, apply_fn may need removed "
            "units, or other constants than were folded. Call compact on the original "
            "parameters, with examples of these shapes, dtypes and flags."
        )

    def try_call[T](self, function: Callable[..., T], *arguments: object) -> T | None:
        """Return `function(self, *arguments)`, or None if the model rejects the inputs."""
        return try_trace(
            lambda apply_fn: function(dataclasses.replace(self, apply_fn=apply_fn), *arguments),
            self.apply_fn,
        )

    def find_pair_traces(self, graph: Graph, inputs: Partition) -> Iterator[Graph]:
        """Yield the traces on two rows that are equivalent to `graph` but cheaper."""
        for batch in find_batch_candidates(inputs):
            if (batch_size := get_batch_size(inputs, batch)) > PAIR_SIZE:
                pair = self.try_call(CompactFunction.trace_resized, inputs, batch, PAIR_SIZE)
                if pair and is_rowwise(pair, graph, batch_size):
                    yield pair

    def _verify_trace(self, graph: Graph, inputs: Partition) -> bool:
        def is_verified(graph: Graph) -> bool:
            return any(compare_traces(graph, other) for other in self.verified)

        is_empty = all(0 in graph.shapes[value] for value in graph.fixed_values)
        if (is_empty and not any(op.has_effects for op in graph.ops)) or is_verified(graph):
            return True
        pairs = list(self.find_pair_traces(graph, inputs))
        if any(map(is_verified, pairs)):
            return True
        graph = pairs[0] if pairs else graph
        # The comparison needs concrete values, although the caller is being traced.
        with eval_context():
            if is_valid := self._has_same_compaction(Units(graph)):
                self.verified.append(graph)
        return is_valid

    def _has_same_compaction(self, units: Units) -> bool:
        """Return whether compacting `units.graph`, keeping `kept`, gives the same weights."""
        graph = units.graph
        if self.weights is None or any(0 in graph.shapes[v] for v in graph.inputs):
            return False
        dtypes = [graph.types[value].dtype for value in graph.params]
        dense, compact = (
            [x if x.dtype == t else x.astype(t) for x, t in zip(arrays, dtypes, strict=True)]
            for arrays in self.weights
        )
        is_live, folded = compute_live_units(units, dense, required=self.kept)
        return units.matches_kept_indices(is_live, self.kept) and all(
            map(_are_weights_close, map(gather_kept_indices, folded, self.kept), compact)
        )


def _are_weights_close(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two results of constant folding differ only by summation order."""
    if first is second or not is_float(first):
        return True
    dtype = get_compute_dtype(first)
    eps = max(float(jnp.finfo(first.dtype).eps), 16 * float(jnp.finfo(dtype).eps))
    first, second = (x.astype(get_compute_dtype(x)) for x in (first, second))
    return np.allclose(first, second, 2 * eps, eps * np.median(abs(second)))


def describe_output_mismatch(
    actual: PyTree, expected: PyTree, params: PyTree, *, equal_nan: bool = False
) -> str | None:
    """Describe how two outputs differ, or return None if they are equal within tolerance.

    The least precise float dtype among `expected` and `params` sets the tolerance.
    """
    floats = filter(is_float, jax.tree.leaves((expected, params)))
    eps = max((float(jnp.finfo(x.dtype).eps) for x in floats), default=0.0)
    actual, expected = (
        list(map(gather_to_numpy, jax.tree.leaves(x))) for x in (actual, expected)
    )
    if len(actual) != len(expected):
        return f"there are {len(actual)} outputs instead of {len(expected)}"
    for new, old in zip(actual, expected, strict=True):
        if new.shape != old.shape:
            return f"an output has shape {new.shape} instead of {old.shape}"
        # Require half of the digits: sums are reordered, and their terms may cancel.
        tolerance = np.sqrt(eps) if is_float(old) else 0
        new, old = new.astype(complex), old.astype(complex)
        if np.isnan(old).any() and not equal_nan:
            return "the original model returns NaN"
        scale = np.max(abs(old), where=np.isfinite(old), initial=0)
        if not np.allclose(new, old, 0, tolerance * scale + eps, equal_nan):
            return f"an output differs by {np.max(abs(new - old)):.3g}"
    return None
