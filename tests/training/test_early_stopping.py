import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

from jaxreg import EarlyStopping


def scan_metrics(stopper, metrics, state=None):
    """Evaluate the parameters 10, 20, 30, … and return the last state and each `stop`."""

    def update_state(state, metric):
        state = stopper.update(state, metric, 10.0 * (state.evaluations + 1))
        return state, state.stop

    return jax.lax.scan(
        update_state, stopper.init(0.0) if state is None else state, jnp.asarray(metrics)
    )


@pytest.mark.parametrize(
    ("stopper", "metrics", "stop_count", "best", "params"),
    [
        (EarlyStopping(3), [np.nan, 1, 0.5, np.nan], None, 0.5, 30),
        (EarlyStopping(2), [1, 0.9, 0.95, 0.96, 0.97], 4, 0.9, 20),
        (EarlyStopping(2, min_delta=0.25), [2, 1.875, 1.75, 1.625], 3, 2, 10),
        (EarlyStopping(5), [1, 0.5, 0.75], None, 0.5, 20),
        (EarlyStopping(1), [1, 2, 0.1], 2, 1, 10),
        (EarlyStopping(0), [3.0, 2, 2], 3, 2, 20),
        (EarlyStopping(2), [np.nan, -np.inf, 1], 2, np.inf, 0),
        (EarlyStopping(2, mode="max"), [0.1, 0.7, 0.6, 0.7], 4, 0.7, 20),
    ],
)
def test_metric_sequences(stopper, metrics, stop_count, best, params):
    state, stops = scan_metrics(stopper, metrics)
    assert stops.tolist() == [n + 1 >= (stop_count or np.inf) for n in range(len(metrics))]
    assert (state.best_metric, state.best_params) == (np.float32(best), params)
    assert state.best_index == params // 10 - 1


def test_integer_leaves_in_python_loop():
    stopper = EarlyStopping(5)
    state = stopper.init({"value": 0, "width": 3})
    for loss, value in [(1, 10), (0.5, 20), (0.75, 30)]:
        state = stopper.update(state, loss, {"value": value, "width": 3})
    assert state.best_params["value"] == 20
    assert type(state.best_params["width"]) is int


def test_vmap_over_patience():
    stops = jax.vmap(lambda p: scan_metrics(EarlyStopping(p), [1.0, 2, 3])[1])(
        jnp.array([1, 2])
    )
    assert stops.sum(1).tolist() == [2, 1]


def test_serialized_state_keeps_counters():
    stopper = EarlyStopping(2)
    saved = serialization.to_bytes(scan_metrics(stopper, [1, 0.9, 0.95])[0])
    state, _ = scan_metrics(stopper, [0.96], serialization.from_bytes(stopper.init(0.0), saved))
    assert (state.stop, state.best_params) == (True, 20)


def test_best_params_survive_model_mutation():
    model, stopper = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), EarlyStopping()
    first = stopper.init(nnx.state(model))
    second = stopper.update(first, 1.0, nnx.state(model))
    model.bias.get_value().delete()
    model.bias.set_value(jnp.ones(1))
    assert first.best_params["bias"][...] == second.best_params["bias"][...] == 0


def test_invalid_arguments_raise():
    for options in ({"patience": -1}, {"min_delta": -1}, {"mode": "auto"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            EarlyStopping(**options)
    with pytest.raises(ValueError, match="scalar"):
        EarlyStopping().update(EarlyStopping().init(0.0), jnp.ones(2), 0.0)
