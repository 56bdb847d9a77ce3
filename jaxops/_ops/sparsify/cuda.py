"""Calls the handlers in `cuda/sparsify/`, and sizes their scratch memory."""

import jax
import jax.numpy as jnp

from jaxops._core import checks, extension
from jaxops._core.plan import Shard

# As in select.cu, which checks the buffers against them.
_SAMPLES = 8192
_BINS = 2048
_SEGMENTS_PER_BLOCK = 8

_SEGMENTS = 4096  # Each is one warp's, and about so many warps fill a large GPU.
_SHORTEST = 512  # what a warp loads at once


def top_k(shard: Shard, *, x: jax.Array) -> list[jax.Array]:
    # Longer segments make the radix passes cheaper, but leave a dense stretch to fewer warps.
    bins = _BINS if x.size > _SAMPLES else 0
    return _select("sparsify_top_k", shard, x, bins=bins, longest=8192)


def threshold(shard: Shard, *, x: jax.Array, bound: jax.Array) -> list[jax.Array]:
    return _select("sparsify_threshold", shard, x, bins=0, longest=4096, bound=bound)


def zero_below(shard: Shard, *, x: jax.Array, bound: jax.Array) -> list[jax.Array]:
    checks.kernel_floats(x)
    operands = dict(x=x, bound=bound)
    return [extension.call("sparsify_zero_below", dict(y=shard.results[0]), operands)["y"]]


def scatter(shard: Shard, *, values: jax.Array, indices: jax.Array) -> list[jax.Array]:
    checks.kernel_floats(values)
    operands = dict(values=values, indices=indices)
    return [extension.call("sparsify_scatter", dict(dense=shard.results[0]), operands)["dense"]]


def _select(
    name: str, shard: Shard, x: jax.Array, *, bins: int, longest: int, **operands: jax.Array
) -> list[jax.Array]:
    checks.kernel_floats(x)
    segment_size = min(_SHORTEST * -(-x.size // (_SHORTEST * _SEGMENTS)), longest)
    segments = -(-x.size // segment_size)
    # A shortlist has room for twice a segment's even share of the result. A segment with more
    # entries than that is only slower.
    share = min(max(2 * shard.results[0].size / x.size, 1 / 16), 1 / 4)
    room = int(share * segment_size)
    words = dict(
        search=5,
        histogram=bins,
        block_counts=2 * -(-segments // _SEGMENTS_PER_BLOCK),
        records=4 * segments,
        shortlists=segments * room * x.dtype.itemsize // 2,  # a value and as wide a position
    )
    results = dict(zip(("values", "indices", "count"), shard.results, strict=True))
    scratch = {key: jax.ShapeDtypeStruct((size,), jnp.uint32) for key, size in words.items()}
    found = extension.call(
        name, results | scratch, dict(operands, x=x), segment_size=segment_size, room=room
    )
    return [found[key] for key in results]
