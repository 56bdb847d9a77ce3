"""Runs an entry of the table on each backend."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import checks, extension
from jaxops._core.backend import Backend
from jaxops._core.elementwise.tiles import map_tiles
from jaxops._core.kernel import Kernel
from jaxops._core.plan import Result, Shard, Split
from jaxops._core.positions import Positions
from jaxops._ops.math import portable
from jaxops._ops.math.table import TABLE


def floats(**operands: ArrayLike) -> tuple[list[jax.Array], Any]:
    """The operands as arrays, and the dtype of the first array, which Python numbers take too."""
    arrays = [
        checks.floating(name, float(x) if isinstance(x, int) else x) for name, x in operands.items()
    ]
    dtype = min(arrays, key=lambda x: jax.typeof(x).weak_type).dtype
    return [x.astype(dtype) if jax.typeof(x).weak_type else x for x in arrays], dtype


def evaluate(
    name: str, arrays: Sequence[jax.Array], dtype: DTypeLike, backend: Backend | None
) -> jax.Array:
    """The op `name` of arrays that broadcast together, rounded to `dtype`."""
    try:
        shape = jnp.broadcast_shapes(*(x.shape for x in arrays))
    except ValueError:
        raise ValueError(
            f"the operands of {name} must broadcast together, got shapes "
            f"{' and '.join(str(x.shape) for x in arrays)}. Reshape one of them."
        ) from None
    options = checks.options(backend)
    arrays = [jnp.expand_dims(x, range(len(shape) - x.ndim)) for x in arrays]
    if options.backend in (None, "xla"):
        return _define(name, arrays, dtype)
    dims = tuple(range(len(shape)))
    operands = {key: Split(x, dims) for key, x in zip("xyz", arrays, strict=False)}
    return _KERNEL(options, operands, [Result(shape, dtype, dims)], name=name)[0]


def _define(name: str, arrays: Sequence[jax.Array], dtype: DTypeLike) -> jax.Array:
    wide = any(item == jnp.float64 for item in (dtype, *(x.dtype for x in arrays)))
    compute = jnp.float64 if wide else jnp.float32
    return TABLE[name].define(*(x.astype(compute) for x in arrays)).astype(dtype)


def _xla(shard: Shard, *, name: str, **operands: jax.Array) -> list[jax.Array]:
    return [_define(name, list(operands.values()), shard.results[0].dtype)]


def _in_32_bits(x: jax.Array) -> jax.Array:
    """A single value as the kernels take it."""
    return x.reshape(()).astype(jnp.float32) if x.size == 1 else x


def _pallas(shard: Shard, *, name: str, **operands: jax.Array) -> list[jax.Array]:
    checks.kernel_floats(*operands.values())
    (result,), entry = shard.results, TABLE[name]
    single = {k: _in_32_bits(x) for k, x in operands.items() if x.size == 1 < result.size}

    def tile(position: Any, scalars: Any, *tiles: Any) -> Any:
        shape = next(x.shape for x in tiles if x is not None)
        values = [
            jnp.full(shape, scalars[key]) if x is None else x.astype(jnp.float32)
            for key, x in zip(operands, tiles, strict=True)
        ]
        y = (entry.in_kernel or entry.define)(*values)
        if y.dtype == bool:
            return [y if result.dtype == bool else jnp.where(y, 1.0, 0.0)]
        return [portable.to_int32(y) if result.dtype == jnp.int32 else y]

    arrays = (None if key in single else x for key, x in operands.items())
    return map_tiles(shard, tile, Positions.of(shard, result.shape), single, *arrays)


def _cuda(shard: Shard, *, name: str, **operands: jax.Array) -> list[jax.Array]:
    checks.kernel_floats(*operands.values(), *shard.results)
    shape = shard.results[0].shape
    arrays = {
        key: _in_32_bits(x) if x.size == 1 else jnp.broadcast_to(x, shape)
        for key, x in operands.items()
    }
    return [extension.call(f"math_{name}", dict(out=shard.results[0]), arrays)["out"]]


_KERNEL = Kernel("math", xla=_xla, pallas=_pallas, cuda=_cuda)
