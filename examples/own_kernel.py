"""A Pallas kernel of your own that drops the probabilities that jaxops' attention drops."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import jaxops

ROWS = 128


def softmax_dropout(key: jax.Array, scores: jax.Array, rate: float, interpret: bool) -> jax.Array:
    """`dropout(softmax(scores))` for scores of shape (batch, heads, queries, keys)."""
    batch, heads, queries, keys = scores.shape

    def kernel(key_data: Any, scores: Any, out: Any) -> None:
        start = pl.program_id(0), pl.program_id(1), pl.program_id(2) * ROWS, 0
        keep = jaxops.attention_dropout_tile(key_data, (ROWS, keys), rate, start=start)
        out[...] = jnp.where(keep, jax.nn.softmax(scores[...]) / (1 - rate), 0)

    block = pl.BlockSpec((None, None, ROWS, keys), lambda b, h, i: (b, h, i, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(scores.shape, scores.dtype),
        grid=(batch, heads, pl.cdiv(queries, ROWS)),
        in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM), block],
        out_specs=block,
        interpret=interpret,
    )(jax.random.key_data(key), scores)


if __name__ == "__main__":
    key, scores = jax.random.key(42), jnp.zeros((1, 2, 256, 128))
    probs = softmax_dropout(key, scores, 0.1, interpret=jax.default_backend() != "tpu")
    mask = jaxops.attention_dropout_mask(key, scores.shape, 0.1)
    print(f"Kept {jnp.mean(probs > 0):.3f}. The mask is jaxops': {jnp.all((probs > 0) == mask)}")
