"""`dot_product_attention` with the signature that the attention layers of NNX and linen call."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import checks
from jaxops._ops.attention.api import dot_product_attention


# linen passes only the arguments that are named here, so none of Flax's may hide in `options`.
def attention_fn(
    query: jax.Array,
    key: jax.Array | None = None,
    value: jax.Array | None = None,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: ArrayLike = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    module: Any = None,
    *,
    is_causal: bool = False,
    force_fp32_for_softmax: bool = True,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    **options: Any,
) -> jax.Array:
    """Flax's `dot_product_attention` on jaxops, for a layer's `attention_fn` argument.

    The arguments mean what they do in Flax, with any number of batch dimensions. The softmax is
    always in float32, and a query that can see no key gives zeros. `options` go to
    `jaxops.dot_product_attention`: bind them with `functools.partial`. As there, `query` may
    hold all three inputs.
    """
    if module is not None:
        raise ValueError(
            "jaxops never stores the attention weights, got sow_weights=True. "
            "Use Flax's own attention_fn to inspect them."
        )
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise ValueError(
            "jaxops computes both products in one kernel, got a custom einsum for one of them. "
            "Leave it out, or use Flax's own attention_fn."
        )
    given = dict(query=query, key=key, value=value)
    inputs: dict[str, Any] = {name: x for name, x in given.items() if x is not None}
    dtype = jnp.result_type(*inputs.values()) if dtype is None else dtype
    inputs = {name: jnp.asarray(x, dtype) for name, x in inputs.items()}
    sides: dict[str, Any] = dict(bias=bias, mask=None if mask is None else jnp.asarray(mask, bool))
    rank = 4 if len(inputs) == 1 else 3  # of one batch entry
    if len(batch := inputs["query"].shape[:-rank]) > 1:
        if any(x.shape[:-rank] != batch for x in inputs.values()):
            raise ValueError(
                "query, key and value must have the same batch dimensions, got "
                f"{', '.join(str(x.shape) for x in inputs.values())}. Broadcast them first."
            )
        inputs = {name: lax.collapse(x, 0, len(batch)) for name, x in inputs.items()}
        sides = {name: _one_batch(name, x, batch) for name, x in sides.items()}
    out = dot_product_attention(
        **inputs,
        **sides,
        is_causal=is_causal,
        dropout_rate=0.0 if deterministic else dropout_rate,
        dropout_key=dropout_rng,
        broadcast_dropout=broadcast_dropout,
        precision=precision,
        **options,
    )
    return out.reshape(*batch, *out.shape[-3:])


def _one_batch(name: str, x: Any, batch: tuple[int, ...]) -> Any:
    """Merges the batch dimensions. An array that the whole batch shares stays small."""
    if x is None or x.ndim <= 3:
        return x
    own, rest = x.shape[:-3], x.shape[-3:]
    checks.broadcastable(name, x.shape, batch + rest)
    if math.prod(own) == 1:
        return x.reshape(1, *rest)
    return jnp.broadcast_to(x, batch + rest).reshape(math.prod(batch), *rest)
