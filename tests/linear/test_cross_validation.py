"""Extension of the default grid, convergence on real data, and errors for unusable folds."""

import numpy as np
import pytest
import statsmodels.datasets
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jaxreg import L1, L2, MCP, GroupLasso, linear
from tests.helpers import assert_close, make_regression

X, Y = make_regression(100, 6, 6, noise=1.0)
SPLITS = list(KFold(4).split(X))


@pytest.mark.slow
@pytest.mark.parametrize("standardize", [False, True])
def test_extended_grid_reaches_optimum_on_breast_cancer(standardize):
    x, y = load_breast_cancer(return_X_y=True)
    splits = list(KFold(3, shuffle=True, random_state=0).split(x))

    def compute_reference_loss(strength):
        losses = []
        for train, held_out in splits:
            model = make_pipeline(
                StandardScaler(with_std=standardize),
                LogisticRegression(
                    alpha=strength * len(train), solver="newton-cholesky", tol=1e-9
                ),
            ).fit(x[train], y[train])
            losses.append(
                log_loss(y[held_out], model.predict_proba(x[held_out]), normalize=False)
            )
        return sum(losses) / len(y)

    result = linear.cross_validate(
        x, y, L2, family="binomial", folds=splits, standardize=standardize
    )
    best = result.validation_loss[result.best_index]
    assert best == pytest.approx(compute_reference_loss(result.best_strength), rel=2e-3)
    assert best <= 1.002 * min(map(compute_reference_loss, np.logspace(-6, 0, 13)))
    assert result.converged.all()
    assert "edge" not in str(result)


def test_float32_convergence_on_fair_dataset():
    """The rows are sorted by y and repeat a few values, so rounding errors do not cancel."""
    data = statsmodels.datasets.fair.load_pandas()
    x, y = data.exog.to_numpy(), data.endog.to_numpy() > 0
    result = linear.cross_validate(x, y, L1, family="binomial", standardize=True)
    assert result.converged.all()
    # The optimality condition of the non-zero coefficients, in float64.
    coef = np.asarray(result.coef, float)
    residuals = 1 / (1 + np.exp(-coef @ x.T - np.asarray(result.intercept)[:, None])) - y
    gradient = residuals @ ((x - x.mean(0)) / x.std(0)) / len(x)
    violations = gradient + np.asarray(result.strengths)[:, None] * np.sign(coef)
    assert abs(violations[coef != 0]).max() < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "repeats"), [("binomial", 30), ("poisson", 1), ("multinomial", 1)]
)
def test_paths_converge_on_sorted_discrete_rows(family, repeats):
    data = statsmodels.datasets.fair.load_pandas()
    x, y = data.exog.to_numpy(np.float32), np.digitize(data.endog, [1e-9, 1])
    x, y = (a.repeat(repeats, 0) for a in (x, y > 0 if family == "binomial" else y))
    path = linear.path(x - x[0], y, L1, family=family, standardize=True, num_strengths=25)
    assert path.converged.all()


def make_group_lasso(strength):
    return GroupLasso(strength, group_ids=[0, 1, 1, 2, 2, 2])


def make_weak_ridge(strength):
    return L2(1e-9 * strength)


@pytest.mark.parametrize(
    ("make_penalty", "family", "y"),
    [
        (L1, "gaussian", Y),
        pytest.param(MCP, "gaussian", Y, marks=pytest.mark.slow),
        pytest.param(make_group_lasso, "gaussian", Y, marks=pytest.mark.slow),
        pytest.param(L2, "poisson", np.round(np.exp(Y / 4)), marks=pytest.mark.slow),
        pytest.param(L1, "multinomial", np.digitize(Y, [0, 2]), marks=pytest.mark.slow),
    ],
)
def test_extended_grid_with_large_scale_column(make_penalty, family, y):
    x, options = X * [1e6, 1, 1, 1, 1, 1], {"family": family, "folds": SPLITS}
    result = linear.cross_validate(x, y, make_penalty, num_strengths=13, **options)
    reference = linear.cross_validate(x, y, make_penalty, np.logspace(0, -3, 13), **options)
    assert result.validation_loss.min() <= 1.02 * reference.validation_loss.min()
    assert_close(np.diff(np.log10(result.strengths)), -0.25, 1e-3)


@pytest.mark.slow
def test_grid_extends_upwards():
    y = Y + 8 * np.random.default_rng(1).normal(size=100)
    result = linear.cross_validate(X, y, make_weak_ridge, folds=SPLITS)

    def compute_reference_loss(alpha):
        errors = [Ridge(75 * alpha).fit(X[a], y[a]).predict(X[b]) - y[b] for a, b in SPLITS]
        return np.mean(np.square(errors)) / 2

    assert_close(
        result.validation_loss[::9],
        np.vectorize(compute_reference_loss)(1e-9 * result.strengths[::9]),
        1e-4,
    )
    assert result.validation_loss.min() <= 1.001 * min(
        map(compute_reference_loss, np.logspace(-3, 3, 25))
    )


def test_min_ratio_disables_grid_extension():
    result = linear.cross_validate(X, Y, L1, num_strengths=13, min_ratio=0.1)
    assert_close(
        result.strengths, linear.path(X, Y, L1, num_strengths=13, min_ratio=0.1).strengths
    )
    assert "edge of the grid" in str(result)


@pytest.mark.parametrize(
    ("family", "y", "message"),
    [
        ("multinomial", np.repeat([0, 1, 2], [15, 15, 1]), "class 2"),
        ("multinomial", np.repeat(["a", "z", "rare"], [15, 15, 1]), "class 'rare'"),
        ("binomial", np.repeat([1, 0], [30, 1]), "class 0"),
        ("poisson", np.repeat([0, 4], [30, 1]), "a positive count"),
    ],
)
def test_class_missing_from_training_fold_error(family, y, message):
    with pytest.raises(ValueError, match=f"holds out {message} .total rows: 1."):
        linear.cross_validate(X[:31], y, L1, family=family)


@pytest.mark.slow
def test_two_row_class_keeps_informative_feature():
    y = np.repeat([0, 1, 2], [15, 15, 2])
    x = np.c_[(y == 1) + 0.1 * X[:32, 0], X[:32, 1]]
    assert "x0" in linear.cross_validate(x, y, L1, family="multinomial").one_se.selected
