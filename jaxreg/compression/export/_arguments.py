"""Checks, converts and describes the arguments of a compact model's `apply(params, *inputs)`.

A *flag* is an input that is a Python `bool` or `int`. It is static in a trace, unless
`convert_flags` turns it into an array. Its index is its position among the input leaves.

A saved model describes its arguments in JSON, by their tree structure and their type names. A
*type name* is the name of a dtype, prefixed with "~" if the type is weak, as that of a Python
number is.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import (
    Partition,
    PyTree,
    Shape,
    flatten_with_paths,
    get_abstract_array,
    has_only_arrays,
    is_float,
    is_key,
    replace_leaves,
)
from jaxreg.graph import ApplyFn, partition_inputs

type Json = Any

_PRNG_IMPLS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}


def make_jitted_apply(run: Callable[[Partition, Partition], PyTree]) -> ApplyFn:
    """Compile `run` as `apply(params, *inputs)`, so that its checks run only during tracing."""

    @jax.jit
    def compact_model(*trees: PyTree) -> PyTree:  # This name appears in profiles.
        return run(*(x if isinstance(x, Partition) else Partition.from_tree(x) for x in trees))

    def apply(params: PyTree, *inputs: PyTree) -> PyTree:
        if has_only_arrays((params, inputs)):
            return compact_model(params, inputs)
        return compact_model(Partition.from_tree(params), partition_inputs(inputs))

    return apply


def get_array_paths(tree: Partition) -> list[str]:
    return [leaf.path for leaf in flatten_with_paths(tree.arrays) if leaf.value is not None]


def find_first_mismatch(expected: list[str], actual: list[str]) -> tuple[str, str]:
    return next(pair for pair in zip(expected, actual, strict=True) if pair[0] != pair[1])


def check_param_shapes(
    paths: list[str], shapes: list[Shape], params: Sequence[jax.Array]
) -> None:
    if len(params) != len(shapes):
        raise ValueError(f"The compact model has {len(shapes)} arrays, got {len(params)}.")
    for path, shape, x in zip(paths, shapes, params, strict=True):
        if x.shape != shape:
            raise ValueError(f"In the compact model {path!r} has shape {shape}, got {x.shape}.")


def get_flags(inputs: Partition) -> dict[int, int]:
    """Return the value of each flag in `inputs`, by index."""
    return {index: x for index, x in inputs.static_leaves.items if type(x) in (int, bool)}


def convert_flags(inputs: Partition, indices: Iterable[int]) -> Partition:
    """Return `inputs` with the flags at `indices` as arrays, which a trace treats as inputs."""
    static = dict(inputs.static_leaves.items)
    arrays = replace_leaves(inputs.arrays, {i: jnp.asarray(static.pop(i)) for i in indices})
    return Partition(arrays, type(inputs.static_leaves)(tuple(static.items())))


def describe_inputs(inputs: Partition) -> str:
    """Format the types and flags of `inputs`, as in `float32[2,3], True`."""
    return ", ".join(
        f"{x.dtype}[{','.join(map(str, x.shape))}]" if hasattr(x, "dtype") else repr(x)
        for x in jax.tree.leaves(inputs.tree)
    )


def encode_structure(tree: PyTree) -> Json:
    """Encode `tree` with "array" for each array. Other nodes become text under "other"."""
    if tree is None or type(tree) in (bool, int, str):
        return {"value": tree}
    if isinstance(tree, Mapping) and all(type(key) in (int, str) for key in tree):
        return {"dict": [[key, encode_structure(tree[key])] for key in sorted(tree, key=str)]}
    if type(tree) in (list, tuple):
        return {type(tree).__name__: list(map(encode_structure, tree))}
    leaves = flatten_with_paths(tree)
    if len(leaves) == 1 and not leaves[0].keys and hasattr(leaves[0].value, "dtype"):
        return "array"  # It may have a wrapper such as nnx.Param.
    static = Partition.from_tree([_replace_abstract_arrays(tree)]).static_leaves.items
    return {"other": f"{jax.tree.structure(tree)} {static}"}


def _replace_abstract_arrays(tree: PyTree) -> PyTree:
    """Replace each abstract array with a placeholder that `Partition` treats as an array."""
    return jax.tree.map(
        lambda x: np.zeros(()) if isinstance(x, jax.ShapeDtypeStruct) else x, tree
    )


def restore_tree(
    structure: Json, like: PyTree, arrays: Sequence[object], argument_name: str
) -> Partition:
    """Arrange `arrays` like the tree `like`, or as the encoded `structure` if that is None."""

    def decode_node(node: Json) -> PyTree:
        match node:
            case "array":
                return np.zeros(())
            case {"value": value}:
                return value
            case {"dict": items}:
                return {key: decode_node(child) for key, child in items}
            case {"list": children}:
                return list(map(decode_node, children))
            case {"tuple": children}:
                return tuple(map(decode_node, children))
        raise ValueError(
            "The model was saved with classes or functions among its arguments. Pass "
            f"{argument_name}=, with the original structure and any values."
        )

    like = decode_node(structure) if like is None else _replace_abstract_arrays(like)
    leaves, treedef = jax.tree.flatten(Partition.from_tree(like))
    if len(leaves) != len(arrays):
        raise ValueError(
            f"{argument_name}= must have the original structure, with {len(arrays)} arrays, "
            f"got {len(leaves)}."
        )
    return jax.tree.unflatten(treedef, arrays)


def get_type_name(x: jax.Array | jax.ShapeDtypeStruct) -> str:
    return "~" * get_abstract_array(x).weak_type + str(x.dtype)


def parse_type_name(type_name: str, shape: Sequence[int]) -> jax.ShapeDtypeStruct:
    """Return the abstract array with `type_name` and `shape`."""
    name = type_name.removeprefix("~")
    if name in _PRNG_IMPLS:
        dtype = jax.eval_shape(lambda: jax.random.key(0, impl=_PRNG_IMPLS[name])).dtype
    elif (dtype := jnp.dtype(name)) != jax.dtypes.canonicalize_dtype(dtype):
        raise ValueError(f"The model was saved with {name} arrays. Set jax_enable_x64.")
    return jax.ShapeDtypeStruct(tuple(shape), dtype, weak_type=name != type_name)


def cast_to_type(x: Any, type_name: str) -> jax.Array:
    """Return `x` as a device array of `type_name`. A PRNG key may be given as its key data."""
    target = parse_type_name(type_name, ())
    if is_key(target):
        return x if is_key(x) else jax.random.wrap_key_data(x, dtype=target.dtype)
    if target.weak_type and isinstance(x, np.ndarray):
        # A weak type can only be created from a Python number.
        value = x.flat[0] if x.size else x.dtype.type()
        return jnp.full(x.shape, value.item()) if np.all(x == value) else jnp.asarray(x)
    return jnp.asarray(x, target.dtype)


def make_synthetic_array(x: jax.ShapeDtypeStruct) -> jax.Array:
    """Return an array of the type `x` with values that are valid for most models.

    Saved models store their outputs on these values, so the values must never change.
    """
    if is_key(x):
        key_data = jax.eval_shape(jax.random.key_data, x)
        return cast_to_type(np.zeros(key_data.shape, key_data.dtype), get_type_name(x))
    counts = np.arange(1, np.prod(x.shape, dtype=int) + 1).reshape(x.shape)
    values = 0.1 + counts * 0.618 % 1 if is_float(x) else counts % 2
    return cast_to_type(np.asarray(values, x.dtype), get_type_name(x))
