"""Candidate settings, the choice among them by held-out loss, and the table that reports it.

A *setting* is one choice of hyperparameters: a number, or a pytree of them. `settings` stacks
several into a pytree of arrays, whose leading axis has one row per setting.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxreg._core import PyTree, flatten_with_paths, format_table

type TableColumn = tuple[str, Sequence[str]]
"""A header, and a formatted cell for each setting."""


class StrengthChoice(NamedTuple):
    """The result of `choose_strength`.

    Attributes:
        mean: The loss of each strength, averaged over the folds.
        standard_error: The standard error of `mean`.
        best: The index of the strength with the lowest mean.
        one_se: The index of the largest strength within one standard error of the best.
    """

    mean: np.ndarray
    standard_error: np.ndarray
    best: int
    one_se: int


def count_settings(settings: PyTree) -> int:
    return len(jax.tree.leaves(settings)[0])


def get_setting(settings: PyTree, index: int) -> PyTree:
    """Return row `index` of `settings`, with scalars as Python numbers."""
    return jax.tree.map(lambda x: x[index].item() if x.ndim == 1 else x[index], settings)


def get_setting_columns(settings: PyTree) -> dict[str, np.ndarray]:
    """Map each leaf's name to one number per setting: its value, or the mean of an array."""
    return {
        leaf.path or "strength": np.asarray(leaf.value).reshape(len(leaf.value), -1).mean(1)
        for leaf in flatten_with_paths(settings)
    }


def rank_strengths(settings: PyTree) -> np.ndarray:
    """Order `settings` by regularization: the sum over leaves of the rank, scaled to [0, 1]."""
    ranks = [np.unique_inverse(x)[1] for x in get_setting_columns(settings).values()]
    return np.sum([x / max(int(x.max()), 1) for x in ranks], 0)


def average_over_folds(losses: np.ndarray, fold_sizes: np.ndarray) -> np.ndarray:
    """Average the last axis of `losses`, weighted by `fold_sizes` so each row counts once."""
    return np.average(np.asarray(losses, float), axis=-1, weights=fold_sizes)


def choose_strength(
    losses: np.ndarray, fold_sizes: np.ndarray, strengths: np.ndarray
) -> StrengthChoice:
    """Choose the best strength, and the largest within one standard error of it.

    Args:
        losses: Held-out losses of shape (strengths, folds). A strength with a non-finite loss
            is never chosen.
        fold_sizes: The held-out weight of each fold.
        strengths: The strengths or their ranks. A tie is resolved in favor of the largest.
    """
    losses = np.where(np.isfinite(losses), losses, np.nan)
    mean = average_over_folds(losses, fold_sizes)
    if np.isnan(mean).all():
        raise RuntimeError("Every strength has a non-finite validation loss on some fold.")
    variance = average_over_folds((losses - mean[:, None]) ** 2, fold_sizes)
    error = np.sqrt(variance / max(losses.shape[1] - 1, 1))

    def find_strongest(max_loss: float) -> int:
        return int(np.argmax(np.where(mean <= max_loss, strengths, -np.inf)))

    best = find_strongest(np.nanmin(mean))
    return StrengthChoice(mean, error, best, find_strongest(mean[best] + error[best]))


@dataclasses.dataclass(frozen=True, repr=False)
class ValidationResult:
    """The held-out scores of each strength, and the chosen strengths. It prints as a table.

    The results of `tune` and `linear.cross_validate` subclass it, and implement
    `_format_columns`.

    Attributes:
        strengths: The settings that were evaluated, one per row.
        train_loss: The training loss without the penalty, averaged over the folds.
        validation_loss: The held-out loss, averaged over the folds. NaN if a fold failed.
        standard_error: The standard error of `validation_loss` over the folds. It is 0 with
            a single validation set.
        fold_losses: The held-out losses, of shape (strengths, folds).
        best_index: The row of `best_strength`.
        one_se_index: The row of `one_se_strength`.
    """

    strengths: PyTree
    train_loss: np.ndarray
    validation_loss: np.ndarray
    standard_error: np.ndarray
    fold_losses: np.ndarray
    best_index: int
    one_se_index: int

    @property
    def best_strength(self) -> PyTree:
        """The strength with the best score."""
        return get_setting(self.strengths, self.best_index)

    @property
    def one_se_strength(self) -> PyTree:
        """The largest strength whose score is within one standard error of the best."""
        return get_setting(self.strengths, self.one_se_index)

    @property
    def at_edge(self) -> bool:
        """Whether a wider grid or range might contain a better strength."""
        return bool(self._describe_boundary_optima())

    def _describe_boundary_optima(self) -> dict[str, str]:
        """Return a note for each leaf whose best value is a non-zero end of its grid."""
        notes = {}
        for name, values in get_setting_columns(self.strengths).items():
            best, low, high = values[self.best_index], values.min(), values.max()
            if low != high and (best == high or best == low != 0):
                end = "largest" if best == high else "smallest"
                notes[name] = f"the best is the {end} value, at the edge of the grid: extend it"
        return notes

    def _format_loss_column(self, failure_label: str) -> TableColumn:
        return "validation loss", [
            failure_label if np.isnan(m) else f"{m:.5g} ± {e:.3g}" if e else f"{m:.5g}"
            for m, e in zip(self.validation_loss, self.standard_error, strict=True)
        ]

    def _format_choice_column(self) -> TableColumn:
        choices = {"best": self.best_index}
        if (self.standard_error > 0).any():
            choices["one SE"] = self.one_se_index
        rows = range(len(self.validation_loss))
        return "choice", [", ".join(k for k, i in choices.items() if i == row) for row in rows]

    def _format_columns(self) -> list[TableColumn]:
        raise NotImplementedError

    def _format_notes(self) -> list[str]:
        """Return the lines to print below the table."""
        return [
            f"Note on {name!r}: {note}."
            for name, note in self._describe_boundary_optima().items()
        ]

    def __repr__(self) -> str:
        headers, columns = zip(*self._format_columns(), strict=True)
        table = format_table(headers, zip(*columns, strict=True))
        return "\n".join([table, *self._format_notes()])
