"""The kernels and gradients of `linear` and `mlp`.

Both begin with a hidden layer, which is one kernel. Its dimensions are those of its value, and
after them the terms of its product. The products that have no epilogue are in `product`.
"""

import functools
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaxops._core import checks, layout
from jaxops._core.kernel import Kernel
from jaxops._core.op import Op
from jaxops._core.partition import axis_names
from jaxops._core.plan import Options, Result, Split, agreed
from jaxops._ops.activation import api as activations
from jaxops._ops.linear import cuda
from jaxops._ops.linear.separate import PALLAS, XLA
from jaxops._ops.product.op import explicitly, input_gradient, spec_of, times, weights_gradients

Gradients = dict[str, jax.Array | None]

_HIDDEN = Kernel(
    "linear",
    xla=XLA.forward,
    pallas=PALLAS.forward,
    cuda=cuda.forward,
    shared=("up", "gate"),
    optional=True,
    multiplies=True,
)
_HIDDEN_BACKWARD = Kernel(
    "mlp_backward",
    xla=XLA.backward,
    pallas=PALLAS.backward,
    cuda=cuda.backward,
    shared=("down",),
    main="dy",
    multiplies=True,
)


def _side_operands(inputs: dict[str, Any]) -> dict[str, Any]:
    last = (inputs["x"].ndim - 1,)
    biases = {name: Split(inputs[name], last) for name in ("bias", "gate_bias")}
    return dict(biases, drop=inputs["drop"])


def _hidden(options: Options, inputs: dict[str, Any], saves: bool, **params: Any) -> dict[str, Any]:
    """The layer's value `h`, and with `saves` the products `z` and `g` that it was made from."""
    x, gate = inputs["x"], inputs["gate"]
    *rows, last = dims = tuple(range(x.ndim))
    # Split terms cost a sum across devices. An MLP's first product is never meant to have them,
    # nor is one whose type says that `x` is whole there: then FSDP has split the weights.
    sharding = jax.typeof(x).sharding
    whole = "down" in inputs or (sharding.mesh.explicit_axes and sharding.spec[-1] is None)
    terms = None if whole else x.ndim
    operands = dict(
        _side_operands(inputs),
        x=Split(x, (*rows, terms)),
        up=Split(inputs["up"], (terms, last)),
        gate=Split(gate, (terms, last)),
        transposed=inputs["transposed"],
    )
    names = "h" if not saves else "hz" if gate is None else "hzg"
    result = Result((*x.shape[:-1], inputs["up"].shape[1]), x.dtype, dims, agreed)
    found = _HIDDEN(options, operands, [result] * len(names), **params)
    return dict.fromkeys("zg") | dict(zip(names, found, strict=True))


def _first_gradients(
    options: Options,
    saved: dict[str, Any],
    below: dict[str, jax.Array],
    wanted: frozenset[str],
    kernels: str | None,
) -> Gradients:
    """Those of `x` and the weights, given that of each product by the name of its weights."""
    x = saved["x"]
    found: Gradients = {}
    for name in sorted(wanted & below.keys()):
        (found[name],) = weights_gradients(options, x, [below[name]], [saved[name]], kernels)
    if "x" in wanted:
        weights = [saved[name] for name in below]
        found["x"] = input_gradient(options, x, list(below.values()), weights, kernels)
    return found


def _linear(options: Options, saves: bool = True, **arguments: Any) -> tuple[jax.Array, Any]:
    inputs, params = _parted(arguments)
    found = _hidden(options, inputs, saves and params["activation"].name != "identity", **params)
    return found["h"], dict(inputs, z=found["z"], transposed=None)


def _linear_backward(
    options: Options, saved: dict[str, Any], dy: jax.Array, wanted: frozenset[str], **params: Any
) -> Gradients:
    z = saved["z"]
    if z is None:  # The identity's gradient is the same everywhere.
        z, options = dy, options if saved["drop"] else options.preferring_xla()
    layer = dict(drop=saved["drop"], x=z, bias=saved["bias"])
    found: Any = activations.backward(options, layer, dy, wanted, activation=params["activation"])
    first = _first_gradients(options, saved, dict(up=found["x"]), wanted, params["kernels"])
    return first | dict(bias=found["bias"])


def _mlp(options: Options, saves: bool = True, **arguments: Any) -> tuple[jax.Array, Any]:
    inputs, params = _parted(arguments)
    found = _hidden(options, inputs, saves, **params)
    h, down = found["h"], inputs["down"]
    rows, columns = spec_of(h)[:-1], spec_of(down)[1]
    taken = {name for entry in rows for name in axis_names(entry)}
    spec = PartitionSpec(*rows, None if taken & set(axis_names(columns)) else columns)
    if inputs["gate"] is not None:
        del found["h"]  # a third of what would be saved; the backward kernel makes it again
    (y,) = times(options, h, [down], params["kernels"], explicitly(spec, h, down))
    return y, inputs | found | dict(transposed=None)


def _mlp_backward(
    options: Options, saved: dict[str, Any], dy: jax.Array, wanted: frozenset[str], **params: Any
) -> Gradients:
    z, g, down = saved["z"], saved["g"], saved["down"]
    *rows, last = dims = tuple(range(z.ndim))
    compute = checks.compute_dtype(z.dtype)
    operands = dict(
        _side_operands(saved),
        dy=Split(dy, (*rows, None)),
        down=Split(down, (last, None)),
        z=Split(z, dims),
        g=Split(g, dims),
        transposed=layout.is_transposed(down),
    )
    names = ["up"] if g is None else ["up", "gate", "h"] if "down" in wanted else ["up", "gate"]
    results = dict.fromkeys(names, Result(z.shape, z.dtype, dims))
    if g is None and "bias" in wanted:
        results["bias"] = Result(z.shape[-1:], compute, (last,))
    computed = _HIDDEN_BACKWARD(options, operands, list(results.values()), **params)
    below = dict(zip(results, computed, strict=True))
    h: Any = below.pop("h", saved.get("h"))
    found: Gradients = dict(bias=below.pop("bias", None))
    if "down" in wanted:
        (found["down"],) = weights_gradients(options, h, [dy], [down], params["kernels"])
    for bias, weights in ("bias", "up"), ("gate_bias", "gate"):
        if g is not None and bias in wanted:
            found[bias] = below[weights].sum(rows, dtype=compute)
    return found | _first_gradients(options, saved, below, wanted, params["kernels"])


def _parted(arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The operands, and the static parameters."""
    params = {name: arguments.pop(name) for name in ("activation", "kernels")}
    return arguments, params


def _op(forward: Any, backward: Any) -> Op:
    primal = functools.partial(forward, saves=False)
    # The backward pass asks for the weights' layout again, as a scan would stack a saved answer.
    return Op(
        forward, backward, always=True, primal=primal, rows=("x",), random=("drop",), inline=True
    )


linear, mlp = _op(_linear, _linear_backward), _op(_mlp, _mlp_backward)
