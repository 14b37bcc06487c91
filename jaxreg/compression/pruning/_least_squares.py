"""Refits a kernel by damped least squares, without some of its weights or of its inputs.

*Damping* is a ridge penalty on the change of the kernel, which pulls it towards the old
weights.
"""

import jax
import jax.numpy as jnp

from jaxreg.compression.calibration import LayerStatistics, ScaledProblem, scale_inputs

_REFIT_STEP_COUNT = 10
# Plain generalized cross-validation interpolates if there are about as many rows as inputs. Kim
# and Gu (2004), "Smoothing spline Gaussian regression", weight each degree of freedom by this.
_GCV_INFLATION = 1.4


def refit_masked(
    problem: ScaledProblem, damping: jax.Array, start: jax.Array, is_kept: jax.Array
) -> jax.Array:
    """Refit the weights `is_kept` from `start`, by conjugate gradients for each output."""

    def apply_hessian(x: jax.Array) -> jax.Array:
        return jnp.where(is_kept, problem.gram @ x + damping * x, 0)

    def dot_columns(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.sum(a * b, 1, keepdims=True)

    def divide_safely(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(b > 1e-30, a / b, 0)

    def run_step(_: int, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        x, residual, direction = state
        product, squared_norm = apply_hessian(direction), dot_columns(residual, residual)
        alpha = divide_safely(squared_norm, dot_columns(direction, product))
        x, residual = x + alpha * direction, residual - alpha * product
        beta = divide_safely(dot_columns(residual, residual), squared_norm)
        return x, residual, residual + beta * direction

    start = jnp.where(is_kept, start, 0)
    residual = jnp.where(is_kept, problem.cross, 0) + apply_hessian(problem.kernel - start)
    return jax.lax.fori_loop(0, _REFIT_STEP_COUNT, run_step, (start, residual, residual))[0]


@jax.jit
def refit_kept_inputs(
    kernel: jax.Array, statistics: LayerStatistics, kept: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return `kernel` refitted to read only the inputs `kept`, and the change of its bias.

    Generalized cross-validation (GCV) selects the damping, so an exact refit gets almost none.
    """
    problem = scale_inputs(statistics, kernel)
    removed = problem.kernel.at[:, kept].set(0)
    removed_cross = problem.gram @ removed
    error = statistics.squared_error + jnp.sum(removed * (2 * problem.cross + removed_cross))
    values, vectors = jnp.linalg.eigh(problem.gram[:, kept][:, :, kept])
    values = jnp.maximum(values, 0)[..., None]
    rhs = vectors.mT @ (problem.cross + removed_cross)[:, kept]

    dampings = jnp.geomspace(1e-5, 100, 29, dtype=kernel.dtype)
    damped = values + dampings[None, None]
    explained = jnp.sum(rhs**2, 2, keepdims=True) * (damped + dampings[None, None]) / damped**2
    unexplained = jnp.maximum(error - explained.sum((0, 1)), 1e-6 * error)
    degrees_of_freedom = jnp.mean(jnp.sum(values / damped, 1), 0)
    residual_fraction = 1 - _GCV_INFLATION * degrees_of_freedom / statistics.row_count
    gcv = jnp.where(residual_fraction > 0, unexplained / residual_fraction**2, jnp.inf)
    # Halved, since damping shrinks the output, which harms later layers more than GCV measures.
    damping = dampings[-1 - jnp.argmin(gcv[::-1])] / 2

    change = vectors @ (rhs / (values + damping))
    new = jnp.zeros_like(kernel).at[:, kept].set(problem.kernel[:, kept] + change)
    is_kept = (kernel != 0) & jnp.zeros(kernel.shape[1], bool).at[kept].set(True)[None, :, None]
    # Existing zeros must remain, and the closed form ignores them.
    has_zeros = (kernel[:, kept] == 0).any()
    new = jax.lax.cond(
        has_zeros, lambda: refit_masked(problem, damping, new, is_kept), lambda: new
    )
    return new / problem.scale, statistics.compute_bias_shift(kernel, new / problem.scale)
