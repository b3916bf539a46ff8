"""Asking a dispatcher for its status, and showing it."""

import json
import time
from collections.abc import Callable
from typing import Any

from feedline.client.dispatcher import call_once
from feedline.protos.dispatcher_pb2 import Empty

_POLL_SECONDS = 0.02


def fetch(address: str, timeout: float) -> dict[str, Any]:
    reply = call_once(address, lambda stub: stub.Status(Empty()), timeout)
    return json.loads(reply.json)  # type: ignore[no-any-return]


def wait_for_workers(
    address: str, count: int, timeout: float, check: Callable[[int], None]
) -> dict[str, Any]:
    """Polls until `count` workers have joined. `check` is told how many have, and may raise."""
    pause = _POLL_SECONDS
    while len((status := fetch(address, timeout))["workers"]) < count:
        check(len(status["workers"]))
        time.sleep(pause := min(pause * 1.05, 0.5))
    return status


def show(status: dict[str, Any]) -> None:
    from rich.console import Console  # Slow to import, and not needed for JSON.
    from rich.table import Column, Table
    from rich.text import Text

    def table(title: str, columns: list[str], rows: list[list[Any]]) -> None:
        shown = Table(
            *(Column(name, overflow="fold") for name in columns),
            title=f"{title}: {len(rows)}",
            title_justify="left",
        )
        for row in rows:
            shown.add_row(*(Text(_printable(cell)) for cell in row))
        Console().print(shown)

    workers = [
        [each["id"], each["host"], len(each["executors"]), each["python"], ", ".join(each["tags"])]
        for each in status["workers"]
    ]
    table("Workers", ["Id", "Host", "Executors", "Python", "Tags"], workers)
    table(
        "Jobs",
        ["Name", "Mode", "Lanes", "Consumers", "Epoch", "Position", "Handed back", "Error"],
        list(map(_job_row, status["jobs"])),
    )


def _job_row(job: dict[str, Any]) -> list[Any]:
    places = [(c["epoch"], c["position"]) for c in job["consumers"] if c["epoch"] is not None]
    return [
        job["name"] or "(private)",
        job["mode"],
        job["lanes"] or "indexed",
        len(job["consumers"]),
        *max(places, default=("", "")),
        job["handed_back"] or "",
        job["error"] or "",
    ]


def _printable(cell: Any) -> str:
    """Names come from users, and must not steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(cell))
