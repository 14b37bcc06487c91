"""Runs the training steps on a stream's batches, with little time in Python between them.

A compiled call costs more than a step of a small model. So consecutive batches of one shape are
copied into a *block*, and one call trains on all of them. The results do not depend on how the
batches are divided into blocks.
"""

import dataclasses
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import PyTree, is_key, jit_weakly
from jaxreg.training._batches import ExampleTable, TrainingBatch
from jaxreg.training._device_loop import LoopFactory, derive_epoch_keys, index_leaves
from jaxreg.training._placement import Placement
from jaxreg.training._run_state import DataPosition, StepState

_MAX_BLOCK_BATCHES, _MAX_BLOCK_BYTES = 64, 2**20
# Long enough to amortize a call, and short enough that Ctrl-C is prompt.
_SECONDS_PER_BLOCK = 0.05
# On a CPU, JAX uses a NumPy array with this alignment in place.
_ALIGNMENT_BYTES = 64


class StreamState(NamedTuple):
    """The state between two steps on a stream."""

    step: StepState
    position: DataPosition


@dataclasses.dataclass
class StreamTrainer:
    """Trains one run on batches that the host supplies.

    Attributes:
        block_length: The number of batches in the next block, which follows their speed.
    """

    factory: LoopFactory
    setting: PyTree
    key: jax.Array
    placement: Placement
    block_length: int = 1

    def train_batches(
        self, state: StreamState, tables: Iterable[ExampleTable]
    ) -> tuple[StreamState, int]:
        """Take a step on each of `tables`. Return the new state and their number.

        `state` is donated.
        """
        train_batch = _train_batch.get_jitted(self.factory)
        train_block = _train_block.get_jitted(self.factory)
        total, running, start_time = 0, None, time.perf_counter()
        for block, count in self._collect_blocks(tables):
            total += count or 1
            if not count:
                state = train_batch(self.setting, state, self.key, block)
                continue
            state, token = train_block(self.setting, state, self.key, block, np.int32(count))
            # Waiting for the previous block lets the loader and the device work concurrently.
            if running is not None:
                running[0].block_until_ready()
                elapsed, start_time = (now := time.perf_counter()) - start_time, now
                length = int(running[1] * _SECONDS_PER_BLOCK / max(elapsed, 1e-6))
                self.block_length = min(max(length, 1), 2 * self.block_length)
            running = token, count
        return state, total

    def _collect_blocks(
        self, tables: Iterable[ExampleTable]
    ) -> Iterator[tuple[ExampleTable | TrainingBatch, int]]:
        """Yield each block and its length, or a batch that is already on the devices and 0."""
        is_cpu, has_mesh = jax.default_backend() == "cpu", self.placement.mesh is not None
        block: Any = None
        buffers, block_types, count = [], None, 0
        for table in tables:
            leaves, structure = jax.tree.flatten(table)
            types = structure, [(x.shape, x.dtype) for x in leaves]
            if types != block_types:
                are_on_host = (
                    type(x) is np.ndarray or (is_cpu and not is_key(x)) for x in leaves
                )
                is_placed = has_mesh or not all(are_on_host)
                if count:
                    yield block, count
                block_types, count = types, 0
            if is_placed:
                yield self.placement.put_batch(table), 0
                continue
            if not count:
                size = sum(x.nbytes for x in leaves)
                capacity = min(max(_MAX_BLOCK_BYTES // max(size, 1), 1), _MAX_BLOCK_BATCHES)
                buffers = [_allocate_buffer(capacity, x) for x in leaves]
                block = jax.tree.unflatten(structure, buffers)
            # Copy at once, since a loader may write its next batch into the same arrays.
            for buffer, x in zip(buffers, leaves, strict=True):
                buffer[count] = x
            count += 1
            if count >= self.block_length or count == len(buffers[0]):
                yield block, count
                count = 0
        if count:
            yield block, count


def _allocate_buffer(capacity: int, like: np.ndarray | jax.Array) -> np.ndarray:
    """Return uninitialized, aligned memory for `capacity` arrays, in the device's dtype."""
    shape, dtype = (capacity, *like.shape), jax.dtypes.canonicalize_dtype(like.dtype)
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT_BYTES)


def _take_step(
    factory: LoopFactory,
    setting: PyTree,
    state: StreamState,
    step_key: jax.Array,
    batch: TrainingBatch,
) -> StreamState:
    epoch, index, weights = state.position
    weights, key = weights.add_batch(batch), jax.random.fold_in(step_key, index)
    step = factory.build_loop(setting).train_step(state.step, batch, key, weights)
    return StreamState(step, DataPosition(epoch, index + 1, weights))


@jit_weakly(donate_index=2)
def _train_batch(
    factory: LoopFactory,
    setting: PyTree,
    state: StreamState,
    key: jax.Array,
    batch: TrainingBatch,
) -> StreamState:
    _, step_key = derive_epoch_keys(key, state.position.epoch)
    return _take_step(factory, setting, state, step_key, batch)


@jit_weakly(donate_index=2)
def _train_block(
    factory: LoopFactory,
    setting: PyTree,
    state: StreamState,
    key: jax.Array,
    block: ExampleTable,
    count: jax.Array,
) -> tuple[StreamState, jax.Array]:
    """Train on the first `count` batches of `block`. Also return an array to wait on."""
    _, step_key = derive_epoch_keys(key, state.position.epoch)

    def train_batch(index: jax.Array, state: StreamState) -> StreamState:
        table = index_leaves(block, index)
        weights = jnp.ones(table.num_rows) if table.weights is None else table.weights
        batch = TrainingBatch(table.arrays, weights, jnp.array(table.num_rows, float))
        return _take_step(factory, setting, state, step_key, batch)

    state = jax.lax.fori_loop(np.int32(0), count, train_batch, state)
    return state, state.position.batch + 1
