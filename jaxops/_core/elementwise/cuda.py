"""The Python side of the CUDA skeleton in `cuda/common/elementwise.cuh`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.backend import UnsupportedError

_BLOCK_WIDTH = 256  # the elements that one warp covers
_ROW_LANES = 8
_TARGET_BLOCKS = 2048


def same_or_float32(x: jax.Array | None, dtype: Any) -> jax.Array | None:
    """Kernels take side operands in the main array's dtype or in float32, which holds the rest."""
    return x if x is None or x.dtype == dtype else x.astype(jnp.float32)


def row_vector(x: jax.Array | None, dtype: Any) -> jax.Array | None:
    """An operand as `RowVector::read` takes it."""
    if x is not None and x.size >= 2**31:
        raise UnsupportedError(f"a bias must have under 2**31 elements, got {x.size}. Split it.")
    return same_or_float32(x, dtype)


def partial_sums(shape: Sequence[int]) -> jax.ShapeDtypeStruct:
    """The buffer in which `map_and_sum_columns` leaves its sums. Its shape sets the launch.

    The array is viewed as rows of `period` elements, a whole number both of real rows and of
    32-byte sectors. So each thread keeps to eight columns and to aligned loads, at any width.
    """
    width, size = shape[-1], math.prod(shape)
    period = math.lcm(width, 16)
    if period % _BLOCK_WIDTH:
        period *= -(-8 * _BLOCK_WIDTH // period)  # so that few lanes of the last warp idle
    rows, across = -(-size // period), -(-period // _BLOCK_WIDTH)
    groups = min(-(-_TARGET_BLOCKS // across), -(-rows // (4 * _ROW_LANES)))
    return jax.ShapeDtypeStruct((groups, period), jnp.float32)


def finish_sums(partial: jax.Array, width: int) -> jax.Array:
    """The column sums, from a filled `partial_sums` buffer."""
    return partial.reshape(-1, width).sum(0)
