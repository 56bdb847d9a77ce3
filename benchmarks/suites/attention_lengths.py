"""Attention against length.

Each batch holds 16384 tokens on a GPU and 1024 on a CPU, with 16 heads of size 128 and no causal
mask. The method is that of the attention suite.
"""

import dataclasses
from collections.abc import Iterator

from benchmarks.case import Case, Sweep, on_gpu
from benchmarks.suites import attention


def cases() -> Iterator[Case]:
    lengths = (128, 512, 1024, 4096, 8192, 16384) if on_gpu() else (128, 512, 1024)
    suite = attention.problems([(lengths[-1] // n, n, 16, 128, False) for n in lengths])
    for problem in suite:
        sweep = Sweep(attention.passes(problem), "length", problem.length)
        yield dataclasses.replace(attention.case(problem, suite), sweep=sweep)
