"""fp8_dot_general: the recipe, its accuracy at any scale, and JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import FLOATS, assert_close, assert_equal, f64, normal, value_and_gradients
from tests.ops.fp8 import reference
from tests.ops.fp8.reference import SUM

ROWS, TERMS, COLUMNS = 48, 80, 32
X, W, DY = normal(0, (ROWS, TERMS)), normal(1, (TERMS, COLUMNS)), normal(2, (ROWS, COLUMNS))
# Two operands, each rounded by 2.7% on average, give 3.8%. A short line can have twice that.
ORDINARY = 0.08


def times(x, w, **options):
    return jaxops.fp8_dot_general(x, w, (((x.ndim - 1,), (0,)), ((), ())), **options)


@jax.jit
def passes(x, w, dy):
    return value_and_gradients(times, dy, x, w)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", FLOATS)
def test_both_passes_follow_the_recipe(dtype):
    arrays = [a.astype(dtype) for a in (X, W, DY)]
    found = passes(*arrays)
    assert {a.dtype for a in jax.tree.leaves(found)} == {np.dtype(dtype)}
    assert_close(found, reference.passes(*arrays), SUM + float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("seed", range(3))
def test_any_shape_and_any_spread_of_sizes(seed):
    rng = np.random.default_rng(seed)
    rows, terms, columns = rng.integers(1, 70, 3)
    arrays = [
        (rng.standard_normal(shape) * 2.0 ** rng.integers(-12, 12, shape)).astype(np.float32)
        for shape in [(2, rows, terms), (terms, columns), (2, rows, columns)]
    ]
    assert_close(passes(*arrays), reference.passes(*arrays), SUM)


def test_every_bfloat16_is_rounded_to_the_nearest_code():
    """One term to a sum, so that nothing else is rounded. Each row's largest sets its scale."""
    values = np.arange(0x3A00, 0x4400, dtype=np.uint16).view(jnp.bfloat16).astype(np.float32)
    x = np.stack([values, -values, np.full_like(values, 448)], 1)
    y = times(x, np.eye(3, dtype=np.float32))
    np.testing.assert_allclose(y, reference.rounded(f64(x), 1), rtol=1e-6)


def test_a_lines_largest_element_keeps_the_bits_of_bfloat16():
    x = np.geomspace(1e-30, 1e30, 4096, dtype=np.float32)[:, None]
    np.testing.assert_allclose(times(x, np.float32([[0.3]])), 0.3 * x, rtol=2**-6)


@pytest.fixture(params=[jnp.float32, jnp.bfloat16])
def arrays(request):
    """Copies of X, W and DY. Hopper's kernels take the second dtype."""
    return [a.astype(request.param) for a in (X, W, DY)]


@pytest.mark.parametrize("cotangents", ["alike", "inverse"])
def test_rows_whose_sizes_differ_by_2_to_the_60(arrays, cotangents):
    """With inverse cotangents, as behind a norm, small rows count fully for the weights."""
    sizes = 2.0 ** np.linspace(-30, 30, ROWS, dtype=np.float32)[:, None]
    others = sizes if cotangents == "alike" else 1 / sizes
    x, w, dy = ((a * s).astype(a.dtype) for a, s in zip(arrays, (sizes, 1, others), strict=True))
    y, (dx, dw) = passes(x, w, dy)
    wanted_y, (wanted_dx, wanted_dw) = reference.unrounded(x, w, dy)
    found, wanted = (y / sizes, dx / others, dw), (wanted_y / sizes, wanted_dx / others, wanted_dw)
    assert_close(found, wanted, ORDINARY)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_tiny_gradients_need_no_loss_scale(dtype):
    x, w, dy = (a.astype(dtype) for a in (X, W, DY * 1e-12))
    assert_close(passes(x, w, dy), reference.unrounded(x, w, dy), ORDINARY)


def test_rows_and_columns_of_zeros(arrays):
    x, w, dy = arrays
    x[3], x[:, 4], w[5], w[:, 6], dy[7], dy[:, 8] = [0] * 6
    sizes = np.ones((ROWS, 1), x.dtype)
    sizes[3] = 1e12  # It adds nothing to the weights' gradient, and must not set its scales.
    y, (dx, dw) = passes(x, w, dy * sizes)
    assert_close((y, (dx / sizes, dw)), reference.unrounded(x, w, dy), ORDINARY)
    assert not any(np.any(a) for a in (y[3], y[:, 6], dx[7], dx[:, 5], dw[4], dw[:, 8]))
    assert_equal(passes(*map(np.zeros_like, arrays)), (0 * DY, (0 * X, 0 * W)))


@pytest.mark.parametrize("shape", [(16, 32768, 16), (32768, 16, 16), (16, 16, 32768)])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_sums_of_32768_positive_terms(shape, dtype):
    rows, terms, columns = shape
    shapes = (rows, terms), (terms, columns), (rows, columns)
    arrays = [np.abs(normal(*pair, dtype)) for pair in enumerate(shapes)]
    found = passes(*arrays)
    assert_close(found, reference.passes(*arrays), SUM + float(jnp.finfo(dtype).eps))
    assert_close(found, reference.unrounded(*arrays), ORDINARY)


def test_the_longest_sum_without_a_carry_is_at_most_two_percent_short():
    x, w = np.abs(normal(0, (16, 1024), jnp.bfloat16)), np.abs(normal(1, (1024, 16), jnp.bfloat16))
    assert_close(times(x, w), reference.product(x, w), 0.02)


def test_float16_holds_a_result_whose_sum_of_codes_it_could_not():
    ones = np.ones((16, 16), np.float16)
    assert_equal(passes(ones, ones, ones), (16 * ones, (16 * ones, 16 * ones)))


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("operand", range(3))
def test_nan_and_infinity_stay_visible(arrays, operand, value):
    arrays[operand][2, 3] = value
    found, wanted = passes(*arrays), reference.unrounded(*arrays)
    for ours, plain in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert not np.isfinite(np.asarray(ours)[~np.isfinite(plain)]).any()
    assert_equal(np.isfinite(found[0]), np.isfinite(wanted[0]))
    assert_equal(np.isfinite(found[1][0]), np.isfinite(wanted[1][0]))


@pytest.mark.parametrize("shape", [(0, 16, 8), (4, 0, 8), (4, 16, 0)])
def test_empty_arrays(shape):
    rows, terms, columns = shape
    arrays = X[:rows, :terms], W[:terms, :columns], DY[:rows, :columns]
    assert_equal(passes(*arrays), reference.unrounded(*arrays))


@pytest.mark.parametrize(
    ("shapes", "numbers"),
    [
        ([(3, 5, 4, 6), (4, 6, 7)], (((2, 3), (0, 1)), ((), ()))),
        ([(3, 8), (8, 4, 5)], (((1,), (0,)), ((), ()))),
        ([(8, 3), (5, 8)], (((0,), (1,)), ((), ()))),
        ([(3, 2, 4, 6), (6, 5, 4, 2)], (((3, 2), (0, 2)), ((1,), (3,)))),
        ([(8,), (8,)], (((0,), (0,)), ((), ()))),
        ([(3,), (4,)], (((), ()), ((), ()))),
    ],
)
def test_dimension_numbers_mean_what_they_do_in_lax(shapes, numbers):
    """Codes hold these numbers exactly."""
    rng = np.random.default_rng(0)
    a, b = (rng.choice(np.float32([-4, -1, 0, 2, 4]), shape) for shape in shapes)
    ours, plain = (
        functools.partial(dot, dimension_numbers=numbers)
        for dot in (jaxops.fp8_dot_general, jax.lax.dot_general)
    )
    dy = rng.integers(-4, 5, jax.eval_shape(plain, a, b).shape).astype(np.float32)
    both = jax.jit(value_and_gradients, static_argnums=0)
    assert_close(both(ours, dy, a, b), both(plain, dy, a, b), SUM)


def test_dtypes():
    x = X.astype(jnp.bfloat16)
    y, (dx, dw) = passes(x, W, DY)
    assert (y.dtype, dx.dtype, dw.dtype) == (np.float32, jnp.bfloat16, np.float32)
    assert_close(dw, reference.gradients(x, W, DY)[1], SUM)
    w = W.astype(jnp.bfloat16)
    y = times(x, w, preferred_element_type=jnp.float32)
    assert y.dtype == np.float32
    assert_close(y, reference.product(x, w), SUM)


def test_only_codes_and_scales_are_saved():
    saved = jax.tree.leaves(jax.eval_shape(lambda x, w: jax.vjp(times, x, w)[1], X, W))
    large = [a for a in saved if a.size > max(ROWS, TERMS)]
    assert sorted(a.size for a in large) == [W.size, X.size]
    assert {a.dtype for a in large} == {np.dtype(jnp.float8_e4m3fn)}


def in_scan(x, w):
    return jax.lax.scan(lambda _, w: (None, jax.checkpoint(times)(x, w)), None, w[None])[1][0]


def mapped(x, w):
    return jax.vmap(times, (0, None))(x.reshape(4, -1, TERMS), w).reshape(ROWS, -1)


@pytest.mark.quick
@pytest.mark.parametrize("function", [in_scan, mapped])
def test_transformations_keep_the_recipe(function):
    found = jax.jit(functools.partial(value_and_gradients, function))(DY, X, W)
    assert_close(found, reference.passes(X, W, DY), SUM)


def test_vmap_over_the_weights_and_per_example_gradients():
    ws, xs, dys = np.stack([W, W[::-1] * 1e-9]), X.reshape(2, -1, TERMS), DY.reshape(2, -1, COLUMNS)
    for axes, arrays in [((None, 0, None), (X, ws, DY)), ((0, None, 0), (xs, W, dys))]:
        found = jax.vmap(passes, axes)(*arrays)
        for i in range(2):
            item = [a if axis is None else a[i] for a, axis in zip(arrays, axes, strict=True)]
            assert_close(jax.tree.map(lambda a, i=i: a[i], found), reference.passes(*item), SUM)


@pytest.mark.filterwarnings("ignore:.*forward mode")
def test_forward_mode_and_second_derivatives():
    tangents = normal(3, X.shape), normal(4, W.shape)
    y, change = jax.jit(functools.partial(jax.jvp, times))((X, W), tangents)
    assert_close(y, reference.product(X, W), SUM)
    assert_close(change, f64(tangents[0]) @ W + f64(X) @ tangents[1], ORDINARY)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        jax.eval_shape(jax.hessian(lambda w: (times(X, w) ** 2).sum()), W)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"lhs.*int32"):
        times(X.astype(np.int32), W)
    with pytest.raises(TypeError, match="contracting dimensions"):
        times(X, W[1:])
    with pytest.raises(TypeError, match="preferred_element_type must be a float"):
        times(X, W, preferred_element_type=jnp.int32)
