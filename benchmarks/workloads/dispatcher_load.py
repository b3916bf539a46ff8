"""What a thousand workers and a thousand ranks, each on its own connection, cost a dispatcher."""

import asyncio
import gc
import os
import re
import time
import urllib.request
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from urllib.error import HTTPError

import psutil

from measure import MB, peak_rss, process_tree
from systems.server import serve
from workload import Figures, Medians, Row, Target, Workload

WORKERS = RANKS = 1000
PHASE_SECONDS = 12
POLL_SECONDS = 3
CHURN_PER_SECOND = 10
EPOCHS = 3
SETTLE_SECONDS = 60

STEADY, CHURN = "steady CPU %", "churn CPU %"
FALSE = "false drops"
JOBS = {
    "indexed": (False, {"job_name": "large"}),
    "stream": (True, {"job_name": "large", "lanes": 64}),
    "unnamed": (False, {}),
    "queue": (False, {"job_name": "large"}),
}
"""Whether it is a stream, and the options. With no job name, each rank has a job to itself."""


async def until(condition: Callable[[], bool]) -> None:
    async with asyncio.timeout(SETTLE_SECONDS):
        while not condition():
            await asyncio.sleep(0.1)


async def keep_polling(url: str) -> None:
    """As a Prometheus server and an open status page would."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while True:
        for path in ("/metrics", "/overview.json"):
            try:
                await asyncio.to_thread(lambda path=path: opener.open(url + path).read())
            except HTTPError as error:  # A dispatcher that is this busy shows in the latencies.
                if error.code != HTTPStatus.SERVICE_UNAVAILABLE:
                    raise
        await asyncio.sleep(POLL_SECONDS)


async def cost(dispatcher: psutil.Process, phase: Awaitable[None]) -> tuple[float, float]:
    """The dispatcher's CPU seconds, of all its threads, and the seconds that the phase took."""
    cpu, began = sum(dispatcher.cpu_times()[:2]), time.perf_counter()
    await phase
    return sum(dispatcher.cpu_times()[:2]) - cpu, time.perf_counter() - began


async def carry(dispatcher: psutil.Process, address: str, url: str, job: str) -> Figures:
    import crowd  # Other workloads' trials must not pay for importing it.

    stream, options = JOBS[job]
    dataset, tally = crowd.pipeline(stream), crowd.Tally()
    new_worker = partial(crowd.Worker, address, dataset, tally)
    workers, ranks = [], []

    async def all_told() -> None:
        await until(lambda: all(rank.roster.executors.keys() == tally.present for rank in ranks))

    async def start() -> None:
        await crowd.register(address, dataset)
        workers.extend(new_worker() for _ in range(WORKERS))
        for index in range(RANKS):
            place = {} if job == "queue" else {"consumer_index": index, "num_consumers": RANKS}
            ranks.append(crowd.Rank(address, dataset, crowd.Options(**options, **place), tally))
        await all_told()

    async def change_epoch() -> None:
        await asyncio.gather(*(rank.change_epoch() for rank in ranks))

    async def churn() -> None:
        for _ in range(PHASE_SECONDS * CHURN_PER_SECOND):
            workers.append(new_worker())
            await asyncio.gather(workers.pop(0).leave(), asyncio.sleep(1 / CHURN_PER_SECOND))
        await all_told()

    def worst_latency() -> float:
        latencies, tally.latencies = tally.latencies, []
        return 1000 * max(latencies, default=0)

    polling = asyncio.create_task(keep_polling(url))
    cpu, seconds = await cost(dispatcher, start())
    figures = {"start s": seconds, "start CPU s": cpu, "start report ms": worst_latency()}
    for figure, phase in (STEADY, partial(asyncio.sleep, PHASE_SECONDS)), (CHURN, churn):
        claims = tally.claims
        cpu, seconds = await cost(dispatcher, phase())
        figures |= {figure: 100 * cpu / seconds, "claims/s": (tally.claims - claims) / seconds}
    figures["epoch CPU s"], _ = max([await cost(dispatcher, change_epoch()) for _ in range(EPOCHS)])
    if polling.done() or any(rank.conflict for rank in ranks):
        raise RuntimeError(polling.exception() if polling.done() else "The ranks are at odds.")
    return figures | {
        "later report ms": worst_latency(),
        "peak RSS MB": peak_rss(dispatcher.pid) / MB,
        FALSE: len(tally.false_departures) + tally.dropped_calls,
    }


def load(job: str) -> Figures:
    from feedline.transport import background, channels

    channels.allow_many_sockets()
    gc.disable()  # Over all the ranks' objects at once, its pauses would count as the dispatcher's.
    printed = {}

    def ready(output: str) -> bool:
        printed.update(re.findall(r"(page|ready) at ([^\s,]+)", output))
        return "ready" in printed

    command = ["-m", "feedline", "dispatcher", "--port", "0", "--http-port", "0", "--work-dir", "."]
    with serve(command, until=ready):
        dispatcher = process_tree(os.getpid())[-1]
        return background.submit(carry(dispatcher, printed["ready"], printed["page"], job)).result()


def worst(*figures: str) -> Callable[[Medians], float]:
    return lambda medians: max(medians[f"feedline {job}"][f] for job in JOBS for f in figures)


WORKLOADS = [
    Workload(
        "dispatcher-load",
        f"a dispatcher with {WORKERS:,} simulated workers and {RANKS:,} simulated ranks",
        rows=[Row("feedline", partial(load, job), job) for job in JOBS],
        targets=[
            Target("% of a core, steady or in churn", worst(STEADY, CHURN), at_most=100),
            Target("false departures and dropped calls", worst(FALSE), at_most=0),
        ],
    )
]
