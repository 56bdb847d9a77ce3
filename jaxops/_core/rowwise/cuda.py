"""The Python side of the CUDA skeleton in `cuda/common/rowwise.cuh`."""

import jax

from jaxops._core import checks
from jaxops._core.backend import UnsupportedError

_MAX_ROW = 2**30


def check_rows(main: jax.Array, *others: jax.Array | None) -> None:
    """States the skeleton's limits."""
    checks.kernel_floats(main, *others)
    if main.shape[-1] > _MAX_ROW:
        raise UnsupportedError(f"a row may have 2**30 elements, got {main.shape[-1]}. Split it.")
