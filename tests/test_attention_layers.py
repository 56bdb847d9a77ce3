"""The attention and dense layers against Flax's own, on the same parameters and keys."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxops.linen
import jaxops.nnx
from tests.helpers import assert_equal, f64, normal
from tests.training_models import assert_close

pytestmark = pytest.mark.usefixtures("cpus", "quick_compiles")

X, OTHER = normal(0, (2, 5, 8)), normal(1, (2, 7, 8))
MASK = np.tri(5, dtype=bool)[None, None]
KEY = np.uint32([0, 1])
BIASED = dict(bias_init=jax.nn.initializers.normal(1))


def doubled_queries(query, key, value, **options):
    return linen.dot_product_attention(2 * query, key, value)


# The constructor's options, the call's inputs and options, and whether the products are merged.
CASES = {
    "plain": ({}, [X], {}, True),
    "masked": (dict(qkv_features=12, out_features=6), [X, X, X], dict(mask=MASK), True),
    "no-bias": (dict(use_bias=False), [X[0]], {}, True),
    "two-batches": (dict(broadcast_dropout=False), [np.stack([X, -X])], {}, True),
    "eval": ({}, [X], dict(deterministic=True), True),
    "cross": ({}, [X, OTHER], {}, False),
    "normalized": (dict(normalize_qk=True), [X], {}, False),
    "own-function": (dict(attention_fn=doubled_queries), [X], {}, False),
}
cases = pytest.mark.parametrize(("options", "inputs", "call", "merged"), CASES.values(), ids=CASES)


def summed(output, bias):
    return output if bias is None else output + bias


def passes(function, state):
    output, pullback = jax.vjp(function, state)
    return output, pullback(normal(2, output.shape))


def check(ours, stock, state, merged):
    """`ours` takes the state and `defer_bias`."""
    expected = jax.jit(functools.partial(passes, stock))(state)
    for function in (lambda state: ours(state, False), lambda state: summed(*ours(state, True))):
        assert_close(jax.jit(functools.partial(passes, function))(state), expected)
    products = [
        str(jax.make_jaxpr(function)(state)).count("dot_general")
        for function in (stock, lambda state: ours(state, False))
    ]
    assert products[0] - products[1] == 2 * merged


@cases
def test_linen_attention(options, inputs, call, merged):
    options = dict(num_heads=2, dropout_rate=0.25, **BIASED, **options)
    call = dict(deterministic=False) | call
    ours = jaxops.linen.MultiHeadDotProductAttention(**options)
    stock = linen.MultiHeadAttention(**dict(attention_fn=jaxops.linen.attention_fn) | options)
    variables, own = (jax.jit(lambda m=m: m.init(KEY, *inputs, **call))() for m in (stock, ours))
    assert_equal(own, variables)

    def apply(layer, variables, **more):
        return layer.apply(variables, *inputs, **call, **more, rngs={"dropout": KEY})

    check(
        lambda variables, defer: apply(ours, variables, defer_bias=defer),
        functools.partial(apply, stock),
        variables,
        merged,
    )


def nnx_pair(**options):
    options = dict(num_heads=2, in_features=8, decode=False, **BIASED) | options
    stock = dict(attention_fn=jaxops.nnx.attention_fn) | options
    return (
        jaxops.nnx.MultiHeadAttention(**options, rngs=nnx.Rngs(0)),
        nnx.MultiHeadAttention(**stock, rngs=nnx.Rngs(0)),
    )


def check_nnx(ours, stock, inputs, call, merged):
    def apply(layer, params, **more):
        graph, _, rest = nnx.split(layer, nnx.Param, ...)
        return nnx.merge(graph, params, rest, copy=True)(*inputs, **call, **more)

    check(
        lambda params, defer: apply(ours, params, defer_bias=defer),
        functools.partial(apply, stock),
        nnx.state(stock, nnx.Param),
        merged,
    )


@cases
def test_nnx_attention(options, inputs, call, merged):
    layers = nnx_pair(dropout_rate=0.25, deterministic=False, **options)
    check_nnx(*layers, inputs, call, merged)


def test_nnx_grouped_heads_and_wrapped_projections_take_the_code_of_flax():
    check_nnx(*nnx_pair(num_kv_heads=1), [X], {}, False)

    class Doubled(nnx.LinearGeneral):
        def __call__(self, x, **options):
            return 2 * super().__call__(x, **options)

    layers = nnx_pair()
    for layer in layers:
        layer.value = Doubled(8, (2, 4), rngs=nnx.Rngs(1))
    check_nnx(*layers, [X], {}, False)


def test_nnx_decodes_what_a_bound_is_causal_computes():
    causal = functools.partial(jaxops.nnx.attention_fn, is_causal=True)
    (layer, _), (_, stock) = nnx_pair(attention_fn=causal), nnx_pair()
    expected = stock(X, mask=MASK)
    assert_close(layer(X), expected)
    layer.init_cache(X.shape)
    step = nnx.jit(lambda layer, x: layer(x, decode=True))
    assert_close(np.concatenate([step(layer, X[:, i : i + 1]) for i in range(5)], 1), expected)


def test_nnx_reports_the_mistakes_that_flax_does():
    layer, _ = nnx_pair(dropout_rate=0.1, keep_rngs=False)
    with pytest.raises(ValueError, match="No `deterministic`"):
        layer(X)
    with pytest.raises(ValueError, match="'rngs' must be provided"):
        layer(X, deterministic=False)
    with pytest.raises(ValueError, match="Incompatible input dimension"):
        layer(X[..., :4], deterministic=True)
    with pytest.raises(ValueError, match="sow_weights"):
        layer(X, deterministic=True, sow_weights=True)


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_bfloat16_inputs_give_the_dtype_of_flax(dtype):
    ours, stock = (layer(X.astype(jnp.bfloat16)) for layer in nnx_pair(dtype=dtype))
    assert ours.dtype == stock.dtype
    np.testing.assert_allclose(f64(ours), f64(stock), atol=0.04)


def test_linen_keeps_automatic_names_and_reads_partitioned_parameters():
    class Model(linen.Module):
        layers: object

        @linen.compact
        def __call__(self, x):
            init = linen.with_partitioning(linen.initializers.normal(0.5), (None, None, None))
            x = self.layers.MultiHeadAttention(2, kernel_init=init)(x)
            x = self.layers.MultiHeadDotProductAttention(2)(x)
            return linen.Dense(3)(self.layers.Dense(4)(x))

    variables = jax.jit(Model(linen).init)(KEY, X)
    assert_close(*(jax.jit(Model(layers).apply)(variables, X) for layers in (jaxops.linen, linen)))


@pytest.mark.parametrize("use_bias", [True, False])
def test_dense_layers(use_bias):
    options = dict(use_bias=use_bias, **BIASED)
    ours, stock = (m.Linear(8, 3, **options, rngs=nnx.Rngs(0)) for m in (jaxops.nnx, nnx))
    check_nnx(ours, stock, [X], {}, False)

    ours, stock = (m.Dense(3, **options) for m in (jaxops.linen, linen))
    variables = stock.init(KEY, X)
    assert_equal(ours.init(KEY, X, defer_bias=True), variables)
    check(
        lambda variables, defer: ours.apply(variables, X, defer_bias=defer),
        lambda variables: stock.apply(variables, X),
        variables,
        False,
    )
