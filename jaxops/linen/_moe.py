"""A mixture of experts for Flax linen."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.typing import Dtype, Initializer

from jaxops._core import fp8
from jaxops._flax import experts, mlp
from jaxops._ops.activation.choice import ActivationLike
from jaxops._ops.route.api import Score
from jaxops.linen._dense import fused_dropout
from jaxops.linen._mlp import MLP, GatedMLP


class _Kernels(linen.Module):
    """One layer of every expert: a kernel of shape (experts, in, out), and perhaps a bias."""

    shape: tuple[int, int, int]
    kernel_init: Initializer
    bias_init: Initializer

    @linen.compact
    def __call__(self, use_bias: bool, dtype: Dtype) -> mlp.Affine:
        kernel = self.param("kernel", self.kernel_init, self.shape, dtype)
        return kernel, self.param(
            "bias", self.bias_init, self.shape[::2], dtype
        ) if use_bias else None


class MoE(linen.Module):
    """A router and its experts, on `jaxops.route` and `jaxops.moe`. No token is dropped.

    The attributes are the arguments of `jaxops.nnx.MoE`, with `linen.Dense` for the router. The
    `selection_bias` is in the collection "batch_stats". `deterministic` and `rng_collection` are as
    in `linen.Dropout`.
    """

    hidden_features: int
    num_experts: int
    k: int
    out_features: int | None = None
    gated: bool = True
    activation: ActivationLike = "silu"
    score: Score = "softmax"
    normalize: bool = True
    groups: int | None = None
    top_groups: int | None = None
    weight_scale: float = 1.0
    use_selection_bias: bool = False
    shared_features: int = 0
    dropout_rate: float = 0.0
    deterministic: bool | None = None
    rng_collection: str = "dropout"
    use_bias: bool = False
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    quantize: fp8.Quantize = None
    kernel_init: Initializer = experts.KERNEL_INIT
    bias_init: Initializer = linen.initializers.zeros
    down_options: Mapping[str, Any] | None = None
    router_options: Mapping[str, Any] | None = None
    shared_options: Mapping[str, Any] | None = None

    @linen.compact
    def __call__(
        self,
        inputs: jax.Array,
        deterministic: bool | None = None,
        rng: jax.Array | None = None,
        *,
        where: jax.Array | None = None,
        return_routing: bool = False,
    ) -> Any:
        """With `return_routing`, returns `(y, routing)`.

        `routing` has `logits`, `experts`, `weights`, `loads` and the auxiliary `loss`. Tokens at
        which `where` is False take no routed expert, and count in neither of the last two.
        Dropout takes `rng`, or else a key from `rng_collection`.
        """
        experts.check(self, self.shared_options)
        width = mlp.width(inputs)
        options = experts.router(self, self.router_options)
        logits = linen.Dense(self.num_experts, name="router", **options)(inputs)
        inits = dict(kernel_init=self.kernel_init, bias_init=self.bias_init)
        parts = {
            name: _Kernels(**part, name=name)(self.use_bias, self.param_dtype)
            for name, part in experts.kernels(self, width, inits, self.down_options).items()
        }
        bias = shared = None
        if self.use_selection_bias:
            zeros = jnp.zeros, self.num_experts, jnp.float32
            bias = self.variable("batch_stats", "selection_bias", *zeros).value
        if self.shared_features:
            options = {
                n: getattr(self, n) for n in ("dropout_rate", "deterministic", "rng_collection")
            }
            options |= experts.shared(self, width, self.shared_options)
            block = (GatedMLP if self.gated else MLP)(name="shared", **options)
            shared = block(inputs, deterministic, experts.shared_key(rng))
        dropout = fused_dropout(self, deterministic, rng)
        return experts.apply(
            self, inputs, logits, parts, bias, shared, where, return_routing, **dropout
        )
