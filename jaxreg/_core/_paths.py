"""Flattens a pytree into `Leaf` records, and looks up leaves by key path.

- The *keys* of a leaf are the dict keys, attribute names and sequence indices that lead to it,
  as strings. Its *path* is the keys joined by "/".
- The *parts* are the keys split at ".", "/" and ":", so that the flat checkpoint key
  "h.0.mlp.weight" and the equivalent nested dicts give the same parts.
- A *box* is a node that wraps one array as its `value`, such as `nnx.Param`. It adds no key.
- An *absent* leaf is a None or `optax.MaskedNode` that Equinox or Optax put in place of a
  filtered array. It counts as a leaf, so a filtered tree has the same leaf indices.
"""

import dataclasses
import fnmatch
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import GetAttrKey, PyTreeDef

from jaxreg._core._arrays import PyTree, is_float
from jaxreg._core._formatting import join_truncated
from jaxreg._core._jax_compat import is_traced

type Keys = tuple[str, ...]
type Shape = tuple[int, ...]
type _Ancestors = tuple[tuple[type, int], ...]


class TreeIndex:
    """The values of all leaves of one tree. Derived tables are built on first use.

    Attributes:
        values: Maps the keys of each leaf to its value.
    """

    def __init__(self) -> None:
        self.values: dict[Keys, object] = {}
        self._glob_results: dict[str, bool] = {}

    @functools.cached_property
    def paths(self) -> list[str]:
        return ["/".join(keys) for keys in self.values]

    @functools.cached_property
    def values_by_parts(self) -> dict[Keys, object]:
        return {_split_keys(keys): value for keys, value in self.values.items()}

    def has_match(self, glob: str) -> bool:
        """Return whether `glob` matches the path of any leaf."""
        if glob not in self._glob_results:
            self._glob_results[glob] = any(matches_glob(path, glob) for path in self.paths)
        return self._glob_results[glob]

    def get_shape(self, parts: Keys) -> Shape | None:
        """Return the shape of the float array at `parts`, or None if there is none."""
        value = self.values_by_parts.get(parts)
        return getattr(value, "shape", None) if is_float(value) else None


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    """One leaf of a pytree, with its location. Instances compare and hash by identity.

    Attributes:
        index: The position in `flatten_with_paths(tree)`.
        keys: The key path. It is empty if the whole tree is one array.
        value: The array, or any other leaf value.
        parent_type: The class of the container or module that holds the leaf or its box.
        box_type: The class of the box around the leaf, or None.
        tree: The index of all leaves of the same tree.
    """

    index: int
    keys: Keys
    value: Any
    parent_type: type | None
    box_type: type | None
    tree: TreeIndex = dataclasses.field(repr=False)

    @property
    def path(self) -> str:
        return "/".join(self.keys)

    @property
    def label(self) -> str:
        """The quoted path, for error messages."""
        return repr(self.path) if self.keys else "the bare array"

    def format_label(self, argument: str) -> str:
        """Return `label` prefixed by the name of the `argument` that holds the tree, if any."""
        if not argument:
            return self.label
        return f"{argument} at {self.label}" if self.keys else argument

    @property
    def shape(self) -> Shape:
        return getattr(self.value, "shape", ())

    @functools.cached_property
    def parts(self) -> Keys:
        return _split_keys(self.keys)

    @functools.cached_property
    def names(self) -> Keys:
        """The parts without the sequence indices."""
        return tuple(part for part in self.parts if not part.isdigit())

    @property
    def name(self) -> str:
        """The last name: "weight" for the path "h.0.mlp.weight"."""
        return self.names[-1] if self.names else ""

    @property
    def layer_name(self) -> str:
        """The name before `name`: "mlp" for the path "h.0.mlp.weight"."""
        return self.names[-2] if len(self.names) > 1 else ""

    @functools.cached_property
    def layer(self) -> Keys:
        """The parts before `name`: ("h", "0", "mlp") for the path "h.0.mlp.weight"."""
        name_indices = (i for i, part in enumerate(self.parts) if not part.isdigit())
        return self.parts[: max(name_indices, default=0)]

    def get_sibling_parts(self, name: str) -> Keys:
        """Return `parts` with the leaf's own name replaced by `name`."""
        return (*self.layer, name, *self.parts[len(self.layer) + 1 :])

    def get_sibling_shape(self, name: str) -> Shape | None:
        return self.tree.get_shape(self.get_sibling_parts(name))

    @property
    def is_float(self) -> bool:
        return is_float(self.value) and not self.is_module_setting

    @property
    def is_module_setting(self) -> bool:
        """Whether this is a Python number in a callable module, like `eqx.nn.Dropout.p`."""
        is_in_module = self.parent_type is not None and "__call__" in dir(self.parent_type)
        return type(self.value) in (int, float) and self.box_type is None and is_in_module


def _split_keys(keys: Keys) -> Keys:
    return tuple(part for part in re.split(r"[./:]", "/".join(keys)) if part)


def matches_glob(path: str, glob: str) -> bool:
    # The equality test lets a path that contains brackets match itself without escaping.
    return path == glob or fnmatch.fnmatchcase(path, glob)


def is_absent(x: object) -> bool:
    """Return whether `x` is the placeholder of a leaf that Equinox or Optax filtered out."""
    return x is None or isinstance(x, optax.MaskedNode)


def flatten_with_paths(tree: PyTree) -> list[Leaf]:
    """Return a `Leaf` for each leaf of `tree`, in flattening order, including absent ones."""
    pairs, treedef = jax.tree.flatten_with_path(tree, is_leaf=is_absent)
    leaves: list[Leaf] = []
    tree_index = TreeIndex()
    for (path, value), ancestors in zip(pairs, _iterate_ancestors(treedef), strict=True):
        box_type = None
        if path and path[-1] == GetAttrKey("value") and ancestors[-1][1] == 1:
            box_type, path, ancestors = ancestors[-1][0], path[:-1], ancestors[:-1]
        keys = tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
        parent_type = ancestors[-1][0] if ancestors else None
        tree_index.values[keys] = value
        leaves.append(Leaf(len(leaves), keys, value, parent_type, box_type, tree_index))
    return leaves


def _iterate_ancestors(treedef: PyTreeDef, ancestors: _Ancestors = ()) -> Iterator[_Ancestors]:
    """Yield, for each leaf, the (class, child count) of every node from the root down."""
    if (node := treedef.node_data()) is None:
        yield ancestors
        return
    children = treedef.children()
    for child in children:
        yield from _iterate_ancestors(child, (*ancestors, (node[0], len(children))))


def get_leaf_values(tree: PyTree) -> list[Any]:
    """Return the values of `flatten_with_paths(tree)`, without the cost of building paths."""
    return jax.tree.leaves(tree, is_leaf=is_absent)


def replace_leaves(tree: PyTree, replacements: Mapping[int, object]) -> PyTree:
    """Return a copy of `tree` with the `replacements`, which are keyed by leaf index."""
    values, treedef = jax.tree.flatten(tree, is_leaf=is_absent)
    return jax.tree.unflatten(treedef, [replacements.get(i, x) for i, x in enumerate(values)])


def describe_path_difference(first: PyTree, second: PyTree) -> str | None:
    """Return a message fragment naming a path that only one tree has, or None."""
    left, right = ({x.keys: x for x in flatten_with_paths(tree)} for tree in (first, second))
    unpaired = (x for keys, x in (left | right).items() if (keys in left) != (keys in right))
    return next((f"only one of them has {leaf.label}" for leaf in unpaired), None)


def find_non_finite_leaf(tree: PyTree) -> str | None:
    """Return the label of the first concrete leaf that contains NaN or inf, or None."""
    concrete = (x for x in flatten_with_paths(tree) if x.is_float and not is_traced(x.value))
    return next((x.label for x in concrete if not _is_finite(x.value)), None)


def _is_finite(array: jax.typing.ArrayLike) -> bool:
    # NumPy arrays are checked on the host, in the device's dtype, to avoid a compilation.
    if isinstance(array, np.ndarray):
        with np.errstate(over="ignore"):
            return bool(np.isfinite(array.astype(jnp.result_type(array), copy=False)).all())
    return bool(jnp.isfinite(array).all())


class PrefixTable:
    """Looks up each parameter's value in `tree`, which mirrors the parameters or a prefix.

    The lookup is by key path and ignores node types, so a boxed tree can describe an unboxed
    one, and a dict a FrozenDict. `name` identifies `tree` in error messages.
    """

    def __init__(self, name: str, tree: PyTree) -> None:
        self._name = name
        self._values = {leaf.keys: leaf.value for leaf in flatten_with_paths(tree)}

    def __getitem__(self, leaf: Leaf) -> PyTree:
        for length in range(len(leaf.keys), -1, -1):
            if leaf.keys[:length] in self._values:
                return self._values[leaf.keys[:length]]
        paths = join_truncated([repr("/".join(keys)) for keys in self._values], ", ")
        raise ValueError(
            f"{self._name} has no entry for {leaf.label}; its paths are {paths}. It must "
            "have the structure of the parameters, or of a prefix of them. "
            "A list counts as a tree: pass per-weight values as an array."
        )

    def get_required(self, leaf: Leaf) -> PyTree:
        """Return the value for `leaf`, and raise `ValueError` if it is absent."""
        if is_absent(value := self[leaf]):
            raise ValueError(f"{self._name} is None for the selected leaf {leaf.label}.")
        return value
