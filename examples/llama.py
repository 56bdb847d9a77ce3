"""The decoder of Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE on jaxops, with optional LoRA adapters.

Its modules have the names that the checkpoints use. tensor_names.py translates the experts'.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

import jaxops
import jaxops.nnx
import sharding
import stack
from corpus import FILLER, Batch
from experts import Config as ExpertsConfig
from experts import Experts, Tally
from language_model import CausalAttention, LanguageModel, look_up

Tables = tuple[jax.Array, jax.Array]  # The cosines and sines of the rotary angles.


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of config.json, with Llama's defaults. families.py works out the last five."""

    vocab_size: int = 32000
    max_position_embeddings: int = 2048
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    attention_dropout: float = 0.0
    tie_word_embeddings: bool = False
    stretch: tuple[float, ...] = ()
    windows: tuple[int | None, ...] = ()  # One for each layer, or none.
    qkv_bias: bool = False
    qk_norm: bool = False
    experts: ExpertsConfig | None = None

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def rotary_tables(config: Config, positions: jax.Array) -> Tables:
    frequencies = config.rope_theta ** -(np.arange(0, config.head_size, 2) / config.head_size)
    if config.stretch:
        factor, few, many, length = config.stretch
        turns = frequencies * length / (2 * np.pi)
        frequencies *= np.interp(turns, [few, many], [1 / factor, 1])
    angles = positions[..., None] * frequencies.astype(np.float32)
    return jnp.cos(angles), jnp.sin(angles)


def turn(x: jax.Array, norm: Any, tables: Tables) -> jax.Array:
    """The rotation, and in the same pass each head's norm, if the model has one."""
    if norm is None:
        return jaxops.rotary(x, *tables)
    return jaxops.rotary(x, *tables, norm_scale=norm.scale[...], epsilon=norm.epsilon)


class Projection(nnx.Linear):
    """A product that can carry an adapter."""

    def __init__(
        self, inputs: int, outputs: int, dtype: DTypeLike, rngs: nnx.Rngs, bias: bool = False
    ) -> None:
        super().__init__(inputs, outputs, use_bias=bias, dtype=dtype, rngs=rngs)
        self.adapter: Any = nnx.data(None)

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        product = super().__call__(x)
        return product if self.adapter is None else self.adapter(x, add_to=product)


class Attention(nnx.Module):
    def __init__(
        self, config: Config, window: int | None, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        width, size = config.hidden_size, config.head_size
        queries, keys = config.num_attention_heads * size, config.key_heads * size
        self.head_size = size
        self.q_proj, self.k_proj, self.v_proj = (
            Projection(width, outputs, dtype, rngs, config.qkv_bias)
            for outputs in (queries, keys, keys)
        )
        self.o_proj = Projection(queries, width, dtype, rngs)
        self.q_norm, self.k_norm = (
            nnx.RMSNorm(size, epsilon=config.rms_norm_eps, rngs=rngs) if config.qk_norm else None
            for _ in range(2)
        )
        self.attend = CausalAttention(
            (config.key_heads, size), config.attention_dropout, dtype, rngs, window
        )

    def __call__(self, x: jax.Array, tables: Tables, segment_ids: jax.Array | None) -> jax.Array:
        query, key, value = (
            project(x).reshape(*x.shape[:2], -1, self.head_size)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = turn(query, self.q_norm, tables), turn(key, self.k_norm, tables)
        out = self.attend(query, key, value, segment_ids=segment_ids)
        return self.o_proj(out.reshape(*x.shape[:2], -1))


class MLP(nnx.Module):
    def __init__(self, config: Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        width, hidden = config.hidden_size, config.intermediate_size
        self.gate_proj = Projection(width, hidden, dtype, rngs)
        self.up_proj = Projection(width, hidden, dtype, rngs)
        self.down_proj = Projection(hidden, width, dtype, rngs)
        self.quantize: Any = None

    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        if up.adapter is not None:  # Adapters come between the products and the activation.
            return down(jaxops.gated_activation(gate(x), up(x)))
        options: Any = dict(gate=gate.kernel[...], activation="silu", quantize=self.quantize)
        return jaxops.mlp(x, up.kernel[...], down.kernel[...], **options)


def make_norm(config: Config, dtype: DTypeLike, rngs: nnx.Rngs) -> jaxops.nnx.DropoutAddRMSNorm:
    return jaxops.nnx.DropoutAddRMSNorm(
        config.hidden_size, epsilon=config.rms_norm_eps, dtype=dtype, rngs=rngs
    )


class Block(nnx.Module):
    """Each norm first adds the branch before it to the residual stream."""

    def __init__(
        self, config: Config, window: int | None, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.input_layernorm = make_norm(config, dtype, rngs)
        self.self_attn = Attention(config, window, dtype, rngs)
        self.post_attention_layernorm = make_norm(config, dtype, rngs)
        self.mlp: Any = (
            Experts(config.hidden_size, config.experts, dtype, rngs)
            if config.experts
            else MLP(config, dtype, rngs)
        )

    def __call__(
        self,
        x: jax.Array,
        residual: jax.Array | None,
        tally: Tally | None,
        tables: Tables,
        segment_ids: Any,
    ) -> tuple[jax.Array, jax.Array, Tally | None]:
        x, residual = self.input_layernorm(x, residual)
        x = self.self_attn(x, tables, segment_ids)
        x, residual = self.post_attention_layernorm(x, residual)
        if tally is None:
            return self.mlp(x), residual, None
        x, tally = self.mlp.tallied(x, tally, segment_ids != FILLER)
        return x, residual, tally


class Llama(LanguageModel):
    """The branches compute in `dtype`. The residual stream is float32."""

    def __init__(self, config: Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.config = config
        width, classes = config.hidden_size, config.vocab_size
        self.embed_tokens = nnx.Embed(classes, width, rngs=rngs)
        windows = config.windows or [None] * config.num_hidden_layers
        self.layers = nnx.List([Block(config, window, dtype, rngs) for window in windows])
        self.norm = make_norm(config, dtype, rngs)
        if not config.tie_word_embeddings:
            self.lm_head = nnx.Linear(width, classes, use_bias=False, rngs=rngs)
        if config.experts and config.experts.output_router_logits:
            self.router_loss = config.experts.router_aux_loss_coef

    def features(
        self, tokens: jax.Array, positions: jax.Array, segment_ids: jax.Array | None = None
    ) -> jax.Array:
        return self._run(tokens, positions, segment_ids, None)[0]

    def _run(
        self, tokens: jax.Array, positions: jax.Array, segment_ids: Any, tally: Tally | None
    ) -> tuple[jax.Array, Any]:
        tables = rotary_tables(self.config, positions)
        carry = look_up(self.embed_tokens, tokens), None, tally
        x, residual, tally = stack.run(self.layers, carry, tables, segment_ids, remat=self.remat)
        return self.norm(x, residual)[0], tally

    def head(self) -> jax.Array:
        if self.config.tie_word_embeddings:
            return sharding.whole(self.embed_tokens.embedding[...]).T
        return sharding.whole(self.lm_head.kernel[...])

    def logits(self, features: jax.Array) -> jax.Array:
        head = self.head().astype(features.dtype)
        return jnp.dot(features, head, preferred_element_type=jnp.float32)

    def loss(self, batch: Batch) -> jax.Array:
        features = self.features(batch.tokens, batch.positions, batch.segment_ids)
        return jaxops.linear_cross_entropy(features, self.head(), batch.labels)

    def loads(self, batch: Batch) -> jax.Array:
        return self._tallied(batch)[1].loads

    def objective(self, batch: Batch, share: Any = 1.0, loads: Any = None) -> jax.Array:
        if not self.router_loss:
            return super().objective(batch, share)
        features, tally = self._tallied(batch)
        loss = jaxops.linear_cross_entropy(features, self.head(), batch.labels)
        return share * loss + self.router_loss * tally.loss(self.config.experts, loads)

    def _tallied(self, batch: Batch) -> tuple[jax.Array, Tally]:
        empty = Tally.empty(self.config.experts)
        return self._run(batch.tokens, batch.positions, batch.segment_ids, empty)

    def use_fp8(self) -> None:
        """For the blocks' products, bar the routers' and the adapters'."""
        for _, layer in nnx.iter_modules(self):
            if isinstance(layer, Projection):
                layer.dot_general = jaxops.fp8_dot_general
            elif isinstance(layer, MLP | Experts):
                layer.quantize = "fp8"

    def add_adapters(self, rank: int, scale: float, rate: float, rngs: nnx.Rngs) -> None:
        """Gives the blocks' products, bar the experts', an adapter that at first adds nothing."""
        for layer in self._projections():
            layer.adapter = jaxops.nnx.LoRA(
                layer.in_features,
                rank,
                layer.out_features,
                scale=scale,
                dropout_rate=rate,
                dtype=layer.dtype,
                rngs=rngs,
            )

    def merge_adapters(self) -> None:
        """Adds each adapter into its kernel, which leaves a plain Llama."""
        for layer in self._projections():
            adapter, layer.adapter = layer.adapter, None
            a, b = sharding.whole((adapter.lora_a[...], adapter.lora_b[...]))
            kernel, change = layer.kernel[...], adapter.scale * jnp.dot(a, b, precision="highest")
            layer.kernel[...] = (kernel + change).astype(kernel.dtype)

    def _projections(self) -> list[Projection]:
        return [layer for _, layer in nnx.iter_modules(self) if isinstance(layer, Projection)]
