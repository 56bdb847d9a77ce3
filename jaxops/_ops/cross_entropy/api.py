"""The public cross-entropies. Kernels reduce each row to statistics, and the loss is plain jnp."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.backend import Backend
from jaxops._core.kernel import Kernel
from jaxops._core.op import Op
from jaxops._core.plan import Options, Result, Split
from jaxops._ops.cross_entropy import cuda, pallas, xla
from jaxops._ops.cross_entropy.xla import Statistics, times


def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int | None = -100,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    overwrite_logits: bool = False,
    backend: Backend | None = None,
) -> jax.Array:
    """The cross-entropy of each row of logits, in float32 (float64 for float64 logits).

    Args:
      logits: a float array with the classes in its last dimension. It may hold -inf.
      labels: an integer class for each row, or weights of the shape of `logits`, which are divided
        by their row's sum. A class out of range gives NaN, and no gradient.
      ignore_index: the class of rows that get a loss of 0 and no gradient. So do rows whose
        weights sum to 0.
      label_smoothing: the share of the labels, in [0, 1], that is spread over all classes.
      z_loss: adds this multiple of `logsumexp(logits) ** 2`.
      overwrite_logits: lets the gradient take the memory of the logits. Use it where nothing
        needs them afterwards, as in a training step; elsewhere it costs a copy.
      backend: "cuda", "pallas" or "xla". None takes the fastest that can run.
    """
    logits, labels = _checked("logits", logits, labels)
    return _loss(
        checks.options(backend),
        logits,
        labels,
        _coefficient("label_smoothing", label_smoothing, 1, logits.dtype),
        _coefficient("z_loss", z_loss, math.inf, logits.dtype),
        ignore_index=_index(ignore_index),
        softmax=True,
        overwrite=bool(overwrite_logits),
    )


def cross_entropy(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int | None = -100,
    backend: Backend | None = None,
) -> jax.Array:
    """The cross-entropy of each row of probabilities, with labels as in `softmax_cross_entropy`.

    A probability below float32's smallest normal number counts as that, and gets no gradient.
    """
    probs, labels = _checked("probs", probs, labels)
    options = checks.options(backend)
    return _loss(
        options, probs, labels, ignore_index=_index(ignore_index), softmax=False, overwrite=False
    )


def _checked(name: str, scores: ArrayLike, labels: ArrayLike) -> tuple[jax.Array, jax.Array]:
    scores, labels = checks.floating(name, scores), jnp.asarray(labels)
    if scores.ndim == 0 or not 0 < scores.shape[-1] < 2**31:
        raise ValueError(
            f"{name} must have from 1 to 2**31 - 1 classes, got shape {scores.shape}. "
            "Put the classes in the last dimension."
        )
    is_integer = jnp.issubdtype(labels.dtype, jnp.integer)
    if labels.shape == scores.shape:
        if labels.dtype == bool:
            return scores, labels.astype(scores.dtype)
        dtype = checks.compute_dtype(scores.dtype)
        return scores, labels.astype(dtype) if is_integer else checks.floating("labels", labels)
    if labels.shape != scores.shape[:-1]:
        raise ValueError(
            f"labels must have shape {scores.shape[:-1]} for classes or {scores.shape} for "
            f"weights, got {labels.shape}. Reshape or broadcast them."
        )
    if not is_integer:
        raise TypeError(
            f"labels of shape {labels.shape} are classes and must be integers, got {labels.dtype}. "
            "Convert them with astype."
        )
    return scores, labels


def _index(value: Any) -> int | None:
    try:
        return None if value is None else operator.index(value)
    except TypeError:
        raise TypeError(
            f"ignore_index must be an integer known when tracing, got {value!r}. "
            "Pass an int, or None to ignore no class."
        ) from None


def _coefficient(name: str, value: Any, limit: float, like: Any) -> jax.Array | None:
    """A scalar, or None for a static 0."""
    if (number := checks.scalar(name, value)) == 0:
        return None
    if number is not None and not (0 <= number <= limit and math.isfinite(number)):
        rule = f"lie in [0, {limit}]" if limit < math.inf else "be finite and at least 0"
        raise ValueError(f"{name} must {rule}, got {value}. Pass 0 to turn it off.")
    return jnp.asarray(value, checks.compute_dtype(like))


@jax.jit(static_argnames=("ignore_index", "softmax", "overwrite"))
def _loss(
    options: Options,
    scores: jax.Array,
    labels: jax.Array,
    smoothing: jax.Array | None = None,
    z_loss: jax.Array | None = None,
    *,
    ignore_index: int | None,
    softmax: bool,
    overwrite: bool,
) -> jax.Array:
    classes, invalid = scores.shape[-1], None
    if labels.ndim < scores.ndim:
        labels, invalid = _classes(labels[..., None], classes, ignore_index)
    operands = dict(scores=scores, labels=labels)
    stacked = _statistics(options, operands, softmax=softmax, overwrite=overwrite)

    # Rows that don't count get harmless statistics, so that no NaN of theirs reaches a gradient.
    counts = Statistics.of(stacked).weight != 0
    row = Statistics.of(jnp.where(counts, stacked, 1))
    loss = -row.target / row.weight
    if softmax:
        # Differences from the peak come first, since they are exact where logits are large.
        loss += row.peak
        if smoothing is not None:
            share = jnp.broadcast_to(smoothing, loss.shape)
            loss = times(1 - share, loss) + times(share, row.peak - row.total / classes)
        loss += jnp.log(row.mass)
        if z_loss is not None:
            loss += z_loss * jnp.square(row.peak + jnp.log(row.mass))
    loss = jnp.where(counts, loss, 0)
    return (loss if invalid is None else jnp.where(invalid, jnp.nan, loss))[..., 0]


def _classes(labels: jax.Array, count: int, ignored: int | None) -> tuple[jax.Array, jax.Array]:
    """The labels as int32, with -1 for those ignored or out of range, and which are the latter."""
    limits = jnp.iinfo(labels.dtype)
    valid = (labels >= 0) & (labels <= min(count - 1, limits.max))
    wanted = jnp.ones_like(valid)
    if ignored is not None and limits.min <= ignored <= limits.max:
        wanted = labels != np.asarray(ignored, labels.dtype)
    return jnp.where(valid & wanted, labels.astype(jnp.int32), -1), wanted & ~valid


_FORWARD = Kernel("cross_entropy", xla=xla.forward, pallas=pallas.forward, cuda=cuda.forward)
_BACKWARD = Kernel(
    "cross_entropy_backward", xla=xla.backward, pallas=pallas.backward, cuda=cuda.backward
)


def _forward(
    options: Options, *, scores: jax.Array, labels: jax.Array, softmax: bool, overwrite: bool
) -> tuple[jax.Array, Any]:
    dims = tuple(range(scores.ndim))
    shape = *scores.shape[:-1], len(Statistics._fields)
    result = Result(shape, checks.compute_dtype(scores.dtype), (*dims[:-1], None), xla.merge_shards)
    operands = dict(scores=Split(scores, dims), labels=Split(labels, dims))
    (statistics,) = _FORWARD(options, operands, [result], softmax=softmax)
    return statistics, (scores, labels, statistics)


def _backward(
    options: Options,
    saved: tuple[jax.Array, jax.Array, jax.Array],
    cotangents: jax.Array,
    wanted: frozenset[str],
    *,
    softmax: bool,
    overwrite: bool,
) -> dict[str, jax.Array | None]:
    scores, labels, statistics = saved
    dims = tuple(range(scores.ndim))
    gradients: dict[str, jax.Array | None] = {}
    if "scores" in wanted:
        operands = dict(
            scores=Split(scores, dims),
            labels=Split(labels, dims),
            statistics=Split(statistics, (*dims[:-1], None)),
            cotangents=Split(cotangents, (*dims[:-1], None)),
        )
        result = Result(scores.shape, scores.dtype, dims)
        (gradients["scores"],) = _BACKWARD(
            options, operands, [result], softmax=softmax, overwrite=overwrite
        )
    if "labels" in wanted and labels.dtype != jnp.int32:
        d, logs = (
            Statistics.of(cotangents),
            xla.log_scores(scores.astype(cotangents.dtype), softmax),
        )
        cancelled = (labels == 0) & ~jnp.isfinite(logs)
        gradients["labels"] = d.target * jnp.where(cancelled, 0, logs) + d.weight
    return gradients


_statistics = Op(_forward, _backward)
