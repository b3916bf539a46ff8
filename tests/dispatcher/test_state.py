import json
import sqlite3
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from messages import DATASET, joining, worker

from feedline import ServiceError
from feedline.dispatcher import claims
from feedline.dispatcher import state as limits
from feedline.dispatcher.journal import Journal
from feedline.dispatcher.placement import place
from feedline.dispatcher.records import NotYet, Refusal, durable_fields, key_of
from feedline.dispatcher.state import State
from feedline.dispatcher.status import status_of
from feedline.protos import dispatcher_pb2 as pb


@pytest.fixture
def state():
    state = State()
    state.register(DATASET, now=0)
    return state


def test_only_the_tasks_of_a_worker_that_left_move(state):
    for name in "abc":
        state.attend(worker(name), connection=1)
    job = state.jobs[state.join(joining("x", lanes=9), now=0).job]
    state.settle(now=0)
    before = job.tasks[:9]
    state.depart("a", connection=1)
    state.settle(now=1)
    assert Counter(before) == {"a0": 3, "b0": 3, "c0": 3} and "a0" not in job.tasks
    assert all(old in (new, "a0") for old, new in zip(before, job.tasks))


def test_a_stale_connection_does_not_remove_its_worker(state):
    state.attend(worker("a"), connection=1)
    state.attend(worker("a"), connection=2)
    state.depart("a", connection=1)
    assert list(state.roster.workers) == ["a"]


def test_tasks_follow_speed_and_not_noise():
    names = list("abcd")
    even = place([""] * 64, names, {}, Counter())
    assert even[:8] == names * 2
    assert place(even, names, {"a": 1, "b": 1.2, "c": 0.9, "d": 1}, Counter()) == even
    assert Counter(place(even, names, {"a": 5, "b": 1, "c": 1, "d": 1}, Counter())) == {
        "a": 4,
        "b": 20,
        "c": 20,
        "d": 20,
    }
    assert place([""], names, {}, Counter("abd")) == ["c"]


def test_a_name_starts_afresh_once_its_consumers_are_gone(state):
    first = state.join(joining("x"), now=0)
    state.disconnect(first, now=10)
    with pytest.raises(NotYet):
        state.join(joining("y", fingerprint="edited"), now=10.1)
    assert (
        state.join(joining("y", fingerprint="edited"), now=10 + limits.RECONNECT_SECONDS).job
        != first.job
    )


def test_dead_consumers_idle_jobs_and_unused_datasets_are_released(state):
    state.register(pb.DatasetInfo(id="kept", kept=True), now=0)
    state.disconnect(state.join(joining("x"), now=0), now=0)
    state.expire(now=limits.CONSUMER_TIMEOUT - 1)
    assert state.jobs
    state.expire(now=limits.CONSUMER_TIMEOUT)
    assert not state.jobs and not state.consumers and "d" in state.datasets
    state.expire(now=limits.CONSUMER_TIMEOUT + limits.UNUSED_DATASET_SECONDS)
    assert list(state.datasets) == ["kept"]


def test_a_claim_whose_reply_was_lost_gets_the_same_reply(state):
    state.join(joining("x", mode="queue"), now=0)
    request = pb.ClaimRequest(consumer="x", sequence=1, count=5)
    assert state.claim(request) == state.claim(request) == [[0, 5]]
    assert state.claim(pb.ClaimRequest(consumer="x", sequence=2, count=5, end=8)) == [[5, 8]]


@pytest.mark.parametrize(
    "request_",
    [
        joining(""),
        joining("x", lanes=10**6),
        joining("x", index=1),
        joining("x", name="n" * 999),
        joining("x", mode="other"),
    ],
)
def test_a_request_past_a_limit_changes_nothing(state, request_):
    with pytest.raises(Refusal):
        state.join(request_, now=0)
    assert not state.jobs


def test_a_journal_is_for_one_dispatcher_of_no_older_version(tmp_path):
    journal = Journal(tmp_path)
    assert (tmp_path / "journal.sqlite").stat().st_mode & 0o077 == 0
    with pytest.raises(ServiceError, match="Another dispatcher"):
        Journal(tmp_path)
    journal.close()
    sqlite3.connect(tmp_path / "journal.sqlite").execute(
        "PRAGMA user_version = 2"
    ).connection.close()
    with pytest.raises(ServiceError, match=r"version 2.*Upgrade"):
        Journal(tmp_path)


def durable(state):
    queues = [queue for job in state.jobs.values() for queue in job.queues.values()]
    records = [*state.datasets.values(), *state.jobs.values(), *state.consumers.values(), *queues]
    return {key_of(record): json.dumps(durable_fields(record)) for record in records}


def positions(spans):
    return [position for start, stop in spans for position in range(start, stop)]


consumers = st.sampled_from("vwxyz")


class Events(RuleBasedStateMachine):
    """After each event: the invariants hold, and the journal rebuilds the same state."""

    def __init__(self):
        super().__init__()
        self.journal, self.state, self.now = Journal(None), State(), 0.0
        self.delivered = Counter()

    def teardown(self):
        self.journal.close()

    @rule(name=st.sampled_from("abc"), executors=st.integers(0, 3), call=st.integers(0, 2))
    def attend(self, name, executors, call):
        report = worker(name, executors)
        report.crashes.extend(
            pb.Crash(executor=name, job=job, call=call) for job in self.state.jobs if call
        )
        self.state.attend(report, connection=0)

    @rule(name=st.sampled_from("abc"))
    def depart(self, name):
        self.state.depart(name, connection=0)

    @rule(
        consumer=consumers,
        name=st.sampled_from(["queue", "queue", "ranks", ""]),
        lanes=st.sampled_from([0, 4, 4, 5]),
    )
    def join(self, consumer, name, lanes):
        self.state.register(DATASET, self.now)
        before = durable(self.state)
        try:
            self.state.join(joining(consumer, name, name or "ranks", lanes), self.now)
        except Refusal:
            assert durable(self.state) == before

    @precondition(lambda self: self.state.consumers)
    @rule(data=st.data(), cleanly=st.booleans())
    def go(self, data, cleanly):
        consumer = self.state.consumers[data.draw(st.sampled_from(sorted(self.state.consumers)))]
        if cleanly:
            self.state.leave(consumer.id, self.now)
        elif consumer.connections:
            self.state.disconnect(consumer, self.now)

    @rule(
        consumer=consumers,
        epoch=st.integers(0, 1),
        count=st.integers(0, 9),
        used=st.integers(0, 9),
        back=st.booleans(),
        twice=st.booleans(),
    )
    def claim(self, consumer, epoch, count, used, back, twice):
        consumer = self.state.consumers.get(consumer)
        if consumer is None or self.state.jobs[consumer.job].mode != "queue":
            return
        delivered = positions(consumer.held.get(str(epoch), []))[:used]
        self.delivered.update((consumer.job, epoch, position) for position in delivered)
        request = pb.ClaimRequest(
            consumer=consumer.id,
            sequence=consumer.sequence + 1,
            epoch=epoch,
            count=count,
            hand_back=back,
            end=30,
        )
        request.delivered.extend(pb.Span(start=p, stop=p + 1) for p in delivered)
        granted = positions(self.state.claim(request))
        assert len(granted) <= count
        assert not twice or positions(self.state.claim(request)) == granted

    @rule(consumer=consumers, cost=st.floats(0.001, 10))
    def report(self, consumer, cost):
        if consumer in self.state.consumers:
            self.state.report(
                pb.ConsumerReport(consumer=consumer, costs={"a0": cost, "b0": 1}), self.now
            )

    @rule(seconds=st.sampled_from([1, 3, 11, 700]))
    def tick(self, seconds):
        self.now += seconds
        self.state.expire(self.now)

    @rule()
    def restart(self):
        self.state = State(self.journal.records(), self.now)

    @invariant()
    def holds(self):
        state = self.state
        state.settle(self.now)
        self.journal.write(state.unsaved)
        state.unsaved.clear()
        assert durable(State(self.journal.records())) == durable(state)
        json.dumps(status_of(state))
        names = [job.name for job in state.jobs.values() if job.name and not job.replaced]
        assert len(names) == len(set(names))
        assert {c.id for job in state.jobs.values() for c in job.consumers.values()} == set(
            state.consumers
        )
        alive = {
            executor.id for each in state.roster.workers.values() for executor in each.executors
        }
        for job in state.jobs.values():
            assert job.dataset in state.datasets
            if job.tasks and job.consumers:
                assert len(job.tasks) == job.lanes + 1 and set(job.tasks) <= (alive or {""})
            for epoch, queue in job.queues.items():
                held = [
                    p for c in job.consumers.values() for p in positions(c.held.get(str(epoch), []))
                ]
                used = [p for (j, e, p) in self.delivered.elements() if (j, e) == (job.id, epoch)]
                assert sorted(held + used + positions(claims.waiting(queue))) == list(
                    range(queue.next)
                )


TestEvents = Events.TestCase
TestEvents.settings = settings(max_examples=80, stateful_step_count=60)
