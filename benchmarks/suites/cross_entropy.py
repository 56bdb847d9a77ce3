"""Cross-entropy and the row maximum.

The losses are timed forward and backward. Stock is Optax on logits converted to float32, and
`jnp.max`, which is also what `row_max` runs by default.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

import jaxops
from benchmarks.case import Case, both_variants, label, normal, on_gpu, ours

Shape = tuple[int, int]


def softmax_cross_entropy(shape: Shape, dtype: DTypeLike, *, soft: bool = False) -> Case:
    def stock(logits: Array, labels: Array) -> Any:
        if not soft:
            return optax.softmax_cross_entropy_with_integer_labels(logits.astype(float), labels)
        weights = labels.astype(float)
        loss = optax.softmax_cross_entropy(logits.astype(float), weights)
        return loss / weights.sum(-1)

    def inputs() -> tuple[Array, ...]:
        classes = jax.random.randint(jax.random.key(1), shape[:1], 0, shape[1])
        labels = abs(normal(1, shape, dtype)) if soft else classes
        return normal(2, shape, dtype), labels, normal(3, shape[:1], jnp.float32)

    return Case(
        f"softmax_cross_entropy, {'soft labels, ' * soft}{label(shape, dtype)}",
        inputs,
        both_variants(ours(jaxops.softmax_cross_entropy), stock, wrt=(0,)),
        # Each pass reads the logits and any soft labels, and the backward pass writes a gradient.
        bytes=(5 if soft else 3) * math.prod(shape) * jnp.dtype(dtype).itemsize,
    )


def maximum(shape: Shape, dtype: DTypeLike) -> Case:
    return Case(
        f"row_max, {label(shape, dtype)}",
        lambda: (normal(1, shape, dtype),),
        {**ours(jaxops.math.row_max, "cuda"), "stock": functools.partial(jnp.max, axis=-1)},
        bytes=math.prod(shape) * jnp.dtype(dtype).itemsize,
    )


def cases() -> Iterator[Case]:
    def shape(rows: int, width: int) -> Shape:
        return rows if on_gpu() else rows // 128, width

    yield softmax_cross_entropy(shape(8192, 128256), jnp.bfloat16)
    yield softmax_cross_entropy(shape(16384, 50257), jnp.bfloat16)
    yield softmax_cross_entropy(shape(8192, 50257), jnp.float32)
    yield softmax_cross_entropy(shape(2560, 30522), jnp.bfloat16)
    yield softmax_cross_entropy(shape(131072, 1000), jnp.bfloat16)
    yield softmax_cross_entropy(shape(8192, 50257), jnp.bfloat16, soft=True)
    for dtype in (jnp.float32, jnp.bfloat16):
        yield maximum(shape(32768, 4096), dtype)
