"""The status in a terminal."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from feedline.dispatcher.overview import overview_of
from feedline.pipeline.errors import ServiceError
from feedline.status import printable

_STYLES = {"failed": "bold red", "waiting": "bold yellow", "fed": "bold green"}
_DETAILED_JOBS = 5
_JOBS = 20
_CONSUMERS = 8
_WORKERS = 16
_BAR = 16


def show(status: dict[str, Any]) -> None:
    Console().print(render(status))


def watch(statuses: Iterable[dict[str, Any] | ServiceError]) -> None:
    """Redraws a terminal in place. Anything else gets one table after another."""
    console = Console()
    with Live(console=console, auto_refresh=False) as live:
        for status in statuses:
            body = _text(status, "bold red") if isinstance(status, ServiceError) else render(status)
            frame = Group(Text(time.strftime("%H:%M:%S"), "dim"), body)
            if console.is_terminal:
                live.update(frame, refresh=True)
            else:
                console.print(frame, Text())


def render(status: dict[str, Any]) -> RenderableType:
    return Group(*_parts(overview_of(status)))


def _parts(overview: dict[str, Any]) -> Iterator[RenderableType]:
    yield _text(f"{overview['headline']}.", _STYLES.get(overview["state"], "bold"))
    supply = f"Executors: {overview['executors']:,}"
    workers = f"Workers: {overview['worker_count']:,}"
    if overview["wanted_executors"]:
        supply += f", wanted {overview['wanted_executors']:,}"
    if overview["wanted_workers"]:
        workers += f", wanted {overview['wanted_workers']:,}"
    yield Text(f"{supply}. {workers}.")
    yield from _table(
        ["Job", "State", ">Waiting", ">Elements/s", ">Executors", ">Wanted", "Slowest op"],
        map(_job_row, overview["jobs"][:_JOBS]),
        overview["job_count"],
    )
    for job in overview["jobs"][:_DETAILED_JOBS]:
        yield Text()
        yield Text.assemble(_text(job["name"], "bold"), f": {', '.join(job['facts'])}")
        yield _text(job["advice"], _STYLES.get(job["state"], ""))
        yield from _table(
            ["Op", ">Elements", ">Per element", ">Time", ""],
            map(_op_row, job["ops"]),
            len(job["ops"]),
        )
        yield from _table(
            ["Consumer", "Host", ">Epoch", ">Position", ">Elements/s", ">Waiting"],
            map(_consumer_row, job["consumers"][:_CONSUMERS]),
            job["consumer_count"],
        )
    yield from _table(
        ["Worker", "Host", ">Executors", "Python", "Tags"],
        map(_worker_row, overview["workers"][:_WORKERS]),
        overview["worker_count"],
    )


def _table(headings: list[str], rows: Iterable[list[Any]], total: int) -> Iterator[RenderableType]:
    """A heading that starts with > is of numbers."""
    columns = (
        Column(each[1:], justify="right", no_wrap=True)
        if each.startswith(">")
        else Column(each, overflow="fold")
        for each in headings
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else _text(cell) for cell in row))
    if table.row_count:
        yield Text()
        yield table
    if total > table.row_count:
        yield Text(f"and {total - table.row_count:,} more, which --json lists", "dim")


def _job_row(job: dict[str, Any]) -> list[Any]:
    return [
        job["name"],
        Text(job["state"].replace("fed", "not waiting"), _STYLES.get(job["state"], "")),
        f"{job['wait_share']:.0%}",
        _rate(job["elements_per_second"]),
        job["executors"],
        job["wanted_executors"],
        job["slowest_op"],
    ]


def _op_row(op: dict[str, Any]) -> list[Any]:
    cells = [
        op["name"],
        f"{op['elements']:,}",
        _duration(op["seconds"] / op["elements"]) if op["elements"] else None,
        f"{op['share']:.0%}",
        "#" * round(op["share"] * _BAR) + " <- slowest" * op["slowest"],
    ]
    return [_text(cell, "bold" * op["slowest"]) for cell in cells]


def _consumer_row(consumer: dict[str, Any]) -> list[Any]:
    return [
        consumer["name"] + " (disconnected)" * (not consumer["connected"]),
        consumer["host"],
        consumer["epoch"],
        consumer["position"] and f"{consumer['position']:,}",
        _rate(consumer["elements_per_second"]),
        f"{consumer['wait_share']:.0%}",
    ]


def _worker_row(worker: dict[str, Any]) -> list[Any]:
    cells = (worker[key] for key in ("id", "host", "executors", "python"))
    return [*cells, ", ".join(worker["tags"])]


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds * 1e6:.1f} us"


def _text(cell: Any, style: str = "") -> Text:
    return Text("-" if cell is None else printable(str(cell)), style)
