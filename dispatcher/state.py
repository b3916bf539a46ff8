"""The dispatcher's state machine. It does no I/O, and is told the time."""

import uuid
from collections import Counter
from collections.abc import Iterable

from feedline.dispatcher import agreement, claims, outlook, placement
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
    Worker,
    key_of,
)
from feedline.protos import dispatcher_pb2 as pb
from feedline.protos.usage_pb2 import Usage
from feedline.transport import usage
from feedline.transport.limits import MAX_LANES, MAX_NAME, MAX_RANKS

RECONNECT_SECONDS = 2.0
"""How long a job whose consumers have all lost their connections keeps its name."""
CONSUMER_TIMEOUT = 10.0
ABANDONED_QUEUE_SECONDS = 600.0
UNUSED_DATASET_SECONDS = 30.0
UNUSED_REGISTERED_SECONDS = 30 * 86400.0
REBALANCE_SECONDS = 1.0
STRIPES = 64
KEPT_QUEUES = 1024
CRASHES_TO_FAIL = 2
"""Counted in careful reads, which follow a first crash: three in all."""
MAX_CONSUMERS = 100_000


class State:
    """After each event, the shell journals `unsaved` and refreshes the consumers of `changed`."""

    def __init__(self, records: Iterable[Record] = (), now: float = 0) -> None:
        self.datasets: dict[str, Dataset] = {}
        self.jobs: dict[str, Job] = {}
        self.consumers: dict[str, Consumer] = {}
        self.workers: dict[str, Worker] = {}
        self.unsaved: dict[tuple[str, str], Record | None] = {}
        self.changed: set[str] = set()
        for record in sorted(records, key=lambda record: not isinstance(record, Job)):
            if isinstance(record, Dataset):
                self.datasets[record.id], record.used_at = record, now
            elif isinstance(record, Job):
                self.jobs[record.id], record.empty_since = record, now
            elif isinstance(record, Queue):
                self.jobs[record.job].queues[record.epoch] = record
            else:
                self.consumers[record.id] = self.jobs[record.job].consumers[record.id] = record
                self.jobs[record.job].seats.add((record.trainer, record.index))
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
        self.workers[report.id] = Worker(report, connection)
        for crash in report.crashes:
            job = self.jobs.get(crash.job)
            if job and crash.executor not in job.crashes.setdefault(str(crash.call), []):
                job.crashes[str(crash.call)].append(crash.executor)
                self._save(job)
        self.changed.update(self.jobs)

    def depart(self, worker_id: str, connection: int) -> None:
        """A connection that has been replaced may be found dead long after."""
        if worker_id in self.workers and self.workers[worker_id].connection == connection:
            del self.workers[worker_id]
            self.changed.update(self.jobs)

    def executors_for(self, consumer: Consumer | pb.JoinRequest) -> list[pb.ExecutorInfo]:
        reports = (worker.report for worker in self.workers.values())
        return [
            executor
            for report in reports
            if set(consumer.tags) <= set(report.tags)
            and (report.host == consumer.host or not consumer.local_only)
            for executor in report.executors
        ]

    # Consumers

    def join(self, request: pb.JoinRequest, now: float) -> Consumer:
        consumer = self.consumers.get(request.consumer)
        if consumer is None:
            consumer = self._admit(request, now)
        consumer.connections += 1
        return consumer

    def _admit(self, request: pb.JoinRequest, now: float) -> Consumer:
        _check_bounds(request)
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
        seat = (request.trainer, request.index)
        consumer.original = seat not in job.seats and not request.job
        if job.mode == "ranks" or consumer.count > 1:
            job.seats.add(seat)
        self.consumers[consumer.id] = job.consumers[consumer.id] = consumer
        self._save(consumer)
        first = len(job.consumers) == 1
        if first or self._task_count(job) != len(job.tasks) or _is_picky(consumer):
            self.changed.add(job.id)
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
        lanes = spec.lanes or min(len(self.executors_for(request)), MAX_LANES)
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
        del self.consumers[consumer.id], job.consumers[consumer.id]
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
        self._erase(job, *job.queues.values())
        self.datasets[job.dataset].used_at = now

    def _consumer(self, consumer_id: str) -> tuple[Consumer, Job]:
        if consumer_id not in self.consumers:
            raise Unknown("The consumer has not joined.")
        return self.consumers[consumer_id], self.jobs[self.consumers[consumer_id].job]

    def report(self, report: pb.ConsumerReport, now: float) -> pb.Verdict:
        """The verdict has an error if the job's ranks have fallen out of step."""
        consumer, job = self._consumer(report.consumer)
        before = (consumer.iterations, consumer.first_pass)
        consumer.iterations, consumer.passes = report.iterations, list(report.passes)
        for first in filter(agreement.is_reading, consumer.passes):
            consumer.first_pass = consumer.first_pass or (first.epoch, first.start)
        job.costs.update(report.costs)
        consumer.usage = report.usage
        if consumer.count > 1 and not job.error:
            others = list(job.consumers.values())
            if before == (consumer.iterations, consumer.first_pass) and consumer.passes:
                # Within a pass, only a rank that is in another one can be at odds with this one.
                epoch = consumer.passes[-1].epoch
                others = [c for c in others if c.passes and c.passes[-1].epoch != epoch]
            job.error = agreement.rank_conflict(consumer, others)
            if job.error:
                self.changed.add(job.id)
        if job.tasks and now >= job.placed_at + REBALANCE_SECONDS and self.place(job, now):
            self.changed.add(job.id)
        return pb.Verdict(error=job.error, outlook=job.outlook)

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

    # Tasks

    def _task_count(self, job: Job) -> int:
        if not job.indexed:
            return job.lanes + 1
        seats = {(consumer.trainer, consumer.index) for consumer in job.consumers.values()}
        twins = job.mode == "ranks" and len(seats) < len(job.consumers)
        return STRIPES if twins or job.mode == "broadcast" else 0

    def place(self, job: Job, now: float) -> bool:
        """Gives every task an executor. Returns whether anything moved."""
        targets = {(tuple(c.tags), c.local_only and c.host): c for c in job.consumers.values()}
        usable = {e.id: None for consumer in targets.values() for e in self.executors_for(consumer)}
        job.costs = {name: cost for name, cost in job.costs.items() if name in usable}
        job.executors = len(usable)
        count, before = self._task_count(job), job.tasks
        loads = Counter(t for other in self.jobs.values() if other is not job for t in other.tasks)
        # The closing lane does little, so it goes with the first lane and is not counted.
        even = count - (not job.indexed)
        tasks = placement.place((before + [""] * even)[:even], list(usable), job.costs, loads)
        job.tasks, job.placed_at = (tasks + tasks)[:count], now
        return job.tasks != before

    def refresh(self, consumer: Consumer, *, first: bool = False) -> pb.Refresh:
        job = self.jobs[consumer.job]
        executors = self.executors_for(consumer)
        numbers = {executor.id: i for i, executor in enumerate(executors)}
        refresh = pb.Refresh(
            job=job.id,
            dataset=job.dataset,
            digest=self.datasets[job.dataset].digest,
            lanes=job.lanes,
            executors=executors,
            tasks=[numbers.get(task, len(executors)) for task in job.tasks],
            crashing=[
                int(call) for call, dead in job.crashes.items() if len(dead) >= CRASHES_TO_FAIL
            ],
            error=job.error,
            all_executors=sum(len(worker.report.executors) for worker in self.workers.values()),
        )
        if first and job.mode == "broadcast":
            others = (c for c in job.consumers.values() if c.trainer != consumer.trainer)
            passes = [other.passes[-1] for other in others if other.passes and other.connections]
            if passes:
                refresh.furthest.CopyFrom(max(passes, key=lambda p: (p.epoch, p.position)))
        return refresh

    def settle(self, now: float) -> list[Job]:
        """Places the tasks of the jobs that have changed, and returns those jobs."""
        jobs = [self.jobs[name] for name in self.changed if name in self.jobs]
        self.changed.clear()
        for job in jobs:
            self.place(job, now)
        return jobs

    def assess(self) -> None:
        """Brings every job's outlook up to date."""
        usages = {
            job.id: [each.usage for each in job.consumers.values() if each.connections]
            for job in self.jobs.values()
        }
        loads = {name: outlook.load_of(each) for name, each in usages.items()}
        busy = sum(loads.values())
        for job in self.jobs.values():
            lanes, others = None if job.indexed else job.lanes, busy - loads[job.id]
            job.outlook = outlook.outlook(usages[job.id], lanes, job.executors, others)

    # Time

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


def _is_picky(consumer: Consumer) -> bool:
    return bool(consumer.tags) or consumer.local_only


def _check_bounds(request: pb.JoinRequest) -> None:
    spec = request.spec
    names = (request.consumer, request.job, request.trainer, request.host, spec.name, *request.tags)
    if not request.consumer or max(map(len, names)) > MAX_NAME:
        raise Refusal(f"A consumer needs an id, and names have at most {MAX_NAME} characters.")
    if spec.mode not in ("ranks", "broadcast", "queue") or not spec.block_length:
        raise Refusal("The job's mode or block length is not valid.")
    if not request.index < request.count <= MAX_RANKS or spec.lanes > MAX_LANES:
        raise Refusal(f"A job has at most {MAX_LANES} lanes, and 1 to {MAX_RANKS} ranks.")
