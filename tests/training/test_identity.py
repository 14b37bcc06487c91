"""The comparison of a call with a saved run."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from jaxreg.training import _identity
from jaxreg.training._fingerprints import fingerprint_jaxpr
from tests.helpers import assert_close, assert_identical
from tests.training.problem import run_fit

X, SGD = np.ones((1000, 1), np.float32), optax.sgd(0.1)
# One row in a hundred has the label 1.
LABELS = (np.arange(1000) % 100 == 57).astype(np.int32)


def make_weighted_loss(weight):
    return lambda w, batch, key, *_: (
        (batch[0] @ w - batch[1]) ** 2 * jnp.where(batch[1], weight, 1)
    )


UNWEIGHTED = make_weighted_loss(1.0)


def fit_weighted(directory, loss_fn=UNWEIGHTED, tx=SGD, data=(X, LABELS), **options):
    options = {"key": jax.random.key(0), "epochs": 2, "checkpoint_every": 99} | options
    return jaxreg.fit(loss_fn, np.zeros(1), tx, data, checkpoint_dir=directory, **options)


def make_step_decay(step):
    return optax.sgd(optax.piecewise_constant_schedule(0.1, {step: 0.1}))


def make_plateau_sgd(factor):
    return optax.chain(SGD, optax.contrib.reduce_on_plateau(factor))


def make_stream(*signs):
    return lambda epoch: ((X[:4], sign * X[:4, 0]) for sign in signs)


def scale_gradient(factor):
    identity = jax.custom_vjp(lambda w: w)
    identity.defvjp(lambda w: (w, None), lambda _, g: (factor * g,))
    return lambda w, batch, key: UNWEIGHTED(identity(w), batch, key)


def look_up_weights(table):
    return lambda w, batch, key: UNWEIGHTED(w, batch, key) * jnp.asarray(table)[batch[1]]


def write_to_ref(factor):
    def compute_loss(w, batch, key):
        ref = jax.new_ref(jnp.zeros(len(batch[1])))
        jax.jit(lambda ref: ref.__setitem__(..., factor * batch[1]))(ref)
        return (batch[0] @ w - ref[...]) ** 2

    return compute_loss


def change_one_row(x, amount):
    return np.where(np.arange(len(x))[:, None] == 613, x + amount, x)


@pytest.mark.parametrize(
    ("option", "before", "after", "label"),
    [
        ("loss_fn", UNWEIGHTED, make_weighted_loss(100.0), "loss"),
        ("loss_fn", scale_gradient(1), scale_gradient(2), "loss"),
        ("loss_fn", look_up_weights([1.0, 2.0]), look_up_weights([1.0, 2.000001]), "loss"),
        ("loss_fn", write_to_ref(1.0), write_to_ref(-1.0), "loss"),
        ("tx", make_step_decay(130), make_step_decay(225), "optimizer"),
        ("tx", make_plateau_sgd(0.1), make_plateau_sgd(0.5), "optimizer"),
        ("tx", *map(optax.inject_hyperparams(optax.sgd), (0.1, 0.100001)), "optimizer"),
        ("data", make_stream(1), make_stream(-1), "data"),
        ("data", make_stream(1, 1, 1), make_stream(1, 1, -1), "data"),
        ("data", (X, LABELS), (change_one_row(X, 1e-6), LABELS), "data"),
    ],
)
def test_any_change_raises(option, before, after, label, tmp_path):
    fit_weighted(tmp_path, **{option: before})
    with pytest.raises(ValueError, match=rf"differs in: {label}\. No file was changed"):
        fit_weighted(tmp_path, **{option: after})


def test_search_with_changed_loss_or_make_tx_raises(tmp_path):
    def tune_rate(loss_fn, make_tx):
        data, options = (X, LABELS), {"key": jax.random.key(0), "checkpoint_dir": tmp_path}
        options |= {"strengths": [0.01, 0.1, 0.5], "validation": data, "epochs": 2}
        return jaxreg.tune(loss_fn, np.zeros(1), make_tx, data, **options)

    tune_rate(UNWEIGHTED, optax.sgd)
    with pytest.raises(ValueError, match=r"differs in: loss, loss in evaluation\."):
        tune_rate(make_weighted_loss(100.0), optax.sgd)
    with pytest.raises(ValueError, match=r"differs in: optimizer\."):
        tune_rate(UNWEIGHTED, lambda rate: optax.sgd(jnp.minimum(rate, 0.4)))


def test_changed_global_raises_or_recompiles(tmp_path):
    settings = {"weight": 1.0}

    def compute_loss(w, batch, key):
        return make_weighted_loss(settings["weight"])(w, batch, key)

    fit_weighted(tmp_path, compute_loss)
    settings["weight"] = 100.0
    with pytest.raises(ValueError, match="differs in: loss"):
        fit_weighted(tmp_path, compute_loss, epochs=90)
    result = fit_weighted(tmp_path, compute_loss, epochs=90, allow_changes=True)
    assert_close(result.params, 1000 / 1990)


def test_digest_ignores_names_jit_order_and_unused_code():
    def compute_original(x):
        first, second = jnp.sin(x), 2 * x
        return first + second

    def compute_refactored(x):
        jnp.cos(x)
        second = 2 * jax.ad_checkpoint.checkpoint_name(x, "input")
        return jax.jit(jnp.sin)(x) + second

    functions = compute_original, compute_refactored, lambda x: jnp.sin(2 * x) + x
    digests = [fingerprint_jaxpr(jax.make_jaxpr(f)(X))["digest"] for f in functions]
    assert digests[0] == digests[1] != digests[2]


def test_other_process_resumes_without_warning(tmp_path, caplog):
    program = """
import sys, tests.conftest
from tests.training.problem import run_fit
run_fit(epochs=1, checkpoint_dir=sys.argv[1])
"""
    environment = os.environ | {"PYTHONHASHSEED": "17"}
    command = [sys.executable, "-c", program, tmp_path]
    subprocess.run(command, check=True, env=environment, cwd=Path(__file__).parents[2])
    assert_identical(
        run_fit(epochs=2, checkpoint_dir=tmp_path).params, run_fit(epochs=2).params
    )
    assert "without a comparison" not in caplog.text


def test_other_machine_allows_only_rounding(tmp_path, monkeypatch):
    first = fit_weighted(tmp_path, make_weighted_loss(3.0))
    monkeypatch.setattr(_identity, "_identify_machine", lambda: "another machine")
    for changes in (
        {"loss_fn": make_weighted_loss(3.001)},
        {"data": (X, np.roll(LABELS, 1))},
        {"data": (change_one_row(X, 1), LABELS)},
    ):
        with pytest.raises(ValueError, match="differs in"):
            fit_weighted(tmp_path, **{"loss_fn": make_weighted_loss(3.0)} | changes)
    data = np.nextafter(X, 9), LABELS
    resumed = fit_weighted(tmp_path, make_weighted_loss(3.0000003), data=data, epochs=3)
    assert_identical(resumed.history["train_loss"][:2], first.history["train_loss"])


def test_other_versions_compare_all_but_traces(tmp_path, monkeypatch, caplog):
    fit_weighted(tmp_path)
    monkeypatch.setattr(_identity, "_get_versions", lambda: {"jax": "99"})
    fit_weighted(tmp_path)
    assert "without a comparison" not in caplog.text
    with pytest.raises(ValueError, match=r"differs in: data\."):
        fit_weighted(tmp_path, data=(-X, LABELS))
    fit_weighted(tmp_path, lambda *args: UNWEIGHTED(*args) + 0, epochs=3)
    assert "without a comparison of: loss." in caplog.text


def test_allowed_change_applies_under_other_versions(tmp_path, monkeypatch):
    make_tx, data = optax.inject_hyperparams(optax.sgd), (X, X[:, 0])
    fit_weighted(tmp_path, tx=make_tx(0.1), data=data)
    monkeypatch.setattr(_identity, "_get_versions", lambda: {"jax": "99"})
    result = fit_weighted(tmp_path, tx=make_tx(0.01), data=data, epochs=3, allow_changes=True)
    assert_close(result.params, 1 - 0.8**2 * 0.98, 1e-4)


def test_random_stream_resumes_with_warning(tmp_path, caplog):
    rng = np.random.default_rng(0)

    def draw_batches(epoch):
        row_count = rng.integers(2, 4)
        return [(X[:row_count], rng.normal(size=row_count))]

    fit_weighted(tmp_path, data=draw_batches)
    assert fit_weighted(tmp_path, data=draw_batches, epochs=3).status == "completed"
    assert "without a comparison of: data." in caplog.text


def test_large_leaf_does_not_hide_changed_targets_on_other_machine(tmp_path, monkeypatch):
    def make_tokens(sign):
        return lambda epoch: [(X[:4], sign * X[:4, 0], np.full((4, 500), 50_000, np.int32))]

    fit_weighted(tmp_path, data=make_tokens(1))
    monkeypatch.setattr(_identity, "_identify_machine", lambda: "another machine")
    with pytest.raises(ValueError, match="differs in: data"):
        fit_weighted(tmp_path, data=make_tokens(-1))


def test_comparison_consumes_no_batch(tmp_path):
    def fit_shared_iterator(directory):
        targets = np.zeros(4, np.float32)
        # Every batch is written into the same array.
        batches = ((X[:4], np.add(targets, 1, out=targets)) for _ in itertools.count())
        return fit_weighted(
            directory, data=lambda epoch: itertools.islice(batches, 5), epochs=1
        )

    expected = fit_weighted(
        None, data=[(X[:4], np.full(4, i + 1.0)) for i in range(5)], epochs=1
    )
    assert_identical(fit_shared_iterator(tmp_path).params, expected.params)


def test_allowed_change_accepts_other_batch_shape(tmp_path):
    def fix_batch_size(size):
        return lambda *args: UNWEIGHTED(*args).reshape(size)

    fit_weighted(tmp_path, fix_batch_size(500), batch_size=np.int64(500))
    result = fit_weighted(
        tmp_path, fix_batch_size(250), batch_size=250, epochs=3, allow_changes=True
    )
    assert len(result.history["train_loss"]) == 3
