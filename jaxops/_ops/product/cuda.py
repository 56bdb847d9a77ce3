"""Calls `cuda/products/sm90/plain.cu`, where that is as fast as cuBLAS.

Beside a collective it is much faster, since cuBLAS deals out its tiles beforehand.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxops._core import layout
from jaxops._core.plan import Route, Shard
from jaxops._ops.product import hopper, xla

ROUTE = "XLA's products"
_Type = jax.ShapeDtypeStruct


def keeps_up(rows: int, terms: Sequence[int], widths: Sequence[int]) -> bool:
    """Whether one launch is within 2% of a product for each of `terms` or of `widths`.

    Those for several `terms` need a pass that adds each on.
    """
    rounds, exact = hopper.rounds(rows, *widths)
    ours = rounds * (sum(terms) - 40) + 150  # Each tile's stores hide behind the next tile.
    return ours <= exact * (1.033 * sum(terms) + 700 * (len(terms) - 1)) + 300 * (len(widths) - 1)


def multiply(
    lefts: Sequence[jax.Array], rights: Sequence[jax.Array], transposed: bool, dtype: Any
) -> list[jax.Array]:
    """One left times each right, or else the sum of as many products as there are lefts.

    The rights are (terms, columns), or with `transposed` (columns, terms).
    """
    summed = len(lefts) > 1
    widths = [right.shape[not transposed] for right in (rights[:1] if summed else rights)]
    results = [_Type((*lefts[0].shape[:-1], width), dtype) for width in widths]
    operands = {f"left{i}": left for i, left in enumerate(lefts)}
    return _call("product", results, operands, rights, None, summed=summed, transposed=transposed)


def over_rows(
    left: jax.Array, rights: Sequence[jax.Array], dtype: Any, total: jax.Array | None = None
) -> list[jax.Array]:
    """`left.T` times each right. A float32 result comes alone, and is added to any `total`."""
    results = [_Type((left.shape[-1], right.shape[-1]), dtype) for right in rights]
    return _call("outer_product", results, dict(left=left), rights, total)


def _call(
    handler: str,
    results: Sequence[Any],
    operands: dict[str, Any],
    rights: Sequence[jax.Array],
    total: jax.Array | None,
    **attributes: Any,
) -> list[jax.Array]:
    found = hopper.call(
        handler,
        {f"result{i}": result for i, result in enumerate(results)},
        dict(operands, total=total) | {f"right{i}": right for i, right in enumerate(rights)},
        aliases=None if total is None else dict(total="result0"),
        rights=len(rights),
        **attributes,
    )
    return list(found.values())


def _takes(shard: Shard, kernels: str | None, obstacle: str | None, fast: bool) -> bool:
    if obstacle is None and (fast or kernels == "all"):
        return True
    shard.take(Route(ROUTE, obstacle or "at this shape, cuBLAS is faster.", has_kernel=False))
    return False


def _with_weights(
    shard: Shard, lefts: Sequence[jax.Array], operands: dict[str, Any], backward: bool
) -> list[jax.Array] | None:
    """The kernel's results, if it takes the call. It reads the weights as they lie."""
    rights, kernels, dtype = xla.numbered(operands, "right"), operands["kernels"], lefts[0].dtype
    rows, terms = math.prod(lefts[0].shape[:-1]), [left.shape[-1] for left in lefts]
    widths = [result.shape[-1] for result in shard.results]
    obstacle = hopper.obstacle(shard, dtype, rows, [*terms, *widths], kernels)
    if not _takes(shard, kernels, obstacle, keeps_up(rows, terms, widths)):
        return None

    def call(turn: bool) -> list[jax.Array]:
        return multiply(lefts, [w.T if turn else w for w in rights], turn != backward, dtype)

    return layout.either_unmapped(operands["transposed"], call)


def products(shard: Shard, **operands: Any) -> list[jax.Array]:
    found = _with_weights(shard, [operands["left"]], operands, backward=False)
    return found or xla.products(shard, **operands)


def input_gradient(shard: Shard, **operands: Any) -> list[jax.Array]:
    found = _with_weights(shard, xla.numbered(operands, "left"), operands, backward=True)
    return found or xla.input_gradient(shard, **operands)


def weights_gradients(shard: Shard, **operands: Any) -> list[jax.Array]:
    """Each is made in the layout of its weights."""
    left, rights, kernels = operands["left"], xla.numbered(operands, "right"), operands["kernels"]
    terms, rows = math.prod(left.shape[:-1]), left.shape[-1]
    widths = [right.shape[-1] for right in rights]
    obstacle = hopper.obstacle(shard, left.dtype, terms, [rows, *widths], kernels)
    together = kernels == "all" or keeps_up(rows, [terms], widths)
    alone = [kernels == "all" or keeps_up(rows, [terms], [width]) for width in widths]
    if not _takes(shard, kernels, obstacle, together or any(alone)):
        return xla.weights_gradients(shard, **operands)

    def call(turn: bool) -> list[jax.Array]:
        if together and not turn:
            return over_rows(left, rights, left.dtype)
        found = xla.weights_gradients(shard, **operands)
        for i, right in enumerate(rights):
            if alone[i] and turn:
                found[i] = over_rows(right, [left], left.dtype)[0].T
            elif alone[i]:
                (found[i],) = over_rows(left, [right], left.dtype)
        return found

    return layout.either_unmapped(operands["transposed"], call)
