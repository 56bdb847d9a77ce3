"""Attention in plain jnp, one tile of scores at a time: the definition that the kernels follow."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._core import checks
from jaxops._core.dropout import Rule
from jaxops._core.plan import Shard
from jaxops._core.stream import Stream
from jaxops._ops.attention import tiling
from jaxops._ops.attention.tiling import Limits, Softmax, Window
from jaxops._ops.attention_dropout import mask as dropout_mask

_TILE = 256


class _Scores:
    """The score matrix in tiles of shape (batch, heads, rows, columns), by their first `q`, `k`."""

    def __init__(
        self,
        shard: Shard,
        *,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        bias: jax.Array | None,
        mask: jax.Array | None,
        query_lengths: jax.Array | None,
        key_lengths: jax.Array | None,
        query_segments: jax.Array | None,
        key_segments: jax.Array | None,
        stream: Stream | None,
        rate: jax.Array | None,
        scale: float,
        window: Window,
        broadcast_dropout: bool,
        precision: Any,
        kernels: str | None,
    ) -> None:
        batch, queries, heads, _ = query.shape
        self.dtype = checks.compute_dtype(query.dtype)
        self.rows = tiling.tile_size(queries, _TILE, 1)
        self.columns = tiling.tile_size(key.shape[1], _TILE, dropout_mask.WORD)
        self.row_starts = np.arange(0, queries, self.rows, dtype=np.int32)
        self.column_starts = np.arange(0, key.shape[1], self.columns, dtype=np.int32)
        self.query = self.by_head(query, self.rows)
        self.key, self.value = self.by_head(key, self.columns), self.by_head(value, self.columns)
        self.scale, self.key_heads = scale, key.shape[2]
        self.einsum = functools.partial(jnp.einsum, precision=precision)

        padded = functools.partial(tiling.pad_scores, queries=self.rows, keys=self.columns)
        self.bias = None if bias is None else padded(bias.astype(self.dtype))
        self.mask = None if mask is None else padded(mask)
        self.segments = None
        if query_segments is not None and key_segments is not None:
            self.segments = (
                padded(query_segments[:, None, :, None]),
                padded(key_segments[:, None, None, :]),
            )
        self.static_limits = Limits(window, queries, key.shape[1])
        lengths = tiling.lengths(query_lengths, query), tiling.lengths(key_lengths, key)
        self.limits = Limits(window, *(n[:, None, None, None] for n in lengths))
        self.ragged = query_lengths is not None or key_lengths is not None

        self.stream, self.rule = stream, None if rate is None else Rule.of(rate)
        self.mask_heads = (1, 1) if broadcast_dropout else (batch, heads)
        origin = shard.origin(0, batch), shard.origin(2, heads)
        self.mask_origin = (0, 0) if broadcast_dropout else origin

    def by_head(self, x: jax.Array, tile: int) -> jax.Array:
        """(batch, length, heads, size) as (batch, heads, padded length, size)."""
        return tiling.pad(x.astype(self.dtype).swapaxes(1, 2), {2: tile})

    def grouped(self, x: jax.Array) -> jax.Array:
        """Splits the query heads by the key head that they share."""
        return x.reshape(len(x), self.key_heads, -1, *x.shape[2:])

    def product(self, formula: str, x: jax.Array, y: jax.Array) -> jax.Array:
        """Multiplies matrices of the query heads by those of their key heads."""
        left, right, result = formula.replace("->", ",").split(",")
        z = self.einsum(f"bng{left},bn{right}->bng{result}", self.grouped(x), y)
        return z.reshape(*x.shape[:2], *z.shape[3:])

    def place(self, x: jax.Array, q: Any, k: Any) -> tuple[list[Any], list[int]]:
        """Where a tile lies in an array that broadcasts to the scores, and its shape."""
        starts = [np.int32(0) if x.shape[2 + i] == 1 else at for i, at in enumerate((q, k))]
        sizes = min(x.shape[2], self.rows), min(x.shape[3], self.columns)
        return [np.int32(0), np.int32(0), *starts], [*x.shape[:2], *sizes]

    def reach(self, limits: Limits, q: Any, k: Any) -> Any:
        return limits.reach((q, q + self.rows - 1), (k, k + self.columns - 1))

    def needed(self, q: Any, k: Any) -> jax.Array:
        """Whether any score of the tile may be visible."""
        return self.reach(self.limits if self.ragged else self.static_limits, q, k).any()

    def tile(self, query: jax.Array, key: jax.Array, q: Any, k: Any) -> jax.Array:
        """The scores of a tile's queries and keys, with -inf where they are masked."""

        def part(x: jax.Array) -> jax.Array:
            return lax.dynamic_slice(x, *self.place(x, q, k))

        scores = self.product("qh,kh->qk", query, key) * self.scale
        if self.bias is not None:
            scores += part(self.bias)
        visible = self.limits.visible(
            q + lax.broadcasted_iota(jnp.int32, (1, 1, self.rows, 1), 2),
            k + lax.broadcasted_iota(jnp.int32, (1, 1, 1, self.columns), 3),
        )
        if self.mask is not None:
            visible &= part(self.mask)
        if self.segments is not None:
            visible &= part(self.segments[0]) == part(self.segments[1])
        return jnp.where(visible, scores, -jnp.inf)

    def drop(self, q: Any, k: Any, *tiles: jax.Array) -> list[jax.Array]:
        if self.stream is None or self.rule is None:
            return list(tiles)
        shape, start = (*self.mask_heads, self.rows, self.columns), (*self.mask_origin, q, k)
        keep = dropout_mask.dense(self.stream, self.rule.threshold, shape, start, aligned=True)
        return [self.rule.apply(keep, tile) for tile in tiles]


def forward(shard: Shard, **operands: Any) -> list[jax.Array]:
    out_type, lse_type = shard.results
    if operands["query"].size == 0 or operands["key"].size == 0:
        like = operands["query"]
        return [jnp.zeros_like(like), jnp.full_like(like, -jnp.inf, lse_type.dtype, lse_type.shape)]
    scores = _Scores(shard, **operands)
    keys, values = _stacked(scores.key, scores.columns), _stacked(scores.value, scores.columns)

    # The checkpoints keep memory linear in length when JAX differentiates this function.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def attend(row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        q, query = row

        def add(state: Softmax, k: jax.Array, key: jax.Array, value: jax.Array) -> Softmax:
            state, weights = state.rescaled(scores.tile(query, key, q, k))
            (weights,) = scores.drop(q, k, weights)
            weighted = state.weighted + scores.product("qk,kh->qh", weights, value)
            return state._replace(weighted=weighted)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def step(state: Softmax, column: Any) -> tuple[Softmax, None]:
            needed = scores.needed(q, column[0])
            return lax.cond(needed, add, lambda state, *_: state, state, *column), None

        zeros = jnp.zeros_like(query)
        empty = Softmax(zeros[..., :1] - jnp.inf, zeros[..., :1], zeros)
        return lax.scan(step, empty, (scores.column_starts, keys, values))[0].finish()

    tiles = lax.map(attend, (scores.row_starts, _stacked(scores.query, scores.rows)))
    out, lse = (
        jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], -1, x.shape[4])[:, :, : out_type.shape[1]]
        for x in tiles
    )
    return [out.swapaxes(1, 2).astype(out_type.dtype), lse[..., 0]]


def backward(
    shard: Shard,
    *,
    out: jax.Array,
    lse: jax.Array,
    dout: jax.Array,
    reproducible: bool,
    **operands: Any,
) -> list[jax.Array]:
    if operands["query"].size == 0 or operands["key"].size == 0:
        return [jnp.zeros_like(out, r.dtype, r.shape) for r in shard.results]
    scores = _Scores(shard, **operands)
    dout = scores.by_head(dout, scores.rows)
    delta = (dout * scores.by_head(out, scores.rows)).sum(-1, keepdims=True)
    by_query = scores.query, dout, delta, tiling.pad(lse[..., None], {2: scores.rows})
    inputs: Any = (scores.query, scores.key, scores.value, scores.bias)[: len(shard.results)]

    def gradients(q: jax.Array, k: jax.Array) -> list[jax.Array]:
        query, dout, delta, lse = (lax.dynamic_slice_in_dim(x, q, scores.rows, 2) for x in by_query)
        key, value = (lax.dynamic_slice_in_dim(x, k, scores.columns, 2) for x in inputs[1:3])
        probs = tiling.shifted_exp(scores.tile(query, key, q, k), lse)
        dropped, dprobs = scores.drop(q, k, probs, scores.product("qh,kh->qk", dout, value))
        dscores = probs * (dprobs - delta)
        over_queries = functools.partial(scores.einsum, "bngqk,bngqh->bnkh")
        return [
            scores.product("qk,kh->qh", dscores, key) * scores.scale,
            over_queries(scores.grouped(dscores), scores.grouped(query)) * scores.scale,
            over_queries(scores.grouped(dropped), scores.grouped(dout)),
            *(
                dscores.sum([d for d in range(4) if bias.shape[d] == 1], keepdims=True)
                for bias in inputs[3:]
            ),
        ]

    def step(totals: list[jax.Array], start: jax.Array) -> tuple[list[jax.Array], None]:
        q, k = start

        def skip(q: jax.Array, k: jax.Array) -> list[jax.Array]:
            return [jnp.zeros_like(out, x.dtype, x.shape) for x in jax.eval_shape(gradients, q, k)]

        if scores.ragged:
            parts = lax.cond(scores.needed(q, k), gradients, skip, q, k)
        else:
            parts = gradients(q, k)
        zero = np.int32(0)
        places = [[zero, zero, at, zero] for at in (q, k, k)]
        places += [scores.place(bias, q, k)[0] for bias in inputs[3:]]
        return list(map(_add_at, totals, parts, places)), None

    starts = np.stack(np.meshgrid(scores.row_starts, scores.column_starts), -1).reshape(-1, 2)
    starts = starts[scores.reach(scores.static_limits, *starts.T)]
    totals, _ = lax.scan(step, list(map(jnp.zeros_like, inputs)), starts)
    totals[:3] = [x.swapaxes(1, 2) for x in totals[:3]]
    return tiling.cropped(totals, shard.results)


def _stacked(x: jax.Array, tile: int) -> jax.Array:
    """(batch, heads, length, size) as (tiles, batch, heads, tile, size)."""
    return jnp.moveaxis(x.reshape(*x.shape[:2], -1, tile, x.shape[3]), 2, 0)


def _add_at(total: jax.Array, part: jax.Array, start: list[Any]) -> jax.Array:
    return lax.dynamic_update_slice(
        total, lax.dynamic_slice(total, start, part.shape) + part, start
    )
