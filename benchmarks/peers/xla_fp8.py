"""fp8 in plain JAX: e4m3 operands with one scale for each array, which XLA gives to cuBLASLt."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

Scaled = tuple[Array, Array]  # codes, and what multiplies them


def _cast(x: Array) -> Scaled:
    scale = jnp.maximum(abs(x).max().astype(jnp.float32), 1e-30) / 448
    return (x / scale).astype(jnp.float8_e4m3fn), scale


def _product(a: Scaled, b: Scaled, summed: tuple[int, int], dtype: Any) -> Array:
    """XLA recognises this form, and has the product apply the scales."""
    left, right = (codes.astype(dtype) * scale.astype(dtype) for codes, scale in (a, b))
    return lax.dot_general(left, right, (((summed[0],), (summed[1],)), ((), ())))


def _forward(x: Array, w: Array) -> tuple[Array, tuple[Scaled, Scaled]]:
    saved = _cast(x), _cast(w)
    return _product(*saved, (1, 0), x.dtype), saved


def _backward(saved: tuple[Scaled, Scaled], dy: Array) -> tuple[Array, Array]:
    (x, w), above = saved, _cast(dy)
    return _product(above, w, (1, 1), dy.dtype), _product(x, above, (0, 0), dy.dtype)


_matmul = jax.custom_vjp(lambda x, w: _forward(x, w)[0])
_matmul.defvjp(_forward, _backward)


def matmul(x: Array, w: Array) -> Array:
    """`x @ w`, with its gradients in fp8 too."""
    return _matmul(x.reshape(-1, x.shape[-1]), w).reshape(*x.shape[:-1], -1)
