"""One iteration of proximal gradient descent with spectral step sizes, on a single array.

An iteration computes x⁺ = prox(x − t·∇f(x), t) for a smooth f and a step size t. With
s = x⁺ − x and y = ∇f(x⁺) − ∇f(x), the next t is the *long* Barzilai-Borwein step sᵀs / sᵀy or
the *short* one sᵀy / yᵀy, chosen by the ABBmin rule of Frassoldati, Zanghirati and Zanni.

The line search is non-monotone: it compares x⁺ with the largest recent objective value. A
rejected step is an iteration that keeps x and reduces t. A solve is therefore one loop with one
gradient evaluation per iteration, which `vmap` batches efficiently.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxreg._core import Scalar

type ProxFunction = Callable[[jax.Array, jax.Array], jax.Array]

MAX_STEP_SIZE = 1e30
_VALUE_HISTORY_LENGTH = 20
_SHORT_STEP_HISTORY_LENGTH = 5


class CompositeProblem(NamedTuple):
    """The problem of minimizing smooth(x) + penalty(x).

    Attributes:
        smooth_and_gradient: Maps x to the value and the gradient of the smooth part.
        penalty: Maps x to the value of the non-smooth part.
        prox: Maps x and a step size to the proximal map of `penalty`.
    """

    smooth_and_gradient: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
    penalty: Callable[[jax.Array], jax.Array]
    prox: ProxFunction


class Iterate(NamedTuple):
    """The state of the descent at the point `x`.

    Attributes:
        x: The current point.
        value: The objective at `x`, penalty included.
        gradient: The gradient of the smooth part at `x`.
        subgradient: A subgradient of the penalty at `x`, or 0 before the first accepted step.
            At an optimum, `gradient + subgradient` is zero.
        step_size: The step size that the next iteration tries.
        recent_values: The objective at the last accepted points, for the line search.
        recent_short_steps: The last short step sizes, whose minimum ABBmin uses.
        switch_ratio: The ratio of short to long step size below which the short one is used.
    """

    x: jax.Array
    value: jax.Array
    gradient: jax.Array
    subgradient: jax.Array
    step_size: jax.Array
    recent_values: jax.Array
    recent_short_steps: jax.Array
    switch_ratio: jax.Array


class TrialStep(NamedTuple):
    """Whether the line search accepted a step, and the change of the gradient along it."""

    accepted: jax.Array
    gradient_change: jax.Array


def init_iterate(problem: CompositeProblem, x: jax.Array, step_size: Scalar) -> Iterate:
    """Return the state that starts a descent at `x` with the initial `step_size`."""
    smooth_value, gradient = problem.smooth_and_gradient(x)
    value = smooth_value + problem.penalty(x)
    return Iterate(
        x,
        value,
        gradient,
        subgradient=jnp.zeros_like(x),
        step_size=jnp.asarray(step_size, x.dtype),
        recent_values=jnp.full(_VALUE_HISTORY_LENGTH, value),
        recent_short_steps=jnp.full(_SHORT_STEP_HISTORY_LENGTH, jnp.inf, x.dtype),
        switch_ratio=jnp.asarray(0.5, x.dtype),
    )


def take_step(problem: CompositeProblem, iterate: Iterate) -> tuple[Iterate, TrialStep]:
    """Try one step from `iterate`. If it is rejected, only the step size changes."""
    step_size = iterate.step_size
    forward_point = iterate.x - step_size * iterate.gradient
    x = problem.prox(forward_point, step_size)
    smooth_value, gradient = problem.smooth_and_gradient(x)
    value = smooth_value + problem.penalty(x)

    s, y = x - iterate.x, gradient - iterate.gradient
    # Entries fixed at a kink or a bound (s == 0) must not affect the curvature estimate.
    free_y = jnp.where(s == 0, 0, y)
    ss, sy, yy = jnp.stack([s * s, s * y, free_y * free_y]).reshape(3, -1).sum(1)

    max_value = jnp.max(iterate.recent_values)
    # Near the optimum, objective values differ only by rounding error.
    slack = 8 * jnp.finfo(x.dtype).eps * jnp.abs(max_value)
    accepted = (value <= max_value + slack - 1e-4 * ss / step_size) & jnp.isfinite(value + sy)

    is_convex = (sy > 0) & jnp.isfinite(sy)
    long, short = ss / sy, sy / yy
    short_steps = _push_value(iterate.recent_short_steps, jnp.where(is_convex, short, jnp.inf))
    use_short = short < iterate.switch_ratio * long
    spectral_step = jnp.where(use_short, jnp.min(short_steps), long)
    next_step = jnp.where(is_convex, spectral_step, 4 * step_size)
    clipped_step = jnp.clip(long, 1e-3 * step_size, 0.5 * step_size)
    backtracking_step = jnp.where(is_convex, clipped_step, 0.1 * step_size)

    if_accepted = Iterate(
        x,
        value,
        gradient,
        subgradient=(forward_point - x) / step_size,
        step_size=jnp.clip(next_step, 1 / MAX_STEP_SIZE, MAX_STEP_SIZE),
        recent_values=_push_value(iterate.recent_values, value),
        recent_short_steps=short_steps,
        switch_ratio=iterate.switch_ratio * jnp.where(use_short, 0.9, 1.1),
    )
    if_rejected = iterate._replace(step_size=jnp.maximum(backtracking_step, 1 / MAX_STEP_SIZE))
    return optax.tree.where(accepted, if_accepted, if_rejected), TrialStep(accepted, y)


def _push_value(history: jax.Array, value: jax.Array) -> jax.Array:
    """Append `value` to `history` and drop the oldest entry."""
    return jnp.concatenate([history[1:], value[None]])


def compute_max_norm(x: jax.Array) -> jax.Array:
    """Return max|x|, which is 0 for an empty `x` and NaN if `x` contains NaN."""
    magnitudes = jnp.abs(x)
    # Non-negative floats have the same order as their bit patterns, which compare faster.
    bits = magnitudes.view(f"uint{8 * magnitudes.dtype.itemsize}")
    return jnp.max(bits, initial=0).view(magnitudes.dtype)


def compute_violation_at_zero(prox: ProxFunction, gradient: jax.Array) -> jax.Array:
    """Return the part of `−gradient` that lies outside the penalty's subdifferential at 0."""
    # A tiny step depends only on the slope at 0, even for a non-convex penalty.
    step_size = 2.0**-30 / jnp.maximum(compute_max_norm(gradient), 2.0**-20)
    return prox(-step_size * gradient, step_size) / step_size
