"""The linear algebra of leave-one-out: each row's leverage and Newton step.

For row i with weight wᵢ, M is the Hessian of the loss on all rows plus (1 − wᵢ) times the
Hessian of the penalty, over the free coefficients. The loss is a mean, so removing the row
increases the weight of the others relative to the penalty, hence the factor. The gradient g
combines both gradients in the same way. All of this is float64 NumPy, on blocks of rows.

`InfluenceSolver` selects the cheapest method for each fit of a path. The Gaussian family has
one loss Hessian for all strengths. A lasso path then updates the leverages as columns enter and
leave, and a ridge path needs one eigendecomposition. The other families factorize one Hessian
per strength.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy

from jaxreg.linear._tables._conversion import is_sparse, to_dense
from jaxreg.linear._tables._host import DenseMatrix, HostMatrix, RowBlocks, compute_block_gram
from jaxreg.linear._validation._linearization import LinearizedFit

MAX_FREE_COEFFICIENTS = 4096
# M is singular with duplicate columns, and in the sum of the multinomial intercepts.
_JITTER = 1e-11
_BLOCK_SIZE = 2**21


class RowInfluence(NamedTuple):
    """The two products with M⁻¹ that the leave-one-out step of a row x needs.

    Attributes:
        leverage: xᵀM⁻¹x, of shape (strengths, rows, outputs, outputs).
        newton_step: xᵀM⁻¹g, of shape (strengths, rows, outputs).
    """

    leverage: np.ndarray
    newton_step: np.ndarray


@dataclasses.dataclass(frozen=True)
class ColumnSubset:
    """The columns `indices` of `matrix`, then a column of 1s, or of 0s without `intercept`."""

    matrix: HostMatrix
    indices: np.ndarray
    weights: np.ndarray
    intercept: bool

    @functools.cached_property
    def coef_indices(self) -> np.ndarray:
        """The rows of a `LinearizedFit` array for these columns and the intercept."""
        return np.append(self.indices, self.matrix.shape[1])

    @functools.cached_property
    def gram(self) -> np.ndarray:
        return self._compute_gram(self.weights)

    def iterate_blocks(self, block_rows: int) -> RowBlocks:
        for rows, x in self.matrix.iterate_blocks(self.indices, block_rows):
            parts = [x, np.full((x.shape[0], 1), float(self.intercept))]
            yield rows, scipy.sparse.hstack(parts, "csr") if is_sparse(x) else np.hstack(parts)

    def _compute_gram(self, weights: np.ndarray) -> np.ndarray:
        parts = (compute_block_gram(x, weights[rows]) for rows, x in self.iterate_blocks(4096))
        return sum(parts, np.zeros(()))

    def compute_hessian(self, is_free: np.ndarray, row_hessians: np.ndarray) -> np.ndarray:
        """Return the loss's Hessian over the mask `is_free`, of shape (outputs, columns)."""
        outputs, blocks = range(len(is_free)), {}
        for a, b in itertools.combinations_with_replacement(outputs, 2):
            # The second derivative with respect to two different classes is negative.
            gram = self._compute_gram(self.weights * abs(row_hessians[:, a, b]))
            blocks[a, b] = gram[np.ix_(is_free[a], is_free[b])] * (1 if a == b else -1)
            blocks[b, a] = blocks[a, b].T
        return np.block([[blocks[a, b] for b in outputs] for a in outputs])


def _add_diagonal_jitter(matrix: np.ndarray) -> np.ndarray:
    """Make the positive semi-definite `matrix` definite. A zero diagonal entry becomes 1."""
    diagonal = matrix.diagonal()
    return matrix + np.diag(np.where(diagonal > 0, _JITTER * diagonal, 1))


def _compute_whitening(matrix: np.ndarray) -> np.ndarray:
    """Return the triangular T with `T.T @ matrix @ T = I`."""
    factor = scipy.linalg.cholesky(_add_diagonal_jitter(matrix), check_finite=False)
    return scipy.linalg.lapack.dtrtri(factor)[0] if len(matrix) else matrix


def _compute_influence(
    columns: ColumnSubset,
    is_free: np.ndarray,
    hessian: np.ndarray,
    penalty_hessian: np.ndarray,
    ratios: np.ndarray,
    gradients: np.ndarray,
) -> RowInfluence:
    """Solve for several strengths in one basis that diagonalizes each of their M.

    Args:
        columns: The columns that have a free coefficient.
        is_free: Shape (outputs, columns). The matrices are over its true entries.
        hessian: The Hessian of the loss, which all the strengths have in common.
        penalty_hessian: The Hessian of the penalty, before `ratios`.
        ratios: The multiple of `penalty_hessian` at each strength.
        gradients: Those of the loss and of the penalty, of shape (2, free entries, strengths).
    """
    weights, size, count = columns.weights, len(hessian), len(ratios)
    output_count = len(is_free)
    # Whether M is the same for all rows.
    is_uniform = np.ptp(weights[weights > 0]) == 0 or not penalty_hessian.any()
    if is_uniform and count == 1:
        basis = _compute_whitening(hessian + (1 - weights.max()) * penalty_hessian)
        eigenvalues = np.zeros(size)
    else:
        total = _add_diagonal_jitter(hessian + penalty_hessian)
        eigenvalues, basis = scipy.linalg.eigh(penalty_hessian, total)
    loss_gradient, penalty_gradient = basis.T @ gradients
    output_bases = np.zeros((*is_free.shape, size))
    output_bases[is_free] = basis
    leverage = np.zeros((len(weights), output_count**2, count))
    step = np.zeros((len(weights), output_count, count))
    row_size = max(size, 1) * max(output_count**2, 1 if is_uniform else count)
    for rows, x in columns.iterate_blocks(max(_BLOCK_SIZE // row_size, 16)):
        z = np.stack([x @ output_basis for output_basis in output_bases], 1)
        if output_count > 1:
            z -= z.mean(1, keepdims=True)  # Only differences between classes matter.
        remaining = 1 - weights[rows, None, None]
        penalty_weight = (1 - weights.max() if is_uniform else remaining) * ratios
        inverse = 1 / (1 + eigenvalues[:, None] * (penalty_weight - 1))
        pairs = (z[:, :, None] * z[:, None]).reshape(len(z), output_count**2, size)
        leverage[rows] = _multiply_rows(pairs, inverse)
        step[rows] = _multiply_rows(z, inverse * loss_gradient)
        step[rows] += remaining * _multiply_rows(z, inverse * penalty_gradient)
    squares = np.moveaxis(leverage, 2, 0).reshape(count, -1, output_count, output_count)
    return RowInfluence(squares, np.moveaxis(step, 2, 0))


def _multiply_rows(z: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return `z @ factors`, in a single BLAS call if all rows have the same `factors`."""
    return np.tensordot(z, factors, 1) if factors.ndim == 2 else z @ factors


def _compute_lasso_influence(
    columns: ColumnSubset, is_free: np.ndarray, gradients: np.ndarray
) -> RowInfluence:
    """Solve for a whole least-squares path under a penalty whose Hessian is 0.

    A column that enters or leaves changes each leverage by ±(x · direction)². All strengths
    together therefore cost about one product with `columns`.

    Args:
        columns: The columns that are free at any strength.
        is_free: Shape (strengths, columns).
        gradients: Those of the loss and of the penalty, of shape (strengths, columns, 2).
    """
    count, width = is_free.shape
    directions, coef_steps = [np.zeros((width, 0))], 0 * gradients
    signs: list[np.ndarray] = [np.zeros((0, count))]
    old, old_basis = np.zeros(width, bool), np.zeros((0, 0))
    for index, new in enumerate(is_free):
        new_basis = _compute_whitening(columns.gram[np.ix_(new, new)])
        coef_steps[index, new] = new_basis @ (new_basis.T @ gradients[index, new])
        for sign, mask, basis, other in ((-1, old, old_basis, new), (1, new, new_basis, old)):
            if (changed := ~other[mask]).any():
                directions.append(np.zeros((width, changed.sum())))
                directions[-1][mask] = basis @ np.linalg.qr(basis[changed].T)[0]
                signs.append(np.outer(np.full(changed.sum(), sign), np.arange(count) >= index))
        old, old_basis = new, new_basis
    all_directions, all_signs = np.hstack(directions), np.vstack(signs)
    leverage, step = np.zeros((2, len(columns.weights), count))
    for rows, x in columns.iterate_blocks(max(_BLOCK_SIZE // max(len(all_signs), 1), 16)):
        leverage[rows] = (x @ all_directions) ** 2 @ all_signs
        remaining = 1 - columns.weights[rows, None]
        step[rows] = x @ coef_steps[..., 0].T + remaining * (x @ coef_steps[..., 1].T)
    return RowInfluence(leverage.T[..., None, None], step.T[..., None])


class KernelReduction:
    """The kernel trick for a ridge on more `columns` than rows.

    The penalized columns A enter the predictions only through the kernel matrix
    A · diag(1 / curvature) · Aᵀ. Its Cholesky factor has one column per row, and under a
    uniform ridge it is equivalent to A.

    Attributes:
        reduced: The Cholesky factor, followed by the unpenalized columns.
    """

    def __init__(self, columns: ColumnSubset, curvature: np.ndarray) -> None:
        self.indices, self.curvature = columns.indices, curvature
        self._penalized, unpenalized = (
            next(columns.matrix.iterate_blocks(self.indices[mask], len(columns.weights)))[1]
            for mask in (curvature > 0, ~(curvature > 0))
        )
        kernel = compute_block_gram(self._penalized.T, 1 / curvature[curvature > 0])
        self._factor = np.linalg.cholesky(_add_diagonal_jitter(kernel))
        x = np.hstack([self._factor, to_dense(unpenalized)])
        matrix, indices = DenseMatrix(x, np.zeros(x.shape[1])), np.arange(x.shape[1])
        self.reduced = dataclasses.replace(columns, matrix=matrix, indices=indices)

    def reduce_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Map axis 0 of `gradient` from the columns and the intercept to `reduced`."""
        is_penalized = np.append(self.curvature > 0, False)
        flat = gradient.reshape(len(gradient), -1)
        curvature = self.curvature[is_penalized[:-1], None]
        product = self._penalized @ (flat[is_penalized] / curvature)
        solution = scipy.linalg.solve_triangular(self._factor, product, lower=True)
        return np.vstack([solution, flat[~is_penalized]]).reshape(-1, *gradient.shape[1:])


@dataclasses.dataclass
class InfluenceSolver:
    """Computes the `RowInfluence` of fits to `matrix`, under row `weights` that sum to 1."""

    matrix: HostMatrix
    weights: np.ndarray
    intercept: bool
    is_entrywise: bool
    _last_reduction: KernelReduction | None = None

    def iterate_influences(
        self, linearized: Iterator[LinearizedFit], is_gaussian: bool
    ) -> Iterator[tuple[LinearizedFit, np.ndarray, np.ndarray]]:
        """Yield each tractable fit of `linearized`, with its leverages and Newton steps."""
        linearized = filter(self._is_tractable, linearized)
        if not is_gaussian:
            for fit in linearized:
                yield from zip([fit], *self._solve_fits([fit], None), strict=True)
            return
        fits = list(linearized)
        is_used = np.any([fit.is_free[:, 0] for fit in fits], 0)
        is_small = 0 < is_used.sum() <= 2 * MAX_FREE_COEFFICIENTS
        union = self._select_columns(is_used) if is_small else None
        if union and self.is_entrywise and not any(fit.curvature.any() for fit in fits):
            is_free = np.stack([fit.is_free[union.coef_indices, 0] for fit in fits])
            gradients = np.stack([fit.gradients[union.coef_indices, 0] for fit in fits])
            influence = _compute_lasso_influence(union, is_free, gradients)
            yield from zip(fits, *influence, strict=True)
            return
        groups: list[list[LinearizedFit]] = []
        for fit in fits:
            if not (groups and self.is_entrywise and groups[-1][0].is_proportional_to(fit)):
                groups.append([])
            groups[-1].append(fit)
        for group in groups:
            yield from zip(group, *self._solve_fits(group, union), strict=True)

    def _is_tractable(self, fit: LinearizedFit) -> bool:
        """Return whether the Hessian of `fit` can be non-singular, and is small enough."""
        size, row_count = fit.is_free.sum(), len(self.weights)
        output_count = fit.is_free.shape[1]
        if self._is_reducible(fit):
            unpenalized_count = np.sum(fit.is_free[:, 0] & (fit.curvature[:, 0] == 0))
            size = output_count * (row_count + unpenalized_count)
        elif size > output_count * row_count and not fit.curvature.any():
            return False
        return size <= MAX_FREE_COEFFICIENTS

    def _is_reducible(self, fit: LinearizedFit) -> bool:
        """Return whether a ridge covers more columns than rows, equally for all outputs."""
        is_uniform = all((x == x[:, :1]).all() for x in (fit.curvature, fit.is_free))
        is_wide = np.count_nonzero(fit.curvature[:, 0]) > len(self.weights)
        return self.is_entrywise and is_uniform and bool(is_wide)

    def _select_columns(self, is_used: np.ndarray) -> ColumnSubset:
        """Return the columns in the mask `is_used`, whose last entry is for the intercept."""
        indices = np.flatnonzero(is_used[:-1])
        return ColumnSubset(self.matrix, indices, self.weights, self.intercept)

    def _solve_fits(
        self, fits: list[LinearizedFit], union: ColumnSubset | None
    ) -> RowInfluence:
        """Solve for `fits` whose penalty Hessians are proportional.

        `union`, if given, contains their free columns and caches its Gram matrix.
        """
        last = fits[-1]
        columns = self._select_columns(last.is_free.any(1))
        indices = columns.coef_indices
        is_free, curvature = last.is_free[indices], last.curvature[indices]
        gradients = np.stack([fit.gradients[indices] for fit in fits], -1)
        if self._is_reducible(last):
            reduction = self._get_reduction(columns, last.relative_curvature[indices[:-1], 0])
            columns, union = reduction.reduced, None
            gradients = reduction.reduce_gradient(gradients)
            is_penalized = np.arange(len(gradients))[:, None] < len(self.weights)
            curvature = np.broadcast_to(is_penalized * curvature.max(), gradients.shape[:2])
            is_free = np.vstack([np.ones_like(curvature[:-1], bool), is_free[-1:]])
        if last.row_hessians is not None:
            hessian = columns.compute_hessian(is_free.T, last.row_hessians)
        else:
            mask = last.is_free[union.coef_indices, 0] if union else is_free[:, 0]
            hessian = (union or columns).gram[np.ix_(mask, mask)]
        if self.is_entrywise:
            penalty_part = np.diag(curvature.T[is_free.T])
        else:
            penalty_part = last.compute_penalty_hessian()
        ratios = np.array([fit.curvature.max() / (last.curvature.max() or 1) for fit in fits])
        ratios = ratios if len(fits) > 1 else np.ones(1)
        gradients = gradients.swapaxes(0, 1)[is_free.T].swapaxes(0, 1)
        return _compute_influence(columns, is_free.T, hessian, penalty_part, ratios, gradients)

    def _get_reduction(self, columns: ColumnSubset, curvature: np.ndarray) -> KernelReduction:
        """Return `KernelReduction(columns, curvature)`, reusing the last one if it is equal."""
        last = self._last_reduction
        is_same = last and np.array_equal(last.indices, columns.indices)
        if not (last and is_same and np.allclose(last.curvature, curvature, 1e-9, 0)):
            last = self._last_reduction = None  # Free its memory before the next allocation.
            last = self._last_reduction = KernelReduction(columns, curvature)
        return last
