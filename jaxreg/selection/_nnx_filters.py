"""Evaluates Flax NNX filters, such as `nnx.Param` or `nnx.Not(...)`, on a pytree.

An NNX filter is a predicate of a path and a `Variable`. Flax is an optional dependency, so it
is imported only after a filter has been recognized.
"""

import sys
from typing import Any

import jax

from jaxreg._core import PyTree, get_leaf_values, is_absent


def is_nnx_filter(where: object) -> bool:
    """Return whether `where` is a `Variable` subclass or one of NNX's predicate objects."""
    # No filter can exist unless the user has imported flax.nnx.
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return False
    if isinstance(where, type):
        return issubclass(where, nnx.Variable)
    return any(base.__module__ == nnx.filterlib.__name__ for base in type(where).__mro__)


def match_nnx_filter(nnx_filter: Any, params: PyTree) -> set[int]:
    """Return the indices of the leaves of `params` that `nnx_filter` selects."""
    from flax import nnx

    predicate = nnx.filterlib.to_predicate(nnx_filter)
    nodes = jax.tree.leaves_with_path(
        params, is_leaf=lambda node: isinstance(node, nnx.Variable) or is_absent(node)
    )
    has_variables = any(isinstance(node, nnx.Variable) for _, node in nodes)
    if not (has_variables or _is_path_filter(predicate)):
        name = getattr(nnx_filter, "__name__", repr(nnx_filter))
        raise ValueError(
            f"The NNX filter {name} tests Variables, but the parameters are plain arrays, as "
            "they are inside nnx.Optimizer.update. Evaluate the filter on the model's state "
            "instead: where=jaxreg.mask(nnx.state(model), the_filter)."
        )
    flags = []
    for path, node in nodes:
        flags += [predicate(tuple(map(_get_raw_key, path)), node)] * len(get_leaf_values(node))
    return {index for index, is_selected in enumerate(flags) if is_selected}


def _is_path_filter(predicate: object) -> bool:
    """Return whether `predicate` reads only the path, and therefore works on plain arrays."""
    from flax.nnx import filterlib

    match predicate:
        case filterlib.Any() | filterlib.All():
            return all(map(_is_path_filter, predicate.predicates))
        case filterlib.Not():
            return _is_path_filter(predicate.predicate)
    constant_filters = (filterlib.Everything, filterlib.Nothing)
    return isinstance(predicate, (filterlib.PathContains, filterlib.PathIn, *constant_filters))


def _get_raw_key(key: Any) -> str | int:
    """Convert an entry of a JAX key path to the entry of an NNX path."""
    match key:
        case jax.tree_util.GetAttrKey():
            return key.name
        case jax.tree_util.SequenceKey():
            return key.idx
    return key.key
