"""How the closing lane gets the other lanes' leftovers. What it cannot get, it computes again."""

import asyncio
import contextlib
import functools

import grpc

from feedline.pipeline import cursor as cursors
from feedline.pipeline.errors import StateError
from feedline.protos.executor_pb2 import LeftoversRequest, Read, Reply
from feedline.transport import channels, executor_rpc
from feedline.transport.carriers import Packed, Parcel, Receiver, Sender
from feedline.transport.credentials import Key
from feedline.worker.library import Held

_PATIENCE_SECONDS = 5


def packed(held: Held, request: LeftoversRequest) -> Packed:
    held.pipeline.code.activate()
    reply = Reply()
    entries = held.job.leftovers(request.epoch, request.lane, request.digest)
    return reply, Sender("").pack([entries], reply)


async def fetch(job: str, read: Read, own_address: str, key: Key) -> dict[int, Parcel]:
    parcels: dict[int, Parcel] = {}

    async def fetch_one(channel: grpc.aio.Channel, lane: int, point: str) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError, OSError, StateError):
            digest = cursors.unpack(point)[1]
            request = LeftoversRequest(job=job, epoch=read.epoch, lane=lane, digest=digest)
            call = executor_rpc.call_leftovers(channel, request, _PATIENCE_SECONDS)
            receive = functools.partial(executor_rpc.next_message, call)
            payload = (await executor_rpc.next_replies(call))[0].payload
            parcels[lane] = await Receiver("").receive(payload, receive)

    async with contextlib.AsyncExitStack() as stack:
        others = {end.address for end in read.ends} - {"", own_address}
        opened = {a: await stack.enter_async_context(channels.connect(a, key)) for a in others}
        await asyncio.gather(
            *(
                fetch_one(opened[end.address], lane, end.restart_point.packed)
                for lane, end in enumerate(read.ends)
                if end.address in opened
            )
        )
    return parcels
