"""Defines non-convex sparse penalties, whose slope decreases so that large weights shrink less.

For a large step size, the proximal problem is non-convex too and has two local minimizers. Each
`shrunk` returns the global minimizer at every step size.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxreg._core import POSITIVE, Interval
from jaxreg.penalties._families._sparse import SparsePenalty
from jaxreg.penalties._settings import Setting


def _select_minimizer(
    penalty: SparsePenalty, size: jax.Array, step: jax.Array, low: jax.Array, high: jax.Array
) -> jax.Array:
    """Return the candidate, `low` or `high`, with the lower proximal objective.

    If the comparison is NaN, `high` is returned, so that a NaN in `size` propagates.
    """
    decrease = (high - low) * (size - (high + low) / 2)
    return jnp.where(decrease <= step * (penalty.cost(high) - penalty.cost(low)), low, high)


class LogSum(SparsePenalty):
    """The log-sum penalty, `strength · Σ log(1 + |w|/eps)`.

    It is not convex: it produces zeros, and shrinks large weights less than small ones.

    Args:
        strength: At least 0: a number, an array, a pytree of them or a schedule.
        eps: Above 0. Well below this magnitude, it acts like `L1` with strength/eps.
        where: The leaves that it applies to; see `select`. The weights by default.
        allow_empty: Accept a selection that matches nothing.

    References:
        Candès, Wakin and Boyd (2008), "Enhancing Sparsity by Reweighted ℓ1 Minimization", arXiv
        0711.1612.

    Examples:
        >>> round(float(LogSum(1.0, eps=1.0)(jnp.array([1.0]))), 4)
        0.6931
    """

    strength: Setting
    eps: Setting = dataclasses.field(metadata={"range": POSITIVE})

    def cost(self, size: jax.Array) -> jax.Array:
        return self.strength * jnp.log1p(size / self.eps)

    def shrunk(self, size: jax.Array, step_size: jax.Array) -> jax.Array:
        t, eps = step_size * self.strength, self.eps
        # The larger root of x² − (size − eps)x + t − size·eps, without cancellation.
        discriminant = (size + eps) ** 2 - 4 * t
        has_root = ~(discriminant <= 0)
        sqrt_discriminant = jnp.sqrt(jnp.where(has_root, discriminant, 1))
        root = jnp.where(
            size >= eps,
            (size - eps + sqrt_discriminant) / 2,
            2 * (size * eps - t) / (jnp.abs(eps - size) + sqrt_discriminant),
        )
        root = jnp.where(has_root, jnp.maximum(root, 0), 0)
        is_zero_local_minimum = size * eps < t
        best = _select_minimizer(self, size, step_size, 0 * root, root)
        return jnp.where(is_zero_local_minimum, best, root)


class MCP(SparsePenalty):
    """The minimax concave penalty, which produces zeros and does not shrink large weights.

    It is `Σ φ(|w|)`, where φ(t) = st − t²/(2γ) up to t = γs, and γs²/2 from there on.

    Args:
        strength: s, at least 0: a number, an array, a pytree of them or a schedule.
        gamma: γ, above 0. The larger it is, the closer the penalty is to `L1`.
        where: The leaves that it applies to; see `select`. The weights by default.
        allow_empty: Accept a selection that matches nothing.

    References:
        Zhang (2010), "Nearly Unbiased Variable Selection under Minimax Concave Penalty".

    Examples:
        >>> MCP(1.0, gamma=2.0).prox(jnp.array([0.5, 1.25, 4.0]), 1.0)
        Array([0. , 0.5, 4. ], dtype=float32)
    """

    strength: Setting
    gamma: Setting = dataclasses.field(default=3.0, metadata={"range": POSITIVE})

    def cost(self, size: jax.Array) -> jax.Array:
        plateau_start = self.gamma * self.strength
        clipped = jnp.where(size >= plateau_start, plateau_start, size)
        return clipped * (self.strength - clipped / (2 * self.gamma))

    def shrunk(self, size: jax.Array, step_size: jax.Array) -> jax.Array:
        s, gamma = self.strength, self.gamma
        is_convex = step_size < gamma
        # Firm thresholding if the proximal problem is convex, and else hard thresholding.
        firm = jnp.maximum(size - step_size * s, 0) / jnp.where(
            is_convex, 1 - step_size / gamma, 1
        )
        hard = jnp.where(size <= s * jnp.sqrt(gamma * jnp.maximum(step_size, gamma)), 0, size)
        shrunk = jnp.where(is_convex, jnp.where(size >= gamma * s, size, firm), hard)
        return jnp.where(jnp.isnan(step_size * s * gamma), jnp.nan, shrunk)


class SCAD(SparsePenalty):
    """Smoothly clipped absolute deviation: `L1` on small weights, constant on large ones.

    It is `Σ φ(|w|)`, where φ(t) = st up to t = s, then st − (t − s)²/(2(γ − 1)) up to t = γs,
    and (γ + 1)s²/2 from there on.

    Args:
        strength: s, at least 0: a number, an array, a pytree of them or a schedule.
        gamma: γ, above 2. The larger it is, the closer the penalty is to `L1`.
        where: The leaves that it applies to; see `select`. The weights by default.
        allow_empty: Accept a selection that matches nothing.

    References:
        Fan and Li (2001), "Variable Selection via Nonconcave Penalized Likelihood and its
        Oracle Properties".

    Examples:
        >>> SCAD(1.0, gamma=3.0).prox(jnp.array([0.5, 1.5, 4.0]), 1.0)
        Array([0. , 0.5, 4. ], dtype=float32)
    """

    strength: Setting
    gamma: Setting = dataclasses.field(default=3.7, metadata={"range": Interval(2)})

    def cost(self, size: jax.Array) -> jax.Array:
        s, gamma = self.strength, self.gamma
        clipped = jnp.where(size >= gamma * s, gamma * s, size)
        return s * clipped - jnp.maximum(clipped - s, 0) ** 2 / (2 * (gamma - 1))

    def shrunk(self, size: jax.Array, step_size: jax.Array) -> jax.Array:
        s, gamma = self.strength, self.gamma
        soft = jnp.maximum(size - step_size * s, 0)
        is_convex = step_size < gamma - 1  # Of the proximal problem.
        middle = s + (soft - s) / jnp.where(is_convex, 1 - step_size / (gamma - 1), 1)
        continuous = jnp.where(size >= gamma * s, size, jnp.where(soft <= s, soft, middle))
        low, high = jnp.minimum(soft, s), jnp.maximum(size, gamma * s)
        best = _select_minimizer(self, size, step_size, low, high)
        return jnp.where(is_convex, continuous, best)
