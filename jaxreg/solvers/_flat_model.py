"""Converts a penalized problem over a pytree into a problem over one real vector.

The vector concatenates all float leaves, in at least float32. A complex leaf contributes its
real and its imaginary part. `Arrays` are dicts from a leaf's index to its value.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxreg._core import (
    Partition,
    PyTree,
    call_with_full_precision,
    flatten_with_paths,
    get_real_dtype,
    promote_dtypes,
    replace_leaves,
    upcast_to_float32,
)
from jaxreg.penalties import (
    Arrays,
    LeafTerm,
    Penalty,
    apply_joint_proxes,
    build_joint_proxes,
    build_leaf_terms,
    compute_mean_loss,
    split_smooth,
    sum_values,
)
from jaxreg.solvers._proximal_gradient import CompositeProblem

type LossFunction = Callable[..., jax.Array]


class FlatModel:
    """`loss_fn(params, *args)` as a function of the vector, whose start is `initial_point`."""

    def __init__(self, loss_fn: LossFunction, params: Partition, args: Partition) -> None:
        self._loss_fn, self._params, self._args = loss_fn, params, args
        leaves = flatten_with_paths(params.arrays)
        self._leaves = {leaf.index: leaf.value for leaf in leaves if leaf.is_float}
        if not self._leaves:
            raise ValueError("params has no float leaf to solve for. Convert it to floats.")
        self._dtype = promote_dtypes(*map(get_real_dtype, self._leaves.values()))
        arrays = {index: upcast_to_float32(value) for index, value in self._leaves.items()}
        self.initial_point, self._unravel = self._flatten_arrays(arrays)

    def _flatten_arrays(self, arrays: Arrays) -> tuple[jax.Array, Callable[..., PyTree]]:
        """Return the vector of `arrays`, and the function that splits it into real parts."""
        parts = {i: [x.real, x.imag] if jnp.iscomplexobj(x) else [x] for i, x in arrays.items()}
        return ravel_pytree(jax.tree.map(lambda x: x.astype(self._dtype), parts))

    def _unflatten_arrays(self, x: jax.Array) -> dict[int, jax.Array]:
        """Return the float leaves that the vector `x` holds, each in its compute dtype."""
        arrays = {}
        for index, parts in self._unravel(x).items():
            parts = [part.astype(get_real_dtype(self._leaves[index])) for part in parts]
            arrays[index] = jax.lax.complex(*parts) if len(parts) == 2 else parts[0]
        return arrays

    def unflatten_params(self, x: jax.Array) -> PyTree:
        """Return `params.arrays` at the vector `x`, with each leaf in its original dtype."""
        arrays = self._unflatten_arrays(x)
        arrays = {i: array.astype(self._leaves[i].dtype) for i, array in arrays.items()}
        return replace_leaves(self._params.arrays, arrays)

    def make_problem(self, penalty: Penalty, fold_quadratics: bool = True) -> CompositeProblem:
        """Return the problem of minimizing the mean loss plus `penalty`.

        Terms without a proximal map belong to the smooth part. Quadratic terms belong to the
        proximal map if `fold_quadratics` is true, and to the smooth part otherwise.
        """
        terms = build_leaf_terms(penalty, self._params.arrays)
        smooth_terms, prox_terms = split_smooth(terms, fold_quadratics=fold_quadratics)
        proxes = build_joint_proxes(prox_terms)

        def sum_terms(terms: list[LeafTerm], x: jax.Array) -> jax.Array:
            return sum_values(terms, self._unflatten_arrays(x)).astype(self._dtype)

        def compute_loss(x: jax.Array) -> jax.Array:
            arrays = replace_leaves(self._params.arrays, self._unflatten_arrays(x))
            losses = self._loss_fn(self._params.static_leaves.combine(arrays), *self._args.tree)
            return compute_mean_loss(losses).astype(self._dtype) + sum_terms(smooth_terms, x)

        def prox_fn(x: jax.Array, step_size: jax.Array) -> jax.Array:
            arrays = self._unflatten_arrays(x)
            arrays.update(apply_joint_proxes(proxes, arrays, step_size))
            return self._flatten_arrays(arrays)[0]

        loss_and_gradient = partial(call_with_full_precision, jax.value_and_grad(compute_loss))
        return CompositeProblem(loss_and_gradient, lambda x: sum_terms(prox_terms, x), prox_fn)
