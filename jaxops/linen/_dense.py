"""A dense layer with its activation and dropout, for Flax linen."""

from typing import Any

import jax
from flax import linen
from jax import lax

import jaxops


class DenseActivation(linen.Dense):
    """`flax.linen.Dense`, then an activation and dropout, with one pass over the product.

    Its parameters are those of `linen.Dense`, whose other arguments it also takes. To load a
    checkpoint, give it the `name` of the layer that it replaces, such as "Dense_0".
    """

    activation: str = "gelu"
    negative_slope: float = 0.01
    dropout_rate: float = 0.0
    deterministic: bool | None = None
    rng_collection: str = "dropout"

    @linen.compact
    def __call__(
        self, inputs: jax.Array, deterministic: bool | None = None, rng: jax.Array | None = None
    ) -> jax.Array:
        """Applies the layer. Dropout takes `rng`, or else a key from `rng_collection`."""
        shape = inputs.shape[-1], self.features
        kernel: Any = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        bias = None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, shape[1:], self.param_dtype)
        inputs, kernel, bias = self.promote_dtype(inputs, kernel, bias, dtype=self.dtype)  # type: ignore[assignment]
        dot = (
            self.dot_general_cls() if self.dot_general_cls else self.dot_general or lax.dot_general
        )
        product = dot(
            inputs, kernel, (((inputs.ndim - 1,), (0,)), ((), ())), precision=self.precision
        )
        key, rate = None, 0.0
        if self.dropout_rate and not linen.merge_param(
            "deterministic", self.deterministic, deterministic
        ):
            key = self.make_rng(self.rng_collection) if rng is None else rng
            rate = self.dropout_rate
        return jaxops.bias_activation_dropout(
            key, product, bias, rate, self.activation, negative_slope=self.negative_slope
        )
