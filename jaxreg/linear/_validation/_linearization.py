"""The derivatives of the objective at one fit, which a leave-one-out Newton step needs.

A coefficient is *free* if it is neither at a kink of the penalty, such as 0 under L1, nor on a
bound. The Newton step moves only free coefficients. All of this runs in float64.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import Scalar
from jaxreg.linear._solving._scaled_penalty import bind_penalty
from jaxreg.penalties import L2, sum_gradients
from jaxreg.solvers import MakePenalty

_TINY = 1e-100
_HESSIAN_BATCH_SIZE = 64


class LinearizedFit:
    """The fit at one strength. Arrays have shape (columns + 1, outputs), the intercept last.

    Attributes:
        index: The index of the strength in its grid.
        is_free: Whether each coefficient is free.
        gradients: The gradients of the loss and of the penalty, stacked along a last axis.
        curvature: The diagonal of the penalty's Hessian, if the penalty is entrywise.
        row_hessians: The Hessian of each row's loss with respect to its predictor, of shape
            (rows, outputs, outputs). None for the Gaussian family, where it is 1.
    """

    def __init__(
        self,
        index: int,
        penalty_arguments: tuple[MakePenalty, np.float64, np.ndarray],
        scales: np.ndarray,
        can_move: np.ndarray,
        loss_gradient: np.ndarray,
        row_hessians: np.ndarray | None,
    ) -> None:
        """Differentiate the penalty, and convert its derivatives to the scale of X.

        Args:
            penalty_arguments: The penalty factory, the strength, and the padded coefficients
                as the penalty sees them, which are `scales` times those of X.
            scales: Shape (padded columns, 1).
            can_move: Shape (columns + 1,). False for a constant column or an absent intercept.
        """
        self.index, self.row_hessians = index, row_hessians
        self._penalty_arguments, self._scales = penalty_arguments, scales
        count, zeros = len(can_move) - 1, np.zeros(loss_gradient.shape[1])
        is_free, gradient, curvature = (
            np.asarray(x).reshape(len(scales), -1)[:count]
            for x in _differentiate_penalty(*penalty_arguments)
        )
        scales = scales[:count]
        self.is_free = np.vstack([is_free, zeros == 0]) & can_move[:, None]
        self.gradients = np.dstack([loss_gradient, np.vstack([scales * gradient, zeros])])
        self.curvature = np.vstack([self.is_free[:-1] * scales**2 * curvature, zeros])

    @property
    def relative_curvature(self) -> np.ndarray:
        return self.curvature / (self.curvature.max() or 1)

    def is_proportional_to(self, other: "LinearizedFit") -> bool:
        """Return whether `other` has the same free set, and `curvature` up to a factor."""
        return np.array_equal(self.is_free, other.is_free) and np.allclose(
            self.relative_curvature, other.relative_curvature, 1e-9, 0
        )

    def compute_penalty_hessian(self) -> np.ndarray:
        """Return the penalty's full Hessian over the free coefficients, ordered by output."""
        outputs, columns = np.nonzero(self.is_free.T)
        is_coef = columns < len(self.is_free) - 1
        entries = (columns * self.is_free.shape[1] + outputs)[is_coef]
        # Batches of one size reuse one compiled program.
        batch_count = -(-len(entries) // _HESSIAN_BATCH_SIZE)
        rows = [
            np.asarray(_compute_hessian_rows(*self._penalty_arguments, batch))[:, entries]
            for batch in np.resize(entries, (batch_count, _HESSIAN_BATCH_SIZE))
        ]
        block = np.vstack([np.zeros((0, len(entries))), *rows])[: len(entries)]
        hessian, factors = np.zeros((len(columns),) * 2), self._scales[columns[is_coef], 0]
        hessian[np.ix_(is_coef, is_coef)] = block * factors * factors[:, None]
        return hessian


def _compute_gradient(make_penalty: MakePenalty, strength: Scalar, w: jax.Array) -> jax.Array:
    return sum_gradients(bind_penalty(make_penalty(strength), w), {0: w}).get(0, 0 * w)


@functools.partial(jax.jit, static_argnums=0)
def _differentiate_penalty(
    make_penalty: MakePenalty, strength: Scalar, w: jax.Array
) -> tuple[jax.Array, ...]:
    """Return the free mask of `w`, the penalty's gradient, and the row sums of its Hessian."""
    is_fixed = jnp.zeros(w.shape, bool)
    for term in bind_penalty(make_penalty(strength), w):
        if term.term.is_constraint:
            # Rescaling can round a coefficient off its bound, so probe both sides of it.
            for probe in (w + sign * (1e-5 * abs(w) + _TINY) for sign in (1, -1)):
                is_fixed |= term.prox({0: probe}, jnp.ones(()))[0] != probe
        elif not isinstance(term.term, L2):
            is_fixed |= (w == 0) & (term.prox({0: w + _TINY}, jnp.ones(()))[0] == 0)
    gradient_fn = functools.partial(_compute_gradient, make_penalty, strength)
    return ~is_fixed, *jax.jvp(gradient_fn, (w,), (jnp.ones_like(w),))


@functools.partial(jax.jit, static_argnums=0)
def _compute_hessian_rows(
    make_penalty: MakePenalty, strength: Scalar, w: jax.Array, entries: jax.Array
) -> jax.Array:
    """Return the rows of the penalty's Hessian at `w` for the flat indices `entries`."""
    _, jvp_fn = jax.linearize(functools.partial(_compute_gradient, make_penalty, strength), w)
    basis = jax.nn.one_hot(entries, w.size, dtype=w.dtype).reshape(-1, *w.shape)
    return jax.vmap(jvp_fn)(basis).reshape(len(entries), -1)
