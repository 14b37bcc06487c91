"""Small networks with known dead units, and the assertions that the tests of `compact` use."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from tests.helpers import assert_close

# The second hidden unit is constant.
TINY_PARAMS = {
    "W1": jnp.array([[1.0, 0]]),
    "b1": jnp.array([0.0, 1]),
    "W2": jnp.ones((2, 1)),
    "b2": jnp.zeros(1),
}
REJECTION_ADVICE = "compact on the original parameters"


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def make_mlp(activation):
    """Return two dense layers with `activation(hidden, *other_inputs)` between them."""
    return lambda p, x, *rest: activation(x @ p["W1"] + p["b1"], *rest) @ p["W2"] + p["b2"]


def make_sparse_params(seed=0):
    """Return parameters with six hidden units: 0 and 3 are constant, and 4 is unread."""
    return {
        "W1": draw_normal(3, 6, seed=seed) * np.float32([0, 1, 1, 0, 1, 1]),
        "b1": 0.5 + abs(draw_normal(6, seed=seed + 1)),
        "W2": draw_normal(6, 2, seed=seed + 2) * np.float32([[1], [1], [1], [1], [0], [1]]),
        "b2": draw_normal(2, seed=seed + 3),
    }


def save_and_load(small, directory, *arguments, **options):
    small.save(directory / "model")
    return jaxreg.load_compact(directory / "model", *arguments, **options)


def assert_matches(model, function, params, *inputs, expected=None):
    actual = model.apply(model.params, *inputs)
    if expected is None:
        expected = jax.jit(lambda p: function(p, *jax.tree.map(_to_device, inputs)))(params)
    assert jax.tree.map(lambda y: (y.shape, y.dtype), actual) == jax.tree.map(
        lambda y: (y.shape, y.dtype), expected
    )
    assert_close(actual, expected, 2e-4, 2e-4)


def _to_device(x):
    return jnp.asarray(x) if isinstance(x, np.ndarray) else x


def assert_matches_or_rejects(model, function, params, *inputs, expected=None):
    """Return True if `model` matches `function`, or False if it rejects `inputs`."""
    try:
        assert_matches(model, function, params, *inputs, expected=expected)
    except ValueError as error:
        assert REJECTION_ADVICE in str(error)
        return False
    return True
