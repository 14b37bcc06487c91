"""Tests the `Penalty` base class: values, sums, dtypes, settings and errors."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import jaxreg
from jaxreg import L1, L2, Custom
from tests.helpers import assert_close, assert_identical

W = np.array([[1.0, -2.0], [0.0, 3.0]], np.float32)
PARAMS = {"w": W, "b": np.array([5.0, 5.0], np.float32)}


def sum_cubes(params):
    return jnp.sum(params["w"] ** 3)


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        (L2(0.5), 3.5),
        (L2.from_lambda(3, 6), 3.5),
        (L2.from_alpha_squared(0.5), 7),
        (L2(1, center={"w": np.ones((2, 2))}), 7),
        (L2(1, center=1.0, where=jaxreg.everything), 23),
        (L1(0.5), 3),
        (L1.from_lambda(3, 6), 1.5),
        (L1({"w": np.array([[1], [10]])}), 33),
        (L1(1) + L2(1), 13),
        (sum([L1(1), L1(1, where="b")]), 16),
        (np.float32(2) * (L1(1) + 0.5 * L2(1)) * 3, 57),
        (Custom(sum_cubes, 0.5), 10),
        (2 * Custom(lambda p: len(jax.tree.leaves(p))), 2),
        (L2.from_lambda(optax.linear_schedule(0, 6, 4), 6).at(2), 3.5),
        (L1({"w": lambda step: step + 1}).at(1), 12),
    ],
    ids=repr,
)
def test_value_matches_expected(penalty, expected, strict):
    assert penalty(PARAMS) == pytest.approx(expected)
    assert jax.jit(lambda p: p(PARAMS))(penalty) == pytest.approx(expected)


def test_gradient_is_zero_at_zero():
    value, gradient = jax.value_and_grad(L1(0.5))(jnp.array([0, -0.0, 2, -3]))
    assert value == 2.5
    np.testing.assert_array_equal(gradient, [0, 0, 0.5, -0.5])


@pytest.mark.parametrize("convert", [float, jnp.asarray])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_scalar_strength_applies_to_all_leaves(convert, wrap):
    params = (jnp.array([1, -0.25]), jnp.array([-2.0]))
    result = wrap(lambda s: L1(s).prox(params, 1.0))(convert(0.5))
    assert_identical(result, (jnp.array([0.5, 0]), jnp.array([-1.5])))


@pytest.mark.parametrize("penalty", [L1(1) + L2(2), L2(2) + L1(1), 2 * (L2(1) + L1(0.5))])
def test_elastic_net_prox(penalty, strict):
    result = penalty.prox(PARAMS, 0.5)
    assert_close(result["w"], np.sign(W) * np.maximum(abs(W) - 0.5, 0) / 2)
    assert result["b"] is PARAMS["b"]


def test_custom_prox_with_scalar_ridge():
    def apply_soft_threshold(params, t):
        return jax.tree.map(lambda w: w - jnp.clip(w, -t, t), params)

    options = {"where": jaxreg.everything}
    custom = Custom(lambda p: optax.tree.norm(p, ord=1), 0.7, apply_soft_threshold, **options)
    ridge = L2(2.0, center=1.0, **options)
    assert_close(
        (custom + ridge).prox(PARAMS, 0.5), (L1(0.7, **options) + ridge).prox(PARAMS, 0.5)
    )
    with pytest.raises(ValueError, match="one scalar strength"):
        (custom + L2(1.0)).prox(PARAMS, 0.5)
    with pytest.raises(ValueError, match=r"Custom.* and L1.* 'w'"):
        (custom + L1(1.0)).prox(PARAMS, 0.5)
    with pytest.raises(ValueError, match="no proximal map"):
        Custom(sum_cubes).prox(PARAMS, 0.5)


def test_complex_leaves_use_modulus(strict):
    w = jnp.array([3 + 4j, 0, 0.1j])
    assert_close([L1(1)(w), L2(2)(w)], [5.1, 25.01])
    assert_close(L1(1).prox(w, 2.5), np.array([1.5 + 2j, 0, 0]))
    assert_close(jax.grad(L1(1))(w), np.array([0.6 - 0.8j, 0, -1j]))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_low_precision_leaves_are_summed_in_float32(dtype, strict):
    w = jnp.full((300, 300), 300.0, dtype)
    assert L2(1e-9)(w) == pytest.approx(0.5e-9 * 300**4, rel=1e-5)
    assert L1(1.0).prox(w, 1.0).dtype == dtype


def test_array_like_inputs():
    for w in (W.astype(np.float64), pd.DataFrame(W), np.asfortranarray(W)):
        assert L1(1)({"w": w}) == 6
    assert L1(pd.Series([1, 2]))(np.ones(2)) == 3
    with pytest.raises(ValueError, match="int32"):
        L1(1)(jnp.array([1, 2]))
    with pytest.raises(ValueError, match="a number in a list"):
        L1(1)([1.0, 2.0])
    with pytest.raises(ValueError, match="A list counts as a tree"):
        L1([1.0, 2.0])(np.ones(2))
    with pytest.raises(ValueError, match="'w' must be numeric"):
        L1(1)({"w": pd.Series(["a"])})


def test_center_is_copied():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    penalty = L2(2.0, center=nnx.state(model))
    original = model.kernel.get_value()
    model.kernel.set_value(original + 1)
    original.delete()
    assert penalty(model) == pytest.approx(4)
    assert penalty(nnx.to_pure_dict(nnx.state(model))) == pytest.approx(4)


def test_callable_module_as_center_is_not_schedule():
    model = eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0))
    assert L2(1.0, center=model)(model) == 0


def test_penalties_are_immutable_pytrees():
    penalty = L1(0.5)
    assert jax.tree.leaves(penalty) == [0.5]
    assert jax.grad(lambda p: p(PARAMS))(penalty).strength == 6
    assert_close(jax.vmap(lambda p: p(PARAMS))(L1(jnp.arange(3.0))), np.array([0, 6, 12]))
    with pytest.raises(dataclasses.FrozenInstanceError):
        penalty.strength = 1


def test_nan_propagates():
    assert jnp.isnan(L1(1).prox(jnp.array([jnp.nan]), 1.0)).all()
    assert jnp.isnan(L1(1)(jnp.array([jnp.nan])))
    for invalid in (-1.0, jnp.nan):
        assert jnp.isnan(jax.jit(lambda s: L1(s).prox(W, 1.0))(invalid)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: L1(-1), "L1 strength must be finite and non-negative, got -1"),
        (lambda: L2(np.nan), "L2 strength .* got nan"),
        (lambda: L1({"w": np.array([1, -2])}), "strength at 'w' .* got -2"),
        (lambda: L1("0.1"), "must be a number"),
        (lambda: L1(None), "must be a number"),
        (lambda: -1 * L1(1), "factor must be"),
        (lambda: L2.from_lambda(1, 0), "num_examples must be finite and positive"),
        (lambda: L1.from_lambda(-1, 5), "lam must be"),
        (lambda: L1({"w": np.ones(2)})(PARAMS), r"shape \(2,\) for 'w', of shape \(2, 2\)"),
        (lambda: L2(1, center={"w": np.ones((3, 2))})(PARAMS), "center has shape"),
        (lambda: L2(1, center={"v": W})(PARAMS), "center has no entry for 'w'"),
        (lambda: L2(lambda step: 1.0)(PARAMS), r"schedule.*at\(step\)"),
        (lambda: L1(1).prox(PARAMS, -1), "step_size"),
        (lambda: Custom(lambda p: p["w"])(PARAMS), "must return a scalar"),
        (lambda: Custom(sum_cubes, 1, lambda p, t: {}).prox(PARAMS, 1), "for 'w'"),
    ],
)
def test_invalid_argument_raises(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_factor_kept_when_for_leaf_builds_new_penalty():
    class PerRow(L1):
        def for_leaf(self, leaf):
            return PerRow(self.strength / leaf.shape[0])

    assert_close((3 * PerRow(1.0))(PARAMS), 9.0)
