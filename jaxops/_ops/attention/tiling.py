"""What the XLA and Pallas backends share: tiles of scores, what they can see, and the softmax."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Window = tuple[int | None, int | None]


class Limits(NamedTuple):
    """Key `k` is visible to query `q` if both are in range and `q - left <= k <= q + right`."""

    window: Window
    queries: Any
    keys: Any

    def reach(self, queries: tuple[Any, Any], keys: tuple[Any, Any]) -> Any:
        """Whether any key of an inclusive range may be visible to any query of another."""
        left, right = self.window
        conditions = [queries[0] < self.queries, keys[0] < self.keys]
        if left is not None:
            conditions.append(queries[0] - left <= keys[1])
        if right is not None:
            conditions.append(keys[0] <= queries[1] + right)
        return functools.reduce(operator.and_, conditions)

    def visible(self, query: Any, key: Any) -> Any:
        return self.reach((query, query), (key, key))


class Softmax(NamedTuple):
    """The running state of a softmax over tiles of keys, with one row for each query."""

    maximum: Any
    total: Any
    weighted: Any  # the values, summed with weights `exp(score - maximum)`

    def rescaled(self, scores: jax.Array) -> tuple["Softmax", jax.Array]:
        """The state that counts `scores` too, and the weights with which to add their values."""
        maximum = jnp.maximum(self.maximum, jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        factor, weights = shifted_exp(self.maximum, maximum), shifted_exp(scores, maximum)
        total = self.total * factor + weights.sum(-1, keepdims=True)
        return Softmax(maximum, total, self.weighted * factor), weights

    def finish(self) -> tuple[jax.Array, jax.Array]:
        """The output and the log of the sum: 0 and -inf in a row that saw no key."""
        total = jnp.where(self.total == 0, 1, self.total)
        return self.weighted / total, self.maximum + jnp.log(total)


def shifted_exp(scores: jax.Array, shift: jax.Array) -> jax.Array:
    """`exp(scores - shift)`, but 0 and not NaN in a row where both are -inf."""
    return jnp.exp(scores - jnp.where(shift == -jnp.inf, 0, shift))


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


def lengths(given: jax.Array | None, x: jax.Array) -> jax.Array:
    """How many positions of each batch entry of `x` count."""
    batch, length = x.shape[:2]
    return jnp.full(batch, length, jnp.int32) if given is None else jnp.minimum(given, length)
