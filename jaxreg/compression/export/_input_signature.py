"""The input signature: the stored description of the inputs that a saved model accepts.

An exported program has fixed types and flags. `infer_signature` traces the function on
synthetic inputs to find the variations that the program can still serve: other flag values,
other batch sizes, and dtypes that the function converts before it computes.
"""

from collections.abc import Sequence
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import Partition, get_leaf_values, replace_leaves
from jaxreg.compression.export._arguments import (
    Json,
    cast_to_type,
    convert_flags,
    describe_inputs,
    encode_structure,
    get_flags,
    get_type_name,
    make_synthetic_array,
    parse_type_name,
)
from jaxreg.compression.export._compact_function import (
    CompactFunction,
    describe_output_mismatch,
)
from jaxreg.graph import (
    PAIR_SIZE,
    BatchIndices,
    Graph,
    are_constants_equal,
    find_batch_candidates,
    get_batch_size,
    is_rowwise,
    replace_batch_size,
)

# Python code can branch on the batch size, which only a trace at that size reveals.
_BATCH_SIZES = (*range(3, 17), 32, 64, 100, 128, 256, 512, 1000, 1024, 4096, 65_537)
# The dtypes, besides JAX's default integer, that a float32 or float64 input may be cast from.
_SOURCE_INTEGERS = ("bool", "uint8", "int8", "uint16", "int16", "int32")
_SOURCE_FLOATS = ("bfloat16", "float16", "float32")


class InputSignature(TypedDict):
    """The JSON under "inputs" in a model's description.

    Attributes:
        structure: The result of `encode_structure`, which includes the static flags.
        text: The example's types and flags, for error messages.
        places: The indices of the input leaves that are arrays or traced flags.
        shapes: The example's shape of each such array.
        types: For each array, the example's type name, and then the other accepted ones.
        batch: The arrays that have a batch axis, if the program "pairs" exists, or else [].
        rows: The batch size of the program "exact": 1 if there is a batch axis, 0 if there is
            none, and None if that program does not exist.
    """

    structure: Json
    text: str
    places: list[int]
    shapes: list[Sequence[int]]
    types: list[list[str]]
    batch: BatchIndices
    rows: int | None


def infer_signature(model: CompactFunction) -> InputSignature:
    """Determine which inputs, besides the examples, the programs of `model` can accept."""
    examples = replace_batch_size(model.examples, [], 0)  # This only removes the shardings.
    flags = [i for i in get_flags(examples) if model.try_call(_is_flag_traceable, examples, i)]
    inputs = convert_flags(examples, flags)
    candidates = find_batch_candidates(inputs)
    batch = next((x for x in candidates if model.try_call(_is_batch_rowwise, inputs, x)), [])
    one_row = replace_batch_size(inputs, batch, 1)
    has_exact = not batch or bool(model.try_call(CompactFunction.trace_compact, one_row))
    graph, arrays = model.trace_dense(inputs), jax.tree.leaves(inputs)
    return {
        "structure": encode_structure(inputs.tree),
        "text": describe_inputs(inputs),
        "places": [i for i, x in enumerate(get_leaf_values(inputs.arrays)) if x is not None],
        "shapes": [x.shape for x in arrays],
        "types": [_find_accepted_types(model, inputs, graph, i) for i in range(len(arrays))],
        "batch": batch,
        "rows": int(bool(batch)) if has_exact else None,
    }


def _is_flag_traceable(model: CompactFunction, examples: Partition, index: int) -> bool:
    """Return whether the flag at `index` has the same effect as an array.

    A successful trace does not prove that: `flag is True` is False for every array.
    """
    examples, value = jax.tree.map(make_synthetic_array, examples), get_flags(examples)[index]
    if value == jnp.iinfo(jnp.result_type(int)).max:
        return False  # `value + 1` has no array representation.
    inputs = convert_flags(examples, [index])
    array_index = sum(x is not None for x in get_leaf_values(inputs.arrays)[:index])
    if _has_integer_arithmetic(model.trace_dense(inputs), array_index):
        return False
    for other in (False, True) if isinstance(value, bool) else (value, value + 1):
        inputs = Partition.from_tree(replace_leaves(examples.tree, {index: other}))
        variants = convert_flags(inputs, [index]), inputs
        try:
            outputs = [jax.jit(model.run)(model.params, x) for x in variants]
            jax.block_until_ready(outputs)
        except jax.errors.JaxRuntimeError:  # A callback of the model rejects these values.
            return False
        if describe_output_mismatch(outputs[0], outputs[1], model.params, equal_nan=True):
            return False
    return True


def _has_integer_arithmetic(graph: Graph, input_index: int) -> bool:
    """Return whether an input is used where int32 and Python differ, as in `2**n` or `n * n`.

    A scalar with a non-numeric type, such as a PRNG key from a seed, counts as an integer.
    """

    def is_integer_scalar(value: int) -> bool:
        dtype: Any = getattr(graph.types[value], "dtype", None)
        is_numeric = isinstance(dtype, np.dtype)
        return not graph.shapes[value] and (not is_numeric or dtype.kind in "ib")

    integers = {graph.inputs[input_index]}
    for op in graph.ops:
        if integers.isdisjoint(op.inputs) or (set(op.inputs) - integers) & graph.activations:
            continue
        scalars = list(filter(is_integer_scalar, op.outputs))
        if scalars and not op.info.matches_python_int:
            return True
        integers.update(scalars)
    return False


def _is_batch_rowwise(model: CompactFunction, inputs: Partition, batch: BatchIndices) -> bool:
    """Return whether the rows of the arrays `batch` are independent at every tested size."""
    pair = model.trace_compact(replace_batch_size(inputs, batch, PAIR_SIZE)).units.graph
    return all(
        is_rowwise(pair, model.trace_resized(inputs, batch, size), size)
        for size in sorted({*_BATCH_SIZES, get_batch_size(inputs, batch)} - {1, PAIR_SIZE})
    )


def _find_accepted_types(
    model: CompactFunction, inputs: Partition, graph: Graph, index: int
) -> list[str]:
    """Return the type name of input `index`, and those that the function converts to it."""
    arrays, tree = jax.tree.flatten(inputs)
    example, type_name = arrays[index], get_type_name(arrays[index])
    candidates = {str(example.dtype), f"~{example.dtype}"}
    if jnp.issubdtype(example.dtype, jnp.floating) and example.dtype.itemsize >= 4:
        default_int = str(jnp.result_type(int))
        candidates |= {*_SOURCE_INTEGERS, *_SOURCE_FLOATS, default_int, f"~{default_int}"}
    steps, constants = _summarize_graph(graph, example.dtype)

    def is_converted(candidate: str) -> bool:
        arrays[index] = parse_type_name(candidate, example.shape)
        other = model.try_call(CompactFunction.trace_dense, jax.tree.unflatten(tree, arrays))
        if other is None:
            return False
        new_steps, new_constants = _summarize_graph(other, example.dtype)
        return steps == new_steps and all(map(are_constants_equal, constants, new_constants))

    return [type_name, *filter(is_converted, sorted(candidates - {type_name}))]


def _summarize_graph(graph: Graph, dtype: object) -> tuple[list[object], list[Any]]:
    """Return the steps of `graph` and their constants, without conversions to `dtype`."""
    dtypes = [getattr(x, "dtype", None) for x in graph.types]
    origins: dict[int, object] = {value: value for value in graph.params + graph.inputs}
    steps: list[object] = []
    constants = []
    for op in graph.ops:
        sources = [origins.get(value) for value in op.inputs]
        constants += [graph.constants[v] for v in op.inputs if v in graph.constants]
        if op.name == "convert_element_type" and dtypes[op.outputs[0]] == dtype:
            origins[op.outputs[0]] = sources[0]
            continue
        # Only result dtypes count, since a product converts its operands. Those of a reshape
        # or transpose do not, because it commutes with the conversion.
        ignores_dtype = op.info.is_reshape or op.name == "transpose"
        results = [(graph.shapes[v], ignores_dtype or dtypes[v]) for v in op.outputs]
        steps.append((op.name, sources, results))
        origins |= {value: (len(steps), i) for i, value in enumerate(op.outputs)}
    return [*steps, [(origins.get(v), dtypes[v]) for v in graph.outputs]], constants


def get_example_types(
    signature: InputSignature, size: int | None = None
) -> list[jax.ShapeDtypeStruct]:
    """Return the example inputs as abstract arrays, optionally with another batch `size`."""
    types = list(map(parse_type_name, (x[0] for x in signature["types"]), signature["shapes"]))
    return types if size is None else replace_batch_size(types, signature["batch"], size)


def convert_traced_flags(signature: InputSignature, inputs: Partition) -> Partition:
    """Convert to arrays those flags of `inputs` that the programs take as arrays."""
    return convert_flags(inputs, get_flags(inputs).keys() & set(signature["places"]))


def cast_inputs(signature: InputSignature, inputs: Partition) -> Partition:
    """Convert the traced flags of `inputs`, and cast accepted types to those of the example."""
    arrays, structure = jax.tree.flatten(convert_traced_flags(signature, inputs))
    for index, (x, names) in enumerate(zip(arrays, signature["types"], strict=False)):
        if get_type_name(x) in names[1:]:
            arrays[index] = cast_to_type(x, names[0])
    return jax.tree.unflatten(structure, arrays)


def matches_signature(signature: InputSignature, inputs: Partition) -> bool:
    """Return whether one of the saved programs accepts `inputs`."""
    inputs, batch = convert_traced_flags(signature, inputs), signature["batch"]
    arrays = jax.tree.leaves(inputs)
    if encode_structure(inputs.tree) != signature["structure"] or not all(
        get_type_name(x) in names and x.ndim == len(shape)
        for x, names, shape in zip(arrays, signature["types"], signature["shapes"], strict=True)
    ):
        return False
    size = get_batch_size(inputs, batch)
    shapes = [x.shape for x in get_example_types(signature, size)]
    has_program = size == signature["rows"] or size >= PAIR_SIZE
    return has_program and [x.shape for x in arrays] == shapes


def make_program_inputs(signature: InputSignature, examples: Partition) -> dict[str, Partition]:
    """Return the abstract inputs that each program is traced on, by the program's name."""
    inputs, batch = convert_traced_flags(signature, examples), signature["batch"]
    sizes = {"exact": signature["rows"], "pairs": PAIR_SIZE if batch else None}
    return {k: replace_batch_size(inputs, batch, n) for k, n in sizes.items() if n is not None}
