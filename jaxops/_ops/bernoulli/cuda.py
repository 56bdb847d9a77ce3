"""Calls the handler in `cuda/bernoulli.cu`."""

import jax
import jax.numpy as jnp

from jaxops._core import checks, extension
from jaxops._core.plan import Shard
from jaxops._core.positions import Positions
from jaxops._core.stream import Stream


def sample(shard: Shard, *, stream: Stream, p: jax.Array) -> list[jax.Array]:
    shape = shard.results[0].shape
    address, layout = Positions.of(shard, shape).for_cuda(stream)
    p = p.astype(checks.compute_dtype(p.dtype)) if p.size == 1 else jnp.broadcast_to(p, shape)
    results = dict(samples=shard.results[0])
    return [extension.call("bernoulli", results, dict(address, p=p), **layout)["samples"]]
