"""The head's fused product on Hopper. On other GPUs these cases run the general form."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core import extension
from jaxops._core.plan import Shard
from jaxops._ops.cross_entropy.xla import Statistics, losses, merge
from jaxops._ops.linear_cross_entropy import cuda
from jaxops._ops.linear_cross_entropy.head import Chunk, Needs
from tests.helpers import assert_equal, custom_calls
from tests.ops.linear_cross_entropy.cases import check, compare, errors, expected, passes, problem

BF16, F32 = jnp.bfloat16, jnp.float32
CAPPED = dict(logits_soft_cap=3.0, z_loss=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "making", "options"),
    [
        ((700, 200, 4360), {}, dict(chunk_size=300)),
        ((300, 72, 1283), dict(extras=True), dict(label_smoothing=0.1, chunk_size=128)),
        ((130, 64, 1024), {}, dict(label_smoothing=0.3, reduction="none", tied=True)),
        ((1, 8, 512), {}, dict(tied=True)),
        ((3, 111, 264, 5001), dict(extras=True, parameters=F32), dict(tied=True, **CAPPED)),
        ((300, 64, 1283), dict(extras=True), dict(reduction="none", chunk_size=128)),
    ],
)
@pytest.mark.parametrize("ours", [False, True], ids=["cublas", "product-kernel"])
def test_values_and_gradients(shape, making, options, ours, monkeypatch):
    monkeypatch.setattr("jaxops._ops.product.cuda.keeps_up", lambda *_: ours)
    jax.clear_caches()
    check(problem(shape, BF16, **making), backend="cuda", **options)


@pytest.mark.gpu
def test_logits_far_from_those_of_the_first_classes():
    """Small integers, so that the logits are exact. Rows rise by up to 160, or lie near -100."""
    arrays = problem((90, 8, 2048), BF16)
    random = np.random.default_rng(0)
    x, kernel = random.integers(-1, 2, (90, 8)), random.integers(-1, 2, (8, 2048))
    x[:, 0], kernel[0] = np.arange(90) % 9 - 4, 0
    kernel[0, 700:1100], kernel[0, 1500] = 16, 40
    x[:, 1], kernel[1] = np.arange(90) % 2 * -100, 1
    arrays |= dict(x=x.astype(BF16), kernel=kernel.astype(BF16))
    options = dict(backend="cuda", floor=0.05)  # The second column of the gradient of x is 0.
    check(arrays, **options)
    masked = np.where(np.arange(2048) < 300, -1e30, 0).astype(np.float32)
    check(arrays | dict(bias=masked, labels=np.maximum(arrays["labels"], 300)), **options)


@pytest.mark.gpu
def test_logits_beyond_the_range_of_float16():
    kernel, labels = np.zeros((8, 512), BF16), np.int32([1, 300, 1, 300, 1])
    kernel[0, 300] = 49
    x = np.outer([999424, 999424, -(2.0**30), -(2.0**30), 2.0**100], np.arange(8) == 0)
    losses = jaxops.linear_cross_entropy(x.astype(BF16), kernel, labels, reduction="none")
    wanted = [49 * 999424, 0, np.log(511), 49 * 2.0**30, 49 * 2.0**100]
    np.testing.assert_allclose(losses, wanted, rtol=2**-11, atol=1e-6)


@pytest.mark.gpu
def test_a_frequent_label_gives_the_same_bits_on_every_run():
    arrays = problem((1000, 64, 1024), BF16, parameters=F32, spread=0.1)
    arrays["labels"] %= 3
    step = jax.jit(functools.partial(passes, backend="cuda"))
    assert_equal(step(arrays), step(arrays))
    assert errors(step(arrays), expected(arrays))["kernel"] < 3e-4


@pytest.mark.gpu
def test_vmap_over_the_parameters_too():
    items = [problem((40, 16, 600), BF16, extras=True, seed=seed) for seed in range(2)]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *items)
    found = jax.jit(jax.vmap(functools.partial(passes, backend="cuda", chunk_size=16)))(stacked)
    for i, arrays in enumerate(items):
        check(arrays, {name: np.asarray(x)[i] for name, x in found.items()})


@pytest.mark.gpu
@pytest.mark.parametrize("smoothing", [None, 0.1])
def test_shards_of_the_classes(smoothing):
    """Three devices' work, one at a time. The last has logits too low to matter."""
    arrays = problem((50, 16, 3 * 515), BF16, extras=True)
    arrays["bias"][-515:] = -256
    arrays["weights"][::2] *= 1e-18
    needs, names = Needs(smoothed=bool(smoothing)), ("x", "kernel", "bias")

    @jax.jit
    @jax.vmap  # A handler expects that dimension.
    def gradients(x, kernel, bias, labels, weights):
        chunk, heads = Chunk(x, labels[:, None]), []
        for index, (part, shift) in enumerate(
            zip(*(jnp.split(a, 3, -1) for a in (kernel, bias)), strict=True)
        ):
            shard = Shard((), (1, 3), jnp.array([0, index]), "cuda")
            heads += [cuda.head(shard, part, needs, bias=shift, transposed=None)]
        own, kept = zip(*(head.summarize(chunk, keep=True) for head in heads), strict=True)
        whole = jnp.concatenate(functools.reduce(merge, map(Statistics.of, own)), -1)
        d = jax.grad(lambda rows: (weights * losses(rows, 3 * 515, smoothing, None)[:, 0]).sum())(
            whole
        )
        found = [h.gradients(chunk, k, whole, d, names) for h, k in zip(heads, kept, strict=True)]
        kernels = [h.kernel_gradient(f, *chunk[:2]) for h, f in zip(heads, found, strict=True)]
        biases = [part["bias"] for part in found]
        return sum(part["x"] for part in found), jnp.hstack(kernels), jnp.hstack(biases)

    items = gradients(**{name: x[None] for name, x in arrays.items()})
    found = {name: x[0] for name, x in zip(names, items, strict=True)}
    wanted = expected(arrays, reduction="sum", cotangent=1.0, label_smoothing=smoothing or 0)
    compare(found, wanted, BF16)


@pytest.mark.gpu
def test_the_loss_alone_and_a_frozen_kernel():
    arrays = problem((70, 32, 1000), BF16)
    wanted = expected(arrays, cotangent=1.0)

    def loss(x):
        return jaxops.linear_cross_entropy(**arrays | dict(x=x), chunk_size=32)

    found = dict(loss=jax.jit(loss)(arrays["x"]), x=jax.jit(jax.grad(loss))(arrays["x"]))
    compare(found, wanted, BF16)


@pytest.mark.parametrize(
    ("capability", "shape", "dtype", "options", "need"),
    [
        ((9, 0), (9, 16, 777), BF16, CAPPED, None),
        ((9, 0), (9, 16, 777), BF16, dict(reduction="none", label_smoothing=0.1), None),
        ((9, 0), (9, 16, 777), BF16, dict(CAPPED, label_smoothing=0.1), "label_smoothing or"),
        ((9, 0), (9, 16, 777), jnp.float16, {}, "x is float16"),
        ((9, 0), (9, 12, 500), BF16, {}, "multiple of 8, got 12"),
        ((10, 0), (9, 16, 778), BF16, {}, "a Hopper GPU"),
    ],
)
def test_which_calls_take_the_fused_product(monkeypatch, capability, shape, dtype, options, need):
    monkeypatch.setattr(extension, "capability", lambda: capability)
    step, arrays = functools.partial(passes, **options), problem(shape, dtype)
    fused = {"head_exponentials", "head_gradient_rows", "head_label_residuals"}
    names = {name.removeprefix("jaxops_") for name in custom_calls(step, "cuda", arrays)}
    assert names == ({"cross_entropy", "cross_entropy_backward"} if need else fused)
    choices = jaxops.explain(step, arrays)
    assert {choice.route for choice in choices} == {need and "separate products"}
    assert all((need or "a CUDA kernel") in choice.reason for choice in choices)
    assert {choice.operand for choice in choices} == {f"{np.dtype(dtype)}[9,{shape[1]}]"}
