"""The results as Markdown."""

from benchmarks import report
from benchmarks.measure import Record
from benchmarks.models import kernels

# Dense bfloat16, from NVIDIA's data sheets.
PEAK_TFLOPS = {"NVIDIA H100 80GB HBM3": 989, "NVIDIA H200": 989}
WITHOUT_EXTENSION = (
    "### Without the extension",
    "A pure-Python install, where the default backend is `pallas`.",
)


def paragraphs(run: Record) -> list[str]:
    return [
        f"`python -m benchmarks.models` on {run['date']}: {run['device']}, JAX {run['jax']}.",
        _steps(run),
        *_kinds(run),
    ]


def _steps(run: Record) -> str:
    columns = ["step, ms", "against jaxops", "of peak", "temporaries, GiB", "compile, s"]
    rows = [["model", "layers", *columns], ["---"] * 2 + ["---:"] * len(columns)]
    peak = PEAK_TFLOPS.get(run["device"])
    for model, record in run["models"].items():
        ours: Record = next((r for n, r in record["variants"].items() if "jaxops" in n), {})
        for name, result in record["variants"].items():
            if "error" in result:
                rows.append([model, name, "failed", *[""] * (len(columns) - 1)])
                continue
            ms = result["ms"]
            cells = [
                f"{ms:.1f}",
                f"{ms / ours['ms']:.2f}x" if "ms" in ours else "",
                f"{record['flops'] / ms / 1e9 / peak:.0%}" if peak and record["flops"] else "",
                f"{result['temporaries'] / 2**30:.1f}",
                f"{result['compile_seconds']:.1f}",
            ]
            rows.append([model, name, *cells])
    return report.markdown(rows)


def _short(variant: str) -> str:
    return "fp8" if "fp8" in variant else variant.split()[0].rstrip(",")


def _kinds(run: Record) -> list[str]:
    columns = {
        f"{model.partition(',')[0]}, {_short(name)}": kernels.by_kind(found)
        for model, record in run["models"].items()
        for name, result in record["variants"].items()
        if (found := result.get("kernels"))
    }
    for times in columns.values():
        times["All"] = total = sum(times.values())
        times["Outside products and attention"] = (
            total - times[kernels.PRODUCTS] - times[kernels.ATTENTION]
        )
    rows = [["kernels", *columns], ["---"] + ["---:"] * len(columns)]
    for kind in next(iter(columns.values()), ()):
        if any(times[kind] for times in columns.values()):
            rows.append([kind, *(f"{times[kind]:.1f}" for times in columns.values())])
    return ["Milliseconds of kernel time in one step:", report.markdown(rows)] if columns else []
