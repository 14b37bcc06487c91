import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxreg
from jaxreg import ranges

COSINE = optax.warmup_cosine_decay_schedule(0, 0.01, 50, 400)


def compute_remaining_fraction(rate, strength, steps):
    """Return the fraction of a weight that remains after `steps` steps of decay alone."""
    tx = jaxreg.decoupled(optax.sgd(rate), jaxreg.L2(strength), rate)
    options = {"key": jnp.zeros(2, jnp.uint32), "epochs": steps}
    return jaxreg.fit(
        lambda w, x, key: x * w[0], jnp.ones(1), tx, np.zeros(1), **options
    ).params[0]


@pytest.mark.parametrize("rate", [0.003, COSINE])
def test_decay_range_spans_negligible_to_total_decay(rate):
    bounds = ranges.decay(rate, 400)
    assert compute_remaining_fraction(rate, bounds.low, 400) == pytest.approx(
        np.exp(-0.01), abs=1e-4
    )
    assert 0 <= compute_remaining_fraction(rate, bounds.high, 400) < 1e-20


def test_decay_range_for_extreme_step_counts():
    assert ranges.decay(0.1, 1).high == pytest.approx(5)
    steps = 2_000_000_000
    bounds = ranges.decay(optax.linear_schedule(1e-3, 0, steps), steps)
    assert bounds.low == pytest.approx(0.01 / 1e6, rel=1e-3)


def test_noise_range_scales_with_inputs():
    images = np.random.default_rng(0).integers(0, 256, (500, 4, 4, 1), np.uint8)
    images[:, :3] = 0
    high = ranges.noise(images).high
    assert high == pytest.approx(12**-0.5, rel=0.05)
    for rescaled in (images / 255, jnp.asarray(images / 255, jnp.bfloat16)):
        assert ranges.noise(rescaled).high == pytest.approx(high, rel=1e-2)
    frame = pd.DataFrame({"a": [0, 4], "b": [1.0, 5.0], "c": [True, False]})
    assert ranges.noise(frame).high == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ranges.decay(0.0, 10), "is 0 in all 10 steps"),
        (lambda: ranges.decay(lambda step: -0.1, 10), "non-negative"),
        (lambda: ranges.decay(0.1, 0), "steps must be"),
        (lambda: ranges.noise([[1.0]]), "at least 2 rows"),
        (lambda: ranges.noise(np.ones((3, 2))), "no variance"),
        (lambda: ranges.noise([1.0, np.nan]), "inputs must be"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
