"""Clients for the control plane's calls to rewarm-worker."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import grpc
import structlog
from google.protobuf.message import Message

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._host import v1 as calls
from rewarm._rpc import failures, request_ids, statuses
from rewarm._values.addresses import Address
from rewarm._values.text import quote
from rewarm.client.channel import KEEPALIVE_OPTIONS
from rewarm.client.renewable import RenewableChannel
from rewarm.client.uploads import upload_async
from rewarm.errors import FailedPrecondition, RewarmError, SetupError, Unavailable
from rewarm_server.fleet import keys
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.base import Partition, Store

Response = TypeVar("Response", bound=Message)

log = structlog.get_logger()

_SERVICE = "/rewarm.host.v1.HostService/"
_PING_SECONDS = 3
# These limits are per namespace. Some networks silently drop a connection that idles longer.
MAX_CHANNELS, IDLE_SECONDS = 256, 120
# These RPCs are so frequent that their successes are logged only at debug level.
_FREQUENT_RPCS = ("Ping", "Inspect", "Sweep", "Guest", "Tunnel")
_OPTIONS = (
    ("grpc.ssl_target_name_override", protocol.TLS_NAME),
    ("grpc.max_receive_message_length", protocol.MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", False),
    # A launch has no deadline, so only pings can detect that its worker's host has died.
    *KEEPALIVE_OPTIONS,
    # By default gRPC reads 4 MiB ahead on each stream, however slow our own caller is.
    ("grpc.http2.lookahead_bytes", 64 * 2**10),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.use_local_subchannel_pool", True),
)


class WorkerUnreachable(Unavailable):
    """A call failed in transit. The worker may or may not have received it."""

    def __init__(self, worker: Worker, cause: str) -> None:
        message = (
            f'the control plane cannot reach worker "{worker.id}" at {quote(worker.address)} '
            f"({cause}); is it running, and is that the address for its --advertise?"
        )
        super().__init__("WORKER_UNREACHABLE", message)


class WorkerClient:
    def __init__(self, worker: Worker, channel: grpc.aio.Channel, secret: str) -> None:
        self.worker = worker
        self._channel = channel
        self._streams: list[Any] = []
        # Background work has no caller's request id, so it gets a new one.
        self._request_id = request_ids.current() or request_ids.new()
        self._headers = (
            ("authorization", f"Bearer {secret}"),
            (request_ids.HEADER, self._request_id),
        )

    async def call(
        self, request: Message, response: type[Response], timeout_seconds: float | None = None
    ) -> Response:
        try:
            with self._logged(_rpc_name(response)), self._translated_errors():
                bind = self._channel.unary_unary
                result: Response = await self._start(bind, request, response, timeout_seconds)
                return result
        except RewarmError as error:
            # A traceback holds the gRPC call, whose socket stays open after the channel closes.
            failures.drop_tracebacks(error)
            raise

    async def stream(self, request: Message, response: type[Response]) -> AsyncIterator[Response]:
        index = len(self._streams)
        self._streams.append(self._start(self._channel.unary_stream, request, response, None))
        try:
            with self._logged(_rpc_name(response)), self._translated_errors():
                # Avoid `async for`: its iterator and the call form a reference cycle.
                while isinstance(result := await self._streams[index].read(), response):
                    yield result
        except RewarmError as error:
            failures.drop_tracebacks(error)
            raise

    async def upload(self, requests: AsyncIterable[Message], response: type[Response]) -> Response:
        """Send a client stream. If `requests` raises, the call is cancelled."""
        rpc = _rpc_name(response)
        stub: Any = self._channel.stream_unary(_SERVICE + rpc, _encode, response.FromString)
        try:
            with self._logged(rpc), self._translated_errors():
                result: Response = await upload_async(stub(metadata=self._headers), requests)
                return result
        except RewarmError as error:
            failures.drop_tracebacks(error)
            raise

    async def open_tunnel(self, request: calls.TunnelRequest) -> "Tunnel":
        """Connect to a port in a sandbox. The connection lasts until this client is closed."""
        decode = calls.TunnelResponse.FromString
        stub: Any = self._channel.stream_stream(_SERVICE + "Tunnel", _encode, decode)
        self._streams.append(stub(metadata=self._headers))
        tunnel = Tunnel(self._streams[-1], self._translated_errors)
        with self._logged("Tunnel"):
            await tunnel.send(request)
            await tunnel.read()
        return tunnel

    def close(self) -> None:
        """Cancel the open streams, which the worker would otherwise keep serving."""
        while self._streams:
            self._streams.pop().cancel()

    def _start(
        self, bind: Any, request: Message, response: type[Message], timeout: float | None
    ) -> Any:
        stub = bind(_SERVICE + _rpc_name(response), None, response.FromString)
        return stub(request.SerializeToString(), timeout=timeout, metadata=self._headers)

    @contextlib.contextmanager
    def _logged(self, rpc: str) -> Iterator[None]:
        start, code = time.monotonic(), "OK"
        try:
            yield
        except BaseException as error:
            code = failures.status_name(error)
            raise
        finally:
            (log.debug if code == "OK" and rpc in _FREQUENT_RPCS else log.info)(
                "called a worker",
                rpc=rpc,
                worker_id=self.worker.id,
                code=code,
                seconds=round(time.monotonic() - start, 3),
                request_id=self._request_id,
            )

    @contextlib.contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            with statuses.translate_errors("it", self._request_id):
                yield
        except RewarmError as error:
            # Report gRPC's own errors, whose reason is just their code, as an unreachable worker.
            # Do the same for a wrong secret, which is not our caller's fault.
            if error.reason in (error.code.name, "SECRET_WRONG"):
                raise WorkerUnreachable(self.worker, error.message.rpartition(": ")[2]) from None
            raise


class Tunnel:
    """A TCP connection to a port in a sandbox. One task may write while another reads."""

    def __init__(
        self, call: Any, translated_errors: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        self._call = call
        self._translated_errors = translated_errors

    async def send(self, request: calls.TunnelRequest) -> None:
        # A write fails only once the call has ended, and `read` reports why.
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            await self._call.write(request)

    async def write(self, data: bytes) -> None:
        await self.send(calls.TunnelRequest(data=data))

    async def read(self) -> bytes:
        """Return the next bytes, or none when the server in the sandbox has closed its end."""
        try:
            with self._translated_errors():
                response = await self._call.read()
        except RewarmError as error:
            failures.drop_tracebacks(error)
            raise
        if not isinstance(response, calls.TunnelResponse) or response.is_reset:
            raise Unavailable("BAD_RESPONSE", "the server in the sandbox reset the connection")
        return response.data


def _rpc_name(response: type[Message]) -> str:
    return response.DESCRIPTOR.name.removesuffix("Response")


def _encode(request: Message) -> bytes:
    return request.SerializeToString()


@dataclass
class _Connection:
    registration: tuple[object, ...]
    channel: RenewableChannel
    secret: str
    used_at: float = 0


def _registration_key(worker: Worker) -> tuple[object, ...]:
    return worker.address, worker.access_digest, worker.register_time


class WorkerClients:
    """A cache of open channels to the most recently called workers."""

    def __init__(self, store: Store, partition: Partition) -> None:
        self._store = store
        self._partition = partition
        # The keys are worker ids, with the least recently used first.
        self._connections: dict[str, _Connection] = {}

    @contextlib.asynccontextmanager
    async def connect(self, worker: Worker, entering: str = "") -> AsyncIterator[WorkerClient]:
        """Ping the worker and yield a client. If the ping fails, no request has been sent.

        `entering` names the launch that the next call will go into, if any.
        """
        connection = await self._get_connection(worker)
        with (
            connection.channel.using() as channel,
            contextlib.closing(WorkerClient(worker, channel, connection.secret)) as client,
        ):
            try:
                await client.call(
                    calls.PingRequest(launch_id=entering), calls.PingResponse, _PING_SECONDS
                )
            except WorkerUnreachable:
                # Drop the channel, or gRPC would fail every call until its backoff ends.
                if self._connections.get(worker.id) is connection:
                    self._drop(worker.id)
                raise
            yield client

    def for_sandbox(
        self, fleet: Fleet, sandbox: pb.Sandbox, *, enters: bool = False
    ) -> contextlib.AbstractAsyncContextManager[WorkerClient]:
        """Connect to the worker that has the sandbox's launch."""
        if worker := fleet.workers.get(sandbox.worker_id):
            return self.connect(worker, sandbox.launch_id if enters else "")
        where = f'sandbox "{sandbox.sandbox_id}" was on worker "{sandbox.worker_id}"'
        raise FailedPrecondition("WORKER_GONE", f"{where}, which is gone")

    def drop_unused(self, fleet: Fleet) -> None:
        """Close the channels that are idle, or whose workers are gone or have registered again."""
        for worker_id, connection in list(self._connections.items()):
            worker = fleet.workers.get(worker_id)
            is_current = worker and _registration_key(worker) == connection.registration
            if not is_current or time.monotonic() - connection.used_at > IDLE_SECONDS:
                self._drop(worker_id)

    def close(self) -> None:
        for worker_id in list(self._connections):
            self._drop(worker_id)

    async def _get_connection(self, worker: Worker) -> _Connection:
        if (connection := self._cached(worker)) is None:
            (stored,) = await self._store.get([(self._partition, keys.ACCESS + worker.id)])
            if stored is None:
                raise WorkerUnreachable(worker, "it has registered without host_access")
            # Another call may have connected meanwhile.
            connection = self._cached(worker) or _open(worker, stored.value)
        self._connections.pop(worker.id, None)
        self._connections[worker.id] = connection
        connection.used_at = time.monotonic()
        if len(self._connections) > MAX_CHANNELS:
            self._drop(next(iter(self._connections)))
        return connection

    def _cached(self, worker: Worker) -> _Connection | None:
        cached = self._connections.get(worker.id)
        if cached and cached.registration != _registration_key(worker):
            self._drop(worker.id)
        return self._connections.get(worker.id)

    def _drop(self, worker_id: str) -> None:
        self._connections.pop(worker_id).channel.retire()


def _open(worker: Worker, host_access: bytes) -> _Connection:
    try:
        address = Address.parse(worker.address)
    except SetupError:
        raise WorkerUnreachable(worker, "that is not HOST:PORT") from None
    access = pb.HostAccess.FromString(host_access)
    credentials = grpc.ssl_channel_credentials(access.certificate.encode())
    connect = partial(grpc.aio.secure_channel, f"dns:///{address}", credentials, _OPTIONS)
    return _Connection(_registration_key(worker), RenewableChannel(connect), access.secret)
