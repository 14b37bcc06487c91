"""Tests of `find_units`, and of the functions that take its result."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from jaxreg import GroupLasso, compact, find_units, sparsify
from tests.compression.models import (
    KEY,
    MODELS,
    apply_mlp,
    build_linen_model,
    get_compact_widths,
    get_model,
    sample_normal,
)
from tests.helpers import assert_close, assert_identical
from tests.marks import mark_slow, mark_slow_except


def find_model_units(name):
    apply_fn, params, x = get_model(name)
    return find_units(apply_fn, params, x[:1])


def get_set_sizes(units):
    return [x.size for x in units.sets]


def run_updates(tx, params, steps, grads=None):
    def run_step(carry, _):
        params, state = carry
        gradient = optax.tree.zeros_like(params) if grads is None else grads(params)
        updates, state = tx.update(gradient, state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.jit(lambda p: jax.lax.scan(run_step, (p, tx.init(p)), length=steps)[0][0])(
        params
    )


def compact_and_get_widths(apply_fn, params, x):
    """Compact the model, check its outputs, and return the sizes of its unit sets."""
    compacted = compact(apply_fn, params, x[:1])
    assert_close(compacted.apply(compacted.params, x[:3]), apply_fn(params, x[:3]), atol=1e-4)
    return get_compact_widths(find_units(apply_fn, params, x[:1]), compacted)


@pytest.mark.parametrize("name", mark_slow_except(MODELS, list(MODELS)[:-3]))
def test_unit_set_sizes(name):
    assert get_set_sizes(find_model_units(name)) == MODELS[name][1]


def test_residual_sum_ties_kernels_and_norms_without_statistics():
    roles = {
        x.path.removeprefix("params/"): x.role
        for x in find_model_units("resnet").sets[0].slices
    }
    assert roles == {
        **dict.fromkeys(["Conv_0/kernel", "Conv_2/kernel"], "makes"),
        **{f"BatchNorm_{i}/{name}": "adjusts" for i in (0, 2) for name in ("bias", "scale")},
        **dict.fromkeys(["Conv_1/kernel", "Conv_3/kernel", "Conv_5/kernel"], "reads"),
    }


def test_result_compares_by_value_and_depends_only_on_shapes():
    apply_fn, params, x = get_model("stacked")
    other = find_units(apply_fn, jax.eval_shape(lambda: params), x[:7])
    assert other == find_model_units("stacked") != find_model_units("attention")
    assert hash(other) == hash(find_model_units("stacked"))
    assert "out/kernel[2]" in str(other) and "LayerNorm" in str(other).splitlines()[-1]


@pytest.mark.parametrize("name", ["gated", "resnet", "branches", "fused attention", "stacked"])
@pytest.mark.slow
def test_sparsify_per_layer_halves_each_set(name):
    apply_fn, params, x = get_model(name)
    state = {k: v for k, v in params.items() if k != "params"}
    units = find_units(lambda p, x: apply_fn({"params": p} | state, x), params["params"], x[:1])
    tx = sparsify(optax.adam(1e-2), 0.5, 10, structure=units, per_layer=True)
    grads = jax.grad(lambda p: jnp.mean((apply_fn({"params": p} | state, x[:8]) - 1) ** 2))
    trained = {"params": run_updates(tx, params["params"], 14, grads)} | state
    assert compact_and_get_widths(apply_fn, trained, x) == [n // 2 for n in MODELS[name][1]]


def test_sparsify_global_target_leaves_kept_weights_unchanged():
    apply_fn, params, x = get_model("mlp")
    result = run_updates(
        sparsify(optax.sgd(0), 0.5, 3, structure=find_model_units("mlp")), params, 3
    )
    assert sum(compact_and_get_widths(apply_fn, result, x)) == 14
    assert_close(
        result, jax.tree.map(lambda new, old: jnp.where(new == 0, 0, old), result, params)
    )
    assert_identical(result["params"]["Dense_0"]["bias"], params["params"]["Dense_0"]["bias"])


@pytest.mark.slow
def test_where_and_freezing_exclude_whole_sets():
    (apply_fn, params, x), units = get_model("mlp"), find_model_units("mlp")
    frozen = optax.selective_transform(optax.sgd(0), freeze_mask=jaxreg.mask(params, "*_2/*"))
    for tx in (
        sparsify(optax.sgd(0), 0.5, 3, structure=units, where="*_1/kernel"),
        sparsify(frozen, 0.5, 3, structure=units),
    ):
        assert compact_and_get_widths(apply_fn, run_updates(tx, params, 3), x) == [16, 6]


@pytest.mark.slow
def test_fit_trains_and_resumes_with_units(tmp_path):
    apply_fn, params, x = get_model("mlp")
    tx = sparsify(optax.adam(1e-2), 0.5, 8, structure=find_model_units("mlp"), per_layer=True)
    for epochs in (3, 8):
        run = jaxreg.fit(
            lambda p, x, key: jnp.sum((apply_fn(p, x) - 1) ** 2, 1),
            *(params, tx, x),
            **{"key": KEY, "epochs": epochs, "checkpoint_dir": tmp_path},
        )
    assert compact_and_get_widths(apply_fn, run.params, x) == [8, 6]


def test_group_lasso_value_and_prox_match_closed_form():
    def apply_net(p, x):
        return (jax.nn.relu(x @ p["a"] + p["b"]) * (x @ p["g"])) @ p["out"]

    params = {"a": np.float32([[1, 0.1]]), "b": np.float32([2, 0]), "g": np.float32([[2, 0]])}
    params["out"] = np.ones((2, 1), np.float32)
    units = find_units(apply_net, params, np.ones(1, np.float32))
    assert_close(GroupLasso(2, units)(params), 2 * 3**0.5 * 3.1)
    unweighted = GroupLasso(2, units, group_weights=None)
    expected = {name: x * np.float32([2 / 3, 0]) for name, x in params.items()}
    assert_close(unweighted.prox(params, 0.5), expected | {"out": params["out"]})
    assert "tied units" in str(jaxreg.explain(params, unweighted))


@pytest.mark.parametrize("name", ["mlp", mark_slow("attention")])
def test_group_lasso_zeroes_units_for_compact(name):
    apply_fn, params, x = get_model(name)
    tx = jaxreg.proximal(optax.adam(0.02), GroupLasso(0.02, find_model_units(name)))
    grads = jax.grad(lambda p: jnp.mean((apply_fn(p, x) - x[..., :4]) ** 2))
    compacted = compact(apply_fn, run_updates(tx, params, 400, grads), x[:1])
    assert compacted.report.parameters.after < 0.7 * compacted.report.parameters.before


@pytest.mark.parametrize(
    ("layer", "shape", "inputs"),
    [
        (nn.Einsum((4, 8), "bi,oi->bo"), (2, 8), 1),
        mark_slow(nn.Einsum((3, 8, 3), "bi,hid->bhd"), (2, 8), 1),
        mark_slow(nn.DenseGeneral((4, 1)), (2, 4), 0),
        mark_slow(nn.ConvTranspose(4, (2,), transpose_kernel=True), (2, 3, 8), 2),
    ],
)
def test_traced_layout_sets_input_axis(layer, shape, inputs):
    params = layer.init(KEY, x := sample_normal(*shape))
    tx = sparsify(
        optax.sgd(0), 0.5, 2, structure="2:4", layout=find_units(layer.apply, params, x)
    )
    kernel = np.moveaxis(run_updates(tx, params, 2)["params"]["kernel"], inputs, -1)
    assert (np.count_nonzero(kernel.reshape(-1, 4), axis=1) == 2).all()


def test_traced_layout_sets_head_and_stack_axes():
    _, params, _ = get_model("stacked")
    (block,) = params["params"].values()
    kernel = block["MultiHeadDotProductAttention_0"]["out"]["kernel"]
    options = {
        "where": "*/out/kernel",
        "layout": find_model_units("stacked"),
        "group_weights": None,
    }
    assert_close(
        GroupLasso(1, "heads", **options)(params), np.sqrt((kernel**2).sum((2, 3))).sum()
    )


@pytest.mark.parametrize(
    "loop", mark_slow_except(["scan", "reversed", "index", "list"], ["scan"])
)
def test_compact_aligns_dead_units_across_stack(loop, tmp_path):
    def apply_layer(x, p):
        return x + (jax.nn.sigmoid(x @ p["up"] + p["b"]) @ p["down"] + p["c"]), x.sum(1)

    def apply_net(p, x):
        if loop in ("scan", "reversed"):
            x, sums = jax.lax.scan(apply_layer, x, p, reverse=loop == "reversed")
            return x, sums.T
        p = {name: list(x) for name, x in p.items()} if loop == "list" else p
        for i in range(3):
            x, _ = apply_layer(x, {name: stack[i] for name, stack in p.items()})
        return x

    shapes = {"up": (3, 4, 6), "b": (3, 6), "down": (3, 6, 4), "c": (3, 4)}
    params = {name: sample_normal(*shape, seed=len(name)) for name, shape in shapes.items()}
    for i, dead in enumerate([[0, 1], [2, 5], [1, 3, 4]]):
        params["up"][i][:, dead] = 0
    before, x = jax.tree.map(np.copy, params), sample_normal(5, 4)
    compacted = compact(apply_net, params, x[:1])
    assert compacted.params["up"].shape == (3, 4, 4)
    compacted.save(tmp_path)
    for model in (
        compacted,
        jaxreg.load_compact(tmp_path),
        jaxreg.load_compact(tmp_path, apply_net),
    ):
        assert_close(model.apply(model.params, x), apply_net(params, x), atol=1e-5)
    assert_identical(params, before)


def init_optimizer(tx, name="mlp", select_subtree=lambda params: params):
    return tx.init(select_subtree(get_model(name)[1]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: find_units(*get_model("mlp")[:2]), "needs example inputs"),
        (
            lambda: init_optimizer(
                sparsify(optax.sgd(0), 0.5, 2, structure=find_model_units("mlp")),
                select_subtree=lambda p: p["params"],
            ),
            "same tree that is trained",
        ),
        (
            lambda: GroupLasso(1, layout=find_model_units("mlp"))(
                get_model("mlp")[1]["params"]
            ),
            "same tree that is trained",
        ),
        (
            lambda: GroupLasso(1, find_model_units("mlp"))(build_linen_model(apply_mlp, 5)[1]),
            r"in shape \(5, 16\)",
        ),
        (
            lambda: GroupLasso(1, find_model_units("gated"), where="*_1/kernel")(
                get_model("gated")[1]
            ),
            "are tied",
        ),
        (
            lambda: GroupLasso(1, find_model_units("mlp"), where="*_0/kernel")(
                get_model("mlp")[1]
            ),
            "own outputs",
        ),
        (
            lambda: (GroupLasso(1, find_model_units("mlp")) + jaxreg.L1(1)).prox(
                get_model("mlp")[1], 1
            ),
            "closed-form",
        ),
        (
            lambda: GroupLasso(1, find_model_units("mlp"), group_weights=[1, 2]),
            "'sqrt_size' or None",
        ),
        (lambda: jaxreg.MaxNorm(1, find_model_units("mlp")), "as layout="),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
