"""`folds="loo"`, against a refit without each row."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy

import jaxreg
from jaxreg import L1, L2, Status, linear
from jaxreg.linear._validation._scoring import GridScores, check_loo_scores


def make_dataset(rows, columns, family="gaussian"):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns)) * np.geomspace(0.5, 2, columns) + 1
    eta = (x[:, :4] - 1) @ [2, -2, 1, 1]
    noisy = eta + rng.logistic(size=rows)
    counts, classes = rng.poisson(np.exp(eta / 3)), np.digitize(noisy, [-1, 1])
    return x, {"gaussian": noisy, "binomial": noisy > 0, "poisson": counts}.get(family, classes)


def run_loo_and_refits(x, y, *args, **options):
    return (
        linear.cross_validate(x, y, *args, folds=folds, **options)
        for folds in ("loo", np.arange(len(y)))
    )


def make_partial_ridge(strength):
    return L2(strength * (np.arange(60) % 20))


@pytest.mark.parametrize(
    ("shape", "penalty", "options"),
    [
        ((40, 6), L2, {}),
        ((40, 6), L2, {"sample_weight": np.arange(40) % 4, "offset": np.arange(40) / 9}),
        pytest.param(
            (40, 6),
            lambda strength: L2(strength, center=np.ones(6)),
            {"intercept": False},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            (30, 60), L2, {"sample_weight": 1 + np.arange(30) % 3}, marks=pytest.mark.slow
        ),
        pytest.param((30, 60), make_partial_ridge, {}, marks=pytest.mark.slow),
    ],
)
def test_loo_is_exact_for_ridge(shape, penalty, options, x64):
    x, y = make_dataset(*shape)
    loo, refits = run_loo_and_refits(x, y, penalty, [10, 1, 0.01], **options)
    np.testing.assert_allclose(loo.fold_losses, refits.fold_losses, 1e-5, 1e-7)
    np.testing.assert_allclose(loo.standard_error, refits.standard_error, 1e-5)
    sparse = linear.cross_validate(
        scipy.sparse.csr_array(x), y, penalty, [10, 1, 0.01], folds="loo", **options
    )
    np.testing.assert_allclose(sparse.fold_losses, refits.fold_losses, 1e-5, 1e-7)


@pytest.mark.slow
def test_wide_ridge_loo_accuracy_in_float32():
    x, y = make_dataset(30, 60)
    loo = linear.cross_validate(x, y, L2, [1e-4], folds="loo")
    for row, loss in enumerate(loo.fold_losses[0]):
        rest, targets = np.delete(x, row, 0), np.delete(y, row)
        centered = rest - rest.mean(0)
        coef = np.linalg.solve(
            centered.T @ centered / 29 + 1e-4 * np.eye(60), centered.T @ targets / 29
        )
        error = (x[row] - rest.mean(0)) @ coef + targets.mean() - y[row]
        assert loss == pytest.approx(error**2 / 2, rel=1e-3, abs=1e-4)


def make_group_lasso(strength):
    return jaxreg.GroupLasso(strength, group_ids=np.arange(20) // 4)


@pytest.mark.parametrize(
    ("family", "columns", "penalty", "options"),
    [
        ("gaussian", 20, L1, {}),
        pytest.param("gaussian", 20, L1, {"standardize": True}, marks=pytest.mark.slow),
        pytest.param("gaussian", 20, make_group_lasso, {}, marks=pytest.mark.slow),
        pytest.param(
            "gaussian",
            20,
            lambda strength: L1(strength) + L2(strength) + jaxreg.NonNegative(),
            {},
            marks=pytest.mark.slow,
        ),
        pytest.param("binomial", 20, L1, {}, marks=pytest.mark.slow),
        pytest.param(
            "binomial", 200, lambda strength: L2(10 * strength), {}, marks=pytest.mark.slow
        ),
        pytest.param(
            "poisson", 20, L2, {"offset": np.linspace(-0.3, 0.3, 150)}, marks=pytest.mark.slow
        ),
        pytest.param("multinomial", 20, L1, {}, marks=pytest.mark.slow),
        pytest.param(
            "multinomial",
            20,
            lambda strength: jaxreg.GroupLasso(strength, "inputs"),
            {},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_loo_approximates_refits(family, columns, penalty, options):
    loo, refits = run_loo_and_refits(
        *make_dataset(150, columns, family),
        penalty,
        [0.3, 0.05, 0.01],
        family=family,
        **options,
    )
    # Tolerances are relative to the gap between the validation and the training loss.
    change = abs(refits.validation_loss - loo.train_loss)
    assert (abs(loo.validation_loss - refits.validation_loss) < 0.2 * change).all()
    errors = np.median(abs(loo.fold_losses - refits.fold_losses), 1)
    assert (errors < 0.05 * change).all()


@pytest.mark.slow
def test_lasso_loo_ignores_duplicate_and_constant_columns():
    x, y = make_dataset(150, 18)
    plain, padded = (
        linear.cross_validate(a, y, L1, [0.3, 0.01], folds="loo")
        for a in (x, np.c_[x, x[:, 0], np.ones(150)])
    )
    np.testing.assert_allclose(padded.validation_loss, plain.validation_loss, 1e-3)


@pytest.mark.slow
def test_interpolating_strengths_are_unscored():
    result = linear.cross_validate(*make_dataset(100, 200), L1, folds="loo")
    assert np.isnan(result.validation_loss[-1]) and "not judged" in repr(result)
    assert {"x0", "x1"} <= set(result.best.selected) and not result.at_edge


def test_insignificant_minimum_before_unscored_strengths_error():
    outlier = np.r_[np.zeros(99), 9]
    losses = 1 + np.stack(
        [0 * outlier + 0.1, 0 * outlier, outlier / 2, outlier, np.nan * outlier]
    )
    fits = SimpleNamespace(coef=np.eye(5), origin_eta=np.zeros(5))
    scores = GridScores(
        0.5 ** np.arange(5), fits, None, np.full((5, 1), Status.CONVERGED), None, losses
    )
    with pytest.raises(ValueError, match="the best may be among them"):
        check_loo_scores(scores, np.ones(100))
    losses[3] = 1.09
    check_loo_scores(scores, np.ones(100))


def test_loo_unsupported_cases():
    x, y = make_dataset(40, 6)
    is_first_row = np.arange(40) == 0
    for arguments, options, message in [
        (
            (np.c_[x, 100 * is_first_row], y + 9 * is_first_row, L1),
            {},
            "single row has a leverage close to 1",
        ),
        ((x, y, jaxreg.MCP), {}, "does not support MCP"),
        ((x, is_first_row, L1), {"family": "binomial"}, r"holds out class 1 \(total rows: 1\)"),
        ((x, y, L1), {"folds": "all"}, "only string that folds accepts is 'loo'"),
    ]:
        with pytest.raises(ValueError, match=message):
            linear.cross_validate(*arguments, **{"folds": "loo"} | options)
