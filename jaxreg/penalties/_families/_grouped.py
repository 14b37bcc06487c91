"""Defines `MaxNorm`, and the base of all families that act on the norms of groups of entries.

The user specifies the groups by `groups=`, `axis=` or `group_ids=`. `for_leaf` resolves that
specification to a *grouping* of one leaf: an `AxisGroups` or an `IdGroups`. Both are hashable,
so they can be static fields, and have the same interface: `shape` of a per-group array, `sizes`
of the groups, `sum_per_group` and `broadcast_to_entries`.
"""

import dataclasses
import math
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from jaxreg._core import (
    NON_NEGATIVE,
    STATIC,
    Labels,
    Leaf,
    Shape,
    compute_squared_modulus,
    convert_lists_to_arrays,
    encode_labels,
    is_pandas,
    is_traced,
    multiply_by_real,
)
from jaxreg.penalties._families._constraints import NonNegative
from jaxreg.penalties._families._sparse import L1
from jaxreg.penalties._labels import LabelledArray
from jaxreg.penalties._penalty import Penalty
from jaxreg.penalties._setting_table import SettingTable
from jaxreg.penalties._settings import Setting, check_broadcastable
from jaxreg.selection import (
    AmbiguousLayoutError,
    Axes,
    LayoutSpec,
    TiedUnits,
    get_reduction_axes,
    parse_layout,
)

type Grouping = AxisGroups | IdGroups


@dataclasses.dataclass(frozen=True)
class AxisGroups:
    """Groups that are slices along `axes`. Per-group arrays keep those axes, with size 1."""

    axes: Axes
    leaf_shape: Shape

    @property
    def shape(self) -> Shape:
        return tuple(1 if axis in self.axes else n for axis, n in enumerate(self.leaf_shape))

    @property
    def sizes(self) -> int:
        return math.prod(self.leaf_shape[axis] for axis in self.axes)

    def sum_per_group(self, x: jax.Array) -> jax.Array:
        return jnp.sum(x, self.axes, keepdims=True)

    def broadcast_to_entries(self, per_group: jax.Array) -> jax.Array:
        return per_group

    def __str__(self) -> str:
        return f"{math.prod(self.shape)} groups, each over axes {self.axes}"


@dataclasses.dataclass(frozen=True)
class IdGroups:
    """Groups of the entries that have equal ids. Per-group arrays are vectors.

    Attributes:
        data: The int32 ids, from 0. As bytes they compare by value, which avoids recompilation.
        ids_shape: The shape of the ids, which broadcasts to `leaf_shape`.
        leaf_shape: The shape of the leaf. `GroupedPenalty.for_leaf` sets it.
        names: The user's label for each id.
        axis_labels: The pandas labels of the ids until they are aligned, or None.
    """

    data: bytes = dataclasses.field(repr=False)
    ids_shape: Shape
    leaf_shape: Shape = ()
    names: Labels = dataclasses.field(default=(), repr=False)
    axis_labels: tuple[Labels | None, ...] | None = dataclasses.field(default=None, repr=False)

    @classmethod
    def from_labels(cls, labels: ArrayLike) -> Self:
        """Create the groups from the user's `labels`, one integer or string per entry."""
        if is_traced(labels):
            raise TypeError("group_ids must be known at trace time: close over them.")
        array = np.asarray(labels)
        if array.dtype.kind in "fc":
            raise TypeError(f"group_ids must be integers or strings, got dtype {array.dtype}.")
        names, ids = encode_labels("group_ids", array)
        axis_labels = None
        if is_pandas(labels):
            ids, axis_labels = dataclasses.astuple(LabelledArray.from_frame(ids, labels))
        data = ids.astype(np.int32).tobytes()
        return cls(data, array.shape, names=tuple(map(str, names)), axis_labels=axis_labels)

    @property
    def labelled_ids(self) -> LabelledArray:
        ids = np.frombuffer(self.data, np.int32).reshape(self.ids_shape)
        return LabelledArray(ids, self.axis_labels or ())

    @property
    def ids(self) -> np.ndarray:
        """The id of each entry of the leaf. Raises if pandas labels are still unaligned."""
        return np.broadcast_to(self.labelled_ids.reorder("group_ids"), self.leaf_shape)

    @property
    def shape(self) -> Shape:
        return self.sizes.shape

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.ids.ravel())

    def sum_per_group(self, x: jax.Array) -> jax.Array:
        return jnp.zeros(self.shape, x.dtype).at[self.ids].add(x)

    def broadcast_to_entries(self, per_group: jax.Array) -> jax.Array:
        return per_group[self.ids]

    def __str__(self) -> str:
        return f"{self.shape[0]} groups by id"


type GroupSpec = Literal["outputs", "inputs", "heads"] | TiedUnits | None


def compute_safe_sqrt(squares: jax.Array) -> jax.Array:
    """Return the square root of `squares`, with gradient 0 instead of inf at 0."""
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def scale_entries(factors: jax.Array, w: jax.Array) -> jax.Array:
    """Return `factors * w`, with -0.0 replaced by 0.0."""
    scaled = multiply_by_real(factors, w)
    return jnp.where(scaled == 0, 0, scaled)


class GroupedPenalty(Penalty):
    """A penalty on the norms of groups of entries. `GroupLasso` documents the arguments."""

    _: dataclasses.KW_ONLY
    axis: int | Axes | None = dataclasses.field(default=None, metadata=STATIC)
    # After construction, the treedef and the IdGroups leaves of the user's tree.
    group_ids: Any = dataclasses.field(default=None, metadata=STATIC)
    layout: LayoutSpec = dataclasses.field(default=None, metadata=STATIC)
    # Set by `for_leaf`.
    _grouping: Grouping = dataclasses.field(
        default=AxisGroups((), ()), init=False, metadata=STATIC
    )

    @property
    def _groups(self) -> GroupSpec:
        # Each family declares the field `groups` itself, to make it the second argument.
        return vars(self)["groups"]

    @property
    def _spans_leaves(self) -> bool:
        """Whether each group is a tied unit, which has entries in several leaves."""
        return isinstance(self._groups, TiedUnits)

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["layout"] = parse_layout(self.layout)
        if not (self._spans_leaves or self._groups in (None, "outputs", "inputs", "heads")):
            raise ValueError(
                f"groups must be 'outputs', 'inputs' or 'heads', got {self._groups!r}. "
                "To assign entries to groups explicitly, pass group_ids=."
            )
        if self._spans_leaves and self.is_constraint:
            raise ValueError(f"{type(self).__name__} takes the units as layout=, not groups=.")
        if sum(x is not None for x in (self._groups, self.axis, self.group_ids)) > 1:
            raise ValueError("Pass only one of groups=, axis= and group_ids=.")
        if self.axis is not None:
            if np.size(self.axis) and np.asarray(self.axis).dtype.kind not in "iu":
                raise TypeError(f"axis must be an integer or integers, got {self.axis!r}.")
            vars(self)["axis"] = tuple(np.atleast_1d(self.axis).tolist())
        if self.group_ids is not None:
            labels, treedef = jax.tree.flatten(convert_lists_to_arrays(self.group_ids))
            vars(self)["group_ids"] = (treedef, tuple(map(IdGroups.from_labels, labels)))

    def _split_static_settings(self, selected: list[Leaf]) -> list[Self]:
        if self.group_ids is None:
            return super()._split_static_settings(selected)
        treedef, groupings = self.group_ids
        tree = treedef.unflatten(groupings)
        table = SettingTable("group_ids", tree, selected, allow_empty=self.allow_empty)
        leaf_treedef = jax.tree.structure(0)
        return [
            self._replace(group_ids=(leaf_treedef, (table.get_value(x),))) for x in selected
        ]

    def for_leaf(self, leaf: Leaf) -> Self:
        grouping = self._build_grouping(leaf)
        axes = grouping.axes if isinstance(grouping, AxisGroups) else None
        changes = {"_grouping": grouping, "group_ids": None}
        for field, value in self._iterate_settings():
            if field.metadata.get("per_group") or value.ndim == 0:
                continue
            if value.size > 1 and (axes is None or any(value.shape[a] != 1 for a in axes)):
                raise ValueError(
                    f"{type(self).__name__} {field.name} must be the same within a group, but "
                    f"has shape {value.shape} for {leaf.label}, which has {grouping}."
                )
            changes[field.name] = value.reshape(()) if axes is None else value
        return self._replace(**changes)

    def _build_grouping(self, leaf: Leaf) -> Grouping:
        if self.group_ids is not None:
            _, (grouping,) = self.group_ids
            check_broadcastable("group_ids", grouping.ids_shape, leaf)
            return dataclasses.replace(grouping, leaf_shape=leaf.shape)
        if self.axis is not None:
            axes = normalize_axis_tuple(self.axis, len(leaf.shape), f"axis for {leaf.label}")
            return AxisGroups(axes, leaf.shape)
        try:
            axes = get_reduction_axes(leaf, str(self._groups or "outputs"), self.layout)
        except AmbiguousLayoutError as error:
            fix = "Instead of groups=, you can also pass axis= or group_ids=."
            raise AmbiguousLayoutError(f"{error} {fix}") from None
        return AxisGroups(axes, leaf.shape)

    def _compute_norms(self, w: jax.Array) -> jax.Array:
        """Return the norm of each group of `w`, with gradient 0 at an all-zero group."""
        return compute_safe_sqrt(self._grouping.sum_per_group(compute_squared_modulus(w)))

    def _average_groups(self, x: jax.Array) -> jax.Array:
        """Return the mean of `x` in each group."""
        return self._grouping.sum_per_group(x) / jnp.asarray(self._grouping.sizes, x.dtype)

    def _scale_groups(self, w: jax.Array, factors: jax.Array) -> jax.Array:
        """Multiply each group of `w` by its entry in `factors`."""
        return scale_entries(self._grouping.broadcast_to_entries(factors), w)

    def follows(self, other: Penalty) -> bool:
        return isinstance(other, (L1, NonNegative)) and not self._spans_leaves

    def leaf_note(self) -> str:
        return "tied units" if self._spans_leaves else str(self._grouping)


class MaxNorm(GroupedPenalty):
    """The constraint ‖w_g‖ ≤ radius, by default on each unit's incoming weights.

    A group g whose Euclidean norm is larger is scaled down to the radius.

    Args:
        radius: At least 0: a number, an array, a pytree of them or a schedule. It must be the
            same within a group.
        groups: `"outputs"` (units or channels; the default), `"inputs"` or `"heads"`.
        where: The leaves that it applies to; see `select`. The weights by default.
        allow_empty: Accept a selection that matches nothing.
        axis: Instead of `groups`, the axes that each norm is taken over.
        group_ids: Instead of `groups`, a label for each entry, as for `GroupLasso`.
        layout: The input and output axes, if the tree is ambiguous; see `GroupLasso`.

    References:
        Srivastava et al. (2014), "Dropout: A Simple Way to Prevent Neural Networks from
        Overfitting".

    Examples:
        >>> MaxNorm(2.5).prox(jnp.array([3.0, 4.0]), 1.0)
        Array([1.5, 2. ], dtype=float32)
    """

    radius: Setting = dataclasses.field(metadata={"range": NON_NEGATIVE})
    groups: GroupSpec = dataclasses.field(default=None, metadata=STATIC)

    is_constraint: ClassVar[bool] = True

    def leaf_prox(self, w: jax.Array, step_size: jax.Array) -> jax.Array:
        # Propagate an overflow as NaN: an infinite norm would scale the group to zero.
        norms = NON_NEGATIVE.replace_invalid_with_nan(self._compute_norms(w))
        is_feasible = norms <= self.radius
        factors = jnp.where(is_feasible, 1, self.radius / jnp.where(is_feasible, 1, norms))
        return self._scale_groups(w, factors)
