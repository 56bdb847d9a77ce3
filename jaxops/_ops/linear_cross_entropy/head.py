"""What a backend does with one chunk of rows. `LogitHead` on the `xla` rows is the definition."""

import abc
import dataclasses
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._core import checks, fp8
from jaxops._core.plan import Shard
from jaxops._ops.cross_entropy import xla
from jaxops._ops.fp8 import kernels as fp8_kernels
from jaxops._ops.linear_cross_entropy.projection import Arrays, Fp8Projection, Projection


class Chunk(NamedTuple):
    """Some rows, with a label and perhaps 1 / temperature for each."""

    x: jax.Array
    labels: jax.Array
    sharpness: jax.Array | None = None


class Needs(NamedTuple):
    """What a backend chooses its head by."""

    cap: float | None = None
    smoothed: bool = False  # whether the total of a row's logits counts
    exact: bool = False  # whether logits need more bits than bfloat16 has
    sharpness_gradient: bool = False
    quantize: fp8.Quantize = None


class Head(abc.ABC):
    """The work on one shard of the classes."""

    # Whether a row's weight adds no rounding to its label's term, and so may hold the whole scale.
    absorbs_scale = False

    def __init__(self, shard: Shard, projection: Projection, cap: float | None) -> None:
        self.shard, self.projection, self.cap = shard, projection, cap
        self.classes = projection.classes

    @abc.abstractmethod
    def logit_bytes(self, keep: bool) -> float:
        """What a chunk holds for each logit."""

    @abc.abstractmethod
    def summarize(
        self,
        chunk: Chunk,
        *,
        keep: bool = False,
        spread: bool = False,
        ahead: tuple[jax.Array, jax.Array] | None = None,
    ) -> tuple[jax.Array, Any]:
        """The rows' statistics over the shard's classes and, with `keep`, what gradients need.

        Cotangents with a tilt must be known `ahead`, with the statistics that they belong to.
        """

    @abc.abstractmethod
    def gradients(
        self,
        chunk: Chunk,
        kept: Any,
        statistics: jax.Array,
        cotangents: jax.Array,
        wanted: tuple[str, ...],
    ) -> Arrays:
        """The chunk's part of the gradients, unrounded, from the statistics over all classes."""

    @abc.abstractmethod
    def kernel_gradient(self, found: Arrays, x: jax.Array, labels: jax.Array) -> jax.Array:
        """From the parts of all chunks together."""


class LogitHead(Head):
    """XLA's products, round the kernels of `softmax_cross_entropy` in the module `rows`.

    With `exact`, 16-bit logits are not rounded, and their gradient takes memory of its own.
    """

    def __init__(self, rows: ModuleType, *args: Any, exact: bool) -> None:
        super().__init__(*args)
        self._rows, self._dtype = rows, self.projection.kernel.dtype
        self._logit_dtype = checks.compute_dtype(self._dtype) if exact else self._dtype

    def logit_bytes(self, keep: bool) -> float:
        return sum(jnp.dtype(dtype).itemsize for dtype in {self._dtype, self._logit_dtype})

    def summarize(
        self, chunk: Chunk, *, keep: bool = False, spread: bool = False, ahead: Any = None
    ) -> tuple[jax.Array, Any]:
        logits = self.projection.logits(chunk.x, self._logit_dtype)
        shape = logits.shape[0], xla.count_of_statistics(spread)
        (statistics,) = self._rows.forward(
            returning(self.shard, shape, checks.compute_dtype(self._dtype)),
            scores=logits,
            labels=chunk.labels,
            sharpness=chunk.sharpness,
            softmax=True,
            cap=self.cap,
        )
        return statistics, logits

    def gradients(
        self,
        chunk: Chunk,
        kept: jax.Array,
        statistics: jax.Array,
        cotangents: jax.Array,
        wanted: tuple[str, ...],
    ) -> Arrays:
        operands: Any = dict(
            scores=kept,
            labels=chunk.labels,
            sharpness=chunk.sharpness,
            statistics=statistics,
            cotangents=cotangents,
            cap=self.cap,
        )
        (dlogits,) = self._rows.backward(
            returning(self.shard, kept.shape, self._dtype),
            **operands,
            softmax=True,
            overwrite=kept.dtype == self._dtype,
        )
        found = self.projection.gradients(chunk.x, dlogits, wanted, statistics.dtype)
        if "sharpness" in wanted:
            found["sharpness"] = xla.sharpness_gradient(self.shard, **operands)
        return found

    def kernel_gradient(self, found: Arrays, x: jax.Array, labels: jax.Array) -> jax.Array:
        return self.projection.kernel_gradient(found)


def logit_head(
    rows: ModuleType, shard: Shard, kernel: jax.Array, needs: Needs, **parameters: Any
) -> LogitHead:
    """The head that `needs` asks for, round one backend's row kernels."""
    if needs.quantize:
        backend = rows.__name__.rpartition(".")[2]
        products = fp8_kernels.choose(backend, shard, [kernel.dtype], kernel.shape, has_kernel=True)
        projection: Projection = Fp8Projection(products, kernel, **parameters)
    else:
        projection = Projection(kernel, **parameters)
    return LogitHead(rows, shard, projection, needs.cap, exact=needs.exact or rows is xla)


def returning(shard: Shard, shape: tuple[int, ...], dtype: Any) -> Shard:
    """The shard, for a row kernel with one such result."""
    return dataclasses.replace(shard, results=(jax.ShapeDtypeStruct(shape, dtype),))
