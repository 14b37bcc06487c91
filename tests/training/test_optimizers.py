"""`fit` and `tune` with Optax's special optimizers, and with `sparsify`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import MultiSteps, chain, contrib, sgd

import jaxreg
from jaxreg import L1, proximal, sparsify
from jaxreg.training import _host_loop
from tests.helpers import apply_step, assert_close, assert_identical
from tests.marks import mark_slow_except

KEY, START, ROWS = jax.random.key(0), jnp.ones(3), np.tile([3, 0.4, -2], (4, 1))


def loss_fn(w, rows, key):
    return jnp.sum((w - rows) ** 2, 1) / 2


def compute_gradient(w):
    return w - ROWS[0]


def run_fit(tx, epochs, params=START, data=ROWS, **options):
    options = {"validation": ROWS} | options
    return jaxreg.fit(loss_fn, params, tx, data, key=KEY, epochs=epochs, **options)


def run_tune(make_tx, epochs, strengths=(1.0,), **options):
    options = {"validation": ROWS, "strengths": list(strengths)} | options
    return jaxreg.tune(loss_fn, START, make_tx, ROWS, key=KEY, epochs=epochs, **options)


def make_sam(inner, **options):
    return contrib.sam(inner, chain(contrib.normalize(), sgd(1e-3)), **options)


def train_manually(tx, steps, **extra_args):
    w, state = START, tx.init(START)
    for _ in range(steps):
        extras = {name: make(w) for name, make in extra_args.items()}
        updates, state = tx.update(compute_gradient(w), state, w, **extras)
        w = optax.apply_updates(w, updates)
    return w, state


def assert_final_params(tx, epochs, expected):
    run = run_fit(tx, epochs)
    assert_close(run.params, expected)
    assert_close(run.history["validation_loss"][-1], loss_fn(expected, ROWS, None).mean())
    assert_close(run_tune(lambda _: tx, epochs).params, expected)


def test_sam_returns_unperturbed_weights():
    assert_final_params(make_sam(sgd(0.1)), 5, train_manually(make_sam(sgd(0.1)), 4)[0])


def test_opaque_sam_receives_grad_fn():
    tx = contrib.sam(sgd(0.1), sgd(0.5), opaque_mode=True)
    assert_final_params(
        tx, 3, train_manually(tx, 3, grad_fn=lambda _: lambda w, _: compute_gradient(w))[0]
    )


def test_reduce_on_plateau_receives_loss():
    tx = chain(sgd(2.1), contrib.reduce_on_plateau(patience=2))
    w, state = train_manually(tx, 6, value=lambda w: loss_fn(w, ROWS, None).mean())
    assert state[1].scale < 1
    assert_final_params(tx, 6, w)


def test_lookahead_returns_slow_weights():
    tx = optax.lookahead(sgd(0.1), 3, 0.5)
    lookahead_params = optax.LookaheadParams.init_synced(START)
    run = lookahead_params, tx.init(lookahead_params)
    for _ in range(7):
        run = apply_step(tx, *run, compute_gradient(run[0].fast))
    assert_final_params(tx, 7, run[0].slow)
    assert_close(run_fit(tx, 7, lookahead_params).last_params, run[0].fast)


def test_schedule_free_returns_average():
    tx = contrib.schedule_free_adamw(0.1)
    w, state = train_manually(tx, 9)
    assert_final_params(tx, 9, contrib.schedule_free_eval_params(state, w))


def add_plateau(inner):
    return chain(inner, contrib.reduce_on_plateau(0.9, patience=100))


NESTINGS = {
    "around SAM": lambda wrap: wrap(make_sam(sgd(0.1))),
    "in SAM": lambda wrap: make_sam(wrap(sgd(0.1))),
    "around opaque SAM": lambda wrap: wrap(make_sam(sgd(0.1), opaque_mode=True)),
    "around a plateau": lambda wrap: wrap(add_plateau(sgd(0.1))),
    "in lookahead": lambda wrap: optax.lookahead(wrap(sgd(0.1)), 5, 0.5),
    "around schedule-free": lambda wrap: wrap(contrib.schedule_free(sgd(0.1), 0.1)),
    "around MultiSteps": lambda wrap: wrap(MultiSteps(add_plateau(sgd(0.1)), 2)),
    "in MultiSteps": lambda wrap: MultiSteps(wrap(sgd(0.1)), 2),
}


@pytest.mark.parametrize("name", mark_slow_except(NESTINGS, ["around SAM", "in lookahead"]))
def test_nested_optimizers_give_exact_zeros(name):
    nest = NESTINGS[name]
    lasso = run_tune(lambda s: nest(lambda tx: proximal(tx, L1(s))), 1000).params
    assert_close(lasso, np.r_[2, 0, -1], rtol=0.01, atol=0)
    pruned = run_fit(nest(lambda tx: sparsify(tx, 1 / 3, 400)), 1000).params
    assert_close(pruned, np.r_[3, 0, -2], rtol=0.01, atol=0)


def test_early_stopping_waits_for_sparsity_pattern():
    options = {"early_stopping": jaxreg.EarlyStopping(2, 1e-4), "params": jnp.asarray(ROWS[0])}
    run = run_fit(sparsify(sgd(0.1), 1 / 3, 20), 40, **options)
    assert (run.status, run.best_index >= 13) == ("early_stopped", True)
    assert_identical(run.params == 0, np.r_[False, True, False])
    assert run.history["validation_loss"][run.best_index] > run.history["validation_loss"][0]
    for scoring in ({}, {"validation": None, "folds": 2}):
        options = {"early_stopping": jaxreg.EarlyStopping(2)} | scoring
        result = run_tune(lambda target: sparsify(sgd(0.5), target, 20), 40, [1 / 3], **options)
        assert jnp.sum(result.params == 0) == 1


def fail_if_called(w, rows, key):
    raise AssertionError("loss_fn was called before the length check.")


@pytest.mark.parametrize(
    ("tx", "data", "min_steps"),
    [
        (sparsify(sgd(0.1), 0.9, 100), ROWS, 70),
        (sparsify(sgd(0.1), 0.9, 100), [ROWS], 70),
        (MultiSteps(sparsify(sgd(0.1), 0.9, 10), 4), ROWS, 28),
        (optax.inject_hyperparams(sparsify, "optimizer")(sgd(0.1), 0.9, 100), ROWS, 70),
    ],
)
def test_run_too_short_for_sparsify_raises_before_training(tx, data, min_steps):
    with pytest.raises(
        ValueError, match=f"at least {min_steps} batches.*only 10.*checkpoint_dir"
    ):
        jaxreg.fit(fail_if_called, START, tx, data, key=KEY, epochs=10)


def test_short_search_or_stream_raises():
    tx = sparsify(sgd(0.1), 0.5, 100)
    with pytest.raises(ValueError, match=r"only 10.*shortest fold"):
        run_tune(lambda _: tx, 10)
    with pytest.raises(ValueError, match="ends sooner") as caught:
        run_fit(tx, 10, data=lambda epoch: [ROWS])
    assert len(caught.value.run.history["train_loss"]) == 10


def test_sparsify_resumes_across_calls(tmp_path, caplog):
    tx, options = sparsify(sgd(0.1), 1 / 3, 30), {"checkpoint_every": 50}
    assert run_fit(tx, 10, checkpoint_dir=tmp_path, **options).status == "unfinished"
    assert "can be resumed" in caplog.text
    resumed = run_fit(tx, 30, checkpoint_dir=tmp_path, **options)
    assert resumed.status == "completed"
    assert_identical(resumed.params, run_fit(tx, 30).params)


def test_single_batch_is_not_copied(monkeypatch):
    def measure_memory(*arguments):
        memory = run_epochs.lower(*arguments).compile().memory_analysis()
        temporary_bytes.append(memory.temp_size_in_bytes)
        return run_epochs(*arguments)

    run_epochs, temporary_bytes, x = (
        _host_loop._run_epochs,
        [],
        np.ones((2000, 500), np.float32),
    )
    monkeypatch.setattr(_host_loop, "_run_epochs", measure_memory)
    jaxreg.fit(
        lambda w, x, key: (x @ w) ** 2,
        jnp.ones(500),
        sgd(0),
        x,
        key=KEY,
        epochs=1,
        validation=x,
    )
    assert 0 < temporary_bytes[0] < 0.1 * x.nbytes


def test_projection_after_schedule_free_holds():
    tx = chain(contrib.schedule_free(sgd(0.1), 0.1), jaxreg.shrink(jaxreg.Box(-1.5, 1.5), 1))
    assert_close(run_fit(tx, 600).params, np.r_[1.5, 0.4, -1.5], rtol=0.01)


def test_tune_learning_rate_inside_wrapper():
    result = run_tune(lambda rate: sparsify(optax.adam(rate), 1 / 3, 20), 20, [0.001, 0.3])
    assert (result.best_strength, int(jnp.sum(result.params == 0))) == (0.3, 1)


def test_sam_around_keep_zeros():
    run = run_fit(make_sam(jaxreg.keep_zeros(sgd(0.1))), 301, jnp.array([0.0, 1, 1]))
    assert_close(run.params, np.r_[0, 0.4, -2], rtol=0.01)
