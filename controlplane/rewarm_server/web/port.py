"""The routes of --http-listen. Only the status page asks for a token."""

import contextlib
import logging
from collections.abc import AsyncIterator

import prometheus_client
from aiohttp import web
from grpc import StatusCode

from rewarm import request_ids, rpc
from rewarm.addresses import Address
from rewarm.client.channel import NAMESPACE_HEADER
from rewarm.errors import OVERLOADED, ResourceExhausted
from rewarm_server import metrics
from rewarm_server.access.gate import Gate
from rewarm_server.jobs import Job
from rewarm_server.namespaces.registry import Namespaces
from rewarm_server.settings import Settings
from rewarm_server.web import census, door, page
from rewarm_server.web.gauges import Gauges

PAGES_AT_ONCE = 4
# The page tells nothing that those who may call this cannot find out.
_AS_RPC = "GetFleetSummary"
_HTTP_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
}
_CHALLENGE = 'Basic realm="Rewarm: any name, and a token as the password"'


class _Routes:
    def __init__(self, settings: Settings, gate: Gate, namespaces: Namespaces) -> None:
        self.census = census.Census(namespaces)
        self._settings = settings
        self._gate = gate
        self._namespaces = namespaces
        self._pages = 0
        self._registry = prometheus_client.CollectorRegistry()
        self._registry.register(metrics.REGISTRY)
        self._registry.register(Gauges(namespaces, self.census))
        prometheus_client.ProcessCollector(registry=self._registry)
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

    async def metrics(self, _: web.Request) -> web.Response:
        return web.Response(
            body=prometheus_client.generate_latest(self._registry),
            headers={"Content-Type": prometheus_client.CONTENT_TYPE_PLAIN_0_0_4},
        )

    async def is_alive(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def is_ready(self, _: web.Request) -> web.Response:
        # It needs no token, so the cause is for the log alone.
        if self._namespaces.failure:
            return web.Response(status=503, text="not ready\n")
        return web.Response(text="ok\n")

    async def status(self, request: web.Request) -> web.Response:
        with request_ids.Serving((key.lower(), value) for key, value in request.headers.items()):
            try:
                status, html = 200, await self._page(request)
            except Exception as failure:
                error = rpc.answerable("GET /", failure)
                status = _HTTP_STATUSES.get(error.code, 500)
                html = page.refusal(error, request_ids.current())
        headers = page.HEADERS | ({"WWW-Authenticate": _CHALLENGE} if status == 401 else {})
        return web.Response(status=status, text=html, content_type="text/html", headers=headers)

    async def _page(self, request: web.Request) -> str:
        door.check_connection(self._settings, request.remote or "", request.headers.get("Host", ""))
        asked = request.query.get("namespace") or request.headers.get(NAMESPACE_HEADER, "")
        credentials = door.as_bearer(request.headers.get("Authorization", ""))
        headers = ("authorization", credentials), (NAMESPACE_HEADER, asked)
        caller, name = await self._gate.admit(headers, _AS_RPC)
        wanted, namespace = page.Wanted.parse(request.query), self._namespaces.get(name)
        # Only the root admin has a choice, and no tenant learns of another.
        others = [] if caller.namespace else sorted({e.name for e in self._namespaces} - {name})
        if self._pages == PAGES_AT_ONCE:
            raise ResourceExhausted(OVERLOADED, "too many pages are being drawn; load it again")
        self._pages += 1
        try:
            return await page.status(namespace, await self.census.recent(namespace), wanted, others)
        finally:
            self._pages -= 1


@contextlib.asynccontextmanager
async def serving(
    address: Address, settings: Settings, gate: Gate, namespaces: Namespaces
) -> AsyncIterator[None]:
    page.compile_templates()
    routes, app = _Routes(settings, gate, namespaces), web.Application()
    app.router.add_get("/", routes.status)
    app.router.add_get("/metrics", routes.metrics)
    app.router.add_get("/healthz", routes.is_alive)
    app.router.add_get("/readyz", routes.is_ready)
    # aiohttp would log a malformed request, and with it a token.
    silent = logging.Logger(__name__, logging.CRITICAL)
    runner = web.AppRunner(app, access_log=None, logger=silent, shutdown_timeout=1)
    await runner.setup()
    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.push_async_callback(runner.cleanup)
        cleanup.push_async_callback(Job(routes.census.make_a_round, census.INTERVAL).stop)
        await web.TCPSite(runner, address.host, address.port).start()
        yield
