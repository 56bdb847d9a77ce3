"""Sparsification.

Stock is `lax.top_k(abs(x), k)` or `jnp.nonzero(abs(x) >= t, size=capacity)`, then a gather of the
values. `lax.top_k` always sorts its result. Heavy-tailed input is Cauchy. A threshold passes 1% of
the entries, but all of the equal ones. Copy speed counts one read of the input, and the result.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from benchmarks.case import Case, Sweep, label, normal, on_gpu, ours
from jaxops import sparsify

# Each kind of input, and its threshold.
KINDS: dict[str, tuple[Callable[[int], Array], float]] = {
    "normal": (lambda size: normal(0, (size,), jnp.float32), 2.576),
    "heavy-tailed": (lambda size: jax.random.cauchy(jax.random.key(0), (size,)), 63.66),
    "all equal": (lambda size: jnp.full(size, 0.75), 0.75),
}


def top_k(
    kind: str,
    size: int,
    *backends: str,
    share: float = 0.01,
    dtype: DTypeLike = jnp.float32,
    sorted: bool = False,
) -> Case:
    k, width = round(share * size), jnp.dtype(dtype).itemsize

    def op(x: Array, **options: Any) -> sparsify.Sparse:
        return sparsify.top_k(x, k, sorted=sorted, **options)

    def stock(x: Array) -> tuple[Array, Array]:
        indices = lax.top_k(abs(x), k)[1]
        return x[indices], indices

    return Case(
        f"top_k{', sorted' * sorted}, {100 * share:g}% of {label((size,), dtype)}, {kind}",
        lambda: (KINDS[kind][0](size).astype(dtype),),
        {**ours(op, *backends), "stock": stock},
        bytes=size * width + k * (width + 4),
    )


def threshold(kind: str, size: int, *backends: str) -> Case:
    (make, t), capacity = KINDS[kind], round(0.0101 * size)

    def op(x: Array, **options: Any) -> sparsify.Sparse:
        return sparsify.threshold(x, t, capacity, **options)

    def stock(x: Array) -> tuple[Array, Array, Array]:
        (indices,) = jnp.nonzero(abs(x) >= t, size=capacity, fill_value=size)
        return x.at[indices].get(mode="fill", fill_value=0), indices, (abs(x) >= t).sum()

    return Case(
        f"threshold, {label((size,), jnp.float32)}, {kind}",
        lambda: (make(size),),
        {**ours(op, *backends), "stock": stock},
        bytes=4 * size + 8 * capacity,
    )


def zero_below(size: int, *backends: str) -> Case:
    make, t = KINDS["normal"]

    def op(x: Array, **options: Any) -> Array:
        return sparsify.zero_below(x, t, **options)

    return Case(
        f"zero_below, {label((size,), jnp.float32)}",
        lambda: (make(size),),
        {**ours(op, *backends), "stock": lambda x: jnp.where(abs(x) < t, 0, x)},
        bytes=8 * size,
    )


def cases() -> Iterator[Case]:
    size = 2**26 if on_gpu() else 2**20
    for kind in KINDS:
        backends = ("pallas", "xla") if kind == "normal" else ()
        yield top_k(kind, size, *backends)
        yield threshold(kind, size, *backends)
    yield top_k("normal", size, sorted=True)
    yield top_k("normal", size, dtype=jnp.bfloat16)
    yield top_k("normal", size, share=0.001)
    yield top_k("normal", size, share=0.1)
    yield zero_below(size, "cuda", "pallas")
    for power in range(10, int(math.log2(size)), 4):
        sweep = Sweep("top_k, 1%", "elements", 2**power)
        yield dataclasses.replace(top_k("normal", 2**power), bytes=None, sweep=sweep)
