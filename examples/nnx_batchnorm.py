"""Use `fit` to train an NNX model that has BatchNorm and dropout."""

import jax
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxreg

x, x_val, y, y_val = train_test_split(*load_digits(return_X_y=True), random_state=0)


class MLP(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.norm = nnx.Linear(64, 128, rngs=rngs), nnx.BatchNorm(128, rngs=rngs)
        self.dropout, self.out = nnx.Dropout(0.3, rngs=rngs), nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, x):
        return self.out(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


def loss_fn(model, batch, key):
    logits = model(batch[0])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])
    return losses, {"accuracy": logits.argmax(1) == batch[1]}


run = jaxreg.fit(
    loss_fn,
    MLP(nnx.Rngs(0)),
    jaxreg.decoupled(optax.adam(1e-2), jaxreg.L2(0.1), 1e-2),
    (x, y),
    has_aux=True,
    validation=(x_val, y_val),
    early_stopping=jaxreg.EarlyStopping(patience=10),
    key=jax.random.key(0),
    epochs=200,
    batch_size=64,
)
print(run)
