"""What the functions of `xla` and `cuda` know of a shard. They take its arrays as matrices."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.partition import Axes
from jaxops._core.plan import Shard
from jaxops._ops.activation.choice import Activation
from jaxops._ops.activation.xla import Drop
from jaxops._ops.fp8.recipe import Casts
from jaxops._ops.ragged_dot.tiles import take


class Sorted(NamedTuple):
    """The choices of tokens, sorted by expert. Each expert's rows start at a multiple of a size."""

    order: jax.Array  # each row's choice, or -1 for padding
    places: jax.Array  # each choice's row, or -1: (..., k)
    bounds: jax.Array  # where each expert's rows start, and where the last one's end

    @classmethod
    def of(cls, own: jax.Array, order: jax.Array, sizes: jax.Array, multiple: int) -> Self:
        """From each choice's expert or -1, the choices in their order, and each expert's count."""
        starts = jnp.cumsum(sizes, dtype=jnp.int32) - sizes
        padded = -(-sizes // multiple) * multiple
        bounds = jnp.cumulative_sum(padded, dtype=jnp.int32, include_initial=True)
        numbers = lax.iota(jnp.int32, own.size)
        ranks = numbers.at[order].set(numbers, unique_indices=True, mode="promise_in_bounds")
        places = ranks.reshape(own.shape) + take(bounds[:-1] - starts, own)
        places = jnp.where(own < 0, -1, places)
        rows = (own.size + len(sizes) * (multiple - 1)) // multiple * multiple
        targets = jnp.full(rows, -1, jnp.int32).at[places.ravel()]
        return cls(targets.set(numbers, mode="drop", wrap_negative_indices=False), places, bounds)

    @property
    def tokens(self) -> jax.Array:
        """Each row's."""
        return self.order // self.places.shape[-1]

    def experts(self, step: int = 1) -> jax.Array:
        """That of every `step`-th row, or -1 after the last expert's rows."""
        rows = lax.iota(jnp.int32, self.order.shape[0] // step) * step
        found = jnp.searchsorted(self.bounds[1:], rows, side="right", method="compare_all")
        return jnp.where(rows < self.bounds[-1], found.astype(jnp.int32), -1)


@dataclasses.dataclass(frozen=True)
class Sheet:
    """With `sorted`, arrays of tokens are gathered, and each expert's columns have factors."""

    row_axes: Axes = ()  # of the mesh, that split the rows
    column_axes: Axes = ()
    sorted: Sorted | None = None
    rounds: bool = True  # Forward mode transposes the backward pass, which is linear without that.

    @classmethod
    def of(cls, shard: Shard, rows: Sequence[int], columns: Sequence[int], **more: Any) -> Self:
        """Its rows and columns are those dimensions of the kernel."""
        axes = (tuple(x for d in dims for x in shard.axes.get(d, ())) for dims in (rows, columns))
        return cls(*axes, **more)  # type: ignore[arg-type]

    def along_rows(self, sizes: jax.Array) -> jax.Array:
        """The greatest in each whole row, from this shard's."""
        return lax.pmax(sizes, self.column_axes) if self.column_axes else sizes

    def along_columns(self, sizes: jax.Array) -> jax.Array:
        return lax.pmax(sizes, self.row_axes) if self.row_axes else sizes


class Hidden(NamedTuple):
    """A hidden layer: `dropout(activation(z + bias))`, or gated by `g + gate_bias`."""

    shard: Shard
    shape: tuple[int, ...]  # of this shard of it, before sorting
    activation: Activation
    drop: Drop | None


class Wanted(NamedTuple):
    """What a hidden layer's backward pass is to make, and the factors that even its rows."""

    by_row: bool  # the gradients of `z` and `g`
    by_column: jax.Array | None  # the same, if there are the input's factors
    value: jax.Array | None  # the layer's value by column, if there are its factors
    sums: bool  # of the gradients, down the columns


class Gradients(NamedTuple):
    """What it has made. Each list is empty if not wanted."""

    casts: Casts
    value: list[Any]
    sums: list[jax.Array]
    weights: jax.Array | None  # the routing weights' gradient
