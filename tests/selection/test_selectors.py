"""Tests the forms of `where=`, their errors, and `explain`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict

import jaxreg
from jaxreg import biases, everything, select, weights
from jaxreg._core import flatten_with_paths

LAYER = {"kernel": np.ones((2, 2)), "bias": np.ones(2)}
PARAMS = {"body": LAYER, "head": LAYER, "count": np.int32(1), "missing": None}


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (None, "body/kernel head/kernel"),
        (biases, "body/bias head/bias"),
        (everything, "body/bias body/kernel head/bias head/kernel"),
        ("h*l", "head/kernel"),
        (["body/bias", "head/k*"], "body/bias head/kernel"),
        (weights & ~select("head/*"), "body/kernel"),
        ("head/bias" | weights, "body/kernel head/bias head/kernel"),
        (lambda path, leaf: path.startswith("head") and leaf.ndim == 1, "head/bias"),
        (lambda p: jax.tree.map(lambda x: x.ndim == 1, p), "body/bias head/bias"),
        ({"body": True, "head": {"kernel": False, "bias": None}}, "body/bias body/kernel"),
        (FrozenDict(body=np.False_, head=True), "head/bias head/kernel"),
    ],
)
def test_where_forms_select_expected_leaves(where, expected):
    mask = jaxreg.mask(PARAMS, where)
    assert jax.tree.structure(mask) == jax.tree.structure(PARAMS)
    assert [x.path for x in flatten_with_paths(mask) if x.value] == expected.split()


def test_equal_selections_and_new_strengths_do_not_recompile():
    traces = []

    @jax.jit
    def compute_value(penalty):
        traces.append(penalty)
        return penalty(PARAMS)

    for strength in (1, 2.0, 3.0):
        where = select(["*bias", "head/*"]) & select({"body": False, "head": True})
        assert compute_value(jaxreg.L1(strength, where=where)) == 6 * strength
    assert len(traces) == 1


@pytest.mark.parametrize("where", ["haed/*", ["head/*", "bdoy/*"], ~select("haed/*"), "count"])
def test_empty_selection_error_lists_paths(where):
    with pytest.raises(ValueError, match=r"(?s)matches no float.*head/kernel.*"):
        jaxreg.mask(PARAMS, where)


def test_allow_empty_gives_zero_penalty():
    assert jaxreg.L1(1.0, where="nothing", allow_empty=True)(PARAMS) == 0


def test_invalid_mask_error_names_leaf():
    with pytest.raises(ValueError, match="no entry for 'head/bias'"):
        jaxreg.mask(PARAMS, {"body": True})
    with pytest.raises(TypeError, match=r"one bool per leaf.*'body'"):
        select({"body": np.ones(2, bool)})
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda flag: jaxreg.L1(1.0, where=flag)(jnp.ones(2)))(True)


def test_explain_reports_fractions_and_exclusion_reasons():
    params = PARAMS | {"odd\nname\x1b": np.ones((2, 2))}
    penalty = jaxreg.L1(1.0, where="*/kernel") + jaxreg.L2(4.0, where="head/kernel")
    explanation = jaxreg.explain(params, penalty)
    rows = {row.path: row for row in explanation.rows}
    assert (rows["body/kernel"].value, rows["head/kernel"].value) == (4, 12)
    assert explanation.value == penalty(params)
    assert rows["count"].note == "left out: not a float array (int32)"
    lines = str(explanation).splitlines()
    assert len(lines) == len(rows) + 2
    assert "75.0%" in lines[5]
    assert lines[6].startswith(r"odd\nname\x1b")
    assert lines[6].endswith("left out: not in where=")
