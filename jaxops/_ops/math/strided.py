"""Dense copies of strided views, and arrays of one value, on each backend."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import checks, extension
from jaxops._core.backend import UnsupportedError
from jaxops._core.elementwise.tiles import map_tiles
from jaxops._core.kernel import Kernel
from jaxops._core.plan import Shard
from jaxops._core.positions import Positions
from jaxops._core.wide import U32, Wide

_MAX_CUDA_RANK = 8


def _sources(shard: Shard, strides: tuple[int, ...]) -> Positions:
    """Where in the flat input each element of the result lies."""
    return Positions(shard.results[0].shape, strides, Wide(jnp.zeros((), U32)), alignment=0)


def _xla(shard: Shard, *, x: jax.Array, strides: tuple[int, ...]) -> list[jax.Array]:
    (result,) = shard.results
    if result.size == 0:
        return [jnp.zeros(result.shape, result.dtype)]
    moving = [d for d, stride in enumerate(strides) if stride and result.shape[d] > 1]
    # Peels off a dimension at a time, largest stride first. Unlike a gather, this has a gradient
    # that adds in a fixed order.
    order = sorted(moving, key=lambda d: -strides[d])
    view = x.ravel()
    for n, dim in enumerate(order):
        size, stride = result.shape[dim], strides[dim]
        reach = 1 + sum((result.shape[d] - 1) * strides[d] for d in order[n + 1 :])
        pieces = -(-reach // stride)  # more than one where windows overlap
        extra = (size + pieces - 1) * stride - view.shape[-1]
        view = lax.pad(view, jnp.zeros((), x.dtype), [(0, 0, 0)] * n + [(0, extra, 0)])
        view = view.reshape(*view.shape[:-1], size + pieces - 1, stride)
        view = _windows(view, size, pieces)[..., :reach]
    view = view[..., 0].transpose([order.index(d) for d in moving])
    return [lax.broadcast_in_dim(view, result.shape, moving)]


def _windows(rows: jax.Array, count: int, length: int) -> jax.Array:
    """Joins `length` consecutive rows, starting from each of the first `count`."""
    *outer, _, width = rows.shape
    if length == 1:
        return rows
    if count < length:
        starts = [rows[..., i : i + length, :] for i in range(count)]
        return jnp.stack(starts, -3).reshape(*outer, count, length * width)
    return jnp.concatenate([rows[..., i : i + count, :] for i in range(length)], -1)


def _pallas(shard: Shard, *, x: jax.Array, strides: tuple[int, ...]) -> list[jax.Array]:
    checks.kernel_floats(x)
    (result,), sources = shard.results, _sources(shard, strides)
    if not any(strides):
        value = x.ravel()[0].astype(jnp.int32 if x.dtype == jnp.int32 else jnp.float32)
        dense = Positions.of(shard, result.shape)
        return map_tiles(
            shard, lambda at, value: [jnp.full(at.divided(1)[1].shape, value)], dense, value
        )
    if x.size >= 2**31:
        raise UnsupportedError(f"x must have under 2**31 elements, got {x.size}.")

    def tile(position: Any, scalars: Any) -> Any:
        pair, lane = position.divided(1)
        return [pair.low * U32(2) + lane]

    # No Pallas lowering gathers from global memory, so the kernel's work ends at the addresses.
    types = (jax.ShapeDtypeStruct(result.shape, jnp.int32),)
    (indices,) = map_tiles(dataclasses.replace(shard, results=types), tile, sources, ())
    return [x.ravel()[indices]]


def _cuda(shard: Shard, *, x: jax.Array, strides: tuple[int, ...]) -> list[jax.Array]:
    checks.kernel_floats(x)
    view = _sources(shard, strides).merged()
    if len(view.shape) > _MAX_CUDA_RANK:
        raise UnsupportedError(
            f"a view may have {_MAX_CUDA_RANK} dimensions, got {len(view.shape)}."
        )
    found = extension.call(
        "as_strided", dict(y=shard.results[0]), dict(x=x), extents=view.shape, strides=view.strides
    )
    return [found["y"]]


KERNEL = Kernel("as_strided", xla=_xla, pallas=_pallas, cuda=_cuda)
