"""XLA's products with one shard of a head's kernel."""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import layout
from jaxops._core.products import product
from jaxops._ops.fp8 import recipe
from jaxops._ops.fp8.sheet import Sheet

Arrays = dict[str, jax.Array]
OVER_ROWS = (0,), (0,)  # the dimensions that a product for the kernel's gradient sums


class Projection:
    """A shard's parameters. Products read the kernel as it lies in memory.

    So it is held twice, with `table` as its transpose, and the compiler keeps one of the two. Zeros
    pad the classes to a multiple of `alignment`.
    """

    def __init__(
        self,
        kernel: jax.Array,
        bias: jax.Array | None,
        transposed: jax.Array | None,
        alignment: int = 1,
    ) -> None:
        self.kernel, self.table, self.bias, self.classes = kernel, kernel.T, bias, kernel.shape[1]
        self.transposed = None if transposed is None else layout.unmapped(transposed)
        if alignment > 1:
            padding = 0, -self.classes % alignment
            self.kernel = jnp.pad(self.kernel, ((0, 0), padding))
            self.table = jnp.pad(self.table, (padding, (0, 0)))
            self.bias = None if bias is None else jnp.pad(bias.astype(jnp.float32), padding)

    def times_kernel(self, a: jax.Array, along: int, dtype: Any) -> jax.Array:
        """The product of `a` and the kernel, summed along that dimension of the kernel."""

        def multiply(transposed: bool) -> jax.Array:
            if transposed:
                return product(a, self.table, ((1,), (1 - along,)), dtype)
            return product(a, self.kernel, ((1,), (along,)), dtype)

        return layout.either(self.transposed, multiply)

    def logits(self, x: jax.Array, dtype: Any) -> jax.Array:
        logits = self.times_kernel(x, 0, dtype)
        return logits if self.bias is None else logits + self.bias.astype(dtype)[None]

    def kernel_part(self, x: jax.Array, dlogits: jax.Array, dtype: Any) -> Arrays:
        """A chunk's part of the kernel's gradient."""

        def in_the_kernels_layout(transposed: bool) -> Arrays:
            both = dict(kernel=self.kernel, table=self.table)
            zeros = {name: jnp.zeros_like(matrix, dtype) for name, matrix in both.items()}
            if transposed:
                return zeros | dict(table=product(dlogits, x, OVER_ROWS, dtype))
            return zeros | dict(kernel=product(x, dlogits, OVER_ROWS, dtype))

        return layout.either(self.transposed, in_the_kernels_layout)

    def gradients(
        self, x: jax.Array, dlogits: jax.Array, wanted: tuple[str, ...], dtype: Any
    ) -> Arrays:
        """A chunk's part of the gradients, from that of its logits."""
        found = {}
        if "x" in wanted:
            found["x"] = self.times_kernel(dlogits, 1, dtype)
        if "kernel" in wanted:
            found |= self.kernel_part(x, dlogits, dtype)
        if "bias" in wanted:
            found["bias"] = dlogits.sum(0, dtype)[: self.classes]
        return found

    def kernel_gradient(self, found: Arrays) -> jax.Array:
        """From what `gradients` found for all chunks together."""
        layouts = found["kernel"][:, : self.classes], found["table"][: self.classes].T
        return layout.either(self.transposed, layouts.__getitem__)


class Fp8Projection(Projection):
    """Casts the kernel once for all chunks, with one of the backends in `_ops/fp8`."""

    def __init__(self, backend: ModuleType, kernel: jax.Array, **parameters: Any) -> None:
        super().__init__(kernel, **parameters)
        self._backend = backend
        self._casts = backend.cast_weights(Sheet(), [recipe.constant(kernel)], True)

    def logits(self, x: jax.Array, dtype: Any) -> jax.Array:
        (rows,) = self._backend.cast_input(Sheet(), recipe.constant(x), True, False).by_row
        (logits,) = self._backend.products(rows, self._casts.by_column, dtype)
        return logits if self.bias is None else logits + self.bias.astype(dtype)[None]

    def gradients(
        self, x: jax.Array, dlogits: jax.Array, wanted: tuple[str, ...], dtype: Any
    ) -> Arrays:
        dlogits = jax.lax.optimization_barrier(dlogits)  # or XLA skips their rounding
        found = super().gradients(x, dlogits, tuple({"bias"} & set(wanted)), dtype)
        backend, inputs = self._backend, self._backend.cast_input(Sheet(), x, False, True)
        evening = inputs.by_row[0].factors if "kernel" in wanted else None
        casts = backend.cast_cotangents(Sheet(), [dlogits], "x" in wanted, evening)
        if "x" in wanted:
            found["x"] = backend.sum_of_products(casts.by_row, self._casts.by_row, dtype)
        if "kernel" in wanted:
            (found["kernel"],) = backend.products(inputs.by_column[0], casts.by_column, dtype)
        return found

    def kernel_gradient(self, found: Arrays) -> jax.Array:
        return found["kernel"]
