"""Groups of any sizes as tiles of one size, which XLA's batched products can take.

Each group has a tile of its own for its first rows, so that one product reads the matrices where
they lie. Its other rows fill spare tiles, each of which gets a copy of its group's matrix. However
the rows fall, `rows / size` spare tiles are enough. So no shape and no loop depends on the data,
and the tiles hold at most twice the rows.

Nothing here adds floats with a scatter, whose order on a GPU changes from run to run.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import checks
from jaxops._core.plan import is_symbolic

# The bytes of a spare tile's matrix and of its gradient take about as long as this many rows'
# arithmetic, by an H100's ratio of the two speeds.
_ROWS_PER_COPY = 640
_BUNDLE = 4  # the tiles that one level of `sums` adds up


@jax.jit
def take(values: jax.Array, index: jax.Array) -> jax.Array:
    """`values[index]`, with zeros wherever the index is negative or past the end."""
    return values.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class Batch:
    """The tiles of one batched product."""

    rows: jax.Array  # (tiles, size): the row in each place, or -1 for padding
    groups: jax.Array | None  # (tiles,), or None if tile `i` is that of group `i`
    counts: jax.Array  # how many of the tiles each group has

    @classmethod
    def of(cls, starts: jax.Array, sizes: jax.Array, order: jax.Array | None, size: int) -> Self:
        """The first tile of each group."""
        return cls(_rows(starts, sizes, order, size), None, jnp.ones_like(sizes))

    @classmethod
    def of_the_rest(
        cls,
        starts: jax.Array,
        sizes: jax.Array,
        order: jax.Array | None,
        size: int,
        tiles: int,
        skip: int,
    ) -> Self:
        """So many `tiles`, for all but the first `skip` of each group."""
        counts = jnp.maximum((sizes + (size - 1)) // size - skip, 0)
        group, nth = _spread(counts, tiles)
        first = (nth + skip) * size
        rows = _rows(take(starts, group) + first, take(sizes, group) - first, order, size)
        return cls(rows, group, counts)

    def of_groups(self, values: jax.Array) -> jax.Array:
        """For each tile, its group's entry of `values`."""
        return values if self.groups is None else values.at[self.groups].get(mode="clip")

    def without_padding(self, tiles: jax.Array) -> jax.Array:
        """Zeroes the padding, where a bias or a matrix's NaN would otherwise show."""
        return jnp.where(self.rows[..., None] >= 0, tiles, 0)

    def times(
        self, tiles: jax.Array, matrices: jax.Array, *, transpose: bool = False, **options: Any
    ) -> jax.Array:
        """Each tile times its group's matrix."""
        return _product(tiles, self.of_groups(matrices), 2, 2 if transpose else 1, **options)

    def by_group(self, values: jax.Array) -> jax.Array:
        """Adds up a value for each tile into one for each group."""
        return values if self.groups is None else sums(values, self.counts)


def cut(
    starts: jax.Array, sizes: jax.Array, rows: int, order: jax.Array | None = None
) -> list[Batch]:
    """Tiles for groups that lie at `starts` among so many rows, or among the rows in `order`."""
    groups = len(sizes)
    size, spares, own = _shape(rows, groups)

    batches = [Batch.of(starts, sizes, order, size)] if own else []
    if spares:
        batches.append(Batch.of_the_rest(starts, sizes, order, size, spares, own))
    return batches


def collect(
    batches: Sequence[Batch], tiles: Sequence[jax.Array], shape: Sequence[int]
) -> jax.Array:
    """Puts the tiles' rows back in order, as an array that starts with `shape`.

    A row that is in no group is zero.
    """

    def one(batch: Batch, values: jax.Array) -> jax.Array:
        rows = batch.rows.ravel()
        places = jnp.full(math.prod(shape), -1, jnp.int32).at[rows]
        numbers = lax.iota(jnp.int32, rows.size)
        found = places.set(numbers, mode="drop", wrap_negative_indices=False)
        return take(lax.collapse(values, 0, 2), found.reshape(shape))

    return total(list(map(one, batches, tiles)))


def outer(
    batches: Sequence[Batch],
    pairs: Sequence[Sequence[jax.Array]],
    dtype: Any,
    precision: Any = None,
) -> jax.Array:
    """For each group, `left.T @ right` over its rows, given the two for each batch."""
    wide = checks.compute_dtype(pairs[0][0].dtype)
    products = [_product(left, right, 1, 1, wide, precision) for left, right in pairs]
    # XLA would have one batch's product add the other's sums, which costs two more passes.
    return total(list(map(Batch.by_group, batches, lax.optimization_barrier(products)))).astype(
        dtype
    )


def total(terms: Sequence[jax.Array]) -> jax.Array:
    """Their sum, in order."""
    return functools.reduce(operator.add, terms)


def _rows(starts: jax.Array, sizes: jax.Array, order: jax.Array | None, size: int) -> jax.Array:
    places = lax.iota(jnp.int32, size)[None]
    found = starts[:, None] + places
    found = found if order is None else order.at[found].get(mode="clip")
    return jnp.where(places < sizes[:, None], found, -1)


def _shape(rows: int, groups: int) -> tuple[int, int, int]:
    """The rows in a tile, the number of spare tiles, and how many each group has of its own."""
    if is_symbolic([rows]):
        return rows // groups + 1, groups - 1, 1
    if groups == 1:
        return rows, 0, 1
    if rows < groups:  # Most matrices are not needed at all.
        return 1, rows, 0
    # Padding costs `groups * size` rows, and the copies `_ROWS_PER_COPY * rows / size`.
    mean = rows // groups
    size = min(mean, math.isqrt(_ROWS_PER_COPY * mean))
    size -= size % 2 ** max(size.bit_length() - 3, 0)  # such as 768 or 1024, to fit a GPU's blocks
    return size, (rows - 1) // size, 1


def _spread(counts: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """For runs laid end to end: the run at each place, and how far into that run the place is.

    After the last run, the run's number is `len(counts)`.
    """
    ends, places = jnp.cumsum(counts, dtype=jnp.int32), lax.iota(jnp.int32, length)
    run = jnp.searchsorted(ends, places, side="right", method="compare_all")
    return run, places - take(ends - counts, run)


@jax.jit
def sums(values: jax.Array, counts: jax.Array) -> jax.Array:
    """The sum of each run of `values`, in a fixed order and with work that is linear in them."""

    def few(firsts: jax.Array, lengths: jax.Array, most: int) -> jax.Array:
        return total([take(values, jnp.where(i < lengths, firsts + i, -1)) for i in range(most)])

    starts = jnp.cumsum(counts, dtype=jnp.int32) - counts
    if len(values) <= 2 * _BUNDLE:
        return few(starts, counts, len(values))
    # A run is whole bundles and a rest. The bundles' sums are runs again, and there are fewer.
    bundles = counts // _BUNDLE
    run, nth = _spread(bundles, len(values) // _BUNDLE)
    in_run = take(bundles, run)
    merged = few(take(starts, run) + nth * _BUNDLE, in_run * _BUNDLE, _BUNDLE)
    at_first = sums(merged, jnp.where(nth == 0, in_run, 0))
    firsts = jnp.where(bundles > 0, jnp.cumsum(bundles, dtype=jnp.int32) - bundles, -1)
    return take(at_first, firsts) + few(starts + bundles * _BUNDLE, counts % _BUNDLE, _BUNDLE - 1)


def _product(
    a: jax.Array, b: jax.Array, a_dim: int, b_dim: int, dtype: Any = None, precision: Any = None
) -> jax.Array:
    """Tile by tile, summed in float32 and rounded once to `dtype` or else to that of `a`."""
    dtype, kept = dtype or a.dtype, (a.shape[3 - a_dim], b.shape[3 - b_dim])
    # On a GPU, XLA turns a product with a vector into terms that it rounds to the result's dtype.
    direct = dtype == a.dtype and not is_symbolic(kept) and 1 not in kept
    wide = dtype if direct else checks.compute_dtype(a.dtype)
    numbers = ((a_dim,), (b_dim,)), ((0,), (0,))
    return lax.dot_general(a, b, numbers, precision, wide).astype(dtype)
