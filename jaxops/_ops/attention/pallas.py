"""Flash attention as Pallas kernels."""

from typing import Any

import jax

from jaxops._core.backend import UnsupportedError
from jaxops._core.plan import Shard


def forward(shard: Shard, **operands: Any) -> list[jax.Array]:
    raise UnsupportedError("there is no Pallas attention kernel.")


backward = forward
