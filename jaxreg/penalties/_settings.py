"""Validates the settings of a penalty, and reads them for each leaf.

A *setting* is a numeric field of a penalty, such as `strength`. It is a number, a per-weight
array, a tree of these that mirrors the parameters or a prefix of them, a dict from path
globs to these, or a *schedule*: a function of the step. The field's metadata may have these
keys:

- "range": the `Interval` of valid values. A field named `strength` is non-negative by default.
- "per_group": true if an array has one entry per group, instead of one per weight.
- "options": strings that are valid instead of a number.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreg._core import (
    FINITE,
    NON_NEGATIVE,
    POSITIVE,
    STATIC,
    Interval,
    Leaf,
    Scalar,
    Shape,
    check_scalar,
    filter_arrays,
    flatten_with_paths,
    get_compute_dtype,
    get_real_dtype,
    is_absent,
    is_traced,
)
from jaxreg.penalties._labels import attach_labels, strip_labels
from jaxreg.penalties._setting_table import SettingTable
from jaxreg.selection import is_function

type Setting = Any
type SettingField = dataclasses.Field[Setting]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Schedule:
    """The setting `factor * function(step)`. Scaling the pytree's leaves scales `factor`."""

    function: Callable[[ArrayLike], Setting] = dataclasses.field(metadata=STATIC)
    factor: Scalar = 1.0

    def evaluate(self, step: ArrayLike) -> Setting:
        value = attach_labels("The result of a schedule", self.function(step))
        return jax.tree.map(lambda x: self.factor * x, value)


def is_schedule(x: object) -> bool:
    return isinstance(x, Schedule)


def check_no_schedule(name: str, value: Setting) -> None:
    if any(map(is_schedule, jax.tree.leaves(value, is_leaf=is_schedule))):
        raise ValueError(
            f"{name} is a schedule, which needs a step. Use penalty.at(step), or an "
            "Optax transformation such as jaxreg.penalize, which counts steps itself."
        )


def get_interval(field: SettingField) -> Interval | None:
    """Return the interval of valid values of `field`, or None if it is unrestricted."""
    return field.metadata.get("range", NON_NEGATIVE if field.name == "strength" else None)


def parse_setting(name: str, value: Setting, interval: Interval | None) -> Setting:
    """Validate `value`, and return a copy of it with each function wrapped in a `Schedule`."""
    if isinstance(value, float):
        if interval is not None:
            interval.check_as_float(name, float(value))
        return value
    if is_function(value):
        return Schedule(value)
    if is_schedule(value):
        return value
    if isinstance(value, (dict, list, tuple)):
        # Only in plain containers: a function inside a module is an activation, not a schedule.
        value = jax.tree.map(
            lambda x: Schedule(x) if is_function(x) else x, value, is_leaf=callable
        )
    arrays = None if isinstance(value, str) else filter_arrays(attach_labels(name, value), name)
    if not jax.tree.leaves(arrays):
        raise TypeError(
            f"{name} must be a number, an array, a pytree of them or a schedule, got {value!r}."
        )
    if interval is not None:
        for leaf in flatten_with_paths(arrays):
            if not is_absent(leaf.value):
                interval.check_as_float(leaf.format_label(name), leaf.value)
    return jax.tree.map(_copy_value, arrays)


def _copy_value(x: object) -> object:
    """Copy an array, which the caller may mutate or donate, and convert an int to a float."""
    if isinstance(x, int):
        return float(x)
    return x.copy() if isinstance(x, (jax.Array, np.ndarray)) else x


def scale_setting(value: Setting, factor: Scalar) -> Setting:
    """Return `factor * value`, computed in at least float32."""

    def scale_leaf(x: Scalar) -> Scalar:
        if isinstance(x, float | int):
            FINITE.check_as_float("A scaled strength", product := x * factor)
            return product
        dtype = get_compute_dtype(x) if jnp.issubdtype(x.dtype, jnp.floating) else float
        return jnp.asarray(x, dtype) * jnp.asarray(factor, dtype)

    return jax.tree.map(scale_leaf, value)


def convert_lambda(lam: Setting, num_examples: Scalar, factor: float) -> Setting:
    """Return the strength `factor * lam / num_examples`, after validating both arguments."""
    check_scalar("num_examples", num_examples, POSITIVE)
    return scale_setting(parse_setting("lam", lam, NON_NEGATIVE), factor / num_examples)


def check_broadcastable(name: str, shape: Shape, leaf: Leaf) -> None:
    """Raise unless `shape` is scalar, or has the rank of `leaf` and broadcasts to it."""
    # The ranks must be equal, because a vector would fit either axis of a square matrix.
    is_valid = len(shape) == len(leaf.shape) and all(
        size in (1, leaf_size) for size, leaf_size in zip(shape, leaf.shape, strict=True)
    )
    if shape and not is_valid:
        raise ValueError(
            f"{name} has shape {shape} for {leaf.label}, of shape {leaf.shape}. "
            "It must be a scalar, or have that shape with 1 along any broadcast axis."
        )


class SettingReader:
    """Converts `setting`, the value of `field`, to an array for each `selected` leaf."""

    def __init__(
        self,
        name: str,
        setting: Setting,
        field: SettingField,
        selected: list[Leaf],
        *,
        allow_empty: bool,
    ) -> None:
        check_no_schedule(name, setting)
        self._name, self._field = name, field
        setting = strip_labels(name, setting)
        self.table = SettingTable(name, setting, selected, allow_empty=allow_empty)
        self._required_zeros: list[jax.Array] = []
        # Keyed by id(value) and dtype, so that a value for many leaves is converted once.
        self._cache: dict[tuple[int, np.dtype], jax.Array] = {}

    def check_unselected_patterns(self) -> None:
        """Reject a nonzero value whose pattern matches no weight, since it would be ignored.

        If the value is traced, `read_array` returns NaN instead.
        """
        for source in self.table.find_unselected_patterns():
            if is_traced(source.value):
                self._required_zeros.append(source.value)
            elif np.any(source.value):
                raise ValueError(
                    f"{self._name} is nonzero for the key {source.label}, which matches only "
                    "leaves that are not weights and are excluded by default. Select them "
                    f"with where=jaxreg.weights | {source.label}, or remove the key."
                )

    def read_array(self, leaf: Leaf) -> jax.Array:
        """Return the array for `leaf`, in the leaf's compute dtype."""
        value, interval = self.table.get_value(leaf), get_interval(self._field)
        if not self._field.metadata.get("per_group"):
            check_broadcastable(self._name, np.shape(value), leaf)
        dtype = (get_compute_dtype if np.iscomplexobj(value) else get_real_dtype)(leaf.value)
        if (key := (id(value), dtype)) not in self._cache:
            if interval and isinstance(value, (float, np.ndarray)):
                interval.check_as_float(self._name, value, dtype)
            array = jnp.asarray(value, dtype)
            for required_zero in self._required_zeros:
                array = jnp.where(jnp.all(required_zero == 0), array, jnp.nan)
            self._cache[key] = interval.replace_invalid_with_nan(array) if interval else array
        return self._cache[key]
