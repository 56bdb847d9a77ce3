"""Selection from a sharded array: each shard selects on its own, and the picks are merged."""

import dataclasses
import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.kernel import Implementation
from jaxops._core.plan import Shard
from jaxops._ops.sparsify.magnitude import magnitudes


def from_flat(select: Implementation) -> Implementation:
    """Makes a selection from flat arrays take one shard of any rank."""

    def run(shard: Shard, *, x: jax.Array, **operands: jax.Array) -> list[jax.Array]:
        values_type, indices_type, count_type = shard.results
        slots = min(values_type.size, x.size)  # A shard may have fewer entries than slots.
        results = values_type.update(shape=(slots,)), indices_type.update(shape=(slots,))
        local = dataclasses.replace(shard, results=(*results, count_type))
        values, indices, count = select(local, x=x.ravel(), **operands)
        unused = 0, values_type.size - slots
        indices = jnp.pad(indices, unused, constant_values=x.size)
        return [jnp.pad(values, unused), _in_whole(shard, x.shape, indices), count]

    return run


def merge_top_k(picks: Sequence[jax.Array], axes: tuple[Hashable, ...]) -> list[jax.Array]:
    values, indices, count = _pool(picks, axes)
    k = picks[0].shape[-1]
    _, indices, values = lax.sort((~magnitudes(values), indices, values), num_keys=2)
    indices, values = lax.sort((indices[..., :k], values[..., :k]))
    return [values, indices, jnp.full_like(count, k)]


def merge_threshold(picks: Sequence[jax.Array], axes: tuple[Hashable, ...]) -> list[jax.Array]:
    values, indices, count = _pool(picks, axes)
    capacity = picks[0].shape[-1]
    indices, values = lax.sort((indices, values))
    return [values[..., :capacity], indices[..., :capacity], lax.psum(count, axes)]


def _pool(picks: Sequence[jax.Array], axes: tuple[Hashable, ...]) -> list[jax.Array]:
    *entries, count = picks
    return [*(lax.all_gather(x, axes, axis=x.ndim - 1, tiled=True) for x in entries), count]


def _in_whole(shard: Shard, shape: tuple[int, ...], indices: jax.Array) -> jax.Array:
    """Flat indices into a shard, as indices into the whole array. Their order is kept."""
    size, parts = math.prod(shape), math.prod(shard.counts)
    if parts == 1 or size == 0:
        return indices
    whole = jnp.zeros_like(indices)
    for dim, coordinate in enumerate(jnp.unravel_index(indices, shape)):
        whole = (
            whole * (shape[dim] * shard.counts[dim]) + shard.origin(dim, shape[dim]) + coordinate
        )
    return jnp.where(indices < size, whole, size * parts)
