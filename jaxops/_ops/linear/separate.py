"""A hidden layer as XLA's products and one backend's elementwise pass.

With `xla`'s pass this is the definition. `z` and `g` are `x @ up` and `x @ gate`, before their
biases and rounded to the dtype of `x`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxops._core.plan import Shard
from jaxops._core.products import product
from jaxops._ops.activation import cuda, pallas, xla
from jaxops._ops.gated_activation import cuda as gated_cuda
from jaxops._ops.gated_activation import pallas as gated_pallas
from jaxops._ops.gated_activation import xla as gated_xla

NAME = "XLA's product and a pass"  # of this route
Pass = Callable[..., list[jax.Array]]


@dataclasses.dataclass(frozen=True)
class Separate:
    """The elementwise passes, plain and gated."""

    plain: Pass
    plain_backward: Pass
    gated: Pass
    gated_backward: Pass

    def forward(
        self,
        shard: Shard,
        *,
        x: jax.Array,
        up: jax.Array,
        gate: jax.Array | None,
        gate_bias: jax.Array | None,
        kernels: str | None,
        transposed: jax.Array | None,
        **rest: Any,
    ) -> list[jax.Array]:
        """The layer's value and then, if the results have room for them, `z` and `g`."""
        weights = [up] if gate is None else [up, gate]
        products = [product(x, w) for w in weights]
        if split_terms := shard.axes.get(x.ndim):
            products = lax.psum(products, split_terms)
        alone = dataclasses.replace(shard, results=shard.results[:1])
        if gate is None:
            (y,) = self.plain(alone, x=products[0], in_place=False, **rest)
        else:
            (y,) = self.gated(alone, gate=products[1], up=products[0], gate_bias=gate_bias, **rest)
        return [y, *products][: len(shard.results)]

    def backward(
        self,
        shard: Shard,
        *,
        dy: jax.Array,
        down: jax.Array,
        z: jax.Array,
        g: jax.Array | None,
        gate_bias: jax.Array | None,
        kernels: str | None,
        transposed: jax.Array | None,
        **rest: Any,
    ) -> list[jax.Array]:
        """The gradient of `z`, then that of the bias if the results have room for it.

        A gated layer returns the gradients of `z` and `g`, then likewise its value.
        """
        above = product(dy, down, ((dy.ndim - 1,), (1,)))
        if g is None:
            return self.plain_backward(shard, x=z, dy=above, **rest)
        dg, dz, *h = self.gated_backward(shard, gate=g, up=z, dy=above, gate_bias=gate_bias, **rest)
        return [dz, dg, *h]


XLA = Separate(xla.forward, xla.backward, gated_xla.forward, gated_xla.backward)
PALLAS = Separate(pallas.forward, pallas.backward, *[gated_pallas.either_pass] * 2)
CUDA = Separate(cuda.forward, cuda.backward, *[gated_cuda.either_pass] * 2)
