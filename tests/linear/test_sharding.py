"""X sharded over Explicit mesh axes gives the result of an unsharded X."""

import contextlib

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from jaxreg import L1, linear
from tests.helpers import assert_close, make_cpu_mesh, make_regression

X, Y = (np.float32(x) for x in make_regression(88, 8, 4))
MESH = make_cpu_mesh((4,), ("d",), (AxisType.Explicit,))


def shard_array(x, *spec):
    return jax.device_put(x, NamedSharding(MESH, jax.P(*spec)))


@pytest.mark.parametrize(
    ("spec", "sets_mesh", "transform"),
    [
        (("d", None), False, lambda f: f),
        (("d", None), True, lambda f: f),
        (("d", None), False, jax.jit),
        pytest.param((None, "d"), False, lambda f: f, marks=pytest.mark.slow),
        pytest.param((None, "d"), True, jax.jit, marks=pytest.mark.slow),
    ],
)
def test_fit_and_predict_on_explicit_axes(spec, sets_mesh, transform):
    def fit_and_predict(x, y):
        model = linear.fit(x, y, L1(0.1))
        return model.coef, model.predict(x)

    expected = fit_and_predict(X, Y)
    with jax.set_mesh(MESH) if sets_mesh else contextlib.nullcontext():
        actual = transform(fit_and_predict)(shard_array(X, *spec), shard_array(Y, spec[0]))
    assert_close(actual, expected, atol=1e-4)
    assert actual[1].sharding.spec[0] == spec[0]


@pytest.mark.slow
def test_path_and_cross_validation_on_explicit_axes():
    def solve_paths(x, y, weights):
        options = {"family": "binomial", "sample_weight": weights}
        path = linear.path(x, y, L1, [0.1, 0.01], **options)
        searches = [
            linear.cross_validate(x, y, L1, [0.1, 0.01], folds=folds, **options)
            for folds in (2, "loo")
        ]
        return path.predict(x), [search.validation_loss for search in searches]

    arrays = X, Y + 3 * np.cos(np.arange(88)) > 1, np.linspace(1, 2, 88)
    assert_close(
        solve_paths(*(shard_array(x, "d") for x in arrays)), solve_paths(*arrays), atol=1e-4
    )


@pytest.mark.slow
def test_jit_closure_over_explicitly_sharded_arrays():
    x, y = shard_array(X, "d"), shard_array(Y, "d")
    coef = jax.jit(lambda strength: linear.fit(x, y, L1(strength)).coef)(0.1)
    assert_close(coef, linear.fit(X, Y, L1(0.1)).coef, atol=1e-4)
