"""What the consumers of one job must agree on, and how each disagreement is worded."""

from collections.abc import Iterable

from feedline.dispatcher.records import Consumer, Job, Refusal
from feedline.pipeline.signatures import difference
from feedline.protos.dispatcher_pb2 import JoinRequest, PassReport

_READ_AHEAD_STEPS = 64
"""Ranks that leave an epoch together can be this far apart, through prefetchers of their own."""

_MODES = {
    "ranks": "as ranks (consumer_index and num_consumers)",
    "broadcast": "by trainer_id",
    "queue": "as a first-come queue (job_name alone)",
}


def check_joining(job: Job, request: JoinRequest) -> None:
    spec, advice = request.spec, "Make them agree, or use another job_name."
    if spec.fingerprint != job.fingerprint:
        how = difference(job.signature, spec.signature) or (
            "the ops are the same, so a function's code, a module or a captured value differs"
        )
        raise Refusal(f"Job {job.name!r} is running another pipeline: {how}. {advice}")
    if spec.mode != job.mode:
        raise Refusal(
            f"Job {job.name!r} is read {_MODES[job.mode]}, and this consumer asks to read it "
            f"{_MODES[spec.mode]}. {advice}"
        )
    settings: list[tuple[object, ...]] = [
        ("processing_mode", *("dynamic" if s else "off" for s in (job.sharded, spec.sharded))),
        ("lanes", job.lanes, spec.lanes or job.lanes),
        ("block_length", job.block_length, spec.block_length),
    ]
    peer = next((c for c in job.consumers.values() if c.trainer == request.trainer), None)
    if peer is not None:
        settings.insert(0, ("num_consumers", peer.count, request.count))
        settings.append(("last_step", peer.last_step or None, request.last_step or None))
    for name, theirs, ours in settings:
        if theirs != ours:
            raise Refusal(
                f"Job {job.name!r} has {name}={theirs!r}, and this consumer has {ours!r}. {advice}"
            )


def rank_conflict(consumer: Consumer, others: Iterable[Consumer]) -> str:
    """Why this rank and another would together lose or repeat data, if they would."""
    for other in others:
        if other.trainer == consumer.trainer and other.index != consumer.index:
            found = _left_alone(consumer, other) or _left_alone(other, consumer)
            if found := found or _started_apart(consumer, other):
                return found
    return ""


def is_reading(report: PassReport) -> bool:
    """Whether a pass is more than a peek."""
    return report.finished or report.steps > 1


def _left_alone(leaver: Consumer, stayer: Consumer) -> str:
    latest = {report.epoch: report for report in leaver.passes}
    for stayed in stayer.passes:
        left = latest.get(stayed.epoch)
        if left is None or left.finished or left is leaver.passes[-1] or left.start != stayed.start:
            continue
        if stayed.steps > left.steps + (1 if left.steps <= 1 else _READ_AHEAD_STEPS):
            return (
                f"Rank {leaver.index} left epoch {left.epoch} after {left.steps} step(s) and went "
                f"on to epoch {leaver.passes[-1].epoch}, while rank {stayer.index} kept reading, "
                "so part of the data would be lost. Every pass counts, even next(iter(loader)): "
                "make it on all ranks, or call set_epoch before each epoch."
            )
    return ""


def _started_apart(one: Consumer, other: Consumer) -> str:
    if not (one.original and other.original and one.first_pass and other.first_pass):
        return ""
    if one.first_pass == other.first_pass:
        return ""
    starts = (
        f"rank {rank.index} at position {start[1]} of epoch {start[0]}"
        for rank, start in ((one, one.first_pass), (other, other.first_pass))
    )
    return (
        f"The ranks began at different places: {' and '.join(starts)}. Load the same state, and "
        "make the same passes (next(iter(loader)) is one), on every rank."
    )
