"""What the backends share around their tiles: padding, and the softmax over tiles of keys."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._core import checks
from jaxops._ops.attention.problem import Attended


class Softmax(NamedTuple):
    """The running state of a softmax over tiles of keys, with one row for each query."""

    maximum: Any
    total: Any
    weighted: Any  # the values, summed with weights `exp(logit - maximum)`

    @classmethod
    def empty(cls, query: jax.Array, value_size: int) -> "Softmax":
        """The state before any key, with the leading dimensions of `query`."""
        # Made from the query, the zeros have its sharding.
        column = jnp.zeros_like(query.sum(-1, keepdims=True), checks.compute_dtype(query.dtype))
        return cls(
            column - jnp.inf, column, jnp.broadcast_to(column, (*query.shape[:-1], value_size))
        )

    def rescaled(self, logits: jax.Array) -> tuple["Softmax", jax.Array]:
        """The state that counts `logits` too, and the weights with which to add their values."""
        maximum = jnp.maximum(self.maximum, jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
        shift = finite(maximum)
        factor, weights = jnp.exp(self.maximum - shift), jnp.exp(logits - shift)
        total = self.total * factor + weights.sum(-1, keepdims=True)
        return Softmax(maximum, total, self.weighted * factor), weights

    def joined(self, part: Attended) -> "Softmax":
        """The state that counts the finished results of other keys too."""
        theirs = jnp.where(part.total == 0, -jnp.inf, part.maximum)
        maximum = jnp.maximum(self.maximum, theirs)
        factor = jnp.exp(self.maximum - finite(maximum))
        weight = jnp.exp(theirs - finite(maximum)) * part.total
        total = self.total * factor + weight
        return Softmax(maximum, total, self.weighted * factor + part.out * weight)

    def finish(self, sinks: jax.Array | None) -> Attended:
        """The rows' results. `sinks` is a last column of logits, which has no values."""
        maximum, total, weighted = self if sinks is None else self.rescaled(sinks)[0]
        return Attended(weighted / nonzero(total), finite(maximum), total)


def finite(maximum: jax.Array) -> jax.Array:
    """0 in place of the -inf of a row that saw nothing, so that subtracting it gives no NaN."""
    return jnp.where(maximum == -jnp.inf, 0, maximum)


def nonzero(total: jax.Array) -> jax.Array:
    """1 in place of the 0 of a row that saw nothing, so that dividing by it gives no NaN."""
    return jnp.where(total == 0, 1, total)


def probabilities(logits: jax.Array, maximum: jax.Array, total: jax.Array) -> jax.Array:
    """The softmax, from what the forward pass saved."""
    return jnp.exp(logits - maximum) * (1 / nonzero(total))


def delta(attended: Attended, dout: jax.Array, dlse: jax.Array | None) -> jax.Array:
    """(batch, heads, queries): a logit's gradient is `probability * (its gradient - delta)`."""
    dtype = attended.total.dtype
    terms = (attended.out.astype(dtype) * dout.astype(dtype)).sum(-1).swapaxes(1, 2)
    return terms if dlse is None else terms - dlse


def sink_gradient(sinks: jax.Array, attended: Attended, delta: jax.Array) -> jax.Array:
    """(heads,). A sink is a logit whose value is zero."""
    return -(probabilities(sinks[None, :, None], attended.maximum, attended.total) * delta).sum(
        (0, 2)
    )


def within(lengths: jax.Array | None, x: jax.Array) -> jax.Array:
    """Zeroes (batch, length, ...) beyond its lengths, where a weight of 0 would not hide a NaN."""
    if lengths is None:
        return x
    positions = jax.lax.broadcasted_iota(jnp.int32, x.shape, 1)
    return jnp.where(positions < jnp.expand_dims(lengths, range(1, x.ndim)), x, 0)


def tile_size(length: int, most: int, multiple: int) -> int:
    """The size that covers `length` in the fewest tiles, with the least padding."""
    count = -(-length // most)
    return -(-length // (count * multiple)) * multiple


def pad(x: jax.Array, tiles: dict[int, int]) -> jax.Array:
    """Appends zeros until each dimension in `tiles` is a multiple of its tile."""
    return jnp.pad(x, [(0, -size % tiles.get(dim, 1)) for dim, size in enumerate(x.shape)])


def pad_scores(x: jax.Array, queries: int, keys: int) -> jax.Array:
    """`pad` for an array that broadcasts to the scores."""
    return pad(x, {dim: tile for dim, tile in ((2, queries), (3, keys)) if x.shape[dim] > 1})


def cropped(arrays: Sequence[jax.Array], types: Sequence[Any]) -> list[jax.Array]:
    """The arrays without their padding, in their final dtypes."""
    pairs = zip(arrays, types, strict=True)
    return [jax.lax.slice(x, [0] * x.ndim, like.shape).astype(like.dtype) for x, like in pairs]


def add_at(total: jax.Array, part: jax.Array, start: Sequence[Any]) -> jax.Array:
    before = jax.lax.dynamic_slice(total, start, part.shape)
    return jax.lax.dynamic_update_slice(total, before + part.astype(total.dtype), start)
