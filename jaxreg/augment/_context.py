"""`PipelineContext`: the settings that all steps of one pipeline call share."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.augment._checks import Fill, resolve_mask_fill
from jaxreg.augment._images import Batch, cast_saturating, get_working_dtype
from jaxreg.augment._resampling import Border, resample_bilinear, resample_nearest
from jaxreg.augment._warp import Warp, compute_source_coordinates


@dataclasses.dataclass(frozen=True)
class PipelineContext:
    """Applies warps and color functions according to the pipeline's options.

    Attributes:
        dtype: The dtype of the user's images. A batch keeps its units while it holds floats.
        has_alpha: Whether the last channel is an alpha channel.
        border: The `border` option of `Pipeline`.
        fill: The constant border value of the images.
        mask_fill: The constant border value of the masks, or None for the default.
    """

    dtype: np.dtype
    has_alpha: bool
    border: Border
    fill: Fill
    mask_fill: float | None

    def map_colors(self, function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """Apply `function` to the color channels of `x`, leaving an alpha channel unchanged."""
        if not self.has_alpha:
            return function(x)
        return jnp.concatenate([function(x[..., :-1]), x[..., -1:]], -1)

    def canonicalize_dtype(self, x: jax.Array) -> jax.Array:
        """Round `x` to `dtype` if that is an integer dtype, or cast it to the working dtype.

        The result's dtype does not depend on the step that produced `x`, which the branches of
        a conditional and the carry of a scan require.
        """
        is_integer = jnp.issubdtype(self.dtype, jnp.integer)
        return cast_saturating(x, self.dtype if is_integer else get_working_dtype(x))

    def apply_warps(self, warps: Sequence[Warp], batch: Batch) -> Batch:
        """Apply `warps` in order to the images and masks, composing those that allow it."""
        # Each `resize` function is a distinct object, so such a warp forms its own group.
        for _, group in itertools.groupby(warps, lambda warp: warp.resize):
            batch = self._resample_once(list(group), batch)
        return batch

    def _resample_once(self, warps: Sequence[Warp], batch: Batch) -> Batch:
        if all(warp.fast_path for warp in warps):
            for warp in warps:
                batch = jax.tree.map(warp.fast_path, batch)  # type: ignore[arg-type]
            return batch
        images, masks = batch
        size, dtype = images.shape[1:3], get_working_dtype(images)
        source_fn = functools.partial(compute_source_coordinates, warps, size, dtype)
        if masks is not None:
            mask_fill = resolve_mask_fill(self.mask_fill, masks.dtype)
            masks = resample_nearest(masks, source_fn(), self.border, mask_fill)
        if resize := warps[0].resize:
            return resize(images), masks
        if all(warp.use_nearest for warp in warps):
            source = source_fn()
            return resample_nearest(images, source, self.border, self._pad_fill(images)), masks
        return resample_bilinear(images, source_fn, self.border, self._pad_fill(images)), masks

    def _pad_fill(self, images: jax.Array) -> Fill:
        """Return `fill`, with 0 appended for an alpha channel that has no value of its own."""
        fill, channels = self.fill, images.shape[-1]
        if fill is None or not self.has_alpha or jnp.asarray(fill).size == channels:
            return fill
        return jnp.pad(jnp.broadcast_to(jnp.asarray(fill).ravel(), channels - 1), (0, 1))
