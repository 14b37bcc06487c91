"""Warps: maps from the coordinates of output pixels to the source coordinates that they read.

Vectors are (row, column) pairs, and matrices are pairs of rows. They are Python tuples, whose
entries are numbers or arrays with one value per image. An entry that is the integer 0 is known
at trace time and costs nothing.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxreg._core import PyTree, Scalar
from jaxreg.augment._images import Size

type Vector = Sequence[Scalar]
type Matrix = Sequence[Vector]
type Coordinates = Sequence[jax.Array]

_IDENTITY = ((1, 0), (0, 1))


@dataclasses.dataclass(frozen=True)
class Warp:
    """The map source = matrix · target + offset + displacement, relative to the image centers.

    Attributes:
        size: The size of the output.
        matrix: The linear part.
        offset: The translation, in pixels.
        displacements: Displacements on a coarse grid, with shape (N, 2, rows, columns). They
            are interpolated to every pixel.
        use_nearest: Whether each output pixel copies the nearest source pixel, as for a flip.
        fast_path: The same warp as a function of a batch, if that is faster than a gather.
        resize: Computes the output images of a warp that filters them, and therefore cannot be
            composed with other warps. Masks still use `matrix` and `offset`.
    """

    size: Size
    matrix: Matrix = _IDENTITY
    offset: Vector = (0, 0)
    displacements: jax.Array | None = None
    use_nearest: bool = False
    fast_path: Callable[[jax.Array], jax.Array] | None = None
    resize: Callable[[jax.Array], jax.Array] | None = None


def compute_source_coordinates(
    warps: Sequence[Warp], size: Size, dtype: DTypeLike, repeats: int = 1
) -> Coordinates:
    """Compose `warps`, which apply in order to images of `size`, and evaluate the result.

    Returns the source rows and columns of all output pixels, with each output column repeated
    `repeats` times. Both arrays broadcast to (N, H, W · repeats).
    """
    output_size = warps[-1].size
    rows, columns = (jnp.arange(n, dtype=dtype) - (n - 1) / 2 for n in output_size)
    columns = columns.repeat(repeats)
    matrix: Matrix = _IDENTITY
    offset: Vector = [(n - 1) / 2 for n in size]
    fields = []
    for warp in warps:
        if (grid := warp.displacements) is not None:
            # The field is defined over the output pixels, so a cheap resize evaluates it.
            field = jax.image.resize(grid, (*grid.shape[:2], *output_size), "cubic")
            field = field.repeat(repeats, -1)
            fields.append(_apply_matrix(_expand_to_pixels(matrix), (field[:, 0], field[:, 1])))
        offset = _add_vectors(offset, _apply_matrix(matrix, warp.offset))
        product = [_apply_matrix(matrix, column) for column in zip(*warp.matrix, strict=True)]
        matrix = list(zip(*product, strict=True))
    source, target = _expand_to_pixels(offset), (rows[None, :, None], columns[None, None])
    for term in [_apply_matrix(_expand_to_pixels(matrix), target), *fields]:
        source = _add_vectors(source, term)
    return source


def _expand_to_pixels(values: PyTree) -> PyTree:
    """Reshape the per-image entries of a vector or matrix to (N, 1, 1)."""
    return jax.tree.map(lambda x: x[:, None, None] if jnp.ndim(x) else x, values)


def _add_vectors(a: Vector, b: Vector) -> Vector:
    return a[0] + b[0], a[1] + b[1]


def _apply_matrix(matrix: Matrix, vector: Vector) -> Vector:
    """Return matrix · vector. Skipping known zeros keeps rows and columns separable."""
    return [
        sum(m * v for m, v in zip(row, vector, strict=True) if not (_is_zero(m) or _is_zero(v)))
        for row in matrix
    ]


def _is_zero(x: Scalar) -> bool:
    return isinstance(x, int) and x == 0
