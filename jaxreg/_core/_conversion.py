"""Converts a user's arrays and pytrees into valid `jax.jit` arguments.

A tree may contain lists of numbers, tables, functions and strings. Array-like leaves are
converted to numeric arrays. The other leaves are *static*: `Partition` keeps them in the pytree
structure, as `equinox.partition` does, and `filter_arrays` drops them.

The `name` parameter of each function is the user's argument name, for error messages.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxreg._core._arrays import PyTree, is_float
from jaxreg._core._paths import Leaf, flatten_with_paths, get_leaf_values, replace_leaves
from jaxreg._core._pytree_dataclass import STATIC
from jaxreg._core._tables import Table, describe_column

_ARRAY_TYPES = jax.Array, np.ndarray


def as_array(name: str, x: object) -> jax.Array:
    """Convert `x` to a JAX array. Unlike `jnp.asarray`, this is free for a JAX array."""
    if isinstance(x, jax.Array):
        return x
    if not isinstance(x, dict) and any(isinstance(a, jax.Array) for a in jax.tree.leaves(x)):
        return jnp.asarray(x)
    array = as_host_array(name, x)
    check_integers_fit(name, array)
    return jnp.asarray(array)


def as_rectangular_array(name: str, values: Table) -> np.ndarray:
    """Convert `values` to a NumPy array of any dtype, and raise if its rows are ragged."""
    try:
        return np.asarray(values)
    except np.exceptions.DTypePromotionError:  # PyArrow, for dates beside numbers.
        return np.stack([np.array(x.to_pylist(), object) for x in values.columns], 1)
    except ValueError as error:
        raise ValueError(f"{name} has rows of unequal length.") from error


def as_host_array(name: str, values: object) -> np.ndarray:
    """Convert `values` to a numeric NumPy array, keeping its precision."""
    if hasattr(values, "toarray"):
        raise TypeError(f"{name} is a sparse matrix. Convert it with .toarray().")
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked entries. Fill them or drop their rows.")
    array = as_rectangular_array(name, values)
    if array.dtype.kind not in "OSUTMm":  # Objects, text and dates.
        return array
    if not array.ndim or array.dtype.kind in "Mm":
        got = f"dtype {array.dtype}" if array.ndim else type(values).__name__
        raise TypeError(f"{name} must be a numeric array, got {got}.")

    # A data frame with mixed column dtypes converts to dtype object.
    numbers = np.empty(array.shape)
    for index in range(array.shape[1] if array.ndim == 2 else 1):
        selection = np.s_[:, index] if array.ndim == 2 else ...
        try:
            # NumPy would parse a code such as "01" as a number.
            if contains_text(column := array[selection]):
                texts = (x for x in column.ravel().tolist() if isinstance(x, (str, bytes)))
                raise ValueError(f"such as {next(texts, '')!r}")
            numbers[selection] = column
        except (TypeError, ValueError) as error:
            is_column = array.ndim == 2 or getattr(values, "name", None) is not None
            location = describe_column(values, index) if is_column else ""
            raise ValueError(
                f"{name} must be numeric, but has text, a date or a missing value{location} "
                f"({error}). pandas.get_dummies turns categories into numbers, and "
                "pandas.to_numeric reads numbers from text."
            ) from None
    return numbers


def contains_text(array: np.ndarray) -> bool:
    if array.dtype != object:
        return array.dtype.kind in "SUT"
    return any(issubclass(kind, (str, bytes)) for kind in set(map(type, array.flat)))


def do_integers_fit(x: object) -> bool:
    """Return False if `x` has integers that JAX would wrap without `jax_enable_x64`."""
    if not isinstance(x, np.ndarray) or x.dtype.kind not in "iu":
        return True
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    return dtype == x.dtype or not np.count_nonzero(x.astype(dtype) != x)


def check_integers_fit(name: str, x: Any) -> None:
    if not do_integers_fit(x):
        raise ValueError(
            f"{name} has integers from {x.min()} to {x.max()}, which do not fit "
            f"{jnp.result_type(x)}. Rescale them, or set jax_enable_x64."
        )


def encode_labels(name: str, labels: object) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct `labels`, and each row's index into them."""
    try:
        distinct, ids = np.unique(np.asarray(labels), return_inverse=True)
        if np.all(distinct == distinct):
            return distinct, ids
    except TypeError:  # Text beside None, NaN or pandas' NA cannot be sorted.
        pass
    raise ValueError(f"{name} has a missing label, or labels of several types.")


@dataclasses.dataclass(frozen=True)
class StaticLeaves:
    """The non-array leaves of a tree, as hashable (leaf index, value) `items`."""

    items: tuple[tuple[int, Any], ...]

    def combine(self, arrays: PyTree) -> PyTree:
        """Return the original tree, given the `arrays` that were split from it."""
        return replace_leaves(arrays, dict(self.items))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Partition:
    """A tree split into `arrays`, which has None at the other leaves, and `static_leaves`."""

    arrays: PyTree
    static_leaves: StaticLeaves = dataclasses.field(metadata=STATIC)

    @classmethod
    def from_tree(cls, tree: PyTree, name: str = "") -> Self:
        """Split `tree` into its array-like leaves, as arrays, and its other leaves."""
        if has_only_arrays(tree):
            return cls(tree, StaticLeaves(()))
        arrays = filter_arrays(tree, name)
        is_array = [is_float(x) or isinstance(x, _ARRAY_TYPES) for x in get_leaf_values(arrays)]
        static = {i: x for i, x in enumerate(get_leaf_values(tree)) if not is_array[i]}
        arrays = replace_leaves(arrays, dict.fromkeys(static))
        return cls(arrays, StaticLeaves(tuple(static.items())))

    @property
    def tree(self) -> PyTree:
        """The arrays recombined with the static leaves."""
        return self.static_leaves.combine(self.arrays)


def has_only_arrays(tree: PyTree) -> bool:
    # Tests one leaf per type: isinstance(x, jax.Array) is slow enough to show in small calls.
    samples = {type(x): x for x in jax.tree.leaves(tree)}.values()
    return all(isinstance(x, _ARRAY_TYPES) for x in samples)


def filter_arrays(tree: PyTree, name: str = "") -> PyTree:
    """Return `tree` with None in place of functions, strings and module settings.

    Array-like leaves become NumPy arrays.
    """
    if has_only_arrays(tree):
        return tree
    leaves = flatten_with_paths(tree)
    return replace_leaves(tree, {x.index: _as_array_or_none(x, name) for x in leaves})


def _as_array_or_none(leaf: Leaf, name: str) -> object:
    value = leaf.value
    if value is None or isinstance(value, (jax.Array, jax.ShapeDtypeStruct, optax.MaskedNode)):
        return value
    is_number = isinstance(value, (int, float, complex))
    # A string or function is valid inside a tree. As the whole tree, as_host_array rejects it.
    if hasattr(value, "__array__") or not (leaf.keys or is_number):
        return as_host_array(leaf.format_label(name), value)
    return value if is_number and not leaf.is_module_setting else None


def convert_host_arrays(tree: PyTree, name: str) -> PyTree:
    """Return `tree` with each host array or data frame as a numeric NumPy array.

    Raises `ValueError`, naming the argument `name`, if an integer would overflow on the device.
    """

    def is_on_host(x: object) -> bool:
        return hasattr(x, "__array__") and not isinstance(x, jax.Array)

    def needs_conversion(x: object) -> bool:
        return is_on_host(x) and not (type(x) is np.ndarray and x.dtype.kind in "fb")

    if not any(map(needs_conversion, jax.tree.leaves(tree))):
        return tree
    arrays = {}
    for leaf in flatten_with_paths(tree):
        if is_on_host(leaf.value):
            arrays[leaf.index] = as_host_array(leaf.format_label(name), leaf.value)
            check_integers_fit(leaf.format_label(name), arrays[leaf.index])
    return replace_leaves(tree, arrays)


def convert_lists_to_arrays(tree: PyTree, *, keep_tuples: bool = False) -> PyTree:
    """Return `tree` with each (nested) list of scalars as one NumPy array.

    Tuples and ranges are converted too, unless `keep_tuples` is set.
    """
    sequence_types = list if keep_tuples else (list, tuple, range)

    def has_only_scalars(x: object) -> bool:
        if isinstance(x, (list, tuple, range)):
            return all(map(has_only_scalars, x))
        return np.isscalar(x)

    def is_list(x: object) -> bool:
        return isinstance(x, sequence_types) and has_only_scalars(x)

    return jax.tree.map(lambda x: np.asarray(x) if is_list(x) else x, tree, is_leaf=is_list)
