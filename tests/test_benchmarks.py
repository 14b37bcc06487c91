"""Tests the benchmark harness. No time is asserted."""

import importlib

import jax.numpy as jnp

from scripts.benchmarks import run
from scripts.benchmarks.timing import Call, Job, run_case


def test_missing_or_failing_peer_is_isolated():
    def generate_jobs():
        implementations = {
            "plain": lambda: Call(lambda x: x + 1, (jnp.ones(1000),)),
            "absent": lambda: importlib.import_module("no_such_peer"),
            "broken": lambda: 1 / 0,
        }
        yield Job("add", implementations, budget_seconds=0)
        importlib.import_module("no_such_framework")

    results = run_case(generate_jobs)
    assert [result.status for result in results] == ["ok", "missing", "failed", "missing"]
    assert results[0].peak_bytes == 8000
    assert "missing: No module named 'no_such_peer'" in run.format_results(results)


def test_each_feature_has_three_sizes():
    sizes = "small", "large", "tenfold"
    assert {f"{name}/{size}" for name in run.FEATURES for size in sizes} <= set(
        run.collect_cases()
    )
