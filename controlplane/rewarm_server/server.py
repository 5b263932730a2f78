"""The server's parts, put together."""

import asyncio
import contextlib
import gc
import secrets
import sys
import tempfile
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import grpc
import psutil
import structlog
import tenacity
from google.protobuf import descriptor_pool
from grpc_health.v1 import health, health_pb2

from rewarm._system import files, listeners, pem
from rewarm._system.tasks import until_set
from rewarm._values.addresses import Address
from rewarm.errors import SetupError
from rewarm_server.access.caller import ROOT, Caller
from rewarm_server.access.directory import DEFAULT_NAMESPACE, SYSTEM
from rewarm_server.api import SERVICES
from rewarm_server.controllers import store_risks
from rewarm_server.jobs import Job
from rewarm_server.namespaces.registry import Namespaces
from rewarm_server.rpc import public, token_files
from rewarm_server.rpc.auth import Authenticator
from rewarm_server.rpc.dispatcher import Dispatcher
from rewarm_server.rpc.shedding import PROBE_INTERVAL
from rewarm_server.settings import Settings
from rewarm_server.store.base import Store, StoreUnavailable
from rewarm_server.store.sqlite import SqliteStore
from rewarm_server.thunder import account
from rewarm_server.workers.liveness import LeasePolicy

log = structlog.get_logger()

# Room for a batch of 1,000 queries that each carry the largest runtime.
MAX_REQUEST_BYTES = 20 * 2**20
_GRPC_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Otherwise a second server on the same port would silently take half of the calls.
    ("grpc.so_reuseport", 0),
    # gRPC would cancel calls once a thousand wait, as when a whole fleet registers at once.
    ("grpc.server.max_pending_requests", 50_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
    # So that each of those holds little of its request, until it is its turn to be read.
    ("grpc.http2.lookahead_bytes", 8192),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # A caller whose machine has died would keep its streams.
    ("grpc.keepalive_time_ms", 60_000),
)
# A health service that stays SERVING while the store is away: a restart would not help with that.
_LIVENESS = "liveness"
_STOP_GRACE, _HEALTH_INTERVAL, _STORE_PATIENCE = 5.0, 0.1, 3.0


async def serve(settings: Settings, stop: asyncio.Event) -> None:
    settings.check()
    address, credentials = Address.parse(settings.listen).check_free(), _credentials(settings)
    only, tokens = settings.namespace or "", _file_tokens(settings)
    async with contextlib.AsyncExitStack() as cleanup:
        store = _store(settings)
        cleanup.push_async_callback(store.close)
        if thunder := account.from_environment(settings):
            cleanup.push_async_callback(thunder.api.close)
        key = next((digest for digest, caller in (tokens or {}).items() if caller is ROOT), b"")
        policy = LeasePolicy(settings.lease_ttl, settings.purge_seconds)
        namespaces = Namespaces(store, policy, only, thunder, key)
        cleanup.push_async_callback(namespaces.stop)
        monitor = store_risks.RiskMonitor(store, is_disposable=settings.redis_disposable)
        await until_set(stop, _load(store, monitor, namespaces))
        if stop.is_set():
            return

        cleanup.push_async_callback(Job(monitor.check, store_risks.INTERVAL).stop)
        # What is loaded by now lives long, and need never be walked again.
        gc.freeze()

        server = grpc.aio.server(options=_GRPC_OPTIONS)
        authenticator = Authenticator(namespaces.directory, tokens, only)
        dispatcher = Dispatcher(authenticator, namespaces, stop, has_tls=bool(credentials))
        status = _add_services(server, dispatcher)
        await status.set(_LIVENESS, health_pb2.HealthCheckResponse.SERVING)
        await _publish(status, serving=True)
        # First, so that whoever finds the API's port open finds this one too.
        if settings.http_listen or settings.https_listen:
            # aiohttp takes a fifth of the start to import, and HTTP is off by default.
            from rewarm_server.web import routes as web

            await cleanup.enter_async_context(web.serving(settings, authenticator, namespaces))
        _bind(server, address, credentials)
        own_port = await cleanup.enter_async_context(_own_port(server))
        if settings.health_listen:
            await cleanup.enter_async_context(_health_port(settings.health_listen, status))
        await server.start()
        cleanup.push_async_callback(server.stop, _STOP_GRACE)
        cleanup.push_async_callback(status.enter_graceful_shutdown)
        if not settings.no_auth:
            # Undone before the port closes, so the CLI never sends the token to its next owner.
            cleanup.enter_context(listeners.announced(_data_dir(settings), _bound(address.port)))
        cleanup.push_async_callback(
            Job(partial(dispatcher.shedder.send_probes, own_port), PROBE_INTERVAL).stop
        )
        log.info("serving", address=str(address), auth=not settings.no_auth, tls=bool(credentials))
        await until_set(stop, _report_health(namespaces, status))
    log.info("stopped")


def _data_dir(settings: Settings) -> Path:
    return files.make_data_dir(settings.data_dir or files.state_dir())


def _store(settings: Settings) -> Store:
    if settings.redis_url is None:
        return SqliteStore(_data_dir(settings) / "store.sqlite3")
    # Slow to import, and the embedded store has no use for it.
    from rewarm_server.store.redis import RedisStore

    password, sentinel_password = (
        files.read_secret(path, "the Redis password file") if path else None
        for path in (settings.redis_password_file, settings.redis_sentinel_password_file)
    )
    return RedisStore(
        settings.redis_url,
        password,
        sentinel_password=sentinel_password,
        replicas=settings.redis_wait_replicas,
        allow_plaintext=settings.allow_plaintext,
    )


def _file_tokens(settings: Settings) -> dict[bytes, Caller] | None:
    if settings.no_auth:
        return None
    static = token_files.static_tokens(
        settings.static_tokens, settings.namespace or DEFAULT_NAMESPACE
    )
    return token_files.root_token(_data_dir(settings)) | static


def _credentials(settings: Settings) -> grpc.ServerCredentials | None:
    if not (settings.tls_key and settings.tls_cert):
        return None
    pair = pem.read_key_pair(settings.tls_key, settings.tls_cert)
    clients = pem.read_authorities(settings.tls_client_ca) if settings.tls_client_ca else None
    return grpc.ssl_server_credentials([pair], clients, require_client_auth=bool(clients))


async def _load(store: Store, monitor: store_risks.RiskMonitor, namespaces: Namespaces) -> None:
    """A store that never answers is likelier a wrong URL than an outage, so say so and exit."""
    await tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, StoreUnavailable) and e.may_pass),
        wait=tenacity.wait_fixed(0.25),
        stop=tenacity.stop_after_delay(_STORE_PATIENCE),
        reraise=True,
    )(store.changes, SYSTEM, None)
    await monitor.check_start(namespaces.only or DEFAULT_NAMESPACE)
    await namespaces.start()


def _add_services(server: grpc.aio.Server, dispatcher: Dispatcher) -> health.aio.HealthServicer:
    for name, module in SERVICES.items():
        handlers = dispatcher.handlers(descriptor_pool.Default().FindServiceByName(name), module)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
        server.add_registered_method_handlers(name, handlers)
    status = health.aio.HealthServicer()
    public.add_health(server, status)
    public.add_reflection(server, SERVICES)
    return status


def _bind(server: grpc.aio.Server, address: Address, tls: grpc.ServerCredentials | None) -> None:
    try:
        server.add_secure_port(str(address), tls) if tls else server.add_insecure_port(str(address))
    except RuntimeError:
        address.check_free()
        raise SetupError(f"cannot listen on {address}") from None


def _bound(port: int) -> list[Address]:
    """Ask the kernel what this process listens on, since gRPC may bind only some of a name."""
    sockets = psutil.Process().net_connections("tcp")
    listening = (each.laddr for each in sockets if each.status == psutil.CONN_LISTEN)
    return [Address(*each) for each in listening if each[1] == port]


@contextlib.asynccontextmanager
async def _own_port(server: grpc.aio.Server) -> AsyncIterator[grpc.aio.Channel]:
    """For the server's probes of itself, which have no client certificate."""
    with contextlib.ExitStack() as cleanup:
        # On Linux it needs no folder that can be written, and leaves nothing after a kill.
        target = f"unix-abstract:rewarm-{secrets.token_hex(16)}"
        if sys.platform != "linux":
            target = f"unix:{cleanup.enter_context(tempfile.TemporaryDirectory())}/probe"
        server.add_insecure_port(target)
        async with grpc.aio.insecure_channel(target) as channel:
            yield channel


@contextlib.asynccontextmanager
async def _health_port(listen: str, status: health.aio.HealthServicer) -> AsyncIterator[None]:
    server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
    public.add_health(server, status)
    _bind(server, Address.parse(listen).check_free("--health-listen"), None)
    await server.start()
    try:
        yield
    finally:
        await server.stop(None)


async def _publish(status: health.aio.HealthServicer, *, serving: bool) -> None:
    answer = health_pb2.HealthCheckResponse
    for name in ("", *SERVICES):
        await status.set(name, answer.SERVING if serving else answer.NOT_SERVING)


async def _report_health(namespaces: Namespaces, status: health.aio.HealthServicer) -> None:
    serving = True
    while True:
        await asyncio.sleep(_HEALTH_INTERVAL)
        if serving == bool(failure := namespaces.failure):
            serving = not failure
            await _publish(status, serving=serving)
            if failure:
                log.error("not serving", cause=failure)
            else:
                log.info("serving again")
