"""The training loop as pure functions, which `fit` and `tune` compile.

A *step* trains on one batch. An *epoch* is `train_epoch`, then `evaluate_rows` on the
validation data, and then `end_epoch`, which updates early stopping and detects divergence.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jaxreg._core import CacheKey, PyTree, is_float
from jaxreg.training._batches import Array, RowSelection, TrainingBatch
from jaxreg.training._convolutions import rewrite_convolutions
from jaxreg.training._early_stopping import EarlyStopping, copy_tree
from jaxreg.training._loss_outputs import (
    Metrics,
    Output,
    OutputLayout,
    Predictions,
    RowOutputs,
    convert_to_rows,
    validate_outputs,
)
from jaxreg.training._model import ModelStructure
from jaxreg.training._output_analysis import check_averaging, weigh_scalars
from jaxreg.training._run_state import (
    DataPosition,
    MetricTotals,
    RunState,
    StepCursor,
    StepState,
    Variables,
    WeightTotals,
    add_prefix,
    sum_examples,
    sum_output,
)
from jaxreg.transforms import OptimizerAdapter


class EpochInputs(NamedTuple):
    """The traced arguments that are the same in each epoch of a run on tables."""

    training: RowSelection
    validation: RowSelection | None
    key: jax.Array
    stopper: EarlyStopping | None


class RowScores(NamedTuple):
    """What is kept of each evaluated row.

    Attributes:
        weights: The sample weight, which is 0 for padding.
        values: The monitored value, or None if that is a `DatasetMetric`.
        counts: The count of the monitored value, if it has counts.
        predictions: The arrays of each `DatasetMetric`.
    """

    weights: Array
    values: Array | None
    counts: Array | None
    predictions: dict[str, Predictions]


@dataclasses.dataclass(frozen=True)
class _Batches:
    """The first `count` of the `stacked` batches of `rows`, and their `sizes` if needed."""

    rows: RowSelection
    stacked: TrainingBatch
    count: ArrayLike
    sizes: tuple[int, ...]

    def get_batch(self, index: jax.Array) -> TrainingBatch:
        batch = index_leaves(self.stacked, index)
        return batch._replace(examples=self.rows.gather_examples(batch.examples))


class LoopFactory(Protocol):
    """A static argument from which compiled code builds the loop of a traced setting."""

    @property
    def cache_key(self) -> CacheKey: ...

    def build_loop(self, setting: PyTree) -> "DeviceLoop": ...


@dataclasses.dataclass(frozen=True)
class DeviceLoop:
    """The static configuration of a run. Equal loops share their compilations.

    Attributes:
        eval_every: The number of steps in an epoch, or None for a pass over the data.
        cache_key: The user's functions, whose release frees the compilations.
        layout: The result of `infer_layout`.
        batch_sharding: The sharding of a batch, if the run has a mesh.
    """

    loss_fn: Callable[..., PyTree]
    optimizer: OptimizerAdapter
    structure: ModelStructure
    has_aux: bool
    batch_size: int | None
    shuffle: bool
    eval_every: int | None
    monitor: str
    cache_key: CacheKey
    layout: OutputLayout = dataclasses.field(default_factory=OutputLayout)
    batch_sharding: NamedSharding | None = None

    def build_loop(self, setting: PyTree) -> "DeviceLoop":
        """Return this loop, which is a `LoopFactory` that has no settings."""
        return self

    def compute_outputs(
        self, model: Variables, examples: PyTree, key: jax.Array | None
    ) -> tuple[dict[str, Output], PyTree]:
        """Return the validated outputs of the user's function, and the model's new state."""
        has_state, graph = self.structure.has_state, self.structure.graph
        params, state = self.structure.export_model(model, key)
        # Rebuild the NNX variables, which can be mutated only in the trace that created them.
        arguments = (jax.tree.map(lambda x: x, state),) if has_state else ()
        output = self.loss_fn(params, *arguments, examples, key)
        expected = ["losses"] + ["state"] * has_state + ["metrics"] * self.has_aux
        output = output if isinstance(output, tuple) else (output,)
        if len(output) != len(expected):
            raise TypeError(
                f"loss_fn must return ({', '.join(expected)}), got {len(output)} values. "
                "state= adds the state, and has_aux=True the metrics. For a padding mask, "
                "return jaxreg.Weighted(losses, mask)."
            )
        row_count = len(jax.tree.leaves(examples)[0])
        outputs = validate_outputs(output[0], output[-1] if self.has_aux else {}, row_count)
        if graph is not None:
            return outputs, graph.read_state(params, model.state)
        return outputs, output[1] if has_state else None

    def call_loss_fn(
        self, model: Variables, examples: PyTree, key: jax.Array | None
    ) -> tuple[RowOutputs, PyTree]:
        """Return the loss and the metrics of each example, and the model's new state."""
        if self.batch_sharding is not None:
            examples = jax.lax.with_sharding_constraint(examples, self.batch_sharding)
        function = functools.partial(self.compute_outputs, model, key=key)
        has_scalars = bool(self.layout.scalars)
        outputs, state = (
            weigh_scalars(function, examples) if has_scalars else function(examples)
        )
        self.layout.check_outputs(outputs)
        return convert_to_rows(outputs, len(jax.tree.leaves(examples)[0])), state

    def infer_layout(self, model: Variables, examples: PyTree) -> OutputLayout:
        """Trace `loss_fn` on a batch of abstract `examples`, and validate its outputs."""

        def get_outputs(
            model: Variables, examples: PyTree, key: jax.Array | None = None
        ) -> dict[str, Output]:
            return self.compute_outputs(model, examples, key)[0]

        try:
            outputs = jax.eval_shape(get_outputs, model, examples, jax.random.key(0))
        except jax.errors.TracerArrayConversionError as error:
            if self.has_aux:
                error.add_note("To compute a metric in NumPy, return a jaxreg.DatasetMetric.")
            raise
        if any(x.ndim != 1 for x in jax.tree.leaves(outputs)):
            # In evaluation mode, no batch statistics couple the rows.
            check_averaging(get_outputs, model, examples)
        layout = OutputLayout.from_outputs(outputs)
        if self.monitor not in layout.names:
            raise ValueError(f"monitor must be one of {layout.names}, got {self.monitor!r}.")
        return layout

    def init_run(
        self,
        has_validation: bool,
        model: Variables,
        stopper: EarlyStopping | None,
        steps: ArrayLike | None,
    ) -> RunState:
        """Return the state before the first step. It shares no buffer with `model`."""
        model = copy_tree(model)
        nans = add_prefix("train", dict.fromkeys(self.layout.averaged, jnp.nan))
        if has_validation:
            nans |= add_prefix("validation", dict.fromkeys(self.layout.names, jnp.nan))
        means = {name: jnp.full((), x, float) for name, x in nans.items()}
        stopping = None if stopper is None else stopper.init((model, means))
        opt_state = copy_tree(self.optimizer.init(model.params))
        epoch, diverged, cursor = jnp.int32(0), jnp.array(False), None
        if steps is not None:
            limit, totals = jnp.array(steps, jnp.int32), MetricTotals.make_zeros(self.layout)
            position = DataPosition.make_start(0) if self.eval_every else None
            cursor = StepCursor(jnp.int32(0), limit, jnp.int32(0), totals, position)
        return RunState(model, opt_state, means, stopping, epoch, diverged, cursor)

    def start_epoch(self, run: RunState) -> StepState:
        """Return the state before the next step of `run`."""
        totals = (
            MetricTotals.make_zeros(self.layout) if run.cursor is None else run.cursor.totals
        )
        return StepState(run.model, run.opt_state, totals)

    def train_step(
        self,
        state: StepState,
        batch: TrainingBatch,
        key: jax.Array,
        reference: WeightTotals,
        sizes: tuple[int, ...] = (),
    ) -> StepState:
        """Apply one update. `sizes` is as for `TrainingBatch.apply_to_rows`.

        The sample weights are divided by their mean in `reference`. Their mean in the batch
        would cancel them in small batches.
        """
        model, opt_state, totals, _ = state
        total_weight = jnp.where(reference.weight == 0, 1, reference.weight)
        scale = reference.examples / (total_weight * batch.size)

        def compute_loss(params: PyTree, batch: TrainingBatch) -> tuple[jax.Array, PyTree]:
            variables = Variables(params, model.state)
            outputs, model_state = self.call_loss_fn(variables, batch.examples, key)
            loss = scale * sum_output(outputs, "loss", batch.weights)
            if "loss" in self.layout.scalars:
                loss = outputs.values["loss"][0].astype(loss.dtype)
            elif "loss" in outputs.counts:
                is_used = (batch.weights != 0).astype(float)
                count = sum_examples(outputs.counts["loss"], is_used)
                loss *= is_used.sum() / jnp.where(count == 0, 1, count)
            return loss, (totals.add_batch(batch, outputs), model_state)

        def compute_grads(params: PyTree) -> tuple[PyTree, PyTree]:
            function = rewrite_convolutions(jax.value_and_grad(compute_loss, has_aux=True))
            outputs, grads = batch.apply_to_rows(functools.partial(function, params), sizes)
            # For complex parameters, the direction of steepest ascent is the conjugate.
            return jax.tree.map(jnp.conj, grads), outputs

        grads, (loss, (new_totals, model_state)) = compute_grads(model.params)
        params, opt_state = self.optimizer.step(
            model.params, opt_state, grads, loss, lambda params: compute_grads(params)[0]
        )
        return StepState(Variables(params, model_state), opt_state, new_totals)

    def get_evaluation_model(self, state: StepState | RunState) -> Variables:
        """Return the model to validate. Some optimizers, such as SAM, train other weights."""
        params = self.optimizer.get_evaluation_params(state.model.params, state.opt_state)
        return Variables(params, state.model.state)

    def get_final_model(self, run: RunState) -> tuple[Variables, Metrics]:
        """Return the best model under early stopping, or else the last, with its means."""
        if run.stopping is None:
            return self.get_evaluation_model(run), run.means
        return run.stopping.best_params

    def evaluate_batch(
        self,
        model: Variables,
        totals: MetricTotals,
        batch: TrainingBatch,
        sizes: tuple[int, ...] = (),
    ) -> tuple[MetricTotals, RowScores]:
        """Evaluate `batch` in evaluation mode. Return the new totals, and its rows' scores."""

        def evaluate_valid_rows(rows: TrainingBatch) -> tuple[MetricTotals, RowScores]:
            outputs, _ = self.call_loss_fn(model, rows.examples, None)
            values, counts = (x.get(self.monitor) for x in (outputs.values, outputs.counts))
            values = None if values is None else values.astype(float)
            scores = RowScores(rows.weights, values, counts, outputs.predictions)
            if padding := len(batch.weights) - len(rows.weights):
                scores = jax.tree.map(
                    lambda x: jnp.pad(x, [(0, padding)] + [(0, 0)] * (x.ndim - 1)), scores
                )
            return totals.add_batch(rows, outputs), scores

        return batch.apply_to_rows(rewrite_convolutions(evaluate_valid_rows), sizes)

    def _prepare_batches(self, rows: RowSelection) -> "_Batches":
        size = rows.clip_batch_size(self.batch_size)
        # A scalar has averaged over its whole batch, which must therefore have no padding.
        sizes = rows.list_batch_sizes(size) if self.layout.scalars else ()
        return _Batches(rows, rows.stack_batches(size), (rows.size + size - 1) // size, sizes)

    def _train_pass(
        self,
        state: StepState,
        rows: RowSelection,
        key: jax.Array,
        epoch: jax.Array,
        start: ArrayLike,
        max_steps: jax.Array | None,
    ) -> tuple[StepState, jax.Array, jax.Array]:
        """Train on pass `epoch` from batch `start`.

        Return the new state, the number of steps, and whether the pass has ended.
        """
        shuffle_key, step_key = derive_epoch_keys(key, epoch)
        if self.shuffle:
            rows = rows.shuffle_rows(shuffle_key, self.batch_size)
        batches = self._prepare_batches(rows)
        reference = WeightTotals.make_zeros().add_batch(batches.stacked)

        def train_batch(index: jax.Array, state: StepState) -> StepState:
            batch, key = batches.get_batch(index), jax.random.fold_in(step_key, index)
            return self.train_step(state, batch, key, reference, batches.sizes)

        end: Any = batches.count
        if max_steps is not None:
            end = start + jnp.minimum(end - start, max_steps)
        state = jax.lax.fori_loop(start, end, train_batch, state)
        return state, end - start, end == batches.count

    def train_epoch(self, run: RunState, rows: RowSelection, key: jax.Array) -> StepState:
        """Train on `rows` until the end of the current epoch, or until the step limit."""
        state, cursor = self.start_epoch(run), run.cursor
        if cursor is None:
            return self._train_pass(state, rows, key, run.epoch, np.int32(0), None)[0]
        max_steps = cursor.limit - cursor.step
        if self.eval_every is None or cursor.position is None:
            state, step_count, has_ended = self._train_pass(
                state, rows, key, run.epoch, cursor.batch, max_steps
            )
            return state._replace(cursor=cursor.add_steps(step_count, state.totals, has_ended))

        def train_pass(carry: tuple[StepState, DataPosition, jax.Array]) -> PyTree:
            state, (epoch, batch, weights), remaining = carry
            state, count, has_ended = self._train_pass(
                state, rows, key, epoch, batch, remaining
            )
            batch = jnp.where(has_ended, 0, batch + count)
            return state, DataPosition(epoch + has_ended, batch, weights), remaining - count

        step_count = jnp.minimum(max_steps, self.eval_every - cursor.batch)
        carry = state, cursor.position, step_count
        state, position, _ = jax.lax.while_loop(lambda x: x[2] > 0, train_pass, carry)
        has_ended = cursor.batch + step_count == self.eval_every
        cursor = cursor._replace(position=position).add_steps(
            step_count, state.totals, has_ended
        )
        return state._replace(cursor=cursor)

    def evaluate_rows(self, model: Variables, rows: RowSelection) -> Metrics:
        """Return the means of the loss and the metrics over `rows`, in evaluation mode."""
        batches = self._prepare_batches(rows)

        def add_batch(index: jax.Array, totals: MetricTotals) -> MetricTotals:
            return self.evaluate_batch(model, totals, batches.get_batch(index), batches.sizes)[
                0
            ]

        totals = MetricTotals.make_zeros(self.layout)
        return jax.lax.fori_loop(np.int32(0), batches.count, add_batch, totals).compute_means()

    def evaluate_each_row(
        self, model: Variables, rows: RowSelection
    ) -> tuple[Metrics, RowScores]:
        """Like `evaluate_rows`, and also return each row's scores, followed by padding."""
        batches = self._prepare_batches(rows)

        def add_batch(totals: MetricTotals, index: jax.Array) -> tuple[MetricTotals, RowScores]:
            return self.evaluate_batch(model, totals, batches.get_batch(index), batches.sizes)

        # Batches past `batches.count` have weight 0, so they leave the totals unchanged.
        indices = jnp.arange(len(batches.stacked.size), dtype=jnp.int32)
        totals, scores = jax.lax.scan(add_batch, MetricTotals.make_zeros(self.layout), indices)
        return totals.compute_means(), jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), scores)

    def end_epoch(
        self,
        run: RunState,
        state: StepState,
        validation_means: Metrics | None,
        stopper: EarlyStopping | None,
    ) -> tuple[RunState, Metrics]:
        """Return `run` updated with the trained `state`, and the means of the epoch.

        If a loss or a parameter is not finite, return the old `run`, marked as diverged.
        """
        means = add_prefix("train", state.totals.compute_means())
        means |= add_prefix("validation", validation_means or {})
        # An open epoch may have only rows of weight 0, so a NaN mean is not divergence there.
        loss = means["train_loss"] if state.cursor is None else state.totals.sums["loss"]
        leaves = jax.tree.leaves([state.model.params, loss, means.get("validation_loss")])
        is_finite = jnp.stack([jnp.isfinite(x).all() for x in leaves if is_float(x)]).all()
        model, opt_state, _, cursor = state
        updated = run._replace(model=model, opt_state=opt_state, means=means, cursor=cursor)
        updated = self._count_epoch(updated, stopper, cursor is None or cursor.batch == 0)
        diverged = run._replace(diverged=jnp.array(True))
        return optax.tree.where(is_finite, updated, diverged), means

    def close_epoch(self, run: RunState, stopper: EarlyStopping | None) -> RunState:
        """Count the open epoch of `run` as completed, if there is one."""
        if run.cursor is None:
            return run
        closed = self._count_epoch(run, stopper, run.has_open_epoch)
        return closed._replace(cursor=run.cursor.reset_epoch())

    def _count_epoch(
        self, run: RunState, stopper: EarlyStopping | None, condition: ArrayLike
    ) -> RunState:
        """Advance `run.epoch` and `run.stopping` if `condition` holds."""
        epoch, stopping = run.epoch + 1, run.stopping
        if stopper is not None and stopping is not None:
            metric = run.means[f"validation_{self.monitor}"]
            candidate = self.get_evaluation_model(run), run.means
            stopping = stopper.update(stopping, metric, candidate)
            if self.optimizer.calls_until_ready:
                stopping = stopper._reset_best_metric(
                    self.optimizer.is_ready(run.opt_state), stopping
                )
        if condition is not True:
            old = run.epoch, run.stopping
            epoch, stopping = optax.tree.where(condition, (epoch, stopping), old)
        return run._replace(epoch=epoch, stopping=stopping)

    def run_epoch(self, run: RunState, inputs: EpochInputs) -> tuple[RunState, Metrics]:
        """Train and validate for one epoch, and return the new state and the epoch's means."""
        training, validation, key, stopper = inputs
        state = self.train_epoch(run, training, key)
        model = self.get_evaluation_model(state)
        means = None if validation is None else self.evaluate_rows(model, validation)
        return self.end_epoch(run, state, means, stopper)

    def run_epochs(
        self, run: RunState, inputs: EpochInputs, end_epoch: ArrayLike, history_length: int
    ) -> tuple[RunState, Metrics]:
        """Run up to `end_epoch`. Also return the means of the first `history_length` epochs."""

        def run_next_epoch(carry: tuple[RunState, Metrics]) -> tuple[RunState, Metrics]:
            current, history = carry
            updated, means = self.run_epoch(current, inputs)
            index = current.epoch - run.epoch
            history = {k: x.at[index].set(means[k], mode="drop") for k, x in history.items()}
            return updated, history

        def should_continue(carry: tuple[RunState, Metrics]) -> jax.Array:
            return (carry[0].epoch < end_epoch) & ~carry[0].is_done

        history = {name: jnp.zeros(history_length) for name in run.means if history_length}
        return jax.lax.while_loop(should_continue, run_next_epoch, (run, history))


def index_leaves[Tree](tree: Tree, index: jax.Array) -> Tree:
    """Return entry `index`, which must not be negative, of each leaf of `tree`."""
    get_entry = functools.partial(
        jax.lax.dynamic_index_in_dim, index=index, keepdims=False, allow_negative_indices=False
    )
    return jax.tree.map(get_entry, tree)


def derive_epoch_keys(key: jax.Array, epoch: ArrayLike) -> jax.Array:
    """Return the keys for the shuffle and for the steps of `epoch`.

    They depend on no other state, so a resumed run repeats them.
    """
    return jax.random.split(jax.random.fold_in(key, epoch))
