"""The recipe of fp8 products: e4m3 codes, and a factor for each row and column of the result.

The forward product's factors bring a line's largest element to the largest code, which spares the
outliers of language models their rounding. All others are powers of two, so that their codes hardly
depend on how a sum is cut into shards and chunks.

The weights' gradient sums over rows, and a factor for each column alone would lose the small rows.
So the rows are evened first: the input's are multiplied by their forward factors, as powers of two,
and the cotangent's are divided by those.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

CODE = jnp.float8_e4m3fn
_LARGEST_CODE = 448.0
_LEAST_SIZE = 2.0**-116  # Its factor and that factor's inverse are normal numbers.
_EXPONENT_BITS = 0x7F800000  # of float32


class Quantized(NamedTuple):
    """Lines of codes, each to be divided by its factor. The terms of a product come last."""

    codes: jax.Array
    factors: jax.Array


class Casts(NamedTuple):
    """Of some arrays. Those by row share their factors, and those by column are transposed."""

    by_row: list[Quantized]
    by_column: list[Quantized]


def sizes(x: jax.Array) -> jax.Array:
    """As integers, NaN is the greatest size on every platform, and between devices too."""
    return abs(x.astype(jnp.float32)).view(jnp.uint32)


def factors(largest: jax.Array, power: bool) -> jax.Array:
    """From the lines' greatest `sizes`. It is NaN for a line that holds a NaN or an infinity."""

    # With bfloat16's bits on both sides, no quotient is near a tie, so any division gives the same.
    def rounded(x: jax.Array) -> jax.Array:
        return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)

    largest = largest.view(jnp.float32)
    found = rounded(_LARGEST_CODE / rounded(jnp.maximum(largest, _LEAST_SIZE)))
    found = jnp.where(jnp.isfinite(largest), found, jnp.nan)
    return power_of_two(found) if power else found


def power_of_two(factors: jax.Array) -> jax.Array:
    """Rounds down."""
    powers = (factors.view(jnp.uint32) & _EXPONENT_BITS).view(jnp.float32)
    return jnp.where(jnp.isnan(factors), factors, powers)


def cast(x: jax.Array, factors: jax.Array) -> jax.Array:
    """The codes. Without the barrier, XLA may drop a cast that a wider one follows."""
    return lax.optimization_barrier((x.astype(jnp.float32) * factors).astype(CODE))


@jax.custom_jvp
def constant(x: Any) -> Any:
    """Only codes are saved, so a second derivative would lack the terms that go through them."""
    return x


@constant.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError("fp8 products have no second derivatives. Pass quantize=None.")
