"""`attention_fn` inside Flax's own attention layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxops.linen
import jaxops.nnx
from tests import attention_reference as reference
from tests.attention_cases import KEY, SEED
from tests.helpers import normal

pytestmark = pytest.mark.usefixtures("cpus")

X = normal(0, (2, 3, 9, 16))
MASK = np.tril(np.ones((2, 1, 1, 9, 9), np.float32))
MASK[1, ..., 1] = 0


def test_nnx_matches_flax_in_eval_and_drops_in_training():
    ours, stock = (
        nnx.MultiHeadAttention(
            2, 16, dropout_rate=0.5, decode=False, attention_fn=function, rngs=nnx.Rngs(0)
        )
        for function in (jaxops.nnx.attention_fn, nnx.dot_product_attention)
    )
    call = nnx.jit(lambda layer: layer(X, mask=MASK))
    for layer in (ours, stock):
        layer.eval()
    evaluated = call(ours)
    np.testing.assert_allclose(evaluated, call(stock), atol=1e-5)
    ours.train()
    first, second = call(ours), call(ours)
    assert np.abs(first - evaluated).max() > 0.1 and np.abs(first - second).max() > 0.1


@pytest.mark.parametrize("broadcast", [True, False])
def test_linen_passes_on_the_mask_and_the_dropout(broadcast):
    def dense(query, key, value):
        keep = reference.dropout_mask(SEED, (1, 1, 9, 9) if broadcast else (6, 2, 9, 9), 0.25)
        weights = linen.dot_product_attention_weights(query, key, mask=MASK)
        weights *= np.broadcast_to(keep, (6, 2, 9, 9)).reshape(weights.shape) / 0.75
        return jnp.einsum("...hqk,...khd->...qhd", weights, value)

    def output(function):
        layer = linen.MultiHeadDotProductAttention(
            2, dropout_rate=0.25, broadcast_dropout=broadcast, attention_fn=function
        )
        options = dict(mask=MASK, deterministic=False, dropout_rng=KEY)
        return jax.jit(lambda: layer.init_with_output(KEY, X, **options)[0])()

    np.testing.assert_allclose(output(jaxops.linen.attention_fn), output(dense), atol=1e-5)


def test_options_bias_and_dtype():
    x, bias = X.reshape(2, 3, 9, 2, 8), normal(1, (1, 1, 2, 9, 9))
    causal = functools.partial(jaxops.linen.attention_fn, is_causal=True, dtype=jnp.bfloat16)
    out = causal(x, x, x, bias, local_window_size=3)
    window = np.tri(9) - np.tri(9, k=-4)
    assert out.dtype == jnp.bfloat16
    expected = jax.jit(linen.dot_product_attention)(x, x, x, bias, window)
    np.testing.assert_allclose(out.astype(np.float32), expected, atol=0.04)


def test_what_a_fused_kernel_cannot_do_is_refused():
    layer = functools.partial(
        linen.MultiHeadDotProductAttention, 2, attention_fn=jaxops.linen.attention_fn
    )
    with pytest.raises(ValueError, match="sow_weights"):
        jax.eval_shape(lambda: layer().init(KEY, X, sow_weights=True))
    with pytest.raises(ValueError, match="custom einsum"):
        jax.eval_shape(lambda: layer(qk_attn_weights_einsum_cls=lambda: jnp.einsum).init(KEY, X))
    x = X.reshape(2, 3, 9, 2, 8)
    with pytest.raises(ValueError, match="same batch dimensions"):
        jaxops.nnx.attention_fn(x, x.swapaxes(0, 1), x.swapaxes(0, 1))
