"""The public attention function: its dimensions and gradients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.backend import Backend
from jaxops._core.kernel import Implementation, Kernel
from jaxops._core.op import Op
from jaxops._core.partition import reshard_like
from jaxops._core.plan import Dims, Options, Result, Shard, Split
from jaxops._core.stream import make_stream
from jaxops._ops.attention import arguments, cuda, pallas, xla


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike | None = None,
    value: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int | None, int | None] | None = None,
    return_residual: bool = False,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    dropout_rate: ArrayLike = 0.0,
    dropout_key: jax.Array | None = None,
    broadcast_dropout: bool = False,
    precision: lax.PrecisionLike = None,
    reproducible: bool = False,
    offset: ArrayLike = 0,
    shard_spec: PartitionSpec | None = None,
    backend: Backend | None = None,
) -> Any:
    """`dropout(softmax(scale * query @ key.T + bias)) @ value`, in memory linear in length.

    The arguments up to `return_residual` are those of `jax.nn.dot_product_attention`. A query that
    can see no key gives zeros.

    Args:
      query: (batch, queries, heads, head size). All three inputs may leave out the batch. Without
        `key` and `value` it holds all three, as (batch, length, 3, heads, head size), and their
        gradients are written straight into one array.
      key: (batch, keys, key heads, head size). `heads` is a multiple of `key heads`.
      value: like `key`.
      bias: added to the scores. It broadcasts to (batch, heads, queries, keys).
      mask: bool, True where a key is visible. It broadcasts like `bias`.
      scale: of the scores. None is `1 / sqrt(head size)`.
      is_causal: whether query `q` sees only the keys up to `q`.
      query_seq_lengths: (batch,). Queries past them give zeros.
      key_value_seq_lengths: (batch,). Keys past them are hidden.
      local_window_size: `(left, right)`, or one size for both. Query `q` sees the keys from
        `q - left` to `q + right`. None leaves a side open.
      return_residual: whether to return the scores' logsumexp as well: (batch, queries, heads),
        in the dtype of `query`, with no gradient.
      segment_ids: (batch, length) integers, or a tuple of the queries' and the keys'. A query
        sees only keys with its own id.
      dropout_rate: a scalar in [0, 1]. A traced rate is clamped, and gets no gradient.
      dropout_key: a JAX random key. It may be None if the rate is a static 0.
      broadcast_dropout: whether all batch entries and heads share one mask.
      precision: of the matrix products on float32 inputs, as in `jnp.einsum`.
      reproducible: whether the CUDA backward pass must give the same bits on every run.
      offset: selects one of 2**64 independent masks for the key, such as one for each layer.
      shard_spec: inside `shard_map` or `pmap`, the axes that split the batch and the heads of
        `query`. With it the shards together get the mask of the whole batch.
      backend: "cuda", "pallas" or "xla". None takes the fastest that can run.
    """
    packed = None
    if key is None and value is None:
        packed = checks.floating("query", query)
        query, key, value = arguments.unpacked(packed)
    q, k, v = arguments.inputs(query, key, value)
    rank = checks.floating("query", query).ndim
    options = arguments.options(backend, shard_spec, rank)
    batch, queries, heads, _ = q.shape
    keys = k.shape[1]

    rate = checks.rate(dropout_rate, "dropout_rate", like=q.dtype)
    if rate is not None and dropout_key is None:
        raise ValueError(
            f"a dropout_rate that is traced or above 0 needs a dropout_key, got {dropout_rate} "
            "and no key. Pass dropout_key=jax.random.key(seed)."
        )
    scaled, static_scale = arguments.scale(scale, q)
    if packed is not None:
        # Where the query is changed before the kernel, its gradient takes the same way back.
        direct = scaled is q and static_scale > 0
        packed = (packed if rank == 4 else packed[None]) if direct else None
    query_segments, key_segments = arguments.segments(segment_ids, batch, queries, keys)
    per_entry = (batch,), "one length for each batch entry"
    operands = dict(
        packed=packed,
        query=scaled,
        key=k,
        value=v,
        bias=arguments.bias(bias, (batch, heads, queries, keys)),
        mask=arguments.mask(mask, (batch, heads, queries, keys)),
        query_lengths=arguments.integers("query_seq_lengths", query_seq_lengths, *per_entry),
        key_lengths=arguments.integers("key_value_seq_lengths", key_value_seq_lengths, *per_entry),
        query_segments=query_segments,
        key_segments=key_segments,
        stream=None if rate is None else make_stream(dropout_key, offset, "dropout_key"),
        rate=rate,
    )
    out, lse = _attention(
        options,
        operands,
        scale=static_scale,
        window=arguments.window(local_window_size, is_causal, queries, keys),
        broadcast_dropout=bool(broadcast_dropout),
        precision=arguments.precision(precision),
        kernels=arguments.kernels(),
        reproducible=bool(reproducible),
    )
    sharding = jax.typeof(q).sharding
    if any(tuple(sharding.spec)[1::2]):  # The kernel has gathered these dimensions.
        out = reshard_like(out, sharding)
    out = out if rank == 4 else out[0]
    if not return_residual:
        return out
    residual = lax.stop_gradient(lse).swapaxes(1, 2).astype(out.dtype)
    return out, residual if rank == 4 else residual[0]


# The work splits along the batch and the heads, which are dimensions 0 and 2 of the query.
_DIMS: dict[str, Dims] = {
    **dict.fromkeys(["query", "key", "value", "out", "dout"], (0, None, 2, None)),
    **dict.fromkeys(["bias", "mask"], (0, 2, None, None)),
    **dict.fromkeys(["query_lengths", "key_lengths"], (0,)),
    **dict.fromkeys(["query_segments", "key_segments"], (0, None)),
    "lse": (0, 2, None),
    "packed": (0, None, None, 2, None),
}
_PARAMS = "scale", "window", "broadcast_dropout", "precision", "kernels"


def _one_precision(function: Implementation) -> Implementation:
    """Tensor cores multiply 16-bit inputs in only one way."""
    return lambda shard, precision, **rest: function(shard, **rest)


def _stacking(backward: Implementation) -> Implementation:
    """Makes the packed gradient from three separate ones."""

    def run(shard: Shard, *, packed: bool, **rest: Any) -> Sequence[jax.Array]:
        if not packed:
            return backward(shard, **rest)
        part = jax.ShapeDtypeStruct(rest["query"].shape, rest["query"].dtype)
        found = backward(replace(shard, results=(*[part] * 3, *shard.results[1:])), **rest)
        return [jnp.stack(found[:3], axis=2), *found[3:]]

    return run


_FORWARD = Kernel(
    "attention", xla=xla.forward, pallas=pallas.forward, cuda=_one_precision(cuda.forward)
)
_BACKWARD = Kernel(
    "attention_backward",
    xla=_stacking(xla.backward),
    pallas=_stacking(pallas.backward),
    cuda=_one_precision(cuda.backward),
)


def _split(operands: dict[str, Any]) -> dict[str, Any]:
    return {name: Split(x, _DIMS[name]) if name in _DIMS else x for name, x in operands.items()}


def _forward(
    options: Options, *, reproducible: bool, packed: jax.Array | None, **given: Any
) -> tuple[tuple[jax.Array, jax.Array], Any]:
    """`packed` is an operand only so that it can take the gradient in place of its three parts."""
    params = {name: given.pop(name) for name in _PARAMS}
    query = given["query"]
    batch, queries, heads, _ = query.shape
    results = [
        Result(query.shape, query.dtype, _DIMS["out"]),
        Result((batch, heads, queries), checks.compute_dtype(query.dtype), _DIMS["lse"]),
    ]
    out, lse = _FORWARD(options, _split(given), results, **params)
    return (out, lse), given | dict(out=out, lse=lse)


def _backward(
    options: Options, saved: dict[str, Any], cotangents: Any, wanted: frozenset[str], **params: Any
) -> dict[str, jax.Array | None]:
    query, packed = saved["query"], "packed" in wanted
    types = {name: (saved[name].shape, query.dtype) for name in ("query", "key", "value")}
    if packed:
        types = dict(packed=((*query.shape[:2], 3, *query.shape[2:]), query.dtype))
    if "bias" in wanted:
        types["bias"] = saved["bias"].shape, saved["lse"].dtype
    results = [Result(*type_, _DIMS[name]) for name, type_ in types.items()]
    operands = _split(saved | dict(dout=cotangents[0]))
    return dict(
        zip(types, _BACKWARD(options, operands, results, packed=packed, **params), strict=True)
    )


_attention = Op(_forward, _backward)
