"""Bias, activation and dropout.

Stock is `jax.nn`'s function of `x + bias`, then Flax's dropout at rate 0.1 where the name says so.
"Both" reads `x` twice and `dy` once, and writes `y` and `dx`.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jaxops
from benchmarks.case import Case, both_variants, label, normal, on_gpu, ours
from benchmarks.suites.dropout import RATE, stock_dropout

STOCK: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}


def case(
    activation: str,
    shape: tuple[int, ...],
    *backends: str,
    rate: float = 0,
    dtype: DTypeLike = jnp.bfloat16,
    bias_shape: tuple[int, ...] | None = None,
    backward: bool = True,
) -> Case:
    def op(key: Array, x: Array, bias: Array, **options: Any) -> Array:
        return jaxops.bias_activation_dropout(key, x, bias, rate, activation, **options)

    def stock(key: Array, x: Array, bias: Array) -> Array:
        y = STOCK[activation](x + bias)
        return stock_dropout(key, y) if rate else y

    def inputs() -> tuple[Array, ...]:
        shapes = [shape, bias_shape or shape[-1:]] + [shape] * backward
        return jax.random.key(0), *(normal(seed, s, dtype) for seed, s in enumerate(shapes, 1))

    name = f"bias {bias_shape}" if bias_shape else "bias"
    name += f" + {activation}{' + dropout' * bool(rate)}, {'both' if backward else 'forward'}"
    variants = ours(op, *backends)
    return Case(
        f"{name}, {label(shape, dtype)}",
        inputs,
        both_variants(variants, stock, wrt=(1, 2)) if backward else {**variants, "stock": stock},
        bytes=(5 if backward else 2) * math.prod(shape) * jnp.dtype(dtype).itemsize,
    )


def cases() -> Iterator[Case]:
    large = (32768, 4096) if on_gpu() else (1024, 4096)
    for rate in 0, RATE:
        yield case("gelu", large, "pallas", rate=rate)
        yield case("gelu", large, rate=rate, backward=False)
    if not on_gpu():
        return
    for rate in 0, RATE:
        for shape in (16384, 3072), (16384, 768), (256, 1024), (30011, 4099):
            yield case("gelu", shape, rate=rate)
        yield case("gelu_exact", large, rate=rate)
    yield case("relu", large)
    yield case("silu", large)
    yield case("gelu", large, rate=RATE, dtype=jnp.float32)
    yield case("gelu", (32, 1024, 4096), bias_shape=(32, 1, 4096))
