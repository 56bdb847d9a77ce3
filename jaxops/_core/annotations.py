"""What the program that is being lowered has said so far about its shardings on Auto axes."""

from collections.abc import Iterator
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir

from jaxops._core import partition


def splits_a_dimension(ctx: mlir.LoweringRuleContext, size: int) -> bool:
    """Whether an argument, a result or a sharding constraint splits a dimension of this size.

    The compiler settles Auto axes later, and only a callback can follow its choice. A program with
    a callback cannot be exported and misses the compilation cache, so this says when one may pay.
    """
    module = ctx.module_context
    mesh = partition.lowering_mesh(ctx)
    several = getattr(module.axis_context, "num_devices", 1) > 1 if mesh.empty else mesh.auto_axes
    if module.lowering_parameters.for_export or not several:
        return False
    return any(
        length == size and sdy.DimensionShardingAttr(entry).axes
        for type_, sharding in _annotated(module.module)
        if isinstance(type_, ir.RankedTensorType)
        for length, entry in zip(
            type_.shape, sdy.TensorShardingAttr(sharding).dimension_shardings, strict=False
        )
    )


def _annotated(module: Any) -> list[tuple[Any, Any]]:
    """The types that have a sharding, each with it."""
    found: list[tuple[Any, Any]] = []

    def visit(op: Any) -> Any:
        if op.name == "sdy.sharding_constraint":
            found.append((op.result.type, op.attributes["sharding"]))
        elif op.name == "func.func":
            found.extend(_signature(op))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _signature(function: Any) -> Iterator[tuple[Any, Any]]:
    signature = function.attributes["function_type"].value
    for types, name in (signature.inputs, "arg_attrs"), (signature.results, "res_attrs"):
        if name in function.attributes:
            for type_, attributes in zip(types, function.attributes[name], strict=True):
                if "sdy.sharding" in attributes:
                    yield type_, attributes["sdy.sharding"]
