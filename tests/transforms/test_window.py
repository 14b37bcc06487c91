"""`proximal` releases a zero quickly without noise, and keeps it under rare gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from jaxreg import L1, GroupLasso, proximal
from jaxreg.transforms._window import MeanWindow, decode_dual
from tests.helpers import apply_step, assert_close, train

ROW_COUNT, STEP_COUNT = 500, 10_000


def apply_soft_threshold(w, step_size):
    return w - jnp.clip(w, -step_size, step_size)


@functools.partial(jax.jit, static_argnums=1)
def count_release_steps(penalty, window, change_step, before, after, noise):
    """Return the number of steps for which each row remains zero after its gradient changes."""
    tx, w = proximal(optax.sgd(0.1), penalty, window=window), jnp.zeros((len(noise), 2))

    def run_step(step, carry):
        signs = jnp.sign(jnp.sin(1.7 * step))
        gradient = jnp.where(step < change_step, before, after) + signs * noise[:, None] + w
        return apply_step(tx, *carry, gradient)

    def record_step(carry, step):
        carry = run_step(step, carry)
        return carry, (carry[0] == 0).all(1)

    carry = jax.lax.fori_loop(0, change_step, run_step, (w, tx.init(w)))
    _, is_zero = jax.lax.scan(record_step, carry, change_step + jnp.arange(1000))
    return jnp.cumprod(is_zero, 0).sum(0)


@pytest.mark.parametrize(
    "penalty",
    [
        L1(0.1),
        GroupLasso(0.1, axis=1),
        jaxreg.Custom(lambda w: abs(w).sum(), 0.1, apply_soft_threshold),
        pytest.param(jaxreg.MCP(0.1), marks=pytest.mark.slow),
        pytest.param(GroupLasso(0.1, group_ids=[[0], [1]]), marks=pytest.mark.slow),
        pytest.param(GroupLasso(0.05, axis=1) + L1(0.05), marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_zero_is_released_within_100_steps_at_any_step(penalty):
    for change_step in (100, 100_000):
        for before, after in [(0.0, 0.11), (-0.09, 0.2), (0.05, -10.0)]:
            noise = np.float32([0, 0.02])
            steps = count_release_steps(penalty, None, change_step, before, after, noise)
            assert 0 < steps.min() <= steps.max() < 100
    assert count_release_steps(penalty, None, 100, 0.0, 0.07, noise).min() == 1000


@pytest.mark.parametrize("penalty", [L1(0.1), GroupLasso(0.1, axis=1)], ids=repr)
def test_noisy_row_does_not_delay_clean_row(penalty):
    clean, noisy = count_release_steps(penalty, None, 100_000, 0.0, 0.11, np.float32([0, 3]))
    assert clean < 100 and noisy == 1000


def test_constraint_is_released_within_100_steps():
    steps = count_release_steps(jaxreg.NonNegative(), None, 100_000, 0.1, -0.01, np.zeros(1))
    assert 0 < steps[0] < 100


def test_fixed_window_sets_release_time():
    (steps,) = count_release_steps(L1(0.1), 200, 10, 0.0, 0.11, np.zeros(1))
    assert abs(steps - 200 * np.log(11)) < 3


def test_idle_steps_preserve_zero_group_mean():
    def count_nonzero(call_count):
        tx = proximal(optax.MultiSteps(optax.sgd(0.1), 2), GroupLasso(0.1, axis=0), window=10)
        return jnp.count_nonzero(train(tx, jnp.zeros(2), call_count, lambda w, _: w + 0.11))

    # 1 − 0.9ᵏ reaches 0.1/0.11 after k = 23 real steps.
    assert (count_nonzero(44), count_nonzero(48)) == (0, 2)


@jax.jit
def train_embedding(penalty, rows, targets):
    def compute_gradient(w, step):
        return jnp.zeros_like(w).at[rows[step]].set(w[rows[step]] - targets[step])

    tx = proximal(optax.adam(optax.cosine_decay_schedule(0.01, STEP_COUNT)), penalty)
    return train(tx, jnp.zeros((ROW_COUNT, targets.shape[1])), STEP_COUNT, compute_gradient)


@pytest.mark.parametrize("frequency", ["equal", "zipf"])
@pytest.mark.parametrize(
    ("penalty", "width"), [(L1(1e-3), 1), (GroupLasso(7e-4, axis=1), 4)], ids=["L1", "groups"]
)
def test_rare_rows_match_exact_support(penalty, width, frequency):
    rng = np.random.default_rng(0)
    rows, targets = (
        np.arange(STEP_COUNT) % ROW_COUNT,
        rng.choice([-1.0, 1], (STEP_COUNT, width)),
    )
    if frequency == "zipf":
        weights = 1 / np.arange(1, ROW_COUNT + 1)
        rows = rng.choice(ROW_COUNT, STEP_COUNT, p=weights / weights.sum())
        targets[rows % 5 == 0] = 1
    mean_gradient = np.zeros((ROW_COUNT, width))
    np.add.at(mean_gradient, rows, targets / STEP_COUNT)
    # A row is non-zero at the optimum if and only if this ratio exceeds 1.
    ratio = np.sqrt(np.mean(mean_gradient**2, 1)) / penalty.strength

    is_nonzero = np.asarray(train_embedding(penalty, rows, targets)).any(1)
    assert np.mean(is_nonzero != (ratio > 1.001)) < 0.06
    assert is_nonzero[ratio > 3].all()
    assert frequency == "zipf" or is_nonzero.mean() < 0.1


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
def test_encoded_dual_is_unbiased(dtype, x64):
    values = np.random.default_rng(0).normal(size=50).astype(dtype)
    squared_lengths = np.geomspace(100, 1e18, 50, dtype=np.float32)

    def round_trip(step):
        window = MeanWindow.from_step(2**30 + step, None)
        dual = window.encode_dual(jnp.asarray(values), jnp.asarray(squared_lengths))
        return decode_dual(dual), window.update_squared_length(dual, jnp.zeros(50))

    decoded, lengths = map(np.asarray, jax.jit(jax.vmap(round_trip))(np.arange(4096)))
    epsilon = np.finfo(dtype).eps
    assert np.all(abs(decoded - values) <= 256 * epsilon * abs(values))
    assert np.all(abs(np.mean(decoded - values, 0)) <= epsilon * abs(values))
    expected = (np.sqrt(squared_lengths) - 1) ** 2
    assert_close(lengths.mean(0, float)[1:-1], expected[1:-1], rtol=0.01)
