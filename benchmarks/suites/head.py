"""The head and its loss.

The mean loss of `x @ kernel` with both gradients, in bfloat16, for rows x width x classes. Stock is
Optax on logits converted to float32. "pair" is the product and then `softmax_cross_entropy` in
place, and "bare" is the three matrix products alone. Our temporaries include the float32 sum of the
kernel's gradient, which has 4 bytes for each of its elements.
"""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxops
from benchmarks.case import HOT_ROUNDS, Case, label, normal, on_gpu

SHAPES = (16384, 768, 50304), (16384, 2048, 128256), (8192, 2304, 256000)


def bare(x: Array, kernel: Array, labels: Array) -> tuple[Array, Array]:
    logits = jax.lax.optimization_barrier(x @ kernel)
    return logits @ kernel.T, x.T @ logits


def stock(x: Array, kernel: Array, labels: Array) -> Array:
    logits = (x @ kernel).astype(jnp.float32)
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, labels))


def pair(x: Array, kernel: Array, labels: Array) -> Array:
    return jaxops.softmax_cross_entropy(x @ kernel, labels, overwrite_logits=True).mean()


def head(rows: int, width: int, classes: int) -> Case:
    def inputs() -> tuple[Array, ...]:
        kernel = normal(1, (width, classes), jnp.bfloat16) * (2 / math.sqrt(width))
        labels = jax.random.randint(jax.random.key(2), (rows,), 0, classes)
        return normal(0, (rows, width), jnp.bfloat16), kernel, labels

    losses = dict(jaxops=jaxops.linear_cross_entropy, pair=pair, stock=stock)
    return Case(
        label((rows, width, classes), jnp.bfloat16),
        inputs,
        {name: jax.value_and_grad(loss, (0, 1)) for name, loss in losses.items()} | {"bare": bare},
        flops=6 * rows * width * classes,
        rounds=HOT_ROUNDS,
    )


def cases() -> Iterator[Case]:
    for shape in SHAPES:
        yield head(*(size if on_gpu() else size // 32 for size in shape))
