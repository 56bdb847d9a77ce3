"""The row maximum in plain jnp: the definition that the kernels follow."""

import jax

from jaxops._core.plan import Shard


def row_max(shard: Shard, *, x: jax.Array) -> list[jax.Array]:
    return [x.max(-1)]
