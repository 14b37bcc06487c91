"""The results of a solve, and the errors and warnings that report a failed one.

Inside compiled code a *status* is an int32 array that holds a `Status`, or `RUNNING` while the
solve continues. A traced solve cannot raise, so it reports a failure as NaN.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import PyTree, Status, format_table, is_float, is_traced, multiply_by_real

RUNNING = -1


class ConvergenceError(RuntimeError):
    """Raised when a solve ends without converging.

    `minimize`, `regularization_path` and `max_strength` raise it, with a message that suggests
    a fix. With `throw=False`, the first two return the last iterate instead. Under `jit` and
    `vmap` they cannot raise, and return NaN.

    Examples:
        >>> loss = lambda w: jnp.sum(jnp.cosh(w - 3))
        >>> try:
        ...     jaxreg.minimize(loss, jnp.zeros(2), jaxreg.L1(0.1), max_steps=1)
        ... except ConvergenceError as error:
        ...     print(str(error).partition(":")[0])
        minimize reached max_steps before tol
    """


class ConvergenceWarning(RuntimeWarning):
    """Issued when a linear model is returned without having converged.

    `linear.fit`, `linear.path` and `linear.cross_validate` issue it. Under `jit` they cannot
    warn, so check the result's `converged`.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     model = jaxreg.linear.fit([[0], [2]], [0, 1], jaxreg.L2(0.0), family="binomial")
        >>> ConvergenceWarning in [x.category for x in caught], bool(model.converged)
        (True, False)
    """


def describe_status(status: jax.Array | np.ndarray) -> str:
    """Return the message of the first failure in `status`, which may be stacked."""
    statuses = np.ravel(status)
    failed = statuses[statuses != Status.CONVERGED]
    if not failed.size:
        return Status.CONVERGED.message
    count = f" ({failed.size} of {statuses.size} solves failed)" if statuses.size > 1 else ""
    return Status(int(failed[0])).message + count


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SolverOutcome:
    """The final objective value, status and residual of a solve.

    Attributes:
        value: The loss plus the penalty.
        status: A `Status`, as an integer array.
        residual: The relative violation of the optimality conditions.
        steps: The number of gradient evaluations.
    """

    value: jax.Array
    status: jax.Array
    residual: jax.Array
    steps: jax.Array

    @property
    def converged(self) -> jax.Array:
        """Whether `residual` reached the tolerance."""
        return self.status == int(Status.CONVERGED)

    @property
    def message(self) -> str:
        """A description of `status`, with a suggested fix if the solve failed."""
        return describe_status(self.status)

    def _format_columns(self) -> dict[str, list[str]]:
        """Return the cells of each column that a `Path` of these fits prints."""
        return {"status": [Status(int(x)).label for x in np.asarray(self.status)]}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solution(SolverOutcome):
    """The result of `minimize`, as a pytree.

    Attributes:
        value: The loss plus the penalty at `params`.
        status: A `Status`, as an integer array.
        residual: The relative violation of the optimality conditions.
        steps: The number of gradient evaluations.
        params: The minimizer, with the structure of the starting point.

    Examples:
        >>> loss = lambda w: jnp.sum((w - 3) ** 2) / 2
        >>> solution = jaxreg.minimize(loss, jnp.zeros(1), jaxreg.L1(1.0))
        >>> round(float(solution.value), 3), solution.message
        (2.5, 'converged')
    """

    params: PyTree

    def _select_fit(self, index: int) -> "Solution":
        """Return solution `index` of a stack of solutions."""
        return jax.tree.map(lambda x: x[index] if isinstance(x, jax.Array) else x, self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Path:
    """The result of `regularization_path` and `linear.path`: one fit for each strength.

    It has the attributes of a single fit, such as `params`, `coef`, `status` and `predict`,
    each stacked over the strengths. `path[i]` is one `Solution` or `linear.Model`, and
    `len(path)` is the number of fits. It prints as a table.

    Attributes:
        strengths: The strengths, in descending order.

    Examples:
        >>> path = jaxreg.linear.path([[0], [2]], [10, 14], jaxreg.L1, [2, 1, 0.5])
        >>> len(path), path.coef.shape, path[-1].selected
        (3, (3, 1), ['x0'])
    """

    # A `Solution` or a `linear.Model` whose arrays have a leading axis of strengths.
    _fits: Any
    strengths: jax.Array

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._fits, name)

    def __len__(self) -> int:
        return len(self.strengths)

    def __getitem__(self, index: int) -> Any:
        return self._fits._select_fit(range(len(self))[index])

    def _format_columns(self) -> dict[str, list[str]]:
        """Return the cells of each column of the printed table."""
        strengths = [f"{x:.4g}" for x in np.asarray(self.strengths)]
        return {"strength": strengths} | self._fits._format_columns()

    def __repr__(self) -> str:
        if is_traced(self.status) or np.ndim(self.status) != 1:
            return f"Path(strengths={self.strengths!r}, status={self.status!r})"
        columns = self._format_columns()
        return format_table(list(columns), zip(*columns.values(), strict=True))


def fill_nan_on_failure[Tree](status: jax.Array, tree: Tree) -> Tree:
    """Return `tree` with NaN in its float arrays wherever `status` is not `CONVERGED`.

    A stacked `status` corresponds to the leading axes of the arrays.
    """

    def fill_leaf(x: object) -> object:
        if not (isinstance(x, jax.Array) and is_float(x)):
            return x
        # Multiplying by NaN, unlike selecting it, makes the derivatives NaN too.
        factor = jnp.where(status == int(Status.CONVERGED), 1, jnp.nan)
        return multiply_by_real(jnp.expand_dims(factor, range(status.ndim, x.ndim)), x)

    return jax.tree.map(fill_leaf, tree)


def select_status(*cases: tuple[jax.Array, Status]) -> jax.Array:
    """Return the status of the first of `cases` whose condition is true, or `RUNNING`."""
    status = jnp.int32(RUNNING)
    for condition, result in reversed(cases):
        status = jnp.where(condition, jnp.int32(result), status)
    return status
