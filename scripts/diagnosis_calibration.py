"""Counts how often tune's diagnosis reports a gain or a harm where there is none.

Usage: python -m scripts.diagnosis_calibration [--searches N] [TASK ...]. Needs the demo extra.
Every range is too weak to have an effect, or only reseeds a mask. Each search has its own key.
"""

import argparse
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxreg
from jaxreg import between

NEGLIGIBLE_DECAY = between(1e-6, 1e-5, log=True)


def init_mlp(widths, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [
        {"w": (rng.normal(size=(m, n)) / m**0.5).astype(dtype), "b": np.zeros(n, dtype)}
        for m, n in itertools.pairwise(widths)
    ]


def apply_mlp(params, x, dropout_key=None, rate=0.0):
    hidden, output = params
    x = jax.nn.relu(x.astype(hidden["w"].dtype) @ hidden["w"] + hidden["b"])
    x = jaxreg.dropout(dropout_key, x, rate, deterministic=dropout_key is None)
    return (x @ output["w"] + output["b"]).astype(float)


def add_noise(key, x, scale):
    return x if key is None else x + scale * jax.random.normal(key, x.shape)


def reseed_key(key, setting):
    """Give each value of `setting` its own random stream, at an unchanged distribution."""
    return None if key is None else jax.random.fold_in(key, jnp.int32(1e6 * setting))


def compute_classification_loss(logits, labels):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses, {"accuracy": logits.argmax(1) == labels}


def make_decay(strength, rate=0.01):
    return jaxreg.decoupled(optax.adam(rate), jaxreg.L2(strength), rate)


def make_regression(row_count):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(row_count + 600, 6)).astype(np.float32)
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + 0.2 * rng.normal(size=len(x))
    return {
        "params": init_mlp([6, 32, 1]),
        "data": (x[:row_count], y[:row_count]),
        "validation": (x[row_count:], y[row_count:]),
    }


def make_digits(dtype=np.float32):
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(2).permutation(len(y))
    x, y = x[order] / 16, y[order]
    return {
        "params": init_mlp([64, 32, 10], dtype),
        "data": (x[:200], y[:200]),
        "validation": (x[200:800], y[200:800]),
        "has_aux": True,
    }


def make_input_noise_task():
    def compute_loss(params, batch, key, scale):
        return (apply_mlp(params, add_noise(key, batch[0], scale))[:, 0] - batch[1]) ** 2

    options = {"epochs": 20, "batch_size": 32, "trials": 10, "strengths": between(0, 1e-3)}
    return (
        make_regression(1200) | options | {"loss_fn": compute_loss, "make_tx": optax.adam(0.02)}
    )


def make_bfloat16_task():
    def compute_loss(params, batch, key, _):
        return compute_classification_loss(apply_mlp(params, batch[0]), batch[1])

    options = {"epochs": 30, "batch_size": 50, "trials": 12, "strengths": NEGLIGIBLE_DECAY}
    return (
        make_digits(jnp.bfloat16) | options | {"loss_fn": compute_loss, "make_tx": make_decay}
    )


def make_reseeded_dropout_task():
    def compute_loss(params, batch, key, setting):
        return (
            apply_mlp(params, batch[0], reseed_key(key, setting), 0.3)[:, 0] - batch[1]
        ) ** 2

    options = {"epochs": 20, "batch_size": 50, "trials": 12, "strengths": between(0.1, 1)}
    return (
        make_regression(300) | options | {"loss_fn": compute_loss, "make_tx": optax.adam(0.02)}
    )


def make_full_batch_task():
    """No key has any effect, but a rate at the edge of stability amplifies rounding."""

    def compute_loss(params, batch, key, _):
        return (apply_mlp(params, batch[0])[:, 0] - batch[1]) ** 2

    options = {"epochs": 300, "trials": 12, "strengths": NEGLIGIBLE_DECAY}
    make_tx = functools.partial(make_decay, rate=0.1)
    return make_regression(150) | options | {"loss_fn": compute_loss, "make_tx": make_tx}


def make_folds_task():
    """Three ranges, chosen by accuracy on folds, with early stopping."""

    def compute_loss(params, batch, key, setting):
        x = add_noise(key, batch[0], setting["noise"])
        logits = apply_mlp(params, x, reseed_key(key, setting["seed"]), 0.3)
        return compute_classification_loss(logits, batch[1])

    space = {"noise": between(0, 1e-3), "seed": between(0.1, 1), "decay": NEGLIGIBLE_DECAY}
    return make_digits() | {
        "loss_fn": compute_loss,
        "make_tx": lambda setting: make_decay(setting["decay"]),
        "strengths": space,
        "validation": None,
        "folds": 3,
        "monitor": "accuracy",
        "early_stopping": jaxreg.EarlyStopping(5),
        "steps": 100,
        "batch_size": 32,
        "trials": 16,
    }


TASKS = {
    "input-noise": make_input_noise_task,
    "bfloat16": make_bfloat16_task,
    "reseeded-dropout": make_reseeded_dropout_task,
    "full-batch": make_full_batch_task,
    "folds": make_folds_task,
}


def count_false_reports(task, seeds):
    """Count the searches whose gain, or any effect, has the verdict "helps" or "hurts"."""
    options, count = TASKS[task](), 0
    for seed in seeds:
        key = jax.random.key(seed)
        report = jaxreg.tune(**options, key=key, with_setting=True, refit=False).diagnosis
        verdicts = {report.verdict, *(effect.verdict for effect in report.effects.values())}
        count += bool(verdicts & {"helps", "hurts"})
    return count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", choices=TASKS)
    parser.add_argument("--searches", type=int, default=60, help="for each task")
    arguments = parser.parse_args()
    counts = []
    for task in arguments.tasks or TASKS:
        counts.append(count_false_reports(task, range(arguments.searches)))
        print(f"{task:18} {counts[-1]:3} of {arguments.searches}", flush=True)
    total = len(counts) * arguments.searches
    print(f"{'all':18} {sum(counts):3} of {total} ({sum(counts) / total:.1%})")


if __name__ == "__main__":
    main()
