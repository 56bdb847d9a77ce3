"""Llama, Qwen and Granite in linen."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from jax import Array

import jaxops
import jaxops.linen
from benchmarks.models.experts import StockExperts
from benchmarks.models.workload import Variant, Workload, rows_of, stock_loss
from benchmarks.peers import xla_fp8

ROTARY_BASE = 500_000
Tables = tuple[Array, Array]  # the cosines and sines of the rotary angles


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Workload):
    """A stack of pre-norm blocks with rotary positions, grouped heads and SwiGLU, and no biases."""

    key_heads: int
    head_size: int
    hidden: int
    head_norms: bool = False  # whether each head's query and key have an RMS norm
    tied: bool = True  # whether the head is the embedding
    scan: bool = False  # whether the blocks are one loop, and each is rematerialised
    experts: int = 0  # 0 for a dense MLP
    k: int = 1  # the experts that a token takes

    def model(self, variant: Variant) -> linen.Module:
        return Decoder(self, variant)

    def make_batch(self) -> tuple[np.ndarray, ...]:
        """Random tokens and labels."""
        shape = 2, self.batch, self.length
        return tuple(np.random.default_rng(0).integers(self.vocabulary, size=shape, dtype=np.int32))

    def multiply_adds(self) -> int:
        features = 2 * (self.heads + self.key_heads) * self.head_size + 3 * self.k * self.hidden
        block = self.width * features + self.length * self.heads * self.head_size
        return self.batch * self.length * (self.layers * block + self.width * self.vocabulary)


class _Projection(linen.Module):
    """A product with a matrix, which is stored in the shape that Flax's attention layer has."""

    shape: tuple[int, ...]
    fp8: bool

    @linen.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", linen.initializers.lecun_normal(), self.shape)
        matrix = kernel.astype(x.dtype).reshape(x.shape[-1], -1)
        return xla_fp8.matmul(x, matrix) if self.fp8 else x @ matrix


class StockAttention(linen.Module):
    config: Config
    variant: Variant

    @linen.compact
    def __call__(self, x: Array, *, is_causal: bool, rotary: Tables) -> Array:
        config, size = self.config, self.config.head_size
        heads = dict(query=config.heads, key=config.key_heads, value=config.key_heads)
        projection = functools.partial(_Projection, fp8=self.variant.fp8)
        query, key, value = (
            projection((config.width, count, size), name=name)(x).reshape(*x.shape[:2], -1, size)
            for name, count in heads.items()
        )
        out = jax.nn.dot_product_attention(
            self._turn("query_ln", query, rotary),
            self._turn("key_ln", key, rotary),
            value,
            is_causal=is_causal,
            implementation="cudnn" if self.variant.attention == "cudnn" else "xla",
        )
        outward = projection((config.heads, size, config.width), name="out")
        return outward(out.reshape(*x.shape[:2], -1))

    def _turn(self, name: str, x: Array, tables: Tables) -> Array:
        if self.config.head_norms:
            x = linen.RMSNorm(dtype=x.dtype, name=name)(x)
        cos, sin = (table[:, None] for table in tables)
        first, second = jnp.split(x, 2, axis=-1)
        halves = first * cos - second * sin, second * cos + first * sin
        return jnp.concatenate([half.astype(x.dtype) for half in halves], axis=-1)


class StockGatedMLP(linen.Module):
    hidden: int
    fp8: bool

    @linen.compact
    def __call__(self, x: Array) -> Array:
        shape = x.shape[-1], self.hidden
        gate, up = (_Projection(shape, self.fp8, name=name)(x) for name in ("gate", "up"))
        return _Projection(shape[::-1], self.fp8, name="down")(jax.nn.silu(gate) * up)


def add_norm(
    config: Config, variant: Variant, name: str, x: Array, residual: Array | None
) -> tuple[Array, Array]:
    """The norm of the sum, and the sum."""
    if variant.fused:
        return jaxops.linen.DropoutAddRMSNorm(name=name)(x, residual)
    total = x if residual is None else x + residual
    return linen.RMSNorm(dtype=config.dtype, name=name)(total), total


class Block(linen.Module):
    """Takes and returns two arrays, whose sum is left to the next norm."""

    config: Config
    variant: Variant

    @linen.compact
    def __call__(self, x: Array, residual: Array | None, tables: Tables) -> tuple[Array, Array]:
        x, residual = add_norm(self.config, self.variant, "first_norm", x, residual)
        x = self._attention("attend")(x, is_causal=True, rotary=tables)
        x, residual = add_norm(self.config, self.variant, "second_norm", x, residual)
        return self._mlp("mlp")(x), residual

    def _attention(self, name: str) -> linen.Module:
        config = self.config
        if not self.variant.fused:
            return StockAttention(config, self.variant, name=name)
        return jaxops.linen.MultiHeadAttention(
            config.heads,
            qkv_features=config.heads * config.head_size,
            num_kv_heads=config.key_heads,
            normalize_qk="rms" if config.head_norms else False,
            use_bias=False,
            dtype=config.dtype,
            quantize=self.variant.quantize,
            name=name,
        )

    def _mlp(self, name: str) -> linen.Module:
        config = self.config
        options: Any = dict(dtype=config.dtype, quantize=self.variant.quantize, name=name)
        if config.experts:
            sizes = config.hidden, config.experts, config.k
            if not self.variant.fused:
                return StockExperts(*sizes, name=name)
            return jaxops.linen.MoE(*sizes, **options)
        if not self.variant.fused:
            return StockGatedMLP(config.hidden, self.variant.fp8, name=name)
        return jaxops.linen.GatedMLP(config.hidden, use_bias=False, **options)


class _Iteration(linen.Module):
    """A block that carries one array, since the loop saves all that it carries."""

    config: Config
    variant: Variant

    @linen.compact
    def __call__(self, x: Array, tables: Tables) -> tuple[Array, None]:
        return jnp.add(*Block(self.config, self.variant)(x, None, tables)), None


class Decoder(linen.Module):
    config: Config
    variant: Variant

    @linen.compact
    def __call__(self, tokens: Array, labels: Array) -> Array:
        config, variant = self.config, self.variant
        tables = jaxops.rotary_tables(jnp.arange(config.length), config.head_size, base=ROTARY_BASE)
        # Without the barrier XLA computes them again for every element that they turn.
        tables = jax.lax.optimization_barrier(tables)

        words = linen.Embed(config.vocabulary, config.width, dtype=config.dtype, name="words")
        x, residual = rows_of(words, tokens) if variant.fused else words(tokens), None
        if config.scan:
            loop = linen.scan(
                linen.remat(_Iteration, prevent_cse=False),
                variable_axes={"params": 0},
                split_rngs={"params": True},
                in_axes=linen.broadcast,
                length=config.layers,
            )
            x, _ = loop(config, variant, name="blocks")(x, tables)
        else:
            for _ in range(config.layers):
                x, residual = Block(config, variant)(x, residual, tables)
        x, _ = add_norm(config, variant, "norm", x, residual)
        if not config.tied:
            words = linen.Embed(config.vocabulary, config.width, dtype=config.dtype, name="head")
        if variant.fused:
            quantize: Any = "fp8" if variant.fp8_head else None
            return jaxops.linear_cross_entropy(x, words.embedding.T, labels, quantize=quantize)
        return stock_loss(words, x, labels)
