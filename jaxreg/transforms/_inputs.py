"""Validates the arguments of the transformations: optimizers, rates, updates and parameters."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxreg._core import (
    NON_NEGATIVE,
    Leaf,
    PrefixTable,
    PyTree,
    check_scalar,
    describe_path_difference,
    filter_arrays,
    get_leaf_values,
    is_absent,
)
from jaxreg.penalties import Arrays
from jaxreg.selection import is_function


def check_optimizer(caller: str, tx: object) -> None:
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(
            f"{caller} needs an Optax transformation such as optax.adam(1e-3), got "
            f"{type(tx).__name__}. A penalty is a separate argument, as in "
            "proximal(optimizer, penalty)."
        )


def check_no_line_search(caller: str, has_line_search: bool) -> None:
    if has_line_search:
        raise ValueError(
            f"{caller} does not work with L-BFGS or a line search, whose objective would omit "
            "the penalty. Give them a smooth jaxreg.objective, or use jaxreg.minimize."
        )


def select_trained_params(caller: str, updates: PyTree, params: PyTree) -> PyTree:
    """Return `params` without the leaves absent from `updates`, such as Equinox's frozen ones.

    Raise `ValueError` if `params` is None, or differs from `updates` in structure or shapes.
    """
    if params is None:
        raise ValueError(f"{caller} needs the parameters: call update(grads, state, params).")

    structure: Any
    pairs, structure = jax.tree.flatten_with_path(updates, is_leaf=is_absent)
    try:
        values = structure.flatten_up_to(params)
    except ValueError as error:
        difference = describe_path_difference(updates, params) or error
        raise ValueError(
            f"{caller} needs gradients with the structure of the parameters, in the order "
            f"update(grads, state, params), but {difference}."
        ) from None
    for index, ((path, update), param) in enumerate(zip(pairs, values, strict=True)):
        if is_absent(update):
            values[index] = update
        elif jnp.shape(update) != jnp.shape(param):
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            raise ValueError(
                f"{caller} got an update of shape {jnp.shape(update)} for {name!r}, but the "
                f"parameter has shape {jnp.shape(param)}."
            )
    return filter_arrays(structure.unflatten(values))


def gather_like(tree: PyTree, arrays: Arrays) -> dict[int, jax.Array]:
    """Return the leaves of `tree` at the indices of `arrays`, cast to their dtypes."""
    values = get_leaf_values(tree)
    return {i: jnp.asarray(values[i], x.dtype) for i, x in arrays.items()}


def as_schedule(learning_rate: optax.ScalarOrSchedule) -> optax.Schedule:
    """Return `learning_rate` as a function of the step. A number must be non-negative."""
    if callable(learning_rate):
        return learning_rate
    check_scalar("learning_rate", learning_rate, NON_NEGATIVE)
    return lambda _: learning_rate


class LearningRates:
    """The `learning_rate` of a weight decay: a number, a schedule, or a tree of them."""

    def __init__(self, learning_rate: PyTree) -> None:
        self._structure: Any
        self._rates, self._structure = jax.tree.flatten(learning_rate, is_leaf=is_function)
        if not self._rates:
            raise TypeError(
                "learning_rate must be a number, a schedule or a tree of them, got "
                f"{learning_rate!r}."
            )
        self._schedules = [as_schedule(rate) for rate in self._rates]
        self.is_tree = self._rates[0] is not learning_rate

    def evaluate(self, step: jax.Array) -> PyTree:
        """Return the tree of rates at `step`."""
        return self._structure.unflatten([schedule(step) for schedule in self._schedules])

    def select_leaves(
        self, leaves: list[Leaf], predicate: Callable[[object], bool]
    ) -> set[Leaf]:
        """Return the `leaves` whose number or schedule satisfies `predicate`."""
        matches = self._structure.unflatten(map(predicate, self._rates))
        return set(filter(PrefixTable("learning_rate", matches).get_required, leaves))


def get_leaf_rates(rates: PyTree, leaves: Iterable[Leaf]) -> dict[int, jax.Array]:
    """Return each leaf's entry of the evaluated `rates`. A negative rate becomes NaN."""
    rates = jax.tree.map(
        lambda rate: NON_NEGATIVE.replace_invalid_with_nan(jnp.asarray(rate, float)), rates
    )
    table = PrefixTable("learning_rate", rates)
    return {leaf.index: table.get_required(leaf) for leaf in leaves}
