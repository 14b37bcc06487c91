"""Infers which axes of a weight are its inputs, outputs, attention heads and stack axes.

The kind of layer gives the *candidate* layouts, and the evidence in the tree and `layout=`
filter them. Several may remain. A *query* is a function of a layout, such as the axes to reduce
over. It succeeds if all candidates give the same result, and otherwise raises
`AmbiguousLayoutError`.
"""

from collections.abc import Callable, Iterable

from jaxreg._core import Leaf
from jaxreg.selection import _layout_evidence as evidence
from jaxreg.selection._layer_kinds import (
    LayerKind,
    enumerate_layouts,
    find_known_kind,
    guess_kind,
    has_embedding_name,
    is_einsum,
    is_pytorch_embedding,
)
from jaxreg.selection._layout_evidence import Layouts, filter_by_bias
from jaxreg.selection._layout_spec import (
    Axes,
    AxisOrder,
    Layout,
    LayoutSpec,
    LayoutTable,
    NamedAxes,
    parse_layout,
)
from jaxreg.selection._names import get_bias_shape, is_bias_name

_AXES_BY_ORDER: dict[AxisOrder, str] = {"in_out": "(..., in, out)", "out_in": "(out, in, ...)"}


class AmbiguousLayoutError(ValueError):
    """Neither the tree nor `layout=` determines the requested axes."""


def drop_singleton_axes(leaf: Leaf, axes: Iterable[int]) -> Axes:
    """Return `axes` without those of size 1 in `leaf`, whose meaning affects no result."""
    return tuple(axis for axis in axes if leaf.shape[axis] != 1)


def resolve_layout(leaf: Leaf, layout: LayoutSpec, query: Callable[[Layout], object]) -> Layout:
    """Return the first candidate layout of `leaf`. Raise unless all agree on `query`."""
    first, *others = find_candidate_layouts(leaf, layout)
    if any(query(other) != query(first) for other in others):
        raise _make_ambiguity_error(leaf, [first, *others])
    return first


def get_reduction_axes(leaf: Leaf, groups: str, layout: LayoutSpec) -> Axes:
    """Return the axes to reduce for one value per group: "inputs", "outputs" or "heads"."""

    def get_axes(candidate: Layout) -> Axes:
        kept = getattr(candidate, groups)
        return tuple(a for a in range(candidate.stacked, len(leaf.shape)) if a not in kept)

    def query_axes(candidate: Layout) -> Axes | None:
        lacks_heads = groups == "heads" and not candidate.heads
        return None if lacks_heads else drop_singleton_axes(leaf, get_axes(candidate))

    resolved = resolve_layout(leaf, layout, query_axes)
    if query_axes(resolved) is None:
        raise AmbiguousLayoutError(
            f"{leaf.label}, of shape {leaf.shape}, has no axis of attention heads that can be "
            "inferred from the tree. Use jaxreg.find_units to read the heads from the trace, "
            "select only the attention kernels with where=, or name the axis as "
            "in layout={'*/kernel': {'inputs': 0, 'outputs': (1, 2), 'heads': 1}}."
        )
    return get_axes(resolved)


def is_embedding_table(leaf: Leaf, layout: LayoutSpec) -> bool:
    """Return whether the model looks up rows of `leaf`. `layout` overrides the leaf's name."""
    spec = parse_layout(layout)
    if isinstance(spec, LayoutTable):
        if leaf.path in spec.lookup_paths:
            return True
        if spec.get_entry(leaf) and (spec.is_traced or spec.has_explicit_entry(leaf)):
            return False
    return has_embedding_name(leaf)


def find_candidate_layouts(leaf: Leaf, layout: LayoutSpec) -> Layouts:
    """Return the layouts of `leaf` that fit both its tree and `layout`: at least one."""
    spec = parse_layout(layout)
    entry = spec.get_entry(leaf) if isinstance(spec, LayoutTable) else spec
    table = spec if isinstance(spec, LayoutTable) else None
    if len(leaf.shape) < 2:
        axes = tuple(range(len(leaf.shape)))
        return [Layout((), axes) if is_bias_name(leaf.name) else Layout(axes, ())]
    if isinstance(entry, NamedAxes):
        named = entry.to_layout(leaf)
        return [named if table and table.is_traced else _validate_layout(leaf, named, entry)]
    # A PyTorch embedding is recognized by name only, so an entry for that layer overrides it.
    is_overridden = table and is_pytorch_embedding(leaf) and table.has_explicit_entry(leaf)
    if not is_overridden and (known := _find_known_layouts(leaf)):
        return (entry and _filter_by_order(leaf, known, entry)) or known
    layouts = _guess_layouts(leaf)
    if entry is None:
        return layouts
    if not (layouts := _filter_by_order(leaf, layouts, entry)):
        # The order contradicts the guessed kind, and takes precedence.
        all_layouts = enumerate_layouts(LayerKind.UNKNOWN, len(leaf.shape))
        ordered = [x for x in all_layouts if _has_order(leaf, x, entry)]
        layouts = evidence.filter_by_stack(leaf, filter_by_bias(leaf, ordered) or ordered)[:1]
    return [_validate_layout(leaf, x, entry) for x in layouts]


def _filter_by_order(leaf: Leaf, layouts: Layouts, order: AxisOrder) -> Layouts:
    """Return the first of `layouts` with `order`, or all if `order` cannot decide.

    The first has the fewest stack axes. The result is empty if no layout has `order`.
    """
    if order == "in_out":
        # Attention and DenseGeneral also put the inputs first, so "in_out" fits them too.
        if attention := [x for x in layouts if x.heads]:
            return attention if get_bias_shape(leaf) and attention[0].outputs[1:] else layouts
        if all(len(x.outputs) > 1 for x in layouts):
            return layouts
    ordered = [x for x in layouts if _has_order(leaf, x, order)][:1]
    # "in_out" cannot distinguish a stack of layers from one layer with several output axes.
    multi_output = (x for x in layouts if len(x.outputs) > 1)
    is_ambiguous = ordered and any(x.stacked < ordered[0].stacked for x in multi_output)
    return layouts if is_ambiguous and order == "in_out" else ordered


def _has_order(leaf: Leaf, layout: Layout, order: AxisOrder) -> bool:
    first, last = layout.stacked, len(leaf.shape) - 1
    if order == "in_out":
        return (layout.inputs[-1:], layout.outputs) == ((last - 1,), (last,))
    return (layout.inputs, layout.outputs) == ((first + 1,), (first,))


def _find_known_layouts(leaf: Leaf) -> Layouts:
    """Return the candidates for a known kind of layer, which no order overrides; else []."""
    rank, kind = len(leaf.shape), find_known_kind(leaf)
    if kind in (None, LayerKind.GENERAL) and evidence.is_attention_projection(leaf):
        general = enumerate_layouts(LayerKind.GENERAL, rank)
        with_heads = (evidence.add_head_axis(leaf, layout) for layout in general)
        if attention := filter_by_bias(leaf, [x for x in with_heads if x.heads]):
            return attention
    if kind is None or not (layouts := enumerate_layouts(kind, rank)):
        return []
    return _filter_by_shapes(leaf, kind, filter_by_bias(leaf, layouts) or layouts)


def _guess_layouts(leaf: Leaf) -> Layouts:
    """Return the candidates of the guessed kind, or of any kind if the bias contradicts it."""
    rank, kind = len(leaf.shape), guess_kind(leaf)
    layouts = enumerate_layouts(LayerKind.UNKNOWN, rank)
    if is_einsum(leaf) and rank > 2:
        # An Einsum may order its axes in any way, so the bias does not determine the inputs.
        return layouts
    if fitting := filter_by_bias(leaf, enumerate_layouts(kind, rank)):
        return _filter_by_shapes(leaf, kind, fitting)
    return _filter_by_shapes(leaf, LayerKind.UNKNOWN, filter_by_bias(leaf, layouts) or layouts)


def _filter_by_shapes(leaf: Leaf, kind: LayerKind, layouts: Layouts) -> Layouts:
    """Apply the evidence of stacks, and then that of windows or of attention heads."""
    layouts = evidence.filter_by_stack(leaf, layouts)
    if kind is LayerKind.KERNEL and evidence.is_likely_convolution(leaf, layouts):
        kind, layouts = LayerKind.CONV, [x for x in layouts if evidence.get_window(leaf, x)]
    if kind.is_convolution:
        return evidence.filter_by_window(leaf, layouts)
    return [evidence.add_head_axis(leaf, layout) for layout in layouts]


def _validate_layout(leaf: Leaf, layout: Layout, entry: AxisOrder | NamedAxes) -> Layout:
    """Return `layout`, which came from the user's `entry`, unless the bias contradicts it."""
    if evidence.fits_bias(leaf, layout):
        return layout
    # A bias that fits no layout at all is shared, or belongs to another weight.
    fitting = filter_by_bias(leaf, enumerate_layouts(LayerKind.UNKNOWN, len(leaf.shape)))
    if not fitting:
        return layout
    raise ValueError(
        f"layout= gives {entry!r} for {leaf.label}, of shape {leaf.shape}, but its bias, of "
        f"shape {get_bias_shape(leaf)}, contradicts that. Give this leaf a separate entry, "
        f"as in {_format_example(leaf, fitting[0])}, or exclude it with where=."
    )


def _format_example(leaf: Leaf, layout: Layout) -> str:
    """Return the source code of a `layout=` argument that assigns `layout` to `leaf`."""
    axes = NamedAxes(layout.inputs, layout.outputs, layout.heads, tuple(range(layout.stacked)))
    return f"layout={ {leaf.path or '*': axes} }"


def _make_ambiguity_error(leaf: Leaf, layouts: Layouts) -> AmbiguousLayoutError:
    """Build the error for the candidate `layouts`, with the arguments that would resolve it."""
    cause = "it depends on the Einsum's equation" if is_einsum(leaf) else "several layouts fit"
    fixes = [
        f"layout={order!r} for {axes}"
        for order, axes in _AXES_BY_ORDER.items()
        if len(remaining := _filter_by_order(leaf, layouts, order)) == 1
        and _has_order(leaf, remaining[0], order)
    ]
    examples = " or ".join(_format_example(leaf, layout) for layout in layouts[:4])
    fixes.append("layout=jaxreg.find_units(apply_fn, params, x), which reads the trace")
    fixes.append(f"the layer's axes, such as {examples}")
    return AmbiguousLayoutError(
        f"Cannot infer the input and output axes of {leaf.label}, of shape {leaf.shape}: "
        f"{cause}. Pass {', or '.join(fixes)}; or exclude the leaf with where=."
    )
