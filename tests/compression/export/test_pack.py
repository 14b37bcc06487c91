"""`pack`, `unpack` and `sparsity_report`."""

import shutil
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

from jaxreg import pack, sparsity_report, unpack
from tests.helpers import assert_identical, make_cpu_mesh
from tests.stored import packed_weights, programs

RNG = np.random.default_rng(0)
DENSE = RNG.normal(size=(201, 99)).astype(np.float32)
SPARSE = np.where(RNG.random(DENSE.shape) < 0.05, DENSE, 0)


def count_bytes(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))


@pytest.mark.parametrize(
    "dtype", [np.float64, np.float32, np.float16, jnp.bfloat16, jnp.float8_e4m3fn]
)
def test_round_trip_preserves_bit_patterns(dtype):
    w = (DENSE * (SPARSE != 0)).astype(dtype)
    bits = w.view(f"u{w.itemsize}")
    # NaNs with payloads, and subnormals.
    bits[0, :4] = [np.iinfo(bits.dtype).max, np.iinfo(bits.dtype).max >> 1, 1, 2]
    packed = pack({"w": w})
    assert count_bytes(packed) < w.nbytes / 3
    assert_identical(unpack(packed), {"w": w})
    with jax.enable_x64(True):
        assert_identical(jax.jit(unpack)(packed), {"w": w})


@pytest.mark.parametrize("dtype", [jnp.float4_e2m1fn, ">f4", ">f8", ">i4", np.longdouble])
def test_round_trip_preserves_unusual_dtypes(dtype):
    for w in (SPARSE.astype(dtype), DENSE.astype(dtype)):
        assert np.array_equal(unpack(pack(w)), w)


@pytest.mark.parametrize("dtype", [jnp.float4_e2m1fn, ">f4"])
def test_unpack_unusual_dtypes_of_release_0_1_0(dtype):
    packed_leaf = {"nonzero_4": np.uint8([0b1010]), "values": np.array([0, 3, -1.5], dtype)}
    w = unpack({"jaxreg_packed_v1": packed_leaf, "entries": np.int32(4)})
    assert w.dtype.name == np.dtype(dtype).name and w.tolist() == [0, 3, 0, -1.5]


def test_pack_shrinks_sparse_leaves_and_keeps_dense_ones():
    assert SPARSE.nbytes / count_bytes(pack(SPARSE)) > 11
    params = {"dense": DENSE, "count": np.zeros(99, int), "scalar": 0.0, "none": None}
    assert pack(params)["jaxreg_packed_v2"]["dense"] is DENSE
    assert_identical(unpack(pack(params)), params)


def test_unpack_documented_format():
    packed_leaf = {
        "nonzero_2x5": np.array([0b10, 0b10], np.uint8),
        "values": np.float32([0, 7, 9]),
    }
    params = unpack({"jaxreg_packed_v1": {"w": packed_leaf}, "entries": np.int32(10)})
    assert params["w"].tolist() == [[0, 7, 0, 0, 0], [0, 0, 0, 0, 9]]


def test_orbax_restores_without_template(tmp_path):
    params = {
        "a": {"kernel": SPARSE, "bias": DENSE[0]},
        "zeros": jnp.zeros((9, 9), jnp.bfloat16),
    }
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "weights", pack(params))
        checkpointer.wait_until_finished()
        assert_identical(unpack(checkpointer.restore(tmp_path / "weights")), params)


def test_round_trip_nnx_and_equinox_modules():
    state = nnx.state(nnx.Dict(kernel=nnx.Param(jnp.asarray(SPARSE))))
    assert_identical(unpack(pack(state)), state)
    model = eqx.nn.MLP(99, 201, 1, 0, key=jax.random.key(0))
    model = eqx.tree_at(lambda m: m.layers[0].weight, model, jnp.asarray(SPARSE))
    assert eqx.tree_equal(unpack(pack(model)), model)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda p, w: w.update(values=w["values"][:-1]), "'w' is damaged: its bitmap marks"),
        (lambda p, w: w.update(nonzero_201x99=w["nonzero_201x99"][:-1]), "does not fit shape"),
        (lambda p, w: w.pop("values"), "needs one bitmap"),
        (lambda p, w: w.pop("nonzero_201x99"), "incomplete"),
        (lambda p, w: p["jaxreg_packed_v2"].pop("b"), "incomplete"),
        (lambda p, w: p.update(jaxreg_packed_v3=p.pop("jaxreg_packed_v2")), "newer jaxreg"),
        (lambda p, w: p.pop("checksums"), "incomplete"),
        (lambda p, w: p.update(checksums=p["checksums"] ^ np.eye(3, 2, -1, "u4")), "checksums"),
        (lambda p, w: w.update(values=np.roll(w["values"], 1)), "'w' is damaged: its checksum"),
        (lambda p, w: p.pop("entries"), "result of jaxreg.pack"),
    ],
)
def test_damaged_input_raises(corrupt, message):
    packed = pack({"w": SPARSE, "b": DENSE[0]})
    corrupt(packed, packed["jaxreg_packed_v2"]["w"])
    with pytest.raises(ValueError, match=message):
        unpack(packed)


def test_damaged_input_is_nan_under_jit():
    packed = pack(SPARSE)
    packed["jaxreg_packed_v2"]["values"] = packed["jaxreg_packed_v2"]["values"][:-1]
    assert jnp.isnan(jax.jit(unpack)(packed)).all()
    format_1 = {"jaxreg_packed_v1": packed["jaxreg_packed_v2"], "entries": packed["entries"]}
    assert jnp.isnan(jax.jit(unpack)(format_1)).all()


def test_report_counts_zeros_units_and_bytes():
    kernel = SPARSE * (np.arange(99) >= 3).astype(np.float32)
    params = {"kernel": kernel, "bias": np.zeros(99), "table": DENSE}
    report = sparsity_report(params)
    first, second = report.rows
    assert report.fraction == np.mean(kernel == 0) / 2
    assert (first.dead_units, first.units, second.units) == (np.sum(~kernel.any(0)), 99, None)
    assert report.total.packed_bytes == count_bytes(pack([kernel, DENSE])["jaxreg_packed_v2"])
    assert str(report).splitlines()[-1].startswith("total")


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.int64, jnp.int4])
def test_integer_kernels_are_reported_and_packed(dtype):
    kernel = np.where(np.arange(64 * 32) % 4, 0, RNG.integers(1, 8, 64 * 32)).astype(dtype)
    kernel[0], kernel[4] = jnp.iinfo(dtype).max, jnp.iinfo(dtype).min or 1
    params = {"kernel": kernel.reshape(64, 32), "scale": DENSE[0, :32], "bias": DENSE[1, :32]}
    report, packed = sparsity_report(params), pack(params)
    assert [row.path for row in report.rows] == ["kernel"]
    assert (report.fraction, report.total.dead_units) == (0.75, 24)
    expected_bytes = kernel.nbytes // 4 + kernel.itemsize + kernel.size // 8
    assert (
        report.total.packed_bytes
        == count_bytes(packed["jaxreg_packed_v2"]["kernel"])
        == expected_bytes
    )
    assert_identical(unpack(packed), params)
    assert_identical(jax.jit(unpack)(packed), jax.device_put(params))


def test_report_selects_integer_weights_but_not_indices():
    params = {
        "a": {"weight": np.eye(4, dtype=np.int8)},
        "b": {"weight": np.eye(4, dtype=np.float32)},
        "position_ids": np.arange(9).reshape(3, 3),
    }

    def get_paths(where):
        return [row.path for row in sparsity_report(params, where).rows]

    assert get_paths(None) == ["a/weight", "b/weight"]
    assert get_paths(lambda path, x: x.dtype == np.int8) == get_paths("a/*") == ["a/weight"]
    assert get_paths("position_ids") == ["position_ids"]
    with pytest.raises(ValueError, match="typo"):
        get_paths(["a/*", "typo"])


def save_and_restore(packed, directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory, packed)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory)


def test_checksums_survive_orbax_and_jit(tmp_path):
    """Orbax and `jit` both reorder leaves or change their types."""
    params = {
        "layers": {index: DENSE[index] for index in (2, 10)},
        "numbers": [0.1, 3, True, np.float32(0.1), np.int8(3), np.array(0.1)],
        "wide": [DENSE[0] / np.float64(3), SPARSE / np.float64(3), np.arange(1, 4)],
        "other": [DENSE[0] > 0, DENSE[0] * np.complex64(1j), DENSE[0].astype(jnp.bfloat16)],
        "empty": [np.zeros((0, 3), np.float32), jnp.zeros(0, bool)],
    }
    packed = pack(params | {"key": jax.random.key(1)})
    restored = save_and_restore(packed, tmp_path / "weights")
    for result in (
        unpack(restored),
        jax.jit(unpack)(restored),
        jax.jit(lambda: unpack(packed))(),
    ):
        assert jax.random.key_data(result.pop("key")).tolist() == [0, 1]
        result["layers"] = {int(index): x for index, x in result["layers"].items()}
        for actual, expected in zip(*map(jax.tree.leaves, (result, params)), strict=True):
            np.testing.assert_allclose(
                np.asarray(actual, complex), np.asarray(expected, complex)
            )
    assert_identical(unpack(restored)["empty"], params["empty"])
    assert unpack(save_and_restore(pack({"a": None}), tmp_path / "empty")) == {"a": None}


def test_sharded_leaf_is_verified_under_jit():
    packed = pack(DENSE[:8])
    sharding = jax.NamedSharding(make_cpu_mesh((4,), ("rows",)), jax.P("rows"))
    packed["jaxreg_packed_v2"] = jax.device_put(packed["jaxreg_packed_v2"], sharding)
    assert_identical(jax.jit(unpack)(packed), DENSE[:8])


def test_flipped_bit_on_disk_never_loads_wrong_weights(tmp_path):
    params = {"w": SPARSE, "b": DENSE[:9]}
    save_and_restore(pack(params), tmp_path / "weights")
    file = max(tmp_path.rglob("ocdbt.*/d/*"), key=lambda path: path.stat().st_size)
    original, rng, errors = file.read_bytes(), np.random.default_rng(0), []
    for index in rng.integers(len(original), size=20):
        data = bytearray(original)
        data[index] ^= 1 << rng.integers(8)
        file.write_bytes(data)
        try:
            with ocp.StandardCheckpointer() as checkpointer:
                restored = unpack(checkpointer.restore(tmp_path / "weights"))
        except Exception as error:  # Orbax raises a plain Exception if decompression fails.
            errors.append(str(error))
        else:  # The file also has bytes that a restore does not read.
            assert_identical(restored, params)
    assert sum("its checksum does not match" in x for x in errors) >= 10


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8])
def test_flipped_bit_is_detected_with_and_without_jit(dtype):
    params = jax.tree.map(lambda x: (20 * x).astype(dtype), [SPARSE[:9], DENSE[0] + 3])
    packed, compiled = pack(params), jax.jit(unpack)
    sparse, dense = packed["jaxreg_packed_v2"]
    for index, array in ((0, sparse["values"]), (0, sparse["nonzero_9x99"]), (1, dense)):
        array.view(np.uint8)[5] ^= 1
        with pytest.raises(ValueError, match=f"'{index}' is damaged"):
            unpack(packed)
        if dtype is np.int8:
            with pytest.raises(jax.errors.JaxRuntimeError, match=f"'{index}' is damaged"):
                jax.block_until_ready(compiled(packed))
        else:
            result = jax.device_get(compiled(packed))
            assert np.isnan(result[index]).all()
            assert_identical(result[1 - index], params[1 - index])
        array.view(np.uint8)[5] ^= 1
    assert_identical(compiled(packed), params)


@pytest.mark.parametrize(
    ("archive", "create_params"),
    [
        ("0.2.0.zip", programs.make_sparse_params),
        ("packed-v2.zip", packed_weights.create_params),
    ],
)
def test_stored_weights_unpack(archive, create_params, tmp_path):
    shutil.unpack_archive(Path(programs.__file__).with_name(archive), tmp_path)
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(tmp_path / "packed")
    for function in (unpack, jax.jit(unpack)):
        assert_identical(function(restored), create_params())
