"""Aligns the pandas-labelled settings of a penalty with the columns of a dataset.

`linear` and the solvers know the names of the features. They replace each `LabelledArray` in a
penalty by a plain array in column order, before the penalty enters a compiled function.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax

from jaxreg._core import Labels, Scalar
from jaxreg.penalties._families._grouped import IdGroups
from jaxreg.penalties._labels import is_labelled
from jaxreg.penalties._penalty import Penalty, Sum
from jaxreg.penalties._settings import Setting

type PenaltyFactory = Callable[[Scalar], Penalty]


@dataclasses.dataclass(frozen=True)
class ColumnLabels:
    """The names that the axes of a setting may be labelled by.

    Attributes:
        features: For the first axis, the column names of each table in the data.
        classes: For the second axis, the class names of a multinomial model, or None.
    """

    features: tuple[Labels, ...]
    classes: Labels | None = None

    def align(self, penalty: Penalty) -> Penalty:
        return Sum(tuple(map(self._align_term, penalty.terms)))

    def _align_term(self, term: Penalty) -> Penalty:
        changes = {}
        for field, value in term._iterate_settings():
            align = functools.partial(self._align_array, f"{type(term).__name__} {field.name}")
            changes[field.name] = jax.tree.map(align, value, is_leaf=is_labelled)
        if groupings := _get_id_groups(term):
            aligned = tuple(map(self._align_ids, groupings))
            changes["group_ids"] = (vars(term)["group_ids"][0], aligned)
        return term._replace(**changes)

    def _align_ids(self, grouping: IdGroups) -> IdGroups:
        if grouping.axis_labels is None:
            return grouping
        return IdGroups.from_labels(self._align_array("group_ids", grouping.labelled_ids))

    def _align_array(self, name: str, array: Setting) -> Setting:
        if not is_labelled(array):
            return array
        if self.classes is None:
            return array.reorder(name, [self.features])
        aligned = array.reorder(name, [self.features, [self.classes]])
        return aligned.reshape(len(aligned), -1)


@dataclasses.dataclass(frozen=True)
class _AlignedFactory:
    """Aligns the results of `make_penalty`. Equal instances reuse one compilation."""

    labels: ColumnLabels
    make_penalty: PenaltyFactory

    def __call__(self, strength: Scalar) -> Penalty:
        try:
            penalty = self.make_penalty(strength)
        except jax.errors.TracerArrayConversionError as error:
            raise TypeError(
                "make_penalty receives a traced strength, which pandas cannot compute with. "
                "Scale the penalty instead, as in lambda s: s * jaxreg.L1(series)."
            ) from error
        return self.labels.align(penalty)


def align_penalty(penalty: Penalty, get_labels: Callable[[], ColumnLabels]) -> Penalty:
    """Return `penalty` with plain arrays in column order. `get_labels` runs only if needed."""
    return get_labels().align(penalty) if _has_labels(penalty) else penalty


def align_penalty_factory(
    make_penalty: PenaltyFactory, get_labels: Callable[[], ColumnLabels]
) -> PenaltyFactory:
    """Wrap `make_penalty` so that its results are aligned as by `align_penalty`."""
    has_labels = _has_labels(make_penalty(1.0))
    return _AlignedFactory(get_labels(), make_penalty) if has_labels else make_penalty


def _has_labels(penalty: Penalty) -> bool:
    return any(
        any(map(is_labelled, jax.tree.leaves(list(vars(term).values()), is_leaf=is_labelled)))
        or any(grouping.axis_labels is not None for grouping in _get_id_groups(term))
        for term in penalty.terms
    )


def _get_id_groups(term: Penalty) -> tuple[IdGroups, ...]:
    """Return the leaves of `term.group_ids`, which is stored as (treedef, leaves)."""
    group_ids = vars(term).get("group_ids")
    return () if group_ids is None else group_ids[1]
