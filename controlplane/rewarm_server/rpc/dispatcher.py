"""Every call passes here: shed, authenticate, authorise, validate, handle, audit, count."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from types import ModuleType
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from rewarm._rpc import request_ids
from rewarm._rpc.failures import abort, code_of, read_request
from rewarm._rpc.request_ids import Headers
from rewarm._system.tasks import first_of, until_set
from rewarm._values.text import snake_case
from rewarm.errors import InvalidArgument, RewarmError, Unauthenticated, Unavailable
from rewarm_server import metrics, validation
from rewarm_server.access.caller import Caller
from rewarm_server.namespaces.registry import Namespaces
from rewarm_server.rpc import audit, redaction
from rewarm_server.rpc.auth import Authenticator
from rewarm_server.rpc.call import Call
from rewarm_server.rpc.rules import RULES
from rewarm_server.rpc.shedding import LoadShedder
from rewarm_server.rpc.streams import MAX_HEARTBEAT_STREAMS, MAX_STREAMS, MAX_UNREAD, StreamLimit

Context = grpc.aio.ServicerContext[bytes, Message]

# An open stream's token is checked again this often.
_RECHECK_INTERVAL = 1.0
# A heartbeat stream keeps its last message between beats only up to this size.
_KEPT_BYTES = 2048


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

    def handlers(
        self, service: ServiceDescriptor, module: ModuleType
    ) -> "dict[str, grpc.RpcMethodHandler[Any, Any]]":
        """The module has a function for each RPC: `get_worker(request, call)` for GetWorker."""
        found: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
        for method in service.methods:
            handler = redaction.for_viewers(getattr(module, snake_case(method.name)))
            encode = GetMessageClass(method.output_type).SerializeToString
            # Each takes a stream, with no decoder: a request is read once its caller is known.
            if method.client_streaming:
                serve: Any = self._conversation(method, handler)
                found[method.name] = grpc.stream_stream_rpc_method_handler(serve, None, encode)
            elif method.server_streaming:
                serve = self._stream(method, handler)
                found[method.name] = grpc.stream_stream_rpc_method_handler(serve, None, encode)
            else:
                serve = self._unary(method, handler)
                found[method.name] = grpc.stream_unary_rpc_method_handler(serve, None, encode)
        return found

    def _unary(
        self, method: MethodDescriptor, handler: Callable[[Any, Call], Awaitable[Message]]
    ) -> Callable[[Any, Context], Any]:
        rpc, kind = method.name, GetMessageClass(method.input_type)

        path, shedder = _path(method), self.shedder

        async def answer(context: Context, headers: Headers) -> Message:
            admitted, encoded = await self._receive(rpc, path, context, headers)
            shedder.enter(rpc, len(encoded))
            try:
                request, call = await self._open(
                    rpc, kind, encoded, context, admitted, streams=False
                )
                if audit.is_audited(call.caller, rpc):
                    response = await _audited(handler, request, call, context.peer())
                else:
                    response = await handler(request, call)
                if RULES[rpc].writes:
                    await self._namespaces.ensure_open(call.namespace.name)
                return response
            finally:
                shedder.leave(len(encoded))

        async def serve(_: Any, context: Context) -> Message:
            if shedder.probe in (headers := context.invocation_metadata() or ()):
                return GetMessageClass(method.output_type)()
            with request_ids.Serving(headers):
                try:
                    with _Counted(rpc):
                        return await answer(context, headers)
                except Exception as error:
                    await abort(context, rpc, error)

        return serve

    def _conversation(
        self, method: MethodDescriptor, handler: Callable[[Any, Call], Awaitable[Message]]
    ) -> Callable[[Any, Context], Any]:
        """Each message is a call of its own, with its token checked anew."""
        rpc, kind = method.name, GetMessageClass(method.input_type)

        async def converse(context: Context, headers: Headers) -> None:
            last = None
            while isinstance(encoded := await context.read(), bytes):
                with _Counted(rpc):
                    admitted = await self._authenticator.admit(headers, rpc)
                    # Nearly every message is the last one again, which has been checked.
                    if (encoded, admitted) != last:
                        request, call = await self._open(
                            rpc, kind, encoded, context, admitted, streams=True
                        )
                        last = encoded, admitted
                    response = await handler(request, call)
                if len(encoded) > _KEPT_BYTES:
                    del encoded, request
                    last = None
                await context.write(response)

        async def serve(_: Any, context: Context) -> None:
            with request_ids.Serving(headers := context.invocation_metadata() or ()):
                try:
                    with contextlib.ExitStack() as held:
                        with _Counted(rpc, if_ok=False):
                            caller, name = await self._admit(rpc, context, headers)
                            limit = self._heartbeat_streams
                            held.enter_context(limit.holding(name, caller.token_id))
                        await self._until_stopping(converse(context, headers))
                except Exception as error:
                    await abort(context, rpc, error)

        return serve

    def _stream(
        self, method: MethodDescriptor, handler: Callable[[Any, Call], Any]
    ) -> Callable[[Any, Context], Any]:
        rpc, kind = method.name, GetMessageClass(method.input_type)

        path, shedder = _path(method), self.shedder

        async def answer(context: Context, headers: Headers) -> None:
            admitted, encoded = await self._receive(rpc, path, context, headers)
            caller, name = admitted
            with self._streams.holding(name, caller.token_id, len(encoded)):
                request, call = await self._open(
                    rpc, kind, encoded, context, admitted, streams=True
                )
                await send(request, call, context, headers)

        async def send(request: Message, call: Call, context: Context, headers: Headers) -> None:
            if audit.is_audited(call.caller, rpc):
                audit.record(
                    call.caller, call.namespace.name, context.peer(), request, None, "BEGUN"
                )
            async with contextlib.aclosing(handler(request, call)) as responses:
                sending = first_of(_send(responses, context), self._recheck(headers))
                # A stream that will end by itself gets the time that unary calls get.
                if rpc == "WatchWorkers":
                    await self._until_stopping(first_of(sending, _until_stale(call)))
                else:
                    await sending

        async def serve(_: Any, context: Context) -> None:
            if shedder.probe in (headers := context.invocation_metadata() or ()):
                return
            with request_ids.Serving(headers):
                try:
                    with _Counted(rpc):
                        await answer(context, headers)
                except Exception as error:
                    await abort(context, rpc, error)

        return serve

    async def _until_stopping(self, job: Awaitable[None]) -> None:
        await until_set(self._stopping, job)
        if self._stopping.is_set():
            raise Unavailable("SHUTTING_DOWN", "the server is shutting down")

    async def _receive(
        self, rpc: str, path: str, context: Context, headers: Headers
    ) -> tuple[tuple[Caller, str], bytes]:
        """Admit a call, and read its request. One that is slow to come costs only its token."""
        self.shedder.arrive(rpc, path)
        try:
            caller, name = admitted = await self._admit(rpc, context, headers)
        finally:
            self.shedder.leave(0)
        with self._unread.holding(name, caller.token_id):
            return admitted, await read_request(context)

    async def _admit(self, rpc: str, context: Context, headers: Headers) -> tuple[Caller, str]:
        if self._has_tls and context.peer().startswith("unix"):
            raise Unauthenticated("TLS_REQUIRED", "this socket is for the server's own probes")
        admitted = await self._authenticator.admit(headers, rpc)
        # A malformed one has been replaced, so that even this refusal can be looked up.
        if request_ids.given(headers) not in ("", request_ids.current()):
            raise InvalidArgument.of([(request_ids.HEADER, request_ids.RULE)])
        return admitted

    async def _open(
        self,
        rpc: str,
        kind: type[Message],
        encoded: bytes,
        context: Context,
        admitted: tuple[Caller, str],
        *,
        streams: bool,
    ) -> tuple[Message, Call]:
        caller, name = admitted
        request = validation.parse(kind, encoded)
        if streams or RULES[rpc].writes:
            self._namespaces.check_limit(name)
        if streams:
            await self._namespaces.ensure_open(name)
        namespace = self._namespaces.get(name)
        return request, Call(caller, namespace, self._namespaces, context.time_remaining)

    async def _recheck(self, headers: Headers) -> None:
        """Raises once the token is known to have ended. An outage of the store ends no stream."""
        while True:
            await asyncio.sleep(_RECHECK_INTERVAL)
            self._authenticator.recheck(headers)


class _Counted:
    __slots__ = ("_if_ok", "_rpc", "_start")

    def __init__(self, rpc: str, *, if_ok: bool = True) -> None:
        self._rpc = rpc
        self._if_ok = if_ok

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error or self._if_ok:
            metrics.calls(self._rpc, code_of(error)).observe(time.perf_counter() - self._start)


def _path(method: MethodDescriptor) -> str:
    return f"/{method.containing_service.full_name}/{method.name}"


async def _send(responses: AsyncIterator[Message], context: Context) -> None:
    async for response in responses:
        await context.write(response)


async def _until_stale(call: Call) -> None:
    """Raises once the store has been away for too long, when silence would pass for no change."""
    while True:
        await asyncio.sleep(_RECHECK_INTERVAL)
        await call.mirror.recent()


async def _audited(
    handler: Callable[[Any, Call], Awaitable[Message]], request: Message, call: Call, peer: str
) -> Message:
    # A call that was cut off may still have taken effect, so it gets its line too.
    response, code = None, "UNKNOWN"
    try:
        response, code = await handler(request, call), "OK"
        return response
    except RewarmError as error:
        code = error.code.name
        raise
    finally:
        audit.record(call.caller, call.namespace.name, peer, request, response, code)
