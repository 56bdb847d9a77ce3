"""A mixture of experts with its router. `layer` is NNX's or linen's, whose attributes are alike."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.linen.dtypes import canonicalize_dtype

import jaxops
from jaxops._core import checks, fp8
from jaxops._flax.mlp import Affine
from jaxops._ops.activation.arguments import checked_activation
from jaxops._ops.ragged_dot import support
from jaxops._ops.route import api as routing

# Without `batch_axis`, the experts would count towards each one's fan-in.
KERNEL_INIT = jax.nn.initializers.lecun_normal(batch_axis=0)


class Routing(NamedTuple):
    """What the router of an `MoE` layer did in one call."""

    logits: jax.Array  # (..., experts)
    experts: jax.Array  # (..., k), and -1 for padding
    weights: jax.Array  # (..., k)
    loads: jax.Array  # (experts,): how many choices each expert got
    loss: jax.Array  # `jaxops.load_balancing_loss`


def check(layer: Any, shared_options: Mapping[str, Any] | None) -> None:
    """Refuses a layer's settings before its parameters are made."""
    for name in ("num_experts", "hidden_features", "out_features", "shared_features"):
        size = getattr(layer, name)
        if size is None and name in ("out_features", "shared_features"):
            continue
        if not isinstance(size, numbers.Integral):
            raise TypeError(f"{name} must be an integer, got {size!r}. Pass a Python int.")
        if int(size) < 0:
            raise ValueError(f"{name} must not be negative, got {size}. Pass a size.")
    support.check_experts(layer.num_experts, "num_experts")
    routing.checked_choice(layer.num_experts, layer.k, layer.score, layer.groups, layer.top_groups)
    checked_activation(layer.activation, joint=layer.gated)
    fp8.checked(layer.quantize)
    if layer.shared_features and "activation" not in (shared_options or {}):
        try:
            checked_activation(layer.activation)
        except ValueError:
            raise ValueError(
                f"shared experts don't take the activation {layer.activation!r}. "
                "Give them another, as in shared_options=dict(activation='silu')."
            ) from None


def kernels(layer: Any, width: int, inits: Mapping[str, Any], down_options: Any) -> dict[str, Any]:
    """By name, the `shape`, `kernel_init` and `bias_init` of each of the experts' parts."""
    if unknown := set(down_options or ()) - set(inits):
        raise ValueError(
            f"down_options may hold {' and '.join(inits)}, got {', '.join(sorted(unknown))}. "
            "Leave that out."
        )
    count, hidden = layer.num_experts, layer.hidden_features
    inward = dict(inits, shape=(count, width, hidden))
    down = dict(inits, shape=(count, hidden, _out_features(layer, width))) | dict(
        down_options or {}
    )
    return dict.fromkeys(("gate", "up") if layer.gated else ("up",), inward) | dict(down=down)


def router(layer: Any, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The arguments of the router's linear layer. Logits in 16 bits would often tie."""
    return dict(use_bias=False, dtype=jnp.float32, param_dtype=layer.param_dtype) | dict(
        options or {}
    )


def shared(layer: Any, width: int, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The arguments of the shared experts' MLP, but for those of its dropout."""
    names = "activation", "use_bias", "dtype", "param_dtype", "quantize"
    same = {name: getattr(layer, name) for name in names}
    sizes = dict(hidden_features=layer.shared_features, out_features=_out_features(layer, width))
    return same | sizes | dict(options or {})


def shared_key(source: Any) -> Any:
    """What the shared experts' dropout takes for a caller's key, so that the masks differ."""
    return jax.random.fold_in(source, 1) if isinstance(source, jax.Array) else source


def apply(
    layer: Any,
    x: jax.Array,
    logits: jax.Array,
    parts: Mapping[str, Affine],
    selection_bias: jax.Array | None,
    shared: jax.Array | None,
    where: jax.Array | None,
    return_routing: bool,
    **dropout: Any,
) -> Any:
    """The layer's result, given the outputs of its router and of its shared experts."""
    choice = {name: getattr(layer, name) for name in ("score", "normalize", "groups", "top_groups")}
    experts, weights = jaxops.route(logits, layer.k, selection_bias=selection_bias, **choice)
    weights *= layer.weight_scale
    if where is not None:
        counted = routing.checked_where(where, logits.shape[:-1])
        experts, weights = jnp.where(counted, experts, -1), jnp.where(counted, weights, 0)
    operands: dict[str, Any] = {name: kernel for name, (kernel, _) in parts.items()}
    operands |= {f"{name}_bias": bias for name, (_, bias) in parts.items()}
    dtype = canonicalize_dtype(x, *operands.values(), dtype=layer.dtype)
    x = checks.required("inputs", x).astype(dtype)
    options = dict(dropout, activation=layer.activation, quantize=layer.quantize)
    y = jaxops.moe(x, experts, weights, **operands, **options)
    y = y if shared is None else y + shared
    if not return_routing:
        return y
    loss, loads = routing.balance(logits, experts, where, layer.score)
    return y, Routing(logits, experts, weights, loads, loss)


def _out_features(layer: Any, width: int) -> int:
    return width if layer.out_features is None else layer.out_features
