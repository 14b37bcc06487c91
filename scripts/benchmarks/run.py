"""Time every feature beside its peers, on the device that JAX finds."""

import argparse
import concurrent.futures
import dataclasses
import fnmatch
import importlib
import importlib.metadata
import json
import multiprocessing
import os
import platform
import sys
from pathlib import Path

import jax

from jaxreg._core import format_table
from scripts.benchmarks.timing import Result, run_case

FEATURES = "penalties transforms solvers dropout augment training sparsity compaction".split()  # noqa: SIM905
LIBRARIES = "jax optax flax jaxopt scikit-learn skglm celer augmax dm-pix".split()  # noqa: SIM905


def collect_cases():
    return {
        f"{feature}/{name}": case
        for feature in FEATURES
        for name, case in importlib.import_module(f"scripts.benchmarks.{feature}").CASES.items()
    }


def run_in_subprocess(function, *args):
    """Call `function` in a new process, to isolate its memory, JAX options and crashes."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def describe_machine():
    installed = {
        x.name.replace("_", "-"): x.version for x in importlib.metadata.distributions()
    }
    return {
        "backend": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "cores": os.cpu_count(),
        "architecture": platform.machine(),
        "python": platform.python_version(),
    } | {name: installed.get(name, "missing") for name in LIBRARIES}


def format_results(results):
    def format_cell(value, scale, digits):
        return "-" if value is None else f"{scale * value:,.{digits}f}"

    rows = [
        (
            x.job if index == 0 or x.job != results[index - 1].job else "",
            x.implementation,
            format_cell(x.seconds, 1e3, 3),
            format_cell(x.relative, 1, 2),
            format_cell(x.compile_seconds, 1, 2),
            format_cell(x.peak_bytes, 1e-6, 1),
            x.note if x.status == "ok" else f"{x.status}: {x.note}",
        )
        for index, x in enumerate(results)
    ]
    return format_table(
        ("job", "implementation", "ms", "relative", "compile s", "peak MB", ""), rows
    )


def main():
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument(
        "cases", nargs="*", help="such as dropout, solvers/small or '*/tenfold'"
    )
    parser.add_argument("--json", type=Path, default=Path("out/benchmarks.json"))
    parser.add_argument("--list", action="store_true", help="list the cases and exit")
    options, cases = parser.parse_args(), collect_cases()

    selected = []
    for pattern in options.cases or ["*"]:
        if not (
            matches := fnmatch.filter(cases, pattern if "/" in pattern else f"{pattern}/*")
        ):
            parser.error(f"no case matches {pattern!r}; --list prints them")
        selected += [name for name in matches if name not in selected]
    if options.list:
        return print(*selected, sep="\n")

    # Query the device from a subprocess, since a TPU serves one process at a time.
    report = {"machine": run_in_subprocess(describe_machine)}
    print(", ".join(f"{name} {value}" for name, value in report["machine"].items()))
    rows = report["results"] = []
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for name in selected:
        try:
            results = run_in_subprocess(run_case, cases[name])
        except Exception as error:
            results = [Result("", "", "failed", note=repr(error))]
        print(f"\n{name}\n{format_results(results)}", flush=True)
        rows += [{"case": name} | dataclasses.asdict(result) for result in results]
        options.json.write_text(json.dumps(report, indent=1))
    print(f"\nWrote {options.json}")
    sys.exit(any(row["status"] == "failed" for row in rows))


if __name__ == "__main__":
    main()
