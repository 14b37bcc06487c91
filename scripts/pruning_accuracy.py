"""Accuracy against sparsity on Fashion-MNIST, beside two baselines.

Every method gets the same budget: three learning rates, trained on 50,000 images and
compared on the other 10,000. The best is then trained on all 60,000 with three seeds, and
scored on the test set.
"""

import dataclasses
import functools
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxreg
from examples import fashion_mnist
from jaxreg.training._convolutions import rewrite_convolutions
from scripts.benchmarks.pruning_baselines import METHODS

BATCH, SEEDS, OUTPUT_DIRECTORY = 128, (1, 2, 3), Path("out")


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Dense(300)(x.reshape(len(x), -1)))
        return nn.Dense(10)(nn.relu(nn.Dense(100)(x)))


class Cnn(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(16, (4, 4), 2)(x))
        x = nn.relu(nn.Conv(32, (3, 3), 2)(x))
        return nn.Dense(10)(nn.relu(nn.Dense(64)(x.reshape(len(x), -1))))


@functools.cache
def load_split(split):
    images, labels = fashion_mnist.load_split(split)
    return jnp.asarray(images / np.float32(255)), jnp.asarray(labels)


@dataclasses.dataclass(frozen=True)
class Experiment:
    name: str
    model: nn.Module
    optimizer: object
    steps: int
    rates: tuple
    targets: tuple

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def train_and_evaluate(self, method, target, rate, seed, train, rows, held_out):
        """Train on the batches `rows` of `train`, and return the accuracy and sparsity."""
        optimizer = self.optimizer(optax.cosine_decay_schedule(rate, self.steps))
        tx = method(optimizer, target, self.steps)

        def compute_loss(params, indices):
            logits = self.model.apply(params, train[0][indices])
            return optax.softmax_cross_entropy_with_integer_labels(
                logits, train[1][indices]
            ).mean()

        def train_step(carry, indices):
            grads = rewrite_convolutions(jax.grad(compute_loss))(carry[0], indices)
            updates, state = tx.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        params = self.model.init(jax.random.key(seed), train[0][:1])
        (params, _), _ = jax.lax.scan(train_step, (params, tx.init(params)), rows)
        accuracy = jnp.mean(self.model.apply(params, held_out[0]).argmax(1) == held_out[1])
        kernels = jnp.concatenate(
            [layer["kernel"].ravel() for layer in params["params"].values()]
        )
        return 100 * accuracy, jnp.mean(kernels == 0)

    def measure_accuracy(self, method, target, rate, seed, on_test):
        train, rng = load_split("train"), np.random.default_rng(seed)
        size, needed = 60_000 if on_test else 50_000, self.steps * BATCH
        rows = np.concatenate([rng.permutation(size) for _ in range(needed // size + 1)])[
            :needed
        ]
        held_out = load_split("t10k") if on_test else tuple(x[size:] for x in train)
        accuracy, zeros = self.train_and_evaluate(
            method, target, rate, seed, train, rows.reshape(-1, BATCH), held_out
        )
        assert zeros >= target - 1e-4, (method, target, zeros)
        return float(accuracy)

    def tune_and_test(self, method, target):
        rate = max(
            self.rates, key=lambda rate: self.measure_accuracy(method, target, rate, 0, False)
        )
        return {
            "rate": rate,
            "test": [self.measure_accuracy(method, target, rate, s, True) for s in SEEDS],
        }


MOMENTUM = functools.partial(optax.sgd, momentum=0.9)
MLP = Experiment(
    "MLP, Adam, 4,680 steps",
    Mlp(),
    optax.adam,
    4680,
    (1e-3, 2e-3, 4e-3),
    (0.9, 0.97, 0.99, 0.995),
)
CNN = Experiment(
    "CNN, Adam, 1,400 steps", Cnn(), optax.adam, 1400, (3e-3, 6e-3, 12e-3), (0.9, 0.97, 0.99)
)
SHORT = Experiment(
    "MLP, momentum, 500 steps", Mlp(), MOMENTUM, 500, (0.03, 0.1, 0.2), (0.9, 0.97, 0.99)
)


def run_experiment(label, experiment):
    jobs = [(name, target) for name in METHODS for target in experiment.targets]
    results = {}
    with ThreadPoolExecutor(2) as pool:
        for (name, target), result in zip(
            jobs,
            pool.map(lambda j: experiment.tune_and_test(METHODS[j[0]], j[1]), jobs),
            strict=True,
        ):
            results.setdefault(name, []).append(result | {"target": target})
            mean, deviation = np.mean(result["test"]), np.std(result["test"], ddof=1)
            score = f"{mean:.2f} ± {deviation:.2f}  rate {result['rate']}"
            print(f"{experiment.name}: {name:13} {target:.1%}  {score}", flush=True)
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    (OUTPUT_DIRECTORY / f"sparsity-{label}.json").write_text(
        json.dumps({"title": experiment.name, "results": results})
    )


def measure_untuned():
    """Measure `sparsify` on the MLP at a learning rate of 2e-3, without any search."""
    for target in MLP.targets:
        run = functools.partial(
            MLP.measure_accuracy, jaxreg.sparsify, target, 2e-3, on_test=True
        )
        with ThreadPoolExecutor(len(SEEDS)) as pool:
            scores = list(pool.map(run, SEEDS))
        print(f"{target:.1%}: {np.mean(scores):.2f} ± {np.std(scores, ddof=1):.2f}", flush=True)


def plot_results():
    runs = [
        json.loads(path.read_text())
        for path in sorted(OUTPUT_DIRECTORY.glob("sparsity-*.json"))
    ]
    figure, axes = plt.subplots(
        1, len(runs), figsize=(3.5 * len(runs), 3.3), squeeze=False, layout="constrained"
    )
    for ax, run in zip(axes[0], runs, strict=True):
        for name, rows in run["results"].items():
            compression_ratios, scores = (
                [1 / (1 - r["target"]) for r in rows],
                np.array([r["test"] for r in rows]),
            )
            ax.errorbar(
                compression_ratios,
                scores.mean(1),
                scores.std(1, ddof=1),
                marker=".",
                label=name,
            )
        ax.set(xscale="log", title=run["title"], xlabel="zeros", ylabel="test accuracy, %")
        ax.set_xticks(compression_ratios, [f"{100 * r['target']:g}%" for r in rows])
        ax.minorticks_off()
    axes[0, 0].legend()
    figure.savefig(OUTPUT_DIRECTORY / "sparsity.png", dpi=100)


if __name__ == "__main__":
    experiments = {"mlp": MLP, "cnn": CNN, "short": SHORT}
    commands = {
        name: functools.partial(run_experiment, name, experiment)
        for name, experiment in experiments.items()
    }
    commands |= {"untuned": measure_untuned, "plot": plot_results}
    if not set(sys.argv[1:]) <= set(commands):
        sys.exit(f"usage: python -m scripts.pruning_accuracy [{' '.join(commands)}]")
    for name in sys.argv[1:] or commands:
        commands[name]()
