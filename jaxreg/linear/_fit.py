"""The public functions `fit`, `path` and `cross_validate`.

Each validates its arguments (`_inputs`), builds a padded problem (`_problem`), runs a compiled
program (`_solving`), and converts the arrays that it returns to a `Model`.
"""

import warnings
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxreg._core import Scalar, Status, is_traced
from jaxreg.linear._inputs import ValidatedInputs, validate_inputs
from jaxreg.linear._model import Model
from jaxreg.linear._problem import LinearProblem, build_problem
from jaxreg.linear._sharding import use_auto_axes
from jaxreg.linear._solving import _programs
from jaxreg.linear._tables._conversion import Array, MatrixLike, check_finite, crop_padding
from jaxreg.linear._tables._origin import Origin
from jaxreg.linear._tables._padding import PaddedPenaltyFactory, pad_penalty
from jaxreg.linear._tables._scales import check_column_scales
from jaxreg.linear._validation._cross_validation import CrossValidation
from jaxreg.linear._validation._grid_extension import extend_grid
from jaxreg.linear._validation._scoring import GridScorer, check_loo_scores
from jaxreg.penalties import Penalty, align_penalty, align_penalty_factory, check_penalty
from jaxreg.solvers import (
    ConvergenceWarning,
    MakePenalty,
    Path,
    check_grid,
    check_stopping_criteria,
    describe_status,
    fill_nan_on_failure,
    make_relative_grid,
    sort_strengths,
)
from jaxreg.validation import Folds, average_over_folds, choose_strength

MAX_STEPS = 100_000
MIN_RATIO = 1e-3


@use_auto_axes
def fit(
    X: MatrixLike,
    y: ArrayLike,
    penalty: Penalty,
    *,
    family: str = "gaussian",
    intercept: bool = True,
    standardize: bool = False,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    tol: Scalar | None = None,
    max_steps: int = MAX_STEPS,
) -> Model:
    """Minimize the weighted mean loss of a linear model plus `penalty(coef)`.

    With the linear predictor η = x·coef + intercept + offset, the loss of one row is:

    - `"gaussian"`: (y − η)²/2.
    - `"binomial"`: log(1 + exp(η)) − yη, for labels 0 and 1.
    - `"multinomial"`: `−log softmax(η)[y]`, for labels 0 to K − 1.
    - `"poisson"`: exp(η) − yη + y log y − y, which is half the deviance.

    Args:
        X: The features, of shape (rows, features): an array, nested lists, a data frame or a
            SciPy sparse matrix.
        y: The responses, of shape (rows,). Class labels may be strings, booleans or integers,
            and are numbered in sorted order.
        penalty: The penalty on the coefficient array. It never applies to the intercept. Its
            arguments that are pandas Series are matched with the columns by name.
        family: One of the four families above.
        intercept: Whether to fit an intercept.
        standardize: Whether to penalize the coefficients that columns of unit standard
            deviation would have. The returned coefficients are always on the scale of X.
        sample_weight: A weight for each row. A weight of 2 is equivalent to repeating the row.
        offset: A fixed term of η, such as the log of an exposure. Its shape is (rows,), or
            (rows, classes) for the multinomial family.
        tol: The relative optimality residual at which to stop. It defaults to 1e-6 in float32
            and 1e-10 in float64.
        max_steps: The maximum number of inner iterations.

    Returns:
        A `Model`. A fit that has not converged emits a `ConvergenceWarning`. Under `jit` or
        `vmap`, where it cannot warn, its coefficients are NaN instead.

    Examples:
        >>> model = fit([[0], [2]], [10, 14], jaxreg.L1(1.0))
        >>> model
        gaussian model with 1 of 1 features: converged
        feature      coef
        (intercept)   11
        x0            1
    """
    check_penalty(penalty, "linear.fit")
    check_stopping_criteria(tol, max_steps)
    inputs = validate_inputs(X, y, family, sample_weight, offset)
    penalty = align_penalty(penalty, inputs.get_labels)
    problem = build_problem(inputs, intercept, standardize, penalty, tol, max_steps)
    if (column_count := len(problem.data.x_origin)) != inputs.x.shape[1]:
        penalty = pad_penalty(penalty, column_count)
    model = _build_model(problem, _programs.solve_once(problem.data, penalty, tol, max_steps))
    _report_failures("linear.fit", model.status, X, standardize)
    return model


@use_auto_axes
def path(
    X: MatrixLike,
    y: ArrayLike,
    make_penalty: MakePenalty,
    strengths: ArrayLike | None = None,
    *,
    family: str = "gaussian",
    intercept: bool = True,
    standardize: bool = False,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    num_strengths: int = 50,
    min_ratio: float = MIN_RATIO,
    tol: Scalar | None = None,
    max_steps: int = MAX_STEPS,
) -> Path:
    """Run `fit` for each strength in descending order, warm-starting from the previous fit.

    Args:
        X: The features, as for `fit`.
        y: The responses, as for `fit`.
        make_penalty: A function from a strength to a penalty, such as `jaxreg.L1`.
        strengths: Absolute strengths, in any order. The default grid is log-spaced, and starts
            at the smallest strength that zeroes every penalized coefficient.
        family: `"gaussian"`, `"binomial"`, `"multinomial"` or `"poisson"`; see `fit`.
        intercept: Whether to fit an intercept.
        standardize: Whether to penalize as if each column had unit standard deviation.
        sample_weight: A weight for each row, as for `fit`.
        offset: A fixed term of the linear predictor, as for `fit`.
        num_strengths: The size of the default grid.
        min_ratio: The ratio of the smallest to the largest strength of the default grid.
        tol: The residual at which each fit stops, as for `fit`.
        max_steps: The maximum number of inner iterations in each fit.

    Returns:
        A `Path` with a `Model` for each strength.

    References:
        Friedman, Hastie and Tibshirani (2010), "Regularization Paths for Generalized Linear
        Models via Coordinate Descent".

    Examples:
        >>> path([[0], [2]], [10, 14], jaxreg.L1, [2, 1, 0.5]).intercept.round(4)
        Array([12. , 11. , 10.5], dtype=float32)
    """
    grid = _make_grid("linear.path", make_penalty, strengths, num_strengths, min_ratio)
    check_stopping_criteria(tol, max_steps)
    inputs = validate_inputs(X, y, family, sample_weight, offset)
    problem, make_penalty = _build_path_problem(
        inputs, intercept, standardize, make_penalty, grid, tol, max_steps
    )
    start = _programs.WarmStart.make_placeholder(problem.data)
    result = _programs.solve_path(make_penalty, problem.data, grid, tol, max_steps, start)
    models = _build_model(problem, result.fits)
    _report_failures("linear.path", models.status, X, standardize)
    return Path(models, result.strengths)


@use_auto_axes
def cross_validate(
    X: MatrixLike,
    y: ArrayLike,
    make_penalty: MakePenalty,
    strengths: ArrayLike | None = None,
    *,
    folds: Any = 5,
    key: jax.Array | None = None,
    family: str = "gaussian",
    intercept: bool = True,
    standardize: bool = False,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    num_strengths: int = 50,
    min_ratio: float | None = None,
    tol: Scalar | None = None,
    max_steps: int = MAX_STEPS,
) -> CrossValidation:
    """Score a `path` on held-out rows, and select the best strength.

    With `standardize=True`, each fold is standardized on its own training rows.

    Args:
        X: The features, as for `fit`.
        y: The responses, as for `fit`.
        make_penalty: A function from a strength to a penalty, such as `jaxreg.L1`.
        strengths: Absolute strengths, in any order. They default to the grid of `path`.
        folds: A number of folds (shuffled, and stratified for classifiers), a fold label for
            each row, `(train, validation)` index pairs, or a scikit-learn splitter. `"loo"`
            approximates leave-one-out by one Newton step per row, which is exact for ridge
            regression.
        key: The random key that shuffles the rows. None uses a fixed shuffle.
        family: `"gaussian"`, `"binomial"`, `"multinomial"` or `"poisson"`; see `fit`.
        intercept: Whether to fit an intercept.
        standardize: Whether to penalize as if each column had unit standard deviation.
        sample_weight: A weight for each row, as for `fit`.
        offset: A fixed term of the linear predictor, as for `fit`.
        num_strengths: The size of the default grid, before it is extended.
        min_ratio: As for `path`. If it is None, the default grid is extended in both
            directions at the same spacing, until it contains the best strength.
        tol: The residual at which each fit stops, as for `fit`.
        max_steps: The maximum number of inner iterations in each fit.

    Returns:
        A `CrossValidation`, with each strength's scores and the models `best` and `one_se`.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(50, 3))
        >>> result = cross_validate(x, 2 * x[:, 0], jaxreg.L1, [1.0, 0.1])
        >>> result.best_index, (result.best.coef != 0).tolist()
        (1, [True, False, False])
    """
    caller, ratio = "linear.cross_validate", MIN_RATIO if min_ratio is None else min_ratio
    grid = _make_grid(caller, make_penalty, strengths, num_strengths, ratio)
    check_stopping_criteria(tol, max_steps)
    inputs = validate_inputs(X, y, family, sample_weight, offset)
    problem, make_penalty = _build_path_problem(
        inputs, intercept, standardize, make_penalty, grid, tol, max_steps
    )
    splits = None
    if not isinstance(folds, str):
        stratify = np.ravel(y) if inputs.family.is_classifier else None
        frames = {"X": X, "y": y, "sample_weight": sample_weight, "offset": offset}
        splits = Folds(folds, len(inputs.y), key, stratify, frames, (X, y))
    elif folds != "loo":
        raise ValueError(f"The only string that folds accepts is 'loo', got {folds!r}.")
    scorer = GridScorer(problem, make_penalty, splits, tol, max_steps)
    scores, contains_best = scorer.score_grid(grid), False
    _report_failures(caller, scores.statuses, X, standardize)
    if strengths is None and min_ratio is None:
        scores, contains_best, statuses = extend_grid(scorer, scores)
        _report_failures(caller, statuses, X, standardize)
    if splits is None:
        check_loo_scores(scores, scorer.fold_sizes)
    choice = choose_strength(scores.validation, scorer.fold_sizes, scores.strengths)
    final_strengths = jax.device_put(scores.strengths)
    return CrossValidation(
        final_strengths,
        average_over_folds(scores.train, scorer.fold_sizes),
        choice.mean,
        choice.standard_error,
        scores.validation,
        choice.best,
        choice.one_se,
        Path(_build_model(problem, scores.fits), final_strengths),
        contains_best,
        "not judged" if splits is None else "not converged",
    )


def _make_grid(
    caller: str, make_penalty: MakePenalty, strengths: object, count: int, min_ratio: float
) -> _programs.StrengthGrid:
    """Check the grid arguments of `caller`, and return `strengths` or the default grid."""
    check_grid(caller, make_penalty, count, min_ratio)
    if strengths is None:
        return _programs.StrengthGrid(make_relative_grid(count, min_ratio), is_relative=True)
    return _programs.StrengthGrid(sort_strengths(strengths), is_relative=False)


def _build_path_problem(
    inputs: ValidatedInputs,
    intercept: bool,
    standardize: bool,
    make: MakePenalty,
    *rest: object,
) -> tuple[LinearProblem, MakePenalty]:
    """Run `build_problem`, and adapt the penalty factory `make` to the problem's columns."""
    make = align_penalty_factory(make, inputs.get_labels)
    problem = build_problem(inputs, intercept, standardize, make(1.0), *rest)
    count = len(problem.data.x_origin)
    return problem, make if count == inputs.x.shape[1] else PaddedPenaltyFactory(make, count)


def _report_failures(caller: str, status: Array, X: MatrixLike, standardize: bool) -> None:
    """Warn if a concrete `status` is a failure, or raise if invalid values in `X` caused it."""
    if is_traced(status) or np.all(np.asarray(status) == Status.CONVERGED):
        return
    if np.any(np.asarray(status) == Status.NON_FINITE):
        check_finite("X", X)
        check_column_scales(X, standardize)
    warnings.warn(f"{caller} {describe_status(status)}.", ConvergenceWarning, stacklevel=4)


def _build_model(problem: LinearProblem, fits: _programs.FitArrays) -> Model:
    """Return the `Model` of `fits`, without the padded columns.

    It blocks until an eager solve has finished, since that may still read the host matrix.
    """
    inputs, status = problem.inputs, fits.outcome.status
    shape = *np.shape(status), inputs.x.shape[1]
    coef, scales = jax.tree.map(lambda x: crop_padding(x, shape), (fits.coef, fits.scales))
    fields = {"coef": coef, "intercept": fits.intercept, "_level": fits.origin_eta}
    if is_traced(status):
        fields = fill_nan_on_failure(status, fields)
    fields |= vars(fits.outcome) | {"family": inputs.family.name, "classes": inputs.classes}
    origin = Origin.from_array(problem.origin)
    return Model(**fields, feature_names=inputs.feature_names, _origin=origin, _spread=scales)
