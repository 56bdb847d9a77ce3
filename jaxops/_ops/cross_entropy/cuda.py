"""Calls the handlers in `cuda/cross_entropy.cu`."""

import jax
import jax.numpy as jnp

from jaxops._core import extension, rowwise
from jaxops._core.elementwise.cuda import same_or_float32
from jaxops._core.plan import Shard
from jaxops._ops.cross_entropy.xla import own_classes


def forward(
    shard: Shard, *, scores: jax.Array, labels: jax.Array, softmax: bool
) -> list[jax.Array]:
    operands = _operands(shard, scores, labels)
    return extension.call("cross_entropy", shard.results, *operands, softmax=softmax)


def backward(
    shard: Shard,
    *,
    scores: jax.Array,
    labels: jax.Array,
    statistics: jax.Array,
    cotangents: jax.Array,
    softmax: bool,
    overwrite: bool,
) -> list[jax.Array]:
    operands = *_operands(shard, scores, labels), statistics, cotangents
    aliases = {0: 0} if overwrite else {}
    return extension.call(
        "cross_entropy_backward", shard.results, *operands, aliases=aliases, softmax=softmax
    )


def _operands(
    shard: Shard, scores: jax.Array, labels: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    rowwise.check_cuda(scores)
    if labels.dtype == jnp.int32:
        return scores, own_classes(shard, labels, scores.shape[-1])
    return scores, same_or_float32(labels, scores.dtype)
