"""The linear map from an op's input tangents to its output tangents, known by its transpose.

Reverse mode only ever transposes it, which runs the backward kernels. Forward mode evaluates it,
by transposing the definitions of those kernels. So neither needs more than the op has saved.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from jaxops._core.kernel import jvp_through

# (with kernels or by their definitions, saved, cotangents) -> gradients. None stands for zero.
Transpose = Callable[[bool, Sequence[jax.Array], Sequence[jax.Array | None]], list[Any]]


def push(
    transpose: Transpose,
    saved: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
    outputs: Sequence[jax.Array],
) -> Sequence[jax.Array]:
    """The tangents of `outputs`."""
    types = tuple(jax.typeof(x).to_tangent_aval() for x in outputs)
    return _push.bind(*saved, *tangents, transpose=transpose, count=len(saved), types=types)


def _evaluate(*arrays: jax.Array, transpose: Transpose, count: int, types: Any) -> list[jax.Array]:
    # Any point serves for a linear function, but a kernel may treat a cotangent of 0 apart.
    ones = [ad.zeros_like_aval(aval) + 1 for aval in types]
    gradients, pullback = jax.vjp(functools.partial(transpose, False, arrays[:count]), ones)
    pairs = zip(gradients, arrays[count:], strict=True)
    return pullback([None if gradient is None else tangent for gradient, tangent in pairs])[0]


def _transpose(
    cotangents: Sequence[Any], *arrays: Any, transpose: Transpose, count: int, types: Any
) -> list[Any]:
    present = [None if type(c) is ad.Zero else c for c in cotangents]
    if all(c is None for c in present):
        return [None] * len(arrays)
    pairs = zip(transpose(True, arrays[:count], present), arrays[count:], strict=True)
    return [None] * count + [g if ad.is_undefined_primal(x) else None for g, x in pairs]


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    return jvp_through(functools.partial(_evaluate, **params), primals, tangents)


def _batch(
    mapped_axis: Any,
    arrays: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    transpose: Transpose,
    count: int,
    types: Any,
) -> tuple[Sequence[jax.Array], list[int | None]]:
    if all(axis is None for axis in axes):
        pushed = _push.bind(*arrays, transpose=transpose, count=count, types=types)
        return pushed, [None] * len(types)
    saved_axes = [None if axis is None else 0 for axis in axes[:count]]
    leading = [*saved_axes, *[0] * (len(arrays) - count)]
    arrays = jax.vmap(lambda *arrays: list(arrays), tuple(axes), leading)(*arrays)
    like = jax.typeof(arrays[-1])

    def mapped(kernels: bool, saved: Any, cotangents: Any) -> list[Any]:
        one = functools.partial(transpose, kernels)
        return jax.vmap(one, (saved_axes, 0), axis_name=mapped_axis.name)(list(saved), cotangents)

    def stacked(aval: Any) -> Any:
        spec = PartitionSpec(like.sharding.spec[0], *aval.sharding.spec)
        sharding = (aval if like.sharding.mesh.empty else like).sharding.update(spec=spec)
        return aval.update(shape=(like.shape[0], *aval.shape), sharding=sharding)

    types = tuple(map(stacked, types))
    return _push.bind(*arrays, transpose=mapped, count=count, types=types), [0] * len(types)


_push = Primitive("jaxops_tangent")
_push.multiple_results = True
_push.def_abstract_eval(lambda *avals, types, **_: list(types))
_push.def_impl(_evaluate)
mlir.register_lowering(_push, mlir.lower_fun(_evaluate))
ad.primitive_transposes[_push] = _transpose
ad.primitive_jvps[_push] = _jvp
batching.fancy_primitive_batchers[_push] = _batch
