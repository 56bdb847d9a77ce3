"""Trains the model of examples/train_lm.py with Flax's layers and with jaxops, to compare losses.

For a given seed the two have the same initial weights and the same batches, but different masks.
"""

import argparse
import dataclasses
import functools
import json
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks import measure
from benchmarks.case import on_gpu
from benchmarks.measure import Record

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "examples"))  # They are scripts, and import each other by bare names.

import corpus  # noqa: E402
import recipe  # noqa: E402
import train_lm  # noqa: E402
from model import Config, Transformer  # noqa: E402

RESULTS = ROOT / "benchmarks" / "results"
CHARTS = ROOT / "docs" / "charts"
STOCK = {"Flax": True, "jaxops": False}
POINTS = 20
VALIDATION_WINDOWS = 256


def curve(
    config: Config, learning_rate: float, seed: jax.Array, batches: jax.Array, held_out: Any
) -> jax.Array:
    """A whole run: the validation loss after each group of batches."""
    steps = batches.shape[0] * batches.shape[1]
    weights, masks = jax.random.split(jax.random.key(seed))
    model = Transformer(config, nnx.Rngs(params=weights, dropout=masks))
    graph, state = nnx.split((model, recipe.make_optimizer(model, learning_rate, steps)))

    def step(state: Any, batch: Any) -> tuple[Any, None]:
        model, optimizer = nnx.merge(graph, state, copy=True)
        train_lm.train_step(model, optimizer, batch)
        return nnx.state((model, optimizer)), None

    def point(state: Any, group: jax.Array) -> tuple[Any, jax.Array]:
        state, _ = jax.lax.scan(step, state, group)
        model, _ = nnx.merge(graph, state, copy=True)
        return state, train_lm.evaluate(nnx.view(model, deterministic=True), held_out)

    return jax.lax.scan(point, state, batches)[1]


def run(config: Config, steps: int, seeds: int) -> Record:
    """Every curve, with its settings. The two programs compile side by side, once each."""
    defaults = train_lm.parse([])
    training, validation = corpus.load(None, config.context)
    held_out = corpus.windows(
        validation, np.random.default_rng(0), VALIDATION_WINDOWS, config.context
    )

    def inputs(seed: int) -> tuple[Any, ...]:
        rng = np.random.default_rng(seed)
        batches = corpus.windows(training, rng, steps * defaults.batch, config.context)
        return seed, batches.reshape(POINTS, steps // POINTS, defaults.batch, -1), held_out

    settings = vars(config) | {"dtype": jnp.dtype(config.dtype).name}
    del settings["stock"]
    curves = {}
    with ThreadPoolExecutor() as pool:
        compiling = {}
        for name, stock in STOCK.items():
            kind = dataclasses.replace(config, stock=stock)
            program = jax.jit(functools.partial(curve, kind, defaults.learning_rate))
            compiling[name] = pool.submit(program.lower(*inputs(0)).compile)
        for name, future in compiling.items():
            curves[name] = [future.result()(*inputs(seed)).tolist() for seed in range(seeds)]
            finals = ", ".join(f"{losses[-1]:.4f}" for losses in curves[name])
            print(f"{name}: final validation losses {finals}", flush=True)
    return {
        "suite": "curves",
        **{name: value for name, value in measure.environment().items() if name != "timer"},
        "settings": settings | {"batch": defaults.batch, "learning_rate": defaults.learning_rate},
        "steps": list(range(steps // POINTS, steps + 1, steps // POINTS)),
        "curves": curves,
    }


def draw(record: Record, path: Path) -> None:
    """Plots every seed: over the whole run, and enlarged over its last third."""
    import matplotlib  # Training alone needs no Matplotlib.
    from matplotlib.figure import Figure

    from benchmarks.charts import STYLE

    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(9, 3.4))
        for index, (title, first) in enumerate([("Whole run", 0), ("Last third", -POINTS // 3)]):
            axes = figure.add_subplot(1, 2, index + 1, title=title, xlabel="step")
            axes.set_ylabel("validation loss, nats a byte")
            for (name, seeds), style in zip(record["curves"].items(), ["C1--", "C0-"], strict=True):
                losses = np.transpose(seeds)
                lines = axes.plot(record["steps"][first:], losses[first:], style, linewidth=1)
                lines[0].set_label(f"{name}, {len(seeds)} seeds")
            axes.legend()
        figure.suptitle(f"Dropout {record['settings']['dropout']} on {record['device']}")
        path.parent.mkdir(exist_ok=True)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.curves", description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
    parser.add_argument(
        "--out",
        type=Path,
        default=RESULTS,
        metavar="DIR",
        help="where the JSON goes (default: benchmarks/results)",
    )
    parser.add_argument(
        "--report", action="store_true", help="train nothing: plot the saved JSON to docs/charts"
    )
    args = parser.parse_args(argv)
    if args.steps < POINTS or args.steps % POINTS:
        parser.error(f"--steps must be a positive multiple of {POINTS}, got {args.steps}")
    if args.seeds < 1:
        parser.error(f"--seeds must be at least 1, got {args.seeds}")

    if args.report:
        if not (paths := sorted(args.out.glob("curves-*.json"))):
            parser.error(f"{args.out} has no curves-*.json: run without --report first")
        for path in paths:
            draw(json.loads(path.read_text()), chart := CHARTS / f"{path.stem}.svg")
            print(chart)
        return
    args.out.mkdir(parents=True, exist_ok=True)
    record = run(Config(dtype=jnp.bfloat16 if on_gpu() else jnp.float32), args.steps, args.seeds)
    device = re.sub(r"[^a-z0-9]+", "-", record["device"].lower())
    (args.out / f"curves-{device}.json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
