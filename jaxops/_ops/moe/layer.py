"""One shard of a layer of experts, as every backend sees it.

A row is one choice of one token. Each shard sorts its own rows by expert, so all that passes from
the forward kernel to the backward one is in the tokens' order, whichever way either is split. That
is `z` and `g`: `x @ up[e]` and `x @ gate[e]`, before their biases and in the dtype of `x`.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import checks
from jaxops._core.plan import Shard
from jaxops._ops.activation.choice import Activation
from jaxops._ops.activation.xla import Drop
from jaxops._ops.ragged_dot.tiles import take

MATRICES = "up", "gate", "down"


@dataclasses.dataclass
class Layer:
    """The shard's operands."""

    shard: Shard
    x: jax.Array
    experts: jax.Array
    weights: jax.Array
    up: jax.Array
    gate: jax.Array | None
    down: jax.Array
    up_bias: jax.Array | None
    gate_bias: jax.Array | None
    down_bias: jax.Array | None
    drop: Drop | None
    activation: Activation
    hidden: int  # the width before the mesh's axes split it

    @property
    def compute(self) -> Any:
        return checks.compute_dtype(self.x.dtype)

    @property
    def inward(self) -> dict[str, jax.Array]:
        """The first layer's matrices."""
        return dict(up=self.up) if self.gate is None else dict(up=self.up, gate=self.gate)

    @property
    def expert_shards(self) -> int:
        return self.shard.counts[self.x.ndim + 1]

    @functools.cached_property
    def own(self) -> jax.Array:
        """Each choice's number among this shard's experts, or -1."""
        number = self.experts - self.shard.origin(self.x.ndim + 1, len(self.up))
        return jnp.where((number >= 0) & (number < len(self.up)), number, -1)

    @functools.cached_property
    def sorted(self) -> tuple[jax.Array, jax.Array]:
        """The choices in the order of their experts, and how many each has. Others' come last."""
        keys = jnp.where(self.own < 0, len(self.up), self.own).ravel()
        sizes = jnp.zeros(len(self.up), jnp.int32).at[keys].add(1, mode="drop")
        return jnp.argsort(keys, stable=True, dtype=jnp.int32), sizes

    def usable(self, *saved: jax.Array | None) -> list[jax.Array]:
        """Those of `z` and `g` that the backward pass is to read.

        Making them again is cheaper than their sum across the experts' devices, which XLA drops
        once nothing reads it.
        """
        return [] if self.expert_shards > 1 else [x for x in saved if x is not None]

    def once(self, value: jax.Array) -> jax.Array:
        """For the last bias, which only one of the shards that sum the hidden units may count."""
        if self.hidden == self.up.shape[2]:
            return value
        parts = self.hidden // self.up.shape[2]
        return jnp.where(self.shard.index[self.x.ndim] % parts == 0, value, 0)

    def through_last_bias(self, dy: jax.Array) -> jax.Array | float:
        """That bias's part of the routing weights' gradient."""
        if self.down_bias is None:
            return 0.0
        bias = take(self.once(self.down_bias.astype(self.compute)), self.own)
        return jnp.where(self.own < 0, 0, (dy.astype(self.compute)[..., None, :] * bias).sum(-1))

    def spoiled(self, value: jax.Array) -> jax.Array:
        """Makes NaN of the tokens that name an expert which does not exist."""
        unknown = (self.experts < -1) | (self.experts >= len(self.up) * self.expert_shards)
        return value * jnp.where(unknown.any(-1, keepdims=True), jnp.nan, 1).astype(value.dtype)
