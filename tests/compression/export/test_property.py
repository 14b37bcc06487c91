"""Property tests of what a compact, loaded or rebuilt model accepts and returns."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreg import compact, load_compact
from jaxreg.graph import Graph, is_rowwise
from tests.compression.export.networks import (
    assert_matches_or_rejects,
    draw_normal,
    make_mlp,
    make_sparse_params,
    save_and_load,
)
from tests.marks import mark_slow_except

# Steps on hidden values of shape (rows, positions, units), and a flag.
ROWWISE = [
    lambda h, _: jax.nn.softplus(h),
    lambda h, _: jax.nn.relu(h) * h,
    lambda h, _: h + h.sum(1, keepdims=True),
    lambda h, _: h - h.mean(1, keepdims=True) / 2,
    lambda h, _: jnp.cumsum(h, 1),
    lambda h, _: jnp.pad(h, ((0, 0), (1, 0), (0, 0)))[:, :-1],
    lambda h, _: jnp.tanh(h.reshape(-1, 6)).reshape(h.shape),
    lambda h, _: h.reshape(len(h), -1).reshape(h.shape),
    lambda h, _: jnp.stack([h, jnp.sin(h)], 1).max(1),
    lambda h, _: jax.nn.softmax(h @ h.mT) @ h,
    lambda h, _: h + jnp.arange(h.shape[1])[:, None],
    lambda h, _: jax.lax.scan(lambda c, y: (c + y, c * y), h[:, 0], h.swapaxes(0, 1))[
        1
    ].swapaxes(0, 1),
    lambda h, _: h + np.ones((len(h), 1, 6), np.float32),
    lambda h, _: jax.lax.map(jnp.sin, h),
    lambda h, flag: h + flag,
    lambda h, flag: jnp.cos(h) if flag else h,
]
MIXING = [
    lambda h, _: h - h.mean(0),
    lambda h, _: h + h.sum(0),
    lambda h, _: h * len(h),
    lambda h, _: h + 1 if len(h) % 5 == 0 else h,
    lambda h, _: h[::-1],
    lambda h, _: jax.lax.map(lambda row: row - h.max(0), h),
    lambda h, _: h + h[:1],
    lambda h, _: jnp.roll(h, 1, 0),
    lambda h, _: jnp.cumsum(h, 0),
    lambda h, _: jnp.sort(h, 0),
    lambda h, _: h + jnp.arange(len(h))[:, None, None],
    lambda h, _: h + np.arange(len(h), dtype=np.float32)[:, None, None],
    lambda h, _: h.swapaxes(0, 1).reshape(h.shape),
    lambda h, _: h.reshape(6, -1).T.reshape(h.shape),
    lambda h, _: h.at[0].set(0),
    lambda h, _: h.at[:, 0].set(h[0, 0]),
    lambda h, _: h[jnp.argsort(h[:, 0, 1])],
    lambda h, _: jnp.pad(h, ((1, 0), (0, 0), (0, 0)))[:-1],
    lambda h, _: jnp.einsum("apu,bpu,bpv->apv", h, h, h) / 9,
    lambda h, _: jax.lax.reduce_window(h, 0.0, jax.lax.add, (3, 1, 1), (1, 1, 1), "SAME"),
    lambda h, _: jax.lax.scan(lambda c, y: (c + y, c), jnp.zeros(h.shape[1:]), h)[1],
    lambda h, _: jax.lax.fori_loop(0, 2, lambda _, h: h - h.max(0), h),
    lambda h, _: h + jax.random.normal(jax.random.key(0), h.shape),
]


def compose_steps(steps):
    return make_mlp(lambda h, flag: functools.reduce(lambda h, step: step(h, flag), steps, h))


# These mix no units and have a rule in `graph`, so `compact` must remove some.
UNITWISE = [ROWWISE[i] for i in (0, 1, 2, 3, 4, 5, 8, 10, 12, 14, 15)]
UNITWISE_MIXING = [MIXING[i] for i in (0, 1, 2, 3, 4, 6, 7, 8, 10, 11, 17)]
BRANCH_ON_FLAG = ROWWISE[-1]


def expand_params(small, params):
    """Return the compact parameters at the dense shapes, with zeros for the removed units."""
    (_, units), *_ = small._model.kept
    expanded = jax.tree.map(np.zeros_like, params) | {"b2": small.params["b2"]}
    expanded["W1"][:, units] = small.params["W1"]
    expanded["b1"][units], expanded["W2"][units] = small.params["b1"], small.params["W2"]
    return expanded


@pytest.mark.parametrize(
    ("is_unitwise", "seed"),
    mark_slow_except(
        [(False, seed) for seed in range(6)] + [(True, seed) for seed in range(16)],
        [(True, 1), (True, 2)],
    ),
)
def test_each_model_form_accepts_documented_inputs(is_unitwise, seed, tmp_path):
    rng, mixes_rows = np.random.default_rng(seed), seed % 2
    rowwise, mixing = (UNITWISE, UNITWISE_MIXING) if is_unitwise else (ROWWISE, MIXING)
    steps = list(rng.choice(rowwise, 2)) + list(rng.choice(mixing, mixes_rows))
    net, params = compose_steps(rng.permutation(steps)), make_sparse_params(seed)
    # With equal rows, no numerical check could detect that they are mixed.
    example = np.ones((rng.integers(1, 4), 2, 3), np.float32)
    small = compact(net, params, example, False)
    lost_units = small.params["b1"].size < params["b1"].size
    assert lost_units or not is_unitwise
    program, rebuilt = save_and_load(small, tmp_path), load_compact(tmp_path / "model", net)
    expanded = expand_params(small, params)

    # Each input, and whether a saved program accepts it.
    cases = [
        (draw_normal(*example.shape), False, True),
        (draw_normal(5, 2, 3), False, not mixes_rows),
        (draw_normal(len(example), 3, 3), False, False),
        (draw_normal(*example.shape), True, BRANCH_ON_FLAG not in steps),
        (rng.integers(0, 3, example.shape, np.uint8), False, True),
    ]
    reference = jax.jit(net, static_argnums=2)
    for x, flag, fits_program in cases:
        # `small` may reject only an input for which its folded constants are wrong.
        is_foldable = np.allclose(
            *(reference(p, x, flag) for p in (expanded, params)), 1e-4, 1e-4
        )
        accepted = [
            assert_matches_or_rejects(
                model, net, params, x, flag, expected=reference(params, x, flag)
            )
            for model in (small, program, rebuilt)
        ]
        assert accepted == [is_foldable, fits_program, fits_program or not lost_units]


@pytest.mark.parametrize("step", ROWWISE + MIXING)
def test_is_rowwise_classifies_step(step):
    def trace(rows):
        hidden = jax.ShapeDtypeStruct((rows, 2, 6), np.float32)
        return Graph.from_function(lambda _, inputs: step(*inputs, True), [], [hidden])

    assert is_rowwise(trace(2), trace(5), 5) == (step in ROWWISE)
