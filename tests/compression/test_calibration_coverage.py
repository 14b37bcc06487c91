"""Tests of `prune` where calibration rows miss experts, or inputs are collinear or too many."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreg import prune
from jaxreg.compression.calibration import _calibration
from tests.compression.models import sample_correlated, sample_normal
from tests.marks import mark_slow

EXPERTS, X, HELD_OUT = (
    sample_normal(3, 16, 16),
    sample_normal(512, 16, seed=1),
    sample_normal(512, 16, seed=2),
)


def dispatch_rows(x, gates):
    return gates.T[:, :, None] * x


# Each maps (weights, rows, one-hot gates) to the output of each row's expert.
MIXTURES = {
    "batch axis": lambda w, x, gates: (dispatch_rows(x, gates) @ w).sum(0),
    "input axis": lambda w, x, gates: jnp.einsum("ebi,eio->bo", dispatch_rows(x, gates), w),
    "output axis": lambda w, x, gates: (gates[..., None] * jnp.einsum("bi,eio->beo", x, w)).sum(
        1
    ),
    "loop": lambda w, x, gates: sum(dispatch_rows(x, gates)[e] @ w[e] for e in range(3)),
    "constant fill": lambda w, x, gates: (
        gates.T[..., None] * ((dispatch_rows(x - 1, gates) + 1) @ w)
    ).sum(0),
}


def route_rows(rare_count, row_count=512):
    """Return one-hot gates that send the last `rare_count` rows to expert 2."""
    rows = np.arange(row_count)
    return np.eye(3, dtype=np.float32)[np.where(rows < row_count - rare_count, rows % 2, 2)]


def compute_error(kernel, pruned, x=HELD_OUT):
    return np.linalg.norm(x @ (kernel - pruned)) / np.linalg.norm(x @ kernel)


def prune_by_magnitude(kernel, structure=None):
    """Zero the smaller half of the 16 × 16 `kernel`, in the pattern `structure`."""
    if structure == "2:4":
        runs = abs(kernel).reshape(4, 4, 16)
        return kernel * (runs > np.median(runs, 1, keepdims=True)).reshape(16, 16)
    size = 1 if structure is None else structure[0]
    norms = (kernel**2).reshape(16 // size, size, -1, size).sum((1, 3))
    return kernel * np.kron(norms > np.median(norms), np.ones((size, size)))


@pytest.mark.parametrize(
    ("mixture", "rare_count", "structure"),
    [
        ("batch axis", 0, None),
        ("batch axis", 8, None),
        mark_slow("input axis", 8, None),
        mark_slow("output axis", 0, None),
        mark_slow("loop", 8, None),
        *(mark_slow(x, 0, None) for x in ("input axis", "loop", "constant fill")),
        *(mark_slow(x, 8, None) for x in ("output axis", "constant fill")),
        *(mark_slow(x, 8, y) for x in ("batch axis", "input axis") for y in ("2:4", (2, 2))),
    ],
)
def test_undersampled_expert_is_pruned_by_magnitude(mixture, rare_count, structure, caplog):
    batch = X, route_rows(rare_count)
    pruned = prune(MIXTURES[mixture], EXPERTS, [batch], 0.5, structure=structure)
    np.testing.assert_array_equal(pruned[2], prune_by_magnitude(EXPERTS[2], structure))
    assert np.mean(pruned == 0) == 0.5
    for kernel, result in zip(EXPERTS[:2], pruned, strict=False):
        baseline = compute_error(kernel, prune_by_magnitude(kernel, structure))
        assert compute_error(kernel, result) < 1.15 * baseline
    name = "'(array)[2]'" if mixture == "loop" else "expert 2 of '(array)'"
    assert f"through {name} ({rare_count} rows)." in caplog.text


@pytest.mark.parametrize("rare_count", [mark_slow(0), 8])
def test_layer_with_gated_output_gets_average_sparsity(rare_count, caplog):
    def apply_mixture(kernels, x, gates):
        return sum(gates[:, e : e + 1] * (x @ kernels[e]) for e in range(3))

    pruned = prune(apply_mixture, EXPERTS, [(X, route_rows(rare_count))], 0.5)
    baseline = compute_error(EXPERTS[2], prune_by_magnitude(EXPERTS[2]))
    assert np.mean(pruned[2] == 0) == 0.5
    assert compute_error(EXPERTS[2], pruned[2]) < 1.15 * baseline
    assert f"through '(array)[2]' ({rare_count} rows)." in caplog.text


def test_rare_expert_with_enough_rows_is_refitted(caplog):
    x, held_out = sample_correlated(512, 16), sample_correlated(512, 16, seed=5)
    pruned = prune(MIXTURES["batch axis"], EXPERTS, [(x, route_rows(40))], 0.5)
    baseline = compute_error(EXPERTS[2], prune_by_magnitude(EXPERTS[2]), held_out)
    assert compute_error(EXPERTS[2], pruned[2], held_out) < baseline / 2
    assert not caplog.text


@pytest.mark.slow
def test_rows_outside_sensitivity_sample_are_counted(caplog):
    batches = [(X, route_rows(0))] * 8 + [(X[:100], route_rows(100, 100))]
    prune(MIXTURES["batch axis"], EXPERTS, batches, 0.5)
    assert not caplog.text


@pytest.mark.parametrize("rare_count", [0, 8])
@pytest.mark.slow
def test_undersampled_expert_keeps_average_fraction_of_units(rare_count, caplog):
    def apply_mixture(params, x, gates):
        pairs = zip(dispatch_rows(x, gates)[1:], params, strict=True)
        return sum(jnp.tanh(rows @ expert["up"]) @ expert["down"] for rows, expert in pairs)

    params = [{"up": EXPERTS[0] / 4, "down": EXPERTS[i]} for i in (1, 2)]
    pruned = prune(apply_mixture, params, [(X, route_rows(rare_count))], 0.5, structure="units")
    norms = np.linalg.norm(EXPERTS[2], axis=1, keepdims=True)
    expected = EXPERTS[2] * (norms > np.median(norms))
    np.testing.assert_allclose(pruned[1]["down"], expected, rtol=1e-5)
    assert f"'1/down' ({rare_count} rows)" in caplog.text


def apply_linear(kernel, x):
    return x @ kernel


def test_reading_only_first_token_is_not_undersampling(caplog):
    prune(lambda w, x: (x @ w)[:, 0], EXPERTS[0], [X.reshape(16, 32, 16)], 0.5)
    assert not caplog.text


def test_removed_input_is_named(caplog):
    pruned = prune(apply_linear, EXPERTS[0], [X * (np.arange(16) > 1)], 0.5)
    assert np.mean(pruned[:2] == 0) > 0.9
    assert "zero in every calibration row" in caplog.text and "of '(array)'" in caplog.text


IDENTITY, ZEROS = np.eye(4, dtype=np.float32), np.zeros((4, 8), np.float32)
# Each makes 16 inputs of a few independent ones.
MIXINGS = {
    "copies and zeros": np.hstack([ZEROS, IDENTITY, IDENTITY]),
    "scaled copies": np.hstack([factor * IDENTITY for factor in (1, -2, 0.1, 30)]),
    "sums": np.hstack([IDENTITY, sample_normal(4, 12)]),
    "distant pairs": np.tile(np.eye(8, dtype=np.float32), 2),
    "adjacent pairs": np.repeat(np.eye(8, dtype=np.float32), 2, 1),
}


@pytest.mark.parametrize(
    ("mixing", "target", "structure"),
    [
        ("copies and zeros", 0.75, None),
        mark_slow("copies and zeros", 0.625, None),
        ("scaled copies", 0.75, None),
        ("sums", 0.75, None),
        mark_slow("distant pairs", 0.5, None),
        mark_slow("distant pairs", 0.5, "2:4"),
        mark_slow("adjacent pairs", 0.5, "2:4"),
        mark_slow("copies and zeros", 0.75, (4, 4)),
    ],
)
def test_collinear_inputs_are_pruned_without_error(mixing, target, structure):
    x, held_out = (rows[:, : len(MIXINGS[mixing])] @ MIXINGS[mixing] for rows in (X, HELD_OUT))
    pruned = prune(apply_linear, EXPERTS[0], [x], target, structure=structure)
    assert compute_error(EXPERTS[0], pruned, held_out) < 1e-4
    assert np.mean(pruned == 0) == target


def test_near_copies_reach_least_squares_error():
    x = np.tile(X[:, :8], 2) + 0.02 * HELD_OUT
    best = np.zeros((16, 16))
    best[:8] = np.linalg.lstsq(x[:, :8], x @ EXPERTS[0])[0]
    pruned = prune(apply_linear, EXPERTS[0], [x], 0.5)
    assert compute_error(EXPERTS[0], pruned, x) < 1.1 * compute_error(EXPERTS[0], best, x)


def test_merging_copies_keeps_existing_zeros():
    kernel = EXPERTS[0] * (sample_normal(16, 16, seed=3) > -1)
    pruned = prune(apply_linear, kernel, [np.tile(X[:, :8], 2)], 0.5)
    assert not pruned[kernel == 0].any() and np.mean(pruned == 0) == 0.5


@pytest.mark.parametrize("structure", [None, "units"])
def test_layer_with_too_many_inputs_raises_before_any_computation(structure, monkeypatch):
    monkeypatch.delattr(_calibration, "analyze_sensitivity")
    params = {"first": np.ones((2, 50_176), "f"), "wide": np.ones((50_176, 2), "f")}
    with pytest.raises(ValueError, match=r"'wide' has 50,176 inputs.*limit.*where="):
        prune(
            lambda p, x: jax.nn.relu(x @ p["first"]) @ p["wide"],
            *(params, [X[:4, :2]], 0.5),
            structure=structure,
        )


def test_input_limit_follows_memory(monkeypatch):
    monkeypatch.setattr(_calibration, "get_memory_limit", lambda: 8 * 3 * 4 * 10**2)
    with pytest.raises(ValueError, match=r"has 16 inputs, and prune's limit for it is 10\."):
        prune(MIXTURES["batch axis"], EXPERTS, [(X, route_rows(0))], 0.5)
