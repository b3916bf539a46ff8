"""The first-come queue: who has claimed which positions of an iteration."""

from feedline.dispatcher.records import Consumer, Queue, Spans
from feedline.protos.dispatcher_pb2 import ClaimRequest


def claim(queue: Queue, consumer: Consumer, request: ClaimRequest) -> None:
    """Settles what the consumer has delivered or hands back, then grants it more."""
    if request.HasField("end") and queue.end is None:
        queue.end = request.end
    reported = [[span.start, span.stop] for span in request.undelivered]
    # What it was thought dead with has gone to others, whatever it reports.
    held = _overlap(consumer.held.pop(str(queue.epoch), []), reported)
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
    return queue.returned if queue.end is None else _overlap(queue.returned, [[0, queue.end]])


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


def _overlap(ours: Spans, theirs: Spans) -> Spans:
    pairs = ([max(a, c), min(b, d)] for a, b in ours for c, d in _merged(theirs))
    return [pair for pair in pairs if pair[0] < pair[1]]


def _merged(spans: Spans) -> Spans:
    merged: Spans = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return merged
