"""gRPC channels and servers, always with mutual TLS."""

import contextlib
import functools
import os
import resource
from collections.abc import Iterable
from typing import Any

# gRPC would print each failed handshake and lost connection, which Feedline explains itself.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# Its fork handlers restart its threads in the child, which then crashes: a DataLoader's, for one.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc

from feedline.pipeline.errors import ServiceError
from feedline.protos import dispatcher_pb2_grpc
from feedline.transport import addresses
from feedline.transport.credentials import SERVER_NAME, Key

PART_BYTES = 1 << 20
MAX_MESSAGE_BYTES = 32 << 20
"""Elements and pipelines travel in parts. The largest whole message holds restart points."""

PING_SECONDS = 2
PING_TIMEOUT_SECONDS = 6
"""Pings are answered outside Python. So they find a frozen or cut-off process, and never mistake
for one a process whose function holds the GIL."""

_SLOW_PING_SECONDS = 5
_SLOW_PING_TIMEOUT_SECONDS = 20
"""For a server, and whoever calls a dispatcher: no read waits on these. When thousands connect at
once, pings and handshakes queue for seconds. Giving up on them would only lengthen the queue."""
_IDLE_SECONDS = 10

_BOTH_SIDES = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
_CLIENT = [
    ("grpc.ssl_target_name_override", SERVER_NAME),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    # Left to itself, gRPC widens the window until it holds hundreds of megabytes for a slow reader.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
]
_SERVER = [
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 100),
    ("grpc.http2.max_ping_strikes", 0),
    # Calls queue up while a function holds the GIL, and must not be dropped for it.
    ("grpc.server_max_unrequested_time_in_server", 24 * 3600),
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
]


def _pings(seconds: int, timeout: int) -> list[tuple[str, int]]:
    return [
        ("grpc.keepalive_time_ms", seconds * 1000),
        ("grpc.keepalive_timeout_ms", timeout * 1000),
        ("grpc.http2.ping_timeout_ms", timeout * 1000),
        ("grpc.min_reconnect_backoff_ms", timeout * 1000),  # The limit on connecting.
    ]


_SLOW_PINGS = _pings(_SLOW_PING_SECONDS, _SLOW_PING_TIMEOUT_SECONDS)


def connect(address: str, key: Key) -> grpc.aio.Channel:
    """A channel that soon notices when the other side stops answering."""
    return _channel(address, key, _pings(PING_SECONDS, PING_TIMEOUT_SECONDS))


def connect_to_dispatcher(address: str, key: Key) -> grpc.aio.Channel:
    """A patient channel, which holds no connection while it has had no call for a while."""
    idling = ("grpc.client_idle_timeout_ms", _IDLE_SECONDS * 1000)
    return _channel(address, key, [*_SLOW_PINGS, idling])


@functools.cache
def _keep_polling() -> grpc.aio.Channel:
    """A channel that never connects and is never collected.

    gRPC shuts its poller down when the last channel is collected, on whichever thread that is, and
    closes a socket that the event loop may be about to read.
    """
    return grpc.aio.secure_channel("localhost", grpc.local_channel_credentials())


def _channel(address: str, key: Key, options: list[tuple[str, int]]) -> grpc.aio.Channel:
    _keep_polling()
    secrets = grpc.ssl_channel_credentials(key.certificate, key.private, key.certificate)
    return grpc.aio.secure_channel(f"dns:///{address}", secrets, [*_BOTH_SIDES, *_CLIENT, *options])


def dispatcher_stub(channel: grpc.aio.Channel) -> Any:
    return dispatcher_pb2_grpc.DispatcherStub(channel)  # type: ignore[no-untyped-call]


def listen(host: str, ports: Iterable[int], key: Key) -> tuple[grpc.aio.Server, int]:
    """A server, not yet started, on the first free one of `ports`."""
    allow_many_sockets()
    server = grpc.aio.server(options=[*_BOTH_SIDES, *_SERVER, *_SLOW_PINGS])
    secrets = grpc.ssl_server_credentials(
        [(key.private, key.certificate)], key.certificate, require_client_auth=True
    )
    tried = []
    for port in ports:
        try:
            return server, server.add_secure_port(addresses.join(host, port), secrets)
        except RuntimeError:
            tried.append(port)
    which = f"port {tried[0]}" if len(tried) == 1 else f"any of the ports {tried[0]}-{tried[-1]}"
    raise ServiceError(
        f"Cannot listen on {which} of {host}: it is in use, or the host is not an address of this "
        "machine. Choose another."
    )


def allow_many_sockets() -> None:
    """The usual soft limit of 1,024 descriptors is there for `select`, which nothing here uses."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own hard limit, "unlimited".
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def until_hang_up() -> contextlib.suppress:
    """For a server that writes replies: a caller that has gone is no error."""
    return contextlib.suppress(grpc.aio.InternalError, ConnectionError)


def hopeless(error: grpc.aio.AioRpcError, address: str, key: Key) -> ServiceError | None:
    """The error to raise at once, if trying again cannot help."""
    details = error.details() or ""
    if "CERTIFICATE_VERIFY_FAILED" in details:
        return ServiceError(
            f"The server at {address} has another key than {key}. Copy the cluster's key there, "
            "or name it in FEEDLINE_CREDENTIALS."
        )
    if "WRONG_VERSION_NUMBER" in details or error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return ServiceError(
            f"What answers at {address} is not a Feedline dispatcher of this version. Use the "
            "address that `feedline dispatcher` printed."
        )
    return None


def brief(error: BaseException) -> str:
    """Why a call failed, without gRPC's wrapping."""
    if not isinstance(error, grpc.aio.AioRpcError):
        return str(error) or type(error).__name__
    details = error.details() or error.code().name
    for sign, cause in (
        ("Connection refused", "nothing listens there"),
        ("resolving", "the name does not resolve"),
        ("DNS", "the name does not resolve"),
        ("ping timeout", "it stopped answering"),
        ("Socket closed", "the connection was closed"),
    ):
        if sign in details:
            return cause
    return details.rpartition("last error: ")[2]
