"""Runs Feedline and the installed peers on the same work, and prints how they compare."""

import argparse
import json
import os
import platform
import tempfile
from collections.abc import Collection
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.console import Console

import photos
import trial
from report import Report
from workload import CELLS_VARIABLE, PACKAGES, Workload
from workloads import WORKLOADS, matrix


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {w.name:22}{w.description}" for w in WORKLOADS.values())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"workloads:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="default: all")
    parser.add_argument(
        "--systems",
        type=lambda text: text.split(","),
        default=list(PACKAGES),
        metavar="a,b",
        help=f"default: {','.join(PACKAGES)}",
    )
    parser.add_argument(
        "--cells", default="*", metavar="a,b", help="of the matrix, such as 'batch/*,*/huge/served'"
    )
    parser.add_argument("--repeats", type=int, default=1, metavar="N", help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    arguments = parser.parse_args()
    for given, known in (arguments.workloads, WORKLOADS), (arguments.systems, PACKAGES):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(known)}.")
    os.environ[CELLS_VARIABLE] = arguments.cells
    if not matrix.cells():
        parser.error(f"no cell matches {arguments.cells!r}. They are named as in 'map/tiny/local'.")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1.")
    return arguments


def compare(workload: Workload, systems: Collection[str], repeats: int, console: Console) -> Report:
    report = Report(workload)
    rows = [row for row in workload.rows if row.system in systems]
    for row in rows:
        if not find_spec(PACKAGES[row.system]):
            report.problems[row.name] = "not installed"
    # Systems take turns, so that a slow spell of the machine falls on all of them.
    for repeat in range(1, repeats + 1):
        for row in rows:
            if row.name in report.problems:
                continue
            # Drawn once: an animated spinner would take CPU from the trial.
            with console.status(f"{workload.name}: {row.name} ({repeat})", refresh_per_second=0.1):
                try:
                    figures = trial.run(workload, row)
                except trial.TrialFailed as failure:
                    report.problems[row.name] = f"failed, {failure}"
                else:
                    report.trials.setdefault(row.name, []).append(figures)
    return report


def describe_machine() -> dict[str, Any]:
    distributions = packages_distributions()
    names = [name for package in PACKAGES.values() for name in distributions.get(package, [])]
    return {
        "platform": platform.platform(),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
    } | {name: version(name) for name in names}


def main() -> None:
    arguments = parse_arguments()
    console = Console(highlight=False)
    machine = describe_machine()
    console.print(", ".join(f"{name} {value}" for name, value in machine.items()))
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ[photos.FOLDER_VARIABLE] = folder
        for name in arguments.workloads or WORKLOADS:
            report = compare(WORKLOADS[name], arguments.systems, arguments.repeats, console)
            report.print(console)
            results[name] = report.as_json()
            if arguments.json:  # After each workload, so that an interrupted run keeps its figures.
                document = {"machine": machine, "workloads": results}
                arguments.json.write_text(json.dumps(document, indent=2) + "\n")


if __name__ == "__main__":
    main()
