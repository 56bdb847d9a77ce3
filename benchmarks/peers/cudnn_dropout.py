"""Times cuDNN's attention with dropout, which JAX has only as a private function."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

from benchmarks import measure
from benchmarks.peers import Problem, read_problems


def attend(problem: Problem, *arrays: Any) -> jax.Array:
    return dot_product_attention(
        *problem.for_cudnn(*arrays),
        scale=problem.size**-0.5,
        mask_type=MaskType.CAUSAL if problem.causal else MaskType.NO_MASK,
        dropout_rate=problem.rate,
    )


def lower(problem: Problem) -> list[jax.stages.Lowered]:
    timed = jax.jit(problem.timed(attend)).lower(*jax.eval_shape(problem.inputs))
    return [jax.jit(problem.inputs).lower(), timed]


def main() -> None:
    with ThreadPoolExecutor() as pool:
        programs = [[pool.submit(x.compile) for x in lower(problem)] for problem in read_problems()]
    for inputs, program in programs:
        print(measure.milliseconds(program.result(), inputs.result()()), flush=True)


if __name__ == "__main__":
    main()
