"""GPT-2 as a pure JAX function, with weights and a tokenizer from Hugging Face."""

import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

DISTILGPT2 = "distilbert/distilgpt2"


def load_params(name=DISTILGPT2):
    checkpoint = load_file(hf_hub_download(name, "model.safetensors"))
    # The arrays of rank 4 are causal masks.
    return {
        k.removeprefix("transformer."): jnp.asarray(x)
        for k, x in checkpoint.items()
        if x.ndim < 4
    }


def load_token_rows(path, count, length=128, name=DISTILGPT2):
    """Return `count` evenly spaced rows of `length` tokens from a text file, shuffled."""
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).compile()
    ids = np.asarray(tokenizer.encode(Path(path).read_text("utf-8")).ids, np.int32)
    starts = np.linspace(0, len(ids) - length, count, dtype=int)
    return np.random.default_rng(0).permutation(ids[starts[:, None] + np.arange(length)])


def apply_dense(params, name, x):
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]


def apply_layer_norm(params, name, x):
    scale, bias = params[f"{name}.weight"], params[f"{name}.bias"]
    return jax.nn.standardize(x, epsilon=1e-5) * scale + bias


def apply_attention(qkv):
    """Apply causal attention to concatenated queries, keys and values, with head size 64."""
    qkv = qkv.reshape(*qkv.shape[:2], 3, -1, 64)
    heads = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
    return heads.reshape(*qkv.shape[:2], -1)


def list_blocks(params):
    """Return the name prefix of each transformer block in `params`."""
    names = (f"h.{i}" for i in itertools.count())
    return list(itertools.takewhile(lambda block: f"{block}.ln_1.weight" in params, names))


def embed_tokens(params, tokens):
    return params["wte.weight"][tokens] + params["wpe.weight"][: tokens.shape[1]]


def compute_logits(params, tokens):
    x = embed_tokens(params, tokens)
    for block in list_blocks(params):
        hidden = apply_layer_norm(params, f"{block}.ln_1", x)
        hidden = apply_attention(apply_dense(params, f"{block}.attn.c_attn", hidden))
        x += apply_dense(params, f"{block}.attn.c_proj", hidden)
        hidden = apply_layer_norm(params, f"{block}.ln_2", x)
        hidden = jax.nn.gelu(apply_dense(params, f"{block}.mlp.c_fc", hidden))
        x += apply_dense(params, f"{block}.mlp.c_proj", hidden)
    return apply_layer_norm(params, "ln_f", x) @ params["wte.weight"].T


def compute_losses(params, tokens, apply_fn=compute_logits):
    """Return the mean next-token cross-entropy of each row of `tokens`."""
    logits = apply_fn(params, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(1)


def compute_perplexity(params, rows, apply_fn=compute_logits):
    """Return the perplexity on `rows` of tokens, evaluated in batches of two rows."""
    loss_fn = jax.jit(compute_losses, static_argnums=2)
    losses = [loss_fn(params, batch, apply_fn) for batch in np.split(rows, len(rows) // 2)]
    return float(np.exp(np.mean(losses)))
