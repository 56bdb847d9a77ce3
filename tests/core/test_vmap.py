"""Under vmap with shared parameters, an op does what it does on a batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import f64, lowered_text, normal

KEYS = np.uint32([[0, 5], [0, 6], [0, 7]])


def norm(key, x, p, **options):
    vectors = p["vector"], 2 * x, p["vector"] + 1, p["vector"]
    return jnp.multiply(*jaxops.dropout_add_layer_norm(key, x, *vectors, rate(key), **options))


def linear(key, x, p, **options):
    return jaxops.linear(x, p["up"], p["up"][0], "gelu", **dropout(key), **options)


def mlp(key, x, p, **options):
    return jaxops.mlp(x, p["up"], p["down"], gate=p["gate"], **dropout(key), **options)


def lora(key, x, p, **options):
    return jaxops.lora(x, p["up"], p["down"], base=lambda x: x, **dropout(key), **options)


def rate(key):
    return 0 if key is None else 0.3


def dropout(key):
    return dict(dropout_rate=rate(key), dropout_key=key)


def parameters(width, hidden):
    shapes = dict(vector=width, up=(width, hidden), gate=(width, hidden), down=(hidden, width))
    return {name: normal(i, shape) / 4 for i, (name, shape) in enumerate(shapes.items())}


def both_passes(function):
    def run(x, p):
        y, pullback = jax.vjp(function, x, p)
        return y, pullback(y)

    return run


OPS = pytest.mark.parametrize("op", [norm, linear, mlp, lora])


@OPS
@pytest.mark.parametrize("own_keys", [False, True])
def test_two_vmaps_equal_a_loop(backend, op, own_keys):
    """The inner one shares its key, so each of its items has the same mask."""
    x, p = normal(9, (3, 2, 24)), parameters(24, 16)
    keys = KEYS if own_keys else KEYS[[0, 0, 0]]

    def mapped(x, p):
        inner = jax.vmap(lambda key, x: op(key, x, p, backend=backend), (None, 0))
        return jax.vmap(inner)(keys, x) if own_keys else jax.vmap(inner, (None, 0))(keys[0], x)

    one = jax.jit(lambda key, x, p: both_passes(lambda x, p: op(key, x, p, backend="xla"))(x, p))
    with jax.default_matmul_precision("highest"):
        actual = jax.jit(both_passes(mapped))(x, p)
        items = [one(keys[i], x[i, j], p) for i in range(3) for j in range(2)]
    y, (dx, dp) = jax.tree.map(lambda *parts: f64(parts), *items)
    expected = y.reshape(3, 2, -1), (dx.reshape(x.shape), {n: d.sum(0) for n, d in dp.items()})
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), actual, expected)


@pytest.mark.quick
@OPS
@pytest.mark.parametrize("key", [None, KEYS[0]], ids=["plain", "dropout"])
def test_a_gpu_gets_the_kernels_and_arrays_of_a_batch(op, key):
    x, p = jax.ShapeDtypeStruct((16, 1024, 1024), jnp.bfloat16), parameters(1024, 64)

    def batch(x, p):
        return op(key, x, p)

    def types(function):
        text = lowered_text(both_passes(function), "cuda", x, p)
        lines = [line for line in text.splitlines() if "@jaxops_" in line or "dot_general" in line]
        return sorted(line.rsplit(" : ", 1)[1] for line in lines)

    by_token = jax.vmap(jax.vmap(batch, (0, None)), (0, None))
    with jaxops.config(product_kernels="all"):
        assert types(by_token) == types(batch) != []


@pytest.mark.parametrize("op", [linear, mlp])
def test_items_with_their_own_keys_share_the_weights_gradients(op):
    x, p = jax.ShapeDtypeStruct((3, 5, 24), jnp.bfloat16), parameters(24, 16)
    mapped = both_passes(lambda x, p: jax.vmap(op, (0, 0, None))(KEYS, x, p))
    text = lowered_text(mapped, "cuda", x, p)
    assert "dot_general" in text
    assert not any(shape in text for shape in ("3x24x16x", "3x16x24x"))


def test_examples_keep_their_own_scales(backend):
    x, scale = normal(0, (3, 2, 5, 24)), normal(1, (2, 1, 24))

    def run(norm):
        return jax.jit(both_passes(jax.vmap(norm, (0, None))))(x, scale)

    actual = run(lambda x, scale: jaxops.rms_norm(x, scale, backend=backend))
    expected = run(lambda x, scale: x * scale / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), actual, expected)
