"""`feedline doctor`: whether a trainer on this host, in this environment, could use a cluster."""

import asyncio
import contextlib
import itertools
import json
import platform
import stat
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import grpc

from feedline.pipeline.errors import ServiceError
from feedline.protos.dispatcher_pb2 import Empty
from feedline.status import printable
from feedline.transport import addresses, channels, credentials
from feedline.transport.credentials import Key
from feedline.worker import packages

Worker = dict[str, Any]

_AT_ONCE = 128
"""Connections, well within the usual limit on descriptors."""
_MAX_LINES = 10
_NAMED_WORKERS = 3
_SILENT = "it does not answer"


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "note", "FAULT"]
    check: str
    text: str

    def __str__(self) -> str:
        return f"{self.verdict:<6}{self.check:<12}{printable(self.text)}"


async def run(address: str, timeout: float) -> bool:
    """Prints each finding as it comes. Returns whether there was no fault."""
    verdicts = set()
    async for finding in _examine(address, timeout):
        print(finding, flush=True)
        verdicts.add(finding.verdict)
    return "FAULT" not in verdicts


async def _examine(address: str, timeout: float) -> AsyncIterator[Finding]:
    check = "key"
    try:
        key = credentials.load()
        yield Finding("ok", check, f"{key}, mode {stat.S_IMODE(key.path.stat().st_mode):o}")
        check = "dispatcher"
        workers = (await _status(address, key, timeout))["workers"]
        yield Finding("ok", check, f"{address} answers, and has the same key")
    except ServiceError as error:
        yield Finding("FAULT", check, str(error))
        return
    if not workers:
        fix = f"Start one: feedline worker --dispatcher {address}"
        yield Finding("FAULT", "workers", f"No worker has joined. {fix}")
        return
    problems = await _probe_all(workers, key, timeout)
    for findings in (_reach(workers, problems), _python(workers), _packages(workers)):
        for finding in _bounded(list(findings)):
            yield finding


def _bounded(findings: list[Finding]) -> Iterator[Finding]:
    for verdict in ("FAULT", "note", "ok"):
        alike = [finding for finding in findings if finding.verdict == verdict]
        yield from alike[:_MAX_LINES]
        if rest := alike[_MAX_LINES:]:
            yield replace(rest[0], text=f"and {len(rest)} more")


async def _status(address: str, key: Key, timeout: float) -> Any:
    async with channels.connect(address, key) as channel:
        try:
            reply = await channels.dispatcher_stub(channel).Status(Empty(), timeout=timeout)
        except grpc.aio.AioRpcError as error:
            late = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            raise channels.hopeless(error, address, key) or ServiceError(
                f"Cannot reach {address}: {_SILENT if late else channels.brief(error)}. Check the "
                "address, the firewall, and that the dispatcher runs with a --host that this "
                "machine can reach."
            ) from None
    return json.loads(reply.json)


async def _probe_all(workers: list[Worker], key: Key, timeout: float) -> dict[str, str]:
    """For each executor that was tried in time, why it is out of reach, or an empty string."""
    # Every worker's first executor is tried before any worker's second.
    rounds = itertools.zip_longest(*(worker["executors"] for worker in workers))
    pending = (each["address"] for executors in rounds for each in executors if each)
    problems = {}

    async def probe_some() -> None:
        for address in pending:
            problems[address] = await _probe(address, key, timeout / 2)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await asyncio.gather(*(probe_some() for _ in range(_AT_ONCE)))
    return problems


async def _probe(address: str, key: Key, seconds: float) -> str:
    """Only shakes hands, which an executor does even while its function holds the GIL."""
    states = grpc.ChannelConnectivity
    async with channels.connect(address, key) as channel:
        try:
            async with asyncio.timeout(seconds):
                while (state := channel.get_state(try_to_connect=True)) != states.READY:
                    if state == states.TRANSIENT_FAILURE:  # Only a call is told why.
                        await channels.dispatcher_stub(channel).Status(Empty())
                    await channel.wait_for_state_change(state)
        except TimeoutError:
            return _SILENT
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                return ""
            foreign = channels.hopeless(error, address, key)
            return "something else answers there" if foreign else channels.brief(error)
    return ""


def _reach(workers: list[Worker], problems: dict[str, str]) -> Iterator[Finding]:
    total = sum(len(worker["executors"]) for worker in workers)
    for worker in workers:
        own = [each["address"] for each in worker["executors"]]
        if not (failed := [address for address in own if problems.get(address)]):
            continue
        elsewhere = worker["host"] != addresses.this_host()
        if elsewhere and addresses.is_loopback(addresses.split(failed[0])[0]):
            fix = "It advertises loopback on another machine. Start it with --host 0.0.0.0."
        else:
            fix = "Open its --port-range in the firewall, or correct its --advertise-host."
        yield Finding(
            "FAULT",
            "executors",
            f"Cannot reach {len(failed)} of {len(own)} on {_named([worker])}. At {failed[0]}, "
            f"{problems[failed[0]]}. {fix}",
        )
    tried = [
        problems[each["address"]]
        for worker in workers
        for each in worker["executors"]
        if each["address"] in problems
    ]
    if untried := total - len(tried):
        yield Finding("note", "executors", f"{untried} were not tried in time. Raise --timeout.")
    if reached := tried.count(""):
        yield Finding("ok", "executors", f"{reached} of {total} can be reached from this host")


def _python(workers: list[Worker]) -> Iterator[Finding]:
    ours, others = _minor(platform.python_version()), defaultdict(list)
    for worker in workers:
        if (theirs := _minor(worker["python"])) != ours:
            others[theirs].append(worker)
    for theirs, group in others.items():
        text = f"{ours} here, but {theirs} on {_named(group)}. Run both with one minor version."
        yield Finding("FAULT", "python", text)
    if not others:
        yield Finding("ok", "python", f"{ours} here and on every worker")


def _packages(workers: list[Worker]) -> Iterator[Finding]:
    ours, others = packages.installed(), defaultdict(list)
    for worker, name in itertools.product(workers, ours):
        if (theirs := _release(worker["packages"].get(name, ""))) != _release(ours[name]):
            others[name, theirs].append(worker)
    for (name, theirs), group in others.items():
        install = f"pip install {name}=={_release(ours[name])}"
        if theirs:
            text = f"{name} is {ours[name]} here, but {theirs} on {_named(group)}. There, run"
        else:
            text = f"{name} is not on {_named(group)}. If the pipeline uses it, run there"
        if name == "feedline":
            install = "the same installation as here"
        yield Finding("FAULT" if theirs else "note", "packages", f"{text}: {install}")
    if same := len(ours.keys() - {name for name, _ in others}):
        yield Finding("ok", "packages", f"{same} of {len(ours)} are the same on every worker")


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _release(version: str) -> str:
    """A trainer's 2.4.0+cu121 goes with a worker's 2.4.0+cpu."""
    return version.partition("+")[0]


def _named(workers: list[Worker]) -> str:
    names = [f"{w['id']} ({addresses.host_name(w['host'])})" for w in workers[:_NAMED_WORKERS]]
    more = f" and {len(workers) - len(names)} more" if len(workers) > len(names) else ""
    return f"worker{'s' * (len(workers) > 1)} {', '.join(names)}{more}"
