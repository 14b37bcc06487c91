"""Columns at the limits of a dtype: extreme scales, and integers that `jit` truncates."""

import jax
import numpy as np
import pytest
import scipy

from jaxreg import L1, L2, linear
from tests.helpers import assert_close, make_regression

X, Y = make_regression(90, 4, 4)
Y += 3 * X[:, 0]
# JAX raises one or the other for an exception in a callback.
CALLBACK_ERRORS = ValueError, jax.errors.JaxRuntimeError


def scale_column(scale, x=X):
    factors = np.r_[scale, np.ones(x.shape[1] - 1)]
    return x * factors, factors


@pytest.mark.parametrize(
    ("family", "convert"),
    [
        ("gaussian", np.asarray),
        ("gaussian", np.float32),
        ("binomial", np.asarray),
        pytest.param("gaussian", scipy.sparse.csr_array, marks=pytest.mark.slow),
        pytest.param("multinomial", np.asarray, marks=pytest.mark.slow),
    ],
)
def test_standardized_fit_is_scale_invariant(family, convert):
    y = Y if family == "gaussian" else Y > 1
    expected = linear.fit(convert(X), y, L1(0.02), family=family, standardize=True)
    for scale in (1e-27, 1e-20, 1e20, 1e27):
        x, factors = scale_column(scale)
        model = linear.fit(convert(x), y, L1(0.02), family=family, standardize=True)
        assert_close(np.asarray(model.coef).T * factors, expected.coef.T, atol=1e-4)
        assert_close(model.predict(convert(x)), expected.predict(X), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_scale_invariance_of_other_entry_points(scale):
    def fit_coef(x, y=Y):
        return linear.fit(x, y, L1(0.1), standardize=True).coef

    x, factors = scale_column(scale)
    assert_close(jax.jit(fit_coef)(x) * factors, fit_coef(X), atol=1e-4)
    for folds in (3, "loo"):
        actual, expected = (
            linear.cross_validate(a, Y, L1, [1, 0.1], folds=folds, standardize=True)
            for a in (x, X)
        )
        assert_close(actual.validation_loss, expected.validation_loss, 1e-3)
    # Over 112 columns, the host multiplies only the working set.
    wide_x, y = make_regression(300, 150)
    x, factors = scale_column(scale, wide_x)
    assert_close(fit_coef(np.float32(x), y) * factors, fit_coef(wide_x, y), atol=1e-4)


@pytest.mark.parametrize("scale", [1e-20, 1e-32])
def test_unstandardized_tiny_column_requires_suppressing_penalty(scale):
    x, _ = scale_column(scale)
    model, expected = (linear.fit(a, Y, L1(0.1)) for a in (x, x[:, 1:]))
    assert_close(model.coef, np.r_[0, expected.coef], atol=1e-4)
    for strength in (0.0, 0.1 * scale):
        with pytest.raises(ValueError, match=r"X has values of scale .* in column 0"):
            linear.fit(x, Y, L1(strength))


@pytest.mark.parametrize(
    ("scale", "standardize", "expected_fix"),
    [
        (1e-32, True, "column, or set jax_enable_x64"),
        (1e-50, True, "column, or set jax_enable_x64"),
        (1e35, True, "column, or set jax_enable_x64"),
        (1e50, True, "column, or set jax_enable_x64"),
        (1e20, False, "pass standardize=True"),
    ],
)
def test_unsupported_scale_error_names_column(scale, standardize, expected_fix):
    with pytest.raises(ValueError, match=f"scale .* in column 0, .*{expected_fix}"):
        linear.fit(scale_column(scale)[0], Y, L1(0.1), standardize=standardize)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_underflow_in_last_row_error(convert):
    x = np.c_[X, np.r_[np.zeros(89), 1e-50]]
    with pytest.raises(ValueError, match="scale 1e-50 in column 4"):
        linear.fit(convert(x), Y, L2(0.1), standardize=True)


def test_jit_rejects_truncated_timestamps():
    @jax.jit
    def fit_slope(x, y):
        return linear.fit(x, y, L1(0.0), standardize=True).coef[0]

    steps = np.arange(90)[:, None]
    timestamps, y = 1_700_000_000_000 + 86_400_000 * steps, 0.432 * steps[:, 0]
    assert_close(fit_slope(steps, y), 0.432)
    for x in (timestamps, 1000 * timestamps, timestamps[0] + steps):
        with pytest.raises(CALLBACK_ERRORS, match="low 32 bits of an int64"):
            fit_slope(x, y).block_until_ready()
    model = linear.fit(timestamps, y, L1(0.0), standardize=True)
    assert_close(model.coef, 5e-9, atol=0)
    for predict in (
        jax.jit(lambda x: model.predict(x)),
        lambda x: jax.jit(linear.Model.predict)(model, x),
    ):
        with pytest.raises(CALLBACK_ERRORS, match="low 32 bits of an int64"):
            predict(timestamps).block_until_ready()
