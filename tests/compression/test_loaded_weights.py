"""`sparsify` and `keep_zeros` on weights that are loaded or edited after `init`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from jaxreg import keep_zeros, sparsify
from jaxreg.compression.pruning._latent_pruners import LatentPruner, NOfMPruner
from tests.compression.models import sample_normal
from tests.helpers import apply_step, assert_close, assert_identical, train
from tests.marks import mark_slow

STEPS = 200
STRUCTURES = [None, "2:4", mark_slow((2, 2)), "units"]
INITIAL, LOADED = {"kernel": sample_normal(8, 8)}, {"kernel": sample_normal(8, 8, seed=1)}


@functools.cache
def build_trainer(structure):
    """Return the transformation, and a function that applies updates with a zero gradient."""
    tx = sparsify(optax.sgd(0.1), 0.5, STEPS, structure=structure)

    @jax.jit
    def run_steps(params, state, step_count):
        grads = optax.tree.zeros_like(params)
        return jax.lax.fori_loop(
            0, step_count, lambda _, carry: apply_step(tx, *carry, grads), (params, state)
        )

    return tx, run_steps


@pytest.mark.parametrize("structure", STRUCTURES)
def test_weights_loaded_before_first_update_replace_initial_ones(structure):
    tx, run_steps = build_trainer(structure)
    loaded = {"kernel": np.where(LOADED["kernel"] > -1, np.float32(15), 0)}
    for params in (loaded, LOADED):
        result = run_steps(params, tx.init(INITIAL), STEPS)
        assert_identical(result, run_steps(params, tx.init(params), STEPS))
    first, _ = run_steps(loaded, tx.init({"kernel": 1e-4 * INITIAL["kernel"]}), 1)
    assert first["kernel"].max() > 0.14
    assert_close(run_steps(loaded, tx.init(INITIAL), 1)[1].latent["kernel"].max(), 15)


@pytest.mark.parametrize("scale", [100, 0.01])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_weights_loaded_during_run_decide_result(structure, scale):
    tx, run_steps = build_trainer(structure)
    loaded = {"kernel": np.float32(scale) * LOADED["kernel"]}
    _, state = run_steps(INITIAL, tx.init(INITIAL), 97)
    expected, _ = run_steps(loaded, tx.init(loaded), STEPS)
    assert_close(run_steps(loaded, state, STEPS)[0], expected, rtol=1e-4)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_weights_set_to_zero_during_run_are_not_restored(structure):
    tx, run_steps = build_trainer(structure)
    params, state = run_steps(INITIAL, tx.init(INITIAL), 97)
    is_cleared = np.asarray(params["kernel"] != 0) & (np.arange(8) < 4)
    edited = {"kernel": np.where(is_cleared, 0, params["kernel"])}
    assert is_cleared.any()
    assert not np.asarray(run_steps(edited, state, 1)[1].latent["kernel"])[is_cleared].any()


@pytest.mark.parametrize("structure", STRUCTURES)
def test_weights_loaded_after_pattern_is_fixed_keep_pattern(structure):
    tx, run_steps = build_trainer(structure)
    params, state = run_steps(INITIAL, tx.init(INITIAL), STEPS)
    expected = np.where(np.asarray(params["kernel"]) == 0, 0, LOADED["kernel"])
    assert_close(run_steps(LOADED, state, 1)[0]["kernel"], expected, atol=0)


def test_loaded_nan_propagates():
    tx, run_steps = build_trainer(None)
    _, state = run_steps(INITIAL, tx.init(INITIAL), 97)
    result, _ = run_steps({"kernel": np.full((8, 8), np.nan, np.float32)}, state, 1)
    assert np.isnan(result["kernel"]).all()


@pytest.mark.parametrize(
    ("structure", "dtype", "tolerance"),
    [
        mark_slow(None, jnp.float32, 1e-5),
        (None, jnp.bfloat16, 0.01),
        mark_slow("2:4", jnp.float32, 1e-5),
        mark_slow("2:4", jnp.float16, 0.01),
        mark_slow("units", jnp.bfloat16, 0.01),
    ],
)
def test_optimizer_updates_are_not_adopted_as_loads(structure, dtype, tolerance, monkeypatch):
    def run_training(steps):
        tx = sparsify(optax.sgd(0.01), 0.5, steps, structure=structure)
        grads = jnp.asarray(sample_normal(STEPS, 8, 8, seed=2), dtype)
        params = {"kernel": jnp.asarray(INITIAL["kernel"], dtype)}
        return train(tx, params, STEPS, lambda _, step: {"kernel": grads[step]})

    result = run_training(STEPS)
    for pruner_class in (LatentPruner, NOfMPruner):
        monkeypatch.setattr(pruner_class, "adopt_weights", lambda self, latent, cutoffs: latent)
    # A float has its own entry in the jit cache, so the patched method is traced.
    assert_close(result, run_training(float(STEPS)), rtol=tolerance)


def test_constraint_after_sparsify_does_not_compound_shrinkage():
    constraint = jaxreg.shrink(jaxreg.MaxNorm(15, axis=(0, 1)), 1)
    tx, optimum = (
        optax.chain(sparsify(optax.sgd(0.01), 0.8, 400), constraint),
        sample_normal(32, 32),
    )
    result = np.asarray(train(tx, 0.3 * optimum[::-1], 400, lambda w, _: w - optimum))
    expected = np.where(abs(optimum) > np.quantile(abs(optimum), 0.8), optimum, 0)
    assert np.vdot(result, optimum) > 0.99 * 15 * np.linalg.norm(expected)


@pytest.mark.parametrize("initial", [[1, 1, 1, 1], [0, 0, 0, 0], [1, 0, 1, 0], [0, 1, 1, 1]])
def test_keep_zeros_reads_pattern_of_loaded_weights(initial):
    tx, loaded = keep_zeros(optax.sgd(1.0)), np.float32([0, 15, 0, 15])
    result, _ = apply_step(tx, loaded, tx.init(np.float32(initial)), np.ones(4, np.float32))
    assert result.tolist() == [0, 14, 0, 14]


def test_keep_zeros_follows_later_load_but_not_trained_zeros():
    tx, grads = keep_zeros(optax.sgd(1.0)), np.ones(3, np.float32)
    params, state = apply_step(tx, np.float32([0, 1, 5]), tx.init(grads), grads)
    params, state = apply_step(tx, params, state, grads)
    assert params.tolist() == [0, -1, 3]
    assert apply_step(tx, np.float32([5, 5, 0]), state, grads)[0].tolist() == [4, 4, 0]
