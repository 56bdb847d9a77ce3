"""Calls the handlers in `cuda/norm/`."""

import math
from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import extension
from jaxops._core.elementwise.cuda import row_vector
from jaxops._core.plan import Shard
from jaxops._core.positions import Positions
from jaxops._core.rowwise.cuda import check_rows
from jaxops._core.stream import Stream
from jaxops._ops.norm import rows, xla

_MAX_GROUPS = 296  # two blocks on each of up to 148 multiprocessors
_FULL_BLOCK = 4096  # the width from which fewer blocks fit
_MAX_REREAD = 32768  # in a wider row, the blocks that share it would each read too much of it


@xla.for_split_rows(xla.forward)
def forward(
    shard: Shard,
    *,
    stream: Stream | None,
    rate: jax.Array | None,
    x: jax.Array,
    residual: jax.Array | None,
    bias: jax.Array | None,
    scale: jax.Array | None,
    shift: jax.Array | None,
    **attributes: Any,
) -> list[jax.Array]:
    check_rows(x, residual)
    dropout, layout = _dropout(shard, stream, rate)
    vectors = dict(bias=bias, scale=scale, shift=shift)
    operands = dict(dropout, x=x, residual=residual)
    operands |= {name: row_vector(vector, x.dtype) for name, vector in vectors.items()}
    results = dict(zip_longest(("normed", "mean", "inverse_deviation", "sum"), shard.results))
    found = extension.call("dropout_add_norm", results, operands, **layout, **attributes)
    return list(found.values())


@xla.for_split_rows(xla.backward)
def backward(
    shard: Shard,
    *,
    stream: Stream | None,
    rate: jax.Array | None,
    total: jax.Array,
    mean: jax.Array,
    inverse_deviation: jax.Array,
    scale: jax.Array | None,
    dnormed: jax.Array,
    dtotal: jax.Array | None,
    centred: bool,
) -> list[jax.Array]:
    check_rows(total)
    dropout, layout = _dropout(shard, stream, rate)
    scale = row_vector(scale, dnormed.dtype)
    row_means = None
    if total.shape[-1] > _MAX_REREAD:
        unit, dunit = rows.unit_and_cotangent(total, mean, inverse_deviation, scale, dnormed)
        row_means = jnp.concatenate([rows.row_mean(dunit), rows.row_mean(dunit * unit)], -1)
    operands = dict(dropout, sum=total, mean=mean, inverse_deviation=inverse_deviation, scale=scale)
    operands |= dict(dnormed=dnormed, dsum=dtotal, row_means=row_means)
    results = dict(zip_longest(("dx", "dresidual"), shard.results[:-3]))
    results |= zip(("dscale", "dshift", "dbias"), shard.results[-3:], strict=True)
    results["partial"] = _partial_sums(total.shape)
    found = extension.call(
        "dropout_add_norm_backward", results, operands, **layout, centred=centred
    )
    del found["partial"]
    return list(found.values())


def _dropout(
    shard: Shard, stream: Stream | None, rate: jax.Array | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dropout's operands, and attributes. Without dropout they are unused constants."""
    unused = np.arange(2, dtype=np.uint32)  # XLA would fill equal words with a kernel of its own
    address, layout = Positions.of(shard, shard.results[0].shape).for_cuda(
        stream or Stream(unused, unused)
    )
    address["rate"] = np.float32(0) if rate is None else rate
    return address, dict(layout, drops=rate is not None)


def _partial_sums(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    """Room for the three parameters' gradients from each group of rows."""
    count, width = math.prod(shape[:-1]), shape[-1]
    groups = min(count // 4, _MAX_GROUPS * _FULL_BLOCK // max(width, _FULL_BLOCK))
    return jax.ShapeDtypeStruct((min(count, max(groups, 8)), 3, width), jnp.float32)
