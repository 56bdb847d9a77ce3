"""Joins the results of attention over separate sets of keys."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._ops.attention import tiling
from jaxops._ops.attention.problem import Attended


def merge_attention(
    outs: Sequence[ArrayLike] | jax.Array, logsumexps: Sequence[ArrayLike] | jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The output and the logsumexp of the same queries over the union of several sets of keys.

    The results can be merged again. A part whose logsumexp is -inf adds nothing. Pass `sinks` to
    one of the calls only, or they count once for each.

    Args:
      outs: each part's output, (batch, queries, heads, head size) or any other leading dimensions.
        A sequence, or one array with the parts along its first dimension.
      logsumexps: each part's result of `return_logsumexp`, in the shape of an output without its
        last dimension.
    """
    parts = [checks.floating("outs", x) for x in outs]
    sums = [checks.floating("logsumexps", x) for x in logsumexps]
    if not parts or len(parts) != len(sums):
        raise ValueError(
            f"outs and logsumexps must hold the same number of parts, and at least one, got "
            f"{len(parts)} and {len(sums)}. Pass a list of each."
        )
    shape = parts[0].shape
    if (
        not shape
        or any(x.shape != shape for x in parts)
        or any(x.shape != shape[:-1] for x in sums)
    ):
        raise ValueError(
            "outs must have one shape, and logsumexps that shape without its last dimension, got "
            f"{[x.shape for x in parts]} and {[x.shape for x in sums]}. Merge the parts of one set "
            "of queries, and concatenate those of others."
        )
    if coarse := [x.dtype.name for x in sums if x.dtype.itemsize < 4]:
        raise TypeError(
            f"logsumexps must be float32 or float64, got {coarse[0]}. Use return_logsumexp=True: "
            "the result of return_residual is rounded, and has no gradient."
        )
    return _merge(parts, sums)


@jax.jit
# The backward pass then reads the inputs, and no wider copies of them.
@functools.partial(jax.checkpoint, prevent_cse=False)
def _merge(outs: list[jax.Array], logsumexps: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    maximum = tiling.finite(lax.stop_gradient(functools.reduce(jnp.maximum, logsumexps)))
    weights = [jnp.exp(x - maximum) for x in logsumexps]
    total = functools.reduce(jnp.add, weights)
    terms = (
        jnp.where(weight[..., None] == 0, 0, out).astype(total.dtype)
        * (weight / tiling.nonzero(total))[..., None]
        for out, weight in zip(outs, weights, strict=True)
    )
    out = functools.reduce(jnp.add, terms).astype(jnp.result_type(*outs))
    return out, Attended(out, maximum, total).logsumexp()
