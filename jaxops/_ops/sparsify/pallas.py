"""Selections over bitmaps. A Pallas kernel reads the array, and XLA works on a bit an element."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._core import pallas
from jaxops._core.elementwise.tiles import map_tiles
from jaxops._core.plan import Shard
from jaxops._core.positions import Positions
from jaxops._ops.sparsify import bitmaps, xla
from jaxops._ops.sparsify.magnitude import magnitudes


def top_k(shard: Shard, *, x: jax.Array) -> list[jax.Array]:
    pallas.check_dtypes(shard, x)
    k, planes = shard.results[0].size, bitmaps.planes(magnitudes(x))

    def try_digit(cut: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
        higher = cut + (jnp.arange(3, dtype=jnp.int32) + 1 << shift)
        counts = _ones(bitmaps.at_least(shard, planes, higher)).sum(-1, dtype=jnp.int32)
        return cut + ((counts >= k).sum(dtype=jnp.int32) << shift), None

    # Two bits of the k-th largest magnitude from each pass. The last has only bit 0 left to find,
    # and its cuts beyond that are known to fall short.
    shifts = jnp.maximum(29 - 2 * jnp.arange(16, dtype=jnp.int32), 0)
    cut, _ = lax.scan(try_digit, jnp.zeros((), jnp.int32), shifts)
    reached, above = bitmaps.at_least(shard, planes, jnp.stack([cut, cut + 1]))
    tied = reached & ~above
    quotas = k - _ones(above).sum(dtype=jnp.int32) - (jnp.cumsum(_ones(tied)) - _ones(tied))
    return _first(x, above | tied & _below(_position(tied, quotas), quotas >= _ones(tied)), k)


def threshold(shard: Shard, *, x: jax.Array, bound: jax.Array) -> list[jax.Array]:
    pallas.check_dtypes(shard, x)
    (chosen,) = bitmaps.at_least(shard, bitmaps.planes(magnitudes(x)), bound[None])
    return _first(x, chosen, shard.results[0].size)


def zero_below(shard: Shard, *, x: jax.Array, bound: jax.Array) -> list[jax.Array]:
    def tile(position: Any, bound: jax.Array, x: jax.Array) -> list[jax.Array]:
        wide = x.astype(jnp.float32)
        bits = lax.bitcast_convert_type(wide, jnp.int32) & np.int32(2**31 - 1)
        return [jnp.where(bits >= bound, wide, np.float32(0))]

    return map_tiles(shard, tile, Positions.of(shard, x.shape), bound, x)


_ones = lax.population_count


def _below(position: jax.Array, whole: jax.Array | bool = False) -> jax.Array:
    """The bits under a position from 0 to 31, or all 32."""
    return jnp.where(whole, -1, (1 << position) - 1)


def _position(words: jax.Array, rank: jax.Array) -> jax.Array:
    """Where each word has the set bit with `rank` others under it."""
    position = jnp.zeros_like(words)
    for step in 16, 8, 4, 2, 1:
        position += jnp.where(_ones(words & _below(position + step)) <= rank, np.int32(step), 0)
    return position


def _first(x: jax.Array, chosen: jax.Array, slots: int) -> list[jax.Array]:
    ends, slot = jnp.cumsum(_ones(chosen)), jnp.arange(slots, dtype=jnp.int32)
    word = jnp.minimum(jnp.searchsorted(ends, slot, side="right"), ends.size - 1).astype(jnp.int32)
    rank = slot - (ends[word] - _ones(chosen[word]))
    found = word * bitmaps.WORD + _position(chosen[word], rank)
    indices = jnp.where(slot < ends[-1], found, x.size)
    return [xla.take(x, indices), indices, ends[-1]]
