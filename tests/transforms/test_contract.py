"""Each transformation under JAX transformations, Optax wrappers, Flax, Equinox and Orbax."""

import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreg
from jaxreg import L1, L2
from tests.helpers import apply_step, assert_close, assert_identical, make_cpu_mesh, train

RATE, STEPS = 0.05, 4
INNER = optax.sgd(RATE, momentum=0.9)
FACTORIES = {
    "penalize": lambda s: optax.chain(jaxreg.penalize(L1(s) + L2(s)), INNER),
    "decay": lambda s: optax.chain(INNER, jaxreg.decay(L2(s), RATE)),
    "decoupled": lambda s: jaxreg.decoupled(INNER, L2(s), RATE),
    "shrink": lambda s: optax.chain(INNER, jaxreg.shrink(L1(s) + L2(s), RATE)),
    "proximal": lambda s: jaxreg.proximal(INNER, L1(s) + L2(s)),
    "proximal, groups": lambda s: jaxreg.proximal(INNER, jaxreg.GroupLasso(s / 4, axis=0)),
    "sparsify": lambda s: jaxreg.sparsify(INNER, s, STEPS),
}


def parametrize_transforms(*default_names):
    """Parametrize over all of `FACTORIES`. Those not in `default_names` need --slow."""
    cases = [
        pytest.param(make_tx, id=name, marks=() if name in default_names else pytest.mark.slow)
        for name, make_tx in FACTORIES.items()
    ]
    return pytest.mark.parametrize("make_tx", cases)


# bfloat16 covers the float32 code path too, since the arithmetic runs in float32.
parametrize_dtypes = pytest.mark.parametrize(
    "dtype", [pytest.param(jnp.float32, marks=pytest.mark.slow), jnp.bfloat16]
)


def init_params(dtype=np.float32):
    rng = np.random.default_rng(0)
    values = {"kernel": 0.2 * rng.normal(size=(8, 12)), "bias": rng.normal(size=12)}
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), values)


def compute_gradient(params, step=None):
    return jax.tree.map(lambda w: 0.5 * w + 0.125, params)


def train_eagerly(tx, params, state=None, steps=STEPS, step=apply_step):
    state = tx.init(params) if state is None else state
    for _ in range(steps):
        params, state = step(tx, params, state, compute_gradient(params))
    return params, state


@functools.cache
def compute_reference(make_tx, steps=STEPS):
    return train_eagerly(make_tx(0.5), init_params(), steps=steps)[0]


def get_tree_types(tree):
    return jax.tree.structure(tree), [jax.typeof(x) for x in jax.tree.leaves(tree)]


@parametrize_transforms(*FACTORIES)
def test_transform_changes_only_weights(make_tx):
    baseline, actual = train_eagerly(INNER, init_params())[0], compute_reference(make_tx)
    assert_identical(actual["bias"], baseline["bias"])
    assert abs(actual["kernel"]).sum() < 0.99 * abs(baseline["kernel"]).sum()


@parametrize_transforms("proximal", "decay")
def test_jit_with_donation(make_tx):
    step = jax.jit(apply_step, static_argnums=0, donate_argnums=(1, 2))
    assert_close(
        train_eagerly(make_tx(0.5), init_params(), step=step)[0], compute_reference(make_tx)
    )


@parametrize_transforms("proximal, groups", "decoupled")
def test_scan_and_vmap_over_strength(make_tx):
    swept = jax.vmap(lambda s: train(make_tx(s), init_params(), STEPS, compute_gradient))(
        jnp.array([0, 0.5])
    )
    assert_close(jax.tree.map(lambda x: x[0], swept), train_eagerly(INNER, init_params())[0])
    assert_close(jax.tree.map(lambda x: x[1], swept), compute_reference(make_tx))


@parametrize_transforms("proximal", "shrink")
def test_multi_steps(make_tx):
    tx = optax.MultiSteps(make_tx(0.5), 2)
    assert_close(
        train(tx, init_params(), 2 * STEPS, compute_gradient), compute_reference(make_tx)
    )


@parametrize_dtypes
@parametrize_transforms("proximal", "penalize")
def test_apply_if_finite(make_tx, dtype):
    def compute_nan_gradient(params, step):
        return jax.tree.map(
            lambda g: jnp.where(step == 0, jnp.nan, g), compute_gradient(params)
        )

    tx = optax.apply_if_finite(make_tx(0.5), 3)
    expected = train(tx, init_params(dtype), STEPS, compute_gradient)
    assert_close(train(tx, init_params(dtype), STEPS + 1, compute_nan_gradient), expected)
    assert jnp.isnan(
        train(make_tx(0.5), init_params(dtype), STEPS, compute_nan_gradient)["kernel"]
    ).all()


@parametrize_transforms("decoupled")
def test_partition(make_tx):
    labels = {"kernel": "trained", "bias": "frozen"}
    tx = optax.partition({"trained": make_tx(0.5), "frozen": optax.set_to_zero()}, labels)
    expected = {"kernel": compute_reference(make_tx)["kernel"], "bias": init_params()["bias"]}
    assert_close(train(tx, init_params(), STEPS, compute_gradient), expected)


@parametrize_transforms("proximal")
def test_inject_hyperparams(make_tx):
    tx = optax.inject_hyperparams(make_tx)(s=0.125)
    state = tx.init(init_params())
    state.hyperparams["s"] = jnp.array(0.5)
    assert_close(train_eagerly(tx, init_params(), state)[0], compute_reference(make_tx))


@parametrize_dtypes
@parametrize_transforms(*FACTORIES)
def test_map_params(make_tx, dtype):
    tx = make_tx(0.5)
    state = tx.init(init_params(dtype))
    is_param = optax.tree.map_params(
        tx, lambda _: True, state, transform_non_params=lambda _: False
    )
    assert jax.tree.leaves(is_param) == [x.size > 1 for x in jax.tree.leaves(state)]
    assert optax.tree.get(state, "count") is None


@parametrize_transforms("decay")
def test_train_state(make_tx):
    state = TrainState.create(apply_fn=None, params=init_params(), tx=make_tx(0.5))
    step = jax.jit(lambda state: state.apply_gradients(grads=compute_gradient(state.params)))
    for _ in range(STEPS):
        state = step(state)
    assert_close(state.params, compute_reference(make_tx))


def run_nnx(tx, params, **metadata):
    model = nnx.Dict(
        kernel=nnx.Param(params["kernel"], **metadata), bias=nnx.Param(params["bias"])
    )
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = nnx.jit(lambda o, m: o.update(m, compute_gradient(nnx.state(m))))
    for _ in range(STEPS):
        step(optimizer, model)
    return nnx.to_pure_dict(nnx.state(model))


@parametrize_dtypes
@parametrize_transforms("proximal")
def test_nnx_optimizer(make_tx, dtype):
    expected = train(make_tx(0.5), init_params(dtype), STEPS, compute_gradient)
    assert_close(run_nnx(make_tx(0.5), init_params(dtype)), expected)


@parametrize_transforms("proximal")
def test_sharded_nnx_optimizer(make_tx):
    expected = compute_reference(make_tx)
    with jax.set_mesh(make_cpu_mesh((4,), ("model",), (AxisType.Auto,))):
        result = run_nnx(make_tx(0.5), init_params(), out_sharding=(None, "model"))
    assert_close(result, expected)
    assert result["kernel"].sharding.spec == P(None, "model")


@parametrize_transforms("decoupled")
def test_equinox_with_none_leaves(make_tx):
    model = eqx.nn.MLP(12, 8, 8, 0, use_final_bias=False, key=jax.random.key(0))
    model = eqx.tree_at(lambda m: m.layers[0].weight, model, init_params()["kernel"])
    tx = make_tx(0.5)
    state = tx.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model, state):
        updates, state = tx.update(
            compute_gradient(eqx.filter(model, eqx.is_array)), state, model
        )
        return eqx.apply_updates(model, updates), state

    for _ in range(STEPS):
        model, state = step(model, state)
    assert_close(model.layers[0].weight, compute_reference(make_tx)["kernel"])


@pytest.mark.parametrize(
    "dtype",
    [
        jnp.float64,
        jnp.bfloat16,
        *(pytest.param(x, marks=pytest.mark.slow) for x in (jnp.float32, jnp.float16)),
    ],
)
@parametrize_transforms("proximal", "decoupled")
def test_dtypes_and_stable_state(make_tx, dtype, x64):
    tx, params = make_tx(0.5), init_params(dtype)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result, state = train_eagerly(tx, params)
        updates, _ = tx.update(params, state, params)
    assert get_tree_types((result, state, updates)) == get_tree_types(
        (params, tx.init(params), params)
    )
    error = np.asarray(result["kernel"], float) - np.asarray(
        compute_reference(make_tx)["kernel"]
    )
    assert np.median(abs(error)) < max(float(jnp.finfo(dtype).eps), 1e-7)


@pytest.mark.parametrize(
    ("axis_type", "spec"),
    [
        (AxisType.Explicit, P("model", None)),
        (AxisType.Auto, P(None, "model")),
        pytest.param(AxisType.Explicit, P(None, "model"), marks=pytest.mark.slow),
        pytest.param(AxisType.Auto, P("model", None), marks=pytest.mark.slow),
    ],
)
@parametrize_transforms("proximal, groups", "sparsify")
def test_sharded_step_has_no_gather(make_tx, axis_type, spec):
    expected, tx = compute_reference(make_tx), make_tx(0.5)
    mesh = make_cpu_mesh((4,), ("model",), (axis_type,))
    shardings = {"kernel": NamedSharding(mesh, spec), "bias": NamedSharding(mesh, P())}
    params = jax.device_put(init_params(), shardings)
    step = jax.jit(apply_step, static_argnums=0)
    with jax.set_mesh(mesh):
        program = step.lower(tx, params, tx.init(params), params).compile().as_text()
        result, state = train_eagerly(tx, params, step=step)
    assert not re.search("all-gather|all-to-all", program)
    assert_close(result, expected)
    for x in jax.tree.leaves((result, state)):
        assert x.ndim < 2 or x.sharding.is_equivalent_to(shardings["kernel"], 2)


@parametrize_dtypes
@parametrize_transforms("proximal")
def test_orbax_resume_is_bit_exact(make_tx, dtype, tmp_path):
    tx = make_tx(0.5)
    initial = init_params(dtype), tx.init(init_params(dtype))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", train_eagerly(tx, init_params(dtype), steps=2))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", initial)
    restored = jax.lax.cond(True, lambda: restored, lambda: initial)
    assert_identical(
        train_eagerly(tx, *restored, steps=2), train_eagerly(tx, init_params(dtype))
    )


@parametrize_transforms(*FACTORIES)
def test_missing_params_and_line_search_raise(make_tx):
    tx, params = make_tx(0.5), init_params()
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(params, tx.init(params))
    with pytest.raises(ValueError, match="line search"):
        tx.update(params, tx.init(params), params, value_fn=optax.tree.norm)
