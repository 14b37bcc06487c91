"""`tune` with lists and grids of strengths."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from tests.helpers import assert_close, compute_squared_error
from tests.training.problem import (
    DATA,
    X,
    Y,
    compute_noisy_loss,
    compute_plain_loss,
    make_lasso_adam,
    run_fit,
    run_grid_search,
)

STOPPER = jaxreg.EarlyStopping(2)


@pytest.mark.parametrize("parallel", [1, 2])
def test_each_run_equals_fit(parallel):
    result = run_grid_search(epochs=40, early_stopping=STOPPER, parallel=parallel)
    runs = [
        run_fit(tx=make_lasso_adam(s), epochs=40, early_stopping=STOPPER)
        for s in result.strengths
    ]
    for name in ("train_loss", "validation_loss"):
        assert_close(
            getattr(result, name), np.array([r.history[name][r.best_index] for r in runs])
        )
    assert result.epochs.tolist() == [r.best_index + 1 for r in runs]
    assert_close(result.params, runs[result.best_index].params)


def test_folds_and_refit_match_fit_without_retracing():
    traces = []

    def loss_fn(params, batch, key):
        traces.append(key)
        return compute_noisy_loss(params, batch, key)

    labels = np.repeat([0, 1, 2], [10, 20, 31])
    result = run_grid_search(loss_fn, validation=None, folds=labels, early_stopping=STOPPER)
    assert len(traces) == 3  # For the layout of the outputs, training and evaluation.
    tx = make_lasso_adam(result.best_strength)
    for fold in (0, 2):
        train, held_out = (
            tuple(a[rows] for a in DATA) for rows in (labels != fold, labels == fold)
        )
        single = run_fit(tx=tx, data=train, validation=held_out, early_stopping=STOPPER)
        assert_close(
            result.fold_losses[result.best_index, fold], single.history["validation_loss"].min()
        )
    refit = run_fit(tx=tx, validation=None, epochs=round(result.epochs[result.best_index]))
    assert_close(result.params, refit.params)


def test_folds_exclude_validation_rows_from_training():
    def loss_fn(w, seen, rows, key):
        return seen[rows] + 0 * w["b"], seen.at[rows].set(1)

    options = {"validation": None, "folds": 4, "state": jnp.zeros(21), "batch_size": 5}
    result = run_grid_search(
        loss_fn, data=np.arange(21), epochs=2, stratify=np.arange(21) % 2, **options
    )
    assert (result.train_loss > 0.99).all() and not result.fold_losses.any()
    assert result.state.all()


def test_selection_matches_linear_cross_validate():
    strengths, folds = np.geomspace(2, 0.002, 10), np.arange(90) % 4
    expected = jaxreg.linear.cross_validate(X, Y, jaxreg.L1, strengths, folds=folds)
    result = run_grid_search(
        compute_plain_loss,
        lambda s: jaxreg.proximal(optax.sgd(0.2), jaxreg.L1(s)),
        (X, Y),
        **{
            "strengths": strengths,
            "folds": folds,
            "epochs": 500,
            "batch_size": None,
            "validation": None,
        },
    )
    assert_close(result.validation_loss, expected.validation_loss, 1e-4)
    assert (result.best_index, result.one_se_index) == (
        expected.best_index,
        expected.one_se_index,
    )
    assert_close(result.params["w"], expected.best.coef, atol=1e-4)
    assert not result.at_edge


def test_pytree_of_settings():
    def loss_fn(params, batch, key, setting):
        x = jaxreg.dropout(key, batch[0], setting["rate"], deterministic=key is None)
        errors = compute_squared_error(params, x, batch[1])
        return errors, {"close": errors < 1}

    grid = jaxreg.grid(rate=[0.1, 0.95], strength=[0.05, 5.0])
    options = {"strengths": grid, "with_setting": True, "has_aux": True}
    result = run_grid_search(loss_fn, lambda s: make_lasso_adam(s["strength"]), **options)
    assert result.best_strength == {"rate": 0.1, "strength": 0.05}
    assert_close(result.params, run_fit().params)
    assert str(result).split()[:2] == ["rate", "strength"]
    assert result.metrics["validation_close"].shape == (4,)


def test_diverged_runs_are_reported_and_excluded():
    result = run_grid_search(make_tx=optax.sgd, strengths=[50.0, 0.05, 1e-4], epochs=20)
    assert result.diverged.tolist() == [True, False, False]
    assert result.best_strength == 0.05
    assert "diverged" in str(result).splitlines()[1]
    with pytest.raises(RuntimeError, match="Every strength diverged"):
        run_grid_search(make_tx=optax.sgd, strengths=[50.0, 60.0, 70.0], epochs=20)


def test_best_at_grid_edge_is_reported():
    result = run_grid_search(strengths=[0.5, 1.0, 2.0])
    assert result.at_edge and "smallest value, at the edge" in str(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": None, "folds": 62}, "more folds"),
        ({"folds": 3}, "not both"),
        ({"strengths": []}, "non-empty"),
        ({"strengths": [0.1, -0.1]}, "non-negative"),
        ({"strengths": [np.nan]}, "strengths must be"),
        ({"strengths": {"a": [1, 2], "b": [1]}}, "jaxreg.grid"),
        ({"make_tx": jaxreg.L1}, "Optax transformation"),
        ({"data": [DATA], "validation": None}, "cannot be split into folds"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run_grid_search(**options)
