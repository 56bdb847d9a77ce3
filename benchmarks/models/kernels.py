"""Profiles a step, and sorts its kernels into kinds."""

import collections
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

import jax

from benchmarks.measure import Record
from benchmarks.models.steps import OPTIMIZER_SCOPE, Step, Trainer

STEPS = 3
PRODUCTS, ATTENTION = "Matrix products, with their epilogues", "Attention"
# A kernel is of the first kind whose pattern its name has, mangled or not.
KINDS = {
    ATTENTION: r"jaxops(::|\d+)attention|^(attend|sum_over_\w+)_mosaic|cudnn|fmha",
    PRODUCTS: r"nvjet|gemm|cutlass|cublas|jaxops(::|\d+)products",
    "fp8's casts, with the hidden layers": r"jaxops(::|\d+)fp8",
    "Other jaxops kernels": r"jaxops|mosaic_gpu",
    "AdamW, with the gradients' casts": rf"^{OPTIMIZER_SCOPE}:",
    "XLA's casts": r"convert_fusion|wrapped_convert",
    "XLA's reductions": r"reduce",
    "XLA's other fusions, and copies": r"",
}


def profile(trainer: Trainer, step: Step, folder: Path | None) -> dict[str, Record]:
    """The launches and milliseconds of each kernel in a step. The trace stays in `folder`."""
    trainer.train(step, 2)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False  # They take long to save.
    with tempfile.TemporaryDirectory() as scratch:
        with jax.profiler.trace(folder or scratch, profiler_options=options):
            trainer.train(step, STEPS)
        trace = jax.profiler.ProfileData.from_file(
            str(max(Path(folder or scratch).rglob("*.xplane.pb")))
        )
    launches = (
        (event.name, event.duration_ns / 1e6)
        for plane in trace.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    )
    return summarize(launches, step.run.as_text() or "")


def summarize(launches: Iterable[tuple[str, float]], program: str) -> dict[str, Record]:
    """Joins kernels that differ only in their number or their arguments. The longest come first."""
    in_optimizer = {
        re.sub(r"\W", "_", name)
        for name in re.findall(rf'%(\S+) = .* fusion\(.*op_name="[^"]*/{OPTIMIZER_SCOPE}/', program)
    }
    times = collections.defaultdict(list)
    for name, ms in launches:
        short = re.sub(r"^void |\(anonymous namespace\)::|(_\d+)+$", "", name).partition("(")[0]
        times[f"{OPTIMIZER_SCOPE}: {short}" if name in in_optimizer else short[:160]].append(ms)
    return {
        name: {"launches": round(len(each) / STEPS), "ms": round(sum(each) / STEPS, 4)}
        for name, each in sorted(times.items(), key=lambda item: -sum(item[1]))
    }


def by_kind(kernels: dict[str, Record]) -> dict[str, float]:
    totals = dict.fromkeys(KINDS, 0.0)
    for name, kernel in kernels.items():
        totals[next(kind for kind in KINDS if re.search(KINDS[kind], name))] += kernel["ms"]
    return totals
