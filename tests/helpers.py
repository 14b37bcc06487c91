"""Assertions, training loops and data shared by the tests."""

import jax
import numpy as np
import optax


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(
            np.asarray(a, complex), np.asarray(b, complex), rtol, atol, equal_nan=False
        ),
        actual,
        expected,
    )


def assert_identical(actual, expected):
    def check_leaf(a, b):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert a.tobytes() == b.tobytes(), (a, b)

    jax.tree.map(check_leaf, actual, expected)


def compute_zero_gradient(params, step):
    return optax.tree.zeros_like(params)


def apply_step(tx, params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def train(tx, params, steps, gradient=compute_zero_gradient):
    """Return the parameters after `steps` scanned updates with `gradient(params, step)`."""

    def body(carry, step):
        return apply_step(tx, *carry, gradient(carry[0], step)), None

    return jax.lax.scan(body, (params, tx.init(params)), np.arange(steps))[0][0]


def make_regression(rows=200, columns=40, informative=8, correlation=0.3, noise=0.5, seed=0):
    """Return correlated features, and a response that depends on `informative` of them."""
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(rows, 1))
    x = np.sqrt(1 - correlation) * rng.normal(size=(rows, columns))
    x += np.sqrt(correlation) * shared
    w = np.zeros(columns)
    w[:informative] = rng.uniform(0.5, 2, informative) * rng.choice([-1, 1], informative)
    return x, x @ w + 1 + noise * rng.normal(size=rows)


def compute_squared_error(params, x, y):
    return 0.5 * (x @ params["w"] + params["b"] - y) ** 2


def make_cpu_mesh(shape, names, axis_types=None):
    """Return a mesh over the four CPU devices that conftest.py configures."""
    devices = jax.devices("cpu")[: np.prod(shape)]
    return jax.make_mesh(shape, names, axis_types, devices=devices)
