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

_JOINED_WIDTH = 2048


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
    flat, positions = positions.merged(), positions.merged(keep_last=by_column)
    width, joined = shape[-1] if by_column else positions.shape[-1], 1
    # On a TPU, to reshape the rows is to copy them.
    if len(flat.shape) == 1 and not (by_column and shard.platform == "tpu"):
        (stride,), width = flat.strides, width if by_column else 1
        joined = _rows_to_join(size // width, width)
        positions = dataclasses.replace(
            flat,
            shape=(-(-size // (joined * width)), joined * width),
            strides=(joined * width * stride, stride),
        )
    rows, columns = math.prod(positions.shape[:-1]), positions.shape[-1]
    if max(rows, columns) >= 2**31:
        raise UnsupportedError(f"rows and columns must number under 2**31, got {rows} x {columns}.")

    def as_matrix(x: jax.Array, vector: bool) -> jax.Array:
        x = x.astype(_stored(x.dtype))
        if vector:
            return jnp.tile(x.reshape(1, width), (1, joined))
        flat = jnp.broadcast_to(x, shape).ravel()
        return jnp.pad(flat, (0, rows * columns - size)).reshape(rows, columns)

    leaves, scalar_tree = jax.tree.flatten((scalars, positions.base))
    dtypes = [_stored(result.dtype) for result in shard.results]

    def tile(scalar_refs: Sequence[Any], place: Sequence[Any], *tiles: Any) -> list[jax.Array]:
        values = [
            tuple(ref[i] for i in range(leaf.size)) if leaf.ndim else ref[0]
            for ref, leaf in zip(scalar_refs, leaves, strict=True)
        ]
        scalars, base = jax.tree.unflatten(scalar_tree, values)
        position = dataclasses.replace(positions, base=base).at_pack(*place)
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
    if sum_columns:
        results[-1] = results[-1].reshape(joined, width).sum(0)
    return [
        x.ravel()[: result.size].reshape(result.shape).astype(result.dtype)
        for x, result in zip(results, shard.results, strict=True)
    ]


def _rows_to_join(rows: int, width: int) -> int:
    """So many rows make a long row of whole packs, with none left over if that can be done."""
    fewest = 8 // math.gcd(width, 8)
    joined = math.gcd(rows, _JOINED_WIDTH // math.gcd(width, _JOINED_WIDTH))
    while joined > fewest and joined * width >= 16 * _JOINED_WIDTH:
        joined //= 2
    if joined >= fewest and joined * width >= _JOINED_WIDTH // 2:
        return joined
    return fewest * -(-_JOINED_WIDTH // (fewest * width))


def _stored(dtype: Any) -> Any:
    return jnp.int8 if dtype == np.bool_ else dtype
