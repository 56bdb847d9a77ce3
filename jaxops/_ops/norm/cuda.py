"""Calls the handlers in `cuda/norm/`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import extension, rowwise
from jaxops._core.elementwise.cuda import row_vector
from jaxops._core.plan import Shard
from jaxops._core.positions import Positions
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
    rowwise.check_cuda(x, residual)
    dropout, layout = _dropout(shard, stream, rate)
    vectors = (row_vector(vector, x.dtype) for vector in (bias, scale, shift))
    results = [*shard.results, None][:4]
    found = extension.call(
        "dropout_add_norm", results, *dropout, x, residual, *vectors, **layout, **attributes
    )
    return found[: len(shard.results)]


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
    rowwise.check_cuda(total)
    dropout, layout = _dropout(shard, stream, rate)
    operands = total, mean, inverse_deviation, row_vector(scale, dnormed.dtype), dnormed
    row_means = None
    if total.shape[-1] > _MAX_REREAD:
        unit, dunit = rows.unit_and_cotangent(*operands)
        row_means = jnp.concatenate([rows.row_mean(dunit), rows.row_mean(dunit * unit)], -1)
    dxs, vectors = shard.results[:-3], shard.results[-3:]
    results = [*[*dxs, None][:2], *vectors, _partial_sums(total.shape)]
    found = extension.call(
        "dropout_add_norm_backward",
        results,
        *(*dropout, *operands, dtotal, row_means),
        **layout,
        centred=centred,
    )
    return [*found[: len(dxs)], *found[2:-1]]


def _dropout(
    shard: Shard, stream: Stream | None, rate: jax.Array | None
) -> tuple[list[Any], dict[str, Any]]:
    """The first operands, and attributes. Without dropout they hold constants that go unused."""
    unused = np.arange(2, dtype=np.uint32)  # XLA would fill equal words with a kernel of its own
    address, layout = Positions.of(shard, shard.results[0].shape).for_cuda(
        stream or Stream(unused, unused)
    )
    return [*address, np.float32(0) if rate is None else rate], layout | dict(
        drops=rate is not None
    )


def _partial_sums(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    """Room for the three parameters' gradients from each group of rows."""
    count, width = math.prod(shape[:-1]), shape[-1]
    groups = min(count // 4, _MAX_GROUPS * _FULL_BLOCK // max(width, _FULL_BLOCK))
    return jax.ShapeDtypeStruct((min(count, max(groups, 8)), 3, width), jnp.float32)
