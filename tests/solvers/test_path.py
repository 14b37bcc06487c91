import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, lasso_path

import jaxreg
from jaxreg import L1, L2, GroupLasso, LogSum, max_strength, regularization_path
from tests.helpers import assert_close, compute_squared_error, make_regression

X, Y = make_regression(100, 12, 4)
INITIAL_PARAMS = {"w": np.ones(12), "b": np.zeros(())}
NULL_GRADIENT = abs((X - X.mean(0)).T @ (Y - Y.mean())) / len(Y)
UNPENALIZED_FIT = LinearRegression().fit(X[:, :2], Y)
PARTIAL_FIT_GRADIENT = abs(X.T @ (Y - UNPENALIZED_FIT.predict(X[:, :2]))) / len(Y)


@pytest.mark.parametrize(
    ("make_penalty", "expected"),
    [
        pytest.param(L1, NULL_GRADIENT.max(), marks=pytest.mark.slow),
        pytest.param(jaxreg.MCP, NULL_GRADIENT.max(), marks=pytest.mark.slow),
        pytest.param(
            lambda s: LogSum(s, 0.1), 0.1 * NULL_GRADIENT.max(), marks=pytest.mark.slow
        ),
        pytest.param(
            lambda s: L1(s / 4) + L2(s), 4 * NULL_GRADIENT.max(), marks=pytest.mark.slow
        ),
        (lambda s: L1(s * (np.arange(12) > 1)), PARTIAL_FIT_GRADIENT.max()),
        (
            lambda s: GroupLasso(s, group_ids=np.arange(12) // 4),
            np.linalg.norm(NULL_GRADIENT.reshape(3, 4), axis=1).max() / 2,
        ),
    ],
)
def test_max_strength_matches_closed_form(make_penalty, expected):
    assert_close(
        max_strength(compute_squared_error, INITIAL_PARAMS, make_penalty, (X, Y)),
        expected,
        2e-5,
    )
    path = jaxreg.linear.path(X, Y, make_penalty, num_strengths=2)
    assert_close(path.strengths[0], expected, 2e-5)


def test_default_path_matches_sklearn():
    path = regularization_path(
        compute_squared_error, INITIAL_PARAMS, L1, (X, Y), num_strengths=10
    )
    strengths, coef, _ = lasso_path(X - X.mean(0), Y - Y.mean(), alphas=10, tol=1e-12)
    assert_close([path.strengths, path.params["w"]], [strengths, coef.T], 1e-4, 1e-4)
    assert path.converged.all()
    assert not path.params["w"][0].any()


def test_constant_response_gives_finite_grid():
    path = regularization_path(
        compute_squared_error, INITIAL_PARAMS, L1, (X, np.full(100, 3.0)), num_strengths=3
    )
    assert np.isfinite(path.strengths).all()
    assert_close(path.params, {"w": 0, "b": 3})


def test_path_rejects_invalid_arguments():
    with pytest.raises(ValueError, match="pass strengths="):
        regularization_path(compute_squared_error, INITIAL_PARAMS, L2, (X, Y))
    with pytest.raises(TypeError, match="function from a strength"):
        max_strength(compute_squared_error, INITIAL_PARAMS, L1(0.1), (X, Y))
    with pytest.raises(ValueError, match="strengths must be"):
        regularization_path(compute_squared_error, INITIAL_PARAMS, L1, (X, Y), [1, -1])


def test_path_indexing_and_repr():
    target = jnp.array([3.0, 1.0])
    path = jaxreg.regularization_path(
        lambda w: jnp.sum((w - target) ** 2) / 2, jnp.zeros(2), jaxreg.L1, strengths=[0.5, 2]
    )
    assert type(path) is jaxreg.linear.Path
    assert_close([fit.params for fit in path], [np.r_[1, 0], np.r_[2.5, 0.5]], atol=1e-5)
    assert repr(path).split() == ["strength", "status", "2", "converged", "0.5", "converged"]
