"""Times the training steps of whole models, and updates docs/training.md."""

import argparse
import dataclasses
import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import measure, report
from benchmarks.case import on_gpu
from benchmarks.curves import chart
from benchmarks.measure import Record
from benchmarks.models import decoder, kernels, steps, tables, transformer
from benchmarks.models.workload import Variant, Workload

RESULTS = Path(__file__).parent / "results.json"
WITHOUT_EXTENSION = RESULTS.with_name("without-extension.json")
CURVES = Path(__file__).parents[1] / "results"
PAGE = Path(__file__).parents[2] / "docs" / "training.md"


class Model(NamedTuple):
    workload: Workload
    variants: dict[str, Variant]
    # A padded batch has no fixed count of useful work, and its profile says little that is new.
    detailed: bool = True


# The first two variants of a model are profiled, and ours in fp8. Ours have the default flags.
WITHOUT_DROPOUT = {
    "jaxops": Variant("jaxops"),
    "stock with cuDNN attention, cuBLAS": Variant("cudnn", cublas=True),
    "stock with cuDNN attention": Variant("cudnn"),
}
WITH_FP8 = WITHOUT_DROPOUT | {"jaxops, fp8": Variant("jaxops", fp8=True)}
STOCK_FP8 = {"stock with cuDNN attention, fp8, cuBLAS": Variant("cudnn", cublas=True, fp8=True)}
WITH_DROPOUT = {
    "jaxops, dropout 0.1": Variant("jaxops", 0.1),
    "stock with cuDNN attention, no dropout, cuBLAS": Variant("cudnn", cublas=True),
    "stock with cuDNN attention, no dropout": Variant("cudnn"),
}
STOCK_DROPOUT = {
    "stock Flax, dropout 0.1": Variant("flax", 0.1),
    "stock with cuDNN attention, dropout 0.1, cuBLAS": Variant("cudnn", 0.1, cublas=True),
}
BERT = transformer.Config(batch=32, length=512, vocabulary=30522, predicted=80)
GPT2 = transformer.Config(batch=16, length=1024, vocabulary=50304)
LLAMA = decoder.Config(
    batch=4,
    length=2048,
    vocabulary=128256,
    layers=16,
    width=2048,
    heads=32,
    key_heads=8,
    head_size=64,
    hidden=8192,
)
LARGE_BLOCKS = dataclasses.replace(
    LLAMA, batch=2, length=4096, vocabulary=16384, layers=6, width=4096, head_size=128, hidden=14336
)
QWEN = decoder.Config(
    batch=4,
    length=4096,
    vocabulary=151936,
    layers=28,
    width=1024,
    heads=16,
    key_heads=8,
    head_size=128,
    hidden=3072,
    head_norms=True,
)
GRANITE = dataclasses.replace(
    QWEN,
    batch=2,
    vocabulary=49152,
    layers=24,
    head_size=64,
    hidden=512,
    head_norms=False,
    experts=32,
    k=8,
)
MODELS = {
    "Llama-1B, 4 x 2048": Model(LLAMA, WITH_FP8),
    "Llama-1B in a scan, 4 x 2048": Model(dataclasses.replace(LLAMA, scan=True), WITHOUT_DROPOUT),
    "Llama-8B's blocks, 2 x 4096": Model(LARGE_BLOCKS, WITH_FP8 | STOCK_FP8),
    "Qwen-0.6B, 4 x 4096": Model(QWEN, WITH_FP8),
    "Granite-1B, 2 x 4096": Model(GRANITE, WITH_FP8),
    "GPT-2 small, 16 x 1024": Model(GPT2, WITH_DROPOUT | STOCK_DROPOUT),
    "BERT-base, 32 x 512": Model(BERT, WITH_DROPOUT | STOCK_DROPOUT),
    "BERT-base, 32 x 512, padded": Model(
        dataclasses.replace(BERT, padded=True), WITH_DROPOUT, detailed=False
    ),
}


def choose(only: str, layers: int | None) -> dict[str, Model]:
    chosen = {}
    for title, (workload, variants, detailed) in MODELS.items():
        if variants := {n: v for n, v in variants.items() if re.search(only, f"{title}: {n}")}:
            workload = dataclasses.replace(workload, layers=layers or workload.layers)
            chosen[title] = Model(workload, variants, detailed)
    return chosen


def run_all(models: Mapping[str, Model], traces: Path | None) -> Iterator[Record]:
    """Yields the results so far after each model's timings, and after each model's profiles."""
    run: Record = {**measure.environment(), "timer": "wall time", "models": {}}
    start = time.perf_counter()

    def say(text: str) -> None:
        print(f"{time.perf_counter() - start:5.0f} s  {text}", flush=True)

    say("Compiling")
    programs = steps.compile_all({model.workload: model.variants for model in models.values()}, say)
    say("Timing")
    for title, (workload, _, detailed) in models.items():
        futures = programs[workload].steps
        results = {n: {"error": repr(f.exception())} for n, f in futures.items() if f.exception()}
        compiled = {name: f.result() for name, f in futures.items() if name not in results}
        results |= steps.measure(steps.Trainer(workload, programs[workload]), compiled)
        run["models"][title] = {
            "layers": workload.layers,
            # The backward pass has two products for each of the forward pass's.
            "flops": 6 * workload.multiply_adds() if detailed else None,
            "variants": {name: results[name] for name in futures},
        }
        for name, result in results.items():
            say(f"{title}: {name}: {result.get('error') or format(result['ms'], '.1f') + ' ms'}")
        yield run

    say("Profiling")  # Afterwards, so that the profiler slows no timing.
    for title, (workload, variants, detailed) in models.items():
        trainer = steps.Trainer(workload, programs[workload])
        chosen = [n for i, (n, v) in enumerate(variants.items()) if i < 2 or (v.fused and v.fp8)]
        for name in chosen if detailed else []:
            if not (future := programs[workload].steps[name]).exception():
                folder = traces and traces / re.sub(r"\W+", "-", f"{title} {name}")
                found = kernels.profile(trainer, future.result(), folder)
                run["models"][title]["variants"][name]["kernels"] = found
        yield run
    say("Done")


def save(run: Record, path: Path) -> None:
    """Adds a run to those saved there, which lose the models that it has timed."""
    runs = [run]
    for older in json.loads(path.read_text()):
        if kept := {title: x for title, x in older["models"].items() if title not in run["models"]}:
            runs.append(older | {"models": kept})
    path.write_text(json.dumps(runs, indent=1) + "\n")


def write_page() -> None:
    full, pure = (
        [paragraph for run in json.loads(path.read_text()) for paragraph in tables.paragraphs(run)]
        for path in (RESULTS, WITHOUT_EXTENSION)
    )
    report.replace_results(PAGE, [*full, *tables.WITHOUT_EXTENSION, *pure])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add, alone = parser.add_argument, ", and leave the docs alone"
    add("--only", default="", metavar="REGEX", help="run the matching rows; save whole models")
    add("--layers", type=int, metavar="N", help=f"cut the models down to N blocks{alone}")
    add("--out", type=Path, metavar="FILE", help=f"save the JSON there{alone}")
    add("--traces", type=Path, metavar="DIR", help="keep the profiler's traces there")
    add("--report", action="store_true", help="time nothing: remake the page's tables and plot")
    args = parser.parse_args(argv)
    if args.report:
        write_page()
        print(PAGE, *chart.draw_all(CURVES), sep="\n")
        return
    if args.layers is not None and args.layers < 1:
        parser.error(f"--layers must be at least 1, got {args.layers}")
    if not (models := choose(args.only, args.layers)):
        parser.error(f"--only {args.only!r} matches no row. The models are {'; '.join(MODELS)}")
    if not on_gpu():
        parser.error("these models need a GPU, and JAX found none")

    publish = not args.out and all(model == MODELS[title] for title, model in models.items())
    for run in run_all(models, args.traces):
        if publish:
            save(run, RESULTS if run["backend"] == "cuda" else WITHOUT_EXTENSION)
        elif args.out:
            args.out.write_text(json.dumps(run, indent=1) + "\n")
    print("", *tables.paragraphs(run), sep="\n\n")
    if publish:
        write_page()


if __name__ == "__main__":
    main()
