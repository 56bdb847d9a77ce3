"""A mixture of experts for Flax NNX."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer

from jaxops._core import fp8
from jaxops._flax import experts, mlp
from jaxops._ops.activation.choice import ActivationLike
from jaxops._ops.route.api import Score
from jaxops.nnx._dropout import Dropout, KeySource
from jaxops.nnx._linear import fused_dropout, placed
from jaxops.nnx._mlp import MLP, GatedMLP


class _Kernels(nnx.Module):
    """One layer of every expert: a kernel of shape (experts, in, out), and perhaps a bias."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        kernel_init: Initializer,
        bias_init: Initializer,
        use_bias: bool,
        dtype: Dtype,
        rngs: nnx.Rngs,
    ) -> None:
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, dtype))
        self.bias = nnx.data(None)
        if use_bias:
            self.bias = nnx.Param(bias_init(rngs.params(), shape[::2], dtype))


class MoE(nnx.Module):
    """A router and its experts, on `jaxops.route` and `jaxops.moe`. No token is dropped.

    Args:
      in_features: the width of the input.
      hidden_features: the width within each expert.
      num_experts: at most 1024.
      k: how many experts each token takes, at most 32.
      out_features: the width of the output. By default, that of the input.
      gated: whether the experts have a `gate` beside `up` and `down`.
      activation: as in `jaxops.moe`.
      score: as in `jaxops.route`.
      normalize: as in `jaxops.route`.
      groups: as in `jaxops.route`.
      top_groups: as in `jaxops.route`.
      weight_scale: a factor of the routing weights, DeepSeek-V3's `routed_scaling_factor`.
      use_selection_bias: whether the layer has a `selection_bias` for `jaxops.route`. It is an
        `nnx.BatchStat` that starts at zero, and the training loop updates it.
      shared_features: above 0, every token also takes an MLP of this width, called `shared`.
      dropout_rate: above 0, the layer has a `Dropout` called `dropout` for the hidden layer.
      use_bias: whether the experts have biases.
      dtype: as in `nnx.Linear`. The router's is float32.
      param_dtype: as in `nnx.Linear`.
      quantize: as in `jaxops.moe`, for the routed and the shared experts, and not the router.
      kernel_init: for the shape (experts, in, out). Give a variance-scaling one `batch_axis=0`.
      bias_init: for the shape (experts, out).
      down_options: `kernel_init` and `bias_init` for `down` alone.
      router_options: arguments of `nnx.Linear` for `router`, such as `use_bias=True`.
      shared_options: arguments of `MLP` for `shared`.
      rngs: as in `nnx.Linear`.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_experts: int,
        k: int,
        *,
        out_features: int | None = None,
        gated: bool = True,
        activation: ActivationLike = "silu",
        score: Score = "softmax",
        normalize: bool = True,
        groups: int | None = None,
        top_groups: int | None = None,
        weight_scale: float = 1.0,
        use_selection_bias: bool = False,
        shared_features: int = 0,
        dropout_rate: float = 0.0,
        use_bias: bool = False,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        quantize: fp8.Quantize = None,
        kernel_init: Initializer = experts.KERNEL_INIT,
        bias_init: Initializer = nnx.initializers.zeros,
        down_options: Mapping[str, Any] | None = None,
        router_options: Mapping[str, Any] | None = None,
        shared_options: Mapping[str, Any] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.hidden_features, self.shared_features = hidden_features, shared_features
        self.num_experts, self.k, self.groups, self.top_groups = num_experts, k, groups, top_groups
        self.score, self.normalize, self.weight_scale = score, normalize, weight_scale
        self.gated, self.activation, self.use_bias = gated, activation, use_bias
        self.dtype, self.param_dtype, self.quantize = dtype, param_dtype, quantize
        experts.check(self, shared_options)

        options = experts.router(self, router_options)
        self.router = nnx.Linear(in_features, num_experts, rngs=rngs, **options)
        inits = dict(kernel_init=kernel_init, bias_init=bias_init)
        for name, part in experts.kernels(self, in_features, inits, down_options).items():
            setattr(self, name, _Kernels(**part, use_bias=use_bias, dtype=param_dtype, rngs=rngs))
        self.selection_bias, self.shared = nnx.data(None), nnx.data(None)
        if use_selection_bias:
            self.selection_bias = nnx.BatchStat(jnp.zeros(num_experts, jnp.float32))
        if shared_features:
            options = dict(dropout_rate=dropout_rate) | experts.shared(
                self, in_features, shared_options
            )
            self.shared = (GatedMLP if gated else MLP)(in_features, rngs=rngs, **options)
        self.dropout = Dropout(dropout_rate, rngs=rngs) if dropout_rate else nnx.data(None)

    def __call__(
        self,
        inputs: jax.Array,
        out_sharding: Any = None,
        *,
        where: jax.Array | None = None,
        deterministic: bool | None = None,
        rngs: KeySource | None = None,
        return_routing: bool = False,
    ) -> Any:
        """With `return_routing`, returns `(y, routing)`.

        `routing` has `logits`, `experts`, `weights`, `loads` and the auxiliary `loss`. Tokens at
        which `where` is False take no routed expert, and count in neither of the last two.
        `deterministic` and `rngs` override those of the layer's `dropout`.
        """
        if mlp.width(inputs) != self.in_features:
            raise ValueError(
                f"inputs must have shape (..., {self.in_features}), got {jnp.shape(inputs)}. "
                "Make in_features their last size."
            )
        dropout, apart = fused_dropout(self.dropout, deterministic, rngs)
        if apart:
            raise ValueError(
                "the experts' dropout takes no broadcast_dims, got "
                f"{self.dropout.broadcast_dims}. Leave them empty."  # type: ignore[union-attr]
            )
        parts = {
            name: (part.kernel[...], _value(part.bias))
            for name in ("gate", "up", "down")
            if (part := getattr(self, name, None))
        }
        shared: Any = self.shared and self.shared(
            inputs, deterministic=deterministic, rngs=experts.shared_key(rngs)
        )
        logits, bias = self.router(inputs), _value(self.selection_bias)
        result = experts.apply(
            self, inputs, logits, parts, bias, shared, where, return_routing, **dropout
        )
        if return_routing:
            return placed(result[0], out_sharding), result[1]
        return placed(result, out_sharding)


def _value(variable: Any) -> jax.Array | None:
    return None if variable is None else variable[...]
