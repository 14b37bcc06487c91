"""`Tuning`, the result of `tune` and `tune_function`, with its printed table and notes."""

import collections
import dataclasses
import textwrap

import numpy as np

from jaxreg._core import PyTree, escape_control_characters
from jaxreg.training import Mode, infer_mode
from jaxreg.tuning._between import Between
from jaxreg.tuning._diagnosis import Diagnosis
from jaxreg.validation import TableColumn, ValidationResult, get_setting_columns


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning(ValidationResult):
    """The result of `tune` or `tune_function`, with a row per setting. It prints as a table.

    The scores of the best row are optimistic, because the same data selected it. For
    `tune_function`, `monitor` is "score", and the losses hold the scores too.

    Attributes:
        strengths: The settings that were evaluated, one per row.
        train_loss: The training loss, averaged over the chosen epoch's steps and the folds.
        validation_loss: The held-out loss, averaged over the folds. NaN if a run diverged.
        standard_error: The standard error of `validation_loss` over the folds. It is 0 with
            a single validation set.
        fold_losses: The held-out losses, of shape (strengths, folds).
        best_index: The row of `best_strength`.
        one_se_index: The row of `one_se_strength`.
        metrics: The metrics, averaged like the losses, under `train_*` and `validation_*`.
        epochs: The mean number of epochs up to the chosen one, or with `eval_every`, of
            validations. None for `tune_function`.
        monitor: The value that selected the best row: "loss" or the name of a metric.
        mode: Whether `monitor` was minimized ("min") or maximized ("max").
        ranges: For a search, each range by name. It is empty for a grid.
        training_only: The names of the settings that smooth the labels or scale a penalty in
            the loss. They were disabled in evaluation, so all rows are scored by the same loss.
        diagnosis: For a search, a `Diagnosis`, unless `diagnose=False`. Otherwise None.
        params: The parameters for `best_strength`, or None with `refit=False`. For an NNX
            module, a module in inference mode. For `tune_function`, the model that it returned.
        state: The model state that belongs to `params`.
        steps: With `eval_every`, the mean number of steps up to the chosen model. Else None.
        errors: For `tune_function`, the exception of each trial that raised, as text, by row.

    Examples:
        >>> result = jaxreg.tune(
        ...     lambda w, batch, key: (batch[0] @ w - batch[1]) ** 2, jnp.zeros(1),
        ...     lambda s: jaxreg.proximal(optax.sgd(0.25), jaxreg.L2(s)),
        ...     (np.ones((4, 1)), np.ones(4)),
        ...     strengths=[0.0, 2.0], key=jax.random.key(0), epochs=20, folds=2)
        >>> result.validation_loss.round(3).tolist(), result.best_index
        ([0.0, 0.25], 0)
    """

    metrics: dict[str, np.ndarray]
    epochs: np.ndarray | None
    monitor: str
    mode: Mode
    ranges: dict[str, Between]
    training_only: tuple[str, ...]
    diagnosis: Diagnosis | None
    params: PyTree
    state: PyTree
    steps: np.ndarray | None = None
    errors: dict[int, str] = dataclasses.field(default_factory=dict)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"errors": {}} | state)  # 0.2.0 had no such field.

    @property
    def scores(self) -> np.ndarray:
        """For each setting, the validation value of `monitor`. NaN if a run failed."""
        return self._get_scores(self.monitor)

    @property
    def _has_loss(self) -> bool:
        return self.epochs is not None

    @property
    def diverged(self) -> np.ndarray:
        """For each strength, whether one of its runs diverged or raised."""
        return np.isnan(self.validation_loss)

    @property
    def disagreements(self) -> dict[str, int]:
        """The row that the loss or a metric would have selected, if it is not the best row.

        If a metric's name does not imply its direction, it is assumed to improve with the loss.
        """
        monitored, best, rows = self._get_objective_values(self.monitor), self.best_index, {}
        names = (x.removeprefix("validation_") for x in self.metrics if x.startswith("valid"))
        for name in ("loss", *names) if self._has_loss else ():
            if np.isfinite(values := self._get_objective_values(name)).any():
                row = int(np.lexsort((monitored, values))[0])
                if values[row] < values[best] and monitored[row] > monitored[best]:
                    rows[name] = row
        return rows

    def _get_scores(self, name: str) -> np.ndarray:
        return self.validation_loss if name == "loss" else self.metrics[f"validation_{name}"]

    def _get_objective_values(self, name: str) -> np.ndarray:
        """Return the validation scores of `name`, signed so that lower is better."""
        scores = self._get_scores(name)
        mode = self.mode if name == self.monitor else infer_mode(name)
        return scores if (mode or self._infer_mode_from_loss(name)) == "min" else -scores

    def _infer_mode_from_loss(self, name: str) -> Mode:
        """Return "min" unless the metric `name` correlates negatively with the loss's rank."""
        scores = self._get_scores(name)
        is_valid = np.isfinite(scores) & ~self.diverged
        ordered = scores[is_valid][np.argsort(self.validation_loss[is_valid])]
        centered_ranks = np.arange(len(ordered)) - (len(ordered) - 1) / 2
        return "min" if (ordered - ordered[:1]) @ centered_ranks >= 0 else "max"

    def _describe_boundary_optima(self) -> dict[str, str]:
        if not self.ranges:
            return super()._describe_boundary_optima()
        columns = get_setting_columns(self.strengths)
        return {
            name: f"the best is at the {edge} edge of its range: a better one may lie beyond"
            for name, bounds in self.ranges.items()
            if (edge := bounds._find_edge(columns[name][self.best_index]))
        }

    def _format_notes(self) -> list[str]:
        notes, monitor = super()._format_notes(), self.monitor
        monitor_label = escape_control_characters(monitor)
        if (
            self._has_loss
            and not infer_mode(monitor)
            and self._infer_mode_from_loss(monitor) != self.mode
        ):
            notes.append(
                f"Note: {monitor_label} was {self.mode}imized, but moves in the opposite "
                "direction as the loss improves. If the direction is wrong, change mode=."
            )
        for name, row in self.disagreements.items():
            label = escape_control_characters(name)
            scores, monitored = (
                "{:.4g} against {:.4g}".format(*self._get_scores(x)[[row, self.best_index]])
                for x in (name, monitor)
            )
            advice = f" To choose by it, pass monitor={name!r}." * (monitor == "loss")
            notes.append(
                f"Note: {label} and {monitor_label} disagree. Row {row} has the best {label} "
                f"({scores}), but a worse {monitor_label} ({monitored}).{advice}"
            )
        notes += (
            f"Note on {name!r}: it was disabled in validation, because it changes the loss."
            for name in self.training_only
        )
        rows_by_error = collections.defaultdict(list)
        for row, error in self.errors.items():
            rows_by_error[escape_control_characters(error)].append(str(row))
        notes += (f"Note on row {', '.join(x)}: {error}" for error, x in rows_by_error.items())
        notes = [textwrap.fill(x, 96) for x in notes]
        if self.diagnosis is not None:
            return ["", repr(self.diagnosis), *[""] * bool(notes), *notes]
        if self.ranges:
            notes.append("Note: the best score is optimistic, since the same rows chose it.")
        return notes

    def _format_columns(self) -> list[TableColumn]:
        def format_column(header: str, values: np.ndarray) -> TableColumn:
            return header, ["-" if np.isnan(x) else f"{x:.4g}" for x in values]

        row_labels = list(map(str, range(len(self.validation_loss))))
        has_rows = self.ranges or self.disagreements or self.errors
        columns: list[TableColumn] = [("row", row_labels)] if has_rows else []
        columns += (format_column(*x) for x in get_setting_columns(self.strengths).items())
        if self.epochs is None:
            if np.isfinite(self.train_loss).any():
                columns.append(format_column("train score", self.train_loss))
            columns.append(("score", self._format_loss_column("failed")[1]))
        else:
            metrics = ((k, x) for k, x in self.metrics.items() if k.startswith("validation"))
            columns += [
                format_column("train loss", self.train_loss),
                self._format_loss_column("diverged"),
                *(format_column(k.replace("_", " ", 1), values) for k, values in metrics),
                format_column("epochs", self.epochs)
                if self.steps is None
                else ("steps", [f"{x:.0f}" for x in self.steps]),
            ]
        return [*columns, self._format_choice_column()]


def attach_result(error: RuntimeError, result: Tuning) -> RuntimeError:
    vars(error)["result"] = result
    error.add_note("The scores are in the .result attribute of this error.")
    return error
