"""`between`, and `tune` with `trials=`."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import jaxreg
from jaxreg import between
from jaxreg.tuning._search._gaussian_process import GaussianProcess
from jaxreg.tuning._search._proposals import propose_point
from tests.helpers import assert_close, make_cpu_mesh
from tests.training.problem import (
    DATA,
    VALIDATION,
    X,
    Y,
    compute_plain_loss,
    make_lasso_adam,
    run_fit,
    run_grid_search,
)
from tests.tuning.searches import (
    SPACE,
    assert_same_search,
    compute_dropout_loss,
    get_new_keys,
    make_lasso_optimizer,
    minimize_score,
    run_search,
)


def fit_setting(setting, **options):
    return run_fit(
        lambda *args: compute_dropout_loss(*args, setting),
        tx=make_lasso_optimizer(setting),
        **options,
    )


@pytest.mark.parametrize(
    "stopper", [jaxreg.EarlyStopping(2), pytest.param(None, marks=pytest.mark.slow)]
)
def test_trials_are_in_range_and_match_fit(stopper):
    result = run_search(trials=5, early_stopping=stopper)
    for name, bounds in SPACE.items():
        values = result.strengths[name]
        assert len(set(values)) > 3 and bounds.low <= min(values) and max(values) <= bounds.high
    assert result.best_index == np.argmin(result.validation_loss)
    for row in {4, result.best_index}:
        expected = fit_setting(
            {k: x[row] for k, x in result.strengths.items()}, early_stopping=stopper
        )
        assert_close(
            result.validation_loss[row],
            expected.history["validation_loss"][expected.best_index],
        )
        if row == result.best_index:
            assert_close(result.params, expected.params)


def test_trials_depend_on_key_but_not_on_trial_count():
    first = run_search(trials=7)
    assert_same_search(first, run_search(trials=7))
    np.testing.assert_array_equal(
        run_search(trials=10).strengths["l1"][:7], first.strengths["l1"]
    )
    assert not np.array_equal(
        run_search(trials=7, key=jax.random.key(1)).strengths["l1"], first.strengths["l1"]
    )


def test_trials_are_independent_of_core_count(monkeypatch):
    expected = run_search()
    for cores in (1, 16):
        monkeypatch.setattr("os.cpu_count", lambda cores=cores: cores)
        assert_same_search(run_search(), expected)


@pytest.mark.parametrize(
    "options", [{"validation": None, "folds": 3}, pytest.param({}, marks=pytest.mark.slow)]
)
def test_trials_diagnosis_and_refit_compile_once(options, caplog):
    with jax.log_compiles():
        result = run_search(lambda *args: compute_dropout_loss(*args), trials=9, **options)
    for name in ("start_runs", "advance_runs", "score_runs"):
        assert caplog.text.count(f"Finished XLA compilation of jit({name})") == 1
    assert result.diagnosis is not None and result.params is not None


def test_search_matches_exact_cross_validation():
    folds, strengths = np.arange(90) % 4, np.geomspace(2, 0.002, 200)
    exact = jaxreg.linear.cross_validate(X, Y, jaxreg.L1, strengths, folds=folds)
    options = {"folds": folds, "epochs": 300, "batch_size": None, "validation": None}
    result = run_grid_search(
        compute_plain_loss,
        lambda s: jaxreg.proximal(optax.sgd(0.2), jaxreg.L1(s)),
        (X, Y),
        strengths=between(0.002, 2, log=True),
        trials=12,
        **options,
    )
    assert result.validation_loss.min() < 1.001 * exact.validation_loss.min()
    assert_close(
        result.params["w"],
        jaxreg.linear.fit(X, Y, jaxreg.L1(result.best_strength)).coef,
        atol=1e-4,
    )


@pytest.mark.parametrize("center", [[0.3, 0.2, 0.4, 0.3], [0.9, 0.1, 0.8, 0.0]])
def test_search_outperforms_tenfold_random_search(center):
    def compute_score(x):
        return sum((a - b) ** 2 for a, b in zip(x, center, strict=True))

    result = minimize_score(compute_score, [between(0, 1)] * 4, 30)
    random_best = compute_score(np.random.default_rng(0).random((4, 50, 300))).min(1)
    assert result.validation_loss.min() < np.median(random_best)


def test_long_search_escapes_local_minimum():
    def compute_score(x):
        return -0.5 * jnp.exp(-(((x - 0.3) / 0.1) ** 2)) - jnp.exp(-(((x - 0.92) / 0.05) ** 2))

    assert minimize_score(compute_score, between(0, 1), 40).best_strength == pytest.approx(
        0.92, abs=0.02
    )


def test_corner_optimum_causes_no_duplicate_trials():
    result = minimize_score(
        lambda s: s["a"] + s["b"], {"a": between(0, 1), "b": between(0, 1)}, 30
    )
    assert result.best_strength == {"a": 0, "b": 0} and not result.at_edge
    assert len(set(zip(*result.strengths.values(), strict=True))) == 30


def test_nested_ranges_with_fixed_numbers():
    space = {"fixed": 3, "inner": (between(-2, -1), {"keep": between(0.5, 1, off=1)})}
    result = minimize_score(lambda s: s["fixed"] + s["inner"][0] ** 2, space, 6)
    assert result.best_strength["fixed"] == 3
    assert list(result.ranges) == ["inner/0", "inner/1/keep"]
    # The first trial is the least regularized, so it has the largest keep probability.
    assert np.argmax(result.strengths["inner"][1]["keep"][:3]) == 0


@pytest.mark.parametrize("is_stable", [lambda x: x < 0.35, lambda x: x > 0.85])
def test_search_continues_after_divergence(is_stable):
    result = minimize_score(lambda x: jnp.where(is_stable(x), x, jnp.nan), between(0, 1), 16)
    assert 0 < result.diverged.sum() < 13 and is_stable(result.best_strength)
    assert "diverged" in str(result)


def test_all_trials_diverging_raises():
    with pytest.raises(RuntimeError, match=r"Every trial diverged\. Lower the learning rate"):
        run_grid_search(make_tx=optax.sgd, strengths=between(50, 90), trials=6, epochs=20)


@pytest.mark.parametrize(
    "scores",
    [[1.0] * 6, [1, 1, 1, 1, 1, 2.0], [1, 2, 3, 1e300, 1e30, np.nan], [np.nan] * 5 + [0]],
)
def test_degenerate_scores_give_new_point(scores):
    rng = np.random.default_rng(0)
    points = list(rng.random((7, 3)))
    point = propose_point(points, np.c_[scores, scores[::-1]], np.ones(3, bool), rng)
    assert ((point >= 0) & (point <= 1)).all() and abs(points - point).max(1).min() > 0


def test_gaussian_process_matches_sklearn():
    rng = np.random.default_rng(0)
    points, scores, queries = (
        rng.random((12, 3)),
        rng.normal(size=12),
        rng.random((5, 3)),
    )

    def build_process(log_params):
        return GaussianProcess(
            np.exp(log_params[:3]), *np.exp(2 * log_params[3:]), points, scores
        )

    log_params = np.log([0.3, 0.6, 1.2, 0.9, 0.2])
    kernel = 0.81 * kernels.Matern([0.3, 0.6, 1.2], nu=2.5) + 0.3
    reference = GaussianProcessRegressor(kernel, alpha=0.0401, optimizer=None).fit(
        points, scores
    )
    assert_close(
        build_process(log_params).predict(queries), reference.predict(queries, return_std=True)
    )
    value, gradient = build_process(log_params).compute_negative_log_likelihood()
    assert value + 6 * np.log(2 * np.pi) == pytest.approx(-reference.log_marginal_likelihood())
    assert_close(
        gradient,
        scipy.optimize.approx_fprime(
            log_params, lambda x: build_process(x).compute_negative_log_likelihood()[0]
        ),
        1e-4,
    )


def test_live_model_count_is_constant(monkeypatch):
    counts = []

    def count_live_models(*args):
        gc.collect()
        counts.append(sum(x.shape[-1:] == (8,) and x.size == 8 for x in jax.live_arrays()))
        return propose_point(*args)

    monkeypatch.setattr("jaxreg.tuning._plans.propose_point", count_live_models)
    run_search(trials=12)
    assert counts[-1] == counts[3] > 0


@pytest.mark.parametrize(
    "options", [{"validation": None, "folds": 3}, pytest.param({}, marks=pytest.mark.slow)]
)
def test_mesh_matches_parallel_of_same_size(options):
    expected = run_search(parallel=4, trials=10, **options)
    result = run_search(mesh=make_cpu_mesh((4,), ("runs",)), trials=10, **options)
    assert_close(
        (result.fold_losses, result.params), (expected.fold_losses, expected.params), 1e-3
    )
    assert result.diagnosis.gain == pytest.approx(expected.diagnosis.gain, abs=1e-3)


@pytest.mark.parametrize("is_weighted", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_refit_all_matches_fit(is_weighted):
    weights = np.linspace(1, 9, 90) if is_weighted else None
    options = (
        {"sample_weight": weights[:61], "validation_weight": weights[61:]}
        if is_weighted
        else {}
    )
    result = run_search(refit="all", early_stopping=jaxreg.EarlyStopping(2), **options)
    epochs = int(result.epochs[result.best_index])
    expected = fit_setting(
        result.best_strength, data=(X, Y), sample_weight=weights, epochs=epochs
    )
    assert_close(result.params, expected.params)


def test_progress_counts_trials_and_diagnosis(capsys):
    run_search(trials=5, progress=True)
    output = capsys.readouterr().err
    assert "0/5" in output and "diagnosis: 100%" in output and "best loss=" in output


def test_search_of_sam_radius():
    def make_tx(radius):
        ascent = optax.chain(optax.contrib.normalize(), optax.sgd(radius))
        return optax.contrib.sam(make_lasso_adam(0.05), ascent, opaque_mode=True)

    result = run_grid_search(make_tx=make_tx, strengths=between(0, 1), trials=4)
    assert_close(result.params, run_fit(tx=make_tx(result.best_strength)).params)
    without_sam = [run_fit(key=key).history["validation_loss"][-1] for key in get_new_keys()]
    assert_close(result.diagnosis.unregularized_score, np.mean(without_sam))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: between(1, 1), "is empty"),
        (lambda: between(2, 1), r"reversed. Write between\(1, 2\)"),
        (lambda: between(0, 1, log=True), "requires low > 0"),
        (lambda: between(-1, 1, log=True), "requires low > 0"),
        (lambda: between(1e-60, 1, log=True), "cannot hold 1e-60"),
        (lambda: between(0, np.inf), "high must be"),
        (lambda: between(np.nan, 1), "low must be"),
        (lambda: between("0", 1), "must be a number"),
        (lambda: between([0, 1], 2), "must be a scalar"),
        (lambda: between(0, 1, off=np.nan), "off must be"),
        (lambda: run_search(trials=None), "pass trials=25"),
        (lambda: run_search(trials=0), "trials must be a positive"),
        (lambda: run_grid_search(trials=3), "trials=3 requires a range"),
        (
            lambda: run_search(strengths=SPACE | {"rate": [0, 0.1]}),
            "ranges with a list, 'rate'",
        ),
        (lambda: run_search(strengths=SPACE | {"rate": "high"}), "'rate' in strengths must be"),
        (lambda: run_search(strengths=SPACE | {"l1": between(-1, 1)}), "non-negative"),
        (lambda: run_search(strengths=SPACE | {"rate": between(0, 2)}), "rate must be in"),
        (lambda: jaxreg.grid(a=between(0, 1), b=[1, 2]), "'a' is a range"),
        (lambda: run_search(refit="both"), "refit must be"),
        (
            lambda: run_search(refit="all", validation=(VALIDATION[0][:, :3], DATA[1][:29])),
            "joined",
        ),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
