"""Whether a matrix is the transpose of another, as tied heads and Equinox's weights are.

XLA folds a transpose into a product, but makes a copy for a loop or a custom call. Only the program
that is being lowered shows where a value came from, so the answer is a constant in that program. A
`lax.cond` on it costs nothing, since the compiler drops the other branch, unless that holds a
collective.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")

_LAYOUT_PRESERVING = "stablehlo.convert", "sdy.sharding_constraint"


def is_transposed(*matrices: jax.Array | None) -> jax.Array | None:
    """Whether all are that are not None: a scalar bool, or None if one exists already.

    Call it outside any inner jit.
    """
    present = [matrix for matrix in matrices if matrix is not None]
    if not all(isinstance(matrix, jax.core.Tracer) for matrix in present):
        return None
    answer = _probe.bind(*present)
    return answer if isinstance(answer, jax.core.Tracer) else None  # as under an eager grad


def either(transposed: jax.Array | None, function: Callable[[bool], T]) -> T:
    """`function(transposed)`, for an answer of `is_transposed`."""
    if transposed is None:
        return function(False)
    return lax.cond(transposed, lambda: function(True), lambda: function(False))


def either_unmapped(transposed: jax.Array | None, function: Callable[[bool], T]) -> T:
    """`either`, within a kernel."""
    return either(None if transposed is None else unmapped(transposed), function)


@custom_vmap
def unmapped(transposed: jax.Array) -> jax.Array:
    """Undoes a kernel's broadcast under vmap, after which `lax.cond` would run both branches."""
    return transposed


unmapped.def_vmap(lambda size, mapped, transposed: (unmapped(transposed[0]), False))


def _comes_from_transpose(value: Any) -> bool:
    if isinstance(value.owner, ir.Block):
        return False
    source = value.owner.operation
    if source.name in _LAYOUT_PRESERVING:
        return _comes_from_transpose(source.operands[0])
    return source.name == "stablehlo.transpose"


def _lower(ctx: mlir.LoweringRuleContext, *values: Any) -> Any:
    answer = np.bool_(all(map(_comes_from_transpose, values)))
    return mlir.lower_fun(lambda *_: [answer])(ctx, *values)


def _jvp(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    answer = _probe.bind(*primals)
    return answer, ad.Zero(jax.typeof(answer).to_tangent_aval())


_probe = Primitive("jaxops_is_transposed")
_probe.def_abstract_eval(lambda *_: jax.core.ShapedArray((), np.bool_))
_probe.def_impl(lambda *_: jax.numpy.asarray(False))
mlir.register_lowering(_probe, _lower, cacheable=False)
ad.primitive_jvps[_probe] = _jvp
batching.primitive_batchers[_probe] = lambda arrays, axes: (_probe.bind(*arrays), None)
