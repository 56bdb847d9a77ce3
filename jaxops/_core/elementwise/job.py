"""An elementwise Pallas kernel, reduced to what its two launchers need."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Job:
    """A launcher returns one matrix for each dtype, then the float32 column sums if asked."""

    tile: Callable[..., list[jax.Array]]  # (scalar refs, arguments of at_pack, *tiles) -> tiles
    rows: int
    columns: int
    scalars: Sequence[jax.Array]  # short vectors
    matrices: Sequence[jax.Array]  # of `rows` rows, or of one that all rows share
    dtypes: Sequence[Any]
    sum_columns: bool

    def group(self, refs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        """A kernel's refs as scalars, inputs and outputs."""
        first, last = len(self.scalars), len(self.scalars) + len(self.matrices)
        return refs[:first], refs[first:last], refs[last:]
