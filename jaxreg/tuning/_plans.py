"""Plans, which decide the settings to evaluate: a grid, or a search of ranges.

A plan identifies each trial by a *point*, a 1-D array that is stored in saved searches. Both
plans have the same interface:

- `propose_points` returns the points to evaluate next, of shape (trials, coordinates).
- `to_settings` converts points to stacked settings.
- `rank_points` returns a number per point that increases with the regularization.
- `get_extreme_settings` and `get_typical_setting` return concrete settings for checks.
- `get_off_values` maps the index of each regularizer's leaf to the value that disables it.
- `to_json` identifies the plan in a saved search.
"""

import functools
import itertools

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxreg._core import (
    FINITE,
    PyTree,
    check_count,
    convert_lists_to_arrays,
    flatten_with_paths,
)
from jaxreg._storage import broadcast_from_first_host, gather_to_numpy
from jaxreg.tuning._between import Between
from jaxreg.tuning._search._proposals import TrialResults, propose_point
from jaxreg.validation import count_settings, rank_strengths

# Two concurrent trials use two cores at little cost to the search. The number is a constant,
# so that the trials do not depend on the machine.
_MIN_ROUND_SIZE = 2


class GridPlan:
    """Evaluates the rows of `grid` in order. A point is `[row index]`."""

    unit = "strength"

    def __init__(self, grid: PyTree) -> None:
        self.grid, self.trial_count = grid, count_settings(grid)
        self._ranks = rank_strengths(grid)

    def propose_points(
        self, points: list[np.ndarray], results: TrialResults, width: int, thread_count: int
    ) -> np.ndarray:
        return np.arange(self.trial_count)[len(points) :][: width * thread_count, None]

    def to_settings(self, points: np.ndarray) -> PyTree:
        return jax.tree.map(lambda x: x[points[:, 0].astype(int)], self.grid)

    def rank_points(self, points: np.ndarray) -> np.ndarray:
        return self._ranks[points[:, 0].astype(int)]

    def get_extreme_settings(self) -> list[PyTree]:
        return [jax.tree.map(functools.partial(f, axis=0), self.grid) for f in (np.min, np.max)]

    def get_typical_setting(self) -> PyTree:
        return jax.tree.map(lambda x: np.sort(x, 0)[len(x) // 2], self.grid)

    def get_off_values(self) -> dict[int, float]:
        return dict.fromkeys(range(len(jax.tree.leaves(self.grid))), 0.0)

    def to_json(self) -> list[object]:
        # Six digits, because the last digits of a computed grid differ between machines.
        return [[f"{v:.6g}" for v in x.ravel().tolist()] for x in jax.tree.leaves(self.grid)]


class SearchPlan:
    """Searches `strengths`, a pytree of ranges and fixed numbers, in rounds of trials.

    A point lies in the unit cube, and has one coordinate per range. A trial depends on `seed`
    and the results of earlier rounds, but not on `trial_count`, so a saved search can be
    extended.

    Attributes:
        ranges: Each range, by its index among the leaves of `strengths`.
        names: The name of each range, in the same order.
        is_regularizer: For each range, whether it has an off value.
    """

    unit = "trial"

    def __init__(self, name: str, strengths: PyTree, trial_count: int, seed: list[int]) -> None:
        def is_list(x: object) -> bool:
            return isinstance(x, (list, tuple)) and not _has_range(x)

        self.trial_count, self.seed = trial_count, seed
        self._values, self._treedef = jax.tree.flatten(strengths, is_leaf=is_list)
        index_tree = jax.tree.unflatten(self._treedef, range(len(self._values)))
        leaves = [x for x in flatten_with_paths(index_tree) if x.value is not None]
        self.ranges = {i: x for i, x in enumerate(self._values) if isinstance(x, Between)}
        names = get_setting_names(index_tree)
        self.names = {i: names[i] for i in self.ranges}
        self.is_regularizer = np.array([x.off is not None for x in self.ranges.values()])
        for leaf, value in zip(leaves, self._values, strict=True):
            if is_list(value) or np.ndim(value):
                raise ValueError(
                    f"{name} mixes ranges with a list, {leaf.label}. Pass "
                    "jaxreg.between(low, high) to search it, or one number to fix it."
                )
            if not isinstance(value, Between):
                FINITE.check(f"{leaf.label} in {name}", value)

    def propose_points(
        self, points: list[np.ndarray], results: TrialResults, width: int, thread_count: int
    ) -> np.ndarray:
        """Complete the current round, which has `width` trials and at least two."""
        round_size, planned = max(width, _MIN_ROUND_SIZE), list(points)
        round_start = len(points) - len(points) % round_size
        for index in range(len(points), min(round_start + round_size, self.trial_count)):
            rng = np.random.default_rng([*self.seed, index])
            x = propose_point(planned, results[:round_start], self.is_regularizer, rng)
            planned.append(np.asarray(broadcast_from_first_host(x.astype(np.float32)), float))
        return np.array(planned[len(points) :])

    def to_values(self, points: np.ndarray) -> np.ndarray:
        """Convert `points` of shape (trials, ranges) to values of the same shape."""
        pairs = zip(self.ranges.values(), points.T, strict=True)
        return np.stack([x._decode_coordinate(coordinates) for x, coordinates in pairs], 1)

    def build_settings(self, values: np.ndarray) -> PyTree:
        """Convert `values` of shape (trials, ranges) to settings, adding the fixed numbers."""
        columns = dict(zip(self.ranges, values.T, strict=True))
        leaves = (
            columns[i] if i in columns else np.full(len(values), x)
            for i, x in enumerate(self._values)
        )
        return jax.tree.unflatten(self._treedef, leaves)

    def to_settings(self, points: np.ndarray) -> PyTree:
        return self.build_settings(self.to_values(points))

    def rank_points(self, points: np.ndarray) -> np.ndarray:
        return (points * self.is_regularizer).sum(1)

    def _get_setting(self, coordinates: float | np.ndarray) -> PyTree:
        points = np.broadcast_to(coordinates, (1, len(self.ranges)))
        return jax.tree.map(lambda x: x[0], self.to_settings(points))

    def get_extreme_settings(self) -> list[PyTree]:
        return [self._get_setting(0.0), self._get_setting(1.0)]

    def get_typical_setting(self) -> PyTree:
        return self._get_setting(np.linspace(0.6, 0.4, len(self.ranges)))

    def get_off_values(self) -> dict[int, float]:
        return {i: x.off for i, x in self.ranges.items() if x.off is not None}

    def to_json(self) -> list[object]:
        return [
            [self.names[i], x.low, x.high, x.log, x.off] if i in self.ranges else float(x)
            for i, x in enumerate(self._values)
        ]


type Plan = GridPlan | SearchPlan


def _has_range(strengths: PyTree) -> bool:
    return any(isinstance(x, Between) for x in jax.tree.leaves(strengths))


def get_setting_names(setting: PyTree) -> list[str]:
    """Return the name of each leaf of one `setting`."""
    return [x.path or "strength" for x in flatten_with_paths(setting) if x.value is not None]


def make_plan(name: str, strengths: PyTree, trials: int | None, key: jax.Array) -> Plan:
    """Return a `SearchPlan` if the argument `name` has a range, and otherwise a `GridPlan`."""
    if not _has_range(strengths):
        if trials is not None:
            raise ValueError(
                f"trials={trials} requires a range in {name}, which has none. Omit trials "
                "to run every listed strength, or pass a range such as jaxreg.between(0, 1)."
            )
        return GridPlan(_validate_grid(name, strengths))
    if trials is None:
        raise ValueError(f"Ranges in {name} require trials. For example, pass trials=25.")
    check_count("trials", trials)
    return SearchPlan(name, strengths, int(trials), gather_to_numpy(key).tolist())


def grid(**values: ArrayLike) -> dict[str, np.ndarray]:
    """Build the Cartesian product of the named values, as `strengths` for `tune`.

    Args:
        values: The values to evaluate for each setting, by name.

    Returns:
        A dict with an array for each name, which has one entry per combination. The last name
        varies fastest.

    Examples:
        >>> grid(strength=[0.1, 1.0], rate=[0.0, 0.5])
        {'strength': array([0.1, 0.1, 1. , 1. ]), 'rate': array([0. , 0.5, 0. , 0.5])}
    """
    if names := [name for name, x in values.items() if _has_range(x)]:
        raise TypeError(
            f"grid takes lists, but {names[0]!r} is a range. Pass ranges to tune in a dict."
        )
    rows = list(itertools.product(*map(np.atleast_1d, values.values())))
    return {name: np.array([row[i] for row in rows]) for i, name in enumerate(values)}


def _validate_grid(name: str, strengths: PyTree) -> PyTree:
    """Convert a list of settings, or a pytree of lists, to finite arrays of equal length."""
    if isinstance(strengths, list) and strengths and isinstance(strengths[0], (dict, tuple)):
        strengths = jax.tree.map(lambda *values: np.array(values), *strengths)
    # A tuple of numbers is a list of strengths. Any other tuple is a pytree node.
    is_node = isinstance(strengths, tuple) and not all(map(np.isscalar, strengths))
    settings = jax.tree.map(np.asarray, convert_lists_to_arrays(strengths, keep_tuples=is_node))
    leaves = flatten_with_paths(settings)
    if len({leaf.shape[:1] for leaf in leaves}) != 1 or leaves[0].shape[:1] in ((), (0,)):
        shapes = ", ".join(f"{leaf.label} {leaf.shape}" for leaf in leaves)
        raise ValueError(
            f"{name} must be a non-empty list, or a pytree of lists of equal length, got "
            f"{shapes}. For all combinations, use jaxreg.grid."
        )
    for leaf in leaves:
        FINITE.check(name, leaf.value)
    return settings
