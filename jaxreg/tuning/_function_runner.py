"""`FunctionRunner`: runs each trial of `tune_function` by calling the user's function."""

import dataclasses
import logging
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxreg._core import PyTree, join_truncated
from jaxreg._storage import DirectoryFormat, StoragePath, gather_to_numpy
from jaxreg.tuning._captures import UNREADABLE, fingerprint_captures
from jaxreg.tuning._plans import Plan
from jaxreg.tuning._runner import SavedTrials, TrialOutcome, TrialRunner, derive_replicate_key
from jaxreg.validation import count_settings, get_setting

type TrainFunction = Callable[[Any, jax.Array], Any]

# If this many trials raise before any returns, the function is at fault, not the settings.
_MAX_INITIAL_ERRORS = 3
# The relative difference up to which a repeated trial has reproduced its score.
_SCORE_TOLERANCE = 1e-6
_MAX_ERROR_LENGTH = 200


@dataclasses.dataclass
class FunctionRunner(TrialRunner):
    """Calls `train_fn` for one setting at a time, in the caller's thread.

    Attributes:
        allow_changes: Whether to resume a search that another function has saved.
        returns_model: Whether `train_fn` has returned a model, in this call or a saved one.
        repeated: The index and the model of the trial that `check_identity` has repeated.
    """

    train_fn: TrainFunction
    plan: Plan
    key: jax.Array
    sign: int
    allow_changes: bool
    returns_model: bool = False
    repeated: dict[int, Any] = dataclasses.field(default_factory=dict)

    directory_format = DirectoryFormat("tune_function", "jaxreg-function-search.json", 1, "run")
    monitor = "score"
    fold_weights = np.ones(1)

    def __post_init__(self) -> None:
        self.identity = {}
        self._has_returned = False
        self._first_error: Exception | None = None

    def run_settings(
        self, settings: PyTree, *, trial_index: int | None = None, key_index: int | None = None
    ) -> tuple[list[TrialOutcome], list[PyTree]]:
        key = self.key if key_index is None else derive_replicate_key(self.key, key_index)
        outcomes, models = [], []
        for row in range(count_settings(settings)):
            setting, model = get_setting(settings, row), None
            try:
                # The function may donate its key.
                output = self.train_fn(setting, key.copy())
            except Exception as error:
                outcomes.append(self._record_error(error, setting, (trial_index or 0) + row))
            else:
                scores, model = _parse_output(output)
                outcomes.append(_build_outcome(*scores))
                self._record_return(model is not None)
            models.append(model)
        return outcomes, models

    def _record_error(self, error: Exception, setting: PyTree, index: int) -> TrialOutcome:
        """Return the outcome of a trial that raised. Raise if the first trials all have."""
        error.add_note(f"train_fn raised this for the setting {setting}.")
        if not self._has_returned:
            first_error = self._first_error = self._first_error or _detach_frames(error)
            if index + 1 >= min(_MAX_INITIAL_ERRORS, self.plan.trial_count):
                first_error.add_note(f"Each of the first {index + 1} trials raised an error.")
                raise first_error from first_error.__cause__
        message = f"{type(error).__name__}: {error}".partition("\n")[0][:_MAX_ERROR_LENGTH]
        logging.getLogger("jaxreg").warning(
            "train_fn failed for the setting %s: %s", setting, message
        )
        return _build_outcome(np.nan, np.nan)._replace(error=message)

    def _record_return(self, has_model: bool) -> None:
        self._has_returned, self._first_error = True, None
        self.returns_model |= has_model
        if self.identity.get("is_new"):
            # What the function itself modifies, such as a log, is no input of the search.
            old, new = self.identity["captures"], fingerprint_captures(self.train_fn)
            captures = {name: x for name, x in old.items() if new.get(name) == x}
            self.identity = {"options": self.identity["options"], "captures": captures}
        if self.identity:
            self.identity = self.identity | {"returns_model": self.returns_model}

    def check_identity(
        self, stored: dict[str, Any] | None, trials: SavedTrials, path: StoragePath
    ) -> None:
        options = {
            "space": self.plan.to_json(),
            "key": gather_to_numpy(self.key).tolist(),
            "mode": self.sign,
        }
        captures = fingerprint_captures(self.train_fn)
        self.identity = {"options": options, "captures": captures, "is_new": True}
        if stored is None:
            return
        if changed := [name for name, x in options.items() if stored["options"][name] != x]:
            raise ValueError(
                f"{path} contains a different search; it differs in: {', '.join(changed)}. No "
                "file was changed. Use a new checkpoint_dir."
            )
        self._has_returned, self.returns_model = True, stored["returns_model"]
        changed = [
            name
            for name, x in stored["captures"].items()
            if x == UNREADABLE or captures.get(name) != x
        ]
        if changed and not self.allow_changes:
            self._repeat_best_trial(trials, path, join_truncated(changed, ", ", 5))
        self.identity = self.identity | {"returns_model": self.returns_model}

    def _repeat_best_trial(self, trials: SavedTrials, path: StoragePath, changed: str) -> None:
        """Raise unless the function, of which `changed` differs, reproduces the best score."""
        values = np.array(list(map(self.get_objective_value, trials.outcomes)))
        index = int(np.argsort(values)[0])
        (outcome,), (model,) = self.run_settings(
            self.plan.to_settings(trials.points[index][None])
        )
        old, new = self.sign * values[index], self.sign * self.get_objective_value(outcome)
        if not np.isclose(new, old, _SCORE_TOLERANCE, 0, equal_nan=True):
            raise ValueError(
                f"{path} contains a different search; it differs in: {changed}, and trial "
                f"{index} now gives {outcome.error or format(new, '.7g')} instead of "
                f"{old:.7g}. No file was changed. Use a new checkpoint_dir, or pass "
                "allow_changes=True to keep the saved scores."
            )
        self.repeated[index] = model

    def get_training_loss(self, outcome: TrialOutcome) -> float:
        return self.get_objective_value(outcome, "fitted")

    def describe_failure(self, unit: str) -> str:
        return f"train_fn returned NaN or inf, or raised an error, for every {unit}."

    def describe_runs(self, epochs: np.ndarray, names: list[str]) -> dict[str, Any]:
        return {"epochs": None, "training_only": ()}


def _detach_frames(error: Exception) -> Exception:
    """Free the locals in the traceback of `error`, which may hold all of a device's memory."""
    traceback.clear_frames(error.__traceback__)
    return error


def _parse_output(output: object) -> tuple[list[float], Any]:
    """Return the score and the training score, and the model, from the result of `train_fn`."""
    score, model = output if isinstance(output, tuple) and len(output) == 2 else (output, None)
    scores = dict(score) if isinstance(score, Mapping) else {"score": score}
    if "score" not in scores or scores.keys() - {"score", "train_score"}:
        raise TypeError(
            f"A dict from train_fn must have the key 'score', and may have 'train_score'. Got "
            f"{list(scores)}."
        )
    values: list[Any] = [scores["score"], scores.get("train_score", np.nan)]
    for x in values:
        if getattr(x, "shape", ()) or not hasattr(x, "__float__"):
            actual = f"shape {x.shape}" if hasattr(x, "shape") else type(x).__name__
            raise TypeError(
                f"train_fn must return a score or (score, model), where score is one number. "
                f"Got a score of {actual}."
            )
    return list(map(float, values)), model


def _build_outcome(score: float, train_score: float) -> TrialOutcome:
    """Store the scores under the names of a loss too, which every `Tuning` has."""
    validation, train = (
        np.array([x if np.isfinite(x) else np.nan]) for x in (score, train_score)
    )
    means = dict.fromkeys(("validation_score", "validation_loss"), validation)
    means |= dict.fromkeys(("train_score", "train_loss", "fitted_score"), train)
    return TrialOutcome(means, np.zeros(1, int), validation)
