"""The NNX and Linen dropout layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxreg
from tests.helpers import assert_close, assert_identical

ONES, KEY = jnp.ones((4, 1000)), jax.random.key(0)
RATES = jnp.array([0, 0.25, 1])


def test_nnx_modes_and_stream():
    model = nnx.Sequential(
        jaxreg.layers.nnx.Dropout(0.5, broadcast_dims=(0,), rngs=nnx.Rngs(0))
    )
    apply_model = nnx.jit(lambda model: model(ONES))
    first, second = apply_model(model), apply_model(model)
    assert (first != second).any()
    assert (first == first[0]).all()
    model.eval()
    assert_identical(apply_model(model), ONES)
    assert not nnx.view(model, deterministic=False)(ONES).all()
    model.train()
    assert not apply_model(model).all()


def test_nnx_key_sources():
    layer = jaxreg.layers.nnx.Dropout(0.5)
    assert_identical(layer(ONES, rngs=KEY), jaxreg.dropout(KEY, ONES, 0.5))
    assert_identical(
        layer(ONES, rngs=nnx.Rngs(dropout=1)), layer(ONES, rngs=nnx.Rngs(dropout=1).dropout)
    )
    with pytest.raises(ValueError, match="needs a random key"):
        layer(ONES)
    with pytest.raises(ValueError, match="rate"):
        jaxreg.layers.nnx.Dropout(2)


@pytest.mark.parametrize(
    "apply_layer",
    [
        lambda rate: jaxreg.layers.nnx.Dropout(rate)(ONES, rngs=KEY),
        lambda rate: jaxreg.layers.nnx.Dropout(0.9)(ONES, rngs=KEY, rate=rate),
        lambda rate: jaxreg.layers.linen.Dropout(rate).apply(
            {}, ONES, False, rngs={"dropout": KEY}
        ),
    ],
)
def test_traced_rate(apply_layer):
    assert_close((jax.vmap(apply_layer)(RATES) == 0).mean((1, 2)), RATES, atol=0.03)


def test_linen_needs_no_key_in_evaluation():
    assert_identical(jaxreg.layers.linen.Dropout(0.5, deterministic=True).apply({}, ONES), ONES)


Dropout = jaxreg.layers.nnx.Dropout


def make_model(rate=0.9):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(1000, 50, rngs=rngs),
        nnx.BatchNorm(50, rngs=rngs),
        Dropout(rate, rngs=rngs),
        Dropout(rate, rngs=rngs),
    )


def set_by_assignment(model, rate):
    for layer in model.layers[2:]:
        layer.rate = rate
    return model


RATE_SETTERS = {
    "constructor": lambda model, rate: make_model(rate),
    "assignment": set_by_assignment,
    "set_attributes": lambda model, rate: model.set_attributes(rate=rate) or model,
    "train": lambda model, rate: model.train(rate=rate) or model,
    "view": lambda model, rate: nnx.view(model, rate=rate, deterministic=False),
    "view_only": lambda model, rate: nnx.view(model, rate=rate, only=Dropout),
    "with_attributes": lambda model, rate: nnx.with_attributes(model, rate=rate),
}
for_each_setter = pytest.mark.parametrize("set_rate", RATE_SETTERS.values(), ids=RATE_SETTERS)
INPUTS = jax.random.normal(KEY, ONES.shape)


def list_state_paths(model, *filters):
    return [path for path, _ in nnx.to_flat_state(nnx.state(model, *filters))]


@for_each_setter
@pytest.mark.parametrize("convert", [float, np.float32, np.float64, np.asarray, jnp.asarray])
def test_nnx_sets_concrete_rate(set_rate, convert):
    model = set_rate(make_model(), convert(0.25))
    assert list_state_paths(model, nnx.Param) == list_state_paths(make_model(), nnx.Param)
    assert_identical(model(INPUTS), make_model(0.25)(INPUTS))


@for_each_setter
def test_nnx_sets_traced_rate_on_merged_module(set_rate):
    graphdef, params, rest = nnx.split(make_model(), nnx.Param, ...)

    def compute_loss(params, rate):
        model = set_rate(nnx.merge(graphdef, params, rest, copy=True), rate)
        return jnp.sum(jnp.sin(model(INPUTS)))

    compute_gradient = jax.value_and_grad(compute_loss)
    actual = jax.jit(compute_gradient)(params, 0.25)
    assert_close(actual, compute_gradient(params, 0.25), atol=1e-3)
    assert_close(actual[0], jnp.sum(jnp.sin(make_model(0.25)(INPUTS))), atol=1e-3)


@for_each_setter
def test_nnx_sets_traced_rate_in_nnx_jit(set_rate):
    model = make_model()
    actual = nnx.jit(lambda model, rate: set_rate(model, rate)(INPUTS))(model, 0.25)
    assert_close(actual, make_model(0.25)(INPUTS), atol=1e-4)
    assert jnp.isfinite(model(INPUTS)).all()  # No tracer has leaked into the model.


@for_each_setter
@pytest.mark.parametrize("rate", [1.5, np.float32(-1), jnp.array(jnp.nan), np.zeros(2), "0.1"])
def test_nnx_rejects_invalid_rate_when_set(set_rate, rate):
    with pytest.raises((TypeError, ValueError), match="The dropout rate must be"):
        set_rate(make_model(), rate)


def test_nnx_view_sets_traced_rate_beside_flax_dropout():
    model = nnx.Sequential(nnx.Dropout(0.0), Dropout(0.9, rngs=nnx.Rngs(0)))
    actual = nnx.jit(lambda model, rate: nnx.view(model, rate=rate)(ONES))(model, 0.25)
    assert (actual == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert [layer.rate for layer in model.layers] == [0.0, 0.9]
    assert "rate" in nnx.view_info(model)


def test_nnx_sets_traced_deterministic():
    apply_view = nnx.jit(lambda model, flag: nnx.view(model, deterministic=flag)(ONES))
    layer = Dropout(0.5, rngs=nnx.Rngs(0))
    assert_identical(apply_view(layer, True), ONES)
    assert not apply_view(layer, False).all()


def test_nnx_number_rate_has_state_of_flax_dropout():
    expected = list_state_paths(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    layer = Dropout(0.5, rngs=nnx.Rngs(0))
    graphdef = nnx.graphdef(layer)
    assert list_state_paths(layer) == expected
    layer.rate = jnp.array(0.1)
    assert ("rate",) in list_state_paths(layer)
    layer.rate = 0.5
    assert list_state_paths(layer) == expected
    assert nnx.graphdef(layer) == graphdef


def test_nnx_array_rate_compiles_once_and_allows_donation():
    model, traces = make_model(), []
    apply_model = nnx.jit(lambda model: traces.append(1) or model(INPUTS), donate_argnums=0)
    for rate in (0.0, 1.0):
        model.set_attributes(rate=jnp.float32(rate))
        assert (apply_model(model) == 0).mean() == rate
    assert len(traces) == 1


def test_nnx_rate_is_not_trainable():
    layer = Dropout(jnp.array(0.5))
    assert jax.grad(lambda layer: layer(ONES, rngs=KEY).sum())(layer).rate == 0
    with pytest.raises(TypeError, match="not trainable"):
        layer.rate = nnx.Param(0.5)


@pytest.mark.parametrize("wrap", [nnx.data, nnx.Variable])
def test_nnx_accepts_explicit_rate_storage(wrap):
    layer = Dropout(0.9)
    layer.rate = wrap(jnp.array(0.5))
    assert_identical(layer(ONES, rngs=KEY), jaxreg.dropout(KEY, ONES, 0.5))


@pytest.mark.parametrize("rate", [jnp.array(0.25), RATES])
def test_nnx_sets_rate_on_stacked_layers(rate):
    stack = nnx.vmap(lambda key: Dropout(0.9, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 3))
    stack.set_attributes(rate=rate)
    nnx.update(stack, nnx.state(stack))
    outputs = nnx.scan(lambda layer: layer(ONES), in_axes=0, out_axes=0)(stack)
    assert_close((outputs == 0).mean((1, 2)), jnp.broadcast_to(rate, 3), atol=0.03)


@pytest.mark.parametrize("convert", [float, np.float32, np.asarray, jnp.asarray])
def test_linen_clone_sets_rate(convert):
    def apply_clone(rate):
        layer = jaxreg.layers.linen.Dropout(0.9).clone(rate=rate)
        return layer.apply({}, ONES, False, KEY)

    for apply in (apply_clone, jax.jit(apply_clone)):
        assert_identical(apply(convert(0.5)), jaxreg.dropout(KEY, ONES, 0.5))
    with pytest.raises(ValueError, match="The dropout rate must be"):
        jaxreg.layers.linen.Dropout(convert(1.5))
