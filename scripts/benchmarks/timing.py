"""Measures run time, compile time and peak memory of implementations, interleaved."""

import ctypes
import dataclasses
import mmap
import platform
import random
import statistics
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp


@dataclasses.dataclass
class Call:
    """One implementation of a job, called as `function(*args)`.

    Attributes:
        jit: Whether to wrap `function` in `jax.jit`.
        has_carry: Whether the result replaces the first argument, which `jit` then donates.
        first_seconds: The duration of the first call, if the caller has already made it.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    jit: bool = True
    has_carry: bool = False
    first_seconds: float | None = None
    note: str = ""

    def __call__(self):
        result = self.function(*self.args)
        if self.has_carry:
            self.args = (result, *self.args[1:])
        return result


@dataclasses.dataclass
class Job:
    """A set of implementations to compare. Times are relative to the first.

    Attributes:
        implementations: Factories of `Call`s, by name. Each imports its library when called.
        budget_seconds: The approximate total duration of the rounds, of which at least 3 run.
        pause_seconds: The delay before each sample, so that another library's threads go idle.
    """

    title: str
    implementations: Mapping[str, Callable[[], Call]]
    budget_seconds: float = 1.5
    pause_seconds: float = 0.0

    @classmethod
    def from_functions(cls, title, functions, *args, jit=True, **options):
        """Create a job whose `functions` all take `args`."""
        calls = {name: lambda f=f: Call(f, args, jit) for name, f in functions.items()}
        return cls(title, calls, **options)


@dataclasses.dataclass
class Result:
    job: str
    implementation: str
    status: Literal["ok", "missing", "unfinished", "failed"] = "ok"
    seconds: float | None = None
    relative: float | None = None
    compile_seconds: float | None = None
    peak_bytes: int | None = None
    note: str = ""


class NotConvergedError(Exception):
    """An implementation did not reach the required accuracy within its timeout."""


def run_case(case):
    """Run each job that `case()` yields, and return all results."""
    results = []
    try:
        for job in case():
            results += run_job(job)
    except (ModuleNotFoundError, FileNotFoundError) as error:
        results.append(Result("other jobs", "", "missing", note=str(error)))
    return results


def run_job(job):
    results, calls = {name: Result(job.title, name) for name in job.implementations}, {}
    for name, result in results.items():
        try:
            calls[name] = _prepare_call(job.implementations[name](), result)
        except ModuleNotFoundError as error:
            result.status, result.note = "missing", str(error)
        except NotConvergedError as error:
            result.status, result.note = "unfinished", str(error)
        except Exception as error:
            traceback.print_exc()
            result.status, result.note = "failed", repr(error)

    times = time_interleaved(calls, job.budget_seconds, job.pause_seconds)
    reference = times.get(next(iter(results)))
    for name, call in calls.items():
        result = results[name]
        result.seconds, result.relative = times[name], reference and times[name] / reference
        if not call.jit:
            result.compile_seconds = max(call.first_seconds - times[name], 0)
            result.peak_bytes = _sample_peak_bytes(call)
    return list(results.values())


def _prepare_call(call, result):
    """Compile or warm up `call`, and record the compile time and memory in `result`."""
    result.note = call.note
    if call.has_carry:
        call.args = (jax.tree.map(jnp.copy, call.args[0]), *call.args[1:])
    if call.first_seconds is None:
        jax.clear_caches()
        call.first_seconds = None if call.jit else time_call(call)
    if call.jit:
        start = time.perf_counter()
        jitted = jax.jit(call.function, donate_argnums=(0,) if call.has_carry else ())
        call.function = jitted.lower(*call.args).compile()
        result.compile_seconds = time.perf_counter() - start
        sizes = call.function.memory_analysis()
        allocated = (
            sizes.output_size_in_bytes - sizes.alias_size_in_bytes + sizes.temp_size_in_bytes
        )
        result.peak_bytes = _count_bytes(call.args) + allocated
    return call


def time_call(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def time_interleaved(calls, budget_seconds=1.5, pause_seconds=0.0):
    """Return the median seconds of each of `calls`, run in a shuffled order in each round."""
    repeats = {}
    for name, call in calls.items():
        elapsed = time_call(call)
        elapsed = elapsed if elapsed > 2 else time_call(call)
        repeats[name] = 1 if elapsed > 0.3 else max(3, round(0.02 / elapsed))

    samples = {name: [] for name in calls}
    deadline, round_count = time.perf_counter() + budget_seconds, 0
    while calls and (round_count < 3 or time.perf_counter() < deadline):
        round_count += 1
        for name, call in random.Random(round_count).sample(list(calls.items()), len(calls)):
            time.sleep(pause_seconds)
            # Drop the first call, which runs with another implementation's caches and heap.
            durations = [time_call(call) for _ in range(repeats[name])]
            samples[name].append(statistics.mean(durations[1:] or durations))
    return {name: statistics.median(times) for name, times in samples.items()}


def disable_malloc_trimming():
    """Keep freed pages mapped: page faults vary a memory-bound call between 1 and 5 ms."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, size in (
            (trim_threshold, 2**30),
            (top_pad, 2**26),
            (mmap_threshold, 2**25),
        ):
            ctypes.CDLL(None).mallopt(option, size)


def _count_bytes(tree):
    return sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(tree))


def _get_bytes_in_use():
    if device_stats := jax.devices()[0].memory_stats():
        return device_stats["bytes_in_use"]
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _sample_peak_bytes(call):
    """Return the size of the arguments plus the peak growth of memory during `call`."""
    if platform.libc_ver()[0] != "glibc":
        return None
    # Memory that is free but still resident would hide the growth.
    ctypes.CDLL(None).malloc_trim(0)
    samples, finished = [_get_bytes_in_use()], threading.Event()

    def sample_memory():
        while not finished.wait(2e-4):
            samples.append(_get_bytes_in_use())

    sampler = threading.Thread(target=sample_memory, daemon=True)
    sampler.start()
    result = jax.block_until_ready(call())
    samples.append(_get_bytes_in_use())
    finished.set()
    sampler.join()
    del result
    return _count_bytes(call.args) + max(samples) - samples[0]
