"""Measures what `tune` gains on a slice of WikiText-2, with the model of the guide.

    python -m scripts.language_model_gain wiki.valid.tokens wiki.test.tokens

The first file supplies the training and validation paragraphs, and the second only the test
loss. All three methods have the same schedule, and keep their best weights by early stopping.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import jaxreg
from scripts.draw_guides import DOCS, read_python_blocks

TRAINING_ROWS, VALIDATION_ROWS, STEPS, TRIALS = 800, 400, 600, 12
SCHEDULE = optax.warmup_cosine_decay_schedule(0, 0.01, 20, STEPS)
BASELINES = {"none": {"decay": 0.0, "dropout": 0.0}, "usual": {"decay": 0.1, "dropout": 0.1}}

GUIDE = {}
exec(read_python_blocks(DOCS / "language-model.md")[0], GUIDE)


def read_paragraphs(path):
    lines = (line.lower().split() for line in Path(path).read_text("utf-8").splitlines())
    return [words for words in lines if len(words) > 10 and words[0] != "="]


def compute_loss(model, batch, key, setting):
    return GUIDE["compute_loss"](nnx.view(model, rate=setting["dropout"]), batch)


def make_tx(setting):
    return jaxreg.decoupled(optax.adam(SCHEDULE), jaxreg.L2(setting["decay"]), SCHEDULE)


def init_model(key):
    return GUIDE["LanguageModel"](nnx.Rngs(key))


def measure_test_losses(paragraphs, test_paragraphs, seed):
    """Return the test loss of each baseline and of the search, and print their settings."""
    shuffled = [paragraphs[i] for i in np.random.default_rng(seed).permutation(len(paragraphs))]
    rows, test = (
        GUIDE["encode"](x, shuffled[:TRAINING_ROWS]) for x in (shuffled, test_paragraphs)
    )
    space = {"decay": jaxreg.ranges.decay(SCHEDULE, STEPS), "dropout": jaxreg.ranges.dropout()}
    plans = {name: {"strengths": [setting]} for name, setting in BASELINES.items()}
    plans["tuned"] = {"strengths": space, "trials": TRIALS, "diagnose": False}
    losses = {}
    for name, plan in plans.items():
        result = jaxreg.tune(
            compute_loss,
            init_model,
            make_tx,
            rows[:TRAINING_ROWS],
            validation=rows[TRAINING_ROWS:][:VALIDATION_ROWS],
            key=jax.random.key(seed),
            steps=STEPS,
            eval_every=25,
            early_stopping=jaxreg.EarlyStopping(8),
            batch_size=16,
            with_setting=True,
            **plan,
        )
        losses[name] = float(nnx.jit(GUIDE["compute_loss"])(result.params, test))
        setting = ", ".join(f"{k} {x:.2g}" for k, x in result.best_strength.items())
        step = result.steps[result.best_index]
        print(
            f"seed {seed}, {name}: {losses[name]:.4f} ({setting}; step {step:.0f})", flush=True
        )
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training_file")
    parser.add_argument("test_file")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    texts = list(map(read_paragraphs, (arguments.training_file, arguments.test_file)))
    runs = [measure_test_losses(*texts, seed) for seed in arguments.seeds]
    for name in runs[0]:
        print(f"{name}: mean test loss {np.mean([x[name] for x in runs]):.4f}")


if __name__ == "__main__":
    main()
