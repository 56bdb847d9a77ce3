"""The row maximum as a tile function for the row-wise Pallas launcher."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.plan import Shard
from jaxops._core.rowwise.tiles import Tile, map_rows


def row_max(shard: Shard, *, x: jax.Array) -> list[jax.Array]:
    def largest(tile: Tile, scalars: None, x: Any) -> list[jax.Array]:
        return [jnp.where(tile.inside, x.astype(jnp.float32), -jnp.inf).max(-1, keepdims=True)]

    result = jax.ShapeDtypeStruct((*x.shape[:-1], 1), jnp.float32)
    (y,) = map_rows(shard, largest, [result], x, merge=lambda a, b: [jnp.maximum(*a, *b)])
    return [y[..., 0].astype(x.dtype)]
