"""`CrossValidation`, the result of `cross_validate`."""

import dataclasses

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxreg.linear._model import Model
from jaxreg.linear._tables._conversion import MatrixLike
from jaxreg.solvers import Path
from jaxreg.validation import TableColumn, ValidationResult


@dataclasses.dataclass(frozen=True, repr=False)
class CrossValidation(ValidationResult):
    """The scores of each strength, as `cross_validate` returns them. It prints as a table.

    Attributes:
        strengths: The strengths in descending order, one for each row of the table.
        train_loss: The mean training loss over the folds, without the penalty.
        validation_loss: The mean held-out loss over the folds. It is NaN where a fold did not
            converge, or where `folds="loo"` cannot score the strength.
        standard_error: The standard error of `validation_loss` over the folds.
        fold_losses: The held-out losses, of shape (strengths, folds).
        best_index: The index of `best_strength`.
        one_se_index: The index of `one_se_strength`.
        path: The `Path` fitted on all rows.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(50, 3))
        >>> result = jaxreg.linear.cross_validate(x, 2 * x[:, 0], jaxreg.L1, [1.0, 0.1])
        >>> round(result.best_strength, 3), result.best.selected, result.fold_losses.shape
        (0.1, ['x0'], (2, 5))
    """

    path: Path
    _is_settled: bool = False  # Whether the grid is known to contain the best strength.
    _failure: str = "not converged"  # The text printed for a NaN validation loss.

    @property
    def coef(self) -> jax.Array:
        """The coefficients of `path`, stacked over the strengths."""
        return self.path.coef

    @property
    def intercept(self) -> jax.Array:
        """The intercepts of `path`, stacked over the strengths."""
        return self.path.intercept

    @property
    def converged(self) -> np.ndarray:
        """For each strength, whether it converged on all rows and has a finite score."""
        return np.asarray(self.path.converged) & np.isfinite(self.validation_loss)

    @property
    def best(self) -> Model:
        """The model at `best_strength`, fitted on all rows."""
        return self.path[self.best_index]

    @property
    def one_se(self) -> Model:
        """The model at `one_se_strength`, fitted on all rows."""
        return self.path[self.one_se_index]

    def predict(self, X: MatrixLike, offset: ArrayLike | None = None) -> jax.Array:
        """Predict with the model `best`.

        Args:
            X: The features, as for `Model.predict`.
            offset: The offset of these rows. It defaults to 0.

        Returns:
            The mean response for each row.

        Examples:
            >>> x = np.random.default_rng(0).normal(size=(50, 3))
            >>> result = jaxreg.linear.cross_validate(x, 2 * x[:, 0], jaxreg.L1, [1.0, 0.1])
            >>> result.predict(x[:4]).shape
            (4,)
        """
        return self.best.predict(X, offset)

    def _describe_boundary_optima(self) -> dict[str, str]:
        return {} if self._is_settled else super()._describe_boundary_optima()

    def _format_columns(self) -> list[TableColumn]:
        strength, features, _, entering = self.path._format_columns().items()
        scores = self._format_loss_column(self._failure), self._format_choice_column()
        return [strength, features, *scores, entering]
