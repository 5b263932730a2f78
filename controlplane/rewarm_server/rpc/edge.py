"""Every call passes here: authenticate, authorise, validate, handle, audit, and map errors."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from types import ModuleType
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from rewarm.errors import RewarmError, Unavailable
from rewarm.program import until_set
from rewarm.rpc import abort
from rewarm.text import snake_case
from rewarm_server.access import audit
from rewarm_server.access.gate import Gate
from rewarm_server.access.rules import RULES
from rewarm_server.namespaces.registry import Namespaces
from rewarm_server.rpc import validation
from rewarm_server.rpc.call import Call

Context = grpc.aio.ServicerContext[bytes, Message]

# An open stream's token is checked again this often.
_RECHECK_INTERVAL = 1.0


class Edge:
    def __init__(self, gate: Gate, namespaces: Namespaces, stopping: asyncio.Event) -> None:
        self._gate = gate
        self._namespaces = namespaces
        self._stopping = stopping

    def handlers(
        self, service: ServiceDescriptor, module: ModuleType
    ) -> "dict[str, grpc.RpcMethodHandler[Any, Any]]":
        """The module has a function for each RPC: `get_worker(request, call)` for GetWorker."""
        found: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
        for method in service.methods:
            handler = getattr(module, snake_case(method.name))
            encode = GetMessageClass(method.output_type).SerializeToString
            # No decoder: a request is parsed here, once its caller is known.
            if method.server_streaming:
                serve = self._stream(method, handler)
                found[method.name] = grpc.unary_stream_rpc_method_handler(serve, None, encode)
            else:
                serve = self._unary(method, handler)
                found[method.name] = grpc.unary_unary_rpc_method_handler(serve, None, encode)
        return found

    def _unary(
        self, method: MethodDescriptor, handler: Callable[[Any, Call], Awaitable[Message]]
    ) -> Callable[[bytes, Context], Any]:
        rpc, kind = method.name, GetMessageClass(method.input_type)

        async def serve(encoded: bytes, context: Context) -> Message:
            try:
                request, call = await self._open(rpc, kind, encoded, context, streams=False)
                if audit.is_audited(call.caller, rpc):
                    response = await _audited(handler, request, call, context.peer())
                else:
                    response = await handler(request, call)
                if RULES[rpc].writes:
                    await self._namespaces.keep(call.namespace.name)
                return response
            except Exception as error:
                await abort(context, rpc, error)

        return serve

    def _stream(
        self, method: MethodDescriptor, handler: Callable[[Any, Call], Any]
    ) -> Callable[[bytes, Context], Any]:
        rpc, kind = method.name, GetMessageClass(method.input_type)

        async def serve(encoded: bytes, context: Context) -> None:
            try:
                request, call = await self._open(rpc, kind, encoded, context, streams=True)
                if audit.is_audited(call.caller, rpc):
                    audit.record(
                        call.caller, call.namespace.name, context.peer(), request, None, "BEGUN"
                    )
                async with contextlib.aclosing(handler(request, call)) as responses:
                    sending = _send(responses, context)
                    await until_set(self._stopping, sending, self._recheck(rpc, call, context))
                if self._stopping.is_set():
                    raise Unavailable("SHUTTING_DOWN", "the server is shutting down")
            except Exception as error:
                await abort(context, rpc, error)

        return serve

    async def _open(
        self, rpc: str, kind: type[Message], encoded: bytes, context: Context, *, streams: bool
    ) -> tuple[Message, Call]:
        caller, name = await self._gate.admit(context.invocation_metadata() or (), rpc)
        request = validation.parse(kind, encoded)
        if streams or RULES[rpc].writes:
            self._namespaces.check_room(name)
        if streams:
            await self._namespaces.keep(name)
        namespace = self._namespaces.get(name)
        return request, Call(caller, namespace, self._namespaces.directory, context.time_remaining)

    async def _recheck(self, rpc: str, call: Call, context: Context) -> None:
        """Raises once the token has ended, or the store has been away for too long."""
        while True:
            await asyncio.sleep(_RECHECK_INTERVAL)
            await self._gate.admit(context.invocation_metadata() or (), rpc)
            await call.mirror.recent()


async def _send(responses: AsyncIterator[Message], context: Context) -> None:
    async for response in responses:
        await context.write(response)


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
