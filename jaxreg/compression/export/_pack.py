"""`pack` and `unpack`: lossless storage of sparse weights.

A *packed leaf* is a dict with a bitmap of the non-zero entries under `nonzero_<shape>`, a
vector `values` of one zero and then those entries, and optionally a bitmap `negative_zeros`.

Format 2 adds a 32-bit checksum per leaf, which is equal in NumPy and in a compiled program. It
is the sum of a hash of each *word* (at most 32 bits of the data) and its index. The hash is a
bijection of the word, so any change to a single word changes the sum.

`docs/sparsity.md` has the specification.
"""

import functools
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import (
    PyTree,
    compute_flat_index,
    eval_context,
    flatten_with_paths,
    is_float,
    is_key,
    is_traced,
    raise_if,
)
from jaxreg._storage import gather_to_numpy
from jaxreg.noise import mix_bits

type Array = jax.Array | np.ndarray

_VERSION_KEY = re.compile(r"jaxreg_packed_v(\d+)")
_BITMAP_KEY = re.compile(r"nonzero_(\d+(?:x\d+)*)")
_FORMAT_1_KEY, _FORMAT_2_KEY = "jaxreg_packed_v1", "jaxreg_packed_v2"
_MAX_ENTRIES = 2**31 - 1
_RESTORE_HINT = "Restore the weights from a backup, or pack them again."
_CHUNK_LENGTH = 2**18


def pack(params: PyTree) -> dict[str, PyTree]:
    """Replace each sparse float or integer leaf with a bitmap and its non-zero values.

    A leaf that would not get smaller is kept unchanged. Every leaf gets a checksum, which
    `unpack` verifies. Call this outside `jit`.

    Args:
        params: The parameter tree.

    Returns:
        A dict for `unpack`. It is a pytree of arrays, which Orbax can save.

    Examples:
        >>> w = jnp.eye(64)
        >>> packed = pack({"w": w})
        >>> sum(x.nbytes for x in jax.tree.leaves(packed)), w.nbytes
        (792, 16384)
    """
    if any(map(is_traced, jax.tree.leaves(params))):
        raise TypeError(
            "pack needs concrete values, but params is traced. Call it outside jit."
        )
    tree = jax.tree.map(pack_leaf, params)
    return {
        _FORMAT_2_KEY: tree,
        "entries": np.array(_count_entries(params), np.int32),
        "checksums": _build_checksum_table(jax.tree.leaves(tree, is_leaf=_is_packed)),
    }


def pack_leaf(x: PyTree) -> PyTree:
    """Return the packed form of `x` if that is smaller or `x` is empty, and otherwise `x`."""
    if not isinstance(x, (jax.Array, np.ndarray)):
        return x
    x = _convert_byte_order(x)
    bitmap_key = "nonzero_" + "x".join(map(str, x.shape))
    if not x.size:  # Orbax cannot save an empty array.
        zeros = jnp.zeros if is_key(x) else np.zeros
        return {bitmap_key: np.zeros(1, np.uint8), "values": zeros(1, x.dtype)}
    is_packable = _has_nan(x.dtype) or jnp.issubdtype(x.dtype, jnp.integer)
    if not (is_packable and x.ndim and x.size <= _MAX_ENTRIES):
        return x
    flat = gather_to_numpy(x).ravel()
    bits = flat.view(f"u{flat.itemsize}")
    # A mask turns negative weights into −0.0. These get a bitmap if that is smaller.
    negative_zeros = (bits == 1 << 8 * flat.itemsize - 1) & (
        np.asarray(-0.0).astype(flat.dtype).view(bits.dtype) == bits
    )
    has_signs = 8 * flat.itemsize * np.count_nonzero(negative_zeros) > flat.size
    is_stored = (bits != 0) & ~(negative_zeros & has_signs)
    parts = {
        bitmap_key: np.packbits(is_stored, bitorder="little"),
        # Unmarked entries read the leading zero, which also keeps the array non-empty.
        "values": np.concatenate([np.zeros(1, bits.dtype), bits[is_stored]]).view(flat.dtype),
    }
    if has_signs:
        parts["negative_zeros"] = np.packbits(negative_zeros, bitorder="little")
    return parts if sum(part.nbytes for part in parts.values()) < flat.nbytes else x


def _has_nan(dtype: np.dtype) -> bool:
    """Return whether `dtype` is a real float that JAX supports and that can represent NaN."""
    return jnp.issubdtype(dtype, jnp.floating) and 8 <= jnp.finfo(dtype).bits <= 64


def _convert_byte_order(x: PyTree) -> PyTree:
    """Convert a NumPy array to the native byte order, which JAX requires."""
    is_swapped = isinstance(x, np.ndarray) and not x.dtype.isnative
    return x.astype(x.dtype.newbyteorder()) if is_swapped else x


def unpack(packed: dict[str, PyTree]) -> PyTree:
    """Restore the parameters from the result of `pack`. It also works under `jit`.

    Damaged input raises `ValueError`. Under `jit`, a damaged float leaf is returned as NaN,
    and any other damaged leaf raises at run time.

    Args:
        packed: The result of `pack`.

    Returns:
        The parameters that were packed, bit for bit.

    Examples:
        >>> w = jnp.eye(64)
        >>> bool(jnp.all(unpack(jaxreg.pack({"w": w}))["w"] == w))
        True
    """
    keys = packed if hasattr(packed, "keys") else ()
    versions = [key for key in keys if _VERSION_KEY.fullmatch(str(key))]
    if len(versions) != 1 or "entries" not in packed:
        raise ValueError("packed must be the result of jaxreg.pack, with version and entries.")
    (version,) = versions
    if version not in (_FORMAT_1_KEY, _FORMAT_2_KEY):
        raise ValueError(f"packed has the format {version}, which needs a newer jaxreg.")
    pairs, structure = jax.tree.flatten_with_path(packed[version], is_leaf=_is_packed)
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in pairs]
    stored = [x for _, x in pairs]
    leaves = [
        _unpack_leaf(name, x) if _is_packed(x) else x
        for name, x in zip(names, stored, strict=True)
    ]
    if not is_traced(expected := packed["entries"]) and _count_entries(leaves) != expected:
        raise ValueError(
            f"The packed weights are incomplete: expected {expected} entries, got "
            f"{_count_entries(leaves)}. {_RESTORE_HINT}"
        )
    if version == _FORMAT_2_KEY:
        checksums: PyTree = packed.get("checksums")
        checksums = checksums if is_traced(checksums) else np.asarray(checksums)
        _check_checksum_table(checksums, len(leaves))
        leaves = list(map(functools.partial(_verify_leaf, checksums), names, stored, leaves))
    return jax.tree.unflatten(structure, leaves)


def _verify_leaf(checksums: Array, name: str, stored: PyTree, leaf: PyTree) -> PyTree:
    """Return `leaf` if `checksums` lists the checksum of its `stored` form.

    The table is searched, not indexed: Orbax reorders leaves when it restores classes as dicts
    and integer keys as text.
    """
    is_invalid = (_compute_checksum(stored) != checksums[1:]).all()
    is_traced_float = is_traced(is_invalid) and is_float(leaf)
    if is_traced_float and _has_nan(jnp.finfo(jnp.result_type(leaf)).dtype):
        return jnp.where(is_invalid, jnp.nan, leaf)
    message = f"The packed leaf {name!r} is damaged: its checksum does not match."
    raise_if(is_invalid, lambda: ValueError(f"{message} {_RESTORE_HINT}"))
    return leaf


def _count_entries(params: PyTree) -> int:
    """Return the total size of the non-scalar arrays in `params`, modulo 2³¹."""
    return sum(math.prod(x.shape) for x in flatten_with_paths(params) if x.shape) % 2**31


def _is_packed(x: object) -> bool:
    return isinstance(x, dict) and any(_BITMAP_KEY.fullmatch(str(key)) for key in x)


def _unpack_leaf(name: str, parts: dict[str, PyTree]) -> Array:
    """Validate the packed leaf `parts` at the path `name`, and return its dense array."""

    def make_error(reason: str) -> ValueError:
        return ValueError(f"The packed leaf {name!r} is damaged: {reason}.")

    key, *extra_keys = (key for key in parts if key not in ("values", "negative_zeros"))
    values = _convert_byte_order(parts.get("values"))
    if extra_keys or values is None or np.ndim(values) != 1 or not len(values):
        raise make_error("it needs one bitmap and a vector of values")
    shape = tuple(map(int, key.removeprefix("nonzero_").split("x")))
    if not math.prod(shape):
        return values[:0].reshape(shape)
    bitmaps = parts[key], parts.get("negative_zeros")
    for bitmap in (b for b in bitmaps if b is not None):
        if bitmap.dtype != np.uint8 or bitmap.shape != ((math.prod(shape) + 7) // 8,):
            raise make_error(f"bitmap {bitmap.dtype}{bitmap.shape} does not fit shape {shape}")
    if not is_traced(bitmaps[0]):
        count = int(np.bitwise_count(np.asarray(bitmaps[0])).sum())
        if count != len(values) - 1:
            raise make_error(f"its bitmap marks {count} values, but it has {len(values) - 1}")
    # XLA cannot view the dtypes of fewer than 8 bits as bytes.
    if jnp.issubdtype(values.dtype, jnp.integer) and jnp.iinfo(values.dtype).bits < 8:
        return _expand_values(shape, values.astype(np.int8), *bitmaps).astype(values.dtype)
    if is_float(values) and jnp.finfo(values.dtype).bits < 8:  # Packed by 0.1.0.
        upcast = _expand_values(shape, np.asarray(values, np.float32), *bitmaps)
        return np.asarray(upcast).astype(values.dtype)
    # Without 64-bit mode JAX would downcast a 64-bit leaf, so return it as NumPy.
    if values.dtype != jnp.result_type(values):
        with jax.enable_x64(True), eval_context():
            return np.asarray(_expand_values(shape, values, *bitmaps))
    return _expand_values(shape, values, *bitmaps)


@functools.partial(jax.jit, static_argnums=0)
def _expand_values(
    shape: tuple[int, ...], values: Array, bitmap: Array, negative_zeros: Array | None
) -> jax.Array:
    """Return the array of `shape` that has `values[1:]` at the set bits of `bitmap`."""
    # Move integers, since arithmetic units may change a NaN's payload or flush a subnormal.
    unsigned = np.dtype(f"u{values.dtype.itemsize}")
    bits = jax.lax.bitcast_convert_type(values, unsigned)
    counts = jax.lax.population_count(bitmap).astype(jnp.int32)
    ends = jnp.cumsum(counts)
    # Counting by bytes keeps the running sum an eighth of the leaf's size.
    shifted = bitmap[:, None] >> jnp.arange(8, dtype=jnp.uint8)[None]
    index = ends[:, None] - jax.lax.population_count(shifted >> 1).astype(jnp.int32)
    flat = bits[jnp.where(shifted & 1, index, 0).ravel()]
    if negative_zeros is not None:
        signs = jnp.unpackbits(negative_zeros, bitorder="little").astype(unsigned)
        flat |= signs << (8 * unsigned.itemsize - 1)
    if is_float(values):  # Format 1 has no checksum, so this is its only check under jit.
        nan = np.asarray(np.nan).astype(values.dtype).view(unsigned)
        flat = jnp.where(ends[-1] == len(values) - 1, flat, nan)
    return jax.lax.bitcast_convert_type(flat[: math.prod(shape)].reshape(shape), values.dtype)


def _compute_checksum(leaf: PyTree) -> Array:
    """Return the checksum of an array, a number or a dict of arrays, and 0 for other types."""
    checksums = [_sum_hashes(x, salt) for salt, x in enumerate(_list_arrays(leaf), start=1)]
    xp = jnp if any(map(is_traced, checksums)) else np
    return xp.asarray(checksums, np.uint32).sum(dtype=np.uint32)


def _build_checksum_table(leaves: list[PyTree]) -> np.ndarray:
    """Return a row of checksums per leaf, after a first row with the checksum of those rows."""
    rows = np.array(list(map(_compute_checksum_pair, leaves)), np.uint32).reshape(-1, 2)
    return np.vstack([np.full(2, _compute_checksum(rows), np.uint32), rows])


def _check_checksum_table(table: Array, leaf_count: int) -> None:
    """Raise if `table` has the wrong shape or, unless it is traced, the wrong checksum."""
    if np.shape(table) != (leaf_count + 1, 2):
        raise ValueError(
            f"The packed weights are incomplete: {leaf_count} leaves need checksums of shape "
            f"({leaf_count + 1}, 2), got {np.shape(table)}. {_RESTORE_HINT}"
        )
    if not is_traced(table) and np.any(table[0] != _compute_checksum(table[1:])):
        raise ValueError(f"The checksums of the packed weights are damaged. {_RESTORE_HINT}")


def _compute_checksum_pair(leaf: PyTree) -> tuple[Array, Array]:
    """Return the checksum of `leaf`, and that of the 32-bit version that `jit` may receive."""
    arrays = _list_arrays(leaf)
    checksum = _compute_checksum(arrays)
    with jax.enable_x64(False), np.errstate(over="ignore", invalid="ignore"):
        downcast = [np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype)) for x in arrays]
    if all(x.dtype == y.dtype for x, y in zip(arrays, downcast, strict=True)):
        return checksum, checksum
    return checksum, _compute_checksum(downcast)


def _list_arrays(leaf: PyTree) -> list[Array]:
    """Return the numeric arrays of `leaf`, on the host unless they are traced."""
    arrays = []
    for x in jax.tree.leaves(leaf):
        if is_traced(x):
            arrays.append(jax.random.key_data(x) if is_key(x) else x)
        elif isinstance(x, jax.Array):
            with eval_context():
                arrays.append(gather_to_numpy(x))
        elif isinstance(x, (np.ndarray, np.generic, int, float, complex)):
            arrays.append(np.asarray(x))
    return [x for x in arrays if _is_jax_number(x.dtype)]


def _is_jax_number(dtype: np.dtype) -> bool:
    # A long double has padding bytes, whose content is undefined.
    return dtype == np.bool_ or (jnp.issubdtype(dtype, jnp.number) and dtype.char not in "gG")


def _sum_hashes(x: Array, salt: int) -> Array | np.uint32:
    """Sum the hashes of the words of `x`, modulo 2³². `salt` is its number within the leaf."""
    words = _convert_to_words(x)
    if is_traced(words):
        return _hash_words(words, compute_flat_index(words.shape), salt).sum(dtype=np.uint32)
    words, total = words.ravel(), 0
    # Hash in chunks, so that the temporary arrays stay small.
    for start in range(0, len(words), _CHUNK_LENGTH):
        chunk = words[start : start + _CHUNK_LENGTH]
        index = np.arange(start, start + len(chunk)).astype(np.uint32)
        total += int(_hash_words(chunk, index, salt).sum(dtype=np.uint32))
    return np.uint32(total % 2**32)


def _convert_to_words(x: Array) -> Array:
    """Return the bits of `x` as unsigned integers of at most 32 bits."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        x = (jnp if is_traced(x) else np).stack([x.real, x.imag], -1)
    elif x.dtype != np.bool_ and jax.dtypes.itemsize_bits(x.dtype) < 8:
        x = x.astype(np.float32)  # XLA cannot view these as bytes.
    if x.dtype.itemsize != 8:
        return x.view(f"u{x.dtype.itemsize}")
    return jax.lax.bitcast_convert_type(x, np.uint32) if is_traced(x) else x.ravel().view("u4")


def _hash_words(words: Any, index: Array, salt: int) -> Array:
    return mix_bits(words.astype(np.uint32) + index * np.uint32(0x9E3779B9) + np.uint32(salt))
