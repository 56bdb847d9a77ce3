"""fp8.

Both passes with `quantize="fp8"`, casts included, for rows x width x outputs, hidden units or
classes. "bfloat16" is the same call without it. "XLA's fp8" is plain JAX with one scale for each
array. The speed-up is over bfloat16.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from benchmarks.case import HOT_ROUNDS, Case, Function, both, label, normal, on_gpu
from benchmarks.peers import xla_fp8
from benchmarks.suites import head as heads

Sizes = tuple[int, int, int]
LINEAR = (1024, 4096, 4096), (8192, 1024, 1024), (8192, 1024, 4096), (8192, 2048, 2048)
SWIGLU = (1024, 2048, 8192), (16384, 576, 1536), (16384, 1024, 3072), (8192, 2048, 8192)


def case(name: str, sizes: Sizes, ours: Function, plain: Function, *matrices: Any) -> Case:
    def inputs() -> tuple[Array, ...]:
        weights = (normal(i, s, jnp.bfloat16) / math.sqrt(s[0]) for i, s in enumerate(matrices, 2))
        dy = normal(1, (sizes[0], matrices[-1][1]), jnp.bfloat16)
        return normal(0, sizes[:2], jnp.bfloat16), *weights, dy

    forms: dict[str, Function] = {
        "jaxops": functools.partial(ours, quantize="fp8"),
        "bfloat16": ours,
        "XLA's fp8": plain,
    }
    return Case(
        f"{name}, {label(sizes, jnp.bfloat16)}",
        inputs,
        {column: both(f, range(1 + len(matrices))) for column, f in forms.items()},
        flops=6 * len(matrices) * math.prod(sizes),
        baseline="bfloat16",
        rounds=HOT_ROUNDS,
    )


def linear(sizes: Sizes) -> Case:
    return case("linear", sizes, jaxops.linear, xla_fp8.matmul, sizes[1:])


def swiglu(sizes: Sizes) -> Case:
    def ours(x: Array, up: Array, gate: Array, down: Array, **options: Any) -> Array:
        return jaxops.mlp(x, up, down, gate=gate, activation="silu", **options)

    def plain(x: Array, up: Array, gate: Array, down: Array) -> Array:
        return xla_fp8.matmul(jax.nn.silu(xla_fp8.matmul(x, gate)) * xla_fp8.matmul(x, up), down)

    return case("SwiGLU MLP", sizes, ours, plain, sizes[1:], sizes[1:], sizes[:0:-1])


def head(sizes: Sizes) -> Case:
    own = heads.head(*sizes)
    loss = functools.partial(jaxops.linear_cross_entropy, quantize="fp8")
    variants = dict(jaxops=jax.value_and_grad(loss, (0, 1)), bfloat16=own.variants["jaxops"])
    options: Any = dict(flops=own.flops, baseline="bfloat16", rounds=HOT_ROUNDS)
    return Case(f"head, {own.name}", own.inputs, variants, **options)


def cases() -> Iterator[Case]:
    if not on_gpu():
        yield swiglu((256, 128, 512))
        return
    yield from map(linear, (*LINEAR, (8192, 4096, 4096)))
    yield from map(swiglu, (*SWIGLU, (8192, 4096, 14336)))
    yield from map(head, [(8192, 2048, 128256), (8192, 4096, 128256)])
