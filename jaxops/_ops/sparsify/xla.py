"""Sparsification in plain jnp: the definition that the kernels follow.

Selections see a flat array, and return values, indices and a count.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import checks
from jaxops._core.plan import Shard
from jaxops._ops.sparsify.magnitude import magnitudes


def top_k(shard: Shard, *, x: jax.Array) -> list[jax.Array]:
    k = shard.results[0].size
    # lax.top_k gives ties to the lower index, and on a CPU it is fast for floats only.
    indices = jnp.sort(lax.top_k(_ordinary_floats(x), k)[1])
    return [take(x, indices), indices, jnp.int32(k)]


def _ordinary_floats(x: jax.Array) -> jax.Array:
    """Floats in the order of the magnitudes, none of them NaN or subnormal.

    How lax.top_k ranks those depends on the device and on `k`.
    """
    info = jnp.finfo(checks.compute_dtype(x.dtype))
    from_middle = magnitudes(x) - (1 << info.bits - 2)
    size = lax.bitcast_convert_type(abs(from_middle) + (1 << info.nmant), info.dtype)
    return jnp.where(from_middle < 0, -size, size)


def threshold(shard: Shard, *, x: jax.Array, bound: jax.Array) -> list[jax.Array]:
    chosen = magnitudes(x) >= bound
    # A search for a rank that is never reached ends at x.size, the index of an unused slot.
    ranks = jnp.arange(1, shard.results[0].size + 1, dtype=jnp.int32)
    indices = jnp.searchsorted(jnp.cumsum(chosen, dtype=jnp.int32), ranks).astype(jnp.int32)
    return [take(x, indices), indices, chosen.sum(dtype=jnp.int32)]


def zero_below(shard: Shard, *, x: jax.Array, bound: jax.Array) -> list[jax.Array]:
    return [jnp.where(magnitudes(x) >= bound, x, 0)]


def scatter(shard: Shard, *, values: jax.Array, indices: jax.Array) -> list[jax.Array]:
    """The sum of rows of entries. It takes a row at a time, which fixes the order of the sums."""

    def add(dense: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return dense.at[row[1]].add(row[0], mode="drop", wrap_negative_indices=False), None

    dense = jnp.zeros(shard.results[0].shape, values.dtype)
    if not dense.size:
        return [dense]
    dense = dense.at[indices[0]].set(
        values[0], mode="drop", wrap_negative_indices=False, unique_indices=True
    )
    return [lax.scan(add, dense, (values[1:], indices[1:]))[0] if len(values) > 1 else dense]


def take(x: jax.Array, indices: jax.Array) -> jax.Array:
    """The entries of a flat array, and 0 for an unused slot."""
    if not x.size:
        return jnp.zeros(indices.shape, x.dtype)
    return x.at[indices].get(mode="fill", fill_value=0)
