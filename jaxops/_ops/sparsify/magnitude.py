"""Magnitudes as integers, so that NaN and subnormal numbers compare alike on every device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops._core import checks


def magnitudes(x: jax.Array) -> jax.Array:
    """The bits of `|x|` in its compute dtype. All NaNs get one value, just above infinity's."""
    # The sign goes first: XLA would otherwise skip a rounding that `x` has just been through.
    bits = _bits(x)
    unsigned = lax.bitcast_convert_type(bits & np.iinfo(bits.dtype).max, x.dtype)
    wide = checks.compute_dtype(x.dtype)
    return jnp.minimum(_bits(unsigned.astype(wide)), _nan(wide))


def bound(threshold: ArrayLike, like: Any) -> jax.Array:
    """The least magnitude that reaches the threshold, for arrays of dtype `like`."""
    wide = checks.compute_dtype(like)
    if (number := checks.scalar("threshold", threshold)) is None:
        traced = lax.stop_gradient(jnp.asarray(threshold, wide))
        return jnp.where(traced < 0, 0, magnitudes(traced))
    if not number >= 0:
        raise ValueError(f"threshold must be 0 or more, got {number}. It is compared with |x|.")
    with np.errstate(over="ignore"):
        bits = np.asarray(abs(number), wide).view(_integer(wide))
    return jnp.asarray(np.maximum(bits, number > 0))  # A tiny threshold still leaves out zeros.


def _integer(dtype: Any) -> np.dtype[Any]:
    return np.dtype(f"int{8 * np.dtype(dtype).itemsize}")


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, _integer(x.dtype))


def _nan(dtype: Any) -> Any:
    return np.asarray(np.inf, dtype).view(_integer(dtype)) + 1
