"""`tune` and `fit` against plain JAX loops. All shuffle, and validate after each epoch."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxreg
from jaxreg.transforms import OptimizerAdapter
from scripts.benchmarks.models import init_mlp, loss_fn, make_labelled_data, train_step
from scripts.benchmarks.timing import Job

STRENGTHS = np.geomspace(1e-6, 1e-2, 16)


def make_tx(strength):
    return jaxreg.proximal(optax.adam(1e-3), jaxreg.L1(strength))


def with_cleared_caches(function):
    def wrapper(*args):
        jax.clear_caches()
        return function(*args)

    return wrapper


def generate_jobs(widths, rows, batch_size, epochs, *, include_tune=True):
    key, examples = (
        jax.random.key(0),
        make_labelled_data(rows + min(rows // 4, 1000), widths[0]),
    )
    args = (
        init_mlp(*widths),
        tuple(a[:rows] for a in examples),
        tuple(a[rows:] for a in examples),
    )
    options = {"key": key, "epochs": epochs, "batch_size": batch_size}

    def sweep_with_jitted_steps(params, data, validation):
        rng, host, losses = np.random.default_rng(0), jax.device_get(data), []
        validate = jax.jit(lambda params, data: loss_fn(params, data).mean())
        for tx in map(make_tx, STRENGTHS):
            carry, jitted = (
                (params, tx.init(params)),
                jax.jit(functools.partial(train_step, tx)),
            )
            for _ in range(epochs):
                for indices in rng.permutation(rows).reshape(-1, batch_size):
                    carry, _ = jitted(carry, tuple(a[indices] for a in host))
                losses.append(validate(carry[0], validation))
        return losses

    def train_with_scan(tx, params, data, validation):
        def run_epoch(carry, key):
            order = jax.random.permutation(key, rows).reshape(-1, batch_size)
            carry, losses = jax.lax.scan(
                lambda c, indices: train_step(tx, c, tuple(a[indices] for a in data)),
                carry,
                order,
            )
            return carry, (losses.mean(), loss_fn(carry[0], validation).mean())

        return jax.lax.scan(run_epoch, (params, tx.init(params)), jax.random.split(key, epochs))

    def sweep_with_scan(*args):
        run = jax.jit(lambda strength, *rest: train_with_scan(make_tx(strength), *rest))
        return [run(strength, *args) for strength in STRENGTHS]

    def run_tune(params, data, validation):
        return jaxreg.tune(
            loss_fn,
            params,
            make_tx,
            data,
            strengths=STRENGTHS,
            validation=validation,
            **options,
        ).params

    title, tx = f"{'-'.join(map(str, widths))}, {rows:,} rows", make_tx(1e-4)
    if include_tune:
        loops = {
            "tune": run_tune,
            "a step per strength": sweep_with_jitted_steps,
            "one scan": sweep_with_scan,
        }
        loops = {name: with_cleared_caches(loop) for name, loop in loops.items()}
        yield Job.from_functions(
            f"{title}: 16 strengths, with compilation", loops, *args, jit=False
        )

    def run_fit(params, data, validation):
        return jaxreg.fit(loss_fn, params, tx, data, validation=validation, **options).params

    loops = {"fit": run_fit, "one scan": jax.jit(functools.partial(train_with_scan, tx))}
    yield Job.from_functions(
        f"{title}: {epochs:,} epochs", loops, *args, jit=False, budget_seconds=4
    )


def generate_stream_jobs(widths, batch_size, steps):
    """Time runs on a stream of NumPy batches, against a loop that jits one donated step."""
    examples = jax.device_get(make_labelled_data(65 * batch_size, widths[0]))
    validation, *batches = zip(*(np.split(a, 65) for a in examples), strict=True)
    tx, key = make_tx(1e-4), jax.random.key(0)
    step = jax.jit(functools.partial(train_step, tx), donate_argnums=0)
    validate = jax.jit(lambda params, batch: loss_fn(params, batch).mean())

    def read_batches(epoch):
        return itertools.cycle(batches)

    def run_loop(params):
        carry = jax.tree.map(jnp.copy, (params, tx.init(params)))
        for batch in itertools.islice(read_batches(0), steps):
            carry, _ = step(carry, batch)
        return carry, validate(carry[0], validation)

    options = {"key": key, "steps": steps, "validation": [validation]}

    def run_fit(params):
        return jaxreg.fit(loss_fn, params, tx, read_batches, **options).params

    def run_tune(params):
        return jaxreg.tune(
            loss_fn, params, make_tx, read_batches, strengths=[1e-4], **options
        ).params

    loops = {"own loop": run_loop, "fit": run_fit, "tune": run_tune}
    title = f"{'-'.join(map(str, widths))}, a stream of {steps:,} batches of {batch_size}"
    yield Job.from_functions(title, loops, init_mlp(*widths), jit=False, budget_seconds=10)


def generate_module_stream_jobs(steps):
    """Time the guide's NNX transformer on a stream, against a loop with a functional step."""
    from flax import nnx

    from scripts.language_model_gain import GUIDE, compute_loss, init_model

    batches = list(np.random.default_rng(0).integers(1000, size=(steps, 16, 33)))
    tx, key, setting = optax.adam(1e-3), jax.random.key(0), {"dropout": 0.1}
    model = nnx.view(init_model(key), rate=0.1)
    graph, *variables = nnx.split(model, nnx.Param, ...)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry, batch):
        def get_loss(params):
            net = nnx.merge(graph, params, carry[1], copy=True)
            return GUIDE["compute_loss"](net, batch), nnx.state(net, nnx.Not(nnx.Param))

        grads, state = jax.grad(get_loss, has_aux=True)(carry[0])
        updates, opt_state = tx.update(grads, carry[2], carry[0])
        return optax.apply_updates(carry[0], updates), state, opt_state

    def run_loop():
        carry = jax.tree.map(jnp.copy, (*variables, tx.init(variables[0])))
        return functools.reduce(step, batches, carry)

    module_loss = functools.partial(compute_loss, setting=setting)

    def run_fit():
        return jaxreg.fit(module_loss, model, tx, batches, key=key, steps=steps).opt_state

    def run_tune():
        options = {"strengths": [setting], "validation": batches[:1], "with_setting": True}
        return jaxreg.tune(
            compute_loss, model, tx, batches, key=key, steps=steps, **options
        ).scores

    loops = {"own loop": run_loop, "fit": run_fit, "tune": run_tune}
    yield Job.from_functions(
        f"NNX transformer, a stream of {steps:,} batches", loops, jit=False
    )


def generate_chain_check_jobs():
    """Time the tracing of a step with and without the validation of the optimizer chain."""

    def trace_step(params, *, is_validated):
        adam = optax.adam(1e-3)
        adapter = OptimizerAdapter(optax.chain(adam, jaxreg.decay(jaxreg.L2(0.1), 1e-3)))
        adapter = adapter.check_chain("fit", params) if is_validated else adapter
        jax.eval_shape(
            lambda p: adapter.step(p, adapter.init(p), p, jnp.zeros(()), None), params
        )

    for layers in (2, 100):
        calls = {
            "with the check": with_cleared_caches(
                functools.partial(trace_step, is_validated=True)
            ),
            "without": with_cleared_caches(functools.partial(trace_step, is_validated=False)),
        }
        params = init_mlp(*[64] * (layers + 1))
        yield Job.from_functions(
            f"tracing a step, {2 * layers} leaves", calls, params, jit=False
        )


def generate_early_stopping_jobs():
    stopper, params = jaxreg.EarlyStopping(), init_mlp(784, 300, 100, 10)

    def update_reference(state, metric, params):
        improved = metric < state.best_metric
        return jax.tree.map(functools.partial(jnp.where, improved), params, state.best_params)

    calls, args = (
        {"jaxreg": stopper.update, "plain JAX": update_reference},
        (stopper.init(params), 1.0, params),
    )
    yield Job.from_functions("EarlyStopping.update, jit", calls, *args)
    yield Job.from_functions("EarlyStopping.update, eager", calls, *args, jit=False)


CASES = {
    "small": functools.partial(generate_jobs, (30, 32, 10), 448, 32, 100),
    "large": functools.partial(generate_jobs, (784, 64, 10), 9984, 128, 5),
    "tenfold": functools.partial(
        generate_jobs, (784, 64, 10), 99_840, 128, 5, include_tune=False
    ),
    "long": functools.partial(generate_jobs, (30, 32, 10), 448, 32, 2000, include_tune=False),
    "stream-small": functools.partial(generate_stream_jobs, (30, 32, 10), 32, 10_000),
    "stream-large": functools.partial(generate_stream_jobs, (784, 300, 100, 10), 256, 1000),
    "stream-tenfold": functools.partial(generate_stream_jobs, (30, 32, 10), 32, 100_000),
    "stream-nnx": functools.partial(generate_module_stream_jobs, 1000),
    "chain": generate_chain_check_jobs,
    "stopping": generate_early_stopping_jobs,
}
