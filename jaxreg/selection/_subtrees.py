"""Summarizes the array shapes in each subtree, to detect stacked layers.

Layers are *stacked* when `nn.scan`, `vmap` or `hk.layer_stack` stores the parameters of several
layers in one array. The leading *stack axes* index the layers, so a stack of biases has the
shape of a matrix. Two signs reveal a stack: a scale or bias with more axes than a vector, and a
module name such as `ScanBlock_0`.
"""

import collections
import dataclasses
import re
import weakref

from jaxreg._core import Keys, Shape, TreeIndex
from jaxreg.selection._names import BIAS_NAMES, SCALE_WORDS, get_last_word, is_norm_name

# The names that Linen generates under nn.scan and nn.vmap, and Haiku under hk.layer_stack.
_STACK_NAME = re.compile(r"(Checkpoint|Remat|Jit)*(Scan|Vmap)[A-Z_]|_*layer_stack")
_CHANNEL_NORM_NAME = re.compile(r"(^|_)[bg]n(\d|_|$)|(batch|group)_?norm", re.IGNORECASE)


def is_matrix(shape: Shape) -> bool:
    """Return whether at least two axes have a size other than 1. (1, 1, C) is a vector."""
    return sum(size != 1 for size in shape) > 1


@dataclasses.dataclass
class SubtreeSummary:
    """The shapes of the float arrays under one node of a tree.

    Attributes:
        common_prefix: The leading sizes that all arrays have in common, excluding last axes.
        max_rank: The highest rank of any array.
        extra_axis_count: The most axes that stacking must have added to any scale or bias.
        norm_widths: The lengths of the 1-D scales.
        channel_norm_widths: The lengths of the 1-D scales of batch norms and group norms.
    """

    common_prefix: Shape | None = None
    max_rank: int = 0
    extra_axis_count: int = 0
    norm_widths: set[int] = dataclasses.field(default_factory=set)
    channel_norm_widths: set[int] = dataclasses.field(default_factory=set)

    def add_shape(self, shape: Shape) -> None:
        prefix = shape[:-1] if self.common_prefix is None else self.common_prefix
        while prefix != shape[:-1][: len(prefix)]:
            prefix = prefix[:-1]
        self.common_prefix, self.max_rank = prefix, max(self.max_rank, len(shape))

    @property
    def max_stack_rank(self) -> int:
        """The most stack axes that the shapes allow. A leading 1 is a broadcast axis."""
        prefix = self.common_prefix
        return len(prefix) if prefix and prefix[0] > 1 else 0

    @property
    def stack_ranks(self) -> range:
        """The possible numbers of stack axes. Empty unless a scale or bias is stacked."""
        minimum = min(self.extra_axis_count, self.max_stack_rank)
        return range(minimum, self.max_stack_rank + 1) if minimum else range(0)


# Computed once per flattened tree, and released with it.
_SUMMARIES = weakref.WeakKeyDictionary[TreeIndex, dict[Keys, SubtreeSummary]]()


def get_summary(tree: TreeIndex, parts: Keys) -> SubtreeSummary:
    """Return the summary of the subtree of `tree` at the path `parts`."""
    if (summaries := _SUMMARIES.get(tree)) is None:
        summaries = _SUMMARIES[tree] = _summarize_subtrees(tree)
    return summaries[parts]


def get_ancestor_summaries(tree: TreeIndex, parts: Keys) -> list[SubtreeSummary]:
    """Return the summaries from the root of `tree` down to the subtree at `parts`."""
    return [get_summary(tree, parts[:length]) for length in range(len(parts) + 1)]


def _summarize_subtrees(tree: TreeIndex) -> dict[Keys, SubtreeSummary]:
    summaries: dict[Keys, SubtreeSummary] = collections.defaultdict(SubtreeSummary)
    for parts in tree.values_by_parts:
        if (shape := tree.get_shape(parts)) is None or not parts:
            continue
        layer_name, name = ("", *parts)[-2:]
        is_scale = name in SCALE_WORDS or (
            name in ("weight", "g") and is_norm_name(get_last_word(layer_name))
        )
        extra_count = _count_extra_axes(tree, parts, shape, is_scale) if is_matrix(shape) else 0
        width = shape if is_scale and len(shape) == 1 else ()
        channel_width = width if width and _CHANNEL_NORM_NAME.search(layer_name) else ()
        for length in range(len(parts)):
            summary = summaries[parts[:length]]
            summary.add_shape(shape)
            summary.extra_axis_count = max(summary.extra_axis_count, extra_count)
            summary.norm_widths.update(width)
            summary.channel_norm_widths.update(channel_width)
    return summaries


def _count_extra_axes(tree: TreeIndex, parts: Keys, shape: Shape, is_scale: bool) -> int:
    """Return the minimum number of stack axes of the scale or bias at `parts`; else 0."""
    names = (name for name in ("kernel", "w", "weight") if name != parts[-1])
    kernel_shape = next(filter(None, (tree.get_shape((*parts[:-1], x)) for x in names)), ())
    if is_scale:
        # A scale next to a kernel may be a per-group quantization scale.
        return 0 if kernel_shape else len(shape) - 1
    if parts[-1] not in BIAS_NAMES or len(kernel_shape) <= len(shape):
        return 0
    # The trailing axes that the bias has in common with its kernel may all be output axes.
    counts = (n for n in range(len(shape)) if shape[n:] == kernel_shape[n - len(shape) :])
    return next(counts, 1)


def infer_stack_ranks(tree: TreeIndex, layer: Keys) -> range:
    """Return the possible numbers of stack axes of `layer`. Empty without a stacked vector."""
    candidates = (summary.stack_ranks for summary in get_ancestor_summaries(tree, layer))
    return max(candidates, key=lambda ranks: ranks.start)


def parse_stack_rank(tree: TreeIndex, layer: Keys) -> int:
    """Return the number of stack axes that the module names in `layer` indicate."""
    rank = 0
    for length, name in enumerate(layer, 1):
        if _STACK_NAME.match(name):
            rank = min(rank + 1, get_summary(tree, layer[:length]).max_stack_rank)
    return rank
