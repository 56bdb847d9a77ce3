"""Attention's two kernels, and the rule that joins them."""

import dataclasses
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import checks
from jaxops._core.kernel import Implementation, Kernel
from jaxops._core.op import Op
from jaxops._core.plan import Dims, Options, Result, Shard, Split
from jaxops._ops.attention import cuda, pallas, xla
from jaxops._ops.attention.problem import DIMS, Attended, Problem

_DIMS: dict[str, Dims] = {
    **{name: dims for name, dims in DIMS.items() if dims is not None},
    **dict.fromkeys(["out", "dout"], (0, None, 2, None)),
    **dict.fromkeys(["maximum", "total", "dlse"], (0, 2, None)),
    "packed": (0, None, None, 2, None),
}
_INPUTS = "query", "key", "value"


def attend(
    options: Options, problem: Problem, packed: jax.Array | None, logsumexp: bool
) -> tuple[jax.Array, jax.Array | None]:
    """The output, and the logsumexp if it is asked for: `jax.debug_infs` would see its -inf.

    `packed`, if given, takes the gradient in place of its three parts.
    """
    operands = problem.arrays() | dict(packed=packed)
    return _OP(options, operands, logsumexp=logsumexp, **problem.settings())


def _forward_on(backend: ModuleType) -> Implementation:
    return lambda shard, **fields: backend.forward(shard, Problem(**fields))


def _backward_on(backend: ModuleType) -> Implementation:
    def run(
        shard: Shard,
        *,
        dout: jax.Array,
        dlse: jax.Array | None,
        gradients: tuple[str, ...],
        **fields: Any,
    ) -> Sequence[jax.Array]:
        attended = Attended(*map(fields.pop, Attended._fields))
        problem = Problem(**fields)
        if backend is cuda or "packed" not in gradients:
            return backend.backward(shard, problem, attended, dout, dlse, gradients)
        part = jax.ShapeDtypeStruct(problem.query.shape, problem.query.dtype)
        shard = dataclasses.replace(shard, results=(*[part] * 3, *shard.results[1:]))
        found = backend.backward(shard, problem, attended, dout, dlse, _INPUTS + gradients[1:])
        return [jnp.stack(found[:3], axis=2), *found[3:]]

    return run


_BACKENDS = dict(xla=xla, pallas=pallas, cuda=cuda)
_FORWARD = Kernel("attention", **{name: _forward_on(x) for name, x in _BACKENDS.items()})
_BACKWARD = Kernel("attention_backward", **{name: _backward_on(x) for name, x in _BACKENDS.items()})


def _split(operands: dict[str, Any]) -> dict[str, Any]:
    return {name: Split(x, _DIMS[name]) if name in _DIMS else x for name, x in operands.items()}


def _forward(
    options: Options, *, packed: jax.Array | None, logsumexp: bool, **fields: Any
) -> tuple[tuple[jax.Array, jax.Array | None], Any]:
    problem = Problem(**fields)
    (batch, queries, heads, _), dtype = problem.query.shape, problem.query.dtype
    out = Result((batch, queries, heads, problem.value.shape[3]), dtype, _DIMS["out"])
    row = Result((batch, heads, queries), checks.compute_dtype(dtype), _DIMS["total"])
    attended = Attended(
        *_FORWARD(options, _split(problem.arrays()), [out, row, row], **problem.settings())
    )
    lse = attended.logsumexp().swapaxes(1, 2) if logsumexp else None
    return (attended.out, lse), problem.arrays() | attended._asdict()


def _backward(
    options: Options,
    saved: dict[str, Any],
    cotangents: Any,
    wanted: frozenset[str],
    *,
    logsumexp: bool,
    **settings: Any,
) -> dict[str, jax.Array | None]:
    (dout, dlse), query, total = cotangents, saved["query"], saved["total"]
    if dout is None:
        dout = jnp.zeros_like(saved["out"])
    if dlse is not None:  # Arithmetic on a -inf often sends back a NaN.
        dlse = jnp.where(total == 0, 0, dlse.swapaxes(1, 2))
    types = {name: (saved[name].shape, query.dtype) for name in _INPUTS}
    if "packed" in wanted:
        types = dict(packed=((*query.shape[:2], 3, *query.shape[2:]), query.dtype))
    types |= {x: (saved[x].shape, total.dtype) for x in ("bias", "sinks") if x in wanted}
    results = [Result(*type_, _DIMS[name]) for name, type_ in types.items()]
    operands = _split(saved | dict(dout=dout, dlse=dlse))
    found = _BACKWARD(options, operands, results, gradients=tuple(types), **settings)
    return dict(zip(types, found, strict=True))


_OP = Op(_forward, _backward)
