"""Runs an elementwise job as a `pallas_call`, on a TPU or in the interpreter."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops._core import pallas
from jaxops._core.elementwise.job import Job
from jaxops._core.plan import Shard

_BLOCK = 128, 1024


def launch(shard: Shard, job: Job) -> list[jax.Array]:
    block = height, width = min(job.rows, _BLOCK[0]), min(job.columns, _BLOCK[1])

    def kernel(*refs: Any) -> None:
        scalars, inputs, outputs = job.group(refs)
        row = pl.program_id(1) * height + lax.broadcasted_iota(jnp.int32, block, 0)
        column = pl.program_id(0) * width + lax.broadcasted_iota(jnp.int32, block, 1)
        tiles = job.tile(
            [ref.at[0] for ref in scalars],
            [x.astype(jnp.uint32) for x in (row, column & ~7, column & 7)],
            *(jnp.broadcast_to(ref[...], block) for ref in inputs),
        )
        for ref, tile in zip(outputs, tiles[: len(job.dtypes)], strict=False):
            ref[...] = tile
        if job.sum_columns:
            # Rows are the inner grid axis, so this block of sums stays in place while they pass.
            so_far = jnp.where(pl.program_id(1) == 0, 0, outputs[-1][...])
            inside = jnp.where(row < job.rows, tiles[-1], 0)
            outputs[-1][...] = so_far + inside.sum(0, keepdims=True)

    def spec(x: Any) -> pl.BlockSpec:
        if x.shape[0] == 1:
            return pl.BlockSpec((1, width), lambda j, i: (0, j))
        return pl.BlockSpec(block, lambda j, i: (i, j))

    scalars = [x[None] for x in job.scalars]
    results = [jax.ShapeDtypeStruct((job.rows, job.columns), dtype) for dtype in job.dtypes]
    results += [jax.ShapeDtypeStruct((1, job.columns), jnp.float32)] * job.sum_columns
    function = pallas.call(
        shard,
        kernel,
        results,
        grid=(pl.cdiv(job.columns, width), pl.cdiv(job.rows, height)),
        in_specs=[
            *(pl.BlockSpec(x.shape, lambda j, i: (0, 0), memory_space=pltpu.SMEM) for x in scalars),
            *map(spec, job.matrices),
        ],
        out_specs=list(map(spec, results)),
    )
    return list(function(*scalars, *job.matrices))
