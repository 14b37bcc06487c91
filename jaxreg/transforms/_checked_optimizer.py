"""Traces a user's optimizer for the chain analysis, and reuses that trace to run it.

The *chain analysis*, in `_chains/`, evaluates the jaxpr of `update` on *probes*: scalar
gradients of several sizes and signs. It finds the leaves that the optimizer freezes, and raises
if a jaxreg transformation is *misplaced*, so that its neighbours reverse or rescale its effect.
"""

import contextlib
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.contrib import ReduceLROnPlateauState, SAMState

from jaxreg._core import (
    ClosedJaxpr,
    PyTree,
    flatten_with_paths,
    get_abstract_array,
    get_leaf_values,
    is_absent,
    is_key,
    is_traced,
    replace_leaves,
)
from jaxreg.transforms._chains._interpreter import MAX_TABLE_SIZE
from jaxreg.transforms._chains._probes import run_probes
from jaxreg.transforms._chains._validator import ChainProperties, validate_chain

type ExtraArgs = Mapping[str, object]
"""The keyword arguments of an Optax `update`."""

_MAX_CACHED_CHAINS = 64


def find_states(state: optax.OptState, classes: type | tuple[type, ...]) -> list[Any]:
    """Return the nodes of `state` that are instances of `classes`, outermost first."""
    nodes = []
    for node in jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, classes)):
        if isinstance(node, classes):
            nodes += [node, *find_states(tuple(node), classes)]  # type: ignore[arg-type]
    return nodes


def build_extra_args(
    state: optax.OptState, loss: jax.Array, gradient_fn: Callable[[PyTree], PyTree]
) -> ExtraArgs:
    """Return the standard extra arguments, `value` and `grad_fn`, that `state` calls for."""
    if not find_states(state, SAMState):
        return {"value": loss}
    # SAM raises on any keyword but `grad_fn`.
    value = {"value": loss} if find_states(state, ReduceLROnPlateauState) else {}
    return {**value, "grad_fn": lambda params, _: gradient_fn(params)}


class CheckedOptimizer:
    """Analyzes and runs the Optax transformation `tx`."""

    def __init__(self, tx: optax.GradientTransformation) -> None:
        self.init = tx.init
        # MultiSteps accepts extra arguments, but is not a GradientTransformationExtraArgs.
        is_multi_steps = isinstance(tx, optax.MultiSteps)
        update = (tx if is_multi_steps else optax.with_extra_args_support(tx)).update

        def update_with_loss(
            grads: PyTree, state: optax.OptState, params: PyTree, loss: jax.Array
        ) -> tuple[PyTree, optax.OptState]:
            return update(
                grads, state, params, **build_extra_args(state, loss, lambda _: grads)
            )

        # Jitted so that the analysis and a compiled training step share one trace.
        self._update, self._update_with_loss = update, jax.jit(update_with_loss)
        # Each analysis, with the numbers in `extra_args` that it took as constants, by index.
        self._chains: dict[Hashable, tuple[dict[int, bytes], ChainProperties]] = {}

    def update(
        self, grads: PyTree, state: optax.OptState, params: PyTree, extra_args: ExtraArgs
    ) -> tuple[PyTree, optax.OptState]:
        if self._chains and extra_args.keys() == {"value"} and is_traced(extra_args["value"]):
            return self._update_with_loss(grads, state, params, extra_args["value"])
        return self._update(grads, state, params, **extra_args)

    def analyze_chain(
        self, caller: str, params: PyTree, extra_args: ExtraArgs, may_defer: bool = False
    ) -> ChainProperties:
        """Return the chain's properties, or raise `ValueError` for a misplaced transformation.

        Args:
            caller: The public function to name in an error.
            may_defer: Return empty properties if `update` cannot be traced yet, because it
                needs an extra argument or a mapped axis.
        """
        if not extra_args.keys() - {"value", "grad_fn"}:
            extra_args = {}  # The analysis supplies the standard ones itself.
        values, structure = jax.tree.flatten(extra_args, is_leaf=is_absent)
        shapes = tuple((x.keys, x.shape) for x in flatten_with_paths(params) if x.is_float)
        key = shapes, structure, tuple(map(_describe_argument, values))
        numbers = {i: np.asarray(x) for i, x in enumerate(values) if _is_host_number(x)}
        constants, chain = self._chains.get(key, ({}, None))
        unchanged = [
            i for i in constants if i in numbers and numbers[i].tobytes() == constants[i]
        ]
        if chain is not None and len(unchanged) == len(constants):
            return chain

        params = _get_strong_types(params)
        # JAX caches traces by function, so the lambda forces a trace in the current context.
        init, state = jax.make_jaxpr(lambda x: self.init(x), return_shape=True)(params)
        state, trace = _get_strong_types(state), None
        if chain is not None:
            # Trace the numbers that vary between calls, so that one analysis covers all values.
            # This fails if `update` uses one as a Python value, which must then be a constant.
            with contextlib.suppress(TypeError, ValueError, AttributeError, OverflowError):
                trace = self._trace_update(
                    params, state, extra_args, numbers.keys() - unchanged
                )
                numbers = {i: numbers[i] for i in unchanged}
        try:
            jaxpr, (updates, _) = trace or self._trace_update(params, state, extra_args)
        # Python's error for a missing argument, and JAX's for an unbound axis name.
        except (TypeError, NameError):
            if may_defer:
                return ChainProperties()
            raise
        with np.errstate(all="ignore"):
            chain = validate_chain(caller, run_probes(init, jaxpr, state, updates))
        if len(self._chains) >= _MAX_CACHED_CHAINS:
            self._chains.clear()
        self._chains[key] = {i: x.tobytes() for i, x in numbers.items()}, chain
        return chain

    def _trace_update(
        self, params: PyTree, state: PyTree, extra_args: ExtraArgs, traced: Collection[int] = ()
    ) -> tuple[ClosedJaxpr, PyTree]:
        """Return the jaxpr of `update(grads, state, params, loss)`, and its result types.

        The leaves of `extra_args` are constants, except for those at the indices `traced`.
        """
        values = get_leaf_values(extra_args)

        @jax.jit
        def update_with_args(variables: dict[int, jax.Array], *args: PyTree) -> PyTree:
            return self._update(*args, **replace_leaves(extra_args, variables))

        def update(grads: PyTree, state: PyTree, params: PyTree, loss: jax.Array) -> PyTree:
            if extra_args:
                return update_with_args({i: values[i] for i in traced}, grads, state, params)
            if find_states(state, optax.LookaheadState):
                params = optax.LookaheadParams.init_synced(params)
            return self._update_with_loss(grads, state, params, loss)

        loss = _get_strong_types(jnp.zeros(()))
        return jax.make_jaxpr(update, return_shape=True)(params, state, params, loss)


def _is_host_number(x: object) -> bool:
    is_numpy = isinstance(x, (np.ndarray, np.generic)) and x.dtype.kind not in "OSU"
    return is_numpy or isinstance(x, (int, float, complex))


def _describe_argument(x: Any) -> Hashable:
    """Return the cache key of a leaf of `extra_args`: for a number, whether it is zero."""
    if is_traced(x) or callable(x):
        return None
    if isinstance(x, jax.Array) and (is_key(x) or not x.is_fully_addressable):
        return None
    if isinstance(x, jax.Array) or _is_host_number(x):
        return np.size(x) <= MAX_TABLE_SIZE and not np.asarray(x).any()
    return repr(x)


def _get_strong_types(tree: PyTree) -> PyTree:
    """Return the types that `tree` has in the training loop, whose step reuses the trace."""
    return jax.tree.map(lambda x: get_abstract_array(x, weak_type=False), tree)
