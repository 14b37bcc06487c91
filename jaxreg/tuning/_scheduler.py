"""Schedules the runs of each setting on each fold, in chunks of fixed size and on threads."""

import dataclasses
import functools
import itertools
import operator
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg._core import PyTree
from jaxreg._storage import DirectoryFormat, StoragePath, gather_to_numpy
from jaxreg.training import (
    CallPacer,
    EarlyStopping,
    ExampleTable,
    Placement,
    PooledPredictions,
    RowSelection,
    RunSetup,
    Variables,
    check_identity,
    compute_identity,
    explain_divergence,
    get_batch_types,
    get_program_digests,
)
from jaxreg.tuning._compiled_sweep import CompiledSweep, FoldTask, RunScore, SweepRunner
from jaxreg.tuning._host_runs import train_on_host
from jaxreg.tuning._plans import Plan
from jaxreg.tuning._row_groups import GroupAccumulator
from jaxreg.tuning._runner import SavedTrials, TrialOutcome, TrialRunner, derive_replicate_key
from jaxreg.tuning._splits import DataSplit, DataSplits
from jaxreg.tuning._static_settings import SweepSpecializer
from jaxreg.validation import count_settings

_MAX_THREADS = 4
# Deterministic training still amplifies rounding errors. Replicates measure that by this
# relative perturbation of the initial weights, which changes a stable result as little.
_INIT_PERTURBATION = 1e-4
# The run indices from which the refit and the replicates are initialized. Trials count from 0.
_REFIT_INDEX, _FIRST_REPLICATE_INDEX = 2**31 - 1, 2**31
FOLD_LENGTH_HINT = "With folds, count the updates of the shortest fold."


class _Job(NamedTuple):
    """The runs of the settings `rows`, which fill one chunk, on one split."""

    rows: np.ndarray
    split: DataSplit
    task: FoldTask
    models: tuple[Variables, ...]


type _Run = tuple[Variables | None, RunScore, np.ndarray]
"""The model of a run unless it is a fold's, its score, and its sums over the row groups."""


@dataclasses.dataclass
class TrialScheduler(TrialRunner):
    """Runs the trials of `tune`, with memory that does not grow with their number.

    Attributes:
        model: The initial model of every run, or with `init_model`, of the first.
        init_model: Maps the index of a run and of its fold to its initial model.
        epochs: The maximum number of epochs of a run.
        steps: The maximum number of steps, or None if only `epochs` limits a run.
        width: The number of settings in a *chunk*, which one compiled call trains together.
    """

    sweep: CompiledSweep
    plan: Plan
    placement: Placement
    splits: DataSplits
    model: Variables
    init_model: Callable[[int, int], Variables] | None
    key: jax.Array
    stopper: EarlyStopping | None
    epochs: int
    steps: int | None
    sign: int
    width: int

    directory_format = DirectoryFormat("tune", "jaxreg-search.json", version=2, unit="run")

    def __post_init__(self) -> None:
        sweep, splits = self.sweep, self.splits
        self.monitor, self._pacer = sweep.loop.monitor, CallPacer()
        self.fold_weights, self.group_weights = splits.fold_weights, splits.group_weights
        self._batch_types = get_batch_types(splits.data, sweep.loop.batch_size)
        self._specializer = SweepSpecializer(self.model, self._batch_types)
        # Integer images cannot signal an invalid value by NaN, and a static value raises.
        has_images = any(x.dtype.kind == "u" for x in jax.tree.leaves(self._batch_types))
        self.checks_off_values = has_images or bool(sweep.static_values)
        self._needs_host = splits.has_stream or bool(sweep.loop.layout.dataset_metrics)
        # The operations of one run are too small to use several CPU cores.
        if jax.default_backend() == "cpu" and not (self.placement.mesh or self._needs_host):
            self.thread_count = min(os.cpu_count() or 1, _MAX_THREADS)

    def check_identity(
        self, stored: dict[str, Any] | None, trials: SavedTrials, path: StoragePath
    ) -> None:
        sweep, splits, setting = self.sweep, self.splits, self.plan.get_typical_setting()
        loop = sweep.build_loop(setting)
        start = loop.init_run(True, self.model, self.stopper, self.steps)
        options = {
            "strengths": self.plan.to_json(),
            "epochs": self.epochs,
            "steps": self.steps and int(self.steps),
            "folds": splits.compute_digest(),
            "mode": self.sign,
            "initialization": self.init_model is not None,
        }
        inputs = self.key, self.stopper, splits.data, splits.validation
        setup = RunSetup(loop, start, *inputs, sweep.build_loop, setting, options)
        self.identity = (
            check_identity(stored, setup, path)[0] if stored else compute_identity(setup)
        )
        # The digests change with the globals that the user's functions read.
        cache_key = sweep.cache_key + get_program_digests(self.identity)
        self.sweep = dataclasses.replace(sweep, cache_key=cache_key)

    def get_model_template(self) -> Variables:
        return self.model

    def get_training_loss(self, outcome: TrialOutcome) -> float:
        return self.get_mean(outcome, "fitted_loss")

    def describe_failure(self, unit: str) -> str:
        advice = explain_divergence(self.model.params, self.splits.data, self.splits.validation)
        return f"Every {unit} diverged. {advice}"

    def describe_runs(self, epochs: np.ndarray, names: list[str]) -> dict[str, Any]:
        interval = self.sweep.loop.eval_every
        return {
            "epochs": epochs.mean(1),
            "steps": np.minimum(epochs * interval, self.steps or 0).mean(1)
            if interval
            else None,
            "training_only": tuple(names[i] for i, _ in self.sweep.evaluation_overrides),
        }

    def is_valid_setting(self, setting: PyTree) -> bool:
        """Return whether the user's `make_tx` and `loss_fn` accept the concrete `setting`.

        A range check raises `ValueError` for a concrete value, but gives NaN for a traced one.
        """
        # `tune` has made both calls with other values, so only `setting` can cause an error.
        try:
            loop = self.sweep.with_static_values(setting).build_loop(setting)
            jax.eval_shape(loop.call_loss_fn, self.model, self._batch_types, self.key)
        except (ArithmeticError, ValueError):
            return False
        return True

    def compute_initial_loss(self, settings: PyTree) -> float:
        return self.get_training_loss(self.run_settings(settings, key_index=0, epochs=0)[0][0])

    def run_settings(
        self,
        settings: PyTree,
        *,
        trial_index: int | None = None,
        key_index: int | None = None,
        epochs: int | None = None,
    ) -> tuple[list[TrialOutcome], list[Variables | None]]:
        """Run each of `settings` on every fold. `epochs` overrides `self.epochs`."""
        count, model = count_settings(settings), self.model
        run_indices = (trial_index or 0) + np.arange(count)
        if key_index is not None:
            run_indices = np.full(count, _FIRST_REPLICATE_INDEX + key_index)
        if key_index is not None and self.init_model is None:
            rng = np.random.default_rng(
                gather_to_numpy(derive_replicate_key(self.key, key_index))
            )
            params = jax.tree.map(functools.partial(_perturb_weights, rng), model.params)
            model = self.placement.put_tree(model._replace(params=params))

        def generate_jobs() -> Iterator[_Job]:
            for fold_index, split in enumerate(self.splits):
                task = self._build_task(split, fold_index, epochs, key_index)
                for start in range(0, count, self.width):
                    rows = np.arange(count)[start:][: self.width]
                    models = (
                        self._get_initial_model(model, run_indices[i], fold_index) for i in rows
                    )
                    yield _Job(rows, split, task, tuple(models))

        scores: list[list[RunScore]] = [[] for _ in range(count)]
        models: list[Variables | None] = [None] * count
        sums: list[Any] = [0] * count
        for rows, runs in self._run_jobs(settings, generate_jobs()):
            for row, (models[row], score, by_group) in zip(rows, runs, strict=True):
                scores[row].append(score)
                sums[row] += by_group
        return list(map(_combine_folds, scores, sums)), models

    def refit_setting(
        self, setting: PyTree, fold_epochs: np.ndarray, table: ExampleTable | None
    ) -> Variables | None:
        """Train for the mean length of the folds' runs. Return None if the run diverges.

        Args:
            setting: Stacked settings with one row.
            fold_epochs: The number of epochs that each fold chose.
            table: The training data. None uses the rows of all folds.
        """
        split, loop = next(iter(self.splits)), self.sweep.loop
        training = self.splits.select_all_rows() if table is None else RowSelection(table)
        task = self._build_task(split, 0, None, None)
        task = task._replace(training=training, is_refit=np.True_)
        if self.steps is None:
            task = task._replace(epochs=np.int32(round(fold_epochs.mean())))
        else:
            epoch_steps = loop.eval_every or self.splits.count_training_batches(loop.batch_size)
            fold_steps = np.minimum(fold_epochs * epoch_steps, self.steps)
            task = task._replace(steps=np.int32(round(fold_steps.mean())))
        models = (self._get_initial_model(self.model, _REFIT_INDEX, 0),)
        job = _Job(np.zeros(1, int), split, self.placement.put_tree(task), models)
        ((_, ((model, score, _),)),) = self._run_jobs(setting, iter([job]))
        return None if score.diverged else model

    def _get_initial_model(
        self, model: Variables, run_index: int, fold_index: int
    ) -> Variables:
        if self.init_model is None:
            return model
        return self.placement.put_tree(self.init_model(run_index, fold_index))

    def _build_task(
        self, split: DataSplit, fold_index: int, epochs: int | None, key_index: int | None
    ) -> FoldTask:
        """Return the task of `split`. With `key_index`, each fold has an unused key."""
        key, steps = self.key, None if self.steps is None else np.int32(self.steps)
        if key_index is not None:
            key = jax.random.fold_in(derive_replicate_key(key, key_index), fold_index)
        limits = np.int32(self.epochs if epochs is None else epochs), steps
        return self.placement.put_tree(
            FoldTask(split.training, split.validation, key, self.stopper, *limits)
        )

    def _run_jobs(
        self, settings: PyTree, jobs: Iterator[_Job]
    ) -> Iterator[tuple[np.ndarray, list[_Run]]]:
        """Yield the rows and the runs of each of `jobs`, in order."""
        runners: dict[CompiledSweep, SweepRunner] = {}
        pool, cancelled = ThreadPoolExecutor(self.thread_count), threading.Event()

        def prepare_job(job: _Job) -> Callable[[], list[_Run]]:
            """Compile in the user's thread, because JAX's configuration is thread-local."""
            setting = jax.tree.map(lambda x: x[job.rows[0]], settings)
            sweep = self._specializer.specialize_sweep(self.sweep, setting)
            if self._needs_host:
                return functools.partial(self._run_on_host, sweep, job, setting)
            # Repeat rows to fill the chunk.
            slots = np.resize(np.arange(len(job.rows)), self.width)
            chunk = self.placement.put_tree(
                jax.tree.map(lambda x: x[job.rows[slots]], settings)
            )
            job = job._replace(models=tuple(job.models[i] for i in slots))
            if sweep not in runners:
                runners[sweep] = SweepRunner(sweep, job.task, chunk, job.models, cancelled)
            return functools.partial(self._run_chunk, runners[sweep], job, chunk)

        # More jobs can be queued if they hold neither an initial nor a trained model.
        is_light = self.splits.folds is not None and self.init_model is None
        map_jobs = map if self._needs_host else pool.map
        try:
            for batch in itertools.batched(jobs, self.thread_count * (16 if is_light else 1)):
                results = map_jobs(operator.call, map(prepare_job, batch))
                yield from zip((job.rows for job in batch), results, strict=True)
        finally:
            # After an interrupt, each thread ends when its current compiled call returns.
            cancelled.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _run_chunk(self, runner: SweepRunner, job: _Job, chunk: PyTree) -> list[_Run]:
        models, scores = runner.train_and_score(job.task, chunk, job.models, self._pacer)
        runs = []
        for index in range(len(job.rows)):
            score = jax.tree.map(lambda x, index=index: x[index], scores)
            groups = self.splits.start_accumulator(job.split)
            if score.by_row is not None:
                groups.add_rows(score.by_row)
            get_model = functools.partial(_get_model, models, index)
            runs.append(self._finish_run(job, get_model, score, groups, None))
        return runs

    def _run_on_host(self, sweep: CompiledSweep, job: _Job, setting: PyTree) -> list[_Run]:
        groups, setting = (
            self.splits.start_accumulator(job.split),
            self.placement.put_tree(setting),
        )
        model, score, pooled = train_on_host(
            sweep, self.placement, job.task, setting, job.models[0], groups.add_rows
        )
        return [self._finish_run(job, lambda: model, score, groups, pooled)]

    def _finish_run(
        self,
        job: _Job,
        get_model: Callable[[], Variables],
        score: RunScore,
        groups: GroupAccumulator,
        pooled: PooledPredictions | None,
    ) -> _Run:
        if self.stopper is None:
            score = score._replace(
                diverged=score.diverged | ~np.isfinite(score.means["validation_loss"])
            )
        if not (score.is_ready or score.diverged):
            raise self.sweep.loop.optimizer.make_length_error(None, FOLD_LENGTH_HINT)
        by_group = np.zeros(0)
        if self.sweep.is_search:
            value = float(score.means[f"validation_{self.monitor}"])
            by_group = groups.compute_sums(value, job.split.group_weights, pooled)
        is_kept = self.splits.folds is None or job.task.is_refit
        return get_model() if is_kept else None, score._replace(by_row=None), by_group


@jax.jit
def _get_model(models: Variables, index: int) -> Variables:
    return jax.tree.map(lambda x: x[index], models)


def _perturb_weights(rng: np.random.Generator, weights: jax.Array) -> np.ndarray:
    factors = 1 + _INIT_PERTURBATION * rng.standard_normal(weights.shape, np.float32)
    return (gather_to_numpy(weights) * factors).astype(weights.dtype)


def _combine_folds(scores: list[RunScore], by_group: np.ndarray) -> TrialOutcome:
    """Stack the `scores` of one setting's folds, with NaN means for the runs that diverged."""
    runs = jax.tree.map(lambda *folds: np.stack(folds), *scores)
    means = {k: np.where(runs.diverged, np.nan, x).astype(float) for k, x in runs.means.items()}
    return TrialOutcome(means, runs.epochs, by_group)
