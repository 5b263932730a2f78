"""The HTTP routes that --http-listen and --https-listen serve."""

import contextlib
import logging
import ssl
from collections.abc import AsyncIterator

import prometheus_client
import structlog
from aiohttp import web
from grpc import StatusCode

from rewarm._rpc import failures, request_ids
from rewarm._system import pem
from rewarm._values.addresses import Address
from rewarm._values.urls import TOKEN_PARAMETER
from rewarm.client.channel import NAMESPACE_HEADER
from rewarm.errors import OVERLOADED, ResourceExhausted, RewarmError
from rewarm_server import metrics
from rewarm_server.access.caller import Caller
from rewarm_server.jobs import Job
from rewarm_server.namespaces.registry import Namespaces
from rewarm_server.rpc.auth import Authenticator
from rewarm_server.settings import Settings
from rewarm_server.web import auth, coverage_cache, html, sign_in
from rewarm_server.web.gauges import Gauges, NamespaceFilter
from rewarm_server.web.pages import PAGES
from rewarm_server.web.params import Params
from rewarm_server.web.visit import Visit

log = structlog.get_logger()

MAX_CONCURRENT_PAGES = 4
# The page and the metrics are authorised as this RPC. Its roles may read all that they show.
_EQUIVALENT_RPC = "GetFleetSummary"
_HTTP_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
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

    async def page(self, request: web.Request) -> web.Response:
        has_token = TOKEN_PARAMETER in request.query and not self._settings.no_auth
        is_from_link = has_token or "key" in request.match_info
        with request_ids.Serving((key.lower(), value) for key, value in request.headers.items()):
            try:
                return await (self._sign_in(request) if has_token else self._render_page(request))
            except Exception as failure:
                error = failures.to_public_error("the status page", failure)
                text = html.render_error(error, request_ids.current(), is_from_link=is_from_link)
        response = _to_response(text, _HTTP_STATUSES.get(error.code, 500))
        if response.status == 401:
            # Browsers ask for a password only if the scheme is Basic.
            response.headers["WWW-Authenticate"] = "Bearer" if is_from_link else _CHALLENGE
        return response

    async def _admit(
        self, request: web.Request, namespace: str, token: str | None = None
    ) -> tuple[Caller, str]:
        """Authenticate `token`, or without one the header Authorization."""
        peer, host = request.remote or "", request.headers.get("Host", "")
        auth.check_connection(self._settings, peer, host, has_tls=request.secure)
        given = request.headers.get("Authorization", "") if token is None else f"Bearer {token}"
        headers = ("authorization", auth.to_bearer(given)), (NAMESPACE_HEADER, namespace)
        return await self._authenticator.admit(headers, _EQUIVALENT_RPC)

    async def _sign_in(self, request: web.Request) -> web.Response:
        """Move the link's token into a cookie, and send the browser to the page without it."""
        token = request.query[TOKEN_PARAMETER].strip()
        caller, _ = await self._admit(request, "", token)
        sign_in.check_link(caller, request.headers.get("Host", ""))
        page = sign_in.path_for(token) + request.match_info["page"]
        location = page + Params.parse(request.query).link().removesuffix("?")
        redirect = {"Location": location, "Set-Cookie": sign_in.build_cookie(token)}
        return web.Response(status=303, headers=html.HEADERS | redirect)

    async def _render_page(self, request: web.Request) -> web.Response:
        requested = request.query.get("namespace") or request.headers.get(NAMESPACE_HEADER, "")
        has_cookie = "key" in request.match_info
        token = sign_in.read_token(request.headers, request.path) if has_cookie else None
        caller, name = await self._admit(request, requested, token)
        params, namespace = Params.parse(request.query), self._namespaces.get(name)
        # A tenant must not learn the names of other tenants.
        others = [] if caller.namespace else sorted({n.name for n in self._namespaces} - {name})
        if self._rendering == MAX_CONCURRENT_PAGES:
            raise ResourceExhausted(OVERLOADED, "too many pages are being rendered; reload")
        self._rendering += 1
        try:
            page, fleet = request.match_info["page"] or "overview", await namespace.mirror.latest()
            visit = Visit(caller, namespace, fleet, params, self.coverage_cache)
            return _to_response(html.render(page, visit, others, await PAGES[page](visit)))
        finally:
            self._rendering -= 1


def _to_response(text: str, status: int = 200) -> web.Response:
    return web.Response(status=status, text=text, content_type="text/html", headers=html.HEADERS)


@contextlib.asynccontextmanager
async def serving(
    settings: Settings, authenticator: Authenticator, namespaces: Namespaces
) -> AsyncIterator[None]:
    html.compile_templates()
    routes, app = _Routes(settings, authenticator, namespaces), web.Application()
    page = "{page:|" + "|".join(PAGES) + "}"
    app.router.add_get(f"/{page}", routes.page)
    app.router.add_get(f"{sign_in.PREFIX}{{key}}/{page}", routes.page)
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
