"""What a large job costs the dispatcher, and how its consumers divide the executors."""

import itertools
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from messages import DATASET, joining, worker

from feedline.client.roster import FEW, Roster
from feedline.dispatcher import schedule
from feedline.dispatcher.state import State
from feedline.protos import dispatcher_pb2 as pb

READY = SimpleNamespace(ready=True, failing=False)
FAILING = SimpleNamespace(ready=False, failing=True)


def cluster(workers):
    state = State()
    state.register(DATASET, now=0)
    for number in range(workers):
        attend(state, f"w{number}-", host=f"host {number}", tags=[f"zone {number % 2}"])
    return state


def attend(state, name, **fields):
    report = worker(name)
    report.MergeFrom(pb.WorkerReport(**fields))
    report.executors[0].host = report.host
    state.attend(report, connection=0)


class Follower:
    """A consumer's end of its refreshes."""

    def __init__(self, state, consumer, *, indexed=True, **fields):
        request = joining(consumer, **{"lanes": 1 if indexed else 8, **fields})
        request.spec.indexed = indexed
        self.state, self.consumer = state, state.join(request, now=0)
        self.known, self.roster = schedule.NOTHING, Roster()
        state.settle(0, self.consumer)

    def refresh(self):
        refresh, self.known = self.state.refresh(self.consumer, self.known)
        self.roster = self.roster.after(refresh)
        return refresh


def ranks(state, count, **fields):
    return [Follower(state, f"r{i}", index=i, count=count, **fields) for i in range(count)]


def shares(state, followers):
    state.settle(now=1000)
    for follower in followers:
        follower.refresh()
    return [follower.roster.wanted({}, None) for follower in followers]


def test_a_refresh_holds_only_what_has_changed():
    state = cluster(100)
    (rank,) = ranks(state, 1, indexed=False)
    assert len(rank.refresh().joined) == 100
    before, lost = rank.roster, rank.roster.tasks[3]
    assert rank.refresh().ByteSize() < 60 and rank.roster is before
    state.depart(lost[:-1], connection=0)
    attend(state, "new")
    state.settle(now=1)
    refresh = rank.refresh()
    assert ([e.id for e in refresh.joined], refresh.left) == (["new0"], [lost])
    assert list(refresh.moved) == [3] and rank.roster.tasks == state.jobs[refresh.job].tasks


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from("abcde"), st.booleans(), st.booleans()), max_size=30))
def test_a_consumer_that_misses_some_changes_still_ends_up_right(events):
    state = cluster(0)
    followers = ranks(state, 2, indexed=False)
    for now, (name, comes, heard) in enumerate(events):
        attend(state, name) if comes else state.depart(name, connection=0)
        state.settle(now)
        for follower in followers[: 1 + heard]:
            job = state.jobs[follower.refresh().job]
            assert set(follower.roster.executors) == {f"{w}0" for w in state.roster.workers}
            assert follower.roster.tasks == job.tasks


def test_large_jobs_slow_down_and_small_ones_do_not():
    state = cluster(1)
    large, small = ranks(state, 1000), [Follower(state, "s", name="small")]
    state.assess()
    pauses = [state.report(pb.ConsumerReport(consumer=c), now=0).pause for c in ("r0", "s")]
    assert pauses[1] == 0.5 and 1000 / pauses[0] + 1 / pauses[1] == pytest.approx(256)
    attend(state, "late")
    assert [job.name for job in state.settle(now=0.1)] == ["small"]
    assert [job.name for job in state.settle(now=3)] == ["job"]
    assert all(len(each.refresh().joined) == 2 for each in (large[0], small[0]))


def report(state, rank, *passes):
    reports = [pb.PassReport(epoch=e, steps=steps, finished=done) for e, steps, done in passes]
    return state.report(pb.ConsumerReport(consumer=f"r{rank}", passes=reports), now=0).error


@pytest.mark.parametrize("odd_one_first", [False, True])
def test_one_rank_in_a_thousand_that_leaves_an_epoch_is_told_to_all_at_once(odd_one_first):
    state = cluster(1)
    ranks(state, 1000)
    state.assess()
    for rank in range(1000):  # Leaving together is fine.
        assert not report(state, rank, (0, 100 + rank % 50, False), (1, 0, False))
    reports = [(rank, (1, 500, False)) for rank in range(1000) if rank != 700]
    reports.insert(0 if odd_one_first else 999, (700, (1, 9, False), (2, 0, False)))
    error = next(filter(None, (report(state, *each) for each in reports)))
    assert error.startswith("Rank 700 left epoch 1 after 9 step(s)")
    assert [job.error for job in state.settle(now=0)] == [error]


def test_witnesses_do_not_pile_up_or_outlive_their_ranks():
    state = cluster(1)
    job = state.jobs[ranks(state, 3)[0].consumer.job]
    for epoch, rank in itertools.product(range(50), range(2)):
        assert not report(state, rank, (epoch, 5, False), (epoch + 1, 0, False))
    assert len(job.witnesses) == 3
    state.leave("r0", now=0)
    state.leave("r1", now=0)
    assert not report(state, 2, (49, 500, False))


@pytest.mark.parametrize(
    ("executors", "count"), [(300, 300), (50, 333), (333, 7), (200, 1), (9, 40)]
)
@pytest.mark.parametrize("mode", ["ranks", "queue"])
def test_shares_are_bounded_and_use_all_executors_equally(executors, count, mode):
    state = cluster(executors)
    if mode == "ranks":
        found = shares(state, ranks(state, count))
    else:
        found = shares(state, [Follower(state, f"c{i}", mode=mode) for i in range(count)])
    uses = Counter(name for share in found for name in share)
    assert len(uses) == executors and len(set(uses.values())) == 1
    assert min(map(len, found)) >= max(min(FEW, executors), executors / count)
    assert max(map(len, found)) <= max(FEW + 1, 4 * executors / count + 1)


def test_ranks_with_different_tags_each_use_all_of_their_own():
    state = cluster(200)
    followers = [
        Follower(state, f"r{i}", index=i, count=40, tags=[f"zone {i // 20}"]) for i in range(40)
    ]
    uses = Counter(name for share in shares(state, followers) for name in share)
    assert len(uses) == 200 and set(uses.values()) == {4}


def test_a_share_takes_in_this_hosts_executors_and_widens_past_those_that_fail():
    state = cluster(200)
    rank = ranks(state, 200)[0]
    (share,) = shares(state, [rank])
    far = next(e for e in rank.roster.executors.values() if e.id not in share)
    assert rank.roster.wanted({}, far.host) == [far.id, *share]
    links, rounds = {}, 0
    while (wanted := rank.roster.wanted(links, None)) != list(links):
        links, rounds = dict.fromkeys(wanted, FAILING), rounds + 1
    assert len(links) == 200 and rounds <= 4
    assert rank.roster.wanted(dict.fromkeys(links, READY), None) == share


def test_a_stream_needs_its_owners_and_all_ranks_pick_the_same_stand_in():
    state = cluster(100)
    followers = ranks(state, 5, indexed=False)
    found = shares(state, followers)
    owners = followers[0].roster.tasks[:8]
    assert found == [owners] * 5
    links = {**dict.fromkeys(owners, READY), owners[2]: FAILING}
    (heir,) = {each.roster.owner(2, links) for each in followers}
    assert heir in owners and heir != owners[2]
    assert set(followers[0].roster.wanted(links, None)) == set(owners)
    links = dict.fromkeys(owners, FAILING)
    (heir,) = {each.roster.owner(2, links) for each in followers}
    assert heir not in owners and heir in followers[0].roster.wanted(links, None)


def test_a_large_queue_is_told_to_claim_seldom():
    state = cluster(1)
    for number in range(1000):
        Follower(state, f"q{number}", mode="queue")
    lasting = state.report(pb.ConsumerReport(consumer="q0"), now=0).claim_seconds
    assert 1000 / (lasting / 2) == pytest.approx(schedule.CLAIMS_PER_SECOND)
