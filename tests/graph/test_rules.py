"""The table of primitives, and the units, row independence and FLOPs that follow from it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreg.graph import Graph, Units, _primitives, count_flops, is_rowwise

WEIGHTS = [jnp.ones((3, 4)), jnp.ones((4, 2))]


def trace_mlp(activation, batch_size=2):
    inputs = [jnp.ones((batch_size, 3))]
    return Graph.from_function(lambda w, x: activation(x[0] @ w[0]) @ w[1], WEIGHTS, inputs)


def get_hidden_units(activation):
    """Return the first layer's output units, the second's input units, and the pinned mask."""
    units = Units(trace_mlp(activation))
    produced = units.get_axis_units((0, 1))
    return produced, units.get_axis_units((1, 0)), units.pinned[produced]


@pytest.mark.parametrize(
    ("activation", "order"),
    [
        (jax.nn.gelu, [0, 1, 2, 3]),
        (lambda h: h.T.T.reshape(-1, 1, 4)[:, 0], [0, 1, 2, 3]),
        (lambda h: jnp.stack([h, h]).sum(0), [0, 1, 2, 3]),
        (lambda h: jnp.concatenate([h[:, 2:], h[:, :2]], 1), [2, 3, 0, 1]),
    ],
)
def test_channels_tied_through_primitive(activation, order):
    produced, read, is_pinned = get_hidden_units(activation)
    assert len(set(produced)) == 4 and not is_pinned.any()
    np.testing.assert_array_equal(produced[order], read)


@pytest.mark.parametrize("activation", [jax.nn.softmax, lambda h: h.cumsum(1), jnp.sort])
def test_mixed_channels_pinned(activation):
    assert get_hidden_units(activation)[2].all()


def test_table_entry_enables_channel_and_row_analysis(monkeypatch):
    def apply_polygamma(h):
        return jax.lax.polygamma(1.0, h)

    def analyze_graph():
        pair, triple = trace_mlp(apply_polygamma), trace_mlp(apply_polygamma, 3)
        return not get_hidden_units(apply_polygamma)[2].any(), is_rowwise(pair, triple, 3)

    assert analyze_graph() == (False, False)
    monkeypatch.setitem(_primitives.PRIMITIVES, "polygamma", _primitives.PRIMITIVES["tanh"])
    assert analyze_graph() == (True, True)


def test_table_has_one_entry_per_primitive():
    assert sorted(" ".join(_primitives._TABLE).split()) == sorted(_primitives.PRIMITIVES)


def test_count_flops_two_per_multiply_add():
    units = Units(trace_mlp(jnp.tanh))
    is_live = np.ones_like(units.pinned)
    assert count_flops(units, is_live) == 2 * 2 * (3 * 4 + 4 * 2)
    is_live[units.get_axis_units((0, 1))[:3]] = False
    assert count_flops(units, is_live) == 2 * 2 * (3 + 2)
