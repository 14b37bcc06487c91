"""Fingerprints a Python function by its code and its *captures*: the values that it names.

Equal fingerprints mean that the function has not changed, apart from what it reads from files.
A difference does not prove a change of its results. Each attribute and dict entry of a capture
has its own digest, so that those which the function itself modifies can be told from the rest.
"""

import collections
import contextlib
import functools
import hashlib
import os
import sys
import sysconfig
import types
from typing import Any

import jax
import numpy as np

from jaxreg._core import is_pandas
from jaxreg.training import describe_exactly, hash_code, hash_text, list_code_objects

UNREADABLE = "unreadable"
"""The digest of a capture that contains data which cannot be read, such as an HDF5 dataset."""

_MAX_DEPTH = 32
# The limits on the attributes and dict entries that have their own digests.
_MAX_PATH_DEPTH, _MAX_PATH_ENTRIES = 3, 100
_SCALAR_TYPES = types.NoneType, str, bytes, int, float, complex, range, np.generic, np.dtype


def fingerprint_captures(function: object) -> dict[str, str]:
    """Return digests of `function` and of the values that it reaches, by their paths."""
    hasher = _CaptureHasher()
    hasher.add_capture("train_fn", function)
    return hasher.digests


def _is_library_module(name: str | None) -> bool:
    paths = tuple(sysconfig.get_path(x) for x in ("stdlib", "purelib", "platlib"))
    if (package := (name or "").partition(".")[0]) == "__main__":
        return False
    modules = sys.modules.get(name or ""), sys.modules.get(package)
    is_installed = any((getattr(x, "__file__", None) or "").startswith(paths) for x in modules)
    return is_installed or package in ("jaxreg", *sys.builtin_module_names)


class _CaptureHasher:
    """Computes digests that are equal in every process."""

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self._is_library = functools.cache(_is_library_module)
        # The digest of each object by its id. Holding the object keeps that id unique.
        self._visited: dict[int, tuple[str, object]] = {}

    def add_capture(self, path: str, value: object, depth: int = 0) -> None:
        while path in self.digests:  # Two closures of one function may capture other values.
            path += "'"
        parts = _get_parts(value) if depth < _MAX_PATH_DEPTH else None
        if parts is None or len(parts) > _MAX_PATH_ENTRIES:
            self.digests[path] = ""
            self.digests[path] = self._hash_value(value, 0)
            return
        for name, part in parts.items():
            self.add_capture(f"{path}.{name}", part, depth + 1)

    def _hash_value(self, x: Any, depth: int) -> str:
        if isinstance(x, (*_SCALAR_TYPES, os.PathLike)):
            return hash_text(x)
        if id(x) not in self._visited:
            self._visited[id(x)] = "", x  # The object may contain itself.
            self._visited[id(x)] = self._hash_object(x, depth), x
        return self._visited[id(x)][0]

    def _hash_object(self, x: Any, depth: int) -> str:
        if isinstance(x, (np.ndarray, jax.Array)):
            return _hash_array(x)
        if isinstance(x, (types.FunctionType, type, types.ModuleType)):
            name = getattr(x, "__qualname__", x.__name__)
            # A nested reference, such as a recursive call, must find the same digest.
            self._visited[id(x)] = name, x
            for member, value in self._get_members(x).items():
                self.add_capture(f"{name}'s {member}", value)
            return name
        if (parts := _get_parts(x)) is not None:
            items = list(parts.values())
        elif isinstance(x, (list, tuple, set, frozenset, collections.deque)):
            items = list(x)
        else:
            return UNREADABLE
        digests = [self._hash_value(item, depth + 1) for item in items if depth < _MAX_DEPTH]
        digests = sorted(digests) if isinstance(x, (set, frozenset)) else digests
        return UNREADABLE if UNREADABLE in digests else hash_text(*digests)

    def _get_members(self, x: Any) -> dict[str, object]:
        """Return what determines the behavior of the function, class or module `x`."""
        if not isinstance(x, types.FunctionType):
            if self._is_library(x.__module__ if isinstance(x, type) else x.__name__):
                return {}
            # Dunder attributes other than methods hold docstrings, loaders and line numbers.
            members = {k: v for k, v in vars(x).items() if k[:2] != "__" or callable(v)}
            return members | {"bases": getattr(x, "__bases__", None)}
        code, members = x.__code__, {}
        for name, cell in zip(code.co_freevars, x.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable is not assigned yet.
                members[name] = cell.cell_contents
        if self._is_library(x.__globals__.get("__name__")):
            return members  # Such as the constants of a schedule.
        names = sorted({name for inner in list_code_objects(code) for name in inner.co_names})
        members |= {name: x.__globals__[name] for name in names if name in x.__globals__}
        return members | {"source code": (hash_code(code), x.__defaults__, x.__kwdefaults__)}


def _get_parts(x: Any) -> dict[str, object] | None:
    """Return the entries of a dict or the attributes of an object, or None for other values."""
    leaf_types = np.ndarray, jax.Array, types.FunctionType, type, types.ModuleType, os.PathLike
    if isinstance(x, (*_SCALAR_TYPES, *leaf_types, list, tuple, set, frozenset)):
        return None
    if isinstance(x, (dict, types.MappingProxyType)):
        names = (k if isinstance(k, str) else str(index) for index, k in enumerate(x))
        return dict(zip(names, x.values(), strict=True)) | {"keys()": list(x)}
    if isinstance(x, functools.partial):
        return {"func": x.func, "args": x.args, "keywords": x.keywords}
    if isinstance(x, (types.MethodType, staticmethod, classmethod)):
        return {"__func__": x.__func__, "__self__": getattr(x, "__self__", None)}
    if isinstance(x, property):
        return {"fget": x.fget}
    if is_pandas(x):
        return {"values": x.to_numpy()}
    if hasattr(type(x), "__array__"):  # Another library's array, whose data may be elsewhere.
        return None
    # The state is the attribute dict, or that and the slots. A jitted function has one too.
    state: Any = object.__getstate__(x)
    parts = {
        k: v
        for part in (state if isinstance(state, tuple) else [state])
        for k, v in (part or {}).items()
    }
    return parts | {"__class__": type(x)} if parts or not hasattr(x, "__len__") else None


def _hash_array(x: np.ndarray | jax.Array) -> str:
    if isinstance(x, jax.Array):
        is_readable = not x.is_deleted() and x.is_fully_addressable
        return describe_exactly(x) if is_readable else UNREADABLE
    if isinstance(x, np.memmap):  # It may be larger than memory.
        return UNREADABLE
    if x.dtype.hasobject:
        return hash_text(x.tolist())
    digest = hashlib.sha256(np.ascontiguousarray(x).view(np.uint8).data).hexdigest()
    return hash_text(x.dtype, x.shape, digest)
