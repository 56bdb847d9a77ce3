"""Calls the handlers in `cuda/dropout.cu`."""

import jax
import jax.numpy as jnp

from jaxops._core import checks, extension
from jaxops._core.elementwise.cuda import finish_sums, partial_sums, row_vector, same_or_float32
from jaxops._core.plan import Shard
from jaxops._core.positions import Positions
from jaxops._core.stream import Stream


def forward(
    shard: Shard,
    *,
    stream: Stream,
    rate: jax.Array,
    x: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    broadcast_dims: tuple[int, ...],
) -> list[jax.Array]:
    checks.kernel_floats(x)
    address, layout = Positions.of(shard, x.shape, broadcast_dims).for_cuda(stream)
    sides = row_vector(bias, x.dtype), same_or_float32(residual, x.dtype)
    return extension.call("dropout", shard.results, *address, rate, x, *sides, **layout)


def backward(shard: Shard, *, stream: Stream, rate: jax.Array, dy: jax.Array) -> list[jax.Array]:
    checks.kernel_floats(dy)
    address, layout = Positions.of(shard, dy.shape).for_cuda(stream)
    results = shard.results[0], partial_sums(dy.shape)
    dx, sums = extension.call("dropout_backward", results, *address, rate, dy, **layout)
    return [dx, finish_sums(sums, dy.shape[-1])]


def mask(shard: Shard, *, stream: Stream, rate: jax.Array) -> list[jax.Array]:
    address, layout = Positions.of(shard, shard.results[0].shape).for_cuda(stream)
    return extension.call("dropout_mask", shard.results, *address, rate, **layout)


def apply(shard: Shard, *, x: jax.Array, mask: jax.Array, rate: jax.Array) -> list[jax.Array]:
    checks.kernel_floats(x)
    mask = jnp.broadcast_to(mask, x.shape)
    return extension.call("apply_dropout_mask", shard.results, rate, x, mask)
