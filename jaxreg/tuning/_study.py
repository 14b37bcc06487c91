"""`Study`, the state of one search: runs the trials, and saves and restores them.

A checkpoint is numbered by the count of its runs. It has a JSON record, and the arrays of the
best model. Its *identity* describes the arguments of the search, which must match to resume.
"""

import contextlib
import dataclasses
import itertools
import os
from typing import Any

import jax
import numpy as np

from jaxreg._core import PyTree, create_progress_bar
from jaxreg._storage import (
    CheckpointDirectory,
    StoragePath,
    open_checkpoint_directory,
    read_arrays,
    read_record,
)
from jaxreg.tuning._plans import Plan, SearchPlan
from jaxreg.tuning._result import Tuning
from jaxreg.tuning._runner import SavedTrials, TrialOutcome, TrialRunner
from jaxreg.validation import average_over_folds, choose_strength, get_setting_columns


@dataclasses.dataclass
class Study:
    """The outcomes of all runs of `plan`, and at most one model.

    Attributes:
        points: The point of each trial, as the plan defines it.
        outcomes: The outcome of each trial.
        ablations: The outcomes of the diagnosis, by the JSON of `[key index, values]`.
        best_model: The model of the best trial. It is None with folds.
        bar: A tqdm progress bar, or None.
    """

    runner: TrialRunner
    plan: Plan
    points: list[np.ndarray] = dataclasses.field(default_factory=list)
    outcomes: list[TrialOutcome] = dataclasses.field(default_factory=list)
    ablations: dict[str, TrialOutcome] = dataclasses.field(default_factory=dict)
    best_model: PyTree = None
    bar: Any = None
    _directory: CheckpointDirectory | None = None

    def open(
        self, path: str | os.PathLike[str] | None, progress: bool, stack: contextlib.ExitStack
    ) -> None:
        """Resume from the directory `path` and show a progress bar, until `stack` exits."""
        if path is not None:
            directory_format = self.runner.directory_format
            directory = stack.enter_context(open_checkpoint_directory(path, directory_format))
            directory.restore_latest(lambda x: self._restore_checkpoint(directory.path, x))
            if not self.points:
                self.runner.check_identity(None, SavedTrials([], []), directory.path)
            directory.start_writing()
            self._directory = directory
        if progress:
            bar = create_progress_bar(len(self.points), self.plan.trial_count, self.plan.unit)
            self.bar = stack.enter_context(bar)

    def _restore_checkpoint(self, directory: StoragePath, checkpoint: StoragePath) -> None:
        record, runner = read_record(checkpoint), self.runner
        points = list(map(np.array, record["points"]))
        outcomes = list(map(_decode_outcome, record["outcomes"]))
        runner.check_identity(record["identity"], SavedTrials(points, outcomes), directory)
        if len(points) > self.plan.trial_count:
            raise ValueError(
                f"{directory} already has {len(points)} trials, more than "
                f"trials={self.plan.trial_count}."
            )
        if record["has model"]:
            model = runner.get_model_template()
            template = _name_leaves(model)
            leaves = map(read_arrays(checkpoint, template).get, template)
            self.best_model = jax.tree.unflatten(jax.tree.structure(model), leaves)
        self.points, self.outcomes = points, outcomes
        self.ablations = {name: _decode_outcome(x) for name, x in record["checks"].items()}

    def save(self) -> None:
        """Write a checkpoint, if there is a directory."""
        # If every trial has raised, the user will fix the function and start again.
        if self._directory is None or all(x.error for x in self.outcomes):
            return
        model = None if self.runner.get_model_template() is None else self.best_model
        record = {
            "identity": self.runner.identity,
            "points": [x.tolist() for x in self.points],
            "outcomes": list(map(_encode_outcome, self.outcomes)),
            "checks": {name: _encode_outcome(x) for name, x in self.ablations.items()},
            "has model": model is not None,
        }
        run_count = len(self.outcomes) + len(self.ablations)
        self._directory.save(run_count, record, _name_leaves(model))
        if self.runner.get_model_template() is None:
            # The user's next trial may kill the process, and a record is quick to write.
            self._directory.wait_until_saved()

    def run_trials(self) -> None:
        """Run the remaining trials of the plan, and save after each concurrent batch."""
        runner, plan = self.runner, self.plan

        def summarize_outcome(outcome: TrialOutcome) -> tuple[float, float]:
            loss = runner.get_training_loss(outcome) if isinstance(plan, SearchPlan) else np.nan
            return runner.get_objective_value(outcome), loss if np.isfinite(loss) else np.nan

        def get_sort_key(index: int) -> tuple[float, float]:
            """Order by score, and then by descending strength, as `choose_strength` does."""
            return results[index][0], -plan.rank_points(self.points[index][None])[0]

        results = list(map(summarize_outcome, self.outcomes))
        finite_indices = (i for i, (score, _) in enumerate(results) if np.isfinite(score))
        best_key = min(map(get_sort_key, finite_indices), default=(np.inf, 0.0))
        width, thread_count = runner.width, runner.thread_count
        while len(results) < plan.trial_count:
            proposed = plan.propose_points(self.points, results, width, thread_count)
            for points in itertools.batched(proposed, width * thread_count):
                settings = plan.to_settings(np.array(points))
                outcomes, models = runner.run_settings(settings, trial_index=len(results))
                for index, (point, outcome) in enumerate(zip(points, outcomes, strict=True)):
                    self.points.append(point)
                    self.outcomes.append(outcome)
                    results.append(summarize_outcome(outcome))
                    if (sort_key := get_sort_key(len(results) - 1)) < best_key:
                        best_key, self.best_model = sort_key, models[index]
                del models  # Free them before the next batch.
                self.save()
                if self.bar is not None:
                    best = {f"best {runner.monitor}": runner.sign * best_key[0]}
                    self.bar.set_postfix(best, refresh=False)
                    self.bar.update(len(points))

    def summarize_trials(self) -> Tuning:
        """Return the `Tuning` of the trials, without a model or a diagnosis."""
        runner, plan, outcomes = self.runner, self.plan, self.outcomes
        stacked = jax.tree.map(lambda *rows: np.stack(rows), *(x.means for x in outcomes))
        by_fold = {k: x for k, x in stacked.items() if not k.startswith("fitted_")}
        points, weights = np.array(self.points), runner.fold_weights
        means = {name: average_over_folds(x, weights) for name, x in by_fold.items()}
        settings, ranks = plan.to_settings(points), plan.rank_points(points)
        monitor, names = runner.monitor, list(get_setting_columns(settings))
        if np.isnan(means["validation_loss"]).all():
            raise RuntimeError(runner.describe_failure(plan.unit))
        if not np.isfinite(means[f"validation_{monitor}"]).any():
            raise RuntimeError(
                f"The validation {monitor!r} is NaN or inf for every {plan.unit}."
            )
        objective_values = runner.sign * by_fold[f"validation_{monitor}"]
        choice = choose_strength(objective_values, weights, ranks)
        fold_losses = by_fold["validation_loss"]
        ranges = plan.ranges if isinstance(plan, SearchPlan) else {}
        return Tuning(
            strengths=settings,
            train_loss=means.pop("train_loss"),
            validation_loss=means.pop("validation_loss"),
            standard_error=choose_strength(fold_losses, weights, ranks).standard_error,
            fold_losses=fold_losses,
            best_index=choice.best,
            one_se_index=choice.one_se,
            metrics=means,
            monitor=monitor,
            mode="min" if runner.sign > 0 else "max",
            ranges={names[i]: x for i, x in ranges.items()},
            diagnosis=None,
            params=None,
            state=None,
            errors={i: x.error for i, x in enumerate(outcomes) if x.error},
            **runner.describe_runs(np.array([x.epochs for x in outcomes]), names),
        )


def _name_leaves(model: PyTree) -> dict[str, jax.Array]:
    """Name the leaves by index, because the user's keys need not be valid file names."""
    return {f"model_{i}": x for i, x in enumerate(jax.tree.leaves(model))}


def _encode_outcome(outcome: TrialOutcome) -> dict[str, Any]:
    fields = {name: x for name, x in outcome._asdict().items() if x is not None}
    return jax.tree.map(lambda x: x if isinstance(x, str) else x.tolist(), fields)


def _decode_outcome(fields: dict[str, Any]) -> TrialOutcome:
    def decode_leaf(x: list[float] | str) -> np.ndarray | str:
        return x if isinstance(x, str) else np.array(x)

    return TrialOutcome(
        **jax.tree.map(decode_leaf, fields, is_leaf=lambda x: isinstance(x, list))
    )
