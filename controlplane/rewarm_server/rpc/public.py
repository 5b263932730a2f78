"""gRPC's health and reflection services. They need no token, so they have tight limits."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from rewarm._rpc.failures import abort
from rewarm.errors import InvalidArgument, RewarmError
from rewarm_server.rpc.streams import MAX_STREAMS, StreamLimit

MAX_REQUEST_BYTES = 1024
# The decoder returns this for an oversized request. If it raised, gRPC would log a traceback.
_TOO_LARGE = object()


def add_health(server: grpc.aio.Server, status: health.aio.HealthServicer) -> None:
    _add_service(server, health_pb2.DESCRIPTOR.services_by_name["Health"], status)


def add_reflection(server: grpc.aio.Server, services: Iterable[str]) -> None:
    names = [*services, health.SERVICE_NAME, reflection.SERVICE_NAME]
    service = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
    _add_service(server, service, reflection.aio.ReflectionServicer(names))


def _add_service(server: grpc.aio.Server, service: Any, servicer: object) -> None:
    limit = StreamLimit(MAX_STREAMS)
    handlers = {rpc.name: _wrap(rpc, getattr(servicer, rpc.name), limit) for rpc in service.methods}
    generic = grpc.method_handlers_generic_handler(service.full_name, handlers)
    server.add_generic_rpc_handlers([generic])
    server.add_registered_method_handlers(service.full_name, handlers)


def _wrap(
    method: MethodDescriptor, handler: Any, limit: StreamLimit
) -> "grpc.RpcMethodHandler[Any, Any]":
    request_type = GetMessageClass(method.input_type)

    def decode(encoded: bytes) -> Any:
        return request_type.FromString(encoded) if len(encoded) <= MAX_REQUEST_BYTES else _TOO_LARGE

    async def unary(request: Any, context: Any) -> Any:
        if request is _TOO_LARGE:
            await abort(context, method.name, _too_large())
        return await handler(request, context)

    async def stream(request: Any, context: Any) -> None:
        try:
            with limit.acquire("", ""):
                if not method.client_streaming:
                    await unary(request, context)
                    return
                async for response in handler(_reject_oversized(request), context):
                    await context.write(response)
        except RewarmError as error:
            await abort(context, method.name, error)

    encode = GetMessageClass(method.output_type).SerializeToString
    if method.client_streaming:
        return grpc.stream_stream_rpc_method_handler(stream, decode, encode)
    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(stream, decode, encode)
    return grpc.unary_unary_rpc_method_handler(unary, decode, encode)


async def _reject_oversized(requests: AsyncIterator[Any]) -> AsyncIterator[Any]:
    async for request in requests:
        if request is _TOO_LARGE:
            raise _too_large()
        yield request


def _too_large() -> InvalidArgument:
    return InvalidArgument.of([("", f"the request must be at most {MAX_REQUEST_BYTES:,} bytes")])
