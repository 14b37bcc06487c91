"""Converts a `where=` argument to a `Selector`, and evaluates it on a parameter tree.

A *selector* describes a set of leaves independently of any tree. Selectors are hashable and
compare by value, so they can be static fields of a penalty without causing recompilation. They
are evaluated at trace time, from paths, shapes and dtypes.
"""

import abc
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from jaxreg._core import (
    Leaf,
    PrefixTable,
    PyTree,
    escape_control_characters,
    flatten_with_paths,
    is_absent,
    is_traced,
    join_truncated,
    matches_glob,
    replace_leaves,
)
from jaxreg.selection._nnx_filters import is_nnx_filter, match_nnx_filter
from jaxreg.selection._roles import LeafRole, describe_role, has_weight_name, infer_roles

type Where = Any
"""Any value that `select` accepts."""


class Selector(abc.ABC):
    """A set of leaves, created by `select`. Combine selectors with `|`, `&` and `~`.

    Three selectors are predefined:

    - `jaxreg.weights`, the default of `where=`: the weights, without such leaves as biases,
      normalization parameters and running statistics. `explain` lists the excluded leaves.
    - `jaxreg.biases`: the biases.
    - `jaxreg.everything`: all float leaves.

    Examples:
        >>> params = {"w": jnp.ones((2, 3)), "b": jnp.ones(3)}
        >>> (jaxreg.everything & ~jaxreg.biases)(params)
        {'b': False, 'w': True}
    """

    def __call__(self, params: PyTree) -> PyTree:
        """Compute the boolean mask, so that a selector can be passed as Optax's `mask=`.

        Args:
            params: The parameter tree.

        Returns:
            A tree like `params` with one bool for each leaf.

        Examples:
            >>> jaxreg.biases({"w": jnp.ones((2, 3)), "b": jnp.ones(3)})
            {'b': True, 'w': False}
        """
        return mask(params, self)

    @abc.abstractmethod
    def _match_leaves(self, params: PyTree, leaves: list[Leaf]) -> set[int]:
        """Return the indices of the matching `leaves`, which are all leaves of `params`."""

    def _get_globs(self) -> list["Selector"]:
        """Return the globs inside this selector. Each must match a path, to catch typos."""
        return []

    def __or__(self, other: Where) -> "Selector":
        return _CombinedSelector("|", (self, select(other)))

    def __and__(self, other: Where) -> "Selector":
        return _CombinedSelector("&", (self, select(other)))

    def __invert__(self) -> "Selector":
        return _CombinedSelector("~", (self,))

    __ror__ = __or__
    __rand__ = __and__


@dataclasses.dataclass(frozen=True, repr=False)
class _RoleSelector(Selector):
    name: str
    roles: frozenset[LeafRole]

    def _match_leaves(self, params: PyTree, leaves: list[Leaf]) -> set[int]:
        roles = infer_roles(leaves)
        if LeafRole.UNKNOWN in roles and LeafRole.UNKNOWN not in self.roles:
            raise ValueError(
                f"Cannot infer whether {leaves[roles.index(LeafRole.UNKNOWN)].label} is a "
                "weight: its name is ambiguous, and optax.partition or optax.masked hides the "
                "shapes of the other leaves. Select the leaves with where=, or pass "
                f"where=jaxreg.mask(params, jaxreg.{self.name}), computed on the whole tree."
            )
        return {index for index, role in enumerate(roles) if role in self.roles}

    def __repr__(self) -> str:
        return self.name


weights: Selector = _RoleSelector("weights", frozenset({LeafRole.WEIGHT}))
biases: Selector = _RoleSelector("biases", frozenset({LeafRole.BIAS}))
everything: Selector = _RoleSelector("everything", frozenset(LeafRole))


@dataclasses.dataclass(frozen=True, repr=False)
class _GlobSelector(Selector):
    pattern: str

    def _match_leaves(self, params: PyTree, leaves: list[Leaf]) -> set[int]:
        return {leaf.index for leaf in leaves if matches_glob(leaf.path, self.pattern)}

    def _get_globs(self) -> list[Selector]:
        return [self]

    def __repr__(self) -> str:
        return repr(self.pattern)


@dataclasses.dataclass(frozen=True, repr=False)
class _CombinedSelector(Selector):
    """The union, intersection or complement of other selectors."""

    operator: Literal["|", "&", "~"]
    operands: tuple[Selector, ...]

    def _match_leaves(self, params: PyTree, leaves: list[Leaf]) -> set[int]:
        matches = [operand._match_leaves(params, leaves) for operand in self.operands]
        if self.operator == "~":
            return set(range(len(leaves))) - matches[0]
        return set().union(*matches) if self.operator == "|" else set.intersection(*matches)

    def _get_globs(self) -> list[Selector]:
        return [glob for operand in self.operands for glob in operand._get_globs()]

    def __repr__(self) -> str:
        joined = f" {self.operator} ".join(map(repr, self.operands))
        return f"~{joined}" if self.operator == "~" else f"({joined})"

    def __setstate__(self, state: dict[str, object]) -> None:
        # 0.2.0 pickled the operands as `parts`, and a complement as `inner` alone.
        operands = state.get("operands") or state.get("parts") or (state["inner"],)
        vars(self).update(operator=state.get("operator", "~"), operands=operands)


@dataclasses.dataclass(frozen=True)
class _Predicate(Selector):
    """Selects the float leaves for which `test(path, value)` is true."""

    test: Callable[[str, jax.Array], bool]

    def _match_leaves(self, params: PyTree, leaves: list[Leaf]) -> set[int]:
        floats = (leaf for leaf in leaves if leaf.is_float)
        return {x.index for x in floats if _as_bool(self.test(x.path, x.value), x)}


@dataclasses.dataclass(frozen=True, repr=False)
class _NnxFilterSelector(Selector):
    nnx_filter: object

    def _match_leaves(self, params: PyTree, leaves: list[Leaf]) -> set[int]:
        return match_nnx_filter(self.nnx_filter, params)

    def __repr__(self) -> str:
        return repr(self.nnx_filter)


@dataclasses.dataclass(frozen=True)
class _MaskFunction(Selector):
    """Selects by the boolean tree that `make_mask(params)` returns, as in Optax."""

    make_mask: Callable[[PyTree], PyTree]

    def _match_leaves(self, params: PyTree, leaves: list[Leaf]) -> set[int]:
        return _match_mask(self.make_mask(params), leaves)


@dataclasses.dataclass(frozen=True, repr=False)
class _MaskSelector(Selector):
    """Selects by a boolean tree, which is stored flattened to make it hashable."""

    structure: jax.tree_util.PyTreeDef
    flags: tuple[bool, ...]

    def _match_leaves(self, params: PyTree, leaves: list[Leaf]) -> set[int]:
        return _match_mask(self.structure.unflatten(self.flags), leaves)

    def __repr__(self) -> str:
        return "<mask>"


def _match_mask(mask: PyTree, leaves: list[Leaf]) -> set[int]:
    table = PrefixTable("The mask", mask)
    return {leaf.index for leaf in leaves if leaf.is_float and _as_bool(table[leaf], leaf)}


def _as_bool(value: object, leaf: Leaf) -> bool:
    """Validate the mask entry or predicate result `value` for `leaf`. Absent means False."""
    if is_absent(value):
        return False
    if is_traced(value):
        raise TypeError(
            f"The selection of {leaf.label} is traced. Leaves are selected at trace time, "
            "from paths, shapes and dtypes: close over a mask instead of passing it to jit."
        )
    flag = np.asarray(value)
    if flag.dtype != bool or flag.ndim != 0:
        raise TypeError(
            f"A selection must have one bool per leaf, but for {leaf.label} it has "
            f"{flag.dtype} of shape {flag.shape}. To treat single entries differently, "
            "give the penalty per-weight strengths."
        )
    return bool(flag)


def is_function(x: object) -> bool:
    """Return whether `x` is a function, as opposed to a callable pytree such as a module."""
    return callable(x) and (jax.tree_util.all_leaves([x]) or isinstance(x, functools.partial))


def _count_required_arguments(function: Callable[..., object]) -> int:
    return sum(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        for p in inspect.signature(function).parameters.values()
    )


def _is_union(where: Where) -> bool:
    """Return whether `where` is a collection of selections, as opposed to a boolean pytree."""
    return isinstance(where, (list, tuple, set, frozenset)) and all(
        isinstance(item, (str, Selector, types.EllipsisType))
        or is_nnx_filter(item)
        or (_is_union(item) and len(item) > 0)
        for item in where
    )


def select(where: Where = None) -> Selector:
    """Convert any value that `where=` accepts to a selector.

    Args:
        where: None (the weights), a selector, a glob over `/`-joined key paths, a Flax NNX
            filter, a list of these, a predicate `(path, leaf) -> bool`, a function
            `params -> mask`, or a boolean pytree or prefix of one.

    Returns:
        A `Selector`.

    Examples:
        >>> jaxreg.weights & ~select("embed/*")
        (weights & ~'embed/*')
    """
    if where is None:
        return weights
    if isinstance(where, Selector):
        return where
    if isinstance(where, str):
        return _GlobSelector(where)
    if where is ...:
        return everything
    if is_nnx_filter(where):
        return _NnxFilterSelector(where)
    if _is_union(where):
        return _CombinedSelector("|", tuple(sorted(map(select, where), key=repr)))
    if is_function(where):
        is_predicate = _count_required_arguments(where) == 2
        return _Predicate(where) if is_predicate else _MaskFunction(where)
    flags = tuple(_as_bool(leaf.value, leaf) for leaf in flatten_with_paths(where))
    return _MaskSelector(jax.tree.structure(where, is_leaf=is_absent), flags)


def select_leaves(
    params: PyTree, where: Where = None, *, allow_empty: bool = False
) -> list[Leaf]:
    """Return the float leaves of `params` that `where` selects.

    Unless `allow_empty` is set, an empty result or an unmatched glob raises `ValueError`.
    """
    leaves = flatten_with_paths(params)
    # optax.tree.map_params calls `init` with a tree that has no leaves.
    if all(is_absent(leaf.value) for leaf in leaves):
        return []
    selector = select(where)
    indices = selector._match_leaves(params, leaves)
    selected = [leaf for leaf in leaves if leaf.is_float and leaf.index in indices]
    if selector == weights:
        _check_no_scalar_list(leaves, is_empty=not (selected or allow_empty))
    if not allow_empty:
        for glob in selector._get_globs():
            if not glob._match_leaves(params, leaves):
                raise _make_no_match_error(f"The glob {glob!r}", leaves)
        if not selected:
            raise _make_no_match_error(f"The selection {selector!r}", leaves)
    return selected


def _check_no_scalar_list(leaves: list[Leaf], *, is_empty: bool) -> None:
    """Reject weights written as a list of numbers, which `weights` would skip as scalars.

    If `is_empty`, nothing was selected, and every such list counts, regardless of its name.
    """
    for leaf in leaves:
        is_list_item = leaf.parent_type is list and leaf.is_float and not leaf.shape
        if is_list_item and (is_empty or has_weight_name(leaf)):
            raise ValueError(
                f"{leaf.label} is a number in a list, and a list counts as a tree of scalars, "
                "none of which is a weight. Convert the list with jnp.array, or pass where=."
            )


def _make_no_match_error(subject: str, leaves: list[Leaf]) -> ValueError:
    lines = [
        f"  {escape_control_characters(leaf.path) or '(the bare array)'} {leaf.shape}: "
        + describe_role(leaf, role)
        for leaf, role in zip(leaves, infer_roles(leaves), strict=True)
        if not is_absent(leaf.value)
    ]
    return ValueError(
        f"{subject} matches no float leaf. Select leaves with where=, or pass "
        "allow_empty=True. The leaves are:\n" + join_truncated(lines, "\n")
    )


def mask(params: PyTree, where: Where = None, *, allow_empty: bool = False) -> PyTree:
    """Compute the boolean tree of a selection. Optax accepts the result as a mask.

    Args:
        params: The parameter tree.
        where: The leaves to select; see `select`. The weights by default.
        allow_empty: Accept a selection that matches nothing, instead of raising.

    Returns:
        A tree like `params`, True at the selected float leaves and False at the others.

    Examples:
        >>> mask({"w": jnp.ones((2, 3)), "b": jnp.ones(3)})
        {'b': False, 'w': True}
    """
    selected = {leaf.index for leaf in select_leaves(params, where, allow_empty=allow_empty)}
    present = (leaf.index for leaf in flatten_with_paths(params) if not is_absent(leaf.value))
    return replace_leaves(params, {index: index in selected for index in present})
