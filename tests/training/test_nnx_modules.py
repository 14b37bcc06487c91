"""NNX modules, and functions from a key, as the `params` of `fit` and `tune`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxreg
from jaxreg import between
from tests.helpers import assert_close, assert_identical, make_cpu_mesh
from tests.training.problem import BATCHES, DATA, VALIDATION, run_fit

KEY = jax.random.key(0)
SGD = optax.sgd(0.02)


class Network(nnx.Module):
    """Has batch statistics, dropout, a tied kernel, a constant and an intermediate."""

    def __init__(self, key, rate=0.0, dropout=nnx.Dropout, **options):
        rngs, initializer = nnx.Rngs(key), nnx.initializers.normal(0.3)
        self.first = nnx.Linear(8, 8, kernel_init=initializer, rngs=rngs, **options)
        self.second = nnx.Linear(8, 8, rngs=rngs, **options)
        self.second.kernel = self.first.kernel
        self.norm = nnx.BatchNorm(8, momentum=0.8, rngs=rngs)
        self.dropout = dropout(rate, rngs=rngs)
        self.readout = jnp.linspace(-1, 1, 8)

    def __call__(self, x):
        hidden = self.dropout(nnx.tanh(self.norm(self.first(x))))
        self.hidden = nnx.Intermediate(hidden)
        return self.second(hidden) @ self.readout


def compute_loss(model, batch, key):
    return (model(batch[0]) - batch[1]) ** 2


def get_arrays(model):
    return nnx.to_pure_dict(nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat)))


def test_module_trains_as_in_nnx_loop():
    model, expected = Network(KEY), Network(KEY)
    initial = get_arrays(model)
    run = run_fit(compute_loss, model, SGD, BATCHES, epochs=2)
    optimizer = nnx.Optimizer(expected, SGD, wrt=nnx.Param)
    for batch in 2 * BATCHES:
        grads = nnx.grad(lambda x, batch=batch: compute_loss(x, batch, None).mean())(expected)
        optimizer.update(expected, grads)
        nnx.pop(expected, nnx.Intermediate)
    expected.eval()
    assert_close(get_arrays(run.params), get_arrays(expected), 1e-4)
    assert_close(
        run.history["validation_loss"][-1],
        compute_loss(expected, VALIDATION, None).mean(),
        1e-4,
    )
    assert_close(run.params(VALIDATION[0]), expected(VALIDATION[0]), 1e-4)
    assert run.params.first.kernel is run.params.second.kernel and run.state is None
    assert_identical(get_arrays(model), initial)
    assert not model.dropout.deterministic


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_dropout_masks_depend_on_key_step_and_layer(make_key):
    class Stack(nnx.Module):
        def __init__(self):
            self.weight = nnx.Param(jnp.ones(()))
            self.layers = nnx.vmap(lambda key: nnx.Dropout(0.5, rngs=nnx.Rngs(key)))(
                jax.random.split(KEY, 2)
            )
            self.single = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def loss_fn(model, batch, key):
        ones = jnp.ones(20)
        stacked = nnx.vmap(lambda layer: layer(ones))(model.layers)
        masks = (*stacked, model.single(ones))
        codes = {
            str(i): (x > 0) @ 2.0 ** np.arange(20) + 0 * batch for i, x in enumerate(masks)
        }
        return model.weight * batch, codes

    def list_masks(seed):
        options = {"has_aux": True, "epochs": 3, "key": make_key(seed)}
        history = jaxreg.fit(loss_fn, Stack(), SGD, np.zeros(1), **options).history
        return [x for i in range(3) for x in history[f"train_{i}"]]

    assert list_masks(0) == list_masks(0) and len({*list_masks(0), *list_masks(1)}) == 18


def test_split_module_draws_dropout_masks_from_key():
    graph, params, state = nnx.split(
        nnx.Dict(a=nnx.Linear(8, 8, rngs=nnx.Rngs(0)), b=nnx.Dropout(0.5, rngs=nnx.Rngs(0))),
        nnx.Param,
        ...,
    )

    def loss_fn(params, state, batch, key):
        model = nnx.merge(graph, params, state, copy=True)
        outputs = model.b(model.a(batch[0]), deterministic=key is None)
        return (outputs.sum(1) - batch[1]) ** 2, nnx.state(model, nnx.Not(nnx.Param))

    options = {"state": state, "epochs": 1, "shuffle": False}
    runs = (run_fit(loss_fn, params, SGD, key=jax.random.key(i), **options) for i in (0, 0, 1))
    first, repeated, other = (run.history["train_loss"][0] for run in runs)
    assert first == repeated != other


def test_early_stopping_keeps_batch_statistics_of_best_epoch(tmp_path):
    options = {"early_stopping": jaxreg.EarlyStopping(2), "tx": optax.adam(0.1)}
    for epochs in (2, 40):
        run = run_fit(
            compute_loss, Network(KEY, 0.2), epochs=epochs, checkpoint_dir=tmp_path, **options
        )
    expected = run_fit(compute_loss, Network(KEY, 0.2), epochs=40, **options)
    assert run.status == "early_stopped"
    assert_identical(get_arrays(run.params), get_arrays(expected.params))
    assert_close(
        compute_loss(run.params, VALIDATION, None).mean(), run.history["validation_loss"].min()
    )


def test_bfloat16_module_on_mesh_keeps_dtypes_and_gets_zeros():
    model, tx = (
        Network(KEY, 0.1, param_dtype=jnp.bfloat16),
        jaxreg.proximal(SGD, jaxreg.L1(1.0)),
    )
    run = run_fit(compute_loss, model, tx, mesh=make_cpu_mesh((2,), ("data",)))
    kernel = run.params.first.kernel[...]
    assert kernel.dtype == jnp.bfloat16 and (kernel == 0).any()
    assert run.params.first.bias[...].all()


def test_layer_with_set_view_follows_mode():
    class Switch(nnx.Module):
        def __init__(self):
            self.weight, self.is_training = nnx.Param(jnp.zeros(())), None

        def set_view(self, deterministic=None):
            self.is_training = not deterministic

    def loss_fn(model, batch, key):
        return 0 * model.weight * batch[1] + model.is_training

    history = run_fit(loss_fn, Switch(), SGD, epochs=1).history
    assert (history["train_loss"][0], history["validation_loss"][0]) == (1, 0)


def tune_network(params, loss_fn, **options):
    options = {"key": KEY, "steps": 12, "batch_size": 16, "with_setting": True} | options
    return jaxreg.tune(loss_fn, params, SGD, DATA, **options)


def compute_rate_loss(model, batch, key, rate):
    model.set_attributes(rate=rate)
    return compute_loss(model, batch, key)


@pytest.mark.parametrize(
    ("dropout", "static"), [(nnx.Dropout, "strength"), (jaxreg.layers.nnx.Dropout, ())]
)
def test_tuned_rate_matches_fit(dropout, static):
    options = {"strengths": [0.1, 0.5], "static": static, "validation": VALIDATION}
    result = tune_network(Network(KEY, 0.3, dropout), compute_rate_loss, **options)
    runs = [
        run_fit(compute_loss, Network(KEY, rate, dropout), SGD, epochs=None, steps=12)
        for rate in (0.1, 0.5)
    ]
    assert_close(
        result.scores, np.array([x.history["validation_loss"][-1] for x in runs]), 1e-4
    )
    assert_close(get_arrays(result.params), get_arrays(runs[result.best_index].params), 1e-4)


def test_traced_rate_in_flax_dropout_names_setting():
    with pytest.raises(TypeError, match=r"'strength' is traced.*static=True"):
        tune_network(Network(KEY, 0.3), compute_rate_loss, strengths=between(0, 0.5), trials=2)


def test_attention_dropout_is_searched_as_static_setting():
    def loss_fn(model, batch, key, setting):
        model.set_attributes(dropout_rate=setting["rate"])
        return (model(batch[0].reshape(-1, 2, 4)).sum((1, 2)) - batch[1]) ** 2

    model = nnx.MultiHeadAttention(2, 4, dropout_rate=0.1, decode=False, rngs=nnx.Rngs(0))
    options = {"trials": 2, "validation": VALIDATION, "diagnose": False}
    result = tune_network(
        model, loss_fn, strengths={"rate": between(0, 0.5, static=True)}, **options
    )
    assert np.isfinite(result.scores).all() and result.scores[0] != result.scores[1]


@pytest.mark.parametrize("options", [{"validation": VALIDATION}, {"folds": 2, "parallel": 2}])
def test_init_function_gives_each_run_its_own_start(options, tmp_path):
    def init_model(key):
        seeds.append(tuple(jax.random.key_data(key).tolist()))
        return Network(key)

    def loss_fn(model, batch, key, setting):
        return compute_loss(model, batch, key)

    seeds = []
    result = tune_network(
        init_model, loss_fn, strengths=[0.0] * 3, checkpoint_dir=tmp_path, **options
    )
    assert len(set(result.fold_losses.ravel())) == result.fold_losses.size
    assert len(set(seeds)) == result.fold_losses.size + ("folds" in options)
    resumed = tune_network(
        init_model, loss_fn, strengths=[0.0] * 3, checkpoint_dir=tmp_path, **options
    )
    assert_identical(get_arrays(resumed.params), get_arrays(result.params))
    if "validation" in options:
        run = run_fit(compute_loss, init_model, SGD, epochs=None, steps=12)
        assert_close(result.scores[0], run.history["validation_loss"][-1], 1e-4)


def test_invalid_model_raises():
    with pytest.raises(TypeError, match="holds its own state"):
        run_fit(compute_loss, Network(KEY), state={})
    sizes = iter(range(1, 9))
    with pytest.raises(ValueError, match="same shapes and dtypes for each key"):
        tune_network(
            lambda key: jnp.zeros(next(sizes)),
            lambda w, b, *_: w.sum() * b[1],
            strengths=[0.0, 1.0],
        )
