"""The response families of generalized linear models: their losses and link functions.

The linear predictor `eta` and the targets `y` have shape (rows, outputs). The multinomial
family has one output per class and one-hot targets. The other families have a single output.
"""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.linear._tables._conversion import Array

# 1 GiB in float32.
_MAX_CLASS_ENTRIES = 2**28


@dataclasses.dataclass(frozen=True)
class ResponseFamily:
    """The Gaussian family, which is also the base class of the others."""

    name: ClassVar[str] = "gaussian"
    is_classifier: ClassVar[bool] = False

    def compute_loss(self, eta: jax.Array, y: jax.Array) -> jax.Array:
        """Return the loss of each row."""
        return 0.5 * (eta - y)[:, 0] ** 2

    def compute_gradient(self, eta: jax.Array, y: jax.Array) -> jax.Array:
        """Return the derivative of each row's loss with respect to `eta`."""
        return self.compute_mean(eta) - y

    def compute_curvature(self, eta: jax.Array) -> jax.Array:
        """Return the second derivative of each row's loss, or an upper bound for it."""
        return jnp.ones_like(eta)

    def compute_mean(self, eta: jax.Array) -> jax.Array:
        """Return the mean response at `eta`: the inverse of `apply_link`."""
        return eta

    def apply_link(self, mean: jax.Array) -> jax.Array:
        """Return the linear predictor whose mean response is `mean`."""
        return mean

    def average_offset(self, offset: jax.Array, weights: jax.Array) -> jax.Array:
        """Return the constant with about the same effect as `offset`. `weights` sum to 1."""
        return jnp.sum(weights * offset, 0)

    def get_gradient_scale(self, eta: jax.Array, eta0: jax.Array, y: jax.Array) -> jax.Array:
        """Return per-row values whose root mean square `tol` is relative to.

        `eta0` is the predictor of the intercept-only model.
        """
        # A classifier's gradients all vanish as it separates the classes. Measuring against
        # the current gradients keeps that from counting as convergence.
        return self.compute_gradient(eta if self.is_classifier else eta0, y)

    def check_responses(self, y: np.ndarray) -> None:
        """Raise if `y`, the finite responses with a positive weight, is invalid."""

    def encode_targets(self, y: Array, x_shape: tuple[int, ...]) -> Array:
        """Return the response vector `y` with shape (rows, outputs)."""
        return y[:, None]

    def _check_values(self, y: np.ndarray, is_invalid: np.ndarray, expected: str) -> None:
        """Raise if `is_invalid` marks an entry of `y`, or if a classifier has one class."""
        prefix = f"The {self.name} family needs"
        if is_invalid.any():
            raise ValueError(f"{prefix} {expected}, but y has {y[is_invalid][0]:g}.")
        if self.is_classifier and y.min() == y.max():
            raise ValueError(f"{prefix} two classes, but y has only {y[0]:g}.")


class BinomialFamily(ResponseFamily):
    name = "binomial"
    is_classifier = True

    def compute_loss(self, eta: jax.Array, y: jax.Array) -> jax.Array:
        return jax.nn.softplus((1 - 2 * y) * eta)[:, 0]

    def compute_gradient(self, eta: jax.Array, y: jax.Array) -> jax.Array:
        # Unlike sigmoid(eta) − y, this form has no cancellation at large |eta|.
        return (1 - 2 * y) * jax.nn.sigmoid((1 - 2 * y) * eta)

    def compute_curvature(self, eta: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(eta) * jax.nn.sigmoid(-eta)

    def compute_mean(self, eta: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(eta)

    def apply_link(self, mean: jax.Array) -> jax.Array:
        return _compute_safe_log(mean) - _compute_safe_log(1 - mean)

    def check_responses(self, y: np.ndarray) -> None:
        self._check_values(y, y != np.floor(y), "two classes, as names or integers")


class MultinomialFamily(ResponseFamily):
    name = "multinomial"
    is_classifier = True

    def compute_loss(self, eta: jax.Array, y: jax.Array) -> jax.Array:
        margins = eta - jnp.sum(eta * y, 1, keepdims=True)
        return jax.nn.softplus(jax.nn.logsumexp(jnp.where(y == 1, -jnp.inf, margins), 1))

    def compute_gradient(self, eta: jax.Array, y: jax.Array) -> jax.Array:
        other_probabilities = (1 - y) * jax.nn.softmax(eta)
        return other_probabilities - y * jnp.sum(other_probabilities, 1, keepdims=True)

    def compute_mean(self, eta: jax.Array) -> jax.Array:
        return jax.nn.softmax(eta)

    def apply_link(self, mean: jax.Array) -> jax.Array:
        return _compute_safe_log(mean) - jnp.mean(_compute_safe_log(mean))

    def check_responses(self, y: np.ndarray) -> None:
        self._check_values(y, y != np.floor(y), "names or integer labels")

    def encode_targets(self, y: Array, x_shape: tuple[int, ...]) -> Array:
        """One-hot encode `y`, which must be concrete because it sets the number of outputs."""
        y = np.asarray(y)
        class_count, limit = int(y.max()) + 1, _MAX_CLASS_ENTRIES // max(x_shape)
        if class_count > limit:
            raise ValueError(
                f"y has {class_count:,} distinct labels, but the limit for X of shape "
                f"{x_shape} is {limit:,}: the multinomial solver stores several arrays of "
                "max(rows, features) × classes entries, at most 2**28 each. Merge rare "
                'classes, or pass family="gaussian" or "poisson" if y is a quantity.'
            )
        return y[:, None] == np.arange(y.max() + 1)


class PoissonFamily(ResponseFamily):
    name = "poisson"

    def compute_loss(self, eta: jax.Array, y: jax.Array) -> jax.Array:
        """Return half the deviance of each row, which is 0 for a perfect fit."""
        log_ratio = eta - jnp.log(jnp.where(y == 0, 1, y))
        return jnp.where(y == 0, jnp.exp(eta), y * (jnp.expm1(log_ratio) - log_ratio))[:, 0]

    def compute_mean(self, eta: jax.Array) -> jax.Array:
        return jnp.exp(eta)

    compute_curvature = compute_mean

    def apply_link(self, mean: jax.Array) -> jax.Array:
        return _compute_safe_log(mean)

    def average_offset(self, offset: jax.Array, weights: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(offset, 0, weights)

    def get_gradient_scale(self, eta: jax.Array, eta0: jax.Array, y: jax.Array) -> jax.Array:
        # The rounding error of exp(eta) grows with eta.
        return y * jnp.maximum(_compute_safe_log(y), 1)

    def check_responses(self, y: np.ndarray) -> None:
        self._check_values(y, y < 0, "non-negative counts")
        if not y.any():
            raise ValueError("The poisson family needs a positive count, but y is all 0.")


def _compute_safe_log(x: jax.Array) -> jax.Array:
    """Return a finite log of `x`, which is 0 for a class that a training fold lacks."""
    return jnp.log(jnp.maximum(x, 1e-20))


GAUSSIAN, MULTINOMIAL = ResponseFamily(), MultinomialFamily()
_FAMILIES = {x.name: x for x in (GAUSSIAN, BinomialFamily(), MULTINOMIAL, PoissonFamily())}


def get_family(name: str) -> ResponseFamily:
    if name not in _FAMILIES:
        raise ValueError(f"family must be one of {', '.join(_FAMILIES)}, got {name!r}.")
    return _FAMILIES[name]
