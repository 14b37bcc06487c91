"""`compact` removes exactly the dead units of common architectures."""

import itertools
import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxreg
from jaxreg import compact
from tests.compression.export.networks import draw_normal
from tests.helpers import assert_close, train
from tests.marks import mark_slow, mark_slow_except

KEY = jax.random.key(0)


def randomize_params(params):
    """Return writable leaves, positive for valid variances and non-zero ReLU constants."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.uniform(0.05, 0.5, x.shape).astype(np.float32), params)


def compact_and_check(apply_fn, params, *shape):
    """Return the compact model, after comparing it with the original at other batch sizes."""
    small = compact(apply_fn, params, draw_normal(2, *shape))
    for batch_size in (1, 3):
        x = draw_normal(batch_size, *shape, seed=batch_size)
        assert_close(
            small.apply(small.params, x), eqx.filter_jit(apply_fn)(params, x), 1e-4, 1e-4
        )
    return small


def init_linen(model, *shape):
    variables = randomize_params(jax.eval_shape(model.init, KEY, draw_normal(1, *shape)))
    return variables, variables["params"]


def get_compact_shape(small, path):
    return small.report.shapes[path][1]


def apply_mlp(layers, x, activation=jax.nn.sigmoid):
    for w, b in layers[:-1]:
        x = activation(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


@pytest.mark.parametrize("seed", mark_slow_except(range(10), [1]))
def test_compact_random_mlp_removes_exactly_dead_units(seed):
    rng = np.random.default_rng(seed)
    widths = rng.integers(5, 9, rng.integers(3, 6))
    activation = [jax.nn.relu, jax.nn.sigmoid, jax.nn.softplus, jax.nn.gelu, jnp.cos][seed % 5]
    layers = [
        [
            draw_normal(m, n, seed=seed) * (rng.random((m, n)) < 0.45) * (rng.random(n) < 0.8),
            draw_normal(n),
        ]
        for m, n in itertools.pairwise(widths)
    ]
    # A unit is live if it is on a path of non-zero weights from an input to an output.
    is_reachable, is_read = [np.ones(widths[0], bool)], [np.ones(widths[-1], bool)]
    for (w, _), (v, _) in zip(layers, layers[::-1], strict=True):
        is_reachable.append(is_reachable[-1] @ (w != 0))
        is_read.insert(0, (v != 0) @ is_read[0])
    expected_widths = [
        int(np.sum(a & b)) for a, b in zip(is_reachable[:-1], is_read[:-1], strict=True)
    ]
    assert min(expected_widths) > 0
    small = compact_and_check(lambda p, x: apply_mlp(p, x, activation), layers, widths[0])
    assert [len(w) for w, _ in small.params] == expected_widths
    assert len(small.report.dropped_inputs.get((0, 1), [])) == widths[0] - expected_widths[0]


def test_compact_all_zero_layer_keeps_one_unit():
    layers = [
        [draw_normal(4, 6), draw_normal(6)],
        [np.zeros((6, 5)), draw_normal(5)],
        [draw_normal(5, 3), draw_normal(3)],
    ]
    assert [w.shape for w, _ in compact_and_check(apply_mlp, layers, 4).params] == [
        (1, 1),
        (1, 1),
        (1, 3),
    ]


def test_compact_tied_weights():
    def apply_autoencoder(p, x):
        return jax.nn.softplus(x @ p["w"] + p["b"]) @ p["w"].T

    params = {"w": draw_normal(4, 6) * (np.arange(6) % 2), "b": draw_normal(6)}
    assert get_compact_shape(compact_and_check(apply_autoencoder, params, 4), "w") == (4, 3)


def test_compact_shared_layer_not_folded():
    def apply_twice(layers, x):
        return apply_mlp(layers, x) + apply_mlp(layers, -x, jax.nn.softplus)

    layers = [
        [draw_normal(4, 6) * (np.arange(6) % 2), draw_normal(6)],
        [draw_normal(6, 3), draw_normal(3)],
    ]
    assert compact_and_check(apply_twice, layers, 4).params[1][0].shape == (6, 3)


class Cnn(nn.Module):
    padding: str

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(8, (3, 3), use_bias=False)(x)
        x = nn.max_pool(nn.relu(nn.BatchNorm(True)(x) + 1), (2, 2), (2, 2))
        x = nn.Conv(6, (3, 3), padding=self.padding, use_bias=False)(x)
        x = nn.avg_pool(nn.softplus(nn.BatchNorm(True)(x)), (2, 2), (2, 2))
        return nn.Dense(3)(x.reshape(len(x), -1))


@pytest.mark.parametrize(("padding", "width"), [mark_slow("VALID", 3), ("SAME", 4)])
def test_compact_cnn_with_batch_norm_and_pooling(padding, width):
    variables, params = init_linen(Cnn(padding), 12, 12, 2)
    params["Conv_0"]["kernel"][..., :4] = 0
    params["BatchNorm_0"]["scale"][4] = 0
    params["Conv_1"]["kernel"][..., ::2] = 0
    small = compact_and_check(Cnn(padding).apply, variables, 12, 12, 2)
    # With padding, one constant channel is kept, and the others are folded into it.
    assert get_compact_shape(small, "params/Conv_1/kernel") == (3, 3, width, 3)
    assert get_compact_shape(small, "batch_stats/BatchNorm_0/var") == (width,)
    assert small.report.flops.after < small.report.flops.before / 2
    assert not small.report.kept_by


class MobileNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(4, (1, 1))(x))
        x = nn.relu(nn.Conv(8, (3, 3), feature_group_count=4)(x))
        x = nn.relu(nn.Conv(8, (1, 1))(x))
        x = nn.relu(nn.Conv(6, (3, 3), feature_group_count=2)(x))
        return nn.Dense(2)(x.mean((1, 2)))


def test_compact_depthwise_and_grouped_convolutions():
    variables, params = init_linen(MobileNet(), 5, 5, 2)
    params["Conv_2"]["kernel"][:, :, 2:5] = 0
    params["Conv_3"]["kernel"][:, :, 1] = 0
    params["Dense_0"]["kernel"][[0, 3, 4]] = 0
    small = compact_and_check(MobileNet().apply, variables, 5, 5, 2)
    shapes = [get_compact_shape(small, f"params/Conv_{i}/kernel")[2:] for i in range(4)]
    assert shapes == [(2, 3), (1, 6), (6, 6), (3, 4)]


class TransformerBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(8)(x)
        x += nn.SelfAttention(4, qkv_features=12)(nn.LayerNorm()(x))
        gate, value = jnp.split(nn.remat(nn.Dense)(20, name="up")(nn.LayerNorm()(x)), 2, -1)
        return x + nn.Dense(8, name="down")(nn.silu(gate) * value)


def test_compact_transformer_block():
    variables, params = init_linen(TransformerBlock(), 5, 3)
    params["Dense_0"]["kernel"][:, 0] = 0
    params["SelfAttention_0"]["out"]["kernel"][1] = 0
    params["SelfAttention_0"]["value"]["kernel"][:, 2] = 0
    params["SelfAttention_0"]["value"]["bias"][2] = 0
    params["up"]["kernel"][:, [0, 1, 11]] = 0
    params["up"]["bias"][0] = 0
    params["down"]["kernel"][5] = 0
    small = compact_and_check(TransformerBlock().apply, variables, 5, 3)
    assert get_compact_shape(small, "params/SelfAttention_0/query/kernel") == (8, 2, 3)
    assert get_compact_shape(small, "params/up/kernel") == (8, 14)
    assert any("LayerNorm" in name for name in small.report.kept_by)


def test_compact_residual_sum_and_concatenation():
    def apply_fn(p, x):
        h = jnp.tanh(x @ p[0])
        h += jax.nn.relu(h @ p[1])
        return jnp.concatenate([x, h], 1) @ p[2]

    params = [draw_normal(3, 5), draw_normal(5, 5), draw_normal(8, 2)]
    params[0][:, :2] = params[1][:, 1:3] = 0
    assert [x.shape for x in compact_and_check(apply_fn, params, 3).params] == [
        (3, 4),
        (4, 4),
        (7, 2),
    ]


@pytest.mark.parametrize(
    ("mix", "name"),
    [
        (jax.nn.softmax, "reduce_sum"),
        (jnp.sort, "sort"),
        mark_slow(lambda h: jnp.roll(h, 1, 1), None),
    ],
)
def test_compact_mixing_op_keeps_channels(mix, name):
    layers = [
        [draw_normal(4, 6) * (np.arange(6) % 2), np.zeros(6)],
        [draw_normal(6, 3), draw_normal(3)],
    ]
    small = compact_and_check(lambda p, x: apply_mlp(p, x, mix), layers, 4)
    assert name is None or (small.params[1][0].shape == (6, 3) and name in str(small))


def test_compact_nnx_model():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(4, 6, rngs=rngs),
        nnx.BatchNorm(6, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        nnx.sigmoid,
        nnx.Linear(6, 2, rngs=rngs),
    )
    model.eval()
    model.layers[0].kernel[:, :4] = 0
    graph, state = nnx.split(model)
    small = compact_and_check(lambda state, x: nnx.merge(graph, state)(x), state, 4)
    assert get_compact_shape(small, "layers/4/kernel") == (2, 2)


def test_compact_equinox_model():
    model = eqx.nn.Sequential(
        [
            eqx.nn.Conv2d(1, 4, 3, key=KEY),
            eqx.nn.Lambda(jax.nn.softplus),
            eqx.nn.Lambda(jnp.ravel),
            eqx.nn.Linear(16, 3, key=KEY),
        ]
    )
    model = eqx.tree_at(
        lambda m: m.layers[0].weight, model, replace_fn=lambda w: w.at[1:3].set(0)
    )
    small = compact_and_check(lambda model, x: jax.vmap(model)(x), model, 1, 4, 4)
    assert small.params.layers[3].weight.shape == (3, 8)


@pytest.mark.parametrize(
    "tx",
    [
        jaxreg.sparsify(optax.adam(0.02), 0.75, 400, structure="units", where="*_0/kernel"),
        mark_slow(
            jaxreg.proximal(optax.adam(0.02), jaxreg.GroupLasso(0.01, where="*_0/kernel"))
        ),
    ],
)
def test_compact_after_training_supports_fine_tuning(tx):
    model, x = nn.Sequential([nn.Dense(16), nn.softplus, nn.Dense(1)]), draw_normal(64, 4)

    def loss(params, apply_fn):
        return jnp.mean((apply_fn(params, x)[:, 0] - abs(x[:, 0])) ** 2)

    params = train(tx, model.init(KEY, x), 400, lambda p, _: jax.grad(loss)(p, model.apply))
    dead_count = jaxreg.sparsity_report(params).rows[0].dead_units
    small = compact_and_check(model.apply, params, 4)
    assert dead_count >= 8 and get_compact_shape(small, "params/layers_2/kernel") == (
        16 - dead_count,
        1,
    )
    tuned = train(
        optax.adam(1e-3), small.params, 50, lambda p, _: jax.grad(loss)(p, small.apply)
    )
    assert loss(tuned, small.apply) < loss(params, model.apply)


def test_loaded_model_accepts_lists_and_integers(tmp_path):
    small = jaxreg.compact(lambda w, x: x @ w, jnp.eye(3, 2), jnp.ones((2, 3)))
    small.save(tmp_path)
    loaded = jaxreg.load_compact(tmp_path)
    assert loaded.apply(loaded.params, [[1, 2, 3]]).tolist() == [[1, 2]]


@pytest.mark.slow
def test_saved_model_loads_in_new_process(tmp_path):
    variables, params = init_linen(Cnn("SAME"), 12, 12, 2)
    params["Conv_0"]["kernel"][..., :4] = 0
    small = compact(Cnn("SAME").apply, variables, draw_normal(2, 12, 12, 2))
    small.save(tmp_path / "model")
    np.save(tmp_path / "x.npy", x := draw_normal(5, 12, 12, 2))
    program = """
import numpy as np, jaxreg
model = jaxreg.load_compact("model")
np.save("y.npy", model.apply(model.params, np.load("x.npy")))
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert_close(np.load(tmp_path / "y.npy"), Cnn("SAME").apply(variables, x), 1e-4)
    with pytest.raises(FileExistsError):
        small.save(tmp_path / "model")


def test_save_without_batch_axis(tmp_path):
    layers = [
        [draw_normal(4, 6) * (np.arange(6) % 2), draw_normal(6)],
        [draw_normal(6, 3), draw_normal(3)],
    ]
    compact(apply_mlp, layers, draw_normal(4)).save(tmp_path / "model")
    model = jaxreg.load_compact(tmp_path / "model")
    assert_close(
        model.apply(model.params, draw_normal(4, seed=1)),
        apply_mlp(layers, draw_normal(4, seed=1)),
    )


def test_compact_invalid_arguments_raise():
    layers = [
        [draw_normal(4, 6) * (np.arange(6) % 2), draw_normal(6)],
        [draw_normal(6, 3), draw_normal(3)],
    ]
    calls = iter(range(9))
    with pytest.raises(RuntimeError, match="an output differs"):
        compact(lambda p, x: apply_mlp(p, x) + next(calls), layers, draw_normal(2, 4))
    with pytest.raises(ValueError, match="NaN or inf in 'inputs/0'"):
        compact(apply_mlp, layers, np.full((2, 4), np.nan))
    with pytest.raises(ValueError, match=r"'0/0' has shape \(4, 3\)"):
        compact(apply_mlp, layers, draw_normal(2, 4)).apply(layers, draw_normal(2, 4))


@pytest.mark.parametrize(
    "pool",
    [
        lambda h: h.min(0),
        mark_slow(lambda h: h.max(0)),
        lambda h: jax.lax.reduce_window(h, jnp.inf, jax.lax.min, (2, 1, 1), (1, 1, 1), "VALID")[
            0
        ],
    ],
)
def test_compact_unit_pooled_with_constant_not_folded(pool):
    def apply_fn(w, x):
        hidden = x @ w[0]
        return pool(jnp.stack([hidden, jnp.zeros_like(hidden)])) @ w[1]

    weights, x = [draw_normal(3, 6), draw_normal(6, 2)], draw_normal(5, 3)
    small = compact(apply_fn, weights, jnp.zeros((1, 3)))
    assert_close(small.apply(small.params, x), apply_fn(weights, x), atol=1e-5)
