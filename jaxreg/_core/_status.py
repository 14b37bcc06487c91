"""The termination status shared by the solvers and `fit`."""

import enum


class Status(enum.IntEnum):
    """Why a solve or a run ended. Compare it with any result's `status`.

    A solve ends as `CONVERGED`, `MAX_STEPS`, `STALLED`, `NON_FINITE` or `UNBOUNDED`, and
    holds the number, which passes through `jit`. A run of `fit` ends as `COMPLETED`,
    `EARLY_STOPPED`, `DIVERGED` or `UNFINISHED`, and holds the name in lower case. Each member
    equals, and hashes as, only the value that its result holds.

    Attributes:
        CONVERGED: The residual reached the tolerance.
        MAX_STEPS: The solve reached `max_steps` before the tolerance.
        STALLED: Floating-point precision prevented further progress.
        NON_FINITE: A loss, gradient or penalty was NaN or infinite.
        UNBOUNDED: There is no finite optimum, as with separable classes and no penalty.
        COMPLETED: The run finished all its epochs or steps.
        EARLY_STOPPED: The monitored metric did not improve for `patience` epochs.
        DIVERGED: A loss or weight became NaN or infinite. That epoch was undone.
        UNFINISHED: The run ended before its optimizer was ready, and can be resumed.

    Examples:
        >>> Status.EARLY_STOPPED == "early_stopped", bool(jnp.int32(0) == Status.CONVERGED)
        (True, True)
    """

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    NON_FINITE = 3
    UNBOUNDED = 4
    COMPLETED = 5  # This and the following are the statuses of a run.
    EARLY_STOPPED = 6
    DIVERGED = 7
    UNFINISHED = 8

    @property
    def label(self) -> str:
        """The name in lower case."""
        return self.name.lower()

    @property
    def message(self) -> str:
        """A description of the status, with a suggested fix if it is a failure."""
        return _MESSAGES.get(self, self.label.replace("_", " "))

    def _get_result_value(self) -> int | str:
        # One hash cannot match both the integer and the label, so a member equals only one.
        return self.label if self >= Status.COMPLETED else int(self)

    def __eq__(self, other: object) -> bool:
        return self._get_result_value() == other

    def __ne__(self, other: object) -> bool:
        return self._get_result_value() != other

    def __hash__(self) -> int:
        return hash(self._get_result_value())


_MESSAGES = {
    Status.MAX_STEPS: "reached max_steps before tol: raise it, or standardize the features",
    Status.STALLED: (
        "stalled above tol at the limit of the precision: standardize the features, "
        "enable float64 or raise tol"
    ),
    Status.NON_FINITE: (
        "met a loss, gradient or penalty that is not finite: check the data, the starting "
        "point and the strength for NaN or inf"
    ),
    Status.UNBOUNDED: (
        "found no finite optimum, as with separable classes: add an L1 or L2 penalty"
    ),
    Status.DIVERGED: "diverged: check the data for NaN or inf, or lower the learning rate",
    Status.UNFINISHED: "ended before its optimizer was ready: resume it with more epochs",
}
