"""The norms as tile functions for the row-wise Pallas launcher."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.dropout import Rule
from jaxops._core.plan import Shard
from jaxops._core.positions import Positions
from jaxops._core.rowwise.tiles import Tile, map_rows
from jaxops._core.stream import Stream
from jaxops._ops.norm import rows, xla


@xla.for_split_rows(xla.forward)
def forward(
    shard: Shard,
    *,
    stream: Stream | None,
    rate: jax.Array | None,
    centred: bool,
    epsilon: float,
    **arrays: jax.Array | None,
) -> list[jax.Array]:
    def tile(drop: rows.Map, x: Any, bias: Any, residual: Any, scale: Any, shift: Any) -> Any:
        total = rows.add(drop, x, bias, residual)
        sums = [total.astype(result.dtype) for result in shard.results[3:]]
        total = sums[0].astype(total.dtype) if sums else total
        return [*rows.normalize(rows.row_mean, total, scale, shift, centred, epsilon), *sums]

    operands = (arrays[name] for name in ("x", "bias", "residual", "scale", "shift"))
    return _launch(shard, stream, rate, tile, *operands)


@xla.for_split_rows(xla.backward)
def backward(
    shard: Shard,
    *,
    stream: Stream | None,
    rate: jax.Array | None,
    centred: bool,
    **arrays: jax.Array | None,
) -> list[jax.Array]:
    def tile(drop: rows.Map, *tiles: Any) -> Any:
        dxs, parts = rows.gradients(rows.row_mean, drop, centred, *tiles)
        return [*dxs[: len(shard.results) - len(parts)], *parts]

    names = "total", "mean", "inverse_deviation", "scale", "dnormed", "dtotal"
    return _launch(shard, stream, rate, tile, *(arrays[name] for name in names), column_sums=3)


def _launch(
    shard: Shard,
    stream: Stream | None,
    rate: jax.Array | None,
    function: Callable[..., Any],
    *operands: jax.Array | None,
    column_sums: int = 0,
) -> list[jax.Array]:
    """Runs `function(drop, *tiles)` on tiles of whole rows."""
    positions = Positions.of(shard, shard.results[0].shape).merged(keep_last=True)

    def drop(tile: Tile, scalars: Any, x: jax.Array) -> jax.Array:
        if scalars is None:
            return x
        stream, rule, base = scalars
        row, column = tile.row.astype(jnp.uint32), tile.column.astype(jnp.uint32)
        position = dataclasses.replace(positions, base=base).at_row(row, column)
        return rule.apply(rule.keeps(stream, position), x)

    return map_rows(
        shard,
        lambda tile, scalars, *tiles: function(functools.partial(drop, tile, scalars), *tiles),
        shard.results,
        *operands,
        scalars=None if rate is None else (stream, Rule.of(rate), positions.base),
        whole_rows=True,
        column_sums=column_sums,
    )
