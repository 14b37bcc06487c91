"""`prune` on GPT-2, beside SparseGPT and greedy removal, on the same calibration rows.

    python -m scripts.prune_quality CALIBRATION_TEXT TEST_TEXT 0.7 0.5 2:4 units

The baselines are our implementations of the papers, for this architecture only. As published,
they prune the layers in order, each on the activations of the pruned layers before it.
"""

import argparse
import functools
import resource
import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy

import jaxreg
from examples import gpt2


def prune_sequentially(params, rows, solve):
    """Replace each layer's kernel and bias by `solve(name, kernel, bias, inputs)`."""
    pruned, batches = dict(params), np.split(rows, len(rows) // 8)

    def prune_and_apply(name, inputs):
        x = jnp.concatenate(inputs).reshape(-1, inputs[0].shape[-1])
        keys = f"{name}.weight", f"{name}.bias"
        new = solve(name, *(pruned[k] for k in keys), x)
        pruned.update(zip(keys, (jnp.asarray(x, jnp.float32) for x in new), strict=True))
        return [gpt2.apply_dense(pruned, name, x) for x in inputs]

    activations = [gpt2.embed_tokens(pruned, x) for x in batches]
    for h in gpt2.list_blocks(pruned):
        for norm, first, middle, last in [
            ("ln_1", "attn.c_attn", gpt2.apply_attention, "attn.c_proj"),
            ("ln_2", "mlp.c_fc", jax.nn.gelu, "mlp.c_proj"),
        ]:
            hidden = prune_and_apply(
                f"{h}.{first}",
                [gpt2.apply_layer_norm(pruned, f"{h}.{norm}", x) for x in activations],
            )
            added = prune_and_apply(f"{h}.{last}", list(map(jax.jit(middle), hidden)))
            activations = list(map(jnp.add, activations, added))
    return pruned


def add_damping(gram):
    gram = np.asarray(gram, float)
    return gram + 0.01 * gram.diagonal().mean() * np.eye(len(gram))


def solve_sparse_gpt(case, name, kernel, bias, x):
    """Frantar and Alistarh (2023), with a threshold per output in each block of 128 inputs."""
    w = np.array(kernel)
    factor = scipy.linalg.cholesky(np.linalg.inv(add_damping(x.T @ x))).astype(np.float32)
    group_size, sparsity = (4, 0.5) if case == "2:4" else (128, float(case))
    for start in range(0, len(w), 128):
        block, errors = slice(start, start + 128), np.zeros((128, w.shape[1]), np.float32)
        for i in range(start, start + 128):
            if i % group_size == 0:
                scores = (
                    w[i : i + group_size] / factor.diagonal()[i : i + group_size, None]
                ) ** 2
                count = round(sparsity * (i + group_size)) - round(sparsity * i)
                is_removed = scores.argsort(0).argsort(0) < count
            errors[i - start] = np.where(is_removed[i % group_size], w[i], 0) / factor[i, i]
            w[i : block.stop] -= factor[i, i : block.stop, None] * errors[i - start]
            w[i, is_removed[i % group_size]] = 0
        w[block.stop :] -= factor[block, block.stop :].T @ errors
    return w, bias


def remove_units_greedily(name, kernel, bias, x):
    """After OSSCAR (Meng et al., 2024): one unit at a time, with an exact refit."""
    if not name.endswith("mlp.c_proj"):
        return kernel, bias
    mean, w = np.asarray(x.mean(0), float), np.array(kernel, float)
    inverse, removed = np.linalg.inv(add_damping((x - mean).T @ (x - mean))), []
    diagonal, columns = inverse.diagonal().copy(), np.zeros((len(w) // 2, len(w)))
    for k in range(len(columns)):
        costs = np.einsum("ij,ij->i", w, w) / np.maximum(diagonal, 1e-300)
        costs[removed] = np.inf
        removed.append(unit := int(np.argmin(costs)))
        root = np.sqrt(diagonal[unit])
        columns[k] = (inverse[unit] - columns[:k, unit] @ columns[:k]) / root
        w = scipy.linalg.blas.dger(-1, w[unit] / root, columns[k], a=w.T, overwrite_a=True).T
        diagonal -= columns[k] ** 2
    w[removed] = 0
    return w, bias + mean @ (kernel - w)


def run_jaxreg(params, rows, case):
    options = {"2:4": {"structure": "2:4"}, "units": {"structure": "channels"}}.get(case, {})
    batches = np.split(rows, len(rows) // 4)
    return jaxreg.prune(
        gpt2.compute_logits, params, batches, 0.5 if options else float(case), **options
    )


def run_baseline(params, rows, case):
    solve = (
        remove_units_greedily if case == "units" else functools.partial(solve_sparse_gpt, case)
    )
    return prune_sequentially(params, rows, solve)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration_text")
    parser.add_argument("test_text")
    parser.add_argument("cases", nargs="+", help="a sparsity, 2:4, or units")
    parser.add_argument("--model", default=gpt2.DISTILGPT2)
    parser.add_argument("--rows", type=int, default=64, help="of 128 tokens, to calibrate on")
    parser.add_argument("--only", choices=["prune", "baseline"])
    arguments = parser.parse_args()
    params, rows = (
        gpt2.load_params(arguments.model),
        gpt2.load_token_rows(arguments.calibration_text, arguments.rows),
    )
    test = gpt2.load_token_rows(arguments.test_text, 32, 129)
    print(
        f"dense: perplexity {(dense := gpt2.compute_perplexity(params, test)):.1f}", flush=True
    )
    for case in arguments.cases:
        for name, method in {"prune": run_jaxreg, "baseline": run_baseline}.items():
            if arguments.only in (None, name):
                start = time.perf_counter()
                pruned = jax.block_until_ready(method(params, rows, case))
                seconds, score = (
                    time.perf_counter() - start,
                    gpt2.compute_perplexity(pruned, test),
                )
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
                print(
                    f"{case}, {name}: perplexity {score:.1f} (+{score - dense:.1f}), "
                    f"{seconds:.0f} s, peak so far {peak:.1f} GB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
