"""Compact models against the dense ones, and against models built at the same widths."""

import functools
import time

import jax
import jax.numpy as jnp

import jaxreg
from scripts.benchmarks.models import compute_logits, init_cnn, init_mlp, sample_normal
from scripts.benchmarks.timing import Call, Job


def generate_jobs(title, apply_fn, dense, reference, shape, batches, output_layer):
    """Zero the incoming weights of 3 in 4 hidden units, and time the compact model."""
    hidden = jaxreg.mask(dense, jaxreg.weights & ~jaxreg.select(output_layer))
    dense = jax.tree.map(
        lambda w, h: w * (jnp.arange(w.shape[-1]) % 4 == 0) if h else w, dense, hidden
    )
    start = time.perf_counter()
    small = jaxreg.compact(apply_fn, dense, sample_normal((1, *shape)))
    note = f"{small.report.parameters} parameters in {time.perf_counter() - start:.1f} s"
    for batch in batches:
        x, jitted = sample_normal((batch, *shape)), jax.jit(apply_fn)
        calls = {
            "compact": functools.partial(
                Call, small.apply, (small.params, x), False, note=note
            ),
            "reference": functools.partial(Call, jitted, (reference, x), False),
            "dense": functools.partial(Call, jitted, (dense, x), False),
        }
        yield Job(f"{title}, batch {batch}", calls)


def generate_mlp_jobs(width, batches):
    dense, reference = (init_mlp(784, w, w, w, 10) for w in (width, width // 4))
    return generate_jobs(
        f"MLP of width {width}", compute_logits, dense, reference, (784,), batches, "3/*"
    )


def generate_cnn_jobs():
    dense, reference = (init_cnn(32, 3, w, 2 * w, 4 * w) for w in (64, 16))
    return generate_jobs("CNN", compute_logits, dense, reference, (32, 32, 3), (1, 64), "3/*")


def generate_resnet_jobs():
    import flax.linen as nn

    class ResNet18(nn.Module):
        width: int

        @nn.compact
        def __call__(self, x):
            def apply_conv_block(x, width, size, stride=1):
                return nn.BatchNorm(True)(
                    nn.Conv(width, (size, size), stride, use_bias=False)(x)
                )

            x = nn.max_pool(
                nn.relu(apply_conv_block(x, self.width, 7, 2)), (3, 3), (2, 2), "SAME"
            )
            for block in range(8):
                width, stride = self.width << block // 2, 2 if block in (2, 4, 6) else 1
                y = apply_conv_block(nn.relu(apply_conv_block(x, width, 3, stride)), width, 3)
                x = nn.relu(y + (apply_conv_block(x, width, 1, 2) if stride == 2 else x))
            return nn.Dense(1000, name="classes")(x.mean((1, 2)))

    def apply_fn(params, x):
        return ResNet18(params["params"]["Conv_0"]["kernel"].shape[-1]).apply(params, x)

    shape = (224, 224, 3)
    dense, reference = (
        jax.jit(ResNet18(width).init)(jax.random.key(0), sample_normal((1, *shape)))
        for width in (64, 16)
    )
    return generate_jobs("ResNet-18", apply_fn, dense, reference, shape, (4,), "*/classes/*")


CASES = {
    "small": generate_cnn_jobs,
    "large": functools.partial(generate_mlp_jobs, 1024, (1, 256)),
    "tenfold": functools.partial(generate_mlp_jobs, 3712, (256,)),
    "resnet": generate_resnet_jobs,
}
