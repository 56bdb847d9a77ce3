"""The public grouped product, its kernels and its gradients."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import checks, slices
from jaxops._core.backend import Backend
from jaxops._core.kernel import Kernel
from jaxops._core.op import Op
from jaxops._core.plan import Options, Result, Split
from jaxops._ops.ragged_dot import cuda, pallas, support, xla
from jaxops._ops.ragged_dot.xla import COLUMNS, GROUPS, ROWS, TERMS

# The definitions gather rows, so they too run shard by shard.
_PRODUCT = Kernel(
    "ragged_dot",
    xla=xla.product,
    pallas=pallas.product,
    cuda=cuda.product,
    by_shard=True,
    main="lhs",
)
_OUTER = Kernel(
    "ragged_dot_backward",
    xla=xla.outer_product,
    pallas=pallas.outer_product,
    cuda=cuda.outer_product,
    by_shard=True,
    main="lhs",
)


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot`: the first rows times `rhs[0]`, the next times `rhs[1]`, and so on.

    Its work and memory grow with the rows, and not with the number of groups.

    Args:
      lhs: a float array of shape (rows, in).
      rhs: (groups, in, out), with at most 1024 groups. The two are promoted to one dtype.
      group_sizes: (groups,) integers. Rows after the last group give zeros. A negative size
        counts as 0, and groups end at the last row.
      precision: as in `jax.lax.dot`.
      preferred_element_type: the result's float dtype. By default, that of the operands.
      out_sharding: the result's sharding on Explicit axes.
      backend: as in `dropout`.
    """
    lhs, rhs = checks.floating("lhs", lhs), checks.floating("rhs", rhs)
    sizes = support.integers("group_sizes", group_sizes)
    if lhs.ndim != 2 or rhs.ndim != 3 or lhs.shape[1] != rhs.shape[1]:
        raise ValueError(
            f"lhs and rhs must have shapes (rows, in) and (groups, in, out), got {lhs.shape} and "
            f"{rhs.shape}. Flatten the rows, and transpose PyTorch's weights."
        )
    support.check_experts(rhs.shape[0], "the number of groups in rhs")
    support.check_rows(lhs.shape[0], "the number of rows in lhs")
    if sizes.shape != rhs.shape[:1]:
        raise ValueError(
            f"group_sizes must have shape {rhs.shape[:1]}, got {sizes.shape}. "
            "Give one size for each matrix of rhs."
        )
    lhs, rhs = slices.for_cublas(lhs), slices.for_cublas(rhs)
    common = jnp.result_type(lhs, rhs)
    dtype = common if preferred_element_type is None else preferred_element_type
    if not jnp.issubdtype(dtype, jnp.floating) or jnp.dtype(dtype).itemsize < 2:
        raise TypeError(
            "preferred_element_type must be float32, bfloat16, float16 or float64, got "
            f"{jnp.dtype(dtype)}. Convert the result with astype."
        )
    hashable: Any = tuple(precision) if isinstance(precision, list) else precision
    return _OP(
        checks.options(backend, None, 2, out_sharding),
        dict(lhs=jnp.asarray(lhs, common), rhs=jnp.asarray(rhs, common), group_sizes=sizes),
        dtype=jax.dtypes.canonicalize_dtype(dtype),
        precision=hashable,
    )


def _terms(lhs: jax.Array) -> int | None:
    """If the type of `lhs` says that it is whole along the sum, FSDP has split the matrices."""
    sharding = jax.typeof(lhs).sharding
    return None if sharding.mesh.explicit_axes and sharding.spec[1] is None else TERMS


def _forward(options: Options, *, dtype: Any, precision: Any, **inputs: Any) -> Any:
    lhs, rhs = inputs["lhs"], inputs["rhs"]
    terms = _terms(lhs)
    operands = inputs | dict(
        lhs=Split(lhs, (ROWS, terms)), rhs=Split(rhs, (GROUPS, terms, COLUMNS))
    )
    result = Result((lhs.shape[0], rhs.shape[2]), dtype, (ROWS, COLUMNS))
    (y,) = _PRODUCT(options, operands, [result], transpose=False, precision=precision)
    return support.placed(options, y, lhs), inputs


def _backward(
    options: Options, saved: Any, dy: jax.Array, wanted: frozenset[str], dtype: Any, precision: Any
) -> dict[str, jax.Array | None]:
    lhs, rhs = saved["lhs"], saved["rhs"]
    options, terms = support.unplaced(options), _terms(lhs)
    above, matrices = Split(dy.astype(lhs.dtype), (ROWS, COLUMNS)), (GROUPS, terms, COLUMNS)
    found: dict[str, jax.Array | None] = {}
    if "lhs" in wanted:
        operands = dict(saved, lhs=above, rhs=Split(rhs, matrices))
        result = Result(lhs.shape, lhs.dtype, (ROWS, terms))
        (found["lhs"],) = _PRODUCT(options, operands, [result], transpose=True, precision=precision)
    if "rhs" in wanted:
        operands = dict(lhs=Split(lhs, (ROWS, terms)), dy=above, group_sizes=saved["group_sizes"])
        result = Result(rhs.shape, rhs.dtype, matrices)
        (found["rhs"],) = _OUTER(options, operands, [result], precision=precision)
    return found


_OP = Op(_forward, _backward, always=True)
