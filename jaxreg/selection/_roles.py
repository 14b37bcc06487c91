"""Classifies each leaf of a parameter tree as a weight, a bias, a scale and so on.

The *role* of a leaf defines the selectors `jaxreg.weights` and `jaxreg.biases`. Names are
tested before shapes, because a stack of biases has the shape of a matrix. docs/selection.md
lists the rules in the order in which they apply.
"""

import enum
import math
import re
from collections.abc import Sequence

import jax.numpy as jnp
import optax

from jaxreg._core import Leaf, PyTree, Shape, flatten_with_paths, is_absent
from jaxreg.selection._names import (
    BIAS_WORDS,
    SCALE_WORDS,
    get_bias_shape,
    get_last_word,
    is_bias_name,
    is_norm_name,
    split_words,
)
from jaxreg.selection._subtrees import get_ancestor_summaries, get_summary, is_matrix


class LeafRole(enum.Enum):
    """The function of a leaf in a model. `explain` prints the values."""

    WEIGHT = "a weight"
    BIAS = "a bias"
    SCALE = "a scale"
    STATISTIC = "a statistic or other state"
    BUFFER = "a mask or other fixed table"
    NORM = "part of a normalization layer"
    TOKEN = "a learned token or position offset"
    RATE = "a state-space layer's decay rates"
    SCALAR = "a scalar"
    VECTOR = "a vector not named like a weight"
    UNKNOWN = "ambiguous, because part of the tree is masked"
    NOT_FLOAT = "not a float array"

    @classmethod
    def _missing_(cls, value: object) -> "LeafRole | None":
        # Pickles from 0.2.0 store this value.
        return cls.UNKNOWN if value == "in doubt, since part of the tree is masked" else None


# Excludes "weight": in PyTorch checkpoints, a vector of that name is a normalization scale.
_WEIGHT_WORDS = {"w", "weights", "kernel", "coef", "coefs", "coefficients", "theta"}
_LAYER_WEIGHT_WORDS = {"kernel", "weight", "embedding", "embeddings"}
_MATRIX_WORDS = {"w", "weight", "weights", "kernel", "matrix"}
_LINEAR_LAYER_WORDS = {"conv", "dense", "fc", "linear", "modulation", "proj", "projection"}
_MODULE_WORDS = {*_LINEAR_LAYER_WORDS, "head", "layer", "mlp", "embedding", "embeddings"}
_POSITION_WORDS = {"rel", "relative", "relpos", "pos", "position", "positional"}
_STATISTIC_WORDS = {"mean", "var", "variance"}
_ROLE_BY_WORD = {
    **dict.fromkeys(BIAS_WORDS, LeafRole.BIAS),
    **dict.fromkeys(SCALE_WORDS, LeafRole.SCALE),
    **dict.fromkeys(_STATISTIC_WORDS, LeafRole.STATISTIC),
}
# Matched against the words of a name, joined by "_". Each group is named after a LeafRole.
_ROLE_PATTERN = re.compile(
    r"""(?P<TOKEN> (?!.*emb|(.*_)?to_).*_tokens?
            | (.*_)?pos(ition(al)?)?_?(emb(ed(ding)?s?)?|enc(odings?)?)(_[a-z])?
            | rel_pos(_[a-z])? | pe)
    | (?P<RATE> (.*_)?(a_log|log_a)(_.*)?)
    | (?P<BUFFER> (.*_)?(causal|attn|attention|future|weight)_mask
            | (.*_)?(masked_bias|inv_freq|freqs_(cis|cos|sin)|(cos|sin)_cached)
            | relative_(coords_table|position_index) | position_ids)
    | (?P<SCALE> weight_g)""",
    re.VERBOSE,
)


def infer_roles(leaves: Sequence[Leaf]) -> list[LeafRole]:
    """Return the role of each of `leaves`, which must be all leaves of one tree."""
    has_matrix = _has_matrix(leaves)
    return [_infer_role(leaf, has_matrix) for leaf in leaves]


def describe_role(leaf: Leaf, role: LeafRole) -> str:
    """Return the description of `role`, with the dtype of `leaf` if it is not a float."""
    if role is LeafRole.NOT_FLOAT:
        return f"{role.value} ({getattr(leaf.value, 'dtype', type(leaf.value).__name__)})"
    return role.value


def is_model_state(leaf: Leaf) -> bool:
    """Return whether Flax marks `leaf` as non-trainable state."""
    bases = {base.__name__ for base in leaf.box_type.__mro__} if leaf.box_type else set()
    return ("Variable" in bases and "Param" not in bases) or "batch_stats" in leaf.names


def has_weight_name(leaf: Leaf) -> bool:
    return not _WEIGHT_WORDS.isdisjoint(split_words(leaf.name))


def check_no_integer_weight(params: PyTree) -> None:
    """Raise `TypeError` for an integer weight or bias, such as `"b": 0`, which cannot train."""
    for leaf in flatten_with_paths(params):
        dtype = getattr(leaf.value, "dtype", int if type(leaf.value) is int else None)
        if dtype is None or leaf.is_module_setting or not jnp.issubdtype(dtype, jnp.integer):
            continue
        word = get_last_word(leaf.name)
        if not word or word in _WEIGHT_WORDS or is_bias_name(word):
            raise TypeError(
                f"Parameters must be floats, but {leaf.label} is an integer, which has no "
                "gradient. Use a float, such as 0.0 instead of 0."
            )


def _has_matrix(leaves: Sequence[Leaf]) -> bool | None:
    """Return whether the model has an array of rank 2 or more, or None if masking hides it."""
    if any(leaf.is_float and len(leaf.shape) > 1 for leaf in leaves):
        return True
    absent = [leaf for leaf in leaves if is_absent(leaf.value)]
    if any(get_last_word(leaf.name) in _LAYER_WEIGHT_WORDS for leaf in absent):
        return True
    masked = (leaf for leaf in absent if isinstance(leaf.value, optax.MaskedNode))
    return False if all(is_bias_name(leaf.name) for leaf in masked) else None


def _infer_role(leaf: Leaf, has_matrix: bool | None) -> LeafRole:
    if not leaf.is_float:
        return LeafRole.NOT_FLOAT
    if not leaf.keys:
        return LeafRole.WEIGHT
    if is_model_state(leaf):
        return LeafRole.STATISTIC
    role = _infer_role_from_name(leaf) or _infer_role_from_layer(leaf)
    return role or _infer_role_from_shape(leaf, has_matrix)


def _infer_role_from_name(leaf: Leaf) -> LeafRole | None:
    words = split_words(leaf.name)
    if _is_position_bias(leaf):
        return LeafRole.BIAS
    if _is_norm_scale(leaf):
        return LeafRole.NORM
    if _is_qualified_weight(leaf, words):
        return LeafRole.WEIGHT
    if _is_causal_mask(leaf):
        return LeafRole.BUFFER
    if match := _ROLE_PATTERN.fullmatch("_".join(words)):
        return LeafRole[str(match.lastgroup)]
    if is_bias_name(leaf.name):
        return LeafRole.WEIGHT if _is_low_rank_factor(leaf) else LeafRole.BIAS
    if re.fullmatch("b[a-z]{1,2}", leaf.name) and leaf.shape[1:] and not is_matrix(leaf.shape):
        return LeafRole.BIAS  # A column vector such as `bh`, the bias of `Wxh`.
    return next((_ROLE_BY_WORD[word] for word in words if word in _ROLE_BY_WORD), None)


def _infer_role_from_layer(leaf: Leaf) -> LeafRole | None:
    """Recognize the parameters of normalization, LayerScale and weight_norm layers."""
    is_in_norm_class = _get_norm_class_name(leaf) and leaf.name not in ("weight", "w", "kernel")
    if is_in_norm_class or (leaf.name in ("g", "beta") and is_norm_name(leaf.layer_name)):
        return LeafRole.BIAS if leaf.name == "beta" else LeafRole.NORM
    is_layer_scale = "".join(split_words(leaf.layer_name)) == "layerscale"
    # PyTorch's weight_norm stores the norms as `original0` and the directions as `original1`.
    is_weight_norm = leaf.name == "original0" and not is_matrix(leaf.shape)
    return LeafRole.SCALE if is_layer_scale or is_weight_norm else None


def _get_norm_class_name(leaf: Leaf) -> str:
    """Return the name of the parent class of `leaf` if it ends in "Norm", and else ""."""
    name = leaf.parent_type.__name__ if leaf.parent_type else ""
    return name if name.endswith("Norm") else ""


def _is_norm_scale(leaf: Leaf) -> bool:
    """Return whether a leaf with a name like `weight` is a normalization layer's scale."""
    if leaf.name in ("weight", "w"):
        layer_name = _get_norm_class_name(leaf) or leaf.layer_name
    elif get_last_word(leaf.name) in ("weight", "w", "g"):
        layer_name = "" if leaf.name == "g" else leaf.name
    else:
        return False
    if not is_norm_name(layer_name):
        return len(leaf.shape) == 1 and leaf.get_sibling_shape("running_var") == leaf.shape
    if len(leaf.shape) < 2:
        return True
    # A norm's bias has the shape of its scale. The bias of `conv_bn` or `LinearNorm` does not.
    if bias_shape := get_bias_shape(leaf):
        return bias_shape == leaf.shape
    has_linear_word = not _LINEAR_LAYER_WORDS.isdisjoint(split_words(layer_name))
    if not has_linear_word and get_last_word(layer_name) not in ("head", "mlp"):
        return True
    # For a name like `conv_norm`, test whether the leaf is a stack of vectors.
    block = get_summary(leaf.tree, leaf.layer[:-1])
    return block.max_rank > len(leaf.shape) == block.max_stack_rank + 1


def _is_qualified_weight(leaf: Leaf, words: tuple[str, ...]) -> bool:
    """Return whether `leaf` is a weight named after its output: `W_mean`, `b_proj`."""
    if len(leaf.shape) < 2 or len(words) < 2 or words[-1] in ("bias", "biases"):
        return False
    if words[-1] in _MATRIX_WORDS:
        return True
    if words[0] == "w":
        # If `w` exists too, `w_scale` is the scale of `w`.
        base_parts = leaf.get_sibling_parts(leaf.name.rpartition("_")[0])
        return not (words[-1] in SCALE_WORDS and base_parts in leaf.tree.values_by_parts)
    if words[0] in _MATRIX_WORDS:
        return words[-1] in _STATISTIC_WORDS
    is_module = words[-1] in _MODULE_WORDS and (words[0] in _ROLE_BY_WORD or words[0] == "b")
    suffix = "_" + leaf.name.partition("_")[2]
    return is_module and is_matrix(leaf.shape) and not _has_higher_rank_weight(leaf, suffix)


def _has_higher_rank_weight(leaf: Leaf, suffix: str) -> bool:
    """Return whether a sibling weight with `suffix` has a higher rank, as for a stacked bias.

    A masked sibling has no rank, and counts as higher.
    """
    names = (name + suffix for name in ("w", "W", "weight", "kernel"))
    siblings = (leaf.tree.values_by_parts.get(leaf.get_sibling_parts(name)) for name in names)
    rank = len(leaf.shape)
    return any(x is not None and getattr(x, "ndim", rank + 1) > rank for x in siblings)


def _is_low_rank_factor(leaf: Leaf) -> bool:
    """Return whether a leaf named `b…` is the second factor of a product a·b, as in LoRA."""
    suffix, rank = leaf.name[1:], len(leaf.shape)
    if rank < 2 or split_words(leaf.name)[0] != "b" or _has_higher_rank_weight(leaf, suffix):
        return False
    if leaf.name == "b" and "lora" in leaf.layer_name.lower():
        return True
    has_factor = leaf.get_sibling_parts("a" + suffix) in leaf.tree.values_by_parts
    factor_shape = leaf.get_sibling_shape("a" + suffix) or leaf.shape
    return has_factor and len(factor_shape) == rank and is_matrix(leaf.shape)


def _is_position_bias(leaf: Leaf) -> bool:
    """Return whether `leaf` is a table of offsets for attention scores, as in T5."""
    words = split_words(leaf.layer_name)
    is_table = get_last_word(leaf.name) in ("weight", "embedding", "embeddings")
    return is_table and words[-1:] == ("bias",) and not _POSITION_WORDS.isdisjoint(words)


def _is_causal_mask(leaf: Leaf) -> bool:
    """Return whether `leaf` is a square mask. GPT-2 names it `attn.bias`, as (1, 1, n, n)."""
    shape = leaf.shape
    if len(shape) < 2 or not shape[-2] == shape[-1] > 1:
        return False
    return leaf.name in ("mask", "tril") or (leaf.name == "bias" and shape[-4:-2] == (1, 1))


def _infer_role_from_shape(leaf: Leaf, has_matrix: bool | None) -> LeafRole:
    if not leaf.shape:
        return LeafRole.SCALAR
    if has_weight_name(leaf):
        return LeafRole.WEIGHT
    is_unnamed = leaf.keys[-1].isdigit()
    if len(leaf.shape) > 1:
        if is_unnamed:
            return _infer_role_in_sequence(leaf)
        return LeafRole.VECTOR if _is_expanded_vector(leaf) else LeafRole.WEIGHT
    if has_matrix is None:
        return LeafRole.UNKNOWN
    if not has_matrix:
        return LeafRole.WEIGHT
    # A vector whose key is a sequence index is the b of a (W, b) pair.
    return LeafRole.BIAS if is_unnamed else LeafRole.VECTOR


def _is_expanded_vector(leaf: Leaf) -> bool:
    """Return whether `leaf` is a vector with added broadcast axes or stack axes."""
    rank = len(leaf.shape)
    if not _LAYER_WEIGHT_WORDS.isdisjoint(split_words(leaf.name)):
        return False
    if rank > 2 and not is_matrix(leaf.shape):
        return True
    summaries = get_ancestor_summaries(leaf.tree, leaf.layer)
    return any(x.max_rank > rank == x.stack_ranks.start + 1 for x in summaries)


def _infer_role_in_sequence(leaf: Leaf) -> LeafRole:
    """Decide if an unnamed array of rank 2 or more is the b of (W, b) or the next weight."""
    shape, position, values = leaf.shape, int(leaf.keys[-1]), leaf.tree.values
    previous_keys, next_keys = ((*leaf.keys[:-1], str(position + step)) for step in (-1, 1))
    if position % 2 == 0 or previous_keys not in values:
        return LeafRole.WEIGHT
    if isinstance(values[previous_keys], optax.MaskedNode):
        return LeafRole.WEIGHT if is_matrix(shape) else LeafRole.UNKNOWN
    weight_shape: Shape = getattr(values[previous_keys], "shape", ())
    size = math.prod(shape)
    if len(weight_shape) < 2:
        return LeafRole.WEIGHT
    if is_matrix(shape):
        stacked_bias_shapes = (weight_shape[:-1], weight_shape[:-2] + weight_shape[-1:])
        is_bias = position == 1 and next_keys not in values and shape in stacked_bias_shapes
    elif len(shape) > 2:
        # The shape (1, 1, C, 1) is a convolution kernel with one output channel.
        is_bias = size in (weight_shape[0], *weight_shape[-2:]) and shape[-2] == 1
    else:
        # In a top-level list, (n, 1) after (n, n) is a last layer with one output.
        is_in_root_list = leaf.parent_type is list and len(leaf.keys) == 1
        is_last_layer = is_in_root_list and weight_shape == (size, size)
        is_bias = shape in ((weight_shape[0], 1), (1, weight_shape[-1])) and not is_last_layer
    return LeafRole.BIAS if is_bias else LeafRole.WEIGHT
