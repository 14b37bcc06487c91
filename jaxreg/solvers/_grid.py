"""Grids of penalty strengths for regularization paths.

The *max strength* is the smallest strength at which every weight that the penalty can set to
zero is zero at the optimum. The default grid descends geometrically from it. `make_penalty`
maps a strength to a penalty, and `make_prox` maps a strength to that penalty's proximal map.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import (
    NON_NEGATIVE,
    Interval,
    Scalar,
    as_host_array,
    check_count,
    check_scalar,
    get_default_float_dtype,
    is_traced,
)
from jaxreg.penalties import Penalty, check_penalty
from jaxreg.solvers._convergence import get_default_tolerance
from jaxreg.solvers._proximal_gradient import ProxFunction, compute_violation_at_zero

MakePenalty = Callable[[Scalar], Penalty]
type _MakeProx = Callable[[jax.Array], ProxFunction]
type _Bounds = tuple[jax.Array, jax.Array]

# Larger than any practical strength, while its square is still finite in float32.
STRENGTH_UPPER_BOUND = 2.0**55


def check_grid(
    caller: str, make_penalty: MakePenalty, num_strengths: int = 1, min_ratio: float = 0.5
) -> None:
    """Raise if an argument that defines a grid is invalid. `caller` prefixes the messages."""
    if isinstance(make_penalty, Penalty) or not callable(make_penalty):
        raise TypeError(
            f"{caller} needs a function from a strength to a penalty as make_penalty, such as "
            f"the class jaxreg.L1, got {make_penalty!r}."
        )
    check_penalty(make_penalty(1.0), f"{caller}, as the result of make_penalty,")
    check_count("num_strengths", num_strengths)
    check_scalar("min_ratio", min_ratio, Interval(0, 1))


def sort_strengths(strengths: object) -> np.ndarray | jax.Array:
    """Validate `strengths` and sort them in descending order, in NumPy unless traced."""
    xp = jnp if any(map(is_traced, jax.tree.leaves(strengths))) else np
    if xp is np:
        strengths = as_host_array("strengths", strengths)
        NON_NEGATIVE.check_as_float("strengths", strengths)
    values = xp.asarray(strengths, get_default_float_dtype())
    if values.ndim != 1 or not values.size:
        raise ValueError(f"strengths must be a non-empty list, got shape {values.shape}.")
    return -xp.sort(-values)


def get_grid_start(max_strength: jax.Array) -> jax.Array:
    """Return `max_strength`, or 1 if it is 0, where every strength gives the same fit."""
    return jnp.where(max_strength == 0, 1, max_strength)


def make_relative_grid(num_strengths: int, min_ratio: float) -> np.ndarray:
    """Return the default grid as fractions of its largest strength."""
    return np.geomspace(1, min_ratio, num_strengths, dtype=get_default_float_dtype())


def find_zeroable_entries(make_prox: _MakeProx, x: jax.Array) -> jax.Array:
    """Return a mask of the entries of `x` that a large enough strength sets to exactly zero."""
    prox, ones = make_prox(jnp.asarray(STRENGTH_UPPER_BOUND, x.dtype)), jnp.ones_like(x)
    step_size = jnp.ones((), x.dtype)
    return (prox(ones, step_size) == 0) & (prox(-ones, step_size) == 0)


def find_max_strength(make_prox: _MakeProx, gradient: jax.Array, mask: jax.Array) -> jax.Array:
    """Return the smallest strength at which zero is optimal for the entries in `mask`.

    `gradient` is the loss gradient with those entries at zero. The search is a bisection in
    log scale that calls only the proximal map, so it works for any increasing `make_penalty`.
    """
    gradient = jnp.where(mask, gradient, 0)

    def is_zero_optimal(strength: jax.Array) -> jax.Array:
        return ~jnp.any(mask & (compute_violation_at_zero(make_prox(strength), gradient) != 0))

    def bisect_bounds(bounds: _Bounds, _: None) -> tuple[_Bounds, None]:
        low, high = bounds
        middle = jnp.sqrt(low) * jnp.sqrt(high)
        is_enough = is_zero_optimal(middle)
        return (jnp.where(is_enough, low, middle), jnp.where(is_enough, middle, high)), None

    info, high = jnp.finfo(gradient.dtype), jnp.asarray(STRENGTH_UPPER_BOUND, gradient.dtype)
    (_, high), _ = jax.lax.scan(bisect_bounds, (high**-2, high), length=info.nmant + 9)
    # The margin covers the solver's tolerance, so that a solve at the result gives all zeros.
    margin = 1 + 4 * get_default_tolerance(gradient.dtype)
    return jnp.where(is_zero_optimal(0 * high), 0, margin * high)
