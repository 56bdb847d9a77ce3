"""Without the extension.

The Pallas kernels, which an install without the CUDA kernels runs on Hopper, beside those kernels.
The cases are from the suites of the same ops, and all are forward and backward.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from benchmarks.case import Case, on_gpu, with_variables
from benchmarks.suites import attention, cross_entropy, norm, products, rotary


def on_pallas(case: Case, prefix: str = "") -> Case:
    default: Any = case.variants["jaxops"]
    pallas = with_variables(default, JAXOPS_BACKEND="pallas")
    variants = {"jaxops pallas": pallas, "jaxops": default}
    return dataclasses.replace(case, name=prefix + case.name, variants=variants, baseline="jaxops")


def cases() -> Iterator[Case]:
    if not on_gpu():  # where Pallas is only an interpreter
        yield on_pallas(norm.block((64, 768)))
        return
    for problem in attention.problems(attention.SHAPES):
        if problem.backward:
            yield on_pallas(attention.case(problem), "attention, ")
    for shape in ((32768, 4096), (16384, 768)):
        yield on_pallas(norm.block(shape))
        yield on_pallas(norm.block(shape, "plain"))
    yield on_pallas(norm.block((32768, 4096), "pre-norm", rms=True))
    for shape in ((8192, 128256), (16384, 50257)):
        yield on_pallas(cross_entropy.softmax_cross_entropy(shape, jnp.bfloat16))
    yield on_pallas(rotary.turn((4, 4096, 16, 128), norm=True), "rotary, ")
    yield on_pallas(rotary.turn((4, 4096, 32, 128)), "rotary, ")
    yield on_pallas(products.gated_activation((16384, 8192)))
