"""The Pallas launcher for elementwise ops. It views a shard as a matrix and walks it in tiles."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import pallas
from jaxops._core.backend import UnsupportedError
from jaxops._core.elementwise import blocked, mosaic
from jaxops._core.elementwise.job import Job
from jaxops._core.plan import Shard
from jaxops._core.positions import Positions
from jaxops._core.wide import U32, Wide

_FLAT_WIDTH = 2048


def map_tiles(
    shard: Shard,
    function: Callable[..., Sequence[jax.Array]],
    positions: Positions,
    scalars: Any,
    *operands: jax.Array | None,
    sum_columns: bool = False,
) -> list[jax.Array]:
    """Fills `shard.results` with `function(position, scalars, *tiles)`, which is plain jnp.

    `scalars` is a pytree of scalars and short vectors, all of 32 bits. Operands broadcast to
    `positions.shape`; None stays None, and a bool arrives as int8. With `sum_columns`, the last
    value that `function` returns is summed over all dimensions but the last.
    """
    pallas.check_dtypes(shard, *operands, *jax.tree.leaves(scalars))
    shape, size = positions.shape, math.prod(positions.shape)
    present, operand_tree = jax.tree.flatten(operands)
    is_vector = [x.size == x.shape[-1] == shape[-1] < size if x.ndim else False for x in present]
    by_column = sum_columns or any(is_vector)
    positions = positions.merged(keep_last=by_column)
    if len(positions.shape) == 1 and not by_column:
        (stride,) = positions.strides
        positions = dataclasses.replace(
            positions,
            shape=(-(-size // _FLAT_WIDTH), _FLAT_WIDTH),
            strides=(_FLAT_WIDTH * stride, stride),
        )
    rows, columns = math.prod(positions.shape[:-1]), positions.shape[-1]
    if max(rows, columns) >= 2**31:
        raise UnsupportedError(f"rows and columns must number under 2**31, got {rows} x {columns}.")

    def as_matrix(x: jax.Array, vector: bool) -> jax.Array:
        x = x.astype(_stored(x.dtype))
        if vector:
            return x.reshape(1, columns)
        flat = jnp.broadcast_to(x, shape).ravel()
        return jnp.pad(flat, (0, rows * columns - size)).reshape(rows, columns)

    leaves, scalar_tree = jax.tree.flatten((scalars, positions.base))
    dtypes = [_stored(result.dtype) for result in shard.results]

    def tile(scalar_refs: Sequence[Any], row: Any, column: Any, *tiles: Any) -> list[jax.Array]:
        values = [
            tuple(ref[i] for i in range(leaf.size)) if leaf.ndim else ref[0]
            for ref, leaf in zip(scalar_refs, leaves, strict=True)
        ]
        scalars, base = jax.tree.unflatten(scalar_tree, values)
        if positions.alignment % 8 == 0:
            # Changes nothing, but shows the compiler that eight neighbours share a Philox block.
            base = Wide(base.low & ~U32(7), base.high)
        position = dataclasses.replace(positions, base=base).at_row(row, column)
        results = function(position, scalars, *jax.tree.unflatten(operand_tree, tiles))
        return [
            (jnp.where(x, 1, 0) if x.dtype == bool else x).astype(dtype)
            for x, dtype in zip(results, dtypes, strict=True)
        ]

    job = Job(
        tile,
        rows,
        columns,
        scalars=[leaf.reshape(-1) for leaf in leaves],
        matrices=list(map(as_matrix, present, is_vector)),
        dtypes=dtypes[:-1] if sum_columns else dtypes,
        sum_columns=sum_columns,
    )
    results = mosaic.launch(job) if shard.platform == "cuda" else blocked.launch(shard, job)
    return [
        x.ravel()[: result.size].reshape(result.shape).astype(result.dtype)
        for x, result in zip(results, shard.results, strict=True)
    ]


def _stored(dtype: Any) -> Any:
    return jnp.int8 if dtype == np.bool_ else dtype
