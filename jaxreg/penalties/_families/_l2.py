"""Defines `L2`, the ridge penalty. It is quadratic, so it folds into other proximal maps."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxreg._core import NON_NEGATIVE, Scalar, compute_squared_modulus, compute_weighted_sum
from jaxreg.penalties._penalty import Penalty
from jaxreg.penalties._settings import Setting, convert_lambda, parse_setting, scale_setting


class L2(Penalty):
    """The ridge penalty, strength/2 · Σ(w − center)².

    A gradient step multiplies w by 1 − lr·strength, as `weight_decay` does in Optax.

    Args:
        strength: At least 0: a number, an array, a pytree of them or a schedule. A dict may
            have path globs as keys, as in `{"*/embedding": 0.0, "*": 0.1}`.
        center: A tree like the parameters to shrink towards instead of zero, such as
            pretrained weights. It is copied.
        where: The leaves that it applies to; see `select`. The weights by default.
        allow_empty: Accept a selection that matches nothing.

    References:
        Hoerl and Kennard (1970), "Ridge Regression: Biased Estimation for Nonorthogonal
        Problems".

    Examples:
        >>> float(L2(0.1)({"w": jnp.array([3.0, 4.0]), "b": jnp.array(100.0)}))
        1.25
    """

    strength: Setting
    center: Setting = None

    entrywise: ClassVar[bool] = True

    @classmethod
    def from_lambda(cls, lam: Setting, num_examples: Scalar, **options: Any) -> Self:
        """Create the penalty λ/(2m) · Σw².

        Args:
            lam: λ, at least 0.
            num_examples: m, the size of the training set, not of a batch.
            options: Further arguments of `L2`, such as `where`.

        Returns:
            An `L2` of strength λ/m.

        Examples:
            >>> L2.from_lambda(5.0, 10)
            L2(strength=0.5)
        """
        return cls(convert_lambda(lam, num_examples, 1.0), **options)

    @classmethod
    def from_alpha_squared(cls, alpha_squared: Setting, **options: Any) -> Self:
        """Create the penalty α² · Σw².

        Args:
            alpha_squared: α², at least 0.
            options: Further arguments of `L2`, such as `where`.

        Returns:
            An `L2` of strength 2α².

        Examples:
            >>> L2.from_alpha_squared(0.25)
            L2(strength=0.5)
        """
        setting = parse_setting("alpha_squared", alpha_squared, NON_NEGATIVE)
        return cls(scale_setting(setting, 2.0), **options)

    @property
    def has_prox(self) -> bool:
        return True

    def leaf_value(self, w: jax.Array) -> jax.Array:
        offset = w if self.center is None else w - jnp.asarray(self.center, w.dtype)
        return compute_weighted_sum(0.5 * self.strength, compute_squared_modulus(offset))

    def leaf_quadratic(self) -> tuple[jax.Array, jax.Array | None]:
        return self.strength, self.center
