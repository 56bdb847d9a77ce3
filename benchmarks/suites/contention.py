"""Beside a collective.

NCCL's kernels hold whole multiprocessors while they run. In the columns marked "held", a kernel
spinning on another stream holds 16, which would slow a perfect kernel 1.14x on an H100. Each
case is both passes, in bfloat16, and stock attention is cuDNN's. These figures are wall times of
calls in a row, since the profiler would wait for the spinning kernel.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from benchmarks.case import HOT_ROUNDS, Beside, Case, both, on_gpu, with_variables
from benchmarks.peers import Problem
from benchmarks.suites import attention, head, products

HELD = 16


def alone_and_held(name: str, case: Case, **functions: Any) -> Case:
    """`case` with these functions for its variants."""
    loads = {", held": HELD, "": 0} if on_gpu() else {"": 0}
    variants = {
        f"{column}{suffix}": Beside(function, held)
        for column, function in functions.items()
        for suffix, held in loads.items()
    }
    baseline = f"stock{next(iter(loads))}"
    return dataclasses.replace(
        case, name=f"{name}{case.name}", variants=variants, baseline=baseline, rounds=HOT_ROUNDS
    )


def cases() -> Iterator[Case]:
    mlp = products.mlp((8192, 2048, 8192) if on_gpu() else (256, 128, 512), gated=True)
    yield alone_and_held("", mlp, jaxops=mlp.variants["jaxops"], stock=mlp.variants["stock"])
    if not on_gpu():
        return
    loss = head.head(8192, 2048, 128256)
    yield alone_and_held(
        "head, ", loss, jaxops=loss.variants["jaxops"], stock=loss.variants["stock"]
    )
    problem = Problem(4, 4096, 16, 128, causal=True, rate=0.0, backward=True)
    case = attention.case(problem)
    cudnn = both(lambda *inputs: attention.cudnn(problem, *inputs), (1, 2, 3))
    ours: Any = case.variants["jaxops"]
    yield alone_and_held("attention, ", case, jaxops=ours, stock=cudnn)
    pallas = with_variables(ours, JAXOPS_BACKEND="pallas")
    yield alone_and_held("Pallas attention, ", case, jaxops=pallas, stock=cudnn)
