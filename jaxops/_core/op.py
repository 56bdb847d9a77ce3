"""An op: forward and backward kernels joined by a rule of differentiation."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxops._core import interception, items, partition, remat, slices, tangent
from jaxops._core.plan import Options

_WHILE_TRACING = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True  # JAX 0.10 has only that
_FORWARD_MODE = "forward mode takes its tangents from the definition."


class Op:
    """Joins two functions that call kernels.

    `forward(options, **operands, **params)` returns the outputs, which are floats, and what to
    save. `backward(options, saved, cotangents, wanted, **params)` returns gradients by operand
    name, in any float dtype. `wanted` holds the names whose gradients will be used, and the
    cotangent of an unused output is None.

    Reverse mode runs the two as `jax.custom_vjp` would. Forward mode transposes `backward`, on the
    `xla` backend. With `backend="xla"` there is no custom rule, and `backward` is not used. An op
    whose definition differentiates badly keeps its rule with `always=True`. `primal`, if given,
    stands in for `forward` where no derivative is taken.

    `rows` names the operands that have the outputs' leading dimensions, any number of them. If vmap
    maps only those, or those and the streams in `random`, its items become rows of one call.

    `inline` is for ops that give their operands to XLA's products. Both functions are lowered into
    the caller's program, where `layout` and `slices` see where an operand comes from.
    """

    def __init__(
        self,
        forward: Callable[..., tuple[Any, Any]],
        backward: Callable[..., dict[str, jax.Array | None]],
        *,
        always: bool = False,
        primal: Callable[..., tuple[Any, Any]] | None = None,
        rows: Sequence[str] = (),
        random: Sequence[str] = (),
        inline: bool = False,
    ) -> None:
        self._rows, self._random, self._inline = rows, random, inline
        self._forward, self._backward, self._always = forward, backward, always
        self._alone = primal or forward
        self._with_rule = jax.custom_jvp(self._primal, nondiff_argnums=(0,))
        self._with_rule.defjvp(self._rule, symbolic_zeros=True)
        self._call = jax.jit(self._apply, static_argnums=0, inline=inline and _WHILE_TRACING)

    def __call__(self, options: Options, operands: dict[str, Any], **params: Hashable) -> Any:
        if self._inline:  # Without a derivative, the rule's own call would hide a slice.
            operands = {
                name: slices.for_cublas(x) if getattr(x, "ndim", 0) > 1 else x
                for name, x in operands.items()
            }
        return interception.shielded(self._call)(tuple(sorted(params.items())), options, operands)

    def _apply(self, params: Any, options: Options, operands: dict[str, Any]) -> Any:
        plain = options.backend == "xla" and not self._always
        function = self._primal if plain else self._with_rule
        arguments = partition.vary_together((options, operands))
        # An op with a cheaper primal would lose it.
        shown = not plain and self._alone is self._forward and remat.hides_rules()
        ahead = self._ahead(params, *arguments) if shown else None
        if not self._rows:
            return function(params, *arguments, ahead)

        def rule(mapped: Any, arguments: Any) -> Any:
            return self._as_rows(params, mapped[:2], arguments[:2])

        return items.with_rule(lambda all_: function(params, *all_), rule, (*arguments, ahead))

    def _as_rows(self, params: Any, mapped: Any, arguments: Any) -> Any:
        folded = items.as_rows(mapped, arguments, self._rows, self._random)
        return folded and self._call(params, *folded)

    def _ahead(self, params: Any, options: Options, operands: dict[str, Any]) -> list[jax.Array]:
        constants = lax.stop_gradient(operands)
        return remat.made(self._run(self._forward, params, options, constants, None), constants)

    def _run(self, function: Any, params: Any, options: Options, operands: Any, ahead: Any) -> Any:
        with jax.default_matmul_precision(options.precision):
            found = function(options, **operands, **dict(params))
        return found if ahead is None else remat.swapped(found, operands, ahead)

    def _primal(self, params: Any, *arguments: Any) -> Any:
        return self._run(self._alone, params, *arguments)[0]

    def _rule(self, params: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
        options, operands, _ = primals
        outputs, saved = self._run(self._forward, params, *primals)
        moving = {name: x for name, x in tangents[1].items() if _moves(x)}
        if not moving:
            return outputs, zero_from_primal(outputs, symbolic_zeros=True)
        wanted = {name: jax.typeof(operands[name]) for name in moving}
        kept, kept_tree = jax.tree.flatten((options, saved))
        leaves, output_tree = jax.tree.flatten(outputs)

        def transpose(kernels: bool, kept: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
            options, saved = jax.tree.unflatten(kept_tree, kept)
            if not kernels:
                options = dataclasses.replace(options, backend="xla", reason=_FORWARD_MODE)
            cotangents = jax.tree.unflatten(output_tree, cotangents)
            with jax.default_matmul_precision(options.precision):
                names = frozenset(wanted)
                found = self._backward(options, saved, cotangents, names, **dict(params))
            return [_as_type(found.get(name), like) for name, like in wanted.items()]

        pushed = tangent.push(transpose, kept, list(moving.values()), leaves)
        return outputs, jax.tree.unflatten(output_tree, pushed)


def is_transposed(options: Options) -> bool:
    """Whether it is forward mode that calls a `backward` with these options."""
    return options.reason == _FORWARD_MODE


def _moves(x: Any) -> bool:
    """Only operands that are arrays have gradients, and not those inside pytrees."""
    is_array = hasattr(x, "dtype") and not isinstance(x, SymbolicZero)
    return is_array and jnp.issubdtype(x.dtype, jnp.floating)


def _as_type(gradient: jax.Array | None, like: Any) -> jax.Array | None:
    if gradient is None:
        return None
    return partition.reshard_like(gradient.astype(like.dtype), like.sharding)
