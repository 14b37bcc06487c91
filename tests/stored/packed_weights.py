"""`python -m tests.stored.packed_weights` wrote packed-v2.zip, the fixture of format 2."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp

import jaxreg
from tests.stored import programs


def create_params():
    integers = np.where(np.arange(200) % 5, 0, np.arange(200) - 100).astype(np.int8)
    return programs.make_sparse_params() | {
        "integers": integers,
        "empty": np.zeros((0, 3), np.float32),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(Path(directory, "packed"), jaxreg.pack(create_params()))
        shutil.make_archive(str(Path(__file__).with_name("packed-v2")), "zip", directory)
