"""fp8 on several devices has the scales and the masks of one."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxops
from tests.helpers import assert_close, normal, small_integers, value_and_gradients
from tests.ops.fp8.reference import whole

KEY = np.uint32([1, 2])
# With these, the first sums are exact in any order. A shard of a line may lack its largest element.
X, DY = whole(0, (8, 6, 16)), small_integers(1, (8, 6, 16))
UP, GATE = (whole(seed, (16, 32)) for seed in (2, 3))
DOWN = small_integers(4, (32, 16))
LABELS = np.random.default_rng(5).integers(32, size=(8, 6), dtype=np.int32)
BOTH = "a", "b"
LAYOUTS = {  # of x, the first kernels and the last
    "fsdp": (P(BOTH), P(BOTH), P(None, BOTH)),
    "tensor": (P("a"), P("a", "b"), P("b", "a")),
    "terms": (P("a", None, "b"), P("b"), P()),
}


def mlp(x, up, gate, down, **options):
    dropout = dict(dropout_rate=0.5, dropout_key=KEY)
    return jaxops.mlp(
        x, up, down, gate=gate, activation="relu", quantize="fp8", **dropout, **options
    )


def head(x, kernel):
    return jaxops.linear_cross_entropy(x, kernel, LABELS, quantize="fp8")


def passes(function, *arrays):
    return jax.jit(functools.partial(value_and_gradients, function))(*arrays)


@functools.cache
def alone():
    return passes(mlp, DY, X, UP, GATE, DOWN)


def mesh_of(cpus, axes):
    return Mesh(np.reshape(cpus[:4], (2, 2)), BOTH, axis_types=(axes,) * 2)


def placed(mesh, arrays, specs):
    return jax.device_put(arrays, [NamedSharding(mesh, spec) for spec in specs])


@pytest.mark.parametrize(
    ("layout", "axes"),
    [*((layout, AxisType.Explicit) for layout in LAYOUTS), ("tensor", AxisType.Auto)],
)
def test_mlp(cpus, layout, axes):
    wanted, mesh, (x, up, down) = alone(), mesh_of(cpus, axes), LAYOUTS[layout]
    arrays = placed(mesh, [DY, X, UP, GATE, DOWN], [P(x[0]), x, up, up, down])
    with jax.set_mesh(mesh):
        assert_close(passes(mlp, *arrays), wanted, 1e-5)


def moe(x, up, gate, down):
    choices = LABELS[..., None] % np.int32([4, 5]) - 1, np.full((*LABELS.shape, 2), 0.5, np.float32)
    options = dict(activation="relu", dropout_rate=0.5, dropout_key=KEY, quantize="fp8")
    return jaxops.moe(x, *choices, up, down, gate=gate, **options)


@pytest.mark.parametrize(("axes", "experts"), [(AxisType.Explicit, "a"), (AxisType.Auto, None)])
def test_moe_with_its_hidden_units_split(cpus, axes, experts):
    """Split experts make their hidden layer again. Others have saved it."""
    arrays = [DY, X, *(np.stack([np.roll(w, e, 0) for e in range(4)]) for w in (UP, GATE, DOWN))]
    wanted, mesh = passes(moe, *arrays), mesh_of(cpus, axes)
    specs = P("a"), P("a"), P(experts, None, "b"), P(experts, None, "b"), P(experts, "b")
    with jax.set_mesh(mesh):
        assert_close(passes(moe, *placed(mesh, arrays, specs)), wanted, 1e-3)


def test_data_parallelism_by_hand(cpus):
    """The weights' gradients have each shard's own scales, which changes only the least codes."""
    function = jax.shard_map(
        functools.partial(mlp, shard_spec=P(BOTH)),
        mesh=mesh_of(cpus, AxisType.Auto),
        in_specs=(P(BOTH), P(), P(), P()),
        out_specs=P(BOTH),
    )
    assert_close(passes(function, DY, X, UP, GATE, DOWN), alone(), 1e-3)


@pytest.mark.parametrize("axes", [AxisType.Explicit, AxisType.Auto])
def test_head(cpus, axes):
    """Each shard has its own scales, which changes only the least codes."""
    arrays, mesh = [normal(0, X.shape), UP / 16], mesh_of(cpus, axes)
    wanted = passes(head, np.float32(1), *arrays)
    with jax.set_mesh(mesh):
        found = passes(head, np.float32(1), *placed(mesh, arrays, LAYOUTS["tensor"][:2]))
    assert_close(found, wanted, 1e-3)
