"""A workload's results, as data and as a table."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from workload import Figures, Medians, Target, Workload

VERDICTS = {True: "[green]met[/]", False: "[red]MISSED[/]", None: ""}


@dataclass
class Report:
    workload: Workload
    trials: dict[str, list[Figures]] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)

    def medians(self) -> Medians:
        return {
            row: {name: statistics.median(trial[name] for trial in trials) for name in trials[0]}
            for row, trials in self.trials.items()
            if row not in self.problems
        }

    def as_json(self) -> dict[str, Any]:
        medians = self.medians()
        return {
            "description": self.workload.description,
            "medians": medians,
            "lines": self.workload.lines(medians),
            "trials": self.trials,
            "problems": self.problems,
            "targets": [
                {
                    "name": target.name,
                    "value": (value := target.value(medians)),
                    "at_least": target.at_least,
                    "at_most": target.at_most,
                    "met": target.met(value),
                }
                for target in self.workload.targets
            ],
        }

    def print(self, console: Console) -> None:
        medians = self.medians()
        console.print(f"\n[bold]{self.workload.name}[/]: {self.workload.description}")
        if lines := self.workload.lines(medians):
            console.print(_table(lines))
        for row, problem in self.problems.items():
            console.print(f"  {row}: {problem}", style="yellow", markup=False)
        for target in self.workload.targets:
            console.print(f"  {target.name}: {_verdict(target, target.value(medians))}")


def _table(medians: Medians) -> Table:
    headings = list(dict.fromkeys(name for figures in medians.values() for name in figures))
    table = Table(Column(no_wrap=True), box=box.SIMPLE_HEAD, show_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right")
    for row, figures in medians.items():
        table.add_row(row, *(_number(figures.get(heading)) for heading in headings))
    return table


def _verdict(target: Target, value: float | None) -> str:
    text = _number(value) or "not measured"
    if target.at_least is not None:
        text += f" (target: at least {target.at_least:g})"
    if target.at_most is not None:
        text += f" (target: at most {target.at_most:g})"
    return f"{text} {VERDICTS[target.met(value)]}"


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 99.9 else f"{value:#.3g}"
