"""JAX's transformations of a kernel. All ops get them from the same core."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests import every_op, reference
from tests.helpers import assert_equal, custom_calls, small_integers

SHAPE = 6, 13
X, BIAS, RESIDUAL = small_integers(0, SHAPE), small_integers(1, SHAPE[-1]), small_integers(2, SHAPE)
KEY = jax.random.PRNGKey(3)
KEYS = np.array([[0, seed] for seed in range(8)], np.uint32)


def stock(x, bias, residual, seed=3, offset=0):
    return jnp.where(reference.dropout_mask(seed, SHAPE, 0.5, offset), 2 * (x + bias), 0) + residual


@pytest.fixture
def op(backend):
    def op(x, bias, residual, key=KEY, offset=0):
        return jaxops.bias_dropout_add(key, x, bias, residual, 0.5, offset=offset, backend=backend)

    return op


def gradients(function):
    return jax.grad(lambda *args: (function(*args) ** 2).sum(), (0, 1, 2))


def same(transform, op):
    assert_equal(*(jax.jit(transform(f))(X, BIAS, RESIDUAL) for f in (op, stock)))


@pytest.mark.quick
def test_eager(op):
    expected = gradients(stock)(X, BIAS, RESIDUAL)
    assert_equal(gradients(op)(X, BIAS, RESIDUAL), expected)
    with jax.disable_jit():
        assert_equal(op(X, BIAS, RESIDUAL), stock(X, BIAS, RESIDUAL))


@pytest.mark.quick
def test_grad_of_grad(op):
    same(lambda f: gradients(lambda *args: sum(g.sum() for g in gradients(f)(*args))), op)


def test_gradients_of_different_operands_in_turn(op):
    for argnums in (0, 1, 2), (1,), (0, 1, 2), (0,), (1,):
        loss = lambda f: jax.grad(lambda *args: f(*args).sum(), argnums)  # noqa: B023, E731
        same(loss, op)


def test_hessian(op):
    same(lambda f: jax.hessian(lambda *args: (f(*args) ** 2).sum(), 1), op)


@pytest.mark.quick
def test_forward_mode(op):
    same(lambda f: lambda *args: jax.jvp(f, args, args[::-1]), op)
    same(lambda f: jax.jacfwd(f, 1), op)
    assert_equal(*(jax.jvp(f, (X, BIAS, X), (X, -BIAS, RESIDUAL)) for f in (op, stock)))


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_derivatives_of_forward_mode(op, outer):
    same(lambda f: outer(jax.jacfwd(lambda *args: (f(*args) ** 2).sum(), 1), 1), op)


def test_forward_mode_of_vmap_scan_and_checkpoint(op):
    def transform(f):
        def layers(x, bias, residual):
            step = jax.checkpoint(
                lambda x, _: (jax.vmap(f, (0, None, None))(x, bias, residual), None)
            )
            return lax.scan(step, jnp.stack([x, -x]), length=2)[0]

        return lambda *args: jax.jvp(layers, args, args)

    same(transform, op)


@pytest.mark.parametrize("name", every_op.DIFFERENTIABLE)
def test_every_op_has_the_tangents_of_its_definition(name):
    def pushed(backend):
        function = functools.partial(every_op.DIFFERENTIABLE[name], backend=backend)
        return jax.jvp(function, (every_op.X,), (every_op.X[::-1],))

    with jax.default_matmul_precision("highest"):
        both = jax.jit(lambda: (pushed(None), pushed("xla")))()
    for actual, expected in zip(*both, strict=True):
        np.testing.assert_allclose(actual, expected, atol=4e-6 * np.abs(expected).max())


def test_forward_mode_keeps_the_forward_kernel_and_reverse_mode_both():
    def op(x):
        return jaxops.bias_activation_dropout(KEY, x, BIAS, 0.5)

    assert custom_calls(lambda x: jax.jvp(op, (x,), (x,)), "cuda", X) == ["jaxops_bias_activation"]
    both = custom_calls(jax.value_and_grad(lambda x: jax.vmap(op)(x).sum()), "cuda", X)
    assert both == ["jaxops_bias_activation", "jaxops_bias_activation_backward"]


@pytest.mark.quick
def test_vmap_over_keys_is_a_loop(op):
    xs = small_integers(4, (8, *SHAPE))
    both = jax.vmap(lambda x, k: (op(x, BIAS, RESIDUAL, k), gradients(op)(x, BIAS, RESIDUAL, k)))
    loop = [
        (stock(x, BIAS, RESIDUAL, seed), gradients(stock)(x, BIAS, RESIDUAL, seed))
        for seed, x in enumerate(xs)
    ]
    assert_equal(jax.jit(both)(xs, KEYS), jax.tree.map(lambda *rows: np.stack(rows), *loop))


def test_vmap_with_a_shared_key_shares_the_mask(op):
    def nested(f):
        inner = jax.vmap(f, (1, None, None))
        outer = jax.vmap(inner, (None, 0, None))
        return gradients(lambda x, b, r: outer(jnp.stack([x, -x, r], 1), jnp.stack([b, 2 * b]), r))

    same(nested, op)


def test_vmap_over_offsets_and_rates(backend):
    def mask(offset, rate):
        return jaxops.dropout_mask(KEY, 21, rate, offset=offset, backend=backend)

    rates = np.float32([0.1, 0.5, 0.9])
    expected = np.stack([reference.dropout_mask(3, (21,), r, i) for i, r in enumerate(rates)])
    assert_equal(jax.vmap(mask)(np.arange(3), rates), expected)


def test_vmap_is_one_launch():
    mapped = jax.vmap(lambda key: jaxops.dropout(key, X, 0.5))
    assert custom_calls(mapped, "cuda", KEYS) == ["jaxops_dropout"]
    assert custom_calls(mapped, "tpu", KEYS) == ["tpu_custom_call"]


def test_scan_of_checkpoint(op):
    def scanned(x, bias, residual):
        step = jax.checkpoint(lambda x, n: (op(x, bias, residual, offset=n), None))
        return lax.scan(step, x, np.arange(3))[0]

    def loop(x, bias, residual):
        return functools.reduce(lambda x, n: stock(x, bias, residual, offset=n), range(3), x)

    assert_equal(*(jax.jit(gradients(f))(X, BIAS, RESIDUAL) for f in (scanned, loop)))


@pytest.mark.parametrize("backend", [None, "pallas"])
def test_no_mask_is_saved(op):
    _, pullback = jax.vjp(op, X, BIAS, RESIDUAL)
    assert max(saved.size for saved in jax.tree.leaves(pullback)) <= 2


def test_rate_gets_no_gradient(backend):
    assert jax.grad(lambda rate: jaxops.dropout(KEY, X, rate, backend=backend).sum())(0.3) == 0


def test_strict_promotion(op):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        actual = gradients(op)(X.astype(jnp.bfloat16), BIAS, RESIDUAL)
    assert_equal(actual, gradients(stock)(X, BIAS, RESIDUAL))
