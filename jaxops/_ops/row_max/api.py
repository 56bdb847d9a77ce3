"""The public row maximum: its checks, dimensions and derivative."""

import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.backend import Backend
from jaxops._core.kernel import Kernel
from jaxops._core.plan import Result, Split
from jaxops._ops.row_max import cuda, pallas, xla


def row_max(x: ArrayLike, *, backend: Backend | None = None) -> jax.Array:
    """The maximum over the last dimension of a float array, as `jnp.max(x, -1)`.

    A NaN in a row is its maximum, and ties share the gradient equally. The default backend is
    "xla", which is as fast as a kernel and fuses with its neighbours.
    """
    x = checks.floating("x", x)
    if x.shape[-1:] in ((), (0,)):
        raise ValueError(
            f"x must have a last dimension of size 1 or more, got shape {x.shape}. "
            "An empty row has no maximum."
        )
    backend = checks.options(backend).backend
    return jnp.max(x, -1) if backend in (None, "xla") else _row_max(backend, x)


_KERNEL = Kernel("row_max", xla=xla.row_max, pallas=pallas.row_max, cuda=cuda.row_max)


def _largest(value: jax.Array, axes: tuple[Hashable, ...]) -> jax.Array:
    return lax.all_gather(value, axes).max(0)  # lax.pmax may lose a NaN


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _row_max(backend: Backend, x: jax.Array) -> jax.Array:
    dims = tuple(range(x.ndim))
    result = Result(x.shape[:-1], x.dtype, dims[:-1], _largest)
    return _KERNEL(checks.options(backend), dict(x=Split(x, dims)), [result])[0]


@_row_max.defjvp
def _row_max_jvp(
    backend: Backend, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x,), (dx,) = primals, tangents
    y = _row_max(backend, x)
    ties = (x == y[..., None]).astype(checks.compute_dtype(x.dtype))
    return y, ((ties * dx.astype(ties.dtype)).sum(-1) / ties.sum(-1)).astype(x.dtype)
