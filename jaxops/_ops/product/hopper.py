"""What the product kernel takes, how long it takes, and how its handlers are called."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import extension
from jaxops._core.plan import Shard

TILE = 256  # the rows and columns that a pair of multiprocessors does at a time


def obstacle(
    shard: Shard, dtype: Any, rows: int, widths: Sequence[int], kernels: str | None
) -> str | None:
    """Why the kernel cannot take a call, if it cannot. `kernels` is the setting product_kernels."""
    if extension.capability() != (9, 0):
        return "the product kernel needs a Hopper GPU."
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"the product kernel needs bfloat16 or float16, got {dtype}."
    if any(width % 8 for width in widths):
        found = " and ".join(map(str, widths))
        return f"the product kernel needs widths that are multiples of 8, got {found}."
    if max(rows, *widths) > 2**30:
        return "the product kernel takes at most 2**30 rows and columns."
    if shard.items > 1:
        return "vmap's items have weights, keys or gradients of their own."
    return "the setting product_kernels asks for it." if kernels == "separate" else None


def rounds(rows: int, *widths: int) -> tuple[int, float]:
    """The rounds of tiles that our kernel takes, and cuBLAS, which fits its tiles to the shape.

    Times are fitted to Hopper's, in units of what one term adds to a round.
    """
    pairs = min((device.core_count for device in extension.devices()), default=132) // 2
    tiles = math.ceil(rows / TILE) * sum(math.ceil(width / TILE) for width in widths)
    return math.ceil(tiles / pairs), rows * sum(widths) / (TILE**2 * pairs)


def call(
    handler: str, results: dict[str, Any], operands: dict[str, Any], **options: Any
) -> dict[str, jax.Array]:
    """`extension.call`, with the counter from which the blocks take their tiles."""
    counter = jax.ShapeDtypeStruct((1,), jnp.int32)
    found = extension.call(handler, dict(results, counter=counter), operands, **options)
    del found["counter"]
    return found
