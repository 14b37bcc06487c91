"""Loads a saved compact model, in one of two ways.

`load_programs` returns a `LoadedModel`, which runs the exported programs and needs no code.
`rebuild_model` ignores the programs, and traces the user's function again.
"""

import dataclasses
import functools
import os
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import Partition, PyTree, get_abstract_array, promote_dtypes
from jaxreg._storage import FORMAT_1_PROGRAM_NAME, StoredModel, write_model
from jaxreg.compression.export._arguments import (
    cast_to_type,
    check_param_shapes,
    convert_flags,
    describe_inputs,
    find_first_mismatch,
    get_array_paths,
    get_flags,
    make_jitted_apply,
    make_synthetic_array,
    restore_tree,
)
from jaxreg.compression.export._compact_function import (
    CompactFunction,
    describe_output_mismatch,
)
from jaxreg.compression.export._input_signature import (
    cast_inputs,
    convert_traced_flags,
    get_example_types,
    make_program_inputs,
    matches_signature,
)
from jaxreg.compression.export._saving import compute_synthetic_outputs
from jaxreg.graph import (
    PAIR_SIZE,
    ApplyFn,
    RejectedInputsError,
    get_batch_size,
    partition_inputs,
    replace_derivative,
    unshard_array,
    wrap_errors,
)

_REBUILD_ADVICE = "Rebuild the model from its code: load_compact(directory, apply_fn)."


@dataclasses.dataclass(frozen=True, eq=False)
class LoadedModel:
    """The result of `load_compact` without `apply_fn`.

    Attributes:
        params: The parameter arrays, in the order of `paths`.
        paths: The path of each array in the original parameter tree.
        apply: The compiled `apply(params, *inputs)`.
    """

    params: list[jax.Array]
    paths: list[str]
    apply: ApplyFn
    _stored: StoredModel = dataclasses.field(repr=False)

    def save(
        self, directory: str | os.PathLike[str], params: list[jax.Array] | None = None
    ) -> None:
        """Write the model to a new directory or URL.

        Args:
            directory: The destination, as for `Compacted.save`.
            params: Fine-tuned parameters to save instead of `.params`.
        """
        stored, outputs = self._stored, self._stored.outputs
        if params is None:
            params = self.params
        else:
            _check_params(stored, params)
            if outputs:  # They were computed with the old parameters.
                types = get_example_types(stored.description["inputs"], PAIR_SIZE)
                results = _run_format_2(stored, params, list(map(make_synthetic_array, types)))
                outputs = [x for x in jax.tree.leaves(results) if x.size]
        write_model(directory, dataclasses.replace(stored, params=params, outputs=outputs))


def load_programs(stored: StoredModel) -> LoadedModel:
    """Return a model that runs the programs of `stored`, deserialized on first use."""
    params = list(map(cast_to_type, stored.params, stored.description["dtypes"]))
    stored = dataclasses.replace(stored, params=list(map(get_abstract_array, params)))
    apply = make_jitted_apply(functools.partial(_run_model, stored))
    return LoadedModel(params, stored.description["paths"], apply, stored)


def _check_params(stored: StoredModel, params: object) -> None:
    if not isinstance(params, (list, tuple)):
        raise TypeError(f"params must be a list, like .params, got {type(params).__name__}.")
    paths = stored.description["paths"]
    check_param_shapes(paths, [x.shape for x in stored.params], params)
    for path, expected, x in zip(paths, stored.params, params, strict=True):
        if expected.dtype != get_abstract_array(x).dtype:
            raise ValueError(
                f"The saved program takes {path!r} as {expected.dtype}, got {x.dtype}. Cast "
                "it, or save the compact model with parameters of that dtype."
            )


def _deserialize_program(stored: StoredModel, name: str) -> jax.export.Exported:
    advice = _REBUILD_ADVICE
    if name == FORMAT_1_PROGRAM_NAME:
        advice = "The weights are in .params. Call compact on the original parameters again."
    if name not in stored.programs:
        raise ValueError(f"The model was saved with program=False. {advice}")
    serialized = bytearray(stored.programs[name])
    try:
        return jax.export.deserialize(serialized)
    except Exception as error:  # JAX documents no exception type for an unreadable program.
        raise ValueError(
            f"JAX {jax.__version__} cannot read the saved program ({error}). It guarantees "
            f"that for only six months after the export. {advice}"
        ) from error


def _call_program(stored: StoredModel, name: str, *arguments: list[jax.Array]) -> PyTree:
    """Call the program `name`. If it has no VJP, differentiation raises `ValueError`."""

    def raise_no_derivative(*_: object) -> NoReturn:
        raise ValueError(
            "The saved program has no derivative, because that of apply_fn mixes rows or could "
            f"not be exported. {_REBUILD_ADVICE}"
        )

    program = _deserialize_program(stored, name)
    if program.has_vjp():
        return program.call(*arguments)
    results = program.call(*jax.lax.stop_gradient(arguments))
    return replace_derivative(raise_no_derivative, results, list(arguments))


def _run_model(stored: StoredModel, params: Partition, inputs: Partition) -> PyTree:
    """Check the arguments of `apply`, and run the program that accepts them."""
    _check_params(stored, params.tree)
    params, inputs = jax.tree.map(unshard_array, (params, inputs))
    if FORMAT_1_PROGRAM_NAME in stored.programs:
        return _run_format_1(stored, list(params.tree), inputs)
    signature = stored.description["inputs"]
    if not matches_signature(signature, inputs):
        batch_sizes = "at any batch size" if signature["batch"] else "at this batch size only"
        raise ValueError(
            f"The saved program takes inputs like ({signature['text']}), {batch_sizes}; got "
            f"({describe_inputs(inputs)}). Pass such inputs, or call compact on the original "
            "parameters with examples of these shapes, dtypes and flags, and save the result."
        )
    return _run_format_2(stored, list(params.tree), cast_inputs(signature, inputs))


def _run_format_2(stored: StoredModel, params: list[jax.Array], inputs: PyTree) -> PyTree:
    """Run the program for the batch size of `inputs`, which must match the signature."""
    signature, arrays = stored.description["inputs"], jax.tree.leaves(inputs)
    if (batch_size := get_batch_size(arrays, signature["batch"])) == signature["rows"]:
        return _call_program(stored, "exact", params, arrays)
    for index in signature["batch"]:
        x = arrays[index]
        padded = jnp.concatenate([x, x[-1:]]) if batch_size % PAIR_SIZE else x
        arrays[index] = padded.reshape(-1, PAIR_SIZE, *x.shape[1:])
    outputs = _call_program(stored, "pairs", params, arrays)
    return jax.tree.map(lambda y: jax.lax.collapse(y, 0, 2)[:batch_size], outputs)


def _run_format_1(stored: StoredModel, params: list[jax.Array], inputs: Partition) -> PyTree:
    """Run a program of jaxreg 0.1.0, which has no signature and takes all flags as arrays."""
    program = _deserialize_program(stored, FORMAT_1_PROGRAM_NAME)
    (_, *types), _ = jax.tree.unflatten(program.in_tree, program.in_avals)
    arguments = list(convert_flags(inputs, get_flags(inputs)).tree)
    if len(arguments) != len(types):
        raise TypeError(f"The model takes {len(types)} inputs, got {len(arguments)}.")

    def upcast_input(expected: jax.ShapeDtypeStruct, x: jax.Array) -> jax.Array:
        dtype = expected.dtype
        is_wide_float = dtype in (np.float32, np.float64)
        if x.dtype != dtype and not (is_wide_float and promote_dtypes(x, dtype) == dtype):
            raise ValueError(
                f"The saved program takes {dtype}, got {x.dtype}. Cast the input, or call "
                "compact on the original parameters with such an example, and save the result."
            )
        return x.astype(dtype)

    return program.call(params, *jax.tree.map(upcast_input, types, arguments))


def rebuild_model(
    stored: StoredModel, apply_fn: ApplyFn, like: PyTree, inputs_like: PyTree
) -> tuple[CompactFunction, Partition]:
    """Return the compact function and its parameters, if `apply_fn` reproduces `stored`."""
    if FORMAT_1_PROGRAM_NAME in stored.programs:
        raise ValueError(
            "jaxreg 0.1.0 did not record which units it removed, so this model cannot be "
            "rebuilt. Load it without apply_fn, or call compact on the original parameters."
        )
    description, signature = stored.description, stored.description["inputs"]
    arrays = list(map(cast_to_type, stored.params, description["dtypes"]))
    params = restore_tree(description["structure"], like, arrays, "like")
    if (paths := get_array_paths(params)) != description["paths"]:
        expected, actual = find_first_mismatch(description["paths"], paths)
        raise ValueError(
            f"The saved model has the path {expected!r}, got {actual!r}. Pass like=, with the "
            "structure of the original parameters."
        )
    if inputs_like is not None:
        inputs_like = convert_traced_flags(signature, partition_inputs(inputs_like)).tree
    input_types = get_example_types(signature)
    examples = restore_tree(signature["structure"], inputs_like, input_types, "inputs_like")
    shapes = list(map(tuple, description["dense_shapes"]))
    kept = [[np.array(indices, int) for indices in axes] for axes in description["kept"]]
    param_types = jax.tree.map(get_abstract_array, params)
    model = CompactFunction(wrap_errors(apply_fn), shapes, kept, param_types, examples)

    # These traces were verified before saving. Equal outputs show that the code is the same.
    inputs = make_program_inputs(signature, examples)
    try:
        model.verified.extend(model.trace_dense(x) for x in inputs.values())
        traces = {name: model.trace_compact(x) for name, x in inputs.items()}
    except RejectedInputsError as error:
        raise _make_mismatch_error(f"it rejects the saved arguments ({error})") from error
    outputs = compute_synthetic_outputs(traces, arrays)
    if mismatch := describe_output_mismatch(outputs, stored.outputs, arrays, equal_nan=True):
        raise _make_mismatch_error(f"on a synthetic input, {mismatch}")
    return dataclasses.replace(model, apply_fn=apply_fn), params


def _make_mismatch_error(reason: str) -> ValueError:
    return ValueError(
        f"apply_fn is not the function that was saved: {reason}. Pass the function that was "
        "compacted, and like= if its parameters need their original classes."
    )
