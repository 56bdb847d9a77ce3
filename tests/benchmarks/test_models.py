"""The step benchmark: its variants compute the same, and its results are reported."""

import json

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import report
from benchmarks.models import __main__ as command
from benchmarks.models import decoder, kernels, steps, tables, transformer
from benchmarks.models.workload import Variant

pytestmark = pytest.mark.usefixtures("quick_compiles")

TINY = dict(batch=2, length=16, vocabulary=50, layers=2, width=32, heads=2, dtype=jnp.float32)
DECODER = TINY | dict(key_heads=1, head_size=8, hidden=48)
WORKLOADS = {
    "gpt2": transformer.Config(**TINY),
    "bert": transformer.Config(**TINY, predicted=3, padded=True),
    "llama": decoder.Config(**DECODER, scan=True),
    "qwen": decoder.Config(**DECODER, head_norms=True),
    # With four choices of five, the stock layer has room for every token.
    "granite": decoder.Config(**DECODER | {"layers": 1}, experts=5, k=4),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_variants_agree_without_dropout(name):
    workload = WORKLOADS[name]
    params, batch = jax.jit(lambda: steps.make_state(workload)[0])(), workload.make_batch()

    def loss_and_gradients(kind):
        model = workload.model(Variant(kind))
        return jax.jit(jax.value_and_grad(lambda p: model.apply({"params": p}, *batch)))(params)

    with jax.default_matmul_precision("highest"):
        ours, stock = map(loss_and_gradients, ["jaxops", "flax"])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), ours, stock)


@pytest.mark.parametrize("name", ["gpt2", "bert", "qwen"])
def test_the_count_of_work_is_that_of_the_products(name):
    workload = WORKLOADS[name]
    model, batch = workload.model(Variant("flax")), workload.make_batch()
    params = jax.eval_shape(lambda: steps.make_state(workload)[0])

    def count(jaxpr):
        total = sum(map(count, jax.extend.core.subjaxprs(jaxpr)))
        for product in (e for e in jaxpr.eqns if e.primitive.name == "dot_general"):
            (summed, _), _ = product.params["dimension_numbers"]
            depth = np.prod([product.invars[0].aval.shape[axis] for axis in summed])
            total += product.outvars[0].aval.size * depth
        return total

    # A causal model is credited with half of its two products of scores.
    hidden = 2 * 2 * 16 * 16 * dict(gpt2=32, bert=0, qwen=16)[name]
    found = count(jax.make_jaxpr(model.apply)({"params": params}, *batch).jaxpr)
    assert workload.multiply_adds() == found - hidden


def test_a_run_reports_each_variant_and_outlives_one_that_fails(monkeypatch):
    def lower(workload, variant):
        return (lambda: 1 / 0) if variant.attention == "cudnn" else real(workload, variant)

    real = steps._lower
    monkeypatch.setattr(steps, "_lower", lower)
    monkeypatch.setattr(steps, "ROUND_SECONDS", 0.01)
    workload = decoder.Config(**DECODER | {"layers": 1})
    *_, run = command.run_all({"Tiny": command.Model(workload, command.WITHOUT_DROPOUT)}, None)

    ours, stock, _ = json.loads(json.dumps(run))["models"]["Tiny"]["variants"].values()
    assert ours["last_loss"] < ours["first_loss"] == pytest.approx(np.log(50), abs=0.1)
    assert len(ours["rounds"]) == steps.ROUNDS and "ZeroDivisionError" in stock["error"]
    table = tables.paragraphs(run)[1]
    assert f"| jaxops | {ours['ms']:.1f} | 1.00x |" in table and "attention | failed |" in table


def test_the_page_has_the_steps_with_and_without_the_extension(tmp_path, monkeypatch):
    written = command.PAGE.read_text()
    monkeypatch.setattr(command, "PAGE", tmp_path / "page.md")
    command.PAGE.write_text(f"{report.START}{report.END}")
    command.write_page()
    full, pure = command.PAGE.read_text().split("### Without the extension")
    assert "Llama-1B" in full and "`pallas`" in pure and "GPT-2 small" in pure
    assert command.PAGE.read_text() in written


def test_a_saved_run_replaces_only_the_models_that_it_timed(tmp_path):
    path = tmp_path / "results.json"
    path.write_text("[]")
    runs = [dict(date=i, models=dict.fromkeys(x, i)) for i, x in enumerate(["a", "bc", "ac"])]
    for run in runs:
        command.save(run, path)
    assert json.loads(path.read_text()) == [runs[2], dict(date=1, models={"b": 1})]


def test_kernels_are_sorted_into_kinds():
    program = """
      %loop_add_fusion.2 = f32[8] fusion(%a), metadata={op_name="jit(step)/optimizer/add"}
      %loop_add_fusion.3 = f32[8] fusion(%a), metadata={op_name="jit(step)/jvp(Decoder)/add"}
    """
    step = {
        "void jaxops::attention::sm90::(anonymous namespace)::forward<64>(Problem)": 1,
        "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT": 2,
        "gemm_fusion_dot_3": 4,
        "void jaxops::norm::forward<8>(Rows)": 8,
        "loop_add_fusion_2": 16,
        "loop_convert_fusion_1": 32,
        "loop_convert_fusion": 64,
        "input_reduce_fusion_7": 128,
        "loop_add_fusion_3": 256,
        "sum_over_keys_mosaic_gpu_kernel": 512,
        "summed_rows_mosaic_gpu_kernel": 1024,
        "void jaxops::fp8::rows_kernel<Arrays>(RowCast)": 2048,
    }
    found = kernels.summarize(list(step.items()) * kernels.STEPS, program)
    assert found["loop_convert_fusion"] == {"launches": 2, "ms": 96}
    assert list(kernels.by_kind(found).values()) == [513, 6, 2048, 1032, 16, 96, 128, 256]
