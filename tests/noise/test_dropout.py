"""`dropout` under tracing, differentiation, sharding and each dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreg import dropout
from tests.helpers import assert_close, assert_identical, make_cpu_mesh

KEY = jax.random.key(0)
X = np.array([1.0, 2.0], np.float32)


def test_traced_rate_and_flag_compile_once():
    traces = []

    @jax.jit
    def run_dropout(rate, deterministic):
        traces.append(rate)
        return dropout(KEY, X, rate, deterministic=deterministic)

    for rate in (0.0, 0.5, 1.0):
        assert_identical(run_dropout(rate, True), X)
    assert_identical(run_dropout(0.0, False), X)
    assert set(np.asarray(run_dropout(0.5, False)) / X) <= {0, 2}
    assert not run_dropout(1.0, False).any()
    assert len(traces) == 1
    assert jnp.isnan(run_dropout(1.5, False)).all()


@pytest.mark.parametrize("deterministic", [False, True])
def test_rate_one_output_and_gradient(deterministic):
    y, vjp_fn = jax.vjp(lambda x: dropout(KEY, x, 1.0, deterministic=deterministic), X)
    assert_close([y, vjp_fn(np.ones_like(X))[0]], [X * deterministic, float(deterministic)])


def test_backward_pass_recomputes_mask():
    ones = jnp.ones((64, 64))
    y, vjp_fn = jax.vjp(lambda x: dropout(KEY, x, 0.3), ones)
    assert_identical(vjp_fn(ones)[0], y)
    assert max(np.size(x) for x in jax.tree.leaves(vjp_fn)) <= 2


def test_channel_dropout():
    planes = dropout(KEY, jnp.ones((50, 2, 3, 4)), 0.5, broadcast_dims=(-2, -1))
    assert np.ptp(planes, axis=(2, 3)).max() == 0
    assert len(np.unique(planes[:, :, 0, 0], axis=0)) == 4
    assert set(
        dropout(KEY, jnp.ones((2, 3, 4)), 0.5, broadcast_dims=(1, 2)).sum((1, 2)).tolist()
    ) <= {0, 24}


@pytest.mark.parametrize(
    "dtype", [jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64, jnp.complex64]
)
def test_dtype_is_preserved_without_rounding_rate(dtype, x64, strict):
    y = dropout(KEY, jnp.ones(10**5, dtype), 0.999)
    assert y.dtype == dtype
    assert_close(y[y != 0], 1000, 1e-4)


def test_lists_integers_and_raw_keys():
    assert_identical(dropout(jax.random.PRNGKey(0), [1, 2], 0.25), dropout(KEY, X, 0.25))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("a", None), P(None, ("a", "b")), P("b", "a")])
def test_mask_is_independent_of_sharding(axis_type, spec):
    x = jnp.ones((8, 12))
    expected = dropout(KEY, x, 0.5)
    mesh = make_cpu_mesh((2, 2), ("a", "b"), (axis_type,) * 2)
    with jax.set_mesh(mesh):
        x = jax.device_put(x, NamedSharding(mesh, spec))
        run_dropout = jax.jit(lambda x: dropout(KEY, x, 0.5))
        assert "all-" not in run_dropout.lower(x).compile().as_text()
        assert_identical(run_dropout(x), expected)


def test_invalid_arguments_raise():
    for rate in (-0.1, 1.5, np.nan):
        with pytest.raises(ValueError, match=r"rate must be in \[0, 1\]"):
            dropout(KEY, X, rate, deterministic=True)
    with pytest.raises(ValueError, match="needs one random key"):
        dropout(None, X, 0.5)
    with pytest.raises(ValueError, match="broadcast_dims"):
        dropout(KEY, X, 0.5, broadcast_dims=(1,))
    assert_identical(dropout(None, X, 0.5, deterministic=True), X)
