"""Converted models.

The loss and all the gradients of ViT-B/16 and of BERT-base's encoder, written in Flax's own layers,
before and after `jaxops.nnx.convert`. Activations are bfloat16 and parameters float32. Shapes are
batch x tokens. Both have dropout of 0.1 after each branch. BERT also drops attention's weights, and
masks the padding of sequences that fill from half to all of their length.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

import jaxops.nnx
from benchmarks.case import HOT_ROUNDS, Case, normal, on_gpu

DTYPE, RATE, HEAD_SIZE = jnp.bfloat16, 0.1, 64
PATCH, CLASSES, WORDS = 16, 1000, 30522


@dataclasses.dataclass(frozen=True)
class Shape:
    batch: int
    tokens: int
    width: int = 768
    layers: int = 12


class Block(nnx.Module):
    def __init__(self, width: int, attention_rate: float, rngs: nnx.Rngs) -> None:
        shared: Any = dict(dtype=DTYPE, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            width // HEAD_SIZE,
            width,
            dropout_rate=attention_rate,
            broadcast_dropout=False,
            deterministic=False,
            decode=False,
            **shared,
        )
        self.norm1, self.norm2 = nnx.LayerNorm(width, **shared), nnx.LayerNorm(width, **shared)
        self.up = nnx.Linear(width, 4 * width, **shared)
        self.down = nnx.Linear(4 * width, width, **shared)
        self.dropout = nnx.Dropout(RATE, rngs=rngs)

    def mlp(self, x: Array) -> Array:
        return self.dropout(self.down(nnx.gelu(self.up(x))))


class Encoder(nnx.Module):
    def __init__(self, shape: Shape, attention_rate: float, rngs: nnx.Rngs) -> None:
        width = shape.width
        self.positions = nnx.Param(0.02 * rngs.params.normal((shape.tokens, width)))
        self.blocks = nnx.List([Block(width, attention_rate, rngs) for _ in range(shape.layers)])
        self.norm = nnx.LayerNorm(width, dtype=DTYPE, rngs=rngs)
        self.head = nnx.Linear(width, CLASSES, dtype=DTYPE, rngs=rngs)


class ViT(Encoder):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        super().__init__(shape, 0.0, rngs)
        self.embed = nnx.Linear(3 * PATCH**2, shape.width, dtype=DTYPE, rngs=rngs)

    @staticmethod
    def batch(shape: Shape) -> tuple[Array, ...]:
        return (normal(1, (shape.batch, shape.tokens - 1, 3 * PATCH**2), DTYPE),)

    def __call__(self, patches: Array) -> Array:
        x = jnp.pad(self.embed(patches), ((0, 0), (1, 0), (0, 0)))  # The class token comes first.
        x += self.positions[...].astype(DTYPE)
        for block in self.blocks:
            x += block.dropout(block.attention(block.norm1(x)))
            x += block.mlp(block.norm2(x))
        return self.head(self.norm(x)[:, 0])


class BERT(Encoder):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        super().__init__(shape, RATE, rngs)
        self.embed = nnx.Embed(WORDS, shape.width, dtype=DTYPE, rngs=rngs)

    @staticmethod
    def batch(shape: Shape) -> tuple[Array, ...]:
        tokens = jax.random.randint(jax.random.key(1), (shape.batch, shape.tokens), 0, WORDS)
        lengths = jnp.linspace(shape.tokens // 2, shape.tokens, shape.batch)
        return tokens, jnp.arange(shape.tokens) < lengths[:, None]

    def __call__(self, tokens: Array, filled: Array) -> Array:
        x = self.norm(self.embed(tokens) + self.positions[...].astype(DTYPE))
        for block in self.blocks:
            x = block.norm1(x + block.dropout(block.attention(x, mask=filled[:, None, None])))
            x = block.norm2(x + block.mlp(x))
        return self.head(x[:, 0])


def drawn(params: Any) -> Any:
    """Parameters like these, cut from one draw. A draw for each takes half a minute to compile."""
    size = max(x.size for x in jax.tree.leaves(params))
    noise = jax.lax.optimization_barrier(0.02 * normal(0, [size], jnp.float32))

    def cut(path: Any, x: Any) -> Array:
        return noise[: x.size].reshape(x.shape) + ("scale" in jax.tree_util.keystr(path))

    return jax.tree.map_with_path(cut, params)


def case(kind: Any, shape: Shape) -> Case:
    def parts() -> Any:
        return nnx.split(kind(shape, nnx.Rngs(0)), nnx.Param, ...)

    def step(params: Any, streams: Any, *batch: Array, converts: bool) -> Any:
        def loss(params: Any) -> Array:
            model = nnx.merge(graph, params, streams, copy=True)
            if converts:
                jaxops.nnx.convert(model)
            logits, labels = model(*batch).astype(jnp.float32), jnp.arange(shape.batch)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        return jax.value_and_grad(loss)(params)

    graph, outline, _ = jax.eval_shape(parts)
    return Case(
        f"{kind.__name__}, {shape.batch} x {shape.tokens}",
        lambda: (drawn(outline), parts()[2], *kind.batch(shape)),
        {name: functools.partial(step, converts=name == "jaxops") for name in ("jaxops", "stock")},
        rounds=HOT_ROUNDS,
    )


def cases() -> Iterator[Case]:
    small = Shape(2, 32, width=128, layers=1)
    yield case(ViT, Shape(128, 197) if on_gpu() else small)
    yield case(BERT, Shape(32, 512) if on_gpu() else small)
