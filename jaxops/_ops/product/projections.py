"""Several products of one array, such as attention's query, key and value."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import checks, settings
from jaxops._core.op import Op
from jaxops._core.plan import Options
from jaxops._ops.product import xla
from jaxops._ops.product.op import input_gradient, times, weights_gradients


def project(
    x: jax.Array, matrices: Sequence[jax.Array], *, biased: bool = False, out_sharding: Any = None
) -> list[jax.Array]:
    """`x @ matrix` for up to three matrices in the dtype of `x`.

    With `biased`, the forward products stay XLA's, which can take in the biases that follow.
    """
    if x.dtype not in (jnp.bfloat16, jnp.float16):
        return xla.apart(x, matrices, ((x.ndim - 1,), (0,)), out_sharding)
    operands = dict(x=x) | {f"matrix{i}": matrix for i, matrix in enumerate(matrices)}
    params = dict(biased=biased, sharding=out_sharding, kernels=settings.current("product_kernels"))
    return _OP(checks.options(None), operands, **params)


def _forward(
    options: Options, *, x: jax.Array, biased: bool, sharding: Any, kernels: Any, **matrices: Any
) -> Any:
    ordered = [matrices[name] for name in sorted(matrices)]
    return times(options, x, ordered, "separate" if biased else kernels, sharding), (x, matrices)


def _backward(
    options: Options, saved: Any, cotangents: Any, wanted: frozenset[str], kernels: Any, **_: Any
) -> dict[str, Any]:
    x, matrices = saved
    pairs = zip(sorted(matrices), cotangents, strict=True)
    above = {name: dy for name, dy in pairs if dy is not None}
    found = {}
    if "x" in wanted:
        weights = [matrices[name] for name in above]
        found["x"] = input_gradient(options, x, list(above.values()), weights, kernels)
    if names := sorted(wanted & above.keys()):
        arrays = [above[name] for name in names], [matrices[name] for name in names]
        found |= zip(names, weights_gradients(options, x, *arrays, kernels), strict=True)
    return found


_OP = Op(_forward, _backward, rows=("x",), inline=True)
