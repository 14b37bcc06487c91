"""Splits parameter and layer names into words, and recognizes biases and normalization layers.

The *words* of a name are its lowercase alphabetic runs, split at case changes: `LayerNorm_0`
has the words "layer" and "norm".
"""

import functools
import re

from jaxreg._core import Leaf, Shape

BIAS_NAMES = ("bias", "b")
BIAS_WORDS = frozenset({"bias", "biases", "offset", "intercept", "intercepts"})
SCALE_WORDS = frozenset({"scale", "gamma"})
_SHORT_BIAS_NAME = re.compile(r"b\d*(_.*)?")
_NORM_WORD = re.compile(r".*norms?|ln|bn|gn|grn")


@functools.lru_cache(maxsize=4096)
def split_words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))


def get_last_word(name: str) -> str:
    """Return the head noun, or "": `scale_kernel` is a kernel, and `kernel_size` is not."""
    return ("", *split_words(name))[-1]


def is_bias_name(name: str) -> bool:
    has_bias_word = not BIAS_WORDS.isdisjoint(split_words(name))
    return has_bias_word or bool(_SHORT_BIAS_NAME.fullmatch(name))


@functools.lru_cache(maxsize=4096)
def is_norm_name(name: str) -> bool:
    return any(map(_NORM_WORD.fullmatch, split_words(name)))


def get_bias_shape(weight: Leaf) -> Shape | None:
    """Return the shape of the bias next to `weight`, or None if it is missing or a scalar."""
    shapes = map(weight.get_sibling_shape, _derive_bias_names(weight.name))
    return next(filter(None, shapes), None)


@functools.lru_cache(maxsize=4096)
def _derive_bias_names(name: str) -> tuple[str, ...]:
    """Return the possible bias names for a weight: `b1` for `W1`, `q_bias` for `q_kernel`."""
    if name in ("kernel", "weight", "w", "W"):
        return BIAS_NAMES
    if re.fullmatch(r"[wW](\d+|_.*)", name):
        return ("b" + name[1:],)
    bias_name = re.sub("weight|kernel", "bias", name.replace("weights", "biases"))
    return () if bias_name == name else (bias_name,)
