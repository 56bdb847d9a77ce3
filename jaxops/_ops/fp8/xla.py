"""The casts and products in plain jnp: the definition."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.dropout import Rule
from jaxops._core.positions import Positions
from jaxops._core.products import product
from jaxops._ops.fp8 import recipe
from jaxops._ops.fp8.recipe import Casts, Quantized
from jaxops._ops.fp8.sheet import Gradients, Hidden, Sheet, Sorted, Wanted
from jaxops._ops.ragged_dot import tiles
from jaxops._ops.ragged_dot.tiles import take

GROUP_ROWS = 1  # Each expert's rows are padded to a multiple.


def cast_input(sheet: Sheet, x: jax.Array, by_row: bool, by_column: bool) -> Casts:
    """The left operand of the forward product, and of the weights' gradient."""
    x = _gathered(sheet, x)
    (rows,) = _by_row(sheet, [x], power=False)
    return Casts([rows], [_by_column(sheet, _evened(x, rows.factors))] if by_column else [])


def cast_weights(sheet: Sheet, matrices: Sequence[jax.Array], by_row: bool) -> Casts:
    """The right operands of the input's gradient, and of the forward products."""
    by_column = [_by_column(sheet, matrix, power=False) for matrix in matrices]
    return Casts(_by_row(sheet, matrices) if by_row else [], by_column)


def cast_cotangents(
    sheet: Sheet, dys: Sequence[jax.Array], by_row: bool, evening: jax.Array | None
) -> Casts:
    """For the input's gradient and, given the input's factors, for the weights'."""
    return _cotangents(sheet, [_gathered(sheet, dy) for dy in dys], by_row, evening)


def hidden(
    sheet: Sheet,
    layer: Hidden,
    products: Sequence[jax.Array],
    biases: Sequence[jax.Array | None],
    *,
    saves: bool,
    plain: bool = False,
) -> tuple[Any, list[Quantized]]:
    """The layer's value, cast unless `plain`. What it `saves` is the products with their biases."""
    inputs = []
    for z, bias in zip(products, biases, strict=False):
        inputs.append(z.astype(jnp.float32))
        if bias is not None:
            own = bias[None] if sheet.sorted is None else take(bias, sheet.sorted.experts())
            inputs[-1] += own.astype(jnp.float32)
    h = _activate(sheet, layer, *inputs)
    saved = [_by_row(sheet, [z])[0] for z in inputs if saves]
    if sheet.sorted is not None:
        saved = jax.tree.map(functools.partial(take, index=sheet.sorted.places.ravel()), saved)
    return h.astype(products[0].dtype) if plain else _by_row(sheet, [h], power=False)[0], saved


def hidden_backward(
    sheet: Sheet,
    layer: Hidden,
    above: jax.Array,
    saved: Sequence[Quantized],
    wanted: Wanted,
    weights: jax.Array | None = None,
) -> Gradients:
    """`above` is the gradient of the layer's value, before the routing `weights` of the choices."""
    inputs = [z.codes.astype(jnp.float32) / z.factors[:, None] for z in saved]
    above, shares = above.astype(jnp.float32), None
    if sheet.sorted is not None:
        inputs = [take(z, sheet.sorted.order) for z in inputs]
    h, pull = jax.vjp(functools.partial(_activate, sheet, layer), *inputs)
    if sheet.sorted is not None and weights is not None:
        shares = take((h * above).sum(1), sheet.sorted.places)
        by_row = take(weights.ravel(), sheet.sorted.order)[:, None].astype(jnp.float32)
        h, above = h * by_row, above * by_row
    below = pull(above)
    return Gradients(
        _cotangents(sheet, below, wanted.by_row, wanted.by_column),
        [] if wanted.value is None else [_by_column(sheet, _evened(h, wanted.value))],
        [column_sums(sheet, dz) for dz in below if wanted.sums],
        shares,
    )


def column_sums(sheet: Sheet, x: jax.Array) -> jax.Array:
    """Down all the rows, or each expert's."""
    return x.sum(0) if sheet.sorted is None else tiles.sums(x, jnp.diff(sheet.sorted.bounds))


def products(left: Quantized, rights: Sequence[Quantized], dtype: Any) -> list[jax.Array]:
    """`left @ right.T` for each."""
    return [sum_of_products([left], [right], dtype) for right in rights]


def sum_of_products(lefts: Sequence[Quantized], rights: Sequence[Quantized], dtype: Any) -> Any:
    """The lefts share their factors, and so do the rights."""
    # XLA's default would keep only 14 bits of a sum on Hopper.
    with jax.default_matmul_precision("highest"):
        parts = [
            product(*_alike(left.codes, right.codes), ((1,), (1,)), _wide(dtype))
            for left, right in zip(lefts, rights, strict=True)
        ]
    return _unscaled(parts, lefts[0].factors[:, None], rights[0].factors[None], dtype)


def grouped_product(
    groups: Sorted, lefts: Sequence[Quantized], rights: Sequence[Quantized], dtype: Any
) -> jax.Array:
    """The same for sorted rows, where each expert has its own rights."""
    batches, parts = _batches(groups), []
    for left, right in zip(lefts, rights, strict=True):
        rows, matrices = _alike(left.codes, right.codes, jnp.bfloat16)
        options: Any = dict(transpose=True, dtype=_wide(dtype), precision="highest")
        each = [batch.times(take(rows, batch.rows), matrices, **options) for batch in batches]
        parts.append(tiles.collect(batches, each, rows.shape[:1]))
    columns = rights[0].factors.at[groups.experts()].get(mode="clip")
    found = _unscaled(parts, lefts[0].factors[:, None], columns, dtype)
    return jnp.where(groups.order[:, None] < 0, 0, found)


def outer_products(
    groups: Sorted, left: Quantized, rights: Sequence[Quantized], dtype: Any
) -> list[jax.Array]:
    """`left @ right.T` over each expert's rows, for casts by column."""
    batches, found = _batches(groups), []
    for right in rights:
        both = _alike(left.codes.T, right.codes.T, jnp.bfloat16)
        pairs = [[take(codes, batch.rows) for codes in both] for batch in batches]
        sums = tiles.outer(batches, pairs, _wide(dtype), "highest")
        found.append(_unscaled([sums], left.factors[..., None], right.factors[:, None], dtype))
    return found


def _gathered(sheet: Sheet, x: jax.Array) -> jax.Array:
    return x if sheet.sorted is None else take(x, sheet.sorted.tokens)


def _evened(x: jax.Array, factors: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) * recipe.power_of_two(factors)[:, None]


def _by_row(sheet: Sheet, arrays: Sequence[jax.Array], power: bool = True) -> list[Quantized]:
    if not sheet.rounds:
        return [Quantized(x.astype(jnp.float32), jnp.ones(x.shape[:-1], "f4")) for x in arrays]
    largest = functools.reduce(jnp.maximum, (recipe.sizes(x).max(-1, initial=0) for x in arrays))
    factors = recipe.factors(sheet.along_rows(largest), power)
    return [Quantized(recipe.cast(x, factors[..., None]), factors) for x in arrays]


def _by_column(sheet: Sheet, x: jax.Array, power: bool = True) -> Quantized:
    groups = sheet.sorted
    lines = (*x.shape[:-2], x.shape[-1]) if groups is None else (len(groups.bounds) - 1, x.shape[1])
    if not sheet.rounds:
        return Quantized(x.astype(jnp.float32).mT, jnp.ones(lines, jnp.float32))
    if groups is None:
        factors = recipe.factors(sheet.along_columns(recipe.sizes(x).max(-2, initial=0)), power)
        return Quantized(recipe.cast(x.mT, factors[..., None]), factors)
    experts = jnp.where(groups.order < 0, -1, groups.experts())
    targets = jnp.zeros(lines, jnp.uint32).at[experts]
    largest = targets.max(recipe.sizes(x), mode="drop", wrap_negative_indices=False)
    factors = recipe.factors(sheet.along_columns(largest), power)
    return Quantized(recipe.cast(x.T, take(factors, experts).T), factors)


def _cotangents(
    sheet: Sheet, dys: Sequence[jax.Array], by_row: bool, evening: jax.Array | None
) -> Casts:
    rows = _by_row(sheet, dys) if by_row else []
    if evening is None:
        return Casts(rows, [])
    inverses = 1 / recipe.power_of_two(evening)
    return Casts(rows, [_by_column(sheet, _evened(dy, inverses)) for dy in dys])


def _activate(sheet: Sheet, layer: Hidden, *inputs: jax.Array) -> jax.Array:
    """From `z` and any `g`."""
    if layer.drop is None:
        return layer.activation(*reversed(inputs))
    rule = Rule.of(layer.drop.rate)
    keep = lax.collapse(rule.mask(layer.drop.stream, Positions.of(layer.shard, layer.shape)), 0, -1)
    keep = keep if sheet.sorted is None else take(keep, sheet.sorted.order)
    # Selecting twice gives a dropped inf or NaN the gradient 0.
    h = layer.activation(*(jnp.where(keep, z, 0) for z in reversed(inputs)))
    return rule.apply(keep, h).astype(jnp.float32)


def _batches(groups: Sorted) -> list[tiles.Batch]:
    return tiles.cut(groups.bounds[:-1], jnp.diff(groups.bounds), groups.order.shape[0])


def _alike(a: jax.Array, b: jax.Array, dtype: Any = recipe.CODE) -> tuple[jax.Array, jax.Array]:
    """Codes as `dtype`, unless some have not been rounded."""
    dtype = dtype if a.dtype == b.dtype == recipe.CODE else jnp.float32
    return a.astype(dtype), b.astype(dtype)


def _wide(dtype: Any) -> Any:
    """A sum of codes can exceed float16."""
    return dtype if dtype == jnp.bfloat16 else jnp.float32


def _unscaled(parts: Sequence[jax.Array], rows: jax.Array, columns: jax.Array, dtype: Any) -> Any:
    sums = tiles.total([part.astype(jnp.float32) for part in parts])
    return (sums * (1 / rows) * (1 / columns)).astype(dtype)
