"""Products of one array with up to three others in fp8, and their gradients.

`x` has any rows and then `terms` dimensions. Each matrix has those, and then any columns.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxops._core.op import Op
from jaxops._core.partition import axis_names
from jaxops._core.plan import Options
from jaxops._ops.fp8 import kernels, recipe
from jaxops._ops.fp8.recipe import Casts, Quantized


class Saved(NamedTuple):
    """What the products' backward pass needs."""

    factors: jax.Array  # of the rows of `x`
    x: Quantized | None  # by column, unless it will be made again
    weights: dict[str, Quantized]  # by row


def project(
    options: Options, x: jax.Array, matrices: Sequence[jax.Array], terms: int = 1, dtype: Any = None
) -> list[jax.Array]:
    """`x @ matrix` for each, in `dtype` or else that of `x`, which is quantised once."""
    operands = dict(x=x) | {f"matrix{i}": matrix for i, matrix in enumerate(matrices)}
    return _OP(options, operands, terms=terms, dtype=jnp.dtype(dtype or x.dtype))


def forward(
    options: Options, x: Casts, matrices: Mapping[str, jax.Array], dtype: Any, saves: bool
) -> tuple[list[jax.Array], Saved]:
    """The products, in the order of `matrices`."""
    rows, listed = x.by_row[0], recipe.constant(list(matrices.values()))
    weights = kernels.cast_weights(options, listed, rows.codes.ndim - rows.factors.ndim, saves)
    spec = _result_spec(rows, weights.by_column[0])
    products = kernels.multiply(options, [rows], weights.by_column, dtype, spec)
    by_name = dict(zip(matrices, weights.by_row, strict=False))
    return list(products), Saved(rows.factors, next(iter(x.by_column), None), by_name)


def gradients(
    options: Options, saved: Saved, names: Sequence[str], dys: Casts, dtype: Any
) -> dict[str, jax.Array]:
    """Those that the cotangents have been cast for. `names` are their products' weights."""
    found = {}
    if dys.by_row:
        weights = [saved.weights[name] for name in names]
        spec = _result_spec(dys.by_row[0], weights[0])
        (found["x"],) = kernels.multiply(options, dys.by_row, weights, dtype, spec)
    if dys.by_column and saved.x is not None:
        products = kernels.multiply(options, [saved.x], dys.by_column, dtype)
        found |= zip(names, products, strict=True)
    return found


def _result_spec(left: Quantized, right: Quantized) -> PartitionSpec:
    """Columns give up an axis that splits the rows, as FSDP's does."""
    rows, columns = (jax.typeof(x.factors).sharding.spec for x in (left, right))
    taken = {name for entry in rows for name in axis_names(entry)}
    return PartitionSpec(*rows, *(None if taken & set(axis_names(x)) else x for x in columns))


def _forward(
    options: Options, *, x: jax.Array, terms: int, dtype: Any, saves: bool = True, **matrices: Any
) -> Any:
    casts = kernels.cast_input(options, recipe.constant(x), x.ndim - terms, saves)
    return forward(options, casts, dict(sorted(matrices.items())), dtype, saves)


def _backward(
    options: Options, saved: Saved, cotangents: Any, wanted: frozenset[str], terms: int, dtype: Any
) -> dict[str, Any]:
    pairs = zip(sorted(saved.weights), cotangents, strict=True)
    dys = {name: dy for name, dy in pairs if dy is not None}
    evening = saved.factors if wanted & dys.keys() else None
    if evening is None and "x" not in wanted:
        return {}
    plan: Any = list(dys.values()), saved.factors.ndim, "x" in wanted, evening
    return gradients(options, saved, list(dys), kernels.cast_cotangents(options, *plan), dtype)


_OP = Op(
    _forward, _backward, always=True, primal=functools.partial(_forward, saves=False), rows=("x",)
)
