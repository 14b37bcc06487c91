"""Derives the properties of a chain from its probes, and checks each transformation's traits.

The *gain* of an array is its derivative with respect to the gradient. The *response* of an
update to a transformation is the sign with which that transformation's output reaches it.
Both have the axes (update, sync, step count, magnitude) that `_probes.py` defines.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from jaxreg.transforms._chains._marks import Trait
from jaxreg.transforms._chains._probes import (
    MAGNITUDES,
    STEP_COUNTS,
    ProbedArray,
    ProbeResults,
    TransformRecord,
)
from jaxreg.transforms._chains._values import (
    GradientFlow,
    Rate,
    check_common_rate,
    find_finite_max,
    is_double_decay,
    is_unit_rate,
)

_IS_EARLY, _IS_LATE = STEP_COUNTS < 10, STEP_COUNTS > 1000

SPARSIFY_CONSTRAINT_HINT = (
    "sparsify. Write optax.chain(jaxreg.sparsify(...), jaxreg.shrink(constraint, 1))."
)
DECAY_INSIDE_HINT = (
    "Put the decay inside that wrapper, as in "
    "jaxreg.sparsify(jaxreg.decoupled(optimizer, penalty, learning_rate), target, steps)."
)
DOUBLE_DECAY_HINT = (
    "Pass weight_decay=0 to the optimizer, or use optax.adam instead of optax.adamw. To decay "
    "different leaves with each, give the optimizer mask= and the penalty where=, as in "
    "jaxreg.L2(strength, where=...)."
)
_OVERWRITE_ERROR = (
    "has no effect after a wrapper that overwrites the weights from a stored copy, as "
    "sparsify, schedule_free and SAM do"
)
_LOOKAHEAD_ERROR = (
    "has a penalty that is non-smooth away from zero, which lookahead's averaging breaks"
)
_DOUBLE_DECAY_ERROR = (
    "would decay the weights twice, since an earlier transformation has a weight decay"
)
_HINTS = {
    _DOUBLE_DECAY_ERROR: DOUBLE_DECAY_HINT,
    _OVERWRITE_ERROR: DECAY_INSIDE_HINT,
    _LOOKAHEAD_ERROR: "Write jaxreg.proximal(optimizer, penalty), without lookahead.",
}
# For all other errors, the call to recommend for each transformation.
_RECOMMENDED_CALLS = {
    "penalize": "optax.chain(jaxreg.penalize(penalty), optimizer), or "
    "jaxreg.proximal(optimizer, penalty)",
    "decay": "jaxreg.decoupled(optimizer, penalty, learning_rate)",
    "decoupled": "jaxreg.decoupled(optimizer, penalty, learning_rate)",
    "shrink": "jaxreg.proximal(optimizer, penalty)",
    "proximal": "jaxreg.proximal(optimizer, penalty)",
    "sparsify": "jaxreg.sparsify(optimizer, target, steps)",
    "keep_zeros": "jaxreg.keep_zeros(optimizer)",
}


class SparsityDeadline(NamedTuple):
    """`transform` reaches sparsity `target` on `path` after `updates` of `period` calls each.

    `note` describes the sparsity pattern. Checkpoints store it, with the path and the numbers.
    """

    transform: str
    path: str
    target: float
    note: str
    updates: int
    period: int


@dataclasses.dataclass(frozen=True)
class ChainProperties:
    """The effects of an optimizer on the parameters, mostly as sets of leaf paths.

    Attributes:
        frozen: Leaves whose update does not depend on the gradient.
        paused: Leaves that get a step only every few calls, or only after many calls.
        overwritten: Leaves whose update has the form `target − w`, which must not be scaled.
        reverted: Leaves whose update undoes an outside change, such as a weight decay.
        zeroed: Leaves of which a transformation sets some entries to exactly zero.
        held: Leaves of which `keep_zeros` holds some entries at zero.
        constrained: Leaves that a transformation projects onto a constraint.
        clipped: The subset of `constrained` that `shrink` projects, which updates no copy of
            the weights in another transformation's state.
        deadlines: When `sparsify` reaches its target on each leaf.
        rates: Each leaf's learning rate and weight decay, by path.
    """

    frozen: frozenset[str] = frozenset()
    paused: frozenset[str] = frozenset()
    overwritten: frozenset[str] = frozenset()
    reverted: frozenset[str] = frozenset()
    zeroed: frozenset[str] = frozenset()
    held: frozenset[str] = frozenset()
    constrained: frozenset[str] = frozenset()
    clipped: frozenset[str] = frozenset()
    deadlines: tuple[SparsityDeadline, ...] = ()
    rates: Mapping[str, Rate] = dataclasses.field(default_factory=dict, compare=False)


def validate_chain(caller: str, results: ProbeResults) -> ChainProperties:
    """Return the chain's properties, or raise `ValueError` for a misplaced transformation."""
    validator, updates = _ChainValidator(results), results.updates
    records = [(p, x) for p, found in results.records.items() if p in updates for x in found]
    for path, record in records:
        if error := validator.find_error(record, updates[path]):
            call = _RECOMMENDED_CALLS[record.transform]
            hint = f"Write {call}, with all other transformations inside optimizer."
            label = repr(path) if path else "the bare array"
            raise ValueError(
                f"{caller} refuses this optimizer: on {label}, jaxreg.{record.transform} "
                f"{error}. {_HINTS.get(error, hint)}"
            )

    def find_paths(predicate: Callable[[ProbedArray], bool]) -> frozenset[str]:
        return frozenset(path for path, update in updates.items() if predicate(update))

    def find_paths_by_trait(trait: Trait, transform: str = "") -> frozenset[str]:
        return frozenset(
            p for p, x in records if trait in x.traits and transform in x.transform
        )

    frozen = find_paths(validator.is_frozen)
    _check_common_rates([(path, x) for path, x in records if path not in frozen])
    targets = {path: x.scalar for path, x in records if Trait.COUNTS_ZEROS in x.traits}
    deadlines = (
        validator.compute_deadline(path, targets[path], x, updates[path])
        for path, x in records
        if Trait.OVERWRITES in x.traits
    )
    return ChainProperties(
        frozen=frozen,
        paused=find_paths(validator.is_paused),
        overwritten=find_paths(lambda x: x.is_overwritten and not results.is_lookahead),
        reverted=find_paths(validator.is_reverted),
        zeroed=find_paths_by_trait(Trait.MAKES_ZEROS),
        held=find_paths_by_trait(Trait.HOLDS_ZEROS),
        constrained=find_paths_by_trait(Trait.PROJECTS),
        clipped=find_paths_by_trait(Trait.PROJECTS, "shrink"),
        deadlines=tuple(filter(None, deadlines)),
        rates={path: update.rate for path, update in updates.items()},
    )


def _check_common_rates(records: list[tuple[str, TransformRecord]]) -> None:
    """Raise if leaves that one transformation decays at one rate train at different rates."""
    groups = collections.defaultdict(list)
    for path, x in records:
        decay_rate = x.scalar.values[0]
        needs_rate = Trait.NEEDS_COMMON_RATE in x.traits and not is_unit_rate(decay_rate.lanes)
        if needs_rate and (x.input.get_lanes() != x.output.get_lanes()).any():
            groups[x.transform, decay_rate].append((path, x.input.rate))
    for (transform, _), rates in groups.items():
        check_common_rate(transform, rates)


def _has_double_decay(record: TransformRecord) -> bool:
    rate = record.input.rate
    # The probe weights are at most 1, so the largest decay step is rate × strength.
    decay_step = find_finite_max(abs(record.output.get_lanes() - record.input.get_lanes()))
    return is_double_decay(rate, decay_step / (find_finite_max(np.abs(rate.lanes)) or 1))


def _are_different(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return where `a` and `b` differ beyond rounding. False where either is unknown."""
    return abs(a - b) > 1e-9 * (abs(a) + abs(b))


def _has_gain(gain: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether `gain` is `expected` or unknown, or converges to it through momentum."""

    def is_close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
        return not (abs(actual - expected) > tolerance * abs(expected) + 1e-9).any()

    # The tolerances allow for a rate that was rounded to bfloat16.
    if is_close(gain, expected, 0.01):
        return True
    first, second = gain[:, :, _IS_LATE]
    limit = first**2 / (2 * first - second)  # The sum of the geometric series.
    has_momentum = bool(_are_different(first, second).all() and np.isfinite(limit).all())
    return has_momentum and is_close(limit, expected[0][:, _IS_LATE], 0.03)


class _ChainValidator:
    """Interprets probe results. Leaves with equal treatment share values and cache entries."""

    def __init__(self, results: ProbeResults) -> None:
        self._is_lookahead, updates = results.is_lookahead, set(results.updates.values())
        # A rate of 0 freezes a leaf only if other leaves are trained.
        self._trained_flow = max([GradientFlow.TIMES_ZERO, *(x.flow for x in updates)])
        early_gains = (x.compute_gain()[:, :, _IS_EARLY] for x in updates)
        self._has_early_step = any((abs(gain) > 0).any() for gain in early_gains)
        self.find_error = functools.cache(self._find_error)
        self.is_paused = functools.cache(self._is_paused)
        self.is_reverted = functools.cache(self._is_reverted)
        self.compute_response = functools.cache(self._compute_response)

    def is_frozen(self, update: ProbedArray) -> bool:
        return update.flow < self._trained_flow or update.flow == GradientFlow.BETWEEN_SYNCS

    def _is_paused(self, update: ProbedArray) -> bool:
        gain = update.compute_gain()
        is_active, is_idle = (abs(gain) > 0).any(-1), (gain == 0).all(-1)
        waits_for_sync = is_idle[:, 0].all() and is_active[:, 1].any()
        # Such as `step % 2 == 0`, which holds at both of the first two step counts.
        alternates = (is_active[0, 0, :2] & is_idle[1, 0, :2]).all()
        is_rate_unknown = np.isnan(update.rate.lanes)
        has_table_rate = is_rate_unknown.any() and not is_rate_unknown.all()
        starts_late = self._has_early_step and is_idle[:, :, _IS_EARLY].all()
        return bool(waits_for_sync or alternates or (starts_late and not has_table_rate))

    def _is_reverted(self, update: ProbedArray) -> bool:
        return not self._is_lookahead and update.reverts_changes

    def _compute_response(self, slot: int, update: ProbedArray) -> np.ndarray:
        """Return ±1 where the output in `slot` reaches `update`, else 0, or NaN if unknown."""
        positive, negative, _ = update.get_override_lanes(slot)
        response = np.sign(positive - negative) * _are_different(positive, negative)
        if update.flow == GradientFlow.BETWEEN_SYNCS:
            response[:, 0] = 0
        return response

    def compute_deadline(
        self, path: str, target: ProbedArray, record: TransformRecord, update: ProbedArray
    ) -> SparsityDeadline | None:
        """Return the deadline of the `sparsify` in `record`, or None if `steps` is traced."""
        if np.isnan(update_count := np.max(record.scalar.get_lanes())):
            return None
        waits_for_sync = (self.compute_response(record.slot, update)[:, 0] == 0).all()
        period = update.values[0].period if waits_for_sync else 1
        sparsity = round(float(np.nan_to_num(np.max(target.get_lanes()))), 6)
        return SparsityDeadline(
            record.transform, path, sparsity, record.note, int(update_count), period
        )

    def _find_error(self, record: TransformRecord, update: ProbedArray) -> str | None:
        """Describe the first trait of `record` that the chain violates, if there is one."""
        traits, response = record.traits, self.compute_response(record.slot, update)
        only_adds_term = Trait.ADDS_TERM in traits and Trait.PROJECTS not in traits
        if only_adds_term and (record.input.get_lanes() == record.output.get_lanes()).all():
            return None  # The strength is 0 on this leaf.
        if (response == 0).all():
            if self.is_frozen(update):
                error = "counts zeros of a leaf that a later transformation freezes"
                return error if Trait.NEEDS_EVERY_LEAF in traits else None
            is_trained = (abs(update.compute_gain()) > 0).any()
            return "has its output discarded by a later transformation" if is_trained else None
        return (
            _find_sign_error(record, response)
            or self._find_upstream_error(record)
            or self._find_downstream_error(record, update, response)
        )

    def _find_upstream_error(self, record: TransformRecord) -> str | None:
        traits, incoming = record.traits, record.input
        if Trait.NEEDS_TRAINING in traits and self.is_frozen(incoming):
            return "would change a leaf that an earlier transformation has frozen"
        if Trait.NEEDS_FREE_WEIGHTS in traits and self.is_reverted(incoming):
            return _OVERWRITE_ERROR
        if Trait.NEEDS_EVERY_STEP in traits and self.is_paused(incoming):
            return (
                "acts on every call, but earlier transformations start late or step only "
                "every few calls"
            )
        if Trait.NEEDS_NO_DECAY in traits and _has_double_decay(record):
            return _DOUBLE_DECAY_ERROR
        if Trait.NEEDS_GAIN in traits and not _has_gain(
            incoming.compute_gain(), record.scalar.get_lanes()
        ):
            return (
                "would converge to the wrong optimum, since earlier transformations rescale "
                "or clip the gradient of the loss but not that of the penalty"
            )
        return None

    def _find_downstream_error(
        self, record: TransformRecord, update: ProbedArray, response: np.ndarray
    ) -> str | None:
        if Trait.NEEDS_NO_LOOKAHEAD in record.traits and self._is_lookahead:
            return _LOOKAHEAD_ERROR
        positive, _, at_zero = update.get_override_lanes(record.slot)
        is_applied = response != 0
        # Lookahead's averaging on sync steps is intended.
        is_applied[:, 1] &= not self._is_lookahead
        is_exact = np.isclose(positive, MAGNITUDES, 1e-6, 0)
        if Trait.NEEDS_EXACT_STEP in record.traits and (is_applied & ~is_exact).any():
            return "needs an exact step, which is changed by a later transformation"
        if Trait.HOLDS_ZEROS in record.traits and (is_applied & (at_zero != 0)).any():
            return "has its zeros made non-zero by a later transformation"
        return None


def _find_sign_error(record: TransformRecord, response: np.ndarray) -> str | None:
    """Describe the error if the transformation is on the wrong side of the learning rate."""
    if np.isnan(response).all():
        # The later transformations are opaque, but the chain as a whole descends.
        response = -record.input.compute_gain()
    is_preserved, is_negated = (response > 0).any(), (response < 0).any()
    if Trait.NEEDS_DESCENT in record.traits and is_preserved and not is_negated:
        return "comes after the learning rate, so it increases the penalty"
    if Trait.NEEDS_DIRECTION in record.traits and is_negated and not is_preserved:
        return "comes before the learning rate, which reverses its sign"
    return None
