"""On inputs that differ from the examples, a compact model is correct or raises."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from jaxreg import compact, load_compact
from tests.compression.export.networks import (
    REJECTION_ADVICE,
    TINY_PARAMS,
    assert_matches,
    assert_matches_or_rejects,
    draw_normal,
    make_mlp,
    make_sparse_params,
    save_and_load,
)
from tests.helpers import assert_close
from tests.marks import mark_slow, mark_slow_except


@pytest.fixture
def enable_config():
    """A function that enables a JAX config option until the end of the test."""
    previous = {}

    def enable_option(name):
        previous[name] = getattr(jax.config, name)
        jax.config.update(name, True)

    yield enable_option
    for name, value in previous.items():
        jax.config.update(name, value)


def test_batch_dependent_constant_rejected():
    small = compact(make_mlp(lambda h: h.sum(0)), TINY_PARAMS, jnp.ones((2, 1)))
    assert small.apply(small.params, jnp.ones((2, 1))) == 4
    with pytest.raises(
        ValueError, match=rf"float32\[2,1\].*float32\[3,1\].*{REJECTION_ADVICE}"
    ):
        small.apply(small.params, jnp.ones((3, 1)))


def test_batch_independent_constant_accepted():
    apply_fn = make_mlp(lambda h: jnp.tanh(h).mean((0, 1)))
    small = compact(apply_fn, make_sparse_params(), draw_normal(2, 4, 3))
    assert small.params["b1"].shape == (3,)
    assert_matches(small, apply_fn, make_sparse_params(), draw_normal(5, 7, 3))


def test_padding_at_other_image_size_rejected():
    def apply_fn(p, x):
        numbers = ("NHWC", "HWIO", "NHWC")
        h = x @ p["W1"] + p["b1"]
        return (
            jax.lax.conv_general_dilated(h, p["K"], (2, 2), "SAME", None, None, numbers)
            + p["b"]
        )

    params = {
        "W1": TINY_PARAMS["W1"],
        "b1": jnp.array([0.0, 3]),
        "K": jnp.ones((2, 2, 2, 1)),
        "b": TINY_PARAMS["b2"],
    }
    small = compact(apply_fn, params, jnp.ones((1, 4, 4, 1)))
    assert_matches(small, apply_fn, params, draw_normal(3, 6, 6, 1))
    assert not assert_matches_or_rejects(small, apply_fn, params, jnp.ones((1, 3, 3, 1)))


def test_table_keeps_rows_for_longer_input():
    p = jnp.array([1.0, 2, 3])
    small = compact(lambda p, x: x @ p[: len(x)], p, jnp.ones(2))
    assert small.apply(small.params, jnp.ones(3)) == 6
    small = compact(lambda p, x, n: x[:n] @ p[:n], p, jnp.ones(3), 2)
    assert small.apply(small.params, jnp.ones(3), 3) == 6


@pytest.mark.parametrize("kind", [bool, *map(mark_slow, (int, np.bool_, jnp.array))])
def test_arithmetic_flag_accepts_any_value(kind, tmp_path):
    def apply_fn(p, x, flag):
        return (x @ p["W1"] + flag * p["b1"]) @ p["W2"]

    small = compact(apply_fn, TINY_PARAMS, jnp.ones((1, 1)), kind(False))
    for model in (small, save_and_load(small, tmp_path)):
        assert model.apply(model.params, jnp.ones((1, 1)), kind(True)) == 2


@pytest.mark.parametrize(
    "is_enabled", [mark_slow(lambda flag: flag), lambda flag: flag is True]
)
def test_branching_flag_rejects_other_value(is_enabled, tmp_path):
    apply_fn = make_mlp(lambda h, flag: 2 * h if is_enabled(flag) else h)
    small = compact(apply_fn, TINY_PARAMS, jnp.ones((1, 1)), False)
    for model in (small, save_and_load(small, tmp_path)):
        assert_matches(model, apply_fn, TINY_PARAMS, jnp.ones((3, 1)), False)
        assert not assert_matches_or_rejects(
            model, apply_fn, TINY_PARAMS, jnp.ones((3, 1)), True
        )


def test_flag_in_params_read_on_each_call():
    def apply_fn(p, x):
        return make_mlp(jnp.tanh)(p, x) * (2 if p["double"] else 1)

    small = compact(apply_fn, TINY_PARAMS | {"double": False}, x := jnp.ones((1, 1)))
    assert_close(
        small.apply(small.params | {"double": True}, x),
        apply_fn(TINY_PARAMS | {"double": True}, x),
    )
    with pytest.raises(ValueError, match="has 'W1' where these parameters have 'V1'"):
        small.apply({k.replace("W1", "V1"): w for k, w in small.params.items()}, x)


def test_other_dtypes_match_or_raise():
    apply_fn = make_mlp(jnp.tanh)
    small, x = compact(apply_fn, make_sparse_params(), draw_normal(2, 3)), draw_normal(4, 3)
    assert_matches(small, apply_fn, make_sparse_params(), x.astype(jnp.bfloat16))
    bfloat16_params = jax.tree.map(lambda w: w.astype(jnp.bfloat16), small.params)
    assert_close(small.apply(bfloat16_params, x), apply_fn(make_sparse_params(), x), 0.05, 0.05)

    def apply_scaled(p, x):
        return make_mlp(lambda h: h / 255 if x.dtype == np.uint8 else h)(p, x)

    small = compact(apply_scaled, make_sparse_params(), x)
    assert not assert_matches_or_rejects(
        small, apply_scaled, make_sparse_params(), np.ones((4, 3), np.uint8)
    )


def test_integer_weights_not_folded():
    def apply_fn(p, x):
        return jax.nn.sigmoid(x @ p["W1"] + p["b1"]) @ p["W2"].astype(float)

    params = make_sparse_params() | {"W2": np.arange(100, 112, dtype=np.int8).reshape(6, 2)}
    assert_matches(
        compact(apply_fn, params, draw_normal(1, 3)), apply_fn, params, draw_normal(4, 3)
    )


def test_internal_ref_writes_preserved(tmp_path):
    def apply_fn(w, x):
        ref = jax.new_ref(x)
        ref[...] += x @ w
        return ref[...]

    small = compact(apply_fn, jnp.ones((1, 1)), jnp.zeros((1, 1)))
    for model in (small, save_and_load(small, tmp_path)):
        assert model.apply(model.params, jnp.ones((1, 1))) == 2


def test_external_ref_rejected():
    ref = jax.new_ref(jnp.ones(2))
    with pytest.raises(TypeError, match="closes over a Ref"):
        compact(make_mlp(lambda h: h * ref[...]), TINY_PARAMS, jnp.ones((1, 1)))
    with pytest.raises(TypeError, match=r"Pass ref\[...\]"):
        compact(make_mlp(lambda h, r: h * r[...]), TINY_PARAMS, jnp.ones((1, 1)), ref)


def test_callback_receives_dense_value_once_per_call():
    received = []

    def call_back(h):
        jax.debug.callback(received.append, h)
        return h * io_callback(lambda: np.float32(scale), jax.ShapeDtypeStruct((), "float32"))

    scale = 0
    small = compact(make_mlp(call_back), TINY_PARAMS, jnp.ones((1, 1)))
    jax.effects_barrier()
    received.clear()
    scale = 5
    assert small.apply(small.params, jnp.ones((3, 1))).tolist() == [[10]] * 3
    jax.effects_barrier()
    assert [h.tolist() for h in received] == [[[1, 1]] * 3]


@pytest.mark.parametrize("is_nested", [False, True])
def test_scan_under_scan3_rejected(is_nested, enable_config):
    def run_scan(w, xs):
        return jax.lax.scan(lambda total, x: (total + x @ w, None), xs[0], xs)[0]

    def run_nested(w, xs):
        return jax.lax.cond(xs[0, 0] > 0, run_scan, lambda w, xs: xs[0], w, xs)

    enable_config("jax_scan3")
    with pytest.raises(NotImplementedError, match='"jax_scan3", False'):
        compact(run_nested if is_nested else run_scan, jnp.ones((1, 1)), jnp.zeros((2, 1)))


def with_custom_vjp(function, backward):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda h: (function(h), None), lambda _, g: (backward(g),))
    return wrapped


def with_custom_jvp(function, forward):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvps(lambda dh, *_: forward(dh))
    return wrapped


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        mark_slow(None, lambda h: jnp.stack([h, h]).sum(0)),
        (None, lambda h: sum(jnp.unstack(jnp.stack([h, -h, h], 1), axis=1))),
        (None, lambda h: jnp.tile(h, (2, 1))),
        ("jax_remat3", lambda h: jax.checkpoint(jnp.tanh)(h)),
        ("jax_custom_vjp3", lambda h: with_custom_vjp(jnp.tanh, abs)(h)),
    ],
)
def test_units_tied_through_op(name, activation, enable_config):
    if name:
        enable_config(name)
    small = compact(make_mlp(activation), TINY_PARAMS, jnp.ones((2, 1)))
    assert small.report.parameters == (7, 4)
    assert_matches(small, make_mlp(activation), TINY_PARAMS, draw_normal(3, 1))


RULES = {
    "straight-through, forward": lambda h: with_custom_jvp(jnp.floor, lambda dh: dh)(h),
    "straight-through, reverse": lambda h: with_custom_vjp(jnp.floor, lambda g: g)(h),
    "reversal": lambda h: with_custom_vjp(lambda h: h, jnp.negative)(h) + 3 * h,
    "by channel": lambda h: with_custom_jvp(jnp.floor, lambda dh: dh * np.arange(6.0))(h),
    "relu at zero": lambda h: jax.nn.relu(h - jax.lax.stop_gradient(h)) + h,
}


@pytest.mark.parametrize(
    ("rule", "name"),
    mark_slow_except(
        [*((r, None) for r in RULES), ("reversal", "jax_custom_vjp3")],
        [("by channel", None), ("reversal", None)],
    ),
)
def test_custom_derivative_preserved(rule, name, enable_config, tmp_path):
    if name:
        enable_config(name)
    apply_fn, x = make_mlp(RULES[rule]), draw_normal(5, 3)
    small = compact(apply_fn, make_sparse_params(), x[:1])
    expected = jax.grad(lambda p: jnp.sum(apply_fn(p, x) ** 2))(make_sparse_params())["W1"][
        :, [1, 2, 5]
    ]
    assert expected.all()
    for model in (small, save_and_load(small, tmp_path)):
        grads = jax.grad(lambda p, f=model.apply: jnp.sum(f(p, x) ** 2))(model.params)
        assert_close(jax.tree.leaves(grads)[0][:, -3:], expected, 1e-4, 1e-4)


def test_row_mixing_derivative_requires_rebuild(tmp_path):
    def apply_fn(p, x):
        return with_custom_vjp(lambda y: y, lambda g: g / jnp.linalg.norm(g))(
            make_mlp(jnp.tanh)(p, x)
        )

    def compute_gradient(apply, params):
        return jax.tree.leaves(jax.grad(lambda p: apply(p, x).sum())(params))[-1]

    x = draw_normal(5, 3)
    loaded = save_and_load(compact(apply_fn, make_sparse_params(), x), tmp_path)
    assert_matches(loaded, apply_fn, make_sparse_params(), x)
    with pytest.raises(ValueError, match="has no derivative"):
        compute_gradient(loaded.apply, loaded.params)
    rebuilt = load_compact(tmp_path / "model", apply_fn)
    assert_close(
        compute_gradient(rebuilt.apply, rebuilt.params),
        compute_gradient(apply_fn, make_sparse_params()),
    )


def test_operand_read_only_by_derivative_kept():
    surrogate = jax.custom_jvp(lambda hard, soft: hard)
    surrogate.defjvp(lambda xs, dxs: (xs[0], dxs[1]))

    def apply_fn(p, x):
        return surrogate(jnp.sign(x @ p[0]), x @ p[1]).sum()

    params, x = [draw_normal(3, 4), draw_normal(3, 4, seed=1)], draw_normal(2, 3)
    small = compact(apply_fn, params, x)
    assert_close(jax.grad(small.apply)(small.params, x), jax.grad(apply_fn)(params, x))


def test_derivative_across_compacted_layers_rejected():
    def apply_body(p, x):
        return jax.nn.sigmoid(x @ p["W1"] + p["b1"]) @ jnp.exp(p["W2"]) + p["b2"]

    apply_fn = eqx.filter_custom_jvp(apply_body)
    apply_fn.def_jvp(lambda xs, dxs: eqx.filter_jvp(apply_body, xs, dxs))
    small = compact(apply_fn, make_sparse_params(), x := draw_normal(2, 3))
    assert_matches(small, apply_fn, make_sparse_params(), x)
    with pytest.raises(ValueError, match="Fine-tune before compact"):
        jax.grad(lambda p: small.apply(p, x).sum())(small.params)
