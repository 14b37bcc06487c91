"""Compiled programs do not keep the user's functions, or their arrays, alive."""

import gc
import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg

ROWS, SGD = np.ones((4, 3), np.float32), optax.sgd(0.1)
OPTIONS = {"key": jax.random.key(0), "epochs": 2, "validation": ROWS}


def compute_loss(w, rows, key):
    return (rows @ w) ** 2


def make_closure_loss(table):
    return lambda w, rows, key: compute_loss(w + table[:3], rows, key)


class Model:
    def __init__(self, table):
        self.table, self.trace_count = table, 0

    def compute_loss(self, w, rows, key):
        self.trace_count += 1
        return make_closure_loss(self.table)(w, rows, key)


def scale_by_table(table):
    return optax.sgd(lambda step: table[step])


def run_fit(loss_fn=compute_loss, tx=SGD, **options):
    return jaxreg.fit(loss_fn, np.ones(3), tx, ROWS, **OPTIONS | options)


def run_tune(loss_fn=compute_loss, make_tx=optax.sgd):
    return jaxreg.tune(loss_fn, np.ones(3), make_tx, ROWS, strengths=[0.1], **OPTIONS)


def make_distance_loss(table):
    return lambda w: jnp.sum((w - table[:3]) ** 2)


CALLS = {
    "minimize": lambda table: jaxreg.minimize(
        make_distance_loss(table), np.ones(3), jaxreg.L1(0.1)
    ),
    "path": lambda table: jaxreg.regularization_path(
        make_distance_loss(table), np.ones(3), jaxreg.L1
    ),
    "fit-loss": lambda table: run_fit(make_closure_loss(table)),
    "fit-method": lambda table: run_fit(Model(table).compute_loss),
    "fit-optimizer": lambda table: run_fit(tx=jaxreg.keep_zeros(scale_by_table(table))),
    "tune-loss": lambda table: run_tune(make_closure_loss(table)),
    "tune-optimizer": lambda table: run_tune(make_tx=lambda s: scale_by_table(s * table)),
}


@pytest.mark.parametrize("name", CALLS)
def test_closure_is_released_after_call(name):
    table = jnp.full(1234, 0.1)
    reference = weakref.ref(table)
    CALLS[name](table)
    del table
    # The first collection evicts the cache, and the second frees what that held.
    gc.collect()
    gc.collect()
    assert reference() is None
    assert not [x for x in jax.live_arrays() if x.shape == (1234,)]


def test_bound_method_is_traced_once():
    model = Model(np.ones(3))
    for _ in range(2):
        run_fit(model.compute_loss)
    assert model.trace_count == 3  # For the layout of the outputs, training and evaluation.


def test_callable_without_weak_references_is_accepted():
    class Loss(NamedTuple):
        scale: float

        def __call__(self, *args):
            return self.scale * compute_loss(*args)

    np.testing.assert_allclose(run_fit(Loss(1.0)).params, run_fit().params)


def test_solution_is_differentiable_after_its_loss_is_released():
    @jax.jit
    def solve_lasso(table):
        return jaxreg.minimize(
            make_distance_loss(table), np.ones(3), jaxreg.L1(0.1)
        ).params.sum()

    solve_lasso(jnp.ones(3))
    gc.collect()
    np.testing.assert_allclose(jax.grad(solve_lasso)(jnp.ones(3)), 1, rtol=1e-4)
