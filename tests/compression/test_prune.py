"""Tests of `prune` and `pruning_error`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

import jaxreg
from jaxreg import compact, prune, pruning_error
from jaxreg.compression.pruning._unit_selection import select_removed_units
from jaxreg.graph import Graph, find_weight_matmuls
from tests.compression.models import (
    MODELS,
    get_compact_widths,
    get_model,
    sample_correlated,
    sample_normal,
)
from tests.helpers import assert_close, assert_identical, make_cpu_mesh
from tests.marks import mark_slow, mark_slow_except

X, HELD_OUT = sample_correlated(512, 8), sample_correlated(256, 8, seed=5)
LAYER = {"w": sample_normal(8, 8), "b": sample_normal(8)}
NET = {
    "w1": sample_normal(8, 8) / 2,
    "b1": sample_normal(8),
    "w2": sample_normal(8, 8, seed=1),
    "b2": sample_normal(8, seed=1),
}


def apply_layer(p, x):
    return x @ p["w"] + p["b"]


def apply_mlp(p, x):
    return jnp.tanh(x @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]


def compute_error(apply_fn, params, pruned, x=HELD_OUT):
    return float(np.mean((apply_fn(params, x) - apply_fn(pruned, x)) ** 2))


@pytest.mark.slow
def test_refit_does_not_interpolate_when_rows_equal_inputs():
    # Rows are near duplicates, like adjacent pixels, so leave-one-out error is too optimistic.
    params = {
        "w1": sample_normal(40, 128) / 6,
        "b1": sample_normal(128),
        "w2": sample_normal(128, 8),
        "b2": sample_normal(8),
    }
    x = np.repeat(sample_normal(32, 40, seed=1), 2, 0) + 0.2 * sample_normal(64, 40, seed=2)
    held_out = sample_normal(999, 40, seed=3)
    pruned = prune(apply_mlp, params, [x], 0.5, structure="units")
    masked = params | {"w2": params["w2"] * pruned["w2"].any(1, keepdims=True)}
    baseline = compute_error(apply_mlp, params, masked, held_out)
    assert compute_error(apply_mlp, params, pruned, held_out) < 0.8 * baseline


@pytest.mark.slow
def test_residual_branch_ignores_upstream_error_in_unpruned_stream():
    def apply_blocks(p, x):
        return (x := x + apply_mlp(p[0], x)) + apply_mlp(p[1], x)

    params = [NET, jax.tree.map(lambda x: x[::-1], NET)]
    pruned = prune(apply_blocks, params, [X], 0.5, structure="units", per_layer=True)
    expected = prune(
        apply_mlp, params[1], [X + apply_mlp(pruned[0], X)], 0.5, structure="units"
    )
    assert_close(pruned[1], expected, atol=1e-3)


def prune_by_magnitude(w, fraction=0.5):
    return np.where(abs(w) > np.quantile(abs(w), fraction), w, 0)


@pytest.mark.parametrize(
    ("product", "data", "kernel"),
    [
        (lambda w, x: jnp.einsum("oji,bij->ob", w, x), (5, 2, 3), (4, 3, 2)),
        (lambda w, x: jnp.einsum("bthi,hio->btho", x, w), (2, 3, 4, 5), (4, 5, 6)),
        (lambda w, x: jax.lax.conv(x, w, (2, 1), "SAME"), (2, 3, 5, 4), (4, 3, 3, 2)),
        (lambda w, x: jax.lax.conv_transpose(x, w, (2,), "SAME", (2,)), (2, 4, 3), (3, 3, 5)),
        (
            lambda w, x: jax.lax.conv_general_dilated(
                x, w, (1,), [(-1, 2)], feature_group_count=2
            ),
            (2, 4, 6),
            (6, 2, 3),
        ),
    ],
)
def test_weight_matmul_matches_batched_matrix_product(product, data, kernel):
    w, x = sample_normal(*kernel), sample_normal(*data)
    (matmul,) = find_weight_matmuls(Graph.from_function(lambda p, x: product(*p, *x), [w], [x]))
    operands = [matmul.reshape_kernel(w.ravel()[matmul.source.flat_indices]), x]
    result = matmul.op(*[w.ravel()[matmul.source.flat_indices], x][:: 1 - 2 * matmul.side])[0]
    assert_close(
        matmul.reshape_input(jnp.asarray(x)) @ operands[0],
        matmul.reshape_output(result),
        atol=1e-5,
    )
    values = sample_normal(matmul.shape[0], matmul.shape[2])
    assert (matmul.reshape_output(matmul.broadcast_to_output(values)) == values[:, None]).all()


def test_n_of_m_refit_is_least_squares_and_mask_is_near_optimal():
    pruned = prune(apply_layer, LAYER, [X], 0.5, structure="2:4")
    targets, achieved, best = apply_layer(LAYER, X), 0, 0

    def compute_residual(columns, output):
        fit = LinearRegression().fit(X[:, columns], targets[:, output])
        return np.mean((fit.predict(X[:, columns]) - targets[:, output]) ** 2)

    pairs = [list(itertools.combinations(run, 2)) for run in (range(4), range(4, 8))]
    for output in range(8):
        achieved += compute_residual(np.flatnonzero(pruned["w"][:, output]), output) / 8
        best += (
            min(compute_residual([*a, *b], output) for a, b in itertools.product(*pairs)) / 8
        )
    assert achieved <= compute_error(apply_layer, LAYER, pruned, X) < 1.1 * achieved < 3 * best


@pytest.mark.parametrize("target", mark_slow_except([0.0, 0.3, 0.5, 0.9], [0.3]))
def test_zero_count_is_exact(target):
    globally, per_layer = (
        prune(apply_mlp, NET, [X], target, per_layer=x) for x in (False, True)
    )
    assert sum(np.sum(globally[name] == 0) for name in ("w1", "w2")) == round(128 * target)
    assert {np.sum(per_layer[name] == 0) for name in ("w1", "w2")} == {round(64 * target)}


@pytest.mark.slow
def test_error_versus_magnitude_pruning():
    masked = compute_error(
        apply_mlp, NET, NET | {name: prune_by_magnitude(NET[name]) for name in ("w1", "w2")}
    )
    assert compute_error(apply_mlp, NET, prune(apply_mlp, NET, [X], 0.5)) < masked / 5
    for rows in (1, 2):
        pruned = prune(apply_mlp, NET, [X[:rows]], 0.5)
        assert compute_error(apply_mlp, NET, pruned) < 2 * masked


def test_insensitive_layer_gets_higher_sparsity():
    def apply_two_branches(p, x):
        return x @ p["strong"] + 1e-3 * (x @ p["weak"])

    pruned = prune(apply_two_branches, {"strong": NET["w1"], "weak": NET["w1"]}, [X], 0.5)
    assert np.mean(pruned["weak"] == 0) > 0.7


def test_blocks_follow_leaf_axes_of_transposed_kernel():
    pruned = prune(lambda w, x: x @ w.T, LAYER["w"], [X], 0.5, structure=(2, 4))
    counts = (pruned != 0).reshape(4, 2, 2, 4).sum((1, 3))
    assert sorted(counts.ravel()) == [0] * 4 + [8] * 4


@pytest.mark.parametrize("structure", [None, mark_slow("2:4"), mark_slow("units")])
def test_existing_zeros_are_preserved(structure):
    before = NET | {"w2": prune_by_magnitude(NET["w2"], 0.3)}
    pruned = prune(apply_mlp, before, [X], 0.5, structure=structure)
    assert not pruned["w2"][before["w2"] == 0].any()


def test_existing_zeros_beyond_target_are_preserved():
    before = LAYER | {"w": prune_by_magnitude(LAYER["w"], 0.75)}
    assert_close(prune(apply_layer, before, [X], 0.5), before, atol=1e-4)


def test_duplicate_and_constant_units_are_removed_without_error():
    params = NET | {"w1": np.tile(NET["w1"][:, :4], 2), "b1": np.tile(NET["b1"][:4], 2)}
    params["w1"][:, 7] = 0
    pruned = prune(apply_mlp, params, [X], 0.5, structure="units")
    assert compact(apply_mlp, pruned, X[:1]).params["w1"].shape == (8, 4)
    assert compute_error(apply_mlp, params, pruned) < 1e-5


@pytest.mark.parametrize(("units", "width"), [(12, 1), (5, 3)])
def test_unit_selection_matches_greedy_reference(units, width):
    x = np.float64(sample_correlated(100, units * width))
    kernel = np.float64(sample_normal(units * width, 3))
    unit_inputs = np.random.default_rng(0).permutation(units * width).reshape(units, width)
    remaining = set(range(units))

    def compute_residual(unit):
        inputs = x[:, unit_inputs[sorted(remaining - {unit})].ravel()]
        return np.linalg.lstsq(inputs, x @ kernel)[1].sum()

    for _ in range(3):
        remaining.remove(min(remaining, key=compute_residual))
    is_removed = select_removed_units((x.T @ x)[None], kernel[None], unit_inputs, 3)
    assert set(np.flatnonzero(~is_removed)) == remaining


@pytest.mark.parametrize("name", mark_slow_except(MODELS, ["fused attention"]))
def test_compact_removes_pruned_units(name):
    apply_fn, params, x = get_model(name)
    pruned = prune(apply_fn, params, [x], 0.5, structure="units", per_layer=True)
    compacted = compact(apply_fn, pruned, x[:1])
    units = jaxreg.find_units(apply_fn, params, x[:1])
    assert get_compact_widths(units, compacted) == [n // 2 for n in MODELS[name][1]]
    assert compacted.report.flops.after < 0.7 * compacted.report.flops.before
    assert jax.tree.structure(pruned) == jax.tree.structure(params)


@pytest.mark.parametrize("name", ["nnx", "equinox"])
@pytest.mark.slow
def test_unstructured_pruning_across_frameworks(name):
    apply_fn, params, x = get_model(name)
    pruned = prune(apply_fn, params, [x[:48]], 0.5, per_layer=True)
    report = pruning_error(apply_fn, params, pruned, [x[48:]])
    assert {x.zeros for x in report.layers.values()} == {0.5} and report.output < 0.4


def test_scanned_stack_matches_unrolled_layers():
    def apply_block(x, p):
        return x + apply_mlp(p, x), None

    stack = jax.tree.map(lambda x: np.stack([x, x[::-1] / 2]), NET)
    unstacked = [jax.tree.map(lambda x, i=i: x[i], stack) for i in range(2)]
    scanned = prune(lambda p, x: jax.lax.scan(apply_block, x, p)[0], stack, [X], 0.5)
    unrolled = prune(
        lambda p, x: apply_block(apply_block(x, p[0])[0], p[1])[0], unstacked, [X], 0.5
    )
    assert_close(scanned, jax.tree.map(lambda *x: np.stack(x), *unrolled), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "target"), [mark_slow("resnet", 0.4), mark_slow("resnet", 0.8)]
)
def test_flops_target_is_met(name, target):
    apply_fn, params, x = get_model(name)
    pruned = prune(apply_fn, params, [x], target, structure="units", share_of="flops")
    before, after = compact(apply_fn, pruned, x[:1]).report.flops
    assert 1 - after / before == pytest.approx(target, abs=0.02)


def test_flops_target_on_two_layers():
    pruned = prune(apply_mlp, NET, [X], 0.5, structure="units", share_of="flops")
    assert np.count_nonzero(pruned["w2"].any(1)) == 4


@pytest.mark.parametrize("length", [mark_slow(6), 4])
@pytest.mark.parametrize(
    "order",
    ["batch first", mark_slow("time first"), mark_slow("flat"), mark_slow("flat time first")],
)
def test_mask_excludes_padding(order, length):
    def apply_fn(p, x, is_valid):
        x = x.swapaxes(0, 1) if "time" in order else x
        return apply_layer(p, x.reshape(-1, 8) if "flat" in order else x)

    is_valid = np.arange(length) < np.array([[1], [4], [3], [3]])
    x = X[: 4 * length].reshape(4, length, 8)
    batch = np.where(is_valid[..., None], x, np.nan), is_valid
    pruned = prune(
        apply_fn, LAYER, [batch], 0.5, mask=lambda x, is_valid: is_valid, structure="2:4"
    )
    expected = prune(apply_layer, LAYER, [x[is_valid]], 0.5, structure="2:4")
    assert np.mean((pruned["w"] == 0) == (expected["w"] == 0)) > 0.8
    batch = np.where(is_valid[..., None], x, 100), is_valid
    repadded = prune(
        apply_fn, LAYER, [batch], 0.5, mask=lambda x, is_valid: is_valid, structure="2:4"
    )
    assert_close(repadded, pruned, atol=1e-4)


@pytest.mark.slow
def test_mask_excludes_padded_outputs_from_allocation_and_error():
    def apply_fn(p, x, is_valid):
        hidden = jnp.tanh(x @ p["w1"])
        context = jnp.mean(hidden, 1, keepdims=True, where=is_valid[..., None])
        return ((context * x) @ p["w2"]).sum(2)

    x, results = X[:48].reshape(8, 6, 8), []
    is_valid = np.arange(6) < np.array([[1], [2], [3], [6]] * 2)
    for fill in (0, 50):
        batches = [(np.where(is_valid[..., None], x, fill), is_valid)]
        options = {"mask": lambda x, is_valid: is_valid}
        pruned = prune(apply_fn, NET, batches, 0.5, **options)
        results.append(
            (pruned, pruning_error(apply_fn, NET, pruned, batches, **options).output)
        )
    assert_close(*results, atol=1e-4)


@pytest.mark.slow
def test_normalized_head_is_removed_without_nan():
    def apply_fn(p, x):
        heads = (x @ p["w1"]).reshape(len(x), 4, 2)
        heads /= jnp.linalg.norm(heads, axis=2, keepdims=True)
        return heads.reshape(len(x), 8) @ p["w2"]

    pruned = prune(apply_fn, NET, [X], 0.5, structure="units")
    assert np.isfinite(apply_fn(pruned, X)).all()
    assert compact(apply_fn, pruned, X[:1]).params["w1"].shape == (8, 4)


@pytest.mark.slow
def test_batch_types_and_uneven_sizes():
    expected = prune(apply_layer, LAYER, [X], 0.5)
    for batch in (X.tolist(), np.float64(X), pd.DataFrame(X), (jnp.asarray(X),)):
        assert_close(prune(apply_layer, LAYER, [batch], 0.5), expected, atol=1e-5)
    uneven = prune(apply_layer, LAYER, [X[:500], X[:0], X[500:]], 0.5)
    baseline = compute_error(apply_layer, LAYER, expected)
    assert compute_error(apply_layer, LAYER, uneven) < 1.3 * baseline


def test_dtypes_are_preserved_and_params_unmodified():
    params = {"w1": np.float64(NET["w1"]), "b1": NET["b1"].copy()}
    params |= {name: jnp.asarray(NET[name], jnp.bfloat16) for name in ("w2", "b2")}
    before = jax.tree.map(lambda x: x.copy(), params)
    pruned = prune(apply_mlp, params, [X], 0.5)
    assert jax.tree.map(lambda x: (type(x), x.dtype), pruned) == jax.tree.map(
        lambda x: (type(x), x.dtype), params
    )
    assert_identical(params, before)


def test_sharding_is_preserved():
    sharding = jax.NamedSharding(make_cpu_mesh((4,), ("model",)), jax.P(None, "model"))
    params = LAYER | {"w": jax.device_put(LAYER["w"], sharding)}
    pruned = prune(apply_layer, params, [X], 0.5)
    assert pruned["w"].sharding == sharding
    assert_close(pruned, prune(apply_layer, LAYER, [X], 0.5), atol=1e-5)


@pytest.mark.parametrize(
    "postprocess",
    [
        lambda y: y.argmax(1),
        lambda y: jax.lax.while_loop(lambda y: y.max() > 1, lambda y: y / 2, y),
    ],
)
def test_non_differentiable_model(postprocess):
    pruned = prune(lambda p, x: postprocess(apply_layer(p, x)), LAYER, [X], 0.5)
    baseline = compute_error(apply_layer, LAYER, prune(apply_layer, LAYER, [X], 0.5))
    assert compute_error(apply_layer, LAYER, pruned) < 1.5 * baseline


def apply_tied_embedding(p, tokens):
    return apply_layer(p, p["embedding"][tokens]) @ p["embedding"].T


def test_unsupported_leaf_is_reported_and_unchanged(caplog, capsys):
    params = LAYER | {"embedding": sample_normal(20, 8)}
    pruned = prune(apply_tied_embedding, params, [np.arange(20)], 0.5, progress=True)
    assert "skips 'embedding': it is used by more than one operation" in caplog.text
    assert pruned["embedding"] is params["embedding"] and np.mean(pruned["w"] == 0) == 0.5
    assert "1/1" in capsys.readouterr().err


def test_pruning_error_matches_direct_computation():
    pruned = NET | {"w1": prune_by_magnitude(NET["w1"])}

    def compute_relative_error(function):
        dense, sparse = function(NET, HELD_OUT), function(pruned, HELD_OUT)
        return np.sqrt(np.mean((dense - sparse) ** 2) / dense.var(0).mean())

    report = pruning_error(apply_mlp, NET, pruned, [HELD_OUT[:100], HELD_OUT[100:]])
    assert_close(
        report.layers["w1"].error, compute_relative_error(lambda p, x: x @ p["w1"]), 1e-4
    )
    assert_close(
        [report.layers["w2"].error, report.output],
        [compute_relative_error(apply_mlp)] * 2,
        1e-4,
    )
    assert [x.zeros for x in report.layers.values()] == [0.5, 0]


def run_prune(batches=(X,), target=0.5, apply_fn=apply_mlp, params=NET, **options):
    return prune(apply_fn, params, batches, target, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": []}, "no batches"),
        ({"batches": iter([X])}, "one-shot iterator"),
        ({"batches": X}, r"pass \[x\]"),
        ({"batches": [X * np.nan]}, "Batch 0 has NaN"),
        ({"apply_fn": lambda p, x: apply_mlp(p, jnp.log(x))}, "reach 'w1' contain NaN"),
        ({"params": NET | {"b1": NET["b1"] * np.inf}}, "NaN or inf in 'b1'"),
        ({"target": 1.0}, "target must be"),
        ({"target": 0.95, "structure": "units"}, "exceeds the maximum"),
        ({"target": 0.7, "where": "w1", "share_of": "flops"}, "exceeds the maximum"),
        ({"target": 0.3, "structure": "2:4"}, "means target=0.5"),
        ({"structure": "3:6"}, "does not divide 'w1'"),
        ({"structure": (3, 3)}, "does not divide 'w1'"),
        ({"structure": "heads"}, "no heads"),
        ({"structure": "units", "where": "w2"}, "own outputs"),
        ({"where": "b1"}, "no supported kernel. 'b1'"),
        ({"mask": lambda x: np.ones(3)}, r"mask has shape \(3,\)"),
        ({"mask": lambda x: x[:, 0] > 99}, "every position as padding"),
        ({"target": 0.01, "structure": "units"}, "less than one unit"),
        ({"share_of": "time"}, "share_of must be"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run_prune(**options)
