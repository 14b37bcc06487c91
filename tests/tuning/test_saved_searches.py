"""Searches with `checkpoint_dir`: resuming, extending, and recovering from failures."""

import signal
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxreg
from jaxreg import between
from jaxreg.tuning._scheduler import TrialScheduler
from tests.helpers import make_cpu_mesh
from tests.training.problem import (
    DATA,
    compute_counting_loss,
    make_counting_state,
    make_lasso_adam,
    run_fit,
    run_grid_search,
)
from tests.tuning.searches import SPACE, assert_same_search, compute_dropout_loss, run_search


@pytest.fixture
def runs(monkeypatch):
    """A list that gains an entry for each run with at least one epoch."""
    trained, original = [], TrialScheduler._run_chunk

    def count_run(self, runner, job, chunk):
        trained.extend([1] * bool(job.task.epochs))
        return original(self, runner, job, chunk)

    monkeypatch.setattr(TrialScheduler, "_run_chunk", count_run)
    return trained


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param(
            {"validation": None, "folds": 2, "early_stopping": jaxreg.EarlyStopping(2)},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_extended_search_matches_single_call(options, tmp_path):
    for trials in (5, 10):
        result = run_search(trials=trials, checkpoint_dir=tmp_path, **options)
    assert_same_search(result, run_search(trials=10, **options))


def test_finished_search_restores_state_without_training(tmp_path, runs):
    options = {"state": make_counting_state(), "strengths": between(0.01, 1), "trials": 3}
    first = run_grid_search(compute_counting_loss, checkpoint_dir=tmp_path, **options)
    assert len(runs) == 3 + 6
    second = run_grid_search(compute_counting_loss, checkpoint_dir=tmp_path, **options)
    assert len(runs) == 3 + 6 and str(second) == str(first)
    assert jax.tree.all(jax.tree.map(lambda a, b: bool(a == b), first.state, second.state))


def test_grid_resumes(tmp_path, runs):
    assert_same_search(
        run_grid_search(checkpoint_dir=tmp_path), run_grid_search(checkpoint_dir=tmp_path)
    )
    assert len(runs) == 3
    with pytest.raises(ValueError, match="differs in: strengths"):
        run_grid_search(checkpoint_dir=tmp_path, strengths=[0.004, 0.05, 5.0])


def test_search_resumes_after_sigkill(tmp_path, runs):
    program = f"""
import os, signal, tests.conftest
from jaxreg.tuning import _plans
from tests.tuning.searches import run_search
propose = _plans.propose_point
def propose_or_kill(points, *rest):
    if len(points) == 8:
        os.kill(os.getpid(), signal.SIGKILL)
    return propose(points, *rest)
_plans.propose_point = propose_or_kill
run_search(trials=11, checkpoint_dir={str(tmp_path)!r})
"""
    killed = subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2])
    assert killed.returncode == -signal.SIGKILL
    resumed = run_search(trials=11, checkpoint_dir=tmp_path)
    assert len(runs) <= 5 + 8
    assert_same_search(resumed, run_search(trials=11))


def test_damaged_checkpoint_falls_back_to_previous(tmp_path, caplog):
    run_search(trials=6, diagnose=False, checkpoint_dir=tmp_path)
    (tmp_path / "6/record/metadata").write_text("{}")
    assert_same_search(run_search(checkpoint_dir=tmp_path), run_search())
    assert "resumes from the older one, run 4" in caplog.text


def test_single_device_search_resumes_on_mesh(tmp_path):
    first = run_search(trials=5, checkpoint_dir=tmp_path)
    mesh = make_cpu_mesh((4,), ("runs",))
    for trials in (6, 9):
        result = run_search(trials=trials, checkpoint_dir=tmp_path, mesh=mesh)
    assert result.validation_loss[:5].tolist() == first.validation_loss.tolist()
    assert result.params["w"].sharding.mesh == mesh


@pytest.fixture(scope="module")
def saved_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("search")
    run_search(trials=4, checkpoint_dir=directory)
    return directory


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strengths": SPACE | {"rate": between(0, 0.7)}}, "differs in: strengths"),
        ({"key": jax.random.key(1)}, "differs in: key"),
        ({"epochs": 13}, "differs in: epochs"),
        ({"data": (DATA[0], -DATA[1])}, "differs in: data"),
        ({"validation": None}, "folds"),
        ({"make_tx": lambda s: make_lasso_adam(3 * s["l1"])}, "differs in: optimizer"),
        ({"loss_fn": lambda *args: 2 * compute_dropout_loss(*args)}, "differs in: loss"),
        ({"trials": 3}, "already has 4 trials"),
    ],
)
def test_different_search_is_rejected_without_writing(saved_directory, options, message):
    before = sorted(saved_directory.rglob("*"))
    with pytest.raises(ValueError, match=message):
        run_search(checkpoint_dir=saved_directory, **options)
    assert sorted(saved_directory.rglob("*")) == before


def test_fit_and_tune_reject_each_others_directories(saved_directory, tmp_path):
    with pytest.raises(ValueError, match=r"not from jaxreg\.fit"):
        run_fit(checkpoint_dir=saved_directory)
    run_fit(checkpoint_dir=tmp_path, epochs=1)
    with pytest.raises(ValueError, match=r"not from jaxreg\.tune"):
        run_search(checkpoint_dir=tmp_path)
