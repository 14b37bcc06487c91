"""A small noisy regression that the training tests and their subprocesses share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxreg
from tests.helpers import compute_squared_error, make_regression

X, Y = (a.astype(np.float32) for a in make_regression(90, 8, 3, noise=2.0))
DATA, VALIDATION = (X[:61], Y[:61]), (X[61:], Y[61:])
BATCHES = [tuple(a[i : i + 16] for a in DATA) for i in range(0, 61, 16)]
START = {"w": np.zeros(8, np.float32), "b": np.float32(0)}
OPTIONS = {"epochs": 12, "batch_size": 16, "validation": VALIDATION}


def compute_plain_loss(params, batch, key):
    return compute_squared_error(params, *batch)


def compute_noisy_loss(params, batch, key):
    x, y = batch
    return compute_squared_error(
        params, jaxreg.dropout(key, x, 0.1, deterministic=key is None), y
    )


def make_lasso_adam(strength):
    return jaxreg.proximal(optax.adam(0.1), jaxreg.L1(strength))


TX = make_lasso_adam(0.05)


def run_fit(loss_fn=compute_noisy_loss, params=START, tx=TX, data=DATA, **options):
    options = {"key": jax.random.key(0)} | OPTIONS | options
    return jaxreg.fit(loss_fn, params, tx, data, **options)


def run_grid_search(loss_fn=compute_noisy_loss, make_tx=make_lasso_adam, data=DATA, **options):
    options = {"key": jax.random.key(0), "strengths": [0.005, 0.05, 5.0]} | OPTIONS | options
    return jaxreg.tune(loss_fn, START, make_tx, data, **options)


def compute_counting_loss(params, state, batch, key):
    state = {"steps": state["steps"] + 1, "key": jax.random.split(state["key"])[0]}
    return compute_noisy_loss(params, batch, key), state


def make_counting_state():
    return {"steps": jnp.int32(0), "key": jax.random.key(1)}
