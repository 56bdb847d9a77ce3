"""The Pallas launcher of row-wise ops."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops._core import pallas
from jaxops._core.backend import UnsupportedError
from jaxops._core.plan import Shard

_TILE_ELEMENTS = 2**17
_TILE_WIDTH = 2048
_MAX_TILE_HEIGHT = 256
_MAX_TPU_ROW = 32768  # eight whole rows of each operand must fit the vector memory


class Tile(NamedTuple):
    """The int32 coordinates of a tile's elements. Those past the array's edge hold anything."""

    row: jax.Array
    column: jax.Array
    inside: jax.Array


def map_rows(
    shard: Shard,
    function: Callable[..., Sequence[jax.Array]],
    results: Sequence[jax.ShapeDtypeStruct],
    *operands: jax.Array | None,
    scalars: Any = None,
    whole_rows: bool = False,
    column_sums: int = 0,
    merge: Callable[..., Sequence[jax.Array]] | None = None,
    aliases: Mapping[int, int] | None = None,
) -> list[jax.Array]:
    """Fills `results` with `function(tile, scalars, *tiles)`, which is plain jnp on matrices.

    The first operand has shape `(..., width)`. Other arrays have that shape, or `(..., 1)` for a
    value in each row, or `(width,)`. None stays None. `scalars` is a pytree of 32-bit scalars and
    short vectors.

    A tile holds part of each of its rows, or all with `whole_rows`. With `merge`, results have a
    value in each row, and `merge(so_far, new)` joins those of a row's tiles. With `whole_rows`,
    the last `column_sums` results are summed over the rows. `aliases` maps operands, counted
    without the None ones, to the results that overwrite them.
    """
    present, operand_tree = jax.tree.flatten(operands)
    leaves, scalar_tree = jax.tree.flatten(scalars)
    pallas.check_dtypes(shard, *present, *leaves)
    rows, columns = _as_matrix(present[0].shape)
    block = height, width = _tile_shape(shard, rows, columns, whole_rows)

    def kernel(*refs: Any) -> None:
        inputs, outputs = refs[len(leaves) : -len(results)], refs[-len(results) :]
        row = pl.program_id(0) * height + lax.broadcasted_iota(jnp.int32, block, 0)
        column = pl.program_id(1) * width + lax.broadcasted_iota(jnp.int32, block, 1)
        numbers = [
            tuple(ref[0, i] for i in range(leaf.size)) if leaf.ndim else ref[0, 0]
            for leaf, ref in zip(leaves, refs, strict=False)
        ]
        values = list(
            function(
                Tile(row, column, column < columns),
                jax.tree.unflatten(scalar_tree, numbers),
                *jax.tree.unflatten(operand_tree, [ref[...] for ref in inputs]),
            )
        )
        # A block of results stays in place for as long as consecutive steps of the grid use it.
        if merge:
            merged = merge([ref[...] for ref in outputs], values)
            first = pl.program_id(1) == 0
            values = [jnp.where(first, a, b) for a, b in zip(values, merged, strict=True)]
        for i in range(-column_sums, 0):
            so_far = jnp.where(pl.program_id(0) == 0, 0, outputs[i][...])
            values[i] = so_far + jnp.where(row < rows, values[i], 0).sum(0, keepdims=True)
        for ref, value in zip(outputs, values, strict=True):
            ref[...] = value.astype(ref.dtype)

    def spec(x: Any) -> pl.BlockSpec:
        down, across = x.shape[0] > 1, x.shape[1] > 1
        shape = height if down else 1, width if across else 1
        return pl.BlockSpec(shape, lambda i, j: (i * down, j * across))

    vectors = [leaf.reshape(1, -1) for leaf in leaves]
    matrices = [x.reshape(_as_matrix(x.shape)) for x in present]
    types = [jax.ShapeDtypeStruct(_as_matrix(result.shape), result.dtype) for result in results]
    in_memory = [
        pl.BlockSpec(x.shape, lambda i, j: (0, 0), memory_space=pltpu.SMEM) for x in vectors
    ]
    filled = pallas.call(
        shard,
        kernel,
        types,
        grid=(pl.cdiv(rows, height), pl.cdiv(columns, width)),
        in_specs=[*in_memory, *map(spec, matrices)],
        out_specs=list(map(spec, types)),
        input_output_aliases={len(leaves) + i: j for i, j in (aliases or {}).items()},
    )(*vectors, *matrices)
    return [x.reshape(result.shape) for x, result in zip(filled, results, strict=True)]


def _as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def _tile_shape(shard: Shard, rows: int, columns: int, whole_rows: bool) -> tuple[int, int]:
    if shard.platform == "cuda":
        raise UnsupportedError("the row-wise Pallas kernels run on TPUs and CPUs, not on GPUs.")
    if max(rows, columns) >= 2**31:
        raise UnsupportedError(f"a tile's coordinates must fit int32, got {rows} x {columns}.")
    if whole_rows and shard.platform == "tpu" and columns > _MAX_TPU_ROW:
        raise UnsupportedError(f"a row may have {_MAX_TPU_ROW} elements on a TPU, got {columns}.")
    width = columns if whole_rows else min(columns, _TILE_WIDTH)
    return min(rows, _MAX_TILE_HEIGHT, max(_TILE_ELEMENTS // width // 8, 1) * 8), width
