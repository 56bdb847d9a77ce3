"""Bernoulli sampling on the elementwise Pallas launcher."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.elementwise.tiles import map_tiles
from jaxops._core.plan import Shard
from jaxops._core.positions import Positions
from jaxops._core.stream import Stream
from jaxops._core.wide import Position
from jaxops._ops.bernoulli.xla import draw, limits


def sample(shard: Shard, *, stream: Stream, p: jax.Array) -> list[jax.Array]:
    def tile(position: Position, scalars: Any, *tiles: Any) -> Any:
        stream, shared = scalars
        return [draw(position, stream, *shared, *tiles)]

    positions = Positions.of(shard, shard.results[0].shape)
    if p.size > 1:
        return map_tiles(shard, tile, positions, (stream, []), *limits(p))
    p = p.reshape(()) if p.dtype == jnp.float64 else p.reshape(()).astype(jnp.float32)
    return map_tiles(shard, tile, positions, (stream, limits(p)))
