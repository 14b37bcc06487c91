"""Tune the dropout rate and the weight decay of a Linen model together."""

import flax.linen as nn
import jax
import optax
from sklearn.datasets import load_digits

import jaxreg

x, y = (a[:400] for a in load_digits(return_X_y=True))


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x, rate=0.0, key=None):
        x = nn.relu(nn.Dense(64)(x / 16))
        return nn.Dense(10)(
            jaxreg.layers.linen.Dropout(rate)(x, deterministic=key is None, rng=key)
        )


def loss_fn(params, batch, key, setting):
    logits = MLP().apply(params, batch[0], setting["rate"], key)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])


result = jaxreg.tune(
    loss_fn,
    MLP().init(jax.random.key(0), x),
    lambda setting: jaxreg.decoupled(optax.adam(1e-2), jaxreg.L2(setting["decay"]), 1e-2),
    (x, y),
    strengths=jaxreg.grid(decay=[0, 0.1, 1], rate=[0, 0.3, 0.8]),
    with_setting=True,
    folds=4,
    stratify=y,
    early_stopping=jaxreg.EarlyStopping(patience=10),
    key=jax.random.key(1),
    epochs=200,
    batch_size=50,
)
print(result)
print("best:", result.best_strength)
