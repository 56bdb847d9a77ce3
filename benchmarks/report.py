"""Turns results into text: lines for the terminal, and the tables in docs/benchmarks.md."""

import inspect
import json
from pathlib import Path

from benchmarks import suites
from benchmarks.measure import Record, speed

START = "<!-- Results start. The benchmarks' `--report` writes them. -->"
END = "<!-- Results end. -->"


def terminal_lines(case: Record, copy_speed: float) -> str:
    """A case on one line, and below it the reason for each missing figure."""
    cells = [f"{name} {_time(case, name, copy_speed)}" for name in case["variants"]]
    summary = [case["name"], *cells, _speed_up(case), f"temporaries {_temporaries(case)} MiB"]
    reasons = [
        f"    {name}: {result.get('error') or result['unavailable']}"
        for name, result in case["variants"].items()
        if "ms" not in result
    ]
    return "\n".join([" | ".join(summary), *reasons])


def write_page(results: Path, page: Path) -> None:
    """Rewrites the marked part of `page`, and its charts, from the JSON files in `results`."""
    from benchmarks import charts  # Timing alone needs no Matplotlib.

    runs = {path.stem: json.loads(path.read_text()) for path in sorted(results.glob("*.json"))}
    parts = []
    for suite in suites.names():
        stems = [stem for stem, run in runs.items() if run["suite"] == suite]
        if stems:
            title, _, about = (inspect.getdoc(suites.load(suite)) or suite).partition("\n")
            parts += [f"## {title.rstrip('.')}", about.strip()]
        for stem in sorted(stems, key=lambda stem: "CPU" in runs[stem]["device"]):
            run = runs[stem]
            images = charts.draw(run, page.parent / "charts", stem)
            parts += [f"### {run['device']}", _conditions(run)]
            parts += [f"![{text}](charts/{path.name})" for text, path in images.items()]
            parts += _tables(run)

    replace_results(page, parts)


def markdown(rows: list[list[str]]) -> str:
    """A table, from the cells of its rows."""
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def replace_results(page: Path, parts: list[str]) -> None:
    """Puts paragraphs between the page's two markers."""
    before, rest = page.read_text().split(START)
    _, after = rest.split(END)
    page.write_text(before + "\n\n".join([START, *filter(None, parts), END]) + after)


def _conditions(run: Record) -> str:
    return (
        f"`python -m benchmarks {run['suite']}` on {run['date']}, with JAX {run['jax']} and the "
        f"default backend `{run['backend']}`. Milliseconds of {run['timer']}. "
        f"Copy speed was {run['copy_speed'] / 1e6:.0f} GB/s."
    )


def _tables(run: Record) -> list[str]:
    """One table for each set of columns."""
    groups: dict[tuple[str, ...], list[Record]] = {}
    for case in run["cases"]:
        groups.setdefault((case["baseline"], *case["variants"]), []).append(case)

    tables = []
    for (baseline, *names), cases in groups.items():
        header = ["case", *names, f"against {baseline}", f"temporaries, MiB (ours / {baseline})"]
        rows = [header, ["---"] + ["---:"] * (len(header) - 1)]
        for case in cases:
            times = [_time(case, name, run["copy_speed"]) for name in names]
            rows.append([case["name"], *times, _speed_up(case), _temporaries(case)])
        tables.append(markdown(rows))
    return tables


def _time(case: Record, name: str, copy_speed: float) -> str:
    result = case["variants"][name]
    if "ms" not in result:
        return "failed" if "error" in result else "n/a"
    ms = result["ms"]
    text = f"{ms:#.3g}" if ms < 99 else f"{ms:.0f}"
    rate = speed(case, ms, copy_speed)
    return f"{text} ({rate[0]:.0f}{rate[1]})" if rate else text


def _ours_and_baseline(case: Record, field: str) -> list[float | None]:
    variants = case["variants"]
    return [variants.get(name, {}).get(field) for name in (next(iter(variants)), case["baseline"])]


def _speed_up(case: Record) -> str:
    ours, baseline = _ours_and_baseline(case, "ms")
    return f"{baseline / ours:.2f}x" if ours and baseline else "n/a"


def _temporaries(case: Record) -> str:
    sizes = _ours_and_baseline(case, "temporaries")
    return " / ".join("n/a" if size is None else f"{size / 2**20:.1f}" for size in sizes)
