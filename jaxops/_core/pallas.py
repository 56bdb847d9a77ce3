"""What all Pallas kernels share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxops._core import checks
from jaxops._core.backend import UnsupportedError
from jaxops._core.plan import Shard


def check_dtypes(shard: Shard, *arrays: Any) -> None:
    """States the dtype limits of Pallas on the shard's platform."""
    arrays = (*arrays, *shard.results)
    checks.kernel_floats(*arrays)
    if shard.platform == "tpu" and any(x is not None and x.dtype == jnp.float16 for x in arrays):
        raise UnsupportedError("TPU kernels have no float16.")


def out_type(shape: Sequence[int], dtype: Any) -> jax.ShapeDtypeStruct:
    """The type of a kernel's output, in the form that Pallas needs inside a shard_map."""
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=jax.sharding.ManualAxisType())


def call(
    shard: Shard, kernel: Callable[..., None], results: Sequence[Any], **options: Any
) -> Callable[..., Sequence[jax.Array]]:
    """`pallas_call` for the shard's platform: interpreted on a CPU, and compiled elsewhere."""
    types = [out_type(result.shape, result.dtype) for result in results]
    return pl.pallas_call(kernel, types, interpret=shard.platform == "cpu", **options)
