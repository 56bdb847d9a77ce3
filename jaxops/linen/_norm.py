"""Dropout, a residual sum and a norm in one layer, for Flax linen."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.typing import Dtype, Initializer

import jaxops


class _DropoutAddNorm(linen.Module):
    """The part that both norms share."""

    rate: float = 0.0
    epsilon: float = 1e-6
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    use_scale: bool = True
    scale_init: Initializer = linen.initializers.ones
    deterministic: bool | None = None
    rng_collection: str = "dropout"

    @linen.compact
    def __call__(
        self,
        x: jax.Array,
        residual: jax.Array | None = None,
        deterministic: bool | None = None,
        *,
        input_bias: jax.Array | None = None,
        rng: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns `(normed, sum)`, where `sum = dropout(x + input_bias) + residual`."""
        drops = self.rate != 0 and not linen.merge_param(
            "deterministic", self.deterministic, deterministic
        )
        key = self.make_rng(self.rng_collection) if drops and rng is None else rng
        dtype = x.dtype if self.dtype is None else self.dtype
        x = x.astype(jnp.promote_types(x.dtype, dtype))
        scale = self._vector("scale", self.scale_init, x) if self.use_scale else None
        normed, total = self._apply(key, x, input_bias, residual, scale, self.rate if drops else 0)
        return normed.astype(dtype), total

    @linen.nowrap
    def _vector(self, name: str, init: Initializer, x: jax.Array) -> jax.Array:
        return self.param(name, init, x.shape[-1:], self.param_dtype)

    @linen.nowrap
    def _apply(self, key: Any, x: Any, bias: Any, residual: Any, scale: Any, rate: float) -> Any:
        raise NotImplementedError


class DropoutAddLayerNorm(_DropoutAddNorm):
    """`jaxops.dropout_add_layer_norm` with the parameters of `flax.linen.LayerNorm`.

    The attributes are those of `linen.LayerNorm` and `linen.Dropout`. With `dtype=None`, the
    normed output has the dtype of the input.
    """

    use_bias: bool = True
    bias_init: Initializer = linen.initializers.zeros

    @linen.nowrap
    def _apply(self, key: Any, x: Any, bias: Any, residual: Any, scale: Any, rate: float) -> Any:
        shift = self._vector("bias", self.bias_init, x) if self.use_bias else None
        return jaxops.dropout_add_layer_norm(
            key, x, bias, residual, scale, shift, rate, epsilon=self.epsilon
        )


class DropoutAddRMSNorm(_DropoutAddNorm):
    """`jaxops.dropout_add_rms_norm` with the parameter of `flax.linen.RMSNorm`.

    It is otherwise like `DropoutAddLayerNorm`.
    """

    @linen.nowrap
    def _apply(self, key: Any, x: Any, bias: Any, residual: Any, scale: Any, rate: float) -> Any:
        return jaxops.dropout_add_rms_norm(
            key, x, bias, residual, scale, rate, epsilon=self.epsilon
        )
