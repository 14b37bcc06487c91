"""Adapts sharded arrays and operations to smaller shapes, or to a single device."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxreg._core import PyTree, Shape
from jaxreg.graph._graph import Op
from jaxreg.graph._rules import OpParams

_SHARDING_PARAMS = ("sharding", "out_sharding", "dst_sharding")


def shard_like(x: np.ndarray, original: jax.Array) -> jax.Array:
    """Put `x` on the devices of `original`, with its sharding on each axis that divides."""
    if not original.committed:
        return jnp.asarray(x)
    sharding = _fit_sharding(original.sharding, x.shape)
    return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)


def unshard_array(x: jax.Array) -> jax.Array:
    """Replicate `x` if it has an explicit sharding, which a single-device program rejects."""
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def has_explicit_mesh(aval: object) -> bool:
    """Return whether the type `aval` names an Explicit mesh of several devices."""
    sharding = getattr(aval, "sharding", None)
    return sharding is not None and bool(sharding.mesh.explicit_axes) and sharding.mesh.size > 1


def match_sharding(x: jax.Array, target: jax.ShapeDtypeStruct) -> jax.Array:
    """Give `x` the explicit sharding of the type `target`, unless `x` is on no mesh."""
    sharding, spec = jax.typeof(x).sharding, target.sharding.spec
    is_matched = sharding.mesh.empty or sharding.spec == spec
    return x if is_matched else jax.reshard(x, sharding.update(spec=spec))


def _fit_sharding[S](sharding: S, shape: Shape) -> S | NamedSharding:
    """Replicate each axis of `shape` whose size the mesh axes in `sharding` do not divide."""
    if not isinstance(sharding, NamedSharding):
        return sharding

    def count_shards(names: PyTree) -> int:
        return math.prod(sharding.mesh.shape.get(name, 1) for name in jax.tree.leaves(names))

    axes = zip(sharding.spec, shape, strict=False)
    return sharding.update(spec=jax.P(*(None if n % count_shards(x) else x for x, n in axes)))


def fit_sharding_params(op: Op, result_shape: Shape) -> OpParams:
    """Return the sharding parameters of `op`, adapted to a smaller `result_shape`."""
    names = filter(op.params.__contains__, _SHARDING_PARAMS)
    return {name: _fit_sharding(op.params[name], result_shape) for name in names}


def apply_unsharded(op: Op, *operands: jax.Array, **overrides: object) -> list[jax.Array]:
    """Return `op(*operands, **overrides)`, ignoring any sharding that `op` requests."""
    if op.info.is_placement:
        return list(operands)
    return op(*operands, **overrides | {k: None for k in _SHARDING_PARAMS if k in op.params})
