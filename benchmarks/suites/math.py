"""Elementwise mathematics.

The default backend is XLA, so its column and the stock one time the same work.
"""

import math
from collections.abc import Iterator

import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxops
from benchmarks.case import Case, label, normal, on_gpu, ours


def case(name: str, arity: int, shape: tuple[int, int], dtype: DTypeLike) -> Case:
    return Case(
        f"{name}, {label(shape, dtype)}",
        lambda: tuple(normal(seed, shape, dtype) for seed in range(arity)),
        {**ours(getattr(jaxops.math, name), "cuda", "pallas"), "stock": getattr(jnp, name)},
        bytes=(arity + 1) * math.prod(shape) * jnp.dtype(dtype).itemsize,
    )


def cases() -> Iterator[Case]:
    shape = (32768, 4096) if on_gpu() else (2048, 4096)
    for dtype in jnp.float32, jnp.bfloat16:
        yield case("exp", 1, shape, dtype)
        yield case("add", 2, shape, dtype)
