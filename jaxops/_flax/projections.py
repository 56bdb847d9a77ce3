"""The products around attention, made from the projections' parameters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import checks, fp8
from jaxops._core.products import product
from jaxops._flax.mlp import Affine
from jaxops._ops.fp8 import op as fp8_op
from jaxops._ops.fp8.api import fp8_dot_general
from jaxops._ops.product.projections import project


class Products(NamedTuple):
    """Multiplies as Flax's projections do with these attributes."""

    dtype: Any
    precision: lax.PrecisionLike
    quantize: fp8.Quantize = None

    def packed(self, x: jax.Array, inward: Sequence[Affine]) -> jax.Array:
        """Query, key and value from one product, as (..., 3, heads, size)."""
        kernels, biases = zip(*inward, strict=True)
        dtype = self._promoted(x, inward)
        # The heads keep a dimension of their own, so that they can stay sharded.
        kernel = jnp.stack([kernel.astype(dtype) for kernel in kernels], axis=1)
        packed = self._times(x, kernel)
        if biases[0] is None:
            return packed
        # XLA would give the product a broadcast copy of the bias. This leaves it to the slices.
        packed = lax.optimization_barrier(packed)
        return packed + jnp.expand_dims(jnp.stack(biases).astype(dtype), range(x.ndim - 1))

    def parted(self, x: jax.Array, inward: Sequence[Affine]) -> list[jax.Array]:
        """Query, key and value, each from a product of its own."""
        dtypes = [self._promoted(x, weights) for weights in inward]
        if len(set(dtypes)) > 1:
            return [y for weights in inward for y in self.parted(x, [weights])]
        matrices = [lax.collapse(kernel.astype(dtypes[0]), 1) for kernel, _ in inward]
        if self.quantize:
            products = fp8_op.project(checks.options(None), x.astype(dtypes[0]), matrices)
        elif self.precision is None:
            biased = any(bias is not None for _, bias in inward)
            products = project(x.astype(dtypes[0]), matrices, biased=biased)
        else:
            products = [self._times(x, matrix) for matrix in matrices]
        return [
            add_bias(y, bias).reshape(*y.shape[:-1], *kernel.shape[1:])
            for y, (kernel, bias) in zip(products, inward, strict=True)
        ]

    def outward(self, heads: jax.Array, weights: Affine, out_sharding: Any) -> jax.Array:
        """The last product, without its bias."""
        # With a matrix for a kernel, XLA needs no transpose for the kernel's gradient.
        dtype = self._promoted(heads, weights)
        rows = lax.collapse(heads.astype(dtype), heads.ndim - 2)
        matrix = lax.collapse(weights[0].astype(dtype), 0, 2)
        if self.quantize or self.precision is not None:
            return self._times(rows, matrix, out_sharding)
        return project(rows, [matrix], biased=weights[1] is not None, out_sharding=out_sharding)[0]

    def _times(self, x: jax.Array, kernel: jax.Array, out_sharding: Any = None) -> jax.Array:
        x, summed = x.astype(kernel.dtype), ((x.ndim - 1,), (0,))
        if self.quantize:
            return fp8_dot_general(x, kernel, (summed, ((), ())), out_sharding=out_sharding)
        if self.precision is None:
            return product(x, kernel, summed, out_sharding=out_sharding)
        numbers = summed, ((), ())
        return lax.dot_general(x, kernel, numbers, self.precision, out_sharding=out_sharding)

    def _promoted(self, *arrays: Any) -> Any:
        return self.dtype or jnp.result_type(*jax.tree.leaves(arrays))


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    """The sum in the product's dtype, as XLA can fuse it into the product."""
    if bias is None:
        return y
    return y + lax.broadcast_to_rank(bias.astype(y.dtype).ravel(), y.ndim)
