"""Selection from a sharded array: each shard selects on its own, and the picks are merged."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.kernel import Implementation
from jaxops._core.plan import Shard
from jaxops._ops.sparsify.magnitude import magnitudes

Pair = tuple[jax.Array, jax.Array]  # values and indices
Merge = Callable[[jax.Array, jax.Array, int], Pair]


def from_flat(select: Implementation, merge: Merge) -> Implementation:
    """Makes a selection from flat arrays take one shard, and give the whole array's result."""

    def run(shard: Shard, *, x: jax.Array, **operands: jax.Array) -> list[jax.Array]:
        values_type, indices_type, count_type = shard.results
        slots = values_type.size
        own = min(slots, x.size)  # A shard may have fewer entries than there are slots.
        results = values_type.update(shape=(own,)), indices_type.update(shape=(own,)), count_type
        values, indices, count = select(
            dataclasses.replace(shard, results=results), x=x.ravel(), **operands
        )
        values = jnp.pad(values, (0, slots - own))
        indices = jnp.pad(indices, (0, slots - own), constant_values=x.size)
        axes = tuple(name for dim in range(x.ndim) for name in shard.axes.get(dim, ()))
        if axes and x.size:
            picks = values, _in_whole(shard, x.shape, indices)
            values, indices = lax.all_gather(picks, axes, tiled=True)
            values, indices = merge(values, indices, slots)
            count = lax.psum(count, axes)
        return [values, indices, count]

    return run


def first(values: jax.Array, indices: jax.Array, slots: int) -> Pair:
    indices, values = lax.sort((indices, values))
    return values[:slots], indices[:slots]


def largest(values: jax.Array, indices: jax.Array, slots: int) -> Pair:
    _, indices, values = lax.sort((~magnitudes(values), indices, values), num_keys=2)
    return first(values[:slots], indices[:slots], slots)


def _in_whole(shard: Shard, shape: tuple[int, ...], indices: jax.Array) -> jax.Array:
    """Flat indices into a shard, as indices into the whole array. Their order is kept."""
    size, parts = math.prod(shape), math.prod(shard.counts)
    whole = jnp.zeros_like(indices)
    for dim, coordinate in enumerate(jnp.unravel_index(indices, shape)):
        whole = (
            whole * (shape[dim] * shard.counts[dim]) + shard.origin(dim, shape[dim]) + coordinate
        )
    return jnp.where(indices < size, whole, size * parts)
