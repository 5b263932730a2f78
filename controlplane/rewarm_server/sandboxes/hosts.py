"""The control plane's calls to rewarm-worker."""

import contextlib
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, TypeVar

import grpc
import structlog
from google.protobuf.message import Message

from rewarm import host, request_ids, rpc, statuses
from rewarm import v1 as pb
from rewarm.addresses import Address
from rewarm.errors import RewarmError, SetupError, Unavailable
from rewarm.host import v1 as calls
from rewarm.text import quote
from rewarm_server.fleet import keys
from rewarm_server.fleet.model import Worker
from rewarm_server.store.base import Partition, Store

Response = TypeVar("Response", bound=Message)

log = structlog.get_logger()

_PING_SECONDS = 3
# These are too frequent to log, unless they fail.
_ROUTINE = ("Ping", "Inspect", "Sweep")
_OPTIONS = (
    ("grpc.ssl_target_name_override", host.TLS_NAME),
    ("grpc.max_receive_message_length", host.MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", False),
    # A launch has no deadline, so only pings can tell that its worker's machine has died.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.use_local_subchannel_pool", True),
)


class Unreachable(Unavailable):
    """The call may or may not have arrived."""

    def __init__(self, worker: Worker, cause: str) -> None:
        message = (
            f'the control plane cannot reach worker "{worker.id}" at {quote(worker.address)} '
            f"({cause}); is it running, and is that the address for its --advertise?"
        )
        super().__init__("WORKER_UNREACHABLE", message)


class Host:
    def __init__(self, worker: Worker, channel: grpc.aio.Channel, secret: str) -> None:
        self._worker = worker
        self._channel = channel
        # Background work has no caller, and gets an id of its own.
        self._request_id = request_ids.current() or request_ids.new()
        self._headers = (
            ("authorization", f"Bearer {secret}"),
            (request_ids.HEADER, self._request_id),
        )

    async def call(
        self, request: Message, response: type[Response], seconds: float | None = None
    ) -> Response:
        with self._logged(request), self._errors():
            answer: Response = await self._start(
                self._channel.unary_unary, request, response, seconds
            )
            return answer

    async def stream(self, request: Message, response: type[Response]) -> AsyncIterator[Response]:
        with self._logged(request), self._errors():
            async for answer in self._start(self._channel.unary_stream, request, response, None):
                yield answer

    def _start(
        self, kind: Any, request: Message, response: type[Message], timeout: float | None
    ) -> Any:
        method = kind(f"/rewarm.host.v1.HostService/{_rpc(request)}", None, response.FromString)
        return method(request.SerializeToString(), timeout=timeout, metadata=self._headers)

    @contextlib.contextmanager
    def _logged(self, request: Message) -> Iterator[None]:
        start, code = time.monotonic(), "OK"
        try:
            yield
        except BaseException as error:
            code = rpc.code_of(error)
            raise
        finally:
            (log.debug if code == "OK" and _rpc(request) in _ROUTINE else log.info)(
                "called a worker",
                rpc=_rpc(request),
                worker_id=self._worker.id,
                code=code,
                seconds=round(time.monotonic() - start, 3),
                request_id=self._request_id,
            )

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            with statuses.typed_errors("it", self._request_id):
                yield
        except RewarmError as error:
            # gRPC's own errors have no reason of ours. A wrong secret is not our caller's fault.
            if error.reason in (error.code.name, "SECRET_WRONG"):
                raise Unreachable(self._worker, error.message.rpartition(": ")[2]) from None
            raise


def _rpc(request: Message) -> str:
    return request.DESCRIPTOR.name.removesuffix("Request")


class Hosts:
    def __init__(self, store: Store, partition: Partition) -> None:
        self._store = store
        self._partition = partition

    @contextlib.asynccontextmanager
    async def reach(self, worker: Worker) -> AsyncIterator[Host]:
        """A worker that has just answered. A handshake is cheap beside anything asked of it."""
        (stored,) = await self._store.get([(self._partition, keys.ACCESS + worker.id)])
        if stored is None:
            raise Unreachable(worker, "it has registered without host_access")
        try:
            address = Address.parse(worker.address)
        except SetupError:
            raise Unreachable(worker, "that is not HOST:PORT") from None
        access = pb.HostAccess.FromString(stored.value)
        trust = grpc.ssl_channel_credentials(access.certificate.encode())
        async with grpc.aio.secure_channel(f"dns:///{address}", trust, _OPTIONS) as channel:
            reached = Host(worker, channel, access.secret)
            await reached.call(calls.PingRequest(), calls.PingResponse, _PING_SECONDS)
            yield reached
