"""XLA's matrix products, kept to their float32 sums."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import checks, slices
from jaxops._core.plan import is_symbolic

Summed = tuple[Sequence[int], Sequence[int]]  # the dimensions of each operand
_TINY = 100  # XLA's xla_gpu_gemm_rewrite_size_threshold


def product(
    a: jax.Array,
    b: jax.Array,
    summed: Summed | None = None,
    dtype: Any = None,
    out_sharding: Any = None,
) -> jax.Array:
    """`a @ b`, or the sum over these dimensions, rounded once to `dtype` or else to that of `a`."""
    summed, dtype = summed or ((a.ndim - 1,), (0,)), dtype or a.dtype
    # On a GPU, XLA turns a product with a vector into terms that it rounds to the result's dtype.
    thin = any(map(_may_be_vector, (a, b), summed))
    wide = checks.compute_dtype(dtype) if thin else dtype
    # It multiplies the terms of a tiny product in float16, where they may overflow.
    if a.dtype in (jnp.float16, jnp.float8_e4m3fn) and _may_be_tiny((a, b)):
        a, b, wide = a.astype(jnp.float32), b.astype(jnp.float32), checks.compute_dtype(dtype)
    a, b, numbers = slices.for_cublas(a), slices.for_cublas(b), (summed, ((), ()))
    y = lax.dot_general(a, b, numbers, preferred_element_type=wide, out_sharding=out_sharding)
    return y.astype(dtype)


def _may_be_vector(x: jax.Array, summed: Sequence[int]) -> bool:
    """Also once the compiler has shared it out among the devices."""
    kept = [size for dim, size in enumerate(x.shape) if dim not in summed]
    return is_symbolic(kept) or math.prod(kept) <= _devices(x)


def _may_be_tiny(arrays: Sequence[jax.Array]) -> bool:
    sizes = (math.prod(n for n in x.shape if not is_symbolic([n])) for x in arrays)
    return sum(sizes) < _TINY * max(map(_devices, arrays))


def _devices(x: jax.Array) -> int:
    return max(jax.device_count(), jax.typeof(x).sharding.mesh.size)
