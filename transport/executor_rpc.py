"""The two calls of an executor, whose replies are followed by raw bytes. See executor.proto."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import grpc
import numpy as np

from feedline.pipeline.chunk import Positions
from feedline.protos import executor_pb2 as pb

_SERVICE = "feedline.v1.Executor"

MAX_READ = 1 << 20
"""The most positions in one read."""


def handlers(read: Callable[..., Any], leftovers: Callable[..., Any]) -> grpc.GenericRpcHandler:
    methods: Any = {
        "Read": grpc.stream_stream_rpc_method_handler(read, pb.Request.FromString),
        "Leftovers": grpc.unary_stream_rpc_method_handler(
            leftovers, pb.LeftoversRequest.FromString
        ),
    }
    return grpc.method_handlers_generic_handler(_SERVICE, methods)


def call_read(channel: grpc.aio.Channel) -> Any:
    return channel.stream_stream(f"/{_SERVICE}/Read", pb.Request.SerializeToString)()


def call_leftovers(channel: grpc.aio.Channel, request: pb.LeftoversRequest, timeout: float) -> Any:
    method: Any = channel.unary_stream(f"/{_SERVICE}/Leftovers", type(request).SerializeToString)
    return method(request, timeout=timeout)


async def next_message(call: Any) -> bytes:
    # gRPC never frees the message of a read whose task is cancelled. Cancelling the call ends it.
    reading = asyncio.ensure_future(call.read())
    reading.add_done_callback(lambda done: done.cancelled() or done.exception())
    message = await asyncio.shield(reading)
    if message is grpc.aio.EOF:
        raise ConnectionResetError("the executor ended the call")
    return message  # type: ignore[no-any-return]


async def next_replies(call: Any) -> Sequence[pb.Reply]:
    return pb.Replies.FromString(await next_message(call)).replies


def to_message(positions: Positions) -> pb.Positions:
    if isinstance(positions, range):
        return pb.Positions(start=positions.start, step=positions.step, count=len(positions))
    return pb.Positions(listed=positions.astype("<i8").tobytes())


def from_message(message: pb.Positions) -> Positions:
    positions: Positions
    if message.listed:
        positions = np.frombuffer(message.listed, "<i8").astype(np.int64)
        ascending = positions[0] >= 0 and bool((np.diff(positions) > 0).all())
    else:
        step = message.step or 1
        positions = range(
            message.start, message.start + min(message.count, MAX_READ + 1) * step, step
        )
        ascending = positions.stop < 2**63
    if not ascending or len(positions) > MAX_READ:
        raise ValueError(f"A read has at most {MAX_READ} positions, in ascending order.")
    return positions
