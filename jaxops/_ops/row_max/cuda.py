"""Calls the handler in `cuda/row_max.cu`."""

import jax

from jaxops._core import extension
from jaxops._core.plan import Shard
from jaxops._core.rowwise.cuda import check_rows


def row_max(shard: Shard, *, x: jax.Array) -> list[jax.Array]:
    check_rows(x)
    return [extension.call("row_max", dict(y=shard.results[0]), dict(x=x))["y"]]
