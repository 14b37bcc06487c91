"""Tests of `sparsify` and `keep_zeros`: counts of zeros, patterns and invalid arguments."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from jaxreg import keep_zeros, sparsify
from tests.helpers import (
    apply_step,
    assert_close,
    assert_identical,
    compute_squared_error,
    make_regression,
    train,
)
from tests.marks import mark_slow

STEPS = 60


def make_params(dtype=jnp.float32, scales=(1, 1)):
    rng = np.random.default_rng(0)
    return {
        name: {
            "kernel": jnp.asarray(scale * rng.normal(size=shape), dtype),
            "bias": jnp.ones(shape[-1], dtype),
        }
        for name, shape, scale in zip("ab", [(3, 8, 12), (24, 20)], scales, strict=True)
    }


def sample_gradient(params, step):
    """Index a table of NumPy noise, since JAX's generator is slow to compile for each leaf."""
    rng = np.random.default_rng(1)
    return jax.tree.map(
        lambda x: jnp.asarray(rng.normal(size=(STEPS, *x.shape)), x.dtype)[step % STEPS], params
    )


def get_zero_masks(params):
    return [np.asarray(layer["kernel"]) == 0 for layer in params.values()]


def run_sparsify(target, params=None, steps=STEPS, gradient=sample_gradient, **options):
    params = make_params() if params is None else params
    run = build_trainer(None if isinstance(target, jax.Array) else target, gradient, **options)
    return run(params, steps, target)


@functools.cache
def build_trainer(static_target, gradient, **options):
    """Return a training loop that compiles once for all step counts and parameter values."""

    @jax.jit
    def run_steps(params, step_count, traced_target):
        target = traced_target if static_target is None else static_target
        tx = sparsify(optax.sgd(0.02, momentum=0.9), target, STEPS, **options)

        def run_step(index, carry):
            return apply_step(tx, *carry, gradient(carry[0], index))

        return jax.lax.fori_loop(0, step_count, run_step, (params, tx.init(params)))[0]

    return run_steps


@pytest.mark.parametrize(
    "dtype", [jnp.float32, mark_slow(jnp.bfloat16), mark_slow(jnp.float16)]
)
def test_zero_count_is_exact_and_mask_stays_fixed(dtype):
    final, later = (
        run_sparsify(0.777, make_params(dtype), steps) for steps in (STEPS, 10 * STEPS)
    )
    assert sum(x.sum() for x in get_zero_masks(final)) == round(0.777 * 768)
    assert_identical(get_zero_masks(later), get_zero_masks(final))
    assert (later["a"]["kernel"] != final["a"]["kernel"]).any()


@pytest.mark.parametrize("value", [1.0, mark_slow(0.0)])
def test_ties_and_traced_targets(value):
    params = optax.tree.full_like(make_params(), value)
    targets = [0, 0.1, 0.5, 0.9, 0.997]
    run_without_gradient = jax.vmap(
        lambda t: run_sparsify(t, params, gradient=lambda p, _: optax.tree.zeros_like(p))
    )
    counts = sum(
        x.reshape(5, -1).sum(1)
        for x in get_zero_masks(run_without_gradient(jnp.array(targets)))
    )
    assert counts.tolist() == [round(t * 768) for t in targets]


@pytest.mark.slow
def test_global_budget_keeps_minimum_density_per_leaf():
    unbalanced = make_params(scales=(1e4, 1))
    large, small = get_zero_masks(run_sparsify(0.9, unbalanced))
    assert large.mean() < 0.8 < 0.97 < small.mean() < 1
    assert [np.sum(~x) for x in get_zero_masks(run_sparsify(0.9999, unbalanced))] == [1, 1]
    assert large.sum() + small.sum() == round(0.9 * 768)
    assert [x.sum() for x in get_zero_masks(run_sparsify(0.9, unbalanced, per_layer=True))] == [
        259,
        432,
    ]


@pytest.mark.parametrize(("structure", "kept", "run"), [("2:4", 2, 4), mark_slow("1:8", 1, 8)])
def test_n_of_m_runs_follow_input_axis(structure, kept, run):
    for params in (make_params(), optax.tree.ones_like(make_params())):
        for zeros in get_zero_masks(run_sparsify(1 - kept / run, params, structure=structure)):
            assert ((~zeros).swapaxes(-1, -2).reshape(-1, run).sum(1) == kept).all()


def test_blocks_are_pruned_whole():
    zeros = get_zero_masks(run_sparsify(0.75, structure=(2, 4)))
    assert sum(x.sum() for x in zeros) == 0.75 * 768
    for x in zeros:
        assert set(x.reshape(-1, 2, x.shape[-1] // 4, 4).sum((1, 3)).ravel()) == {0, 8}


def test_units_reach_target():
    result = run_sparsify(0.75, structure="units", where="*/kernel")
    total = jaxreg.sparsity_report(result).total
    assert (total.fraction, total.dead_units) == (0.75, 24)


def make_mlp_params(*widths):
    rng = np.random.default_rng(0)
    return {
        f"layer{i}": {
            "kernel": rng.normal(size=shape).astype(np.float32),
            "bias": jnp.ones(shape[1]),
        }
        for i, shape in enumerate(itertools.pairwise(widths))
    }


@pytest.mark.slow
def test_units_skip_output_layer():
    params = make_mlp_params(40, 30, 20, 5)
    params["layer2"]["kernel"] *= 0.01
    report = jaxreg.sparsity_report(run_sparsify(0.6, params, structure="units"))
    assert report.rows[-1].dead_units == 0
    assert abs(report.fraction - 0.6) < 0.02


def test_dead_unit_bias_is_frozen():
    final, later = (
        run_sparsify(0.5, steps=n, structure="units", where="*/kernel")["b"]
        for n in (STEPS, 2 * STEPS)
    )
    is_dead = (final["kernel"] == 0).all(0)
    assert is_dead.any()
    assert_identical(final["bias"] == later["bias"], is_dead)


def test_smallest_kept_weight_is_not_shrunk_to_zero():
    tx, w = sparsify(optax.sgd(0.1), 0.5, steps=1), jnp.array([2.0, -1.0, 0.0, 3.0])
    assert_close(
        apply_step(tx, w, tx.init(w), jnp.zeros(4))[0], np.array([2, 0, 0, 3]), rtol=0.02
    )


def test_regression_recovers_true_support():
    x, y = make_regression(200, 100, 10)
    gradient = jax.grad(lambda p: compute_squared_error(p, x, y).mean())
    tx = sparsify(optax.adam(optax.cosine_decay_schedule(0.03, 500)), 0.9, 500)
    result = train(tx, {"w": jnp.zeros(100), "b": jnp.zeros(())}, 500, lambda p, _: gradient(p))
    assert np.flatnonzero(result["w"]).tolist() == list(range(10))
    _, (minimum_error,), *_ = np.linalg.lstsq(np.c_[x[:, :10], np.ones(200)], y)
    assert 2 * compute_squared_error(result, x, y).sum() < 1.05 * minimum_error


def test_update_has_no_sort_and_state_has_one_copy():
    tx, params = sparsify(optax.sgd(0.1), 0.9, 1000), make_params()
    state = tx.init(params)
    assert 768 < optax.tree.size(state) < 780
    assert "stablehlo.sort" not in jax.jit(tx.update).lower(params, state, params).as_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": 1.0}, r"target must be in \[0, 1\)"),
        ({"target": -0.1}, "target"),
        ({"steps": 0}, "steps"),
        ({"structure": "2:4", "target": 0.9}, "means target=0.5"),
        ({"structure": "8:16"}, "does not divide 'a/kernel'"),
        ({"structure": (4, 3)}, "does not divide 'b/kernel'"),
        ({"structure": "4:2"}, "structure must be"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        sparsify(optax.sgd(0.1), **{"target": 0.5, "steps": 10} | options).init(make_params())


def test_keep_zeros_masks_stored_momentum():
    tx, w = keep_zeros(optax.sgd(0.1, momentum=0.9)), jnp.array([0.0, 1.0])
    w, _ = apply_step(tx, w, optax.tree.set(tx.init(w), trace=jnp.ones(2)), jnp.zeros(2))
    assert_close(w, np.array([0, 0.91]), atol=0)


def test_keep_zeros_trains_nonzero_weights():
    sparse = run_sparsify(0.777)
    result = train(keep_zeros(optax.adamw(0.1)), sparse, 20, sample_gradient)
    assert_identical(get_zero_masks(result), get_zero_masks(sparse))
    assert np.mean(result["b"]["kernel"] != sparse["b"]["kernel"]) > 0.1
