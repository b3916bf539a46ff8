"""Draws the headline chart from the `--json` file of a run."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from workload import FEEDLINE, best_peer

# A label, a workload, Feedline's row, and the rows to divide by the best of, if not the peers' own.
BARS = [
    ("Integers, one by one", "integers", FEEDLINE, []),
    ("4 KB rows, one by one", "small-elements", FEEDLINE, []),
    ("4 KB rows in batches", "row-batches", FEEDLINE, []),
    ("9.6 MB batches, shared memory", "large-batches", FEEDLINE, []),
    ("9.6 MB batches, tcp", "large-batches", "feedline tcp", ["tf.data"]),
    ("9.6 MB batches, encrypted gRPC", "large-batches", "feedline grpc", ["tf.data default"]),
    ("JPEG decode, crop and resize", "jpeg-crops", FEEDLINE, ["tf.data", "tf.data default"]),
    ("Text: tokenize, mix, pack", "text", FEEDLINE, []),
]
NAMES = {
    "dataloader": "DataLoader",
    "grain": "Grain",
    "ray": "Ray Data",
    "tf.data": "tf.data service",
}


def ratios(workloads: dict[str, Any]) -> Iterator[tuple[str, float, str]]:
    for label, workload, row, peers in BARS:
        try:
            medians = workloads[workload]["medians"]
            rate = next(iter(medians[row]))  # A row's first figure.
            peer = max(peers or [best_peer(medians, rate)], key=lambda name: medians[name][rate])
            yield label, medians[row][rate] / medians[peer][rate], NAMES[peer.split()[0]]
        except KeyError:
            print(f"Not measured, so left out: {label}")


def draw(bars: list[tuple[str, float, str]], file: Path) -> None:
    labels, values, peers = zip(*bars)
    figure = Figure(figsize=(7.5, 0.8 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(labels, values, 0.65, color="#2f6fb3")
    notes = [f"{value:.2f} \N{MULTIPLICATION SIGN} {peer}" for value, peer in zip(values, peers)]
    axes.bar_label(drawn, notes, padding=4, backgroundcolor="white")
    axes.axvline(1, color="#555555", linewidth=1, linestyle="--")
    axes.set(xlim=(0, 1.55 * max(*values, 1)), xlabel="Feedline's rate over the peer's")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    # Text stays text, which keeps the file small, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(file, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="written by run.py --json")
    parser.add_argument("chart", type=Path, help="such as docs/performance.svg")
    arguments = parser.parse_args()
    try:
        workloads = json.loads(arguments.results.read_text())["workloads"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"{arguments.results} is not a file from run.py --json: {error}")
    if not (bars := list(ratios(workloads))):
        parser.error(f"{arguments.results} has none of the chart's workloads.")
    draw(bars, arguments.chart)


if __name__ == "__main__":
    main()
