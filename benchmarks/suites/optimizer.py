"""Rounding and the optimizer.

Stock rounds to nearest: it is `astype`, or `optax.adamw` with `optax.apply_updates`, with moments
in bfloat16. Steps are in place, on bfloat16 parameters and gradients. `update` is ours followed by
`optax.apply_updates`. BERT's tree has 110M parameters in 199 leaves.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

import jaxops
import jaxops.optax
from benchmarks.case import Case, Function, InPlace, label, normal, on_gpu, ours

Shape = tuple[int, ...]


def rounding(shape: Shape, source: DTypeLike, target: DTypeLike) -> Case:
    op = functools.partial(jaxops.stochastic_round, dtype=target)
    return Case(
        f"stochastic_round, {label(shape, source)} to {jnp.dtype(target).name}",
        lambda: (jax.random.key(0), normal(1, shape, source)),
        {**ours(op, "pallas"), "stock": lambda key, x: x.astype(target)},
        bytes=math.prod(shape) * (jnp.dtype(source).itemsize + jnp.dtype(target).itemsize),
    )


def bert(width: int, layers: int) -> list[Shape]:
    vector, hidden = (width,), 4 * width
    block = [(width, width), vector] * 4 + [(width, hidden), (hidden,), (hidden, width), vector]
    embeddings = [(30522, width), (512, width), (2, width), vector, vector]
    return embeddings + (block + [vector] * 4) * layers + [(width, width), vector]


def leaves(seed: int, shapes: Sequence[Shape]) -> list[jax.Array]:
    """They are cut from one draw, which spares compiling hundreds."""
    noise = jax.lax.optimization_barrier(normal(seed, [max(map(math.prod, shapes))], jnp.bfloat16))
    return [noise[: math.prod(shape)].reshape(shape) for shape in shapes]


def through_update(tx: optax.GradientTransformation) -> Function:
    def step(grads: Any, state: Any, params: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def stepping(name: str, shapes: Sequence[Shape], moments: Any, *backends: Any) -> Case:
    def variant(tx: Any, step: Function | None = None) -> InPlace:
        def first(grads: Any) -> Any:
            params = leaves(1, shapes)
            return params, tx.init(params)

        return InPlace(first, lambda last, grads: (step or tx.step)(grads, last[1], last[0]))

    adamw = functools.partial(jaxops.optax.adamw, 1e-4, key=0, moments=moments)
    named = {f"jaxops {b}": variant(adamw(backend=b)) for b in backends if on_gpu()}
    stock = optax.adamw(1e-4)
    return Case(
        f"adamw, {moments} moments, {name}",
        lambda: (leaves(0, shapes),),
        {
            "jaxops": variant(adamw()),
            **named,
            "jaxops update": variant(adamw(), through_update(adamw())),
            "stock": variant(stock, through_update(stock)),
        },
        # The gradient is read. The parameter and the moments are read and written.
        bytes=sum(map(math.prod, shapes)) * (6 + 2 * (2.25 if moments == "8bit" else 4)),
    )


def cases() -> Iterator[Case]:
    shape, tree = ((32768, 4096), bert(768, 12)) if on_gpu() else ((1024, 4096), bert(64, 1))
    for target in (jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn):
        yield rounding(shape, jnp.float32, target)
    yield rounding(shape, jnp.bfloat16, jnp.float8_e4m3fn)
    for moments in ("bfloat16", "8bit"):
        yield stepping(" x ".join(map(str, shape)), [shape], moments, "pallas")
        yield stepping("BERT's tree", tree, moments)
