"""`jaxreg.optuna.Sampler`, used through Optuna's public API."""

import contextlib
import inspect
import pickle
import signal
import subprocess
import sys
import threading

import matplotlib.pyplot as plt
import numpy as np
import optuna
import pytest
import scipy
from optuna.trial import TrialState

from jaxreg import between
from jaxreg.optuna import Sampler
from jaxreg.tuning import propose_point


def create_study(seed=0, space=None, **options):
    return optuna.create_study(sampler=Sampler(seed, space=space), **options)


def compute_score(trial):
    a, b = trial.suggest_float("a", 0, 1), trial.suggest_float("b", 1e-4, 1, log=True)
    return (a - 0.6) ** 2 + (np.log10(b) / 4 + 0.75) ** 2


def run_study(objective=compute_score, trial_count=12, **options):
    study = create_study(**options)
    study.optimize(objective, trial_count)
    return study


def list_params(study):
    return [trial.params for trial in study.trials]


def get_points(trials):
    """Return the coordinates of the parameters of `compute_score` in the unit square."""
    return np.array([[x.params["a"], np.log10(x.params["b"]) / 4 + 1] for x in trials])


@pytest.fixture
def storage(tmp_path):
    """An SQLite storage, whose connections are closed after the test."""
    storage = optuna.storages.RDBStorage(f"sqlite:///{tmp_path}/study.db")
    yield storage
    storage.engine.dispose()


@pytest.fixture
def proposal_calls(monkeypatch):
    """The `points`, `results`, `is_regularizer` and result of each call of `propose_point`."""
    calls = []

    def record_call(points, results, is_regularizer, *args, **options):
        point = propose_point(points, results, is_regularizer, *args, **options)
        calls.append((np.array(points), np.array(results), is_regularizer.tolist(), point))
        return point

    monkeypatch.setattr("jaxreg.optuna.propose_point", record_call)
    return calls


def test_sampler_outperforms_tpe_with_twice_the_trials():
    best_values = []
    for seed in range(3):
        peer = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
        peer.optimize(compute_score, 30)
        best_values.append([run_study(trial_count=15, seed=seed).best_value, peer.best_value])
    actual, expected = np.mean(best_values, 0)
    assert actual < expected


def test_trials_depend_only_on_seed_and_storage(storage):
    expected = run_study()
    options = {"storage": storage, "study_name": "resumed"}
    for trial_count in (1, 5, 6):
        study = run_study(trial_count=trial_count, load_if_exists=True, **options)
    np.testing.assert_allclose(get_points(study.trials), get_points(expected.trials), atol=1e-9)
    assert list_params(run_study(seed=1))[1:] != list_params(expected)[1:]


def test_pickled_study_continues_identically():
    study = run_study(trial_count=6, space={"a": between(0, 1, off=1)})
    copy = pickle.loads(pickle.dumps(study))
    for x in (study, copy):
        x.optimize(compute_score, 3)
    assert list_params(copy) == list_params(study)


def test_maximizing_negated_scores_gives_same_trials():
    def make_objective(sign):
        def objective(trial):
            score = compute_score(trial)
            trial.set_user_attr("train_score", sign * np.exp(3 * trial.params["a"]))
            return sign * score

        return objective

    expected = list_params(run_study(make_objective(1)))
    assert list_params(run_study(make_objective(-1), direction="maximize")) == expected
    assert list_params(run_study()) != expected


def test_train_score_is_ignored_unless_every_scored_trial_has_it():
    def objective(trial):
        if trial.number:
            trial.set_user_attr("train_score", trial.number)
        return compute_score(trial)

    assert list_params(run_study(objective)) == list_params(run_study())


def test_discrete_parameters_are_valid_and_not_repeated():
    def objective(trial):
        rate = trial.suggest_float("rate", 0, 0.7, step=0.1)
        depth = trial.suggest_int("depth", 1, 9, step=2)
        width = trial.suggest_int("width", 1, 8, log=True)
        assert trial.suggest_int("constant", 3, 3) == 3
        assert (type(rate), type(depth), type(width)) == (float, int, int)
        return (rate - 0.5) ** 2 + (depth - 7) ** 2 / 64 + np.log(width / 2) ** 2 / 4

    study = run_study(objective, 25)
    assert study.best_value == pytest.approx(0)
    assert len({tuple(x.values()) for x in list_params(study)}) == 25


def test_search_continues_after_exhausting_discrete_space():
    study = run_study(lambda trial: trial.suggest_int("depth", 1, 4), 10)
    assert {x["depth"] for x in list_params(study)} == {1, 2, 3, 4}


def test_categorical_and_conditional_parameters_are_optimized():
    def objective(trial):
        kind = trial.suggest_categorical("kind", [None, "dropout", "noise"])
        score = compute_score(trial)
        if kind == "noise":
            return score + (trial.suggest_float("std", 0, 1) - 0.7) ** 2
        return score + 0.5

    study = run_study(objective, 40)
    assert study.best_value < 0.05
    assert sum(x["kind"] == "noise" for x in list_params(study)[20:]) > 10


def test_space_of_only_categorical_parameters():
    study = run_study(lambda trial: trial.suggest_categorical("size", [3, 1, 2]), 15)
    assert study.best_params == {"size": 1}


def test_unsuccessful_trials_are_passed_as_nan(proposal_calls):
    def objective(trial):
        if trial.number == 1:
            raise MemoryError
        compute_score(trial)
        if trial.number == 2:
            raise MemoryError
        if trial.number == 3:
            trial.report(-5.0, step=0)
            raise optuna.TrialPruned
        trial.set_constraint("size", trial.number == 4)
        return {5: np.nan, 6: np.inf, 7: -np.inf}.get(trial.number, trial.number)

    create_study().optimize(objective, 10, catch=MemoryError)
    # Trial 1 has no parameters, and so no point.
    np.testing.assert_array_equal(proposal_calls[-1][1][:, 0], [0, *[np.nan] * 6, 8])


def test_search_finds_stable_region_after_only_failures():
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        return x if x > 0.85 else np.nan

    assert run_study(objective, 16).best_value > 0.85


def test_retried_failure_is_ignored(proposal_calls):
    study = run_study(trial_count=4)
    trial = study.ask()
    compute_score(trial)
    study.tell(trial, state=TrialState.FAIL)
    study.enqueue_trial(trial.params)
    study.optimize(compute_score, 2)
    assert np.isfinite(proposal_calls[-1][1][:, 0]).tolist() == [True] * 5


@pytest.mark.filterwarnings("ignore:Fixed parameter b")
def test_enqueued_trials_inform_search(proposal_calls):
    study = create_study()
    enqueued = [{"a": 0.9, "b": 0.1}, {"a": 0.1}, {"a": 0.2, "b": 10.0}]
    for params in enqueued:
        study.enqueue_trial(params)
    study.optimize(compute_score, 6)
    assert all(x | y == x for x, y in zip(list_params(study), enqueued, strict=False))
    np.testing.assert_allclose(proposal_calls[-1][0], get_points(study.trials[:5]))


def test_invalid_enqueued_value_fails_only_its_trial():
    study = run_study(trial_count=5)
    study.enqueue_trial({"b": 0.0})
    with pytest.raises(ValueError, match="invalid value for the case log=True"):
        compute_score(study.ask())
    study.optimize(compute_score, 1)
    assert study.trials[-1].state == TrialState.COMPLETE


def test_proposal_is_conditioned_on_enqueued_value(proposal_calls):
    study = run_study(trial_count=6)
    study.enqueue_trial({"a": 0.1})
    study.optimize(compute_score, 1)
    np.testing.assert_allclose(proposal_calls[-1][3], get_points(study.trials)[-1])
    assert study.trials[-1].params["a"] == 0.1


def test_widened_range_keeps_earlier_trials(proposal_calls):
    study = run_study(lambda trial: (trial.suggest_float("x", 0, 1) - 1.5) ** 2, 6)
    study.optimize(lambda trial: (trial.suggest_float("x", 0, 2) - 1.5) ** 2, 8)
    assert study.best_params["x"] == pytest.approx(1.5, abs=0.1)
    expected = [[x["x"] / 2] for x in list_params(study)[:-1]]
    np.testing.assert_allclose(proposal_calls[-1][0], expected)


@pytest.mark.parametrize("finished_count", [0, 1, 8])
def test_pending_trials_are_independent_of_suggestion_order(finished_count, proposal_calls):
    points = []
    for order in (list, reversed):
        study = run_study(trial_count=finished_count)
        trials = [study.ask() for _ in range(5)]
        for trial in order(trials):
            compute_score(trial)
        points.append(get_points(trials))
        if finished_count:
            assert max(len(x) - len(results) for x, results, _, _ in proposal_calls) == 4
            proposal_calls.clear()
    np.testing.assert_allclose(*points)
    assert scipy.spatial.distance.pdist(points[0]).min() > 1e-4


def test_concurrent_threads_get_distinct_trials():
    barrier = threading.Barrier(3, timeout=60)

    def objective(trial):
        barrier.wait()
        return compute_score(trial)

    study = create_study()
    study.optimize(objective, 21, n_jobs=3)
    assert len(np.unique(get_points(study.trials), axis=0)) == 21
    assert study.best_value < 0.01


def test_space_sets_names_and_directions(proposal_calls):
    space = {
        "layer": {"keep": between(0.5, 1, off=1), "size": 8},
        "rate": between(1e-4, 1, log=True, off=None),
    }
    study = create_study(space=space)

    def objective(trial):
        setting = study.sampler.suggest_setting(trial)
        others = trial.suggest_float("noise", 0, 1) + trial.suggest_int("width", 1, 9)
        return setting["layer"]["keep"] + others + trial.suggest_float("shift", -1, 1)

    study.optimize(objective, 5)
    points, _, is_regularizer, _ = proposal_calls[-1]
    # The order is layer/keep, noise, rate, shift, width.
    assert is_regularizer == [True, True, False, False, False]
    keep = np.array([x["layer/keep"] for x in list_params(study)])
    np.testing.assert_allclose(points[:, 0], 2 * (1 - keep[:4]))
    assert keep[0] > 0.75
    best = study.best_params
    expected = {"layer": {"keep": best["layer/keep"], "size": 8}, "rate": best["rate"]}
    assert study.sampler.suggest_setting(study.best_trial) == expected


def test_hyperband_pruner_is_supported():
    def objective(trial):
        score = compute_score(trial)
        for step in range(9):
            trial.report(score + 1 / (step + 1), step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return score

    pruner = optuna.pruners.HyperbandPruner(max_resource=9)
    study = run_study(objective, 30, pruner=pruner, study_name="hyperband")
    assert study.get_trials(states=[TrialState.PRUNED]) and study.best_value < 0.05


def set_invalid_train_score(trial):
    trial.set_user_attr("train_score", [0.5, 0.4])
    return compute_score(trial)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Sampler(-1), "seed must be a non-negative integer, got -1"),
        (lambda: Sampler(None), "seed must be"),
        (lambda: Sampler(space={"rate": (0, 1)}), "space has no range"),
        (lambda: Sampler().suggest_setting(create_study().ask()), "Pass space="),
        (lambda: run_study(directions=["minimize"] * 2), "one objective, but the study has 2"),
        (lambda: run_study(set_invalid_train_score), "'train_score' of trial 0 must be"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


# A worker prints each trial's number after its suggestions, and finishes it on a line of input.
WORKER = f"""
import sys, jaxreg, numpy as np, optuna

{inspect.getsource(compute_score)}
def objective(trial):
    score = compute_score(trial)
    print(trial.number, flush=True)
    sys.stdin.readline()
    return score

sampler = jaxreg.optuna.Sampler(seed=0)
study = optuna.load_study(study_name="shared", storage=sys.argv[1], sampler=sampler)
study.optimize(objective, 14)
"""


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_search_on_shared_storage_survives_killed_worker(storage):
    study = create_study(study_name="shared", storage=storage)
    with contextlib.ExitStack() as stack:
        workers = []
        for _ in range(2):
            worker = subprocess.Popen(
                [sys.executable, "-c", WORKER, storage.url],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        for round_index in range(4):
            numbers = [int(worker.stdout.readline()) for worker in workers]
            for worker in workers if round_index < 3 else ():
                worker.stdin.write(b"\n")
        workers[0].send_signal(signal.SIGKILL)
        assert workers[0].wait(60) == -signal.SIGKILL
        workers[1].communicate(b"", timeout=120)
        assert workers[1].returncode == 0

    table = study.trials_dataframe()
    assert table.state.value_counts().to_dict() == {"COMPLETE": 17, "RUNNING": 1}
    assert table.state[numbers[0]] == "RUNNING"
    assert len(np.unique(get_points(study.trials), axis=0)) == 18
    assert study.best_value < 0.01
    assert set(optuna.importance.get_param_importances(study)) == {"a", "b"}
    axes = optuna.visualization.matplotlib.plot_optimization_history(study)
    assert len(axes.collections[0].get_offsets()) == 17
    plt.close(axes.figure)
