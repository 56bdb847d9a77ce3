"""Times each op beside its peers and a copy, and updates docs/benchmarks.md."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import measure, report, suites
from benchmarks.case import Case

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"


def run_suite(suite: str, cases: Sequence[Case], folder: Path | None) -> bool:
    """Prints the results as they come, and saves them in `folder`. True if nothing failed."""
    run = {"suite": suite, **measure.environment(), "copy_speed": measure.copy_speed(), "cases": []}
    print(
        f"{suite}: {run['device']}, default backend {run['backend']}, ms of {run['timer']}, "
        f"copy speed {run['copy_speed'] / 1e6:.0f} GB/s",
        flush=True,
    )
    for case in measure.run(cases):
        print(report.terminal_lines(case, run["copy_speed"]), flush=True)
        run["cases"].append(case)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        device = re.sub(r"[^a-z0-9]+", "-", run["device"].lower())
        (folder / f"{suite}-{device}.json").write_text(json.dumps(run, indent=1) + "\n")
    return not any("error" in result for c in run["cases"] for result in c["variants"].values())


def main(argv: Sequence[str] | None = None) -> int:
    known = ", ".join(suites.names())
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {known} (default: all)")
    parser.add_argument(
        "--only", metavar="REGEX", help="run the matching cases, and save nothing without --out"
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="save the JSON there, and leave the docs alone"
    )
    parser.add_argument(
        "--report", action="store_true", help="time nothing: update the docs from the saved JSON"
    )
    args = parser.parse_args(argv)
    if args.report:
        report.write_page(RESULTS, PAGE)
        return 0

    if unknown := set(args.suites) - set(suites.names()):
        parser.error(f"there is no suite {min(unknown)!r}: choose from {known}")
    try:
        pattern = re.compile(args.only or "")
    except re.error as error:
        parser.error(f"--only takes a regular expression, got {args.only!r}: {error}")
    chosen = {
        suite: cases
        for suite in args.suites or suites.names()
        if (cases := [case for case in suites.load(suite).cases() if pattern.search(case.name)])
    }
    if not chosen:
        parser.error(f"no case has a name that matches {pattern.pattern!r}")

    publish = not (args.out or args.only)  # Part of a suite must not replace the whole.
    folder = RESULTS if publish else args.out
    passed = [run_suite(suite, cases, folder) for suite, cases in chosen.items()]
    if publish:
        report.write_page(RESULTS, PAGE)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
