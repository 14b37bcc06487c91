"""The directory of a saved compact model: writes format 2, and reads formats 1 and 2.

Format 2 is one Orbax checkpoint, `model-v2`, so a save is atomic. Its keys are
`params/<index>/<path>`, `outputs/<index>`, and `files/<name>` for the bytes of the programs
and of the JSON description. Format 1 is a program file beside a checkpoint `params`.
"""

import contextlib
import dataclasses
import json
import os
from types import ModuleType
from typing import Any

import jax
import numpy as np

from jaxreg._core import require_extra
from jaxreg._storage._files import (
    DamagedCheckpointError,
    StoragePath,
    classify_read_errors,
    drop_empty_arrays,
    find_checksum_error,
    lock_file,
    resolve_path,
    write_checksums,
)
from jaxreg._storage._multihost import broadcast_from_first_host, gather_to_numpy

FORMAT_1_PROGRAM_NAME = "program-v1.jaxexport"
_CHECKPOINT_NAME = "model-v2"
_LOCK_NAME = "jaxreg-save.lock"


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """The contents of a model directory.

    Attributes:
        description: JSON metadata. For format 1 it has only "dtypes", and indices as "paths".
        params: The parameter arrays, in the order of `description["paths"]`.
        programs: The bytes that `jax.export` serialized, by the program's name.
        outputs: The model's outputs on synthetic inputs, which identify its code.
    """

    description: dict[str, Any]
    params: list[Any]
    programs: dict[str, bytes]
    outputs: list[Any]


def _import_orbax() -> ModuleType:
    """Return `orbax.checkpoint`, or raise with an install hint if the extra is incomplete."""
    with require_extra("checkpoint", "Saving and loading a compact model"):
        import filelock  # noqa: F401  lock_file needs it.
        import flatbuffers  # noqa: F401  jax.export serializes through it.
        import orbax.checkpoint as ocp
    return ocp


def check_model_destination(directory: str | os.PathLike[str]) -> None:
    """Raise if a save to `directory` could overwrite anything but an interrupted save."""
    ocp = _import_orbax()
    root, is_local = resolve_path(directory)
    if jax.process_index() > 0:
        is_occupied = False
    elif is_local:
        # Orbax deletes its own temporary directory before it writes.
        ignored = _LOCK_NAME, _CHECKPOINT_NAME + ocp.utils.TMP_DIR_SUFFIX
        is_occupied = root.exists() and any(x.name not in ignored for x in root.iterdir())
    else:
        # In a bucket, Orbax writes to the final path and commits by adding a file.
        path = root / _CHECKPOINT_NAME
        is_occupied = path.exists() and (
            not (root / _LOCK_NAME).exists() or ocp.utils.is_checkpoint_finalized(path)
        )
    if broadcast_from_first_host(is_occupied):
        raise FileExistsError(f"{root} is not empty. Save to a new directory.")


def write_model(directory: str | os.PathLike[str], model: StoredModel) -> None:
    """Write `model` to `directory` atomically. All hosts must call this."""
    ocp = _import_orbax()
    root, is_local = resolve_path(directory)
    arrays = _encode_model(model)
    names = _CHECKPOINT_NAME, _CHECKPOINT_NAME + ocp.utils.TMP_DIR_SUFFIX
    options = ocp.AsyncOptions(
        post_finalization_callback=lambda: write_checksums(root, lambda x: x.name in names)
    )
    check_model_destination(directory)
    with contextlib.ExitStack() as stack:
        if is_local:
            error = FileExistsError(
                f"Another save is writing to {root}. Wait for it, or save to a new directory."
            )
            stack.enter_context(lock_file(root / _LOCK_NAME, error))
        elif jax.process_index() == 0:
            # Buckets have no locks. The file only marks an uncommitted checkpoint as ours.
            (root / _LOCK_NAME).write_text("")
        with ocp.StandardCheckpointer(async_options=options) as checkpointer:
            checkpointer.save(root / _CHECKPOINT_NAME, arrays, force=not is_local)
    if jax.process_index() == 0:
        (root / _LOCK_NAME).unlink(missing_ok=True)


def _encode_model(model: StoredModel) -> dict[str, np.ndarray]:
    """Return the arrays that format 2 stores for `model`, by key."""
    params = enumerate(zip(model.description["paths"], model.params, strict=True))
    arrays = {f"params/{i}/{path}": gather_to_numpy(x) for i, (path, x) in params}
    arrays |= {f"outputs/{i}": gather_to_numpy(x) for i, x in enumerate(model.outputs)}
    stored = drop_empty_arrays(arrays)
    empty = {key: (x.shape, x.dtype.name) for key, x in arrays.items() if key not in stored}
    description = json.dumps(model.description | {"empty_arrays": empty})
    files = model.programs | {"description": description.encode()}
    return stored | {f"files/{name}": np.frombuffer(x, np.uint8) for name, x in files.items()}


def read_model(directory: str | os.PathLike[str]) -> StoredModel:
    """Read the model in `directory`, in any format. Damaged files raise `ValueError`."""
    _import_orbax()
    root, _ = resolve_path(directory)
    try:
        if (root / _CHECKPOINT_NAME).exists():
            return _read_format_2(root / _CHECKPOINT_NAME)
        if (root / FORMAT_1_PROGRAM_NAME).exists():
            return _read_format_1(root)
    except DamagedCheckpointError as error:
        raise ValueError(
            f"The compact model in {root} is damaged or unreadable ({error}). "
            "Restore the directory from a backup, or save the model again."
        ) from error
    later_versions = root.glob("model-v*") if root.exists() else ()
    if any(path.name.removeprefix("model-v").isdigit() for path in later_versions):
        raise ValueError(f"The compact model in {root} needs a newer jaxreg.")
    raise FileNotFoundError(f"{root} holds no compact model. Pass a directory from .save().")


def _read_format_2(path: StoragePath) -> StoredModel:
    if error := find_checksum_error(path):
        raise DamagedCheckpointError(error)
    with classify_read_errors(), _import_orbax().StandardCheckpointer() as checkpointer:
        arrays = {key: np.asarray(x) for key, x in checkpointer.restore(path).items()}

    def list_arrays(prefix: str) -> list[np.ndarray]:
        keys = [key for key in arrays if key.startswith(prefix)]
        return [arrays[key] for key in sorted(keys, key=lambda key: int(key.split("/")[1]))]

    files = {
        key.removeprefix("files/"): x.tobytes()
        for key, x in arrays.items()
        if key.startswith("files/")
    }
    description = json.loads(files.pop("description"))
    for key, (shape, dtype) in description.pop("empty_arrays", {}).items():
        arrays[key] = np.zeros(shape, dtype)
    return StoredModel(description, list_arrays("params/"), files, list_arrays("outputs/"))


def _read_format_1(root: StoragePath) -> StoredModel:
    # Restore to one local device, since the mesh that the arrays were saved from may not exist.
    sharding = jax.device_put(0, jax.local_devices()[0]).sharding
    with classify_read_errors(), _import_orbax().StandardCheckpointer() as checkpointer:
        types = {
            name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
            for name, x in checkpointer.metadata(root / "params").item_metadata.tree.items()
        }
        stored = checkpointer.restore(root / "params", types)
        paths = list(map(str, range(len(stored))))
        params = [stored[path] for path in paths]
        programs = {FORMAT_1_PROGRAM_NAME: (root / FORMAT_1_PROGRAM_NAME).read_bytes()}
    description = {"paths": paths, "dtypes": [str(x.dtype) for x in params]}
    return StoredModel(description, list(map(gather_to_numpy, params)), programs, [])
