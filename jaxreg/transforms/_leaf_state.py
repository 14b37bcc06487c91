"""Per-weight arrays in an optimizer's state, including float32 master weights.

A *leaf state* is a tree with the structure of the parameters. It has an array at the leaves
that need one, and `optax.MaskedNode()` at the others.

The leaf state `wide` holds the *master weights*: a float32 copy of each bfloat16 or float16
weight, in which small steps do not round away. The weight is the rounded copy. Storing the
rounding error instead would make each of the two arrays depend on the other's old value, so
that XLA could update neither in place.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from jaxreg._core import (
    Leaf,
    PyTree,
    flatten_with_paths,
    get_compute_dtype,
    get_leaf_values,
    is_absent,
    is_low_precision,
    promote_dtypes,
    replace_leaves,
    upcast_to_float32,
)
from jaxreg.penalties import Arrays


def build_leaf_state(params: PyTree, arrays: Arrays) -> PyTree:
    """Return a leaf state for `params` with `arrays` at their leaf indices."""
    # A full tree of placeholders would be traversed on every call of the user's step.
    if not arrays and jax.tree.leaves(params):
        return optax.MaskedNode()
    return replace_leaves(jax.tree.map(lambda _: optax.MaskedNode(), params), arrays)


def init_leaf_state(params: PyTree, leaves: Iterable[Leaf]) -> PyTree:
    """Return a leaf state for `params` with zeros of at least float32 at `leaves`."""
    zeros = {x.index: jnp.zeros_like(x.value, get_compute_dtype(x.value)) for x in leaves}
    return build_leaf_state(params, zeros)


class LeafState:
    """Reads and replaces the entries of the leaf state `tree` for the parameter `leaves`.

    Entries are matched by path, since NNX wraps them in variables in `init` only.
    """

    def __init__(self, tree: PyTree, leaves: Iterable[Leaf]) -> None:
        self._tree = tree
        entries = {x.keys: x for x in flatten_with_paths(tree) if not is_absent(x.value)}
        self._entries = {}
        for leaf in leaves:
            if leaf.keys not in entries or entries[leaf.keys].shape != leaf.shape:
                raise ValueError(
                    f"The optimizer state has no entry of shape {leaf.shape} for "
                    f"{leaf.label}. It was initialized for other parameters, dtypes or "
                    "another selection: call init with the params that you pass to update."
                )
            self._entries[leaf.index] = entries[leaf.keys]

    def read(self) -> dict[int, jax.Array]:
        """Return the stored arrays by the index of their parameter leaf."""
        return {index: entry.value for index, entry in self._entries.items()}

    def replace_arrays(self, arrays: Arrays) -> PyTree:
        """Return the tree with `arrays`, keyed as in `read`, instead of the stored ones."""
        replacements = {self._entries[i].index: x for i, x in arrays.items()}
        return replace_leaves(self._tree, replacements)


def select_low_precision(leaves: Iterable[Leaf]) -> list[Leaf]:
    return [leaf for leaf in leaves if is_low_precision(leaf.value)]


def init_master_weights(params: PyTree, leaves: Iterable[Leaf]) -> PyTree:
    """Return the initial `wide` field: float32 zeros at the low-precision `leaves`."""
    return init_leaf_state(params, select_low_precision(leaves))


def round_to_dtype(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Round `x` to the precision of `dtype`, but keep its own dtype."""
    # XLA may elide a plain cast to `dtype` and back.
    reduced = jax.lax.reduce_precision(x, 8, jnp.finfo(dtype).nmant)
    return reduced.astype(dtype).astype(x.dtype)


class FullPrecisionWeights:
    """The values of `leaves` in at least float32, read from the state field `wide`.

    Attributes:
        arrays: Those values, by leaf index.
    """

    def __init__(self, leaves: Iterable[Leaf], wide: PyTree) -> None:
        self._leaves = {leaf.index: leaf for leaf in leaves}
        self._masters = LeafState(wide, select_low_precision(self._leaves.values()))
        self.arrays = {i: upcast_to_float32(leaf.value) for i, leaf in self._leaves.items()}
        for i, master in self._masters.read().items():
            # The copy is stale on the first step, after a skipped step or an outside change.
            weight, dtype = self.arrays[i], self._leaves[i].value.dtype
            self.arrays[i] = jnp.where(round_to_dtype(master, dtype) == weight, master, weight)

    def apply_steps(self, steps: Arrays, incoming: PyTree) -> tuple[Arrays, PyTree]:
        """Add `steps` to `arrays`. Return the updates of the real weights, and the new `wide`.

        Each update has the common dtype of its weight and its leaf of the `incoming` updates.
        """
        incoming_values = get_leaf_values(incoming)
        updates, masters = {}, {}
        for i, step in steps.items():
            weight = self._leaves[i].value
            if is_low_precision(weight):
                masters[i] = self.arrays[i] + step
                step = round_to_dtype(masters[i], weight.dtype) - upcast_to_float32(weight)
            # An update of lower precision than its weight could not cancel it exactly.
            updates[i] = step.astype(promote_dtypes(incoming_values[i], weight))
        return updates, self._masters.replace_arrays(masters)


def compute_step_to_target(target: jax.Array, w: jax.Array, update: jax.Array) -> jax.Array:
    """Return `target − w`, but exactly `update` where `w + update` already equals `target`."""
    return jnp.where(target == w + update, update, target - w)
