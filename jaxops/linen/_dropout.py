"""Dropout for Flax linen."""

import jax
import jax.numpy as jnp
from flax import linen

import jaxops


class Dropout(linen.Dropout):
    """`flax.linen.Dropout` on `jaxops.dropout`.

    It has the same arguments and draws the same keys. Only the mask that a key gives is different.
    """

    # linen folds a module's name, and so this class's, into its keys.

    @linen.compact
    def __call__(
        self, inputs: jax.Array, deterministic: bool | None = None, rng: jax.Array | None = None
    ) -> jax.Array:
        """Applies dropout, with `rng` or else a key from the collection `rng_collection`."""
        if linen.merge_param("deterministic", self.deterministic, deterministic) or self.rate == 0:
            return inputs
        if self.rate == 1:  # Flax needs no key here.
            return jnp.zeros_like(inputs)
        key = self.make_rng(self.rng_collection) if rng is None else rng
        return jaxops.dropout(key, inputs, self.rate, broadcast_dims=tuple(self.broadcast_dims))
