"""Trains the runs of `tune` that need the host between their compiled calls.

Those are the runs on a stream, and those with a `DatasetMetric`. They run one at a time, in the
caller's thread, since a loader or a metric need not be thread-safe.
"""

import dataclasses
from collections.abc import Callable

import jax

from jaxreg._core import PyTree, WeakJit
from jaxreg.training import (
    HostLoop,
    Placement,
    PooledPredictions,
    RowScores,
    Variables,
    add_prefix,
)
from jaxreg.tuning._compiled_sweep import (
    CompiledSweep,
    FoldTask,
    RunScore,
    choose_model,
    get_stopper,
    start_run,
)

# The score on the training data is computed from this many batches of a stream.
_MAX_FITTED_BATCHES = 100


def train_on_host(
    sweep: CompiledSweep,
    placement: Placement,
    task: FoldTask,
    setting: PyTree,
    model: Variables,
    record_rows: Callable[[RowScores], None],
) -> tuple[Variables, RunScore, PooledPredictions | None]:
    """Train and score one run from `model`, as `SweepRunner` does.

    In a search, `record_rows` receives the scores of the validation rows. The last result has
    the arguments of the monitored value, if that is a `DatasetMetric`.
    """
    # Only early stopping needs a validation score after every epoch.
    sources = task.training, None if task.stopper is None else task.validation
    stopper = get_stopper(task)
    host = HostLoop(sweep.loop, sweep, setting, placement, *sources, task.key, stopper)
    task, validation = task._replace(training=None, validation=None), task.validation
    run = _start_run(sweep, task, setting, model)
    while (epoch := int(run.epoch)) < task.epochs and not run.is_done:
        run, _ = host.advance_run(run, epoch, int(task.epochs))
    model, score = _choose_model(sweep, task, run)
    score = jax.device_get(score)
    means = dict(score.means)
    pooled: dict[str, PooledPredictions] = {}
    if sweep.is_search:
        max_batches = min(_MAX_FITTED_BATCHES, int(task.steps or _MAX_FITTED_BATCHES))
        means |= add_prefix(
            "fitted", host.evaluate_model(model, host.training, 0, max_batches)[0]
        )
    if sweep.is_search or task.stopper is None:
        is_regrouped = sweep.group_batch_size is not None
        recorder = record_rows if sweep.is_search and not is_regrouped else None
        scores, pooled = host.evaluate_model(model, validation, record_rows=recorder)
        if task.stopper is None:
            means |= add_prefix("validation", scores)
        if is_regrouped:
            factory = sweep.with_group_batches()
            host = dataclasses.replace(host, loop=factory.loop, factory=factory)
            host.evaluate_model(model, validation, record_rows=record_rows)
    return model, jax.device_get(score._replace(means=means)), pooled.get(sweep.loop.monitor)


_start_run, _choose_model = WeakJit(start_run), WeakJit(choose_model)
