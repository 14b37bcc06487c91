"""Dropout for Flax NNX."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreg._core import PROBABILITY, Scalar, is_traced, require_extra
from jaxreg.noise import check_dropout_rate, dropout, is_dropout_disabled

with require_extra("flax", "jaxreg.layers.nnx"):
    from flax import nnx

__all__ = ["Dropout"]


def _unwrap_variable(value: Any) -> Any:
    return value.get_value() if isinstance(value, nnx.Variable) else value


class Dropout(nnx.Dropout):
    """A faster `nnx.Dropout`, with the same arguments, whose rate may be traced.

    In training it zeroes each entry with probability `rate`, and scales the rest by
    1/(1 − rate). `model.train()`, `model.eval()` and `nnx.view` work as usual.

    Set the rate with `layer.rate = r`, `model.set_attributes(rate=r)`, `model.train(rate=r)` or
    `nnx.view(model, rate=r)`. A number is static. An array or a traced value is part of the
    layer's state, but not an `nnx.Param`.

    Args:
        rate: The probability of a zero, in `[0, 1]`.
        options: The keywords of `nnx.Dropout`: `broadcast_dims`, the axes that share one
            mask; `deterministic`, which disables it; `rngs`, the source of its keys; and
            `rng_collection`, the stream to take from `rngs`.

    References:
        Srivastava et al. (2014), "Dropout: A Simple Way to Prevent Neural Networks from
        Overfitting".

    Examples:
        >>> from flax import nnx
        >>> layer = Dropout(0.5, rngs=nnx.Rngs(0))
        >>> jnp.unique(layer(jnp.ones(100))).tolist()
        [0.0, 2.0]
    """

    def __init__(self, rate: Any, **options: Any) -> None:
        super().__init__(rate, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        # A field is the result of nnx.data or nnx.static: the caller has chosen the storage.
        if name in ("rate", "deterministic") and not isinstance(value, dataclasses.Field):
            if name == "rate":
                self._check_rate(value)
            value = self._annotate_value(name, value)
        super().__setattr__(name, value)

    def _check_rate(self, rate: Any) -> None:
        if isinstance(rate, nnx.Param):
            raise TypeError(
                "The dropout rate is not trainable: pass an array, not an nnx.Param."
            )
        rate = _unwrap_variable(rate)
        if (shape := self._get_stack_shape("rate")) and np.shape(rate) == shape:
            PROBABILITY.check("The dropout rate", rate)
        else:
            check_dropout_rate(rate)

    def _annotate_value(self, name: str, value: Any) -> Any:
        """Mark `value` as data or as static. NNX would keep the attribute's previous status."""
        if isinstance(value, nnx.Variable):
            return nnx.data(value)
        if isinstance(value, (jax.Array, np.ndarray)):
            # Copied, so that layers share no buffer and their state can be donated.
            shape = value.shape or self._get_stack_shape(name)
            return nnx.data(jnp.array(jnp.broadcast_to(value, shape)))
        return nnx.static(value.item() if isinstance(value, np.generic) else value)

    def _get_stack_shape(self, name: str) -> tuple[int, ...]:
        """Return the leading axes from `nnx.vmap`, which `nnx.scan` needs on all state."""
        stream = getattr(self, "rngs", None)
        stream_shape = stream.count.shape if isinstance(stream, nnx.RngStream) else ()
        return getattr(getattr(self, name, None), "shape", ()) or stream_shape

    # nnx.view_info parses this docstring, and requires an indentation of two spaces.
    def set_view(
        self, deterministic: bool | jax.Array | None = None, rate: Scalar | None = None
    ) -> None:
        """Apply the keywords of `nnx.view`.

        :meta private:

        Args:
          deterministic: Disable dropout; may be traced.
          rate: The probability of a zero; may be traced.
        """
        for name, value in (("deterministic", deterministic), ("rate", rate)):
            if value is not None:
                setattr(self, name, value)

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        deterministic: bool | jax.Array | None = None,
        rngs: nnx.Rngs | nnx.RngStream | jax.Array | None = None,
        rate: Scalar | None = None,
    ) -> jax.Array:
        """Apply dropout. Each option given here replaces the layer's own for this call.

        Args:
            inputs: The input array.
            deterministic: Disable dropout; may be traced.
            rngs: An `nnx.Rngs`, one of its streams, or a JAX random key.
            rate: The rate, as from a schedule; may be traced.

        Returns:
            An array shaped like `inputs`.

        Examples:
            >>> Dropout(0.5)(jnp.ones(2), deterministic=True).tolist()
            [1.0, 1.0]
        """
        if rate is None:
            rate = _unwrap_variable(self.rate)
            # jax.grad of a whole module differentiates every array in it.
            rate = jax.lax.stop_gradient(rate) if is_traced(rate) else rate
        if deterministic is None:
            deterministic = _unwrap_variable(self.deterministic)
        if deterministic is None:
            raise ValueError("Dropout needs deterministic=, or model.train() or model.eval().")
        key = None if is_dropout_disabled(rate, deterministic) else self._draw_key(rngs)
        return dropout(
            key, inputs, rate, deterministic=deterministic, broadcast_dims=self.broadcast_dims
        )

    def _draw_key(self, rngs: nnx.Rngs | nnx.RngStream | jax.Array | None) -> jax.Array:
        """Return the next key from `rngs`, or from the layer's own stream if that is None."""
        rngs = self.rngs if rngs is None else rngs
        if rngs is None:
            raise ValueError("Dropout needs a random key in training: pass rngs=.")
        if isinstance(rngs, nnx.Rngs):
            return rngs[self.rng_collection]()
        return rngs() if isinstance(rngs, nnx.RngStream) else rngs
