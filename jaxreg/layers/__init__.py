"""Dropout layers: `jaxreg.layers.nnx` and `jaxreg.layers.linen`. They need Flax."""

from jaxreg._core import make_submodule_loader

__getattr__ = make_submodule_loader(__name__, "linen", "nnx")
