"""The functions of `xla` on Hopper. Calls `cuda/fp8/sm90/` and `cuda/products/sm90/fp8.cu`."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import extension
from jaxops._core.plan import Shard
from jaxops._ops.activation.cuda import settings
from jaxops._ops.fp8.recipe import CODE, Casts, Quantized
from jaxops._ops.fp8.sheet import Gradients, Hidden, Sheet, Sorted, Wanted
from jaxops._ops.ragged_dot import tiles
from jaxops._ops.ragged_dot.cuda import Groups

GROUP_ROWS = 128  # of a tile
_ALIGNMENT = 16  # codes, for TMA
_PAIR = 256  # the rows and columns that a pair of multiprocessors multiplies at a time
_SHARE_COLUMNS = 256
_STEP = 128  # terms
_MOST_STEPS = 512  # in one sum, beyond which the kernel's carry leaves too much behind
_Type = jax.ShapeDtypeStruct


def obstacle(shard: Shard, dtypes: Iterable[Any], widths: Iterable[int]) -> str | None:
    """Why the kernels cannot take floats of these dtypes and widths, if they cannot."""
    if extension.capability() != (9, 0):
        return "the fp8 kernels need a Hopper GPU."
    if others := {jnp.dtype(dtype).name for dtype in dtypes} - {"bfloat16"}:
        return f"the fp8 kernels need bfloat16, got {min(others)}."
    if odd := [width for width in widths if width % _ALIGNMENT or width > 2**23]:
        return f"the fp8 kernels need widths that are multiples of 16, up to 2**23, got {odd[0]}."
    return "vmap's items have weights, keys or gradients of their own." if shard.items > 1 else None


class _Cast:
    """The calls that cast one source. `kind` starts the names of its handlers."""

    def __init__(
        self, kind: str, sheet: Sheet, shape: Sequence[int], operands: Any, **attributes: Any
    ) -> None:
        self.kind, self.sheet, self.stack, self.rows = kind, sheet, shape[:-2], shape[-2]
        self.groups = self.stack  # the leading dimensions of the columns' factors
        self.operands = dict(operands, tile_groups=None)
        if groups := sheet.sorted:
            self.rows, self.groups = len(groups.order), (len(groups.bounds) - 1,)
            self.operands["tile_groups"] = groups.experts(GROUP_ROWS)
        sizes = dict(matrices=math.prod(self.stack), rows=self.rows, groups=math.prod(self.groups))
        self.attributes = attributes | sizes

    def call(self, name: str, results: dict[str, Any], operands: Any, **attributes: Any) -> Any:
        attributes |= self.attributes
        return extension.call(
            f"{self.kind}_{name}", results, self.operands | operands, **attributes
        )

    def by_rows(self, planes: int, results: dict[str, Any]) -> dict[str, jax.Array]:
        """In one pass, unless devices share the rows."""
        names = [f"{name}{p}" for p in range(planes) for name in ("codes", "factors")]
        nothing, given = dict.fromkeys([*names, "found", "plain", "maxima"]), None
        if self.sheet.column_axes:
            sizes = dict(nothing, found=_Type((planes, self.rows), jnp.uint32))
            given = self.sheet.along_rows(self.call("rows", sizes, dict(given=None))["found"])
        return self.call("rows", nothing | results, dict(given=given))

    def by_tiles(
        self,
        widths: Sequence[int],
        by_row: int,
        by_column: Sequence[bool],
        evening: Sequence[tuple[jax.Array | None, bool]],
        *,
        powers: bool = True,
        maxima: jax.Array | None = None,
        extras: dict[str, Any] | None = None,
    ) -> tuple[Casts, dict[str, jax.Array]]:
        """Casts the first `by_row` planes by row, and any by column.

        A plane's `evening` is its rows' factors, and whether it is divided by them. The first pass
        also makes the `extras`, and is left out if there are `maxima` already.
        """
        operands = {f"evening{p}": factors for p, (factors, _) in enumerate(evening)}
        attributes: Any = dict(divides=[x for _, x in evening], rows_too=bool(by_row))
        rows = (*self.stack, self.rows)
        skipped = -(-math.prod(rows) // 4) * 8 if by_row else 0
        first: Any = dict(maxima=maxima)
        if maxima is None:
            like = _Type((skipped + math.prod(self.groups) * sum(widths),), jnp.bfloat16)
            first = self.call("maxima", dict(extras or {}, maxima=like), operands, **attributes)
        operands["maxima"] = self._agreed(first["maxima"], skipped)

        padded = -(-self.rows // _ALIGNMENT) * _ALIGNMENT
        results = dict(row_factors=_Type(rows, jnp.float32) if by_row else None)
        for p, (width, wanted) in enumerate(zip(widths, by_column, strict=True)):
            results[f"by_row{p}"] = _Type((*rows, width), CODE) if p < by_row else None
            results[f"by_column{p}"] = _Type((*self.stack, width, padded), CODE) if wanted else None
            results[f"factors{p}"] = _Type((*self.groups, width), jnp.float32) if wanted else None
        found = self.call("codes", results, operands, column_powers=powers, **attributes)
        return Casts(
            [Quantized(found[f"by_row{p}"], found["row_factors"]) for p in range(by_row)],
            [
                Quantized(found[f"by_column{p}"][..., : self.rows], found[f"factors{p}"])
                for p, wanted in enumerate(by_column)
                if wanted
            ],
        ), first

    def _agreed(self, maxima: jax.Array, skipped: int) -> jax.Array:
        """Across the devices. The first `skipped` hold the rows' maxima, as float32."""
        if not (self.sheet.row_axes or (skipped and self.sheet.column_axes)):
            return maxima
        rows, columns = jnp.split(maxima.ravel().view(jnp.uint16), [skipped])
        if skipped:
            rows = self.sheet.along_rows(rows.view(jnp.uint32)).view(jnp.uint16)
        columns = self.sheet.along_columns(columns.view(jnp.bfloat16)).view(jnp.uint16)
        return jnp.concatenate([rows, columns]).view(jnp.bfloat16)


def _of_arrays(sheet: Sheet, arrays: Sequence[jax.Array]) -> _Cast:
    operands: Any = {f"array{i}": x for i, x in enumerate(arrays)}
    operands["order"] = sheet.sorted and sheet.sorted.tokens
    return _Cast("fp8", sheet, arrays[0].shape, operands, parts=len(arrays))


def cast_input(sheet: Sheet, x: jax.Array, by_row: bool, by_column: bool) -> Casts:
    cast, width = _of_arrays(sheet, [x]), x.shape[1]
    results = dict(
        codes0=_Type((cast.rows, width), CODE) if by_row else None,
        factors0=_Type((cast.rows,), jnp.float32),
        maxima=_Type((*cast.groups, width), jnp.bfloat16) if by_column else None,
    )
    found: Any = cast.by_rows(1, results)
    rows = [Quantized(found.get("codes0"), found["factors0"])]
    if not by_column:
        return Casts(rows, [])
    columns, _ = cast.by_tiles(
        [width], 0, [True], [(rows[0].factors, False)], maxima=found["maxima"]
    )
    return Casts(rows, columns.by_column)


def cast_weights(sheet: Sheet, matrices: Sequence[jax.Array], by_row: bool) -> Casts:
    count, widths = len(matrices), [matrix.shape[-1] for matrix in matrices]
    plan: Any = widths, by_row * count, [True] * count, [(None, False)] * count
    return _of_arrays(sheet, matrices).by_tiles(*plan, powers=False)[0]


def cast_cotangents(
    sheet: Sheet, dys: Sequence[jax.Array], by_row: bool, evening: jax.Array | None
) -> Casts:
    count, widths = len(dys), [dy.shape[-1] for dy in dys]
    plan: Any = widths, by_row * count, [evening is not None] * count, [(evening, True)] * count
    return _of_arrays(sheet, dys).by_tiles(*plan)[0]


def _of_layer(sheet: Sheet, layer: Hidden, like: jax.Array, biased: bool, **operands: Any) -> _Cast:
    whole: Any = _Type(layer.shape, like.dtype)
    dropout, attributes = settings(layer.shard, layer.drop, whole, layer.activation)
    attributes |= dict(biased=biased, unsorted=math.prod(layer.shape[:-1]))
    operands["order"] = sheet.sorted and sheet.sorted.order
    return _Cast("fp8_hidden", sheet, like.shape, operands | dropout, **attributes)


def hidden(
    sheet: Sheet,
    layer: Hidden,
    products: Sequence[jax.Array],
    biases: Sequence[jax.Array | None],
    *,
    saves: bool,
    plain: bool = False,
) -> tuple[Any, list[Quantized]]:
    operands: Any = dict(zip("zg", [*products, None], strict=False))
    for name, bias in zip(("bias", "gate_bias"), biases, strict=True):
        operands[name] = None if bias is None else bias.astype(jnp.float32)
    z, planes = products[0], 1 + len(products)
    cast = _of_layer(sheet, layer, z, any(bias is not None for bias in biases), **operands)
    results: Any = dict(plain=z if plain else None)
    for p in range(plain, planes if saves else 1):
        rows = math.prod(layer.shape[:-1]) if p else cast.rows
        results[f"codes{p}"] = _Type((rows, z.shape[1]), CODE)
        results[f"factors{p}"] = _Type((rows,), jnp.float32)
    found = cast.by_rows(planes, results)

    def plane(p: int) -> Quantized:
        return Quantized(found[f"codes{p}"], found[f"factors{p}"])

    return found["plain"] if plain else plane(0), [plane(p) for p in range(1, planes) if saves]


def hidden_backward(
    sheet: Sheet,
    layer: Hidden,
    above: jax.Array,
    saved: Sequence[Quantized],
    wanted: Wanted,
    weights: jax.Array | None = None,
) -> Gradients:
    operands: Any = dict(above=above, g=None)
    operands["weights"] = None if weights is None else weights.astype(jnp.float32)
    for name, (codes, factors) in zip("zg", saved, strict=False):
        operands |= {name: codes, f"{name}_factors": factors}
    cast = _of_layer(sheet, layer, above, wanted.sums, **operands)
    count, width = len(saved), above.shape[1]
    sums = _Type((-(-cast.rows // GROUP_ROWS), width), jnp.float32) if wanted.sums else None
    extras: Any = {f"sums{p}": sums for p in range(count)} | dict(shares=None)
    if weights is not None:
        extras["shares"] = _Type((-(-width // _SHARE_COLUMNS), *weights.shape), jnp.float32)
    evening = [(wanted.by_column, True)] * count + [(wanted.value, False)]
    by_column = [factors is not None for factors, _ in evening]
    plan: Any = [width] * (count + 1), wanted.by_row * count, by_column, evening
    casts, found = cast.by_tiles(*plan, extras=extras)
    value = [casts.by_column.pop()] if by_column[-1] else []

    def total(by_tile: jax.Array) -> jax.Array:
        if sheet.sorted is None:
            return by_tile.sum(0)
        return tiles.sums(by_tile, jnp.diff(sheet.sorted.bounds) // GROUP_ROWS)

    shares = None
    if sheet.sorted is not None and weights is not None:
        shares = jnp.where(sheet.sorted.places < 0, 0, found["shares"].sum(0))
    totals = [total(found[f"sums{p}"]) for p in range(count) if wanted.sums]
    return Gradients(casts, value, totals, shares)


def _operands(lefts: Sequence[Quantized], rights: Sequence[Quantized]) -> tuple[Any, Any]:
    """What the product's handlers read, and their attributes."""

    def padded(codes: jax.Array) -> jax.Array:
        return jnp.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % _ALIGNMENT)])

    summed = len(lefts) > 1
    operands = dict(row_factors=lefts[0].factors)
    operands |= {f"left{i}": padded(left.codes) for i, left in enumerate(lefts)}
    operands |= {f"right{i}": padded(right.codes) for i, right in enumerate(rights)}
    operands |= {f"factors{i}": x.factors for i, x in enumerate(rights[:1] if summed else rights)}
    return operands, dict(rights=len(rights), summed=summed)


def _slices(rows: int, widths: Sequence[int], steps: int) -> int:
    """Into how many parts to cut the terms, so that a small result has work for the whole GPU."""
    pairs = min((device.core_count for device in extension.devices()), default=132) // 2
    count = math.ceil(rows / _PAIR) * sum(math.ceil(width / _PAIR) for width in widths)

    def cost(slices: int) -> float:
        """In steps. A tile costs two besides, and reading a part of it again a tenth of one."""
        adding = 0.1 * count * slices if slices > 1 else 0
        return math.ceil(count * slices / pairs) * (steps / slices + 2) + adding

    least = math.ceil(steps / _MOST_STEPS)
    return min(range(least, max(least, min(steps // 8, least + 15)) + 1), key=cost)


def _multiply(
    lefts: Sequence[Quantized], rights: Sequence[Quantized], bounds: jax.Array | None = None
) -> list[jax.Array]:
    operands, attributes = _operands(lefts, rights)
    rows = len(lefts[0].codes)
    widths = [len(right.codes) for right in (rights[:1] if len(lefts) > 1 else rights)]
    steps = sum(-(-left.codes.shape[1] // _STEP) for left in lefts)
    slices = _slices(rows, widths, steps) if bounds is None else len(bounds) - 1
    results = {f"result{i}": _Type((slices, rows, n), jnp.bfloat16) for i, n in enumerate(widths)}
    found = extension.call(
        "fp8_product",
        dict(results, counter=_Type((1,), jnp.int32)),
        dict(operands, bounds=bounds),
        slices=slices,
        **attributes,
    )
    if bounds is not None:
        return [found[name] for name in results]
    # Added term by term, since XLA fuses that into what reads it, and a reduction it would not.
    parts = ([part.astype(jnp.float32) for part in found[name]] for name in results)
    return [tiles.total(each).astype(jnp.bfloat16) for each in parts]


def products(left: Quantized, rights: Sequence[Quantized], dtype: Any) -> list[jax.Array]:
    return [y.astype(dtype) for y in _multiply([left], rights)]


def sum_of_products(lefts: Sequence[Quantized], rights: Sequence[Quantized], dtype: Any) -> Any:
    return _multiply(lefts, rights)[0].astype(dtype)


def grouped_product(
    groups: Sorted, lefts: Sequence[Quantized], rights: Sequence[Quantized], dtype: Any
) -> jax.Array:
    operands, attributes = _operands(lefts, rights)
    rows = len(groups.order)
    results = dict(result0=_Type((rows, rights[0].codes.shape[1]), dtype))
    call = Groups(groups.bounds, rows).multiply
    return call("fp8_grouped_product", results, operands, **attributes)["result0"]


def outer_products(
    groups: Sorted, left: Quantized, rights: Sequence[Quantized], dtype: Any
) -> list[jax.Array]:
    return _multiply([left], rights, groups.bounds)
