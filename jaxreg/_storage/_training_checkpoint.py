"""The checkpoints of `fit`: writes format 3, and reads formats 1 to 3.

An array has a *key path* in the training state, such as `model/params/w`. Since the user's
keys need not be valid file names, it is stored under a *name* made of the path's first part
and a counter, such as `model_0`. The record maps key paths to names and shapes, and holds the
history and the run's *identity*, the JSON by which `fit` recognizes the same run.

Format 1 has no record and no checksums. It stores the history as an item, and the identity in
the directory's marker. Formats 2 and 3 have the same files, but differ in where the training
state keeps the float32 copies of 16-bit weights.
"""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxreg._storage._checkpoint_directory import (
    CheckpointDirectory,
    DirectoryFormat,
    read_arrays,
    read_json,
    read_record,
)
from jaxreg._storage._files import StoragePath, classify_read_errors

_FORMAT_VERSION = 3

type ArrayIndex = dict[str, tuple[str, list[int]]]
"""Maps the key path of each stored array to its name and its shape."""


@dataclasses.dataclass(frozen=True)
class TrainingCheckpoint:
    """The metadata of one checkpoint. `load_arrays` reads its arrays."""

    path: StoragePath
    version: int
    identity: dict[str, Any]
    array_index: ArrayIndex
    history: dict[str, list[float]]

    def load_arrays(self, like: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """Read the arrays with a key path and shape in `like`, in its dtypes and sharding."""
        names = {
            key_path: name
            for key_path, (name, shape) in self.array_index.items()
            if key_path in like and tuple(shape) == like[key_path].shape
        }
        arrays = read_arrays(self.path, {name: like[path] for path, name in names.items()})
        return {key_path: arrays[name] for key_path, name in names.items()}


def make_training_format(unit: str) -> DirectoryFormat:
    """Return the format of a directory whose checkpoints are numbered by `unit`."""
    return DirectoryFormat("fit", "jaxreg-run.json", _FORMAT_VERSION, unit)


def save_training_checkpoint(
    directory: CheckpointDirectory,
    step: int,
    arrays: dict[str, jax.Array],
    history: dict[str, list[float]],
    identity: dict[str, Any],
) -> None:
    """Write checkpoint `step` in the background. `arrays` are given by key path."""
    index = _build_array_index([(path, x.shape) for path, x in arrays.items()])
    record = {
        "format": _FORMAT_VERSION,
        "identity": identity,
        "arrays": index,
        # A copy, because training appends to the lists while Orbax writes in the background.
        "history": {name: list(values) for name, values in history.items()},
    }
    directory.save(step, record, {name: arrays[path] for path, (name, _) in index.items()})


def read_training_checkpoint(path: StoragePath, marker: dict[str, Any]) -> TrainingCheckpoint:
    """Read the metadata at `path`, in any format. `marker` is that of its directory."""
    if "exact" in marker and not (path / "record").exists():
        history = read_json(path / "history")
        with classify_read_errors():  # No checksum covers the text that is parsed here.
            index = _build_format_1_index(marker["exact"], sorted(history))
        return TrainingCheckpoint(path, 1, marker, index, history)
    record = read_record(path)
    return TrainingCheckpoint(
        path, record.get("format", 2), record["identity"], record["arrays"], record["history"]
    )


def _build_array_index(shapes: Sequence[tuple[str, Sequence[int]]]) -> ArrayIndex:
    """Assign names to `shapes`, which are pairs of a key path and a shape in pytree order."""
    counts: collections.Counter[str] = collections.Counter()
    index = {}
    for key_path, shape in shapes:
        field = key_path.partition("/")[0]
        index[key_path] = f"{field}_{counts[field]}", list(shape)
        counts[field] += 1
    return index


def _build_format_1_index(options: dict[str, Any], metric_names: list[str]) -> ArrayIndex:
    """Reconstruct the index from the tree structures that the `options` of format 1 list."""

    def parse_structure(prefix: str, rows: list[str]) -> list[tuple[str, list[int]]]:
        # Each row has the form "dense/kernel float32[3, 4]".
        matches = (re.findall(r"(?s)(.*) \S+\[(.*)\]", row)[0] for row in rows)
        return [
            (f"{prefix}/{path}" if path else prefix, list(map(int, re.findall(r"\d+", shape))))
            for path, shape in matches
        ]

    shapes = parse_structure("model", options["model structure"])
    shapes += parse_structure("opt_state", options["optimizer structure"])
    scalars = ["epoch", "diverged", *(f"means/{name}" for name in metric_names)]
    if options["early stopping"]:
        shapes.append(("stopping/stop", []))
        shapes += parse_structure("stopping/best_params/0", options["model structure"])
        scalars += [f"stopping/best_params/1/{name}" for name in metric_names]
        scalars += ["stopping/best_metric", "stopping/best_index", "stopping/evaluations"]
    return _build_array_index(shapes + [(path, []) for path in scalars])
