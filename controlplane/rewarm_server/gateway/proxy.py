"""Forwards one request to a sandbox, and its response back, a chunk at a time."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable

import h11
from aiohttp import HttpVersion11, StreamReader, web

from rewarm._rpc import failures, request_ids
from rewarm._system.tasks import race
from rewarm._values.sandboxes import has_ended
from rewarm.errors import InvalidArgument, NotFound, RewarmError, Unavailable
from rewarm_server import metrics
from rewarm_server.access.grants import Grant
from rewarm_server.gateway import access, connections, headers, pages
from rewarm_server.gateway.context import Gateway
from rewarm_server.gateway.limits import CHUNK_BYTES
from rewarm_server.gateway.upstreams import Upstream, Waker
from rewarm_server.sandboxes import records

_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_HAS_NO_TYPE = web.ResponseKey("has_no_type", bool)


async def serve(request: web.Request, gateway: Gateway) -> web.StreamResponse:
    """Serve a request for a sandbox's URL."""
    target = request.rel_url.raw_path_qs
    try:
        grant, cookie = access.admit(
            request.method, target, request.headers, gateway.origin, gateway.signer
        )
    except RewarmError as error:
        metrics.GATEWAY_REQUESTS.labels(error.reason).inc()
        return pages.render(error)
    if not cookie:
        return await forward(request, gateway, grant)
    # The dot keeps a path such as //example.com from naming another host.
    location = f"/.{access.split_target(target)[0]}"
    redirect = {"Location": location, "Set-Cookie": cookie, "Cache-Control": "no-store"}
    return web.Response(status=307, headers=redirect)


async def forward(
    request: web.Request, gateway: Gateway, grant: Grant, waker: Waker | None = None
) -> web.StreamResponse:
    """Forward a request that has been admitted. A failure becomes an error page."""
    with request_ids.Serving(()):
        try:
            with gateway.limits.in_progress(grant):
                return await _Exchange(request, gateway, grant, waker).run()
        except Exception as failure:
            error = failures.to_public_error("gateway", _explain(failure, gateway, grant))
            metrics.GATEWAY_REQUESTS.labels(error.reason).inc()
            return pages.render(error)


async def drop_default_type(_: web.Request, response: web.StreamResponse) -> None:
    """Undo aiohttp's default Content-Type, with which a browser would download a page."""
    if response.get(_HAS_NO_TYPE):
        response.headers.popall("Content-Type", None)


class _Exchange:
    def __init__(
        self, request: web.Request, gateway: Gateway, grant: Grant, waker: Waker | None
    ) -> None:
        self._request = request
        self._grant = grant
        self._waker = waker
        self._upstreams = gateway.upstreams
        self._pacer = gateway.limits.chunks
        self._is_websocket = request.message.upgrade and _header_contains(
            request, "Upgrade", "websocket"
        )
        # Only a GET counts as an event stream. Every POST of MCP accepts events, but most are
        # short, and a POST that is cut cannot be repeated.
        wants_events = request.method == "GET" and _header_contains(
            request, "Accept", "text/event-stream"
        )
        self._is_long_lived = self._is_websocket or wants_events
        self._head = _build_head(request, gateway.origin.scheme, self._is_websocket)
        self._response: web.StreamResponse | None = None

    async def run(self) -> web.StreamResponse:
        # The server may have closed an idle connection, so only a repeatable request may use one.
        can_repeat = self._request.method in _SAFE_METHODS and not self._request.body_exists
        is_pooled = can_repeat and not self._is_long_lived
        if is_pooled and (idle := self._upstreams.take_idle(self._grant)):
            with contextlib.suppress(RewarmError, h11.RemoteProtocolError):
                return await self._use(idle, is_pooled=True)
        upstream = await self._open()
        try:
            return await self._use(upstream, is_pooled=is_pooled)
        except RewarmError as error:
            if not (can_repeat and error.reason == "SANDBOX_CONNECTION_LOST"):
                raise
        # A checkpoint has cut this slow request, so send it again.
        return await self._use(await self._open(), is_pooled=is_pooled)

    async def _open(self) -> Upstream:
        return await self._upstreams.open(
            self._grant, self._waker, is_long_lived=self._is_long_lived
        )

    async def _use(self, upstream: Upstream, *, is_pooled: bool) -> web.StreamResponse:
        """Send the request and relay the response. Raise only if the caller has had no bytes."""
        try:
            if self._request.body_exists:
                await upstream.send(self._head)
                # A server may answer before it has read the body.
                await race(self._send_body(upstream), self._respond(upstream))
            else:
                await upstream.send(self._head, h11.EndOfMessage())
                await self._respond(upstream)
        except (RewarmError, h11.RemoteProtocolError, ConnectionError, web.RequestPayloadError):
            if self._response is None:
                raise
            # The caller must be able to tell a cut response from a whole one.
            if self._request.version < HttpVersion11:
                connections.reset(self._request)
            self._request.protocol.force_close()
        finally:
            await self._upstreams.release(self._grant, upstream, may_keep=is_pooled)
        assert self._response is not None
        return self._response

    async def _send_body(self, upstream: Upstream) -> None:
        while data := await self._request.content.read(CHUNK_BYTES):
            await self._pacer.take_turn()
            await upstream.send(h11.Data(data))
        await upstream.send(h11.EndOfMessage())
        await asyncio.Future()  # The response ends the exchange.

    async def _respond(self, upstream: Upstream) -> None:
        while isinstance(head := await upstream.receive(), h11.InformationalResponse):
            if head.status_code == 101:
                await self._relay_websocket(upstream, head)
                return
            await self._pacer.take_turn()
        assert isinstance(head, h11.Response)
        response = await self._begin_response(head, [])
        while isinstance(event := await upstream.receive(), h11.Data):
            await response.write(event.data)
            await self._pacer.take_turn()
        await response.write_eof()

    async def _begin_response(
        self, head: h11.Response | h11.InformationalResponse, extra: headers.Headers
    ) -> web.StreamResponse:
        given = [(name.decode(), _decode(value)) for name, value in head.headers.raw_items()]
        if any(_CONTROL_CHARACTER.search(value) for _, value in given):
            raise h11.RemoteProtocolError("a header has a control character")
        response = web.StreamResponse(
            status=head.status_code, headers=headers.for_caller(given) + extra
        )
        response[_HAS_NO_TYPE] = "Content-Type" not in response.headers
        if extra or (self._request.version < HttpVersion11 and response.content_length is None):
            response.force_close()
        self._response = response
        metrics.GATEWAY_REQUESTS.labels("FORWARDED").inc()
        await response.prepare(self._request)
        return response

    async def _relay_websocket(self, upstream: Upstream, head: h11.InformationalResponse) -> None:
        """Copy bytes both ways. Frames are not parsed, so a message may have any size."""
        response = await self._begin_response(head, headers.WEBSOCKET)
        incoming = _RawReader(self._request)
        await response.write(upstream.http.trailing_data[0])
        await race(
            self._copy(incoming.read, upstream.write),
            self._copy(upstream.tunnel.read, response.write),
        )

    async def _copy(
        self, read: Callable[[], Awaitable[bytes]], write: Callable[[bytes], Awaitable[None]]
    ) -> None:
        while data := await read():
            await self._pacer.take_turn()
            await write(data)


class _RawReader:
    """Reads what follows an upgrade, in the place of aiohttp's parser of WebSocket frames."""

    def __init__(self, request: web.Request) -> None:
        self._stream = StreamReader(request.protocol, CHUNK_BYTES, loop=asyncio.get_running_loop())
        self.feed_eof = self._stream.feed_eof
        request.protocol.set_parser(self)  # type: ignore[arg-type]

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self._stream.feed_data(data)
        return False, b""

    async def read(self) -> bytes:
        return await self._stream.read(CHUNK_BYTES)


def _build_head(request: web.Request, scheme: str, is_websocket: bool) -> h11.Request:
    given = [
        (name.decode("latin-1"), value.decode("latin-1")) for name, value in request.raw_headers
    ]
    fields = headers.for_sandbox(given, scheme, request.remote or "")
    if is_websocket:
        fields += headers.WEBSOCKET
    if request.message.chunked:
        fields.append(("Transfer-Encoding", "chunked"))
    is_absolute = not request.raw_path.startswith("/")
    target = request.rel_url.raw_path_qs if is_absolute else request.raw_path
    try:
        return h11.Request(
            method=request.method,
            target=access.split_target(target)[0],
            headers=[(name.encode(), value.encode("latin-1")) for name, value in fields],
        )
    except (h11.LocalProtocolError, UnicodeError):
        message = "the request's path or one of its headers is malformed"
        raise InvalidArgument("BAD_REQUEST", message) from None


def _header_contains(request: web.Request, header: str, word: str) -> bool:
    return word in request.headers.get(header, "").lower()


def _decode(value: bytes) -> str:
    """Decode a header's value. aiohttp sends only UTF-8, so other bytes become U+FFFD."""
    return value.decode(errors="replace")


def _explain(error: Exception, gateway: Gateway, grant: Grant) -> Exception:
    """Translate an error into one that makes sense to a visitor of the URL."""
    if isinstance(error, h11.RemoteProtocolError):
        message = f"the server on port {grant.port} closed the connection, or does not speak HTTP"
        return Unavailable("BAD_RESPONSE", message)
    if isinstance(error, web.RequestPayloadError | ConnectionError):
        return InvalidArgument("BAD_REQUEST", "the request's body is malformed or incomplete")
    if not isinstance(error, RewarmError):
        return error
    if error.reason == "PORT_CLOSED":
        return Unavailable(error.reason, f"nothing listens on port {grant.port}")
    sandbox = records.get(gateway.namespaces.get(grant.namespace).mirror.view, grant.sandbox_id)
    if sandbox and (has_ended(sandbox) or records.uid_of(sandbox) != grant.uid):
        return NotFound("SANDBOX_ENDED", "the sandbox has ended")
    return error
