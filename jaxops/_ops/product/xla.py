"""The definitions. Each takes up to `MOST` operands of a kind, as `right0`, `right1` and so on."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jaxops._core.plan import Shard
from jaxops._core.products import Summed, product

MOST = 3


def numbered(operands: dict[str, Any], name: str) -> list[jax.Array]:
    """Those that are not None."""
    return [x for i in range(MOST) if (x := operands[f"{name}{i}"]) is not None]


def products(shard: Shard, *, left: jax.Array, **operands: Any) -> list[jax.Array]:
    """`left @ right` for each right."""
    return apart(left, numbered(operands, "right"), ((left.ndim - 1,), (0,)))


def input_gradient(shard: Shard, **operands: Any) -> list[jax.Array]:
    """`left0 @ right0.T + left1 @ right1.T + ...`."""
    pairs = zip(numbered(operands, "left"), numbered(operands, "right"), strict=True)
    first, *rest = (product(left, right, ((left.ndim - 1,), (1,))) for left, right in pairs)
    return [sum(rest, first)]


def weights_gradients(shard: Shard, *, left: jax.Array, **operands: Any) -> list[jax.Array]:
    """`left.T @ right` for each right, over all the leading dimensions."""
    rows = tuple(range(left.ndim - 1))
    return apart(left, numbered(operands, "right"), (rows, rows))


def apart(
    left: jax.Array, rights: Sequence[jax.Array], summed: Summed, sharding: Any = None
) -> list[jax.Array]:
    """XLA would merge products of one array, and then copy their parts for the kernels."""
    found = [product(left, rights[0], summed, out_sharding=sharding)]
    for right in rights[1:]:
        left = lax.optimization_barrier(left)
        found.append(product(left, right, summed, out_sharding=sharding))
    return found
