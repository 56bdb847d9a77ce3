"""An op: forward and backward kernels joined by `jax.custom_vjp`."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jaxops._core import partition
from jaxops._core.plan import Options


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Type:
    """What an operand's gradient must match."""

    dtype: Any
    sharding: Any


class Op:
    """Joins two functions that call kernels.

    `forward(options, **operands, **params)` returns the outputs, and what to save.
    `backward(options, saved, cotangents, wanted, **params)` returns gradients by operand name,
    in any float dtype. `wanted` holds the names whose gradients will be used, and the cotangent
    of an unused output is None.

    With `backend="xla"` there is no custom rule, so forward mode works and `backward` is not
    used. An op whose definition differentiates badly keeps its rule with `always=True`.
    `primal`, if given, stands in for `forward` where no gradient is taken.
    """

    def __init__(
        self,
        forward: Callable[..., tuple[Any, Any]],
        backward: Callable[..., dict[str, jax.Array | None]],
        *,
        always: bool = False,
        primal: Callable[..., tuple[Any, Any]] | None = None,
    ) -> None:
        self._forward, self._backward, self._always = forward, backward, always
        self._alone = primal or forward
        self._with_rule = jax.custom_vjp(self._primal, nondiff_argnums=(0,))
        self._with_rule.defvjp(self._forward_rule, self._backward_rule, symbolic_zeros=True)
        self._call = jax.jit(self._apply, static_argnums=0)

    def __call__(self, options: Options, operands: dict[str, Any], **params: Hashable) -> Any:
        return self._call(tuple(sorted(params.items())), options, operands)

    def _apply(self, params: Any, options: Options, operands: dict[str, Any]) -> Any:
        plain = options.backend == "xla" and not self._always
        function = self._primal if plain else self._with_rule
        return function(params, *partition.vary_together((options, operands)))

    def _primal(self, params: Any, options: Options, operands: dict[str, Any]) -> Any:
        return self._alone(options, **operands, **dict(params))[0]

    def _forward_rule(self, params: Any, options: Options, operands: dict[str, Any]) -> Any:
        options, values = jax.tree.map(lambda x: x.value, (options, operands))
        outputs, saved = self._forward(options, **values, **dict(params))
        # JAX caches one tree structure for all sets of perturbed operands, so the set cannot be
        # static data. It travels in the shapes of empty arrays.
        marks = {
            name: (_Type(x.value.dtype, jax.typeof(x.value).sharding), jnp.zeros((0, +x.perturbed)))
            if isinstance(x, CustomVJPPrimal)
            else None
            for name, x in operands.items()
        }
        return outputs, (options, saved, marks)

    def _backward_rule(self, params: Any, residuals: Any, cotangents: Any) -> Any:
        options, saved, marks = residuals
        cotangents = jax.tree.map(lambda c: None if isinstance(c, SymbolicZero) else c, cotangents)
        gradients: dict[str, jax.Array | None] = dict.fromkeys(marks)
        if jax.tree.leaves(cotangents):
            wanted = {name: mark[0] for name, mark in marks.items() if mark and mark[1].shape[-1]}
            found = self._backward(options, saved, cotangents, frozenset(wanted), **dict(params))
            for name, like in wanted.items():
                if (value := found.get(name)) is not None:
                    gradients[name] = partition.reshard_like(
                        value.astype(like.dtype), like.sharding
                    )
        return None, gradients
