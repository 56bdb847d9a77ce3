"""`linear` and `mlp` in fp8. The kernels that make the hidden layer and its gradients cast them."""

import functools
from typing import Any

import jax

from jaxops._core import checks, interception, items
from jaxops._core.op import Op
from jaxops._core.plan import Options
from jaxops._ops.activation import api as plain
from jaxops._ops.activation.choice import Activation
from jaxops._ops.fp8 import kernels, op, recipe
from jaxops._ops.fp8.recipe import Casts
from jaxops._ops.fp8.sheet import Wanted
from jaxops._ops.gated_activation import api as gated

_BIASES = dict(up="bias", gate="gate_bias")


def linear(options: Options, operands: dict[str, Any], activation: Activation) -> jax.Array:
    if activation.name != "identity" or operands["drop"] is not None:
        return mlp(options, dict(operands, down=None), activation)
    return _shifted(op.project(options, operands["x"], [operands["up"]])[0], operands["bias"])


def mlp(options: Options, operands: dict[str, Any], activation: Activation) -> jax.Array:
    """Without `down`, it returns the hidden layer."""
    if operands["drop"] is None:
        return _OP(options, operands, activation=activation)
    return interception.shielded(_with_dropout)(activation, options, operands)


@functools.partial(jax.jit, static_argnums=0)
def _with_dropout(activation: Activation, *arguments: Any) -> jax.Array:
    """The casts take one stream, so vmap's items with keys of their own need a pass apart."""

    def apart(options: Options, operands: dict[str, Any]) -> jax.Array:
        inward = [name for name in _BIASES if operands[name] is not None]
        products = op.project(options, operands["x"], [operands[name] for name in inward])
        z, *g = map(_shifted, products, [operands[_BIASES[name]] for name in inward])
        kind, layer = (gated, dict(gate=g[0], up=z)) if g else (plain, dict(x=z, bias=None))
        h = kind.op(options, dict(layer, drop=operands["drop"]), activation=activation)
        return h if operands["down"] is None else op.project(options, h, [operands["down"]])[0]

    def rule(mapped: Any, arguments: Any) -> jax.Array | None:
        if not any(jax.tree.leaves(mapped[1]["drop"])):
            return None
        return jax.vmap(apart, jax.tree.map(lambda flag: 0 if flag else None, mapped))(*arguments)

    return items.with_rule(lambda both: _OP(*both, activation=activation), rule, arguments)


def _shifted(z: jax.Array, bias: jax.Array | None) -> jax.Array:
    if bias is None:
        return z
    compute = checks.compute_dtype(z.dtype)  # in which the bias's gradient is summed
    return (z + jax.lax.broadcast_to_rank(bias.astype(compute), z.ndim)).astype(z.dtype)


def _forward(
    options: Options, *, activation: Activation, drop: Any, saves: bool = True, **floats: Any
) -> Any:
    x, down = recipe.constant(floats["x"]), floats["down"]
    inward = {name: floats[name] for name in _BIASES if floats[name] is not None}
    casts = kernels.cast_input(options, x, x.ndim - 1, saves)
    products, first = op.forward(options, casts, inward, x.dtype, saves)
    biases = recipe.constant([floats[name] for name in _BIASES.values()])
    h, inputs = kernels.hidden(options, products, biases, drop, activation, down is None, saves)
    if down is None:
        return h, (first, inputs, None, drop)
    (y,), last = op.forward(options, Casts([h], []), dict(down=down), x.dtype, saves)
    return y, (first, inputs, last, drop)


def _backward(
    options: Options, saved: Any, dy: jax.Array, wanted: frozenset[str], activation: Activation
) -> dict[str, Any]:
    first, inputs, last, drop = saved
    above, evening = dy, last.factors if "down" in wanted else None
    if last is not None:
        dys = kernels.cast_cotangents(options, [dy], dy.ndim - 1, True, evening)
        above = op.gradients(options, last, ["down"], dys, dy.dtype)["x"]
    by_column = first.factors if wanted & _BIASES.keys() else None
    plan = Wanted("x" in wanted, by_column, evening, bool(wanted & {*_BIASES.values()}))
    made = kernels.hidden_backward(options, above, inputs, plan, drop, activation)
    found = op.gradients(options, first, list(_BIASES)[: len(inputs)], made.casts, dy.dtype)
    if made.value:
        (found["down"],) = kernels.multiply(options, made.value, dys.by_column, dy.dtype)
    return found | dict(zip(_BIASES.values(), made.sums, strict=False))


_OP = Op(
    _forward, _backward, always=True, primal=functools.partial(_forward, saves=False), rows=("x",)
)
