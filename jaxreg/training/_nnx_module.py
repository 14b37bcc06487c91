"""Trains a Flax NNX module: its `Param`s are the parameters, and its other variables the state.

Flax is optional. It has been imported if the user passes a module.
"""

import dataclasses
import functools
import sys
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import PyTree

# Separates the seed of the streams from the keys that `loss_fn` splits from its own.
_STREAM_SALT = np.uint32(0x6E6E7872)


def is_nnx_module(x: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(x, nnx.Module)


def seed_streams(state: PyTree, key: jax.Array) -> PyTree:
    """Return `state` with `key` folded into each NNX random stream that it contains."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return state

    def is_stream_key(x: object) -> bool:
        return isinstance(x, nnx.RngKey)

    def seed_stream(variable: Any) -> Any:
        if not is_stream_key(variable):
            return variable
        seed = jax.random.bits(jax.random.fold_in(key, _STREAM_SALT), dtype=jnp.uint32)
        # The layers of a scanned stack have an array of keys.
        fold_in = jax.vmap(jax.random.fold_in, (0, None))
        return jax.tree.map(lambda x: fold_in(x.ravel(), seed).reshape(x.shape), variable)

    return jax.tree.map(seed_stream, state, is_leaf=is_stream_key)


@dataclasses.dataclass(frozen=True)
class ModuleGraph:
    """The static structure of a module, which retains the variables that its layers share."""

    graphdef: Any

    @classmethod
    def split_module(cls, module: Any) -> tuple[Self, PyTree, PyTree]:
        """Return the graph, the parameters and the state of a copy of `module`."""
        from flax import nnx

        graphdef, *states = nnx.split(module, nnx.Param, ..., graph=True)
        # Rebuilding the variables detaches them from the caller's module.
        params, state = jax.tree.map(lambda x: x, states)
        if not jax.tree.leaves(params):
            raise ValueError(
                f"params is a {type(module).__name__} without any nnx.Param, so nothing would "
                "be trained. Wrap its weights in nnx.Param."
            )
        return cls(graphdef), params, state

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.graphdef)

    def __hash__(self) -> int:
        return self._hash

    def build_module(self, params: PyTree, state: PyTree, is_training: bool) -> Any:
        """Return a new module, in training or in inference mode."""
        from flax import nnx

        module = nnx.merge(self.graphdef, params, state, copy=True)
        # A user's layer may implement either of NNX's two ways to switch modes.
        mode = dict.fromkeys(("deterministic", "use_running_average"), not is_training)
        module = nnx.view(module, raise_if_not_found=False, graph=True, **mode)
        module.train() if is_training else module.eval()
        return module

    def read_state(self, module: Any, state: PyTree) -> PyTree:
        """Return `state` with the values that its variables now have in `module`.

        Random streams are seeded anew for each step, and intermediates accumulate, so both keep
        their old values.
        """
        from flax import nnx

        current = dict(nnx.to_flat_state(nnx.state(module, graph=True)))

        def read_variable(path: tuple[Any, ...], old: PyTree) -> PyTree:
            if isinstance(old, (nnx.RngState, nnx.Intermediate)) or path not in current:
                return old
            leaves, structure = jax.tree.flatten(old)
            pairs = zip(jax.tree.leaves(current[path]), leaves, strict=True)
            return jax.tree.unflatten(
                structure, [jnp.asarray(new, x.dtype) for new, x in pairs]
            )

        return nnx.map_state(read_variable, state)
