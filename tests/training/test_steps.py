"""Runs whose length is given in steps."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from jaxreg.training import _host_loop
from tests.helpers import apply_step, assert_close, assert_identical
from tests.marks import mark_slow_except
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
    run_grid_search,
)

STOPPER = jaxreg.EarlyStopping(2)
SOURCES = {
    "arrays": lambda: DATA,
    "list": lambda: BATCHES,
    "iterator": lambda: itertools.cycle(BATCHES),
}


def run_steps(steps, *args, **options):
    return run_fit(*args, epochs=None, steps=steps, **options)


@jax.jit
def train_step(params, state, batch):
    loss, grads = jax.value_and_grad(lambda p: compute_plain_loss(p, batch, None).mean())(
        params
    )
    return *apply_step(TX, params, state, grads), loss


@pytest.mark.parametrize("source", SOURCES)
def test_steps_match_manual_loop(source):
    params, state, losses = START, TX.init(START), []
    for batch in (3 * BATCHES)[:10]:
        params, state, loss = train_step(params, state, batch)
        losses.append(loss)
    result = run_steps(10, compute_plain_loss, data=SOURCES[source](), shuffle=False)
    assert_close((result.params, result.opt_state), (params, state), atol=1e-5)
    assert_close(
        result.history["validation_loss"][-1],
        compute_plain_loss(params, VALIDATION, None).mean(),
    )
    if source != "iterator":
        assert (result.status, result.best_index) == ("completed", 2)
        assert_close(result.history["train_loss"][-1], np.mean(losses[8:]))


def test_whole_epochs_of_steps_equal_epochs():
    result, expected = run_steps(12), run_fit(epochs=3)
    assert_close((result.params, result.history), (expected.params, expected.history))


@pytest.mark.parametrize("source", mark_slow_except(SOURCES, ["arrays"]))
def test_resume_within_epoch_is_bit_identical(source, tmp_path):
    def fit_source(steps, **options):
        stopper = None if source == "iterator" else STOPPER
        result = run_steps(steps, data=SOURCES[source](), early_stopping=stopper, **options)
        return result.params, result.last_params, result.opt_state, result.history

    for steps in (2, 8, 11, 11):
        assert_identical(fit_source(steps, checkpoint_dir=tmp_path), fit_source(steps))
    with pytest.raises(ValueError, match="at step 11, past steps=10"):
        fit_source(10, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="counted in steps"):
        run_fit(checkpoint_dir=tmp_path, allow_changes=True)


def test_infinite_stream_is_saved_periodically(tmp_path, monkeypatch):
    def fail_at_step_14():
        yield from itertools.islice(itertools.cycle(BATCHES), 14)
        raise OSError("The loader failed.")

    expected = run_steps(20, data=itertools.cycle(BATCHES))
    monkeypatch.setattr(_host_loop, "_STEPS_PER_CALL", 6)
    with pytest.raises(OSError, match="loader"):
        run_steps(20, data=fail_at_step_14(), checkpoint_dir=tmp_path)
    assert (tmp_path / "12").exists()
    resumed = run_steps(20, data=itertools.cycle(BATCHES), checkpoint_dir=tmp_path)
    assert_identical((resumed.params, resumed.history), (expected.params, expected.history))


def test_exhausted_iterator_or_early_stopping_raises():
    with pytest.raises(ValueError, match="ended after 4 of steps=9") as caught:
        run_steps(9, data=iter(BATCHES))
    assert_identical(caught.value.run.params, run_steps(4, data=BATCHES).params)
    with pytest.raises(ValueError, match="an iterator is one epoch"):
        run_steps(9, data=iter(BATCHES), early_stopping=STOPPER)


def test_open_epoch_of_zero_weight_rows_is_not_divergence():
    weights = np.arange(61) >= 16
    result = run_steps(5, compute_plain_loss, shuffle=False, sample_weight=weights)
    assert result.status == "completed" and np.isnan(result.history["train_loss"][1])


def test_folds_and_refit_reach_end_of_schedule():
    schedule = optax.cosine_decay_schedule(0.1, 23)

    def compute_loss(params, state, batch, key):
        losses, new_state = compute_counting_loss(params, state, batch, key)
        return losses, new_state, {"steps": jnp.full(len(losses), state["steps"])}

    def make_tx(strength):
        return jaxreg.proximal(optax.adam(schedule), jaxreg.L1(strength))

    options = {"state": make_counting_state(), "has_aux": True, "validation": None}
    folds = np.repeat([0, 1, 2], [10, 20, 31])
    result = run_grid_search(
        compute_loss, make_tx, epochs=None, steps=23, folds=folds, **options
    )
    assert_close(result.metrics["validation_steps"], 23)
    assert result.state["steps"] == 23
    expected = run_steps(23, tx=make_tx(result.best_strength), validation=None)
    assert_close(result.params, expected.params)


def test_refit_uses_step_count_of_early_stopping():
    options = {"state": make_counting_state(), "early_stopping": STOPPER, "refit": "all"}
    result = run_grid_search(compute_counting_loss, epochs=None, steps=400, **options)
    assert result.state["steps"] == 4 * result.epochs[result.best_index] < 400


@pytest.mark.parametrize("run_fn", [run_fit, run_grid_search])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 5}, "exactly one of epochs= and steps="),
        ({"epochs": None}, "exactly one of epochs= and steps="),
        ({"epochs": None, "steps": 0}, "steps must be a positive whole number"),
        ({"epochs": None, "steps": 2**31}, "steps must be at most"),
    ],
)
def test_invalid_length_raises(run_fn, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_fn(**options)


def test_too_few_steps_for_sparsify_raise():
    with pytest.raises(ValueError, match=r"at least 70 batches.*only 69"):
        run_steps(69, tx=jaxreg.sparsify(optax.sgd(0.1), 0.5, 100))
