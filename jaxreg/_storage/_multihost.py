"""Copies arrays from devices to the host, and values between the hosts of a multi-host run.

These are collective operations: if one host calls a function, all hosts must call it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import is_key, multihost_utils


def broadcast_from_first_host[Value](value: Value) -> Value | np.ndarray:
    """Return the `value` of process 0. With several hosts, it is converted to an array."""
    if jax.process_count() == 1:
        return value
    return multihost_utils.broadcast_one_to_all(np.asarray(value))


def gather_to_numpy(x: jax.Array | np.ndarray) -> np.ndarray:
    """Return a NumPy copy of all shards of `x`. For a PRNG key, return its key data."""
    x = jax.random.key_data(x) if is_key(x) else x
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return multihost_utils.process_allgather(x, tiled=True)
    return np.array(x)


def copy_to_host(x: Any) -> jax.Array | np.ndarray:
    """Return an unsharded copy of `x`: a key array for a PRNG key, or else a NumPy array."""
    data = gather_to_numpy(x)
    return jax.random.wrap_key_data(jnp.asarray(data), dtype=x.dtype) if is_key(x) else data
