"""The products with no epilogue, on small integers, whose sums nothing rounds."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core import extension
from jaxops._ops.product import cuda
from jaxops._ops.product.projections import project
from tests.devices import h100
from tests.helpers import assert_equal, custom_calls, f64, value_and_gradients

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
hopper = pytest.mark.skipif(extension.capability() != (9, 0), reason="needs a Hopper GPU")


def integers(seed, shape, dtype=BF16, most=1):
    random = np.random.default_rng(seed)
    values = random.integers(-most, most + 1, shape)
    return (values * (random.random(shape) < 0.5)).astype(dtype)


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(
    ("rows", "width", "widths", "dtype"),
    [((3, 111), 264, (520, 8, 256), BF16), ((1,), 8, (24, 8), F16), ((700,), 72, (1032,), BF16)],
)
def test_projections_and_their_gradients(backend, rows, width, widths, dtype, turned):
    x = integers(0, (*rows, width), dtype)
    matrices = [integers(i, (width, n), dtype) for i, n in enumerate(widths, 1)]
    dys = [integers(i, (*rows, n), dtype) for i, n in enumerate(widths, 4)]
    stored = functools.partial(jax.tree.map, np.transpose if turned else np.asarray)

    def function(x, matrices):
        return project(x, [w.T if turned else w for w in matrices])

    with jaxops.config(product_kernels="all", backend=backend):
        found = jax.jit(functools.partial(value_and_gradients, function))(dys, x, stored(matrices))
    leading = (tuple(range(len(rows))),) * 2
    dx = sum(f64(dy) @ f64(w).T for dy, w in zip(dys, matrices, strict=True))
    gradients = [np.tensordot(f64(x), f64(dy), leading) for dy in dys]
    assert_equal(found, ([f64(x) @ f64(w) for w in matrices], (dx, stored(gradients))))


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 8, 8), (333, 264, 520), (4616, 136, 1288), (24, 20000, 40)])
def test_float32_results_keep_every_bit(shape):
    rows, terms, columns = shape
    left, right = integers(0, (rows, terms), most=16), integers(1, (terms, columns), most=16)
    dy, total = integers(2, (rows, columns), most=16), integers(3, right.shape, F32, 2**20)

    @functools.partial(jax.vmap, in_axes=0)  # as a kernel calls a handler
    def products(left, right, dy, total):
        return [
            *cuda.multiply([left], [right], False, F32),
            *cuda.multiply([left], [right.T], True, F32),
            *cuda.over_rows(left, [dy], F32),
            *cuda.over_rows(left, [dy], F32, total),
        ]

    found = jax.jit(products)(*(x[None] for x in (left, right, dy, total)))
    y, gradient = f64(left) @ f64(right), f64(left).T @ f64(dy)
    assert_equal([x[0] for x in found], [y, y, gradient, gradient + total])


@hopper
@pytest.mark.gpu
def test_more_calls_at_once_than_there_are_lasting_counters():
    left, right = integers(0, (1, 600, 8)), integers(1, (1, 8, 8))
    results = dict(
        result0=jax.ShapeDtypeStruct((600, 8), BF16), counter=jax.ShapeDtypeStruct((1,), jnp.int32)
    )

    @jax.jit
    @jax.vmap
    def call(left, right):
        operands = dict(left0=left, right0=right, total=None)
        return extension.call("product", results, operands, rights=1, summed=0, transposed=0)

    arrays = jax.device_put((left, right))
    kept = [call(*arrays) for _ in range(4200)]
    assert len({found["counter"].unsafe_buffer_pointer() for found in kept}) == len(kept)
    for found in *kept[::300], *kept[-9:], call(*arrays), call(*arrays):
        assert_equal(found["result0"], f64(left) @ f64(right))


@pytest.mark.parametrize(
    ("rows", "widths", "calls"),
    [
        (16384, (2048, 1024, 1024), ["product", "outer_product"]),
        (64, (64,), []),
    ],
)
def test_which_projections_take_the_kernel(rows, widths, calls, monkeypatch):
    monkeypatch.setattr(extension, "capability", lambda: (9, 0))
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    x, *matrices = (
        jax.ShapeDtypeStruct(s, BF16) for s in [(rows, 1024), *((1024, n) for n in widths)]
    )
    dys = jax.eval_shape(project, x, matrices)
    found = custom_calls(functools.partial(value_and_gradients, project), "cuda", dys, x, matrices)
    assert set(found) == {f"jaxops_{name}" for name in calls}


@pytest.mark.h100
def test_policies_for_dots_save_the_kernels_result_at_no_cost():
    def loss(x, w):
        block = jax.checkpoint(
            lambda x, w: jaxops.rms_norm(project(x, [w])[0], None),
            policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        )
        return block(x, w).astype(F32).sum()

    (device,) = h100.devices(1)
    like = jax.ShapeDtypeStruct(
        (256, 256), BF16, sharding=jax.sharding.SingleDeviceSharding(device)
    )
    with jaxops.config(product_kernels="all"):
        program = jax.jit(jax.value_and_grad(loss, 1)).lower(like, like).compile(h100.OPTIONS)
    text = program.as_text()
    assert text.count('custom_call_target="jaxops_product"') == 1
    assert not re.search(r" (multiply|dot)\(", text)
