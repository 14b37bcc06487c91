"""`compact` and `load_compact`: a smaller dense model with the same outputs.

A *unit* is a set of indices that can only be removed together, such as a hidden channel with
its kernel column, its bias and the kernel rows that read it. `_liveness.py` decides which units
are removed, and `_compact_function.py` runs the user's function without them.
"""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import (
    Partition,
    PyTree,
    Shape,
    check_function,
    escape_control_characters,
    find_non_finite_leaf,
    flatten_with_paths,
    format_table,
    get_abstract_array,
    is_traced,
    join_truncated,
)
from jaxreg._storage import copy_to_host, read_model
from jaxreg.compression.export._arguments import (
    convert_flags,
    get_array_paths,
    get_flags,
    make_jitted_apply,
)
from jaxreg.compression.export._compact_function import (
    CompactFunction,
    HostWeights,
    describe_output_mismatch,
)
from jaxreg.compression.export._input_signature import cast_inputs
from jaxreg.compression.export._liveness import align_stacked_units, compute_live_units
from jaxreg.compression.export._loading import LoadedModel, load_programs, rebuild_model
from jaxreg.compression.export._saving import save_model
from jaxreg.graph import (
    ApplyFn,
    Graph,
    RejectedInputsError,
    Units,
    check_inference_mode,
    count_flops,
    gather_kept_indices,
    partition_inputs,
    shard_like,
    trace_model,
    try_trace,
)


class CountChange(NamedTuple):
    """A count before and after compaction."""

    before: int
    after: int

    def __str__(self) -> str:
        return f"{self.before:,} -> {self.after:,}"


@dataclasses.dataclass(frozen=True, repr=False)
class CompactionReport:
    """What `compact` removed. It prints as a table.

    Attributes:
        shapes: By path, each parameter's shape before and after.
        parameters: The number of parameter entries.
        flops: The FLOPs of the dot products and convolutions, on the example inputs.
        dropped_inputs: By (input, axis), the indices that are no longer read.
        kept_by: The operations that prevent the removal of their channels, because they mix
            them or have no rule.
    """

    shapes: dict[str, tuple[Shape, Shape]]
    parameters: CountChange
    flops: CountChange
    dropped_inputs: dict[tuple[int, int], list[int]]
    kept_by: list[str]

    def __repr__(self) -> str:
        rows = [
            (path or "(array)", old, "same" if old == new else new)
            for path, (old, new) in self.shapes.items()
        ]
        table = format_table(("path", "before", "after"), rows)
        lines = [table, f"parameters: {self.parameters}", f"FLOPs: {self.flops}"]
        for (input_index, axis), indices in self.dropped_inputs.items():
            dropped = join_truncated(list(map(str, indices)), ", ", 20)
            lines.append(f"input {input_index}, axis {axis}: dropped {dropped}")
        if labels := list(map(escape_control_characters, self.kept_by)):
            lines.append(f"channels kept by: {join_truncated(labels, ', ', 20)}")
        return "\n".join(lines)


def _build_report(units: Units, is_live: np.ndarray, paths: list[str]) -> CompactionReport:
    """Report the removal of the units outside `is_live`. `paths` names the parameters."""
    graph = units.graph
    shapes = [(graph.shapes[v], units.get_kept_shape(v, is_live)) for v in graph.params]
    dropped_inputs = {
        (input_index, axis): np.flatnonzero(~is_live[axis_units]).tolist()
        for input_index, value in enumerate(graph.inputs)
        for axis, axis_units in enumerate(units.get_value_units(value))
        if not is_live[axis_units].all()
    }
    return CompactionReport(
        dict(zip(paths, shapes, strict=True)),
        CountChange(*(sum(math.prod(pair[i]) for pair in shapes) for i in (0, 1))),
        CountChange(count_flops(units, np.ones_like(is_live)), count_flops(units, is_live)),
        dropped_inputs,
        units.describe_pinning_ops(),
    )


@dataclasses.dataclass(frozen=True, repr=False)
class Compacted:
    """The result of `compact`. It prints as its report.

    Attributes:
        params: The parameters, with the original structure and smaller arrays.
        apply: The compiled `apply(params, *inputs)`. It takes the full inputs, and raises
            `ValueError` for shapes, dtypes and flags on which the original might differ.
        report: The `shapes`, `parameters` and `flops` before and after, the `dropped_inputs`
            that are no longer read, and in `kept_by` the operations that prevented the removal
            of channels.

    Examples:
        >>> net = lambda p, x: jax.nn.relu(x @ p["W1"]) @ p["W2"]
        >>> params = {"W1": jnp.ones((2, 2)), "W2": jnp.array([[4.0], [0.0]])}
        >>> small = jaxreg.compact(net, params, jnp.ones(2))
        >>> small.paths, small.params["W1"].shape
        (['W1', 'W2'], (2, 1))
    """

    params: PyTree
    apply: Callable[..., PyTree]
    report: CompactionReport
    _model: CompactFunction

    @property
    def paths(self) -> list[str]:
        """The path of each array in `params`."""
        return list(self.report.shapes)

    def save(
        self, directory: str | os.PathLike[str], params: PyTree = None, *, program: bool = True
    ) -> None:
        """Write the model to a new directory or URL, for `load_compact`.

        It needs the `checkpoint` extra.

        Args:
            directory: The destination. It must be new or empty, or contain only the temporary
                files of an interrupted save.
            params: Fine-tuned parameters to save instead of `.params`.
            program: Whether to also save the exported program. Without it, running the model
                requires its code.

        Examples:
            >>> import tempfile
            >>> small = jaxreg.compact(lambda w, x: x @ w, jnp.eye(2), jnp.ones(2))
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     small.save(directory)
        """
        partition = Partition.from_tree(self.params if params is None else params)
        save_model(directory, self._model.replace_params(partition), program)

    def __repr__(self) -> str:
        return repr(self.report)


def compact(
    apply_fn: Callable[..., PyTree], params: PyTree, *example_inputs: PyTree
) -> Compacted:
    """Remove the units that cannot affect `apply_fn(params, *inputs)`.

    A unit is removed if nothing reads it, or if it is a constant that can be folded into the
    next layer. The analysis uses the trace, so one row of example input is enough.

    Args:
        apply_fn: The model in inference mode, as `apply_fn(params, *inputs)`. BatchNorm or
            dropout in training mode raises `ValueError`.
        params: Its parameters, such as those trained with `sparsify` or `GroupLasso`. Their
            values are read, so call this outside `jit`.
        example_inputs: One example of each input. The compact model is checked against the
            original on them.

    Returns:
        A `Compacted`, with the smaller `params`, their `apply` and a `report`.

    Examples:
        >>> def net(p, x):
        ...     return jax.nn.relu(x @ p["W1"] + p["b1"]) @ p["W2"] + p["b2"]
        >>> params = {"W1": jnp.array([[1.0, 0], [2, 0]]), "b1": jnp.zeros(2),
        ...           "W2": jnp.array([[4.0], [5]]), "b2": jnp.ones(1)}
        >>> small = compact(net, params, jnp.ones(2))
        >>> print(small.report.parameters, small.apply(small.params, jnp.ones(2)))
        9 -> 5 [13.]
    """
    check_function("compact", "apply_fn", apply_fn)
    if not example_inputs:
        raise TypeError("compact needs example inputs: compact(apply_fn, params, *inputs).")
    if any(isinstance(x, jax.Ref) for x in jax.tree.leaves((params, example_inputs))):
        raise TypeError("compact got a Ref, which can change after tracing. Pass ref[...].")
    dense, examples = Partition.from_tree(params), partition_inputs(example_inputs)
    _check_values(dense.arrays, {"inputs": examples.arrays})
    dense = jax.tree.map(jnp.asarray, dense)
    arrays = jax.tree.leaves(jax.tree.map(copy_to_host, dense))
    shapes = [x.shape for x in arrays]
    graph = trace_model(apply_fn, shapes, dense, examples)
    check_inference_mode(graph)

    def try_trace_flags(indices: list[int]) -> Graph | None:
        return try_trace(trace_model, apply_fn, shapes, dense, convert_flags(examples, indices))

    # Treat the traceable flags as inputs, so that the result is valid for all of their values.
    flags, result = [i for i in get_flags(examples) if try_trace_flags([i])], None
    if flags and (flag_graph := try_trace_flags(flags)):
        with contextlib.suppress(RejectedInputsError):
            result = _compact_graph(flag_graph, apply_fn, dense, arrays, examples, flags)
    result = result or _compact_graph(graph, apply_fn, dense, arrays, examples, [])

    with jax.default_matmul_precision("highest"):
        expected = jax.jit(lambda p, x: apply_fn(p.tree, *x.tree))(dense, examples)
        actual = result.apply(result.params, *example_inputs)
    if mismatch := describe_output_mismatch(actual, expected, arrays):
        raise RuntimeError(f"compact failed its check: on the example inputs, {mismatch}.")
    return result


def _compact_graph(
    graph: Graph,
    apply_fn: ApplyFn,
    params: Partition,
    host_arrays: list[np.ndarray],
    examples: Partition,
    traced_flags: list[int],
) -> Compacted:
    """Compact `graph`, the trace of `apply_fn` on `examples` with `traced_flags` as arrays.

    Raises:
        RejectedInputsError: If the result is not valid for `examples` with static flags.
    """
    units, aligned = Units(graph), align_stacked_units(graph, host_arrays)
    is_live, folded = compute_live_units(units, aligned)
    kept = [units.get_kept_indices(value, is_live) for value in graph.params]
    compact_arrays = list(map(gather_kept_indices, folded, kept))
    originals, structure = jax.tree.flatten(params)
    versions = zip(originals, host_arrays, compact_arrays, strict=True)
    leaves = [x if new is old else shard_like(new, x) for x, old, new in versions]
    compact_params = jax.tree.unflatten(structure, leaves)
    shapes = [x.shape for x in host_arrays]
    has_shrunk = [x.shape for x in compact_arrays] != shapes
    param_types, input_types = jax.tree.map(get_abstract_array, (compact_params, examples))
    weights = HostWeights(aligned, compact_arrays) if has_shrunk else None
    model = CompactFunction(apply_fn, shapes, kept, param_types, input_types, [graph], weights)
    model.verified.extend(model.find_pair_traces(graph, convert_flags(examples, traced_flags)))
    report = _build_report(*model.trace_compact(examples), get_array_paths(params))
    return Compacted(compact_params.tree, make_jitted_apply(model.run), report, model)


def _check_values(params: PyTree, inputs: PyTree) -> None:
    if any(map(is_traced, jax.tree.leaves((params, inputs)))):
        raise TypeError("compact needs concrete values to choose shapes: call it outside jit.")
    if label := find_non_finite_leaf(params) or find_non_finite_leaf(inputs):
        raise ValueError(f"compact got NaN or inf in {label}.")
    for leaf in flatten_with_paths(inputs):
        if 0 in leaf.shape:
            raise ValueError(
                f"compact needs an example, but {leaf.label} has shape {leaf.shape}."
            )


def load_compact(
    directory: str | os.PathLike[str],
    apply_fn: Callable[..., PyTree] | None = None,
    *,
    like: PyTree = None,
    inputs_like: tuple[PyTree, ...] | None = None,
) -> LoadedModel | Compacted:
    """Load a model that `Compacted.save` wrote. It needs the `checkpoint` extra.

    Without `apply_fn`, the model runs the saved program. As with any program, load it only from
    a source that you trust.

    Args:
        directory: The directory or URL that the model was saved to.
        apply_fn: The function that was compacted. The model is then rebuilt from this code,
            regardless of the age of the saved program.
        like: Parameters with the original structure, and any values or only shapes. Required
            with `apply_fn` if they contain classes, as an Equinox model does.
        inputs_like: The same for the tuple of inputs.

    Returns:
        With `apply_fn`, a `Compacted`. Otherwise a model with `.params` as a list of arrays,
            their `.paths`, `.apply(params, *inputs)` and `.save(directory, params=None)`.

    Examples:
        >>> import tempfile
        >>> small = jaxreg.compact(lambda w, x: x @ w, jnp.eye(2), jnp.ones(2))
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     small.save(directory)
        ...     model = load_compact(directory)
        >>> model.apply(model.params, jnp.array([1.0, 2.0])).tolist()
        [1.0, 2.0]
    """
    if apply_fn is None:
        if like is not None or inputs_like is not None:
            raise TypeError("like and inputs_like need load_compact(directory, apply_fn, ...).")
        return load_programs(read_model(directory))
    check_function("load_compact", "apply_fn", apply_fn)
    stored = read_model(directory)
    model, params = rebuild_model(stored, apply_fn, like, inputs_like)
    signature, paths = stored.description["inputs"], stored.description["paths"]
    apply = make_jitted_apply(lambda p, inputs: model.run(p, cast_inputs(signature, inputs)))
    report = _build_report(*model.trace_compact(model.examples), paths)
    return Compacted(params.tree, apply, report, model)
