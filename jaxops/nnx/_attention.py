"""Multi-head attention for Flax NNX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jaxops import _attention_fn, _self_attention


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`flax.nnx.MultiHeadAttention`, with its arguments and state, on `attention_fn` by default.

    Self-attention takes one product for query, key and value, and one for their gradients. Other
    uses, such as cross-attention, grouped heads and decoding, take Flax's three.
    """

    def __init__(
        self,
        *arguments: Any,
        attention_fn: Callable[..., jax.Array] = _attention_fn.attention_fn,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, attention_fn=attention_fn, **options)

    def __call__(  # type: ignore[override]
        self,
        inputs_q: jax.Array,
        inputs_k: jax.Array | None = None,
        inputs_v: jax.Array | None = None,
        *,
        mask: jax.Array | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        decode: bool | None = None,
        is_causal: bool = False,
        out_sharding: Any = None,
        defer_bias: bool = False,
        **others: Any,
    ) -> Any:
        """With `defer_bias`, returns `(output, bias)`, which a norm sums as its `input_bias`."""
        inputs = inputs_q, inputs_k, inputs_v
        # Flax's call would override an `is_causal` that is bound to the function.
        is_causal = is_causal or getattr(self.attention_fn, "keywords", {}).get("is_causal", False)
        deterministic = self.deterministic if deterministic is None else deterministic
        decode = self.decode if decode is None else decode
        is_causal = is_causal and not decode  # The cache brings its own mask.
        options: dict[str, Any] = dict(mask=mask, is_causal=is_causal, out_sharding=out_sharding)
        stream = rngs.dropout if isinstance(rngs, nnx.Rngs) else self.rngs if rngs is None else rngs
        drops = self.dropout_rate > 0 and not deterministic
        projections = self.query, self.key, self.value, self.out
        if (
            decode is not False
            or not _self_attention.can_merge(self, *inputs)
            or any(value is not None and value is not False for value in others.values())
            or not all(map(_is_plain, projections))
            or self.key.kernel.shape != self.query.kernel.shape
            # Flax reports these mistakes.
            or inputs_q.shape[-1] != self.in_features
            or (drops and (deterministic is None or stream is None))
        ):
            options |= dict(deterministic=deterministic, rngs=rngs, decode=decode)
            call = functools.partial(super().__call__, *inputs, **options, **others)  # type: ignore[misc]
            return _self_attention.unmerged(self, call, defer_bias)

        options |= dict(deterministic=not drops, dropout_rng=stream() if drops and stream else None)
        *inward, outward = (
            (layer.kernel[...], None if layer.bias is None else layer.bias[...])
            for layer in projections
        )
        return _self_attention.attend(
            self, inputs_q, inward, outward, defer_bias=defer_bias, **options
        )


def _is_plain(layer: Any) -> bool:
    """Whether a projection is still only its kernel and bias, which a LoRA wrapper is not."""
    return type(layer) is nnx.LinearGeneral and layer.promote_dtype is nnx.nn.dtypes.promote_dtype
