"""Mixture of experts.

A layer of SwiGLU experts with its router, both passes, in bfloat16, for tokens x width x hidden,
experts and k. "bare" is the nine products alone, batched, at equal loads. "equal loads" is XLA's
sort and gathers round those, which is no real layer: it gives every expert the same number of rows,
whatever the router chose. In the uneven case, half of all choices fall on eight experts.

The peers drop no token either. "PyTorch" is `torch.compile` of such a sort and gathers round
`torch._grouped_mm`, with the gate and up kernels as one. "Tokamax" is XLA's round
`tokamax.ragged_dot`, at its default tuning. Each is timed if it is installed.
"""

import functools
import importlib.util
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
    External,
    Function,
    Variant,
    both,
    normal,
    on_gpu,
    with_variables,
)
from benchmarks.models.experts import moved
from benchmarks.peers.resident import Resident

LAYERS = {
    "Qwen3-30B": (16384, 2048, 768, 128, 8),
    "Granite-1B": (16384, 1024, 512, 32, 8),
    "GPT-OSS-20B": (16384, 2880, 2880, 32, 4),
    "Mixtral": (8192, 4096, 14336, 8, 2),
    "OLMoE": (16384, 2048, 1024, 64, 8),
    "DeepSeek-V2-Lite": (16384, 2048, 1408, 64, 6),
}
QUANTIZED = "GPT-OSS-20B", "Mixtral"
POPULAR = 8


def logits(x: Array, router: Array, skew: Array) -> Array:
    return jnp.matmul(x, router, preferred_element_type=jnp.float32) + skew


def ours(
    k: int,
    x: Array,
    router: Array,
    gate: Array,
    up: Array,
    down: Array,
    skew: Array,
    *_: Array,
    **options: Any,
) -> Array:
    routing = jaxops.route(logits(x, router, skew), k)
    return jaxops.moe(x, *routing, up, down, gate=gate, activation="silu", **options)


def sorted_layer(k: int, x: Array, scores: Array, apply: Function) -> Array:
    """`apply(rows, choices)` takes the rows in their experts' order, and the router's choices."""
    best, experts = jax.lax.top_k(scores, k)
    order = jnp.argsort(experts.ravel())
    back = jnp.argsort(order)
    outputs = apply(moved(jnp.repeat(x, k, 0), order, back), experts.ravel())
    each = moved(outputs, back, order).reshape(len(x), k, -1)
    return (each * jax.nn.softmax(best)[..., None]).sum(1).astype(x.dtype)


def equal_loads(
    k: int, x: Array, router: Array, gate: Array, up: Array, down: Array, skew: Array, *_: Array
) -> Array:
    def apply(rows: Array, choices: Array) -> Array:
        each = rows.reshape(len(up), -1, x.shape[1])
        return ((jax.nn.silu(each @ gate) * (each @ up)) @ down).reshape(rows.shape)

    return sorted_layer(k, x, logits(x, router, skew), apply)


def import_tokamax() -> Any:
    if not importlib.util.find_spec("tokamax"):
        raise NotImplementedError("tokamax is not installed")
    return importlib.import_module("tokamax")


def tokamax(
    k: int, x: Array, router: Array, gate: Array, up: Array, down: Array, skew: Array, *_: Array
) -> Array:
    def apply(rows: Array, choices: Array) -> Array:
        sizes = jax.nn.one_hot(choices, len(up), dtype=jnp.int32).sum(0)
        dot = functools.partial(import_tokamax().ragged_dot, group_sizes=sizes)
        return dot(jax.nn.silu(dot(rows, gate)) * dot(rows, up), down)

    return sorted_layer(k, x, logits(x, router, skew), apply)


@functools.cache
def pytorch(shape: tuple[int, ...]) -> Resident:
    return Resident("torch", "-m", "benchmarks.peers.grouped_mm", *map(str, shape))


def bare(
    x: Array,
    router: Array,
    gate: Array,
    up: Array,
    down: Array,
    skew: Array,
    rows: Array,
    dy: Array,
) -> list[Array]:
    z, g = jax.lax.optimization_barrier((rows @ up, rows @ gate))
    y, above = jax.lax.optimization_barrier((z @ down, rows @ down.mT))
    return [y, g.mT @ y, above @ up.mT, g @ gate.mT, rows.mT @ above, rows.mT @ z]


def layer(name: str, shape: tuple[int, ...], uneven: bool = False) -> Case:
    tokens, width, hidden, experts, k = shape

    def kernel(seed: int, *sizes: int) -> Array:
        return normal(seed, sizes, jnp.bfloat16) / math.sqrt(sizes[-2])

    def inputs() -> tuple[Array, ...]:
        x, dy = (normal(seed, (tokens, width), jnp.bfloat16) for seed in (0, 1))
        gate, up = (kernel(seed, experts, width, hidden) for seed in (2, 3))
        # Every other token takes the popular experts, and the rest keep off them.
        sign = jnp.where(jnp.arange(tokens) % 2, -100.0, 100.0)[:, None]
        skew = sign * (jnp.arange(experts) < POPULAR) * uneven
        rows = jnp.repeat(x, k, 0).reshape(experts, -1, width)
        down = kernel(5, experts, hidden, width)
        return x, kernel(4, width, experts), gate, up, down, skew, rows, dy

    def passes(function: Function, **options: Any) -> Function:
        return both(functools.partial(function, k, **options), range(5))

    variants: dict[str, Variant] = {"jaxops": passes(ours), "equal loads": passes(equal_loads)}
    if on_gpu():
        peer = pytorch(shape)
        time = functools.partial(peer.milliseconds, POPULAR * uneven)
        variants["PyTorch"] = External(time, peer.start)
    if on_gpu() and not uneven:
        variants["Tokamax"] = passes(tokamax)
        for backend in "pallas", "xla":
            variants[f"jaxops {backend}"] = with_variables(passes(ours), JAXOPS_BACKEND=backend)
        if name in QUANTIZED:
            variants["jaxops fp8"] = passes(ours, quantize="fp8")
    return Case(
        f"{name}{', uneven' * uneven}: {tokens} x {width} x {hidden}, {experts}, {k}",
        inputs,
        variants | {"bare": bare},
        flops=18 * tokens * k * width * hidden,
        baseline="equal loads",
        rounds=HOT_ROUNDS,
    )


def cases() -> Iterator[Case]:
    scale = 1 if on_gpu() else 16
    shapes = {name: (*(n // scale for n in s[:3]), *s[3:]) for name, s in LAYERS.items()}
    for name, shape in shapes.items():
        yield layer(name, shape)
    yield layer("Qwen3-30B", shapes["Qwen3-30B"], uneven=True)
