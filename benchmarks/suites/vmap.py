"""Under vmap.

Forward and backward on 16 x 1024 x 1024 in bfloat16, with float32 parameters that are not mapped.
The first column maps over examples and over their tokens, as Equinox models do, and "examples" over
examples alone. In the rows with keys each example has its own, and the batch has one. In the row of
means each example has its own, and the batch has one.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from benchmarks.case import HOT_ROUNDS, Case, both, by_the_clock, normal, on_gpu

Op = Callable[[Array, Any, Any], Array]  # of x, what else differs by token, and the parameters


def case(name: str, op: Op, shapes: Any, *, keys: bool = False, out: Any = None) -> Case:
    shape = (16, 1024, 1024) if on_gpu() else (2, 16, 1024)

    def inputs() -> tuple[Any, ...]:
        labels = jax.random.randint(jax.random.key(1), shape[:2], 0, 1000)
        own = jax.random.split(jax.random.key(0), shape[0]) if keys else labels
        parameters = [normal(3 + i, s, jnp.float32) / 32 for i, s in enumerate(shapes)]
        dy = normal(2, shape, jnp.bfloat16) if out is None else jnp.ones(shape[:out])
        return normal(1, shape, jnp.bfloat16), own, parameters, dy

    examples = jax.vmap(op, (0, 0, None))
    variants: dict[str, Any] = {}
    if not keys and out != 1:
        variants["jaxops"] = jax.vmap(examples, (0, 0, None))
    variants["examples"] = examples
    variants["batch"] = lambda x, own, p: jnp.broadcast_to(
        op(x, own[0] if keys else own, p), shape[:out]
    )
    timed = {name: both(f, wrt=(0, 2)) for name, f in variants.items()}
    return Case(name, inputs, timed, baseline="batch", rounds=HOT_ROUNDS)


def mlp(x: Array, p: Any, **options: Any) -> Array:
    return jaxops.mlp(x, p[0], p[2], gate=p[1], activation="silu", **options)


def cases() -> Iterator[Case]:
    hidden, classes = (3072, 50304) if on_gpu() else (64, 1024)
    swiglu = [(1024, hidden), (1024, hidden), (hidden, 1024)]
    vectors, adapter = [(1024,)] * 2, [(1024, 16), (16, 1024)]

    def dropping(key: Array) -> dict[str, Any]:
        return dict(dropout_rate=0.1, dropout_key=key)

    yield case("rms_norm", lambda x, _, p: jaxops.rms_norm(x, *p), vectors[:1])
    yield case("layer_norm", lambda x, _, p: jaxops.layer_norm(x, *p), vectors)
    yield case(
        "linear", lambda x, _, p: jaxops.linear(x, p[0], p[1], "gelu"), [(1024, 1024), (1024,)]
    )
    yield case(f"SwiGLU, hidden {hidden}", lambda x, _, p: mlp(x, p), swiglu)
    yield case("SwiGLU in fp8", lambda x, _, p: mlp(x, p, quantize="fp8"), swiglu)
    yield case("lora, rank 16", lambda x, _, p: jaxops.lora(x, *p, add_to=x), adapter)

    def head(name: str, out: int, **options: Any) -> Case:
        def loss(x: Array, labels: Array, p: Any) -> Array:
            return jaxops.linear_cross_entropy(x, p[0], labels, **options)

        return case(f"head, {classes} classes, {name}", loss, [(1024, classes)], out=out)

    yield by_the_clock(head("each row's loss, by the clock", 2, reduction="none"))
    yield head("means", 1)
    yield case(
        "dropout and rms_norm, keys",
        lambda x, key, p: jaxops.dropout_add_rms_norm(key, x, None, x, p[0], 0.1)[0],
        vectors[:1],
        keys=True,
    )
    yield case("SwiGLU, keys", lambda x, key, p: mlp(x, p, **dropping(key)), swiglu, keys=True)
    yield case(
        "lora, keys",
        lambda x, key, p: jaxops.lora(x, *p, add_to=x, **dropping(key)),
        adapter,
        keys=True,
    )
