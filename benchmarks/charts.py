"""Draws the results of one suite on one device."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.measure import Record, speed

STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "legend.frameon": False,
    # Small files that change only when the figures do.
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxops",
}


def draw(run: Record, folder: Path, stem: str) -> dict[str, Path]:
    """Writes a bar chart of the single cases and line charts of the sweeps, by description."""
    sweeps: dict[str, list[Record]] = {}
    singles = []
    for case in run["cases"]:
        if case["sweep"]:
            sweeps.setdefault(case["sweep"]["title"], []).append(case)
        else:
            singles.append(case)

    folder.mkdir(exist_ok=True)
    figures = {}
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        if singles:
            figure = Figure(figsize=(9, 1.2 + 0.16 * len(singles) * (len(_names(singles)) + 1)))
            _bars(figure.subplots(), run, singles)
            figures["Speed of each case"] = figure, folder / f"{stem}.svg"
        if sweeps:
            columns = min(len(sweeps), 2 if len(sweeps) == 4 else 3)
            rows = -(-len(sweeps) // columns)
            figure = Figure(figsize=(9, 3.2 * rows))
            for index, (title, cases) in enumerate(sweeps.items(), start=1):
                _lines(figure.add_subplot(rows, columns, index, title=title), run, cases)
            entries = figure.axes[0].get_legend_handles_labels()
            figure.legend(*entries, loc="outside lower center", ncols=len(entries[0]))
            figures["Speed against size"] = figure, folder / f"{stem}-sweep.svg"
        for figure, path in figures.values():
            figure.suptitle(run["device"])
            figure.savefig(path, metadata={"Date": None, "Creator": None})
    return {text: path for text, (_, path) in figures.items()}


def _names(cases: list[Record]) -> list[str]:
    return list(dict.fromkeys(name for case in cases for name in case["variants"]))


def _colour(run: Record, name: str) -> str:
    return f"C{_names(run['cases']).index(name)}"


def _ms(case: Record, name: str) -> float:
    """NaN, which Matplotlib leaves out, stands for a missing figure."""
    return case["variants"].get(name, {}).get("ms", float("nan"))


def _speeds(run: Record, cases: list[Record], name: str) -> list[float]:
    return [rate[0] for case in cases if (rate := speed(case, _ms(case, name), run["copy_speed"]))]


def _bars(axes: Axes, run: Record, cases: list[Record]) -> None:
    if all(case["flops"] for case in cases):
        unit = "TFLOP/s"
    elif all(case["bytes"] and not case["flops"] for case in cases):
        unit = "% of copy speed"
    else:
        unit = None

    names = _names(cases)
    height = 1 / (len(names) + 1)
    for index, name in enumerate(names):
        places = [row + (index - (len(names) - 1) / 2) * height for row in range(len(cases))]
        if unit:
            values = _speeds(run, cases, name)
        else:
            values = [_ms(case, case["baseline"]) / _ms(case, name) for case in cases]
        bars = axes.barh(places, values, height, label=name, color=_colour(run, name))
        axes.bar_label(bars, fmt="%.0f" if unit else "%.2f", padding=2, fontsize=7)
    axes.set_yticks(range(len(cases)), [case["name"] for case in cases])
    axes.set(xlabel=unit or "speed relative to the baseline", ylim=(len(cases) - 0.5, -0.5))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=min(len(names), 4))


def _lines(axes: Axes, run: Record, cases: list[Record]) -> None:
    flops = all(case["flops"] for case in cases)
    sizes = [case["sweep"]["value"] for case in cases]
    for name in _names(cases):
        values = _speeds(run, cases, name) if flops else [_ms(case, name) for case in cases]
        axes.plot(sizes, values, marker="o", markersize=3, label=name, color=_colour(run, name))
    axes.set_xscale("log", base=2)
    axes.set_xlabel(cases[0]["sweep"]["axis"])
    if flops:
        axes.set(ylabel="TFLOP/s", ylim=(0, None))
    else:
        axes.set(ylabel="ms (lower is faster)", yscale="log")
