"""The kernels and gradients of `moe`.

Their dimensions are those of the hidden layer, (..., k, hidden), and after them the experts.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import checks, op, partition
from jaxops._core.kernel import Kernel
from jaxops._core.plan import Dims, Options, Pinned, Result, Split, agreed
from jaxops._ops.activation.choice import Activation
from jaxops._ops.fp8 import kernels as fp8
from jaxops._ops.fp8 import recipe
from jaxops._ops.moe import cuda, pallas, quantized, xla
from jaxops._ops.moe.layer import MATRICES
from jaxops._ops.ragged_dot import support

# The definitions sort and gather, so they too run shard by shard.
_FORWARD = Kernel(
    "moe",
    xla=xla.forward,
    pallas=pallas.forward,
    cuda=cuda.forward,
    shared=MATRICES,
    by_shard=True,
    optional=True,
)
_BACKWARD = Kernel(
    "moe_backward",
    xla=xla.backward,
    pallas=pallas.backward,
    cuda=cuda.backward,
    shared=MATRICES,
    by_shard=True,
)
_FP8_FORWARD = fp8.kernel_of("moe_fp8", quantized.forward, optional=True)
_FP8_BACKWARD = fp8.kernel_of("moe_fp8_backward", quantized.backward)


def _dims(x: jax.Array) -> dict[str, Dims]:
    tokens, hidden, experts = (*range(x.ndim - 1), None), x.ndim, Pinned(x.ndim + 1)
    return {
        **dict.fromkeys(("x", "experts", "weights", "dy"), tokens),
        **dict.fromkeys(("up", "gate"), (experts, None, hidden)),
        **dict.fromkeys(("up_bias", "gate_bias"), (experts, hidden)),
        **dict.fromkeys(("z", "g"), (*tokens, hidden)),
        "down": (experts, hidden, None),
        "down_bias": (experts, None),
        # In fp8. What is saved is the layer's factors, then the codes and factors of `z` and `g`.
        **dict.fromkeys(("turned_up", "turned_gate"), (experts, hidden, None)),
        **dict.fromkeys(("turned_up_factors", "turned_gate_factors"), (experts, hidden)),
        **dict.fromkeys(("up_factors", "gate_factors", "turned_down_factors"), (experts, None)),
        **dict(turned_down=(experts, None, hidden), down_factors=(experts, hidden)),
        **{f"saved{i}": (*tokens, hidden) if i % 2 else tokens for i in range(5)},
    }


def _marked(arrays: dict[str, Any]) -> dict[str, Any]:
    dims = _dims(arrays["x"])
    return {name: Split(x, dims[name]) if name in dims else x for name, x in arrays.items()}


def _forward(options: Options, activation: Activation, saves: bool = True, **inputs: Any) -> Any:
    x, up, dims = inputs["x"], inputs["up"], _dims(inputs["x"])
    support.check_rows(inputs["experts"].size, "the number of tokens times k")
    results = [Result((*x.shape[:-1], inputs["down"].shape[2]), x.dtype, dims["x"])]
    if saves and jax.typeof(up).sharding.spec[0] is None:  # Split experts make them again.
        product = Result((*inputs["experts"].shape, up.shape[2]), x.dtype, dims["z"])
        results += [product] * (1 if inputs["gate"] is None else 2)
    params: Any = dict(activation=activation, hidden=up.shape[2])
    y, *products = _FORWARD(options, _marked(inputs), results, **params)
    saved = dict(zip("zg", [*products, None, None], strict=False))
    return support.placed(options, y, x), inputs | saved


def _whole_where_needed(x: jax.Array, dims: Dims) -> jax.Array:
    sharding = jax.typeof(x).sharding
    spec = (None if dim is None else entry for dim, entry in zip(dims, sharding.spec, strict=True))
    return partition.reshard_like(x, sharding.update(spec=jax.P(*spec)))


def _fp8_forward(
    options: Options, activation: Activation, saves: bool = True, **inputs: Any
) -> Any:
    drop, inputs = inputs.pop("drop"), recipe.constant(inputs)
    x, up, dims = inputs["x"], inputs["up"], _dims(inputs["x"])
    support.check_rows(inputs["experts"].size, "the number of tokens times k")
    results = [Result((*x.shape[:-1], inputs["down"].shape[2]), x.dtype, dims["x"])]
    if saves and jax.typeof(up).sharding.spec[0] is None:
        by_choice = Result(inputs["experts"].shape, jnp.float32, dims["saved0"], agreed)
        product = Result((*by_choice.shape, up.shape[2]), recipe.CODE, dims["saved1"], agreed)
        results += [by_choice, *[product, by_choice] * (1 if inputs["gate"] is None else 2)]

    inputs |= dict(drop=drop, turned_gate=None)
    by_row: dict[str, jax.Array] = {}
    for names in ("up", "gate"), ("down",):
        matrices = {name: w for name in names if (w := inputs.pop(name)) is not None}
        casts = fp8.cast_weights(options, list(matrices.values()), 2, saves, stack=(Pinned(0),))
        for name, (codes, factors) in zip(matrices, casts.by_column, strict=True):
            # Once for both passes, which FSDP would otherwise gather them for.
            codes = _whole_where_needed(codes, dims[f"turned_{name}"])
            inputs |= {f"turned_{name}": codes, f"turned_{name}_factors": factors}
        for name, (codes, factors) in zip(matrices, casts.by_row, strict=False):
            by_row |= {name: codes, f"{name}_factors": factors}
    params: Any = dict(activation=activation, hidden=up.shape[2])
    y, *saved = _FP8_FORWARD(options, _marked(inputs), results, **params)
    inputs |= by_row | {f"saved{i}": array for i, array in enumerate(saved)}
    return support.placed(options, y, x), inputs


def _backward(
    options: Options, saved: Any, dy: jax.Array, wanted: frozenset[str], activation: Activation
) -> dict[str, jax.Array | None]:
    names, x, dims = tuple(sorted(wanted)), saved["x"], _dims(saved["x"])
    dtypes = dict.fromkeys(("x", *MATRICES), x.dtype)
    compute = checks.compute_dtype(x.dtype)
    results = [Result(saved[n].shape, dtypes.get(n, compute), dims[n]) for n in names]
    params: Any = dict(activation=activation, hidden=saved["up"].shape[2], wanted=names)
    kernel = _BACKWARD
    if "turned_up" in saved:
        kernel, params["rounds"] = _FP8_BACKWARD, not op.is_transposed(options)
    found = kernel(options, _marked(dict(saved, dy=dy)), results, **params)
    return dict(zip(names, found, strict=True))


def _op(forward: Any) -> op.Op:
    primal, rows = functools.partial(forward, saves=False), ("x", "experts", "weights")
    return op.Op(forward, _backward, always=True, primal=primal, rows=rows, random=("drop",))


moe, moe_fp8 = _op(_forward), _op(_fp8_forward)
