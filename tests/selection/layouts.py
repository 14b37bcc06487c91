"""Resolves the complete layout of a weight, which the library itself never needs."""

from jaxreg.selection import drop_singleton_axes, resolve_layout


def infer_layout(leaf, layout=None):
    """Return the layout of `leaf`. Raise if the meaning of any axis is ambiguous."""

    def get_all_axes(candidate):
        axes = (candidate.inputs, candidate.outputs, range(candidate.stacked))
        return [drop_singleton_axes(leaf, x) for x in axes]

    return resolve_layout(leaf, layout, get_all_axes)
