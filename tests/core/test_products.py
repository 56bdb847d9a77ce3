"""XLA's products within the ops sum in float32, also where one side is a single row."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.devices import h100
from tests.helpers import f64, normal

BF16 = jnp.bfloat16
OPS = dict(
    linear=lambda x, w, **rest: jaxops.linear(x, w, **rest),
    mlp=lambda x, w, **rest: jaxops.mlp(x, np.eye(len(w)), w, activation="identity", **rest),
    lora=lambda x, w, **rest: jaxops.lora(x, np.eye(len(w)), w, **rest),
)


@pytest.mark.parametrize("name", OPS)
def test_one_row_is_rounded_once(name, backend):
    x, w = normal(0, (1, 256), BF16), normal(1, (256, 256), BF16)
    y, pullback = jax.vjp(lambda x: OPS[name](x, w, backend=backend), x)
    for actual, matrix in (y, f64(w)), (pullback(x)[0], f64(w).T):
        summing = 256 * 2**-24 * (abs(f64(x)) @ abs(matrix))
        exact = f64(x) @ matrix
        assert np.all(abs(f64(actual) - exact) <= 2**-8 * abs(exact) + summing)


@pytest.mark.h100
@pytest.mark.parametrize("name", OPS)
def test_a_gpu_rounds_no_term(name):
    x, w = normal(0, (1, 256), BF16), normal(1, (256, 256), BF16)
    text = h100.compiled(OPS[name], x, w).as_text()
    assert not re.search(r"bf16\[256,256\]\S* multiply", text)


def tiny(x, w, backend=None):
    """Its terms, and fp8's codes' too, are beyond the range of float16."""
    return jaxops.linear(x, w, backend=backend), jaxops.linear(x.astype("f4"), w, quantize="fp8")


TINY = np.float16([[512, 512, 1], [512, 512, 2]]), np.float16([[256] * 2, [-256] * 2, [4, 8]])


def test_the_terms_of_a_tiny_product_do_not_overflow(backend):
    for y in jax.jit(tiny, static_argnums=2)(*TINY, backend):
        np.testing.assert_allclose(f64(y), [[4, 8], [8, 16]], rtol=2**-3)


@pytest.mark.h100
def test_a_gpu_multiplies_a_tiny_product_in_float32():
    text = h100.compiled(tiny, *TINY).as_text()
    operands = re.findall(r"^\S+ \((.*)\) -> .*\n(?:  .*\n)*?  .* dot\(", text, re.MULTILINE)
    assert operands and not any("f16" in types for types in operands)
