"""Tests roles and layouts on the tensor names and shapes of published checkpoints."""

from pathlib import Path

import jax
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

import jaxreg
from jaxreg.selection import select_leaves
from tests.selection.layouts import infer_layout

NOTES = {
    "weight": "",
    "bias": "left out: a bias",
    "norm": "left out: part of a normalization layer",
    "scale": "left out: a scale",
    "token": "left out: a learned token or position offset",
    "buffer": "left out: a mask or other fixed table",
    "statistic": "left out: a statistic or other state",
    "integer": "left out: not a float array (int32)",
}


def read_models():
    models = {}
    for text in Path(__file__).with_name("hub_tensors.txt").read_text().split("\n\n")[1:]:
        model, *lines = text.splitlines()
        rows = map(str.split, lines)
        models[model] = {name: (role, tuple(map(int, shape))) for name, role, *shape in rows}
    return models


MODELS = read_models()


def build_checkpoint(model, form="flat"):
    flat = {
        name: jax.ShapeDtypeStruct(shape, np.int32 if role == "integer" else np.float32)
        for name, (role, shape) in MODELS[model].items()
    }
    return flat if form == "flat" else unflatten_dict(flat, sep=".")


@pytest.mark.parametrize("form", ["flat", "nested"])
@pytest.mark.parametrize("model", MODELS)
def test_tensor_roles_match_expected(model, form):
    shapes = build_checkpoint(model, form)
    selected = {x.path.replace("/", ".") for x in select_leaves(shapes)}
    assert selected == {name for name, (role, _) in MODELS[model].items() if role == "weight"}
    # explain needs values, so each axis is truncated to at most 4 entries.
    small = jax.tree.map(lambda x: np.ones(np.minimum(x.shape, 4).astype(int), x.dtype), shapes)
    rows = jaxreg.explain(small, jaxreg.L2(1.0)).rows
    assert {row.path.replace("/", "."): row.note for row in rows} == {
        name: NOTES[role] for name, (role, _) in MODELS[model].items()
    }


def infer_output_axes(params, layout):
    return {x.path: infer_layout(x, layout).outputs for x in select_leaves(params)}


@pytest.mark.parametrize("form", ["flat", "nested"])
def test_gpt2_layout_is_in_out(form):
    params = build_checkpoint("distilbert/distilgpt2", form)
    with pytest.raises(ValueError, match=r"c_attn.weight.*bias.*contradicts"):
        infer_output_axes(params, "out_in")
    params["lm_head.weight"] = jax.ShapeDtypeStruct((50257, 768), np.float32)
    axes = infer_output_axes(params, {"lm_head*": "out_in", "*": "in_out"})
    assert axes.pop("lm_head.weight") == (0,)
    assert set(axes.values()) == {(1,)}


def test_out_in_does_not_affect_embedding_tables():
    axes = infer_output_axes(build_checkpoint("openai/whisper-tiny"), "out_in")
    assert axes == {path: (1,) if ".embed_" in path else (0,) for path in axes}
