"""Defines `L1`, and the base of all penalties that depend only on each magnitude `|w|`.

They are not differentiable at zero, which is why their proximal maps produce exact zeros. That
of `L1` is soft thresholding.
"""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxreg._core import Scalar, compute_modulus, compute_weighted_sum, multiply_by_real
from jaxreg.penalties._penalty import Penalty
from jaxreg.penalties._settings import Setting, convert_lambda


class SparsePenalty(Penalty):
    """The penalty `Σ φ(|w|)` for an increasing φ. A family overrides `cost` and `shrunk`.

    This class handles signs, complex numbers and the gradient at zero. For these families,
    `proximal` uses a faster update rule that is also valid for non-convex φ.

    Args:
        where: The leaves that it applies to; see `select`. The weights by default.
        allow_empty: Accept a selection that matches nothing.

    Examples:
        >>> class Lasso(SparsePenalty):
        ...     strength: float
        ...     def cost(self, size):
        ...         return self.strength * size
        ...     def shrunk(self, size, step_size):
        ...         return jnp.maximum(size - step_size * self.strength, 0)
        >>> Lasso(0.5).prox(jnp.array([-2.0, 0.25]), 1.0).tolist()
        [-1.5, 0.0]
    """

    entrywise: ClassVar[bool] = True

    def cost(self, size: jax.Array) -> jax.Array:
        """Compute the penalty on each entry. Every family overrides this.

        Args:
            size: `|w|`, an array.

        Returns:
            φ(size), entry by entry.

        Examples:
            >>> jaxreg.MCP(1.0, gamma=2.0).cost(jnp.array([1.0, 5.0])).tolist()
            [0.75, 1.0]
        """
        raise NotImplementedError(f"{type(self).__name__} must define cost.")

    def shrunk(self, size: jax.Array, step_size: jax.Array) -> jax.Array:
        """Apply the proximal map to each entry's magnitude. Every family overrides this.

        Args:
            size: `|w|`, an array.
            step_size: A scalar, or one for each entry.

        Returns:
            The x ≥ 0 that minimizes ½(x − size)² + step_size · φ(x), entry by entry.

        Examples:
            >>> jaxreg.L1(1.0).shrunk(jnp.array([2.0, 0.25]), 0.5).tolist()
            [1.5, 0.0]
        """
        raise NotImplementedError(f"{type(self).__name__} must define shrunk.")

    def slope(self, size: jax.Array) -> jax.Array:
        """Differentiate `cost`.

        Args:
            size: `|w|`, an array.

        Returns:
            φ′(size), entry by entry. At 0 it is the slope from the right.

        Examples:
            >>> jaxreg.MCP(1.0, gamma=2.0).slope(jnp.array([0.0, 1.0, 5.0])).tolist()
            [1.0, 0.5, 0.0]
        """
        return jax.jvp(self.cost, (size,), (jnp.ones_like(size),))[1]

    def leaf_value(self, w: jax.Array) -> jax.Array:
        return self.cost(compute_modulus(w))

    def leaf_prox(self, w: jax.Array, step_size: jax.Array) -> jax.Array:
        size = self.shrunk(jnp.abs(w), step_size)
        # `jnp.where` turns -0.0 into 0.0.
        return jnp.where(size == 0, 0, multiply_by_real(size, jnp.sign(w)))


class L1(SparsePenalty):
    """The lasso penalty, strength · Σ|w|. Apply it with `proximal` to get exact zeros.

    Its proximal map moves each entry towards 0 by step_size · strength, and stops at 0.

    Args:
        strength: At least 0: a number, an array, a pytree of them or a schedule.
        where: The leaves that it applies to; see `select`. The weights by default.
        allow_empty: Accept a selection that matches nothing.

    References:
        Tibshirani (1996), "Regression Shrinkage and Selection via the Lasso".

    Examples:
        >>> L1(0.5).prox(jnp.array([2.0, -0.25]), 1.0)
        Array([1.5, 0. ], dtype=float32)
    """

    strength: Setting

    @classmethod
    def from_lambda(cls, lam: Setting, num_examples: Scalar, **options: Any) -> Self:
        """Create the penalty λ/(2m) · Σ|w|, which includes a factor of ½.

        Args:
            lam: λ, at least 0.
            num_examples: m, the size of the training set, not of a batch.
            options: Further arguments of `L1`, such as `where`.

        Returns:
            An `L1` of strength λ/(2m).

        Examples:
            >>> float(L1.from_lambda(2.0, 4)(jnp.array([1.0, -3.0])))
            1.0
        """
        return cls(convert_lambda(lam, num_examples, 0.5), **options)

    def cost(self, size: jax.Array) -> jax.Array:
        return self.strength * size

    def shrunk(self, size: jax.Array, step_size: jax.Array) -> jax.Array:
        return jnp.maximum(size - step_size * self.strength, 0)

    def leaf_value(self, w: jax.Array) -> jax.Array:
        return compute_weighted_sum(self.strength, compute_modulus(w))

    def leaf_prox(self, w: jax.Array, step_size: jax.Array) -> jax.Array:
        if jnp.iscomplexobj(w):
            return super().leaf_prox(w, step_size)
        # Runs in every solver iteration, with a third of the operations of the general form.
        threshold = step_size * self.strength
        return w - jnp.clip(w, -threshold, threshold)

    def follows(self, other: Penalty) -> bool:
        return isinstance(other, L1)
