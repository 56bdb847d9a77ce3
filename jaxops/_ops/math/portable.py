"""Float32 functions, built from the few primitives that every Pallas lowering has."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

_LN2 = math.log(2)
_LN2_HEAD = 0.693115234375  # its first 12 bits


def sign(x: Array) -> Array:
    return jnp.where(x > 0, 1, jnp.where(x < 0, -1, x))


def round_even(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def floor(x: Array) -> Array:
    nearest = round_even(x)
    return jnp.where(nearest > x, nearest - 1, nearest)


def to_int32(x: Array) -> Array:
    """Truncates and saturates, and takes NaN for 0."""
    inside = jnp.where(jnp.abs(x) < 2.0**31, x, 0).astype(jnp.int32)
    return jnp.where(x >= 2.0**31, 2**31 - 1, jnp.where(x <= -(2.0**31), -(2**31), inside))


def sqrt(x: Array) -> Array:
    estimate = x * lax.rsqrt(x)
    return jnp.where((x == 0) | (x == math.inf), x, 0.5 * (estimate + x / estimate))


def other_leg(x: Array) -> Array:
    """`sqrt(1 - x**2)`, without cancellation near 1."""
    return sqrt((1 - x) * (1 + x))


def sigmoid(x: Array) -> Array:
    small = jnp.exp(-jnp.abs(x))
    return jnp.where(x < 0, small, 1) / (1 + small)


def softplus(x: Array) -> Array:
    return jnp.maximum(x, 0) + _log1p(jnp.exp(-jnp.abs(x)))


def cosh(x: Array) -> Array:
    size = jnp.abs(x)
    whole, root = jnp.exp(size), jnp.exp(0.5 * size)
    # exp overflows before cosh does. The minimum keeps XLA from merging the two roots again.
    large = jnp.minimum(0.5 * root, jnp.finfo(x.dtype).max) * root
    return jnp.where(size < 80, 0.5 * whole + 0.5 / whole, large)


def sinh(x: Array) -> Array:
    return jnp.tanh(x) * cosh(x)


def asinh(x: Array) -> Array:
    size = jnp.abs(x)
    near = _log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return sign(x) * jnp.where(size > 2**12, jnp.log(size) + _LN2, near)


def acosh(x: Array) -> Array:
    near = _log1p(jnp.maximum(x - 1, 0) + sqrt((x - 1) * (x + 1)))
    return jnp.where(x > 2**12, jnp.log(x) + _LN2, jnp.where(x >= 1, near, math.nan))


def atanh(x: Array) -> Array:
    size = jnp.abs(x)
    return jnp.where(size <= 1, sign(x) * (0.5 * _log1p(2 * size / (1 - size))), math.nan)


def power(x: Array, y: Array) -> Array:
    """C's `pow`. `exp` multiplies the error of its argument by up to 88, so that has two parts."""
    size = jnp.abs(x)
    (log_head, log_rest), y_head = _long_log(size), _head(y)
    head, rest = y_head * log_head, (y - y_head) * log_head + y * log_rest
    total, rough = head + rest, y * jnp.log(size)
    precise = jnp.exp(total) * (1 + (head - total + rest))
    result = jnp.where(jnp.abs(rough) < 128, precise, jnp.exp(rough))
    result = jnp.where((y == 0) | (x == 1) | ((x == -1) & (jnp.abs(y) == math.inf)), 1, result)
    whole, even = round_even(y) == y, round_even(0.5 * y) == 0.5 * y
    result = jnp.where(even, result, jnp.where(whole & (_bits(x) < 0), -result, result))
    return jnp.where(whole, result, jnp.where((x < 0) & (size < math.inf), math.nan, result))


def _log1p(x: Array) -> Array:
    """For x >= 0. The maximum keeps XLA from simplifying away the rounding that is corrected."""
    rounded = jnp.maximum(1 + x, 1)
    return jnp.log(rounded) + jnp.where(x < 2**24, (x - (rounded - 1)) / rounded, 0)


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _head(x: Any) -> Array:
    """The first 12 bits of `x`. The product of two heads is exact."""
    return lax.bitcast_convert_type(_bits(x) & -(2**12), jnp.float32)


def _long_log(x: Array) -> tuple[Array, Array]:
    """`log(x)` to some 30 bits, as a head and a rest, for finite positive `x`."""
    subnormal = x < 2.0**-126
    bits = _bits(jnp.where(subnormal, x * 2.0**24, x))
    # x = 2**exponent * (1 + f), where 1 + f lies between sqrt(1 / 2) and sqrt(2).
    exponent = (bits - 0x3F3504F3) >> 23
    f = lax.bitcast_convert_type(bits - (exponent << 23), jnp.float32) - 1
    twos = jnp.where(subnormal, exponent - 24, exponent).astype(jnp.float32)
    # log(1 + f) = 2 * (s + s**3 / 3 + s**5 / 5 + ...)
    s = f / (2 + f)
    s_head, f_head, square = _head(s), _head(f), s * s
    s_rest = (f - 2 * s_head - s_head * f_head - s_head * (f - f_head)) / (2 + f)
    series: Any = 0.0
    for n in (11, 9, 7, 5, 3):
        series = (series + 1 / n) * square
    small = twos * (_LN2 - _LN2_HEAD) + 2 * (s_rest + s * series)
    head = _head(twos * _LN2_HEAD + 2 * s_head + small)
    return head, twos * _LN2_HEAD - head + 2 * s_head + small
