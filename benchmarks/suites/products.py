"""Products with an activation.

Sizes are rows x width x hidden, in bfloat16, and dropout is at rate 0.1. "Bare" is the matrix
products alone, by XLA. "Separate" is XLA's products with our elementwise kernels, and "all" has
our kernel for every product, whatever its size. The default chooses for each. Stock is Flax's
expression. A gated activation reads `gate` and `up` twice and `dy` once, and writes three arrays.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from benchmarks.case import (
    HOT_ROUNDS,
    Case,
    Function,
    both,
    both_variants,
    label,
    normal,
    on_gpu,
    ours,
    with_variables,
)
from benchmarks.suites.dropout import RATE, stock_dropout

Sizes = tuple[int, int, int]


def routes(op: Function) -> dict[str, Function]:
    """`op` by default and, on a GPU, with each choice of kernels."""
    names = ("all", "separate") if on_gpu() else ()
    return {"jaxops": op, **{n: with_variables(op, JAXOPS_PRODUCT_KERNELS=n) for n in names}}


def layer_inputs(sizes: Sizes, *weights: tuple[int, ...]) -> tuple[Array, ...]:
    """A key, `x`, and weights whose products have unit variance."""
    scaled = (normal(i, s, jnp.bfloat16) / math.sqrt(s[0]) for i, s in enumerate(weights, 2))
    return jax.random.key(0), normal(1, sizes[:2], jnp.bfloat16), *scaled


def title(name: str, rate: float, passes: str, sizes: Sizes) -> str:
    return f"{name}{' + dropout' * bool(rate)}, {passes}, {' x '.join(map(str, sizes))}"


def linear(sizes: Sizes) -> Case:
    def op(key: Array, x: Array, kernel: Array, bias: Array) -> Array:
        return jaxops.linear(x, kernel, bias, "gelu")

    return Case(
        title("linear + gelu", 0, "forward", sizes),
        lambda: layer_inputs(sizes, sizes[1:], sizes[2:]),
        {
            **routes(op),
            "bare": lambda key, x, kernel, bias: x @ kernel,
            "stock": lambda key, x, kernel, bias: jax.nn.gelu(x @ kernel + bias),
        },
        flops=2 * math.prod(sizes),
    )


def mlp(sizes: Sizes, *, gated: bool, rate: float = 0) -> Case:
    """The last weights are the gate, or else the bias."""

    def op(key: Array, x: Array, up: Array, down: Array, last: Array) -> Array:
        options: Any = dict(gate=last, activation="silu") if gated else dict(up_bias=last)
        return jaxops.mlp(x, up, down, dropout_rate=rate, dropout_key=key, **options)

    def stock(key: Array, x: Array, up: Array, down: Array, last: Array) -> Array:
        h = jax.nn.silu(x @ last) * (x @ up) if gated else jax.nn.gelu(x @ up + last)
        return (stock_dropout(key, h) if rate else h) @ down

    def bare(key: Array, x: Array, up: Array, down: Array, last: Array, dy: Array) -> Any:
        h, dh = x @ up, dy @ down.T
        results = [h @ down, h.T @ dy, x.T @ dh, dh @ up.T]
        if gated:  # with other operands, so that XLA merges nothing
            g = jax.lax.optimization_barrier(x) @ last
            results += [dy.T @ g, g @ last.T]
        return results

    def inputs() -> tuple[Array, ...]:
        weights = sizes[1:], sizes[:0:-1], sizes[1:] if gated else sizes[2:]
        return *layer_inputs(sizes, *weights), normal(9, sizes[:2], jnp.bfloat16)

    wrt = 1, 2, 3, 4
    variants = {name: both(f, wrt) for name, f in routes(op).items()}
    return Case(
        title("SwiGLU MLP" if gated else "GELU MLP", rate, "both", sizes),
        inputs,
        {**variants, "bare": bare, "stock": both(stock, wrt)},
        flops=(18 if gated else 12) * math.prod(sizes),
        rounds=HOT_ROUNDS,
    )


def gated_activation(shape: tuple[int, int], *backends: str, rate: float = 0) -> Case:
    def op(key: Array, gate: Array, up: Array, **options: Any) -> Array:
        return jaxops.gated_activation(gate, up, dropout_rate=rate, dropout_key=key, **options)

    def stock(key: Array, gate: Array, up: Array) -> Array:
        y = jax.nn.silu(gate) * up
        return stock_dropout(key, y) if rate else y

    return Case(
        f"gated silu{' + dropout' * bool(rate)}, both, {label(shape, jnp.bfloat16)}",
        lambda: (jax.random.key(0), *(normal(seed, shape, jnp.bfloat16) for seed in range(3))),
        both_variants(ours(op, *backends), stock, wrt=(1, 2)),
        bytes=8 * math.prod(shape) * 2,
    )


def cases() -> Iterator[Case]:
    if not on_gpu():
        yield mlp((256, 128, 512), gated=True)
        return
    yield linear((16384, 768, 3072))
    for rate in 0, RATE:
        yield mlp((16384, 768, 3072), gated=False, rate=rate)
    yield mlp((2048, 768, 3072), gated=False, rate=RATE)
    for sizes in (16384, 1024, 3072), (16384, 2048, 8192), (8192, 4096, 14336):
        yield mlp(sizes, gated=True)
    for rate in 0, RATE:
        yield gated_activation((16384, 8192), "pallas", rate=rate)
