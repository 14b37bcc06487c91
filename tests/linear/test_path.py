"""`linear.path` and `linear.cross_validate` against scikit-learn."""

import numpy as np
import pytest
from sklearn.linear_model import LassoCV, Ridge, lasso_path
from sklearn.model_selection import KFold

from jaxreg import L1, L2, linear
from tests.helpers import assert_close, make_regression

X, Y = make_regression(60, 20, 5, noise=2.0)


def test_path_fits_intercept():
    path = linear.path([[0], [2]], [10, 14], L1, [0.5, 2, 1])
    assert_close(
        [path.coef[:, 0], path.intercept], [np.array([0, 1, 1.5]), np.array([12, 11, 10.5])]
    )
    assert_close(linear.path([[0], [2]], [10, 14], L1).strengths[0], 2)
    constant = linear.path([[0], [2]], [3, 3], L1)
    assert constant.converged.all()
    assert np.isfinite(constant.strengths).all()


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(300, 200), (80, 300)])
def test_default_path_matches_sklearn_and_compiles_once(shape):
    traces = []

    def make_penalty(strength):
        traces.extend([] if isinstance(strength, float) else [strength])
        return L1(strength)

    x, y = make_regression(*shape)
    linear.path(2 * x, -y, make_penalty)
    trace_count = len(traces)
    path = linear.path(x, y, make_penalty)
    assert len(traces) == trace_count
    centered = x - x.mean(0)
    strengths, coef, _ = lasso_path(centered, y - y.mean(), alphas=50, tol=1e-9, max_iter=10**6)
    assert path.converged.all()
    assert not path.coef[0].any()
    assert_close(path.strengths, strengths)
    assert_close(path.predict(x), coef.T @ centered.T + y.mean(), 0, 2e-3)


@pytest.mark.parametrize(
    ("family", "y"),
    [
        ("gaussian", Y),
        pytest.param("binomial", Y > 1, marks=pytest.mark.slow),
        pytest.param("multinomial", np.digitize(Y, [-1, 2]), marks=pytest.mark.slow),
        pytest.param("poisson", np.round(abs(Y)), marks=pytest.mark.slow),
    ],
)
def test_sample_weight_equals_repeated_rows(family, y):
    counts = np.arange(60) % 4
    x = np.where(counts[:, None] == 0, 1e4 * X, X)[:, :6]
    options = {"family": family, "standardize": True, "num_strengths": 8, "min_ratio": 0.02}
    weighted = linear.path(x, y, L1, sample_weight=counts, **options)
    repeated = linear.path(x.repeat(counts, 0), y.repeat(counts), L1, **options)
    for name in ("strengths", "coef", "intercept", "value"):
        assert_close(getattr(weighted, name), getattr(repeated, name), atol=2e-4)


@pytest.mark.slow
def test_ridge_default_grid():
    path = linear.path(X, Y, L2, num_strengths=3)
    for model, strength in zip(path, path.strengths, strict=True):
        assert_close(model.coef, Ridge(60 * float(strength)).fit(X, Y).coef_, atol=1e-4)


def test_cross_validation_matches_sklearn():
    splits = list(KFold(5, shuffle=True, random_state=0).split(X))
    result = linear.cross_validate(X, Y, L1, folds=splits)
    oracle = LassoCV(
        alphas=np.asarray(result.strengths, float), cv=splits, tol=1e-10, max_iter=10**5
    )
    losses = oracle.fit(X, Y).mse_path_ / 2
    assert_close(result.fold_losses, losses, 1e-3)
    assert result.best_strength == oracle.alpha_
    assert_close(result.predict(X), oracle.predict(X), atol=1e-3)
    best = losses.mean(1).argmin()
    limit = losses[best].mean() + losses[best].std(ddof=1) / np.sqrt(5)
    assert result.one_se_strength == oracle.alphas_[losses.mean(1) <= limit].max()
    lines = str(result).splitlines()
    assert "best" in lines[1 + best]
    assert len(lines) == 51


def test_best_strength_at_grid_edge_is_reported():
    assert "edge of the grid" in str(linear.cross_validate(X, Y, L1, np.geomspace(9, 1, 50)))
