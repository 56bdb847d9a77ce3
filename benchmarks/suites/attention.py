"""Attention.

Shapes are batch x length x heads x head size, in bfloat16, with a mask for each head. A forward
pass counts 4 x length² x head size operations a head, half of that if causal, and both passes 3.5
times as many. `jaxops sm80` forces the Ampere kernels. cuDNN's dropout is a private function of JAX
that takes no key; it and PyTorch's FlashAttention-2 are timed in processes of their own.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax import Array

import jaxops
from benchmarks import peers
from benchmarks.case import Case, External, Function, Variant, both, normal, on_gpu, with_variables
from benchmarks.peers import Problem

SHAPES = [
    (32, 512, 16, 64, False),
    (16, 1024, 12, 64, True),
    (4, 4096, 16, 128, False),
    (4, 4096, 16, 128, True),
]
RATES = 0.1, 0.0
MOST_STORED_SCORES = 2**30  # Flax needs 8 GiB for these.


def attend(problem: Problem, key: Array, *qkv: Any) -> Array:
    return jaxops.dot_product_attention(
        *qkv, is_causal=problem.causal, dropout_rate=problem.rate, dropout_key=key
    )


attend_sm80 = with_variables(attend, JAXOPS_ATTENTION_KERNELS="sm80")


def cudnn(problem: Problem, key: Array, q: Array, k: Array, v: Array) -> Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=problem.causal, implementation="cudnn")


def flax(problem: Problem, key: Array, q: Array, k: Array, v: Array) -> Array:
    if problem.batch * problem.heads * problem.length**2 > MOST_STORED_SCORES:
        raise NotImplementedError("not run where it would store more than 2^30 scores")
    mask = jnp.tri(problem.length, dtype=bool)[None, None] if problem.causal else None
    return linen.dot_product_attention(
        q, k, v, mask=mask, broadcast_dropout=False, dropout_rng=key, dropout_rate=problem.rate
    )


def passes(problem: Problem) -> str:
    return f"{'both' if problem.backward else 'forward'}, rate {problem.rate:g}"


def case(problem: Problem, suite: tuple[Problem, ...] = (), *, sm80: bool = False) -> Case:
    """`suite` is the problems that the peers time together. Without it there are no peers."""

    def timed(function: Function) -> Function:
        bound = functools.partial(function, problem)
        return both(bound, (1, 2, 3)) if problem.backward else bound

    def outside(peer: str) -> External:
        return External(functools.partial(peers.milliseconds, peer, problem, suite))

    def inputs() -> tuple[Array, ...]:
        arrays = (normal(seed, problem.shape, jnp.bfloat16) for seed in range(3 + problem.backward))
        return jax.random.key(4), *arrays

    variants: dict[str, Variant] = {"jaxops": timed(attend)}
    if sm80 and on_gpu():
        variants["jaxops sm80"] = timed(attend_sm80)
    if suite and on_gpu():
        variants["cuDNN"] = outside("cudnn_dropout") if problem.rate else timed(cudnn)
        variants["FlashAttention-2"] = outside("flash_attention")
    if suite:
        variants["Flax"] = timed(flax)
    forward = 4 * problem.batch * problem.heads * problem.length**2 * problem.size
    return Case(
        f"{' x '.join(map(str, problem.shape))}{' causal' * problem.causal}, {passes(problem)}",
        inputs,
        variants,
        flops=forward * (3.5 if problem.backward else 1) / (2 if problem.causal else 1),
        baseline="cuDNN" if on_gpu() else "Flax",
    )


def problems(shapes: list[tuple[int, int, int, int, bool]]) -> tuple[Problem, ...]:
    return tuple(
        Problem(*shape, rate, backward)
        for shape in shapes
        for backward in (False, True)
        for rate in RATES
    )


def cases() -> Iterator[Case]:
    suite = problems(SHAPES if on_gpu() else [(2, 512, 8, 64, False), (1, 1024, 8, 64, True)])
    for problem in suite:
        yield case(problem, suite, sm80=True)
    if on_gpu():
        yield case(Problem(1, 65536, 16, 128, causal=True, rate=0.1, backward=True))
