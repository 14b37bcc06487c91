"""Diagnoses a search by retraining its best setting with regularizers switched off.

An *ablation* is the best setting with some ranges at their off values, given as a boolean mask
over the ranges. The *baseline* is the ablation with all regularizers off. Ablations run with
new keys, numbered by `key_index`, that took no part in the selection.
"""

import dataclasses
import itertools
import json
from collections.abc import Sequence

import jax
import numpy as np

from jaxreg.tuning._between import Between
from jaxreg.tuning._diagnosis import Diagnosis, Effect, Fit, Verdict, classify_gain
from jaxreg.tuning._gain_estimator import Estimate, GainEstimator, ReplicateScores
from jaxreg.tuning._plans import SearchPlan
from jaxreg.tuning._result import Tuning
from jaxreg.tuning._runner import TrialOutcome
from jaxreg.tuning._study import Study

_UNKNOWN, _ZERO = Estimate(np.nan, np.nan, np.nan), Estimate(0.0, 0.0, np.inf)
# A run has failed to learn if its training loss fell by less than 25% of the best trial's
# decrease. The test applies only if that decrease exceeds 10% of the initial loss.
_MIN_RELATIVE_DECREASE, _MIN_BEST_DECREASE = 0.25, 0.1
# The smallest generalization gap that counts as overfitting, relative to the validation error.
_MIN_RELATIVE_GAP = 0.1
_TRIALS_PER_KEY, _MIN_KEYS, _MAX_KEYS = 8, 3, 8


@dataclasses.dataclass(frozen=True)
class _Ablations:
    """Runs ablations, and caches their outcomes in `study`.

    Attributes:
        best_values: The value of each range in the best trial.
        off_values: The off value of each range, or NaN if it has none.
    """

    study: Study
    plan: SearchPlan
    best_values: np.ndarray
    off_values: np.ndarray

    def run_ablations(self, masks: np.ndarray, key_index: int) -> list[TrialOutcome]:
        """Return an outcome for each row of `masks`, which are True where a range is off."""
        runner, cache, bar = self.study.runner, self.study.ablations, self.study.bar
        rows = np.where(masks, self.off_values, self.best_values)
        names = [json.dumps([key_index, row.tolist()]) for row in rows]
        missing = {name: rows[i] for i, name in enumerate(names) if name not in cache}
        if bar is not None and missing:
            bar.total += len(missing)
            bar.set_description("diagnosis")
        for batch in itertools.batched(missing, runner.width * runner.thread_count):
            settings = self.plan.build_settings(np.array([missing[name] for name in batch]))
            outcomes, _ = runner.run_settings(settings, key_index=key_index)
            cache.update(zip(batch, outcomes, strict=True))
            self.study.save()
            if bar is not None:
                bar.update(len(batch))
        return [cache[name] for name in names]

    def is_valid_ablation(self, mask: np.ndarray) -> bool:
        settings = self.plan.build_settings(np.where([mask], self.off_values, self.best_values))
        return self.study.runner.is_valid_setting(jax.tree.map(lambda x: x[0], settings))

    def find_regularizers(self, best: TrialOutcome) -> tuple[np.ndarray, list[TrialOutcome]]:
        """Return which ranges act as regularizers, and the outcome with each one alone off.

        A range is no regularizer if its off value is invalid or prevents learning, as a
        learning rate of 0 does. `best` is the outcome of the best trial.
        """
        runner, masks = self.study.runner, np.diag(self.plan.is_regularizer)
        if runner.checks_off_values:
            masks &= list(map(self.is_valid_ablation, masks))
        # The baseline and the best setting are needed next, so add them to the same rounds.
        all_masks = np.vstack([masks, masks.any(0), np.zeros_like(masks[0])])
        *outcomes, baseline, replicate = self.run_ablations(all_masks, 0)
        if runner.group_weights is None:
            is_essential = self._find_essential_ranges(replicate, outcomes, baseline)
            return masks.any(0) & ~is_essential, outcomes
        initial_loss = runner.compute_initial_loss(
            self.plan.build_settings(self.best_values[None])
        )
        best_decrease = initial_loss - runner.get_training_loss(best)
        is_measurable = best_decrease > _MIN_BEST_DECREASE * abs(initial_loss)

        def is_regularizer(mask: np.ndarray, outcome: TrialOutcome) -> bool:
            decrease = initial_loss - runner.get_training_loss(outcome)
            if np.isnan(decrease):
                return self.is_valid_ablation(mask)
            is_slow = is_measurable and decrease < _MIN_RELATIVE_DECREASE * best_decrease
            return not (is_slow or decrease == 0 != best_decrease)

        return masks.any(0) & list(map(is_regularizer, masks, outcomes)), outcomes

    def _find_essential_ranges(
        self, best: TrialOutcome, outcomes: list[TrialOutcome], baseline: TrialOutcome
    ) -> np.ndarray:
        """Return which ranges prevent learning when off, without the loss before training.

        Without such a range, the run raises; or its training score is worse than both scores of
        `best`; or the other regularizers, which do change the score of `best`, have no effect.
        """
        is_regularizer, get_objective = (
            self.plan.is_regularizer,
            self.study.runner.get_objective_value,
        )
        limit = np.fmax(get_objective(best), get_objective(best, "fitted"))
        limit += _MIN_RELATIVE_GAP * abs(limit)
        has_failed = [bool(x.error) or get_objective(x, "fitted") > limit for x in outcomes]
        scores = np.array(list(map(get_objective, outcomes)))
        is_tied = is_regularizer & (scores == get_objective(baseline))
        if is_tied.sum() != 1 or np.all(scores[~is_tied] == get_objective(best)):
            return np.array(has_failed)
        # An accuracy can tie by chance, so repeat the run at the others' strongest values.
        (strongest,) = self.plan.to_values(np.ones((1, len(is_tied))))
        values = np.where(is_regularizer, strongest, self.best_values)
        ablations = dataclasses.replace(self, best_values=values)
        (outcome,) = ablations.run_ablations(is_tied[None], 0)
        return has_failed | (is_tied & (get_objective(outcome) == get_objective(baseline)))


def run_study(study: Study, diagnose: bool) -> Tuning:
    """Run the trials of `study`, and return their result without a model."""
    study.run_trials()
    result = study.summarize_trials()
    if not (diagnose and isinstance(study.plan, SearchPlan)):
        return result
    diagnosis = _diagnose_search(study, study.plan, result.best_index)
    return dataclasses.replace(result, diagnosis=diagnosis)


def _diagnose_search(study: Study, plan: SearchPlan, best_index: int) -> Diagnosis:
    """Run the best setting and the baseline with several keys, and other ablations with one."""
    runner, best_trial = study.runner, study.outcomes[best_index]
    sign, get_objective = runner.sign, runner.get_objective_value
    (values,) = plan.to_values(study.points[best_index][None])
    off_values = np.array([x.off for x in plan.ranges.values()], float)
    ablations = _Ablations(study, plan, values, off_values)
    is_regularizer, single_ablations = ablations.find_regularizers(best_trial)
    key_count = int(np.clip(len(study.outcomes) // _TRIALS_PER_KEY, _MIN_KEYS, _MAX_KEYS))
    masks = np.stack([np.zeros_like(is_regularizer), is_regularizer])
    replicates = (ablations.run_ablations(masks, key_index) for key_index in range(key_count))
    best, baseline = zip(*replicates, strict=True)

    sums = np.array([x.by_group for x in study.outcomes if np.isfinite(get_objective(x))])
    estimator = GainEstimator(sign * sums, sign * best_trial.by_group, runner.group_weights)

    def average_objective(runs: Sequence[TrialOutcome], prefix: str = "validation") -> float:
        return float(np.mean([get_objective(x, prefix) for x in runs]))

    def stack_scores(runs: Sequence[TrialOutcome]) -> ReplicateScores:
        by_fold = np.array([x.means[f"validation_{runner.monitor}"] for x in runs])
        fractions = runner.fold_weights / runner.fold_weights.sum()
        by_group = np.array([x.by_group for x in runs])
        return ReplicateScores(sign * by_group, sign * fractions * by_fold)

    def estimate_gain(runs: Sequence[TrialOutcome]) -> Estimate:
        if np.isnan(average_objective(best) + average_objective(runs)):
            return _UNKNOWN
        return estimator.estimate_gain(stack_scores(best), stack_scores(runs))

    is_stable = np.isfinite(average_objective(best))
    score = estimator.estimate_score(stack_scores(best)) if is_stable else _UNKNOWN
    is_on = is_regularizer & (values != off_values)
    gain = estimate_gain(baseline) if is_on.any() else _ZERO
    gain = gain if is_regularizer.any() else _UNKNOWN

    def measure_effect(index: int, bounds: Between) -> Effect:
        # If only one regularizer is on, its ablation is the baseline, which has more keys.
        runs = baseline if is_on.sum() == 1 else (single_ablations[index],)
        verdict: Verdict
        if not is_regularizer[index]:
            estimate, verdict = _UNKNOWN, "no regularizer"
        elif not is_on[index]:
            estimate, verdict = _ZERO, "off"
        elif all(map(_are_outcomes_equal, runs, best)):
            estimate, verdict = _ZERO, "no effect"
        elif is_stable and all(np.isnan(get_objective(x)) for x in runs):
            estimate, verdict = _UNKNOWN, "needed"
        else:
            estimate = estimate_gain(runs)
            verdict = classify_gain(estimate, score.value, int(is_on.sum()))
        edge = bounds._find_edge(values[index])
        return Effect(float(values[index]), estimate.value, estimate.error, verdict, edge)

    effects = [measure_effect(i, bounds) for i, bounds in enumerate(plan.ranges.values())]
    verdict = classify_gain(gain, score.value)
    best_score, train_score = get_objective(best_trial), get_objective(best_trial, "fitted")
    # The error of a maximized score is its distance from 1, or 0 if the score exceeds 1.
    error = abs(best_score) if sign > 0 else max(1 + best_score, 0)
    has_gap = best_score - train_score > np.fmax(2 * score.error, _MIN_RELATIVE_GAP * error)
    fit: Fit = "unknown" if np.isnan(train_score) else "balanced"
    if has_gap and verdict != "hurts":
        fit = "overfits"
    elif "hurts" in (verdict, *(x.verdict for x in effects)):
        fit = "underfits"
    baseline_sign = sign if is_regularizer.any() else np.nan
    return Diagnosis(
        monitor=runner.monitor,
        best_score=sign * best_score,
        corrected_score=sign * score.value,
        score_error=score.error,
        train_score=sign * train_score,
        unregularized_score=baseline_sign * average_objective(baseline),
        unregularized_train_score=baseline_sign * average_objective(baseline, "fitted"),
        gain=gain.value,
        gain_error=gain.error,
        effects=dict(zip(plan.names.values(), effects, strict=True)),
        fit=fit,
        verdict=verdict,
        key_count=key_count,
        has_row_errors=runner.group_weights is not None,
    )


def _are_outcomes_equal(first: TrialOutcome, second: TrialOutcome) -> bool:
    """Return whether both runs have finished with the same scores. A missing score is NaN."""
    pairs = zip(*(jax.tree.leaves(x[:3]) for x in (first, second)), strict=True)
    is_finite = np.isfinite(first.means["validation_loss"]).all()
    return bool(is_finite) and all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)
