"""The path of every call: shed load, authenticate, authorise, validate, handle, audit, measure."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from types import ModuleType
from typing import Any, NamedTuple

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from rewarm import v1 as pb
from rewarm._rpc import request_ids
from rewarm._rpc.failures import abort, read_request, status_name
from rewarm._rpc.request_ids import Headers
from rewarm._system.tasks import race, run_until
from rewarm._values.text import snake_case
from rewarm.errors import InvalidArgument, Unauthenticated, Unavailable
from rewarm_server import metrics, validation
from rewarm_server.access.caller import Caller
from rewarm_server.namespaces.registry import Namespaces
from rewarm_server.rpc import audit, uploads
from rewarm_server.rpc.auth import Authenticator
from rewarm_server.rpc.call import Call
from rewarm_server.rpc.redaction import redact_for
from rewarm_server.rpc.responses import Context, ResponseWriter
from rewarm_server.rpc.rules import RULES
from rewarm_server.rpc.shedding import LoadShedder
from rewarm_server.rpc.streams import (
    MAX_HEARTBEAT_STREAMS,
    MAX_STREAMS,
    MAX_UNREAD,
    TRANSFER_BYTES,
    StreamLimit,
)

# An open stream's token, and the freshness of a watch, are checked at this interval.
_RECHECK_INTERVAL = 1.0
# A heartbeat stream caches its last message only up to this size.
_MAX_CACHED_BYTES = 2048


class _Rpc(NamedTuple):
    name: str
    path: str
    request_type: type[Message]
    is_stream: bool
    handler: Callable[..., Any]


class Dispatcher:
    def __init__(
        self,
        authenticator: Authenticator,
        namespaces: Namespaces,
        stopping: asyncio.Event,
        *,
        has_tls: bool,
    ) -> None:
        self._has_tls = has_tls
        self.shedder = LoadShedder()
        self._streams = StreamLimit(MAX_STREAMS)
        self._heartbeat_streams = StreamLimit(MAX_HEARTBEAT_STREAMS)
        self._unread = StreamLimit(MAX_UNREAD)
        self._authenticator = authenticator
        self._namespaces = namespaces
        self._stopping = stopping

    def build_handlers(self, service: ServiceDescriptor, module: ModuleType) -> dict[str, Any]:
        """Return gRPC's handlers for a service. GetWorker is served by `module.get_worker`."""
        return {method.name: self._build_handler(method, module) for method in service.methods}

    def _build_handler(self, method: MethodDescriptor, module: ModuleType) -> Any:
        rpc = _Rpc(
            name=method.name,
            path=f"/{method.containing_service.full_name}/{method.name}",
            request_type=GetMessageClass(method.input_type),
            is_stream=method.server_streaming,
            handler=getattr(module, snake_case(method.name)),
        )
        response_type = GetMessageClass(method.output_type)
        run: Callable[[_Rpc, Context, Headers], Awaitable[Message | None]]
        if method.client_streaming:
            run = self._serve_bidi if rpc.is_stream else self._serve_upload
        elif rpc.is_stream:
            run = self._serve_stream
        else:
            run = self._serve_in_sandbox if RULES[rpc.name].enters_sandbox else self._serve_unary

        # Keep the request out of this function's frame, since gRPC keeps that after an abort.
        async def serve(_: Any, context: Any) -> Any:
            headers = context.invocation_metadata() or ()
            if self.shedder.probe_header in headers:
                return response_type()
            with request_ids.Serving(headers):
                try:
                    return await run(rpc, context, headers)
                except Exception as error:
                    await abort(context, rpc.name, error)

        # Every RPC takes a stream of raw bytes, so that its request is read only after auth.
        encode = response_type.SerializeToString
        if rpc.is_stream:
            return grpc.stream_stream_rpc_method_handler(serve, None, encode)
        return grpc.stream_unary_rpc_method_handler(serve, None, encode)

    async def _serve_unary(self, rpc: _Rpc, context: Context, headers: Headers) -> Message:
        with _CallTimer(rpc.name):
            caller, namespace, encoded = await self._receive(rpc, context, headers)
            self.shedder.enter(rpc.name, len(encoded))
            try:
                request, call = await self._prepare(rpc, context, caller, namespace, encoded)
                return await self._respond(rpc, context, request, call)
            finally:
                self.shedder.leave(len(encoded))

    async def _serve_in_sandbox(
        self, rpc: _Rpc, context: Context, headers: Headers, min_bytes: int = 0
    ) -> Message:
        """Serve a unary call under the limits of a stream, since a sandbox can stall it."""
        with _CallTimer(rpc.name):
            caller, namespace, encoded = await self._receive(rpc, context, headers)
            with self._streams.acquire(namespace, caller.token_id, max(len(encoded), min_bytes)):
                request, call = await self._prepare(rpc, context, caller, namespace, encoded)
                responses = list[Message]()

                async def respond() -> None:
                    responses.append(await self._respond(rpc, context, request, call))

                await race(respond(), self._fail_when_revoked(headers))
                return responses[0]

    async def _serve_upload(self, rpc: _Rpc, context: Context, headers: Headers) -> Message:
        """Serve a client stream. Its handler gets the first message, and the data of the others."""

        async def read_chunks(first: pb.WriteFileRequest) -> AsyncGenerator[bytes, None]:
            async for chunk in uploads.read_chunks(context, first):
                yield chunk
            # The file must not be committed if the token has been revoked meanwhile.
            self._authenticator.recheck(headers)

        async def handle(first: pb.WriteFileRequest, call: Call) -> Any:
            async with contextlib.aclosing(read_chunks(first)) as chunks:
                return await rpc.handler(first, call, chunks)

        upload = rpc._replace(handler=handle)
        return await self._serve_in_sandbox(upload, context, headers, TRANSFER_BYTES)

    async def _respond(self, rpc: _Rpc, context: Context, request: Message, call: Call) -> Message:
        if audit.is_audited(call.caller, rpc.name):
            response = await audit.run(rpc.handler, request, call, context.peer())
        else:
            response = await rpc.handler(request, call)
        if RULES[rpc.name].writes:
            await self._namespaces.ensure_open(call.namespace.name)
        return redact_for(call.caller, response)

    async def _serve_stream(self, rpc: _Rpc, context: Context, headers: Headers) -> None:
        with _CallTimer(rpc.name):
            caller, namespace, encoded = await self._receive(rpc, context, headers)
            size = max(len(encoded), TRANSFER_BYTES if rpc.name == "ReadFile" else 0)
            with self._streams.acquire(namespace, caller.token_id, size):
                request, call = await self._prepare(rpc, context, caller, namespace, encoded)
                if audit.is_audited(caller, rpc.name):
                    audit.record(call, context.peer(), request, None, "BEGUN")
                async with contextlib.aclosing(rpc.handler(request, call)) as responses:
                    sending = race(
                        _send(responses, caller, context), self._fail_when_revoked(headers)
                    )
                    # Other streams end by themselves, so at shutdown they get the grace period.
                    if rpc.name.startswith("Watch"):
                        await self._until_shutdown(race(sending, _fail_when_stale(call)))
                    else:
                        await sending

    async def _serve_bidi(self, rpc: _Rpc, context: Context, headers: Headers) -> None:
        with contextlib.ExitStack() as stack:
            with _CallTimer(rpc.name, failures_only=True):
                caller, namespace = await self._admit(rpc, context, headers)
                stack.enter_context(self._heartbeat_streams.acquire(namespace, caller.token_id))
            await self._until_shutdown(self._serve_messages(rpc, context, headers))

    async def _serve_messages(self, rpc: _Rpc, context: Context, headers: Headers) -> None:
        """Handle each message of a stream as a separate call, and check its token each time."""
        writer, previous = ResponseWriter(context), None
        while isinstance(encoded := await context.read(), bytes):
            with _CallTimer(rpc.name):
                caller, namespace = await self._authenticator.admit(headers, rpc.name)
                # Nearly every message repeats the previous one, which is already validated.
                if (encoded, caller, namespace) != previous:
                    request, call = await self._prepare(rpc, context, caller, namespace, encoded)
                    previous = encoded, caller, namespace
                response = await rpc.handler(request, call)
            if len(encoded) > _MAX_CACHED_BYTES:
                del encoded, request
                previous = None
            await writer.write(redact_for(caller, response))

    async def _until_shutdown(self, job: Awaitable[None]) -> None:
        await run_until(self._stopping, job)
        if self._stopping.is_set():
            raise Unavailable("SHUTTING_DOWN", "the server is shutting down")

    async def _receive(
        self, rpc: _Rpc, context: Context, headers: Headers
    ) -> tuple[Caller, str, bytes]:
        """Admit a call and read its request. A slow sender counts as a stream, not as load."""
        self.shedder.arrive(rpc.name, rpc.path)
        try:
            caller, namespace = await self._admit(rpc, context, headers)
        finally:
            self.shedder.leave(0)
        with self._unread.acquire(namespace, caller.token_id):
            return caller, namespace, await read_request(context)

    async def _admit(self, rpc: _Rpc, context: Context, headers: Headers) -> tuple[Caller, str]:
        if self._has_tls and context.peer().startswith("unix"):
            raise Unauthenticated("TLS_REQUIRED", "this socket is for the server's own probes")
        caller, namespace = await self._authenticator.admit(headers, rpc.name)
        # A malformed request id has been replaced, so that this refusal can be found in the log.
        if request_ids.given(headers) not in ("", request_ids.current()):
            raise InvalidArgument.of([(request_ids.HEADER, request_ids.RULE)])
        return caller, namespace

    async def _prepare(
        self, rpc: _Rpc, context: Context, caller: Caller, name: str, encoded: bytes
    ) -> tuple[Message, Call]:
        """Validate the request, and return the handler's arguments for the namespace `name`."""
        request = validation.parse(rpc.request_type, encoded)
        if rpc.is_stream or RULES[rpc.name].writes:
            self._namespaces.check_limit(name)
        if rpc.is_stream:
            await self._namespaces.ensure_open(name)
        namespace = self._namespaces.get(name)
        return request, Call(caller, namespace, self._namespaces, context.time_remaining)

    async def _fail_when_revoked(self, headers: Headers) -> None:
        """Raise once the token is known to be revoked or expired. A store outage does not raise."""
        while True:
            await asyncio.sleep(_RECHECK_INTERVAL)
            self._authenticator.recheck(headers)


class _CallTimer:
    __slots__ = ("_failures_only", "_rpc", "_start")

    def __init__(self, rpc: str, *, failures_only: bool = False) -> None:
        self._rpc = rpc
        self._failures_only = failures_only

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error or not self._failures_only:
            metrics.rpc_duration(self._rpc, status_name(error)).observe(
                time.perf_counter() - self._start
            )


async def _send(responses: AsyncIterator[Message], caller: Caller, context: Context) -> None:
    writer = ResponseWriter(context)
    async for response in responses:
        await writer.write(redact_for(caller, response))


async def _fail_when_stale(call: Call) -> None:
    """Raise after a long store outage, which a watcher would otherwise mistake for no changes."""
    while True:
        await asyncio.sleep(_RECHECK_INTERVAL)
        await call.mirror.recent()
