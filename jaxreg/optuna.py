"""An Optuna sampler that runs the search of `tune` on a study's storage and workers.

The sampler keeps no history. For each trial it converts the study's other trials to points in
the unit cube, and passes them to `propose_point`.
"""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxreg._core import PyTree, require_extra
from jaxreg.tuning import Between, between, propose_initial_point, propose_point

with require_extra("optuna", "jaxreg.optuna"):
    from optuna.distributions import (
        BaseDistribution,
        FloatDistribution,
        IntDistribution,
    )
    from optuna.samplers import BaseSampler, TPESampler
    from optuna.study import Study, StudyDirection
    from optuna.trial import BaseTrial, FrozenTrial, TrialState

__all__ = ["Sampler"]

type _Params = dict[str, Any]


class Sampler(BaseSampler):
    """An Optuna sampler that proposes trials as `tune` does.

    It reads all history from the study, so any number of workers can use equal samplers on one
    storage. Optuna's TPE chooses the categorical parameters, and those that only some trials
    have. A failed, pruned or infeasible trial ranks as the worst, as does an infinite value.
    The optional user attribute "train_score" of a trial, a score on the training data,
    helps the search to trade one regularizer for another.

    Args:
        seed: A non-negative integer. Workers may share it, since each trial's random numbers
            also depend on the trial's number.
        space: A pytree of ranges from `between` and fixed values, for `suggest_setting`. A
            parameter that is named by the path of a range has that range's `off`. Any other
            float is a regularizer if its lower bound is at least 0, and an integer is not.

    Examples:
        >>> import optuna
        >>> study = optuna.create_study(sampler=jaxreg.optuna.Sampler(seed=0))
        >>> study.optimize(lambda trial: (trial.suggest_float("rate", 0, 1) - 0.5) ** 2, 12)
        >>> round(study.best_params["rate"], 1)
        0.5
    """

    def __init__(self, seed: int = 0, *, space: PyTree = None) -> None:
        if not isinstance(seed, (int, np.integer)) or seed < 0:
            raise ValueError(f"seed must be a non-negative integer, got {seed!r}.")
        self._seed, self._space = int(seed), space
        self._ranges = {
            _format_name(path): x
            for path, x in jax.tree.leaves_with_path(space)
            if isinstance(x, Between)
        }
        if space is not None and not self._ranges:
            raise ValueError(
                f"space has no range, got {space!r}. Pass a dict such as "
                "{'dropout': jaxreg.between(0, 0.5)}, or omit space."
            )

    def suggest_setting(self, trial: BaseTrial) -> PyTree:
        """Suggest a float for each range of `space`, under the range's path.

        Args:
            trial: The running trial, or a finished one such as `study.best_trial`.

        Returns:
            `space`, with a Python float in place of each range.

        Examples:
            >>> import optuna
            >>> sampler = jaxreg.optuna.Sampler(space={"rate": jaxreg.between(0, 1), "size": 8})
            >>> setting = sampler.suggest_setting(optuna.create_study(sampler=sampler).ask())
            >>> 0 < setting["rate"] < 1, setting["size"]
            (True, 8)
        """
        if self._space is None:
            raise ValueError("suggest_setting requires ranges. Pass space= to the Sampler.")

        def suggest_value(path: jax.tree_util.KeyPath, x: object) -> object:
            if not isinstance(x, Between):
                return x
            return trial.suggest_float(_format_name(path), x.low, x.high, log=x.log)

        return jax.tree.map_with_path(suggest_value, self._space)

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        """Refuse a multi-objective study.

        :meta private:
        """
        if (count := len(study.directions)) > 1:
            raise ValueError(
                f"jaxreg.optuna.Sampler optimizes one objective, but the study has {count}. "
                "Return one score, or use optuna.samplers.NSGAIISampler."
            )

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        """Return the parameters that all complete trials have, with their latest bounds.

        :meta private:
        """
        finished = [x for x in study.get_trials(deepcopy=False) if x.state.is_finished()]
        # An unsuccessful trial may have ended before it suggested all of its parameters.
        trials = [x for x in finished if x.state == TrialState.COMPLETE]
        trials = trials or sorted(finished, key=lambda x: len(x.params))[-1:]
        return {
            name: distribution
            for name, distribution in sorted(trials[-1].distributions.items() if trials else [])
            if not distribution.single() and all(name in x.params for x in trials)
        }

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> _Params:
        """Propose the parameters of `search_space` jointly.

        :meta private:
        """
        axes = [self._make_axis(name, x) for name, x in search_space.items()]
        if all(axis.bounds is None for axis in axes):
            return {}
        trials = study.get_trials(deepcopy=False)
        finished = _select_finished_trials(trials, axes)
        results = _get_results(finished, study.direction)
        history = [x.params for x in finished]
        last_finished = max((x.number for x in finished), default=-1)
        # Later trials are omitted, because they already avoid this one.
        for other in trials:
            if other.state == TrialState.RUNNING and other.number < trial.number:
                if _has_params(other, axes):
                    history.append(other.params)
                elif other.number > last_finished and not _get_enqueued_params(other):
                    # Its worker has not stored its parameters yet, so repeat its proposal.
                    history.append(self._propose_params(study, other, axes, history, results))
        return self._propose_params(study, trial, axes, history, results)

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        """Propose a categorical or conditional parameter, or one of a study without results.

        :meta private:
        """
        rng = np.random.default_rng([self._seed, trial.number, zlib.crc32(param_name.encode())])
        axis = self._make_axis(param_name, param_distribution)
        earlier = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        if axis.bounds is not None and not any(param_name in x.params for x in earlier):
            point = propose_initial_point(trial.number, np.array([axis.is_regularizer]), rng)
            return axis.decode_coordinates(point).item()
        fallback = TPESampler(seed=int(rng.integers(2**32)), multivariate=False)
        return fallback.sample_independent(study, trial, param_name, param_distribution)

    def _make_axis(self, name: str, distribution: BaseDistribution) -> "_Axis":
        if not isinstance(distribution, (FloatDistribution, IntDistribution)):
            return _Axis(name, distribution, None)
        off: Any = "auto" if isinstance(distribution, FloatDistribution) else None
        if name in self._ranges:
            off = self._ranges[name].off
        bounds = between(distribution.low, distribution.high, distribution.log, off=off)
        return _Axis(name, distribution, bounds)

    def _propose_params(
        self,
        study: Study,
        trial: FrozenTrial,
        axes: list["_Axis"],
        history: list[_Params],
        results: list[tuple[float, float]],
    ) -> _Params:
        """Return the parameters of `trial`, given those of the finished and pending trials."""
        fixed = _get_enqueued_params(trial) | trial.params
        for axis in axes:
            if axis.name in fixed:
                axis.distribution.to_internal_repr(fixed[axis.name])  # Raises if it is invalid.
            elif axis.bounds is None:
                choice = self.sample_independent(study, trial, axis.name, axis.distribution)
                fixed[axis.name] = choice

        def project_points(points: np.ndarray) -> np.ndarray:
            columns = (
                np.full(len(x), axis.encode_values(fixed[axis.name]))
                if axis.name in fixed
                else axis.encode_values(axis.decode_coordinates(x))
                for axis, x in zip(axes, points.T, strict=True)
            )
            return np.column_stack(list(columns))

        points = [np.array([x.encode_values(row[x.name]) for x in axes]) for row in history]
        is_regularizer = np.array([x.is_regularizer for x in axes])
        rng = np.random.default_rng([self._seed, trial.number])
        point = propose_point(points, results, is_regularizer, rng, project=project_points)
        return {
            axis.name: fixed[axis.name]
            if axis.name in fixed
            else axis.decode_coordinates(x).item()
            for axis, x in zip(axes, point, strict=True)
        }


@dataclasses.dataclass(frozen=True)
class _Axis:
    """Converts between the values of one parameter and a coordinate of the unit cube.

    Attributes:
        distribution: Optuna's distribution of the parameter.
        bounds: The range of a numeric parameter, or None for a categorical one.
    """

    name: str
    distribution: Any
    bounds: Between | None

    @property
    def is_regularizer(self) -> bool:
        return self.bounds is not None and self.bounds.off is not None

    def encode_values(self, values: Any) -> np.ndarray:
        if self.bounds is None:
            choices = self.distribution.choices
            return np.array(choices.index(values) / (len(choices) - 1))
        return self.bounds._encode_value(values)

    def decode_coordinates(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the values at `coordinates`, rounded to the distribution's step."""
        assert self.bounds is not None
        values, x = self.bounds._decode_coordinate(coordinates), self.distribution
        if x.step is not None:
            values = np.minimum(x.low + x.step * np.round((values - x.low) / x.step), x.high)
        return values.astype(int) if isinstance(x, IntDistribution) else values


def _format_name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/") or "strength"


def _get_enqueued_params(trial: FrozenTrial) -> _Params:
    """Return the values that `Study.enqueue_trial` fixed, which may be invalid."""
    return trial.system_attrs.get("fixed_params", {})


def _has_params(trial: FrozenTrial, axes: list[_Axis]) -> bool:
    return all(axis.name in trial.params for axis in axes)


def _select_finished_trials(
    trials: Sequence[FrozenTrial], axes: list[_Axis]
) -> list[FrozenTrial]:
    """Return the finished trials that have all `axes`, except failures that were retried."""
    failed = TrialState.FAIL
    return [
        trial
        for trial in trials
        if trial.state.is_finished() and _has_params(trial, axes)
        if trial.state != failed
        or not any(x.state != failed and x.params == trial.params for x in trials)
    ]


def _get_results(
    trials: Sequence[FrozenTrial], direction: StudyDirection
) -> list[tuple[float, float]]:
    """Return each trial's value and training score, signed so that lower is better."""
    results = np.full((len(trials), 2), np.nan)
    has_train_scores = True
    for row, trial in zip(results, trials, strict=True):
        is_feasible = all(x <= 0 for x in trial.constraints.values())
        if trial.state == TrialState.COMPLETE and is_feasible:
            row[0] = trial.value
            if (train_score := trial.user_attrs.get("train_score")) is None:
                has_train_scores = False
            elif np.ndim(train_score) or np.asarray(train_score).dtype.kind in "OSU":
                raise TypeError(
                    f"The user attribute 'train_score' of trial {trial.number} must be a "
                    f"number, got {train_score!r}. Store other values under another key."
                )
            else:
                row[1] = train_score
    # `propose_point` would take a missing training score for a diverged run.
    if not has_train_scores:
        results[:, 1] = np.nan
    sign = 1 if direction == StudyDirection.MINIMIZE else -1
    return np.where(np.isfinite(results), sign * results, np.nan).tolist()
