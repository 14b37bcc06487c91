"""The `checkpoint_dir` of `fit` and `tune`: numbered checkpoints with a single writer.

The directory holds the last two checkpoints, a *marker* file whose name identifies the
function that wrote it and whose JSON gives the format version, and a *writer* file. Locally,
the writer file is locked. A bucket has no locks, so there it holds the token of the run that
started last, and any other run raises at its next save.

Each checkpoint has two Orbax items: `record`, which is JSON, and `arrays`, a flat dict. The
functions that read them raise `DamagedCheckpointError` for damaged files.
"""

import contextlib
import dataclasses
import json
import logging
import os
import uuid
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from jaxreg._core import multihost_utils, require_extra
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
from jaxreg._storage._multihost import broadcast_from_first_host

if TYPE_CHECKING:
    from orbax.checkpoint import CheckpointManager

_WRITER_NAME = "jaxreg-run.writer"


class DirectoryFormat(NamedTuple):
    """The kind of checkpoint directory that one function writes.

    Attributes:
        function_name: "fit" or "tune", for messages.
        marker_name: The name of the marker file.
        version: The format version to write, which is also the latest that can be read.
        unit: What the numbers of the checkpoints count, such as "epoch".
    """

    function_name: str
    marker_name: str
    version: int
    unit: str


@dataclasses.dataclass
class CheckpointDirectory:
    """An open directory. Call `restore_latest`, then `start_writing`, and then `save`.

    Attributes:
        path: The directory's path or URL.
        marker: The JSON of the marker file. It is empty for a new directory.
        _writer_token: Identifies this run in a bucket. None for a local directory.
    """

    path: StoragePath
    marker: dict[str, Any]
    _format: DirectoryFormat
    _manager: "CheckpointManager"
    _writer_token: str | None
    _errors_by_step: dict[int, str] = dataclasses.field(default_factory=dict)

    def restore_latest[Result](self, restore: Callable[[StoragePath], Result]) -> Result | None:
        """Return `restore(path)` for the latest intact checkpoint.

        A `DamagedCheckpointError` skips to the previous checkpoint, and any other error
        propagates. Return None if the directory has no checkpoint. No file is changed.
        """
        for step in sorted(self._manager.all_steps(), reverse=True):
            try:
                result = restore(self.path / str(step))
            except DamagedCheckpointError as error:
                self._errors_by_step[step] = str(error).partition("\n")[0][:200]
                continue
            if self._errors_by_step:
                logging.getLogger("jaxreg").warning(
                    "A checkpoint in %s is damaged (%s). The run resumes from the older one, "
                    "%s %d.",
                    *(self.path, self._format_errors(), self._format.unit, step),
                )
            return result
        if self._errors_by_step:
            raise ValueError(
                f"Every checkpoint in {self.path} is damaged ({self._format_errors()}). No "
                "file was changed. Restore it from a backup, or use a new checkpoint_dir."
            )
        return None

    def _format_errors(self) -> str:
        errors = self._errors_by_step.items()
        return "; ".join(f"{self._format.unit} {step}: {error}" for step, error in errors)

    def start_writing(self) -> None:
        """Register this run as the writer, update the marker and rename damaged checkpoints."""
        if jax.process_index() == 0:
            if self._writer_token:
                (self.path / _WRITER_NAME).write_text(self._writer_token)
            if self.marker.get("format") != self._format.version:
                temporary = self.path / f"{self._format.marker_name}.tmp"
                temporary.write_text(json.dumps(self.marker | {"format": self._format.version}))
                temporary.replace(self.path / self._format.marker_name)
        for step in self._errors_by_step:
            self._archive_checkpoint(step, "damaged")

    def save(self, step: int, record: dict[str, Any], arrays: dict[str, jax.Array]) -> None:
        """Write checkpoint `step` in the background. `record` must not be modified later."""
        import orbax.checkpoint as ocp

        if self._writer_token and broadcast_from_first_host(
            (self.path / _WRITER_NAME).read_text() != self._writer_token
        ):
            raise _make_in_use_error(self.path)
        if step in self._manager.all_steps():  # Only a run that diverged saves a step twice.
            self._archive_checkpoint(step, "diverged")
        arrays = drop_empty_arrays(arrays)
        items = {"arrays": ocp.args.StandardSave(arrays)} if arrays else {}
        args = ocp.args.Composite(**items, record=ocp.args.JsonSave(record))
        self._manager.save(step, args=args, force=True)

    def wait_until_saved(self) -> None:
        self._manager.wait_until_finished()

    def _archive_checkpoint(self, step: int, reason: str) -> None:
        """Rename checkpoint `step`, so that Orbax neither restores nor deletes it."""
        self.wait_until_saved()
        if jax.process_index() == 0:
            name = f"{reason}-{self._format.unit}-{step}-{uuid.uuid4().hex[:6]}.save"
            (self.path / str(step)).rename(self.path / name)
        multihost_utils.sync_global_devices(f"jaxreg: {step} archived")
        self._manager.reload()


@contextlib.contextmanager
def open_checkpoint_directory(
    directory: str | os.PathLike[str], directory_format: DirectoryFormat
) -> Iterator[CheckpointDirectory]:
    """Validate and lock `directory`. On exit, wait until the last checkpoint is written."""
    with require_extra("checkpoint", "checkpoint_dir="):
        import filelock  # noqa: F401  lock_file needs it.
        import orbax.checkpoint as ocp

    path, is_local = resolve_path(directory)
    marker = _read_marker(path, directory_format)
    multihost_utils.sync_global_devices("jaxreg: directory checked")
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2,
        cleanup_tmp_directories=True,
        async_options=ocp.AsyncOptions(
            post_finalization_callback=lambda: write_checksums(path, _is_checkpoint)
        ),
    )
    with contextlib.ExitStack() as stack:
        if is_local:
            stack.enter_context(lock_file(path / _WRITER_NAME, _make_in_use_error(path)))
        manager = stack.enter_context(ocp.CheckpointManager(path, options=options))
        writer_token = None if is_local else uuid.uuid4().hex
        yield CheckpointDirectory(path, marker, directory_format, manager, writer_token)


def _is_checkpoint(path: StoragePath) -> bool:
    """Return whether `path` is a committed or temporary checkpoint of format 2 or later."""
    return path.name[0].isdigit() and (path / "record").exists()


def _read_marker(path: StoragePath, directory_format: DirectoryFormat) -> dict[str, Any]:
    """Return the marker's JSON, or `{}` for a new directory. Raise if `path` is not usable."""
    function_name, marker_name, version, _ = directory_format
    names = {entry.name for entry in path.iterdir()} if path.exists() else set()
    if marker_name not in names:
        if names - {f"{marker_name}.tmp", _WRITER_NAME}:
            raise ValueError(
                f"{path} contains files that are not from jaxreg.{function_name}. "
                "Use a new checkpoint_dir."
            )
        return {}
    try:
        marker = json.loads((path / marker_name).read_text())
        is_newer = marker["format"] > version
    except (ValueError, KeyError, TypeError) as error:
        # Only checkpoints of format 1 need data from the marker.
        if any(_is_checkpoint(path / name) for name in names if name.isdigit()):
            return {}
        raise ValueError(
            f"{path / marker_name} is damaged: {error}. Restore it from a backup, or use a "
            "new checkpoint_dir."
        ) from error
    if is_newer:
        raise ValueError(f"{path} has format {marker['format']}, which needs a newer jaxreg.")
    return marker


def _make_in_use_error(path: StoragePath) -> RuntimeError:
    return RuntimeError(
        f"Another run is writing to {path}. Wait until it ends, or use another checkpoint_dir."
    )


def read_record(checkpoint: StoragePath) -> dict[str, Any]:
    """Return the record of `checkpoint`. Raise on all hosts if any checksum is wrong."""
    error = find_checksum_error(checkpoint) if jax.process_index() == 0 else None
    if broadcast_from_first_host(bool(error)):
        raise DamagedCheckpointError(error or "see the log of process 0")
    return read_json(checkpoint / "record")


def read_json(item: StoragePath) -> dict[str, Any]:
    """Read the JSON item in the directory `item`."""
    import orbax.checkpoint as ocp

    with classify_read_errors():
        return ocp.Checkpointer(ocp.JsonCheckpointHandler()).restore(item)


def read_arrays(checkpoint: StoragePath, like: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Read the arrays of `checkpoint` that `like` names, with its dtypes and sharding."""
    import orbax.checkpoint as ocp

    if not (stored := drop_empty_arrays(like)):
        return like
    args = ocp.args.PyTreeRestore(
        stored, ocp.checkpoint_utils.construct_restore_args(stored), partial_restore=True
    )
    with classify_read_errors():
        return like | ocp.PyTreeCheckpointer().restore(checkpoint / "arrays", args=args)
