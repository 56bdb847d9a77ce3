"""Attention dropout as a Pallas kernel, for a TPU and the interpreter."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops._core import pallas
from jaxops._core.backend import UnsupportedError
from jaxops._core.dropout import Rule
from jaxops._core.plan import Shard
from jaxops._core.stream import Stream
from jaxops._ops.attention_dropout import mask, xla

_TILE = 256


def scalar_spec(x: jax.Array) -> pl.BlockSpec:
    """Gives every step of a kernel the whole of a small matrix, to read scalars from."""
    return pl.BlockSpec(x.shape, lambda *_: (jnp.int32(0),) * 2, memory_space=pltpu.SMEM)


def run(
    shard: Shard,
    *,
    stream: Stream,
    rate: jax.Array,
    start: jax.Array,
    probs: jax.Array | None,
    transposed: bool,
    in_sign_bit: bool,
) -> list[jax.Array]:
    if shard.platform == "cuda":
        raise UnsupportedError("Mosaic GPU cannot spread a word of the mask over a tile.")
    pallas.check_dtypes(shard, probs)
    (result,), rule = shard.results, Rule.of(rate)
    stored = jax.ShapeDtypeStruct(result.shape, jnp.int8 if probs is None else result.dtype)

    def kernel(words_ref: Any, scale_ref: Any, *refs: Any) -> None:
        words = [words_ref[0, i] for i in range(9)]
        stream, corner, threshold = Stream(words[:2], words[2:4]), words[4:8], words[8]
        steps = [pl.program_id(axis).astype(jnp.uint32) for axis in range(4)]
        query, key = (step * _TILE for step in (steps[:1:-1] if transposed else steps[2:]))
        head = mask.HeadMask.of(stream, threshold, corner[0] + steps[0], corner[1] + steps[1])
        keep = head.tile(
            (_TILE, _TILE), corner[2] + query, corner[3] + key, aligned=False, transposed=transposed
        )
        tile = None if probs is None else refs[0][...]
        tile = xla.apply(Rule(threshold, scale_ref[0, 0]), keep, tile, in_sign_bit)
        refs[-1][...] = tile.astype(stored.dtype)

    words = jnp.hstack([*stream, mask.corner(shard, start, transposed), rule.threshold])
    scalars, inputs = [words[None], rule.scale[None, None]], [] if probs is None else [probs]
    block = pl.BlockSpec((None, None, _TILE, _TILE), lambda *steps: steps)
    (out,) = pallas.call(
        shard,
        kernel,
        [stored],
        grid=(*result.shape[:2], *(pl.cdiv(n, _TILE) for n in result.shape[2:])),
        in_specs=[*map(scalar_spec, scalars), *[block] * len(inputs)],
        out_specs=[block],
    )(*scalars, *inputs)
    return [out.astype(result.dtype)]
