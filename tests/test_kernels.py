"""Small cases of every CUDA kernel, in each of its regimes. `make sanitize` runs this file.

The references are computed on the CPU, where a sanitizer doesn't slow them.
"""

import functools
import inspect
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
import jaxops.optax
from jaxops import sparsify
from jaxops._ops.math.table import TABLE
from jaxops._ops.product import cuda as product_cuda
from tests.helpers import assert_close, custom_calls, handler_names, normal
from tests.ops.attention import cases as attention_cases
from tests.ops.attention.cases import KEY
from tests.ops.fp8.reference import whole

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
DROPOUT = dict(dropout_rate=0.3, dropout_key=KEY)


def both_passes(function, *args):
    output, pullback = jax.vjp(function, *args)
    return output, pullback(jax.tree.map(jnp.ones_like, output))


def positive(x):
    """The barrier keeps XLA from skipping the rounding, which it can't do before a kernel."""
    return jax.lax.optimization_barrier(jnp.abs(x) / 8 + 0.125)


def elementwise(x, backend):
    bias, on = x[0].astype(F32), dict(backend=backend)
    mask = jaxops.dropout_mask(KEY, x.shape, 0.3, **on)
    return [
        both_passes(lambda x: jaxops.dropout(KEY, x, 0.3, broadcast_dims=(0,), **on), x),
        both_passes(lambda *args: jaxops.bias_dropout_add(KEY, *args, 0.3, **on), x, bias, x),
        both_passes(
            lambda *args: jaxops.bias_dropout_add(KEY, *args, x, 0.3, broadcast_dims=(1,), **on),
            x,
            bias,
        ),
        both_passes(lambda *args: jaxops.bias_activation(*args, "silu", **on), x, bias),
        both_passes(lambda *args: jaxops.bias_activation_dropout(KEY, *args, 0.3, **on), x, bias),
        both_passes(lambda *args: jaxops.gated_activation(*args, **on), x, x[::-1]),
        both_passes(lambda x: jaxops.gated_activation(x, x, **DROPOUT, **on), x),
        jaxops.apply_dropout_mask(x, mask, 0.3, **on),
        jaxops.bernoulli(KEY, 0.3, x.shape, **on),
        jaxops.bernoulli(KEY, jnp.abs(x), dtype=x.dtype, **on),
        sparsify.zero_below(x, 0.5, **on),
        jaxops.math.as_strided(x, x.shape[::-1], (1, x.shape[1]), **on),
    ]


@mock.patch.dict(os.environ, JAXOPS_PRODUCT_KERNELS="all")
def hidden_layers(x, backend):
    up = normal(1, (x.shape[1], 4 * len(x)), x.dtype) / x.dtype.type(16)

    def plain(x, bias):
        return jaxops.mlp(x, up, up.T, up_bias=bias, **DROPOUT, backend=backend)

    def gated(x):
        return jaxops.mlp(x, up, up.T, gate=up[::-1], gate_bias=up[0], backend=backend)

    def transposed(x, up, gate, down):
        return jaxops.mlp(x, up.T, down.T, gate=gate.T, activation="silu", backend=backend)

    stored = map(jax.lax.optimization_barrier, (up.T, up.T[::-1], up))
    return [
        both_passes(plain, x, up[1].astype(F32)),
        both_passes(gated, x),
        both_passes(transposed, x, *stored),
    ]


@mock.patch.object(product_cuda, "keeps_up", lambda *_: True)
def heads(x, backend):
    """Both layouts of the kernel. Every seventh row of the second call has to be rescaled."""
    labels, on = np.arange(len(x)) * 37 % 150 * 4, dict(backend=backend, reduction="sum")
    table = normal(1, (777, x.shape[1]), BF16) / 16
    kernel = np.ascontiguousarray(table[:768].T)
    kernel[0], kernel[:, 700], kernel[0, 700] = 0, 0, 1
    rising, capped = x.at[::7, 0].set(64), dict(logits_soft_cap=5, chunk_size=128)

    def tied(x, table, bias):
        return jaxops.linear_cross_entropy(x, table.T, labels, bias=bias, **capped, **on)

    return [
        both_passes(tied, x, jnp.asarray(table), jnp.asarray(table[:, 0])),
        both_passes(lambda *args: jaxops.linear_cross_entropy(*args, labels, **on), rising, kernel),
    ]


def post_training(x, backend):
    """Hopper's fused products for bfloat16, and the row kernels for other dtypes."""
    labels, on = np.arange(len(x)) * 37 % 150 * 4, dict(backend=backend, temperature=0.7)
    kernel, other = normal(1, (2, x.shape[1], 777), x.dtype) / 16

    def both(x, kernel):
        rows = jaxops.linear_log_probs(x, kernel, labels, return_entropy=True, **on)
        sides = dict(teacher_bias=other[0], logits_soft_cap=5, reduction="sum")
        teachers = x[::-1], x[::-1].astype(F32)
        return rows, [
            jaxops.linear_kl_divergence(x, kernel, t, other, **sides, **on) for t in teachers
        ]

    return both_passes(both, x, kernel)


def experts(x, backend):
    """Uneven loads, with an empty expert and choices of none."""
    up, gate, down = normal(1, (3, 5, x.shape[1], x.shape[1]), BF16) / BF16(8)
    chosen = np.random.default_rng(0).choice([-1, 0, 0, 0, 1, 3, 4], (len(x), 3))
    weights, bias, on = x[:, :3].astype(F32), up[:, 0].astype(F32), dict(backend=backend)

    def gated(x, weights, up, down):
        return jaxops.moe(x, chosen, weights, up, down, gate=gate, activation="silu", **on)

    def plain(x, bias):
        biases = dict(up_bias=bias, down_bias=bias)
        return jaxops.moe(x, chosen, weights, up, down, **biases, **DROPOUT, **on)

    sizes = np.int32([130, 0, 1, 9, 40])
    return [
        both_passes(gated, x, weights, up, down),
        both_passes(plain, x, bias),
        both_passes(lambda *args: jaxops.ragged_dot(*args, sizes, **on), x, up),
    ]


def fp8_layers(x, backend):
    """With a 7 in each line of integers the first sums are exact, so that no later code differs."""
    on, (rows, width) = dict(quantize="fp8", backend=backend), x.shape
    x, hidden = jnp.asarray(whole(0, x.shape), BF16), 272 if rows > 100 else 4112
    up, gate, down = (
        np.stack([whole(seed + e, shape) for e in range(3)]).astype(BF16) / BF16(16)
        for seed, shape in [(1, (width, hidden)), (4, (width, hidden)), (7, (hidden, 48))]
    )
    bias, rng = up[:, 0].astype(F32), np.random.default_rng(0)
    chosen = rng.choice(np.int32([-1, 0, 2]), (rows, 2), p=[0.1, 0.7, 0.2])
    # XLA would take long to fold them.
    x, up, gate, down, chosen = jax.lax.optimization_barrier((x, up, gate, down, chosen))

    def swiglu(x, up, gate, down):
        return jaxops.mlp(x, up, down, gate=gate, activation="silu", **on)

    def gated(x, bias):
        return jaxops.mlp(x, up[0], down[0], gate=gate[0], gate_bias=bias, **DROPOUT, **on)

    def experts(x, weights, up, down, bias):
        options = dict(gate=gate, up_bias=bias, activation="clamped_swiglu")
        return jaxops.moe(x, chosen, weights, up, down, **options, **on)

    return [
        both_passes(swiglu, x, up[0], gate[0], down[0]),
        both_passes(gated, x, bias[0]),
        both_passes(lambda *args: jaxops.linear(*args, "gelu", **on), x, up[0], bias[0]),
        both_passes(experts, x, x[:, :2], up, down, bias),
    ]


def maths(x, backend):
    x = positive(x)
    operands = dict(x=x, y=x[::-1], dy=x, low=0.2, high=0.3, dtype=F32)

    def apply(name):
        function = getattr(jaxops.math, name)
        names = inspect.signature(function).parameters.keys() & operands.keys()
        return function(**{name: operands[name] for name in names}, backend=backend)

    return [apply(name) for name in TABLE]


def norms(x, backend):
    vector = x[0].astype(F32)

    def layer_norm(x, bias, residual, scale):
        args = KEY, x, bias, residual, scale, bias, 0.3
        normed, total = jaxops.dropout_add_layer_norm(*args, backend=backend)
        return normed * x, total

    def examples(x, scale):
        options = dict(broadcast_dims=(1, 2), backend=backend)
        return jaxops.dropout_add_rms_norm(KEY, x, None, None, scale, 0.3, **options)

    stacked = x[: len(x) // 3 * 3].reshape(3, -1, x.shape[1])
    return [
        both_passes(layer_norm, x, vector, x.astype(F32), vector),
        both_passes(
            lambda x: jaxops.dropout_add_rms_norm(KEY, x, None, x, None, 0.3, backend=backend), x
        ),
        both_passes(lambda x: jaxops.rms_norm(x, None, backend=backend), x),
        both_passes(
            lambda y: jaxops.rms_norm(y, vector, dtype=x.dtype, backend=backend), x.astype(F32)
        ),
        both_passes(examples, stacked, stacked[:, :1]),
    ]


def rotations(x, backend):
    half = x.shape[-1] // 2
    tables = jaxops.rotary_tables(np.arange(x.shape[1]), 2 * half)

    def normed(x, scale):
        partial = (table[:, : half // 2] for table in tables)
        return jaxops.rotary(x, *partial, interleaved=True, norm_scale=scale, backend=backend)

    plain = both_passes(lambda x: jaxops.rotary(x, *tables, backend=backend), x)
    return [plain, both_passes(normed, x, x[0, 0, 0].astype(F32))]


def rows(x, backend):
    labels, on = np.arange(len(x)) * 5 % x.shape[1], dict(backend=backend)
    probs = positive(x)
    return [
        both_passes(lambda x: jaxops.softmax_cross_entropy(x, labels, z_loss=0.1, **on), x),
        both_passes(lambda x: jaxops.softmax_cross_entropy(x, labels, logits_soft_cap=2, **on), x),
        both_passes(lambda x: jaxops.cross_entropy(x, probs[::-1], **on), probs),
        jaxops.math.row_max(x, **on),
    ]


def adapters(x, backend):
    def adapt(x, a, b, base):
        options = dict(base=base, dropout_rate=0.3, dropout_key=KEY, backend=backend)
        return jaxops.lora(x, a / 8, b / 8, **options)

    cases = zip([3, 32, 50], [None, jnp.negative, jnp.negative], strict=True)
    return [
        both_passes(functools.partial(adapt, base=base), x, x[:rank].T, x[-rank:])
        for rank, base in cases
    ]


def selections(x, backend):
    def reduce(x):
        largest = sparsify.top_k(x, x.size // 50, backend=backend)
        return largest, sparsify.all_reduce(largest, x.shape, "rows", backend=backend)

    return [
        jax.vmap(reduce, axis_name="rows")(x),
        sparsify.top_k(jnp.sign(x), 99, backend=backend),  # Ties overflow every shortlist.
        sparsify.threshold(x, 2.0, x.size // 10, backend=backend),
    ]


def stored_attention(x, backend):
    options = dict(start=(1, 2, 3, 5), backend=backend)
    return [
        jaxops.attention_dropout_mask(KEY, x.shape, 0.3, **options),
        jaxops.attention_dropout(KEY, x, 0.3, **options),
        jaxops.attention_dropout(KEY, x, 0.3, transposed=True, encode_in_sign_bit=True, **options),
    ]


def roundings(x, backend):
    """The gradient is 0, so that no backend's float32 can tip a rounding."""
    tree = [x, x[1:, :64].astype(BF16), x[0, :5].astype(F16), x.astype(F32)]
    results = [jaxops.stochastic_round(KEY, x, t, backend=backend) for t in ROUNDED]
    results += jaxops.optax.apply_updates(KEY, tree, tree, backend=backend)
    for moments in ("bfloat16", "8bit"):
        tx = jaxops.optax.adamw(0.25, weight_decay=0.5, key=KEY, moments=moments, backend=backend)
        results += tx.step(jax.tree.map(jnp.zeros_like, tree), tx.init(tree), tree)
    return results


ROUNDED = BF16, F16, jnp.float8_e4m3fn, jnp.float8_e5m2
# Whole packs take other kernels than odd widths, and the width sets the size of a row's team.
CASES = [
    (elementwise, (70, 512), BF16),
    (elementwise, (37, 333), F32),
    (elementwise, (2048, 1024), F16),
    (experts, (200, 72), BF16),
    (fp8_layers, (300, 80), BF16),
    (fp8_layers, (9, 48), BF16),
    (heads, (300, 72), BF16),
    (hidden_layers, (70, 72), F16),
    (hidden_layers, (1100, 200), BF16),
    (maths, (9, 333), BF16),
    (norms, (70, 64), F16),
    (norms, (37, 768), BF16),
    (norms, (21, 1003), F32),
    (norms, (9, 20000), BF16),
    (norms, (3, 33001), F16),
    (post_training, (150, 72), BF16),
    (post_training, (9, 72), F16),
    (rotations, (2, 70, 3, 96), BF16),
    (rotations, (2, 9, 2, 21), F16),
    (rotations, (2, 9, 3, 72), BF16),
    (rotations, (1, 5, 2, 496), F32),
    (roundings, (70, 192), F32),
    (roundings, (37, 333), BF16),
    (rows, (70, 24), F16),
    (rows, (9, 1003), F32),
    (rows, (3, 50257), BF16),
    (adapters, (141, 520), BF16),
    (selections, (3, 1003), F16),
    (selections, (2, 70001), F32),
    (stored_attention, (2, 2, 70, 96), BF16),
    (stored_attention, (1, 3, 37, 45), F32),
]

# Shapes are (batch, queries, keys, heads, key heads, head size).
ATTENTION = {
    "ragged": ((1, 200, 517, 2, 1, 64), {}),
    "causal": ((1, 400, 400, 2, 2, 128), dict(is_causal=True)),
    "rate-0": ((2, 300, 390, 1, 1, 64), dict(dropout_rate=0.0, key_value_seq_lengths=[0, 333])),
    "segments": ((1, 300, 300, 2, 2, 80), dict(segments=3, reproducible=True)),
    "short": ((35, 50, 50, 4, 4, 64), dict(packed=True)),
    "arrays": ((1, 140, 150, 2, 1, 256), dict(bias=(140, 150), mask=(150,))),
    "wide": ((1, 200, 150, 1, 1, 192), dict(value_size=128, dropout_rate=0.0, mask=(200, 150))),
    "changes": (
        (2, 130, 144, 2, 1, 64),
        dict(bias=(2, 1, 144), mask=(2, 1, 130, 144), logits_soft_cap=3.0, key_offset=[5, 64]),
    ),
    "more-keys-than-blocks": ((35, 70, 70, 4, 4, 64), dict(packed=True, dropout_rate=0.0)),
    "decoding": ((2, 2, 333, 6, 2, 128), dict(mask=(333,), bias=(6, 1, 333), sinks=True)),
    "float32": ((1, 70, 150, 2, 2, 40), dict(dtype=F32, eps=2**-10, precision=None, dlse=True)),
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    CASES,
    ids=[f"{function.__name__}-{'x'.join(map(str, shape))}" for function, shape, _ in CASES],
)
def test_matches_the_definition(function, shape, dtype):
    x = normal(0, shape, dtype)
    actual = jax.jit(functools.partial(function, backend="cuda"))(x)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(functools.partial(function, backend="xla"))(x)
    # Those are two products, one after the other.
    roundings = 4 if function in (adapters, experts, fp8_layers) else 2
    tolerance = max(roundings * float(jnp.finfo(dtype).eps), 1e-5)
    # A norm's gradient, or a softmax's, can cancel to less than the rounding of its terms.
    assert_close(actual, expected, tolerance, floor=0.25)


@pytest.mark.gpu
@pytest.mark.parametrize("limits", ["sm80", "sm86"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((700, 4096), F32), ((500, 1003), F32), ((300, 8192), BF16), ((9, 20000), F32)],
    ids=str,
)
def test_norms_with_the_limits_of_smaller_gpus(shape, dtype, limits, monkeypatch):
    """With a float32 sum, their shared memory has no room to fetch a row ahead."""
    monkeypatch.setenv("JAXOPS_GPU_LIMITS", limits)
    test_matches_the_definition(norms, shape, dtype)


@pytest.mark.gpu
def test_the_norm_reads_the_limits(monkeypatch):
    monkeypatch.setenv("JAXOPS_GPU_LIMITS", "sm10")
    with pytest.raises(jax.errors.JaxRuntimeError, match="must be 'sm80' or 'sm86', got 'sm10'"):
        jax.block_until_ready(norms(jnp.ones((3, 40)), "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["", "sm80", "sm86"], ids=lambda name: name or "default")
@pytest.mark.parametrize(("shape", "options"), ATTENTION.values(), ids=ATTENTION)
def test_attention(shape, options, kernels, monkeypatch):
    monkeypatch.setenv("JAXOPS_ATTENTION_KERNELS", kernels)
    attention_cases.check(shape, backend="cuda", **dict(dtype=BF16) | options)


def test_the_cases_reach_every_handler():
    calls = []
    for shape, options in ATTENTION["ragged"], ATTENTION["decoding"]:
        arrays, options = attention_cases.problem(shape, BF16, **options)
        calls.append((functools.partial(attention_cases.passes, **options), arrays))
    calls += {case[0]: (case[0], [normal(0, *case[1:])]) for case in reversed(CASES)}.values()
    reached = {
        target.removeprefix("jaxops_")
        for function, args in calls
        for target in custom_calls(functools.partial(function, backend="cuda"), "cuda", *args)
    }
    assert reached == handler_names()
