"""Test accuracy of the augmentation policies, for a small CNN on 3,000 Fashion-MNIST images.

    python -m scripts.policy_accuracy

Each policy has its defaults, and nothing is tuned.
"""

import functools

import jax
import numpy as np
import optax

import jaxreg
from examples import fashion_mnist
from jaxreg import augment
from scripts.search_tasks import Cnn

ROWS, BATCH, EPOCHS = 3000, 50, 100
POLICIES = {
    "none": augment.Pipeline(),
    "TrivialAugment()": augment.TrivialAugment(),
    "RandAugment()": augment.RandAugment(),
    "Flip() and Crop(padding=1)": augment.Pipeline(augment.Flip(), augment.Crop(padding=1)),
}


def loss_fn(policy, params, batch, key):
    images, labels = batch
    logits = Cnn().apply(params, policy(key, images) / 255)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def main():
    train, (images, labels) = map(fashion_mnist.load_split, ("train", "t10k"))
    tx = optax.adam(optax.cosine_decay_schedule(3e-3, EPOCHS * ROWS // BATCH))
    for name, policy in POLICIES.items():
        scores, loss = [], functools.partial(loss_fn, policy)
        for seed in range(3):
            rows = np.random.default_rng(seed).choice(len(train[0]), ROWS, replace=False)
            init_key, key = jax.random.split(jax.random.key(seed))
            start, data = Cnn().init(init_key, images[:1] / 255), tuple(x[rows] for x in train)
            run = jaxreg.fit(loss, start, tx, data, key=key, epochs=EPOCHS, batch_size=BATCH)
            scores.append(
                100 * np.mean(Cnn().apply(run.params, images / 255).argmax(1) == labels)
            )
        print(f"{name}: {np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}", flush=True)


if __name__ == "__main__":
    main()
