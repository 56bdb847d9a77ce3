"""Calls the handler in `cuda/attention_dropout.cu`."""

import jax
import jax.numpy as jnp

from jaxops._core import checks, extension
from jaxops._core.plan import Shard
from jaxops._core.stream import Stream
from jaxops._ops.attention_dropout import mask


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
    checks.kernel_floats(probs)
    place = jnp.concatenate([stream.offset, mask.corner(shard, start, transposed)])
    found = extension.call(
        "attention_dropout",
        dict(out=shard.results[0]),
        dict(seed=stream.seed, place=place, rate=rate, probs=probs),
        transposed=transposed,
        in_sign_bit=in_sign_bit,
    )
    return [found["out"]]
