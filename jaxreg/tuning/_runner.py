"""`TrialRunner`: all that a study and its diagnosis know of how a trial is trained."""

import abc
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg._core import PyTree
from jaxreg._storage import DirectoryFormat, StoragePath
from jaxreg.validation import average_over_folds


class TrialOutcome(NamedTuple):
    """The scores of one setting. The field names are keys in saved searches.

    Attributes:
        means: The loss and the metrics of each fold, by name. NaN if the run failed.
        epochs: The number of epochs that each fold chose.
        by_group: In a search, the monitored value summed over each group of held-out rows.
        error: The type and the message of the exception that ended the trial, if one did.
    """

    means: dict[str, np.ndarray]
    epochs: np.ndarray
    by_group: np.ndarray
    error: str | None = None


class SavedTrials(NamedTuple):
    """The trials of a saved search."""

    points: list[np.ndarray]
    outcomes: list[TrialOutcome]


class TrialRunner(abc.ABC):
    """Trains and scores settings.

    Attributes:
        directory_format: The format of `checkpoint_dir`.
        monitor: The name of the value that selects the best trial.
        sign: 1 if that value is minimized, and -1 if it is maximized.
        width: The number of settings that are trained together.
        thread_count: The number of such groups that run concurrently.
        fold_weights: The total weight of the validation rows of each split.
        group_weights: The total weight of each group of those rows, or None if the runner
            sees only their score.
        checks_off_values: Whether a setting must pass `is_valid_setting` before it is run.
        identity: The JSON that identifies the search, once `check_identity` has set it.
    """

    directory_format: DirectoryFormat
    monitor: str
    sign: int
    width: int = 1
    thread_count: int = 1
    fold_weights: np.ndarray
    group_weights: np.ndarray | None = None
    checks_off_values: bool = False
    identity: dict[str, Any]

    @abc.abstractmethod
    def run_settings(
        self, settings: PyTree, *, trial_index: int | None = None, key_index: int | None = None
    ) -> tuple[list[TrialOutcome], list[PyTree]]:
        """Return the outcome of each of the stacked `settings`, and its model or None.

        Args:
            settings: The stacked settings.
            trial_index: For trials, the index of the first.
            key_index: For replicates, the index of their key, which no trial has used.
        """

    @abc.abstractmethod
    def check_identity(
        self, stored: dict[str, Any] | None, trials: SavedTrials, path: StoragePath
    ) -> None:
        """Set `identity`. Raise `ValueError` if the search `stored` in `path` is another."""

    @abc.abstractmethod
    def get_training_loss(self, outcome: TrialOutcome) -> float:
        """Return a value on the training rows that rises with the regularization, or NaN."""

    @abc.abstractmethod
    def describe_failure(self, unit: str) -> str:
        """Return the message for a study in which no trial has a finite loss or score."""

    @abc.abstractmethod
    def describe_runs(self, epochs: np.ndarray, names: list[str]) -> dict[str, Any]:
        """Return the fields of `Tuning` that only this runner knows.

        Args:
            epochs: The `epochs` of each outcome, of shape (trials, folds).
            names: The name of each leaf of a setting.
        """

    def get_model_template(self) -> PyTree:
        """Return a model with the types of the one to save, or None to save no model."""
        return None

    def is_valid_setting(self, setting: PyTree) -> bool:
        """Return False if the user's functions are known to reject the concrete `setting`."""
        return True

    def compute_initial_loss(self, settings: PyTree) -> float:
        """Return `get_training_loss` for the one row of `settings` before training, or NaN."""
        return np.nan

    def get_mean(self, outcome: TrialOutcome, name: str) -> float:
        """Return `outcome.means[name]`, averaged over the folds."""
        return float(average_over_folds(outcome.means[name], self.fold_weights))

    def get_objective_value(self, outcome: TrialOutcome, prefix: str = "validation") -> float:
        """Return the monitored value, signed so that lower is better, or NaN if not finite."""
        value = self.sign * self.get_mean(outcome, f"{prefix}_{self.monitor}")
        return value if np.isfinite(value) else np.nan


def derive_replicate_key(key: jax.Array, key_index: int) -> jax.Array:
    # Trials fold their epoch into `key`, and epochs are below 2**31.
    return jax.random.fold_in(key, np.uint32(2**31 + key_index))
