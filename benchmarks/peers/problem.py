"""A call of attention as plain data, which can be sent to a peer's process."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.case import Function, both, normal


class Problem(NamedTuple):
    batch: int
    length: int
    heads: int
    size: int
    causal: bool = False
    rate: float = 0.0
    backward: bool = True
    key_heads: int | None = None
    value_size: int | None = None
    one_query: bool = False  # and no backward pass
    mask: str | None = None  # "padding", "key padding", "causal" or "random"
    bias: str | None = None  # "fixed", or "learned" if it takes a gradient
    dtype: str = "bfloat16"

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.length, self.heads, self.size

    def label(self) -> str:
        heads = f"{self.heads} : {self.key_heads}" if self.key_heads else self.heads
        notes = {
            f"values of {self.value_size}": self.value_size,
            self.dtype: self.dtype != "bfloat16",
            "one query": self.one_query,
            "causal": self.causal,
            f"{self.mask} mask": self.mask,
            f"{self.bias} bias": self.bias,
            f"rate {self.rate:g}": self.rate,
        }
        shape = f"{self.batch} x {self.length} x {heads} x {self.size}"
        return ", ".join([shape, *(note for note, holds in notes.items() if holds)])

    def lengths(self) -> np.ndarray:
        rng = np.random.default_rng(0)
        return rng.integers(self.length // 4, self.length + 1, self.batch, np.int32)

    def inputs(self) -> tuple[Any, ...]:
        """The query, key, value, bias and mask, and for a backward pass the cotangent."""
        queries = self.batch, 1 if self.one_query else self.length, self.heads
        keys = self.batch, self.length, self.key_heads or self.heads
        value_size = self.value_size or self.size
        shapes = (*queries, self.size), (*keys, self.size), (*keys, value_size)
        arrays = [normal(seed, shape, self.dtype) for seed, shape in enumerate(shapes)]
        scores = 1, self.heads, self.length, self.length
        bias = normal(4, scores, self.dtype) if self.bias else None
        dout = [normal(3, (*queries, value_size), self.dtype)] * self._has_backward()
        return *arrays, bias, self._mask(), *dout

    def timed(self, attend: Function) -> Function:
        """The passes of `attend(self, query, key, value, bias, mask)`, on `inputs`."""
        bound = functools.partial(attend, self)
        return both(bound, range(3 + (self.bias == "learned"))) if self._has_backward() else bound

    def for_cudnn(self, *arrays: Any) -> tuple[Any, ...]:
        """cuDNN refuses a mask that broadcasts over the queries."""
        *others, mask = arrays
        if mask is not None:
            mask = jnp.broadcast_to(mask, (*mask.shape[:2], arrays[0].shape[1], self.length))
        return *others, mask

    def _has_backward(self) -> bool:
        return self.backward and not self.one_query

    def _mask(self) -> jax.Array | None:
        present = (jnp.arange(self.length) < self.lengths()[:, None])[:, None, None]
        match self.mask:
            case "padding":
                return present & present.mT
            case "key padding":
                return present
            case "causal":
                return jnp.tri(self.length, dtype=bool)[None, None]
            case "random":
                return jax.random.bernoulli(jax.random.key(5), 0.5, (1, 1, *[self.length] * 2))
        return None
