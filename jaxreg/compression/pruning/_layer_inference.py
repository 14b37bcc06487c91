"""Infers a model's output layers from the shapes and names of its leaves.

`sparsify` has no trace of the model, but must not prune its outputs, such as classes. An
*output layer* is one whose output width matches the input width of no other layer.
"""

import collections
import math
import re
from typing import NamedTuple

from jaxreg._core import Leaf, join_truncated
from jaxreg.selection import LayoutSpec, find_candidate_layouts

# Matches paths such as Dense_1/kernel, layers.2.weight and W3.
_NUMBERED_PATH = re.compile(r"\d([./][^./]+)?$")


class _LayerWidths(NamedTuple):
    leaf: Leaf
    inputs: int
    outputs: int
    is_spatial: bool


def _measure_widths(leaf: Leaf, spec: LayoutSpec) -> _LayerWidths:
    # If only the input axes are ambiguous, a convolution's match the fewest other layers.
    layout = min(find_candidate_layouts(leaf, spec), key=lambda x: len(x.inputs))
    inputs = math.prod(leaf.shape[axis] for axis in layout.inputs)
    outputs = math.prod(leaf.shape[axis] for axis in layout.outputs)
    is_spatial = len(leaf.shape) > layout.stacked + len(layout.inputs + layout.outputs)
    return _LayerWidths(leaf, inputs, outputs, is_spatial)


def find_output_layers(leaves: list[Leaf], layout: LayoutSpec) -> list[Leaf]:
    """Return the output layers among `leaves`. Raise `ValueError` if there could be others."""
    layers = [_measure_widths(leaf, layout) for leaf in leaves]
    producers = collections.Counter(x.outputs for x in layers)
    consumers = collections.Counter(x.inputs for x in layers)
    input_layers = [x for x in layers if producers[x.inputs] == (x.inputs == x.outputs)]
    # A convolution's channels may be flattened together with its pixels.
    flat_widths = {x.inputs for x in input_layers if not x.is_spatial}

    def is_hidden(x: _LayerWidths) -> bool:
        is_flattened = x.is_spatial and any(width % x.outputs == 0 for width in flat_widths)
        return is_flattened or consumers[x.outputs] > (x.inputs == x.outputs)

    outputs = [x for x in layers if not is_hidden(x)]
    # Of several layers of one width, any could be a second head, unless they form a sequence.
    ambiguous = [
        x.leaf
        for x in layers
        if is_hidden(x) and producers[x.outputs] > 1
        if len(outputs) > 1 or not (x.is_spatial or _NUMBERED_PATH.search(x.leaf.path))
    ]
    # A second input width, or one that is the sum of two widths, indicates a concatenation.
    channels = [x.outputs for x in layers if x.is_spatial]
    input_widths = {
        x.inputs for x in input_layers if x.is_spatial or all(x.inputs % n for n in channels)
    }
    differences = {width - x.outputs for width in input_widths for x in outputs}
    has_concatenation = len(input_widths) > 1 or differences & {*producers, *consumers}
    if not (outputs and input_layers) or has_concatenation or ambiguous:
        cause = "The shapes do not identify the output layers among these"
        raise create_output_error(cause, ambiguous or leaves)
    return [x.leaf for x in outputs]


def guess_output_matrices(leaves: list[Leaf], layout: LayoutSpec) -> dict[Leaf, int]:
    """Return the matrices that feed no layer, or else the narrowest, with their input axes."""
    matrices = [x for x in leaves if len(x.shape) == 2]
    axes = {x: find_candidate_layouts(x, layout)[0].inputs[0] for x in matrices}
    input_widths = {x.shape[axis] for x, axis in axes.items()}
    widths = {x: x.shape[1 - axis] for x, axis in axes.items()}
    narrowest = sorted(widths, key=widths.__getitem__)[:1]
    outputs = [x for x, width in widths.items() if width not in input_widths] or narrowest
    return {x: axes[x] for x in outputs} if len(leaves) > 1 else {}


def create_output_error(cause: str, leaves: list[Leaf]) -> ValueError:
    """Return the error that asks the user to select the hidden layers, and lists `leaves`."""
    names = join_truncated([f"{x.label} {x.shape}" for x in leaves], ", ", limit=8)
    return ValueError(
        f"sparsify must not prune a model's outputs, such as its classes. {cause}: {names}. "
        "Select the hidden layers with where=, for example "
        "where=jaxreg.weights & ~jaxreg.select('*head/*'). Or use the trace: "
        "structure=jaxreg.find_units(apply_fn, params, x)."
    )
