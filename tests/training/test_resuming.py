"""Resuming a run whose arguments changed between two calls of `fit`."""

import shutil

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import MultiSteps, adam, chain, clip, sgd

import jaxreg
from tests.helpers import assert_close, assert_identical
from tests.training.minimal_problem import SGD, WIDE, X, compute_squared_loss, fit_epochs


def use_absolute_error_in_evaluation(w, x, key):
    return compute_squared_loss(w, x, key) if key is not None else abs(x @ w - 1) / 2


def upweight_last_rows(w, x, key):
    return compute_squared_loss(w, x, key) * jnp.where(x[:, 0] > 1.5, 10, 1)


def make_warmup(steps):
    return sgd(optax.warmup_cosine_decay_schedule(0, 0.01, 10, steps))


def make_step_decay(step):
    return sgd(optax.piecewise_constant_schedule(0.1, {step: 0.1}))


def make_max_norm(radius):
    return jaxreg.proximal(adam(0.1), jaxreg.MaxNorm(radius))


def make_plateau(patience):
    return chain(SGD, optax.contrib.reduce_on_plateau(patience=patience))


def make_cosine(steps):
    return sgd(optax.cosine_decay_schedule(0.1, steps))


@pytest.mark.parametrize(
    ("before", "after", "label"),
    [
        ({"tx": MultiSteps(sgd(0.1), 4)}, {"tx": MultiSteps(sgd(0.2), 4)}, "optimizer"),
        ({"tx": MultiSteps(SGD, 4)}, {"tx": MultiSteps(SGD, 8)}, "optimizer"),
        (
            {"tx": MultiSteps(make_cosine(500), 4)},
            {"tx": MultiSteps(make_cosine(900), 4)},
            "optimizer",
        ),
        ({"tx": make_warmup(48)}, {"tx": make_warmup(240)}, "optimizer"),
        ({"tx": make_step_decay(1000)}, {"tx": make_step_decay(5000)}, "optimizer"),
        ({"tx": make_max_norm(1.0)}, {"tx": make_max_norm(3.0)}, "optimizer"),
        ({"tx": make_plateau(3)}, {"tx": make_plateau(30)}, "optimizer"),
        ({"data": np.c_[0:2:99j]}, {"loss_fn": upweight_last_rows}, "loss"),
        ({"tx": sgd(0.1, 0.9)}, {"tx": sgd(0.1, 0.95)}, "optimizer"),
        ({"tx": chain(clip(1.5), SGD)}, {"tx": chain(clip(100), SGD)}, "optimizer"),
        ({"tx": chain(clip(1.5), adam(0.1))}, {"tx": chain(clip(100), adam(0.1))}, "optimizer"),
        ({"tx": optax.adamw(1e-3)}, {"tx": optax.adamw(1e-3, weight_decay=0.01)}, "optimizer"),
        ({"params": [1.0, 2.0], "data": np.ones((1, 2))}, {"params": [2.0, 1.0]}, "initial"),
        ({"data": lambda _: [X]}, {"loss_fn": lambda *x: 2 * compute_squared_loss(*x)}, "loss"),
        ({"data": [X, 2 * X, X]}, {"data": [2 * X, X, X]}, "data"),
        (
            {"validation": X},
            {"loss_fn": use_absolute_error_in_evaluation},
            "loss in evaluation",
        ),
    ],
)
def test_change_without_allow_changes_raises(before, after, label, tmp_path):
    fit_epochs(tmp_path, 2, **before)
    with pytest.raises(ValueError, match=f"differs in: {label}.*allow_changes=True"):
        fit_epochs(tmp_path, 4, **before | after)


@pytest.mark.parametrize("make_tx", [sgd, optax.inject_hyperparams(sgd)])
def test_allowed_change_of_learning_rate(make_tx, tmp_path):
    fit_epochs(tmp_path, 2, tx=make_tx(0.1))
    fit_epochs(tmp_path, 3, tx=make_tx(0.01), allow_changes=True)
    assert_close(fit_epochs(tmp_path, 4, tx=make_tx(0.01)).params, 0.385344)


def test_allowed_change_of_optimizer_and_dtype(tmp_path, caplog):
    fit_epochs(tmp_path, 2)
    options = {"params": jnp.zeros(1, jnp.bfloat16), "tx": sgd(0.1, momentum=0.9)}
    result = fit_epochs(tmp_path, 3, allow_changes=True, **options)
    assert result.params.dtype == jnp.bfloat16
    assert_close(result.params, 1 - 0.8**3, 0.01)
    assert "is reinitialized" in caplog.text
    with pytest.raises(ValueError, match=r"model structure.*new checkpoint_dir"):
        fit_epochs(tmp_path, 4, allow_changes=True, **WIDE)


def test_allowed_change_of_patience_or_validation(tmp_path):
    def fit_with_stopper(directory, patience, validation=-X, **options):
        stopper = jaxreg.EarlyStopping(patience)
        return fit_epochs(
            directory, 20, validation=validation, early_stopping=stopper, **options
        )

    assert len(fit_with_stopper(tmp_path, 2).history["train_loss"]) == 3
    resumed, expected = (
        fit_with_stopper(tmp_path, 5, allow_changes=True),
        fit_with_stopper(None, 5),
    )
    assert_identical((resumed.params, resumed.history), (expected.params, expected.history))
    # The stored best score is not comparable with scores on the new rows.
    assert fit_with_stopper(tmp_path, 5, -9 * X, allow_changes=True).best_index == 6


def test_diverged_run_resumes_with_lower_rate(tmp_path):
    diverged = fit_epochs(tmp_path, 9, tx=sgd(1e10))
    assert diverged.status == "diverged"
    resumed = fit_epochs(
        tmp_path, 4, lambda w, x, _: abs(x @ w), tx=sgd(1.0), allow_changes=True
    )
    assert resumed.status == "completed"
    assert np.isfinite(resumed.history["train_loss"]).sum() == 4


def test_sparsify_change_after_pattern_is_fixed_raises(tmp_path):
    fit_epochs(tmp_path, 2, tx=jaxreg.sparsify(SGD, 0.5, 2), **WIDE)
    with pytest.raises(ValueError, match="more steps"):
        fit_epochs(tmp_path, 9, tx=jaxreg.sparsify(SGD, 0.9, 2), allow_changes=True, **WIDE)
    with pytest.raises(ValueError, match="more steps"):
        tx = jaxreg.sparsify(SGD, 0.5, 2, structure="2:4")
        fit_epochs(tmp_path, 9, tx=tx, allow_changes=True, **WIDE)
    result = fit_epochs(
        tmp_path, 9, tx=jaxreg.sparsify(SGD, 0.9, 9), allow_changes=True, **WIDE
    )
    assert jnp.sum(result.params == 0) == 270


def test_new_optimizer_constraints_hold_for_best_params(tmp_path):
    options = WIDE | {"validation": WIDE["data"], "early_stopping": jaxreg.EarlyStopping(99)}
    fit_epochs(tmp_path / "a", 9, tx=jaxreg.decoupled(SGD, jaxreg.L2(0.1), 0.1), **options)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    options["allow_changes"] = True
    pruned = fit_epochs(tmp_path / "a", 14, tx=jaxreg.sparsify(SGD, 0.9, 5), **options)
    assert jnp.sum(pruned.params == 0) == 270
    bounded = fit_epochs(
        tmp_path / "b", 11, tx=jaxreg.proximal(SGD, jaxreg.Box(0, 0.1)), **options
    )
    assert bounded.params.min() == 0


def test_leaf_of_size_zero_is_saved(tmp_path):
    def compute_loss(w, state, x, key):
        return compute_squared_loss(w, x, key), state

    for epochs in (1, 2):
        result = fit_epochs(tmp_path, epochs, compute_loss, state=np.zeros((0, 3)))
    assert result.state.shape == (0, 3)
    assert_close(result.params, 1 - 0.8**2)
