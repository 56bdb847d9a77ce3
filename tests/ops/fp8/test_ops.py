"""`quantize="fp8"` in linear, mlp, moe and the head, against the recipe's products put together."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import (
    assert_close,
    f64,
    lowered_text,
    normal,
    small_integers,
    value_and_gradients,
)
from tests.ops.fp8 import reference
from tests.ops.fp8.reference import SUM, whole

KEY = np.uint32([1, 2])
LEADING, WIDTH, HIDDEN = (2, 10), 32, 48
# With integers, sums are exact, so no order of summing can tip the next rounding to a code.
X, DY = whole(0, (*LEADING, WIDTH)), small_integers(1, (*LEADING, WIDTH))
UP, GATE = (whole(seed, (WIDTH, HIDDEN)) for seed in (2, 3))
DOWN = small_integers(4, (HIDDEN, WIDTH))
BIAS = small_integers(5, HIDDEN) + np.float32(0.5)
OPTIONS = dict(activation="relu", dropout_rate=0.5, dropout_key=KEY, quantize="fp8")


def both_passes(function, *arrays):
    return jax.jit(functools.partial(value_and_gradients, function))(*arrays)


def tolerance(dtype):
    return SUM + 2 * float(jnp.finfo(dtype).eps)


def layer(dtype, sizes, *, gated, biased, experts=()):
    """Matrices and biases by name, for which the first products of both passes are exact."""
    width, hidden, out = sizes

    def each(make, seed, *shape):
        arrays = [make(100 * seed + e, shape) for e in range(np.prod(experts, dtype=int))]
        return np.reshape(arrays, (*experts, *shape)).astype(dtype)

    arrays = dict(down=each(small_integers, 0, hidden, out))
    for seed, name in enumerate(["up", "gate"][: 1 + gated], 1):
        arrays[name] = each(whole, seed, width, hidden)
        if biased:
            arrays[f"{name}_bias"] = each(small_integers, seed + 2, hidden) + dtype(0.5)
    return arrays


def kept(shape, rate):
    return f64(jaxops.dropout_mask(KEY, shape, rate)) / (1 - rate)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_linear(dtype):
    x, dy = normal(0, X.shape, dtype), normal(1, (*LEADING, HIDDEN), dtype)
    y, (dx, dkernel, dbias) = both_passes(
        functools.partial(jaxops.linear, quantize="fp8"), dy, x, UP, BIAS
    )
    assert (y.dtype, dx.dtype, dkernel.dtype, dbias.dtype) == (dtype, dtype, np.float32, np.float32)
    wanted = reference.product(x, UP) + BIAS, *reference.gradients(x, UP, dy), f64(dy).sum((0, 1))
    assert_close((y, dx, dkernel, dbias), wanted, SUM + float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize(
    ("dtype", "rows", "sizes", "gated", "rate"),
    [
        (np.float32, 20, (24, 40, 8), True, 0.5),
        (jnp.bfloat16, 150, (48, 272, 32), True, 0.0),
        (jnp.bfloat16, 37, (32, 80, 16), False, 0.5),
    ],
)
def test_mlp(dtype, rows, sizes, gated, rate):
    arrays = layer(dtype, sizes, gated=gated, biased=bool(rate))
    arrays["x"] = whole(9, (rows, sizes[0])).astype(dtype)
    dy, options = small_integers(1, (rows, sizes[2]), dtype), dict(OPTIONS, dropout_rate=rate)
    y, (found,) = both_passes(lambda arrays: jaxops.mlp(**arrays, **options), dy, arrays)
    masks = kept((rows, sizes[1]), rate)
    wanted_y, wanted = reference.relu_layer(jax.tree.map(f64, arrays), dy, masks, dtype)
    assert_close((y, found), (wanted_y, {name: wanted[name] for name in arrays}), tolerance(dtype))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_linear_with_an_activation(dtype):
    x, dy = X.astype(dtype), small_integers(1, (*LEADING, HIDDEN), dtype)
    found = both_passes(functools.partial(jaxops.linear, **OPTIONS), dy, x, UP, BIAS)
    z, masks = reference.through(dtype, reference.product(x, UP)) + BIAS, kept(dy.shape, 0.5)
    dz = dy * masks * (z > 0)
    wanted = np.maximum(z, 0) * masks, (*reference.gradients(x, UP, dz), dz.sum((0, 1)))
    assert_close(found, wanted, tolerance(dtype))


def test_an_mlp_saves_only_codes_and_scales():
    arrays = dict(layer(np.float32, (WIDTH, HIDDEN, WIDTH), gated=True, biased=True), x=X)
    saved = jax.eval_shape(lambda: jax.vjp(lambda a: jaxops.mlp(**a, **OPTIONS), arrays)[1])
    large = [a for a in jax.tree.leaves(saved) if a.size > HIDDEN]
    assert {a.dtype for a in large} == {np.dtype(jnp.float8_e4m3fn)}
    assert sum(a.size for a in large) == X.size + 3 * UP.size + 2 * X.size // WIDTH * HIDDEN


@pytest.mark.filterwarnings("ignore:.*kernels take no symbolic size")
@pytest.mark.parametrize("name", ["mlp", "moe"])
def test_one_vector_no_rows_and_an_open_number_of_them(name):
    def call(x):
        if name == "mlp":
            return jaxops.mlp(x, UP, DOWN, gate=GATE, **OPTIONS)
        ones = jnp.ones((*x.shape[:-1], 1))
        return jaxops.moe(x, 0 * ones.astype(int), ones, UP[None], DOWN[None], **OPTIONS)

    both, rows = jax.jit(lambda x: value_and_gradients(call, x, x)), X[0]
    y, (dx,) = wanted = both(rows)
    assert_close(both(rows[0]), (y[0], (dx[0],)), SUM)
    assert [a.shape for a in jax.tree.leaves(both(rows[:0]))] == [(0, WIDTH)] * 2
    open_rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"n, {WIDTH}"), rows.dtype)
    assert_close(jax.export.export(both)(open_rows).call(rows), wanted, SUM)


def test_items_with_keys_of_their_own():
    def mlp(x, key):
        return jaxops.mlp(x, UP, DOWN, gate=GATE, **dict(OPTIONS, dropout_key=key))

    keys = np.stack([KEY, KEY + 1])
    assert_close(jax.jit(jax.vmap(mlp))(X, keys), np.stack(list(map(mlp, X, keys))), SUM)


@pytest.mark.filterwarnings("ignore:.*forward mode")
@pytest.mark.parametrize("name", ["mlp", "moe"])
def test_forward_mode_is_near_the_unrounded_one(name):
    def call(x, up, quantize):
        if name == "mlp":
            return jaxops.mlp(x, up, DOWN, gate=GATE, activation="identity", quantize=quantize)
        choices = np.zeros((*LEADING, 1), int), np.ones((*LEADING, 1), np.float32)
        return jaxops.moe(
            x, *choices, up[None], DOWN[None], activation="identity", quantize=quantize
        )

    def change(quantize):
        tangents = normal(0, X.shape), normal(1, UP.shape)
        return jax.jvp(functools.partial(call, quantize=quantize), (X, UP), tangents)[1]

    assert_close(*(jax.jit(change, static_argnums=0)(x) for x in ("fp8", None)), 0.1)


@pytest.mark.parametrize(
    ("dtype", "tokens", "gated", "rate"),
    [(np.float32, 20, False, 0.5), (jnp.bfloat16, 200, True, 0.5), (jnp.bfloat16, 1, True, 0.0)],
)
def test_moe(dtype, tokens, gated, rate):
    """Each expert is an MLP on its own rows. One has none, and some choices are -1."""
    sizes, rng = (32, 80, 48), np.random.default_rng(0)
    arrays = layer(dtype, sizes, gated=gated, biased=bool(rate), experts=(4,))
    experts = rng.choice(np.int32([-1, 0, 2, 3]), (tokens, 3), p=[0.1, 0.15, 0.6, 0.15])
    x, dy = (
        whole(9, (tokens + 32, 32))[:tokens].astype(dtype),
        small_integers(1, (tokens, 48), dtype),
    )
    weights = rng.choice(np.float32([0.25, 0.5, 1.5]), experts.shape)
    bias = small_integers(2, (4, 48))
    operands = dict(arrays, x=x, weights=weights, down_bias=bias)
    options = dict(OPTIONS, dropout_rate=rate, experts=experts)
    y, (found,) = both_passes(lambda a: jaxops.moe(**a, **options), dy, operands)

    masks = kept((*experts.shape, sizes[1]), rate)
    wanted_y, wanted = np.zeros(dy.shape), {name: np.zeros(a.shape) for name, a in operands.items()}
    for e in set(experts.ravel()) - {-1}:
        at = np.nonzero(experts == e)
        own = {name: f64(a[e]) for name, a in arrays.items()} | dict(x=f64(x[at[0]]))
        above, weight = f64(dy[at[0]]), weights[at][:, None]
        rows, parts = reference.relu_layer(own, above, masks[at], dtype, weight)
        np.add.at(wanted_y, at[0], weight * (rows + bias[e]))
        np.add.at(wanted["x"], at[0], parts["x"])
        wanted["weights"][at] = parts["weights"] + above @ bias[e]
        wanted["down_bias"][e] = (weight * above).sum(0)
        for name in arrays:
            wanted[name][e] = parts[name]
    assert_close((y, found), (wanted_y, wanted), tolerance(dtype))


@pytest.mark.parametrize(("tied", "chunk"), [(False, 32), (True, 16)])
def test_head(backend, tied, chunk):
    """The kernel's gradient has scales for each chunk. Ignored rows may hold anything."""
    x, kernel = whole(0, (32, WIDTH)) / 4, UP / 8
    x[x == 1] += 1 / 32  # Codes drop this, which tells their logits from exact ones.
    labels = np.random.default_rng(0).integers(HIDDEN, size=32)
    labels[5], x[5] = -100, 0
    counts = (labels >= 0)[:, None]

    def loss(x, matrix, bias):
        options = dict(reduction="sum", chunk_size=chunk, quantize="fp8", backend=backend)
        kernel = matrix.T if tied else matrix
        return jaxops.linear_cross_entropy(x, kernel, labels, bias=bias, **options)

    value, (dx, dkernel, dbias) = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(
        np.where(counts, x, np.nan), kernel.T if tied else kernel, BIAS
    )
    logits = reference.product(x, kernel) + BIAS
    log_p = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    target = labels[:, None] == np.arange(HIDDEN)
    dlogits = (np.exp(log_p) - target) * counts
    parts = [
        reference.gradients(x[i : i + chunk], kernel, dlogits[i : i + chunk])
        for i in range(0, len(x), chunk)
    ]
    assert_close(value, -log_p[target].sum(), 1e-5)
    wanted = np.concatenate([p[0] for p in parts]), sum(p[1] for p in parts), dlogits.sum(0)
    assert_close((dx, dkernel.T if tied else dkernel, dbias), wanted, SUM)


def test_head_in_bfloat16(backend):
    """Hopper's kernels take this. Its logits are exact, and their gradient is rounded first."""
    x, kernel = (whole(0, (40, WIDTH)) / 8).astype(jnp.bfloat16), UP / 16
    labels = np.random.default_rng(0).integers(HIDDEN, size=len(x))

    def loss(x, kernel):
        options = dict(reduction="sum", quantize="fp8", backend=backend)
        return jaxops.linear_cross_entropy(x, kernel, labels, **options)

    value, found = jax.jit(jax.value_and_grad(loss, (0, 1)))(x, kernel)
    logits, target = f64(x) @ kernel, labels[:, None] == np.arange(HIDDEN)
    log_p = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    dlogits = reference.through(jnp.bfloat16, np.exp(log_p) - target)
    assert_close(value, -log_p[target].sum(), 2.0**-8)
    assert_close(found, reference.gradients(x, kernel, dlogits), tolerance(jnp.bfloat16))


CALLS = {
    "linear": lambda x, **options: jaxops.linear(x, UP, **options),
    "mlp": lambda x, **options: jaxops.mlp(x, UP, DOWN, gate=GATE, **options),
    "moe": lambda x, **options: jaxops.moe(
        x, np.zeros((*LEADING, 1), int), X[..., :1], UP[None], DOWN[None], **options
    ),
    "head": lambda x, **options: jaxops.linear_cross_entropy(
        x, UP, np.zeros(LEADING, int), **options
    ),
}


@pytest.mark.parametrize(("name", "products"), [("linear", 3), ("mlp", 9), ("head", 3)])
def test_every_product_of_both_passes_takes_codes(name, products):
    calls = dict(
        linear=lambda x, up, gate, down: jaxops.linear(x, up, quantize="fp8"),
        mlp=lambda x, up, gate, down: jaxops.mlp(x, up, down, gate=gate, quantize="fp8"),
        head=lambda x, up, gate, down: jaxops.linear_cross_entropy(
            x, up, np.zeros(LEADING, int), quantize="fp8"
        ),
    )
    step = jax.value_and_grad(lambda arrays: calls[name](*arrays).sum())
    text = lowered_text(step, "cpu", (X, UP, GATE, DOWN))
    found = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(found) == products
    assert all(line.count("f8E4M3FN") == 2 for line in found)


@pytest.mark.parametrize("name", CALLS)
def test_an_unknown_quantize_is_refused(name):
    with pytest.raises(ValueError, match="quantize must be 'fp8' or None, got 'int8'"):
        CALLS[name](X, quantize="int8")


@pytest.mark.parametrize("name", CALLS)
def test_a_gpu_is_told_if_no_kernel_takes_the_products(name):
    call = functools.partial(CALLS[name], quantize="fp8")
    assert {c.backend for c in jaxops.explain(call, X.astype(jnp.bfloat16))} == {"cuda"}
    assert any(c.fallback and "slower than bfloat16" in c.reason for c in jaxops.explain(call, X))
    assert not any(c.fallback for c in jaxops.explain(functools.partial(call, backend="xla"), X))


def test_a_forward_pass_alone_makes_nothing_for_the_backward_one():
    text = lowered_text(
        functools.partial(CALLS["mlp"], quantize="fp8"), "cuda", X.astype("bfloat16")
    )
    made = re.findall(r"custom_call @jaxops_fp8_\w+.* -> (.*)", text)
    # x, the hidden layer and the three matrices
    assert sum(types.count("f8E4M3FN") for types in made) == 5
