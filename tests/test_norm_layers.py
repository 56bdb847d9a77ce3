import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxops.linen
import jaxops.nnx
from tests import reference
from tests.helpers import assert_equal, normal

X, RESIDUAL, BIAS = normal(0, (4, 16)), normal(1, (4, 16)), normal(2, 16)
RANDOM = dict(scale_init=nnx.initializers.normal(1))
close = functools.partial(np.testing.assert_allclose, atol=1e-5)
norms = pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LayerNorm", dict(RANDOM, bias_init=nnx.initializers.normal(1))),
        ("LayerNorm", dict(use_bias=False, use_scale=False, epsilon=0.5)),
        ("RMSNorm", RANDOM),
    ],
)


@norms
def test_nnx_has_the_state_and_the_output_of_flax(name, options):
    theirs = getattr(nnx, name)(16, **options, rngs=nnx.Rngs(0))
    ours = getattr(jaxops.nnx, f"DropoutAdd{name}")(16, **options, rngs=nnx.Rngs(0))
    assert_equal(nnx.state(ours), nnx.state(theirs))
    normed, total = ours(X, RESIDUAL, input_bias=BIAS)
    close(total, X + BIAS + RESIDUAL)
    close(normed, theirs(total))


@norms
def test_linen_has_the_parameters_and_the_output_of_flax(name, options):
    theirs = getattr(linen, name)(**options)
    ours = getattr(jaxops.linen, f"DropoutAdd{name}")(**options)
    variables = theirs.init(jax.random.key(0), X)
    assert_equal(ours.init(jax.random.key(0), X), variables)
    normed, total = ours.apply(variables, X, RESIDUAL, input_bias=BIAS)
    close(total, X + BIAS + RESIDUAL)
    close(normed, theirs.apply(variables, total))


def test_nnx_draws_new_masks_and_follows_eval():
    layer = jaxops.nnx.DropoutAddLayerNorm(16, 0.5, rngs=nnx.Rngs(0))
    step = nnx.jit(lambda layer: layer(X)[1])
    assert not np.array_equal(step(layer), step(layer))
    assert_equal(layer(X, rngs=jax.random.key(7))[1], reference.dropout(7, X, 0.5))
    assert_equal(step(nnx.view(layer, deterministic=True)), X)
    layer.eval()
    assert_equal(step(layer), X)
    gradients = nnx.grad(lambda layer: layer(X)[0].sum())(layer)
    assert_equal(gradients["bias"][...], np.full(16, 4))


def test_linen_takes_its_key_from_the_collection():
    layer = jaxops.linen.DropoutAddRMSNorm(0.5)
    variables = layer.init(jax.random.key(0), X, deterministic=True)
    call = functools.partial(layer.apply, variables, X)
    first, second = (call(None, False, rngs={"dropout": jax.random.key(n)})[1] for n in (0, 1))
    assert not np.array_equal(first, second)
    assert_equal(call(None, False, rng=jax.random.key(7))[1], reference.dropout(7, X, 0.5))
    assert_equal(call(deterministic=True)[1], X)


@pytest.mark.parametrize("dtype", [None, jnp.float32, jnp.bfloat16])
def test_dtype_is_that_of_the_normed_output(dtype):
    x = X.astype(jnp.bfloat16)
    for normed, total in (
        jaxops.nnx.DropoutAddLayerNorm(16, dtype=dtype, rngs=nnx.Rngs(0))(x, RESIDUAL),
        jaxops.linen.DropoutAddLayerNorm(dtype=dtype, use_scale=False, use_bias=False).apply(
            {}, x, RESIDUAL
        ),
    ):
        assert (normed.dtype, total.dtype) == (dtype or x.dtype, jnp.float32)


@pytest.mark.parametrize("name", ["DropoutAddLayerNorm", "DropoutAddRMSNorm"])
def test_nnx_broadcasts_the_mask_as_dropout_does(name):
    layer = getattr(jaxops.nnx, name)(16, 0.5, rngs=nnx.Rngs(0))
    layer.broadcast_dims = (0,)
    normed, total = layer(X, RESIDUAL, input_bias=BIAS, rngs=jax.random.key(7))
    close(total, 2 * (X + BIAS) * reference.dropout_mask(7, (1, 16), 0.5) + RESIDUAL)
    close(normed, getattr(nnx, name.removeprefix("DropoutAdd"))(16, rngs=nnx.Rngs(0))(total))
