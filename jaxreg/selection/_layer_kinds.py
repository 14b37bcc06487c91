"""Identifies the kind of layer that holds a weight, and lists the layouts of each kind.

A kind is *known* if a class or a generated name, such as `Conv_0`, identifies it. It is only
*guessed* if it rests on a naming convention, and a bias shape or `layout=` may then override
it.
"""

import enum
import functools
import re

from jaxreg._core import Leaf
from jaxreg.selection._layout_spec import Layout
from jaxreg.selection._names import split_words


class LayerKind(enum.Enum):
    """A kind of layer. Each value describes the axes of its weight, after any stack axes."""

    DENSE = "(in, out)"
    GENERAL = "(*in, *out)"
    CONV = "(*window, in, out)"
    FLIPPED_CONV = "(*window, out, in)"
    TRANSPOSED_CONV = "CONV or FLIPPED_CONV"
    KERNEL = "DENSE, GENERAL or CONV"
    OUT_IN_DENSE = "(out, in)"
    OUT_IN_CONV = "(out, in, *window)"
    UNKNOWN = "any of these, or (in, out, *window)"

    @property
    def is_convolution(self) -> bool:
        return self.name.endswith("CONV")


_KIND_BY_FLAX_CLASS = {
    **dict.fromkeys(["Dense", "Linear", "ConvLocal"], LayerKind.DENSE),
    **dict.fromkeys(["DenseGeneral", "LinearGeneral"], LayerKind.GENERAL),
    "Conv": LayerKind.CONV,
    "ConvTranspose": LayerKind.TRANSPOSED_CONV,
}
_KIND_BY_EQUINOX_CLASS = {
    **dict.fromkeys(["Linear", "GRUCell", "LSTMCell"], LayerKind.OUT_IN_DENSE),
    **dict.fromkeys(["Conv", "ConvTranspose"], LayerKind.OUT_IN_CONV),
    "Embedding": LayerKind.DENSE,
}
_LINEN_NAME = re.compile(r"(?:Scan|Vmap|Checkpoint|Remat|Jit)*([A-Z]\w*)_\d+")
_HAIKU_CONV_NAME = re.compile(r"(?:\w+_)?conv\d_d(_transpose)?(_\d+)?")
_EMBEDDING_LAYER_NAME = re.compile(
    r"((word|tok|token|token_type|segment|pos|position|positional)_)?emb(ed(dings?)?)?"
    r"|wte|wpe|embed_(tokens|positions|in)"
)


def parse_linen_class(name: str) -> str:
    """Return the class in a generated Linen `name` ("Dense" for `ScanDense_0`), or ""."""
    match = _LINEN_NAME.fullmatch(name)
    return match[1] if match else ""


def _get_parent_classes(leaf: Leaf) -> tuple[type, ...]:
    return leaf.parent_type.__mro__ if leaf.parent_type else ()


def is_einsum(leaf: Leaf) -> bool:
    names = (leaf.layer_name, *(base.__name__ for base in _get_parent_classes(leaf)))
    return any("einsum" in name.lower() for name in names)


def find_known_kind(leaf: Leaf) -> LayerKind | None:
    """Return the kind that a class or an unambiguous name identifies, or None."""
    for base in _get_parent_classes(leaf):
        library, name = base.__module__.partition(".")[0], base.__name__
        if library == "equinox" and leaf.name.startswith("weight"):
            if kind := _KIND_BY_EQUINOX_CLASS.get(name):
                return kind
        elif library == "flax" and leaf.name == "kernel" and name in _KIND_BY_FLAX_CLASS:
            return _KIND_BY_FLAX_CLASS[name]
    if has_embedding_name(leaf):
        return LayerKind.DENSE
    if leaf.name == "w" and (match := _HAIKU_CONV_NAME.fullmatch(leaf.layer_name)):
        return LayerKind.FLIPPED_CONV if match[1] else LayerKind.CONV
    linen_class = parse_linen_class(leaf.layer_name) if leaf.name == "kernel" else ""
    return _KIND_BY_FLAX_CLASS.get(linen_class)


def has_embedding_name(leaf: Leaf) -> bool:
    """Return whether the name or the Equinox class of `leaf` marks an embedding table."""
    bases = _get_parent_classes(leaf)
    classes = {base.__name__ for base in bases if base.__module__.startswith("equinox.")}
    if classes & _KIND_BY_EQUINOX_CLASS.keys():
        return "Embedding" in classes
    return leaf.name in ("embedding", "embeddings") or is_pytorch_embedding(leaf)


def is_pytorch_embedding(leaf: Leaf) -> bool:
    """Return whether `leaf` is a 2-D `weight` without a bias, in a layer named like `wte`."""
    if leaf.name != "weight" or len(leaf.shape) != 2:
        return False
    has_name = _EMBEDDING_LAYER_NAME.fullmatch("_".join(split_words(leaf.layer_name)))
    return bool(has_name) and leaf.get_sibling_parts("bias") not in leaf.tree.values_by_parts


def guess_kind(leaf: Leaf) -> LayerKind:
    """Return the kind that the naming conventions of Flax and Haiku suggest."""
    if leaf.name not in ("kernel", "w") or is_einsum(leaf):
        return LayerKind.UNKNOWN
    layer_name = leaf.layer_name.lower()
    if re.search(r"transpose|deconv|up_?conv|conv_?t(?![a-z])", layer_name):
        return LayerKind.TRANSPOSED_CONV
    if len(leaf.shape) > 2 and re.search("conv(?!e)", layer_name):
        return LayerKind.CONV
    is_haiku_linear = leaf.name == "w" and re.fullmatch(r"linear(_\d+)?", layer_name)
    return LayerKind.DENSE if is_haiku_linear else LayerKind.KERNEL


def parse_window_rank(leaf: Leaf) -> int | None:
    """Return the number of spatial axes in a name like `Conv2d` or `conv2_d`, or None."""
    for name in (leaf.parent_type.__name__ if leaf.parent_type else "", leaf.layer_name):
        if match := re.search(r"conv(?:transpose)?_?(\d)_?d(?![a-z])", name.lower()):
            return int(match[1])
    return None


@functools.cache
def enumerate_layouts(kind: LayerKind, rank: int) -> tuple[Layout, ...]:
    """Return all layouts of a weight of `kind` and `rank`, by increasing stack rank."""
    last, stack_ranks = rank - 1, range(rank - 2)
    dense = [Layout((last - 1,), (last,), stacked=rank - 2)]
    out_in_dense = [Layout((last,), (last - 1,), stacked=rank - 2)]
    conv = [Layout((last - 1,), (last,), stacked=s) for s in stack_ranks] or dense
    flipped = [Layout((last,), (last - 1,), stacked=s) for s in stack_ranks] or out_in_dense
    out_in_conv = [Layout((s + 1,), (s,), stacked=s) for s in stack_ranks]
    in_out_conv = [Layout((s,), (s + 1,), stacked=s) for s in stack_ranks]
    general = [
        Layout(tuple(range(s, split)), tuple(range(split, rank)), stacked=s)
        for s in range(last)
        for split in range(s + 1, rank)
    ]
    layouts = {
        LayerKind.DENSE: dense,
        LayerKind.GENERAL: general,
        LayerKind.CONV: conv,
        LayerKind.FLIPPED_CONV: flipped,
        LayerKind.TRANSPOSED_CONV: conv + flipped,
        LayerKind.KERNEL: conv + general,
        LayerKind.OUT_IN_DENSE: out_in_dense,
        LayerKind.OUT_IN_CONV: out_in_conv,
        LayerKind.UNKNOWN: conv + general + flipped + out_in_conv + out_in_dense + in_out_conv,
    }[kind]
    return tuple(sorted(dict.fromkeys(layouts), key=lambda layout: layout.stacked))
