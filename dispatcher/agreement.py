"""What the consumers of one job must agree on, and how each disagreement is worded."""

from feedline.dispatcher.records import Job, Refusal
from feedline.pipeline.signatures import difference
from feedline.protos.dispatcher_pb2 import JoinRequest
from feedline.transport.limits import MAX_LANES, MAX_NAME, MAX_RANKS

_MODES = {
    "ranks": "as ranks (consumer_index and num_consumers)",
    "broadcast": "by trainer_id",
    "queue": "as a first-come queue (job_name alone)",
}


def check_bounds(request: JoinRequest) -> None:
    spec = request.spec
    names = (request.consumer, request.job, request.trainer, request.host, spec.name, *request.tags)
    if not request.consumer or max(map(len, names)) > MAX_NAME:
        raise Refusal(f"A consumer needs an id, and names have at most {MAX_NAME} characters.")
    if spec.mode not in ("ranks", "broadcast", "queue") or not spec.block_length:
        raise Refusal("The job's mode or block length is not valid.")
    if not request.index < request.count <= MAX_RANKS or spec.lanes > MAX_LANES:
        raise Refusal(f"A job has at most {MAX_LANES} lanes, and 1 to {MAX_RANKS} ranks.")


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
