"""Calls the handlers in `cuda/attention/`."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import extension
from jaxops._core.backend import UnsupportedError
from jaxops._core.elementwise.cuda import same_or_float32
from jaxops._core.plan import Shard
from jaxops._ops.attention.problem import Attended, Problem

_MAX_LENGTH = 2**29
_QUERY_PADDING = 128
_BUSY_BLOCKS = 128  # about as many as a GPU runs at once
_MAX_SPLITS = 8


def forward(shard: Shard, problem: Problem) -> list[jax.Array]:
    operands, attributes, _ = _problem(shard, problem)
    results = dict(out=operands["query"], lse=shard.results[1])
    out, lse = extension.call("attention", results, operands, **attributes).values()
    seen = lse != -jnp.inf
    return [out[..., : problem.query.shape[-1]], jnp.where(seen, lse, 0), seen.astype(lse.dtype)]


def backward(
    shard: Shard,
    problem: Problem,
    attended: Attended,
    dout: jax.Array,
    dlse: jax.Array | None,
    gradients: tuple[str, ...],
) -> list[jax.Array]:
    if dlse is not None:
        raise UnsupportedError("the kernels take no gradient of the logsumexp.")
    out, lse = attended.out, attended.logsumexp()
    packed, reproducible = "packed" in gradients, problem.reproducible
    operands, attributes, sign = _problem(shard, problem)
    batch, queries, heads, size = operands["query"].shape
    _, keys, kv_heads, _ = operands["key"].shape

    # A reproducible pass lets no two blocks add to one address. So it keeps several copies of the
    # query gradient, enough to occupy the GPU, and leaves the bias gradient's sums to XLA.
    splits = min(-(-_BUSY_BLOCKS // (batch * kv_heads)), -(-keys // 128), _MAX_SPLITS)
    types = [operands[name] for name in ("query", "key", "value")]
    if packed:
        types = [jax.ShapeDtypeStruct((batch, queries, 3, heads, size), out.dtype), None, None]
    count = 1 if packed else 3
    dbias = shard.results[count] if len(shard.results) > count else None
    spread = _float32(batch, heads, queries, keys) if dbias is not None and reproducible else dbias
    rows = batch, heads, -(-queries // _QUERY_PADDING) * _QUERY_PADDING
    width = max(64, 2 ** math.ceil(math.log2(size)))
    scratch = _float32(2, *rows), _float32(splits if reproducible else 1, *rows, width)

    names = "dquery", "dkey", "dvalue", "dbias", "statistics", "dquery_sums"
    found = extension.call(
        "attention_backward",
        dict(zip(names, [*types, spread, *scratch], strict=True)),
        dict(operands, out=_pad_head(out), lse=lse, dout=_pad_head(dout)),
        reproducible=reproducible,
        **attributes,
    )
    results = [found[name][..., : out.shape[-1]] for name in names[:count]]
    if sign != 1:  # and so not packed
        results[0] *= sign
    if dbias is not None:
        summed = tuple(dim for dim, n in enumerate(dbias.shape) if n == 1)
        results.append(found["dbias"].sum(summed, keepdims=True))
    return results


def _problem(shard: Shard, problem: Problem) -> tuple[dict[str, Any], dict[str, Any], int]:
    """What `read_problem` takes, and the sign of the scale, which goes into the query."""
    query, key, value, stream = problem.query, problem.key, problem.value, problem.stream
    scale, kernels = problem.scale, problem.kernels
    for name in ("sinks", "query_offset", "key_offset", "traced_window", "soft_cap"):
        if getattr(problem, name) is not None:
            raise UnsupportedError(f"the kernels take no {name}.")
    if value.shape != key.shape:
        raise UnsupportedError("keys and values must have one head size.")
    batch, _, heads, size = query.shape
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        raise UnsupportedError(f"the kernels take bfloat16 and float16, got {query.dtype}.")
    if size > 256:
        raise UnsupportedError(f"the head size must be at most 256, got {size}.")
    if (longest := max(*query.shape, *key.shape)) > _MAX_LENGTH:
        raise UnsupportedError(f"no dimension may exceed 2**29, got {longest}.")

    # The kernels take the maximum of the scores before scaling them.
    sign = (scale > 0) - (scale < 0)
    seed = place = None
    if stream is not None:
        origin = jnp.array([shard.origin(0, batch), shard.origin(2, heads)], jnp.uint32)
        seed, place = stream.seed, jnp.concatenate([stream.offset, origin])
    operands = dict(
        query=_pad_head(query if sign == 1 else query * sign),
        key=_pad_head(key),
        value=_pad_head(value),
        bias=same_or_float32(problem.bias, query.dtype),
        mask=problem.mask,
        query_lengths=problem.query_lengths,
        key_lengths=problem.key_lengths,
        query_segments=problem.query_segments,
        key_segments=problem.key_segments,
        seed=seed,
        place=place,
        rate=problem.rate,
    )
    left, right = (_MAX_LENGTH if reach is None else reach for reach in problem.window)
    attributes = dict(
        scale=float(abs(scale) or 1),
        left=left,
        right=right,
        broadcast_dropout=problem.broadcast_dropout,
        kernels=int(kernels.removeprefix("sm")) if kernels else 0,
    )
    return operands, attributes, sign


def _pad_head(x: jax.Array) -> jax.Array:
    """Rows are loaded 16 bytes at a time. The kernels pad the rest of the way themselves."""
    return jnp.pad(x, [(0, 0)] * 3 + [(0, -x.shape[-1] % 8)]) if x.shape[-1] % 8 else x


def _float32(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
