"""The gateway's listener."""

import asyncio
import contextlib
import resource
from collections.abc import AsyncIterator

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from rewarm._system import pem
from rewarm._values.addresses import Address
from rewarm_server.gateway import connections, e2b, proxy, upstreams
from rewarm_server.gateway.context import Gateway
from rewarm_server.gateway.limits import MAX_CONNECTIONS, Limits
from rewarm_server.jobs import Job, cancel_all
from rewarm_server.namespaces.registry import Namespaces
from rewarm_server.rpc.auth import Authenticator
from rewarm_server.settings import Settings

log = structlog.get_logger()

_STOP_GRACE = 2.5


@contextlib.asynccontextmanager
async def serving(
    settings: Settings, address: Address, authenticator: Authenticator, namespaces: Namespaces
) -> AsyncIterator[None]:
    assert namespaces.gateway_origin
    max_connections = _reserve_descriptors()
    gateway = Gateway(namespaces.gateway_origin, authenticator, namespaces, Limits(max_connections))
    tls = pem.server_context(*pair) if (pair := settings.gateway_key_pair) else None
    runner = web.AppRunner(
        _build_app(gateway, has_e2b=settings.e2b),
        handler_cancellation=True,
        shutdown_timeout=_STOP_GRACE,
    )
    await runner.setup()
    assert runner.server
    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.push_async_callback(gateway.upstreams.sweep, 0)
        cleanup.push_async_callback(Job(gateway.upstreams.sweep, upstreams.SWEEP_INTERVAL).stop)
        cleanup.push_async_callback(runner.cleanup)
        listener = cleanup.enter_context(connections.listen(address))
        accepting = connections.accept(listener, runner.server, tls, max_connections)
        cleanup.push_async_callback(cancel_all, [asyncio.create_task(accepting)])
        log.info("serving the gateway", address=str(address), urls=gateway.origin.url("*"))
        yield


def _build_app(gateway: Gateway, *, has_e2b: bool) -> web.Application:
    @web.middleware
    async def pace(request: web.Request, handler: Handler) -> web.StreamResponse:
        await gateway.limits.requests.take_turn()
        return await handler(request)

    # This is a middleware and not a route, so that it gets every method and path as it came.
    @web.middleware
    async def serve_sandbox(request: web.Request, handler: Handler) -> web.StreamResponse:
        return await proxy.serve(request, gateway)

    app = web.Application(middlewares=[pace])
    app.on_response_prepare.append(proxy.drop_default_type)
    if has_e2b:
        e2b.install(app, gateway)
    app.middlewares.append(serve_sandbox)
    return app


def _reserve_descriptors() -> int:
    """Raise the limit on open files, and return the gateway's share. The API keeps the rest."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (wanted := 2 * MAX_CONNECTIONS):
        soft = wanted if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return min(MAX_CONNECTIONS, soft // 2)
