"""The public cross-entropies. Kernels reduce each row to statistics, and the loss is plain jnp."""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.backend import Backend
from jaxops._core.kernel import Kernel
from jaxops._core.op import Op
from jaxops._core.plan import Options, Result, Split
from jaxops._ops.cross_entropy import arguments, cuda, pallas, xla
from jaxops._ops.cross_entropy.xla import Statistics, times


def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
    *,
    ignore_index: int | None = -100,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    overwrite_logits: bool = False,
    backend: Backend | None = None,
) -> jax.Array:
    """The cross-entropy of each row of logits, in float32 (float64 for float64 logits).

    Args:
      logits: a float array with the classes along `axis`. It may hold -inf.
      labels: an integer class for each row, or weights of the shape of `logits`, which are divided
        by their row's sum. A class out of range gives NaN, and no gradient. They may broadcast.
      axis: the dimension of the classes, or several, which count as one in row-major order.
      where: as in Optax, a bool for each row or for each logit. What it leaves out takes no part in
        the softmax, and a row with nothing left has a loss of 0.
      ignore_index: the class of rows that get a loss of 0 and no gradient. So do rows whose
        weights sum to 0.
      label_smoothing: the share of the labels, in [0, 1], that is spread over all classes.
      z_loss: adds this multiple of `logsumexp(logits) ** 2`.
      overwrite_logits: lets the gradient take the memory of the logits. Use it where nothing
        needs them afterwards, as in a training step; elsewhere it costs a copy.
      backend: "cuda", "pallas" or "xla". None takes the fastest that can run.
    """
    logits, labels, where = arguments.classes_last(
        checks.floating("logits", logits), labels, axis, where
    )
    logits, labels = arguments.checked("logits", logits, labels)
    return _loss(
        checks.options(backend),
        logits,
        labels,
        _coefficient("label_smoothing", label_smoothing, 1, logits.dtype),
        _coefficient("z_loss", z_loss, math.inf, logits.dtype),
        where,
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
    probs, labels = arguments.checked("probs", probs, labels)
    options = checks.options(backend)
    return _loss(
        options, probs, labels, ignore_index=_index(ignore_index), softmax=False, overwrite=False
    )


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
    where: jax.Array | None = None,
    *,
    ignore_index: int | None,
    softmax: bool,
    overwrite: bool,
) -> jax.Array:
    classes: Any = scores.shape[-1]
    invalid = None
    if labels.ndim < scores.ndim:
        labels, invalid = _classes(labels[..., None], classes, ignore_index)
    if where is not None and invalid is None:
        labels = jnp.where(where, labels, 0)
    elif where is not None and invalid is not None:
        rows = where.any(-1, keepdims=True)
        labels, invalid = jnp.where(rows, labels, -1), invalid & rows

    def statistics(scores: jax.Array) -> jax.Array:
        operands = dict(scores=scores, labels=labels)
        return _statistics(options, operands, softmax=softmax, overwrite=overwrite)

    if where is None or where.shape[-1] == 1:
        stacked = statistics(scores)
    else:
        stacked = _among(where, statistics, scores, labels)
        classes = jnp.maximum(where.sum(-1, keepdims=True), 1).astype(stacked.dtype)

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


def _among(
    where: jax.Array,
    statistics: Callable[[jax.Array], jax.Array],
    logits: jax.Array,
    labels: jax.Array,
) -> jax.Array:
    """The statistics of some of each row's logits."""
    # Low enough to have no mass, and yet a row of them has a finite sum.
    low = max(float(jnp.finfo(logits.dtype).min), -1e28)
    row = Statistics.of(statistics(jnp.where(where, logits, low)))

    def sum_of(chosen: jax.Array) -> jax.Array:
        return jnp.where(chosen, logits, 0).sum(-1, row.total.dtype, keepdims=True)

    row = row._replace(total=sum_of(where))
    if labels.dtype == jnp.int32:  # As in Optax, the class's own logit counts even if left out.
        column = lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
        row = row._replace(target=sum_of(column == jnp.broadcast_to(labels, logits.shape)))
    return jnp.concatenate(row, -1)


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
    # Saved as bits, since jax.debug_infs would object to a total that has overflowed unused. Only
    # the peak is read again, and that counts as a constant.
    return statistics, (scores, labels, statistics.view(f"uint{8 * statistics.dtype.itemsize}"))


def _backward(
    options: Options,
    saved: tuple[jax.Array, jax.Array, jax.Array],
    cotangents: jax.Array,
    wanted: frozenset[str],
    *,
    softmax: bool,
    overwrite: bool,
) -> dict[str, jax.Array | None]:
    scores, labels, statistics = *saved[:2], saved[2].view(cotangents.dtype)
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
