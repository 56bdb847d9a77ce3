"""`x @ matrix` for some matrices, and its gradients, for the passes of other ops to call.

A call that the product kernel cannot win is JAX's own `dot_general`. So small programs pay for no
primitive of ours.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxops._core import extension, layout, partition
from jaxops._core.kernel import Implementation, Kernel
from jaxops._core.plan import Options, Placement, Result, Route, Shard, Split, is_symbolic
from jaxops._core.products import product
from jaxops._ops.product import cuda, xla

_LEAST = 2**21  # elements of a result. Fewer leave half of the GPU idle.


def _kernel(name: str, definition: Implementation, ours: Implementation, **more: Any) -> Kernel:
    def pallas(shard: Shard, **operands: Any) -> Sequence[jax.Array]:
        shard.take(Route(cuda.ROUTE, "only CUDA has a kernel for them.", has_kernel=False))
        return definition(shard, **operands)

    return Kernel(name, xla=definition, pallas=pallas, cuda=ours, multiplies=True, **more)


_WEIGHTS = [f"right{i}" for i in range(xla.MOST)]
_PRODUCTS = _kernel("product", xla.products, cuda.products, shared=_WEIGHTS, main="left")
_INPUT_GRADIENT = _kernel(
    "input_gradient", xla.input_gradient, cuda.input_gradient, shared=_WEIGHTS, main="left0"
)
_WEIGHTS_GRADIENTS = _kernel(
    "weights_gradient", xla.weights_gradients, cuda.weights_gradients, main="left"
)


def spec_of(x: jax.Array) -> PartitionSpec:
    return jax.typeof(x).sharding.spec


def times(
    options: Options,
    x: jax.Array,
    matrices: Sequence[jax.Array],
    kernels: str | None,
    sharding: Placement | None = None,
) -> list[jax.Array]:
    """`x @ matrix` for each. `sharding` is `dot_general`'s `out_sharding`."""
    *rows, last = dims = tuple(range(x.ndim))
    plain = xla.apart(x, matrices, ((last,), (0,)), sharding)
    results = [Result(y.shape, y.dtype, dims) for y in plain]
    if not _may_pay(options, kernels, x, results):
        return plain
    if len(matrices) > 1 and not _alike(matrices):
        found = []
        for matrix in matrices:
            found += times(options, x, [matrix], kernels, sharding)
            x = lax.optimization_barrier(x)
        return found
    operands = _numbered("right", matrices, (x.ndim, last))
    operands |= dict(left=Split(x, (*rows, x.ndim)), transposed=layout.is_transposed(*matrices))
    like = jax.typeof(plain[0]).sharding
    options = dataclasses.replace(options, out_sharding=like if like.mesh.explicit_axes else None)
    ours = _PRODUCTS(options, operands, results, kernels=kernels)
    return [_as_dot(partition.reshard_like(y, like)) for y in ours]


def _as_dot(y: jax.Array) -> jax.Array:
    """Shows `y` to checkpoint policies such as `dots_saveable`. XLA drops this product with 1."""
    return lax.dot_general(y, jnp.ones((), y.dtype), (((), ()), ((), ())))


def input_gradient(
    options: Options,
    x: jax.Array,
    gradients: Sequence[jax.Array],
    weights: Sequence[jax.Array],
    kernels: str | None,
) -> jax.Array:
    """That of `x`, from those of its products. XLA would add their parts in passes of its own."""
    *rows, terms = range(x.ndim)
    # A lone product may be a row-parallel layer's, whose input is sharded.
    columns = x.ndim if len(weights) == 1 else None
    result = Result(x.shape, x.dtype, (*rows, columns))
    if len(weights) == 1 and not _may_pay(options, kernels, x, [result]):
        return _plain(gradients[0], weights[0], ((terms,), (1,)), spec_of(x))
    operands = _numbered("left", gradients, (*rows, terms))
    operands |= _numbered("right", weights, (columns, terms))
    operands["transposed"] = layout.is_transposed(*weights)
    return _INPUT_GRADIENT(options, operands, [result], kernels=kernels)[0]


def weights_gradients(
    options: Options,
    x: jax.Array,
    gradients: Sequence[jax.Array],
    weights: Sequence[jax.Array],
    kernels: str | None,
) -> list[jax.Array]:
    """Those of the matrices that multiplied `x`, from those of the products."""
    *rows, last = dims = tuple(range(x.ndim))
    results = [Result(matrix.shape, x.dtype, (x.ndim, last)) for matrix in weights]
    if len(weights) > 1 and not (_may_pay(options, kernels, x, results) and _alike(gradients)):
        found = []
        for dy, matrix in zip(gradients, weights, strict=True):
            found += weights_gradients(options, x, [dy], [matrix], kernels)
            x = lax.optimization_barrier(x)
        return found
    if not _may_pay(options, kernels, x, results):
        return [_plain(x, gradients[0], (rows, rows), spec_of(weights[0]))]
    operands = _numbered("right", gradients, dims)
    operands |= dict(left=Split(x, (*rows, x.ndim)), transposed=layout.is_transposed(*weights))
    return list(_WEIGHTS_GRADIENTS(options, operands, results, kernels=kernels))


def _may_pay(options: Options, kernels: str | None, x: jax.Array, results: list[Result]) -> bool:
    if kernels == "separate" or options.backend == "xla":
        return False
    if kernels == "all":
        return True
    shapes = [result.shape for result in results]
    return (
        options.backend != "pallas"
        and x.dtype in (jnp.bfloat16, jnp.float16)
        and not is_symbolic(x.shape, *shapes)
        and sum(map(math.prod, shapes)) >= _LEAST
        and extension.capability() == (9, 0)
        and not extension.problem()
        and jax.default_backend() != "tpu"
    )


def _alike(arrays: Sequence[jax.Array]) -> bool:
    """Whether they are sure to be sharded alike. A key's heads may be too few to split."""
    mesh = jax.typeof(arrays[0]).sharding.mesh
    hidden = jax.device_count() > 1 if mesh.empty else mesh.auto_axes
    return not hidden and len(set(map(spec_of, arrays))) == 1


def _numbered(name: str, arrays: Sequence[jax.Array], dims: Any) -> dict[str, Any]:
    return {f"{name}{i}": Split(x, dims) for i, x in itertools.zip_longest(range(xla.MOST), arrays)}


def explicitly(spec: PartitionSpec, *arrays: jax.Array) -> Placement | None:
    """The `out_sharding` of a product of these, which only Explicit axes need."""
    explicit = [s for x in arrays if (s := jax.typeof(x).sharding).mesh.explicit_axes]
    return explicit[0].update(spec=spec) if explicit else None


def _plain(a: jax.Array, b: jax.Array, summed: Any, spec: PartitionSpec) -> jax.Array:
    return product(a, b, summed, out_sharding=explicitly(spec, a, b))
