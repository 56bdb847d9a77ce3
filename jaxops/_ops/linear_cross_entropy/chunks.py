"""The loop over chunks of rows."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.plan import Shard, is_symbolic
from jaxops._ops.linear_cross_entropy.projection import Arrays

_CHUNK_BYTES = 2**30
_MAX_CHUNK = 8192
_SUMMED = "kernel", "table", "bias", "every_column"


def default_size(
    shard: Shard, x: jax.Array, classes: int, wanted: tuple[str, ...], *logit_bytes: float
) -> int:
    """A power of two, so that memory stays the same however many rows there are.

    It takes what each head holds for a logit, and allows each the same memory.

    XLA unrolls the loop over two chunks, and then holds a gradient of the kernel for each. So two
    become one where their logits need no more memory than that.
    """
    if is_symbolic([shard.items, classes]):
        return _MAX_CHUNK
    fitting = max(int(_CHUNK_BYTES // max(shard.items * classes * max(logit_bytes), 1)), 1)
    size = min(1 << fitting.bit_length() - 1, _MAX_CHUNK)
    if "kernel" not in wanted or is_symbolic(x.shape):
        return size
    spare = min(size, int(4 * x.shape[-1] // sum(logit_bytes)))
    return size + spare if math.prod(x.shape[:-1]) <= size + spare else size


def over_chunks(
    step: Callable[..., Arrays], size: int, operands: Mapping[str, jax.Array | None]
) -> Arrays:
    """Calls `step(**operands)` on matrices of `size` rows at a time.

    The parameters' gradients are summed over the chunks, and other results are joined. In place of
    its part of such a sum, a step may return a function that adds the part to an array or to None.
    """
    count = math.prod(next(x for x in operands.values() if x is not None).shape[:-1])
    rows = jax.tree.map(lambda x: x.reshape(count, x.shape[-1]), dict(operands))

    def chunk(start: jax.Array | int, length: int) -> Arrays:
        return step(**jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, length), rows))

    def join(so_far: Arrays, start: jax.Array) -> tuple[Arrays, None]:
        return {
            name: _added(so_far[name], x)
            if name in _SUMMED
            else lax.dynamic_update_slice_in_dim(so_far[name], x, start, 0)
            for name, x in chunk(start, size).items()
        }, None

    if is_symbolic((count,)) or count <= size:
        return {name: _added(None, x) for name, x in step(**rows).items()}
    # The first chunk takes the odd rows, and starts the sums, which then need no zeroing.
    first = (count - 1) % size + 1
    found = {
        name: _added(None, x) if name in _SUMMED else jnp.pad(x, ((0, count - first), (0, 0)))
        for name, x in chunk(0, first).items()
    }
    # XLA unrolls a loop of one step, and might then hold the logits of both chunks.
    found, starts = lax.optimization_barrier((found, jnp.arange(first, count, size)))
    return lax.scan(join, found, starts)[0]


def _added(total: jax.Array | None, part: Any) -> jax.Array:
    return part(total) if callable(part) else part if total is None else total + part
