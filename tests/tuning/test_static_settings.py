"""Settings that the user's code needs as Python numbers."""

import gc

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from jaxreg import between
from jaxreg._core import _weak_cache
from jaxreg.tuning import _static_settings
from tests.helpers import assert_close
from tests.training.problem import compute_plain_loss, run_fit, run_grid_search


def make_warmup_tx(setting):
    schedule = optax.warmup_cosine_decay_schedule(0, setting["peak"], 5, 48)
    return jaxreg.proximal(optax.adam(schedule), jaxreg.L1(setting["l1"]))


def test_static_range_runs_equal_fit_and_release_programs(monkeypatch):
    def make_tx(setting):
        cache_sizes.append(len(_weak_cache._CACHES))
        return make_warmup_tx(setting)

    monkeypatch.setattr(_static_settings, "_MAX_COMPILED_VALUES", 1)
    gc.collect()
    space = {"peak": between(0.01, 1, log=True, off=None, static=True), "l1": between(0, 1)}
    cache_sizes = []
    result = run_grid_search(make_tx=make_tx, strengths=space, trials=4, diagnose=False)
    run = run_fit(tx=make_warmup_tx(result.best_strength))
    assert_close(result.scores[result.best_index], run.history["validation_loss"][-1], 1e-4)
    assert max(cache_sizes) - cache_sizes[0] <= 2 and len(set(result.scores)) == 4


def test_static_list_may_choose_optimizer_and_compiles_once_per_value():
    def make_tx(setting):
        assert type(setting["adam"]) is bool
        tx = optax.adam(0.1) if setting["adam"] else optax.sgd(0.1)
        return jaxreg.proximal(tx, jaxreg.L1(setting["l1"]))

    def loss_fn(params, batch, key):
        training_traces.extend([key] * (key is not None))
        return compute_plain_loss(params, batch, key)

    grid, training_traces = jaxreg.grid(l1=[0.01, 0.1, 1], adam=[False, True]), []
    result = run_grid_search(loss_fn, make_tx, strengths=grid, static="adam")
    assert len(training_traces) == 1 + 2 * 2
    for row in (2, 3):
        tx = make_tx({name: x[row].item() for name, x in grid.items()})
        assert_close(
            result.scores[row], run_fit(loss_fn, tx=tx).history["validation_loss"][-1], 1e-4
        )


def compute_branching_loss(params, batch, key, setting):
    losses = compute_plain_loss(params, batch, key)
    return losses + setting["peak"] * jnp.sum(params["w"] ** 2) if setting["peak"] else losses


@pytest.mark.parametrize(
    ("peak", "options", "remedy"),
    [
        (between(0.01, 1), {"make_tx": make_warmup_tx}, r"between\(\.\.\., static=True\)"),
        (0.1, {"make_tx": make_warmup_tx}, r"static=\['peak'\]"),
        (
            between(0, 1),
            {"loss_fn": compute_branching_loss, "with_setting": True},
            "static=True",
        ),
        (
            between(0.01, 1),
            {"make_tx": lambda s: optax.sgd(lambda step: float(s["peak"]) / (1 + step))},
            "static=True",
        ),
    ],
)
def test_tracer_error_names_setting_and_remedy(peak, options, remedy):
    options = {"make_tx": lambda setting: optax.sgd(0.1)} | options
    with pytest.raises(TypeError, match=f"setting 'peak' is traced.*{remedy}"):
        run_grid_search(strengths={"l1": between(0, 1), "peak": peak}, trials=2, **options)


def test_static_setting_that_changes_validation_loss_is_disabled_or_rejected():
    def compute_penalized_loss(params, batch, key, setting):
        return compute_plain_loss(params, batch, key) + setting["peak"] * jnp.sum(
            params["w"] ** 2
        )

    options = {
        "strengths": {"peak": [0.5]},
        "static": "peak",
        "with_setting": True,
        "make_tx": optax.sgd(0.1),
    }
    assert run_grid_search(compute_penalized_loss, **options).training_only == ("peak",)
    with pytest.raises(ValueError, match="'peak' is static and changes the loss"):
        run_grid_search(compute_branching_loss, **options | {"strengths": {"peak": [0.1, 0.5]}})


def test_invalid_static_off_value_is_no_regularizer():
    def make_tx(period):
        return optax.sgd(0.1 / period)

    result = run_grid_search(
        make_tx=make_tx, strengths=between(1, 9, static=True), trials=1, epochs=1
    )
    assert result.diagnosis.effects["strength"].verdict == "no regularizer"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"static": ["rate"]}, r"the settings are \['strength'\]"),
        ({"static": "strength", "parallel": 2}, "With a static setting"),
        ({"static": "strength", "strengths": np.ones((2, 8))}, "must be a number"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        run_grid_search(**options)
