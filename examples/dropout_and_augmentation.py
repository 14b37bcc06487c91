"""Compare dropout and augmentation for a CNN trained on 1,000 Fashion-MNIST images.

Usage: python examples/dropout_and_augmentation.py [DATA_DIRECTORY]
"""

import sys

import fashion_mnist
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxreg import augment
from jaxreg.layers.linen import Dropout

EXAMPLE_COUNT, BATCH_SIZE, STEPS = 1000, 50, 1500
x, y = (
    jnp.asarray(a[:EXAMPLE_COUNT]) for a in fashion_mnist.load_split("train", *sys.argv[1:])
)
x_test, y_test = fashion_mnist.load_split("t10k", *sys.argv[1:])


class CNN(nn.Module):
    @nn.compact
    def __call__(self, images, rate=0.0):
        x = nn.relu(nn.Conv(16, (4, 4), 2)(images / 255))
        x = nn.relu(nn.Conv(32, (3, 3), 2)(x)).reshape(len(x), -1)
        x = nn.relu(nn.Dense(128)(Dropout(rate, deterministic=False)(x)))
        return nn.Dense(10)(Dropout(rate, deterministic=False)(x))


@jax.jit
def train_and_evaluate(key, rate, p):
    """Return the test accuracy. `rate` and `p` are traced, so all twelve runs compile once."""
    pipeline = augment.Pipeline(
        augment.Flip(p=p / 2), augment.Crop(padding=1, p=p), augment.Erase((0.02, 0.2), p=p / 2)
    )
    tx = optax.adam(optax.cosine_decay_schedule(3e-3, STEPS))

    def loss_fn(params, key):
        batch_key, augment_key, dropout_key = jax.random.split(key, 3)
        indices = jax.random.randint(batch_key, (BATCH_SIZE,), 0, EXAMPLE_COUNT)
        logits = CNN().apply(params, pipeline(augment_key, x[indices]), rate, rngs=dropout_key)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y[indices]).mean()

    def train_step(carry, key):
        params, opt_state = carry
        updates, opt_state = tx.update(jax.grad(loss_fn)(params, key), opt_state)
        return (optax.apply_updates(params, updates), opt_state), None

    params = CNN().init(key, x[:1])
    (params, _), _ = jax.lax.scan(
        train_step, (params, tx.init(params)), jax.random.split(key, STEPS)
    )
    return jnp.mean(CNN().apply(params, x_test).argmax(1) == y_test)


settings = {
    "neither": (0.0, 0.0),
    "dropout": (0.4, 0.0),
    "augmentation": (0.0, 1.0),
    "both": (0.4, 1.0),
}
print("held-out accuracy over three seeds")
for name, (rate, p) in settings.items():
    accuracies = jnp.array(
        [train_and_evaluate(jax.random.key(seed), rate, p) for seed in range(3)]
    )
    print(f"{name:13} {accuracies.mean():.1%} ± {accuracies.std(ddof=1):.1%}", flush=True)
