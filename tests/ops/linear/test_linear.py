"""linear, mlp and gated_activation, against float64 NumPy and the unfused expression."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import reference
from tests.helpers import (
    FLOATS,
    assert_close,
    assert_equal,
    assert_rounded,
    custom_calls,
    f64,
    lowered_text,
    normal,
    value_and_gradients,
)
from tests.ops.activations import JAX, NUMPY
from tests.ops.linear.cases import (
    KEY,
    SEED,
    SLOPE,
    activated,
    call,
    exact,
    expected,
    operands,
    passes,
)

BF16, F16 = jnp.bfloat16, jnp.float16
KINDS = ["linear", "plain", "gated"]


@pytest.fixture
def fused(monkeypatch):
    """On Hopper, products of any size take our kernel."""
    monkeypatch.setenv("JAXOPS_PRODUCT_KERNELS", "all")


def errors(found, wanted):
    return jax.tree.map(lambda a, b: np.linalg.norm(f64(a) - b) / np.linalg.norm(b), found, wanted)


def check(backend, kind, sizes, dtype, activation="gelu", rate=0.25, **options):
    dy, arrays = operands(kind, sizes, dtype, **options)
    with jax.default_matmul_precision("highest"):
        found = jax.jit(passes(activation, rate, backend=backend))(dy, arrays)
    assert jax.tree.map(lambda x: x.dtype, found[1]) == jax.tree.map(lambda x: x.dtype, arrays)
    assert found[0].dtype == dtype
    wanted = expected(activation, rate, dy, arrays)
    assert_close(found, wanted, max(2 * float(jnp.finfo(dtype).eps), 4e-6), floor=0.25)


@pytest.mark.parametrize("activation", NUMPY)
def test_gated_activation(backend, activation):
    gate, up, dy = (normal(seed, (3, 20, 136)) for seed in range(3))
    function = functools.partial(
        jaxops.gated_activation, activation=activation, negative_slope=SLOPE, backend=backend
    )
    y, (dgate, dup) = jax.jit(functools.partial(value_and_gradients, function))(dy, gate, up)
    value, slope = activated(activation, f64(gate))
    assert_rounded(y, value * up, magnitude=16)
    assert_rounded(dgate, slope * up * dy, magnitude=64)
    assert_rounded(dup, value * dy, magnitude=16)


@pytest.mark.parametrize(
    ("shape", "dtype"), [*zip([(70, 256), (37, 333), ()], FLOATS, strict=True), ((0, 8), BF16)]
)
def test_gated_activation_drops_what_dropout_drops(backend, shape, dtype):
    gate, up, dy = (normal(seed, shape, dtype) for seed in range(3))
    function = functools.partial(
        jaxops.gated_activation, dropout_rate=0.25, dropout_key=KEY, offset=7, backend=backend
    )
    y, gradients = jax.jit(functools.partial(value_and_gradients, function))(dy, gate, up)
    value, slope = activated("silu", f64(gate))
    wanted = value * f64(up), slope * f64(up) * f64(dy), value * f64(dy)
    for found, values in zip([y, *gradients], wanted, strict=True):
        assert found.dtype == dtype
        assert_rounded(found, reference.dropout(SEED, values, 0.25, 7), magnitude=64)


def test_dropped_infinities_are_zero(backend):
    x = np.tile(np.float32([np.inf, -np.inf, np.nan]), 20)
    function = functools.partial(
        jaxops.gated_activation, dropout_rate=0.5, dropout_key=KEY, backend=backend
    )
    dropped = ~reference.dropout_mask(SEED, x.shape, 0.5)
    for found in jax.tree.leaves(value_and_gradients(function, x, x, x)):
        assert not np.asarray(found)[dropped].any()


@pytest.mark.quick
@pytest.mark.parametrize("kind", KINDS)
def test_products(backend, kind, fused):
    check(backend, kind, ((3, 50), 72, 264, 40), BF16)


@pytest.mark.parametrize(
    ("kind", "sizes", "dtype", "options"),
    [
        ("linear", ((), 5, 7, 0), jnp.float32, dict(activation="identity")),
        ("linear", ((9,), 16, 24, 0), F16, dict(activation="identity", rate=0)),
        ("linear", ((9,), 16, 24, 0), BF16, dict(activation="identity", rate=0, biases=False)),
        ("plain", ((2, 3, 5), 33, 61, 7), jnp.float32, dict(activation="leaky_relu")),
        ("plain", ((40,), 64, 128, 64), BF16, dict(parameters=np.float32, rate=0)),
        ("gated", ((37,), 24, 45, 9), F16, dict(activation="sigmoid")),
        ("gated", ((1,), 8, 8, 8), BF16, dict(rate=0)),
        ("gated", ((40,), 64, 128, 64), BF16, dict(activation="silu", rate=0, biases=False)),
    ],
)
def test_shapes_and_dtypes(backend, kind, sizes, dtype, options, fused):
    check(backend, kind, sizes, dtype, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(len(NUMPY)))
@pytest.mark.parametrize("kind", KINDS[1:])
def test_epilogues_at_random_sizes(kind, seed, fused):
    """Small integers keep the products exact, and the activation's kink where float64 has it."""
    rng = np.random.default_rng([seed, len(kind)])
    rows, widths = int(rng.integers(1, 3000)), (8 * rng.integers(1, [12, 500, 30])).tolist()
    options = dict(activation=list(NUMPY)[seed], rate=rng.choice([0, 0.1]).item(), coarse=True)
    check("cuda", kind, ((rows,), *widths), (BF16, F16)[seed % 2], **options)


@pytest.mark.parametrize("sizes", [((0,), 8, 16, 8), ((3,), 0, 16, 8), ((3,), 8, 0, 8)])
def test_empty_arrays(backend, sizes):
    dy, arrays, wanted = exact("gated", sizes)
    assert_equal(jax.jit(passes("relu", 0.5, backend=backend))(dy, arrays), wanted)


@pytest.mark.parametrize("kind", KINDS)
def test_errors_are_no_larger_than_the_unfused_expressions(kind, fused):
    dy, arrays = operands(kind, ((256,), 128, 512, 128), BF16)
    activation = "silu" if kind == "gated" else "gelu"
    keep = reference.dropout_mask(SEED, (256, 512), 0.1)
    stored = jax.lax.optimization_barrier  # or a CPU would skip the roundings

    def unfused(a):
        h = stored(stored(a["x"] @ a["up"]) + a["up_bias"])
        if kind == "gated":
            h = h * JAX[activation](stored(stored(a["x"] @ a["gate"]) + a["gate_bias"]))
        else:
            h = JAX[activation](h)
        h = stored(jnp.where(keep, h / 0.9, 0))
        return h if kind == "linear" else h @ a["down"]

    y, (gradients,) = jax.jit(functools.partial(value_and_gradients, unfused))(dy, arrays)
    wanted = expected(activation, 0.1, dy, arrays)
    ours = errors(jax.jit(passes(activation, 0.1))(dy, arrays), wanted)
    assert jax.tree.all(jax.tree.map(np.less_equal, ours, errors((y, gradients), wanted)))


@pytest.mark.parametrize("kind", KINDS)
def test_inference_equals_the_forward_pass(backend, kind, fused):
    _, arrays, (y, _) = exact(kind, ((5,), 8, 16, 8), BF16)
    assert_equal(jax.jit(call("relu", 0.5, backend=backend))(arrays), y)


@pytest.mark.parametrize("name", ["x", "down", "gate_bias"])
def test_one_gradient_alone(name):
    dy, arrays, (_, gradients) = exact("gated", ((5,), 8, 16, 8))

    def function(value):
        return call("relu", 0.5)(arrays | {name: value})

    assert_equal(value_and_gradients(function, dy, arrays[name])[1][0], gradients[name])


@pytest.mark.parametrize("mapped", ["x", "up", "key"])
def test_vmap(backend, mapped, fused):
    dy, arrays, _ = exact("gated", ((5,), 8, 16, 8), BF16)
    items = [arrays | {mapped: np.roll(arrays[mapped], i)} for i in range(3) if mapped != "key"]
    seeds = range(3) if mapped == "key" else [SEED] * 3
    loop = [
        expected("relu", 0.5, dy, item, seed)
        for item, seed in zip(items or [arrays] * 3, seeds, strict=True)
    ]
    values = np.stack([item[mapped] for item in items] or np.uint32([[0, s] for s in seeds]))

    def one(value):
        key, item = (value, arrays) if mapped == "key" else (KEY, arrays | {mapped: value})
        return passes("relu", 0.5, key, backend=backend)(dy, item)

    wanted = jax.tree.map(lambda *rows: np.stack(rows).astype(BF16), *loop)
    assert_equal(jax.jit(jax.vmap(one))(values), wanted)


def test_vmap_does_not_copy_shared_weights():
    _, arrays = operands("gated", ((3, 5), 24, 40, 56), BF16)

    def gradient(x):
        return jax.grad(lambda x: call("silu", 0.5)(arrays | dict(x=x)).sum())(x)

    text = lowered_text(jax.vmap(gradient), "cuda", arrays["x"])
    assert "jaxops_gated_activation_backward" in text
    assert "3x24x40" not in text
    assert "3x40x56" not in text


def test_the_matmul_precision_reaches_every_product():
    dy, arrays = operands("gated", ((5,), 8, 16, 8), jnp.float32)

    def function(dy, arrays):
        with jax.default_matmul_precision("highest"):
            return passes("silu", 0)(dy, arrays)

    lines = lowered_text(function, "cuda", dy, arrays).splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert len(products) == 9
    assert all("HIGHEST" in line for line in products)


FUSED = ["hidden_layer", "hidden_layer_backward"]
PLAIN = ["product", "outer_product"]
SEPARATE = ["bias_activation", "bias_activation_backward"]


@pytest.mark.parametrize(
    ("kind", "sizes", "dtype", "handlers"),
    [
        ("plain", ((16384,), 768, 3072, 768), BF16, FUSED),
        ("gated", ((16384,), 1024, 3072, 1024), F16, [*FUSED, PLAIN[0]]),
        ("linear", ((16384,), 768, 3072, 0), BF16, [FUSED[0], SEPARATE[1]]),
        ("plain", ((64,), 768, 3072, 768), BF16, SEPARATE),
        ("linear", ((16384,), 16384, 1024, 0), BF16, SEPARATE + PLAIN),
        ("plain", ((16384,), 768, 3073, 768), BF16, SEPARATE),
        ("plain", ((16384,), 768, 3072, 768), jnp.float32, SEPARATE),
    ],
)
def test_large_products_have_an_epilogue(kind, sizes, dtype, handlers, monkeypatch):
    monkeypatch.setattr("jaxops._core.extension.capability", lambda: (9, 0))
    dy, arrays = operands(kind, sizes, dtype, make=lambda _, *rest: jax.ShapeDtypeStruct(*rest))
    calls = custom_calls(passes("gelu", 0.1), "cuda", dy, arrays)
    assert set(calls) == {f"jaxops_{name}" for name in handlers}


def test_fused_forces_the_epilogues_alone(monkeypatch):
    monkeypatch.setattr("jaxops._core.extension.capability", lambda: (9, 0))
    dy, arrays = operands("gated", ((5,), 8, 24, 8), BF16)
    for kernels, handlers in ("fused", FUSED), ("all", FUSED + PLAIN):
        with jaxops.config(product_kernels=kernels):
            calls = custom_calls(passes("silu", 0.1), "cuda", dy, arrays)
        assert set(calls) == {f"jaxops_{name}" for name in handlers}


def test_explain_says_why_a_product_is_separate(monkeypatch):
    monkeypatch.setattr("jaxops._core.extension.capability", lambda: (9, 0))
    x, kernel = (jax.ShapeDtypeStruct(shape, BF16) for shape in [(16384, 768), (768, 3073)])
    (layer,) = jaxops.explain(lambda x, w: jaxops.linear(x, w, None, "gelu"), x, kernel)
    assert (layer.backend, layer.route) == ("cuda", "XLA's product and a pass")
    assert "multiples of 8, got 768 and 3073" in layer.reason


@pytest.mark.parametrize(("kind", "count"), [("linear", 1), ("plain", 2), ("gated", 2)])
def test_what_is_saved(kind, count):
    _, arrays = operands(kind, ((5,), 8, 24, 8), BF16)
    _, pullback = jax.vjp(call("gelu", 0.5), arrays)
    assert sum(saved.shape == (5, 24) for saved in jax.tree.leaves(pullback)) == count


def test_a_checkpoint_policy_can_save_the_products(monkeypatch, fused):
    monkeypatch.setattr("jaxops._core.extension.capability", lambda: (9, 0))
    dy, arrays = operands("gated", ((5,), 8, 24, 8), BF16)
    policy = jax.checkpoint_policies.save_only_these_names("jaxops_linear")
    function = functools.partial(
        value_and_gradients, jax.checkpoint(call("silu", 0), policy=policy)
    )
    calls = custom_calls(function, "cuda", dy, arrays)
    assert calls.count("jaxops_hidden_layer") == calls.count("jaxops_hidden_layer_backward") > 0


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_pallas_lowers(platform):
    dy, arrays = operands("gated", ((256,), 128, 256, 128), BF16)
    assert len(custom_calls(passes("sigmoid", 0.1, backend="pallas"), platform, dy, arrays)) == 2


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, r"up must be a matrix with 4 rows.*\(6, 4\)", dict(up=np.ones((6, 4)))),
        (ValueError, "down must be a matrix with 6 rows", dict(down=np.ones(6))),
        (ValueError, r"gate must have shape \(4, 6\)", dict(gate=np.ones((4, 5)))),
        (ValueError, r"up_bias must have shape \(6,\)", dict(up_bias=np.ones((1, 6)))),
        (ValueError, "gate_bias needs a gate", dict(gate_bias=np.ones(6))),
        (ValueError, "got a scalar", dict(x=1.0)),
        (TypeError, "x must be float32", dict(x=np.ones((2, 4), np.int32))),
        (ValueError, "got 'swish'", dict(activation="swish")),
        (ValueError, r"dropout_rate must lie in \[0, 1\]", dict(dropout_rate=2)),
        (TypeError, "dropout_key must be a JAX random key, got None", dict(dropout_rate=0.1)),
    ],
)
def test_bad_input(error, message, changes):
    valid = dict(x=np.ones((2, 4)), up=np.ones((4, 6)), down=np.ones((6, 3)))
    with pytest.raises(error, match=message):
        jaxops.mlp(**valid | changes)


def test_bad_shapes_and_settings(monkeypatch):
    with pytest.raises(ValueError, match=r"one shape, got \(2,\) and \(3,\)"):
        jaxops.gated_activation(np.ones(2), np.ones(3))
    with pytest.raises(ValueError, match="kernel must be a matrix with 2 rows"):
        jaxops.linear(np.ones(2), np.ones((3, 2)))
    monkeypatch.setenv("JAXOPS_PRODUCT_KERNELS", "fast")
    with pytest.raises(ValueError, match="'all' or 'separate', got 'fast'"):
        jaxops.linear(np.ones(2), np.ones((2, 2)))
