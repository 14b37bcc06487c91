"""Structured `sparsify` beside plain masking, from scratch and from pretrained weights.

Plain masking removes the groups of least norm at once, and trains the rest with the same
optimizer for as many steps. Both give each pruned leaf the same sparsity.

    python -m scripts.structured_accuracy mlp
    python -m scripts.structured_accuracy distilgpt2 TRAINING_TEXT TEST_TEXT
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxreg
from scripts.pruning_accuracy import BATCH, SEEDS, Mlp, load_split

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def apply_magnitude_mask(w, structure, target):
    """Zero the groups of least norm in `w`, of shape (inputs, outputs)."""
    w = np.asarray(w)
    if structure == "2:4":
        ranks = abs(w).reshape(-1, 4, w.shape[1]).argsort(1).argsort(1)
        return np.where(ranks.reshape(w.shape) >= 2, w, 0)
    rows, columns = (len(w), 1) if structure == "units" else structure
    norms = (w**2).reshape(len(w) // rows, rows, -1, columns).sum((1, 3))
    ranks = norms.ravel().argsort().argsort().reshape(norms.shape)
    return np.where(
        np.kron(ranks >= round(target * norms.size), np.ones((rows, columns))), w, 0
    )


def make_methods(optimizer, steps, structure, target, where):
    """Return, by name, the optimizer and a function that prepares the initial weights."""

    def mask_params(params):
        selected = jaxreg.mask(params, where)
        return jax.tree.map(
            lambda c, w: apply_magnitude_mask(w, structure, target) if c else w,
            selected,
            params,
        )

    options = {"structure": structure, "where": where, "per_layer": True, "layout": "in_out"}
    return {
        "masking": (jaxreg.keep_zeros(optimizer, where=where), mask_params),
        "sparsify": (jaxreg.sparsify(optimizer, target, steps, **options), lambda p: p),
    }


def make_adam(rate, steps):
    return optax.adam(optax.cosine_decay_schedule(rate, steps))


def measure_mlp():
    model, train, test = Mlp(), load_split("train"), load_split("t10k")
    hidden, per_epoch = ["*Dense_0/kernel", "*Dense_2/kernel"], -(-len(train[1]) // BATCH)

    def loss_fn(params, batch, key):
        return cross_entropy(model.apply(params, batch[0]), batch[1])

    def train_model(params, tx, epochs, seed):
        options = {"key": jax.random.key(seed), "epochs": epochs, "batch_size": BATCH}
        return jaxreg.fit(loss_fn, params, tx, train, **options).params

    def format_accuracy(models):
        scores = [100 * np.mean(model.apply(p, test[0]).argmax(1) == test[1]) for p in models]
        return f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}"

    initial_params = [model.init(jax.random.key(seed), train[0][:1]) for seed in SEEDS]
    tx = make_adam(2e-3, 6 * per_epoch)
    dense = [train_model(p, tx, 6, seed) for seed, p in zip(SEEDS, initial_params, strict=True)]
    print(f"dense: {format_accuracy(dense)}")
    for origin, initial_models, epochs, rate in [
        ("scratch", initial_params, 3, 2e-3),
        ("dense", dense, 1, 5e-4),
    ]:
        for structure, target in [("units", 0.5), ("units", 0.9), ((4, 4), 0.9), ("2:4", 0.5)]:
            steps = epochs * per_epoch
            methods = make_methods(make_adam(rate, steps), steps, structure, target, hidden)
            for name, (tx, prepare) in methods.items():
                trained_models = [
                    train_model(prepare(p), tx, epochs, i) for i, p in enumerate(initial_models)
                ]
                score = format_accuracy(trained_models)
                print(f"from {origin}, {structure}, {target}: {name} {score}", flush=True)


def make_gpt2_task(training_text, test_text, steps):
    """Return the blocks' weights, and functions that train and evaluate them."""
    from examples import gpt2

    stored = gpt2.load_params()
    blocks = {k: x for k, x in stored.items() if k.startswith("h.")}
    tables = {k: x for k, x in stored.items() if k not in blocks}

    @jax.jit(static_argnums=0, donate_argnums=(1, 2))
    def train_step(tx, params, state, tables, tokens):
        grads = jax.grad(lambda p: gpt2.compute_losses(p | tables, tokens).mean())(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def train_model(params, tx):
        run = jax.tree.map(jnp.array, params), tx.init(params)
        for tokens in training:
            run = train_step(tx, *run, tables, tokens)
        return run[0]

    def compute_perplexity(params):
        return gpt2.compute_perplexity(params | tables, test)

    training = gpt2.load_token_rows(training_text, 2 * steps, 129).reshape(steps, 2, -1)
    test = gpt2.load_token_rows(test_text, 24, 129)
    return blocks, train_model, compute_perplexity


def measure_distilgpt2(training_text, test_text, steps=48):
    blocks, train_model, compute_perplexity = make_gpt2_task(training_text, test_text, steps)
    print(f"dense, untrained: {compute_perplexity(blocks):.1f}")
    for structure, where in [("units", "*.c_fc.weight"), ("2:4", "*.c_*.weight")]:
        methods = make_methods(make_adam(2e-4, steps), steps, structure, 0.5, where)
        for name, (tx, prepare) in methods.items():
            score = compute_perplexity(train_model(prepare(blocks), tx))
            print(f"{structure}: {name} {score:.1f}", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["mlp"]:
            measure_mlp()
        case ["distilgpt2", training_text, test_text]:
            measure_distilgpt2(training_text, test_text)
        case _:
            sys.exit(__doc__)
