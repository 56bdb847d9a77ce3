"""The switch between stock layers and those of jaxops, and what a model must tell the benchmark."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from jax import Array


@dataclasses.dataclass(frozen=True)
class Variant:
    """`attention` is "jaxops", which brings all of its layers, "flax" or "cudnn".

    With `cublas`, XLA does not try Triton's products. It can then fold sums into cuBLAS's.
    `fp8` is for the products of the decoders' blocks, and `fp8_head` for our head too.
    """

    attention: str
    rate: float = 0.0
    cublas: bool = False
    fp8: bool = False
    fp8_head: bool = False

    @property
    def fused(self) -> bool:
        return self.attention == "jaxops"

    @property
    def quantize(self) -> Any:
        return "fp8" if self.fp8 else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    """A model with float32 parameters and tied embeddings, and the shape of its batch."""

    batch: int
    length: int
    vocabulary: int
    layers: int
    width: int
    heads: int
    dtype: Any = jnp.bfloat16

    def model(self, variant: Variant) -> linen.Module:
        """Takes a batch and returns the mean loss. Every variant has the same parameters."""
        raise NotImplementedError

    def make_batch(self) -> tuple[np.ndarray, ...]:
        raise NotImplementedError

    def multiply_adds(self) -> int:
        """Those of the forward pass's products, without the scores that a causal limit hides."""
        raise NotImplementedError


def stock_loss(words: linen.Embed, x: Array, labels: Array) -> Array:
    logits = words.attend(x).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def rows_of(words: linen.Embed, tokens: Array) -> Array:
    """Flax casts the whole table first, and so sums its gradient in a second, bfloat16 one."""
    return jnp.take(words.embedding, tokens, axis=0).astype(words.dtype)
