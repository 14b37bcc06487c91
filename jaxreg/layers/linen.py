"""Dropout for Flax Linen."""

import jax
from jax.typing import ArrayLike

from jaxreg._core import require_extra
from jaxreg.noise import check_dropout_rate, dropout, is_dropout_disabled

with require_extra("flax", "jaxreg.layers.linen"):
    import flax.linen as nn

__all__ = ["Dropout"]


class Dropout(nn.Dropout):
    """A faster `flax.linen.Dropout`, with the same arguments, whose rate may be traced.

    In training it zeroes each entry with probability `rate`, and scales the rest by
    1/(1 − rate).

    Args:
        rate: The probability of a zero, in `[0, 1]`.
        broadcast_dims: Axes that share one mask.
        deterministic: Disable dropout. Pass it either here or in the call.
        rng_collection: The name of the random stream to take keys from.
        parent: The enclosing module, which Flax sets.
        name: The module's name.

    References:
        Srivastava et al. (2014), "Dropout: A Simple Way to Prevent Neural Networks from
        Overfitting".

    Examples:
        >>> layer = Dropout(0.5, deterministic=False)
        >>> dropped = layer.apply({}, jnp.ones(100), rngs={"dropout": jax.random.key(0)})
        >>> jnp.unique(dropped).tolist()
        [0.0, 2.0]
    """

    def __post_init__(self) -> None:
        check_dropout_rate(self.rate)
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        inputs: ArrayLike,
        deterministic: bool | jax.Array | None = None,
        rng: jax.Array | None = None,
    ) -> jax.Array:
        """Apply dropout.

        Args:
            inputs: The input array.
            deterministic: Disable dropout; may be traced. Pass it either here or to the layer.
            rng: A JAX random key, instead of one from `rng_collection`.

        Returns:
            An array shaped like `inputs`.

        Examples:
            >>> Dropout(0.5).apply({}, jnp.ones(2), deterministic=True).tolist()
            [1.0, 1.0]
        """
        deterministic = nn.merge_param("deterministic", self.deterministic, deterministic)
        if rng is None and not is_dropout_disabled(self.rate, deterministic):
            rng = self.make_rng(self.rng_collection)
        axes = self.broadcast_dims
        return dropout(rng, inputs, self.rate, deterministic=deterministic, broadcast_dims=axes)
