"""The dispatcher's state machine. It does no I/O, and is told the time."""

import uuid
from collections.abc import Iterable

from feedline.dispatcher import agreement, claims, lockstep, outlook, schedule
from feedline.dispatcher.records import (
    Consumer,
    Dataset,
    Job,
    NotYet,
    Queue,
    Record,
    Refusal,
    Spans,
    Unknown,
    View,
    key_of,
    target_of,
)
from feedline.dispatcher.roster import Roster
from feedline.protos import dispatcher_pb2 as pb
from feedline.protos.usage_pb2 import Usage
from feedline.transport import usage
from feedline.transport.limits import MAX_LANES, MAX_NAME

RECONNECT_SECONDS = 2.0
"""How long a job whose consumers have all lost their connections keeps its name."""
CONSUMER_TIMEOUT = 10.0
ABANDONED_QUEUE_SECONDS = 600.0
UNUSED_DATASET_SECONDS = 30.0
UNUSED_REGISTERED_SECONDS = 30 * 86400.0
KEPT_QUEUES = 1024
CRASHES_TO_FAIL = 2
"""Counted in careful reads, which follow a first crash: three in all."""
MAX_CONSUMERS = 100_000


class State:
    """After each event, the shell journals `unsaved` and refreshes the jobs that `settle`."""

    def __init__(self, records: Iterable[Record] = (), now: float = 0) -> None:
        self.datasets: dict[str, Dataset] = {}
        self.jobs: dict[str, Job] = {}
        self.consumers: dict[str, Consumer] = {}
        self.roster = Roster()
        self.schedule = schedule.Schedule(self.roster)
        self.unsaved: dict[tuple[str, str], Record | None] = {}
        for record in sorted(records, key=lambda record: not isinstance(record, Job)):
            if isinstance(record, Dataset):
                self.datasets[record.id], record.used_at = record, now
            elif isinstance(record, Job):
                self.jobs[record.id], record.empty_since = record, now
            elif isinstance(record, Queue):
                self.jobs[record.job].queues[record.epoch] = record
            else:
                self.consumers[record.id] = record
                self.jobs[record.job].add(record)
                record.awaited_until = record.expires_at = now + CONSUMER_TIMEOUT

    def _save(self, *records: Record) -> None:
        self.unsaved.update((key_of(record), record) for record in records)

    def _erase(self, *records: Record) -> None:
        self.unsaved.update((key_of(record), None) for record in records)

    # Datasets

    def register(self, info: pb.DatasetInfo, now: float) -> Dataset:
        if not 0 < len(info.id) <= MAX_NAME:
            raise Refusal(f"A dataset id has 1 to {MAX_NAME} characters.")
        dataset = self.datasets.get(info.id)
        if dataset is None:
            dataset = Dataset(info.id, info.digest, info.fingerprint, info.plan, info.kept)
            self.datasets[info.id] = dataset
            self._save(dataset)
        elif info.fingerprint != dataset.fingerprint and info.digest != dataset.digest:
            raise Refusal(
                f"The dataset id {info.id!r} is registered with another pipeline (other ops, code "
                "or captured values). Use another id."
            )
        dataset.used_at = now
        return dataset

    def dataset(self, dataset_id: str) -> Dataset:
        if dataset_id not in self.datasets:
            raise Unknown(
                f"The dispatcher has no dataset {dataset_id!r}. Register it with register_dataset."
            )
        return self.datasets[dataset_id]

    def forget(self, dataset: Dataset) -> None:
        self._erase(self.datasets.pop(dataset.id))

    # Workers

    def attend(self, report: pb.WorkerReport, connection: int) -> None:
        self.roster.attend(report, connection)
        for crash in report.crashes:
            job = self.jobs.get(crash.job)
            if job and crash.executor not in job.crashes.setdefault(str(crash.call), []):
                job.crashes[str(crash.call)].append(crash.executor)
                self._save(job)
                self.schedule.touch(job, urgent=True)  # Before the record crashes any more.
        self.schedule.changed.update(self.jobs)

    def depart(self, worker_id: str, connection: int) -> None:
        if self.roster.depart(worker_id, connection):
            self.schedule.changed.update(self.jobs)

    # Consumers

    def join(self, request: pb.JoinRequest, now: float) -> Consumer:
        consumer = self.consumers.get(request.consumer)
        if consumer is None:
            consumer = self._admit(request, now)
        consumer.connections += 1
        return consumer

    def _admit(self, request: pb.JoinRequest, now: float) -> Consumer:
        agreement.check_bounds(request)
        if len(self.consumers) >= MAX_CONSUMERS:
            raise Refusal(f"The dispatcher has its limit of {MAX_CONSUMERS} consumers.")
        job = self.jobs.get(request.job)
        if job is None and request.job and request.spec.mode == "queue":
            raise Refusal(
                f"The dispatcher has lost job {request.spec.name!r} and with it the record of what "
                "was read. Keep its --work-dir across restarts. Make a new loader to start afresh."
            )
        job = job or self._live_job(request.spec.name, now) or self._create_job(request)
        agreement.check_joining(job, request)
        consumer = Consumer(
            request.consumer,
            job.id,
            request.index,
            request.count,
            request.last_step,
            request.trainer,
            request.host,
            list(request.tags),
            request.local_only,
        )
        consumer.original = consumer.rank not in job.ranks and not request.job
        self.consumers[consumer.id] = consumer
        job.add(consumer)
        self._save(consumer)
        self.schedule.note_coming_or_going(job, consumer)
        return consumer

    def _live_job(self, name: str, now: float) -> Job | None:
        job = self._named(name)
        if job is None or any(consumer.connections for consumer in job.consumers.values()):
            return job
        if any(now < consumer.awaited_until for consumer in job.consumers.values()):
            raise NotYet(f"job {name!r} is waiting to see whether its earlier consumers come back")
        return None

    def _named(self, name: str) -> Job | None:
        named = (job for job in self.jobs.values() if job.name == name and not job.replaced)
        return next(named, None) if name else None

    def _create_job(self, request: pb.JoinRequest) -> Job:
        spec = request.spec
        self.dataset(spec.dataset)
        lanes = spec.lanes or min(len(self.roster.listing(target_of(request)).executors), MAX_LANES)
        if not lanes:
            raise NotYet('processing_mode="off" runs a copy on each worker, and none has joined')
        if earlier := self._named(spec.name):
            earlier.replaced = True
            self._save(earlier)
        # A rank that comes back to a dispatcher without its journal brings the job's id.
        job = Job(
            request.job or uuid.uuid4().hex,
            spec.name,
            spec.dataset,
            spec.fingerprint,
            spec.signature,
            spec.mode,
            lanes,
            spec.block_length,
            spec.sharded,
            spec.indexed,
        )
        self.jobs[job.id] = job
        self._save(job)
        return job

    def disconnect(self, consumer: Consumer, now: float) -> None:
        consumer.connections -= 1
        consumer.awaited_until, consumer.expires_at = (
            now + RECONNECT_SECONDS,
            now + CONSUMER_TIMEOUT,
        )

    def leave(self, consumer_id: str, now: float, last: Usage | None = None) -> None:
        if consumer := self.consumers.get(consumer_id):
            consumer.usage = last or consumer.usage
            job = self._remove(consumer, now)
            if not job.consumers and not any(map(claims.waiting, job.queues.values())):
                self._end(job, now)

    def _remove(self, consumer: Consumer, now: float) -> Job:
        job = self.jobs[consumer.job]
        del self.consumers[consumer.id]
        job.remove(consumer)
        lockstep.forget(job, consumer)
        self.schedule.note_coming_or_going(job, consumer)
        self._erase(consumer)
        for epoch, spans in consumer.held.items():
            if queue := job.queues.get(int(epoch)):
                claims.give_back(queue, spans)
                self._save(queue)
        job.empty_since = now
        job.departed = usage.combined([job.departed, consumer.usage], rates=False)
        return job

    def _end(self, job: Job, now: float) -> None:
        del self.jobs[job.id]
        self.schedule.drop(job)
        self._erase(job, *job.queues.values())
        self.datasets[job.dataset].used_at = now

    def _consumer(self, consumer_id: str) -> tuple[Consumer, Job]:
        if consumer_id not in self.consumers:
            raise Unknown("The consumer has not joined.")
        return self.consumers[consumer_id], self.jobs[self.consumers[consumer_id].job]

    def report(self, report: pb.ConsumerReport, now: float) -> pb.Verdict:
        """The verdict has an error if the job's ranks have fallen out of step."""
        consumer, job = self._consumer(report.consumer)
        consumer.iterations, consumer.passes = report.iterations, list(report.passes)
        consumer.usage = report.usage
        job.costs.update(report.costs)
        if consumer.count > 1 and not job.error:
            job.error = lockstep.conflict(job, consumer)
            if job.error:
                self.schedule.touch(job, urgent=True)
        self.schedule.rebalance(job, now)
        return pb.Verdict(
            error=job.error,
            outlook=job.outlook,
            pause=schedule.REPORT_SECONDS * job.slowdown,
            claim_seconds=2 * len(job.consumers) / schedule.CLAIMS_PER_SECOND,
        )

    def claim(self, request: pb.ClaimRequest) -> Spans:
        consumer, job = self._consumer(request.consumer)
        if job.mode != "queue":
            raise Refusal("Only the consumers of a first-come queue claim.")
        if request.epoch < job.forgotten_epochs or request.sequence < consumer.sequence:
            return []
        if request.sequence > consumer.sequence:
            queue = job.queues.get(request.epoch) or self._open_queue(job, request.epoch)
            claims.claim(queue, consumer, request)
            self._save(queue, consumer)
        return consumer.granted

    def _open_queue(self, job: Job, epoch: int) -> Queue:
        if len(job.queues) >= KEPT_QUEUES:
            oldest = job.queues.pop(min(job.queues))
            job.forgotten_epochs = oldest.epoch + 1
            self._erase(oldest)
            self._save(job)
        return job.queues.setdefault(epoch, Queue(f"{job.id}/{epoch}", job.id, epoch))

    # Refreshes

    def settle(self, now: float, newcomer: Consumer | None = None) -> list[Job]:
        """Brings up to date the jobs whose turn it is, or else a `newcomer`'s if it must be."""
        if newcomer is None:
            jobs = self.schedule.due(now)
        else:
            job = self.jobs[newcomer.job]
            jobs = [] if schedule.has_view(job, newcomer) else [job]
        for job in jobs:
            self.schedule.settle(job, now)
        return jobs

    def refresh(self, consumer: Consumer, known: View) -> tuple[pb.Refresh, View]:
        """The news for a consumer that knows one view, and the view that it then has."""
        job = self.jobs[consumer.job]
        view = job.views[consumer.target]
        refresh = schedule.changes(consumer, view, known)
        refresh.job, refresh.lanes, refresh.error = job.id, job.lanes, job.error
        refresh.dataset, refresh.digest = job.dataset, self.datasets[job.dataset].digest
        refresh.all_executors = self.roster.executors
        refresh.crashing.extend(
            int(call) for call, dead in job.crashes.items() if len(dead) >= CRASHES_TO_FAIL
        )
        if known is schedule.NOTHING and job.mode == "broadcast":
            others = (c for c in job.consumers.values() if c.trainer != consumer.trainer)
            passes = [other.passes[-1] for other in others if other.passes and other.connections]
            if passes:
                refresh.furthest.CopyFrom(max(passes, key=lambda p: (p.epoch, p.position)))
        return refresh, view

    # Time

    def assess(self) -> None:
        """Brings every job's pace and outlook up to date."""
        schedule.pace(self.jobs.values())
        outlook.assess(self.jobs.values())

    def expire(self, now: float) -> None:
        for consumer in list(self.consumers.values()):
            if not consumer.connections and now >= consumer.expires_at:
                self._remove(consumer, now)
        for job in list(self.jobs.values()):
            # Only a queue has anything that consumers could not bring back with them.
            linger = ABANDONED_QUEUE_SECONDS if job.mode == "queue" else 0
            if not job.consumers and now >= job.empty_since + linger:
                self._end(job, now)
        used = {job.dataset for job in self.jobs.values()}
        for dataset in list(self.datasets.values()):
            linger = UNUSED_REGISTERED_SECONDS if dataset.kept else UNUSED_DATASET_SECONDS
            if dataset.id not in used and now >= dataset.used_at + linger:
                self.forget(dataset)

    def postpone(self, seconds: float) -> None:
        """The dispatcher itself was held up, so nobody could have come back in that time."""
        for consumer in self.consumers.values():
            consumer.awaited_until += seconds
            consumer.expires_at += seconds
