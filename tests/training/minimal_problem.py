"""A least-squares problem with one row, whose weight after n steps of `SGD` is `1 - 0.8**n`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxreg

X, SGD = np.ones((1, 1), np.float32), optax.sgd(0.1)
_rng = np.random.default_rng(0)
# Arguments of `fit_epochs` for a model of 300 weights.
WIDE = {"params": _rng.normal(size=300), "data": _rng.normal(size=(4, 300)) / 20}


def compute_squared_loss(w, x, key):
    return (x @ w - 1) ** 2


def fit_epochs(
    directory, epochs, loss_fn=compute_squared_loss, params=(0.0,), tx=SGD, data=X, **options
):
    options |= {"key": jax.random.key(0), "epochs": epochs, "checkpoint_dir": directory}
    return jaxreg.fit(loss_fn, jnp.asarray(params), tx, data, **options)
