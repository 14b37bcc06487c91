"""Support for arguments that are sharded over Explicit mesh axes.

The solver indexes and contracts along every axis of X, and under Explicit axes each such
operation would need an output sharding. `use_auto_axes` runs it with Auto axes instead.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from jaxreg._core import PyTree, is_traced

_get_zero = jax.jit(lambda: 0)


def is_eager_call(arguments: PyTree) -> bool:
    """Return whether no leaf of `arguments` is traced and no `jit` trace is active."""
    # Under `jit`, even a result computed from constants is traced.
    return not any(map(is_traced, [*jax.tree.leaves(arguments), _get_zero()]))


def use_auto_axes[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` treat the Explicit axes of its arguments' or the current mesh as Auto."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        leaves, treedef = jax.tree.flatten((args, kwargs), _is_opaque_iterable)
        if not _find_mesh(leaves).explicit_axes:
            return function(*args, **kwargs)
        if is_eager_call([x for x in leaves if isinstance(x, jax.Array)]):
            with jax.set_mesh(None):
                args, kwargs = jax.tree.unflatten(treedef, map(_move_to_auto_mesh, leaves))
                return jax.tree.map(_uncommit_array, function(*args, **kwargs))

        # Concrete arguments must stay concrete: class labels set the output shape.
        leaves = [np.asarray(x) if _is_explicit(x) and not is_traced(x) else x for x in leaves]
        tracers = {index: x for index, x in enumerate(leaves) if is_traced(x)}

        def call_with_tracers(tracers: dict[int, jax.Array]) -> R:
            new_leaves = [tracers.get(index, x) for index, x in enumerate(leaves)]
            args, kwargs = jax.tree.unflatten(treedef, new_leaves)
            return function(*args, **kwargs)

        if not (mesh := _find_mesh(leaves)).explicit_axes:
            return call_with_tracers(tracers)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(call_with_tracers, out_sharding=jax.P())(tracers)

    return wrapper


def _is_opaque_iterable(x: object) -> bool:
    """Return whether `x` must not be flattened, like nested lists or a generator of folds."""
    return isinstance(x, Iterable) and not isinstance(x, (tuple, dict))


def _find_mesh(leaves: list[object]) -> AbstractMesh:
    """Return the first mesh with Explicit axes among `leaves`, or else the current mesh."""
    meshes = (jax.typeof(x).sharding.mesh for x in leaves if _is_explicit(x))
    return next(meshes, jax.sharding.get_abstract_mesh())


def _is_explicit(x: object) -> bool:
    return isinstance(x, jax.Array) and bool(jax.typeof(x).sharding.mesh.explicit_axes)


def _move_to_auto_mesh(x: Any) -> object:
    if not _is_explicit(x):
        return x
    mesh = x.sharding.mesh
    auto_mesh = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    return jax.device_put(x, NamedSharding(auto_mesh, x.sharding.spec))


def _uncommit_array(x: object) -> object:
    """Return an uncommitted copy of `x`, which can be combined with arrays on any mesh."""
    return jax.device_put(np.asarray(x)) if isinstance(x, jax.Array) else x
