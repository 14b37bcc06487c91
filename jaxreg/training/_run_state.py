"""The state that a run carries between steps (`StepState`) and between epochs (`RunState`).

An *epoch* is the interval between two validations: a pass over the data or, with `eval_every`,
that number of steps.

Checkpoints store the leaves of a `RunState` by key path, so the field names and the field
order of it and of its parts are a stored format.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxreg._core import PyTree
from jaxreg.training._batches import Array, TrainingBatch
from jaxreg.training._early_stopping import EarlyStoppingState
from jaxreg.training._loss_outputs import Metrics, OutputLayout, RowOutputs

type History = dict[str, list[float]]
"""The means of each epoch, under names such as "train_loss"."""


class Variables(NamedTuple):
    """A model's trained `params`, and its untrained `state`, such as batch statistics."""

    params: PyTree
    state: PyTree


class WeightTotals(NamedTuple):
    """The total sample `weight` of a number of `examples`."""

    weight: jax.Array
    examples: jax.Array

    @classmethod
    def make_zeros(cls) -> Self:
        return cls(jnp.zeros(()), jnp.zeros(()))

    def add_batch(self, batch: TrainingBatch) -> "WeightTotals":
        """Add one batch, or stacked batches."""
        return WeightTotals(self.weight + batch.weights.sum(), self.examples + batch.size.sum())


class MetricTotals(NamedTuple):
    """The weighted `sums` of the loss and the metrics.

    Attributes:
        weight: The total sample weight, which is the denominator of a sum without counts.
        examples: The number of rows.
        counts: The denominator of each sum whose rows have counts.
    """

    sums: Metrics
    weight: jax.Array
    examples: jax.Array
    counts: Metrics

    @classmethod
    def make_zeros(cls, layout: OutputLayout) -> Self:
        sums, counts = (
            {k: jnp.zeros(()) for k in x} for x in (layout.averaged, layout.counted)
        )
        return cls(sums, *WeightTotals.make_zeros(), counts)

    @property
    def weights(self) -> WeightTotals:
        return WeightTotals(self.weight, self.examples)

    def add_batch(self, batch: TrainingBatch, outputs: RowOutputs) -> "MetricTotals":
        sums = {k: x + sum_output(outputs, k, batch.weights) for k, x in self.sums.items()}
        counts = {
            k: x + sum_examples(outputs.counts[k], batch.weights)
            for k, x in self.counts.items()
        }
        return MetricTotals(sums, *self.weights.add_batch(batch), counts)

    def compute_means(self) -> Metrics:
        return {k: total / self.counts.get(k, self.weight) for k, total in self.sums.items()}


def add_prefix[Value](prefix: str, means: dict[str, Value]) -> dict[str, Value]:
    return {f"{prefix}_{name}": x for name, x in means.items()}


def sum_examples(values: jax.Array, weights: Array) -> jax.Array:
    """Return the weighted sum of `values`. Entries of weight 0 are ignored, even if NaN."""
    return jnp.sum(jnp.where(weights == 0, 0, weights * values.astype(weights.dtype)))


def sum_output(outputs: RowOutputs, name: str, weights: Array) -> jax.Array:
    """Return the sum of the output `name`, weighted by `weights` and by its counts."""
    if name in outputs.counts:
        weights = jnp.where(weights == 0, 0, weights * outputs.counts[name])
    return sum_examples(outputs.values[name], weights)


class DataPosition(NamedTuple):
    """The index of the current pass over the data, and of its next batch.

    Attributes:
        weights: For a stream, the totals of the batches that this pass has read.
    """

    epoch: jax.Array
    batch: jax.Array
    weights: WeightTotals

    @classmethod
    def make_start(cls, epoch: ArrayLike) -> Self:
        return cls(jnp.array(epoch, jnp.int32), jnp.int32(0), WeightTotals.make_zeros())


class StepCursor(NamedTuple):
    """The position of a run with `steps=`, which may pause within an epoch.

    Attributes:
        step: The number of steps so far.
        limit: The step at which the run ends.
        batch: The number of steps in the current epoch; 0 between epochs.
        totals: The training totals of the current epoch.
        position: The position in the data, or None without `eval_every`.
    """

    step: jax.Array
    limit: jax.Array
    batch: jax.Array
    totals: MetricTotals
    position: DataPosition | None = None

    def add_steps(self, count: ArrayLike, totals: MetricTotals, ends_epoch: ArrayLike) -> Self:
        cursor = self._replace(step=self.step + count, batch=self.batch + count, totals=totals)
        return optax.tree.where(ends_epoch, cursor.reset_epoch(), cursor)

    def reset_epoch(self) -> Self:
        batch, totals = jax.tree.map(jnp.zeros_like, (self.batch, self.totals))
        return self._replace(batch=batch, totals=totals)

    def rewind_data(self) -> Self:
        """Return to the first batch of the current pass. `eval_every` keeps its schedule."""
        if self.position is None:
            return self.reset_epoch()
        position = DataPosition.make_start(self.position.epoch)
        return self.reset_epoch()._replace(batch=self.batch, position=position)


class StepState(NamedTuple):
    """The state within an epoch. `cursor` is set only after the last step."""

    model: Variables
    opt_state: PyTree
    totals: MetricTotals
    cursor: StepCursor | None = None


class RunState(NamedTuple):
    """The state between two epochs, or at the step limit.

    An epoch that the step limit interrupts is *open*: `epoch` and `stopping` do not count it,
    so that a longer run can continue it.

    Attributes:
        means: The training and validation means of the latest epoch.
        stopping: The state of early stopping. Its `best_params` is a model and its `means`.
        epoch: The number of completed epochs.
        diverged: Whether the latest epoch produced NaN or inf, and was undone.
        cursor: None unless the run has `steps=`.
    """

    model: Variables
    opt_state: PyTree
    means: Metrics
    stopping: EarlyStoppingState | None
    epoch: jax.Array
    diverged: jax.Array
    cursor: StepCursor | None = None

    @property
    def is_stopped(self) -> jax.Array:
        """Whether the run has diverged or stopped early."""
        return self.diverged if self.stopping is None else self.diverged | self.stopping.stop

    @property
    def is_done(self) -> jax.Array:
        """Whether the run has stopped or is at its step limit."""
        if self.cursor is None:
            return self.is_stopped
        return self.is_stopped | (self.cursor.step >= self.cursor.limit)

    @property
    def has_open_epoch(self) -> jax.Array | bool:
        return self.cursor is not None and (self.cursor.batch > 0) & ~self.diverged

    @property
    def unit(self) -> str:
        return "epoch" if self.cursor is None else "step"

    def get_position(self) -> int:
        """Return the number of epochs or steps so far, according to `unit`."""
        return int(self.epoch if self.cursor is None else self.cursor.step)
