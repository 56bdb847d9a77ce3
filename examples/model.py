"""A small decoder-only transformer over bytes, in Flax NNX."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jaxops.nnx

VOCABULARY = 256


@dataclasses.dataclass(frozen=True)
class Config:
    context: int = 64
    width: int = 128
    heads: int = 2
    layers: int = 2
    dropout: float = 0.1
    dtype: DTypeLike = jnp.float32  # Of the activations. Parameters are always float32.
    stock: bool = False  # Flax's own layers in place of those of jaxops.


def make_dropout(config: Config, rngs: nnx.Rngs) -> nnx.Dropout:
    layer = nnx.Dropout if config.stock else jaxops.nnx.Dropout
    return layer(config.dropout, rngs=rngs)


class Block(nnx.Module):
    """Causal attention, then an MLP, each normalised before and dropped out after."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, dtype = config.width, config.dtype
        self.stock = config.stock
        # A window that ends at the query is causal, and lets the kernel skip half of the scores.
        causal = functools.partial(jaxops.nnx.attention_fn, local_window_size=(None, 0))
        self.attention_norm = nnx.LayerNorm(width, dtype=dtype, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            config.heads,
            width,
            dropout_rate=config.dropout,
            broadcast_dropout=False,
            attention_fn=nnx.dot_product_attention if config.stock else causal,
            deterministic=False,
            decode=False,
            dtype=dtype,
            rngs=rngs,
        )
        self.mlp_norm = nnx.LayerNorm(width, dtype=dtype, rngs=rngs)
        self.expand = nnx.Linear(width, 4 * width, dtype=dtype, rngs=rngs)
        self.contract = nnx.Linear(4 * width, width, dtype=dtype, rngs=rngs)
        self.dropout = make_dropout(config, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        causal = nnx.make_causal_mask(x[..., 0], dtype=jnp.bool) if self.stock else None
        x += self.dropout(self.attention(self.attention_norm(x), mask=causal))
        return x + self.dropout(self.contract(jax.nn.gelu(self.expand(self.mlp_norm(x)))))


class Transformer(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, dtype = config.width, config.dtype
        self.tokens = nnx.Embed(VOCABULARY, width, dtype=dtype, rngs=rngs)
        self.positions = nnx.Embed(config.context, width, dtype=dtype, rngs=rngs)
        self.dropout = make_dropout(config, rngs)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.norm = nnx.LayerNorm(width, dtype=dtype, rngs=rngs)
        self.head = nnx.Linear(width, VOCABULARY, dtype=dtype, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """From (batch, length) bytes, the float32 logits of the byte after each."""
        x = self.dropout(self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[-1])))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x)).astype(jnp.float32)
