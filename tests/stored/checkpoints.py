"""Writes checkpoint-v3.zip: `fit`'s checkpoint format 3 and `tune`'s search format 2.

Run `python -m tests.stored.checkpoints` only to add the archive of a new format.
"""

import pickle
import shutil
import tempfile
from pathlib import Path

import jax

from tests.stored import programs

ARCHIVE = Path(__file__).with_name("checkpoint-v3.zip")
# Each epoch has three batches, so the saved run ends within one.
SAVED_STEPS, ALL_STEPS = 4, 11


def fit_steps(steps, directory=None):
    options = {
        "params": programs.BFLOAT16_START,
        "tx": programs.RUNS["decay"][0],
        "steps": steps,
    }
    return programs.run_fit("early-stopping", None, directory, **options)


def write_archive():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        expected = {
            "saved": fit_steps(SAVED_STEPS, directory / "steps").last_params,
            "finished": fit_steps(ALL_STEPS).last_params,
            "search": programs.run_search(3, directory / "search").params,
        }
        (directory / "expected.pickle").write_bytes(pickle.dumps(jax.device_get(expected)))
        shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", directory)


if __name__ == "__main__":
    write_archive()
