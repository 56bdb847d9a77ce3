"""The norms in plain jnp: the definition that the kernels follow."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jaxops._core.dropout import Rule
from jaxops._core.kernel import Implementation
from jaxops._core.plan import Shard
from jaxops._core.positions import Positions
from jaxops._core.stream import Stream
from jaxops._ops.norm import rows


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
    centred: bool,
    epsilon: float,
) -> list[jax.Array]:
    bias, scale, shift = (_own_columns(shard, vector) for vector in (bias, scale, shift))
    total = rows.add(_dropper(shard, stream, rate), x, bias, residual)
    sums = [total.astype(result.dtype) for result in shard.results[3:]]
    if sums and sums[0].dtype != total.dtype:
        # The rounded sum is what gets normalised, and the barrier keeps XLA from skipping the
        # rounding. Gradients go round it, and so stay in float32.
        sums = lax.optimization_barrier(sums)
        total = lax.stop_gradient(sums[0].astype(total.dtype)) + (total - lax.stop_gradient(total))
    normed, *statistics = rows.normalize(_averager(shard), total, scale, shift, centred, epsilon)
    return [normed.astype(x.dtype), *statistics, *sums]


def backward(
    shard: Shard,
    *,
    stream: Stream | None,
    rate: jax.Array | None,
    scale: jax.Array | None,
    centred: bool,
    **arrays: Any,
) -> list[jax.Array]:
    drop, scale = _dropper(shard, stream, rate), _own_columns(shard, scale)
    dxs, parts = rows.gradients(_averager(shard), drop, centred, scale=scale, **arrays)
    rounded = [dx.astype(like.dtype) for dx, like in zip(dxs, shard.results[:-3], strict=False)]
    return [*rounded, *(part.sum(range(part.ndim - 1)) for part in parts)]


def for_split_rows(definition: Implementation) -> Callable[[Implementation], Implementation]:
    """A kernel cannot wait for other devices in mid-row, so there it gives way to `definition`."""

    def decorate(kernel: Implementation) -> Implementation:
        @functools.wraps(kernel)
        def choose(shard: Shard, **arguments: Any) -> Sequence[jax.Array]:
            if shard.counts[-1] == 1:
                return kernel(shard, **arguments)
            shard.fall_back("its rows are sharded. Keep the last dimension whole on each device.")
            return definition(shard, **arguments)

        return choose

    return decorate


def _dropper(shard: Shard, stream: Stream | None, rate: jax.Array | None) -> rows.Map:
    if stream is None or rate is None:
        return lambda x: x
    rule = Rule.of(rate)
    return lambda x: rule.apply(rule.mask(stream, Positions.of(shard, x.shape)), x)


def _averager(shard: Shard) -> rows.Map:
    if axes := shard.axes.get(len(shard.counts) - 1):
        return lambda x: lax.pmean(rows.row_mean(x), axes)
    return rows.row_mean


def _own_columns(shard: Shard, vector: jax.Array | None) -> jax.Array | None:
    if vector is None or shard.counts[-1] == 1:
        return vector
    width = shard.results[0].shape[-1]
    return lax.dynamic_slice_in_dim(vector, shard.origin(-1, width), width)
