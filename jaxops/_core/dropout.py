"""The rule of dropout, shared by every op that drops elements."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.positions import Positions
from jaxops._core.stream import Stream
from jaxops._core.wide import U32, Position


class Rule(NamedTuple):
    """An element is kept, and multiplied by `scale`, if its 16-bit draw reaches `threshold`."""

    threshold: Any
    scale: Any

    @classmethod
    def of(cls, rate: jax.Array) -> "Rule":
        """Clamps the rate to [0, 1], and takes NaN for 0."""
        rate = jnp.where(rate > 0, jnp.minimum(rate, 1), 0)
        threshold = jnp.round(rate.astype(jnp.float32) * 65536).astype(U32)
        return cls(threshold, jnp.where(rate < 1, 1 / (1 - rate), 0))

    def keeps(self, stream: Stream, position: Position) -> jax.Array:
        """The mask at the given positions."""
        return stream.halfwords(position) >= self.threshold

    def mask(self, stream: Stream, positions: Positions) -> jax.Array:
        """The mask of a whole shard, for XLA."""
        shape, strides = positions.shape, positions.strides
        if not shape or shape[-1] % 64 or strides[-1] != 1:
            # Without the barrier, XLA computes the mask again in each of its consumers.
            mask = lax.optimization_barrier(self.keeps(stream, positions.everywhere()))
            return jnp.broadcast_to(mask, shape)
        # Fused, XLA computes a block once for each of its eight elements. The barrier makes it
        # store a byte for each block instead. Rows of 64 still split eight ways after that.
        firsts = dataclasses.replace(
            positions, shape=(*shape[:-1], shape[-1] // 8), strides=(*strides[:-1], 8)
        )
        words = stream.block(firsts.everywhere().shifted_right(3))
        draws = [half for word in words for half in (word & U32(0xFFFF), word >> U32(16))]
        bits = sum((draw >= self.threshold).astype(U32) << U32(i) for i, draw in enumerate(draws))
        packed = lax.optimization_barrier(jnp.asarray(bits).astype(jnp.uint8))
        lanes = lax.broadcasted_iota(jnp.uint8, (*packed.shape, 8), packed.ndim)
        mask = (packed[..., None] >> lanes) & 1 == 1
        return jnp.broadcast_to(mask.reshape(*packed.shape[:-1], shape[-1]), shape)

    def apply(self, keep: jax.Array, x: jax.Array) -> jax.Array:
        """Scales or zeroes `x`, in the dtype of `scale`. A dropped inf or NaN becomes 0 too."""
        return jnp.where(keep, x.astype(self.scale.dtype) * self.scale, 0)
