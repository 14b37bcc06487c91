"""Selects the zeros of one kernel and refits its other weights, by ADMM.

ADMM alternates between the least-squares dense kernel near a sparse one, and the projection of
that onto the sparsity pattern. The penalty `rho` on their difference grows until they agree, as
in Meng et al. (2024), "ALPS", arXiv 2406.07831. Only the projection depends on the pattern.

For collinear inputs, a pivoted Cholesky factorization of their correlation matrix splits them
into a *basis* and *dependent* inputs. A kernel that reads only the basis has almost the same
outputs, and is a sparser starting point.
"""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxreg.compression.calibration import (
    LayerStatistics,
    Matrices,
    compute_damping,
    scale_inputs,
)
from jaxreg.compression.pruning._least_squares import refit_masked
from jaxreg.compression.pruning._patterns import KernelBudget, WeightPattern
from jaxreg.compression.pruning._schedule import compute_ramp

_STEP_COUNT, _RAMP_STEP_COUNT = 30, 8
_RHO_RANGE = 0.1, 6.0
# The fraction of the squared error that merging inputs must save for its result to be used.
_MIN_IMPROVEMENT = 0.2
# The fraction of an input's variance that may remain unexplained: for exact and near copies.
_TOLERANCES = (1e-5, 1e-2)
# With fewer rows for each coefficient, a dependence may hold only on the calibration rows.
_ROWS_PER_COEFFICIENT = 16
_MIN_COEFFICIENT = 0.02
# Below this fraction of dependent inputs, as after LayerNorm, a second solve gains little.
_MIN_DEPENDENT_FRACTION = 0.01
# Merged weights stay non-zero, so that the solver can still keep an exact number of weights.
_DEPENDENT_FACTOR, _INACTIVE_FACTOR = 1e-5, 1e-3


def prune_kernel(
    pattern: WeightPattern,
    budget: KernelBudget,
    kernel: Matrices,
    statistics: LayerStatistics,
    importance: np.ndarray,
    distinct_row_count: int,
) -> tuple[Matrices, Matrices]:
    """Return `kernel` pruned to `budget`, and the change of its bias.

    ADMM treats copies of an input equally, and so keeps all or none of them. If inputs are
    collinear, it therefore also runs from an equivalent kernel that reads only a basis of them.

    Args:
        importance: The importance of each output, of shape (groups, 1, outputs).
    """
    # Clip `importance` to [0.05, 20]: it is a noisy estimate, and must not exclude any output.
    output_weights = np.clip(importance / (importance.mean() or 1), 0.05, 20) ** 0.5
    best = _run_admm(pattern, budget, kernel, statistics, output_weights)
    gram, cross, kernel = map(np.asarray, (statistics.gram, statistics.cross, kernel))
    is_inactive = np.diagonal(gram, axis1=1, axis2=2)[..., None] <= 0

    def compute_loss(new: Matrices) -> tuple[float, float]:
        """Return the squared error of `new` up to a constant, and its quadratic term."""
        change = np.asarray(new) - kernel
        quadratic = np.sum(change * (gram @ change), dtype=float)
        return quadratic - 2 * np.sum(change * cross, dtype=float), quadratic

    for start in _merge_collinear_inputs(gram, kernel, distinct_row_count, pattern.run_length):
        shifted = statistics._replace(cross=cross - gram @ (start - kernel))
        new, _ = _run_admm(pattern, budget, start, shifted, output_weights)
        # The remaining weights of an input that is always zero keep their original values.
        new = np.where(is_inactive & (np.asarray(new) != 0), kernel, new)
        loss, quadratic = compute_loss(best[0])
        if compute_loss(new)[0] < loss - _MIN_IMPROVEMENT * quadratic:
            best = new, statistics.compute_bias_shift(kernel, new)
    return best


@functools.partial(jax.jit, static_argnums=0)
def _run_admm(
    pattern: WeightPattern,
    budget: KernelBudget,
    kernel: jax.Array,
    statistics: LayerStatistics,
    output_weights: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Return the pruned `kernel`, whose existing zeros remain, and the change of its bias."""
    problem, damping = scale_inputs(statistics, kernel), compute_damping(statistics)
    is_nonzero = kernel != 0
    values, vectors = jnp.linalg.eigh(problem.gram)
    values = jnp.maximum(values, 0)[..., None] + damping
    rhs = values * (vectors.mT @ problem.kernel) + vectors.mT @ problem.cross
    # Damping raises every eigenvalue, so `rho` is scaled to match.
    rhos = jnp.geomspace(*_RHO_RANGE, _STEP_COUNT, dtype=kernel.dtype) * (1 + damping)

    def run_step(step: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        (sparse, dual, _), rho = state, rhos[step]
        dense = vectors @ ((rhs + vectors.mT @ (rho * sparse - dual)) / (values + rho))
        unprojected = dense + dual / rho
        scores = jnp.where(is_nonzero, output_weights * unprojected**2, 0).astype(jnp.float32)
        ramp = compute_ramp(step + 1, _RAMP_STEP_COUNT).astype(jnp.float32)
        is_last = step == _STEP_COUNT - 1
        is_kept = is_nonzero & pattern.compute_kernel_mask(scores, budget, ramp, is_last)
        sparse = jnp.where(is_kept, unprojected, 0)
        return sparse, dual + rho * (dense - sparse), is_kept

    initial = problem.kernel, jnp.zeros_like(kernel), is_nonzero
    sparse, _, is_kept = jax.lax.fori_loop(0, _STEP_COUNT, run_step, initial)
    new = refit_masked(problem, damping, sparse, is_kept) / problem.scale
    return new, statistics.compute_bias_shift(kernel, new)


def _merge_collinear_inputs(
    gram: np.ndarray, kernel: np.ndarray, distinct_row_count: int, run_length: int
) -> Iterator[np.ndarray]:
    """Yield kernels with about the outputs of `kernel`, and tiny weights on dependent inputs.

    Args:
        gram: The Gram matrix of the inputs, of shape (groups, inputs, inputs).
        distinct_row_count: The number of distinct rows that `gram` was estimated from.
        run_length: The M of N:M, or else 1. The basis is spread evenly over the runs.
    """
    previous_count = 0
    for tolerance in _TOLERANCES:
        merged, dependent_count = kernel.copy(), 0
        for group_gram, weights in zip(gram, merged, strict=True):
            basis, dependent, coefficients = _find_dependent_inputs(
                group_gram, tolerance, distinct_row_count, run_length
            )
            weights[basis] += (1 - _DEPENDENT_FACTOR) * coefficients @ weights[dependent]
            weights[dependent] *= _DEPENDENT_FACTOR
            weights[np.diag(group_gram) <= 0] *= _INACTIVE_FACTOR
            dependent_count += len(dependent)
        if dependent_count - previous_count >= _MIN_DEPENDENT_FRACTION * gram[..., 0].size:
            previous_count = dependent_count
            # A zero in the result would be treated as an existing zero, and stay pruned.
            merged = np.where(merged == 0, _DEPENDENT_FACTOR * kernel, merged)
            yield np.where(kernel == 0, 0, merged)


def _find_dependent_inputs(
    gram: np.ndarray, tolerance: float, distinct_row_count: int, run_length: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the basis, the dependent inputs, and the coefficients that relate them."""
    # Of equal pivots, LAPACK takes the first. The copy with the largest variance is the safest.
    variances = np.diag(gram).astype(float)
    inputs = np.argsort(-variances, stable=True)[: np.count_nonzero(variances > 0)]
    scales = np.sqrt(variances[inputs]) * np.linspace(1, 1.001, len(inputs))
    if len(inputs) < 2:
        return inputs, inputs[:0], np.zeros((len(inputs), 0))
    correlation = gram[np.ix_(inputs, inputs)] / scales / scales[:, None]
    factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(correlation, tolerance)
    inputs, scales = inputs[pivots - 1], scales[pivots - 1]
    coefficients = scipy.linalg.solve_triangular(factor[:rank, :rank], factor[:rank, rank:])
    support_sizes = np.count_nonzero(abs(coefficients) > _MIN_COEFFICIENT, axis=0)
    is_reliable = _ROWS_PER_COEFFICIENT * np.maximum(support_sizes, 1) <= distinct_row_count
    coefficients = (coefficients * scales[rank:] / scales[:rank, None])[:, is_reliable]
    basis, dependent = inputs[:rank], inputs[rank:][is_reliable]
    if run_length > 1:
        copies = np.flatnonzero(support_sizes[is_reliable] == 1)
        run_counts = np.bincount(basis // run_length, minlength=len(gram) // run_length)
        for column in copies:
            row = np.argmax(abs(coefficients[:, column]) * np.sqrt(variances[basis]))
            old_run, new_run = basis[row] // run_length, dependent[column] // run_length
            if run_counts[old_run] > run_counts[new_run] + 1:
                run_counts[[old_run, new_run]] += -1, 1
                basis[row], dependent[column] = dependent[column], basis[row]
                _swap_basis_input(coefficients, int(row), int(column))
    return basis, dependent, coefficients


def _swap_basis_input(coefficients: np.ndarray, row: int, column: int) -> None:
    """Update `coefficients` in place to swap basis input `row` with dependent `column`."""
    pivot, old_column = coefficients[row, column], coefficients[:, column].copy()
    new_row = coefficients[row] / pivot
    coefficients -= np.outer(old_column, new_row)
    coefficients[row], coefficients[:, column] = new_row, -old_column / pivot
    coefficients[row, column] = 1 / pivot
