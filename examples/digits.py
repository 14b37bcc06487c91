"""Overfit a Flax network on 300 handwritten digits, then regularize it with `tune`."""

from pathlib import Path

import flax.linen as nn
import jax
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxreg
from jaxreg import augment, ranges

images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(
    images.reshape(-1, 8, 8, 1) / 16, labels, train_size=300, stratify=labels, random_state=0
)
STEPS, BATCH_SIZE = 900, 50  # Every fold and the refit run the whole schedule.
learning_rate = optax.cosine_decay_schedule(0.01, STEPS)


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x, dropout=0.0, key=None):
        x = nn.relu(nn.Dense(256)(x.reshape(len(x), -1)))
        return nn.Dense(10)(jaxreg.dropout(key, x, dropout, deterministic=key is None))


def loss_fn(params, batch, key, setting):
    x, y = batch
    targets = jax.nn.one_hot(y, 10)
    if key is not None:  # key is None during evaluation.
        key, augment_key = jax.random.split(key)
        x = augment.Pipeline(
            augment.Rotate(setting["rotate"]),
            augment.Zoom(setting["zoom"]),
            augment.Shift(setting["shift"]),
            augment.Noise(setting["noise"]),
        )(augment_key, x)
        targets = optax.smooth_labels(targets, setting["smoothing"])
    logits = MLP().apply(params, x, setting["dropout"], key)
    # The best trials differ by one or two errors in 300, so a smooth error count ranks them
    # with less noise. It favors label smoothing, which equalizes the wrong classes' logits.
    probabilities = jax.nn.softmax(4 * jax.nn.standardize(logits))
    soft_error = 1 - (probabilities * jax.nn.one_hot(y, 10)).sum(1)
    metrics = {"error": logits.argmax(1) != y, "soft error": soft_error}
    return optax.softmax_cross_entropy(logits, targets), metrics


def make_tx(setting):
    decay = jaxreg.L2(setting["decay"])
    return jaxreg.decoupled(optax.adam(learning_rate), decay, learning_rate)


search_space = {
    "decay": ranges.decay(learning_rate, STEPS),
    "dropout": ranges.dropout(),
    "noise": ranges.noise(x),
    "smoothing": ranges.smoothing(),
    **ranges.geometry(),
}
init_key, key = jax.random.split(jax.random.key(0))
initial_params = MLP().init(init_key, x)
options = {"key": key, "steps": STEPS, "batch_size": BATCH_SIZE, "has_aux": True}

result = jaxreg.tune(
    loss_fn,
    initial_params,
    make_tx,
    (x, y),
    strengths=search_space,
    trials=25,
    with_setting=True,
    monitor="soft error",
    folds=5,
    stratify=y,
    progress=True,
    **options,
)
print(f"\nCross-validated on the 300 training digits:\n\n{result.diagnosis}\n")

zero_setting = dict.fromkeys(search_space, 0.0)
tx = make_tx(zero_setting)
baseline = jaxreg.fit(
    lambda *args: loss_fn(*args, zero_setting), initial_params, tx, (x, y), **options
)
before, after = (
    int(loss_fn(params, (x_test, y_test), None, zero_setting)[1]["error"].sum())
    for params in (baseline.params, result.params)
)
print(f"Errors on {len(y_test):,} digits that the search never saw:")
print(f"  no regularization {before:4} ({before / len(y_test):.1%})")
print(f"  tuned             {after:4} ({after / len(y_test):.1%})")

Path("out").mkdir(exist_ok=True)
figure = jaxreg.plot.diagnosis(result)
figure.suptitle(f"One call of tune on 300 digits: from {before} test errors to {after}")
figure.savefig("out/diagnosis.png", dpi=100)
print("Drawn in out/diagnosis.png")
