"""The interface through which `fit` and `tune` use any Optax optimizer.

It hides three special cases: Lookahead keeps a fast and a slow set of parameters; SAM and
schedule-free train at other parameters than those to evaluate; and the parameters under
`sparsify` are not *ready*, that is, at their target sparsity, until its deadline.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
import optax
from optax.contrib import SAMState, ScheduleFreeState, schedule_free_eval_params

from jaxreg._core import (
    PyTree,
    WeakFunction,
    flatten_with_paths,
    get_leaf_values,
    replace_leaves,
)
from jaxreg.transforms._chains._validator import ChainProperties
from jaxreg.transforms._checked_optimizer import CheckedOptimizer, build_extra_args, find_states


@runtime_checkable
class GradualState(Protocol):
    """The state of a wrapper whose parameters are ready only after some number of updates.

    The wrapper declares that number with `mark_scalar`; see `SparsityDeadline`.
    """

    def get_progress(self) -> tuple[jax.Array, PyTree]:
        """Return the number of updates so far, and a tree with the leaves that it changes."""


def get_slow_params(params: PyTree) -> PyTree:
    """Return the slow parameters of an `optax.LookaheadParams`, or else `params` itself."""
    return params.slow if isinstance(params, optax.LookaheadParams) else params


def is_hyperparameter_path(path: str) -> bool:
    """Return whether the state leaf at `path` is a hyperparameter of `inject_hyperparams`."""
    return "/hyperparams/" in path


def weaken_optimizer(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """Return `tx` with weak references to its functions, which keep no closure alive."""
    functions = WeakFunction(tx.init), WeakFunction(tx.update)
    if isinstance(tx, (optax.GradientTransformationExtraArgs, optax.MultiSteps)):
        return optax.GradientTransformationExtraArgs(*functions)
    return optax.GradientTransformation(*functions)


class WithSlowWeights(NamedTuple):
    """The adapter's state under `optax.lookahead`. The loop's parameters are the fast ones."""

    slow: PyTree
    inner_state: optax.OptState


@dataclasses.dataclass(frozen=True)
class OptimizerAdapter:
    """Steps the optimizer `tx`, and reports which parameters to evaluate and when.

    Attributes:
        tx: The Optax transformation, or None in an adapter that only carries `chain`.
        chain: The properties of `tx`, which are empty until `check_chain` sets them.
    """

    tx: optax.GradientTransformation
    chain: ChainProperties = dataclasses.field(default_factory=ChainProperties)

    @functools.cached_property
    def _optimizer(self) -> CheckedOptimizer:
        return CheckedOptimizer(self.tx)

    def check_chain(self, caller: str, params: PyTree) -> Self:
        """Return a copy with `chain` set. Raise `ValueError` for a misplaced transformation."""
        adapter = type(self)(self.tx, self._optimizer.analyze_chain(caller, params, {}))
        vars(adapter)["_optimizer"] = self._optimizer  # Shares the cached trace.
        return adapter

    def init(self, params: PyTree) -> optax.OptState:
        state = self._optimizer.init(params)
        has_lookahead = find_states(state, optax.LookaheadState)
        return WithSlowWeights(params, state) if has_lookahead else state

    def step(
        self,
        params: PyTree,
        state: optax.OptState,
        grads: PyTree,
        loss: jax.Array,
        gradient_fn: Callable[[PyTree], PyTree],
    ) -> tuple[PyTree, optax.OptState]:
        """Return the new parameters and state. `gradient_fn` differentiates the same batch."""
        extra_args = build_extra_args(state, loss, gradient_fn)
        if not isinstance(state, WithSlowWeights):
            updates, new = self._optimizer.update(grads, state, params, extra_args)
            if "grad_fn" in extra_args:  # SAM converts the booleans of a state to integers.
                new = jax.tree.map(
                    lambda x, old: x != 0 if old.dtype == bool else x, new, state
                )
            return optax.apply_updates(params, updates), new
        pair = optax.LookaheadParams(params, state.slow)
        updates, state = self._optimizer.update(grads, state.inner_state, pair, extra_args)
        fast, slow = optax.apply_updates(pair, updates)
        # The slow weights are an average, which would approach zero but never reach it.
        slow = self._map_zeroed_leaves(
            lambda slow, fast: jnp.where((slow == 0) | (fast == 0), fast, slow), slow, fast
        )
        return fast, WithSlowWeights(slow, state)

    def get_evaluation_params(self, params: PyTree, state: optax.OptState) -> PyTree:
        """Return the parameters to validate and to keep, given the training `params`."""
        if isinstance(state, WithSlowWeights):
            return state.slow
        result = params
        for node in find_states(state, (SAMState, ScheduleFreeState)):
            # Schedule-free extrapolates from `z`, which `shrink` has not projected.
            is_sam = isinstance(node, SAMState)
            stored, skipped = (node.cache, ()) if is_sam else (node.z, self.chain.clipped)
            copies = {x.keys: x.value for x in flatten_with_paths(stored) if x.is_float}
            weights = {
                x.index: _compute_evaluation_weight(node, x.value, copies[x.keys])
                for x in flatten_with_paths(result)
                if x.keys in copies and x.path not in skipped
            }
            result = replace_leaves(result, weights)
        if result is params:
            return params
        return self._map_zeroed_leaves(lambda x, w: jnp.where(w == 0, w, x), result, params)

    def _map_zeroed_leaves(
        self, function: Callable[..., jax.Array], tree: PyTree, params: PyTree
    ) -> PyTree:
        """Replace each leaf x of `tree` in `chain.zeroed` with `function(x, parameter)`."""
        weights = get_leaf_values(params)
        leaves = (x for x in flatten_with_paths(tree) if x.path in self.chain.zeroed)
        results = {x.index: function(x.value, weights[x.index]) for x in leaves}
        return replace_leaves(tree, results)

    def is_ready(
        self, state: optax.OptState, fraction: float | None = None
    ) -> jax.Array | bool:
        """Return whether every deadline has passed, so that the parameters may be kept.

        With `fraction`, return whether that held after this fraction of the updates so far.
        """
        is_ready: jax.Array | bool = True
        for node in find_states(state, GradualState) if self.chain.deadlines else ():
            count, tree = node.get_progress()
            paths = {x.path for x in flatten_with_paths(tree) if x.is_float}
            deadlines = [x.updates for x in self.chain.deadlines if x.path in paths]
            elapsed = count if fraction is None else round(int(count) * fraction)
            is_ready &= elapsed >= max(deadlines, default=0)
        return is_ready

    def find_counters(self, state: optax.OptState, arrays: list[jax.Array]) -> list[jax.Array]:
        """Return the update count of each `GradualState` that contains one of `arrays`."""
        ids = set(map(id, arrays))
        progress = (node.get_progress() for node in find_states(state, GradualState))
        return [n for n, tree in progress if ids.intersection(map(id, jax.tree.leaves(tree)))]

    @property
    def calls_until_ready(self) -> int:
        """The number of calls of `step` after which `is_ready` holds."""
        return max((x.updates * x.period for x in self.chain.deadlines), default=0)

    def make_length_error(self, call_count: int | None, hint: str) -> ValueError:
        """Return the error for a run that ends before it is ready. Its length may be None."""
        length = "ends sooner" if call_count is None else f"has only {call_count}"
        return ValueError(
            f"{self.chain.deadlines[0].transform} needs at least {self.calls_until_ready} "
            f"batches to reach its target, but the run {length}. Lengthen the run, or set "
            f"steps= to the number of updates in the run. {hint}"
        )

    def check_length(self, call_count: int, hint: str) -> None:
        if call_count < self.calls_until_ready:
            raise self.make_length_error(call_count, hint)


def _compute_evaluation_weight(
    node: SAMState | ScheduleFreeState, weight: jax.Array, copy: jax.Array
) -> jax.Array:
    """Return the value to evaluate for the training `weight`, of which `node` stores `copy`."""
    w = jnp.asarray(weight, copy.dtype)
    if isinstance(node, SAMState):
        # Between sync steps, the parameters include SAM's perturbation.
        result = jnp.where(node.steps_since_sync == 0, w, copy)
    else:
        result = jnp.where(w == copy, w, schedule_free_eval_params(node._replace(z=copy), w))
    return result.astype(weight.dtype)
