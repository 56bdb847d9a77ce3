"""The random stream in NumPy, written from its specification and sharing no code with jaxops."""

import math

import numpy as np


def block(seed, offset, numbers):
    """Philox4x32-10 of each block number, as an array of shape (..., 4)."""
    numbers = np.asarray(numbers, np.uint64)
    low, shift = np.uint64(2**32 - 1), np.uint64(32)
    words = [
        np.full_like(numbers, offset % 2**32),
        np.full_like(numbers, offset >> 32),
        numbers & low,
        numbers >> shift,
    ]
    for round_ in range(10):
        keys = [
            np.uint64((seed + round_ * 0x9E3779B9) % 2**32),
            np.uint64(((seed >> 32) + round_ * 0xBB67AE85) % 2**32),
        ]
        p, q = words[0] * np.uint64(0xD2511F53), words[2] * np.uint64(0xCD9E8D57)
        words = [
            (q >> shift) ^ words[1] ^ keys[0],
            q & low,
            (p >> shift) ^ words[3] ^ keys[1],
            p & low,
        ]
    return np.stack(words, -1).astype("<u4")


def draws(seed, offset, positions, dtype):
    """The draw at each position, when blocks are cut into little-endian values of `dtype`."""
    positions = np.asarray(positions, np.uint64)
    numbers, lanes = np.divmod(positions.ravel(), np.uint64(16 // np.dtype(dtype).itemsize))
    distinct, which = np.unique(numbers, return_inverse=True)
    values = block(seed, offset, distinct).view(dtype)
    return values[which, lanes.astype(int)].reshape(positions.shape)


def indices(shape):
    return np.arange(math.prod(shape), dtype=np.uint64).reshape(shape)


def keeps(seed, positions, rate, offset=0):
    return draws(seed, offset, positions, "<u2").astype(int) >= round(
        float(np.float32(rate)) * 65536
    )


def dropout_mask(seed, shape, rate, offset=0):
    return keeps(seed, indices(shape), rate, offset)


def dropout(seed, x, rate, offset=0):
    """In float64."""
    x = np.asarray(x).astype(np.float64)
    return np.where(dropout_mask(seed, x.shape, rate, offset), x / ((1 - rate) or 1), 0)


def bernoulli(seed, p, shape, offset=0):
    uniform = draws(seed, offset, indices(shape), "<u4").astype(np.float32) * np.float32(2**-32)
    return uniform + np.float32(2**-33) <= np.asarray(p).astype(np.float32)


def rounding_draws(seed, positions, offset=0, substream=0):
    numbers, lanes = np.divmod(np.asarray(positions, np.uint64).ravel(), np.uint64(8))
    values = block(seed, offset, numbers + np.uint64(2**63 + substream * 2**40)).view("<u2")
    return values[np.arange(numbers.size), lanes.astype(int)].reshape(np.shape(positions))


def stochastic_round(seed, x, dtype, offset=0, substream=0, positions=None):
    """By looking up the neighbours in a list of all the type's values."""
    x, dtype = np.asarray(x), np.dtype(dtype)
    with np.errstate(all="ignore"):
        codes = np.arange(2 ** (8 * dtype.itemsize - 1)).astype(f"u{dtype.itemsize}")
        values = codes.view(dtype).astype(np.float64)
        values, wide = values[np.isfinite(values)], x.astype(np.float64)
        below = np.minimum(np.searchsorted(values, np.abs(wide), "right") - 1, values.size - 2)
        low, high = values[below], values[below + 1]
        positions = indices(x.shape) if positions is None else positions
        draw = rounding_draws(seed, positions, offset, substream)
        away = np.floor((np.abs(wide) - low) / (high - low) * 65536) + draw >= 65536
        chosen = np.copysign(np.where(away, high, low), wide)
        return np.where(np.abs(wide) <= values[-1], chosen, wide).astype(dtype)
