"""The random stream: Philox4x32-10, addressed by a JAX key, an offset and a block number."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._core.wide import MASK32, U32, Position, Wide, high_product

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10


@functools.partial(jax.jit, static_argnums=0)
def _wide_product(constant: int, x: Any) -> Wide:
    return Wide(x * U32(constant), high_product(constant, x))


def philox(
    counter: Sequence[Any],
    key_low: Any,
    key_high: Any,
    multiply: Callable[[int, Any], Wide] = _wide_product,
) -> tuple[Any, Any, Any, Any]:
    """Four random words from a counter of four uint32 words."""
    a, b, c, d = counter
    for _ in range(_ROUNDS):
        first, second = multiply(_MULTIPLIERS[0], a), multiply(_MULTIPLIERS[1], c)
        a, b, c, d = second.high ^ b ^ key_low, second.low, first.high ^ d ^ key_high, first.low
        key_low, key_high = key_low + U32(_KEY_STEPS[0]), key_high + U32(_KEY_STEPS[1])
    return a, b, c, d


# The rounds are most of a mask's program. These two jits trace them once for each shape.
_philox = jax.jit(philox)


class Stream(NamedTuple):
    """Two pairs of uint32. Inside a kernel they may be refs or tuples of scalars."""

    seed: Any  # high word first, as in a JAX key, which therefore needs no conversion
    offset: Any  # low word first

    def block(self, number: Wide) -> tuple[Any, Any, Any, Any]:
        """The four words of each numbered block."""
        high = U32(0) if number.high is None else number.high
        counter = self.offset[0], self.offset[1], number.low, high
        return _philox(counter, self.seed[1], self.seed[0])

    def halfwords(self, position: Position) -> Any:
        """The 16-bit draw at each position, eight to a block, as uint32."""
        number, lane = position.divided(3)
        word = pick(self.block(number), lane >> U32(1))
        return (word >> ((lane & U32(1)) * U32(16))) & U32(0xFFFF)

    def words(self, position: Position) -> Any:
        """The 32-bit draw at each position, four to a block."""
        number, lane = position.divided(2)
        return pick(self.block(number), lane)

    def doublewords(self, position: Position) -> Wide:
        """The 64-bit draw at each position, two to a block."""
        number, lane = position.divided(1)
        a, b, c, d = self.block(number)
        first = lane == U32(0)
        return Wide(jnp.where(first, a, c), jnp.where(first, b, d))


def pick(words: Sequence[Any], index: Any) -> Any:
    """`words[index % 4]`, element by element."""
    even, first_pair = (index & U32(1)) == U32(0), (index & U32(2)) == U32(0)
    a, b, c, d = words
    return jnp.where(first_pair, jnp.where(even, a, b), jnp.where(even, c, d))


def make_stream(key: Any, offset: ArrayLike = 0, name: str = "key") -> Stream:
    """The stream that a caller's key and offset select."""
    return Stream(_seed(key, name), _offset(offset))


def _seed(key: Any, name: str) -> jax.Array:
    dtype = getattr(key, "dtype", None)
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not typed and (dtype != np.uint32 or key.shape[-1:] not in ((1,), (2,), (4,))):
        got = repr(key) if dtype is None else f"{dtype}{list(key.shape)}"
        raise TypeError(f"{name} must be a JAX random key, got {got}. Use jax.random.key(seed).")
    words = jax.random.key_data(key) if typed else jnp.asarray(key)
    if words.ndim != 1:
        raise ValueError(
            f"{name} must be a single key, got an array of keys of shape {words.shape[:-1]}. "
            "Use jax.vmap to map over keys."
        )
    if words.size <= 2:
        return words if words.size == 2 else jnp.pad(words, (1, 0))
    # Longer keys are hashed. An rbg key repeats its seed, so folding by xor would cancel it.
    high, low = words[:2]
    for start in range(2, words.size, 4):
        counter = [*words[start : start + 4], *[U32(0)] * 3][:4]
        low, high, _, _ = philox(counter, low, high)
    return jnp.stack([high, low])


def _offset(offset: Any) -> jax.Array:
    if np.ndim(offset) != 0 or not (
        isinstance(offset, int) or jnp.issubdtype(getattr(offset, "dtype", object), jnp.integer)
    ):
        raise TypeError(
            f"offset must be an integer scalar, got {offset!r}. Pass a step or layer number."
        )
    if isinstance(offset, jax.core.Tracer):
        sign = jnp.where(offset < 0, U32(MASK32), U32(0))
        high = (offset >> 32).astype(U32) if offset.dtype.itemsize == 8 else sign
        return jnp.stack([offset.astype(U32), high])
    if not 0 <= (number := operator.index(offset)) < 2**64:
        raise ValueError(f"offset must lie in [0, 2**64), got {number}. Count from 0.")
    return jnp.asarray(np.array([number & MASK32, number >> 32], U32))
