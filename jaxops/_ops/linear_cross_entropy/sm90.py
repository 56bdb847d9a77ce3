"""The head on Hopper, with no pass over the logits. Calls `cuda/products/sm90/head*.cu`.

The first product stores exponentials of the logits, and gives their statistics. The gradient of
the logits is then those exponentials times a factor for each row, but for the label's entry. So
that entry is overwritten, and the factor goes into the smaller matrix of the other two products.

Label smoothing needs the sum of a row's logits, and adds one number to all of their gradients. Both
come from the sum of the kernel's columns.

Entropy makes the factor a linear function of the logit. That is known before the backward pass
makes the logits again, so the product applies it to what it stores.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import extension, layout
from jaxops._core.plan import Shard
from jaxops._core.products import product
from jaxops._ops.cross_entropy.cuda import statistics_and_spread
from jaxops._ops.cross_entropy.xla import Statistics, own_classes, through_cap, tilt_of, times
from jaxops._ops.linear_cross_entropy.head import Chunk, Head, Needs
from jaxops._ops.linear_cross_entropy.projection import OVER_ROWS, Arrays, Projection
from jaxops._ops.product import cuda as products
from jaxops._ops.product import hopper

_TILE_CLASSES = 256
_ALIGNMENT = 8  # elements, for TMA and cuBLAS
# With fewer, the other classes weigh about as much as the label, and they are rounded twice.
_MIN_CLASSES = 512
# Bounds a row's factor from below and its label's entry from above, with room for x and the kernel.
_RANGE = 2.0**80


def obstacle(shard: Shard, kernel: jax.Array, needs: Needs) -> str | None:
    """Why the fused product cannot take the call, if it cannot."""
    width, classes = kernel.shape
    conditions = {
        "a Hopper GPU": extension.capability() == (9, 0),
        f"the range of bfloat16, and x is {kernel.dtype}": kernel.dtype == jnp.bfloat16,
        f"a width that is a multiple of {_ALIGNMENT}, got {width}": width % _ALIGNMENT == 0,
        f"from {_MIN_CLASSES} to 2**30 classes on each device, got {classes}": _MIN_CLASSES
        <= classes
        <= 2**30,
        # The sum of capped logits is not linear in x.
        "label_smoothing or logits_soft_cap to be off": not (needs.smoothed and needs.cap),
        "a temperature without a gradient": not needs.sharpness_gradient,
        "vmap's items to share their parameters, and the gradients of those": shard.items == 1,
    }
    return next(
        (f"the fused product needs {need}." for need, met in conditions.items() if not met), None
    )


class FusedProjection(Projection):
    """Makes its products with our kernel. It pads the classes to a multiple of 8."""

    def __init__(self, kernel: jax.Array, **parameters: Any) -> None:
        super().__init__(kernel, **parameters, alignment=_ALIGNMENT)
        self.columns = self.table.shape[0]
        self.tiles = -(-self.columns // _TILE_CLASSES)

    def multiply(
        self,
        handler: str,
        x: jax.Array,
        results: dict[str, Any],
        operands: dict[str, Any],
        sampled: bool = False,
        **attributes: Any,
    ) -> Arrays:
        """`x` comes divided by its gains. If `sampled`, it also passes the kernel's first tile."""

        def call(transposed: bool) -> Arrays:
            matrices = dict(x=x, kernel=self.table if transposed else self.kernel)
            if sampled:
                axis = 0 if transposed else 1
                matrices["sample"] = lax.slice_in_dim(matrices["kernel"], 0, _TILE_CLASSES, 1, axis)
            operands_too = matrices | operands
            return hopper.call(handler, results, operands_too, transposed=transposed, **attributes)

        return layout.either(self.transposed, call)

    def times_kernel(self, a: jax.Array, along: int, dtype: Any) -> jax.Array:
        if not products.keeps_up(len(a), a.shape[1:], [self.kernel.shape[1 - along]]):
            return super().times_kernel(a, along, dtype)

        def call(transposed: bool) -> jax.Array:
            matrix = self.table if transposed else self.kernel
            return products.multiply([a], [matrix], transposed != bool(along), dtype)[0]

        return layout.either(self.transposed, call)

    def table_part(self, x: jax.Array, dlogits: jax.Array) -> Any:
        """A chunk's part of the table's gradient, as `over_chunks` takes it."""
        if not products.keeps_up(self.columns, [len(x)], x.shape[1:]):
            return product(dlogits, x, OVER_ROWS, jnp.float32)
        return lambda total: products.over_rows(dlogits, [x], jnp.float32, total)[0]


def divided_by_gains(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`x` over its gains: for each row, a power of two that brings its logits into float16."""
    largest = abs(x).max(-1, keepdims=True).astype(jnp.float32)
    power = (largest.view(jnp.int32) & 0x7F800000).view(jnp.float32)
    gains = jnp.clip(power / 16, 256, 2.0**120)
    return x * (1 / gains).astype(x.dtype), gains


class Exponentials(NamedTuple):
    """What the first product leaves of a chunk."""

    values: jax.Array  # exp(logit - peak) / unit, times the cap's slope and the row's line
    unit: jax.Array
    statistics: jax.Array  # of this shard's classes


class ExponentialHead(Head):
    """It always sums the kernel's gradient as (classes, width)."""

    absorbs_scale = True
    projection: FusedProjection

    def __init__(self, shard: Shard, projection: FusedProjection, needs: Needs) -> None:
        super().__init__(shard, projection, needs.cap)
        self._column_sum = None
        if needs.smoothed:
            self._column_sum = layout.either(projection.transposed, self._sum_columns)

    def _sum_columns(self, transposed: bool) -> jax.Array:
        matrix, axis = (self.projection.table, 0) if transposed else (self.projection.kernel, 1)
        return matrix.sum(axis, jnp.float32)[None]

    def logit_bytes(self, keep: bool) -> float:
        return 2 if keep else 16 / _TILE_CLASSES

    def summarize(
        self,
        chunk: Chunk,
        *,
        keep: bool = False,
        spread: bool = False,
        ahead: tuple[jax.Array, jax.Array] | None = None,
    ) -> tuple[jax.Array, Any]:
        rows, projection = chunk.x.shape[0], self.projection
        tiles = jax.ShapeDtypeStruct((projection.tiles, rows, 2), jnp.float32)
        results = statistics_and_spread((rows,), spread) | dict(
            values=jax.ShapeDtypeStruct((rows, projection.columns), jnp.bfloat16) if keep else None,
            unit=jax.ShapeDtypeStruct((rows, 1), jnp.float32),
            tiles=jax.ShapeDtypeStruct((1 + projection.tiles, rows, 2), jnp.float32),
            tile_spreads=tiles if spread else None,
        )
        x, gains = divided_by_gains(chunk.x)
        operands = dict(
            gains=gains,
            bias=projection.bias,
            labels=own_classes(self.shard, chunk.labels, self.classes),
            sharpness=chunk.sharpness,
            lines=ahead and _lines(*ahead),
        )
        found = projection.multiply(
            "head_exponentials",
            x,
            results,
            operands,
            sampled=True,
            classes=self.classes,
            cap=self.cap or 0.0,
        )
        kept = Exponentials(*(found[name] for name in Exponentials._fields)) if keep else None
        if spread:
            return jnp.concatenate([found["statistics"], found["spread"]], -1), kept
        if self._column_sum is None:
            return found["statistics"], kept
        total = (chunk.x.astype(jnp.float32) * self._column_sum).sum(-1, keepdims=True)
        total += 0 if projection.bias is None else projection.bias.sum()
        return jnp.concatenate(Statistics.of(found["statistics"])._replace(total=total), -1), kept

    def gradients(
        self,
        chunk: Chunk,
        kept: Exponentials,
        statistics: jax.Array,
        cotangents: jax.Array,
        wanted: tuple[str, ...],
    ) -> Arrays:
        x, labels = chunk.x, own_classes(self.shard, chunk.labels, self.classes)
        own, whole, d = map(Statistics.of, (kept.statistics, statistics, cotangents))
        at_peak, at_label = d.mass, times(d.mass, share := jnp.exp(own.target - whole.peak))
        if (tilt := tilt_of(cotangents)) is not None:
            at_peak = _size_of_line(d.mass, tilt)
            at_label += times(tilt, times(share, whole.peak - own.target))
        at_peak, at_label = times(at_peak, jnp.exp(own.peak - whole.peak)), at_label + d.target
        target = own.target
        if (sharpness := chunk.sharpness) is not None:
            at_peak, at_label = times(at_peak, sharpness), times(at_label, sharpness)
            target /= sharpness
        at_label = jnp.where(own.weight != 0, through_cap(at_label, target, self.cap), 0)
        factor, scale, entry = _factors(at_peak, at_label, kept.unit)
        values = extension.call(
            "head_gradient_rows",
            dict(mended=kept.values),
            dict(
                values=kept.values,
                labels=jnp.where(own.weight != 0, labels, -1),
                entries=entry,
                scales=jnp.where(jnp.isfinite(own.mass), scale, 0),
            ),
            aliases=dict(values="mended"),
        )["mended"]

        found = {}
        if "x" in wanted:
            found["x"] = times(factor, self.projection.times_kernel(values, 1, jnp.float32))
        if "kernel" in wanted:
            scaled = (factor * x.astype(jnp.float32)).astype(x.dtype)
            found["table"] = self.projection.table_part(scaled, values)
            found["label_terms"] = jnp.concatenate([entry, factor], -1)
        if "bias" in wanted:
            found["bias"] = (factor * values.astype(jnp.float32)).sum(0)[: self.classes]
        if self._column_sum is not None:
            if "x" in wanted:
                found["x"] += d.total * self._column_sum
            if "kernel" in wanted:
                found["every_column"] = (d.total * x.astype(jnp.float32)).sum(0, keepdims=True)
            if "bias" in wanted:
                found["bias"] += d.total.sum()
        return found

    def kernel_gradient(self, found: Arrays, x: jax.Array, labels: jax.Array) -> jax.Array:
        """Adds what rounding `factor * x` took from the labels' terms."""
        terms = found["label_terms"]
        labels = own_classes(self.shard, labels, self.classes).reshape(-1)
        labels = jnp.where(terms[:, 0] == 0, -1, labels)
        labels, order = lax.sort_key_val(labels, jnp.arange(len(labels), dtype=jnp.int32))
        mended = extension.call(
            "head_label_residuals",
            dict(mended=found["table"]),
            dict(gradient=found["table"], x=x, terms=terms, labels=labels, order=order),
            aliases=dict(gradient="mended"),
        )["mended"][: self.classes]
        return (mended if self._column_sum is None else mended + found["every_column"]).T


def _size_of_line(level: jax.Array, tilt: jax.Array) -> jax.Array:
    return abs(level) + abs(tilt)


def _lines(statistics: jax.Array, cotangents: jax.Array) -> jax.Array:
    """Each row's peak, then the level and the tilt of its factor, with their size taken out."""
    level, tilt = Statistics.of(cotangents).mass, cotangents[..., -1:]
    size = _size_of_line(level, tilt)
    line = (jnp.where(size > 0, x / size, 0) for x in (level, tilt))
    return jnp.concatenate([Statistics.of(statistics).peak, *line], -1)


def _factors(
    at_peak: jax.Array, at_label: jax.Array, unit: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each row's factor, the scale of its exponentials, and its label's entry.

    It takes the gradients of the row's largest logit and of its label's. The scale is 1, which
    saves a pass over the row, unless the factor or the entry would then be out of range.
    """
    factor, size = times(at_peak, unit), jnp.maximum(abs(at_peak), abs(at_label))
    extreme = (size > 0) & (abs(factor) < jnp.maximum(size, 1) / _RANGE)
    scale = jnp.where(extreme, at_peak / size * unit, 1)
    factor = jnp.where(extreme, size, factor)
    # The label's term is often most of the gradient, so the factor absorbs its rounding.
    entry = jnp.where(at_label == 0, 0, at_label / factor)
    entry = lax.reduce_precision(entry, exponent_bits=8, mantissa_bits=7)
    return jnp.where(entry == 0, factor, at_label / entry), scale, entry
