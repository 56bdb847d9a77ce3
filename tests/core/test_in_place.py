"""Kernels that overwrite an operand, where XLA hands them slices of a scan's stacked arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.helpers import f64, normal

BF16 = jnp.bfloat16
LABELS = np.arange(128) * 37 % 512


def attention(bias, backend):
    x = normal(1, (1, 128, 1, 64), BF16)
    out = jaxops.dot_product_attention(x, x[:, ::-1], x, bias[:, :128], backend=backend)
    return (out * x).sum(dtype=jnp.float32)


def cross_entropy(logits, backend):
    losses = jaxops.softmax_cross_entropy(logits, LABELS, overwrite_logits=True, backend=backend)
    return losses.sum()


def head(weights, backend):
    x, table = normal(1, (128, 128), BF16) / 16, weights.reshape(512, 128)
    return jaxops.linear_cross_entropy(x, table.T, LABELS, backend=backend)


def mlp(x, backend):
    up, gate, down = normal(1, (3, 512, 512), BF16) / 32
    y = jaxops.mlp(x.astype(BF16), up, down, gate=gate, activation="silu", backend=backend)
    return (y * x).sum()


def forward_then_backward(loss, stacked):
    """Two scans: the second reads the first's stacked residuals."""
    return jax.grad(lambda stacked: lax.map(loss, stacked).sum())(stacked)


def both_in_each_step(loss, stacked):
    return lax.map(jax.grad(loss), stacked)


@pytest.mark.gpu
@pytest.mark.parametrize("scan", [forward_then_backward, both_in_each_step])
@pytest.mark.parametrize("loss", [attention, cross_entropy, head, mlp])
def test_a_scan_gives_the_gradients_of_a_loop(loss, scan, backend, monkeypatch):
    monkeypatch.setenv("JAXOPS_PRODUCT_KERNELS", "all")
    values = normal(0, (3, 128, 512))
    stacked = jnp.array(values)
    found = jax.jit(lambda x: scan(lambda x: loss(x, backend), x))(stacked)
    alone = jax.jit(jax.grad(lambda x: loss(x, "xla")))
    wanted = np.stack([f64(alone(x)) for x in values])
    assert np.linalg.norm(f64(found) - wanted) < 0.02 * np.linalg.norm(wanted)
    np.testing.assert_array_equal(stacked, values)
