"""Bernoulli sampling in plain jnp: the definition that the kernels follow."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.plan import Shard
from jaxops._core.positions import Positions
from jaxops._core.stream import Stream
from jaxops._core.wide import U32, Position


def sample(shard: Shard, *, stream: Stream, p: jax.Array) -> list[jax.Array]:
    (result,) = shard.results
    position = Positions.of(shard, result.shape).everywhere()
    return [draw(position, stream, *limits(p)).astype(result.dtype)]


def limits(p: jax.Array) -> list[jax.Array]:
    """What draws are compared with: `p` itself, or for float64 the words of `ceil(p * 2**53)`."""
    if p.dtype != jnp.float64:
        return [p]
    count = jnp.ceil(jnp.where(p > 0, jnp.minimum(p, 1), 0) * 2.0**53).astype(jnp.uint64)
    return [count.astype(U32), (count >> 32).astype(U32)]


def draw(position: Position, stream: Stream, *limit: Any) -> jax.Array:
    """The sample at each position."""
    if len(limit) == 2:
        bits, (low, high) = stream.doublewords(position).shifted_right(11), limit
        return (bits.high < high) | ((bits.high == high) & (bits.low < low))
    word = stream.words(position)
    # The sum of the halves rounds as the conversion of a uint32 does, which TPU kernels lack.
    upper, lower = (
        half.astype(jnp.int32).astype(jnp.float32) for half in (word >> U32(16), word & U32(0xFFFF))
    )
    return (upper * 65536 + lower) * 2.0**-32 + 2.0**-33 <= limit[0].astype(jnp.float32)
