"""The training step, its state, and how the steps of many models are compiled and timed."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import optax

from benchmarks.measure import Record
from benchmarks.models.workload import Variant, Workload

ROUNDS, ROUND_SECONDS = 5, 0.4
OPTIMIZER = optax.adamw(1e-4)
OPTIMIZER_SCOPE = "optimizer"


class Step(NamedTuple):
    """`run` is `(state, batch) -> (state, loss)`, and consumes the state."""

    run: jax.stages.Compiled
    compile_seconds: float


class Programs(NamedTuple):
    """One model's programs, by variant. Each future holds its own failure."""

    make_state: Future[jax.stages.Compiled]
    steps: dict[str, Future[Step]]


@functools.cache
def _parameter_types(workload: Workload) -> Any:
    model = workload.model(Variant("flax"))
    return jax.eval_shape(model.init, jax.random.key(0), *workload.make_batch())["params"]


def make_state(workload: Workload) -> Any:
    """The parameters, the optimizer's state and a key. They serve every variant."""
    types = _parameter_types(workload)
    # All parameters are cut from one draw, which spares compiling hundreds of initializers.
    noise = 0.02 * jax.random.normal(jax.random.key(1), max(x.size for x in jax.tree.leaves(types)))
    noise = jax.lax.optimization_barrier(noise)
    params = jax.tree.map_with_path(
        lambda path, x: noise[: x.size].reshape(x.shape) + (path[-1].key == "scale"), types
    )
    return params, OPTIMIZER.init(params), jax.random.key(2)


@functools.cache
def _argument_types(workload: Workload) -> Any:
    return jax.eval_shape(functools.partial(make_state, workload)), workload.make_batch()


def trace_step(workload: Workload, variant: Variant) -> jax.stages.Traced:
    def step(state: Any, batch: Any) -> Any:
        params, moments, key = state
        key, dropout_key = jax.random.split(key)

        def loss(params: Any) -> Any:
            model = workload.model(variant)
            return model.apply({"params": params}, *batch, rngs={"dropout": dropout_key})

        value, gradients = jax.value_and_grad(loss)(params)
        with jax.named_scope(OPTIMIZER_SCOPE):
            updates, moments = OPTIMIZER.update(gradients, moments, params)
            return (optax.apply_updates(params, updates), moments, key), value

    return jax.jit(step, donate_argnums=0).trace(*_argument_types(workload))


def _compiler_options(variant: Variant) -> dict[str, Any]:
    options: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False} if variant.cublas else {}
    if variant.attention == "cudnn" and variant.rate:  # It aborts the process in a CUDA graph.
        options["xla_gpu_enable_command_buffer"] = ""
    return options


@functools.cache
def _lowered(workload: Workload, variant: Variant) -> tuple[jax.stages.Lowered, float]:
    _argument_types(workload)
    start = time.thread_time()
    return trace_step(workload, variant).lower(), time.thread_time() - start


def _lower(workload: Workload, variant: Variant) -> Callable[[], Step]:
    """Traces and lowers now, and returns the rest of the work, which needs no GIL."""
    lowered, lowering = _lowered(workload, dataclasses.replace(variant, cublas=False))

    def finish() -> Step:
        start = time.perf_counter()
        compiled = lowered.compile(_compiler_options(variant))
        return Step(compiled, lowering + time.perf_counter() - start)

    return finish


def compile_all(
    models: Mapping[Workload, Mapping[str, Variant]], say: Callable[[str], None]
) -> dict[Workload, Programs]:
    """Compiles everything side by side, from shapes alone, and returns when the GPU is idle.

    XLA tunes each matrix product once in a process. Models of one block go first, so that no
    variant's compile time includes tuning that the next variant is spared.
    """

    def in_turn(jobs: Sequence[Callable[[], Step]]) -> None:
        for job in jobs:
            job()

    def once_tuned(job: Callable[[], Step]) -> Step:
        wait(tuning)
        return job()

    tuning, programs = [], {}
    with ThreadPoolExecutor(sum(2 + len(variants) for variants in models.values())) as pool:
        for workload, variants in models.items():
            small = dataclasses.replace(workload, layers=1)
            tuning.append(pool.submit(in_turn, [_lower(small, v) for v in variants.values()]))
        for workload, variants in models.items():
            programs[workload] = Programs(
                pool.submit(jax.jit(functools.partial(make_state, workload)).lower().compile),
                {n: pool.submit(once_tuned, _lower(workload, v)) for n, v in variants.items()},
            )
        say("Traced")
        wait(tuning)
        say("Tuned")
    return programs


class Trainer:
    """A model's state on the device. Its variants share it, since a large one fits only once."""

    def __init__(self, workload: Workload, programs: Programs) -> None:
        self._make_state = programs.make_state.result()
        self._batch = jax.device_put(workload.make_batch())
        self._state = None

    def restart(self) -> None:
        self._state = None

    def train(self, step: Step, count: int) -> float:
        """Takes some steps, and returns the last loss."""
        state, self._state = self._state or self._make_state(), None
        for _ in range(count):
            state, loss = step.run(state, self._batch)
        self._state = state
        return float(loss)

    def milliseconds(self, step: Step, count: int) -> float:
        start = time.perf_counter()
        self.train(step, count)
        return 1e3 * (time.perf_counter() - start) / count


def measure(trainer: Trainer, steps: Mapping[str, Step]) -> dict[str, Record]:
    """The variants take turns, because a GPU at its power limit slows as it warms up."""
    results: dict[str, Record] = {}
    for name, step in steps.items():
        trainer.restart()
        memory = step.run.memory_analysis()
        results[name] = {
            "first_loss": trainer.train(step, 1),
            "temporaries": memory and memory.temp_size_in_bytes,
            "compile_seconds": step.compile_seconds,
            "steps_a_round": math.ceil(1e3 * ROUND_SECONDS / trainer.milliseconds(step, 2)),
        }
    rounds = [
        {n: trainer.milliseconds(step, results[n]["steps_a_round"]) for n, step in steps.items()}
        for _ in range(1 + ROUNDS)
    ]
    for name, step in steps.items():
        times = [row[name] for row in rounds[1:]]
        results[name] |= {"ms": statistics.median(times), "rounds": times}
        results[name]["last_loss"] = trainer.train(step, 1)
    return results
