"""Implicit differentiation of a solution.

A solution x satisfies the fixed-point equation x = prox(x − t·∇f(x), t), whose inner part
x − t·∇f(x) is the *forward step*. Differentiating this equation instead of the solver's
iterations costs one linear solve, whatever the number of iterations.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg

from jaxreg.solvers._proximal_gradient import CompositeProblem

type _LinearMap = Callable[[jax.Array], jax.Array]


def attach_implicit_derivatives(
    problem: CompositeProblem, solution: jax.Array, step_size: jax.Array
) -> jax.Array:
    """Return `solution`, differentiable in every value that `problem` closes over."""

    def take_forward_step(x: jax.Array) -> jax.Array:
        return x - step_size * problem.smooth_and_gradient(x)[1]

    def compute_residual(x: jax.Array) -> jax.Array:
        return x - problem.prox(take_forward_step(x), step_size)

    def solve_tangent(system: _LinearMap, rhs: jax.Array) -> jax.Array:
        # With J the Jacobian of the prox and B that of the forward step, both symmetric, the
        # system is I − JB. Its inverse is I + J·S⁺·JB for S = J − JBJ, which is positive
        # semi-definite at a minimum, so conjugate gradients apply.
        forward_point, b = jax.linearize(take_forward_step, solution)
        _, j = jax.linearize(lambda z: problem.prox(z, step_size), forward_point)

        def apply_projected_inverse(v: jax.Array) -> jax.Array:
            return j(_solve_semidefinite(lambda u: j(u - b(j(u))), j(v)))

        return jax.lax.custom_linear_solve(
            system,
            rhs,
            lambda _, v: v + apply_projected_inverse(b(v)),
            lambda _, v: v + b(apply_projected_inverse(v)),
        )

    return jax.lax.custom_root(compute_residual, solution, lambda _, x: x, solve_tangent)


def _solve_semidefinite(matvec: _LinearMap, rhs: jax.Array) -> jax.Array:
    """Solve `matvec(x) = rhs`, or return NaN if no x exists, as at a non-isolated optimum."""
    eps = float(jnp.finfo(rhs.dtype).eps)
    scale = jnp.maximum(jnp.max(jnp.abs(rhs)), 1e-30)
    rhs = rhs / scale
    x, _ = cg(matvec, rhs, tol=eps**0.75, maxiter=min(10 * rhs.size + 100, 10_000))
    is_solved = jnp.linalg.norm(matvec(x) - rhs) <= 1e-2 * jnp.linalg.norm(rhs)
    return jnp.where(is_solved, scale * x, jnp.nan)
