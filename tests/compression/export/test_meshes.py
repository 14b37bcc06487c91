"""Compacting and saving models whose parameters or inputs are sharded."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding

from jaxreg import compact, load_compact
from tests.compression.export.networks import (
    assert_matches,
    draw_normal,
    make_mlp,
    make_sparse_params,
    save_and_load,
)
from tests.helpers import assert_close, make_cpu_mesh
from tests.marks import mark_slow

NET, X = make_mlp(jax.nn.relu), draw_normal(6, 3)
SPECS = {"W1": jax.P(None, "m"), "b1": jax.P("m"), "W2": jax.P("m"), "b2": jax.P()}


def make_mesh(axis_type):
    return make_cpu_mesh((2,), ("m",), (axis_type,))


def shard_params(mesh):
    return jax.device_put(
        make_sparse_params(), {k: NamedSharding(mesh, spec) for k, spec in SPECS.items()}
    )


def apply_with_constraint(p, x):
    return make_mlp(
        lambda h: jax.lax.with_sharding_constraint(jax.nn.relu(h), jax.P(None, "m"))
    )(p, x)


def apply_with_out_sharding(p, x):
    return jnp.dot(jax.nn.relu(x @ p["W1"] + p["b1"]), p["W2"], out_sharding=jax.P()) + p["b2"]


@pytest.mark.parametrize(
    ("apply_fn", "axis_type"),
    [
        mark_slow(NET, None),
        mark_slow(apply_with_constraint, AxisType.Auto),
        (apply_with_out_sharding, AxisType.Explicit),
    ],
)
def test_sharded_model_runs_on_mesh_and_loads_on_one_device(apply_fn, axis_type, tmp_path):
    mesh = make_mesh(axis_type or AxisType.Auto)
    with jax.set_mesh(mesh) if axis_type else contextlib.nullcontext():
        small = compact(apply_fn, shard_params(mesh), X[:1])
        assert small.params["W1"].shape == (3, 3)
        assert small.params["W1"].sharding.device_set == set(mesh.devices)
        assert_close(small.apply(small.params, X), NET(make_sparse_params(), X))
        small.save(tmp_path)
    loaded = load_compact(tmp_path)
    assert_matches(loaded, NET, make_sparse_params(), X)
    assert len(loaded.apply(loaded.params, X).devices()) == 1


@pytest.mark.parametrize("axis_type", [AxisType.Auto, mark_slow(AxisType.Explicit)])
def test_compact_sharded_batch(axis_type, tmp_path):
    with jax.set_mesh(make_mesh(axis_type)):
        x = jax.device_put(X, jax.P("m"))
        small = compact(NET, make_sparse_params(), x)
        for model in (small, save_and_load(small, tmp_path)):
            assert_close(model.apply(model.params, x), NET(make_sparse_params(), X))
            assert_close(model.apply(model.params, X[:3]), NET(make_sparse_params(), X[:3]))


@pytest.mark.parametrize("axis_type", [mark_slow(AxisType.Auto), AxisType.Explicit])
def test_model_saved_under_mesh_accepts_one_row_and_other_flag(axis_type, tmp_path):
    params = make_sparse_params()

    def apply_scaled(p, x, scale):
        y = NET(p, x) * scale
        if jax.sharding.get_abstract_mesh().are_all_axes_auto:
            return jax.lax.with_sharding_constraint(y, jax.P())
        return y

    with jax.set_mesh(make_mesh(axis_type)):
        compact(apply_scaled, params, jax.device_put(X, jax.P("m")), 2).save(tmp_path)
    assert_matches(load_compact(tmp_path), apply_scaled, params, X[:1], 3)


def scan_tanh(h):
    return jax.lax.scan(lambda carry, _: (jnp.tanh(carry), None), h, length=2)[0]


def branch_on_sum(h):
    return jax.lax.cond(h.sum() > 0, jnp.tanh, jnp.sin, h)


def compute_gradient(model):
    return jax.grad(lambda p: model.apply(p, X).sum())(model.params)


@pytest.mark.parametrize(
    ("activation", "spec", "offset"),
    [
        (jax.nn.relu, jax.P(None, "m"), 0),
        mark_slow(jax.nn.relu, jax.P(None, "m"), 1),  # The offset keeps all units.
        mark_slow(scan_tanh, jax.P(None, "m"), 0),
        (branch_on_sum, jax.P("m"), 0),
    ],
)
def test_save_resharded_activation_under_explicit_mesh(activation, spec, offset, tmp_path):
    params = jax.tree.map(lambda w: w + offset, make_sparse_params())
    unsharded = compact(make_mlp(activation), params, X)

    def apply_fn(p, x):
        hidden = activation(jax.reshard(x @ p["W1"] + p["b1"], spec))
        return jnp.dot(hidden, p["W2"], out_sharding=jax.P()) + p["b2"]

    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        rebuilt = save_and_load(compact(apply_fn, params, X), tmp_path, apply_fn)
        gradient = compute_gradient(rebuilt)
    assert_close(gradient, compute_gradient(unsharded), 2e-4, 2e-4)
    assert_matches(load_compact(tmp_path / "model"), make_mlp(activation), params, X)


@pytest.mark.slow
def test_save_shard_map_under_explicit_mesh_requires_mesh_argument(tmp_path):
    def compact_with(**options):
        sine = jax.shard_map(jnp.sin, out_specs=jax.P("m"), **options)
        return compact(
            lambda p, x: sine(jax.reshard(NET(p, x), jax.P("m"))), make_sparse_params(), X
        )

    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
        with pytest.raises(ValueError, match="Pass mesh= to shard_map"):
            compact_with().save(tmp_path, program=False)
        compact_with(mesh=mesh).save(tmp_path, program=False)


def test_shard_map_saves_without_program(tmp_path):
    mesh = make_mesh(AxisType.Auto)
    center_rows = jax.shard_map(
        lambda y: y - y.mean(0), mesh=mesh, in_specs=jax.P("m"), out_specs=jax.P("m")
    )

    def apply_fn(p, x):
        return center_rows(NET(p, x))

    small = compact(apply_fn, make_sparse_params(), X)
    with pytest.raises(ValueError, match="program=False"):
        small.save(tmp_path)
    small.save(tmp_path, program=False)
    assert_matches(load_compact(tmp_path, apply_fn), apply_fn, make_sparse_params(), X)


@pytest.mark.slow
def test_save_from_two_hosts(tmp_path):
    program = """
import sys, jax
_, address, process_id, directory = sys.argv
jax.distributed.initialize(address, 2, int(process_id), cluster_detection_method="deactivate")
from tests.compression.export.test_meshes import *
mesh = make_mesh(AxisType.Auto)
params = {
    k: jax.make_array_from_callback(w.shape, NamedSharding(mesh, SPECS[k]), w.__getitem__)
    for k, w in make_sparse_params().items()
}
compact(NET, params, X[:1]).save(directory)
"""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    options = {"cwd": Path(__file__).parents[3], "env": os.environ | {"JAX_PLATFORMS": "cpu"}}
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", program, address, process_id, tmp_path], **options
        )
        for process_id in "01"
    ]
    try:
        assert [host.wait(120) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    assert_matches(load_compact(tmp_path), NET, make_sparse_params(), X)
