"""`linear.fit` against scikit-learn and against the optimality conditions."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model
from sklearn.linear_model import Lasso, LogisticRegression

import jaxreg
from jaxreg import L1, L2, Status, linear
from tests.helpers import assert_close, make_regression

X, Y = make_regression()
CLASSES = np.digitize(Y, [-1, 2])
COUNTS = np.random.default_rng(0).poisson(np.exp(Y / 4))


def fit_sklearn_lasso(x, y, strength, **options):
    return Lasso(strength, tol=1e-11, max_iter=10**6, **options).fit(x, y)


def assert_matches_reference(model, reference, atol=3e-4):
    assert model.converged
    coef = reference.coef_.T.reshape(model.coef.shape)
    assert_close(
        [model.coef, model.intercept], [coef, np.squeeze(reference.intercept_)], atol=atol
    )
    np.testing.assert_array_equal(model.coef != 0, coef != 0)


@pytest.mark.parametrize(
    ("x", "y", "strength", "coef", "intercept"),
    [
        ([[0, 5, 0], [2, 5, 0]], [10, 14], 1, [1, 0, 0], 11),
        ([[0], [2]], [3, 3], 0.1, [0], 3),
        ([[0], [2]], [10, 14], 0, [2], 10),
    ],
)
def test_two_row_closed_form_solutions(x, y, strength, coef, intercept):
    model = linear.fit(x, y, L1(strength))
    assert model.converged
    assert_close([model.coef, model.intercept], [np.array(coef), intercept], atol=0)


@pytest.mark.parametrize("labels", [CLASSES > 0, CLASSES], ids=["binomial", "multinomial"])
def test_logistic_matches_sklearn(labels, strict):
    family = "binomial" if labels.dtype == bool else "multinomial"
    reference = LogisticRegression(
        l1_ratio=0.5, alpha=0.04 * len(X), solver="saga", tol=1e-10, max_iter=10**5
    )
    model = linear.fit(X, labels, L1(0.02) + L2(0.02), family=family)
    assert_matches_reference(model, reference.fit(X, labels))
    expected = reference.predict_proba(X)
    assert_close(
        model.predict(X), expected[:, 1] if labels.dtype == bool else expected, atol=1e-4
    )


@pytest.mark.parametrize("scale", [1, 1e4])
def test_poisson_matches_sklearn(scale):
    reference = linear_model.PoissonRegressor(
        alpha=0.1 * scale, tol=1e-9, solver="newton-cholesky"
    )
    model = linear.fit(X, scale * COUNTS, L2(0.1 * scale), family="poisson")
    assert_matches_reference(model, reference.fit(X, scale * COUNTS))
    assert_close(model.predict(X), reference.predict(X), 1e-3)


@pytest.mark.slow
def test_multinomial_group_lasso_drops_whole_features():
    def loss_fn(params):
        return -jax.nn.log_softmax(X @ params["w"] + params["b"])[np.arange(200), CLASSES]

    penalty = jaxreg.GroupLasso(0.03, "inputs")
    expected = jaxreg.minimize(loss_fn, {"w": np.zeros((40, 3)), "b": np.zeros(3)}, penalty)
    model = linear.fit(X, CLASSES, penalty, family="multinomial")
    assert_close(model.coef, expected.params["w"], atol=3e-4)
    assert set(np.count_nonzero(model.coef, 1)) == {0, 3}


def test_smooth_custom_penalty():
    differences = np.diff(np.eye(40), axis=0)
    model = linear.fit(
        X, Y, jaxreg.Custom(lambda w: jnp.sum(jnp.diff(w) ** 2) / 2), intercept=False
    )
    expected = np.linalg.solve(X.T @ X / 200 + differences.T @ differences, X.T @ Y / 200)
    assert_close([model.coef, model.intercept], [expected, 0], atol=1e-4)


def test_wide_problem_with_each_working_set_size():
    x, y = make_regression(150, 700, 40, correlation=0.1)
    for strength in (1.0, 0.3, 0.05):
        assert_matches_reference(
            linear.fit(x, y, L1(strength)), fit_sklearn_lasso(x, y, strength), atol=2e-3
        )
    assert_matches_reference(linear.fit(x, y, L2(1.0)), linear_model.Ridge(150).fit(x, y))


@pytest.mark.slow
def test_wide_logistic_with_per_feature_strengths():
    x, y = make_regression(100, 150, 5)
    factors = np.linspace(0.5, 2, 150)
    reference = LogisticRegression(
        l1_ratio=1, alpha=2, solver="saga", max_iter=10**5, tol=1e-10, fit_intercept=False
    )
    reference.fit(x / factors, y > 1).coef_ /= factors
    model = linear.fit(x, y > 1, L1(0.02 * factors), family="binomial", intercept=False)
    assert_matches_reference(model, reference)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ((X + 1e5).astype(np.float32), (Y + 1e4).astype(np.float32)),
        (X + 1e10, Y),
        (np.round(100 * X).astype(int) + 2**40, Y),
        (X * np.logspace(-3, 3, 40), Y),
        (np.c_[X[:, :37], X[:, 0], np.full(200, 0.1), np.zeros(200)], Y),
        (np.abs(50 * X).astype(np.uint8), Y),
        (jnp.asarray(X, jnp.bfloat16), Y.tolist()),
        (pd.DataFrame(X).astype({0: bool, 1: "Float64"}), pd.Series(Y)),
    ],
    ids=["offsets", "float64", "int64", "scales", "duplicates", "uint8", "bfloat16", "frame"],
)
def test_unusual_dtypes_offsets_and_scales(x, y):
    clean_x, clean_y = np.asarray(x, float), np.asarray(y, float)
    clean_x = clean_x - clean_x[0]
    model, reference = linear.fit(x, y, L1(1e-3)), fit_sklearn_lasso(clean_x, clean_y, 1e-3)
    assert model.converged
    assert_close(model.predict(x), reference.predict(clean_x), 0, 3e-3)
    assert not model.coef[np.ptp(clean_x, axis=0) == 0].any()


def test_standardize_returns_coef_on_original_scale():
    x = X * np.logspace(-3, 3, 40) + 7
    model, reference = (
        linear.fit(x, Y, L1(0.1), standardize=True),
        fit_sklearn_lasso(x / x.std(0), Y, 0.1),
    )
    assert_close(model.coef * x.std(0), reference.coef_, atol=1e-4)
    assert_close(model.intercept, reference.intercept_, 1e-4)


@pytest.mark.slow
def test_fit_in_float64(x64):
    assert_matches_reference(
        linear.fit(X, Y, L1(0.05)), fit_sklearn_lasso(X, Y, 0.05), atol=1e-8
    )


def test_fit_under_jit():
    model = jax.jit(lambda x, y, s: linear.fit(x, y, L1(s)))(X, Y, 0.05)
    assert_matches_reference(model, fit_sklearn_lasso(X, Y, 0.05))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gaussian", "multinomial"])
def test_jax_arrays_closed_over_under_jit(family):
    x, y, weights = jnp.asarray(X), jnp.asarray(CLASSES)[:, None], jnp.linspace(1, 2, 200)

    def fit_coef(strength):
        return linear.fit(x, y, L1(strength), family=family, sample_weight=weights).coef

    assert_close(jax.jit(fit_coef)(0.05), fit_coef(0.05), atol=1e-4)


@pytest.mark.slow
def test_path_with_traced_and_closed_over_arrays():
    x, y = jnp.asarray(X), jnp.asarray(Y)
    path = jax.jit(lambda y: linear.path(x, y, L1, jnp.array([0.05])))(y)
    assert_matches_reference(path[0], fit_sklearn_lasso(X, Y, 0.05))


@pytest.mark.parametrize(
    "where",
    [
        jaxreg.everything,
        pytest.param("*", marks=pytest.mark.slow),
        pytest.param(jaxreg.weights | jaxreg.biases, marks=pytest.mark.slow),
    ],
)
def test_penalty_selecting_intercept_error(where):
    with pytest.raises(ValueError, match="intercept is never penalized"):
        linear.fit(X, Y, L2(1) + L1(100, where=where))
    model = linear.fit(np.c_[X, np.ones(200)], Y, L1(100, where=where), intercept=False)
    assert not model.predict(np.c_[X, np.ones(200)]).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "where",
    [
        ~jaxreg.biases,
        lambda coef: coef.ndim > 0,
        # It would raise IndexError on a scalar intercept.
        lambda path, leaf: leaf.shape[0] > 1,
        jaxreg.weights & (lambda coef: coef.ndim > 0),
    ],
)
def test_penalty_selecting_only_coefficients(where):
    assert_matches_reference(
        linear.fit(X, Y, L1(0.05, where=where)), fit_sklearn_lasso(X, Y, 0.05)
    )


SCALED, GROUPS = X[:, :12] * np.logspace(-3, 3, 12), np.arange(12) % 4


def fit_scaled_columns(penalty):
    """Return the loss's negative gradient and the coefficients, with a column per group."""
    model = linear.fit(SCALED, Y, penalty)
    assert model.converged
    coef = np.asarray(model.coef, float)
    centered = SCALED - SCALED.mean(0)
    return (centered.T @ (Y - centered @ coef) / 200).reshape(3, 4), coef.reshape(3, 4)


@pytest.mark.parametrize(("strength", "l1", "l2"), [(0.003, 0, 0), (2, 0, 0), (0.3, 0.01, 0.1)])
def test_group_lasso_is_optimal_on_badly_scaled_columns(strength, l1, l2):
    groups = jaxreg.GroupLasso(strength / 2, group_ids=GROUPS, group_weights=None)
    descent, coef = fit_scaled_columns(2 * groups + L1(l1) + L2(l2))
    descent = np.sign(descent) * np.maximum(abs(descent) - l1, 0) - l2 * coef
    norms = np.linalg.norm(coef, axis=0)
    assert norms.any()
    assert (np.linalg.norm(descent, axis=0)[norms == 0] <= strength).all()
    violations = (descent - strength * coef / np.maximum(norms, 1e-30)) / SCALED.std(0).reshape(
        3, 4
    )
    assert abs(violations[:, norms > 0]).max() < 1e-4


@pytest.mark.slow
def test_max_norm_is_optimal_on_badly_scaled_columns():
    descent, coef = fit_scaled_columns(jaxreg.MaxNorm(2.0, group_ids=GROUPS))
    assert_close(np.linalg.norm(coef, axis=0), np.full(4, 2))
    descent, coef = descent / SCALED.std(0).reshape(3, 4), coef / SCALED.std(0).reshape(3, 4)
    multipliers = (descent * coef).sum(0) / (coef**2).sum(0)
    assert (multipliers > 0).all()
    assert abs(descent - multipliers * coef).max() < 1e-4


@pytest.mark.parametrize(
    "family", ["binomial", pytest.param("multinomial", marks=pytest.mark.slow)]
)
def test_separable_classes_report_unbounded(family):
    y = X[:, 0] > 0
    with pytest.warns(jaxreg.ConvergenceWarning, match="separable"):
        model = linear.fit(X, y, L1(0.0), family=family)
    assert model.status == Status.UNBOUNDED
    assert linear.fit(X, y, L1(1e-4), family=family).converged


def test_failed_fit_under_jit_returns_nan():
    def fit_model(strength, max_steps):
        return linear.fit(X, X[:, 0] > 0, L1(strength), family="binomial", max_steps=max_steps)

    models = jax.jit(jax.vmap(fit_model))(
        np.array([0, 0.01, 0.01]), np.array([10**5, 2, 10**5])
    )
    assert models.status.tolist() == [Status.UNBOUNDED, Status.MAX_STEPS, Status.CONVERGED]
    for values in (models.coef, models.intercept):
        assert np.isnan(values[:2]).all() and np.isfinite(values[2]).all()
    assert np.isnan(jax.tree.map(lambda x: np.asarray(x)[0], models).predict(X)).all()


@pytest.mark.slow
def test_path_under_jit_returns_nan_only_for_failed_strengths():
    path = jax.jit(lambda x: linear.path(x, X[:, 0] > 0, L1, [0.01, 0], family="binomial"))(X)
    assert np.isfinite(path.coef[0]).all() and np.isnan(path.coef[1]).all()


@pytest.mark.parametrize("labels", [np.arange(40_000), np.arange(40_000).astype(str)])
def test_multinomial_rejects_too_many_classes(labels):
    with pytest.raises(ValueError, match=r"y has 40,000 distinct labels, .* is 6,710"):
        linear.fit(np.ones((40_000, 2)), labels, L1(0.1), family="multinomial")


def test_max_steps_reports_non_convergence():
    with pytest.warns(jaxreg.ConvergenceWarning, match="max_steps"):
        model = linear.fit(X, Y, L1(0.05), max_steps=2)
    assert not model.converged
    assert "max_steps" in str(model)


def test_column_names_in_repr_and_predict():
    frame = pd.DataFrame(X, columns=["a\nb", *map(str, range(39))])
    model = linear.fit(frame, Y, L1(0.05))
    assert str(model).splitlines()[3].startswith(r"a\nb")
    assert_close(model.predict(frame[frame.columns[::-1]]), model.predict(X))
    with pytest.raises(ValueError, match="no column '38'"):
        model.predict(frame.iloc[:, :-1])


def replace_entries(array, index, value):
    array = np.array(array, float)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": replace_entries(X, (7, 3), np.nan)}, "X has NaN or inf at row 7 in column 3"),
        ({"X": replace_entries(X, (slice(None), 3), np.inf)}, "X has NaN or inf at row 0"),
        ({"y": [[1], [0, 1]] * 100}, "y has rows of unequal length"),
        ({"y": [[1], [0, 1]] * 100, "family": "binomial"}, "y has rows of unequal length"),
        ({"y": ["a", "b"] * 100}, 'If it names classes, pass family="binomial"'),
        ({"X": pd.DataFrame({"city": ["a"] * 200})}, "text, .* in column 'city'"),
        ({"X": X[:, 0]}, "matrix"),
        ({"y": replace_entries(Y, 5, np.inf)}, "y has NaN or inf at row 5"),
        ({"y": Y[:-1]}, r"y must have shape \(200,\)"),
        ({"y": (Y > 0) / 2, "family": "binomial"}, "or integers, but y has 0.5"),
        ({"y": 0 * Y, "family": "binomial"}, "two classes"),
        ({"y": abs(Y), "family": "multinomial"}, "integer labels"),
        ({"family": "poisson"}, "non-negative counts"),
        ({"family": "gamma"}, "family must be one of"),
        ({"sample_weight": -np.ones(200)}, "sample_weight must be finite and non-negative"),
        ({"sample_weight": np.zeros(200)}, "zero for every row"),
    ],
)
def test_invalid_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        linear.fit(**{"X": X, "y": Y, "penalty": L1(0.1)} | changes)
