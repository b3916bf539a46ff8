"""The first-come queue: who has claimed which positions of an iteration."""

from feedline.dispatcher.records import Consumer, Queue, Spans
from feedline.protos.dispatcher_pb2 import ClaimRequest


def claim(queue: Queue, consumer: Consumer, request: ClaimRequest) -> None:
    """Settles what the consumer has delivered or hands back, then grants it more."""
    if request.HasField("end") and queue.end is None:
        queue.end = request.end
    delivered = [[span.start, span.stop] for span in request.delivered]
    held = _without(consumer.held.pop(str(queue.epoch), []), delivered)
    if queue.end is not None:
        held = _without(held, [[queue.end, 2**64]])
    if request.hand_back:
        give_back(queue, held)
        held = []
    consumer.sequence, consumer.granted = request.sequence, _take(queue, request.count)
    if held or consumer.granted:
        consumer.held[str(queue.epoch)] = _merged(held + consumer.granted)


def give_back(queue: Queue, spans: Spans) -> None:
    queue.returned = _merged(queue.returned + spans)


def waiting(queue: Queue) -> Spans:
    """What was handed back and exists."""
    return _without(queue.returned, [] if queue.end is None else [[queue.end, 2**64]])


def _take(queue: Queue, count: int) -> Spans:
    granted, queue.returned = [], waiting(queue)
    while count and queue.returned:
        start, stop = queue.returned.pop(0)
        granted.append([start, min(stop, start + count)])
        if start + count < stop:
            queue.returned.insert(0, [start + count, stop])
        count -= granted[-1][1] - start
    stop = queue.next + count if queue.end is None else min(queue.next + count, queue.end)
    if queue.next < stop:
        granted.append([queue.next, stop])
        queue.next = stop
    return granted


def _without(spans: Spans, removed: Spans) -> Spans:
    for start, stop in _merged(removed):
        parts = (part for a, b in spans for part in ([a, min(b, start)], [max(a, stop), b]))
        spans = [part for part in parts if part[0] < part[1]]
    return list(spans)


def _merged(spans: Spans) -> Spans:
    merged: Spans = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return merged
