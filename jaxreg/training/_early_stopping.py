"""Early stopping as pure functions of a state, which work under `jit`, `scan` and `vmap`."""

import dataclasses
import operator
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxreg._core import (
    NON_NEGATIVE,
    STATIC,
    Interval,
    PyTree,
    PyTreeDataclass,
    Scalar,
    as_array,
    check_scalar,
    describe_path_difference,
    flatten_with_paths,
    is_absent,
)

type Mode = Literal["min", "max"]

_PATIENCE_RANGE = Interval(0, include_low=True, include_high=True)


class EarlyStoppingState(NamedTuple):
    """The state of `EarlyStopping`.

    Attributes:
        stop: Whether to stop. Once it is true, the state no longer changes.
        best_params: A copy of the parameters at the best evaluation, or the initial ones.
        best_metric: The best metric. It is infinite until there has been a finite one.
        best_index: The index of the best evaluation, from 0. It is −1 until there is one.
        evaluations: The number of evaluations so far.

    Examples:
        >>> stopper = jaxreg.EarlyStopping()
        >>> state = stopper.update(stopper.init(0.0), 0.5, 10.0)
        >>> float(state.best_metric), int(state.best_index), int(state.evaluations)
        (0.5, 0, 1)
    """

    stop: jax.Array
    best_params: PyTree
    best_metric: jax.Array
    best_index: jax.Array
    evaluations: jax.Array


class EarlyStopping(PyTreeDataclass):
    """Stop once `patience` consecutive evaluations have not improved on the best one.

    Pass it to `fit` or `tune`, or call `init` and `update` in a custom loop.

    Args:
        patience: The number of evaluations without improvement after which to stop. With inf
            it never stops, but still keeps the best parameters.
        min_delta: An improvement counts only if it is larger than this.
        mode: `"min"` for a loss, `"max"` for a score. By default, `fit` and `tune` infer it
            from the name that they monitor, and a custom loop uses `"min"`.

    References:
        Prechelt (1998), "Early Stopping - But When?".

    Examples:
        >>> stopper = EarlyStopping(patience=2)
        >>> state = stopper.init(0.0)
        >>> for params, loss in [(10.0, 1.0), (20.0, 0.9), (30.0, 0.95), (40.0, 0.96)]:
        ...     state = stopper.update(state, loss, params)
        >>> bool(state.stop), float(state.best_params)
        (True, 20.0)
    """

    patience: int | Scalar = 5
    min_delta: Scalar = 0.0
    mode: Literal["min", "max"] | None = dataclasses.field(default=None, metadata=STATIC)

    def __post_init__(self) -> None:
        check_scalar("patience", self.patience, _PATIENCE_RANGE)
        check_scalar("min_delta", self.min_delta, NON_NEGATIVE)
        if self.mode is not None:
            check_mode(self.mode)

    def init(self, params: PyTree) -> EarlyStoppingState:
        """Return the state before the first evaluation.

        Args:
            params: The initial parameters. They are copied.

        Returns:
            An `EarlyStoppingState`.

        Examples:
            >>> int(EarlyStopping().init(jnp.zeros(2)).best_index)
            -1
        """
        best = copy_tree(params), self._get_worst_metric(), jnp.int32(-1)
        return EarlyStoppingState(jnp.array(False), *best, jnp.int32(0))

    def update(
        self, state: EarlyStoppingState, metric: Scalar, params: PyTree
    ) -> EarlyStoppingState:
        """Record one evaluation.

        Args:
            state: The result of `init` or of the last `update`.
            metric: The score of `params`, a scalar. NaN or inf counts as no improvement.
            params: The parameters that were evaluated, shaped like those given to `init`.

        Returns:
            The new `EarlyStoppingState`. End the loop when its `stop` is true.

        Examples:
            >>> stopper = EarlyStopping(patience=1)
            >>> bool(stopper.update(stopper.init(0.0), jnp.nan, 1.0).stop)
            True
        """
        if not isinstance(state, EarlyStoppingState):
            raise TypeError(
                f"state must be an EarlyStoppingState from init, got {type(state).__name__}. "
                "The order is update(state, metric, params)."
            )
        if np.shape(metric) or not (np.isscalar(metric) or hasattr(metric, "dtype")):
            actual = f"shape {np.shape(metric)}" if np.shape(metric) else type(metric).__name__
            raise ValueError(f"metric must be a scalar, got {actual}.")
        leaves = _flatten_like(params, state.best_params)
        best_leaves, structure = jax.tree.flatten(state.best_params)
        # An integer that does not change is a module's configuration, and must remain static.
        dynamic = [
            i
            for i, (x, old) in enumerate(zip(leaves, best_leaves, strict=True))
            if _is_numeric(x) or _is_numeric(old) or (isinstance(x, int) and x != old)
        ]
        state = state._replace(best_params=[best_leaves[i] for i in dynamic])
        arrays = [as_array("params", leaves[i]) for i in dynamic]
        state = _update_state(self, state, metric, arrays)
        for i, x in zip(dynamic, state.best_params, strict=True):
            leaves[i] = x
        return state._replace(best_params=jax.tree.unflatten(structure, leaves))

    def _get_worst_metric(self) -> jax.Array:
        return jnp.full((), -jnp.inf if self.mode == "max" else jnp.inf, float)

    def _reset_best_metric(
        self, keep: ArrayLike, state: EarlyStoppingState
    ) -> EarlyStoppingState:
        """Unless `keep` is true, clear `stop` and reset `best_metric` to the worst value."""
        best_metric = jnp.where(keep, state.best_metric, self._get_worst_metric())
        return state._replace(stop=state.stop & keep, best_metric=best_metric)

    def __repr__(self) -> str:
        return f"EarlyStopping({self.patience}, min_delta={self.min_delta}, mode={self.mode!r})"


def check_mode(mode: str) -> None:
    if mode not in ("min", "max"):
        raise ValueError(f"mode must be 'min' or 'max', got {mode!r}.")


@jax.jit
def _update_state(
    stopper: EarlyStopping, state: EarlyStoppingState, metric: Scalar, arrays: list[jax.Array]
) -> EarlyStoppingState:
    """Record one evaluation of `arrays`. `state.best_params` is a list of the same form."""
    metric = jnp.asarray(metric, state.best_metric.dtype)
    gain = metric - state.best_metric if stopper.mode == "max" else state.best_metric - metric
    min_gain = jnp.asarray(stopper.min_delta, gain.dtype)
    is_running = jnp.logical_not(state.stop)
    is_better = is_running & jnp.isfinite(metric) & (gain > min_gain)
    best_index = jnp.where(is_better, state.evaluations, state.best_index)
    stalled_count = jnp.asarray(state.evaluations - best_index, float)
    return EarlyStoppingState(
        state.stop | (~is_better & (stalled_count >= jnp.asarray(stopper.patience, float))),
        optax.tree.where(is_better, arrays, state.best_params),
        jnp.where(is_better, metric, state.best_metric),
        best_index,
        state.evaluations + is_running.astype(jnp.int32),
    )


def _flatten_like(params: PyTree, reference: PyTree) -> list[PyTree]:
    """Return the leaves of `params`. Raise if paths or shapes differ from `reference`.

    The tree structures may differ, since that of an NNX model includes its training mode.
    """
    is_same = operator.eq(jax.tree.structure(reference), jax.tree.structure(params))
    if not is_same and (difference := describe_path_difference(reference, params)):
        raise ValueError(f"params differ from those given to init: {difference}.")
    leaves = jax.tree.leaves(params)
    for i, (old, new) in enumerate(zip(jax.tree.leaves(reference), leaves, strict=True)):
        if (expected := getattr(old, "shape", ())) != (actual := getattr(new, "shape", ())):
            labels = [x.label for x in flatten_with_paths(params) if not is_absent(x.value)]
            raise ValueError(f"{labels[i]} had shape {expected} in init, but now has {actual}.")
    return leaves


def _is_numeric(x: object) -> bool:
    return isinstance(x, (jax.Array, float)) or hasattr(x, "__array__")


def copy_tree(tree: PyTree) -> PyTree:
    """Return a copy that survives the donation of `tree`, and the mutation of an NNX model.

    Floats and weakly typed arrays become strongly typed arrays.
    """

    def copy_leaf(x: object) -> object:
        if isinstance(x, jax.Array) and not jax.typeof(x).weak_type:
            return x.copy()
        if not _is_numeric(x):
            return x
        array = as_array("params", x)
        return jnp.array(array, array.dtype)

    return jax.tree.map(copy_leaf, tree)
