"""The shared implementation of the wrappers: `decoupled`, `proximal`, `sparsify`, `keep_zeros`.

A *wrapper* is an Optax transformation that contains a whole *inner* optimizer. It may change
the gradients and parameters that the inner optimizer receives, and then replaces some of the
updates that it *proposes*. This module validates the arguments, analyzes the inner chain, and
keeps at zero the entries that the inner optimizer holds there.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax.contrib import ScheduleFreeState

from jaxreg._core import (
    PyTree,
    filter_arrays,
    flatten_with_paths,
    get_leaf_values,
    is_absent,
    replace_leaves,
)
from jaxreg.penalties import Arrays
from jaxreg.transforms._chains._validator import ChainProperties
from jaxreg.transforms._checked_optimizer import CheckedOptimizer, find_states
from jaxreg.transforms._inputs import (
    check_no_line_search,
    check_optimizer,
    select_trained_params,
)

type InitInner = Callable[[Arrays], tuple[optax.OptState, ChainProperties]]
"""Initializes the inner optimizer on the parameters, with the given leaves replaced."""


@dataclasses.dataclass
class WrapperUpdate:
    """One call of a wrapper's `update`. `propose_updates` sets the last three attributes.

    Attributes:
        state: The wrapper's state before the call.
        chain: The properties of the inner optimizer, such as the leaves that it freezes.
        inner_state: The new state of the inner optimizer.
        proposed: The updates of the inner optimizer.
        zeros: By leaf index, a mask of the entries that must end at zero.
    """

    grads: PyTree
    state: optax.OptState
    params: PyTree
    chain: ChainProperties
    _optimizer: CheckedOptimizer
    _extra_args: dict[str, Any]
    inner_state: optax.OptState = None
    proposed: PyTree = None
    zeros: Arrays = dataclasses.field(default_factory=dict)

    def propose_updates(
        self, grads: Arrays, params: Arrays, sparse_paths: Collection[str] = ()
    ) -> PyTree:
        """Run the inner optimizer, with `grads` and `params` replacing the real leaves.

        Entries that it sets to zero remain zero in `sparse_paths` and in `chain.held`.
        """
        inner_grads = replace_leaves(self.grads, grads)
        inner_params, extra_args = replace_leaves(self.params, params), self._extra_args
        if (outer_grad_fn := extra_args.get("grad_fn")) is not None:
            # SAM evaluates the gradient at a perturbed point, which needs the same changes.
            def grad_fn(perturbed: PyTree, step: int) -> PyTree:
                outer_params = _add_change(self.params, inner_params, perturbed)
                return _add_change(inner_grads, self.grads, outer_grad_fn(outer_params, step))

            extra_args = {**extra_args, "grad_fn": grad_fn}
        self.proposed, self.inner_state = self._optimizer.update(
            inner_grads, self.state.inner_state, inner_params, extra_args
        )
        if paths := self.chain.held.union(sparse_paths):
            steps = get_leaf_values(self.proposed)
            self.zeros = {
                x.index: steps[x.index] == -jnp.asarray(x.value, steps[x.index].dtype)
                for x in flatten_with_paths(inner_params)
                if x.path in paths
            }
        return self.proposed

    def restart_averages(self, compute_resets: Callable[[], tuple[Arrays, Arrays]]) -> None:
        """Reset entries of an inner schedule-free sequence `z`, if there is one.

        `compute_resets` returns the masks of those entries and their new weights. The
        evaluation parameters lie on the line through `z` and the weights, so they equal both.
        """

        def is_schedule_free(node: object) -> bool:
            return isinstance(node, ScheduleFreeState)

        def reset_sequence(node: optax.OptState) -> optax.OptState:
            if not is_schedule_free(node):
                return node
            masks, weights = compute_resets()
            indices = {leaf.keys: leaf.index for leaf in flatten_with_paths(self.params)}
            new = {
                z.index: jnp.where(masks[i], weights[i].astype(z.value.dtype), z.value)
                for z in flatten_with_paths(node.z)
                if not is_absent(z.value) and (i := indices[z.keys]) in masks
            }
            return node._replace(z=replace_leaves(node.z, new))

        state = self.inner_state
        if find_states(state, ScheduleFreeState):
            self.inner_state = jax.tree.map(reset_sequence, state, is_leaf=is_schedule_free)


def _contains_jaxreg_state(state: optax.OptState) -> bool:
    def is_jaxreg_node(node: object) -> bool:
        return type(node).__module__.startswith("jaxreg.")

    return any(map(is_jaxreg_node, jax.tree.leaves(state, is_leaf=is_jaxreg_node)))


def _add_change(tree: PyTree, start: PyTree, end: PyTree) -> PyTree:
    """Return `tree + (end − start)`, which is exactly `end` where `tree` is `start`."""
    return jax.tree.map(
        lambda x, a, b: b if x is a else (x + (b - a)).astype(x.dtype), tree, start, end
    )


def wrap_optimizer(
    name: str,
    optimizer: optax.GradientTransformation,
    init_fn: Callable[[PyTree, InitInner], optax.OptState],
    update_fn: Callable[[WrapperUpdate], tuple[Arrays, optax.OptState]],
    *,
    needs_chain: bool = True,
    allows_line_search: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Build a wrapper around `optimizer`. Its state is a named tuple with an `inner_state`.

    Args:
        name: The wrapper's public name, for error messages.
        init_fn: Returns the initial state, given the parameters and an `InitInner`.
        update_fn: Calls `propose_updates`, and returns the updates that replace proposed
            ones and the new state, whose `inner_state` is set here.
        needs_chain: Analyze `optimizer` even if it contains no jaxreg transformation.
        allows_line_search: Accept L-BFGS and line searches, as no penalty is added.
    """
    check_optimizer(name, optimizer)
    inner = CheckedOptimizer(optimizer)

    def needs_analysis(state: optax.OptState, params: PyTree) -> bool:
        # `optax.tree.map_params` calls `init` with a tree that has no leaves.
        has_leaves = bool(jax.tree.leaves(params))
        return has_leaves and (needs_chain or _contains_jaxreg_state(state))

    def init(params: PyTree) -> optax.OptState:
        def init_inner(replacements: Arrays) -> tuple[optax.OptState, ChainProperties]:
            inner_params = replace_leaves(params, replacements)
            state = inner.init(inner_params)
            if find_states(state, optax.LookaheadState):
                raise ValueError(
                    f"{name} cannot wrap lookahead, which has two sets of weights. "
                    f"Write optax.lookahead(jaxreg.{name}(optimizer, ...), ...)."
                )
            if not allows_line_search:
                check_no_line_search(name, bool(find_states(state, optax.ScaleByLBFGSState)))
            if not needs_analysis(state, inner_params):
                return state, ChainProperties()
            return state, inner.analyze_chain(name, inner_params, {}, may_defer=True)

        params = filter_arrays(params)
        return init_fn(params, init_inner)

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, optax.OptState]:
        check_no_line_search(name, "value_fn" in extra_args and not allows_line_search)
        params, chain = select_trained_params(name, updates, params), ChainProperties()
        if needs_analysis(state.inner_state, params):
            chain = inner.analyze_chain(name, params, extra_args)
        call = WrapperUpdate(updates, state, params, chain, inner, extra_args)
        steps, state = update_fn(call)
        weights = get_leaf_values(params) if call.zeros else []
        to_zero = {
            i: jnp.where(call.zeros[i], -jnp.asarray(weights[i], x.dtype), x)
            for i, x in steps.items()
            if i in call.zeros
        }
        updates = replace_leaves(call.proposed, {**steps, **to_zero})
        return updates, state._replace(inner_state=call.inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
