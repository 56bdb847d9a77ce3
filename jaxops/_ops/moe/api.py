"""The public layer of experts and its checks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxops._core import checks, fp8
from jaxops._core.backend import Backend
from jaxops._ops.activation.arguments import checked_activation, checked_dropout
from jaxops._ops.activation.choice import ActivationLike
from jaxops._ops.moe import op
from jaxops._ops.ragged_dot import support


def moe(
    x: ArrayLike,
    experts: ArrayLike,
    weights: ArrayLike,
    up: ArrayLike,
    down: ArrayLike,
    *,
    gate: ArrayLike | None = None,
    up_bias: ArrayLike | None = None,
    gate_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    activation: ActivationLike = "gelu",
    negative_slope: float = 0.01,
    dropout_rate: ArrayLike = 0.0,
    dropout_key: jax.Array | None = None,
    offset: ArrayLike = 0,
    shard_spec: PartitionSpec | None = None,
    quantize: fp8.Quantize = None,
    backend: Backend | None = None,
) -> jax.Array:
    """For each token, the weighted sum of its experts' MLPs, in the dtype of `x`.

    That is the sum over `j` of `weights[..., j] * (mlp(x, up[e], down[e], ...) + down_bias[e])`,
    where `e = experts[..., j]`. No token is dropped, however uneven the loads are.

    Args:
      x: a float array of shape (..., in).
      experts: (..., k) integers, with k at most 32. -1 is no expert, and any other index out of
        range makes that token NaN.
      weights: (..., k) floats.
      up: (experts, in, hidden), for at most 1024 experts. All the kernels are rounded to the dtype
        of `x`.
      down: (experts, hidden, out).
      gate: None, or (experts, in, hidden). For SwiGLU, pass `activation="silu"` too.
      up_bias: None, or (experts, hidden).
      gate_bias: None, or (experts, hidden).
      down_bias: None, or (experts, out).
      activation: as in `bias_activation`, or with a gate GPT-OSS's "clamped_swiglu".
      negative_slope: that of "leaky_relu", as a Python number.
      dropout_rate: as `rate` in `dropout`, for the hidden layer, of shape (..., k, hidden).
      dropout_key: as `key` in `dropout`. It is needed unless the rate is 0.
      offset: as in `dropout`.
      shard_spec: as in `dropout`. It describes the hidden layer.
      quantize: as in `linear`.
      backend: as in `dropout`.
    """
    x, experts = checks.floating("x", x), support.integers("experts", experts)
    weights = checks.floating("weights", weights)
    if x.ndim == 0:
        raise ValueError("x must have shape (..., in), got a scalar. Give it a last dimension.")
    if (experts.ndim, experts.shape[:-1]) != (
        x.ndim,
        x.shape[:-1],
    ) or weights.shape != experts.shape:
        raise ValueError(
            f"experts and weights must both have shape (..., k), starting with the {x.shape[:-1]} "
            f"of x, got {experts.shape} and {weights.shape}. Pass the two results of jaxops.route."
        )
    support.check_choices(experts.shape[-1], "the last dimension of experts")
    up = _kernels("up", up, x.dtype, None, x.shape[-1], "the last dimension of x")
    count, _, hidden = up.shape
    support.check_experts(count, "the number of experts in up")
    down = _kernels("down", down, x.dtype, count, hidden, "up")
    gate = checks.optional("gate", gate, up.shape)
    if gate is None and gate_bias is not None:
        raise ValueError("gate_bias needs a gate, got gate=None. For up's bias, pass up_bias.")
    operands = dict(
        x=x,
        experts=experts,
        weights=weights,
        up=up,
        gate=None if gate is None else gate.astype(x.dtype),
        down=down,
        up_bias=checks.optional("up_bias", up_bias, (count, hidden)),
        gate_bias=checks.optional("gate_bias", gate_bias, (count, hidden)),
        down_bias=checks.optional("down_bias", down_bias, (count, down.shape[2])),
        drop=checked_dropout(dropout_rate, dropout_key, offset, x.dtype),
    )
    chosen = checked_activation(activation, negative_slope, joint=gate is not None)
    run = op.moe_fp8 if fp8.checked(quantize) else op.moe
    return run(checks.options(backend, shard_spec, x.ndim + 1), operands, activation=chosen)


def _kernels(
    name: str, value: ArrayLike, dtype: Any, count: int | None, rows: int, source: str
) -> jax.Array:
    kernels = checks.floating(name, value)
    if kernels.ndim != 3 or kernels.shape[1] != rows or count not in (None, kernels.shape[0]):
        raise ValueError(
            f"{name} must have shape ({count or 'experts'}, {rows}, ...), to match {source}, got "
            f"{kernels.shape}. Kernels are (experts, in, out): transpose PyTorch's."
        )
    return jnp.asarray(kernels, dtype)
