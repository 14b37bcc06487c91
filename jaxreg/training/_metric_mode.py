"""Decides the *mode* of a metric: "min" if lower values are better, and "max" if higher are."""

import re

from jaxreg.training._early_stopping import EarlyStopping, Mode, check_mode

_SCORE_WORD = re.compile(
    r"(acc|accuracy|correct|auc|auroc|f1|mcc|precision|recall|r2|m?iou|dice|psnr|ssim|bleu)\d*"
)
_ERROR_WORD = re.compile(r"loss|err|errors?|mae|r?mse|nll|perplexity")
_NEGATION_WORD = re.compile(r"minus|neg|not|non|gap|drop")


def _split_words(metric: str) -> list[str]:
    return re.split(r"[^a-z0-9]+", metric.lower())


def infer_mode(metric: str) -> Mode | None:
    """Return the mode that the name `metric` implies, or None if it is unknown or negated."""
    is_negated, is_error, is_score = (
        any(map(pattern.fullmatch, _split_words(metric)))
        for pattern in (_NEGATION_WORD, _ERROR_WORD, _SCORE_WORD)
    )
    return None if is_negated else "min" if is_error else "max" if is_score else None


def resolve_mode(
    monitor: str, mode: Mode | None, stopper: EarlyStopping | None
) -> tuple[Mode, EarlyStopping | None]:
    """Return the mode for the metric `monitor`, and `stopper` with that mode.

    An explicit `mode` or `stopper.mode` takes precedence over the name. The default is "min".
    """
    stopper_mode, inferred_mode = stopper and stopper.mode, infer_mode(monitor)
    if mode and stopper_mode and mode != stopper_mode:
        raise ValueError(f"mode is {mode!r}, but early_stopping has mode {stopper_mode!r}.")
    mode = mode or stopper_mode or inferred_mode or "min"
    check_mode(mode)
    if mode == "max" and monitor == "loss":
        raise ValueError("mode='max' would keep the worst loss. Name a metric with monitor=.")
    # Only a name that ends in a score word, as "top5_accuracy" does, is certainly a score.
    is_score = inferred_mode == "max" and _SCORE_WORD.fullmatch(_split_words(monitor)[-1])
    if mode == "min" and is_score:
        raise ValueError(f"mode='min' would keep the worst {monitor!r}. Pass mode='max'.")
    return mode, stopper and stopper._replace(mode=mode)
