"""Times Llama's step with each form of its state, and updates docs/optimizer.md."""

import argparse
import dataclasses
import functools
import json
import re
import statistics
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxops.optax
from benchmarks import measure, report
from benchmarks.case import on_gpu
from benchmarks.measure import Record
from benchmarks.models import steps, tables
from benchmarks.models.__main__ import LARGE_BLOCKS, LLAMA
from benchmarks.models.workload import Variant, Workload
from benchmarks.suites.optimizer import through_update

RESULTS = Path(__file__).with_suffix(".json")
PAGE = Path(__file__).parents[2] / "docs" / "optimizer.md"
STEPS_A_ROUND = 3


class Form(NamedTuple):
    """`moments` is None for float32 parameters and `optax.adamw`. Otherwise they are bfloat16."""

    moments: Any = None
    fused: bool = True
    variant: Variant = Variant("jaxops")


BFLOAT16 = {"bfloat16 moments, `step`": Form("bfloat16")}
CODED = {"8-bit moments, `step`": Form("8bit")}
MODELS: dict[str, tuple[Workload, dict[str, Form]]] = {
    "Llama-1B, 4 x 2048": (
        LLAMA,
        {
            "float32, `optax.adamw`": Form(fused=False),
            **BFLOAT16,
            "bfloat16 moments, `update`": Form("bfloat16", fused=False),
            **CODED,
            "bfloat16 moments, `step`, fp8": Form("bfloat16", variant=Variant("jaxops", fp8=True)),
            "the same, with the head in fp8": Form(
                "bfloat16", variant=Variant("jaxops", fp8=True, fp8_head=True)
            ),
        },
    ),
    "Llama-8B, 1 x 4096": (
        dataclasses.replace(LARGE_BLOCKS, batch=1, vocabulary=128256, layers=32, tied=False),
        CODED,
    ),
}


def functions(workload: Workload, form: Form) -> tuple[Any, Any]:
    """What makes the state, and the step: `(state, batch) -> (state, loss)`."""
    tx: Any = steps.OPTIMIZER
    if form.moments:
        tx = jaxops.optax.adamw(1e-4, key=0, moments=form.moments)

    def make_state() -> Any:
        params = steps.make_state(workload)[0]
        params = optax.tree.cast(params, jnp.bfloat16 if form.moments else jnp.float32)
        return params, tx.init(params)

    def step(state: Any, batch: Any) -> Any:
        params, moments = state
        model = workload.model(form.variant)
        loss, grads = jax.value_and_grad(lambda p: model.apply({"params": p}, *batch))(params)
        return (tx.step if form.fused else through_update(tx))(grads, moments, params), loss

    return make_state, step


def compile_forms(workload: Workload, forms: Mapping[str, Form]) -> dict[str, steps.Programs]:
    def finish(lowered: jax.stages.Lowered) -> steps.Step:
        return steps.Step(lowered.compile(), 0.0)

    programs = {}
    with ThreadPoolExecutor() as pool:
        for name, form in forms.items():
            make_state, step = functions(workload, form)
            maker = jax.jit(make_state).lower()
            lowered = jax.jit(step, donate_argnums=0).lower(maker.out_info, workload.make_batch())
            future = pool.submit(finish, lowered)
            programs[name] = steps.Programs(pool.submit(maker.compile), {name: future})
    return programs


def time_forms(workload: Workload, programs: Mapping[str, steps.Programs]) -> Record:
    """The forms take turns, because a GPU at its power limit slows as it warms up."""
    results: Record = {}
    timers = {}
    for name, own in programs.items():
        trainer, step = steps.Trainer(workload, own), own.steps[name].result()
        memory = step.run.memory_analysis()
        results[name] = {
            "first_loss": trainer.train(step, 1),
            "state": memory and memory.alias_size_in_bytes,
            "temporaries": memory and memory.temp_size_in_bytes,
        }
        timers[name] = trainer, step
    rounds = [
        {
            name: trainer.milliseconds(step, STEPS_A_ROUND)
            for name, (trainer, step) in timers.items()
        }
        for _ in range(1 + steps.ROUNDS)
    ]
    for name, (trainer, step) in timers.items():
        times = [row[name] for row in rounds[1:]]
        last = trainer.train(step, 1)
        results[name] |= {"ms": statistics.median(times), "rounds": times, "last_loss": last}
    run = {**measure.environment(), "timer": "wall time"}
    return run | {"flops": 6 * workload.multiply_adds(), "variants": results}


def paragraphs(runs: Mapping[str, Record]) -> list[str]:
    columns = ["step, ms", "speed", "of peak", "state, GiB", "temporaries, GiB"]
    rows = [["model", "optimizer", *columns], ["---"] * 2 + ["---:"] * len(columns)]
    for model, run in runs.items():
        first, *others = (result["ms"] for result in run["variants"].values())
        peak = tables.PEAK_TFLOPS.get(run["device"])
        for name, result in run["variants"].items():
            ms = result["ms"]
            speed = f"{first / ms:.3f}x" if others else ""
            share = f"{run['flops'] / ms / 1e9 / peak:.0%}" if peak else ""
            sizes = (f"{result[kind] / 2**30:.1f}" for kind in ("state", "temporaries"))
            rows.append([model, name, f"{ms:.1f}", speed, share, *sizes])
    conditions = {f"{run['date']}: {run['device']}, JAX {run['jax']}" for run in runs.values()}
    heading = f"`python -m benchmarks.models.states` on {'; '.join(sorted(conditions))}."
    return [heading, report.markdown(rows)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.states", description=__doc__)
    add = parser.add_argument
    add("--only", default="", metavar="REGEX", help="run the matching models")
    add("--report", action="store_true", help="time nothing: remake the page's table")
    args = parser.parse_args(argv)
    runs = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    if not args.report:
        if not (titles := list(filter(functools.partial(re.search, args.only), MODELS))):
            parser.error(f"--only {args.only!r} matches none of {'; '.join(MODELS)}")
        if not on_gpu():
            parser.error("these models need a GPU, and JAX found none")
        for title in titles:
            workload, forms = MODELS[title]
            runs[title] = time_forms(workload, compile_forms(workload, forms))
            RESULTS.write_text(json.dumps(runs, indent=1) + "\n")
    print(*paragraphs(runs), sep="\n\n")
    report.replace_results(PAGE, paragraphs(runs))


if __name__ == "__main__":
    main()
