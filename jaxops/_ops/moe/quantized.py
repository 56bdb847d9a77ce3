"""One shard of a layer of experts in fp8, on either backend of `_ops/fp8`.

The casts gather the tokens' rows. The matrices come cast: `turned` ones for the forward products,
and `up`, `gate` and `down` by row for the backward ones.
"""

import dataclasses
import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.plan import Shard
from jaxops._ops.fp8 import cuda as fp8_cuda
from jaxops._ops.fp8.kernels import Choose
from jaxops._ops.fp8.recipe import Quantized
from jaxops._ops.fp8.sheet import Hidden, Sheet, Sorted, Wanted
from jaxops._ops.moe import cuda
from jaxops._ops.moe.layer import Layer
from jaxops._ops.ragged_dot import tiles
from jaxops._ops.ragged_dot.tiles import take


@dataclasses.dataclass
class _Layer(Layer):
    """`arrays` holds the operands that a layer in 16 bits lacks."""

    choose: Choose
    arrays: dict[str, Any]
    rounds: bool

    @classmethod
    def of(cls, choose: Choose, shard: Shard, rounds: bool = True, **arrays: Any) -> "_Layer":
        own: Any = {field.name: arrays.get(field.name) for field in dataclasses.fields(Layer)}
        own["up"] = arrays.get("up", arrays["turned_up"].mT)  # for its shape
        return cls(**own | dict(shard=shard), choose=choose, arrays=arrays, rounds=rounds)

    @functools.cached_property
    def backend(self) -> ModuleType:
        return self.choose(
            [self.x.dtype], [*self.up.shape[1:], self.arrays["turned_down"].shape[1]]
        )

    @functools.cached_property
    def groups(self) -> Sorted:
        return Sorted.of(self.own, *self.sorted, self.backend.GROUP_ROWS)

    @property
    def names(self) -> list[str]:
        """Of the first layer's matrices."""
        return ["up"] if self.arrays["turned_gate"] is None else ["up", "gate"]

    def sheet(self, hidden: bool = False, rounds: bool = True) -> Sheet:
        """Each shard of the tokens has its own factors for the matrices' gradients."""
        columns = [self.x.ndim] * hidden
        return Sheet.of(self.shard, [], columns, sorted=self.groups, rounds=rounds)

    @property
    def layer(self) -> Hidden:
        shape = *self.experts.shape, self.up.shape[2]
        return Hidden(self.shard, shape, self.activation, self.drop)

    def times(self, lefts: list[Quantized], *names: str) -> jax.Array:
        rights = [Quantized(self.arrays[name], self.arrays[f"{name}_factors"]) for name in names]
        return self.backend.grouped_product(self.groups, lefts, rights, self.x.dtype)

    def hidden_layer(self, saves: bool) -> tuple[Quantized, list[jax.Array]]:
        """Its rows, and then by choice: its factors, and the codes and factors of `z` and `g`."""
        rows = self.backend.cast_input(self.sheet(), _rows(self.x), True, False).by_row
        products = [self.times(rows, f"turned_{name}") for name in self.names]
        plan = self.sheet(hidden=True), self.layer, products, [self.up_bias, self.gate_bias]
        h, saved = self.backend.hidden(*plan, saves=saves)
        return h, [take(h.factors, self.groups.places), *jax.tree.leaves(saved)]

    def summed(self, rows: jax.Array, weights: Any = None, bias: Any = None) -> jax.Array:
        """For each token, the sum of its rows."""
        if self.backend is fp8_cuda:
            return cuda.sum_choices(self, self.groups.places, rows, weights, bias)
        each = take(rows, self.groups.places).astype(self.compute)
        each += 0 if bias is None else take(bias, self.own).astype(self.compute)
        if weights is not None:
            each *= jnp.where(self.own < 0, 0, weights.astype(self.compute))[..., None]
        return self.spoiled(each.sum(-2)).astype(self.x.dtype)


def _rows(x: jax.Array) -> jax.Array:
    return lax.collapse(x, 0, -1)


def _zeros(shard: Shard) -> list[jax.Array]:
    return [jnp.zeros(result.shape, result.dtype) for result in shard.results]


def forward(choose: Choose, shard: Shard, **operands: Any) -> list[jax.Array]:
    """The layer's value and then, if the results have room for it, what `hidden_layer` saves."""
    if 0 in operands["experts"].shape:
        return _zeros(shard)
    layer = _Layer.of(choose, shard, **operands)
    h, saved = layer.hidden_layer(saves=len(shard.results) > 1)
    bias = None if layer.down_bias is None else layer.once(layer.down_bias)
    return [layer.summed(layer.times([h], "turned_down"), layer.weights, bias), *saved]


def backward(
    choose: Choose, shard: Shard, *, dy: jax.Array, wanted: tuple[str, ...], **operands: Any
) -> list[jax.Array]:
    """The gradients of the operands in `wanted`."""
    if 0 in operands["experts"].shape:
        return _zeros(shard)
    # Otherwise XLA keeps the forward pass's sorted rows for this one.
    operands["experts"], dy = lax.optimization_barrier((operands["experts"], dy))
    layer = _Layer.of(choose, shard, **operands)
    backend, groups, names, dtype = layer.backend, layer.groups, layer.names, layer.x.dtype
    kept = layer.usable(*(operands.get(f"saved{i}") for i in range(5)))
    factors, *inputs = kept or layer.hidden_layer(saves=True)[1]
    pairs = zip(inputs[::2], inputs[1::2], strict=True)
    saved = [Quantized(_rows(codes), own.ravel()) for codes, own in pairs]
    evening = None
    if "down" in wanted:
        evening = jnp.where(groups.order < 0, 1, take(factors.ravel(), groups.order))

    dys = backend.cast_cotangents(layer.sheet(rounds=layer.rounds), [_rows(dy)], True, evening)
    x = backend.cast_input(layer.sheet(), _rows(layer.x), False, True)
    by_column = x.by_row[0].factors if {*names} & {*wanted} else None
    plan = Wanted("x" in wanted, by_column, evening, bool({"up_bias", "gate_bias"} & {*wanted}))
    above, sheet = layer.times(dys.by_row, "down"), layer.sheet(True, layer.rounds)
    made = backend.hidden_backward(sheet, layer.layer, above, saved, plan, layer.weights)

    found = dict(zip((f"{name}_bias" for name in names), made.sums, strict=False))
    found["weights"] = layer.spoiled(made.weights + layer.through_last_bias(dy))
    if "down_bias" in wanted:
        weights = take(layer.weights.ravel(), groups.order).astype(layer.compute)
        rows = take(_rows(dy), groups.tokens).astype(layer.compute) * weights[:, None]
        found["down_bias"] = layer.once(tiles.sums(rows, jnp.diff(groups.bounds)))
    if made.value:
        (found["down"],) = backend.outer_products(groups, made.value[0], dys.by_column, dtype)
    if made.casts.by_column:
        sums = backend.outer_products(groups, x.by_column[0], made.casts.by_column, dtype)
        found |= zip(names, sums, strict=True)
    if "x" in wanted:
        found["x"] = layer.summed(layer.times(made.casts.by_row, *names))
    return [found[n].astype(like.dtype) for n, like in zip(wanted, shard.results, strict=True)]
