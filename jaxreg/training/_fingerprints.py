"""Fingerprints of arrays, data and jaxprs, for exact comparison and comparison up to rounding.

A *sketch* of an array is three floats: a tolerance, and two projections onto fixed random
directions. Arrays that differ only by rounding have projections within the tolerance.
Checkpoints store these values, so their computation must not change.
"""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jaxreg._core import ClosedJaxpr, PyTree, is_float, is_key, is_low_precision
from jaxreg._storage import gather_to_numpy
from jaxreg.noise import sample_uniform
from jaxreg.training._batches import Array, ExampleTable
from jaxreg.training._data import BatchStream
from jaxreg.training._jaxpr_digest import hash_jaxpr, hash_text

_SCALAR_TOLERANCE, _FLOAT32_TOLERANCE = 1e-6, 1e-4
# The limits on the part of a stream's first epoch that is read, unless the stream is a list.
_MAX_STREAM_BYTES, _MAX_STREAM_BATCHES = 2**26, 1000


class Fingerprint(TypedDict):
    """The stored summary of some arrays, or of a jaxpr and its constants.

    Attributes:
        digest: A hash of every bit.
        structure: A hash of everything except the values of floats.
        sketches: The sketch of each array, concatenated.
    """

    digest: str
    structure: str
    sketches: list[float]


def _fingerprint_arrays(tree: PyTree) -> Fingerprint:
    leaves = jax.tree.leaves(tree)
    return Fingerprint(
        digest=hash_text(*map(describe_exactly, leaves)),
        structure=hash_text(*map(_describe_without_floats, leaves)),
        sketches=compute_sketches(leaves).ravel().tolist(),
    )


def fingerprint_data(source: PyTree | BatchStream) -> Fingerprint:
    """Fingerprint a pytree of arrays, or a stream's first batches without consuming them."""
    if not isinstance(source, BatchStream):
        return _fingerprint_arrays(source)
    batches = list(map(_fingerprint_arrays, _read_first_batches(source)))
    return Fingerprint(
        digest=hash_text(*(x["digest"] for x in batches)),
        structure=hash_text(*(x["structure"] for x in batches)),
        sketches=combine_sketches([x["sketches"] for x in batches]),
    )


def _read_first_batches(stream: BatchStream) -> Iterator[ExampleTable]:
    # A one-shot iterator must not be read past what the run may need.
    max_batches = 1 if stream.is_one_shot else _MAX_STREAM_BATCHES
    byte_count, is_list = 0, isinstance(stream.source, list)
    for batch_count, table in enumerate(stream.read_ahead(), 1):
        yield table
        byte_count += sum(x.nbytes for x in jax.tree.leaves(table))
        if not is_list and (byte_count >= _MAX_STREAM_BYTES or batch_count >= max_batches):
            return


def fingerprint_jaxpr(jaxpr: ClosedJaxpr) -> Fingerprint:
    """Fingerprint what `jaxpr` computes, with a sketch of each distinct float constant."""
    floats: dict[str, Array] = {}

    def collect_constant(constant: Array) -> str:
        description = describe_exactly(constant)
        if is_float(constant):
            floats[description] = constant
        return description

    return Fingerprint(
        digest=hash_jaxpr(jaxpr, collect_constant),
        structure=hash_jaxpr(jaxpr, _describe_without_floats),
        sketches=np.ravel(list(map(_sketch_constant, floats.values()))).tolist(),
    )


def are_sketches_close(stored: npt.ArrayLike, current: npt.ArrayLike) -> bool:
    """Return whether all projections agree, each within the larger of its two tolerances."""
    old, new = (np.reshape(np.asarray(x, float), (-1, 3)) for x in (stored, current))
    if old.shape != new.shape:
        return False
    return not (abs(old[:, 1:] - new[:, 1:]) > np.maximum(old[:, :1], new[:, :1])).any()


def compute_sketches(tree: PyTree, low_precision_tolerance: float = 0.01) -> np.ndarray:
    """Return one sketch per row for the arrays of `tree`, except for PRNG keys."""
    sketches = [
        _sketch_array(x, low_precision_tolerance if is_low_precision(x) else _FLOAT32_TOLERANCE)
        for x in jax.tree.leaves(tree)
        if not is_key(x)
    ]
    return np.array(sketches, float).reshape(-1, 3)


def combine_sketches(batches: Sequence[npt.ArrayLike]) -> list[float]:
    """Reduce the sketches of `batches` to one per leaf, which depends on the batches' order."""
    by_batch = np.transpose(list(itertools.zip_longest(*map(np.ravel, batches), fillvalue=0)))
    weighted = np.linspace(1, 2, len(batches))[:, None] * by_batch
    combined = weighted.sum(0)
    combined[::3] = np.linalg.norm(weighted[:, ::3], axis=0)  # Tolerances add in quadrature.
    return combined.tolist()


@jax.jit
def _sketch_array(x: jax.Array, relative_tolerance: float) -> jax.Array:
    """Return the sketch of `x`, whose tolerance is `relative_tolerance` times its L2 norm."""
    x = x.real + 2 * x.imag if jnp.iscomplexobj(x) else x
    x = jnp.nan_to_num(x.astype(jnp.float32), nan=0, posinf=0, neginf=0)
    largest = jnp.max(abs(x), initial=1e-30)
    tolerance = relative_tolerance * largest * jnp.sqrt(jnp.sum((x / largest) ** 2))
    draws = (
        2 * sample_uniform(jnp.array([seed, 1], jnp.uint32), x.shape) - 1 for seed in (1, 2)
    )
    # Every factor has a magnitude of 0.5 to 1.5, so no entry is ignored.
    projections = [jnp.sum(x * (draw + jnp.sign(draw) / 2)) for draw in draws]
    return jnp.stack([tolerance.astype(jnp.float32), *projections])


def _sketch_constant(x: Array) -> Sequence[float]:
    """Return the sketch of a jaxpr's constant. That of a scalar holds the value itself."""
    if np.ndim(x):
        return compute_sketches(x)[0]
    value = complex(np.nan_to_num(complex(x), posinf=1e300, neginf=-1e300))
    return [_SCALAR_TOLERANCE * abs(value), value.real, value.imag]


def describe_exactly(x: Array) -> str:
    """Return the dtype, the shape and a hash of the values of `x`."""
    if isinstance(x, jax.Array):
        x = gather_to_numpy(x)
    # Convert to the device's dtype, so that float64 data equals its float32 copy.
    array = np.asarray(x, jnp.result_type(x), order="C")
    digest = hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()
    return f"{array.dtype}{array.shape} {digest}"


def _describe_without_floats(x: Array) -> str:
    return f"{jnp.result_type(x)}{np.shape(x)}" if is_float(x) else describe_exactly(x)
