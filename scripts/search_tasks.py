"""Small models that overfit, each as the arguments of one call of `jaxreg.tune`.

A seed determines the rows, the initial weights and the key. `tune` never sees the test rows.
"""

import dataclasses
import functools
import itertools
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn import datasets
from sklearn.model_selection import train_test_split

import jaxreg
from examples import fashion_mnist
from jaxreg import augment, ranges


@dataclasses.dataclass
class SearchTask:
    """The keyword `arguments` of `tune`, and the `test` data on which to score its result."""

    arguments: dict[str, Any]
    test: tuple[np.ndarray, np.ndarray]

    def compute_test_score(self, result):
        """Return the error rate if the task monitors it, and otherwise the mean loss."""
        outputs = self.arguments["loss_fn"](result.params, result.state, self.test, None, None)
        if self.arguments["monitor"] == "loss":
            return float(outputs[0].mean())
        return float(outputs[-1]["error"].mean())

    def compute_training_loss(self, result):
        """Return the mean loss on the training rows, in evaluation mode."""
        loss_fn, data = self.arguments["loss_fn"], self.arguments["data"]
        return float(loss_fn(result.params, result.state, data, None, None)[0].mean())


class Mlp(nn.Module):
    width: int
    outputs: int

    @nn.compact
    def __call__(self, x, rate=0.0, key=None):
        x = nn.relu(nn.Dense(self.width)(x.reshape(len(x), -1)))
        return nn.Dense(self.outputs)(jaxreg.dropout(key, x, rate, deterministic=key is None))


class Cnn(nn.Module):
    """The network of examples/dropout_and_augmentation.py, on standardized pixels."""

    @nn.compact
    def __call__(self, x, rate=0.0, key=None):
        x = nn.relu(nn.Conv(16, (4, 4), 2)((x - 0.29) / 0.35))
        x = nn.relu(nn.Conv(32, (3, 3), 2)(x)).reshape(len(x), -1)
        keys, is_evaluation = (
            (None, None) if key is None else jax.random.split(key),
            key is None,
        )
        x = nn.relu(
            nn.Dense(128)(jaxreg.dropout(keys[0], x, rate, deterministic=is_evaluation))
        )
        return nn.Dense(10)(jaxreg.dropout(keys[1], x, rate, deterministic=is_evaluation))


_AUGMENTATIONS = {
    "flip": lambda p: augment.Flip(p=p),
    "rotate": augment.Rotate,
    "zoom": augment.Zoom,
    "shift": augment.Shift,
    "crop": lambda p: augment.Crop(padding=1, p=p),
    "erase": lambda p: augment.Erase((0.02, 0.2), p=p),
    "noise": augment.Noise,
}


def _compute_classification_loss(model, params, state, batch, key, setting):
    x, labels = batch
    rate, targets = 0.0, jax.nn.one_hot(labels, getattr(model, "outputs", 10))
    if key is not None:
        key, noise_key = jax.random.split(key)
        rate, targets = setting["dropout"], optax.smooth_labels(targets, setting["smoothing"])
        if x.ndim == 4:
            steps = (
                step(setting[name]) for name, step in _AUGMENTATIONS.items() if name in setting
            )
            x = augment.Pipeline(*steps)(noise_key, x)
        else:
            x = x + setting["noise"] * jax.random.normal(noise_key, x.shape)
        if "mixup" in setting:
            key, exposure_key, mixup_key = jax.random.split(key, 3)
            x *= 1 + setting["exposure"] * jax.random.uniform(
                exposure_key, (len(x), 1, 1, 1), minval=-1
            )
            x, targets = augment.mixup(mixup_key, x, targets, alpha=setting["mixup"])
    logits, state = model.apply(params | state, x, rate, key, mutable=list(state))
    errors = logits.argmax(1) != labels
    return optax.softmax_cross_entropy(logits, targets), state, {"error": errors}


def _compute_regression_loss(model, params, state, batch, key, setting):
    (x, y), rate = batch, 0.0
    if key is not None:
        key, noise_key = jax.random.split(key)
        x = x + setting["noise"] * jax.random.normal(noise_key, x.shape)
        rate = setting["dropout"]
    return (model.apply(params, x, rate, key)[:, 0] - y) ** 2, state, {}


def _make_tx(rate, setting):
    tx = jaxreg.decoupled(optax.adam(rate), jaxreg.L2(setting["decay"]), rate)
    return jaxreg.proximal(tx, jaxreg.L1(setting["l1"])) if "l1" in setting else tx


@functools.cache
def _make_training_functions(loss, model, peak_rate, steps):
    """Return `loss_fn`, `make_tx` and the decay range. Cached, so all seeds compile once."""
    rate = optax.cosine_decay_schedule(peak_rate, steps)
    functions = functools.partial(loss, model), functools.partial(_make_tx, rate)
    return *functions, ranges.decay(rate, steps)


def _make_task(
    seed,
    model,
    parts,
    space,
    *,
    loss=_compute_classification_loss,
    monitor="error",
    peak_rate=0.01,
    epochs,
):
    data, validation, test = parts
    loss_fn, make_tx, decay = _make_training_functions(
        loss, model, peak_rate, epochs * len(data[0]) // 50
    )
    init_key, key = jax.random.split(jax.random.key(seed))
    state = model.init(init_key, data[0][:1])
    arguments = {
        "loss_fn": loss_fn,
        "params": {"params": state.pop("params")},
        "state": state,
        "make_tx": make_tx,
        "data": data,
        "strengths": {"decay": decay, "dropout": ranges.dropout(), **space},
        "key": key,
        "epochs": epochs,
        "batch_size": 50,
        "has_aux": True,
        "with_setting": True,
        "monitor": monitor,
    }
    held_out = {"validation": validation} if validation else {"folds": 5, "stratify": data[1]}
    return SearchTask(arguments | held_out, test)


def _split_rows(seed, x, y, *sizes, stratified=True):
    """Return a part for each of `sizes`, and the remaining rows. A size of 0 gives None."""
    parts = []
    for size in sizes:
        if size:
            first, x, targets, y = train_test_split(
                x, y, train_size=size, stratify=y if stratified else None, random_state=seed
            )
        parts.append((first, targets) if size else None)
    return [*parts, (x, y)]


def _standardize_columns(x):
    return ((x - x.mean(0)) / x.std(0)).astype(np.float32)


def make_digits_task(seed, validation_rows=0):
    """Train on 300 digits. With `validation_rows=0`, validate on five folds of them."""
    x, y = datasets.load_digits(return_X_y=True)
    parts = _split_rows(seed, np.float32(x.reshape(-1, 8, 8, 1) / 16), y, 300, validation_rows)
    space = {"smoothing": ranges.smoothing(), "noise": ranges.noise(parts[0][0])}
    return _make_task(seed, Mlp(256, 10), parts, space | ranges.geometry(), epochs=150)


def _load_fashion_mnist(seed, pool_size, *sizes):
    def downsample_images(x, y):
        side = 28 // pool_size
        x = x.reshape(-1, side, pool_size, side, pool_size, 1).mean((2, 4), np.float32)
        return x / 255, y

    parts = _split_rows(seed, *fashion_mnist.load_split("train"), *sizes)[:2]
    return [downsample_images(*part) for part in (*parts, fashion_mnist.load_split("t10k"))]


def make_fashion_mlp_task(seed):
    """Train on 500 images of 14×14 pixels, and validate on 2,000."""
    parts = _load_fashion_mnist(seed, 2, 500, 2000)
    space = {"smoothing": ranges.smoothing(), "noise": ranges.noise(parts[0][0])}
    space["shift"] = ranges.geometry()["shift"]
    return _make_task(seed, Mlp(64, 10), parts, space, epochs=40)


def make_fashion_cnn_task(seed):
    """Train on 1,000 images, and validate on 2,000."""
    upper_bounds = {"flip": 0.5, "crop": 1, "erase": 1, "exposure": 0.7, "mixup": 1}
    space = {name: jaxreg.between(0, high) for name, high in upper_bounds.items()}
    space["smoothing"] = ranges.smoothing()
    return _make_task(
        seed,
        Cnn(),
        _load_fashion_mnist(seed, 1, 1000, 2000),
        space,
        peak_rate=0.003,
        epochs=400,
    )


def make_diabetes_task(seed):
    """Train on 150 rows of 10 columns and their 45 products, and validate on 150."""
    x, y = map(_standardize_columns, datasets.load_diabetes(return_X_y=True))
    products = np.stack([a * b for a, b in itertools.combinations(x.T, 2)], 1)
    parts = _split_rows(
        seed, _standardize_columns(np.hstack([x, products])), y, 150, 150, stratified=False
    )
    space = {"l1": jaxreg.between(1e-4, 0.3, log=True), "noise": ranges.noise(parts[0][0])}
    return _make_task(
        seed,
        Mlp(64, 1),
        parts,
        space,
        loss=_compute_regression_loss,
        monitor="loss",
        epochs=100,
    )


def make_breast_cancer_task(seed):
    """Train on 100 rows of 30 columns, and validate on 250."""
    x, y = datasets.load_breast_cancer(return_X_y=True)
    parts = _split_rows(seed, _standardize_columns(x), y, 100, 250)
    space = {"smoothing": ranges.smoothing(), "noise": ranges.noise(parts[0][0])}
    space["l1"] = jaxreg.between(1e-5, 0.1, log=True)
    return _make_task(seed, Mlp(64, 2), parts, space, monitor="loss", epochs=150)


TASKS = {
    "digits": make_digits_task,
    "fashion_mlp": make_fashion_mlp_task,
    "fashion_cnn": make_fashion_cnn_task,
    "diabetes": make_diabetes_task,
    "breast_cancer": make_breast_cancer_task,
}
