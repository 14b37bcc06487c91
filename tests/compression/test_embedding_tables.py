"""N:M `sparsify` leaves embedding tables dense, as `prune` does."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import jaxreg
from jaxreg import sparsify
from tests.compression.models import KEY, sample_normal
from tests.helpers import apply_step, assert_close, train
from tests.marks import mark_slow

TOKENS, OPTIMIZER = np.arange(12), optax.sgd(0.01, momentum=0.9)


def compute_gradient(params, step):
    return jax.tree.map(lambda x: x * (x > 0), params)


def get_sparsities(params):
    return [float(np.mean(np.asarray(x) == 0)) for x in jax.tree.leaves(params)]


@pytest.mark.parametrize("vocabulary_size", [12, mark_slow(13)])
def test_table_trains_as_without_sparsify(vocabulary_size, caplog):
    table = sample_normal(vocabulary_size, 8)
    table[0] = 0
    params = {"embed": {"embedding": table}, "head": {"kernel": sample_normal(8, 4)}}
    result = train(sparsify(OPTIMIZER, 0.5, 10, structure="2:4"), params, 12, compute_gradient)
    expected = train(OPTIMIZER, params, 12, compute_gradient)
    assert_close(result["embed"], expected["embed"], atol=0)
    assert get_sparsities(result["head"]) == [0.5]
    assert "'embed/embedding' dense" in caplog.text


@pytest.mark.parametrize(
    ("make_table", "options", "expected"),
    [
        (lambda x: {"wte": {"weight": x}}, {}, 0),
        mark_slow(lambda x: eqx.nn.Embedding(weight=x, key=KEY), {}, 0),
        mark_slow(lambda x: {"embeddings": x}, {"where": jaxreg.everything}, 0),
        mark_slow(lambda x: {"embedding": x}, {"layout": {"*": "in_out"}}, 0),
        (
            lambda x: {"embedding": x},
            {"layout": {"0/embedding": {"inputs": 1, "outputs": 0}}},
            0.5,
        ),
    ],
)
def test_table_is_recognized(make_table, options, expected):
    params = [make_table(sample_normal(12, 8)), {"kernel": sample_normal(8, 4)}]
    result = train(sparsify(OPTIMIZER, 0.5, 1, structure="2:4", **options), params, 1)
    assert get_sparsities(result) == [expected, 0.5]


@pytest.mark.parametrize("is_tied", [mark_slow(False), mark_slow(True)])
def test_trace_selects_same_leaves_as_prune(is_tied):
    def apply_model(params, tokens):
        hidden = params["lookup"][tokens] @ params["embedding"]
        return hidden @ params["lookup"].T if is_tied else hidden

    params = {"embedding": sample_normal(8, 8), "lookup": sample_normal(12, 8)}
    layout = jaxreg.find_units(apply_model, params, TOKENS)
    result = train(sparsify(OPTIMIZER, 0.5, 1, structure="2:4", layout=layout), params, 1)
    expected = jaxreg.prune(apply_model, params, [TOKENS], 0.5, structure="2:4")
    assert get_sparsities(result) == get_sparsities(expected) == [0.5, 0]


def test_selecting_only_tables_raises():
    with pytest.raises(ValueError, match=r"'embedding' is an embedding table.*layout="):
        sparsify(OPTIMIZER, 0.5, 1, structure="2:4").init({"embedding": sample_normal(12, 8)})


def test_stored_run_finishes_pruning_its_table():
    """Releases up to 0.2.0 treated the table as a kernel, and stored a cutoff of 0 for it."""
    tx = sparsify(OPTIMIZER, 0.5, 10, structure="2:4")
    params = {"embedding": sample_normal(12, 8), "kernel": sample_normal(8, 4)}
    state = tx.init(params)
    state = state._replace(cutoffs=optax.tree.zeros_like(state.cutoffs))
    (result, _), _ = jax.lax.scan(
        lambda carry, step: (apply_step(tx, *carry, compute_gradient(carry[0], step)), None),
        (params, state),
        length=10,
    )
    expected = train(tx, {"kernel": params["embedding"]}, 10, compute_gradient)
    assert_close(result["embedding"], expected["kernel"], atol=0)
