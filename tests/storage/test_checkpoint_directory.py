"""The checksums, locks, marker and crash safety of a `checkpoint_dir`."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import orbax.checkpoint as ocp
import pytest

from jaxreg._storage import TrainingCheckpoint, _checkpoint_directory, read_training_checkpoint
from jaxreg.training import _checkpointer
from tests.helpers import assert_close, assert_identical
from tests.training.minimal_problem import WIDE, X, fit_epochs
from tests.training.problem import run_fit


def flip_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 0x40]) + data[middle + 1 :]


@pytest.mark.parametrize("corrupt", [flip_bit, lambda data: data[: len(data) // 2]])
def test_damaged_file_does_not_change_result(corrupt, tmp_path, caplog, monkeypatch):
    intact, expected = tmp_path / "intact", fit_epochs(None, 3, **WIDE).params
    fit_epochs(intact, 2, **WIDE)
    # For speed, skip the comparison of the runs.
    result = read_training_checkpoint(intact / "2", {}).identity, []
    monkeypatch.setattr(_checkpointer, "check_identity", lambda *_: result)
    files = [x for x in [*intact.glob("2/**/*"), intact / "jaxreg-run.json"] if x.is_file()]
    for index, file in enumerate(files):
        copy = shutil.copytree(intact, tmp_path / str(index))
        (copy / file.relative_to(intact)).write_bytes(corrupt(file.read_bytes()))
        assert_identical(fit_epochs(copy, 3, **WIDE).params, expected)
    assert "is damaged (epoch 2: " in caplog.text
    assert "resumes from the older one, epoch 1" in caplog.text
    assert any(tmp_path.glob("*/damaged-epoch-2-*"))


def test_all_checkpoints_damaged_overwrites_nothing(tmp_path):
    fit_epochs(tmp_path, 2)
    for file in tmp_path.glob("*/record/metadata"):
        file.write_text("{")
    with pytest.raises(ValueError, match=r"Every checkpoint .* is damaged"):
        fit_epochs(tmp_path, 3)
    assert {x.name for x in tmp_path.iterdir() if x.is_dir()} == {"1", "2"}


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (ocp.PyTreeCheckpointer, "restore", MemoryError),
        (ocp.PyTreeCheckpointer, "restore", PermissionError),
        (TrainingCheckpoint, "load_arrays", KeyError),  # Stands for a bug in jaxreg.
    ],
)
def test_other_errors_are_not_reported_as_damage(owner, name, error, tmp_path):
    fit_epochs(tmp_path, 1)
    with mock.patch.object(owner, name, side_effect=error), pytest.raises(error):
        fit_epochs(tmp_path, 2)
    assert {x.name for x in tmp_path.iterdir() if x.is_dir()} == {"1"}


def test_concurrent_writer_raises(tmp_path):
    def make_batches(epoch):
        if epoch == 1:
            with pytest.raises(RuntimeError, match="Another run is writing"):
                fit_epochs(tmp_path, 5, data=lambda _: [X])
        return [X]

    fit_epochs(tmp_path, 2, data=make_batches)
    assert_close(fit_epochs(tmp_path, 3, data=lambda _: [X]).params, 1 - 0.8**3)


def test_earlier_writer_stops_in_bucket(tmp_path, monkeypatch):
    def make_batches(epoch):
        if epoch == 1:
            (tmp_path / "jaxreg-run.writer").write_text("a later run")
        return [X]

    path, _ = _checkpoint_directory.resolve_path(tmp_path)
    monkeypatch.setattr(_checkpoint_directory, "resolve_path", lambda _: (path, False))
    with pytest.raises(RuntimeError, match="Another run is writing"):
        fit_epochs("mock://bucket/run", 3, data=make_batches)
    assert not (tmp_path / "2").exists()


def test_run_killed_during_save_resumes(tmp_path):
    program = """
import sys, tests.conftest
from tests.training.problem import run_fit
run_fit(epochs=10**6, checkpoint_dir=sys.argv[1])
"""
    with subprocess.Popen(
        [sys.executable, "-c", program, tmp_path], cwd=Path(__file__).parents[2]
    ) as child:
        try:
            deadline = time.monotonic() + 200
            while not any(tmp_path.glob("[3-9].orbax-checkpoint-tmp*")):
                assert child.poll() is None and time.monotonic() < deadline
                time.sleep(0.002)
        finally:
            child.send_signal(signal.SIGKILL)
    assert any(x.name.isdigit() for x in tmp_path.iterdir())
    resumed, expected = run_fit(epochs=15, checkpoint_dir=tmp_path), run_fit(epochs=15)
    assert_identical((resumed.params, resumed.history), (expected.params, expected.history))


def test_foreign_files_and_invalid_marker_raise(tmp_path):
    (tmp_path / "notes.txt").write_text("user data")
    with pytest.raises(ValueError, match="not from jaxreg"):
        run_fit(checkpoint_dir=tmp_path)
    for text, message in [("{", "damaged"), (json.dumps({"format": 99}), "newer jaxreg")]:
        (tmp_path / "jaxreg-run.json").write_text(text)
        with pytest.raises(ValueError, match=message):
            run_fit(checkpoint_dir=tmp_path)
