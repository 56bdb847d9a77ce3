"""Keeps XLA from handing a GPU kernel a pointer into the middle of a larger buffer.

It does so for an operand that is a slice, and for a result that updates one, wherever the slice
starts. Kernels need their buffers aligned to 16 bytes. Behind a barrier, a slice is copied, and
any other array costs nothing.
"""

import math
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")

_READ_BY_ELEMENT = 16  # bytes: keys, offsets and rates
_ALIGNMENT = 16  # bytes


def hidden(arrays: T) -> T:
    """The pytree with a barrier on each array. XLA can see through a barrier on a tuple."""
    return jax.tree.map(_hide, arrays)


def _hide(x: jax.Array) -> jax.Array:
    small = math.prod(x.shape) * x.dtype.itemsize <= _READ_BY_ELEMENT
    return x if small else lax.optimization_barrier(x)


def for_cublas(x: jax.Array) -> jax.Array:
    """`x`, with a barrier only if it is a slice that may start anywhere.

    A barrier on any other operand of XLA's product would keep its cast or transpose out of that
    product. Only the program that is being lowered shows a slice, so call this in no inner jit.
    """
    return _aligned.bind(x) if isinstance(x, jax.core.Tracer) else x


def _may_start_anywhere(value: Any, itemsize: int) -> bool:
    if isinstance(value.owner, ir.Block):
        return False
    source = value.owner.operation
    if source.name in ("stablehlo.reshape", "stablehlo.transpose", "stablehlo.broadcast_in_dim"):
        return _may_start_anywhere(source.operands[0], itemsize)
    if source.name not in ("stablehlo.slice", "stablehlo.dynamic_slice"):
        return False
    whole, part = (ir.RankedTensorType(v.type).shape[-1] for v in (source.operands[0], value))
    misfit = part != whole or whole * itemsize % _ALIGNMENT != 0
    return misfit or _may_start_anywhere(source.operands[0], itemsize)


def _lower(ctx: Any, value: Any) -> Any:
    if not _may_start_anywhere(value, ctx.avals_in[0].dtype.itemsize):
        return [value]
    return mlir.lower_fun(lax.optimization_barrier, multiple_results=False)(ctx, value)


_aligned = Primitive("jaxops_aligned")
_aligned.def_abstract_eval(lambda x: x)
_aligned.def_impl(lambda x: x)
mlir.register_lowering(_aligned, lambda ctx, value: [value], cacheable=False)
mlir.register_lowering(_aligned, _lower, "cuda", cacheable=False)
ad.deflinear2(_aligned, lambda cotangent, x: [cotangent])
batching.defvectorized(_aligned)
