"""The scikit-learn estimators."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy
from sklearn import datasets, linear_model
from sklearn.base import clone, is_classifier
from sklearn.feature_selection import SelectFromModel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from jaxreg import L1, L2, MCP, GroupLasso, linear
from jaxreg.estimators import Classifier, Regressor

X, Y = datasets.load_diabetes(return_X_y=True, as_frame=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxreg.ConvergenceWarning")
@pytest.mark.parametrize("estimator", [Regressor(), Classifier()], ids=repr)
def test_sklearn_estimator_checks(estimator):
    results = check_estimator(estimator, on_skip=None, on_fail=None)
    failures = {x["check_name"]: x["exception"] for x in results if x["status"] == "failed"}
    assert len(results) > 50 and not failures, "\n".join(
        f"{k}: {str(x)[:300]}" for k, x in failures.items()
    )


def test_estimators_match_sklearn_in_float64():
    actual, reference = (
        Regressor(L1(0.1)).fit(X, Y),
        linear_model.Lasso(0.1, tol=1e-14).fit(X, Y),
    )
    np.testing.assert_allclose(actual.predict(X), reference.predict(X), 1e-8)
    actual = Regressor(L2(0.1), family="poisson").fit(X, Y)
    reference = linear_model.PoissonRegressor(
        alpha=0.1, solver="newton-cholesky", tol=1e-12
    ).fit(X, Y)
    np.testing.assert_allclose(actual.coef_, reference.coef_, atol=1e-6)
    for labels in (Y > 150, np.array(["low", "mid", "top"])[np.digitize(Y, [100, 200])]):
        actual = Classifier(L2(0.1 / len(X))).fit(X, labels)
        reference = linear_model.LogisticRegression(
            alpha=0.1, solver="newton-cholesky", tol=1e-12
        ).fit(X, labels)
        np.testing.assert_allclose(actual.coef_, reference.coef_, atol=1e-5)
        np.testing.assert_allclose(
            actual.predict_proba(X), reference.predict_proba(X), atol=1e-6
        )
        assert actual.predict(X).tolist() == reference.predict(X).tolist()


@pytest.mark.slow
def test_pipeline_grid_search_pickle_round_trip():
    penalties = [L1(100.0), L1(0.5) + L2(0.01), GroupLasso(50.0, group_ids=np.arange(10) // 2)]
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), Regressor())
    search = GridSearchCV(pipeline, {"regressor__penalty": penalties}, cv=3).fit(X, Y)
    assert search.best_index_ == 1 and search.best_score_ > 0.45
    restored = pickle.loads(pickle.dumps(search))
    np.testing.assert_array_equal(restored.predict(X), search.predict(X))
    assert restored.best_estimator_[-1].feature_names_in_.tolist() == X.columns.tolist()
    np.testing.assert_array_equal(clone(restored).fit(X, Y).predict(X), search.predict(X))


def test_column_names_reach_penalty_and_selector():
    strengths = pd.Series(100.0, sorted(X.columns)).mask(lambda s: s.index == "sex", 0)
    selector = SelectFromModel(Regressor(L1(strengths))).fit(X, Y)
    assert selector.get_feature_names_out().tolist() == ["sex"]


def make_uneven_regression():
    x = np.random.default_rng(0).normal(size=(442, 10))
    return x, x[:, :3] @ [10, 1, 1]


@pytest.mark.parametrize(
    "estimator",
    [
        Regressor(L1(0.1)),
        Regressor(),
        pytest.param(Regressor(L1(0.1) + L2(0.01)), marks=pytest.mark.slow),
        pytest.param(Regressor(lambda strength: MCP(strength)), marks=pytest.mark.slow),
        pytest.param(Classifier(L1(0.02)), marks=pytest.mark.slow),
    ],
)
def test_select_from_model_keeps_all_nonzero_coefficients(estimator):
    x, y = make_uneven_regression()
    selector = SelectFromModel(estimator).fit(x, y > 0 if is_classifier(estimator) else y)
    assert selector.get_support(indices=True).tolist() == [0, 1, 2]
    assert selector.threshold_ == 1e-5


def test_select_from_model_ridge_matches_sklearn():
    actual, reference = (
        SelectFromModel(x).fit(*make_uneven_regression()).get_support()
        for x in (Regressor(L2(0.1)), linear_model.Ridge(44.2))
    )
    assert actual.tolist() == reference.tolist() and actual.sum() == 1


def test_penalty_attribute_behaves_like_argument():
    penalty = L1(pd.Series(0.5, X.columns))
    estimator = Regressor(penalty).fit(X, Y)
    assert estimator.get_params()["penalty"] is penalty and estimator.penalty == penalty
    assert repr(estimator.penalty) == repr(penalty)
    assert estimator.penalty.strength is penalty.strength
    copy = pickle.loads(pickle.dumps(clone(Regressor(estimator.penalty))))
    np.testing.assert_allclose(copy.fit(X, Y).coef_, estimator.coef_, 1e-6)
    assert (
        linear.fit(X, Y, 2 * estimator.penalty).selected
        == linear.fit(X, Y, 2 * penalty).selected
    )
    assert Regressor(MCP).penalty(0.5).strength == 0.5


@pytest.mark.slow
def test_loo_strength_matches_ridge_cv():
    actual = Regressor(L2, cv="loo").fit(scipy.sparse.csr_array(X), Y)
    alphas = actual.strength_ * (len(X) - 1) * 1.151395 ** np.arange(-3, 4)
    assert linear_model.RidgeCV(alphas).fit(X, Y).alpha_ == alphas[3]
