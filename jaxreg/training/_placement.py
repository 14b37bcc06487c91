"""Places the arrays of a run on the default device, or shards them over a mesh."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreg._core import PyTree, get_default_float_dtype, is_key
from jaxreg.training._batches import Array, ExampleTable, RowSelection, TrainingBatch
from jaxreg.training._data import BatchStream, DataSource


class Placement:
    """Puts all arrays on the default device if `mesh` is None, and otherwise on the mesh.

    Rows are sharded over the mesh axis "data", or else over the first axis. Parameters keep
    their partitioning, or else are replicated.

    Attributes:
        mesh: The user's mesh with Auto axes, under which the compiler can move rows between
            devices to shuffle them.
        batch_sharding: The sharding of a batch, or None without a mesh.
    """

    def __init__(self, mesh: Mesh | None) -> None:
        self._user_mesh = self.mesh = mesh
        self.batch_sharding: NamedSharding | None = None
        if mesh is None:
            return
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, got {mesh!r}.")
        self.mesh = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
        self._data_axis = "data" if "data" in mesh.axis_names else mesh.axis_names[0]
        self.batch_sharding = NamedSharding(self.mesh, P(self._data_axis))

    def activate_mesh(self) -> contextlib.AbstractContextManager[object]:
        """Return the context in which the run is traced and executed."""
        return contextlib.nullcontext() if self.mesh is None else jax.set_mesh(self.mesh)

    def put_tree(self, tree: PyTree) -> PyTree:
        """Move the leaves of `tree` to the devices of the run. A stream is unchanged."""
        return jax.tree.map(
            lambda x: x if isinstance(x, BatchStream) else _move_to_mesh(x, self.mesh), tree
        )

    def export_tree(self, tree: PyTree) -> PyTree:
        """Move results to the mesh that the user passed, with its axis types."""
        mesh = self._user_mesh
        return tree if mesh is None else jax.tree.map(lambda x: _move_to_mesh(x, mesh), tree)

    def put_source(self, source: DataSource) -> RowSelection | BatchStream:
        """Move a table to the devices, with all its rows selected. A stream is unchanged."""
        if isinstance(source, BatchStream):
            return source
        if (sharding := self.batch_sharding) is None:
            return RowSelection(self.put_tree(source))
        padded = _pad_table(source, sharding.mesh.shape[self._data_axis])
        indices = None if padded is source else np.arange(source.num_rows, dtype=np.int32)
        sharded = jax.tree.map(lambda x: _put_array(x, sharding), padded)
        return RowSelection(sharded, self.put_tree(indices))

    def _count_local_shards(self) -> int:
        return 1 if self.mesh is None else self.mesh.local_mesh.shape[self._data_axis]

    def check_divisible(self, table: ExampleTable) -> ExampleTable:
        """Return `table`, or raise if `put_batch` would pad it."""
        if table.num_rows % (shard_count := self._count_local_shards()):
            raise ValueError(
                f"A batch of {table.num_rows} rows must be padded to be divided among "
                f"{shard_count} devices, and a scalar from loss_fn would include the padding. "
                "Return one value per example, or drop the short batch."
            )
        return table

    def put_batch(self, table: ExampleTable) -> TrainingBatch:
        """Convert each host's `table`, one batch of a stream, to the input of a step."""
        if self.mesh is None or self.batch_sharding is None:
            return _pad_batch(table, 1)
        local = _pad_batch(table, self._count_local_shards())
        # Pass the size as one flag per row, so that it can be summed over the hosts.
        local = local._replace(size=np.arange(len(local.weights)) < local.size)
        batch = jax.make_array_from_process_local_data(self.batch_sharding, local)
        return batch._replace(size=batch.size.sum(dtype=float))


def _move_to_mesh(x: Array, mesh: Mesh | None) -> jax.Array:
    """Put `x` on `mesh` with its current partition spec, or replicated if it has none."""
    if mesh is None:
        # device_put has overhead even for an array that is already on the device.
        return x if isinstance(x, jax.Array) else jax.device_put(x)
    sharding = getattr(x, "sharding", None)
    spec = sharding.spec if isinstance(sharding, NamedSharding) else P()
    return _put_array(x, NamedSharding(mesh, spec))


def _put_array(x: Array, sharding: NamedSharding) -> jax.Array:
    """Like `jax.device_put`, but also for typed keys and NumPy float64 on several hosts."""
    if not isinstance(x, jax.Array):
        host = np.asarray(x, jnp.result_type(x))
        return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])
    if is_key(x):
        data = jax.device_put(jax.random.key_data(x), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return jax.device_put(x, sharding)


def _pad_table(table: ExampleTable, multiple: int) -> ExampleTable:
    """Repeat the first rows of `table` at its end, up to a length divisible by `multiple`."""
    if table.num_rows % multiple == 0:
        return table
    indices = np.arange(table.num_rows + -table.num_rows % multiple) % table.num_rows
    return jax.tree.map(lambda x: np.asarray(x)[indices], table)


def _pad_batch(table: ExampleTable, multiple: int) -> TrainingBatch:
    """Pad `table` as `_pad_table` does, and give the padding weight 0."""
    padded = _pad_table(table, multiple)
    weights = np.ones(padded.num_rows) if padded.weights is None else padded.weights
    weights = weights.astype(get_default_float_dtype())
    is_valid = np.arange(padded.num_rows) < table.num_rows
    return TrainingBatch.from_mask(padded.arrays, weights, is_valid)
