"""Defines `Orthogonal`, the soft orthogonality penalty.

Each weight is viewed as a matrix: its output axes against all other axes except the stack axes.
"""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp

from jaxreg._core import STATIC, Leaf, compute_squared_modulus
from jaxreg.penalties._penalty import Penalty
from jaxreg.penalties._settings import Setting
from jaxreg.selection import (
    Axes,
    Layout,
    LayoutSpec,
    drop_singleton_axes,
    parse_layout,
    resolve_layout,
)


class Orthogonal(Penalty):
    """The penalty strength · ‖WᵀW − I‖², or with WWᵀ if that matrix is smaller.

    The norm is the Frobenius norm. A convolution counts as a matrix with one column per
    output channel. The penalty is smooth and has no proximal map.

    Args:
        strength: At least 0: a number, a pytree with one for each leaf, or a schedule.
        where: The leaves that it applies to; see `select`. The weights by default.
        allow_empty: Accept a selection that matches nothing.
        layout: The input and output axes, if the tree is ambiguous; see `GroupLasso`.

    References:
        Bansal, Chen and Wang (2018), "Can We Gain More from Orthogonality Regularizations in
        Training Deep CNNs?", arXiv 1810.09102.

    Examples:
        >>> float(Orthogonal(1.0)(2 * jnp.eye(2)))
        18.0
    """

    strength: Setting
    layout: LayoutSpec = dataclasses.field(default=None, kw_only=True, metadata=STATIC)
    _leaf_layout: Layout = dataclasses.field(
        default=Layout((0,), (1,)), init=False, metadata=STATIC
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["layout"] = parse_layout(self.layout)

    def for_leaf(self, leaf: Leaf) -> Self:
        if self.strength.ndim:
            raise ValueError(f"Orthogonal strength must be a scalar for {leaf.label}.")

        def get_matrix_axes(layout: Layout) -> set[Axes]:
            # A set, because a matrix and its transpose have the same value.
            return {drop_singleton_axes(leaf, x) for x in _split_axes(layout, len(leaf.shape))}

        return self._replace(_leaf_layout=resolve_layout(leaf, self.layout, get_matrix_axes))

    def leaf_value(self, w: jax.Array) -> jax.Array:
        stack = tuple(range(self._leaf_layout.stacked))
        sides = _split_axes(self._leaf_layout, w.ndim)
        # Contracting the larger side gives the smaller Gram matrix.
        contracted, kept = sorted(sides, key=lambda axes: -math.prod(w.shape[a] for a in axes))
        mesh = jax.typeof(w).sharding.mesh
        replicated = jax.NamedSharding(mesh, jax.P()) if mesh.explicit_axes else None
        dimensions = (contracted, contracted), (stack, stack)
        gram = jax.lax.dot_general(w.conj(), w, dimensions, "highest", out_sharding=replicated)
        size = math.prod(w.shape[a] for a in kept)
        identity = jnp.eye(size, dtype=w.dtype)[None]
        return self.strength * compute_squared_modulus(gram.reshape(-1, size, size) - identity)


def _split_axes(layout: Layout, rank: int) -> tuple[Axes, Axes]:
    """Return the row axes and the column (output) axes of a weight viewed as a matrix."""
    rows = tuple(axis for axis in range(layout.stacked, rank) if axis not in layout.outputs)
    return rows, layout.outputs
