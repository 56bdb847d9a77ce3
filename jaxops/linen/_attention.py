"""Multi-head attention for Flax linen."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import linen

from jaxops import _attention_fn, _self_attention

_PROJECTIONS = "query", "key", "value", "out"


class MultiHeadDotProductAttention(linen.MultiHeadDotProductAttention):
    """Flax's layer of this name, with its arguments and parameters, on `attention_fn` by default.

    Self-attention takes one product for query, key and value, and one for their gradients. Other
    uses, such as cross-attention and decoding, take Flax's three.
    """

    attention_fn: Callable[..., jax.Array] = _attention_fn.attention_fn

    @linen.compact
    def __call__(  # type: ignore[override]
        self,
        inputs_q: jax.Array,
        inputs_k: jax.Array | None = None,
        inputs_v: jax.Array | None = None,
        *,
        mask: jax.Array | None = None,
        deterministic: bool | None = None,
        dropout_rng: jax.Array | None = None,
        defer_bias: bool = False,
        **others: Any,
    ) -> Any:
        """With `defer_bias`, returns `(output, bias)`, which a norm sums as its `input_bias`."""
        inputs = inputs_q, inputs_k, inputs_v
        options = dict(mask=mask, deterministic=deterministic, dropout_rng=dropout_rng)
        if (
            self.decode
            or not _self_attention.can_merge(self, *inputs)
            or self.qk_attn_weights_einsum_cls
            or self.attn_weights_value_einsum_cls
            or any(value is not None and value is not False for value in others.values())
            or self.is_initializing()
            or not all(self.has_variable("params", name) for name in _PROJECTIONS)
        ):
            call = functools.partial(super().__call__, *inputs, **options, **others)
            return _self_attention.unmerged(self, call, defer_bias)

        drops = self.dropout_rate > 0 and not linen.merge_param(
            "deterministic", self.deterministic, deterministic
        )
        if drops and dropout_rng is None:
            options["dropout_rng"] = self.make_rng("dropout")
        options["deterministic"] = not drops
        stored = (linen.meta.unbox(self.get_variable("params", name)) for name in _PROJECTIONS)
        *inward, outward = ((p["kernel"], p["bias"] if self.use_bias else None) for p in stored)
        return _self_attention.attend(
            self, inputs_q, inward, outward, defer_bias=defer_bias, **options
        )


class MultiHeadAttention(MultiHeadDotProductAttention):
    """Flax's other name for the layer. linen names a layer's parameters after its class."""
