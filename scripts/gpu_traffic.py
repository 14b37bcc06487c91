"""Count the bytes that features move on an H100, by compiling for one. No GPU is needed.

Nothing runs, so these are counts and never times. It needs JAX's CUDA compiler, at JAX's own
version: `pip install --no-deps jax-cuda12-plugin jax-cuda12-pjrt nvidia-cuda-nvcc-cu12`.
"""

import importlib.util
import math
import os
import re

import jax
import jax.numpy as jnp
import optax
from jax.experimental import topologies

import jaxreg
from jaxreg import augment
from jaxreg._core import format_table
from scripts.benchmarks.models import TREES
from scripts.benchmarks.transforms import ADAM, OPTIMIZERS

DEVICE_SPECIFICATION = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3352 * 10**9,
}
KERNELS = "fusion", "custom-call", "copy", "sort"


def compile_for_h100(function, *args, **options):
    """Return the optimized HLO text of `function(*args)`."""
    specification = " ".join(f"{name}: {value}" for name, value in DEVICE_SPECIFICATION.items())
    target = (
        f"gpu_device_info {{ cuda_compute_capability {{ major: 9 }} {specification} }} "
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        "dnn_version_info { major: 9 minor: 7 } runtime_version { major: 12 minor: 8 }"
    )
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=target, topology="1x1x1"
    )
    sharding = jax.sharding.make_single_device_sharding(topology.devices[0])
    args = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args
    )
    return jax.jit(function, **options).lower(*args).compile().as_text()


def count_bytes(types):
    total = 0
    for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", types):
        bits = 8 if dtype == "pred" else int(re.sub(r"\D", "", dtype))
        total += bits // 8 * math.prod(int(n) for n in shape.split(",") if n)
    return total


def count_kernel_bytes(text):
    """Return the operand and result bytes of each kernel outside loops and branches."""
    sizes, moved = {}, []
    for line in text.partition("\nENTRY")[2].splitlines():
        if match := re.search(r"(%\S+) = (.+?) ([a-z-]+)\(([^)]*)\)", line):
            name, types, operation, operands = match.groups()
            sizes[name] = count_bytes(types)
            if operation in KERNELS:
                moved.append(sum(sizes[x] for x in [name, *re.findall(r"%[^,\s]+", operands)]))
    return moved


def compile_update(tx):
    def apply_update(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = [{"kernel": jax.ShapeDtypeStruct(x, jnp.float32)} for x in TREES["large"][1]]
    return compile_for_h100(
        apply_update, params, jax.eval_shape(tx.init, params), params, donate_argnums=(0, 1)
    )


def generate_rows():
    optimizers = OPTIMIZERS | {
        "proximal, GroupLasso": jaxreg.proximal(ADAM, jaxreg.GroupLasso(1e-4)),
        "sparsify": jaxreg.sparsify(ADAM, 0.9, 10_000),
        "sparsify, 2:4": jaxreg.sparsify(ADAM, 0.5, 10_000, structure="2:4"),
    }
    moved = {name: count_kernel_bytes(compile_update(tx)) for name, tx in optimizers.items()}
    for name, kernel_bytes in moved.items():
        yield name, kernel_bytes, sum(moved["optax.adamw"]), "AdamW"
    images = jax.ShapeDtypeStruct((32, 224, 224, 3), jnp.float32)
    steps = augment.Pipeline(augment.Flip(), augment.Rotate(15), augment.Zoom(0.85, 1.15))
    for name, function in {
        "flip, rotate and zoom": lambda key, x: steps(key, x),
        "dropout": lambda key, x: jaxreg.dropout(key, x, 0.1),
    }.items():
        kernel_bytes = count_kernel_bytes(compile_for_h100(function, jax.random.key(0), images))
        yield name, kernel_bytes, 2 * 4 * images.size, "one read and one write"


def main():
    (compiler,) = importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={compiler}"
    jax.config.update("jax_platforms", "cpu")
    table = [
        (
            name,
            str(len(kernel_bytes)),
            f"{sum(kernel_bytes) / 1e6:.1f}",
            f"{sum(kernel_bytes) / reference_bytes:.2f}",
            unit,
        )
        for name, kernel_bytes, reference_bytes, unit in generate_rows()
    ]
    print(format_table(("job", "kernels", "MB", "ratio", "to"), table))


if __name__ == "__main__":
    main()
