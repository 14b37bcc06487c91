"""Defines `Penalty`, the base class of all families, and sums of penalties.

A penalty is a frozen dataclass and a pytree. Its numeric settings are leaves, so changing a
strength does not recompile, and `where` is static. A family overrides the methods that act on
one leaf, from `leaf_value` to `leaf_note`. The base class applies them to whole trees.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from jaxreg._core import (
    NON_NEGATIVE,
    STATIC,
    Leaf,
    PyTree,
    PyTreeDataclass,
    Scalar,
    check_scalar,
    filter_arrays,
    is_float,
    is_traced,
    replace_leaves,
)
from jaxreg.penalties._labels import is_labelled
from jaxreg.penalties._leaf_terms import LeafTerm, compute_penalty, compute_violation
from jaxreg.penalties._prox import apply_prox
from jaxreg.penalties._setting_table import has_pattern_syntax
from jaxreg.penalties._settings import (
    Setting,
    SettingField,
    SettingReader,
    get_interval,
    is_schedule,
    parse_setting,
    scale_setting,
)
from jaxreg.selection import TiedUnits, Where, select, select_leaves, weights


class Penalty(PyTreeDataclass):
    """A regularizer R(params), as an immutable pytree.

    `penalty(params)` is the value and `penalty.prox(params, step_size)` the proximal map.
    `a + b` and `c * a` are penalties too.

    To add a family, subclass this, declare its settings as annotated fields, and override
    `leaf_value` and optionally `leaf_prox`. In those methods, `w` is at least float32 and
    each setting is an array that broadcasts against it.

    Args:
        where: The leaves that it applies to; see `select`. The weights by default.
        allow_empty: Accept a selection that matches nothing.

    Attributes:
        entrywise: Set on the class if the penalty is separable by entry, so that `leaf_prox`
            accepts a step size for each entry.
        is_constraint: Set on the class if it is a constraint. Its value is then 0, and
            `leaf_prox` is the projection.

    Examples:
        >>> class Quartic(Penalty):
        ...     strength: float
        ...     def leaf_value(self, w):
        ...         return self.strength * w**4
        >>> float((Quartic(0.5) + jaxreg.L1(1.0))(jnp.array([2.0])))
        10.0
    """

    _: dataclasses.KW_ONLY
    where: Where = dataclasses.field(default=None, metadata=STATIC)
    allow_empty: bool = dataclasses.field(default=False, metadata=STATIC)
    # The c of `c * penalty`, or None for 1.
    _factor: Scalar | None = dataclasses.field(default=None, init=False)

    entrywise: ClassVar[bool] = False
    is_constraint: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for field, value in self._iterate_settings():
            name = f"{type(self).__name__} {field.name}"
            vars(self)[field.name] = parse_setting(name, value, get_interval(field))
        vars(self)["where"] = select(self.where)

    def leaf_value(self, w: jax.Array) -> jax.Array:
        """Compute the penalty on one leaf. Every family except a constraint overrides this.

        Args:
            w: The leaf.

        Returns:
            A scalar, or an array, which is then summed.

        Examples:
            >>> float(jaxreg.L2(jnp.array(1.0)).leaf_value(jnp.array([3.0, 4.0])))
            12.5
        """
        if self.is_constraint:
            return jnp.zeros((), w.real.dtype)
        raise NotImplementedError(f"{type(self).__name__} must define leaf_value.")

    def leaf_prox(self, w: jax.Array, step_size: jax.Array) -> jax.Array:
        """Apply the proximal map to one leaf. A family that has one overrides this.

        Args:
            w: The leaf.
            step_size: A scalar. For an `entrywise` family it may be one for each entry.

        Returns:
            The x that minimizes ½‖x − w‖² + step_size · leaf_value(x).

        Examples:
            >>> jaxreg.L1(1.0).leaf_prox(jnp.array([2.0, 0.25]), 0.5).tolist()
            [1.5, 0.0]
        """
        raise NotImplementedError(f"{type(self).__name__} has no proximal map.")

    def leaf_quadratic(self) -> tuple[jax.Array, jax.Array | None] | None:
        """Return the coefficients of a quadratic family, which overrides this.

        A quadratic term can be combined with the proximal map of any other term.

        Returns:
            (c, w₀) if the value is c/2 · Σ(w − w₀)², with None for a w₀ of zero. By default
            None: the family is not quadratic.

        Examples:
            >>> jaxreg.L2(0.5).leaf_quadratic()
            (0.5, None)
        """
        return None

    def follows(self, other: "Penalty") -> bool:
        """Return whether the proximal map composes with that of `other`.

        A family overrides this so that its sum with another family has a proximal map.

        Args:
            other: Another penalty on the same leaf.

        Returns:
            Whether this map, applied after that of `other`, is the map of their sum. False by
            default.

        Examples:
            >>> jaxreg.GroupLasso(1.0).follows(jaxreg.L1(1.0))
            True
        """
        return False

    def for_leaf(self, leaf: Leaf) -> Self:
        """Specialize the penalty for one leaf.

        A family that depends on a leaf's path or shape overrides this. It is called at trace
        time, after the settings have been converted to the arrays for that leaf.

        Args:
            leaf: A record with the leaf's `path`, `shape` and `value`.

        Returns:
            The penalty to apply to that leaf. By default, this one.

        Examples:
            >>> class OnMatrices(jaxreg.L1):
            ...     def for_leaf(self, leaf):
            ...         if len(leaf.shape) != 2:
            ...             raise ValueError(f"{leaf.path} is not a matrix.")
            ...         return self
            >>> float(OnMatrices(1.0)({"w": jnp.eye(2)}))
            2.0
        """
        return self

    def leaf_note(self) -> str:
        """Describe the result of `for_leaf` for `explain`. A family may override this.

        Returns:
            The text for the leaf's "note" column. Empty by default.

        Examples:
            >>> class Noted(jaxreg.L1):
            ...     def leaf_note(self):
            ...         return "makes zeros"
            >>> jaxreg.explain(jnp.ones(2), Noted(1.0)).rows[0].note
            'makes zeros'
        """
        return ""

    def __call__(self, params: PyTree) -> jax.Array:
        """Evaluate the penalty.

        Args:
            params: The parameter tree, or a bare array.

        Returns:
            R(params), a scalar of at least float32. A constraint adds 0; see `violation`.

        Examples:
            >>> float(jaxreg.L1(0.5)(jnp.array([1.0, -3.0])))
            2.0
        """
        if getattr(params, "shape", None) == () and not is_float(params):
            raise TypeError(
                f"{self!r} needs float parameters, got a scalar of {params.dtype}. If Optax "
                "called it as a schedule, pass static_args='penalty' to inject_hyperparams."
            )
        arrays = filter_arrays(params)
        self._check_strength_patterns(arrays)
        return compute_penalty(self, arrays)

    def prox(self, params: PyTree, step_size: Scalar) -> PyTree:
        """Apply the proximal map. For a constraint, this is the projection.

        Args:
            params: The parameter tree, or a bare array.
            step_size: A scalar, at least 0.

        Returns:
            The x that minimizes ½‖x − params‖² + step_size · R(x), as a tree like `params`.

        Examples:
            >>> jaxreg.L1(1.0).prox(jnp.array([2.0, 0.25]), 0.5).tolist()
            [1.5, 0.0]
        """
        check_scalar("step_size", step_size, NON_NEGATIVE)
        arrays = filter_arrays(params)
        self._check_strength_patterns(arrays)
        return replace_leaves(params, apply_prox(self, arrays, step_size))

    def violation(self, params: PyTree) -> jax.Array:
        """Measure how far the parameters are from satisfying the constraints.

        Args:
            params: The parameter tree, or a bare array.

        Returns:
            The largest change of any entry that a constraint requires; 0 if all are satisfied.

        Examples:
            >>> float(jaxreg.NonNegative().violation(jnp.array([1.0, -3.0])))
            3.0
        """
        return compute_violation(self, filter_arrays(params))

    def at(self, step: jax.typing.ArrayLike) -> Self:
        """Evaluate the schedules among the settings.

        Args:
            step: The step at which to evaluate them.

        Returns:
            This penalty with each schedule replaced by its value.

        Examples:
            >>> jaxreg.L1(lambda step: step / 100).at(50)
            L1(strength=0.5)
        """
        return jax.tree.map(
            lambda x: x.evaluate(step) if is_schedule(x) else x, self, is_leaf=is_schedule
        )

    @property
    def terms(self) -> tuple["Penalty", ...]:
        """The summands of a sum of penalties, or else this penalty alone, as a tuple."""
        return (self,)

    @property
    def has_prox(self) -> bool:
        """Whether this family has a proximal map. For a sum, test each of its `terms`."""
        return type(self).leaf_prox is not Penalty.leaf_prox

    def _iterate_settings(self) -> Iterator[tuple[SettingField, Setting]]:
        """Yield each numeric field and its value, except unset fields and string options."""
        for field in self._get_fields():
            value = getattr(self, field.name)
            is_unset = value is None and field.default is not dataclasses.MISSING
            is_option = isinstance(value, str) and value in field.metadata.get("options", ())
            if not (field.metadata.get("static") or is_unset or is_option):
                yield field, value

    def _apply_factor(self, x: jax.Array) -> jax.Array:
        """Return `x` times `_factor`. A traced factor that is negative gives NaN."""
        if self._factor is None:
            return x
        return NON_NEGATIVE.replace_invalid_with_nan(jnp.asarray(self._factor, x.dtype)) * x

    def _check_strength_patterns(self, params: PyTree) -> None:
        """Validate the globs in each term's strength, before `jit` traces their values."""
        for term in self.terms:
            strength = getattr(term, "strength", None)
            if isinstance(strength, Mapping) and has_pattern_syntax(strength):
                term._make_readers(
                    select_leaves(params, term.where, allow_empty=term.allow_empty)
                )

    def _make_readers(self, selected: list[Leaf]) -> dict[str, SettingReader]:
        """Return a reader for the `selected` leaves for each setting, by field name."""
        readers = {}
        for field, value in self._iterate_settings():
            name = f"{type(self).__name__} {field.name}"
            reader = SettingReader(name, value, field, selected, allow_empty=self.allow_empty)
            if field.name == "strength" and self.where == weights:
                reader.check_unselected_patterns()
            readers[field.name] = reader
        return readers

    def _split_static_settings(self, selected: list[Leaf]) -> list[Self]:
        """Return, for each `selected` leaf, this term with only that leaf's static settings."""
        return [self] * len(selected)

    def _build_leaf_terms(self, params: PyTree) -> list[LeafTerm]:
        """Return a `LeafTerm` for each leaf of `params` that this term selects."""
        selected = select_leaves(params, self.where, allow_empty=self.allow_empty)
        readers = self._make_readers(selected)
        leaf_terms: list[LeafTerm] = []
        for leaf, term in zip(selected, self._split_static_settings(selected), strict=True):
            resolved = term._replace(
                **{name: x.read_array(leaf) for name, x in readers.items()}
            )
            # `for_leaf` may construct a new penalty, which would lose `_factor`.
            local = resolved.for_leaf(leaf)._replace(_factor=resolved._factor)
            keys = {name: key for name, x in readers.items() if (key := x.table.get_key(leaf))}
            leaf_terms.append(LeafTerm(self, local, (leaf,), setting_keys=keys))
        return leaf_terms

    def __add__(self, other: "Penalty") -> "Penalty":
        if not isinstance(other, Penalty):
            return NotImplemented
        return Sum(self.terms + other.terms)

    def __radd__(self, other: int) -> "Penalty":
        # The built-in sum starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __mul__(self, factor: Scalar) -> "Penalty":
        check_scalar("A penalty's factor", factor, NON_NEGATIVE)
        NON_NEGATIVE.check_as_float("A penalty's factor", factor)
        return functools.reduce(Penalty.__add__, (x._scale_term(factor) for x in self.terms))

    __rmul__ = __mul__
    # Makes NumPy defer `np.float32(2) * penalty` to __rmul__.
    __array_ufunc__ = None

    def _scale_term(self, factor: Scalar) -> "Penalty":
        if self.is_constraint:
            return self
        factor = float(factor) if isinstance(factor, int) else factor
        old = self._factor
        return self._replace(_factor=factor if old is None else scale_setting(old, factor))

    def __repr__(self) -> str:
        arguments = [
            f"{field.name}={_abbreviate_value(value)}"
            for field in sorted(self._get_fields(), key=lambda field: bool(field.kw_only))
            if field.repr and field.init and (not field.kw_only or field.name == "axis")
            if (value := getattr(self, field.name)) is not None
        ]
        arguments += [] if self.where == weights else [f"where={self.where!r}"]
        factor = "" if self._factor is None else f"{_abbreviate_value(self._factor)} * "
        return f"{factor}{type(self).__name__}({', '.join(arguments)})"


def _abbreviate_value(value: Setting) -> str:
    """Format a field for `repr`, with a placeholder for an array, tree or schedule."""
    if isinstance(value, TiedUnits):
        return "<units>"
    if is_schedule(value):
        return "<schedule>"
    if isinstance(value, (str, int, tuple)) and not hasattr(value, "_fields"):
        return repr(value) if len(repr(value)) < 40 else "<tree>"
    if is_traced(value):
        return "<traced>"
    if jnp.isscalar(value):
        return f"{value:g}"
    return "<array>" if hasattr(value, "shape") or is_labelled(value) else "<tree>"


class Sum(Penalty):
    """A sum of penalties: the result of `a + b`."""

    summands: tuple[Penalty, ...]

    def __post_init__(self) -> None:
        """Skip validation: each summand was validated on construction."""

    @property
    def terms(self) -> tuple[Penalty, ...]:
        return self.summands

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.summands))


def check_penalty(penalty: object, caller: str) -> None:
    if not isinstance(penalty, Penalty):
        raise TypeError(f"{caller} needs a penalty such as jaxreg.L2(1e-4), got {penalty!r}.")


def check_no_constraint(penalty: Penalty, caller: str) -> None:
    """Raise if `penalty` has a constraint, which the gradient-based `caller` cannot enforce."""
    check_penalty(penalty, caller)
    for term in penalty.terms:
        if term.is_constraint:
            raise ValueError(
                f"{caller} uses only the gradient, which would ignore the constraint "
                f"{term!r}. Use jaxreg.proximal, jaxreg.shrink or jaxreg.minimize."
            )
