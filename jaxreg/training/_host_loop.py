"""Calls the compiled functions of a `DeviceLoop` from the host.

With tables, one compiled call runs several epochs on CPU and TPU, and one epoch on GPU. With a
stream or a `DatasetMetric`, training and validation are separate calls. Calls are kept short,
since Ctrl-C cannot interrupt them.
"""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
import optax

from jaxreg._core import PyTree, WeakJit
from jaxreg._storage import broadcast_from_first_host, gather_to_numpy
from jaxreg.training._batches import ExampleTable, RowSelection
from jaxreg.training._data import BatchStream
from jaxreg.training._device_loop import DeviceLoop, EpochInputs, LoopFactory, RowScores
from jaxreg.training._early_stopping import EarlyStopping, copy_tree
from jaxreg.training._loss_outputs import Metrics
from jaxreg.training._placement import Placement
from jaxreg.training._predictions import PooledPredictions
from jaxreg.training._run_state import (
    DataPosition,
    MetricTotals,
    RunState,
    StepCursor,
    StepState,
    Variables,
)
from jaxreg.training._stream_trainer import StreamState, StreamTrainer

# Enough work to amortize the overhead of a call, and little enough to show progress.
_STEPS_PER_CALL = 1000
_MAX_EPOCHS_PER_CALL = 128
_SECONDS_PER_CALL = 0.25

type Source = RowSelection | BatchStream
type Shardings = tuple[jax.sharding.Sharding, ...] | None
"""The sharding of each leaf of a `RunState`, or None without a mesh."""


@dataclasses.dataclass
class CallPacer:
    """Chooses the `epoch_count` of the next compiled call. Results do not depend on it."""

    epoch_count: int = 1

    def record_call(self, epoch_count: int, seconds: float) -> None:
        """Update `self.epoch_count` from a call that ran `epoch_count` epochs in `seconds`."""
        count = min(int(_SECONDS_PER_CALL * epoch_count / max(seconds, 1e-6)), 2**20)
        # All hosts must make the same calls.
        self.epoch_count = int(broadcast_from_first_host(max(count, 1)))


@dataclasses.dataclass
class HostLoop:
    """Advances one run of the loop that `factory` builds from `setting`.

    Attributes:
        loop: The part of that loop which does not depend on `setting`.
        is_exhausted: Whether `training` is an iterator that has ended.
    """

    loop: DeviceLoop
    factory: LoopFactory
    setting: PyTree
    placement: Placement
    training: Source
    validation: Source | None
    key: jax.Array
    stopper: EarlyStopping | None
    is_exhausted: bool = False

    def __post_init__(self) -> None:
        self._pacer = CallPacer()
        self._trainer = StreamTrainer(self.factory, self.setting, self.key, self.placement)
        # The remaining batches of a stream's pass, if training has paused within it.
        self._open_pass: Iterator[ExampleTable] | None = None

    def advance_run(
        self, run: RunState, epoch: int, end_epoch: int
    ) -> tuple[RunState, dict[str, np.ndarray]]:
        """Train from `epoch` for a short time, at most up to `end_epoch`. `run` is donated.

        Return the new state, and the means of the epochs that completed or diverged.
        """
        loop, shardings, rows, validation = self.loop, None, self.training, self.validation
        if loop.batch_sharding:
            shardings = tuple(x.sharding for x in jax.tree.leaves(run))
        static = self.factory, shardings
        if (
            isinstance(rows, BatchStream)
            or isinstance(validation, BatchStream)
            or loop.layout.dataset_metrics
        ):
            if isinstance(rows, RowSelection):
                state = _train_rows(self.factory, self.setting, run, rows, self.key)
            elif (state := self._train_stream(run, rows)) is None:
                return run, {}
            model = loop.get_evaluation_model(state)
            scores = validation and self.evaluate_model(model, validation, epoch)[0]
            run, means = _end_epoch(*static, run, self.setting, state, scores, self.stopper)
            means = {name: np.asarray(x)[None] for name, x in means.items()}
        else:
            start_time, size = time.perf_counter(), rows.clip_batch_size(loop.batch_size)
            count = int(_STEPS_PER_CALL / (loop.eval_every or rows.capacity / size))
            count = min(max(count, 1), _MAX_EPOCHS_PER_CALL, self._pacer.epoch_count)
            end_epoch = min(end_epoch, epoch + count)
            inputs = EpochInputs(rows, validation, self.key, self.stopper)
            if _has_fast_while_loop(run):
                run, means = _run_epochs(*static, run, self.setting, inputs, end_epoch)
            else:
                run, means = self._enqueue_epochs(shardings, run, inputs, end_epoch - epoch)
            self._pacer.record_call(int(run.epoch) - epoch, time.perf_counter() - start_time)
        epoch_count = int(run.epoch) - epoch + bool(run.diverged)
        return run, {name: np.asarray(x)[:epoch_count] for name, x in means.items()}

    def _enqueue_epochs(
        self, shardings: Shardings, run: RunState, inputs: EpochInputs, epoch_count: int
    ) -> tuple[RunState, Metrics]:
        """Run one epoch per call. `is_done` is read one call late, to keep the device busy."""
        history, was_done = [], False
        for _ in range(epoch_count):
            run, means, is_done = _run_epoch(self.factory, shardings, run, self.setting, inputs)
            history.append(means)
            if was_done:
                break
            was_done = is_done
        return run, jax.tree.map(lambda *x: np.array(x), *jax.device_get(history))

    def _train_stream(self, run: RunState, stream: BatchStream) -> StepState | None:
        """Train until the epoch ends or pauses. Return None if there is nothing to record."""
        state, cursor = _start_stream(self.factory, self.setting, run), run.cursor
        epoch, start = int(state.position.epoch), int(state.position.batch)
        interval, max_steps, step_count = self.loop.eval_every, None, 0
        if cursor is not None:
            # An infinite stream pauses too, so that it is saved and checked for divergence.
            step, period = int(cursor.step), interval or _STEPS_PER_CALL
            max_steps = min(int(cursor.limit) - step, period - step % period)
        while True:
            if self._open_pass is None:
                self._open_pass = itertools.islice(
                    self._read_stream(stream, epoch), start, None
                )
            remaining = None if max_steps is None else max_steps - step_count
            tables = itertools.islice(self._open_pass, remaining)
            state, count = self._trainer.train_batches(state, tables)
            step_count += count
            # At `max_steps` the pass stays open: testing for its end would consume a batch.
            if has_ended := step_count != max_steps:
                self._open_pass, self.is_exhausted = None, stream.is_one_shot
            if not (has_ended and interval) or self.is_exhausted:
                break
            epoch, start = epoch + 1, 0
            state = state._replace(position=self.placement.put_tree(_start_pass(epoch)))
        if cursor is None:
            return state.step
        if interval:
            if not step_count:
                return None
            has_ended = (step + step_count) % interval == 0
            cursor = cursor._replace(position=state.position)
        cursor = _add_steps(cursor, np.int32(step_count), state.step.totals, has_ended)
        return state.step._replace(cursor=cursor)

    def _read_stream(self, stream: BatchStream, epoch: int) -> Iterator[ExampleTable]:
        tables = stream.iterate_epoch(epoch)
        if self.loop.layout.scalars and self.placement.mesh is not None:
            return map(self.placement.check_divisible, tables)
        return tables

    def evaluate_model(
        self,
        model: Variables,
        source: Source,
        epoch: int = 0,
        max_batches: int | None = None,
        record_rows: Callable[[RowScores], None] | None = None,
    ) -> tuple[Metrics, dict[str, PooledPredictions]]:
        """Return the loss and the metrics of `model`, and the arguments of dataset metrics.

        Args:
            model: The model to evaluate.
            source: The rows or the stream to evaluate it on.
            epoch: The pass over a stream.
            max_batches: The number of batches of a stream to read. The default is all.
            record_rows: Receives the scores of each batch, or of a whole table, on the host.
        """
        functions, batches = dict(self.loop.layout.dataset_metrics), []

        def add_scores(scores: RowScores) -> None:
            scores = jax.tree.map(gather_to_numpy, scores)
            batches.extend([scores] if functions else [])
            if record_rows:
                record_rows(scores)

        needs_rows, arguments = functions or record_rows, (self.setting, model)
        if isinstance(source, BatchStream):
            evaluate_batch = _evaluate_batch.get_jitted(self.factory)
            totals = MetricTotals.make_zeros(self.loop.layout)
            totals = self.placement.put_tree(totals)
            for table in itertools.islice(self._read_stream(source, epoch), max_batches):
                batch = self.placement.put_batch(table)
                totals, scores = evaluate_batch(*arguments, totals, batch)
                if needs_rows:
                    add_scores(scores)
            means = _compute_means(totals)
        elif needs_rows:
            means, scores = _evaluate_each_row(self.factory, *arguments, source)
            add_scores(scores)
        else:
            means = _evaluate_rows(self.factory, *arguments, source)
        pooled = {
            k: PooledPredictions.from_batches(k, x, batches) for k, x in functions.items()
        }
        for name, predictions in pooled.items():
            # The function may reject the infinite predictions of a run that has diverged.
            value = predictions.compute_metric() if np.isfinite(means["loss"]) else np.nan
            means[name] = np.array(value, means["loss"].dtype)
        return means, pooled


def _has_fast_while_loop(run: RunState) -> bool:
    """Return False on a GPU, where each iteration of a while loop waits for the host."""
    return all(device.platform != "gpu" for device in run.epoch.devices())


def _start_stream_epoch(loop: DeviceLoop, run: RunState) -> StreamState:
    """Copy the state of `run`, which the steps donate, and which a divergence restores."""
    position, cursor = DataPosition.make_start(run.epoch), run.cursor
    if cursor is not None:
        position = cursor.position or DataPosition(
            run.epoch, cursor.batch, cursor.totals.weights
        )
    return copy_tree(StreamState(loop.start_epoch(run), position))


def _run_epoch_unless_done(loop: DeviceLoop, run: RunState, inputs: EpochInputs) -> PyTree:
    """Run one epoch, whose result is discarded if `run` is done. Also return `is_done`."""
    updated, means = loop.run_epoch(run, inputs)
    run = optax.tree.where(run.is_done, run, updated)
    return run, means, run.is_done


def _jit_method(method: Callable[..., PyTree]) -> WeakJit:
    """Compile `method(loop, ...)` as a function of `(factory, setting, ...)`."""

    def call_method(factory: LoopFactory, setting: PyTree, *args: PyTree) -> PyTree:
        return method(factory.build_loop(setting), *args)

    return WeakJit(call_method)


def _jit_run_update(update: Callable[..., PyTree]) -> WeakJit:
    """Compile `update(loop, run, ...)`, which returns the new `run` first. `run` is donated.

    The result takes `(factory, shardings, run, setting, ...)`. It constrains the new `run` to
    `shardings`, so that all calls, including those of a resumed run, use one compiled program.
    """

    def update_run(
        factory: LoopFactory,
        shardings: Shardings,
        run: RunState,
        setting: PyTree,
        *args: PyTree,
    ) -> PyTree:
        run, *outputs = update(factory.build_loop(setting), run, *args)
        if shardings is not None:
            tree = jax.tree.unflatten(jax.tree.structure(run), shardings)
            run = jax.lax.with_sharding_constraint(run, tree)
        return run, *outputs

    return WeakJit(update_run, static_count=2, donate_index=2)


_add_steps = jax.jit(StepCursor.add_steps)
_compute_means = jax.jit(MetricTotals.compute_means)
_start_pass = jax.jit(DataPosition.make_start)
_start_stream = _jit_method(_start_stream_epoch)
_train_rows = _jit_method(DeviceLoop.train_epoch)
_evaluate_batch = _jit_method(DeviceLoop.evaluate_batch)
_evaluate_rows = _jit_method(DeviceLoop.evaluate_rows)
_evaluate_each_row = _jit_method(DeviceLoop.evaluate_each_row)
_end_epoch = _jit_run_update(DeviceLoop.end_epoch)
_run_epoch = _jit_run_update(_run_epoch_unless_done)
_run_epochs = _jit_run_update(
    functools.partial(DeviceLoop.run_epochs, history_length=_MAX_EPOCHS_PER_CALL)
)
