"""Times the training step of BERT-base and GPT-2 small, and updates docs/training.md."""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks import measure, report
from benchmarks.case import on_gpu
from benchmarks.measure import Record
from benchmarks.models import steps
from benchmarks.models.transformer import Config, Variant

RESULTS = Path(__file__).parent / "results.json"
PAGE = Path(__file__).parents[2] / "docs" / "training.md"

MODELS = {
    "BERT-base, 32 x 512": Config(32, 512, 30522, predicted=80),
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


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument(
        "--only",
        default="",
        metavar="REGEX",
        help='of "model: layers"; saves nothing without --out',
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="save the JSON there instead")
    parser.add_argument("--profile", action="store_true", help="also save the time by kernel")
    parser.add_argument("--report", action="store_true", help="only update the docs from the JSON")
    args = parser.parse_args(argv)
    if not args.report:
        if not on_gpu():
            parser.error("these models need a GPU, and JAX found none")
        path = args.out or (None if args.only else RESULTS)
        run: Record = {**measure.environment(), "timer": "wall time", "models": {}}
        for model, config in MODELS.items():
            chosen = [name for name in VARIANTS if re.search(args.only, f"{model}: {name}")]
            inputs = chosen and (steps.make_state(config), steps.make_batch(config))
            for name in chosen:
                result = steps.measure(config, VARIANTS[name], *inputs, args.profile)
                print(model, name, {k: v for k, v in result.items() if k != "kernels"}, flush=True)
                run["models"].setdefault(model, {})[name] = result
                if path:
                    path.write_text(json.dumps(run, indent=1) + "\n")
    if not (args.out or args.only):
        report.replace_results(PAGE, table(json.loads(RESULTS.read_text())))


if __name__ == "__main__":
    main()
