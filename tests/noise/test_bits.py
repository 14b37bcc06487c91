"""Statistical tests of the masks. Bounds are five or more standard errors wide."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxreg import dropout
from jaxreg.noise import _bits

KEY, SIZE = jax.random.key(0), 2**20


def sample_signs(key, shape=(SIZE,)):
    """Return a dropout mask at rate ½, as ±1."""
    return np.asarray(dropout(key, jnp.ones(shape), 0.5)) - 1


def compute_correlations(a, b):
    """Return the correlation of `a` and `b` at every circular shift, in standard errors."""
    return np.fft.irfft(np.fft.rfft(a) * np.fft.rfft(b).conj()) / np.sqrt(len(a))


@pytest.mark.parametrize("rate", [1e-4, 1e-3, 0.1, 0.5, 0.9, 1 - 1e-4])
def test_keep_rate(rate):
    count = 2**24
    dropped = int(jnp.sum(dropout(KEY, jnp.ones(count), rate) == 0))
    assert abs(dropped - count * rate) < 5 * np.sqrt(count * rate * (1 - rate))


@pytest.mark.parametrize("seed", [(0, 0), (1, 0), (0x9E3779B9, 0x12345678)])
@pytest.mark.parametrize("bit", [31, 24, 16, 0])
def test_no_correlation_at_any_stride(seed, bit):
    values = np.asarray(_bits.generate_bits(jnp.array(seed, jnp.uint32), (SIZE,)))
    mask = 2.0 * (values >> bit & 1) - 1
    assert abs(compute_correlations(mask, mask)[1:]).max() < 6


def test_no_correlation_between_indices_one_bit_apart():
    counter = jnp.arange(SIZE, dtype=jnp.uint32) * np.uint32(2654435761)
    seed = _bits.draw_seed(KEY)
    for bit in range(32):
        differs = (
            _bits._hash_counter(seed, counter)
            ^ _bits._hash_counter(seed, counter ^ np.uint32(1 << bit))
        ) >> 31
        assert abs(differs.mean() - 0.5) < 6 * 0.5 / np.sqrt(SIZE / 2)


def test_rows_and_columns_are_independent():
    mask = sample_signs(KEY, (1024, 1024))
    for gram in (mask @ mask.T, mask.T @ mask):
        scores = gram[np.triu_indices(1024, 1)] / 32
        assert abs(scores).max() < 6
        assert scores.std() == pytest.approx(1, abs=0.01)


def test_runs_of_eight_are_uniform():
    patterns = np.packbits(sample_signs(KEY) > 0)
    assert stats.chisquare(np.bincount(patterns, minlength=256)).pvalue > 1e-4


@pytest.mark.parametrize(
    "make_key",
    [
        lambda: jax.random.key(1),
        lambda: jax.random.split(KEY)[0],
        lambda: jax.random.split(KEY)[1],
        lambda: jax.random.fold_in(KEY, 7),
    ],
)
def test_related_keys_give_uncorrelated_masks(make_key):
    assert abs(compute_correlations(sample_signs(KEY), sample_signs(make_key()))).max() < 6


def test_consecutive_steps_are_independent():
    keys = jax.vmap(jax.random.fold_in, (None, 0))(KEY, jnp.arange(512))
    masks = np.asarray(jax.vmap(lambda key: dropout(key, jnp.ones(4096), 0.5))(keys)) - 1
    assert abs((masks @ masks.T)[np.triu_indices(512, 1)]).max() / 64 < 6
    assert abs(masks.sum(0)).max() / np.sqrt(512) < 5


def test_no_repeat_beyond_counter_range():
    # XLA computes only the sliced entries of these 2³⁴.
    generate_corners = jax.jit(
        lambda seed: _bits.generate_bits(seed, (4, 2**16, 2**16))[:, 0, :4096]
    )
    rows = np.asarray(generate_corners(_bits.draw_seed(KEY)))
    assert len(np.unique(rows)) > rows.size - 3


def test_sample_normal_distribution():
    assert (
        stats.kstest(_bits.sample_normal(_bits.draw_seed(KEY), (10**5,)), "norm").pvalue > 1e-4
    )
