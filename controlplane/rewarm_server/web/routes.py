"""The routes of --http-listen and --https-listen."""

import contextlib
import logging
import ssl
from collections.abc import AsyncIterator

import prometheus_client
import structlog
from aiohttp import web
from grpc import StatusCode

from rewarm import v1 as pb
from rewarm._rpc import failures, request_ids
from rewarm._system import pem
from rewarm._system.files import expanded
from rewarm._values.addresses import Address
from rewarm.client.channel import NAMESPACE_HEADER
from rewarm.errors import OVERLOADED, ResourceExhausted, RewarmError
from rewarm_server import metrics
from rewarm_server.access.caller import Caller
from rewarm_server.jobs import Job
from rewarm_server.namespaces.registry import Namespaces
from rewarm_server.rpc.auth import Authenticator
from rewarm_server.settings import Settings
from rewarm_server.web import auth, coverage_cache, page
from rewarm_server.web.gauges import Gauges, Visible

log = structlog.get_logger()

PAGES_AT_ONCE = 4
# The page and the metrics tell nothing that those who may call this cannot find out.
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
    def __init__(
        self, settings: Settings, authenticator: Authenticator, namespaces: Namespaces
    ) -> None:
        self.coverage_cache = coverage_cache.CoverageCache(namespaces)
        self._settings = settings
        self._authenticator = authenticator
        self._namespaces = namespaces
        self._pages = 0
        self._registry = prometheus_client.CollectorRegistry()
        self._registry.register(metrics.REGISTRY)
        self._registry.register(Gauges(namespaces, self.coverage_cache))
        prometheus_client.ProcessCollector(registry=self._registry)
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

    async def metrics(self, request: web.Request) -> web.Response:
        """Serve the replica's own series to anyone, and a namespace's to those who may read it."""
        caller = None
        try:
            if "Authorization" in request.headers or self._settings.no_auth:
                caller, _ = await self._admit(request, "")
        except RewarmError as error:
            if not self._settings.no_auth:
                return web.Response(status=_HTTP_STATUSES[error.code], text=f"{error}\n")
        return web.Response(
            body=prometheus_client.generate_latest(Visible(self._registry, caller)),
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
                error = failures.answerable("GET /", failure)
                status = _HTTP_STATUSES.get(error.code, 500)
                html = page.refusal(error, request_ids.current())
        headers = page.HEADERS | ({"WWW-Authenticate": _CHALLENGE} if status == 401 else {})
        return web.Response(status=status, text=html, content_type="text/html", headers=headers)

    async def _admit(self, request: web.Request, namespace: str) -> tuple[Caller, str]:
        peer, host = request.remote or "", request.headers.get("Host", "")
        auth.check_connection(self._settings, peer, host, has_tls=request.secure)
        credentials = auth.as_bearer(request.headers.get("Authorization", ""))
        headers = ("authorization", credentials), (NAMESPACE_HEADER, namespace)
        return await self._authenticator.admit(headers, _AS_RPC)

    async def _page(self, request: web.Request) -> str:
        asked = request.query.get("namespace") or request.headers.get(NAMESPACE_HEADER, "")
        caller, name = await self._admit(request, asked)
        wanted, namespace = page.Wanted.parse(request.query), self._namespaces.get(name)
        # No tenant learns of another.
        others = [] if caller.namespace else sorted({e.name for e in self._namespaces} - {name})
        if self._pages == PAGES_AT_ONCE:
            raise ResourceExhausted(OVERLOADED, "too many pages are being drawn; load it again")
        self._pages += 1
        try:
            count, is_viewer = (
                await self.coverage_cache.recent(namespace),
                caller.role == pb.ROLE_VIEWER,
            )
            return await page.status(namespace, count, wanted, others, is_viewer=is_viewer)
        finally:
            self._pages -= 1


@contextlib.asynccontextmanager
async def serving(
    settings: Settings, authenticator: Authenticator, namespaces: Namespaces
) -> AsyncIterator[None]:
    page.compile_templates()
    routes, app = _Routes(settings, authenticator, namespaces), web.Application()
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
        cleanup.push_async_callback(
            Job(routes.coverage_cache.make_a_round, coverage_cache.INTERVAL).stop
        )
        for scheme, listen in (("http", settings.http_listen), ("https", settings.https_listen)):
            if listen:
                address = Address.parse(listen).check_free(f"--{scheme}-listen")
                tls = _tls(settings) if scheme == "https" else None
                await web.TCPSite(runner, address.host, address.port, ssl_context=tls).start()
                log.info("status page and metrics", url=f"{scheme}://{address}/")
        yield


def _tls(settings: Settings) -> ssl.SSLContext:
    """Use the API's certificate, and demand of clients what the API does."""
    assert settings.tls_cert
    assert settings.tls_key
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(expanded(settings.tls_cert), expanded(settings.tls_key))
    if settings.tls_client_ca:
        authorities = pem.read_authorities(settings.tls_client_ca)
        context.load_verify_locations(cadata=authorities.decode("ascii", "ignore"))
        context.verify_mode = ssl.CERT_REQUIRED
    return context
