"""`tune` on streams, with `eval_every`, and with each form of a loss or metric."""

import itertools

import grain
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import jaxreg
from jaxreg import between
from jaxreg.training import PooledPredictions, RowScores
from jaxreg.tuning._row_groups import GroupAccumulator, Grouping
from tests.helpers import assert_close
from tests.training.problem import (
    BATCHES,
    DATA,
    VALIDATION,
    compute_noisy_loss,
    compute_plain_loss,
    make_lasso_adam,
    run_fit,
    run_grid_search,
)
from tests.tuning.searches import assert_same_search, run_search

VALIDATION_BATCHES = [tuple(a[i : i + 10] for a in VALIDATION) for i in range(0, 29, 10)]
SHARED_ITERATOR = itertools.cycle(BATCHES)
ROWS = grain.MapDataset.source(list(zip(*DATA, strict=True)))
STEPS = {
    "epochs": None,
    "steps": 30,
    "eval_every": 7,
    "early_stopping": jaxreg.EarlyStopping(1),
}


@pytest.mark.parametrize(
    "options",
    [
        {"data": BATCHES, "validation": VALIDATION_BATCHES},
        {"data": ROWS.shuffle(0).repeat().batch(16)} | STEPS,
        {"data": lambda epoch: BATCHES[epoch % 2 :], "early_stopping": jaxreg.EarlyStopping(2)},
        {"validation": VALIDATION_BATCHES, "validation_weight": lambda batch: abs(batch[1])},
        STEPS,
        STEPS | {"parallel": 2},
    ],
)
def test_each_run_equals_fit(options):
    result = run_grid_search(**options)
    options = {name: x for name, x in options.items() if name != "parallel"}
    runs = [run_fit(tx=make_lasso_adam(s), **options) for s in result.strengths]
    for name in ("train_loss", "validation_loss"):
        expected = np.array([x.history[name][x.best_index] for x in runs])
        assert_close(getattr(result, name), expected, 1e-5)
    assert_close(result.params, runs[result.best_index].params, 1e-5)
    if "eval_every" in options:
        assert result.steps.tolist() == [x.steps[x.best_index] for x in runs]


def test_refit_takes_mean_steps_of_folds():
    result = run_grid_search(validation=None, folds=2, **STEPS)
    steps = round(result.steps[result.best_index])
    run = run_fit(tx=make_lasso_adam(result.best_strength), epochs=None, steps=steps)
    assert steps < 30
    assert_close(result.params, run.params, 1e-5)


def test_stream_search_resumes_and_matches_search_on_arrays(tmp_path):
    options = {"data": lambda epoch: BATCHES[:3], "validation": VALIDATION_BATCHES, "trials": 4}
    run_search(checkpoint_dir=tmp_path, **options | {"trials": 3})
    result = run_search(checkpoint_dir=tmp_path, **options)
    assert_same_search(result, run_search(**options))
    expected = run_search(data=tuple(a[:48] for a in DATA), shuffle=False, trials=4)
    assert_close(result.scores, expected.scores, 1e-4)
    for name in ("train_score", "unregularized_score"):
        assert_close(getattr(result.diagnosis, name), getattr(expected.diagnosis, name), 1e-3)
    assert result.diagnosis.gain_error == pytest.approx(expected.diagnosis.gain_error, rel=0.05)
    with pytest.raises(ValueError, match="differs in: data"):
        run_search(checkpoint_dir=tmp_path, **options | {"data": lambda epoch: BATCHES[1:]})


def test_search_on_infinite_stream_compiles_once():
    def loss_fn(params, batch, key):
        traces.append(key)
        return compute_noisy_loss(params, batch, key)

    options = {"data": lambda epoch: itertools.cycle(BATCHES[:3]), "epochs": None, "steps": 20}
    counts, traces = [], []
    for trials in (1, 5):
        result = run_grid_search(loss_fn, strengths=between(0, 1), trials=trials, **options)
        counts.append(len(traces))
    assert counts[1] == counts[0] + 1 and np.isfinite(result.diagnosis.train_score)


@pytest.mark.parametrize("options", [{"validation": None, "folds": 3}, {"batch_size": None}])
def test_scalar_loss_search_matches_per_example_search(options):
    def compute_mean_loss(params, batch, key):
        return compute_plain_loss(params, batch, key).mean()

    options = options | {"strengths": between(0, 1), "trials": 3}
    actual, expected = (
        run_grid_search(x, **options) for x in (compute_mean_loss, compute_plain_loss)
    )
    assert_close(
        (actual.fold_losses, actual.params), (expected.fold_losses, expected.params), 1e-3
    )
    assert actual.diagnosis.score_error == pytest.approx(
        expected.diagnosis.score_error, rel=0.4
    )


@pytest.mark.parametrize("options", [{}, {"validation": None, "folds": 2}])
def test_search_maximizes_dataset_metric(options):
    def loss_fn(params, batch, key):
        auc = jaxreg.DatasetMetric(roc_auc_score, batch[1] > 0, batch[0] @ params["w"])
        return compute_plain_loss(params, batch, key), {"auc": auc}

    options = options | {
        "strengths": between(0, 1),
        "trials": 3,
        "has_aux": True,
        "monitor": "auc",
    }
    result = run_grid_search(loss_fn, epochs=3, **options)
    assert result.scores[result.best_index] == result.scores.max() > result.scores.min()
    assert 0 < result.diagnosis.score_error < 0.2 and 0.5 < result.diagnosis.train_score <= 1
    if "folds" not in options:
        expected = roc_auc_score(VALIDATION[1] > 0, VALIDATION[0] @ result.params["w"])
        assert_close(result.scores.max(), expected)


@pytest.mark.parametrize("kind", ["tokens", "auc"])
def test_group_sums_estimate_standard_error(kind):
    rng, scores, errors = np.random.default_rng(0), [], []
    for _ in range(100):
        values, counts, labels = (
            rng.normal(size=256),
            rng.geometric(0.2, 256),
            rng.random(256) < 0.3,
        )
        rows, pooled = RowScores(np.ones(256), values, counts, {}), None
        score, grouping = np.average(values, weights=counts), Grouping(32, False)
        if kind == "auc":
            rows = RowScores(
                np.ones(256), None, None, {"auc": ((labels, values + labels), None)}
            )
            pooled = PooledPredictions.from_batches("auc", compute_auc, [rows])
            score = pooled.compute_metric()
        groups, weights = (
            GroupAccumulator(grouping, None),
            np.r_[np.full(32, 8.0), np.zeros(96)],
        )
        groups.add_rows(rows)
        means = groups.compute_sums(score, weights, pooled)[:32] / 8
        assert_close(means.mean(), score)
        scores.append(score)
        errors.append(means.std(ddof=1) / 32**0.5)
    assert np.mean(errors) == pytest.approx(np.std(scores), rel=0.2)


def compute_auc(labels, scores):
    return np.mean(scores[labels][:, None] > scores[~labels])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": iter(BATCHES)}, "one-shot iterator"),
        ({"data": lambda epoch: SHARED_ITERATOR, **STEPS}, "same iterator twice"),
        ({"data": BATCHES, "refit": "all"}, "not streams"),
        ({"data": BATCHES, "parallel": 2}, "With a stream"),
        ({"data": ROWS.repeat().batch(16)}, "Pass steps="),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        run_grid_search(**options)


@pytest.mark.parametrize("data", [DATA, BATCHES])
def test_masked_scalar_search_runs_in_float64(data, x64):
    def loss_fn(params, batch, key):
        return compute_plain_loss(params, batch, key).mean(where=batch[1] > 0)

    result = run_grid_search(loss_fn, data=data, strengths=between(0, 1), trials=2, **STEPS)
    assert_close(result.scores[result.best_index], loss_fn(result.params, VALIDATION, None))
    assert np.isfinite(result.diagnosis.gain_error)
