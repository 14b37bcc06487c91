"""`Diagnosis`: what a search gained and from which regularizers, and its printed report."""

import dataclasses
import textwrap
from typing import Literal

import numpy as np
import scipy

from jaxreg._core import escape_control_characters, format_table
from jaxreg.tuning._gain_estimator import Estimate

type Verdict = Literal[
    "helps", "hurts", "unclear", "off", "no effect", "needed", "no regularizer"
]
type Fit = Literal["overfits", "underfits", "balanced", "unknown"]

# The false positive rate of 5% is split equally between the overall gain and all effects.
_SIGNIFICANCE = 0.025
# A gain below this fraction of the score is "unclear", even if it is significant.
_MIN_RELATIVE_GAIN = 1e-3
_GAIN_DESCRIPTIONS = {
    "helps": "a clear gain",
    "hurts": "a clear loss: train without it",
    "unclear": "which is slight or could be chance",
}
_ADVICE = {
    "overfits": "It still overfits. More data or another kind of regularizer may gain more.",
    "underfits": "It underfits: less regularization does better.",
    "balanced": "That is no clear sign of overfitting. If the score is too poor, a larger "
    "model or a longer run may help.",
    "unknown": "To see whether it still overfits, return a train_score too.",
}


@dataclasses.dataclass(frozen=True)
class Effect:
    """The contribution of one range to the best trial of a search.

    Attributes:
        best: The value of the setting in the best trial.
        gain: How much worse the score is with this setting off and the others at their best
            values. NaN if the setting is no regularizer.
        error: The standard error of `gain`, over rows and keys.
        verdict: "helps" or "hurts" if `gain` exceeds 0.1% of the score and passes a t-test, at
            2.5% for all effects together, and otherwise "unclear". The special cases are "off"
            if the setting is off in the best trial, "no effect" if disabling it changes
            nothing, "needed" if the run diverges without it, and "no regularizer" if its range
            has `off=None`, or its `off` value is invalid or prevents learning.
        edge: "low" or "high" if `best` is within 5% of that bound of the range, and a better
            value could lie beyond it. Otherwise None.

    Examples:
        >>> jaxreg.Effect(0.2, 0.015, 0.004, "helps", None).verdict
        'helps'
    """

    best: float
    gain: float
    error: float
    verdict: Verdict
    edge: Literal["low", "high"] | None


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """The gain of a search, and its sources. It prints as a report; `plot.diagnosis` draws it.

    Scores are values of `monitor`. A positive gain is an improvement, whether the score is
    minimized or maximized. Gains are measured on runs with new keys, which took no part in the
    selection. Errors are standard errors over those keys and over the held-out rows, which are
    assumed to be independent.

    Attributes:
        monitor: The value that selected the best trial: "loss" or the name of a metric.
        best_score: The validation score of the best trial. It is optimistic, because the same
            rows and the same key selected that trial.
        corrected_score: The expected score of a new run of the best setting on new rows. It is
            not a test score. NaN if one of the new runs diverged.
        score_error: The standard error of `corrected_score`.
        train_score: The score of the best trial on its training rows, in evaluation mode.
        unregularized_score: The mean validation score with every regularizer off. NaN if one
            of those runs diverged, or if no range is a regularizer.
        unregularized_train_score: The mean score of those runs on their training rows.
        gain: The improvement of the best setting over no regularization, corrected for the
            optimism of the selection.
        gain_error: The standard error of `gain`.
        verdict: "helps" or "hurts" if `gain` exceeds 0.1% of the score and passes a t-test at
            2.5%. Otherwise "unclear".
        key_count: The number of new keys with which the best setting and the unregularized
            setting were each trained.
        effects: An `Effect` for each range, by name.
        fit: "overfits" if the best trial is significantly better on its training rows, unless
            `verdict` is "hurts". Else "underfits" if less regularization is significantly
            better. Otherwise "balanced": scores cannot distinguish a model that is too small
            from one that has reached the noise level of the data. It is "unknown" instead if
            `train_score` is NaN, because the function of `tune_function` returned none.
        has_row_errors: False for `tune_function`, which sees no rows. Its errors then cover
            only the keys, and its gains hold for the validation data that selected the trial.

    Examples:
        >>> x, y = np.ones((4, 1)), np.ones(4)
        >>> result = jaxreg.tune(
        ...     lambda w, batch, key: (batch[0] @ w - batch[1]) ** 2, jnp.zeros(1),
        ...     lambda s: jaxreg.proximal(optax.sgd(0.1), jaxreg.L2(s)), (x, 2 * y),
        ...     validation=(x, y), strengths=jaxreg.between(0, 8), trials=10,
        ...     key=jax.random.key(0), epochs=50)
        >>> round(result.diagnosis.gain, 1), result.diagnosis.effects["strength"].verdict
        (1.0, 'helps')
    """

    monitor: str
    best_score: float
    corrected_score: float
    score_error: float
    train_score: float
    unregularized_score: float
    unregularized_train_score: float
    gain: float
    gain_error: float
    effects: dict[str, Effect]
    fit: Fit
    verdict: Verdict
    key_count: int
    has_row_errors: bool = True

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if "verdict" not in state:  # 0.2.0 used no new keys, and a normal test when printing.
            gain = Estimate(self.gain, self.gain_error, np.inf)
            vars(self).update(verdict=classify_gain(gain, self.best_score), key_count=0)

    def _rank_effects(self) -> dict[str, Effect]:
        """Return `effects` in the order of decreasing gain, with NaN ranked as 0."""
        return dict(sorted(self.effects.items(), key=lambda x: -np.nan_to_num(x[1].gain)))

    def _describe_correction(self) -> str:
        if np.isnan(self.corrected_score):
            return (
                "With another key, the same setting diverged or failed. Lower the learning "
                "rate, and search again."
            )
        correction = ", and corrected for the choice," if self.has_row_errors else ""
        return (
            f"With {self.key_count} new keys{correction} it is about "
            f"{_format_estimate(self.corrected_score, self.score_error)}. For a held-out "
            "score, use rows that the search never saw."
        )

    def _describe_gain(self) -> str:
        if all(x.verdict == "no regularizer" for x in self.effects.values()):
            return (
                "No range could be switched off, so there is nothing to compare with. If a "
                "value other than 0 switches one off, pass it as between(..., off=)."
            )
        if np.isnan(self.unregularized_score):
            return "Without regularization, a run diverged."
        baseline = f"Without regularization it is {self.unregularized_score:.4g}."
        if np.isnan(self.gain):
            return baseline
        gain = _format_estimate(self.gain, self.gain_error)
        if not self.has_row_errors and np.isnan(self.gain_error):
            return (
                f"{baseline} The gain is {gain}, but every key gave the same score, so chance "
                "cannot be ruled out. Seed the training from key."
            )
        scope = "" if self.has_row_errors else " The error covers the keys, but not the data."
        return f"{baseline} The gain is {gain}, {_GAIN_DESCRIPTIONS[self.verdict]}.{scope}"

    def __repr__(self) -> str:
        monitor, advice = escape_control_characters(self.monitor), _ADVICE[self.fit]
        training = f"On its training rows the best trial scores {self.train_score:.4g}."
        paragraphs = [
            f"Best validation {monitor}: {self.best_score:.4g}. That is optimistic, since the "
            f"same rows chose it. {self._describe_correction()}",
            self._describe_gain(),
            advice if np.isnan(self.train_score) else f"{training} {advice}",
        ]
        rows = (
            (name, f"{x.best:.3g}", _format_estimate(x.gain, x.error), x.verdict, x.edge or "")
            for name, x in self._rank_effects().items()
        )
        table = format_table(("setting", "best", "gain over off", "verdict", "edge"), rows)
        return "\n".join([*(textwrap.fill(x, 96) for x in paragraphs), "", table])


def classify_gain(gain: Estimate, score: float, comparison_count: int = 1) -> Verdict:
    """Apply a two-sided t-test to `gain`, Bonferroni-corrected for `comparison_count` tests."""
    probability = 1 - _SIGNIFICANCE / 2 / comparison_count
    quantile = scipy.special.stdtrit(gain.degrees_of_freedom, probability)
    limit = np.maximum(quantile * gain.error, _MIN_RELATIVE_GAIN * abs(score))
    return "helps" if gain.value > limit else "hurts" if gain.value < -limit else "unclear"


def _format_estimate(value: float, error: float) -> str:
    """Format `value ± error`, rounding both to two significant digits of `error`."""
    if np.isnan(value):
        return "-"
    if not error > 1e-6 * abs(value):
        return f"{value:.4g}"
    decimals = 1 - int(np.floor(np.log10(error)))
    if not 0 <= decimals <= 6:
        return f"{value:.3g} ± {error:.2g}"
    return f"{value:z.{decimals}f} ± {error:.{decimals}f}"
