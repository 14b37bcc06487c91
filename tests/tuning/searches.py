"""Helpers that tune a small regression, or a score that is known in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxreg
from jaxreg import between
from tests.helpers import compute_squared_error
from tests.training.problem import make_lasso_adam, run_grid_search

SPACE = {"l1": between(1e-3, 3, log=True), "rate": between(0, 0.8)}


def compute_dropout_loss(params, batch, key, setting):
    x = jaxreg.dropout(key, batch[0], setting["rate"], deterministic=key is None)
    return compute_squared_error(params, x, batch[1])


def make_lasso_optimizer(setting):
    return make_lasso_adam(setting["l1"])


def run_search(loss_fn=compute_dropout_loss, make_tx=make_lasso_optimizer, **options):
    options = {"strengths": SPACE, "trials": 8, "with_setting": True} | options
    return run_grid_search(loss_fn, make_tx, **options)


def minimize_score(score, strengths, trials, seed=0, **options):
    """Search with a validation loss of `score(setting)`, independent of the parameters."""
    rows = np.zeros(2, np.float32)
    return jaxreg.tune(
        lambda w, x, key, setting: x + score(setting),
        jnp.zeros(()),
        optax.sgd(0.1),
        rows,
        **{"validation": rows, "with_setting": True, "epochs": 1, "diagnose": False} | options,
        strengths=strengths,
        trials=trials,
        key=jax.random.key(seed),
    )


def assert_same_search(actual, expected):
    assert str(actual) == str(expected)
    fields = "strengths", "fold_losses", "train_loss", "metrics", "params", "state"
    np.testing.assert_equal(
        *(jax.device_get([getattr(x, name) for name in fields]) for x in (actual, expected))
    )


def get_new_keys():
    """Return the keys of the diagnosis of a short search with a validation set and key 0."""
    keys = (jax.random.fold_in(jax.random.key(0), np.uint32(2**31 + i)) for i in range(3))
    return [jax.random.fold_in(key, 0) for key in keys]
