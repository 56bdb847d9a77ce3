"""A linear layer with its activation and dropout, for Flax NNX."""

from typing import Any

import jax
from flax import nnx

import jaxops
from jaxops.nnx._dropout import Dropout, KeySource, is_deterministic, next_key


class LinearActivation(nnx.Linear):
    """`flax.nnx.Linear`, then an activation and dropout, with one pass over the product.

    Its parameters are those of `nnx.Linear`, whose other arguments it also takes. With a
    `dropout_rate` above 0 it has a `Dropout` called `dropout`, which holds the rate and the keys
    and follows `train()`, `eval()` and `nnx.view`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        activation: str = "gelu",
        negative_slope: float = 0.01,
        dropout_rate: float = 0.0,
        rngs: nnx.Rngs,
        **linear_options: Any,
    ) -> None:
        super().__init__(in_features, out_features, rngs=rngs, **linear_options)
        self.activation, self.negative_slope = activation, negative_slope
        self.dropout = Dropout(dropout_rate, rngs=rngs) if dropout_rate else nnx.data(None)

    def __call__(
        self,
        inputs: jax.Array,
        out_sharding: Any = None,
        *,
        deterministic: bool | None = None,
        rngs: KeySource | None = None,
    ) -> jax.Array:
        """Applies the layer. `deterministic` and `rngs` override those of its `dropout`."""
        bias = None if self.bias is None else self.bias[...]
        inputs, kernel, bias = self.promote_dtype(
            (inputs, self.kernel[...], bias), dtype=self.dtype
        )
        options = dict(precision=self.precision, out_sharding=out_sharding)
        if self.preferred_element_type is not None:
            options["preferred_element_type"] = self.preferred_element_type
        product = self.dot_general(
            inputs, kernel, (((inputs.ndim - 1,), (0,)), ((), ())), **options
        )
        key, rate = None, 0.0
        if self.dropout and self.dropout.rate and not is_deterministic(self.dropout, deterministic):
            key, rate = next_key(self.dropout, rngs), self.dropout.rate
        return jaxops.bias_activation_dropout(
            key, product, bias, rate, self.activation, negative_slope=self.negative_slope
        )
