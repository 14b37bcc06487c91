"""The diagnosis of a search: gains, verdicts and their statistics."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy

import jaxreg
from jaxreg import between
from jaxreg.training._device_loop import derive_epoch_keys
from jaxreg.tuning._gain_estimator import GainEstimator, ReplicateScores
from tests.helpers import assert_close, compute_squared_error
from tests.marks import mark_slow
from tests.training.problem import (
    DATA,
    VALIDATION,
    compute_plain_loss,
    make_lasso_adam,
    run_fit,
    run_grid_search,
)
from tests.tuning.searches import SPACE, get_new_keys, minimize_score, run_search


def tune_lasso(rows, columns, strengths, noise=1.0, **options):
    """Tune a lasso regression whose target depends on the first five columns."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows + 2000, columns))
    y = x[:, :5].sum(1) + noise * rng.normal(size=len(x))
    return jaxreg.tune(
        lambda params, batch, key, setting: compute_squared_error(params, *batch),
        {"w": jnp.zeros(columns), "b": 0.0},
        lambda s: jaxreg.proximal(optax.sgd(s.get("rate", 0.1)), jaxreg.L1(s["l1"])),
        (x[:rows], y[:rows]),
        validation=(x[rows:], y[rows:]),
        **{"key": jax.random.key(0), "epochs": 200, "trials": 10} | options,
        strengths=strengths,
        with_setting=True,
    )


L1_SPACE = {"l1": between(1e-3, 3, log=True)}


def test_effects_separate_active_and_unused_settings():
    report = tune_lasso(50, 45, L1_SPACE | {"unused": between(0.1, 1)}).diagnosis
    assert {k: x.verdict for k, x in report.effects.items()} == {
        "unused": "no effect",
        "l1": "helps",
    }
    assert report.effects["unused"].gain == 0
    assert report.gain == report.effects["l1"].gain > 10 * report.gain_error
    assert report.fit == "overfits" and "a clear gain" in " ".join(str(report).split())


@pytest.mark.parametrize(
    ("options", "fit"),
    [
        ({"strengths": {"l1": between(0.5, 1)}}, "underfits"),
        ({"strengths": L1_SPACE, "noise": 3.0}, "balanced"),
        ({"strengths": L1_SPACE, "noise": 0.3}, "balanced"),
    ],
)
def test_fit_on_large_data_is_not_overfitting(options, fit):
    assert tune_lasso(3000, 6, **options).diagnosis.fit == fit


def test_excessive_range_hurts_at_low_edge():
    result = tune_lasso(3000, 6, {"l1": between(0.5, 1)})
    effect = result.diagnosis.effects["l1"]
    assert (effect.verdict, effect.edge) == ("hurts", "low") and result.at_edge
    assert "train without it" in " ".join(str(result).split())


@pytest.mark.parametrize(("center", "edge"), [(5.0, "high"), (1.5, None), (0.0, "low")])
def test_edge_detection(center, edge):
    result = minimize_score(lambda x: (x - center) ** 2, between(1, 2), 12, diagnose=True)
    assert result.diagnosis.effects["strength"].edge == edge
    assert result.at_edge == bool(edge) == ("edge of its range" in str(result))


@pytest.mark.parametrize("off", [0, pytest.param(None, marks=pytest.mark.slow)])
def test_learning_rate_is_no_regularizer(off):
    result = tune_lasso(50, 45, L1_SPACE | {"rate": between(0.01, 0.2, off=off)})
    report = result.diagnosis
    assert report.effects["rate"].verdict == "no regularizer"
    plain = tune_lasso(50, 45, [result.best_strength | {"l1": 0.0}], trials=None)
    assert report.unregularized_score == pytest.approx(plain.validation_loss[0])


def test_gain_is_nan_without_regularizer():
    report = tune_lasso(50, 45, {"l1": 0.1, "rate": between(0.01, 0.2)}).diagnosis
    assert np.isnan([report.gain, report.unregularized_score]).all()
    assert "No range could be switched off" in str(report)


@pytest.mark.parametrize("dtype", [np.uint8, pytest.param(np.float32, marks=pytest.mark.slow)])
def test_invalid_off_value_does_not_raise(dtype):
    def loss_fn(w, images, key, min_zoom):
        images = images if key is None else jaxreg.augment.Zoom(min_zoom, 1)(key, images)
        return (w - images.mean((1, 2, 3))) ** 2

    images = np.full((6, 4, 4, 1), 9, dtype)
    options = {"key": jax.random.key(0), "epochs": 5, "folds": 2, "with_setting": True}
    result = jaxreg.tune(
        loss_fn, 0.0, optax.sgd(0.1), images, strengths=between(0.5, 1), trials=2, **options
    )
    assert result.diagnosis.effects["strength"].verdict == "no regularizer"


def test_diagnosis_matches_separate_fits():
    result = run_grid_search(strengths=between(0.01, 1), trials=1)
    tuned, plain = (
        [run_fit(tx=tx, key=key).params for key in get_new_keys()]
        for tx in (make_lasso_adam(result.best_strength), make_lasso_adam(0.0))
    )
    best, baseline = (
        np.array([compute_plain_loss(x, VALIDATION, None) for x in y]) for y in (tuned, plain)
    )
    best_by_key, baseline_by_key = (scipy.stats.sem(x.mean(1)) for x in (best, baseline))
    expected = {
        "best_score": compute_plain_loss(result.params, VALIDATION, None).mean(),
        "corrected_score": best.mean(),  # A single trial has no selection bias.
        "score_error": np.hypot(scipy.stats.sem(best.mean(0)), best_by_key),
        "unregularized_score": baseline.mean(),
        "gain": (baseline - best).mean(),
        "gain_error": np.linalg.norm(
            [scipy.stats.sem((baseline - best).mean(0)), best_by_key, baseline_by_key]
        ),
        "train_score": compute_plain_loss(result.params, DATA, None).mean(),
        "unregularized_train_score": np.mean(
            [compute_plain_loss(x, DATA, None) for x in plain]
        ),
    }
    assert_close({name: getattr(result.diagnosis, name) for name in expected}, expected, 1e-4)


def test_key_variance_matches_welch_test():
    best, other = np.random.default_rng(0).normal(size=(2, 4, 1)) * [[[1]], [[3]]]
    estimator = GainEstimator(np.zeros((1, 8)), np.zeros(8), np.ones(8))
    gain = estimator.estimate_gain(*(ReplicateScores(x * np.ones(8), x) for x in (best, other)))
    expected = scipy.stats.ttest_ind(other[:, 0], best[:, 0], equal_var=False)
    assert_close(
        (gain.value / gain.error, gain.degrees_of_freedom), (expected.statistic, expected.df)
    )


def test_divergence_under_new_key_is_reported():
    key, rows = jax.random.key(0), np.zeros(2)
    trial_draw = jax.random.bits(jax.random.fold_in(derive_epoch_keys(key, 0)[1], 0))

    def compute_loss(w, rows, key, setting):
        if key is None:
            return rows + w + setting
        is_trial = jax.random.bits(key) == trial_draw
        return rows + jnp.where(is_trial, w, jnp.nan)

    options = {"validation": rows, "with_setting": True, "epochs": 1, "trials": 2, "key": key}
    report = jaxreg.tune(
        compute_loss, 0.0, optax.sgd(0.1), rows, strengths=between(1, 2), **options
    ).diagnosis
    assert np.isnan([report.corrected_score, report.gain]).all()
    assert report.verdict == report.effects["strength"].verdict == "unclear"
    assert "the same setting diverged" in " ".join(str(report).split())


@pytest.mark.parametrize("has_folds", [False, True])
def test_gain_uses_sample_weights(has_folds):
    weights = np.arange(61.0) % 3
    options = (
        {"validation": None, "folds": 3} if has_folds else {"validation_weight": weights[:29]}
    )
    report = run_search(trials=1, sample_weight=weights, **options).diagnosis
    assert report.gain == pytest.approx(
        report.unregularized_score - report.corrected_score, abs=1e-5
    )


@pytest.mark.parametrize("effects", [mark_slow((1, 0)), mark_slow((0, 1)), (0.7, 0.7)])
def test_selection_bias_is_removed(effects):
    """All trials are equally good, so the true score and the true gain are both 0."""
    row_effect, key_effect = effects
    rng, raw, scores, gains = np.random.default_rng(0), [], [], []

    def draw_runs(by_setting):
        by_group = by_setting + key_effect * rng.normal(size=(3, 128))
        return ReplicateScores(by_group, by_group.mean(1, keepdims=True))

    for _ in range(200):
        common, specific = rng.normal(size=128), row_effect * rng.normal(size=(26, 128))
        plain, *settings = common + specific
        trials = settings + key_effect * rng.normal(size=(25, 128))
        best_index = trials.sum(1).argmin()
        estimator = GainEstimator(trials, trials[best_index], np.ones(128))
        best = draw_runs(settings[best_index])
        raw.append(trials[best_index].mean())
        scores.append(estimator.estimate_score(best))
        gains.append(estimator.estimate_gain(best, draw_runs(plain)))
    assert np.mean(raw) < -0.15
    for value, error, _ in (np.transpose(scores), np.transpose(gains)):
        assert abs(value.mean()) < 0.03
        assert np.mean(abs(value) < 2 * error) > 0.88


def test_report_mentions_optimism():
    assert "optimistic" in str(run_search())
    result = run_search(diagnose=False)
    assert result.diagnosis is None and "optimistic" in str(result)


def test_single_validation_row_gives_unclear_verdicts():
    report = run_search(validation=tuple(x[:1] for x in VALIDATION)).diagnosis
    assert np.isnan(report.gain_error) and list(report.effects) == list(SPACE)
    assert {x.verdict for x in report.effects.values()} <= {"unclear", "off"}
    assert_close(report.gain, report.unregularized_score - report.corrected_score)


def test_perfect_score_is_balanced():
    def loss_fn(w, x, key, s):
        return x + 0 * w, {"accuracy": x < 200 * s}

    rows, options = np.arange(60.0), {"key": jax.random.key(0), "epochs": 1, "has_aux": True}
    options |= {"strengths": between(0.25, 0.32), "trials": 8, "monitor": "accuracy"}
    result = jaxreg.tune(
        loss_fn, 0.0, optax.sgd(0.1), rows, validation=rows, with_setting=True, **options
    )
    assert result.diagnosis.best_score == 1 and result.diagnosis.fit == "balanced"


def test_constraint_preventing_divergence_is_needed():
    def make_tx(radius):
        return jaxreg.proximal(optax.sgd(0.9), jaxreg.MaxNorm(radius, where=jaxreg.everything))

    options = {"make_tx": make_tx, "trials": 3, "epochs": 100}
    report = run_grid_search(strengths=between(0.1, 1, off=1e30), **options).diagnosis
    assert report.effects["strength"].verdict == "needed" and "run diverged" in str(report)
    with pytest.raises(ValueError, match="radius must be finite"):
        run_grid_search(strengths=between(0.1, 1, off=np.inf), **options)


def test_learning_rate_is_no_regularizer_after_warm_start():
    start = run_fit(compute_plain_loss, tx=optax.sgd(0.05), epochs=40, batch_size=None).params
    result = jaxreg.tune(
        compute_plain_loss,
        start,
        lambda s: jaxreg.proximal(optax.sgd(s["rate"]), jaxreg.L2(s["l2"])),
        DATA,
        **{"validation": VALIDATION, "key": jax.random.key(0), "epochs": 20, "trials": 4},
        strengths={"rate": between(0.01, 0.1), "l2": between(0.5, 1)},
    )
    verdicts = {name: x.verdict for name, x in result.diagnosis.effects.items()}
    assert verdicts["rate"] == "no regularizer" != verdicts["l2"]


def test_negligible_gain_is_unclear():
    report = minimize_score(lambda x: 1 + 1e-5 * x, between(1, 2), 3, diagnose=True).diagnosis
    assert report.gain < 0 and report.effects["strength"].verdict == "unclear"
