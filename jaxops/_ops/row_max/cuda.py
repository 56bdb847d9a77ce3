"""Calls the handler in `cuda/row_max.cu`."""

import jax

from jaxops._core import extension, rowwise
from jaxops._core.plan import Shard


def row_max(shard: Shard, *, x: jax.Array) -> list[jax.Array]:
    rowwise.check_cuda(x)
    return [extension.call("row_max", dict(y=shard.results[0]), dict(x=x))["y"]]
