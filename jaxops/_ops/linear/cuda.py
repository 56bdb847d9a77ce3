"""Calls the handlers in `cuda/products/sm90/`, where they are faster than separate passes."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import layout
from jaxops._core.plan import Route, Shard
from jaxops._ops.activation.cuda import settings
from jaxops._ops.linear import separate
from jaxops._ops.product import hopper

_BAND_ROWS = 32


def _is_faster(rows: int, terms: int, columns: int) -> bool:
    """Whether the kernel beats cuBLAS and a pass. No product hides its last epilogue."""
    rounds, exact = hopper.rounds(rows, columns)
    return rounds * 1.04 * terms + 1000 < exact * (terms + 400)


def _why_separate(shard: Shard, left: jax.Array, columns: int, kernels: str | None) -> str | None:
    """For a product of `left` with so many columns, those of a gate included."""
    rows, terms, width = math.prod(left.shape[:-1]), left.shape[-1], shard.results[0].shape[-1]
    if reason := hopper.obstacle(shard, left.dtype, rows, [terms, width], kernels):
        return reason
    if shard.axes.get(left.ndim):
        return "the activation must wait for the sum across devices."
    if kernels is None and not _is_faster(rows, terms, columns):
        return "at this shape, cuBLAS and a separate pass are faster."
    return None


def _fuses(shard: Shard, left: jax.Array, columns: int, kernels: str | None) -> bool:
    if reason := _why_separate(shard, left, columns, kernels):
        shard.take(Route(separate.NAME, reason))
    return reason is None


def _layer(shard: Shard, like: Any, arguments: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """The operands and attributes that `with_hidden` reads."""
    operands, attributes = settings(shard, arguments["drop"], like, arguments["activation"])
    for name in "bias", "gate_bias":
        operands[name] = None if arguments[name] is None else arguments[name].astype(jnp.float32)
    return operands, attributes


def _multiply(
    handler: str,
    results: dict[str, Any],
    operands: dict[str, Any],
    weights: dict[str, jax.Array | None],
    transposed: jax.Array | None,
    **options: Any,
) -> dict[str, jax.Array]:
    """Calls a handler with the weights in the layout that they have already."""

    def call(turn: bool) -> dict[str, jax.Array]:
        stored = {name: w.T if turn and w is not None else w for name, w in weights.items()}
        return hopper.call(handler, results, operands | stored, transposed=turn, **options)

    return layout.either_unmapped(transposed, call)


def forward(shard: Shard, **arguments: Any) -> list[jax.Array]:
    x, up, gate = (arguments[name] for name in ("x", "up", "gate"))
    if not _fuses(shard, x, up.shape[1] * (1 if gate is None else 2), arguments["kernels"]):
        return separate.CUDA.forward(shard, **arguments)
    operands, attributes = _layer(shard, shard.results[0], arguments)
    found = _multiply(
        "hidden_layer",
        dict(zip("yzg", (*shard.results, None, None), strict=False)),
        dict(operands, x=x),
        dict(up=up, gate=gate),
        arguments["transposed"],
        **attributes,
    )
    return [found[name] for name in "yzg"[: len(shard.results)]]


def backward(shard: Shard, **arguments: Any) -> list[jax.Array]:
    dy, down, z, g = (arguments[name] for name in ("dy", "down", "z", "g"))
    if not _fuses(shard, dy, len(down), arguments["kernels"]):
        return separate.CUDA.backward(shard, **arguments)
    operands, attributes = _layer(shard, z, arguments)
    sums = None
    if g is None and len(shard.results) > 1:
        bands = math.ceil(math.prod(z.shape[:-1]) / _BAND_ROWS)
        sums = jax.ShapeDtypeStruct((bands, len(down)), jnp.float32)
    results = dict(dz=z, dg=g, sums=sums, y=z if len(shard.results) > 2 else None)
    found = _multiply(
        "hidden_layer_backward",
        results,
        dict(operands, dy=dy, z=z, g=g),
        dict(down=down),
        arguments["transposed"],
        aliases=dict(z="dz") if g is None else dict(z="dz", g="dg"),
        **attributes,
    )
    return [found[n].sum(0) if n == "sums" else found[n] for n in results if n in found]
