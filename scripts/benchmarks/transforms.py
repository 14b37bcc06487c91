"""The Optax transformations around Adam, against `optax.adamw`, with donated buffers."""

import functools

import jax
import jax.numpy as jnp
import optax

import jaxreg
from scripts.benchmarks.models import TREES, make_kernel_mask, make_random_tree, sample_normal
from scripts.benchmarks.timing import Call, Job

RATE = 1e-3
ADAM, L1, L2 = optax.adam(RATE), jaxreg.L1(1e-4), jaxreg.L2(1e-4)
OPTIMIZERS = {
    "optax.adamw": optax.adamw(RATE, weight_decay=1e-4, mask=make_kernel_mask),
    "Optax's coupled L2": optax.chain(optax.add_decayed_weights(1e-4, make_kernel_mask), ADAM),
    "penalize": optax.chain(jaxreg.penalize(L2), ADAM),
    "decoupled": jaxreg.decoupled(ADAM, L2, RATE),
    "decay": optax.chain(ADAM, jaxreg.decay(L2, RATE)),
    "shrink": optax.chain(ADAM, jaxreg.shrink(L1, RATE)),
    "proximal": jaxreg.proximal(ADAM, L1),
}


def with_master_weights(tx):
    """Run `tx` on a float32 copy of the weights, which preserves small bfloat16 steps."""

    def init(params):
        master = optax.tree.cast(params, jnp.float32)
        return master, tx.init(master)

    def update(grads, state, params):
        updates, inner = tx.update(optax.tree.cast(grads, jnp.float32), state[1], state[0])
        master = optax.apply_updates(state[0], updates)
        return optax.tree.sub(master, params), (master, inner)

    return optax.GradientTransformation(init, update)


def make_step_job(title, params, gradient, data, optimizers=OPTIMIZERS, jit=True):
    def make_call(tx):
        def train_step(carry, data):
            params, state = carry
            updates, state = tx.update(gradient(params, data), state, params)
            return optax.apply_updates(params, updates), state

        return Call(train_step, ((params, tx.init(params)), data), jit, has_carry=True)

    calls = {name: functools.partial(make_call, tx) for name, tx in optimizers.items()}
    return Job(title, calls, budget_seconds=0.7 * len(calls))


def make_update_job(title, shapes, dtype=jnp.float32, **options):
    params, grads = (make_random_tree(shapes, seed, dtype) for seed in (0, 1))
    return make_step_job(title, params, lambda _, grads: grads, grads, **options)


def generate_tree_jobs(name):
    title, shapes = TREES[name]
    yield make_update_job(f"update, {title}", shapes)


def generate_large_tree_jobs(name):
    """Compare two optimizers at a time, so that their states fit in 12 GB."""
    title, shapes = TREES[name]
    params, grads = (make_random_tree(shapes, seed) for seed in (0, 1))
    for transformation in ("penalize", "decoupled", "proximal"):
        pair = {name: OPTIMIZERS[name] for name in ("optax.adamw", transformation)}
        yield make_step_job(
            f"{transformation}, {title}", params, lambda _, grads: grads, grads, pair
        )


def generate_bfloat16_jobs():
    exact = {"AdamW, float32 copy": with_master_weights(OPTIMIZERS["optax.adamw"])}
    title, shapes = TREES["large"]
    yield make_update_job(
        f"update, {title}", shapes, jnp.bfloat16, optimizers=OPTIMIZERS | exact
    )


def generate_eager_jobs():
    yield make_update_job("eager update, 20 leaves", [(64, 64)] * 20, jit=False)


def compute_cross_entropy(logits):
    labels = jnp.arange(len(logits)) % 10
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def generate_linen_jobs():
    import flax.linen as nn

    class ConvNet(nn.Module):
        @nn.compact
        def __call__(self, x):
            for width in (32, 64):
                x = nn.avg_pool(nn.relu(nn.Conv(width, (3, 3))(x)), (2, 2), (2, 2))
            return nn.Dense(10)(nn.relu(nn.Dense(128)(x.reshape(len(x), -1))))

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(2):
                x += nn.SelfAttention(4)(nn.LayerNorm()(x))
                x += nn.Dense(128)(nn.gelu(nn.Dense(512)(nn.LayerNorm()(x))))
            return nn.Dense(10)(x.mean(1))

    for model, shape in ((ConvNet(), (64, 28, 28, 1)), (Transformer(), (16, 64, 128))):
        x, title = sample_normal(shape), f"training step, {type(model).__name__}"
        gradient = jax.grad(
            lambda params, x, model=model: compute_cross_entropy(model.apply(params, x))
        )
        yield make_step_job(title, jax.jit(model.init)(jax.random.key(1), x), gradient, x)


def generate_nnx_jobs():
    from flax import nnx

    @nnx.jit
    def train_step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda m: compute_cross_entropy(m(x)))(model)
        optimizer.update(model, grads)
        return loss

    def make_call(tx):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Linear(784, 300, rngs=rngs), nnx.relu, nnx.Linear(300, 10, rngs=rngs)
        )
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        return Call(train_step, (model, optimizer, sample_normal((128, 784))), jit=False)

    # No mask: its placeholder nodes would add NNX traversal time to Optax's.
    optimizers = OPTIMIZERS | {"optax.adamw": optax.adamw(RATE, weight_decay=1e-4)}
    calls = {name: functools.partial(make_call, tx) for name, tx in optimizers.items()}
    yield Job("training step, NNX MLP", calls, budget_seconds=5)


CASES = (
    {
        name: functools.partial(generate_tree_jobs, name)
        for name in ("small", "large", "odd", "leaves")
    }
    | {name: functools.partial(generate_large_tree_jobs, name) for name in ("tenfold", "gpt2")}
    | {
        "bfloat16": generate_bfloat16_jobs,
        "eager": generate_eager_jobs,
        "linen": generate_linen_jobs,
        "nnx": generate_nnx_jobs,
    }
)
