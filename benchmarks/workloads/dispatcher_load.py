"""What a thousand workers and a thousand ranks, each on its own connection, cost a dispatcher."""

import asyncio
import gc
import os
import re
import time
import urllib.request
from collections.abc import Awaitable, Callable
from functools import partial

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
FALSE = "false departures and dropped calls"
JOBS = {
    "indexed": (False, {"job_name": "large"}),
    "stream": (True, {"job_name": "large", "lanes": 64}),
    "indexed, no job name": (False, {}),
}


async def until(condition: Callable[[], bool]) -> None:
    async with asyncio.timeout(SETTLE_SECONDS):
        while not condition():
            await asyncio.sleep(0.1)


async def keep_polling(url: str) -> None:
    """As a Prometheus server and an open status page would."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while True:
        for path in ("/metrics", "/overview.json"):
            await asyncio.to_thread(lambda path=path: opener.open(url + path).read())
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
            given = crowd.Options(consumer_index=index, num_consumers=RANKS, **options)
            ranks.append(crowd.Rank(address, dataset, given, tally))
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

    idle = dispatcher.memory_info().rss
    polling = asyncio.create_task(keep_polling(url))
    cpu, seconds = await cost(dispatcher, start())
    figures = {
        "start s": seconds,
        "start CPU %": 100 * cpu / seconds,
        "start report ms": worst_latency(),
    }
    tally.messages = 0
    cpu, seconds = await cost(dispatcher, asyncio.sleep(PHASE_SECONDS))
    figures |= {STEADY: 100 * cpu / seconds, "messages/s": tally.messages / seconds}
    cpu, seconds = await cost(dispatcher, churn())
    figures |= {CHURN: 100 * cpu / seconds, "report ms": worst_latency()}
    epochs = [await cost(dispatcher, change_epoch()) for _ in range(EPOCHS)]
    figures |= {"epoch CPU s": max(epochs)[0], "epoch report ms": worst_latency()}
    if polling.done() or any(rank.conflict for rank in ranks):
        raise RuntimeError(polling.exception() if polling.done() else "The ranks are at odds.")
    connections, peak = 2 * WORKERS + RANKS, peak_rss(dispatcher.pid)
    return figures | {
        "peak RSS MB": peak / MB,
        "KB per connection": (peak - idle) / 1000 / connections,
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
            Target(FALSE, worst(FALSE), at_most=0),
        ],
    )
]
