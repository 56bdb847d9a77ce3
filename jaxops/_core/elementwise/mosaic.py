"""Runs an elementwise job as a Mosaic GPU kernel, straight from global memory to registers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxops._core import extension, pallas
from jaxops._core.backend import UnsupportedError
from jaxops._core.elementwise.job import Job

_WARPGROUP = 128
_WIDTHS = 2048, 1024, 512, 256, 128
_ROWS_PER_SUM = 64


def launch(job: Job) -> list[jax.Array]:
    if extension.capability() < (9, 0):
        raise UnsupportedError("Mosaic GPU needs compute capability 9.0 or later.")
    from jax.experimental.pallas import mosaic_gpu as plgpu  # slow to import, and GPU only

    # Loads cannot be masked, so a ragged row is padded to whole tiles.
    width = next((n for n in _WIDTHS if job.columns % n == 0), 1024 if job.columns > 512 else 128)
    across = pl.cdiv(job.columns, width)
    columns = across * width
    height = _ROWS_PER_SUM if job.sum_columns else 1
    groups = pl.cdiv(job.rows, height)
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=min(8, width // _WARPGROUP))

    def kernel(*refs: Any) -> None:
        scalars, inputs, outputs = job.group(refs)
        block = lax.axis_index("block")
        group, start = lax.div(block, jnp.int32(across)), lax.rem(block, jnp.int32(across)) * width
        span = pl.ds(start, width)
        column = plgpu.broadcasted_iota(jnp.uint32, (width,), 0, layout=layout)
        column += start.astype(jnp.uint32)

        def do_row(row: Any) -> jax.Array:
            tiles = [
                plgpu.load(
                    ref.at[row if ref.shape[0] > 1 else 0, span], layout=layout, optimized=False
                )
                for ref in inputs
            ]
            tiles = job.tile(scalars, row.astype(jnp.uint32), column, *tiles)
            for ref, tile in zip(outputs, tiles[: len(job.dtypes)], strict=False):
                ref[row, span] = tile
            return tiles[-1]

        if not job.sum_columns:
            do_row(group)
            return
        first = group * height
        outputs[-1][group, span] = lax.fori_loop(
            first,
            jnp.minimum(first + height, job.rows),
            lambda row, total: total + do_row(row),
            plgpu.layout_cast(jnp.zeros(width, jnp.float32), layout),
        )

    types = [pallas.out_type((job.rows, columns), dtype) for dtype in job.dtypes]
    types += [pallas.out_type((groups, columns), jnp.float32)] * job.sum_columns
    padded = [jnp.pad(x, ((0, 0), (0, columns - job.columns))) for x in job.matrices]
    function = plgpu.kernel(kernel, out_type=types, grid=(groups * across,), grid_names=("block",))
    results = [x[:, : job.columns] for x in function(*job.scalars, *padded)]
    return [*results[:-1], results[-1].sum(0)] if job.sum_columns else results
