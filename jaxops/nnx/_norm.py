"""Dropout, a residual sum and a norm in one layer, for Flax NNX."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer

import jaxops
from jaxops.nnx._dropout import KeySource, is_deterministic, next_key


class _DropoutAddNorm(nnx.Dropout):
    """The part that both norms share. As a Dropout, it follows `train()`, `eval()` and views."""

    def __init__(
        self,
        rate: float,
        epsilon: float,
        dtype: Dtype | None,
        deterministic: bool | None,
        rng_collection: str,
        rngs: nnx.Rngs,
    ) -> None:
        # Without dropout there is no random state, and so the state is exactly that of Flax's norm.
        super().__init__(
            rate,
            deterministic=deterministic,
            rng_collection=rng_collection,
            rngs=rngs if rate else None,
        )
        self.epsilon, self.dtype = epsilon, dtype

    def __call__(  # type: ignore[override]
        self,
        x: jax.Array,
        residual: jax.Array | None = None,
        *,
        input_bias: jax.Array | None = None,
        deterministic: bool | None = None,
        rngs: KeySource | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns `(normed, sum)`, where `sum = dropout(x + input_bias) + residual`."""
        drops = self.rate != 0 and not is_deterministic(self, deterministic)
        key = next_key(self, rngs) if drops else None
        dtype = x.dtype if self.dtype is None else self.dtype
        x = x.astype(jnp.promote_types(x.dtype, dtype))
        rate = self.rate if drops else 0
        if drops and self.broadcast_dims:  # The norm's kernels draw for every element.
            x = jaxops.bias_dropout_add(None, x, input_bias, None, 0)
            x = jaxops.dropout(key, x, rate, broadcast_dims=tuple(self.broadcast_dims))
            input_bias, rate = None, 0
        normed, total = self._apply(key, x, input_bias, residual, rate)
        return normed.astype(dtype), total

    def _apply(self, key: Any, x: Any, bias: Any, residual: Any, rate: float) -> Any:
        raise NotImplementedError


class DropoutAddLayerNorm(_DropoutAddNorm):
    """`jaxops.dropout_add_layer_norm` with the parameters of `flax.nnx.LayerNorm`.

    The arguments are those of `nnx.LayerNorm` and `nnx.Dropout`. With `dtype=None`, the normed
    output has the dtype of the input.
    """

    def __init__(
        self,
        num_features: int,
        rate: float = 0.0,
        *,
        epsilon: float = 1e-6,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Initializer = nnx.initializers.zeros,
        scale_init: Initializer = nnx.initializers.ones,
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: nnx.Rngs,
        bias_metadata: Mapping[str, Any] | None = None,
        scale_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.scale = _vector(use_scale, scale_init, rngs, num_features, param_dtype, scale_metadata)
        self.bias = _vector(use_bias, bias_init, rngs, num_features, param_dtype, bias_metadata)
        super().__init__(rate, epsilon, dtype, deterministic, rng_collection, rngs)

    def _apply(self, key: Any, x: Any, bias: Any, residual: Any, rate: float) -> Any:
        scale, shift = _value(self.scale), _value(self.bias)
        return jaxops.dropout_add_layer_norm(
            key, x, bias, residual, scale, shift, rate, epsilon=self.epsilon
        )


class DropoutAddRMSNorm(_DropoutAddNorm):
    """`jaxops.dropout_add_rms_norm` with the parameter of `flax.nnx.RMSNorm`.

    It is otherwise like `DropoutAddLayerNorm`.
    """

    def __init__(
        self,
        num_features: int,
        rate: float = 0.0,
        *,
        epsilon: float = 1e-6,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        use_scale: bool = True,
        scale_init: Initializer = nnx.initializers.ones,
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: nnx.Rngs,
        scale_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.scale = _vector(use_scale, scale_init, rngs, num_features, param_dtype, scale_metadata)
        super().__init__(rate, epsilon, dtype, deterministic, rng_collection, rngs)

    def _apply(self, key: Any, x: Any, bias: Any, residual: Any, rate: float) -> Any:
        scale = _value(self.scale)
        return jaxops.dropout_add_rms_norm(
            key, x, bias, residual, scale, rate, epsilon=self.epsilon
        )


def _vector(
    used: bool,
    init: Initializer,
    rngs: nnx.Rngs,
    size: int,
    dtype: Dtype,
    metadata: Mapping[str, Any] | None,
) -> nnx.Param[jax.Array] | None:
    if not used:
        return nnx.data(None)
    return nnx.Param(init(rngs.params(), (size,), dtype), **(metadata or {}))


def _value(parameter: nnx.Param[jax.Array] | None) -> jax.Array | None:
    return None if parameter is None else parameter[...]
