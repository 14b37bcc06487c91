import re

import equinox as eqx
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxreg
from jaxreg.training._convolutions import rewrite_convolutions
from tests.helpers import apply_step, assert_close, assert_identical
from tests.training.problem import (
    BATCHES,
    DATA,
    START,
    TX,
    VALIDATION,
    compute_counting_loss,
    compute_plain_loss,
    make_counting_state,
    run_fit,
)


def test_fit_matches_manual_loop():
    params, state = START, TX.init(START)
    for batch in 3 * BATCHES:
        grads = jax.grad(lambda p, batch: compute_plain_loss(p, batch, None).mean())(
            params, batch
        )
        params, state = apply_step(TX, params, state, grads)
    result = run_fit(compute_plain_loss, epochs=3, shuffle=False)
    assert_close((result.params, result.opt_state), (params, state), atol=1e-5)
    assert_close(
        result.history["validation_loss"][-1],
        compute_plain_loss(params, VALIDATION, None).mean(),
    )
    assert result.status == "completed"


@pytest.mark.parametrize(
    "stream",
    [
        lambda: BATCHES,
        lambda: lambda epoch: iter(BATCHES),
        lambda: grain.MapDataset.source(list(zip(*DATA, strict=True))).batch(16),
    ],
    ids=["list", "function", "grain"],
)
def test_streams_match_arrays(stream):
    expected = run_fit(epochs=3, shuffle=False)
    result = run_fit(data=stream(), epochs=3, validation=[VALIDATION])
    assert_close(
        (result.params, result.history), (expected.params, expected.history), atol=1e-5
    )


def test_data_frames_and_lists_match_arrays():
    expected = run_fit(epochs=2).params
    assert_identical(
        run_fit(data=(pd.DataFrame(DATA[0]), DATA[1].tolist()), epochs=2).params, expected
    )
    assert_identical(run_fit(data=[a.astype(float) for a in DATA], epochs=2).params, expected)


@pytest.mark.parametrize("batch_size", [1, 7, 10, 99, None])
def test_each_example_counts_once(batch_size, strict):
    def compute_loss(w, rows, key):
        return rows + 0 * w, {"last": rows == 512}

    powers = 2.0 ** np.arange(10)
    options = {"batch_size": batch_size, "validation": powers[:3], "has_aux": True, "epochs": 2}
    history = run_fit(compute_loss, jnp.zeros(()), optax.sgd(0.1), powers, **options).history
    expected = {
        "train_loss": 102.3,
        "train_last": 0.1,
        "validation_loss": 7 / 3,
        "validation_last": 0,
    }
    assert_close(history, expected)


def test_one_shot_iterator_loses_no_batch():
    options = {"epochs": 1, "validation": None, "has_aux": True}
    result = run_fit(
        lambda p, b, k: (b[1] + 0 * p["b"], {"y": b[1]}), data=iter(BATCHES), **options
    )
    assert_close(result.history["train_y"], DATA[1].mean())


def test_epochs_have_different_shuffles():
    def compute_loss(w, visited_rows, rows, key):
        return 0 * w + rows, jnp.append(visited_rows[len(rows) :], rows)

    options = {"state": jnp.zeros(40), "epochs": 2, "batch_size": 5, "validation": None}
    first, second = np.split(
        run_fit(compute_loss, 0.0, optax.sgd(0.1), np.arange(20.0), **options).state, 2
    )
    assert sorted(first) == sorted(second) == list(range(20))
    assert first.tolist() not in (second.tolist(), list(range(20)))


@pytest.mark.parametrize("as_stream", [False, True])
def test_weights_match_repeated_rows(as_stream):
    counts = np.arange(61) % 3
    repeated = tuple(a.repeat(counts, 0) for a in DATA)
    expected = run_fit(compute_plain_loss, data=repeated, validation=repeated, batch_size=None)
    data, weights = ([DATA], lambda batch: counts) if as_stream else (DATA, 5 * counts)
    options = {"sample_weight": weights, "validation_weight": weights, "batch_size": None}
    result = run_fit(compute_plain_loss, data=data, validation=data, **options)
    assert_close(
        (result.params, result.history), (expected.params, expected.history), 1e-4, 1e-5
    )


def test_early_stopping_keeps_best_params_and_state():
    stopper = jaxreg.EarlyStopping(3)
    result = run_fit(
        compute_counting_loss, state=make_counting_state(), epochs=300, early_stopping=stopper
    )
    losses = result.history["validation_loss"]
    assert result.status == "early_stopped"
    assert result.best_index == losses.argmin() == len(losses) - 4
    assert_close(compute_plain_loss(result.params, VALIDATION, None).mean(), losses.min())
    assert result.state["steps"] == 4 * (result.best_index + 1)
    assert result.last_state["steps"] == 4 * len(losses)


def test_monitor_selects_metric():
    def compute_loss(params, batch, key):
        return compute_plain_loss(params, batch, key), {
            "bias": jnp.full(len(batch[1]), -params["b"])
        }

    result = run_fit(
        compute_loss,
        has_aux=True,
        monitor="bias",
        early_stopping=jaxreg.EarlyStopping(2, mode="max"),
    )
    assert result.best_index == result.history["validation_bias"].argmax()


@pytest.mark.parametrize("data", [DATA, BATCHES], ids=["arrays", "stream"])
def test_divergence_keeps_last_finite_params(data, caplog):
    tx = optax.sgd(3.0)
    result = run_fit(tx=tx, data=data, epochs=200)
    assert result.status == "diverged" and "diverged" in caplog.text
    assert not np.isfinite(
        result.history["validation_loss"][-1] + result.history["train_loss"][-1]
    )
    last_finite = run_fit(tx=tx, data=data, epochs=len(result.history["train_loss"]) - 1)
    assert last_finite.status == "completed"
    assert_identical(result.params, last_finite.params)


def test_equinox_model_trains_without_donation():
    model = eqx.nn.MLP(8, "scalar", 8, 1, key=jax.random.key(0))

    def compute_loss(model, batch, key):
        return (jax.vmap(model)(batch[0]) - batch[1]) ** 2

    result = run_fit(compute_loss, model)
    assert (
        compute_loss(result.params, DATA, None).mean()
        < 0.7 * compute_loss(model, DATA, None).mean()
    )


def test_loss_is_traced_once_across_epochs_and_calls(capsys):
    traces = []

    def compute_loss(params, batch, key):
        traces.append(key)
        return compute_plain_loss(params, batch, key)

    assert len(run_fit(compute_loss, epochs=300, progress=True).history["train_loss"]) == 300
    run_fit(compute_loss, epochs=2)
    assert len(traces) == 3  # For the layout of the outputs, training and evaluation.
    assert "300/300" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": (np.ones((0, 8)), np.ones(0))}, "data is empty"),
        ({"data": []}, "data is empty"),
        ({"data": {"x": DATA[0], "y": DATA[1][:5]}}, "'x' has 61, 'y' has 5"),
        ({"data": (*DATA, 3.0)}, "'2' is not one"),
        ({"data": iter(BATCHES)}, "one-shot iterator"),
        ({"validation": None, "early_stopping": jaxreg.EarlyStopping()}, "needs validation"),
        ({"early_stopping": jaxreg.EarlyStopping(mode="max")}, "worst loss"),
        ({"monitor": "accuracy"}, "monitor must be"),
        ({"loss_fn": lambda *a: compute_plain_loss(*a)[1:]}, "one row per example"),
        ({"loss_fn": jaxreg.objective(compute_plain_loss, jaxreg.L2(1))}, "counted twice"),
        ({"has_aux": True}, r"must return \(losses, metrics\)"),
        ({"params": {"w": np.zeros(8, int)}}, "'w' is an integer"),
        ({"sample_weight": -np.ones(61)}, "non-negative"),
        ({"tx": jaxreg.L1(1)}, "Optax transformation"),
        ({"batch_size": 0}, "batch_size"),
        ({"key": 0}, "random key"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run_fit(**options)


def test_convolution_rewrite_uses_nhwc_and_keeps_gradient():
    model = eqx.nn.Sequential(
        [
            eqx.nn.Conv2d(2, 4, 3, 2, groups=2, key=jax.random.key(0)),
            eqx.nn.Conv2d(4, 1, 2, key=jax.random.key(1)),
        ]
    )
    images = np.random.default_rng(0).normal(size=(6, 2, 7, 9))

    def compute_loss(model, images, key=None):
        return jnp.mean(jax.checkpoint(jax.jit(jax.vmap(model)))(images) ** 2, (1, 2, 3))

    compute_grads = jax.grad(lambda model: compute_loss(model, images).mean())
    result = run_fit(compute_loss, model, optax.sgd(1.0), images, epochs=1, validation=None)
    assert_close(result.params, optax.tree.sub(model, compute_grads(model)))
    program = jax.jit(rewrite_convolutions(compute_grads)).lower(model).as_text()
    assert set(re.findall(r"dim_numbers = (\S.*?\]), window", program)) == {
        "[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"
    }
