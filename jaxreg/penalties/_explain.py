"""Reports which terms of a penalty apply to each leaf, and why other leaves are excluded."""

import collections
import dataclasses
from typing import NamedTuple

from jaxreg._core import (
    PyTree,
    Shape,
    filter_arrays,
    flatten_with_paths,
    format_table,
    is_absent,
)
from jaxreg.penalties._leaf_terms import LeafTerm, build_leaf_terms, get_leaf_arrays
from jaxreg.penalties._penalty import Penalty, check_penalty
from jaxreg.selection import LeafRole, describe_role, infer_roles


class ExplanationRow(NamedTuple):
    """One leaf. `value` is None if the leaf is excluded, or if a term couples it to others."""

    path: str
    shape: Shape
    terms: tuple[str, ...]
    value: float | None
    note: str


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The result of `explain`. It prints as a table."""

    rows: tuple[ExplanationRow, ...]
    value: float

    def __repr__(self) -> str:
        cells = []
        for path, shape, terms, value, note in self.rows:
            percent = "-" if value is None else f"{value / self.value if self.value else 0:.1%}"
            cells.append((path or "(array)", shape, " + ".join(terms) or "-", percent, note))
        table = format_table(("path", "shape", "terms", "share", "note"), cells)
        return f"{table}\npenalty: {self.value:.6g}"


def _list_notes(leaf_term: LeafTerm) -> list[str]:
    sources = (f"{name} from {key!r}" for name, key in leaf_term.setting_keys.items())
    return [*sources, leaf_term.local.leaf_note()]


def explain(params: PyTree, penalty: Penalty) -> Explanation:
    """List each leaf's terms and its fraction of the penalty, or the reason for its exclusion.

    Call it outside `jit`.

    Args:
        params: The parameter tree.
        penalty: Any penalty or constraint. If it has a schedule, pass `penalty.at(step)`.

    Returns:
        A result that prints as a table. Its `value` is that of the penalty, and each of its
        `rows` has a leaf's `path`, `shape`, `terms`, `value` and `note`.

    Examples:
        >>> explain({"w": jnp.ones((2, 3)), "b": jnp.ones(3)}, jaxreg.L2(0.1))
        path  shape   terms             share   note
        b     (3,)    -                 -       left out: a bias
        w     (2, 3)  L2(strength=0.1)  100.0%
        penalty: 0.3
    """
    check_penalty(penalty, "explain")
    params = filter_arrays(params)
    all_terms = build_leaf_terms(penalty, params)
    arrays = get_leaf_arrays(all_terms)
    values = {leaf_term: float(leaf_term.compute_value(arrays)) for leaf_term in all_terms}
    terms_by_index = collections.defaultdict(list)
    for leaf_term in all_terms:
        for index in leaf_term.indices:
            terms_by_index[index].append(leaf_term)

    leaves = flatten_with_paths(params)
    rows = []
    for leaf, role in zip(leaves, infer_roles(leaves), strict=True):
        if leaf_terms := terms_by_index[leaf.index]:
            is_coupled = any(len(x.leaves) > 1 for x in leaf_terms)
            value = None if is_coupled else sum(values[x] for x in leaf_terms)
            note = "; ".join(note for x in leaf_terms for note in _list_notes(x) if note)
            terms = tuple(repr(x.term) for x in leaf_terms)
            rows.append(ExplanationRow(leaf.path, leaf.shape, terms, value, note))
        elif not is_absent(leaf.value):
            reason = "not in where=" if role is LeafRole.WEIGHT else describe_role(leaf, role)
            rows.append(ExplanationRow(leaf.path, leaf.shape, (), None, f"left out: {reason}"))
    return Explanation(tuple(rows), sum(values.values()))
