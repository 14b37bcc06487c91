"""scikit-learn estimators that wrap `jaxreg.linear`.

Their `penalty` is a `Penalty`, which is used as it is, or a *penalty factory*: a function from
a strength to a penalty, whose strength cross-validation selects. None means the factory `L1`.
"""

import dataclasses
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxreg import linear
from jaxreg._core import Scalar, get_column_names, require_extra
from jaxreg.linear import MatrixLike
from jaxreg.penalties import L1, MCP, SCAD, GroupLasso, LogSum, Penalty, Sum
from jaxreg.solvers import MakePenalty
from jaxreg.validation import is_splitter

with require_extra("sklearn", "jaxreg.estimators"):
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import Tags
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["Classifier", "Regressor"]

type PenaltyArgument = Penalty | MakePenalty | None

_DEFAULT_FOLDS = 5
# scikit-learn expects equivalent fits to agree to seven digits, also if X is ill-conditioned.
_FLOAT64_TOLERANCE = 1e-11
_SEARCH_TOLERANCE = 1e-6
_FORMATS = "csc", "csr", "coo"
_SPARSE_PENALTIES = L1, MCP, SCAD, LogSum, GroupLasso


class _EqualsL1:
    """A view of `original` that also compares equal to "l1".

    `SelectFromModel` keeps all non-zero coefficients only if `estimator.penalty == "l1"`.
    Otherwise it drops those below their mean, and it has no other hook.
    """

    original: Any

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return other == "l1"
        other = other.original if isinstance(other, _EqualsL1) else other
        return bool(self.original == other)

    def __getattr__(self, name: str) -> Any:
        if name == "original" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __repr__(self) -> str:
        return repr(self.original)


class _SparsePenalty(_EqualsL1, Sum):
    """The `_EqualsL1` view of a penalty. As a sum of one term, it is itself a penalty."""

    @property
    def original(self) -> Penalty:
        return self.summands[0]

    @property
    def terms(self) -> tuple[Penalty, ...]:
        return self.original.terms


class _SparsePenaltyFactory(_EqualsL1):
    """The `_EqualsL1` view of a penalty factory, or of the default None."""

    def __init__(self, original: MakePenalty | None) -> None:
        self.original = original

    def __call__(self, strength: Scalar) -> Penalty:
        return (self.original or L1)(strength)

    def __hash__(self) -> int:
        return hash(self.original)


def _is_sparsifying(penalty: object) -> bool:
    """Return whether the argument `penalty` has a term that sets coefficients to exactly 0."""
    if penalty is None:
        return True
    if callable(penalty) and not isinstance(penalty, Penalty):
        penalty = penalty(1.0)
    terms = penalty.terms if isinstance(penalty, Penalty) else ()
    return any(isinstance(term, _SPARSE_PENALTIES) for term in terms)


class _LinearEstimator(BaseEstimator):
    """The parameters and the fitting logic of `Regressor` and `Classifier`."""

    def __init__(
        self,
        penalty: PenaltyArgument = None,
        *,
        intercept: bool = True,
        standardize: bool = False,
        cv: Any = None,
        tol: float | None = None,
    ) -> None:
        self.penalty, self.intercept, self.standardize = penalty, intercept, standardize
        self.cv, self.tol = cv, tol

    @property
    def penalty(self) -> object:
        """The `penalty` argument. If it sets coefficients to zero, it also equals "l1"."""
        argument = vars(self)["penalty"]
        if not _is_sparsifying(argument):
            return argument
        if isinstance(argument, Penalty):
            return _SparsePenalty((argument,))
        return _SparsePenaltyFactory(argument)

    @penalty.setter
    def penalty(self, value: PenaltyArgument) -> None:
        self.__dict__["penalty"] = value

    def get_params(self, deep: bool = True) -> dict[str, object]:
        # `clone` requires the identical object that was passed.
        return {**super().get_params(deep), "penalty": vars(self)["penalty"]}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validate_fit_data(self, X: MatrixLike, y: ArrayLike) -> tuple[MatrixLike, np.ndarray]:
        """Validate `X` and `y` as scikit-learn does, but keep a frame with named columns."""
        if y is None:
            raise ValueError("fit requires y to be passed, but the target y is None.")
        x, labels = validate_data(self, X, y, accept_sparse=_FORMATS, ensure_min_samples=2)
        # The pandas arguments of a penalty are matched with the column names.
        return X if get_column_names(X) and hasattr(self, "feature_names_in_") else x, labels

    def _make_folds(self, X: MatrixLike, y: np.ndarray) -> object:
        """Return `cv` as `folds`. A splitter receives the caller's `X` and unencoded labels."""
        if is_splitter(self.cv) and not isinstance(self.penalty, Penalty):
            return list(self.cv.split(X, y))
        return min(_DEFAULT_FOLDS, len(y)) if self.cv is None else self.cv

    def _fit_model(
        self, X: MatrixLike, y: np.ndarray, sample_weight: object, family: str, folds: object
    ) -> None:
        """Set `model_` and `strength_`. As in scikit-learn, only float32 `X` uses float32."""
        is_float64 = getattr(X, "dtype", None) != np.float32
        options: dict[str, Any] = {
            "family": family,
            "intercept": self.intercept,
            "standardize": self.standardize,
            "sample_weight": None if sample_weight is None else np.asarray(sample_weight),
            "tol": _FLOAT64_TOLERANCE if self.tol is None and is_float64 else self.tol,
        }
        with jax.enable_x64(is_float64):
            if isinstance(penalty := vars(self)["penalty"], Penalty):
                model, strength = linear.fit(X, y, penalty, **options), None
            else:
                model, strength = self._search_strength(X, y, penalty or L1, folds, options)
        # Unlike JAX arrays, NumPy arrays stay float64 through pickling.
        self.model_ = dataclasses.replace(jax.device_get(model), feature_names=None)
        self.strength_ = strength

    def _search_strength(
        self, X: MatrixLike, y: np.ndarray, make: MakePenalty, folds: object, options: dict
    ) -> tuple[linear.Model, float]:
        """Cross-validate the factory `make` at a loose `tol`, and refit the best strength."""
        loose_options: dict = options | {"tol": self.tol or _SEARCH_TOLERANCE}
        search = linear.cross_validate(X, y, make, folds=folds, **loose_options)
        best = float(search.best_strength)
        if options["tol"] == self.tol:
            return search.best, best
        # A grid of the default length 50 needs no compilation, and repeats cost almost nothing.
        grid = np.geomspace(np.asarray(search.strengths)[0], best, 5)
        return linear.path(X, y, make, np.pad(grid, (0, 45), "edge"), **options)[-1], best

    def _validate_predict_data(self, X: MatrixLike) -> MatrixLike:
        check_is_fitted(self)
        return validate_data(self, X, accept_sparse=_FORMATS, reset=False)

    def _predict_mean(self, X: MatrixLike) -> np.ndarray:
        x = self._validate_predict_data(X)
        with jax.enable_x64(self.model_.coef.dtype == np.float64):
            return np.array(self.model_.predict(x))


class Regressor(RegressorMixin, _LinearEstimator):
    """A linear or Poisson model for scikit-learn. The default is a cross-validated lasso.

    `fit` sets `coef_`, `intercept_` and `strength_`. The last is None for a fixed penalty.

    Args:
        penalty: A penalty such as `jaxreg.L1(0.1)`; or a function from a strength to a penalty,
            such as `jaxreg.L2`, whose strength cross-validation selects.
        family: `"gaussian"` or `"poisson"`.
        intercept: Whether to fit an intercept.
        standardize: Whether to penalize as if each column had unit standard deviation.
        cv: The `folds` of `linear.cross_validate`. It defaults to 5.
        tol: The residual at which to stop, as for `linear.fit`. The float64 default is 1e-11.

    Examples:
        >>> model = Regressor(jaxreg.L1(1.0)).fit([[0], [2]], [10, 14])
        >>> model.coef_.round(3).tolist(), model.predict([[3]]).round(3).tolist()
        ([1.0], [14.0])
    """

    def __init__(
        self,
        penalty: PenaltyArgument = None,
        *,
        family: str = "gaussian",
        intercept: bool = True,
        standardize: bool = False,
        cv: Any = None,
        tol: float | None = None,
    ) -> None:
        super().__init__(penalty, intercept=intercept, standardize=standardize, cv=cv, tol=tol)
        self.family = family

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.family == "poisson"
        return tags

    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model.

        Args:
            X: The features, dense or sparse.
            y: The responses.
            sample_weight: A weight for each row. A weight of 2 is equivalent to a repeat.

        Returns:
            The estimator.

        Examples:
            >>> Regressor(jaxreg.L2(1.0)).fit([[0], [2]], [10, 14]).coef_.round(3).tolist()
            [1.0]
        """
        if self.family not in ("gaussian", "poisson"):
            raise ValueError(
                f"family must be 'gaussian' or 'poisson', got {self.family!r}. For classes, "
                "use Classifier."
            )
        x, y = self._validate_fit_data(X, y)
        self._fit_model(x, y, sample_weight, self.family, self._make_folds(X, y))
        self.coef_, self.intercept_ = self.model_.coef, float(self.model_.intercept)
        return self

    def predict(self, X: MatrixLike) -> np.ndarray:
        """Predict the mean response.

        Args:
            X: The features, as for `fit`.

        Returns:
            A value or a rate for each row.

        Examples:
            >>> Regressor(jaxreg.L1(9.0)).fit([[0], [2]], [10, 14]).predict([[5]]).tolist()
            [12.0]
        """
        return self._predict_mean(X)


class Classifier(ClassifierMixin, _LinearEstimator):
    """Logistic regression for scikit-learn. The default penalty is a cross-validated `L1`.

    `fit` sets `classes_`, `coef_` and `intercept_`, with the shapes of `LogisticRegression`,
    and `strength_`, which is None for a fixed penalty.

    Args:
        penalty: A penalty such as `jaxreg.L1(0.1)`; or a function from a strength to a penalty,
            such as `jaxreg.L2`, whose strength cross-validation selects by the log loss.
        intercept: Whether to fit an intercept.
        standardize: Whether to penalize as if each column had unit standard deviation.
        cv: The `folds` of `linear.cross_validate`. It defaults to 5.
        tol: The residual at which to stop, as for `linear.fit`. The float64 default is 1e-11.

    Examples:
        >>> model = Classifier(jaxreg.L2(0.1)).fit([[0], [2]], ["no", "yes"])
        >>> model.predict([[3]]).tolist()
        ['yes']
    """

    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model.

        Args:
            X: The features, dense or sparse.
            y: A label for each row.
            sample_weight: A weight for each row. A weight of 2 is equivalent to a repeat.

        Returns:
            The estimator.

        Examples:
            >>> Classifier(jaxreg.L2(0.1)).fit([[0], [2]], [1, -1]).classes_.tolist()
            [-1, 1]
        """
        x, y = self._validate_fit_data(X, y)
        check_classification_targets(y)
        has_weight = np.ones(len(y), bool)
        if (weights := np.asarray(sample_weight)).shape == y.shape and weights.any():
            has_weight = weights != 0
        classes = np.unique(y[has_weight])
        if len(classes) < 2:
            raise ValueError(f"y must have two classes, but has one class: {classes[0]}.")
        # Keep string and integer labels, for error messages and per-class penalty arguments.
        labels = y if y.dtype.kind in "iuUO" else np.searchsorted(classes, y)
        labels = np.where(has_weight, labels, labels[has_weight][0])
        family = "binomial" if len(classes) == 2 else "multinomial"
        self._fit_model(x, labels, sample_weight, family, self._make_folds(X, y))
        self.classes_, self.intercept_ = classes, np.atleast_1d(self.model_.intercept)
        self.coef_ = np.atleast_2d(self.model_.coef.T)
        return self

    def decision_function(self, X: MatrixLike) -> np.ndarray:
        """Compute the linear predictor.

        Args:
            X: The features, as for `fit`.

        Returns:
            The log odds of the second class, of shape (rows,). With more than two classes,
            the logits, of shape (rows, classes).

        Examples:
            >>> model = Classifier(jaxreg.L1(9.0)).fit([[0], [2]], [0, 1])
            >>> model.decision_function([[5]]).tolist()
            [0.0]
        """
        x = self._validate_predict_data(X)
        eta = np.asarray(self.model_._compute_predictor(x))
        return eta[:, 0] if len(self.classes_) == 2 else eta

    def predict_proba(self, X: MatrixLike) -> np.ndarray:
        """Predict each class's probability.

        Args:
            X: The features, as for `fit`.

        Returns:
            An array of shape (rows, classes), in the order of `classes_`.

        Examples:
            >>> Classifier(jaxreg.L1(9.0)).fit([[0], [2]], [0, 1]).predict_proba([[5]]).tolist()
            [[0.5, 0.5]]
        """
        mean = self._predict_mean(X)
        return np.c_[1 - mean, mean] if mean.ndim == 1 else mean

    def predict(self, X: MatrixLike) -> np.ndarray:
        """Predict the most probable class.

        Args:
            X: The features, as for `fit`.

        Returns:
            One of `classes_` for each row.

        Examples:
            >>> Classifier(jaxreg.L2(0.1)).fit([[0], [2]], [1, -1]).predict([[3]]).tolist()
            [-1]
        """
        eta = self.decision_function(X)
        return self.classes_[(eta > 0).astype(int) if eta.ndim == 1 else eta.argmax(1)]
