"""What workers and consumers send, for tests of the dispatcher's state machine."""

from feedline.protos import dispatcher_pb2 as pb

DATASET = pb.DatasetInfo(id="d", digest="d", fingerprint="f", plan="{}")


def worker(name, executors=1):
    return pb.WorkerReport(
        id=name, executors=[pb.ExecutorInfo(id=f"{name}{i}") for i in range(executors)]
    )


def joining(consumer, name="job", mode="ranks", lanes=4, fingerprint="f", **fields):
    spec = pb.JobSpec(
        name=name,
        dataset="d",
        fingerprint=fingerprint,
        mode=mode,
        lanes=lanes,
        block_length=1,
        sharded=True,
    )
    return pb.JoinRequest(spec=spec, consumer=consumer, **{"count": 1, **fields})
