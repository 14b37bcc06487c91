import gc
import os

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Splitting a small program for parallel code generation costs more CPU time than it saves.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
jax.config.update("jax_num_cpu_devices", 4)
# For the tests' own products. JAX_DEFAULT_MATMUL_PRECISION=default tries a GPU's TF32.
if jax.config.jax_default_matmul_precision is None:
    jax.config.update("jax_default_matmul_precision", "highest")


# These depend on how optimized code rounds, or run for longer than they compile.
OPTIMIZED = (
    "test_calibration",
    "test_dropout",
    "test_penalty_transforms",
    "test_pages",
    "test_proximal",
    "test_sparsify",
)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("slow")])
        items[:] = [x for x in items if not x.get_closest_marker("slow")]


@pytest.fixture(autouse=True, scope="session")
def share_compilations(tmp_path_factory):
    """Compile each distinct program once in a worker. The cache starts empty in every run."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Importing the tests may have compiled something, which initializes the cache as disabled.
    compilation_cache.reset_cache()
    # The imported libraries hold millions of objects, which each full collection would visit.
    gc.freeze()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def strict():
    """Implicit dtype and rank promotion raise."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture(autouse=True, scope="module")
def configure_optimizations(request):
    """Most of a test's time is compilation, and much of that is LLVM's optimizer."""
    is_unoptimized = request.path.stem not in OPTIMIZED
    jax.config.update("jax_disable_most_optimizations", is_unoptimized)
    # A test's child processes must round as it does.
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_unoptimized)
    yield
    jax.clear_caches()
