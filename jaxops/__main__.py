"""`python -m jaxops`: reports the installation, and checks a mask against known values."""

import importlib.metadata
import platform
import sys

import jax
import numpy as np

import jaxops
from jaxops._core.backend import explain_default

PACKAGES = ("jaxops", "jax", "jaxlib", "flax", "optax")

# What cuRAND's Philox gives for this seed, offset and subsequence. A block masks eight elements.
SEED, OFFSET, BLOCK = 42, 7, 5
WORDS = (1782068363, 1335902187, 804462202, 3516823203)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _mask_is_right() -> bool:
    """Checks all 16 bits of each draw: it is kept at its own value, and dropped one above."""
    draws = np.array(WORDS, "<u4").view("<u2").astype(np.int32)
    ones = np.ones(8 * (BLOCK + 1), np.float32)
    dropout = jax.jit(lambda rate: jaxops.dropout(jax.random.key(SEED), ones, rate, offset=OFFSET))
    return all(
        np.array_equal(np.asarray(dropout(np.float32(limit / 2**16)))[-8:] != 0, draws >= limit)
        for limit in (*draws, *(draws + 1))
    )


def main() -> int:
    """Prints the report. Returns 1 if the mask is wrong, else 0."""
    print(f"{'python':8} {platform.python_version()}")
    for package in PACKAGES:
        print(f"{package:8} {_version(package)}")
    devices = jax.devices()
    print(f"{'devices':8} {len(devices)} x {devices[0].device_kind}")
    backend, reason = explain_default()
    print(f"{'backend':8} {backend}: {reason}", flush=True)
    right = _mask_is_right()
    print(f"{'mask':8} {'matches' if right else 'DOES NOT MATCH'} the known values")
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
