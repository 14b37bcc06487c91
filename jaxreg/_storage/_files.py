"""Paths, locks, checksums and read errors, for all directories that jaxreg writes.

A directory is either local or in a cloud bucket, which has no file locks. Each Orbax
checkpoint in it has a *manifest*, `checksums.json`, which maps file names to SHA-256 digests,
so that damage is detected before Orbax reads any file.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxreg._storage._multihost import broadcast_from_first_host

if TYPE_CHECKING:
    from etils import epath

type StoragePath = epath.Path
"""A local path or a URL, with the interface of `pathlib.Path`."""

_MANIFEST_NAME = "checksums.json"


class DamagedCheckpointError(ValueError):
    """The files of a checkpoint are missing, altered or unreadable."""


@contextlib.contextmanager
def classify_read_errors() -> Iterator[None]:
    """Convert errors from reading files to `DamagedCheckpointError`.

    Errors of memory, permissions and devices propagate, since the files may be intact.
    """
    try:
        yield
    except (MemoryError, PermissionError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax and TensorStore raise many types, and plain Exception.
        raise DamagedCheckpointError(str(error)) from error


def resolve_path(directory: str | os.PathLike[str]) -> tuple[StoragePath, bool]:
    """Return the absolute path or URL of `directory`, and whether it is local."""
    from etils import epath  # A dependency of Orbax, which the caller has imported.

    scheme, separator, _ = os.fspath(directory).partition("://")
    if not separator:
        return epath.Path(os.path.abspath(os.path.expanduser(directory))), True
    try:
        return epath.Path(os.fspath(directory)), False
    except KeyError:
        raise ValueError(
            f"Orbax knows no {scheme}:// URL. Pass a local directory, or a URL such as gs://."
        ) from None


@contextlib.contextmanager
def lock_file(path: StoragePath, error: Exception) -> Iterator[None]:
    """Hold a lock on the local file `path`, or raise `error` on all hosts if it is held.

    The operating system releases the lock when the process exits, so it is never stale.
    """
    import filelock  # The caller has checked for the `checkpoint` extra.

    with contextlib.ExitStack() as stack:
        is_held = False
        if jax.process_index() == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(path, timeout=0))
            except filelock.Timeout:
                is_held = True
        if broadcast_from_first_host(is_held):
            raise error
        yield


def write_checksums(root: StoragePath, is_checkpoint: Callable[[StoragePath], bool]) -> None:
    """Add a manifest to each entry of `root` that has none and satisfies `is_checkpoint`.

    Orbax calls this in the background, after it writes a checkpoint and before it commits it.
    """
    for path in filter(is_checkpoint, root.iterdir()) if jax.process_index() == 0 else ():
        if not (path / _MANIFEST_NAME).exists():
            digests = {name: _hash_file(path / name) for name in _list_files(path)}
            (path / _MANIFEST_NAME).write_text(json.dumps(digests))


def find_checksum_error(checkpoint: StoragePath) -> str | None:
    """Describe the first mismatch between `checkpoint` and its manifest, or return None."""
    try:
        with classify_read_errors():
            for name, digest in json.loads((checkpoint / _MANIFEST_NAME).read_text()).items():
                if _hash_file(checkpoint / name) != digest:
                    return f"the checksum of {name} does not match"
    except DamagedCheckpointError as error:
        return f"{_MANIFEST_NAME} or a file that it lists cannot be read: {error}"
    return None


def _list_files(directory: StoragePath, prefix: str = "") -> Iterator[str]:
    """Yield the relative names of the files to checksum under `directory`, recursively."""
    for entry in directory.iterdir():
        if entry.is_dir():
            yield from _list_files(entry, f"{prefix}{entry.name}/")
        elif entry.name != "_CHECKPOINT_METADATA":  # Orbax updates this file at the commit.
            yield prefix + entry.name


def _hash_file(path: StoragePath) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def drop_empty_arrays[T: (jax.Array, np.ndarray)](arrays: dict[str, T]) -> dict[str, T]:
    """Omit the arrays of size zero, which Orbax rejects. Shape and dtype reconstruct them."""
    return {name: x for name, x in arrays.items() if x.size}
