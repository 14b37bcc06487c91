"""`eval_every=`, and the speed-independent behavior of streams."""

import itertools
import weakref

import grain
import jax
import numpy as np
import optax
import pytest

import jaxreg
from jaxreg.training import _stream_trainer
from tests.helpers import assert_close, assert_identical, make_cpu_mesh
from tests.training.problem import BATCHES, DATA, START, VALIDATION, compute_plain_loss, run_fit


def run_steps(steps, **options):
    return run_fit(epochs=None, steps=steps, **options)


def rotate_batches(epoch):
    return BATCHES[epoch % 4 :] + BATCHES[: epoch % 4]


SOURCES = {
    "arrays": {},
    "function": {"data": rotate_batches},
    "weighted stream": {"data": BATCHES, "sample_weight": lambda batch: abs(batch[1])},
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("interval", [3, 9])
def test_history_has_losses_of_shorter_runs(source, interval):
    run = run_steps(20, eval_every=interval, **SOURCES[source])
    assert run.steps.tolist() == [*range(interval, 20, interval), 20]
    assert "after 20 steps; parameters of step 20" in repr(run)
    shorter = [run_steps(int(step), **SOURCES[source]) for step in run.steps]
    expected = [x.history["validation_loss"][-1] for x in shorter]
    assert_close(run.history["validation_loss"], np.array(expected), 1e-5)
    assert_close(run.params, shorter[-1].params, 1e-5)


@pytest.mark.parametrize("data", [DATA, BATCHES])
def test_training_loss_covers_steps_since_last_validation(data):
    run = run_steps(
        7, eval_every=3, data=data, tx=optax.sgd(0), loss_fn=compute_plain_loss, shuffle=False
    )
    targets = [y for _, y in 2 * BATCHES][:7]
    expected = [np.mean(np.concatenate(targets[i : i + 3]) ** 2 / 2) for i in (0, 3, 6)]
    assert_close(run.history["train_loss"], np.array(expected), 1e-5)


def test_early_stopping_on_infinite_iterator_reads_no_extra_batch():
    counter = itertools.count()
    stream = (BATCHES[index % 4] for index in counter)
    run = run_steps(10**6, eval_every=2, data=stream, early_stopping=jaxreg.EarlyStopping(3))
    assert run.status == "early_stopped" and next(counter) == run.steps[-1]
    assert run.best_index == run.history["validation_loss"].argmin() == len(run.steps) - 4
    assert_close(
        compute_plain_loss(run.params, VALIDATION, None).mean(),
        run.history["validation_loss"].min(),
    )


@pytest.mark.parametrize(("interval", "expected"), [(2, [2, 4]), (3, [3, 4]), (9, [4])])
def test_iterator_that_ends_early_raises_with_result(interval, expected):
    with pytest.raises(ValueError, match="ended after 4 of steps=20") as raised:
        run_steps(20, eval_every=interval, data=iter(BATCHES))
    assert raised.value.run.steps.tolist() == expected
    assert np.isfinite(raised.value.run.history["train_loss"]).all()


@pytest.mark.parametrize("source", SOURCES)
def test_resumed_run_is_identical(source, tmp_path):
    options = {"eval_every": 3, "early_stopping": jaxreg.EarlyStopping(50)} | SOURCES[source]
    for steps in (7, 12, 20):
        resumed = run_steps(steps, checkpoint_dir=tmp_path, **options)
    expected = run_steps(20, **options)
    assert_identical(
        (resumed.params, resumed.last_params), (expected.params, expected.last_params)
    )
    np.testing.assert_equal(
        (resumed.history, resumed.steps), (expected.history, expected.steps)
    )
    for interval in (None, 4):
        with pytest.raises(ValueError, match="a run with eval_every=3"):
            run_steps(
                30,
                checkpoint_dir=tmp_path,
                allow_changes=True,
                **options | {"eval_every": interval},
            )


@pytest.mark.parametrize(("interval", "entry_count"), [(5, 4), (None, 10)])
def test_run_with_changed_batch_size_continues_to_new_limit(interval, entry_count, tmp_path):
    options = {"eval_every": interval, "checkpoint_dir": tmp_path, "allow_changes": True}
    run_steps(7, **options)
    run = run_steps(16, batch_size=61, tx=optax.adam(0.1), **options)
    assert len(run.history["train_loss"]) == entry_count and run.status == "completed"
    assert interval is None or run.steps.tolist() == [5, 10, 15, 16]


@pytest.mark.parametrize("data", [DATA, BATCHES])
def test_mesh_gives_same_history(data):
    mesh = make_cpu_mesh((2,), ("data",))
    options = {"eval_every": 3, "data": data, "loss_fn": compute_plain_loss}
    assert_close(*(run_steps(10, mesh=x, **options).history for x in (mesh, None)), 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_every": 5}, "needs steps="),
        ({"eval_every": 0, "epochs": None, "steps": 5}, "eval_every"),
        ({"data": grain.MapDataset.source(BATCHES).repeat()}, "data is infinite"),
        ({"validation": grain.MapDataset.source(BATCHES).repeat()}, "validation is infinite"),
        (
            {"data": [(DATA[0], DATA[1].astype(int) * x) for x in (1, 2**40)]},
            "do not fit int32",
        ),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        run_fit(**options)


def test_result_does_not_depend_on_block_length(monkeypatch):
    options = {"data": 10 * BATCHES[:3] + BATCHES, "epochs": 2}
    monkeypatch.setattr(_stream_trainer, "_SECONDS_PER_BLOCK", 1e6)
    expected = run_fit(**options)
    monkeypatch.setattr(_stream_trainer, "_SECONDS_PER_BLOCK", 0)
    assert_identical(run_fit(**options).params, expected.params)


def test_stream_may_contain_keys_and_device_arrays():
    keyed = [
        (x, jax.numpy.array(y), jax.random.split(jax.random.key(0), len(y))) for x, y in BATCHES
    ]
    runs = [
        run_fit(
            lambda w, batch, key: compute_plain_loss(w, batch[:2], key),
            data=data,
            validation=None,
        )
        for data in (keyed, [batch[:2] for batch in keyed], BATCHES)
    ]
    assert_close(runs[0].params, runs[2].params, 1e-4)
    assert_identical(runs[1].params, runs[2].params)


def test_stream_holds_few_batches_and_may_reuse_its_arrays():
    references, live_counts, shared = [], [], np.zeros(16, np.float32)

    def generate_batches(epoch):
        for x, y in 100 * BATCHES[:3]:
            x, shared[:] = x.copy(), y
            references.append(weakref.ref(x))
            live_counts.append(sum(ref() is not None for ref in references))
            yield x, shared

    options = {"key": jax.random.key(0), "epochs": 1}
    runs = [
        jaxreg.fit(compute_plain_loss, START, optax.sgd(0.01), data, **options)
        for data in (generate_batches, 100 * BATCHES[:3])
    ]
    assert max(live_counts) <= 3
    assert_identical(runs[0].params, runs[1].params)
