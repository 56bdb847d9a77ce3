"""Dropout.

The rate is 0.1. Stock is Flax's expression, `where(bernoulli(key, 0.9, x.shape), x / 0.9, 0)`, with
JAX's default key. The residual's gradient is the cotangent itself, so no variant returns it.
`bernoulli` writes one byte for each 32 random bits, so arithmetic limits it, not memory.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jaxops
from benchmarks.case import Case, Sweep, both_variants, label, normal, on_gpu, ours

RATE = 0.1
Shape = tuple[int, int]


def stock_dropout(key: Array, x: Array) -> Array:
    return jnp.where(jax.random.bernoulli(key, 1 - RATE, x.shape), x / (1 - RATE), 0)


def dropout(shape: Shape, dtype: DTypeLike, *backends: str) -> Case:
    def op(key: Array, x: Array, **options: Any) -> Array:
        return jaxops.dropout(key, x, RATE, **options)

    return Case(
        f"dropout, {label(shape, dtype)}",
        lambda: (jax.random.key(0), normal(1, shape, dtype)),
        {**ours(op, *backends), "stock": stock_dropout},
        bytes=2 * math.prod(shape) * jnp.dtype(dtype).itemsize,
    )


def bias_dropout_add(shape: Shape, dtype: DTypeLike, *backends: str, backward: bool) -> Case:
    def op(key: Array, x: Array, bias: Array, residual: Array, **options: Any) -> Array:
        return jaxops.bias_dropout_add(key, x, bias, residual, RATE, **options)

    def stock(key: Array, x: Array, bias: Array, residual: Array) -> Array:
        return stock_dropout(key, x + bias) + residual

    def inputs() -> tuple[Array, ...]:
        shapes = [shape, shape[1:], shape] + [shape] * backward
        return jax.random.key(0), *(normal(seed, s, dtype) for seed, s in enumerate(shapes, 1))

    variants = ours(op, *backends)
    return Case(
        f"bias_dropout_add, {'both' if backward else 'forward'}, {label(shape, dtype)}",
        inputs,
        both_variants(variants, stock, wrt=(1, 2)) if backward else {**variants, "stock": stock},
        # Forward reads x and the residual and writes y. Backward reads dy and writes dx.
        bytes=(5 if backward else 3) * math.prod(shape) * jnp.dtype(dtype).itemsize,
    )


def bernoulli(shape: Shape, *backends: str) -> Case:
    def op(key: Array, **options: Any) -> Array:
        return jaxops.bernoulli(key, 1 - RATE, shape, **options)

    return Case(
        f"bernoulli, {label(shape, bool)}",
        lambda: (jax.random.key(0),),
        {**ours(op, *backends), "stock": lambda key: jax.random.bernoulli(key, 1 - RATE, shape)},
        bytes=math.prod(shape),
    )


def cases() -> Iterator[Case]:
    even, odd = ((32768, 4096), (30011, 4099)) if on_gpu() else ((2048, 4096), (1877, 4099))
    dtypes = (jnp.bfloat16, jnp.float32) if on_gpu() else (jnp.float32, jnp.bfloat16)
    for dtype in dtypes:
        yield dropout(even, dtype, "pallas")
        for shape in (even, odd):
            yield bias_dropout_add(shape, dtype, "pallas", backward=False)
            yield bias_dropout_add(shape, dtype, "pallas", backward=True)
    yield bernoulli(even, "pallas")

    shapes = [(2**power // 1024, 1024) for power in range(10, 26 if on_gpu() else 20, 3)]
    sweeps = {
        "dropout": [dropout(shape, dtypes[0]) for shape in shapes],
        "bias_dropout_add, both": [bias_dropout_add(s, dtypes[0], backward=True) for s in shapes],
        "bernoulli": [bernoulli(shape) for shape in shapes],
    }
    for title, points in sweeps.items():
        for shape, case in zip(shapes, points, strict=True):
            # Small arrays stay in the cache, where a share of copy speed would mean nothing.
            sweep = Sweep(title, "elements", math.prod(shape))
            yield dataclasses.replace(case, bytes=None, sweep=sweep)
