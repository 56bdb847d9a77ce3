"""Operands that are slices of larger arrays, and results that are written into such slices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops._ops.product.projections import project
from tests import every_op
from tests.devices import h100
from tests.helpers import assert_close, normal

OPS = every_op.DIFFERENTIABLE | every_op.OTHERS
OPS["attention"] = lambda x, backend: jaxops.dot_product_attention(
    *[x.reshape(1, -1, 1, 64)] * 3, backend=backend
)
OPS["scale"] = lambda x, backend: jaxops.rms_norm(jnp.ones((2, x.size)), x.ravel(), backend=backend)
# XLA passes a slice in place if its size is a multiple of 256 bytes, wherever it starts.
SHAPE = 64, 24
SIZE = 64 * 24


def whole(op, x):
    """The op's result and its gradient, whose cotangent is the operand again where that fits."""
    y = op(x)
    if getattr(y, "dtype", None) != x.dtype:
        return y
    pullback = jax.vjp(op, x)[1]
    return y, pullback(x.reshape(y.shape) if y.size == x.size else y)[0]


def in_a_flat_buffer(op, flat):
    """The same on a part of `flat`, with each result as a part of another flat array."""
    results = whole(op, flat[3 : 3 + SIZE].reshape(SHAPE))
    return jax.tree.map(
        lambda y: lax.dynamic_update_slice(jnp.pad(y.ravel(), 4), y.ravel(), [1]), results
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_a_slice_gives_the_result_of_a_copy(name, backend):
    if (name, backend) == ("attention_dropout", "pallas"):
        pytest.skip("it has no such kernel")
    flat = normal(0, SIZE + 8, jnp.bfloat16)

    def op(x):
        return OPS[name](x, backend)

    with jaxops.config(product_kernels="all"):
        found = jax.jit(lambda flat: in_a_flat_buffer(op, flat))(flat)
        wanted = jax.jit(lambda x: whole(op, x))(flat[3 : 3 + SIZE].reshape(SHAPE))
    assert_close(jax.tree.map(lambda y: y[1:-7], found), jax.tree.map(np.ravel, wanted))


@pytest.mark.gpu
def test_fp8_on_a_slice():
    def mlp(x):
        rows = x.reshape(-1, 32)
        return jaxops.mlp(rows, rows[:32], rows[:32], quantize="fp8", backend="cuda")

    flat = normal(0, SIZE + 8, jnp.bfloat16)
    found = jax.jit(lambda flat: in_a_flat_buffer(mlp, flat))(flat)
    wanted = jax.jit(lambda x: whole(mlp, x))(flat[3 : 3 + SIZE].reshape(SHAPE))
    assert_close(jax.tree.map(lambda y: y[1:-7], found), jax.tree.map(np.ravel, wanted))


@pytest.mark.h100
@pytest.mark.parametrize("backend", ["cuda", "pallas"])
def test_no_kernel_is_fused_with_a_slice(backend):
    def ops(x, into):
        y = jaxops.rms_norm(
            jaxops.dropout(every_op.KEY, x[1:], 0.1, backend=backend), None, backend=backend
        )
        return lax.dynamic_update_slice(into, y, (1, 0))

    x = np.ones((65, 10), np.float32)
    text = h100.compiled(ops, x, x).as_text()
    calls = [line for line in text[text.index("ENTRY") :].splitlines() if " custom-call(" in line]
    assert len(calls) == 2


PRODUCTS = {
    "linear": lambda x, w: jaxops.linear(x, w, None, "gelu"),
    "mlp": lambda x, w: jaxops.mlp(x, w, w.T, gate=w),
    "lora": lambda x, w: jaxops.lora(x, w, w),
    "projections": lambda x, w: sum(project(x, [w, w.T])),
    "ragged_dot": lambda x, w: jaxops.ragged_dot(x, w[None], np.int32([99]), backend="xla"),
    "head": lambda x, w: jaxops.linear_cross_entropy(x, w, np.arange(len(x))),
}


@pytest.mark.h100
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", PRODUCTS)
def test_cublas_gets_no_pointer_into_a_flat_array(name, backward):
    def passes(flat, other):
        x, w, dy = (part[3 : 3 + 128**2].reshape(128, 128) for part in (flat, other, -flat))
        if not backward:
            return PRODUCTS[name](x, w)
        y, pullback = jax.vjp(PRODUCTS[name], x, w)
        return y, pullback(dy if y.ndim else y)

    flat = np.ones(128**2 + 8, jnp.bfloat16)
    text = h100.compiled(passes, flat, flat, xla_gpu_enable_triton_gemm=False).as_text()
    assert text.count("__cublas") == text[text.index("ENTRY") :].count("__cublas") > 0
