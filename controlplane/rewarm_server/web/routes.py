"""The HTTP routes that --http-listen and --https-listen serve."""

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
from rewarm_server.web.gauges import Gauges, NamespaceFilter

log = structlog.get_logger()

MAX_CONCURRENT_PAGES = 4
# The page and the metrics are authorised as this RPC: its callers can already read all they show.
_EQUIVALENT_RPC = "GetFleetSummary"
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
        self._rendering = 0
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
            body=prometheus_client.generate_latest(NamespaceFilter(self._registry, caller)),
            headers={"Content-Type": prometheus_client.CONTENT_TYPE_PLAIN_0_0_4},
        )

    async def healthz(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(self, _: web.Request) -> web.Response:
        # This route needs no token, so it does not reveal the cause.
        if self._namespaces.failure:
            return web.Response(status=503, text="not ready\n")
        return web.Response(text="ok\n")

    async def status(self, request: web.Request) -> web.Response:
        with request_ids.Serving((key.lower(), value) for key, value in request.headers.items()):
            try:
                status, html = 200, await self._render_page(request)
            except Exception as failure:
                error = failures.to_public_error("GET /", failure)
                status = _HTTP_STATUSES.get(error.code, 500)
                html = page.render_error(error, request_ids.current())
        headers = page.HEADERS | ({"WWW-Authenticate": _CHALLENGE} if status == 401 else {})
        return web.Response(status=status, text=html, content_type="text/html", headers=headers)

    async def _admit(self, request: web.Request, namespace: str) -> tuple[Caller, str]:
        peer, host = request.remote or "", request.headers.get("Host", "")
        auth.check_connection(self._settings, peer, host, has_tls=request.secure)
        credentials = auth.to_bearer(request.headers.get("Authorization", ""))
        headers = ("authorization", credentials), (NAMESPACE_HEADER, namespace)
        return await self._authenticator.admit(headers, _EQUIVALENT_RPC)

    async def _render_page(self, request: web.Request) -> str:
        requested = request.query.get("namespace") or request.headers.get(NAMESPACE_HEADER, "")
        caller, name = await self._admit(request, requested)
        params, namespace = page.Params.parse(request.query), self._namespaces.get(name)
        # A tenant must not learn the names of other tenants.
        others = [] if caller.namespace else sorted({n.name for n in self._namespaces} - {name})
        if self._rendering == MAX_CONCURRENT_PAGES:
            raise ResourceExhausted(OVERLOADED, "too many pages are being rendered; reload")
        self._rendering += 1
        try:
            coverage = await self.coverage_cache.recent(namespace)
            is_viewer = caller.role == pb.ROLE_VIEWER
            return await page.render(namespace, coverage, params, others, is_viewer=is_viewer)
        finally:
            self._rendering -= 1


@contextlib.asynccontextmanager
async def serving(
    settings: Settings, authenticator: Authenticator, namespaces: Namespaces
) -> AsyncIterator[None]:
    page.compile_templates()
    routes, app = _Routes(settings, authenticator, namespaces), web.Application()
    app.router.add_get("/", routes.status)
    app.router.add_get("/metrics", routes.metrics)
    app.router.add_get("/healthz", routes.healthz)
    app.router.add_get("/readyz", routes.readyz)
    # aiohttp would log a malformed request, including its token.
    silent = logging.Logger(__name__, logging.CRITICAL)
    runner = web.AppRunner(app, access_log=None, logger=silent, shutdown_timeout=1)
    await runner.setup()
    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.push_async_callback(runner.cleanup)
        refresher = Job(routes.coverage_cache.refresh_all, coverage_cache.INTERVAL)
        cleanup.push_async_callback(refresher.stop)
        for scheme, listen in (("http", settings.http_listen), ("https", settings.https_listen)):
            if listen:
                address = Address.parse(listen).check_free(f"--{scheme}-listen")
                tls = _tls_context(settings) if scheme == "https" else None
                await web.TCPSite(runner, address.host, address.port, ssl_context=tls).start()
                log.info("serving the status page and metrics", url=f"{scheme}://{address}/")
        yield


def _tls_context(settings: Settings) -> ssl.SSLContext:
    """Return a TLS context with the API's certificate, and its check of client certificates."""
    assert settings.tls_cert
    assert settings.tls_key
    context = pem.server_context(settings.tls_key, settings.tls_cert)
    if settings.tls_client_ca:
        authorities = pem.read_ca_certs(settings.tls_client_ca)
        context.load_verify_locations(cadata=authorities.decode())
        context.verify_mode = ssl.CERT_REQUIRED
    return context
