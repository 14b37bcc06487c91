"""Exports the programs of a compact model, and writes them with its parameters.

A model has up to two `jax.export` programs. "exact" takes the shapes of the examples, or a
single row. "pairs" exists if the rows are independent, and takes any number of pairs of rows.
"""

import dataclasses
import os

import jax

from jaxreg._core import Partition, PyTree, is_tracing_error
from jaxreg._storage import StoredModel, check_model_destination, copy_to_host, write_model
from jaxreg.compression.export._arguments import (
    cast_to_type,
    encode_structure,
    get_array_paths,
    get_type_name,
    make_synthetic_array,
)
from jaxreg.compression.export._compact_function import CompactFunction, CompactTrace
from jaxreg.compression.export._input_signature import infer_signature, make_program_inputs
from jaxreg.graph import BatchIndices, are_derivatives_rowwise, evaluate_compacted


def save_model(
    directory: str | os.PathLike[str], model: CompactFunction, with_programs: bool
) -> None:
    """Write `model`, whose `params` must be concrete arrays, to `directory`."""
    check_model_destination(directory)  # Fail before the export, which is slow.
    type_names = list(map(get_type_name, jax.tree.leaves(model.params)))
    host_arrays, structure = jax.tree.flatten(jax.tree.map(copy_to_host, model.params))
    # Tracing may require the model's mesh, but the programs are for a single device.
    with jax.set_mesh(None):
        arrays = list(map(cast_to_type, host_arrays, type_names))
        params = jax.tree.unflatten(structure, arrays)
        model = dataclasses.replace(model, params=params, enters_mesh=True)
        signature = infer_signature(model)
        inputs, batch = make_program_inputs(signature, model.examples), signature["batch"]
        traces = {name: model.trace_compact(x) for name, x in inputs.items()}
        with jax.sharding.use_abstract_mesh(model.mesh):
            has_vjp = bool(batch and model.try_call(_is_vjp_rowwise, inputs["pairs"], batch))
        # Run the evaluator first, so that an error in it is not reported as an export failure.
        outputs = compute_synthetic_outputs(traces, arrays)
        programs = {}
        if with_programs and "exact" in traces:
            programs["exact"] = _export_program(traces["exact"], arrays, [], 1)
        if with_programs and "pairs" in traces:
            programs["pairs"] = _export_program(traces["pairs"], arrays, batch, int(has_vjp))
    description = {
        "paths": get_array_paths(params),
        "dtypes": type_names,
        "structure": encode_structure(params.tree),
        "dense_shapes": model.dense_shapes,
        "kept": [[indices.tolist() for indices in kept] for kept in model.kept],
        "inputs": signature,
    }
    write_model(directory, StoredModel(description, host_arrays, programs, outputs))


def _is_vjp_rowwise(model: CompactFunction, pair: Partition, batch: BatchIndices) -> bool:
    return are_derivatives_rowwise(
        model.trace_dense(pair), model.trace_resized(pair, batch, 3), 3
    )


def compute_synthetic_outputs(
    traces: dict[str, CompactTrace], params: list[jax.Array]
) -> list[jax.Array]:
    """Return the non-empty outputs of the last trace, which later identify the model's code.

    The inputs are synthetic, because the examples may be private data.
    """
    *_, trace = traces.values()
    run = jax.jit(lambda *arrays: evaluate_compacted(*trace, *arrays, on_mesh=False))
    outputs = run(params, list(map(make_synthetic_array, trace.units.graph.input_types)))
    return [x for x in jax.tree.leaves(outputs) if x.size]


def _export_program(
    trace: CompactTrace, params: list[jax.Array], batch: BatchIndices, vjp_order: int
) -> bytes:
    """Serialize `trace`, mapped over a new leading axis of the input arrays in `batch`."""
    types = trace.units.graph.input_types

    def run_model(params: list[jax.Array], inputs: list[jax.Array]) -> PyTree:
        return evaluate_compacted(*trace, params, inputs, on_mesh=False)

    if batch:
        # Use vmap, since a symbolic batch size would break code like x.reshape(len(x), -1).
        axes = [0 if index in batch else None for index in range(len(types))]
        run_model = jax.vmap(run_model, (None, axes))
        pair_count = jax.export.symbolic_shape("pairs")
        for index in batch:
            types[index] = types[index].update(shape=pair_count + types[index].shape)
    try:
        export = jax.export.export(jax.jit(run_model), platforms=("cpu", "cuda", "tpu"))
        program = export(params, types)
        if program.nr_devices != 1:
            raise ValueError(f"it needs {program.nr_devices} devices")
        try:
            return bytes(program.serialize(vjp_order))
        except Exception as error:
            # Omit the VJP only if JAX has none, as for a while loop.
            if not is_tracing_error(error):
                raise
        return bytes(program.serialize(0))
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            f"JAX cannot export apply_fn for a single device ({error}), as with callbacks and "
            "shard_map. Save with program=False, and call load_compact(directory, apply_fn)."
        ) from error
