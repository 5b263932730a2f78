"""The server's side of Connect RPC with JSON, in which the SDK calls into a sandbox."""

import asyncio
import contextlib
import json
import struct
from collections.abc import AsyncGenerator, Awaitable, Callable

from aiohttp import web

from rewarm._rpc.failures import to_public_error
from rewarm._system.tasks import race
from rewarm.errors import DeadlineExceeded, InvalidArgument
from rewarm_server.gateway.e2b import errors, fields
from rewarm_server.gateway.e2b.access import Guest
from rewarm_server.gateway.e2b.fields import Fields
from rewarm_server.gateway.e2b.views import Json

Handler = Callable[[web.Request, Guest], Awaitable[web.StreamResponse]]
Unary = Callable[[web.Request, Guest, Fields], Awaitable[Json]]
Stream = Callable[[web.Request, Guest, Fields], AsyncGenerator[Json]]

_UNARY_TYPE, _STREAM_TYPE = "application/json", "application/connect+json"
# Each message of a stream follows its flags and its length.
_PREFIX = struct.Struct(">BI")
_IS_LAST = 2
# Load balancers close a connection that is silent for a minute.
_KEEPALIVE_SECONDS = 30


def read_timeout(request: web.Request) -> float | None:
    name = "Connect-Timeout-Ms"
    return Fields({name: request.headers.get(name)}).number(name, high=10**10) / 1000 or None


def timed_out_error() -> DeadlineExceeded:
    return DeadlineExceeded("TIMED_OUT", "the call's timeout has passed")


async def _read(request: web.Request, content_type: str) -> bytes:
    if request.content_type != content_type:
        raise errors.NotServed(f"this call in another content type than {content_type}")
    return await fields.read_body(request)


def unary(method: Unary) -> Handler:
    async def handle(request: web.Request, guest: Guest) -> web.Response:
        body = fields.parse(await _read(request, _UNARY_TYPE))
        answer = json.dumps(await method(request, guest, body)).encode()
        # Some clients refuse a content type that has a charset.
        return web.Response(body=answer, content_type=_UNARY_TYPE)

    return handle


def stream(method: Stream, keepalive: Json) -> Handler:
    async def handle(request: web.Request, guest: Guest) -> web.StreamResponse:
        body, timeout = _unwrap(await _read(request, _STREAM_TYPE)), read_timeout(request)
        response = web.StreamResponse(headers={"Content-Type": _STREAM_TYPE})
        await response.prepare(request)

        async def send_messages() -> None:
            async with contextlib.aclosing(method(request, guest, body)) as messages:
                async for message in messages:
                    await response.write(_wrap(message))

        async def send_keepalives() -> None:
            while True:
                await asyncio.sleep(_KEEPALIVE_SECONDS)
                await response.write(_wrap(keepalive))

        async def time_out() -> None:
            await (asyncio.sleep(timeout) if timeout else asyncio.Future[None]())
            raise timed_out_error()

        end: Json = {}
        try:
            with errors.inside_sandbox():
                await race(send_messages(), send_keepalives(), time_out())
        except ConnectionError:
            return response
        except Exception as error:
            end["error"] = errors.to_connect(to_public_error("e2b", error))
        with contextlib.suppress(ConnectionError):
            await response.write_eof(_wrap(end, _IS_LAST))
        return response

    return handle


def _wrap(message: Json, flags: int = 0) -> bytes:
    encoded = json.dumps(message).encode()
    return _PREFIX.pack(flags, len(encoded)) + encoded


def _unwrap(body: bytes) -> Fields:
    prefix, message = body[: _PREFIX.size], body[_PREFIX.size :]
    if prefix != _PREFIX.pack(0, len(message)):
        raise InvalidArgument.of([("", "the body must be one uncompressed message of Connect")])
    return fields.parse(message)
