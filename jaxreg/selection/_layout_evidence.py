"""Filters the candidate layouts of a weight by the evidence in the rest of its tree.

The evidence is the shape of the bias, stacked arrays in the enclosing modules, the shape of a
convolution's *window* (its spatial axes), and the sibling kernels of an attention block. Flax's
attention stores query, key and value as (in, heads, dim), and out as (heads, dim, out).
"""

import dataclasses
from collections.abc import Callable, Sequence

from jaxreg._core import Keys, Leaf, Shape
from jaxreg.selection._layer_kinds import is_einsum, parse_linen_class, parse_window_rank
from jaxreg.selection._layout_spec import Layout
from jaxreg.selection._names import get_bias_shape
from jaxreg.selection._subtrees import get_summary, infer_stack_ranks, parse_stack_rank

type Layouts = Sequence[Layout]
_MAX_WINDOW_SIZE = 11
_MIN_PATCH_SIZE = 8
_PROJECTION_NAMES = ("query", "key", "value", "out")
_ATTENTION_CLASSES = ("MultiHeadDotProductAttention", "MultiHeadAttention", "SelfAttention")


def _filter_or_keep(layouts: Layouts, predicate: Callable[[Layout], bool]) -> Layouts:
    """Return the `layouts` that satisfy `predicate`, or all of them if none does."""
    return [layout for layout in layouts if predicate(layout)] or layouts


def _get_expected_bias_shape(leaf: Leaf, layout: Layout) -> Shape:
    return tuple(leaf.shape[axis] for axis in (*range(layout.stacked), *layout.outputs))


def fits_bias(leaf: Leaf, layout: Layout) -> bool:
    """Return whether the bias of `leaf`, if any, has one entry per output of `layout`."""
    if (bias_shape := get_bias_shape(leaf)) is None:
        return True
    if len(leaf.shape) == len(bias_shape) == 2 and bias_shape.count(1) == 1:
        # A column is added to W @ x and a row to x @ W, which decides even for a square W.
        axis = 1 - bias_shape.index(1)
        if leaf.shape[axis] == bias_shape[axis]:
            return layout.outputs == (axis,)
    shapes = bias_shape, _get_expected_bias_shape(leaf, layout)
    actual, expected = (sorted(size for size in shape if size != 1) for shape in shapes)
    return actual == expected


def filter_by_bias(leaf: Leaf, layouts: Layouts) -> Layouts:
    """Return the `layouts` that fit the bias, preferring exact shapes. It may be empty."""
    if (bias_shape := get_bias_shape(leaf)) is None:
        return layouts
    fitting = [layout for layout in layouts if fits_bias(leaf, layout)]
    return _filter_or_keep(fitting, lambda x: _get_expected_bias_shape(leaf, x) == bias_shape)


def get_window(leaf: Leaf, layout: Layout) -> Shape:
    """Return the sizes of the spatial axes that `leaf` has under `layout`."""
    named = layout.inputs + layout.outputs
    return tuple(n for a, n in enumerate(leaf.shape) if a >= layout.stacked and a not in named)


def _is_square(window: Shape) -> bool:
    return len(window) > 1 and len(set(window)) == 1


def filter_by_stack(leaf: Leaf, layouts: Layouts) -> Layouts:
    """Return the `layouts` whose stack rank fits the surrounding names and shapes."""
    if len(layouts) < 2 or len(leaf.shape) == 2:
        return layouts
    if (window_rank := parse_window_rank(leaf)) is not None:
        layouts = _filter_or_keep(layouts, lambda x: len(get_window(leaf, x)) == window_rank)
    if stack_ranks := infer_stack_ranks(leaf.tree, leaf.layer):
        return _filter_or_keep(layouts, lambda x: x.stacked in stack_ranks)
    if rank := parse_stack_rank(leaf.tree, leaf.layer):
        # A scan may also reuse one unstacked 2-D convolution in all its steps.
        is_4d = len(leaf.shape) == 4
        return _filter_or_keep(
            layouts, lambda x: x.stacked == rank or (is_4d and _is_square(get_window(leaf, x)))
        )
    return layouts


def _has_image_window(leaf: Leaf, layout: Layout) -> bool:
    """Return whether the window is a square of odd size, or a square patch of an RGB image."""
    if not _is_square(window := get_window(leaf, layout)):
        return False
    is_patch = window[0] >= _MIN_PATCH_SIZE and leaf.shape[layout.inputs[0]] == 3
    return is_patch or (window[0] % 2 == 1 and window[0] <= _MAX_WINDOW_SIZE)


def is_likely_convolution(leaf: Leaf, layouts: Layouts) -> bool:
    """Return whether a kernel in a user-named layer has an image window or a channel norm."""
    if len(leaf.shape) < 4:
        return False
    has_norm = leaf.shape[-1] in get_summary(leaf.tree, leaf.layer[:-1]).channel_norm_widths
    return any(
        _has_image_window(leaf, x) or (has_norm and len(get_window(leaf, x)) > 1)
        for x in layouts
    )


def filter_by_window(leaf: Leaf, layouts: Layouts) -> Layouts:
    """Drop the stacked `layouts` of a convolution if its first axis is evidently spatial."""
    unstacked = [layout for layout in layouts if not layout.stacked]
    if len(unstacked) in (0, len(layouts)) or parse_stack_rank(leaf.tree, leaf.layer):
        return layouts
    window, block = get_window(leaf, unstacked[0]), get_summary(leaf.tree, leaf.layer[:-1])
    is_2d, is_square = len(window) == 2, _is_square(window)
    # For a stack, Linen would have put Scan or Vmap into one of the names that it generated.
    has_generated_path = all(x == "params" or parse_linen_class(x) for x in leaf.layer)
    is_unstacked_linen = bool(parse_linen_class(leaf.layer_name)) and (
        not block.max_stack_rank or ((is_2d or is_square) and has_generated_path)
    )
    has_unstacked_norm = leaf.shape[unstacked[0].outputs[0]] in block.norm_widths
    is_unstacked = (is_2d and is_square) or is_unstacked_linen or has_unstacked_norm
    return unstacked if is_unstacked else layouts


def _get_projection_parts(leaf: Leaf, layer_name: str) -> Keys:
    """Return the path parts of the counterpart of `leaf` in the sibling layer `layer_name`."""
    return (*leaf.layer[:-1], layer_name, leaf.name)


def _has_projection(leaf: Leaf, layer_name: str) -> bool:
    return _get_projection_parts(leaf, layer_name) in leaf.tree.values_by_parts


def _get_query_and_out_shapes(leaf: Leaf) -> tuple[Shape, Shape] | None:
    query, out = (leaf.tree.get_shape(_get_projection_parts(leaf, x)) for x in ("query", "out"))
    return (query, out) if query and out and len(query) == len(out) else None


def _are_heads_equal(query_shape: Shape, out_shape: Shape) -> bool:
    return query_shape[:-3] + query_shape[-2:] == out_shape[:-1]


def add_head_axis(leaf: Leaf, layout: Layout) -> Layout:
    """Return `layout` with `heads` set, if it is the layout of an attention projection."""
    if leaf.layer_name not in _PROJECTION_NAMES:
        return layout
    if (shapes := _get_query_and_out_shapes(leaf)) and not _are_heads_equal(*shapes):
        return layout
    if leaf.layer_name != "out":
        head_axes, model_axes = layout.outputs, layout.inputs
    elif _has_projection(leaf, "query"):
        head_axes, model_axes = layout.inputs, layout.outputs
    else:
        return layout
    has_heads = (len(head_axes), len(model_axes)) == (2, 1)
    return dataclasses.replace(layout, heads=head_axes[:1]) if has_heads else layout


def is_attention_projection(leaf: Leaf) -> bool:
    """Return whether the sibling kernels confirm it. A name like `query` is not sufficient."""
    if len(leaf.shape) < 3 or leaf.layer_name not in _PROJECTION_NAMES or is_einsum(leaf):
        return False
    tree, block = leaf.tree, leaf.layer[:-1]
    is_linen = bool(block) and parse_linen_class(block[-1]) in _ATTENTION_CLASSES
    if not (shapes := _get_query_and_out_shapes(leaf)):
        # optax.partition hides the shapes of the kernels in other partitions.
        return is_linen and all(_has_projection(leaf, name) for name in _PROJECTION_NAMES)
    query_shape, out_shape = shapes
    stack_rank = len(query_shape) - 3
    if not _are_heads_equal(*shapes) or infer_stack_ranks(tree, block).start > stack_rank:
        return False
    if get_summary(tree, block).max_stack_rank <= stack_rank:
        return True
    # A stack of n square dense layers of width n has the same (n, n, n) shapes.
    is_cube = len({*query_shape[-3:], out_shape[-1]}) == 1
    return parse_stack_rank(tree, block) <= stack_rank and (is_linen or not is_cube)
