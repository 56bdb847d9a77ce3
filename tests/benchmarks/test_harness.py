"""The benchmark harness, on tiny cases. Nothing here asserts a speed."""

import functools
import json
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import measure, report, suites
from benchmarks.case import Case, External, InPlace, Sweep, stock_both
from benchmarks.peers import Problem
from benchmarks.peers.resident import Resident
from benchmarks.suites import attention, experts, products
from tests.helpers import lowered_text


def test_both_gives_the_output_and_the_chosen_gradients():
    x, y, cotangent = np.arange(9, dtype=np.float32).reshape(3, 3)
    for function in stock_both(lambda key, x, y: x * x * y, wrt=(1,)):
        output, (dx,) = jax.jit(function)(jax.random.key(0), x, y, cotangent)
        np.testing.assert_array_equal(output, x * x * y)
        np.testing.assert_array_equal(dx, 2 * x * y * cotangent)


def test_a_failing_variant_is_recorded_and_the_rest_are_timed(tmp_path, monkeypatch, capsys):
    def unavailable(x):
        raise NotImplementedError("no such kernel")

    monkeypatch.setattr(measure, "copy_speed", lambda: 1e6)
    monkeypatch.setattr(measure, "milliseconds", lambda f, args: float(f(*args)[0]))
    variants = {
        "jaxops": lambda x: 2 * x,
        "broken": lambda x: x.reshape(5),
        "absent": unavailable,
        "outside": External(lambda: 7.0),
        "stock": [lambda x: 5 * x, lambda x: 3 * x],
    }
    case = Case("tiny", lambda: (jnp.ones(4, jnp.float32),), variants, bytes=1e6)

    assert not command.run_suite("dropout", [case], tmp_path)

    line = "jaxops 2.00 (50%) | broken failed | absent n/a | outside 7.00 (14%) | stock 3.00 (33%)"
    assert f"tiny | {line} | 1.50x" in capsys.readouterr().out
    (saved,) = tmp_path.glob("dropout-*.json")
    run = json.loads(saved.read_text())
    assert run["jax"] == jax.__version__
    assert "reshape" in run["cases"][0]["variants"]["broken"]["error"]


def test_variants_take_turns_and_the_median_round_counts(monkeypatch):
    times = iter([9.0, 1.0, 3.0, 2.0, 4.0, 8.0])
    monkeypatch.setattr(measure, "milliseconds", lambda f, args: next(times))
    case = Case("a", lambda: (jnp.ones(2),), {"jaxops": jnp.sin, "stock": jnp.cos}, rounds=3)
    (record,) = measure.run([case])
    assert {name: v["ms"] for name, v in record["variants"].items()} == {"jaxops": 4, "stock": 2}


def test_a_step_in_place_is_donated_its_state_and_is_not_jitted_again(monkeypatch):
    def milliseconds(function, args):
        assert isinstance(function, jax.stages.Wrapped)  # All else the GPU's profiler would jit.
        first = function.state
        function(*args), function(*args)
        assert first.is_deleted()
        return float(function.state[0])

    monkeypatch.setattr(measure, "milliseconds", milliseconds)
    variant = InPlace(lambda x: 5 * x, lambda state, x: state + x)
    (record,) = measure.run([Case("a", lambda: (jnp.ones(2),), {"jaxops": variant}, rounds=2)])
    assert record["variants"]["jaxops"]["ms"] == 7


def test_resident_peers_start_before_the_timing_and_may_be_absent_or_fail(monkeypatch):
    def outside(needs, program):
        peer = Resident(needs, "-uc", program)
        return External(functools.partial(peer.milliseconds, 4), peer.start)

    started = []
    monkeypatch.setattr(measure, "milliseconds", lambda f, args: len(started))
    variants = {
        "jaxops": jnp.sin,
        "slow": External(lambda: 1.0, lambda: lambda: started.append(True)),
        "counts": outside("json", "print()\nfor n in 1, 2, 3: print(n * int(input()))"),
        "absent": outside("no_such_package", ""),
        "broken": outside("json", "raise ValueError('no kernel')"),
    }
    (record,) = measure.run([Case("a", lambda: (jnp.ones(2),), variants, rounds=3)])
    results = record["variants"]
    assert results["jaxops"]["ms"] == 1 and results["counts"] == {"ms": 8}
    assert results["absent"] == {"unavailable": "no_such_package is not installed"}
    assert "ValueError: no kernel" in results["broken"]["error"]


def test_tokamaxs_layer_is_ours(monkeypatch):
    stand_in = mock.Mock(ragged_dot=jax.lax.ragged_dot)
    monkeypatch.setattr(experts, "import_tokamax", lambda: stand_in)
    *inputs, _, _ = jax.jit(experts.layer("tiny", (16, 16, 8, 4, 2)).inputs)()
    inputs = [np.asarray(x, np.float32) for x in inputs]
    theirs, ours = (
        jax.jit(f, static_argnums=0)(2, *inputs) for f in (experts.tokamax, experts.ours)
    )
    np.testing.assert_allclose(theirs, ours, atol=1e-2 if jax.default_backend() == "gpu" else 1e-5)


def test_the_report_rewrites_only_the_marked_part(tmp_path):
    variants = {"jaxops": {"ms": 2.0, "temporaries": 0}, "stock": {"ms": 5.0, "temporaries": 2**20}}
    case = {"bytes": None, "flops": 4e11, "baseline": "stock", "variants": variants}
    sweep = Sweep("title", "length", 128)._asdict()
    cases = [{**case, "name": "a", "sweep": None}, {**case, "name": "b", "sweep": sweep}]
    run = {"suite": "dropout", **measure.environment(), "copy_speed": 1e6, "cases": cases}
    (tmp_path / "run.json").write_text(json.dumps(run))
    page = tmp_path / "page.md"
    page.write_text(f"before\n{report.START}\nstale\n{report.END}\nafter\n")

    report.write_page(tmp_path, page)

    text = page.read_text()
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text
    assert "| a | 2.00 (200 TFLOP/s) | 5.00 (80 TFLOP/s) | 2.50x | 0.0 / 1.0 |" in text
    for chart in ("charts/run.svg", "charts/run-sweep.svg"):
        assert chart in text and "TFLOP/s" in (tmp_path / chart).read_text()


@pytest.mark.parametrize("suite", suites.names())
def test_a_suite_has_distinct_names_and_traces(suite, monkeypatch):
    monkeypatch.setattr(measure, "CPU_RUNS", 1)
    cases = list(suites.load(suite).cases())
    assert len({case.name for case in cases}) == len(cases)
    ours = [(case, next(iter(case.variants.values()))) for case in cases]
    traced = [pair for pair in ours if not isinstance(pair[1], External)]
    for case, variant in traced[:1] + traced[-1:]:
        function, *_ = measure.functions(variant)
        assert jax.tree.leaves(jax.eval_shape(function, *jax.eval_shape(case.inputs)))
        if isinstance(variant, InPlace):
            inputs = jax.eval_shape(case.inputs)
            state = jax.eval_shape(variant.first, *inputs)
            assert jax.eval_shape(variant.step, state, *inputs) == state
    for variant in [variant for _, variant in ours if isinstance(variant, External)][:1]:
        assert variant.milliseconds() > 0


def test_the_ampere_kernels_are_forced_without_writing_the_environment():
    problem = Problem(1, 128, 1, 64, causal=False, rate=0.1, backward=False)
    x = jnp.zeros(problem.shape, jnp.bfloat16)
    function = functools.partial(attention.attend_sm80, problem)
    with mock.patch.object(os, "putenv") as putenv:
        assert "kernels = 80" in lowered_text(function, "cuda", jax.random.key(0), x, x, x)
    putenv.assert_not_called()


def test_the_products_kernels_are_forced_without_writing_the_environment(monkeypatch):
    monkeypatch.setattr(products, "on_gpu", lambda: True)
    case = products.linear((256, 64, 256))
    inputs = case.inputs()
    with mock.patch.object(os, "putenv") as putenv:
        for name in "all", "separate":
            text = lowered_text(case.variants[name], "cuda", *inputs)
            assert ("jaxops_hidden_layer" in text) == (name == "all")
    putenv.assert_not_called()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["nothing"], "there is no suite 'nothing'"),
        (["dropout", "--only", "("], "takes a regular expression"),
        (["dropout", "--only", "nothing"], "no case has a name that matches"),
    ],
)
def test_bad_arguments(argv, message, capsys):
    with pytest.raises(SystemExit):
        command.main(argv)
    assert message in capsys.readouterr().err
