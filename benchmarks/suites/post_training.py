"""Heads for post-training.

Both passes, with the gradients of `x` and the kernel, in bfloat16, for rows x width x classes. The
temperature is 0.7 and the teacher is twice as wide. Stock is `jax.nn.log_softmax` on logits
converted to float32. "losses" is `linear_cross_entropy` with `reduction="none"`, and "bare" is the
matrix products alone: four in every case. The last two cases are there for their temporaries,
beside those of the same call on a tenth of the rows. These figures are wall times of calls in a
row, since the profiler misses some kernels in these loops.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxops
from benchmarks.case import HOT_ROUNDS, Case, Function, both, by_the_clock, label, normal, on_gpu

SHAPE = 8192, 1024, 151936
TEMPERATURE = 0.7
Shape = tuple[int, ...]


def head(seed: int, rows: int, width: int, classes: int) -> tuple[Array, Array]:
    kernel = normal(seed, (width, classes), jnp.bfloat16) * (2 / math.sqrt(width))
    return normal(seed + 1, (rows, width), jnp.bfloat16), kernel


def log_softmax(x: Array, kernel: Array) -> Array:
    return jax.nn.log_softmax((x @ kernel).astype(jnp.float32) / TEMPERATURE)


def stock_log_probs(x: Array, kernel: Array, labels: Array, return_entropy: bool) -> Any:
    logs = log_softmax(x, kernel)
    at_labels = jnp.take_along_axis(logs, labels[:, None], -1)[:, 0]
    return (at_labels, -(jnp.exp(logs) * logs).sum(-1)) if return_entropy else at_labels


def stock_divergence(x: Array, kernel: Array, *teacher: Array, reverse: bool) -> Array:
    logs = log_softmax(x, kernel), log_softmax(*teacher)
    p, q = logs if reverse else logs[::-1]
    return (jnp.exp(p) * (p - q)).sum(-1).mean()


def bare(x: Array, kernel: Array, other_x: Array, other_kernel: Array) -> tuple[Array, ...]:
    other_x, other_kernel = lax.optimization_barrier((other_x, other_kernel))
    logits = lax.optimization_barrier(x @ kernel)
    return logits @ kernel.T, x.T @ logits, other_x @ other_kernel


def by_rows(function: Function) -> Function:
    """Both passes, with the last argument as the cotangent of each result."""

    def run(x: Array, kernel: Array, labels: Array, cotangent: Array) -> Any:
        results = jax.eval_shape(function, x, kernel, labels)
        return both(function, (0, 1))(x, kernel, labels, jax.tree.map(lambda _: cotangent, results))

    return run


def log_probs(shape: Shape, entropy: bool) -> Case:
    rows, _, classes = shape

    def inputs() -> tuple[Array, ...]:
        labels = jax.random.randint(jax.random.key(2), (rows,), 0, classes)
        return *head(0, *shape), labels, normal(3, (rows,), jnp.float32) / rows

    ours = functools.partial(jaxops.linear_log_probs, temperature=TEMPERATURE)
    variants = dict(
        jaxops=by_rows(functools.partial(ours, return_entropy=entropy)),
        losses=by_rows(functools.partial(jaxops.linear_cross_entropy, reduction="none")),
        stock=by_rows(functools.partial(stock_log_probs, return_entropy=entropy)),
        bare=lambda x, kernel, *_: bare(x, kernel, x, kernel),
    )
    name = f"{'with entropy' if entropy else 'log-probabilities'}, {label(shape, jnp.bfloat16)}"
    return Case(name, inputs, variants, flops=8 * math.prod(shape), rounds=HOT_ROUNDS)


def divergence(shape: Shape, reverse: bool) -> Case:
    rows, width, classes = shape
    ours = functools.partial(jaxops.linear_kl_divergence, temperature=TEMPERATURE)
    variants = {
        name: jax.value_and_grad(functools.partial(loss, reverse=reverse), (0, 1))
        for name, loss in dict[str, Function](jaxops=ours, stock=stock_divergence).items()
    }
    return Case(
        f"{'reverse ' * reverse}divergence, {label(shape, jnp.bfloat16)}",
        lambda: (*head(0, *shape), *head(4, rows, 2 * width, classes)),
        variants | dict(bare=bare),
        flops=10 * math.prod(shape),
        rounds=HOT_ROUNDS,
    )


def at_ten_times(make: Callable[[Shape], Case], shape: Shape) -> Case:
    """Stock would not fit."""
    case, rows = make((10 * shape[0], *shape[1:])), shape[0]
    ours: Any = case.variants["jaxops"]

    def on_a_tenth(*args: Array) -> Any:
        return ours(*(x[:rows] if len(x) == 10 * rows else x for x in args))

    return Case(case.name, case.inputs, {"jaxops": ours, "a tenth": on_a_tenth}, baseline="a tenth")


def cases() -> Iterator[Case]:
    shape = tuple(size if on_gpu() else size // 32 for size in SHAPE)
    for make in log_probs, divergence:
        yield by_the_clock(make(shape, False))
        yield by_the_clock(make(shape, True))
    for large in (
        functools.partial(log_probs, entropy=True),
        functools.partial(divergence, reverse=False),
    ):
        yield by_the_clock(at_ten_times(large, shape))
