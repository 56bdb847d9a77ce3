"""What a suite is written with."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

Function = Callable[..., Any]
HOT_ROUNDS = 3


@dataclasses.dataclass(frozen=True)
class External:
    """A peer that times itself, such as one in PyTorch or in a process of its own.

    `start` sets off its compiling, and returns what waits for that. Both precede all timing.
    """

    milliseconds: Callable[[], float]
    start: Callable[[], Callable[[], None]] | None = None


@dataclasses.dataclass(frozen=True)
class InPlace:
    """`state = step(state, *inputs)`, with the state donated. The first is `first(*inputs)`."""

    first: Function
    step: Function


@dataclasses.dataclass(frozen=True)
class Beside:
    """A function that is timed by the clock, while another stream holds so many multiprocessors."""

    function: Function
    held: int


# A function of the case's inputs, several such of which the fastest counts, or one of the above.
# One that raises NotImplementedError is reported as unavailable, not as a failure.
Variant = Function | list[Function] | External | InPlace | Beside


class Sweep(NamedTuple):
    """Makes a case one point of a line chart."""

    title: str
    axis: str
    value: float


@dataclasses.dataclass(frozen=True)
class Case:
    """One row of a table.

    Attributes:
        name: Unique in its suite, and what `--only` matches.
        inputs: Returns the arguments of every variant. It is jitted, so it runs on the device.
        variants: By column name. The first is ours.
        bytes: What the op must read and write, to state speed as a share of copy speed.
        flops: The op's arithmetic, to state speed in TFLOP/s instead.
        baseline: The variant that the speed-up and the temporaries are compared with.
        sweep: The case's place in a line chart. Other cases share a bar chart.
        rounds: The variants take turns so many times, and each one's median round counts. Use
            `HOT_ROUNDS` for work that drives a GPU to its power limit.
    """

    name: str
    inputs: Callable[[], tuple[Any, ...]]
    variants: Mapping[str, Variant]
    bytes: float | None = None
    flops: float | None = None
    baseline: str = "stock"
    sweep: Sweep | None = None
    rounds: int = 1


def on_gpu() -> bool:
    """Whether to use the full shapes. A CPU gets smaller ones."""
    return jax.default_backend() == "gpu"


def normal(seed: int, shape: Sequence[int], dtype: DTypeLike) -> jax.Array:
    """Random data, since a GPU draws less power on zeros and may then run faster."""
    return jax.random.normal(jax.random.key(seed), shape).astype(dtype)


def ours(op: Function, *backends: str) -> dict[str, Function]:
    """Variants of `op`: the default backend and, on a GPU, each of `backends`."""
    named = {f"jaxops {name}": functools.partial(op, backend=name) for name in backends}
    return {"jaxops": op, **(named if on_gpu() else {})}


def with_variables(function: Function, **variables: str) -> Function:
    """`function`, traced with these environment variables.

    Only Python's view changes. Writing the real environment crashes the threads that are compiling
    other cases, since XLA reads it without a lock.
    """

    def run(*args: Any) -> Any:
        with mock.patch("os.environ", os.environ | variables):
            return function(*args)

    return run


def both(function: Function, wrt: Sequence[int]) -> Function:
    """Forward and backward, with the gradients of the arguments at the positions `wrt`.

    The result takes the output's cotangent as one more argument, the last.
    """

    def run(*inputs: Any) -> Any:
        *args, cotangent = inputs

        def forward(*varied: Any) -> Any:
            replaced = dict(zip(wrt, varied, strict=True))
            return function(*(replaced.get(i, arg) for i, arg in enumerate(args)))

        passed = *jax.vjp(forward, *(args[i] for i in wrt)), cotangent
        # In a model, other layers run between the passes. With nothing there, XLA merges them.
        output, backward, cotangent = jax.lax.optimization_barrier(passed)
        return output, backward(cotangent)

    return run


def stock_both(function: Function, wrt: Sequence[int]) -> list[Function]:
    """`both` for a stock expression, which may either save its residuals or recompute them."""
    return [both(function, wrt), both(jax.checkpoint(function), wrt)]


def both_variants(
    variants: Mapping[str, Function], stock: Function, wrt: Sequence[int]
) -> dict[str, Variant]:
    """`both` for each of our `variants`, and `stock_both` for the baseline."""
    return {**{name: both(f, wrt) for name, f in variants.items()}, "stock": stock_both(stock, wrt)}


def by_the_clock(case: Case) -> Case:
    """For functions with loops of which the profiler misses some kernels."""
    functions: Any = case.variants
    return dataclasses.replace(case, variants={n: Beside(f, 0) for n, f in functions.items()})


def label(shape: Sequence[int], dtype: DTypeLike) -> str:
    """A shape and dtype as they appear in a case's name."""
    return f"{' x '.join(map(str, shape))} {jnp.dtype(dtype).name}"
