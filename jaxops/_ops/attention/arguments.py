"""Checks of the arguments that only attention has."""

import math
import operator
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.plan import Options
from jaxops._ops.attention.tiling import Window


def unpacked(array: ArrayLike) -> list[jax.Array]:
    """The query, key and value in one array."""
    packed = checks.floating("query", array)
    if packed.ndim not in (4, 5) or packed.shape[-3] != 3:
        raise ValueError(
            "without key and value, query must hold all three as (batch, length, 3, heads, head "
            f"size), with or without batch, got {packed.shape}. Or pass three arrays."
        )
    return list(jnp.unstack(packed, axis=-3))


def inputs(query: ArrayLike, key: ArrayLike | None, value: ArrayLike | None) -> list[jax.Array]:
    """The three arrays, each with a batch dimension."""
    if key is None or value is None:
        raise ValueError(
            f"key and value go together, got only {'value' if key is None else 'key'}. "
            "Pass both, or neither if query holds all three."
        )
    given = dict(query=query, key=key, value=value)
    arrays = [checks.floating(name, x) for name, x in given.items()]
    shapes = ", ".join(str(x.shape) for x in arrays)
    if any(x.ndim not in (3, 4) for x in arrays):
        raise ValueError(
            "query, key and value must have shape (batch, length, heads, head size), with or "
            f"without batch, got {shapes}. Use jax.vmap for more batch dimensions."
        )
    if len({x.dtype for x in arrays}) > 1:
        raise TypeError(
            "query, key and value must have one dtype, got "
            f"{', '.join(x.dtype.name for x in arrays)}. Convert them with astype."
        )
    q, k, v = (x if x.ndim == 4 else x[None] for x in arrays)
    if k.shape != v.shape or q.shape[::3] != k.shape[::3]:
        raise ValueError(
            "key and value must have one shape, with the batch and head size of query, got "
            f"{shapes} for query, key and value. The layout is (batch, length, heads, head size)."
        )
    if q.shape[2] and (not k.shape[2] or q.shape[2] % k.shape[2]):
        raise ValueError(
            f"query's heads must be a multiple of key's, got {q.shape[2]} and {k.shape[2]}. "
            "The layout is (batch, length, heads, head size)."
        )
    return [q, k, v]


def options(backend: str | None, shard_spec: PartitionSpec | None, rank: int) -> Options:
    """`shard_spec` describes a query of `rank` dimensions."""
    checked = checks.options(backend, shard_spec, rank)
    if shard_spec is None:
        return checked
    entries = (None,) * (4 - rank) + tuple(shard_spec)
    if any(entries[1::2]):
        raise ValueError(
            f"shard_spec may split only the batch and the heads of query, got {shard_spec}. "
            "Gather the sequence first, or leave its sharding to jax.jit."
        )
    return checks.options(backend, PartitionSpec(*entries), 4)


def bias(value: ArrayLike | None, scores: tuple[int, ...]) -> jax.Array | None:
    if value is None:
        return None
    array = jnp.asarray(value)
    if jnp.issubdtype(array.dtype, jnp.integer):
        array = array.astype(jnp.float32)
    return _like_scores("bias", checks.floating("bias", array), scores)


def mask(value: ArrayLike | None, scores: tuple[int, ...]) -> jax.Array | None:
    if value is None:
        return None
    array = jnp.asarray(value)
    if array.dtype != jnp.bool_:
        raise TypeError(
            f"mask must be bool, got {array.dtype}. Pass `mask != 0`, or an additive mask as bias."
        )
    return _like_scores("mask", array, scores)


def _like_scores(name: str, x: jax.Array, scores: tuple[int, ...]) -> jax.Array:
    checks.broadcastable(name, x.shape, scores)
    return jnp.expand_dims(x, range(4 - x.ndim))


def integers(name: str, value: Any, shape: tuple[int, ...], meaning: str) -> jax.Array | None:
    """None, or an int32 array of `shape`, whose batch dimension may be left out if it is 1."""
    if value is None:
        return None
    array = jnp.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {array.dtype}. Convert it with astype.")
    if shape not in (array.shape, (1, *array.shape)):
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}. Give {meaning}.")
    return array.astype(jnp.int32).reshape(shape)


def segments(ids: Any, batch: int, queries: int, keys: int) -> list[jax.Array | None]:
    """The ids of the queries and of the keys."""
    pair = ids if isinstance(ids, tuple) else (ids, ids)
    if len(pair) != 2 or (pair[0] is None) != (pair[1] is None):
        raise ValueError(
            "segment_ids must be one array or a (query, key) pair of arrays, got a tuple of "
            f"{', '.join(type(x).__name__ for x in pair)}. Pass ids for both sides."
        )
    meaning = "an id for each position, and a (query, key) tuple if the lengths differ"
    return [
        integers("segment_ids", x, (batch, length), meaning)
        for x, length in zip(pair, (queries, keys), strict=True)
    ]


def window(size: Any, is_causal: bool, queries: int, keys: int) -> Window:
    """How far a query sees to each side. A limit that hides nothing becomes None."""
    try:
        sides = size if isinstance(size, tuple | list) else (size, size)
        left, right = (None if side is None else operator.index(side) for side in sides)
    except (TypeError, ValueError):
        raise TypeError(
            "local_window_size must be an int or a (left, right) pair, known when tracing, got "
            f"{size!r}. Pass Python ints."
        ) from None
    if min(left or 0, right or 0) < 0:
        raise ValueError(
            f"local_window_size must not be negative, got {size!r}. Use None for an open side."
        )
    right = 0 if is_causal else right
    return (
        None if left is None or left >= queries - 1 else left,
        None if right is None or right >= keys - 1 else right,
    )


def scale(value: Any, query: jax.Array) -> tuple[jax.Array, float]:
    """The query and a static scale. A traced scale is folded into the query."""
    if value is None:
        return query, 1 / math.sqrt(query.shape[-1] or 1)
    if (number := checks.scalar("scale", value)) is None:
        dtype = checks.compute_dtype(query.dtype)
        return (query.astype(dtype) * jnp.asarray(value, dtype)).astype(query.dtype), 1.0
    if not math.isfinite(number):
        raise ValueError(f"scale must be finite, got {number}. None gives 1 / sqrt(head size).")
    return query, number


def precision(value: Any) -> Any:
    """Settles the default now, because kernels are traced later, outside the caller's context."""
    if value is None:
        return jax.config.values["jax_default_matmul_precision"]
    vector = jax.ShapeDtypeStruct((1,), jnp.float32)
    jax.eval_shape(lambda x: jnp.dot(x, x, precision=value), vector)  # raises JAX's own error
    return value


def kernels() -> str | None:
    """The CUDA kernels that the environment asks for."""
    name = os.environ.get("JAXOPS_ATTENTION_KERNELS") or None
    if name not in (None, "sm80", "sm86"):
        raise ValueError(
            f"JAXOPS_ATTENTION_KERNELS must be 'sm80' or 'sm86', got {name!r}. "
            "Leave it unset to get the fastest kernels for the GPU."
        )
    return name
