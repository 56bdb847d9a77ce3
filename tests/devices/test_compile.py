"""Every op, and a decoder's step, compiled for four H100s."""

import functools
import inspect
import math
import re

import jax
import pytest

import jaxops
import jaxops.optax
from tests.devices import h100, ops, table
from tests.devices.programs import DEVICES, MANUAL, MODES

FP8 = [name for name in table.CASES if name.startswith("fp8")]
# Collectives stay apart, so that they can be counted. cuBLAS's products take no time to compile.
OPTIONS = h100.OPTIONS | {
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_all_gather_combine_threshold_bytes": 1,
    "xla_gpu_all_reduce_combine_threshold_bytes": 1,
    "xla_gpu_collective_permute_combine_threshold_bytes": 1,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 1,
}


@pytest.fixture(autouse=True)
def fused_products():
    with jaxops.config(product_kernels="all"):
        yield


def compiled(program):
    return program.lower(h100.devices(DEVICES)).compile(OPTIONS)


def transfers(program):
    """The kind of each collective, the elements that it gives a device, and their type."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return [
        (
            kind,
            sum(
                math.prod(map(int, re.findall(r"\d+", dims)))
                for dims in re.findall(r"\[.*?\]", types)
            ),
            types,
        )
        for types, kind in re.findall(rf" = (.*?) ({kinds})(?:-done)?\(", program.as_text())
    ]


def collectives(program):
    return [(kind, n) for kind, n, _ in transfers(program)]


@functools.cache
def plain_collectives(name, manual):
    if table.CASES[name].plain is None:
        return []
    return collectives(compiled(ops.program("pmap" if manual else "Auto", [name], plain=True)))


@pytest.mark.h100
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", [name for name in table.CASES if name not in FP8])
def test_an_op_has_its_kernels_and_no_more_collectives_than_the_plain_expression(name, mode):
    case, program = table.CASES[name], compiled(ops.program(mode, [name]))
    assert set(case.kernels.split()) <= set(h100.kernels(program))
    found, size = collectives(program), case.operands[0][0].size
    most = case.packed * size // DEVICES
    assert all(n <= most for kind, n in found if kind == case.exchange), found
    if ours := [(kind, n) for kind, n in found if kind != case.exchange]:
        plain = plain_collectives(name, mode in MANUAL)
        assert len(ours) <= len(plain), (ours, plain)
        # A kernel may exchange a few more statistics of each row, all in one collective.
        statistics = size // 32
        assert sum(n for _, n in ours) <= sum(n for _, n in plain) + statistics, (ours, plain)


@pytest.mark.h100
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", FP8)
def test_fp8_has_its_kernels_and_exchanges_only_scales_besides(name, mode):
    """FSDP gathers the weights' codes for each pass, in the bytes of one 16-bit array."""
    program = compiled(ops.program(mode, [name]))
    assert set(table.CASES[name].kernels.split()) <= set(h100.kernels(program))
    # Each array that is cast has a factor for each row.
    scales = table.BATCH * table.LENGTH * (1 if name == "fp8" else 4)
    words = sum(n / 2 if "f8" in types else n for _, n, types in transfers(program))
    assert words <= sum(n for _, n in plain_collectives(name, mode in MANUAL)) + scales


@pytest.mark.h100
def test_the_definition_of_fp8_has_the_tensor_cores():
    with jaxops.config(backend="xla"):
        text = compiled(ops.program("Auto", ["fp8"])).as_text()
    products = [line for line in text.splitlines() if "$lt$matmul$f8" in line]
    assert len(products) == 3
    assert all('"HIGHEST"' in line for line in products)  # Otherwise the sums keep 14 bits.


@pytest.mark.h100
@pytest.mark.parametrize(("mode", "layout"), [("Explicit", "tensor"), ("Auto", "fsdp")])
def test_a_step_has_its_kernels_and_gathers_only_parameters(mode, layout):
    from tests.devices import decoder  # The ops are also compiled where Flax cannot be imported.

    program = compiled(decoder.program(mode, layout))
    wanted = table.NORM, table.ATTENTION, table.HIDDEN_LAYER, table.HEAD, "rotary"
    assert set(" ".join(wanted).split()) <= set(h100.kernels(program))
    parameters = sum(x.size for x in jax.tree.leaves(decoder.model()[1]))
    gathered = sum(n for kind, n in collectives(program) if kind == "all-gather")
    assert gathered <= (2 * parameters if layout == "fsdp" else 0)  # Once for each pass.


def test_the_table_calls_every_op():
    source = inspect.getsource(table)
    for module in jaxops, jaxops.sparsify, jaxops.optax:
        for name in module.__all__:
            op = getattr(module, name)
            if inspect.isfunction(op) and "backend" in inspect.signature(op).parameters:
                assert re.search(rf"\b{name}[(,]", source), f"Add {name} to {table.__file__}"
