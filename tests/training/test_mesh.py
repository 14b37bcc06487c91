"""Compares runs on several devices and processes with the result on one device."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreg
from tests.helpers import assert_close, assert_identical, make_cpu_mesh
from tests.training.problem import DATA, START, run_fit, run_grid_search

both_axis_types = pytest.mark.parametrize(
    "axis_type", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.slow)]
)


@both_axis_types
def test_fit_with_sharded_data_and_parameters(axis_type, tmp_path):
    mesh = make_cpu_mesh((2, 2), ("model", "data"), (axis_type,) * 2)
    params = START | {"w": jax.device_put(START["w"], NamedSharding(mesh, P("model")))}
    options = {"early_stopping": jaxreg.EarlyStopping(3), "batch_size": 15}
    expected, result = run_fit(**options), run_fit(params=params, mesh=mesh, **options)
    assert_close(
        (result.params, result.history), (expected.params, expected.history), atol=1e-5
    )
    assert (
        result.params["w"].sharding
        == result.opt_state.dual["w"].sharding
        == params["w"].sharding
    )
    for epochs in (2, 12):
        resumed = run_fit(
            params=params, mesh=mesh, epochs=epochs, checkpoint_dir=tmp_path, **options
        )
    assert_identical(resumed.params, result.params)


def test_stream_with_uneven_batches():
    batches = [tuple(a[rows] for a in DATA) for rows in np.split(np.arange(61), [32, 59])]
    result = run_fit(data=batches, epochs=3, mesh=make_cpu_mesh((4,), ("data",)))
    assert_close(result.history, run_fit(data=batches, epochs=3).history)


@both_axis_types
def test_tune_distributes_runs_over_devices(axis_type):
    options = {"strengths": np.geomspace(0.01, 1, 6), "validation": None, "folds": 3}
    options["early_stopping"] = jaxreg.EarlyStopping(2)
    expected = run_grid_search(**options)
    result = run_grid_search(mesh=make_cpu_mesh((4,), ("runs",), (axis_type,)), **options)
    assert_close((result.fold_losses, result.params), (expected.fold_losses, expected.params))


@pytest.mark.slow
def test_multi_host_example_in_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = [sys.executable, Path(__file__).parents[2] / "examples/multi_host.py"]
    shared_args = ["--coordinator", address, "--processes", "2", "--checkpoint-dir", tmp_path]
    commands = [[*script, *shared_args, "--process-id", str(i)] for i in range(2)] + [script]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    children = [subprocess.Popen(c, stdout=subprocess.PIPE, env=environment) for c in commands]
    try:
        outputs = [child.communicate(timeout=300)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    first, second, single_host = (
        json.loads(re.search(rb"\{.*\}", text)[0]) for text in outputs
    )
    assert (first.pop("devices"), second.pop("devices"), single_host.pop("devices")) == (
        2,
        2,
        1,
    )
    assert first == second
    assert_close(first, single_host, 1e-3)
