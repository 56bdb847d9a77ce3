"""Every elementwise op of `jaxops.math`: its definition, and its form in a Pallas kernel.

Both take and return arrays of the compute dtype. `cuda/math.cu` has the same names.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._ops.math import portable


class Entry(NamedTuple):
    define: Callable[..., jax.Array]
    in_kernel: Callable[..., jax.Array] | None = None  # where Pallas cannot lower `define`


def _softsign(x: Any) -> jax.Array:
    x = jnp.minimum(jnp.maximum(x, -(2.0**60)), 2.0**60)  # inf / inf would be NaN
    return x / (1 + jnp.abs(x))


# XLA's own are out by 24 ulps for large arguments.
_sinh, _cosh = jax.custom_jvp(portable.sinh), jax.custom_jvp(portable.cosh)
_sinh.defjvps(lambda tangent, y, x: tangent * _cosh(x))
_cosh.defjvps(lambda tangent, y, x: tangent * _sinh(x))

TABLE = {
    "abs": Entry(jnp.abs),
    "sign": Entry(lax.sign, portable.sign),
    "square": Entry(lambda x: x * x),
    "sqrt": Entry(jnp.sqrt, portable.sqrt),
    "exp": Entry(jnp.exp),
    "log": Entry(jnp.log),
    "erf": Entry(lax.erf),
    "ceil": Entry(jnp.ceil, lambda x: -portable.floor(-x)),
    "floor": Entry(jnp.floor, portable.floor),
    "round": Entry(lambda x: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO)),
    "round_even": Entry(portable.round_even),
    "sigmoid": Entry(jax.nn.sigmoid, portable.sigmoid),
    "softplus": Entry(jax.nn.softplus, portable.softplus),
    "softsign": Entry(_softsign),
    "relu": Entry(jax.nn.relu, lambda x: jnp.where(x <= 0, 0, x)),
    "sin": Entry(jnp.sin),
    "cos": Entry(jnp.cos),
    "tan": Entry(jnp.tan, lambda x: jnp.sin(x) / jnp.cos(x)),
    "asin": Entry(jnp.asin, lambda x: lax.atan2(x, portable.other_leg(x))),
    "acos": Entry(jnp.acos, lambda x: lax.atan2(portable.other_leg(x), x)),
    "atan": Entry(jnp.atan, lambda x: lax.atan2(x, jnp.ones_like(x))),
    "sinh": Entry(_sinh, portable.sinh),
    "cosh": Entry(_cosh, portable.cosh),
    "tanh": Entry(jnp.tanh),
    "asinh": Entry(jnp.asinh, portable.asinh),
    "acosh": Entry(jnp.acosh, portable.acosh),
    "atanh": Entry(jnp.atanh, portable.atanh),
    "cast": Entry(lambda x: x),
    "add": Entry(jnp.add),
    "subtract": Entry(jnp.subtract),
    "multiply": Entry(jnp.multiply),
    "divide": Entry(jnp.divide),
    "power": Entry(lax.pow, portable.power),
    "greater": Entry(jnp.greater),
    "greater_equal": Entry(jnp.greater_equal),
    "less": Entry(jnp.less),
    "less_equal": Entry(jnp.less_equal),
    "equal": Entry(jnp.equal),
    "relu_backward": Entry(lambda dy, x: jnp.where(x > 0, dy, 0)),
    "clamp": Entry(lambda x, low, high: jnp.minimum(jnp.maximum(x, low), high)),
}
