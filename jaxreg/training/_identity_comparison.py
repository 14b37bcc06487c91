"""Compares the arguments of a call with the identity in a checkpoint of any format.

Each option and fingerprint is equal, *changed*, or *undecided*. It is undecided if a difference
would not prove a change: a trace under other library versions, or a stream that is random.

The *legacy* identities of releases 0.1.0 and 0.2.0 have no traces, so only their options, data
and initial parameters are compared. They have the sections "exact" and "close", whose keys are
English phrases.
"""

import dataclasses
import hashlib
import logging
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import is_float, is_low_precision, upcast_to_float32
from jaxreg._storage import StoragePath, broadcast_from_first_host
from jaxreg.training._data import BatchStream, DataSource
from jaxreg.training._fingerprints import (
    Fingerprint,
    are_sketches_close,
    combine_sketches,
    compute_sketches,
    fingerprint_data,
)
from jaxreg.training._identity import PROGRAM_NAMES, Identity, RunSetup, compute_identity

_DISPLAY_NAMES = {
    "batch_size": "batch_size",
    "eval_every": "eval_every",
    "patterns": "optimizer's target, structure or steps",
    "unit": "epochs= or steps=",
}
# The values of the options that older checkpoints do not have.
_ADDED_OPTIONS = {"eval_every": None, "initialization": False}
_LEGACY_OPTION_NAMES = {"optimizer's target, structure or steps": "patterns"}
_LEGACY_NON_OPTIONS = {"optimizer's cycles", "data", "validation data"}
_LEGACY_TOLERANCE = 0.05  # For 16-bit floats.


def check_identity(
    stored: Identity, setup: RunSetup, directory: StoragePath, allow_changes: bool = False
) -> tuple[Identity, list[str]]:
    """Compare `setup` with the identity `stored` in `directory`.

    A change raises `ValueError` unless `allow_changes` is set. If nothing has changed, a
    warning lists what is undecided.

    Returns:
        The identity of `setup`, for the next checkpoints, and the names of the changes. With
        `allow_changes`, these include "undecided" if the optimizer could not be compared.
    """
    current = compute_identity(setup, stored.get("batch_shapes"))
    options = _ADDED_OPTIONS | read_options(stored)
    changed = [key for key, x in options.items() if x != current["options"].get(key, x)]
    if "fingerprints" in stored:
        mismatches = dict(_compare_fingerprints(stored, current, setup))
    else:
        mismatches = dict(_compare_legacy_arrays(stored, setup))
    changed += [name for name, is_undecided in mismatches.items() if not is_undecided]
    undecided = [name for name, is_undecided in mismatches.items() if is_undecided]
    # Each host reads its own part of a stream, and the checkpoint records the first host's.
    is_changed = broadcast_from_first_host(bool(changed))
    if is_changed and not allow_changes:
        hint = ", or pass allow_changes=True to continue from its weights with these settings"
        kind, hint = ("search", "") if setup.search_options else ("run", hint)
        raise ValueError(
            f"{directory} contains a different {kind}; it differs in: "
            f"{_format_names(changed)}. No file was changed. Use a new checkpoint_dir{hint}."
        )
    if undecided and not is_changed:
        logging.getLogger("jaxreg").warning(
            "Resuming from %s without a comparison of: %s. A trace can be compared only under "
            "the library versions that saved it, and a stream only if it is deterministic.",
            directory,
            _format_names(undecided),
        )
    if allow_changes and "optimizer" in undecided:
        # The caller may have changed a hyperparameter that the saved state would override.
        return current, [*changed, "undecided"]
    return current, changed if is_changed else []


def read_options(stored: Identity) -> dict[str, Any]:
    """Return the options of an identity of any format, under their current names."""
    if "options" in stored:
        return stored["options"]
    return {"unit": "epoch"} | {
        _LEGACY_OPTION_NAMES.get(name, name.replace(" ", "_")): value
        for name, value in stored["exact"].items()
        if name not in _LEGACY_NON_OPTIONS
    }


def _format_names(names: list[str]) -> str:
    return ", ".join(_DISPLAY_NAMES.get(name, name.replace("_", " ")) for name in names)


def _compare_fingerprints(
    stored: Identity, current: Identity, setup: RunSetup
) -> Iterator[tuple[str, bool]]:
    """Yield `(name, is_undecided)` for each fingerprint that differs by more than rounding."""
    has_new_versions = stored["versions"] != current["versions"]
    may_round_differently = has_new_versions or stored["machine"] != current["machine"]
    for name, old in stored["fingerprints"].items():
        new, source = current["fingerprints"][name], setup.sources.get(name)
        if old["digest"] == new["digest"] or (
            may_round_differently
            and old["structure"] == new["structure"]
            and are_sketches_close(old["sketches"], new["sketches"])
        ):
            continue
        yield name, has_new_versions if name in PROGRAM_NAMES else _is_random(source, new)


def _is_random(source: DataSource | None, fingerprint: Fingerprint) -> bool:
    """Return whether `source` is a stream that yields other batches when it is restarted."""
    if not isinstance(source, BatchStream) or source.is_one_shot:
        return False
    return fingerprint_data(dataclasses.replace(source))["digest"] != fingerprint["digest"]


def _compare_legacy_arrays(stored: Identity, setup: RunSetup) -> Iterator[tuple[str, bool]]:
    """Like `_compare_fingerprints`, for a legacy identity."""
    yield from [("optimizer", True), ("loss", True)]
    is_from_0_1_0 = "data" in stored["exact"]
    for name, source in setup.sources.items():
        old = stored["exact" if is_from_0_1_0 else "close"][name.replace("_", " ")]
        # Of streams, these releases recorded only lists.
        is_stored = not isinstance(source, BatchStream) or isinstance(source.source, list)
        if is_from_0_1_0:
            is_same = old == (_hash_legacy_data(source) if is_stored else "a stream")
        else:
            is_same = are_sketches_close(old, _sketch_legacy_data(source) if is_stored else [])
        if not (is_same and is_stored):
            yield name, is_same
    old, model = stored["close"]["initial parameters"], setup.initial_model
    if is_from_0_1_0:
        is_same = _are_magnitudes_close(old, jax.tree.leaves(model))
    else:
        is_same = are_sketches_close(old, compute_sketches(model, _LEGACY_TOLERANCE))
    if not is_same:
        yield "initial_parameters", False


def _sketch_legacy_data(source: DataSource | None) -> np.ndarray | list[float]:
    """Return the sketches that 0.2.0 stored for a table or a list of batches."""
    if not isinstance(source, BatchStream):
        return compute_sketches(source, _LEGACY_TOLERANCE)
    batches = source.iterate_epoch(0)
    return combine_sketches([compute_sketches(x, _LEGACY_TOLERANCE).sum(0) for x in batches])


def _hash_legacy_data(source: DataSource | None) -> str | None:
    """Return the digest that 0.1.0 stored for a table or a list of batches."""
    if source is None:
        return None
    tables = list(source.iterate_epoch(0)) if isinstance(source, BatchStream) else source
    digest = hashlib.sha256()
    for x in jax.tree.leaves(tables):
        digest.update(repr(x.shape).encode())
        if getattr(x, "is_fully_addressable", True):
            digest.update(np.ascontiguousarray(x, jnp.result_type(x)).view(np.uint8).data)
    return digest.hexdigest()


def _are_magnitudes_close(stored: list[float], leaves: list[jax.Array]) -> bool:
    """Compare with the L1 norms that 0.1.0 stored: of each float leaf, and of its positives."""
    arrays = [upcast_to_float32(x) for x in leaves if is_float(x)]
    sums = [float(jnp.abs(x).sum(where=mask)) for x in arrays for mask in (None, x.real > 0)]
    tolerance = _LEGACY_TOLERANCE if any(map(is_low_precision, leaves)) else 1e-3
    return len(sums) == len(stored) and np.allclose(stored, sums, tolerance, 0, equal_nan=True)
