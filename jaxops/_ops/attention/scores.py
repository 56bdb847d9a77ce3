"""The one place where the XLA and Pallas backends change a score, or hide it."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._ops.attention import tiling
from jaxops._ops.attention.problem import Problem, Window

Part = Callable[[str], jax.Array | None]  # a tile of one of `operands`, or None if it is absent


class Limits(NamedTuple):
    """The lengths, the window and the offsets, as scalars or for each batch entry.

    Its methods take the indices of queries and keys in the arrays given.
    """

    queries: Any
    keys: Any
    left: Any = None
    right: Any = None
    query_offset: Any = None
    key_offset: Any = None

    @classmethod
    def of(cls, problem: Problem) -> "Limits":
        left, right = problem.window
        if problem.traced_window is not None:
            left, right = map(_least, problem.window, problem.traced_window)
        return cls(
            _least(problem.query_lengths, problem.query.shape[1]),
            _least(problem.key_lengths, problem.key.shape[1]),
            *(left, right, problem.query_offset, problem.key_offset),
        )

    def by_score(self) -> "Limits":
        """The same, in shapes that broadcast to the scores."""
        return jax.tree.map(lambda x: x[:, None, None, None] if jnp.ndim(x) else x, self)

    def positions(self, query: Any, key: Any) -> tuple[Any, Any]:
        """Where they stand in the whole sequence."""
        return (
            query if self.query_offset is None else query + self.query_offset,
            key if self.key_offset is None else key + self.key_offset,
        )

    def reach(self, queries: tuple[Any, Any], keys: tuple[Any, Any]) -> Any:
        """Whether any key of an inclusive range may be visible to any query of another."""
        conditions = [queries[0] < self.queries, keys[0] < self.keys]
        # Differences are compared, since a position plus an open side would overflow.
        if self.left is not None:
            query, key = self.positions(queries[0], keys[1])
            conditions.append(query - key <= self.left)
        if self.right is not None:
            query, key = self.positions(queries[1], keys[0])
            conditions.append(key - query <= self.right)
        return functools.reduce(operator.and_, conditions)


def _least(limit: Any, other: Any) -> Any:
    return other if limit is None else jnp.minimum(limit, other)


def static_window(problem: Problem) -> Window:
    """What is known when tracing of the window between the indices of the arrays given."""
    moved = problem.query_offset is not None or problem.key_offset is not None
    return (None, None) if moved else problem.window


def inputs(problem: Problem) -> dict[str, jax.Array]:
    """The factors of the products, with zeros in their padding."""
    return dict(
        query=tiling.within(problem.query_lengths, problem.query),
        key=tiling.within(problem.key_lengths, problem.key),
        value=tiling.within(problem.key_lengths, problem.value),
    )


def operands(problem: Problem) -> dict[str, jax.Array]:
    """The arrays that `visible` and `logits` read, in shapes that broadcast to the scores."""
    arrays = dict(bias=problem.bias, mask=problem.mask)
    if problem.query_segments is not None and problem.key_segments is not None:
        arrays["query_segments"] = problem.query_segments[:, None, :, None]
        arrays["key_segments"] = problem.key_segments[:, None, None, :]
    return {name: x for name, x in arrays.items() if x is not None}


def has_pattern(problem: Problem) -> bool:
    """Whether `visible` may hide a whole tile that the limits reach."""
    return problem.mask is not None or problem.query_segments is not None


def visible(limits: Limits, part: Part, query: jax.Array, key: jax.Array) -> jax.Array:
    """Which scores of a tile count, given the indices of their queries and keys."""
    seen = limits.reach((query, query), (key, key))
    if (mask := part("mask")) is not None:
        if mask.dtype != jnp.bool_:  # A TPU kernel loads bytes, and broadcasts only words.
            mask = jnp.broadcast_to(mask.astype(jnp.int32), seen.shape) != 0
        seen &= mask
    if (ids := part("query_segments")) is not None:
        seen &= ids == part("key_segments")
    return seen


def logits(
    problem: Problem, part: Part, products: jax.Array, seen: jax.Array
) -> tuple[jax.Array, Any]:
    """What the softmax takes, and its derivative by the scaled products."""
    slope: Any = 1.0
    if problem.soft_cap is None:
        scores = products * problem.scale
    else:
        bounded = jnp.tanh(products * (problem.scale / problem.soft_cap))
        scores, slope = bounded * problem.soft_cap, 1 - bounded * bounded
    if (bias := part("bias")) is not None:
        scores += bias.astype(scores.dtype)
    return jnp.where(seen, scores, -jnp.inf), slope
