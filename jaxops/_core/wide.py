"""64-bit unsigned integers as pairs of uint32, which need no x64 and work in every kernel."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

U32 = np.uint32
MASK32 = 2**32 - 1


def high_product(constant: Any, x: Any) -> Any:
    """The high word of `constant * x`, from 16-bit limbs: kernels have no `lax.mulhi`."""
    c_low, c_high = constant & U32(0xFFFF), constant >> U32(16)
    x_low, x_high = x & U32(0xFFFF), x >> U32(16)
    middle = c_high * x_low + ((c_low * x_low) >> U32(16))
    carry = (c_low * x_high + (middle & U32(0xFFFF))) >> U32(16)
    return c_high * x_high + (middle >> U32(16)) + carry


class Wide(NamedTuple):
    """`high << 32 | low`. `high` is None where the value is known to fit 32 bits throughout."""

    low: Any
    high: Any = None

    def plus(self, other: "Wide") -> "Wide":
        low = self.low + other.low
        if self.high is None:
            return Wide(low)
        return Wide(low, self.high + other.high + jnp.where(low < other.low, U32(1), U32(0)))

    def times(self, constant: int) -> "Wide":
        c_low: Any
        if jax.export.is_symbolic_dim(constant):
            c_low, c_high = jnp.asarray(constant).astype(U32), U32(0)  # JAX's sizes are int32.
        else:
            c_low, c_high = U32(constant & MASK32), U32(constant >> 32)
        low = self.low * c_low
        if self.high is None:
            return Wide(low)
        high = high_product(c_low, self.low) + self.low * c_high + self.high * c_low
        return Wide(low, high)

    def shifted_right(self, bits: int) -> "Wide":
        low = self.low >> U32(bits)
        if self.high is None:
            return Wide(low)
        return Wide(low | (self.high << U32(32 - bits)), self.high >> U32(bits))

    def divided(self, bits: int) -> tuple["Wide", Any]:
        """The quotient and the remainder of a division by `2**bits`."""
        return self.shifted_right(bits), self.low & U32(2**bits - 1)


class InPack(NamedTuple):
    """`first + lane`, where 8 divides `first` and `lane` is under 8.

    With the terms apart, a compiler sees that neighbours share a Philox block, and computes it
    once for them all.
    """

    first: Wide
    lane: Any

    def divided(self, bits: int) -> tuple[Wide, Any]:
        """As `Wide.divided`, for at most 3 bits."""
        low, high = self.first.shifted_right(bits)
        low = low if bits == 3 else low | (self.lane >> U32(bits))
        return Wide(low, high), self.lane & U32(2**bits - 1)


Position = Wide | InPack
