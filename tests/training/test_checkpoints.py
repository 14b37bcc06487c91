"""Resuming `fit` from its `checkpoint_dir`."""

import jax
import numpy as np
import optax
import pytest

import jaxreg
from tests.helpers import assert_identical
from tests.training.problem import (
    DATA,
    START,
    compute_counting_loss,
    compute_plain_loss,
    make_counting_state,
    make_lasso_adam,
    run_fit,
)


def fit_with_state(**options):
    stopper = jaxreg.EarlyStopping(25)
    result = run_fit(
        compute_counting_loss, state=make_counting_state(), early_stopping=stopper, **options
    )
    states = [
        (s["steps"], jax.random.key_data(s["key"])) for s in (result.state, result.last_state)
    ]
    return (
        result.params,
        result.last_params,
        result.opt_state,
        result.history,
        result.status,
        states,
    )


def test_resume_is_bit_identical(tmp_path):
    expected = fit_with_state(epochs=500)
    assert expected[4] == "early_stopped"
    fit_with_state(
        epochs=len(expected[3]["train_loss"]) - 5, checkpoint_dir=tmp_path, checkpoint_every=20
    )
    for _ in range(2):
        assert_identical(fit_with_state(epochs=500, checkpoint_dir=tmp_path), expected)
    with pytest.raises(ValueError, match="past epochs=3"):
        fit_with_state(epochs=3, checkpoint_dir=tmp_path)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_different_run_raises_and_changes_no_file(tmp_path):
    run_fit(epochs=1, checkpoint_dir=tmp_path)
    before = read_files(tmp_path)
    for label, options in {
        "optimizer": {"tx": make_lasso_adam(0.051)},
        "optimizer structure": {"tx": optax.sgd(0.1)},
        "key": {"key": jax.random.key(1)},
        "data": {"data": (DATA[0], np.r_[DATA[1][:-1], 0])},
        "batch_size": {"batch_size": 8},
        "initial parameters": {"params": START | {"b": np.float32(1)}},
        "loss": {"loss_fn": compute_plain_loss},
    }.items():
        with pytest.raises(ValueError, match=f"different run.*{label}"):
            run_fit(epochs=2, checkpoint_dir=tmp_path, **options)
    assert read_files(tmp_path) == before
