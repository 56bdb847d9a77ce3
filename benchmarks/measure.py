"""Compiles and times cases. The results are plain data, ready for JSON."""

import dataclasses
import datetime
import functools
import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from benchmarks import hold
from benchmarks.case import Beside, Case, External, Function, InPlace, Variant, normal, on_gpu
from jaxops._core.backend import explain_default

Record = dict[str, Any]
Compiling = Future[jax.stages.Compiled]

GPU_RUNS = 7
CPU_RUNS = 21
BESIDE_RUNS, BESIDE_MS = 20, 200  # so many calls, or those that take so long


def environment() -> Record:
    """Where and when the figures were taken."""
    device = jax.devices()[0]
    cpu = f"{platform.machine()} CPU, {os.cpu_count()} cores"
    return {
        "device": device.device_kind if on_gpu() else cpu,
        "timer": "kernel time" if on_gpu() else "wall time",
        "backend": explain_default()[0],
        "jax": jax.__version__,
        "platform": " ".join(device.client.platform_version.split()),
        "python": platform.python_version(),
        "date": datetime.date.today().isoformat(),
    }


def copy_speed() -> float:
    """Bytes read and written in a millisecond by a large copy."""
    shape, dtype = ((32768, 4096), jnp.bfloat16) if on_gpu() else ((4096, 4096), jnp.float32)
    x = jax.jit(lambda: normal(0, shape, dtype))()
    # XLA makes a true copy a memcpy, which is no kernel and so goes untimed. Negation is free.
    return 2 * x.nbytes / milliseconds(jax.jit(lambda x: -x), (x,))


def milliseconds(function: Function, args: Sequence[Any]) -> float:
    """The median time of a jitted or compiled function, after one call to warm up."""
    if on_gpu():
        from jax.experimental.mosaic.gpu import profiler

        # One profiling session for all the runs, since each session attaches CUPTI anew.
        _, times = profiler.measure(function, iterations=GPU_RUNS)(*args)
        if times is None:
            raise RuntimeError("no kernel was launched")
        return statistics.median(times)

    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready(function(*args))
        return 1e3 * (time.perf_counter() - start)

    once()
    return statistics.median(once() for _ in range(CPU_RUNS))


@dataclasses.dataclass
class Carrying:
    """Calls a compiled step on the state that its last call left.

    It is a `jax.stages.Wrapped`. JAX's profiler would jit it otherwise, with the whole state as
    constants.
    """

    step: Function
    state: Any

    def __call__(self, *args: Any) -> None:
        self.state = jax.block_until_ready(self.step(self.state, *args))

    def lower(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("the step is compiled already")

    trace = lower


def milliseconds_beside(function: Function, args: Sequence[Any], held: int) -> float:
    """The mean wall time of calls in a row, while another stream holds `held` multiprocessors."""

    def mean(runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs - 1):
            function(*args)
        jax.block_until_ready(function(*args))
        return 1e3 * (time.perf_counter() - start) / runs

    mean(1)  # loads the kernels
    runs = min(BESIDE_RUNS, math.ceil(BESIDE_MS / mean(1)))
    mean(min(runs, 3))  # lets the allocator grow
    with hold.multiprocessors(held):
        return mean(runs)


def run(cases: Sequence[Case]) -> Iterator[Record]:
    """Yields a record for each case. A variant that fails is recorded, and the rest go on."""
    # Leaving the pool waits for the compiler, whose autotuning would disturb the timings.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = [_compile_case(pool, case) for case in cases]
    for case, (inputs, programs) in zip(cases, compiled, strict=True):
        yield {
            "name": case.name,
            "bytes": case.bytes,
            "flops": case.flops,
            "baseline": case.baseline,
            "sweep": case.sweep and case.sweep._asdict(),
            "variants": _time_case(case, inputs, programs),
        }


def _compile_case(
    pool: ThreadPoolExecutor, case: Case
) -> tuple[Compiling, dict[str, list[Compiling]]]:
    shapes = jax.eval_shape(case.inputs)
    programs = {name: _compile_variant(pool, v, shapes) for name, v in case.variants.items()}
    return _compile(pool, case.inputs, ()), programs


def _compile_variant(
    pool: ThreadPoolExecutor, variant: Variant, shapes: Sequence[Any]
) -> list[Compiling]:
    if isinstance(variant, External) and variant.start:
        pool.submit(variant.start())
    programs = [_compile(pool, function, shapes) for function in functions(variant)]
    if isinstance(variant, InPlace):
        state = jax.eval_shape(variant.first, *shapes)
        programs.append(_compile(pool, variant.step, (state, *shapes), donated=(0,)))
    return programs


def functions(variant: Variant) -> list[Function]:
    """A variant's functions of the case's inputs."""
    if isinstance(variant, External):
        return []
    if isinstance(variant, InPlace):
        return [variant.first]
    if isinstance(variant, Beside):
        return [variant.function]
    return variant if isinstance(variant, list) else [variant]


def _compile(
    pool: ThreadPoolExecutor, function: Function, shapes: Sequence[Any], donated: Sequence[int] = ()
) -> Compiling:
    # Tracing holds the GIL, so only the compiler gains from the pool.
    try:
        return pool.submit(jax.jit(function, donate_argnums=donated).lower(*shapes).compile)
    except Exception as error:
        failed: Compiling = Future()
        failed.set_exception(error)
        return failed


def _time_case(case: Case, inputs: Compiling, programs: dict[str, list[Compiling]]) -> Record:
    made = _attempt(lambda: {"args": jax.block_until_ready(inputs.result()())})
    if "args" not in made:
        return dict.fromkeys(case.variants, made)

    def time_program(program: Compiling, timer: Callable[..., float]) -> Record:
        compiled = program.result()
        memory = compiled.memory_analysis()
        return {
            "ms": timer(compiled, made["args"]),
            "temporaries": memory and memory.temp_size_in_bytes,
        }

    def time_variant(name: str) -> Record:
        variant = case.variants[name]
        if isinstance(variant, External):
            return {"ms": variant.milliseconds()}
        if isinstance(variant, InPlace):
            first, step = programs[name]
            state = first.result()(*made["args"])
            return time_program(step, lambda f, args: milliseconds(Carrying(f, state), args))
        timer: Callable[..., float] = milliseconds
        if isinstance(variant, Beside):
            timer = functools.partial(milliseconds_beside, held=variant.held)
        return min((time_program(p, timer) for p in programs[name]), key=lambda r: r["ms"])

    rounds = [
        {name: _attempt(time_variant, name) for name in case.variants} for _ in range(case.rounds)
    ]
    return {name: _median([results[name] for results in rounds]) for name in case.variants}


def _median(results: list[Record]) -> Record:
    """The middle result by time, or the first failure."""
    if failures := [result for result in results if "ms" not in result]:
        return failures[0]
    return sorted(results, key=lambda result: result["ms"])[len(results) // 2]


def _attempt(action: Callable[..., Record], *args: Any) -> Record:
    try:
        return action(*args)
    except NotImplementedError as error:
        return {"unavailable": str(error)}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"[:500]}


def speed(case: Record, ms: float, copy_speed: float) -> tuple[float, str] | None:
    """The speed of a variant and its unit, if the case says how much work it is."""
    if case["flops"]:
        return case["flops"] / ms / 1e9, " TFLOP/s"
    if case["bytes"]:
        return 100 * case["bytes"] / ms / copy_speed, "%"
    return None
