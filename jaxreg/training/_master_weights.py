"""Trains 16-bit parameters through float32 copies, the *master weights*.

An update under 2⁻⁸ of a bfloat16 weight is lost to rounding, and so is Adam's decay of 0.999.
The optimizer therefore sees only float32, and the loss function only the caller's dtypes.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import PyTree, flatten_with_paths, is_absent, is_low_precision, replace_leaves
from jaxreg.transforms import OptimizerAdapter, round_to_dtype

type LeafDtypes = tuple[tuple[int, np.dtype], ...]
"""The index in `jax.tree.leaves` and the dtype of each parameter of fewer than 32 bits."""


def upcast_params(params: PyTree) -> tuple[PyTree, LeafDtypes]:
    """Return the master weights of `params`, and the dtypes for `downcast_params`."""
    leaves, structure = jax.tree.flatten(params)
    dtypes = tuple((index, x.dtype) for index, x in enumerate(leaves) if is_low_precision(x))
    for index, _ in dtypes:
        leaves[index] = leaves[index].astype(np.float32)
    return jax.tree.unflatten(structure, leaves), dtypes


def downcast_params(master_params: PyTree, dtypes: LeafDtypes) -> PyTree:
    """Round `master_params` to the caller's `dtypes`."""
    leaves, structure = jax.tree.flatten(master_params)
    for index, dtype in dtypes:
        leaves[index] = round_to_dtype(leaves[index], dtype).astype(dtype)
    return jax.tree.unflatten(structure, leaves)


def downcast_opt_state(
    optimizer: OptimizerAdapter, opt_state: PyTree, master_params: PyTree, dtypes: LeafDtypes
) -> PyTree:
    """Convert `opt_state` to the structure and dtypes that the caller's own `init` gives."""
    if not dtypes:
        return opt_state
    template = optimizer.init(downcast_params(master_params, dtypes))
    values, weights = get_arrays_by_path(opt_state), get_arrays_by_path(master_params)
    converted = {}
    for leaf in flatten_with_paths(template):
        weight_path = _get_weight_path(leaf.path)
        value = values.get(leaf.path, None if weight_path is None else weights.get(weight_path))
        if value is not None and not is_absent(leaf.value):
            converted[leaf.index] = value.astype(jnp.result_type(leaf.value))
    return replace_leaves(template, converted)


def restore_master_weights(
    params: PyTree, dtypes: LeafDtypes, stored: Mapping[str, jax.Array]
) -> PyTree:
    """Replace the rounded weights in `params` by the float32 copies in an optimizer's state.

    `stored` holds that state's arrays by path. A copy is used where it rounds to the weight.
    """
    copies = {(_get_weight_path(path), x.shape): x for path, x in stored.items()}
    leaves, structure = jax.tree.flatten(params)
    paths = list(get_arrays_by_path(params))
    for index, dtype in dtypes:
        weight: jax.Array = leaves[index]
        copy = copies.get((paths[index], weight.shape), weight)
        leaves[index] = jnp.where(round_to_dtype(copy, dtype) == weight, copy, weight)
    return jax.tree.unflatten(structure, leaves)


def get_arrays_by_path(tree: PyTree) -> dict[str, jax.Array]:
    return {x.path: x.value for x in flatten_with_paths(tree) if not is_absent(x.value)}


def _get_weight_path(state_path: str) -> str | None:
    """Return the path of the weight whose float32 copy is at `state_path`, if there is one.

    jaxreg's transformations keep such copies in their state's field `wide`.
    """
    _, separator, path = f"/{state_path}/".partition("/wide/")
    return path.removesuffix("/") if separator else None
