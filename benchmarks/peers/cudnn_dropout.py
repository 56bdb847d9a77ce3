"""Times cuDNN's attention with dropout, which JAX has only as a private function."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

from benchmarks import measure
from benchmarks.case import both, normal
from benchmarks.peers import Problem, read_problems


def lower(problem: Problem) -> jax.stages.Lowered:
    attend = functools.partial(
        dot_product_attention,
        scale=problem.size**-0.5,
        mask_type=MaskType.CAUSAL if problem.causal else MaskType.NO_MASK,
        dropout_rate=problem.rate,
    )
    types = [jax.ShapeDtypeStruct(problem.shape, jnp.bfloat16)] * (3 + problem.backward)
    return jax.jit(both(attend, (0, 1, 2)) if problem.backward else attend).lower(*types)


def main() -> None:
    problems = read_problems()
    with ThreadPoolExecutor() as pool:
        programs = [pool.submit(lower(problem).compile) for problem in problems]
    random = jax.jit(normal, static_argnums=(1, 2))
    for problem, program in zip(problems, programs, strict=True):
        args = [random(seed, problem.shape, jnp.bfloat16) for seed in range(3 + problem.backward)]
        print(measure.milliseconds(program.result(), args), flush=True)


if __name__ == "__main__":
    main()
