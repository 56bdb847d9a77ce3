"""Calls the handlers in `cuda/products/sm90/experts.cu` and `groups.cu`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core import extension
from jaxops._core.plan import Shard
from jaxops._ops.activation.cuda import settings
from jaxops._ops.moe.layer import Layer
from jaxops._ops.ragged_dot.cuda import Groups, check

_TILE_COLUMNS = 256
# With more columns, the first product gains more from TMA than a sorted copy of its rows costs.
_MOST_GATHERED = 3072


class _Layer(Layer):
    """What both passes do with sorted rows. Those after the last expert's hold anything."""

    def check(self) -> None:
        check(self.shard, self.x, self.up, self.down)

    @functools.cached_property
    def groups(self) -> Groups:
        bounds = jnp.cumulative_sum(self.sorted[1], dtype=jnp.int32, include_initial=True)
        return Groups(bounds, self.experts.size)

    @functools.cached_property
    def places(self) -> jax.Array:
        """Each choice's row, or -1."""
        order = self.sorted[0]
        rows = lax.iota(jnp.int32, order.size)
        found = rows.at[order].set(rows, unique_indices=True, mode="promise_in_bounds")
        return jnp.where(self.own < 0, -1, found.reshape(self.own.shape))

    def rows(self, width: int) -> Any:
        return jax.ShapeDtypeStruct((self.experts.size, width), self.x.dtype)

    @property
    def by_choice(self) -> Any:
        """The type of `z` and `g`."""
        return jax.ShapeDtypeStruct((*self.experts.shape, self.up.shape[2]), self.x.dtype)

    def spread(self, x: jax.Array) -> jax.Array:
        """The rows of an array with one for each token."""
        results = dict(rows=self.rows(x.shape[-1]))
        return extension.call("spread_tokens", results, dict(x=x, places=self.places))["rows"]

    def by_expert(self, rows: jax.Array, weights: jax.Array | None = None) -> jax.Array:
        """For each expert, the sum of its rows."""
        like = jax.ShapeDtypeStruct((len(self.up), rows.shape[1]), jnp.float32)
        operands = dict(rows=rows, weights=weights, bounds=self.groups.bounds)
        return extension.call("sum_groups", dict(sums=like), operands)["sums"]

    def with_epilogue(self, handler: str, results: dict[str, Any], **operands: Any) -> Any:
        dropout, attributes = settings(self.shard, self.drop, self.by_choice, self.activation)
        operands |= dict(dropout, order=self.sorted[0])
        operands |= dict(bias=_floats(self.up_bias), gate_bias=_floats(self.gate_bias))
        return self.groups.multiply(handler, results, operands, **attributes)

    def hidden_layer(self, saves: bool) -> list[jax.Array]:
        """Its rows and, with `saves`, `z` and `g`."""
        names = "yzg"[: 1 + saves * len(self.inward)]
        results = {name: self.by_choice if name in names else None for name in "zg"}
        results["y"] = self.rows(self.up.shape[2])
        operands = dict(x=self.x, up=self.up, gate=self.gate, tokens=None)
        if self.up.shape[2] * len(self.inward) <= _MOST_GATHERED:
            operands["tokens"] = self.sorted[0] // self.experts.shape[-1]
        else:
            operands["x"] = self.spread(self.x)
        found = self.with_epilogue("experts_hidden_layer", results, **operands)
        return [found[name] for name in names]


def _floats(x: jax.Array | None) -> Any:
    return None if x is None else x.astype(jnp.float32)


def sum_choices(
    layer: Layer, places: jax.Array, rows: jax.Array, weights: Any = None, bias: Any = None
) -> jax.Array:
    """For each token, the sum of its rows."""
    tokens = layer.experts.shape[:-1]
    operands = dict(rows=rows, places=places, experts=layer.own, weights=_floats(weights))
    operands |= dict(bias=_floats(bias), factors=layer.spoiled(jnp.ones((*tokens, 1), "f4")))
    like = jax.ShapeDtypeStruct((*tokens, rows.shape[1]), rows.dtype)
    return extension.call("sum_choices", dict(sums=like), operands)["sums"]


def forward(shard: Shard, **operands: Any) -> list[jax.Array]:
    layer = _Layer(shard, **operands)
    layer.check()
    h, *saved = layer.hidden_layer(saves=len(shard.results) > 1)
    outputs = layer.groups.times([(h, layer.down)], transpose=False)
    bias = None if layer.down_bias is None else layer.once(layer.down_bias)
    return [sum_choices(layer, layer.places, outputs, layer.weights, bias), *saved]


def backward(
    shard: Shard,
    *,
    dy: jax.Array,
    z: jax.Array | None,
    g: jax.Array | None,
    wanted: tuple[str, ...],
    **operands: Any,
) -> list[jax.Array]:
    """Barriers keep the arrays of wide rows apart, so that they take turns in one buffer."""
    operands["experts"], dy = lax.optimization_barrier((operands["experts"], dy))
    layer = _Layer(shard, **operands)
    layer.check()
    groups, weights, hidden = layer.groups, _floats(layer.weights), layer.up.shape[2]
    saved, dy = lax.optimization_barrier((layer.usable(z, g) or layer.hidden_layer(True)[1:], dy))
    above, narrow = layer.spread(dy), layer.rows(hidden)
    parts = jax.ShapeDtypeStruct((-(-hidden // _TILE_COLUMNS), *weights.shape), jnp.float32)
    results = dict(dz=narrow, dg=None if layer.gate is None else narrow, parts=parts)
    results["y"] = narrow if "down" in wanted else None
    products = dict(zip("zg", [*saved, None], strict=False))
    made = layer.with_epilogue(
        "experts_hidden_layer_backward",
        results,
        dy=above,
        down=layer.down,
        weights=weights,
        **products,
    )
    below = {name: made[d] for name, d in zip(layer.inward, ("dz", "dg"), strict=False)}

    shares = jnp.where(layer.own < 0, 0, made["parts"].sum(0))
    found = dict(weights=layer.spoiled(shares + layer.through_last_bias(dy)))
    if "down_bias" in wanted:
        found["down_bias"] = layer.once(layer.by_expert(above, weights.ravel()[layer.sorted[0]]))
    if "down" in wanted:
        found["down"] = groups.outer(made["y"], above)

    found, x = lax.optimization_barrier(({n: found[n] for n in found if n in wanted}, layer.x))
    rows = layer.spread(x)
    for name, gradient in below.items():
        if name in wanted:
            found[name] = groups.outer(rows, gradient)
        if f"{name}_bias" in wanted:
            found[f"{name}_bias"] = layer.by_expert(gradient)

    if "x" in wanted:
        found, below = lax.optimization_barrier((found, below))
        pairs = [(below[name], matrices) for name, matrices in layer.inward.items()]
        found["x"] = sum_choices(layer, layer.places, groups.times(pairs, transpose=True))
    return [found[name] for name in wanted]
