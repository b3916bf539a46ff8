"""Workers and ranks that hold no data, and talk to a dispatcher with the real ones' own code."""

import asyncio
import functools
import itertools
import random
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from feedline import Dataset
from feedline.client.dispatcher import Dispatcher
from feedline.client.history import History, PassRecord
from feedline.client.membership import Membership
from feedline.client.options import Options
from feedline.client.remote import ASK_SECONDS
from feedline.client.roster import Roster
from feedline.client.shares import CLAIMED_SECONDS, Steps
from feedline.client.statistics import Counts
from feedline.pipeline.planner import plan_of
from feedline.protos import dispatcher_pb2 as pb
from feedline.protos.usage_pb2 import Outline
from feedline.transport import background, bundle, channels, credentials
from feedline.worker import packages
from feedline.worker.settings import Settings
from feedline.worker.supervisor import Supervisor

STEPS_PER_SECOND = 5
OPS = ["list_files", "shuffle", "map(read)", "map(decode)", "random_map(crop)", "batch"]
_OUTLINE = Outline(rows=[Outline.Row(name=op, inputs=range(i)[-1:]) for i, op in enumerate(OPS)])
packages.installed = functools.cache(packages.installed)  # Each worker would search the disk.


@dataclass
class Tally:
    """What the crowd has seen."""

    present: set[str] = field(default_factory=set)
    """The executors that are meant to be there."""
    false_departures: set[str] = field(default_factory=set)
    dropped_calls: int = 0
    claims: int = 0
    latencies: list[float] = field(default_factory=list)


def pipeline(stream: bool) -> bundle.Packed:
    dataset = Dataset.range(10**12).shuffle().map(abs)
    op = (dataset.filter(bool) if stream else dataset)._op
    return bundle.pack(op, plan_of(op), (), comparable=True)


async def register(address: str, dataset: bundle.Packed) -> None:
    """Simulated executors fetch it at once, without waiting for a rank to name it."""
    dispatcher = Dispatcher(address)
    await dispatcher.stub.Register(dataset.parts())
    await dispatcher.close()


class Worker(Supervisor):
    """Has one executor. Like a real one, that fetches the pipeline on a connection of its own."""

    def __init__(self, address: str, dataset: bundle.Packed, tally: Tally) -> None:
        super().__init__(Settings(address, 0, "", "", [0, 0], None), credentials.load())
        name = uuid.uuid4().hex[:12]
        self._executor = pb.ExecutorInfo(
            id=name, address="127.0.0.1:9", pid=1, host=f"worker-{name}/{name[:8]}"
        )
        self._tally, self._has_joined = tally, False
        tally.present.add(name)
        self._tasks = [background.spawn(self._attend()), background.spawn(self._fetch(dataset))]

    def _report(self) -> pb.WorkerReport:
        executor = self._executor
        return pb.WorkerReport(
            id=self._id, host=executor.host, executors=[executor], packages=self._packages
        )

    async def _stay(self, call: Any) -> None:
        self._tally.dropped_calls += self._has_joined
        await call.wait_for_connection()
        self._has_joined = True
        await super()._stay(call)

    async def _fetch(self, dataset: bundle.Packed) -> None:
        async with channels.connect_to_dispatcher(self._settings.dispatcher, self._key) as channel:
            name = pb.DatasetName(id=dataset.info.id)
            async for _ in channels.dispatcher_stub(channel).Fetch(name, wait_for_ready=True):
                pass
            await asyncio.Event().wait()

    async def leave(self) -> None:
        self._tally.present.remove(self._executor.id)
        await background.end(self._tasks)


class Rank(Membership):
    def __init__(
        self, address: str, dataset: bundle.Packed, options: Options, tally: Tally
    ) -> None:
        super().__init__(Dispatcher(address), dataset, options)
        self.roster = Roster()
        self._tally = tally
        self._history = History()
        self._passes: list[PassRecord] = []
        self._reported = time.monotonic()
        self._claim_seconds = CLAIMED_SECONDS
        self._next_pass()
        layout = options.layout(bundle.plan_in(dataset.info))
        self.start(layout, self._usage, self._take_refresh, self._take_verdict)
        if options.mode == "queue":
            self._claiming = background.spawn(self._keep_claiming())

    async def _keep_claiming(self) -> None:
        """As often as a loader ever does, which is when its elements are small."""
        await asyncio.wrap_future(self.first)
        spans: list[pb.Span] = []
        for sequence in itertools.count(1):
            request = pb.ClaimRequest(
                consumer=self.id, sequence=sequence, count=1000, delivered=spans
            )
            spans = list((await self._dispatcher.stub.Claim(request, wait_for_ready=True)).spans)
            self._tally.claims += 1
            await asyncio.sleep(self._claim_seconds / 2)

    def _next_pass(self) -> None:
        began, steps = time.monotonic(), Steps(0, self._options.index, self._options.count)
        taken = lambda: int((time.monotonic() - began) * STEPS_PER_SECOND)  # noqa: E731
        self._passes.append(PassRecord(len(self._passes), steps, taken))
        self._history.add(self._passes[-1])

    def _usage(self) -> pb.ConsumerReport:
        self._reported = time.monotonic()
        count = self._history.delivered() - self._history.statistics.counts.elements
        seconds = (0.02 * count,) * len(OPS)
        self._history.count(
            Counts(1, count, count << 23, 0, 0, (count,) * len(OPS), seconds, _OUTLINE)
        )
        report = self._history.report()
        report.costs.update({name: random.uniform(0.11, 0.13) for name in self.roster.tasks})
        return report

    def _take_refresh(self, refresh: pb.Refresh, roster: Roster) -> None:
        self.roster = roster
        self._tally.false_departures.update(self._tally.present.intersection(refresh.left))

    def _take_verdict(self, verdict: pb.Verdict) -> None:
        self._tally.latencies.append(time.monotonic() - self._reported)
        self._claim_seconds = max(CLAIMED_SECONDS, verdict.claim_seconds)

    async def _follow(self, request: pb.JoinRequest) -> None:
        self._tally.dropped_calls += self.first.done()
        await super()._follow(request)

    async def change_epoch(self) -> None:
        """A loader asks at the end of one pass, and again at the beginning of the next."""
        self._passes[-1].freeze()
        self._passes[-1].finished = True
        await self.ask(ASK_SECONDS)
        self._next_pass()
        await self.ask(ASK_SECONDS)
