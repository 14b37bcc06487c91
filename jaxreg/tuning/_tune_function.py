"""`tune_function`: the search and the diagnosis of `tune`, around the user's own training."""

import contextlib
import os
from dataclasses import replace
from typing import Literal

import jax
import numpy as np

from jaxreg._core import PyTree, check_function, check_key
from jaxreg.training import check_mode
from jaxreg.tuning._ablation import run_study
from jaxreg.tuning._function_runner import FunctionRunner, TrainFunction
from jaxreg.tuning._plans import make_plan
from jaxreg.tuning._result import Tuning, attach_result
from jaxreg.tuning._study import Study


def tune_function(
    train_fn: TrainFunction,
    space: PyTree,
    *,
    key: jax.Array,
    trials: int | None = None,
    mode: Literal["min", "max"] = "min",
    diagnose: bool = True,
    progress: bool = False,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    allow_changes: bool = False,
) -> Tuning:
    """Search for the setting with which `train_fn`, any training code, scores best.

    A trial that raises an exception or returns NaN or inf is recorded, and never selected. If
    the first three trials all raise, so does this function.

    Args:
        train_fn: `train_fn(setting, key)` trains a model, and returns its validation score or
            `(score, model)`. `setting` is `space` with a Python number for each range. The
            score may be a dict `{"score": ..., "train_score": ...}`, with the same measure on
            training data, which tells the diagnosis whether the model still overfits.
        space: A range from `between`, or a pytree of ranges and fixed numbers. Or lists of
            numbers, as for the `strengths` of `tune`.
        key: Seeds the search. Every trial receives it, and the diagnosis passes new keys.
        trials: For ranges, the number of settings to evaluate.
        mode: Whether to minimize (`"min"`) or maximize (`"max"`) the score.
        diagnose: Whether to measure the gain of each regularizer after a search, with the
            further runs that `tune` takes.
        progress: Whether to show a progress bar.
        checkpoint_dir: A directory in which to save each score. The same call resumes from it,
            and may request more `trials`. Models are not saved, so if the best trial is a
            saved one, it is trained again.
        allow_changes: Whether to resume even if `train_fn` has changed and gives other scores.

    Returns:
        A `Tuning`, with the `scores`, the `best_strength`, its model as `params`, and the
        `errors` of the trials that raised. The result of a search also has a `diagnosis`.

    Examples:
        >>> def train_fn(setting, key):
        ...     return (setting["dropout"] - 0.3) ** 2, "a model"
        >>> space = {"dropout": jaxreg.between(0, 0.8)}
        >>> result = tune_function(train_fn, space, trials=12, key=jax.random.key(0))
        >>> round(result.best_strength["dropout"], 1), result.params
        (0.3, 'a model')
    """
    check_function("tune_function", "train_fn", train_fn)
    check_key("tune_function", key)
    check_mode(mode)
    plan = make_plan("space", space, trials, key)
    runner = FunctionRunner(train_fn, plan, key, 1 if mode == "min" else -1, allow_changes)
    with contextlib.ExitStack() as stack:
        study = Study(runner, plan)
        study.open(checkpoint_dir, progress, stack)
        saved_count = len(study.points)
        result = run_study(study, diagnose)
    model, index = study.best_model, result.best_index
    if index in runner.repeated:
        model = runner.repeated[index]
    elif index < saved_count and runner.returns_model:
        (outcome,), (model,) = runner.run_settings(plan.to_settings(study.points[index][None]))
        if np.isnan(runner.get_objective_value(outcome)):
            cause = outcome.error or "its score is not finite"
            message = f"Training the model of the best trial again failed ({cause})."
            raise attach_result(RuntimeError(message), result)
    return replace(result, params=model)
