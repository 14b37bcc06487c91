"""Evaluates consecutive updates of an optimizer on a grid of probes.

The lanes of each value have the axes (sync, step count, magnitude, variant):

- sync: whether the call completes the cycle of every periodic counter.
- step count: the offset that is added to the counters of the state.
- magnitude: the size of the gradient.
- variant: the sign of the gradient, a shift of the weights, or an override of the output of
  one jaxreg transformation, which shows what the later transformations do with that output.
"""

import collections
import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax.tree_util import GetAttrKey, KeyPath

from jaxreg._core import ClosedJaxpr, PyTree, flatten_with_paths, is_absent
from jaxreg.transforms._chains._interpreter import ScalarInterpreter
from jaxreg.transforms._chains._marks import TraceMark, Trait
from jaxreg.transforms._chains._values import (
    AbstractValue,
    GradientFlow,
    Rate,
    SamCounter,
    Values,
    get_dependencies,
)

# 5,040 is a multiple of every short period. The rest are primes, where no schedule restarts.
STEP_COUNTS = np.array([0, 5040, 7, 307, 10_007, 1_000_003, 2_000_000_011])
# Tiny, ordinary, and large enough to trigger any clipping.
MAGNITUDES, _WEIGHT_MAGNITUDES = np.array([1e-6, 1e-3, 1e6]), np.array([1e-9, 1, 1])
_POSITIVE, _NEGATIVE, _POSITIVE_SHIFTED, _NEGATIVE_SHIFTED, _FIRST_OVERRIDE = range(5)
# Each transformation on a leaf has a slot of three overrides: positive, negative and zero.
_SLOT_COUNT = 8
_VARIANTS = np.arange(_FIRST_OVERRIDE + 3 * _SLOT_COUNT)
_SHAPE = (2, len(STEP_COUNTS), len(MAGNITUDES), len(_VARIANTS))
_IS_SYNC = np.array([False, True])[:, None, None, None]
_IS_ZERO_OVERRIDE = (_VARIANTS >= _FIRST_OVERRIDE) & ((_VARIANTS - _FIRST_OVERRIDE) % 3 == 2)
_WEIGHTS = np.where(_IS_ZERO_OVERRIDE, 0, _WEIGHT_MAGNITUDES[:, None])
_SHIFT = _WEIGHTS * np.isin(_VARIANTS, (_POSITIVE_SHIFTED, _NEGATIVE_SHIFTED))
_GRADIENT_SIGNS = np.where(np.isin(_VARIANTS, (_NEGATIVE, _NEGATIVE_SHIFTED)), -1, 1)
_ONE = AbstractValue(np.float64(1))
# Counters that keep their value between updates. `MultiSteps` divides by the first, and while
# that is 0, its mean gradient is the gradient.
_MINI_STEP, _SAM_STEP = (GetAttrKey("mini_step"),), (GetAttrKey("steps_since_sync"),)


@dataclasses.dataclass(frozen=True)
class ProbedArray:
    """One array of the jaxpr in each update.

    The methods return arrays with the axes (update, sync, step count, magnitude), which cover
    the first two updates.
    """

    values: tuple[AbstractValue, ...]

    @property
    def flow(self) -> GradientFlow:
        return max(x.flow for x in self.values)

    @property
    def is_overwritten(self) -> bool:
        """Whether this update has the form `target − w`, at least on some entries."""
        return bool(self.values[0].weight_coefficient < -0.5)

    @property
    def reverts_changes(self) -> bool:
        """Whether this update reverts over half of an outside change to the weights."""
        if self.is_overwritten and self.values[0].uses_copy:
            return True
        # Summed over both signs of the gradient, so that a step scaled by |w| cancels.
        shifted = self.get_lanes(_POSITIVE_SHIFTED) + self.get_lanes(_NEGATIVE_SHIFTED)
        change = shifted - self.get_lanes(_POSITIVE) - self.get_lanes(_NEGATIVE)
        return bool((change[0] / (2 * _WEIGHT_MAGNITUDES) < -0.5).any())

    @property
    def rate(self) -> Rate:
        return self.values[0].rate

    def get_lanes(self, variant: int = _POSITIVE) -> np.ndarray:
        lanes = (np.broadcast_to(x.lanes, _SHAPE) for x in self.values[:2])
        return np.stack([x[..., variant] for x in lanes])

    def compute_gain(self) -> np.ndarray:
        """Return the finite-difference derivative with respect to the gradient."""
        return (self.get_lanes(_POSITIVE) - self.get_lanes(_NEGATIVE)) / (2 * MAGNITUDES)

    def get_override_lanes(self, slot: int) -> list[np.ndarray]:
        """Return the lanes in which the transformation in `slot` has its output overridden.

        The outputs are `MAGNITUDES`, `-MAGNITUDES`, and 0 at weights of 0.
        """
        return [self.get_lanes(_FIRST_OVERRIDE + 3 * slot + i) for i in range(3)]


class TransformRecord(NamedTuple):
    """The values at the marks of one jaxreg transformation on one leaf.

    Attributes:
        slot: Its index among the transformations on the leaf, which selects its overrides.
        scalar: The hyperparameter that it last passed to `mark_scalar`, with `note`.
    """

    transform: str
    note: str
    traits: Trait
    slot: int
    input: ProbedArray
    output: ProbedArray
    scalar: ProbedArray


class ProbeResults(NamedTuple):
    """The final update of each leaf, and the records on it in chain order, by path."""

    updates: dict[str, ProbedArray]
    records: dict[str, list[TransformRecord]]
    is_lookahead: bool


type _MarkEvent = tuple[TraceMark, AbstractValue, AbstractValue, AbstractValue]
"""An output mark whose `label` is the note, with the input, the output and the scalar."""


class _MarkRecorder:
    """Records the marks of one update, and replaces the output of each transformation."""

    def __init__(self) -> None:
        self.events: dict[str, list[_MarkEvent]] = collections.defaultdict(list)
        self._inputs: dict[str, AbstractValue] = {}
        self._scalars: dict[str, tuple[AbstractValue, str]] = {}
        self._simulate_output = functools.cache(_simulate_output)

    def __call__(self, mark: TraceMark, value: AbstractValue) -> AbstractValue:
        if mark.kind == "scalar":
            self._scalars[mark.transform] = value, mark.label
        elif mark.kind == "in":
            self._inputs[mark.label] = value
        else:
            incoming, events = self._inputs[mark.label], self.events[mark.label]
            scalar, note = self._scalars.get(mark.transform, (_ONE, ""))
            slot = len(events) % _SLOT_COUNT
            events.append((mark._replace(label=note), incoming, value, scalar))
            return self._simulate_output(mark.traits, slot, incoming, value)
        return value


def _simulate_output(
    traits: Trait, slot: int, incoming: AbstractValue, output: AbstractValue
) -> AbstractValue:
    """Return `incoming` with the overrides of `slot`, and the effects that `traits` declare.

    The real `output` is nonlinear, and would hide what the rest of the chain does.
    """
    lanes = incoming.lanes + np.zeros(_SHAPE)
    if Trait.SHIFTS_STEP in traits and not np.all(incoming.lanes == output.lanes):
        lanes -= 0.01 * _WEIGHTS
    if Trait.OVERWRITES in traits:
        lanes -= _SHIFT
    if Trait.ADDS_TERM in traits:
        at_zero = np.nan if Trait.COUPLES_ENTRIES in traits else output.lanes
        lanes = np.where(_IS_ZERO_OVERRIDE, at_zero, lanes)
    start = _FIRST_OVERRIDE + 3 * slot
    lanes[..., start : start + 3] = MAGNITUDES[:, None] * [1, -1, 0]
    result = AbstractValue(lanes, incoming.flow, incoming.is_zero, uses_weights=True)
    result.rate, result.uses_copy = incoming.rate, incoming.uses_copy
    result.weight_coefficient = incoming.weight_coefficient
    if Trait.OVERWRITES in traits:
        result.weight_coefficient, result.uses_copy = -1, True
    return result


def run_probes(
    init: ClosedJaxpr, update: ClosedJaxpr, state_types: PyTree, update_types: PyTree
) -> ProbeResults:
    """Evaluate the jaxprs of `init(params)` and `update(grads, state, params, loss)`.

    `state_types` and `update_types` give the tree structures of their flat outputs.
    """
    interpreter, leaf_count = ScalarInterpreter(_IS_SYNC), len(init.in_avals)
    gradient = AbstractValue(MAGNITUDES[:, None] * _GRADIENT_SIGNS, GradientFlow.FULL)
    weight = AbstractValue(_WEIGHTS + _SHIFT, uses_weights=True, weight_coefficient=1)
    initial_params = [AbstractValue(_WEIGHTS, uses_weights=True, uses_copy=True)] * leaf_count
    grads, params = [gradient] * leaf_count, [weight] * leaf_count
    state_leaves = jax.tree.leaves_with_path(state_types)
    is_held = [path[-1:] in (_MINI_STEP, _SAM_STEP) for path, _ in state_leaves]
    state = _prepare_state(state_leaves, interpreter.evaluate_jaxpr(init, initial_params))

    # A gradient can take any number of updates to pass through the state, so continue until it
    # reaches every leaf or the dependencies of the state repeat.
    recorders, updates, visited = list[_MarkRecorder](), list[Values](), set()
    while len(updates) < 2 or get_dependencies(state) not in visited:
        visited.add(get_dependencies(state))
        recorders.append(_MarkRecorder())
        interpreter.handle_mark = recorders[-1]
        outputs = interpreter.evaluate_jaxpr(update, [*grads, *state, *params, _ONE])
        updates.append(outputs[: len(outputs) - len(state)])
        changes = zip(is_held, state, outputs[len(updates[-1]) :], strict=True)
        state = [old if held else new for held, old, new in changes]
        if len(updates) > 1 and all(x.flow == GradientFlow.FULL for x in updates[-1]):
            break

    is_lookahead = isinstance(update_types, optax.LookaheadParams)
    leaves = flatten_with_paths(update_types.fast if is_lookahead else update_types)
    paths = [leaf.path for leaf in leaves if not is_absent(leaf.value)]
    return ProbeResults(
        dict(zip(paths, map(ProbedArray, zip(*updates, strict=True)), strict=False)),
        {path: _build_records(recorders, path) for path in recorders[0].events},
        is_lookahead,
    )


def _prepare_state(leaves: list[tuple[KeyPath, jax.ShapeDtypeStruct]], state: Values) -> Values:
    """Add `STEP_COUNTS` to the counters of the initial `state`, whose types are `leaves`.

    No scalar keeps `is_zero`: one that starts at 0 can change, as an injected rate does.
    """
    prepared, shared = list(state), dict[Hashable, AbstractValue]()
    for index, ((path, leaf), x) in enumerate(zip(leaves, state, strict=True)):
        if leaf.shape:
            continue
        if path[-2:-1] == (GetAttrKey("hyperparams"),):
            prepared[index] = AbstractValue(x.lanes, rate=Rate(injected=(index,)))
            continue
        is_integer = jax.dtypes.issubdtype(leaf.dtype, np.integer)
        is_counter = is_integer and bool(np.all(x.lanes < 2)) and path[-1:] != _MINI_STEP
        value = AbstractValue(x.lanes + is_counter * STEP_COUNTS[:, None, None])
        is_sam = path[-1:] == _SAM_STEP
        prepared[index] = (
            SamCounter(value.lanes) if is_sam else shared.setdefault((x, is_counter), value)
        )
    return prepared


def _build_records(recorders: list[_MarkRecorder], path: str) -> list[TransformRecord]:
    """Combine the events of all updates on the leaf at `path`."""
    records = []
    for index, events in enumerate(zip(*(x.events[path] for x in recorders), strict=True)):
        (mark, *_), *arrays = zip(*events, strict=True)
        header = mark.transform, mark.label, mark.traits, index % _SLOT_COUNT
        records.append(TransformRecord(*header, *map(ProbedArray, arrays)))
    return records
