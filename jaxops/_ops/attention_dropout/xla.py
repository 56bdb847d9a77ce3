"""Attention dropout in plain jnp: the definition that the kernels follow."""

import jax
import jax.numpy as jnp

from jaxops._core.dropout import Rule
from jaxops._core.plan import Shard
from jaxops._core.stream import Stream
from jaxops._ops.attention_dropout import mask


def apply(rule: Rule, keep: jax.Array, probs: jax.Array | None, in_sign_bit: bool) -> jax.Array:
    """The mask's effect on `probs`, or without them the mask itself."""
    if probs is None:
        return keep
    wide = probs.astype(rule.scale.dtype)
    # In a TPU kernel, `-x` is `0 - x`, which would lose the mark on a zero.
    marked = jnp.where(keep, wide, wide * -1) if in_sign_bit else rule.apply(keep, wide)
    return marked.astype(probs.dtype)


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
    rule, shape = Rule.of(rate), shard.results[0].shape
    shape = (*shape[:2], shape[3], shape[2]) if transposed else shape
    corner = mask.corner(shard, start, transposed)
    keep = mask.dense(stream, rule.threshold, shape, corner, aligned=False)
    return [apply(rule, keep.swapaxes(2, 3) if transposed else keep, probs, in_sign_bit)]
