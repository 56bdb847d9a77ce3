"""The public Bernoulli sampler."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import checks
from jaxops._core.backend import Backend
from jaxops._core.kernel import Kernel
from jaxops._core.plan import Result, Split
from jaxops._core.stream import make_stream
from jaxops._ops.bernoulli import cuda, pallas, xla

_SAMPLE = Kernel("bernoulli", xla=xla.sample, pallas=pallas.sample, cuda=cuda.sample)


def bernoulli(
    key: jax.Array,
    p: ArrayLike = 0.5,
    shape: int | Sequence[int] | None = None,
    *,
    dtype: DTypeLike = bool,
    offset: ArrayLike = 0,
    shard_spec: PartitionSpec | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """Samples that are true, or 1, with probability `p`.

    Args:
      key: a JAX random key.
      p: a number, or a float array that broadcasts to `shape`. Each sample takes 32 random bits
        whatever the dtype, or 53 for a float64 array. In an array, values below 0 and NaN
        never give true, and values above 1 always do.
      shape: the result's shape; by default that of `p`.
      dtype: bool or a float dtype.
      offset, shard_spec, backend: as in `dropout`.
      out_sharding: on an Explicit mesh, the result's sharding; by default that of `p`.
    """
    if isinstance(p, int | float | np.number):
        if not 0 <= float(p) <= 1:
            raise ValueError(f"p must lie in [0, 1], got {p}. It is the probability of true.")
        p = float(p) if isinstance(p, int) else p
    p = lax.stop_gradient(checks.floating("p", p))
    if jax.typeof(p).weak_type:
        p = p.astype(jnp.float32)  # so that a Python number gives the same samples under x64
    shape = p.shape if shape is None else checks.shape(shape)
    checks.broadcastable("p", p.shape, shape)
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if dtype not in (*checks.KERNEL_FLOATS, np.float64, np.bool_):
        raise TypeError(f"dtype must be bool or a float dtype, got {dtype}. Convert the result.")

    options = checks.options(backend, shard_spec, len(shape), out_sharding)
    dims = tuple(range(len(shape)))
    p = jnp.expand_dims(p, range(len(shape) - p.ndim))
    operands = dict(stream=make_stream(key, offset), p=Split(p, dims))
    drawn = np.dtype(bool) if dtype == np.float64 else dtype
    return _SAMPLE(options, operands, [Result(shape, drawn, dims)])[0].astype(dtype)
