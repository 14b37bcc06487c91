"""`fit` and `tune` on 16-bit parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from tests.helpers import assert_close, assert_identical

ADAM, ROWS = optax.adam(1e-4), np.ones((4, 3), np.float32)
OPTIONS = {"key": jax.random.key(0), "epochs": 500, "validation": ROWS}


def compute_loss(params, rows, key):
    return jnp.sum((params["w"].astype(float) - rows) ** 2, 1)


def make_params(dtype):
    return {"w": jnp.array([0.1, 0.1, 0], dtype)}


@pytest.mark.parametrize(
    ("tx", "dtype"),
    [
        (ADAM, jnp.bfloat16),
        (ADAM, jnp.float16),
        (jaxreg.keep_zeros(ADAM), jnp.bfloat16),
        (jaxreg.decoupled(ADAM, jaxreg.L2(1.0), 1e-4), jnp.bfloat16),
    ],
)
def test_low_precision_weights_train_like_float32(tx, dtype):
    params = make_params(dtype)
    result = jaxreg.fit(compute_loss, params, tx, ROWS, **OPTIONS)
    expected = jaxreg.fit(compute_loss, optax.tree.cast(params, float), tx, ROWS, **OPTIONS)
    assert result.params["w"].dtype == result.last_params["w"].dtype == dtype
    assert result.params["w"][0] > 0.14
    assert_close(result.params, expected.params, rtol=2**-8, atol=0)
    assert_close(
        result.history["validation_loss"][-1], compute_loss(result.params, ROWS, None)[0]
    )
    # The state continues in the caller's own loop.
    assert jax.tree.map(jax.typeof, result.opt_state) == jax.tree.map(
        jax.typeof, tx.init(params)
    )


def test_loss_gets_callers_dtypes_in_tune():
    def check_dtypes(params, rows, key):
        assert (params["w"].dtype, params["b"].dtype) == (jnp.bfloat16, jnp.float32)
        return compute_loss(params, rows, key)

    params = make_params(jnp.bfloat16) | {"b": jnp.zeros(())}
    result = jaxreg.tune(check_dtypes, params, optax.adam, ROWS, strengths=[1e-4], **OPTIONS)
    assert result.params["w"].dtype == jnp.bfloat16
    assert_close(result.params["w"][0], 0.15, 0.02)


def test_checkpoint_keeps_master_weights(tmp_path):
    def fit_bfloat16(**options):
        return jaxreg.fit(
            compute_loss, make_params(jnp.bfloat16), ADAM, ROWS, **OPTIONS | options
        )

    fit_bfloat16(epochs=2, checkpoint_dir=tmp_path)
    resumed, expected = (
        fit_bfloat16(checkpoint_dir=tmp_path, checkpoint_every=500),
        fit_bfloat16(),
    )
    assert_identical((resumed.params, resumed.history), (expected.params, expected.history))
