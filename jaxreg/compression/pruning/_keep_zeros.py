"""`keep_zeros`: an optimizer wrapper that trains a sparse model and preserves its zeros."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxreg._core import PyTree, get_leaf_values, mask_preserving_nan
from jaxreg.penalties import Arrays
from jaxreg.selection import Where, select, select_leaves
from jaxreg.transforms import (
    InitInner,
    LeafState,
    TraceMarker,
    Trait,
    WrapperUpdate,
    build_leaf_state,
    wrap_optimizer,
)


class KeepZerosState(NamedTuple):
    """The state of `keep_zeros`.

    Attributes:
        is_zero: For the selected leaves, the mask of the entries that are held at zero. It is
            all true until the first update, which computes it from its `params`.
        inner_state: The wrapped optimizer's state.

    Examples:
        >>> tx, params = jaxreg.keep_zeros(optax.sgd(0.1)), {"w": jnp.array([0.0, 1.0])}
        >>> _, state = tx.update(params, tx.init(params), params)
        >>> state.is_zero["w"].tolist()
        [True, False]
    """

    is_zero: PyTree
    inner_state: optax.OptState


def keep_zeros(
    optimizer: optax.GradientTransformation, *, where: Where = None
) -> optax.GradientTransformationExtraArgs:
    """Hold the selected weights that are zero in the first update at exactly zero.

    Both gradients and updates are masked, so stored momentum cannot change these weights. If
    you later load a non-zero value into a held entry, the mask of that leaf is recomputed.

    Args:
        optimizer: The complete chain, including weight decay and clipping.
        where: The leaves whose zeros are held; see `select`. The weights by default.

    Returns:
        An Optax transformation. Its `update` needs `params`, and its state is a
        `KeepZerosState`.

    Examples:
        >>> tx = keep_zeros(optax.sgd(0.5))
        >>> w = jnp.array([0.0, 1.0])
        >>> updates, _ = tx.update(jnp.ones(2), tx.init(w), w)
        >>> optax.apply_updates(w, updates)
        Array([0. , 0.5], dtype=float32)
    """
    selector = select(where)

    def init_fn(params: PyTree, init_inner: InitInner) -> KeepZerosState:
        leaves = select_leaves(params, selector)
        zeros = {x.index: jnp.ones_like(x.value, bool) for x in leaves}
        return KeepZerosState(build_leaf_state(params, zeros), init_inner({})[0])

    def update_fn(call: WrapperUpdate) -> tuple[Arrays, KeepZerosState]:
        leaves = select_leaves(call.params, selector)
        stored = LeafState(call.state.is_zero, leaves)
        previous = stored.read()
        masks = {x.index: _update_mask(previous[x.index], x.value) for x in leaves}

        def apply_masks(arrays: PyTree) -> Arrays:
            return {i: mask_preserving_nan(is_zero, arrays[i]) for i, is_zero in masks.items()}

        grads = apply_masks(get_leaf_values(call.grads))
        proposed = get_leaf_values(call.propose_updates(grads, {}))
        marker = TraceMarker("keep_zeros", ((x, Trait.HOLDS_ZEROS) for x in leaves))
        updates = apply_masks(marker.mark_inputs({i: proposed[i] for i in masks}))
        state = call.state._replace(is_zero=stored.replace_arrays(masks))
        return marker.mark_outputs(updates), state

    return wrap_optimizer(
        "keep_zeros", optimizer, init_fn, update_fn, needs_chain=False, allows_line_search=True
    )


def _update_mask(is_zero: jax.Array, weight: jax.Array) -> jax.Array:
    """Return `is_zero`, or the zeros of `weight` if loading made a held entry non-zero."""
    is_stale = jnp.any(jnp.logical_and(is_zero, abs(weight) > 0))
    return jnp.where(is_stale, weight == 0, is_zero.astype(bool))
