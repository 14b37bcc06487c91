"""Download distilgpt2 from Hugging Face, then prune, compact and save it, without training.

    python examples/prune_gpt2.py CALIBRATION_TEXT TEST_TEXT

It needs the extras `hub`, `checkpoint` and `progress`, and two text files.
"""

import sys
import tempfile
import timeit
from pathlib import Path

import gpt2
import jax
import numpy as np

import jaxreg

if len(sys.argv) != 3:
    sys.exit(__doc__)
params = gpt2.load_params()
batches = np.split(gpt2.load_token_rows(sys.argv[1], 64), 16)
test_rows = gpt2.load_token_rows(sys.argv[2], 32, 129)

# Remove half of the MLP units and attention heads. The embeddings are not pruned.
pruned = jaxreg.prune(
    gpt2.compute_logits, params, batches, 0.5, structure="units", per_layer=True, progress=True
)
print(jaxreg.pruning_error(gpt2.compute_logits, params, pruned, [test_rows[:4, :-1]]))

compact_model = jaxreg.compact(gpt2.compute_logits, pruned, test_rows[:1, :-1])
print(f"parameters: {compact_model.report.parameters}\nFLOPs: {compact_model.report.flops}")
Path("out").mkdir(exist_ok=True)
compact_model.save(directory := tempfile.mkdtemp(prefix="distilgpt2-", dir="out"))
loaded = jaxreg.load_compact(directory)
print(f"saved in {directory}")

for name, apply_fn, weights in [
    ("dense", jax.jit(gpt2.compute_logits), params),
    ("saved", loaded.apply, loaded.params),
]:

    def run_forward(apply_fn=apply_fn, weights=weights):
        return jax.block_until_ready(apply_fn(weights, test_rows[:2, :-1]))

    perplexity = gpt2.compute_perplexity(weights, test_rows, apply_fn)
    seconds = min(timeit.repeat(run_forward, number=1, repeat=5))
    print(f"{name}: perplexity {perplexity:.1f}, {seconds * 1e3:.0f} ms")
