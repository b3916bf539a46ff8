"""Calls to a dispatcher, retried while it is out of reach. They run on the background loop."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc

from feedline.client import patience
from feedline.pipeline.errors import RefusedError
from feedline.transport import background, channels, credentials

T = TypeVar("T")

RETRY_SECONDS = 0.1


class NotFoundError(RefusedError):
    pass


class Dispatcher:
    def __init__(self, address: str) -> None:
        self.address = address
        self.key = credentials.load()
        self.problem = "it has not answered yet"
        self._channel: grpc.aio.Channel | None = None
        self._stub: Any = None

    @property
    def stub(self) -> Any:
        if self._channel is None:
            self._channel = channels.connect_to_dispatcher(self.address, self.key)
            self._stub = channels.dispatcher_stub(self._channel)
        return self._stub

    async def retried(self, call: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await call()
            except grpc.aio.AioRpcError as error:
                self.judge(error)
            await asyncio.sleep(RETRY_SECONDS)

    def judge(self, error: grpc.aio.AioRpcError) -> None:
        """Raises unless trying again may help."""
        if error.code() == grpc.StatusCode.NOT_FOUND:
            raise NotFoundError(error.details()) from None
        if error.code() in (
            grpc.StatusCode.FAILED_PRECONDITION,
            grpc.StatusCode.RESOURCE_EXHAUSTED,
        ):
            raise RefusedError(error.details()) from None
        if hopeless := channels.hopeless(error, self.address, self.key):
            raise hopeless from None
        self.problem = channels.brief(error)

    def reason(self) -> tuple[str, bool]:
        return (
            f"the dispatcher at {self.address}: {self.problem}. Check the address, and that "
            "`feedline dispatcher` runs there with a --host that this machine can reach."
        ), True

    async def close(self) -> None:
        if self._channel is not None:
            await self._channel.close()


def call_once(address: str, call: Callable[[Any], Awaitable[T]], timeout: float) -> T:
    """One call on a connection of its own. `call` is given the stub."""
    dispatcher = Dispatcher(address)

    async def run() -> T:
        try:
            return await dispatcher.retried(lambda: call(dispatcher.stub))
        finally:
            await dispatcher.close()

    future = background.submit(run())
    try:
        return patience.wait(future, dispatcher.reason, timeout)
    finally:
        future.cancel()
