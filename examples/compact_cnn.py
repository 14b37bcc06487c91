"""Train a CNN on Fashion-MNIST while removing 75% of its hidden units, then compact it.

Usage: python examples/compact_cnn.py [DATA_DIRECTORY]
"""

import sys
import timeit

import fashion_mnist
import flax.linen as nn
import jax
import optax

import jaxreg

EPOCHS, BATCH_SIZE, EXAMPLE_COUNT = 3, 100, 20_000
data = tuple(a[:EXAMPLE_COUNT] for a in fashion_mnist.load_split("train", *sys.argv[1:]))
x_test, y_test = fashion_mnist.load_split("t10k", *sys.argv[1:])


class CNN(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.relu(nn.Conv(32, (4, 4), 2)(images / 255))
        x = nn.relu(nn.Conv(64, (3, 3), 2)(x)).reshape(len(x), -1)
        return nn.Dense(10, name="classes")(nn.relu(nn.Dense(128)(x)))


def loss_fn(params, batch, key):
    return optax.softmax_cross_entropy_with_integer_labels(
        CNN().apply(params, batch[0]), batch[1]
    )


def train_model(tx):
    key = jax.random.key(0)
    params = CNN().init(key, x_test[:1])
    return jaxreg.fit(
        loss_fn, params, tx, data, key=key, epochs=EPOCHS, batch_size=BATCH_SIZE
    ).params


def print_report(name, apply_fn, params):
    accuracy = (apply_fn(params, x_test).argmax(1) == y_test).mean()
    times = timeit.repeat(
        lambda: apply_fn(params, x_test[:256]).block_until_ready(), number=1, repeat=50
    )
    summary = f"accuracy {accuracy:.1%}, {optax.tree.size(params):7,} parameters"
    print(f"{name:8} {summary}, {1e3 * min(times):.2f} ms per batch")


steps = EPOCHS * EXAMPLE_COUNT // BATCH_SIZE
adam = optax.adam(optax.cosine_decay_schedule(4e-3, steps))
hidden_weights = jaxreg.weights & ~jaxreg.select("*/classes/*")
sparse_params = train_model(
    jaxreg.sparsify(adam, 0.75, steps, structure="units", where=hidden_weights, per_layer=True)
)
compact_model = jaxreg.compact(CNN().apply, sparse_params, x_test[:4])

print(jaxreg.sparsity_report(sparse_params), compact_model, sep="\n\n", end="\n\n")
print_report("dense", jax.jit(CNN().apply), train_model(adam))
print_report("sparse", jax.jit(CNN().apply), sparse_params)
print_report("compact", compact_model.apply, compact_model.params)
