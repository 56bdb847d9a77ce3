"""Times the training step of BERT-base and GPT-2 small, and updates docs/training.md."""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path

import jax

from benchmarks import measure, report
from benchmarks.case import on_gpu
from benchmarks.measure import Record
from benchmarks.models import steps
from benchmarks.models.transformer import Config, Variant

RESULTS = Path(__file__).parent / "results.json"
PAGE = Path(__file__).parents[2] / "docs" / "training.md"

MODELS = {
    "BERT-base, 32 x 512": Config(32, 512, 30522, predicted=80),
    "BERT-base, 32 x 512, padded": Config(32, 512, 30522, predicted=80, padded=True),
    "GPT-2 small, 16 x 1024": Config(16, 1024, 50304),
}
VARIANTS = {
    "jaxops, dropout 0.1": Variant("jaxops", 0.1),
    "stock with cuDNN attention, no dropout": Variant("cudnn", 0),
    "stock Flax, dropout 0.1": Variant("flax", 0.1),
    "stock with cuDNN attention, dropout 0.1": Variant("cudnn", 0.1),
}


def table(run: Record) -> list[str]:
    """The results as Markdown."""
    rows = [
        ["model", "layers", "step, ms", "against jaxops", "temporaries, GiB", "compile, s"],
        ["---"] * 2 + ["---:"] * 4,
    ]
    for model, variants in run["models"].items():
        ours = next(iter(variants.values()))["ms"]
        rows += [
            [
                model,
                name,
                f"{result['ms']:.1f}",
                f"{result['ms'] / ours:.2f}x",
                f"{result['temporaries'] / 2**30:.1f}",
                f"{result['compile_seconds']:.1f}",
            ]
            for name, result in variants.items()
        ]
    conditions = (
        f"`python -m benchmarks.models` on {run['date']}: {run['device']}, JAX {run['jax']}."
    )
    return [conditions, report.markdown(rows)]


def run_all(only: str, path: Path | None, traces: Path | None) -> None:
    """Saves after each model."""
    run: Record = {**measure.environment(), "timer": "wall time", "models": {}}
    traced: dict[Path, steps.Trainer] = {}
    for model, config in MODELS.items():
        chosen = [name for name in VARIANTS if re.search(only, f"{model}: {name}")]
        if not chosen:
            continue
        inputs = steps.make_state(config), steps.make_batch(config)
        trainers = {name: steps.Trainer(config, VARIANTS[name], *inputs) for name in chosen}
        run["models"][model] = steps.measure(trainers)
        print(json.dumps({model: run["models"][model]}, indent=1), flush=True)
        if path:
            path.write_text(json.dumps(run, indent=1) + "\n")
        if traces:
            traced |= {traces / re.sub(r"\W+", "-", f"{model} {n}"): t for n, t in trainers.items()}
    for folder, trainer in traced.items():  # Afterwards, so that the profiler slows no timing.
        trainer.train(2)  # Compiling another model has evicted its CUDA graph.
        with jax.profiler.trace(folder):
            trainer.train(1)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add(
        "--only",
        default="",
        metavar="REGEX",
        help="run the matching rows, and leave the docs alone",
    )
    add("--out", type=Path, metavar="FILE", help="save the JSON there, and leave the docs alone")
    add("--traces", type=Path, metavar="DIR", help="also save a profile of one step of each row")
    add("--report", action="store_true", help="time nothing: update the docs from the saved JSON")
    args = parser.parse_args(argv)
    publish = not (args.out or args.only)
    if not args.report:
        if not on_gpu():
            parser.error("these models need a GPU, and JAX found none")
        run_all(args.only, RESULTS if publish else args.out, args.traces)
    if publish:
        report.replace_results(PAGE, table(json.loads(RESULTS.read_text())))


if __name__ == "__main__":
    main()
