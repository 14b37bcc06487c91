"""Scores groups of weights, and finds the cutoffs that keep a given number, without sorting.

A *group* is a set of weights that are pruned together: a single weight, a block, or the weights
of one unit. Its *score* is the root mean square of its weights, and it is kept if that exceeds
the *cutoff* of its leaf. Non-negative floats are ordered like their bit patterns, so a binary
search finds a cutoff one bit at a time. Each bit takes one count, which shards without an
all-gather.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import compute_flat_index

_ALL_BITS = 31
# The exponent and 8 bits of the mantissa, which suffice for a cutoff that is soon replaced.
_APPROXIMATE_BITS = 16
_INFINITY_BITS = 0x7F800000
# N:M uses no cutoffs, so this value in `Cutoffs.scores` marks a leaf that stays dense.
DENSE_CUTOFF = -1.0
_ROW_LENGTH = 512
_MAX_CONCATENATED_SIZE = 2**18
# Less than every score, both as a float and as an int32 bit pattern.
_PADDING = -1.0


@dataclasses.dataclass(frozen=True)
class WeightGroups:
    """The groups of one leaf.

    Attributes:
        shape: The shape that the leaf is reshaped to. The axes below refer to it.
        axes: The axes that one group spans. Without any, each weight is a group.
        run_axis: For N:M, the axis of length M.
        protected_axis: The best group along this axis is pruned last.
    """

    shape: tuple[int, ...]
    axes: tuple[int, ...] = ()
    run_axis: int = -1
    protected_axis: int | None = None

    @property
    def size(self) -> int:
        """The number of weights in one group."""
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def count(self) -> int:
        """The number of groups."""
        return math.prod(self.shape) // max(self.size, 1)

    @functools.partial(jax.jit, static_argnums=0)
    def compute_scores(self, weights: jax.Array) -> jax.Array:
        """Return each group's score, as float32 that broadcasts against `shape`."""
        scores = jnp.abs(weights).reshape(self.shape).astype(jnp.float32)
        if self.axes:
            scores = jnp.sqrt(jnp.mean(scores**2, self.axes, keepdims=True))
        if (axis := self.protected_axis) is None:
            return scores
        index = jax.lax.broadcasted_iota(jnp.int32, scores.shape, axis)
        is_best = index == jnp.argmax(scores, axis, keepdims=True)
        return jnp.where(is_best, scores + 1e30, scores)


class Cutoffs(NamedTuple):
    """The cutoff of each leaf. The class and field names are stored in optimizer states.

    Attributes:
        scores: A group with a higher score is kept.
        ties: A group with an equal score is kept if its flat index is less than this.
    """

    scores: jax.Array
    ties: jax.Array


class ScoreRows(NamedTuple):
    """Scores with a leading axis of rows, each of which comes from a single leaf.

    Attributes:
        leaf_indices: For each row, the leaf that its scores come from.
        offsets: For each row, the flat index of its first score in that leaf.
    """

    scores: jax.Array
    leaf_indices: np.ndarray
    offsets: np.ndarray

    @property
    def bits(self) -> jax.Array:
        """The int32 bit patterns, which are ordered like the non-negative scores."""
        return jax.lax.bitcast_convert_type(self.scores, jnp.int32)

    @property
    def flat_indices(self) -> jax.Array:
        """The flat index of each score in its leaf."""
        within_row = compute_flat_index(self.scores.shape, range(1, self.scores.ndim))
        return within_row + self.offsets.astype(np.uint32).reshape(self._column_shape)

    @property
    def _column_shape(self) -> tuple[int, ...]:
        return -1, *(1,) * (self.scores.ndim - 1)

    def gather(self, by_leaf: jax.Array) -> jax.Array:
        """Return each row's entry of `by_leaf`, shaped to broadcast against `scores`."""
        return by_leaf[self.leaf_indices].reshape(self._column_shape)


class ScorePool:
    """The scores of many leaves in a few arrays, so that one count compiles for all leaves.

    Small leaves are cut into rows of equal length and concatenated. Large or sharded leaves are
    stacked with the others of their shape, which preserves their sharding.

    Attributes:
        sizes: The number of scores in each leaf.
    """

    def __init__(self, scores: list[jax.Array]) -> None:
        self.sizes = np.array([x.size for x in scores])
        buckets = collections.defaultdict(list)
        for index, x in enumerate(scores):
            sharding = jax.typeof(x).sharding
            is_small = x.size <= _MAX_CONCATENATED_SIZE and sharding.mesh.size <= 1
            buckets[None if is_small and len(scores) > 1 else (x.shape, sharding)].append(index)
        self._arrays = []
        for key, indices in buckets.items():
            pack_scores = _stack_scores if key else _concatenate_scores
            self._arrays.append(pack_scores([scores[i] for i in indices], np.array(indices)))

    def count_where(self, predicate: Callable[[ScoreRows], jax.Array]) -> jax.Array:
        """Return, for each leaf, the number of scores for which `predicate` is true."""
        counts = []
        for rows in self._arrays:
            # On CPU a float32 sum is twice as fast, and it is exact up to 2²⁴.
            dtype = jnp.float32 if rows.scores.size <= 2**24 * len(rows.scores) else int
            axes = range(1, rows.scores.ndim)
            counts.append(jnp.sum(predicate(rows), axes, dtype).astype(int))
        leaf_indices = np.concatenate([rows.leaf_indices for rows in self._arrays])
        return jax.ops.segment_sum(jnp.concatenate(counts), leaf_indices, len(self.sizes))


def _stack_scores(scores: list[jax.Array], leaf_indices: np.ndarray) -> ScoreRows:
    return ScoreRows(jnp.stack(scores), leaf_indices, np.zeros_like(leaf_indices))


def _concatenate_scores(scores: list[jax.Array], leaf_indices: np.ndarray) -> ScoreRows:
    flat = map(jnp.ravel, scores)
    padded = [jnp.pad(x, (0, -x.size % _ROW_LENGTH), constant_values=_PADDING) for x in flat]
    offsets = [np.arange(0, len(x), _ROW_LENGTH) for x in padded]
    rows = jnp.concatenate(padded).reshape(-1, _ROW_LENGTH)
    return ScoreRows(rows, leaf_indices.repeat(list(map(len, offsets))), np.concat(offsets))


def is_above_cutoff(
    scores: jax.Array, cutoff: jax.Array, ties: jax.Array, index: jax.Array | None = None
) -> jax.Array:
    """Return which `scores` are kept. NaN is kept, so that it propagates to the weights."""
    index = compute_flat_index(scores.shape) if index is None else index
    return ~(scores <= cutoff) | ((scores == cutoff) & (index < ties.astype(jnp.uint32)))


def _search_bits(
    predicate: Callable[[jax.Array], jax.Array],
    shape: tuple[int, ...],
    is_exact: jax.Array,
    approximate_bits: int = _APPROXIMATE_BITS,
    bit_count: int = _ALL_BITS,
) -> jax.Array:
    """Return the largest integers of `bit_count` bits that satisfy `predicate`, or else 0.

    Unless `is_exact`, only the leading `approximate_bits` are searched.
    """

    @jax.jit
    def try_bit(position: int, value: jax.Array) -> jax.Array:
        candidate = value | (jnp.int32(2 ** (bit_count - 1)) >> jnp.int32(position))
        return jnp.where(predicate(candidate), candidate, value)

    def try_bits(positions: range, value: jax.Array) -> jax.Array:
        return functools.reduce(lambda x, position: try_bit(position, x), positions, value)

    def run_loop(value: jax.Array) -> jax.Array:
        stop = jnp.where(is_exact, bit_count, approximate_bits)
        return jax.lax.fori_loop(0, stop, try_bit, value)

    def run_unrolled(value: jax.Array) -> jax.Array:
        """A CUDA graph runs a branch without the host only if the branch contains no loop."""
        refine = functools.partial(try_bits, range(approximate_bits, bit_count))
        value = try_bits(range(approximate_bits), value)
        return jax.lax.cond(is_exact, refine, lambda x: x, value)

    zeros = jnp.zeros(shape, jnp.int32)
    return jax.lax.platform_dependent(zeros, cuda=run_unrolled, default=run_loop)


def allocate_global_budget(
    pool: ScorePool, sizes: jax.Array, budget: jax.Array, floors: jax.Array, is_exact: jax.Array
) -> jax.Array:
    """Return the number of groups that each leaf keeps under one cutoff for all leaves.

    Args:
        sizes: The number of weights in one group of each leaf.
        budget: The total number of weights to keep.
        floors: The number of groups that each leaf keeps regardless of their scores.
    """

    def count_kept(cutoff: jax.Array) -> jax.Array:
        return jnp.maximum(pool.count_where(lambda rows: rows.bits >= cutoff), floors)

    cutoff = _search_bits(lambda x: count_kept(x) @ sizes >= budget, (), is_exact)
    # If `floors` alone fill the budget, every cutoff satisfies the predicate.
    cutoff = jnp.minimum(cutoff, _INFINITY_BITS)
    skipped_bits = _ALL_BITS - jnp.where(is_exact, _ALL_BITS, _APPROXIMATE_BITS)
    above_counts = count_kept(cutoff + (jnp.int32(1) << skipped_bits.astype(jnp.int32)))
    tied_weights = jnp.maximum(count_kept(cutoff) - above_counts, 0) * sizes
    # The rest of the budget goes to the groups at the cutoff, in the order of the leaves.
    remaining = budget - above_counts @ sizes - (jnp.cumsum(tied_weights) - tied_weights)
    return above_counts + (jnp.clip(remaining, 0, tied_weights) + sizes // 2) // sizes


def find_cutoffs(pool: ScorePool, keep_counts: jax.Array, is_exact: jax.Array) -> Cutoffs:
    """Return cutoffs that keep `keep_counts` groups per leaf, approximately unless `is_exact`.

    The cutoff is the highest pruned score, since shrinkage zeroes a weight at the cutoff.
    """

    def exceeds_count(bits: jax.Array) -> jax.Array:
        return pool.count_where(lambda rows: rows.bits >= rows.gather(bits)) > keep_counts

    bits = _search_bits(exceeds_count, keep_counts.shape, is_exact)
    cutoff = jax.lax.bitcast_convert_type(bits, jnp.float32)
    cutoff = jnp.where(keep_counts >= pool.sizes, 0, cutoff)

    def is_within_count(ties: jax.Array) -> jax.Array:
        def is_kept(x: ScoreRows) -> jax.Array:
            return is_above_cutoff(x.scores, x.gather(cutoff), x.gather(ties), x.flat_indices)

        return pool.count_where(is_kept) <= keep_counts

    index_bits = int(pool.sizes.max()).bit_length()
    ties = _search_bits(is_within_count, keep_counts.shape, is_exact, 0, index_bits)
    return Cutoffs(cutoff, jnp.where(is_exact, ties, jnp.iinfo(jnp.int32).max))
