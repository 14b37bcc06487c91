"""Annotations in a jaxpr that locate a jaxreg transformation and state its requirements.

A *mark* is an application of JAX's `name` primitive, which compiles to nothing. Its name
encodes the transformation, a leaf's path and the `Trait` flags that hold for that leaf.
"""

import enum
import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax

from jaxreg._core import Leaf, apply_primitive, name_p
from jaxreg.penalties import Arrays, GroupedPenalty, JointProx, LeafTerm, collect_leaves

_PREFIX = "jaxreg "


class Trait(enum.Flag):
    """A requirement or an effect of one transformation on one leaf."""

    # Requirements on the earlier transformations of the chain.
    NEEDS_TRAINING = enum.auto()  # They do not freeze the leaf.
    NEEDS_EVERY_STEP = enum.auto()  # They emit a step on every call.
    NEEDS_FREE_WEIGHTS = enum.auto()  # They do not overwrite the weights from a stored copy.
    NEEDS_GAIN = enum.auto()  # They only multiply the gradient by the marked scalar.
    NEEDS_COMMON_RATE = enum.auto()  # They use one rate on leaves that share the marked scalar.
    NEEDS_NO_DECAY = enum.auto()  # They apply no weight decay.
    # Requirements on the later transformations.
    NEEDS_DESCENT = enum.auto()  # They treat the output as a gradient.
    NEEDS_DIRECTION = enum.auto()  # They treat the output as a step, and may scale it.
    NEEDS_EXACT_STEP = enum.auto()  # They return the output unchanged.
    NEEDS_EVERY_LEAF = enum.auto()  # They do not freeze the leaf.
    NEEDS_NO_LOOKAHEAD = enum.auto()
    # Effects of the transformation itself.
    ADDS_TERM = enum.auto()  # It adds the gradient of a penalty.
    COUPLES_ENTRIES = enum.auto()  # That gradient can be non-zero at a zero entry.
    SHIFTS_STEP = enum.auto()  # It alters a step that an earlier transformation needs exact.
    MAKES_ZEROS = enum.auto()
    COUNTS_ZEROS = enum.auto()  # The marked scalar is the target sparsity.
    HOLDS_ZEROS = enum.auto()
    PROJECTS = enum.auto()  # It enforces a constraint.
    OVERWRITES = enum.auto()  # It sets the weights from a copy; the scalar is its update count.


class TraceMark(NamedTuple):
    """The decoded name of a mark.

    Attributes:
        kind: "in" or "out" for an array, and "scalar" for a hyperparameter.
        transform: The public name of the transformation, such as "decay".
        label: The leaf's path for an array, and the `note` of `mark_scalar` for a scalar.
    """

    kind: str
    transform: str
    traits: Trait
    label: str


@functools.lru_cache(maxsize=2**14)
def parse_mark(name: str) -> TraceMark | None:
    """Decode the `name` of a `name` equation. Return None if jaxreg did not write it."""
    if not name.startswith(_PREFIX):
        return None
    kind, transform, traits, label = name.removeprefix(_PREFIX).split(" ", 3)
    return TraceMark(kind, transform, Trait(int(traits)), label)


def _add_mark(x: jax.Array, name: str) -> jax.Array:
    return apply_primitive(name_p, {"name": _PREFIX + name}, x)[0]


def mark_scalar(transform: str, scalar: jax.Array, note: str = "") -> jax.Array:
    """Mark `scalar` as the hyperparameter that the next traits of `transform` refer to."""
    return _add_mark(scalar, f"scalar {transform} 0 {note}")


class TraceMarker:
    """Marks the input and output arrays of `transform`, for the leaves listed in `traits`."""

    def __init__(self, transform: str, traits: Iterable[tuple[Leaf, Trait]]) -> None:
        self._names = {x.index: f"{transform} {trait.value} {x.path}" for x, trait in traits}

    def mark_inputs(self, arrays: Arrays) -> dict[int, jax.Array]:
        return self._mark_arrays("in", arrays)

    def mark_outputs(self, arrays: Arrays) -> dict[int, jax.Array]:
        return self._mark_arrays("out", arrays)

    def _mark_arrays(self, kind: str, arrays: Arrays) -> dict[int, jax.Array]:
        return {
            i: _add_mark(x, f"{kind} {self._names[i]}") if i in self._names else x
            for i, x in arrays.items()
        }


def get_gradient_traits(leaf_terms: list[LeafTerm]) -> dict[Leaf, Trait]:
    """Return the effects on each leaf of adding the gradient of `leaf_terms`."""
    # A group norm only rescales its entries. Other terms over several entries can move a zero.
    coupling = (
        x for x in leaf_terms if not (x.term.entrywise or isinstance(x.term, GroupedPenalty))
    )
    coupled = {leaf.index for leaf in collect_leaves(coupling)}
    return {
        x: Trait.ADDS_TERM | Trait.COUPLES_ENTRIES if x.index in coupled else Trait.ADDS_TERM
        for x in collect_leaves(leaf_terms)
    }


def get_prox_traits(joint: JointProx) -> Trait:
    """Return the requirements and effects of applying the proximal map `joint`."""
    traits = Trait(0)
    for leaf_term in joint.maps:
        effect = Trait.PROJECTS if leaf_term.term.is_constraint else Trait.MAKES_ZEROS
        traits |= effect | Trait.NEEDS_EXACT_STEP
    return traits
