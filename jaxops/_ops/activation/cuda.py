"""Calls the handlers in `cuda/activation.cu`."""

from typing import Any

import jax

from jaxops._core import checks, extension
from jaxops._core.elementwise.cuda import finish_sums, partial_sums, row_vector
from jaxops._core.plan import Shard
from jaxops._core.positions import Positions
from jaxops._ops.activation.xla import Activation, Drop


def _settings(
    shard: Shard, drop: Drop | None, x: jax.Array, activation: Activation
) -> tuple[list[jax.Array], dict[str, Any]]:
    """The operands before `x`, and the attributes, as `with_inputs` reads them."""
    checks.kernel_floats(x)
    attributes = dict(
        drops=drop is not None,
        activation=tuple(activation.name.encode()),
        negative_slope=activation.negative_slope,
    )
    if drop is None:
        return [], attributes
    address, layout = Positions.of(shard, x.shape).for_cuda(drop.stream)
    return [*address, drop.rate], attributes | layout


def forward(
    shard: Shard,
    *,
    drop: Drop | None,
    x: jax.Array,
    bias: jax.Array | None,
    activation: Activation,
    in_place: bool,
) -> list[jax.Array]:
    dropout, attributes = _settings(shard, drop, x, activation)
    operands = *dropout, x, row_vector(bias, x.dtype)
    aliases = {len(dropout): 0} if in_place else None
    return extension.call(
        "bias_activation", shard.results, *operands, aliases=aliases, **attributes
    )


def backward(
    shard: Shard,
    *,
    drop: Drop | None,
    x: jax.Array,
    bias: jax.Array | None,
    dy: jax.Array,
    activation: Activation,
) -> list[jax.Array]:
    dropout, attributes = _settings(shard, drop, x, activation)
    # Sums that nobody wants cost next to nothing over a single column, and spare a second kernel.
    width = x.shape[-1] if len(shard.results) > 1 else 1
    x = x.reshape(-1, width)
    results = shard.results[0], partial_sums(x.shape)
    operands = *dropout, x, row_vector(bias, x.dtype), dy
    dx, sums = extension.call("bias_activation_backward", results, *operands, **attributes)
    return [dx, finish_sums(sums, width)][: len(shard.results)]
