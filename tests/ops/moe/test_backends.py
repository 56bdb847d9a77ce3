"""`moe` and `ragged_dot` in bfloat16 on every backend, at sizes that span several tiles."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._ops.ragged_dot import hopper, support
from tests.helpers import assert_close, assert_equal
from tests.ops.moe import cases, grouped
from tests.ops.moe.cases import choices, expected, inputs, jitted, passes

BF16 = jnp.bfloat16
CLAMPED = jaxops.Activation("clamped_swiglu", limit=1.5)


def times_matrices(left, right, groups, transpose):
    matrices = right.at[groups].get(mode="fill", fill_value=np.nan)
    found = left.reshape(len(groups), -1, left.shape[1]) @ (matrices.mT if transpose else matrices)
    return found.reshape(len(left), -1)


def over_rows(left, right, bounds):
    rows = jnp.arange(len(left))[:, None]
    own = (rows >= bounds[:-1, None, None]) & (rows < bounds[1:, None, None])
    return jnp.where(own, left, 0).mT @ jnp.where(own, right, 0)


@pytest.fixture(autouse=True)
def kernels_on_a_cpu(monkeypatch):
    """There jnp stands in for Pallas's two kernels, so that all round them is tested."""
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(support, "check_kernel", lambda *_: None)
        monkeypatch.setattr(hopper, "times_matrices", times_matrices)
        monkeypatch.setattr(hopper, "over_rows", over_rows)


def layer(tokens, count, k, sizes, **options):
    """Kernels of unit gain, and float32 routing weights and biases."""
    arrays, dy = inputs(tokens, count, k, sizes, **options)
    for name in {"up", "gate", "down"} & arrays.keys():
        arrays[name] *= 3 / arrays[name].shape[1] ** 0.5
    narrow = {
        name: arrays[name].astype(BF16) for name in {"x", "up", "gate", "down"} & arrays.keys()
    }
    return arrays | narrow, dy.astype(BF16)


def agree(found, wanted):
    assert_close(found, wanted, 2 * 2.0**-7, floor=0.5)


def test_any_routing_with_biases_and_dropout(backend):
    tokens, count, k = (3, 67), 5, 3
    arrays, dy = layer(tokens, count, k, (72, 264, 136))
    options = dict(activation="silu", rate=0.25, offset=7)
    run = jitted(**options, backend=backend)
    same = [np.full((*tokens, k), e, np.int32) for e in (-1, 3)]
    for experts in *same, *(choices(seed, tokens, count, k) for seed in range(3)):
        agree(found := run(arrays, experts, dy), expected(arrays, experts, dy, **options))
    assert_equal(run(arrays, experts, dy), found)

    # No NaN leaves its token and its experts, and none comes from a choice of no expert.
    experts[experts == 2], experts[1, 4], experts[0, 0] = -1, -1, [1, 1, -1]
    arrays["weights"][experts < 0] = arrays["x"][1, 4] = dy[1, 4] = dy[0, 0] = np.nan
    for name in "up", "gate", "down", "up_bias", "down_bias":
        arrays[name][2] = np.inf
    y, gradients = run(arrays, experts, dy)
    assert np.isfinite(y).all()
    for name, x in gradients.items():
        by_token = name in ("x", "weights")
        spoiled = np.isnan(x).reshape(3 * 67 if by_token else count, -1).any(1)
        assert np.flatnonzero(spoiled).tolist() == [0 if by_token else 1], name

    experts[2, 5, 1] = count
    assert np.argwhere(np.isnan(run(arrays, experts, dy)[0]).all(-1)).tolist() == [[2, 5]]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "count", "k", "sizes", "kind", "options"),
    [
        (700, 3, 2, (520, 384, 264), dict(biases=False), dict(activation="silu")),
        (150, 40, 5, (64, 128, 64), dict(gated=False), dict(activation="gelu", rate=0.5)),
        (9, 1024, 32, (16, 24, 8), dict(gated=False, biases=False), dict(activation="sigmoid")),
        (1, 4, 1, (40, 48, 56), {}, dict(activation="gelu_exact")),
        (150, 2, 2, (24, 1544, 16), dict(biases=False), dict(activation="silu")),
    ],
    ids=["swiglu", "plain", "limits", "one-token", "too-wide-to-gather"],
)
def test_other_layers(backend, tokens, count, k, sizes, kind, options):
    arrays, dy = layer((tokens,), count, k, sizes, **kind)
    experts = np.random.default_rng(0).integers(0, count, (tokens, k), np.int32)
    found = jitted(**options, backend=backend)(arrays, experts, dy)
    agree(found, expected(arrays, experts, dy, **options))


@pytest.mark.gpu
def test_the_clamp_and_the_kinks(backend):
    """Products of small integers are exact, so no rounding moves one across a kink."""
    arrays, dy = layer((140,), 3, 2, (24, 72, 40), biases=False)
    arrays["x"] = np.sign(arrays["x"])
    arrays["up"], arrays["gate"] = (np.sign(arrays[name]) / BF16(4) for name in ("up", "gate"))
    experts = choices(1, (140,), 3, 2)
    clamped = functools.partial(cases.clamped_swiglu, limit=1.5)
    for ours, theirs in (CLAMPED, clamped), ("squared_relu", "squared_relu"):
        found = jitted(activation=ours, backend=backend)(arrays, experts, dy)
        agree(found, expected(arrays, experts, dy, theirs))


@pytest.mark.parametrize(("rows", "groups", "widths"), [(700, 6, (72, 264)), (9, 30, (136, 8))])
def test_ragged_dot(backend, rows, groups, widths):
    arrays = grouped.inputs(rows, groups, *widths, BF16)
    run = jax.jit(functools.partial(grouped.passes, backend=backend))
    for sizes in np.zeros(groups, np.int32), *grouped.some_sizes(rows, groups, 12):
        wanted = grouped.expected(*arrays, sizes)
        assert_equal(run(*arrays, sizes), tuple(x.astype(BF16) for x in wanted))


def test_each_backend_states_its_limits(monkeypatch):
    monkeypatch.undo()
    experts = np.zeros((5, 2), np.int32)

    def explain(sizes, dtype=BF16, **options):
        arrays, dy = inputs((5,), 2, 2, sizes, dtype=dtype)
        function = functools.partial(passes, **options)
        return [(c.op, c.backend) for c in jaxops.explain(function, arrays, experts, dy)]

    assert explain((8, 16, 24)) == [("moe", "cuda"), ("moe_backward", "cuda")]
    assert explain((8, 17, 24)) == [("moe", "pallas"), ("moe_backward", "pallas")]
    assert explain((8, 16, 24), jnp.float16) == [("moe", "xla"), ("moe_backward", "xla")]
    with pytest.raises(NotImplementedError, match="need bfloat16, got float16"):
        explain((8, 16, 24), jnp.float16, backend="pallas")
    with pytest.raises(NotImplementedError, match="multiples of 8"):
        explain((8, 17, 24), backend="cuda")
