"""Dropout, residual sum and norm.

Every case is forward and backward, with a bias, float32 parameters and a rate of 0.1. A post-norm
block uses only the normed output, and a pre-norm block uses the sum as well. A plain norm has no
dropout, bias or residual. Stock is Flax's dropout and norm. Our post-norm temporaries are mostly
the sum, saved for the backward pass. Stock keeps both inputs instead, which aren't counted.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax import Array
from jax.typing import DTypeLike

import jaxops
from benchmarks.case import Case, both_variants, label, normal, on_gpu, ours
from benchmarks.suites.dropout import RATE, Shape, stock_dropout


def block(
    shape: Shape,
    kind: str = "post-norm",
    *,
    rms: bool = False,
    dtype: DTypeLike = jnp.bfloat16,
    stream: DTypeLike | None = None,
) -> Case:
    plain, pre_norm = kind == "plain", kind == "pre-norm"

    def op(key: Array, x: Array, bias: Any, residual: Any, weights: Any, **options: Any) -> Any:
        function: Any = jaxops.dropout_add_rms_norm if rms else jaxops.dropout_add_layer_norm
        parameters = (weights[name] for name in ("scale", "bias") if name in weights)
        outputs = function(key, x, bias, residual, *parameters, 0 if plain else RATE, **options)
        return outputs if pre_norm else outputs[0]

    def stock(key: Array, x: Array, bias: Any, residual: Any, weights: Any) -> Any:
        total = x if plain else stock_dropout(key, x + bias.astype(dtype)) + residual
        layer = (linen.RMSNorm if rms else linen.LayerNorm)(dtype=dtype)
        normed = layer.apply({"params": weights}, total)
        return (normed, total) if pre_norm else normed

    def inputs() -> tuple[Any, ...]:
        bias, scale, shift = normal(1, (3, shape[1]), jnp.float32)
        x, dnormed = normal(2, shape, dtype), normal(3, shape, dtype)
        residual, dsum = normal(4, shape, stream or dtype), normal(5, shape, stream or dtype)
        weights = dict(scale=scale) if rms else dict(scale=scale, bias=shift)
        terms = (None, None) if plain else (bias, residual)
        return jax.random.key(0), x, *terms, weights, (dnormed, dsum) if pre_norm else dnormed

    # Like x: itself, the normed output and their gradients. Like the residual: itself, its
    # gradient, the sum written and read again, and the sum's cotangent. A plain norm rereads x.
    streams = 1 if plain else 5 if pre_norm else 4
    element_bytes = 4 * jnp.dtype(dtype).itemsize + streams * jnp.dtype(stream or dtype).itemsize
    suffix = f", {jnp.dtype(stream).name} residual" if stream else ""
    return Case(
        f"{'RMS' if rms else 'layer'} norm, {kind}, {label(shape, dtype)}{suffix}",
        inputs,
        both_variants(ours(op), stock, wrt=(1, 2, 3, 4)),
        bytes=element_bytes * math.prod(shape),
    )


def cases() -> Iterator[Case]:
    def shape(rows: int, width: int) -> Shape:
        return rows if on_gpu() else rows // 32, width

    large, base = shape(32768, 4096), shape(16384, 768)
    for size in (large, base):
        for kind in ("post-norm", "pre-norm", "plain"):
            yield block(size, kind)
        yield block(size, "pre-norm", stream=jnp.float32)
    yield block(large, "pre-norm", rms=True)
    yield block(large, dtype=jnp.float32)
    for size in ((16384, 3072), (262144, 256), (16384, 8192), (8192, 16384), (30011, 4099)):
        yield block(shape(*size))
