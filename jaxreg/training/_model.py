"""Converts the caller's `params` and `state` to the `Variables` of the loop, and back."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import numpy as np

from jaxreg._core import Partition, PyTree, StaticLeaves, flatten_with_paths
from jaxreg.selection import check_no_integer_weight, is_model_state
from jaxreg.training._master_weights import LeafDtypes, downcast_params, upcast_params
from jaxreg.training._nnx_module import ModuleGraph, is_nnx_module, seed_streams
from jaxreg.training._run_state import Variables
from jaxreg.transforms import get_slow_params

type InitFunction = Callable[[jax.Array], PyTree]
"""Maps a random key to initial parameters, or to an NNX module."""


@dataclasses.dataclass(frozen=True)
class ModelStructure:
    """All of the caller's model that is not in its `Variables`.

    Attributes:
        static_leaves: The leaves of the parameters that are not arrays.
        leaf_dtypes: The caller's dtypes of the 16-bit parameters, which have master weights.
        has_state: Whether the caller passed `state`.
        graph: The graph of an NNX module, or None for any other parameters.
    """

    static_leaves: StaticLeaves
    leaf_dtypes: LeafDtypes
    has_state: bool
    graph: ModuleGraph | None

    @classmethod
    def split_model(cls, params: PyTree, state: PyTree) -> tuple[Self, Variables]:
        """Validate the caller's model, and return its structure and its master weights."""
        has_state, graph = state is not None, None
        if is_nnx_module(params):
            if has_state:
                raise TypeError(
                    "params is an NNX module, which holds its own state. Omit state=, and "
                    "store those arrays in the module as nnx.Variable."
                )
            graph, params, state = ModuleGraph.split_module(params)
        params = get_slow_params(params)
        check_no_integer_weight(params)
        partition = Partition.from_tree(params, "params")
        for leaf in flatten_with_paths(partition.arrays):
            if leaf.value is not None and is_model_state(leaf):
                raise TypeError(
                    f"{leaf.label} is state, which must not be trained. Pass it as state=. For "
                    "NNX, pass one module as params, such as an nnx.Dict of several."
                )
            if hasattr(leaf.value, "dtype") and not leaf.is_float:
                raise TypeError(
                    f"params must be floats, but {leaf.label} is {leaf.value.dtype}. "
                    "Pass arrays that are not trained as state=."
                )
        master_params, leaf_dtypes = upcast_params(partition.arrays)
        structure = cls(partition.static_leaves, leaf_dtypes, has_state, graph)
        return structure, Variables(master_params, state)

    def export_model(self, model: Variables, key: jax.Array | None = None) -> Variables:
        """Convert `model` to the caller's form, for a step with `key` or for inference."""
        state = model.state if key is None else seed_streams(model.state, key)
        params = self.static_leaves.combine(downcast_params(model.params, self.leaf_dtypes))
        if self.graph is None:
            return Variables(params, state)
        return Variables(self.graph.build_module(params, state, key is not None), None)


def is_init_function(params: object) -> bool:
    """Return whether `params` is a plain function. A callable pytree is not."""
    return callable(params) and jax.tree_util.all_leaves([params]) and not is_nnx_module(params)


def call_init_function(
    init_fn: InitFunction, key: jax.Array, run_index: int = 0, fold_index: int = 0
) -> PyTree:
    """Return the initial parameters of one run, from a key that training does not use."""
    # Training folds its epoch into `key`, and epochs are below 2**31.
    for index in (2**32 - 1, run_index, fold_index):
        key = jax.random.fold_in(key, np.uint32(index))
    try:
        return init_fn(key)
    except Exception as error:
        error.add_note("params is a function, so it was called as params(key).")
        raise


def restructure_like(model: Variables, reference: Variables) -> Variables:
    """Give `model` the tree structure of `reference`. Raise if their arrays' types differ.

    The structures of two modules differ if they hold new closures, such as initializers.
    """
    new, old = (
        [(x.path, x.shape, getattr(x.value, "dtype", None)) for x in flatten_with_paths(tree)]
        for tree in (model, reference)
    )
    if new != old:
        path = min((x[0] for x in set(new) ^ set(old)), default="the order of the leaves")
        raise ValueError(
            f"params(key) must return the same shapes and dtypes for each key, but {path!r} "
            "differs between two keys."
        )
    return jax.tree.unflatten(jax.tree.structure(reference), jax.tree.leaves(model))
