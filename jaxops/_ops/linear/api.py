"""The public products and their checks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxops._core import checks, fp8, layout, settings
from jaxops._core.backend import Backend
from jaxops._ops.activation.arguments import checked_activation, checked_dropout
from jaxops._ops.activation.choice import ActivationLike
from jaxops._ops.linear import op, quantized


def linear(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    activation: ActivationLike = "identity",
    *,
    negative_slope: float = 0.01,
    dropout_rate: ArrayLike = 0.0,
    dropout_key: jax.Array | None = None,
    offset: ArrayLike = 0,
    shard_spec: PartitionSpec | None = None,
    quantize: fp8.Quantize = None,
    backend: Backend | None = None,
) -> jax.Array:
    """`dropout(dropout_key, activation(x @ kernel + bias), dropout_rate)`, in the dtype of `x`.

    Args:
      x: a float array of shape (..., in).
      kernel: (in, out). It is rounded to the dtype of `x`.
      bias: None, or (out,).
      activation: as in `bias_activation`.
      negative_slope: that of "leaky_relu", as a Python number.
      dropout_rate: as `rate` in `dropout`.
      dropout_key: as `key` in `dropout`. It is needed unless the rate is 0.
      offset: as in `dropout`.
      shard_spec: as in `dropout`. It describes the result.
      quantize: "fp8" gives the products of both passes e4m3 operands.
      backend: as in `dropout`.
    """
    x = _rows(x)
    kernel = _weights("kernel", kernel, x.dtype, x.shape[-1], "the last dimension of x")
    options = checks.options(backend, shard_spec, x.ndim)
    bias = checks.optional("bias", bias, kernel.shape[1:])
    drop = checked_dropout(dropout_rate, dropout_key, offset, x.dtype)
    params = _params(activation, negative_slope)
    operands = dict(drop=drop, x=x, up=kernel, bias=bias, gate=None, gate_bias=None)
    if fp8.checked(quantize):
        return quantized.linear(options, operands, params["activation"])
    if params["activation"].name == "identity" and bias is None and drop is None:
        options = options.preferring_xla()
    operands["transposed"] = layout.is_transposed(kernel)
    return op.linear(options, operands, **params)


def mlp(
    x: ArrayLike,
    up: ArrayLike,
    down: ArrayLike,
    *,
    gate: ArrayLike | None = None,
    up_bias: ArrayLike | None = None,
    gate_bias: ArrayLike | None = None,
    activation: ActivationLike = "gelu",
    negative_slope: float = 0.01,
    dropout_rate: ArrayLike = 0.0,
    dropout_key: jax.Array | None = None,
    offset: ArrayLike = 0,
    shard_spec: PartitionSpec | None = None,
    quantize: fp8.Quantize = None,
    backend: Backend | None = None,
) -> jax.Array:
    """`linear(x, up, up_bias, activation, ...) @ down`, in the dtype of `x`.

    With `gate`, it is `gated_activation(x @ gate + gate_bias, x @ up + up_bias, activation, ...)`
    that is multiplied by `down`. A last bias is left to the norm or the residual that follows.

    Args:
      x: a float array of shape (..., in).
      up: (in, hidden). All three matrices are rounded to the dtype of `x`.
      down: (hidden, out).
      gate: None, or (in, hidden). For SwiGLU, pass `activation="silu"` too.
      up_bias: None, or (hidden,).
      gate_bias: None, or (hidden,).
      activation: as in `bias_activation`.
      negative_slope: that of "leaky_relu", as a Python number.
      dropout_rate: as `rate` in `dropout`, for the hidden layer.
      dropout_key: as `key` in `dropout`. It is needed unless the rate is 0.
      offset: as in `dropout`.
      shard_spec: as in `dropout`. It describes the hidden layer, of shape (..., hidden).
      quantize: as in `linear`.
      backend: as in `dropout`.
    """
    x = _rows(x)
    up = _weights("up", up, x.dtype, x.shape[-1], "the last dimension of x")
    down = _weights("down", down, x.dtype, up.shape[1], "the columns of up")
    gate = checks.optional("gate", gate, up.shape)
    if gate is None and gate_bias is not None:
        raise ValueError("gate_bias needs a gate, got gate=None. For up's bias, pass up_bias.")
    gate = None if gate is None else gate.astype(x.dtype)
    operands = dict(
        drop=checked_dropout(dropout_rate, dropout_key, offset, x.dtype),
        x=x,
        up=up,
        down=down,
        gate=gate,
        bias=checks.optional("up_bias", up_bias, up.shape[1:]),
        gate_bias=checks.optional("gate_bias", gate_bias, up.shape[1:]),
    )
    options = checks.options(backend, shard_spec, x.ndim)
    params = _params(activation, negative_slope)
    if fp8.checked(quantize):
        return quantized.mlp(options, operands, params["activation"])
    return op.mlp(options, dict(operands, transposed=layout.is_transposed(up, gate)), **params)


def _rows(x: ArrayLike) -> jax.Array:
    x = checks.floating("x", x)
    if x.ndim == 0:
        raise ValueError("x must have shape (..., in), got a scalar. Give it a last dimension.")
    return x


def _weights(name: str, value: ArrayLike, dtype: Any, rows: int, source: str) -> jax.Array:
    matrix = checks.floating(name, value)
    if matrix.ndim != 2 or matrix.shape[0] != rows:
        raise ValueError(
            f"{name} must be a matrix with {rows} rows, to match {source}, got shape "
            f"{matrix.shape}. Weights are (in, out), as in Flax: transpose PyTorch's."
        )
    return jnp.asarray(matrix, dtype)


def _params(activation: ActivationLike, negative_slope: float) -> dict[str, Any]:
    chosen = checked_activation(activation, negative_slope)
    return dict(activation=chosen, kernels=settings.current("product_kernels"))
