"""The compiled programs of `tune`, which start, advance and score several runs at once.

A *setting* is one value of each tuned hyperparameter. A *sweep* is the training loop with the
setting as a traced argument, so all settings and folds use one compilation.

The programs take `settings` and `runs` with a leading axis of runs,
which they map with `vmap` and, on a mesh, with `shard_map`.
"""

import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from jaxreg._core import CacheKey, PyTree, WeakFunction, WeakJit, check_function, jit_weakly
from jaxreg.training import (
    CallPacer,
    DeviceLoop,
    EarlyStopping,
    EpochInputs,
    Metrics,
    OutputLayout,
    RowScores,
    RunState,
    Variables,
    add_prefix,
)
from jaxreg.transforms import OptimizerAdapter, check_optimizer, weaken_optimizer

type OptimizerFactory = Callable[[PyTree], Any] | optax.GradientTransformation
"""A function from a setting to an optimizer, or one optimizer for all settings."""
type StaticValues = tuple[tuple[int, float], ...]
"""Pairs of the index of a leaf of the setting, and a Python number that replaces the leaf."""


class FoldTask(NamedTuple):
    """The inputs that all runs on one fold have in common.

    Attributes:
        training: The selected rows, or a stream.
        validation: The same for the held-out data.
        epochs: The maximum number of epochs.
        steps: The maximum number of steps, or None if only `epochs` limits the run.
        is_refit: Whether to disable early stopping and keep the model of the last epoch.
    """

    training: Any
    validation: Any
    key: jax.Array
    stopper: EarlyStopping | None
    epochs: jax.Array | np.integer
    steps: jax.Array | np.integer | None
    is_refit: ArrayLike = np.False_


class RunScore(NamedTuple):
    """The evaluation of a finished run.

    Attributes:
        means: The loss and the metrics, under "train_…" and "validation_…". A search adds
            "fitted_…", the values of the chosen model on its training rows in evaluation mode.
        epochs: The number of epochs up to the chosen model.
        is_ready: Whether the optimizer has reached its target, such as a target sparsity.
        by_row: In a search, the scores of the validation rows.
    """

    means: Metrics
    epochs: jax.Array
    diverged: jax.Array
    is_ready: jax.Array
    by_row: RowScores | None


@dataclasses.dataclass(frozen=True)
class CompiledSweep:
    """The static argument of the programs. Equal sweeps use the same compilations.

    Attributes:
        loop: The training loop, without an optimizer.
        make_tx: The user's `make_tx`, referenced weakly.
        with_setting: Whether the user's `loss_fn` takes the setting as its last argument.
        is_search: Whether to compute the extra scores that a search and its diagnosis need.
        static_values: The values of the static settings; see `_static_settings`.
        evaluation_overrides: The values that apply in evaluation; see `_loss_terms`.
        group_batch_size: If the monitored value is a scalar, a smaller batch size that gives
            the diagnosis more groups of validation rows.
    """

    loop: DeviceLoop
    make_tx: OptimizerFactory
    with_setting: bool
    mesh: Mesh | None
    is_search: bool
    cache_key: CacheKey
    static_values: StaticValues = ()
    evaluation_overrides: StaticValues = ()
    group_batch_size: int | None = None

    def with_static_values(
        self, setting: PyTree, indices: Iterable[int] | None = None
    ) -> "CompiledSweep":
        """Fix the leaves `indices`, by default the static ones, at their values."""
        indices = dict(self.static_values) if indices is None else indices
        leaves = jax.tree.leaves(setting)
        values = tuple((i, np.asarray(leaves[i]).item()) for i in sorted(indices))
        return dataclasses.replace(self, static_values=values)

    def with_group_batches(self) -> "CompiledSweep":
        loop = dataclasses.replace(self.loop, batch_size=self.group_batch_size)
        return dataclasses.replace(self, loop=loop)

    def infer_layout(self, setting: PyTree, model: Variables, examples: PyTree) -> OutputLayout:
        """Return `DeviceLoop.infer_layout`, with the values of `setting` traced."""
        layouts = []
        jax.eval_shape(
            lambda x: layouts.append(self.bind_loss(x).infer_layout(model, examples)), setting
        )
        return layouts[0]

    def build_loop(self, setting: PyTree) -> DeviceLoop:
        """Return the loop with the optimizer and the loss of `setting`."""
        tx = self.make_tx
        if callable(tx):
            tx = tx(_replace_values(setting, dict(self.static_values)))
        check_optimizer("tune, as the result of make_tx,", tx)
        optimizer = OptimizerAdapter(tx, self.loop.optimizer.chain)
        return dataclasses.replace(self.bind_loss(setting), optimizer=optimizer)

    def bind_loss(self, setting: PyTree) -> DeviceLoop:
        """Return the loop with `setting` bound as the last argument of its loss."""
        if not self.with_setting:
            return self.loop
        leaves, static = jax.tree.leaves(setting), dict(self.static_values)
        overrides = {
            i: x if i in static else jnp.full_like(leaves[i], x)
            for i, x in self.evaluation_overrides
        }
        setting = _replace_values(setting, static)
        evaluation_setting = _replace_values(setting, overrides)

        def loss_fn(*args: PyTree) -> PyTree:
            # The last argument is the key, which is None in evaluation.
            return self.loop.loss_fn(*args, evaluation_setting if args[-1] is None else setting)

        return dataclasses.replace(self.loop, loss_fn=loss_fn)


def _replace_values(setting: PyTree, values: dict[int, Any]) -> PyTree:
    leaves, treedef = jax.tree.flatten(setting)
    return jax.tree.unflatten(treedef, [values.get(i, x) for i, x in enumerate(leaves)])


def build_sweep(
    loop: DeviceLoop, make_tx: Any, with_setting: bool, mesh: Mesh | None, is_search: bool
) -> CompiledSweep:
    """Validate `make_tx` and return a sweep. The caller must keep `make_tx` alive."""
    if isinstance(make_tx, (optax.GradientTransformation, optax.MultiSteps)):
        if not with_setting:
            raise TypeError(
                "make_tx is a fixed optimizer, so every run would be the same. Pass a function "
                "from the strength to an optimizer, or with_setting=True to pass it to loss_fn."
            )
        make_tx = functions = weaken_optimizer(make_tx)
    else:
        check_function("tune", "make_tx", make_tx)
        make_tx = WeakFunction(make_tx)
        functions = (make_tx,)
    cache_key = (*loop.cache_key, *functions)
    return CompiledSweep(loop, make_tx, with_setting, mesh, is_search, cache_key)


class SweepRunner:
    """The executables for tasks and settings with the shapes of `task` and `settings`.

    Construct it in the user's thread, because JAX's configuration is thread-local. Any thread
    may then call `train_and_score`.

    Attributes:
        cancelled: Once it is set, runs raise `CancelledError` before their next compiled call.
    """

    def __init__(
        self,
        sweep: CompiledSweep,
        task: FoldTask,
        settings: PyTree,
        models: tuple[Variables, ...],
        cancelled: threading.Event,
    ) -> None:
        self._start = start_runs.lower(sweep, task, settings, models).compile()
        runs = self._start(task, settings, models)
        self._advance = advance_runs.lower(sweep, task, settings, runs, np.int32(0)).compile()
        self._score = score_runs.lower(sweep, task, settings, runs).compile()
        self.cancelled = cancelled

    def train_and_score(
        self,
        task: FoldTask,
        settings: PyTree,
        initial_models: tuple[Variables, ...],
        pacer: CallPacer,
    ) -> tuple[Variables, RunScore]:
        """Train one run per setting, in calls that `pacer` keeps short enough to cancel."""
        runs, epoch, is_done = self._start(task, settings, initial_models), 0, False
        while not is_done:
            if self.cancelled.is_set():
                raise CancelledError
            start_time, end_epoch = time.perf_counter(), np.int32(epoch + pacer.epoch_count)
            runs, progress = self._advance(task, settings, runs, end_epoch)
            epochs, are_done = jax.device_get(progress)
            if epoch_count := int(epochs.max()) - epoch:
                pacer.record_call(epoch_count, time.perf_counter() - start_time)
            epoch, is_done = epoch + epoch_count, are_done.all()
        models, score = self._score(task, settings, runs)
        return models, jax.device_get(score)


def start_run(
    sweep: CompiledSweep, task: FoldTask, setting: PyTree, model: Variables
) -> RunState:
    # Only early stopping needs a validation score after every epoch.
    has_validation = task.stopper is not None
    return sweep.build_loop(setting).init_run(has_validation, model, task.stopper, task.steps)


def choose_model(
    sweep: CompiledSweep, task: FoldTask, run: RunState
) -> tuple[Variables, RunScore]:
    """Return the model that the finished `run` has chosen, with the means of its epoch."""
    loop = sweep.loop
    run = loop.close_epoch(run, get_stopper(task))
    last = loop.get_evaluation_model(run), run.means
    model, means = optax.tree.where(task.is_refit, last, loop.get_final_model(run))
    epochs = run.epoch if run.stopping is None else run.stopping.best_index + 1
    is_ready = jnp.logical_or(loop.optimizer.is_ready(run.opt_state), task.epochs == 0)
    return model, RunScore(means, epochs, run.diverged, is_ready, None)


@WeakJit
def start_runs(
    sweep: CompiledSweep, task: FoldTask, settings: PyTree, models: tuple[Variables, ...]
) -> RunState:
    """Return the initial state of one run per setting and model."""
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
    return _map_runs(sweep, functools.partial(start_run, sweep), task, settings, stacked)


@jit_weakly(donate_index=3)
def advance_runs(
    sweep: CompiledSweep, task: FoldTask, settings: PyTree, runs: RunState, end_epoch: jax.Array
) -> tuple[RunState, tuple[jax.Array, jax.Array]]:
    """Train up to `end_epoch`. Return the runs, their epochs, and whether each is done."""

    def advance_run(task: FoldTask, setting: PyTree, run: RunState) -> RunState:
        validation = None if task.stopper is None else task.validation
        inputs = EpochInputs(task.training, validation, task.key, get_stopper(task))
        return sweep.build_loop(setting).run_epochs(run, inputs, task.epochs, 0)[0]

    truncated = task._replace(epochs=jnp.minimum(task.epochs, end_epoch))
    runs = _map_runs(sweep, advance_run, truncated, settings, runs)
    is_done = runs.is_done | (runs.epoch >= task.epochs)
    return runs, _replicate_tree(sweep, (runs.epoch, is_done))


@WeakJit
def score_runs(
    sweep: CompiledSweep, task: FoldTask, settings: PyTree, runs: RunState
) -> tuple[Variables, RunScore]:
    """Return each run's chosen model and its score."""

    def score_run(task: FoldTask, setting: PyTree, run: RunState) -> tuple[Variables, RunScore]:
        loop, (model, score) = sweep.bind_loss(setting), choose_model(sweep, task, run)
        means, by_row = score.means, None
        if sweep.group_batch_size is not None:
            group_loop = sweep.with_group_batches().bind_loss(setting)
            _, by_row = group_loop.evaluate_each_row(model, task.validation)
        if sweep.is_search and by_row is None:
            validation_means, by_row = loop.evaluate_each_row(model, task.validation)
        elif task.stopper is None:
            validation_means = loop.evaluate_rows(model, task.validation)
        if task.stopper is None:
            means |= add_prefix("validation", validation_means)
        if sweep.is_search:
            means |= add_prefix("fitted", loop.evaluate_rows(model, task.training))
        return model, score._replace(means=means, by_row=by_row)

    models, scores = _map_runs(sweep, score_run, task, settings, runs)
    return models, _replicate_tree(sweep, scores)


def get_stopper(task: FoldTask) -> EarlyStopping | None:
    """Return `task.stopper`, with infinite `patience` in a refit to reuse the compilation."""
    if task.stopper is None:
        return None
    patience = jnp.where(task.is_refit, jnp.inf, task.stopper.patience)
    return task.stopper._replace(patience=patience)


def _map_runs[Result](
    sweep: CompiledSweep, function: Callable[..., Result], task: FoldTask, *stacked: PyTree
) -> Result:
    """Apply `function(task, ...)` along the leading axis of `stacked`, over all devices."""

    def map_on_device(task: FoldTask, stacked: tuple[PyTree, ...]) -> Result:
        if len(jax.tree.leaves(stacked)[0]) > 1:
            return jax.vmap(lambda *args: function(task, *args))(*stacked)
        # Without vmap, a run that stops early skips its remaining epochs.
        result = function(task, *jax.tree.map(lambda x: x[0], stacked))
        return jax.tree.map(lambda x: x[None], result)

    if sweep.mesh is None:
        return map_on_device(task, stacked)
    spec = P(sweep.mesh.axis_names)
    return jax.shard_map(
        map_on_device, mesh=sweep.mesh, in_specs=(P(), spec), out_specs=spec, check_vma=False
    )(task, stacked)


def _replicate_tree[Tree](sweep: CompiledSweep, tree: Tree) -> Tree:
    """Replicate `tree` over the mesh, so that every host can read it."""
    return tree if sweep.mesh is None else jax.lax.with_sharding_constraint(tree, P())
