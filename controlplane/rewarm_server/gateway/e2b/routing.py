"""Picks out E2B's requests from the gateway's, admits them, and hands each to its handler."""

import re
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from rewarm._rpc import request_ids
from rewarm._rpc.failures import to_public_error
from rewarm._values.text import quote, shorten
from rewarm._values.urls import Origin
from rewarm.errors import PermissionDenied, Unauthenticated
from rewarm_server.gateway import proxy
from rewarm_server.gateway.context import Gateway
from rewarm_server.gateway.e2b import (
    access,
    connect,
    errors,
    files,
    identity,
    listing,
    processes,
    sandboxes,
    snapshots,
    transfers,
    watches,
)
from rewarm_server.gateway.e2b.access import ApiCall, Guest
from rewarm_server.gateway.e2b.fields import Fields, body_size
from rewarm_server.gateway.e2b.identity import Options
from rewarm_server.rpc.streams import TRANSFER_BYTES, StreamLimit

ApiHandler = Callable[[ApiCall], Awaitable[web.Response]]

MAX_API_CALLS = 3000
# E2B's agent in a sandbox, envd, has this port. Here the gateway answers in its place.
_ENVD_PORT = 49983
_ENVD_TOKEN, _TRAFFIC_TOKEN = "X-Access-Token", "E2b-Traffic-Access-Token"
_PORT_LABEL = re.compile("([1-9][0-9]{0,4})-([0-9a-z]+)")
_PROCESS, _FILESYSTEM = "/process.Process/", "/filesystem.Filesystem/"


async def _report_health(_: web.Request, __: Guest) -> web.Response:
    return web.Response(status=204)


_API_ROUTES: list[tuple[str, str, ApiHandler]] = [
    ("POST", "/sandboxes", sandboxes.create),
    ("POST", "/v2/sandboxes", sandboxes.create),
    ("GET", "/v2/sandboxes", listing.list_sandboxes),
    ("GET", "/sandboxes/{id}", sandboxes.get),
    ("DELETE", "/sandboxes/{id}", sandboxes.kill),
    ("POST", "/sandboxes/{id}/connect", sandboxes.connect),
    ("POST", "/v2/sandboxes/{id}/connect", sandboxes.connect),
    ("POST", "/sandboxes/{id}/pause", sandboxes.pause),
    ("POST", "/sandboxes/{id}/timeout", sandboxes.set_timeout),
    ("PUT", "/sandboxes/{id}/network", sandboxes.set_network),
    ("POST", "/sandboxes/{id}/fork", sandboxes.fork),
    ("POST", "/sandboxes/{id}/snapshots", snapshots.create),
    ("GET", "/snapshots", snapshots.list_snapshots),
    ("DELETE", "/templates/{id}", snapshots.delete),
]
_ENVD_ROUTES: dict[tuple[str, str], connect.Handler] = {
    ("GET", "/health"): _report_health,
    ("GET", "/files"): transfers.download,
    ("POST", "/files"): transfers.upload,
    ("POST", _PROCESS + "Start"): connect.stream(processes.start, processes.KEEPALIVE),
    ("POST", _PROCESS + "Connect"): connect.stream(processes.attach, processes.KEEPALIVE),
    ("POST", _PROCESS + "List"): connect.unary(processes.list_processes),
    ("POST", _PROCESS + "SendInput"): connect.unary(processes.send_input),
    ("POST", _PROCESS + "CloseStdin"): connect.unary(processes.close_stdin),
    ("POST", _PROCESS + "SendSignal"): connect.unary(processes.send_signal),
    ("POST", _PROCESS + "Update"): connect.unary(processes.resize),
    ("POST", _FILESYSTEM + "Stat"): connect.unary(files.get_info),
    ("POST", _FILESYSTEM + "ListDir"): connect.unary(files.list_directory),
    ("POST", _FILESYSTEM + "MakeDir"): connect.unary(files.make_directory),
    ("POST", _FILESYSTEM + "Move"): connect.unary(files.move),
    ("POST", _FILESYSTEM + "Remove"): connect.unary(files.remove),
    ("POST", _FILESYSTEM + "WatchDir"): connect.stream(watches.stream, watches.KEEPALIVE),
    ("POST", _FILESYSTEM + "CreateWatcher"): connect.unary(watches.create),
    ("POST", _FILESYSTEM + "GetWatcherEvents"): connect.unary(watches.poll),
    ("POST", _FILESYSTEM + "RemoveWatcher"): connect.unary(watches.remove),
}


def install(app: web.Application, gateway: Gateway) -> None:
    """Add the API's routes, and a middleware that passes on what is not E2B's."""
    router = _Router(gateway)
    for method, path, handler in _API_ROUTES:
        app.router.add_route(method, path, router.admitting(handler))
    app.middlewares.append(router.serve)


def _find_target(request: web.Request, origin: Origin) -> tuple[str, int] | None:
    """Return the id and the port of the sandbox that the host name or else the headers name."""
    if match := _PORT_LABEL.fullmatch(origin.label_of(request.host)):
        sandbox_id, port = match[2], match[1]
    elif sandbox_id := request.headers.get("E2b-Sandbox-Id", ""):
        port = request.headers.get("E2b-Sandbox-Port", str(_ENVD_PORT))
    else:
        return None
    return sandbox_id, Fields({"port": port}).number("port", low=1, high=65535)


def _names_e2b(request: web.Request) -> bool:
    has_header = "X-API-Key" in request.headers or "E2b-Sandbox-Id" in request.headers
    return has_header or request.path == "/files" or not request.match_info.http_exception


def _not_served_error(request: web.Request) -> errors.NotServed:
    # A sandbox's id is a secret, and errors are logged.
    path = re.sub("[0-9a-f]{32,}", "ID", request.path)
    return errors.NotServed(f"{request.method} {quote(shorten(path, 200))}")


class _Router:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._api_calls = StreamLimit(MAX_API_CALLS)

    @web.middleware
    async def serve(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        label = self._gateway.origin.label_of(request.host)
        is_bare = not label and not _names_e2b(request)
        if is_bare or (label not in ("", "api") and not _PORT_LABEL.fullmatch(label)):
            return await handler(request)
        with request_ids.Serving(()):
            try:
                return await self._route(request)
            except Exception as failure:
                is_connect = request.path.startswith((_PROCESS, _FILESYSTEM))
                return errors.respond(to_public_error("e2b", failure), is_connect=is_connect)

    async def _route(self, request: web.Request) -> web.StreamResponse:
        if target := _find_target(request, self._gateway.origin):
            sandbox_id, port = target
            guest = await access.find_guest(request, self._gateway, sandbox_id)
            if port == _ENVD_PORT:
                return await self._serve_envd(request, guest)
            return await self._serve_port(request, guest, port)
        if request.path == "/files":
            raise errors.NotServed("a file's URL under E2B_SANDBOX_URL; set E2B_DOMAIN instead")
        if request.match_info.http_exception:
            raise _not_served_error(request)
        return await request.match_info.handler(request)

    def admitting(self, handler: ApiHandler) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            async with access.admit(request, self._gateway, self._api_calls) as call:
                return await handler(call)

        return handle

    async def _serve_envd(self, request: web.Request, guest: Guest) -> web.StreamResponse:
        token = guest.secrets.envd_token
        if request.path == "/files" and "signature" in request.query:
            transfers.check_signature(request, token)
        elif not identity.is_equal(request.headers.get(_ENVD_TOKEN, ""), token):
            raise Unauthenticated("TOKEN_WRONG", f"{_ENVD_TOKEN} is not this sandbox's token")
        if (handler := _ENVD_ROUTES.get((request.method, request.path))) is None:
            raise _not_served_error(request)
        # A file is streamed, and any other body is held whole.
        size = TRANSFER_BYTES if request.path == "/files" else body_size(request)
        with (
            self._gateway.limits.in_progress(guest.grant(_ENVD_PORT), size),
            errors.inside_sandbox(),
        ):
            await self._wake(guest)
            return await handler(request, guest)

    async def _serve_port(
        self, request: web.Request, guest: Guest, port: int
    ) -> web.StreamResponse:
        headers, secrets = request.headers.copy(), guest.secrets
        is_allowed = identity.is_equal(headers.get(_TRAFFIC_TOKEN, ""), secrets.traffic_token)
        if not (is_allowed or Options.of(guest.sandbox).public):
            raise PermissionDenied("TOKEN_WRONG", f"this sandbox's ports need its {_TRAFFIC_TOKEN}")
        headers.popall(_TRAFFIC_TOKEN, None)
        # The code interpreter's SDK sends this one too. Any other value is the application's own.
        if secrets.envd_token in headers.getall(_ENVD_TOKEN, ()):
            del headers[_ENVD_TOKEN]
        with errors.inside_sandbox():
            await self._wake(guest)
        if len(headers) < len(request.headers):
            request = request.clone(headers=headers)
        return await proxy.forward(request, self._gateway, guest.grant(port), guest.wake)

    async def _wake(self, guest: Guest) -> None:
        await self._gateway.upstreams.wake(guest.grant(_ENVD_PORT), guest.wake)
