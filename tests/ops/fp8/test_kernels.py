"""Hopper's casts give the codes of the definition, and its products their sums."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._core import checks
from jaxops._ops.fp8 import kernels
from jaxops._ops.fp8.recipe import Quantized
from tests.helpers import assert_close, assert_equal, f64

pytestmark = pytest.mark.gpu
ROUNDINGS = float(jnp.finfo(jnp.bfloat16).eps)


def spread(seed, shape):
    """Its rows and columns differ in size."""
    rng = np.random.default_rng(seed)
    rows, columns = (2.0 ** rng.integers(-20, 20, size) for size in [(*shape[:-1], 1), shape[-1]])
    return (rng.standard_normal(shape) * rows * columns).astype(jnp.bfloat16)


def casts(backend, x, dys, weights):
    options = checks.options(backend)
    inputs = kernels.cast_input(options, x, 1)
    return [
        inputs,
        kernels.cast_cotangents(options, dys, 1, True, inputs.by_row[0].factors),
        kernels.cast_weights(options, weights, 2, stack=(0,)),
    ]


@pytest.mark.parametrize(
    ("rows", "widths"), [(1, [16]), (301, [576, 80, 272]), (1024, [2880, 16]), (20, [8208])]
)
def test_casts_have_the_bits_of_the_definition(rows, widths):
    dys = [spread(seed, (rows, width)) for seed, width in enumerate(widths)]
    weights = [spread(seed, (2, 144, width)) for seed, width in enumerate(widths)]
    arrays = spread(9, (rows, widths[0])), dys, weights
    found = jax.jit(functools.partial(casts, "cuda"))(*arrays)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_equal(found, jax.jit(functools.partial(casts, "xla"))(*arrays))


def codes(seed, lines, terms, factors_seed):
    values = 100 * np.random.default_rng(seed).standard_normal((lines, terms)).clip(-4, 4)
    factors = np.random.default_rng(factors_seed).uniform(0.5, 2, lines).astype(np.float32)
    return Quantized(values.astype(jnp.float8_e4m3fn), factors)


@pytest.mark.parametrize(
    ("rows", "terms", "widths"),
    [
        (1, [16], [16]),
        (700, [2880], [576, 48, 272]),  # results side by side
        (300, [1000, 48, 2064], [528]),  # a sum
        (130, [20001], [272]),  # in slices
        (4200, [640], [2320]),  # several tiles for each block
    ],
)
def test_products_are_the_sums_of_their_codes(rows, terms, widths):
    lefts = [codes(i, rows, n, 0) for i, n in enumerate(terms)]
    shapes = [(width, n) for width in widths for n in terms]
    rights = [codes(5 + i, *shape, shape[0]) for i, shape in enumerate(shapes)]
    multiply = jax.jit(lambda *both: kernels.multiply(checks.options("cuda"), *both, jnp.bfloat16))

    def values(x):
        return f64(x.codes) / x.factors[:, None]

    parts = [values(left) @ values(right).T for left, right in zip(lefts * 3, rights, strict=False)]
    assert_close(multiply(lefts, rights), parts if len(terms) == 1 else [sum(parts)], ROUNDINGS)
