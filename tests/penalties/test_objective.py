"""Tests `objective`: its value, gradient, parts and errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from tests.helpers import assert_close, compute_squared_error, make_regression


def test_gradient_is_loss_gradient_plus_decay(strict):
    x, y = (a.astype(np.float32) for a in make_regression(20, 3, 2))
    params = {"w": jnp.ones(3), "b": jnp.array(2.0)}
    cost = jaxreg.objective(compute_squared_error, jaxreg.L2.from_lambda(4.0, 20))
    residual = x.sum(1) + 2 - y
    expected = {"w": x.T @ residual / 20 + 4 / 20, "b": residual.mean()}
    assert_close(jax.jit(jax.grad(cost))(params, x, y), expected)
    assert_close(tuple(cost.parts(params, x, y=y)), (np.mean(residual**2) / 2, 0.3))


def test_aux_with_float16_losses(strict):
    losses = jnp.full(5000, 60000, jnp.float16)
    cost = jaxreg.objective(lambda w: (losses, "aux"), jaxreg.L1(0.5), has_aux=True)
    assert cost(jnp.ones(16)) == (pytest.approx(60008), "aux")


@pytest.mark.parametrize(
    ("output", "has_aux", "message"),
    [
        (np.ones((3, 1)) - np.ones(3), False, r"rank 2, shape \(3, 3\)"),
        (np.ones(0), False, "empty"),
        ((1.0, 2.0), False, "pass has_aux=True"),
        (np.ones(2), True, "must return a pair"),
    ],
)
def test_invalid_loss_output_raises(output, has_aux, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxreg.objective(lambda w: output, jaxreg.L2(1.0), has_aux)(jnp.ones(2))
