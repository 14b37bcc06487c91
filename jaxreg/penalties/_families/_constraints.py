"""Defines constraints that bound each entry. Their proximal maps are projections: they clip."""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import Interval, Keys, Leaf, flatten_with_paths, is_traced
from jaxreg.penalties._families._sparse import L1
from jaxreg.penalties._labels import LabelledArray
from jaxreg.penalties._penalty import Penalty
from jaxreg.penalties._settings import Schedule, Setting


class _BoundConstraint(Penalty):
    """The base of constraints that restrict each real entry to an interval."""

    entrywise: ClassVar[bool] = True
    is_constraint: ClassVar[bool] = True

    def for_leaf(self, leaf: Leaf) -> Self:
        if jnp.iscomplexobj(leaf.value):
            raise TypeError(
                f"{type(self).__name__} needs real numbers; {leaf.label} is complex."
            )
        return self

    def follows(self, other: Penalty) -> bool:
        return isinstance(other, L1)


class NonNegative(_BoundConstraint):
    """The constraint w ≥ 0.

    Args:
        where: The leaves that it applies to; see `select`. The weights by default.
        allow_empty: Accept a selection that matches nothing.

    Examples:
        >>> NonNegative().prox(jnp.array([-1.0, 2.0]), 1.0)
        Array([0., 2.], dtype=float32)
    """

    def leaf_prox(self, w: jax.Array, step_size: jax.Array) -> jax.Array:
        return jnp.where(w <= 0, 0, w)


class Box(_BoundConstraint):
    """The constraint lo ≤ w ≤ hi.

    Args:
        lo: The lower bound: a number, an array, a pytree of them or a schedule. It may be
            −inf.
        hi: The upper bound, likewise. It may be inf.
        where: The leaves that it applies to; see `select`. The weights by default.
        allow_empty: Accept a selection that matches nothing.

    Examples:
        >>> float(Box(-1, 1).violation(jnp.array([0.5, -3.0])))
        2.0
    """

    lo: Setting = dataclasses.field(metadata={"range": Interval(include_low=True)})
    hi: Setting = dataclasses.field(metadata={"range": Interval(include_high=True)})

    def __post_init__(self) -> None:
        super().__post_init__()
        bounds = [flatten_with_paths(bound) for bound in (self.lo, self.hi)]
        # A labelled bound is sorted by label, so it cannot be compared with a plain array yet.
        is_labelled = [any(x.box_type is LabelledArray for x in leaves) for leaves in bounds]
        if is_labelled[0] != is_labelled[1] and np.ndim(self.hi if is_labelled[0] else self.lo):
            return
        lows, highs = map(_get_concrete_values, bounds)
        for keys in lows.keys() | highs.keys():
            lo, hi = lows.get(keys, lows.get(())), highs.get(keys, highs.get(()))
            if lo is not None and hi is not None and np.any(np.greater(lo, hi)):
                location = f" at {'/'.join(keys)!r}" if keys else ""
                raise ValueError(f"Box needs lo ≤ hi, but lo is larger{location}.")

    def for_leaf(self, leaf: Leaf) -> Self:
        # Bounds under different keys, such as two globs, are first paired here.
        if not is_traced(is_empty := jnp.any(self.lo > self.hi)) and is_empty:
            raise ValueError(f"Box needs lo ≤ hi, but lo is larger for {leaf.label}.")
        return super().for_leaf(leaf)

    def leaf_prox(self, w: jax.Array, step_size: jax.Array) -> jax.Array:
        clipped = jnp.where(w <= self.lo, self.lo, jnp.where(w >= self.hi, self.hi, w))
        return jnp.where(self.lo <= self.hi, clipped, jnp.nan)


def _get_concrete_values(leaves: list[Leaf]) -> dict[Keys, np.typing.ArrayLike]:
    """Return the values of `leaves` by key path, except for schedules and tracers."""
    constants = (leaf for leaf in leaves if leaf.parent_type is not Schedule)
    return {leaf.keys: leaf.value for leaf in constants if not is_traced(leaf.value)}
