"""Prune a pretrained sentence encoder, all-MiniLM-L6-v2 (Apache 2.0), to 70% zeros.

The sparse model is fine-tuned to match the dense model's embeddings, on the text of Python's
own documentation. Needs the `hub` extra, and downloads 90 MB from huggingface.co.
"""

import re
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jaxreg

MODEL_NAME, LAYER_COUNT, HEAD_COUNT = "sentence-transformers/all-MiniLM-L6-v2", 6, 12
TARGET_SPARSITY, STEPS, BATCH_SIZE, SEQUENCE_LENGTH, TEST_SIZE = 0.7, 150, 16, 16, 256

checkpoint = load_file(hf_hub_download(MODEL_NAME, "model.safetensors"))
params = {name: jnp.asarray(x) for name, x in checkpoint.items() if name.startswith("encoder")}
embeddings = {
    name: jnp.asarray(x) for name, x in checkpoint.items() if name.startswith("embeddings")
}

report_lines = str(jaxreg.explain(checkpoint, jaxreg.L1(1.0))).splitlines()
print("\n".join([*report_lines[:23], "...", report_lines[-1]]))


def embed_sentences(params, embeddings, tokens):
    """Run BERT's forward pass with mean pooling on `tokens`, which must have no padding."""
    p = params | embeddings

    def apply_dense(x, name):
        return x @ p[f"{name}.weight"].T + p[f"{name}.bias"]

    def apply_layer_norm(x, name):
        x = jax.nn.standardize(x, epsilon=1e-12)
        return x * p[f"{name}.LayerNorm.weight"] + p[f"{name}.LayerNorm.bias"]

    x = p["embeddings.word_embeddings.weight"][tokens]
    x += p["embeddings.token_type_embeddings.weight"][0]
    x += p["embeddings.position_embeddings.weight"][: tokens.shape[1]]
    x = apply_layer_norm(x, "embeddings")
    heads_shape = *tokens.shape, HEAD_COUNT, -1
    for layer in (f"encoder.layer.{i}" for i in range(LAYER_COUNT)):
        q, k, v = (
            apply_dense(x, f"{layer}.attention.self.{name}").reshape(heads_shape)
            for name in ("query", "key", "value")
        )
        hidden = jax.nn.dot_product_attention(q, k, v).reshape(x.shape)
        x += apply_dense(hidden, f"{layer}.attention.output.dense")
        x = apply_layer_norm(x, f"{layer}.attention.output")
        hidden = jax.nn.gelu(apply_dense(x, f"{layer}.intermediate.dense"), approximate=False)
        x += apply_dense(hidden, f"{layer}.output.dense")
        x = apply_layer_norm(x, f"{layer}.output")
    return x.mean(1)


tokenizer = Tokenizer.from_file(hf_hub_download(MODEL_NAME, "tokenizer.json")).compile()
sentences = sorted(set(re.split(r"(?<=[.:])\s+", " ".join(" ".join(topics.values()).split()))))
encoded = (np.trim_zeros(tokenizer.encode(text).ids) for text in sentences)
# Truncate long sentences to SEQUENCE_LENGTH, keeping the final [SEP] token.
rows = np.unique(
    [[*ids[: SEQUENCE_LENGTH - 1], ids[-1]] for ids in encoded if len(ids) >= SEQUENCE_LENGTH],
    axis=0,
)
rng = np.random.default_rng(0)
test_rows, train_rows = np.split(rng.permutation(rows), [TEST_SIZE])


@jax.jit
def compute_similarity(student, teacher, embeddings, tokens):
    return optax.cosine_similarity(
        embed_sentences(student, embeddings, tokens),
        embed_sentences(teacher, embeddings, tokens),
    ).mean()


def fine_tune(tx, student):
    @jax.jit(donate_argnums=(0, 1))
    def train_step(student, opt_state, teacher, embeddings, tokens):
        grads = jax.grad(lambda p: -compute_similarity(p, teacher, embeddings, tokens))(student)
        updates, opt_state = tx.update(grads, opt_state, student)
        return optax.apply_updates(student, updates), opt_state

    student, opt_state = jax.tree.map(jnp.copy, student), tx.init(student)
    for indices in np.random.default_rng(1).integers(len(train_rows), size=(STEPS, BATCH_SIZE)):
        student, opt_state = train_step(
            student, opt_state, params, embeddings, train_rows[indices]
        )
    return student


def print_report(name, student):
    sparsity = jaxreg.sparsity_report(student).fraction
    similarity = compute_similarity(student, params, embeddings, test_rows)
    summary = f"{sparsity:.1%} zeros, cosine to the dense embeddings {similarity:.3f}"
    print(f"{name:28} {summary}", flush=True)


is_weight = jaxreg.mask(params)
threshold = np.quantile(
    np.concatenate([abs(checkpoint[name]).ravel() for name in params if is_weight[name]]),
    TARGET_SPARSITY,
)
pruned_params = {
    name: jnp.where(abs(w) > threshold, w, 0) if is_weight[name] else w
    for name, w in params.items()
}
adam = optax.adam(optax.cosine_decay_schedule(3e-4, STEPS))

print_report("one-shot magnitude pruning", pruned_params)
print_report("the same, then fine-tuned", fine_tune(jaxreg.keep_zeros(adam), pruned_params))
print_report("sparsify", fine_tune(jaxreg.sparsify(adam, TARGET_SPARSITY, STEPS), params))
