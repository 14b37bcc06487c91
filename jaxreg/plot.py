"""Matplotlib plots. Each draws on the axes that you pass, or on new ones, and returns them."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxreg._core import (
    PyTree,
    Status,
    escape_control_characters,
    filter_arrays,
    get_leaf_values,
    require_extra,
)
from jaxreg.linear import CrossValidation, Model
from jaxreg.selection import Where, select_leaves
from jaxreg.solvers import Path
from jaxreg.training import Run
from jaxreg.tuning import Diagnosis, Effect, Tuning
from jaxreg.validation import ValidationResult, get_setting_columns

with require_extra("plot", "jaxreg.plot"):
    import matplotlib.pyplot as plt
    from matplotlib import ticker
    from matplotlib.axes import Axes
    from matplotlib.figure import FigureBase
    from matplotlib.lines import Line2D

__all__ = [
    "coefficient_path",
    "diagnosis",
    "learning_curves",
    "sparsity_by_layer",
    "validation_curve",
]

_MAX_LEGEND_ENTRIES = 10
_VERDICT_COLORS = {"helps": "C2", "hurts": "C3"}
_FIT_TITLES = {
    "overfits": "It still overfits",
    "underfits": "It underfits",
    "balanced": "No clear gap",
    "unknown": "",
}


def validation_curve(
    result: Tuning | CrossValidation, ax: Axes | None = None, *, setting: str | None = None
) -> Axes:
    """Plot the training and validation loss against strength, with a standard-error band.

    If `tune` selected by a metric, that metric is shown instead, without the band.

    Args:
        result: The result of `tune`, `tune_function` or `linear.cross_validate`.
        ax: The axes to draw on. By default, a new figure is created.
        setting: The name of the setting to show, if there are several. For a grid, the others
            are fixed at their best values. For a search, every trial is shown as a dot.

    Returns:
        The axes.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> x = np.random.default_rng(0).normal(size=(50, 3))
        >>> result = jaxreg.linear.cross_validate(x, 2 * x[:, 0], jaxreg.L1, [1.0, 0.1])
        >>> ax = validation_curve(result, Figure().subplots())
        >>> ax.get_xlabel(), ax.get_ylabel()
        ('strength', 'loss')
    """
    _check_result_type("validation_curve", result, Tuning, CrossValidation)
    columns = get_setting_columns(result.strengths)
    ranges = result.ranges if isinstance(result, Tuning) else {}
    varied_names = list(ranges or columns)
    name = setting or (varied_names[0] if len(varied_names) == 1 else None)
    if name not in columns:
        raise ValueError(f"setting= must be one of {list(columns)}, got {setting!r}.")
    values, is_shown = columns.pop(name), np.ones(len(result.validation_loss), bool)
    # In a search of several ranges, no two trials have the same values of the other settings.
    is_scatter = len(ranges) > 1
    for column in () if is_scatter else columns.values():
        is_shown &= column == column[result.best_index]
    order = np.flatnonzero(is_shown)[np.argsort(values[is_shown])]
    metric, curves = "loss", (result.train_loss, result.validation_loss, result.standard_error)
    if isinstance(result, Tuning) and (metric := result.monitor) != "loss":
        # A DatasetMetric has no training value.
        train = result.metrics.get(f"train_{metric}", result.scores * np.nan)
        curves = train, result.scores, np.zeros_like(train)
    x, (train, scores, error) = values[order], (curve[order] for curve in curves)

    ax = _get_or_create_axes(ax)
    style = "." if is_scatter else ".-"
    if np.isfinite(train).any():
        ax.plot(x, train, style, label="training")
    color = ax.plot(x, scores, style, label="validation")[0].get_color()
    if not is_scatter:
        ax.fill_between(x, scores - error, scores + error, color=color, alpha=0.2, linewidth=0)
    _mark_chosen_strengths(ax, result, np.where(is_shown, values, np.nan))
    if (failed := x[np.isnan(scores)]).size:
        heights = np.full(failed.size, 0.97)
        ax.plot(failed, heights, "rx", transform=ax.get_xaxis_transform(), label="failed")
    _format_strength_axis(ax, x, name)
    ax.set_ylabel(escape_control_characters(metric), parse_math=False)
    ax.legend()
    return ax


def learning_curves(run: Run, ax: Axes | None = None, *, metric: str = "loss") -> Axes:
    """Plot the loss or a metric of `fit` by epoch or step, and mark the kept and the last.

    Args:
        run: The result of `fit`.
        ax: The axes to draw on. By default, a new figure is created.
        metric: "loss", or the name of a metric that `loss_fn` returned.

    Returns:
        The axes.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> loss_fn = lambda w, batch, key: (batch[0] @ w - batch[1]) ** 2
        >>> data, key = (np.eye(2), np.array([1.0, 2.0])), jax.random.key(0)
        >>> run = jaxreg.fit(loss_fn, jnp.zeros(2), optax.sgd(0.5), data, key=key, epochs=3)
        >>> ax = learning_curves(run, Figure().subplots())
        >>> ax.get_xlabel(), ax.get_ylabel()
        ('epoch', 'loss')
    """
    _check_result_type("learning_curves", run, Run)
    if not {f"train_{metric}", f"validation_{metric}"} & run.history.keys():
        raise ValueError(f"metric={metric!r} is not in the history: {list(run.history)}.")
    ax = _get_or_create_axes(ax)
    unit, positions = run._get_positions()
    for prefix, label in (("train", "training"), ("validation", "validation")):
        if (scores := run.history.get(f"{prefix}_{metric}")) is not None:
            ax.plot(positions, scores, ".-" if len(positions) < 50 else "-", label=label)
    kept, last = np.r_[0, positions][[run.best_index + 1, -1]]
    if kept != last:
        ax.axvline(kept, color="gray", linestyle="--", label=f"kept: {unit} {kept}")
    if run.status != Status.COMPLETED:
        ax.axvline(last, color="gray", linestyle=":", label=run.status.replace("_", " "))
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    ax.set_xlabel(unit)
    ax.set_ylabel(escape_control_characters(metric), parse_math=False)
    ax.legend()
    return ax


def coefficient_path(
    path: Path | CrossValidation, ax: Axes | None = None, *, where: Where = None
) -> Axes:
    """Plot each coefficient against strength.

    The legend names the ten coefficients that are non-zero at the most strengths. For a linear
    model fitted with `standardize=True`, the standardized coefficients are drawn.

    Args:
        path: The result of `linear.path`, `linear.cross_validate` or `regularization_path`.
        ax: The axes to draw on. By default, a new figure is created.
        where: For `regularization_path`, the leaves to show. The default is the weights.

    Returns:
        The axes.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> path = jaxreg.linear.path([[0], [2]], [10, 14], jaxreg.L1, [2, 1, 0.5])
        >>> ax = coefficient_path(path, Figure().subplots())
        >>> [text.get_text() for text in ax.get_legend().get_texts()]
        ['x0']
    """
    _check_result_type("coefficient_path", path, CrossValidation, Path)
    result, path = (path, path.path) if isinstance(path, CrossValidation) else (None, path)
    strengths = np.asarray(path.strengths)
    names, coefficients = _flatten_coefficients(path._fits, where)
    nonzero_counts = np.count_nonzero(coefficients, 0)
    # Among coefficients with equal counts, the one with the larger magnitude is first.
    order = np.lexsort((-abs(coefficients).max(0), -nonzero_counts))
    named, unnamed = np.split(order[nonzero_counts[order] > 0], [_MAX_LEGEND_ENTRIES])

    legend_options: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
    if ax is not None:
        # A legend outside the caller's axes could cover a neighboring subplot.
        legend_options = {"loc": "lower right", "ncols": 3, "fontsize": "x-small"}
    ax = _get_or_create_axes(ax)
    ax.plot(strengths, coefficients[:, unnamed], color="lightgray", linewidth=0.7)
    lines = ax.plot(strengths, coefficients[:, named])
    marks = _mark_chosen_strengths(ax, result, strengths) if result else []
    if lines or marks:
        texts = [names[i] for i in named] + [x.get_label() for x in marks]
        labels = list(map(escape_control_characters, texts))
        legend = ax.legend(lines + marks, labels, **legend_options)
        plt.setp(legend.get_texts(), parse_math=False)
    _format_strength_axis(ax, strengths, "strength")
    is_standardized = isinstance(path._fits, Model) and path._fits._spread is not None
    ax.set_ylabel("standardized coefficient" if is_standardized else "coefficient")
    return ax


def _flatten_coefficients(fits: Any, where: Where) -> tuple[list[str], np.ndarray]:
    """Return the names of all coefficients, and their values of shape (strengths, names).

    `fits` is a `Model` or a `Solution`, stacked over the strengths.
    """
    if isinstance(fits, Model):
        by_feature = np.moveaxis(np.asarray(fits.coef), 1, 0)
        scales = np.ones(len(by_feature)) if fits._spread is None else fits._spread[0]
        features = zip(fits._names, np.asarray(scales), by_feature, strict=True)
        arrays = [(name, scale * x) for name, scale, x in features]
        if fits.classes and by_feature.ndim == 3:
            classes = list(enumerate(fits.classes))
            arrays = [(f"{name} for {c}", x[:, k]) for name, x in arrays for k, c in classes]
    else:
        params = filter_arrays(fits.params)
        leaves = select_leaves(jax.tree.map(lambda x: x[0], params), where)
        values = get_leaf_values(params)
        arrays = [(leaf.path, np.asarray(values[leaf.index])) for leaf in leaves]
    names = [f"{name}{list(i) or ''}" for name, x in arrays for i in np.ndindex(x.shape[1:])]
    return names, np.concatenate([x.reshape(len(x), -1) for _, x in arrays], 1)


def sparsity_by_layer(params: PyTree, ax: Axes | None = None, *, where: Where = None) -> Axes:
    """Plot a bar for the fraction of zeros in each selected leaf.

    Args:
        params: The parameter tree.
        ax: The axes to draw on. By default, a new figure is created.
        where: The leaves to show; see `select`. The default is the weights.

    Returns:
        The axes.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> ax = sparsity_by_layer({"kernel": jnp.eye(4)}, Figure().subplots())
        >>> [text.get_text() for text in ax.texts]
        ['75.0%']
    """
    leaves = select_leaves(filter_arrays(params), where)
    sparsities = [np.mean(np.asarray(leaf.value) == 0) for leaf in leaves]
    ax = _get_or_create_axes(ax, height=1 + 0.25 * len(leaves))
    bars = ax.barh(range(len(leaves)), sparsities)
    ax.bar_label(bars, [f"{x:.1%}" for x in sparsities], padding=3)
    _label_rows(ax, [leaf.path for leaf in leaves])
    ax.set(xlim=(0, 1.13), xticks=np.linspace(0, 1, 5), xlabel="zeros")
    ax.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    return ax


def diagnosis(result: Tuning, figure: FigureBase | None = None) -> FigureBase:
    """Plot a search: its trials, its generalization gap, each setting's gain, and the ranges.

    Error bars extend two standard errors to each side. The color of a bar shows its verdict,
    which has a stricter threshold.

    Args:
        result: The result of `tune` or `tune_function` with ranges.
        figure: The figure or subfigure to draw on. By default, a new figure is created.

    Returns:
        The figure.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> x, y = np.ones((4, 1)), np.ones(4)
        >>> result = jaxreg.tune(
        ...     lambda w, batch, key: (batch[0] @ w - batch[1]) ** 2, jnp.zeros(1),
        ...     lambda s: jaxreg.proximal(optax.sgd(0.1), jaxreg.L2(s)), (x, 2 * y),
        ...     validation=(x, y), strengths=jaxreg.between(0, 8), trials=6,
        ...     key=jax.random.key(0), epochs=50)
        >>> len(diagnosis(result, Figure()).axes)
        4
    """
    _check_result_type("diagnosis", result, Tuning)
    if (report := result.diagnosis) is None:
        raise ValueError(
            "result has no diagnosis, which requires ranges and diagnose=True. For a list of "
            "strengths, use plot.validation_curve."
        )
    effects = report._rank_effects()
    heights = 3.3, 1.2 + 0.28 * len(effects)
    if figure is None:
        figure = plt.figure(figsize=(10, sum(heights)), layout="constrained")
    elif not isinstance(figure, FigureBase):
        raise TypeError(f"figure must be a Matplotlib Figure, got {type(figure).__name__}.")
    axes = figure.subplots(2, 2, height_ratios=heights)
    _draw_trials(axes[0, 0], result, report)
    _draw_generalization_gap(axes[0, 1], report)
    _draw_effects(axes[1, 0], effects)
    _draw_ranges(axes[1, 1], result, effects)
    return figure


def _draw_trials(ax: Axes, result: Tuning, report: Diagnosis) -> None:
    """Draw the score of each trial in order, and the running best."""
    sign = 1 if result.mode == "min" else -1
    # `values` and `baseline` are signed so that lower is better.
    values = result._get_objective_values(result.monitor)
    values = np.where(np.isfinite(values), values, np.nan)
    trials, baseline = np.arange(len(values)), sign * report.unregularized_score
    # Outliers beyond `limit` would compress the y axis, so they are marked at its border.
    best = np.nanmin(values)
    limit = best + 2 * (np.fmax(baseline, np.nanquantile(values, 0.6)) - best)
    is_shown = values <= limit
    ax.plot(trials[is_shown], sign * values[is_shown], "o", color="C0", markersize=4, alpha=0.6)
    running_best = np.fmin.accumulate(values)
    running_best = np.where(running_best <= limit, running_best, np.nan)
    ax.step(trials, sign * running_best, where="post", color="C0", label="best so far")
    ax.plot(result.best_index, report.best_score, "*", color="C1", markersize=13)
    if np.isfinite(baseline):
        ax.axhline(sign * baseline, color="gray", linestyle="--", label="no regularization")
    ax.margins(y=0.12)
    for x, marker, color, label in (
        (trials[values > limit], "^" if sign > 0 else "v", "C0", "off the scale"),
        (trials[np.isnan(values)], "x", "C3", "failed" if result.errors else "diverged"),
    ):
        if x.size:
            y = np.full(x.size, 0.5 + sign * 0.47)
            ax.plot(x, y, marker, color=color, transform=ax.get_xaxis_transform(), label=label)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    ax.set(title="The search", xlabel="trial")
    ax.set_ylabel(f"validation {escape_control_characters(report.monitor)}", parse_math=False)
    ax.legend(fontsize="small")


def _draw_generalization_gap(ax: Axes, report: Diagnosis) -> None:
    """Draw the training and validation scores of the baseline and of the best trial."""
    train = [report.unregularized_train_score, report.train_score]
    validation = [report.unregularized_score, report.corrected_score]
    ax.vlines([0, 1], train, validation, "lightgray")
    if np.isfinite(train).any():
        ax.plot([0, 1], train, "s", color="gray", zorder=3, label="training rows")
    ax.plot(0, validation[0], "o", color="C0", label="validation rows")
    ax.errorbar(1, validation[1], 2 * report.score_error, fmt="o", color="C0", capsize=4)
    ax.plot(1, report.best_score, "*", color="C1", markersize=13, label="as chosen: optimistic")
    ax.set_xticks([0, 1], ["no regularization", "best trial"])
    title = _FIT_TITLES[report.fit]
    if np.isfinite(report.gain):
        error = f" ± {report.gain_error:.2g}" if np.isfinite(report.gain_error) else ""
        title = f"Gain {report.gain:.2g}{error}. {title}".removesuffix(". ")
    ax.set(title=title, xlim=(-0.25, 1.25))
    ax.set_ylabel(escape_control_characters(report.monitor), parse_math=False)
    ax.legend(fontsize="small", loc="upper center")


def _draw_effects(ax: Axes, effects: dict[str, Effect]) -> None:
    """Draw a bar for each measured gain, and the verdict as text for the other settings."""
    for row, effect in enumerate(effects.values()):
        if np.isnan(effect.gain) or effect.verdict in ("off", "no effect"):
            ax.text(0, row, f" {effect.verdict}", color="gray", verticalalignment="center")
        else:
            color = _VERDICT_COLORS.get(effect.verdict, "lightgray")
            ax.barh(row, effect.gain, xerr=np.nan_to_num(2 * effect.error), color=color)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(5))
    _label_rows(ax, list(effects))
    ax.set(title="What mattered", xlabel="gain over switching it off")


def _draw_ranges(ax: Axes, result: Tuning, effects: dict[str, Effect]) -> None:
    """Draw the position of each trial within each range, with a star for the best trial."""
    columns = get_setting_columns(result.strengths)
    for row, (name, effect) in enumerate(effects.items()):
        bounds = result.ranges[name]
        x = abs(bounds._encode_value(columns[name]) - bounds._encode_value(bounds.low))
        ax.plot(x, np.full(len(x), row), "|", color="C0", alpha=0.6)
        color = "C3" if effect.edge else "C1"
        ax.plot(x[result.best_index], row, "*", color=color, markersize=13)
    labels = [f"{k} {e.best:.2g}{' (edge)' if e.edge else ''}" for k, e in effects.items()]
    _label_rows(ax, labels)
    ax.set_xticks([0, 1], ["low", "high"])
    ax.set(title="Trials within each range", xlim=(-0.05, 1.05))


def _check_result_type(caller: str, result: object, *types: type) -> None:
    if not isinstance(result, types):
        expected = " or ".join(sorted(cls.__name__ for cls in types))
        raise TypeError(f"{caller} draws a {expected}, got {type(result).__name__}.")


def _get_or_create_axes(ax: Axes | None, height: float = 4) -> Axes:
    """Return `ax`, or if it is None the axes of a new figure of `height` inches."""
    if ax is None:
        return plt.subplots(figsize=(6.4, height), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one Matplotlib Axes, got {type(ax).__name__}.")
    return ax


def _mark_chosen_strengths(ax: Axes, result: ValidationResult, x: np.ndarray) -> list[Line2D]:
    """Draw vertical lines at `x[best_index]` and `x[one_se_index]`, unless they are NaN."""
    best, one_se = result.best_index, result.one_se_index
    marks = {one_se: ("one standard error", ":"), best: ("best", "--")}
    return [
        ax.axvline(x[i], color="gray", linestyle=style, label=f"{label}: {x[i]:.3g}")
        for i, (label, style) in marks.items()
        if not np.isnan(x[i])
    ]


def _format_strength_axis(ax: Axes, values: np.ndarray, name: str) -> None:
    """Label the x axis, and use a log scale if `values` span more than a factor of 20."""
    positive = values[values > 0]
    if positive.size and values.min() >= 0 and positive.max() > 20 * positive.min():
        if values.min() > 0:
            ax.set_xscale("log")
        else:
            ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(positive.min())))
            ax.set_xlim(-0.2 * positive.min(), 1.5 * positive.max())
    # Without parse_math=False, a dollar sign in the user's name would start a formula.
    ax.set_xlabel(escape_control_characters(name), parse_math=False)


def _label_rows(ax: Axes, names: Sequence[str]) -> None:
    """Label the y coordinates 0, 1, 2, ... with `names`, from the top down."""
    labels = list(map(escape_control_characters, names))
    ax.set_yticks(range(len(names)), labels, parse_math=False)
    ax.set_ylim(len(names) - 0.5, -0.5)
