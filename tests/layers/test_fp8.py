"""Layers with `quantize="fp8"` equal Flax's own with `dot_general=jaxops.fp8_dot_general`.

A fused activation saves its inputs in fp8, so there the gradients are those of the op.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxops.linen
import jaxops.nnx
from jaxops import fp8_dot_general
from tests.helpers import assert_close, assert_equal, normal
from tests.ops.fp8 import reference

WIDTH, HIDDEN = 16, 32
X = normal(0, (2, 8, WIDTH))
FP8, FLAX = dict(quantize="fp8"), dict(dot_general=fp8_dot_general)
PROJECTIONS = dict(qkv_dot_general=fp8_dot_general, out_dot_general=fp8_dot_general)
# A different order of sums may tip a few codes. Without fp8, results differ by 4% and more.
TIPPED = 0.01

pytestmark = pytest.mark.filterwarnings("ignore:jaxops runs attention without a kernel")


def passes(function, parameters):
    def both(parameters, x):
        y, pullback = jax.vjp(function, parameters, x)
        return y, pullback(normal(1, y.shape))

    with jax.default_matmul_precision("highest"):
        return jax.jit(both)(parameters, X)


def nnx_passes(layer, call=lambda layer, x: layer(x)):
    graph, parameters, rest = nnx.split(layer, nnx.Param, ...)
    y, (gradients, dx) = passes(lambda p, x: call(nnx.merge(graph, p, rest), x), parameters)
    return y, dx, nnx.to_pure_dict(gradients)


def gated(layers, x):
    return layers.down(jax.nn.silu(layers.gate(x)) * layers.up(x))


def activated(x, kernel, bias):
    return jaxops.linear(x, kernel, bias, "silu", **FP8)


def fused(x, up, down, gate=None):
    """Each layer is its parameters by name."""
    parts = dict(up=up["kernel"], down=down["kernel"], up_bias=up.get("bias"))
    parts |= dict(gate=gate["kernel"], gate_bias=gate.get("bias")) if gate else {}
    return jaxops.mlp(x, **parts, activation="silu", **FP8) + down.get("bias", 0)


def flax_parts(layer, **own):
    """Flax's linear layers, with this MLP's parameters."""
    parts = nnx.Dict()
    for name in layer.layer_names:
        part = getattr(layer, name)
        options = own.get(name, FLAX) | dict(use_bias=part.use_bias, rngs=nnx.Rngs(0))
        parts[name] = nnx.Linear(part.in_features, part.out_features, **options)
    nnx.update(parts, nnx.state(layer))
    return parts


def test_nnx_linear_layers():
    def made(kind, **options):
        return kind(WIDTH, HIDDEN, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0), **options)

    theirs = made(nnx.Linear, **FLAX)
    assert_close(theirs(X), reference.product(X, theirs.kernel[...]) + 1, reference.SUM)
    assert_close(nnx_passes(made(jaxops.nnx.Linear, **FP8)), nnx_passes(theirs), TIPPED)
    ours = made(jaxops.nnx.LinearActivation, activation="silu", **FP8)
    assert_close(ours(X), jax.nn.silu(theirs(X)), TIPPED)
    wanted = nnx_passes(theirs, lambda layer, x: activated(x, layer.kernel[...], layer.bias[...]))
    assert_close(nnx_passes(ours), wanted, TIPPED)


@pytest.mark.parametrize("down", [FP8, dict(quantize=None)])
def test_nnx_mlp(down):
    ours = jaxops.nnx.GatedMLP(WIDTH, HIDDEN, down_options=down, rngs=nnx.Rngs(0), **FP8)
    theirs = flax_parts(ours, down=FLAX if down["quantize"] else {})
    assert_close(ours(X), gated(theirs, X), TIPPED)

    def by_the_op(layers, x):
        return fused(x, **nnx.to_pure_dict(nnx.state(layers)))

    wanted = nnx_passes(theirs, by_the_op if down["quantize"] else gated)
    assert_close(nnx_passes(ours), wanted, TIPPED)


@pytest.mark.parametrize("framework", ["nnx", "linen"])
def test_moe(framework):
    """With one expert, it is an MLP. The shared one has fp8 too."""
    if framework == "nnx":
        layer = jaxops.nnx.MoE(WIDTH, HIDDEN, 1, 1, shared_features=16, rngs=nnx.Rngs(0), **FP8)
        y, parameters = layer(X), nnx.to_pure_dict(nnx.state(layer))
    else:
        layer = jaxops.linen.MoE(HIDDEN, 1, 1, shared_features=16, **FP8)
        y, variables = jax.jit(layer.init_with_output)(jax.random.key(0), X)
        parameters = variables["params"]
    expert = {name: dict(kernel=parameters[name]["kernel"][0]) for name in ("up", "gate", "down")}
    assert_close(y, fused(X, **expert) + fused(X, **parameters["shared"]), TIPPED)


@pytest.mark.parametrize("key_heads", [2, 1])
def test_nnx_attention(key_heads):
    def made(kind, **options):
        sizes = dict(num_kv_heads=key_heads, use_bias=False, decode=False)
        return kind(2, WIDTH, **sizes, rngs=nnx.Rngs(0), **options)

    ours = made(jaxops.nnx.MultiHeadAttention, **FP8)
    assert_close(nnx_passes(ours), nnx_passes(made(nnx.MultiHeadAttention, **PROJECTIONS)), TIPPED)


class FlaxMLP(linen.Module):
    down: bool = True

    @linen.compact
    def __call__(self, x):
        hidden = jax.nn.silu(linen.Dense(HIDDEN, name="up", **FLAX)(x))
        return linen.Dense(WIDTH, name="down", **(FLAX if self.down else {}))(hidden)


class FlaxActivation(linen.Dense):
    def __call__(self, x):
        return jax.nn.silu(super().__call__(x))


LINEN = {
    "dense": (jaxops.linen.Dense(HIDDEN, **FP8), linen.Dense(HIDDEN, **FLAX)),
    "activation": (
        jaxops.linen.DenseActivation(HIDDEN, activation="silu", **FP8),
        FlaxActivation(HIDDEN, **FLAX),
    ),
    "mlp": (jaxops.linen.MLP(HIDDEN, activation="silu", **FP8), FlaxMLP()),
    "half of an mlp": (
        jaxops.linen.MLP(HIDDEN, activation="silu", down_options=dict(quantize=None), **FP8),
        FlaxMLP(down=False),
    ),
    "attention": (
        jaxops.linen.MultiHeadDotProductAttention(2, use_bias=False, **FP8),
        linen.MultiHeadDotProductAttention(2, use_bias=False, **PROJECTIONS),
    ),
}


@pytest.mark.parametrize("name", LINEN)
def test_linen(name):
    ours, theirs = LINEN[name]
    variables = jax.jit(theirs.init)(jax.random.key(0), X)
    without = jax.eval_shape(ours.clone(quantize=None).init, jax.random.key(0), X)
    assert jax.eval_shape(ours.init, jax.random.key(0), X) == without
    found, wanted = passes(ours.apply, variables), passes(theirs.apply, variables)
    if op := dict(activation=activated, mlp=fused).get(name):
        wanted = wanted[0], passes(lambda own, x: op(x, **own["params"]), variables)[1]
    assert_close(found, wanted, TIPPED)


def test_a_product_of_the_users_own_is_not_replaced():
    def own(*arguments, **options):
        return jax.lax.dot_general(*arguments, **options)

    with pytest.raises(ValueError, match="Pass only one of the two"):
        jaxops.nnx.Linear(WIDTH, HIDDEN, dot_general=own, rngs=nnx.Rngs(0), **FP8)
    with pytest.raises(ValueError, match="Pass only one of the two"):
        jaxops.linen.MLP(HIDDEN, dot_general=own, **FP8).init(jax.random.key(0), X)
    with pytest.raises(ValueError, match="must be 'fp8' or None, got True"):
        jaxops.nnx.MultiHeadAttention(2, WIDTH, quantize=True, rngs=nnx.Rngs(0))


class Subclass(nnx.Linear):
    pass


def test_convert_chooses_the_large_layers():
    def make():
        options = dict(dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        return nnx.Dict(
            large=nnx.Linear(1024, 4096, **options),
            small=nnx.Linear(1024, 3072, **options),
            head=nnx.Linear(1024, 4096, **options),
            exact=nnx.Linear(1600, 1600, precision="highest", **options),
            subclass=Subclass(1600, 1600, **options),
            attention=nnx.MultiHeadAttention(8, 1600, decode=False, **options),
        )

    model = nnx.eval_shape(make)
    before = nnx.state(model)
    table = jaxops.nnx.convert(model, exclude=nnx.PathContains("head"), **FP8)
    projections = {("attention", name) for name in ("query", "key", "value", "out")}
    changed = {
        path
        for path, layer in nnx.iter_modules(model)
        if getattr(layer, "dot_general", None) is fp8_dot_general
    }
    assert changed == {("large",), *projections}
    assert {layer.path for layer in table if layer.converted} == {("attention",), *changed}
    left = {layer.path[0] for layer in table if not layer.converted}
    assert left == {"small", "head", "exact", "subclass"}
    assert jax.tree.structure(nnx.state(model)) == jax.tree.structure(before)
    again = jaxops.nnx.convert(model, exclude=nnx.PathContains("head"), **FP8)
    assert not any(layer.converted for layer in again)


def test_a_converted_layer_computes_in_fp8():
    layer, x = nnx.Linear(1600, 1600, rngs=nnx.Rngs(0)), normal(0, (16, 1600))
    kernel = np.asarray(layer.kernel[...])
    jaxops.nnx.convert(layer, **FP8)
    assert_equal(layer.kernel[...], kernel)
    assert_close(layer(x), reference.product(x, kernel), reference.SUM)
