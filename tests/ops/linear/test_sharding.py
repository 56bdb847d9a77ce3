"""linear and mlp on several devices: the results of one, with the plain expression's traffic."""

import collections
import dataclasses
import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxops
from jaxops._core import checks
from tests.helpers import assert_equal, f64, value_and_gradients
from tests.ops.linear.cases import call, exact, passes

SIZES = (8, 6), 8, 32, 8
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
TENSOR = dict(up=P(None, "b"), up_bias=P("b"), down=P("b"))
LAYOUTS = {
    "data": dict(x=P(("a", "b"))),
    "fsdp": dict(x=P(("a", "b")), up=P(("a", "b")), down=P(None, ("a", "b"))),
    "tensor": dict(TENSOR, x=P("a")),
    "both": dict(TENSOR, x=P("a"), up=P("a", "b"), down=P("b", "a")),
    "terms": dict(x=P("a", None, "b"), up=P("b")),
}


def specs_of(layout, arrays):
    return {name: LAYOUTS[layout].get(name.replace("gate", "up"), P()) for name in arrays}


def stock(arrays):
    h = arrays["x"] @ arrays["up"] + arrays["up_bias"]
    if "gate" in arrays:
        return h * jax.nn.relu(arrays["x"] @ arrays["gate"] + arrays["gate_bias"]) @ arrays["down"]
    return jax.nn.relu(h) @ arrays["down"] if "down" in arrays else jax.nn.relu(h)


def traffic(compiled):
    """The elements that each kind of collective returns."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    found = collections.Counter()
    for types, kind in re.findall(rf"= (.*) ({kinds})\(", compiled.as_text()):
        shapes = re.findall(r"\[([\d,]+)\]", types)
        found[kind] += sum(np.prod(list(map(int, shape.split(",")))) for shape in shapes)
    return found


@pytest.mark.parametrize(
    ("kind", "layout", "axes", "backend"),
    [
        ("gated", "data", AUTO, "pallas"),
        ("plain", "fsdp", AUTO, "pallas"),
        ("gated", "tensor", AUTO, "pallas"),
        ("gated", "both", AUTO, None),
        ("linear", "both", AUTO, "pallas"),
        ("linear", "terms", AUTO, "pallas"),
        ("linear", "terms", EXPLICIT, None),
        ("linear", "fsdp", EXPLICIT, None),
        ("plain", "tensor", EXPLICIT, None),
        ("gated", "both", EXPLICIT, None),
        ("gated", "both", AUTO, "pallas"),
        ("plain", "both", EXPLICIT, "pallas"),
        ("linear", "terms", EXPLICIT, "pallas"),
    ],
)
def test_meshes(cpus, kind, layout, axes, backend):
    """Pallas runs shard by shard, as CUDA does."""
    dy, arrays, wanted = exact(kind, SIZES)
    specs = specs_of(layout, arrays)
    out = P(specs["x"][0], None, (*specs["up"], None, None)[1] if kind == "linear" else None)

    def compiled(function, axes):
        mesh = Mesh(np.reshape(cpus[:4], (2, 2)), tuple("ab"), axis_types=(axes,) * 2)
        shardings = jax.tree.map(functools.partial(NamedSharding, mesh), (out, specs))
        args = jax.device_put((dy, arrays), shardings)
        with jax.set_mesh(mesh):
            program = jax.jit(function, out_shardings=shardings).lower(*args).compile()
            return program(*args), traffic(program)

    def stock_passes(dy, arrays):
        y, (gradients,) = value_and_gradients(stock, dy, arrays)
        return y, gradients

    with jaxops.config(product_kernels=backend and "all"):
        found, ours = compiled(passes("relu", 0.5, backend=backend), axes)
    assert_equal(found, wanted)
    assert ours.total() <= compiled(stock_passes, AUTO)[1].total()


def test_tensor_parallelism_by_hand(cpus):
    dy, arrays, wanted = exact("gated", SIZES)
    mesh, specs = Mesh(np.reshape(cpus[:4], (2, 2)), tuple("ab")), specs_of("tensor", arrays)

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(specs,), out_specs=P("a"))
    def function(arrays):
        return jax.lax.psum(call("relu", 0.5, shard_spec=P("a", None, "b"))(arrays), "b")

    y, (gradients,) = jax.jit(functools.partial(value_and_gradients, function))(dy, arrays)
    assert_equal((y, gradients), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "gated"])
def test_the_epilogues_find_each_shards_mask(kind, monkeypatch):
    """The four shards of length and hidden units, one at a time."""
    monkeypatch.setenv("JAXOPS_PRODUCT_KERNELS", "all")
    dy, arrays, (y, gradients) = exact(kind, ((3, 50), 8, 48, 8), jnp.bfloat16)

    def shard(index, dy, arrays):
        options = dataclasses.replace(checks.options("cuda"), counts=(1, 2, 2), index=index)
        with mock.patch.object(checks, "options", lambda *_: options):
            return passes("relu", 0.5)(dy, arrays)

    found_y, found_dx, shard = np.zeros(y.shape), np.zeros(y.shape), jax.jit(shard)
    for i, j in np.ndindex(2, 2):
        rows, units = slice(25 * i, 25 * i + 25), slice(24 * j, 24 * j + 24)
        part = {name: value[..., units] for name, value in arrays.items()}
        part |= dict(x=arrays["x"][:, rows], down=arrays["down"][units])
        value, pulled = shard(np.int32([0, i, j]), dy[:, rows], part)
        found_y[:, rows] += f64(value)
        found_dx[:, rows] += f64(pulled["x"])
    assert_equal((found_y, found_dx), (y, gradients["x"]))
