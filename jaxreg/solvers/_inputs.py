"""Validates the arguments that `minimize`, `max_strength` and `regularization_path` share."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxreg._core import (
    Partition,
    PyTree,
    Scalar,
    Status,
    check_column_order,
    check_frames_aligned,
    convert_host_arrays,
    convert_lists_to_arrays,
    find_frames,
    find_non_finite_leaf,
    get_column_names,
    is_traced,
)
from jaxreg.penalties import ColumnLabels
from jaxreg.selection import check_no_integer_weight
from jaxreg.solvers._convergence import check_stopping_criteria
from jaxreg.solvers._solution import ConvergenceError, describe_status, fill_nan_on_failure


class SolverInputs(NamedTuple):
    """The validated arguments of a solve, as a pytree that a jitted function can take."""

    params: Partition
    args: Partition
    tol: Scalar | None
    max_steps: int

    def check_convergence[Tree](self, caller: str, status: jax.Array, result: Tree) -> Tree:
        """Return `result`, but raise if `status` is a failure, or give NaN if it is traced."""
        if is_traced(status):
            return fill_nan_on_failure(status, result)
        statuses = np.asarray(status)
        if np.all(statuses == Status.CONVERGED):
            return result
        arrays = {"args": self.args.arrays, "params": self.params.arrays}
        if np.any(statuses == Status.NON_FINITE) and (path := find_non_finite_leaf(arrays)):
            raise ValueError(f"{caller} got NaN or inf in {path}.")
        raise ConvergenceError(
            f"{caller} {describe_status(status)}. Pass throw=False to get the last iterate."
        )


def prepare_inputs(
    params: PyTree, args: Sequence[PyTree], tol: Scalar | None, max_steps: int
) -> SolverInputs:
    """Validate the arguments, and convert lists and data frames in them to arrays."""
    check_stopping_criteria(tol, max_steps)
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple of arguments, got {type(args).__name__}.")
    check_no_integer_weight(params)
    args = convert_lists_to_arrays(tuple(args), keep_tuples=True)
    named_args = {f"args[{index}]": x for index, x in enumerate(args)}
    if frames := find_frames(**named_args):
        check_frames_aligned(frames)
        check_column_order(find_frames(params=params), frames)
    data = Partition.from_tree(
        tuple(convert_host_arrays(x, name) for name, x in named_args.items()), "args"
    )
    initial_params = Partition.from_tree(convert_host_arrays(params, "params"), "params")
    return SolverInputs(initial_params, data, tol, max_steps)


def get_column_labels(args: Sequence[PyTree]) -> ColumnLabels:
    """Return the column names of the data frames in `args`, to match labelled settings with."""
    return ColumnLabels(tuple(filter(None, map(get_column_names, jax.tree.leaves(args)))))
