"""Combines a loss function and a penalty into the objective J = mean loss + penalty."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreg._core import (
    PyTree,
    as_array,
    as_float,
    check_function,
    promote_dtypes,
    upcast_to_float32,
)
from jaxreg.penalties._penalty import Penalty, check_no_constraint


class ObjectiveParts(NamedTuple):
    """The two summands of an objective, in a common dtype."""

    loss: jax.Array
    penalty: jax.Array


def compute_mean_loss(losses: object) -> jax.Array:
    """Return the mean of `losses`, a scalar or one loss per example, in at least float32."""
    if isinstance(losses, (tuple, dict)):
        raise TypeError(
            f"loss_fn returned a {type(losses).__name__}. To return (losses, aux), "
            "pass has_aux=True."
        )
    losses = as_array("The value that loss_fn returns", losses)
    if losses.ndim > 1:
        raise ValueError(
            f"loss_fn must return a scalar or one loss per example, got rank {losses.ndim}, "
            f"shape {losses.shape}. The usual cause is an (n, 1) - (n,) broadcast; "
            "if the shape is intended, reduce all axes but the first."
        )
    if losses.size == 0:
        raise ValueError("loss_fn returned no losses: the batch is empty.")
    return jnp.mean(upcast_to_float32(as_float(losses)))


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """The function that `objective` returns."""

    loss_fn: Callable[..., Any]
    penalty: Penalty
    has_aux: bool

    def __call__(self, params: PyTree, /, *args: object, **kwargs: object) -> Any:
        parts, aux = self._compute_parts(params, self.loss_fn(params, *args, **kwargs))
        total = parts.loss + parts.penalty
        return (total, aux) if self.has_aux else total

    def parts(self, params: PyTree, /, *args: object, **kwargs: object) -> ObjectiveParts:
        """Return the mean loss and the penalty separately."""
        return self._compute_parts(params, self.loss_fn(params, *args, **kwargs))[0]

    def _compute_parts(self, params: PyTree, output: PyTree) -> tuple[ObjectiveParts, PyTree]:
        """Return the summands and the auxiliary data, given the `output` of `loss_fn`."""
        if self.has_aux and not (isinstance(output, (tuple, list)) and len(output) == 2):
            raise TypeError("With has_aux=True, loss_fn must return a pair (losses, aux).")
        losses, aux = output if self.has_aux else (output, None)
        loss, penalty = compute_mean_loss(losses), self.penalty(params)
        dtype = promote_dtypes(loss, penalty)
        return ObjectiveParts(loss.astype(dtype), penalty.astype(dtype)), aux


def objective(
    loss_fn: Callable[..., Any], penalty: Penalty, has_aux: bool = False
) -> Objective:
    """Build the function `J(params, *args) = mean(loss_fn(params, *args)) + penalty(params)`.

    Args:
        loss_fn: Returns a scalar or one loss per example.
        penalty: Any penalty except a constraint. Do not also pass it to the optimizer, which
            would apply it twice.
        has_aux: Whether `loss_fn` returns `(losses, aux)`. The result then returns `(J, aux)`.

    Returns:
        The function J. Its method `parts(params, *args)` returns the mean `loss` and the
        `penalty` separately.

    Examples:
        The model with the larger loss can have the smaller objective:

        >>> penalty = jaxreg.L2.from_alpha_squared(0.25)
        >>> cost = objective(lambda theta, loss: loss, penalty)
        >>> float(cost(jnp.array([2.0, 4.0, 6.0]), 10.0))
        24.0
        >>> float(cost(jnp.array([1.0, 2.0, 3.0]), 18.0))
        21.5
    """
    check_function("objective", "loss_fn", loss_fn)
    check_no_constraint(penalty, "objective")
    return Objective(loss_fn, penalty, has_aux)


def check_plain_loss(loss_fn: object, caller: str) -> None:
    """Raise `TypeError` unless `loss_fn` is a function that includes no penalty yet."""
    check_function(caller, "loss_fn", loss_fn)
    if isinstance(loss_fn, Objective):
        raise TypeError(
            f"{caller} needs the plain loss, not a jaxreg.objective: the penalty would be "
            "counted twice. Pass objective.loss_fn."
        )
