"""Assembles the server's parts, and runs them until it is stopped."""

import asyncio
import gc
import secrets
import sys
import tempfile
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import grpc
import psutil
import structlog
import tenacity
from google.protobuf import descriptor_pool
from grpc_health.v1 import health, health_pb2

from rewarm._system import files, listeners, pem
from rewarm._system.tasks import run_until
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
from rewarm_server.store.base import Store
from rewarm_server.store.sqlite import SqliteStore
from rewarm_server.thunder import account
from rewarm_server.workers.liveness import LeasePolicy

log = structlog.get_logger()

# This fits a batch of 1,000 queries that each carry the largest runtime.
MAX_REQUEST_BYTES = 20 * 2**20
_GRPC_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Otherwise a second server on the same port would silently take half of the calls.
    ("grpc.so_reuseport", 0),
    # gRPC would cancel calls once a thousand wait, as when a whole fleet registers at once.
    ("grpc.server.max_pending_requests", 50_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
    # A waiting call buffers only this much of its request until the server reads it.
    ("grpc.http2.lookahead_bytes", 8192),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # Without keepalives, the streams of a caller whose machine has died would stay open.
    ("grpc.keepalive_time_ms", 60_000),
)
# This health service stays SERVING during a store outage, which a restart would not fix.
_LIVENESS = "liveness"
_STOP_GRACE = 5.0
_HEALTH_INTERVAL = 0.1
_STORE_START_TIMEOUT = 3.0


async def serve(settings: Settings, stop: asyncio.Event) -> None:
    settings.check()
    address = Address.parse(settings.listen).check_free()
    gateway_address = settings.find_gateway_address()
    origin = settings.gateway_origin(gateway_address)
    credentials = _read_credentials(settings)
    tokens = _read_file_tokens(settings)
    only = settings.namespace or ""
    async with AsyncExitStack() as cleanup:
        store = _open_store(settings)
        cleanup.push_async_callback(store.close)
        if thunder := account.from_environment(settings):
            cleanup.push_async_callback(thunder.api.close)
        key = next((digest for digest, caller in (tokens or {}).items() if caller is ROOT), b"")
        policy = LeasePolicy(settings.lease_ttl, settings.purge_seconds)
        namespaces = Namespaces(store, policy, only, thunder, key, origin)
        cleanup.push_async_callback(namespaces.stop)
        monitor = store_risks.RiskMonitor(store, is_disposable=settings.redis_disposable)
        await run_until(stop, _load(store, monitor, namespaces))
        if stop.is_set():
            return

        cleanup.push_async_callback(Job(monitor.check, store_risks.INTERVAL).stop)
        # The objects loaded so far are long-lived, so the garbage collector can skip them.
        gc.freeze()

        server = grpc.aio.server(options=_GRPC_OPTIONS)
        authenticator = Authenticator(namespaces.directory, tokens, only)
        dispatcher = Dispatcher(authenticator, namespaces, stop, has_tls=bool(credentials))
        servicer = _add_services(server, dispatcher)
        await servicer.set(_LIVENESS, health_pb2.HealthCheckResponse.SERVING)
        await _publish_health(servicer, serving=True)
        # Open the HTTP port first, so that it is ready as soon as the API's port is.
        if settings.http_listen or settings.https_listen:
            # aiohttp takes a fifth of the start to import, and HTTP is off by default.
            from rewarm_server.web import routes as web

            await cleanup.enter_async_context(web.serving(settings, authenticator, namespaces))
        if gateway_address:
            from rewarm_server.gateway import server as gateway

            serving = gateway.serving(settings, gateway_address, authenticator, namespaces)
            await cleanup.enter_async_context(serving)
        _bind(server, address, credentials)
        probe_channel = await cleanup.enter_async_context(_open_probe_channel(server, cleanup))
        if settings.health_listen:
            health_address = Address.parse(settings.health_listen).check_free("--health-listen")
            health_server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
            public.add_health(health_server, servicer)
            _bind(health_server, health_address, None)
            await health_server.start()
            cleanup.push_async_callback(health_server.stop, None)
        await server.start()
        cleanup.push_async_callback(server.stop, _STOP_GRACE)
        cleanup.push_async_callback(servicer.enter_graceful_shutdown)
        if not settings.no_auth:
            # Tell the CLI where it may send the admin token. This is withdrawn before the port
            # closes, so that another process on that port never gets the token.
            addresses = _listening_addresses(address.port)
            cleanup.enter_context(listeners.announce(_data_dir(settings), addresses))
        probes = Job(partial(dispatcher.shedder.send_probes, probe_channel), PROBE_INTERVAL)
        cleanup.push_async_callback(probes.stop)
        log.info("serving", address=str(address), auth=not settings.no_auth, tls=bool(credentials))
        await run_until(stop, _report_health(namespaces, servicer))
    log.info("stopped")


def _data_dir(settings: Settings) -> Path:
    return files.make_data_dir(settings.data_dir or files.state_dir())


def _open_store(settings: Settings) -> Store:
    if settings.redis_url is None:
        return SqliteStore(_data_dir(settings) / "store.sqlite3")
    # redis-py is slow to import, and the embedded store does not need it.
    from rewarm_server.store.redis import RedisStore

    password, sentinel_password = (
        files.read_secret(path, "the Redis password file") if path else None
        for path in (settings.redis_password_file, settings.redis_sentinel_password_file)
    )
    return RedisStore(
        settings.redis_url,
        password,
        sentinel_username=settings.redis_sentinel_username,
        sentinel_password=sentinel_password,
        replicas=settings.redis_wait_replicas,
        allow_plaintext=settings.allow_plaintext,
    )


def _read_file_tokens(settings: Settings) -> dict[bytes, Caller] | None:
    if settings.no_auth:
        return None
    namespace = settings.namespace or DEFAULT_NAMESPACE
    static = token_files.load_static_tokens(settings.static_tokens, namespace)
    root_file = settings.admin_token_file or token_files.ensure_root_token(_data_dir(settings))
    return token_files.load_root_token(root_file) | static


def _read_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    if not (settings.tls_key and settings.tls_cert):
        return None
    pair = pem.read_key_pair(settings.tls_key, settings.tls_cert)
    client_cas = pem.read_ca_certs(settings.tls_client_ca) if settings.tls_client_ca else None
    return grpc.ssl_server_credentials([pair], client_cas, require_client_auth=bool(client_cas))


async def _load(store: Store, monitor: store_risks.RiskMonitor, namespaces: Namespaces) -> None:
    """Load the state. Fail if the store never answers: a wrong URL is likelier than an outage."""
    retry = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(lambda error: getattr(error, "transient", False)),
        wait=tenacity.wait_fixed(0.25),
        stop=tenacity.stop_after_delay(_STORE_START_TIMEOUT),
        reraise=True,
    )
    await retry(store.check_access)
    await retry(store.changes, SYSTEM, None)
    await monitor.check_start(namespaces.only or DEFAULT_NAMESPACE)
    await namespaces.start()


def _add_services(server: grpc.aio.Server, dispatcher: Dispatcher) -> health.aio.HealthServicer:
    for name, module in SERVICES.items():
        handlers = dispatcher.build_handlers(
            descriptor_pool.Default().FindServiceByName(name), module
        )
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
        server.add_registered_method_handlers(name, handlers)
    servicer = health.aio.HealthServicer()
    public.add_health(server, servicer)
    public.add_reflection(server, SERVICES)
    return servicer


def _bind(server: grpc.aio.Server, address: Address, tls: grpc.ServerCredentials | None) -> None:
    try:
        server.add_secure_port(str(address), tls) if tls else server.add_insecure_port(str(address))
    except RuntimeError:
        address.check_free()
        raise SetupError(f"cannot listen on {address}") from None


def _listening_addresses(port: int) -> list[Address]:
    """Return the addresses bound to a port. gRPC may bind only some of a name's addresses."""
    sockets = psutil.Process().net_connections("tcp")
    listening = (socket for socket in sockets if socket.status == psutil.CONN_LISTEN)
    return [Address(*socket.laddr) for socket in listening if socket.laddr[1] == port]


def _open_probe_channel(server: grpc.aio.Server, cleanup: AsyncExitStack) -> grpc.aio.Channel:
    """Open a private socket for the server's own probes, which have no client certificate."""
    # An abstract socket needs no writable folder, and leaves no file behind after a kill.
    target = f"unix-abstract:rewarm-{secrets.token_hex(16)}"
    if sys.platform != "linux":
        target = f"unix:{cleanup.enter_context(tempfile.TemporaryDirectory())}/probe"
    server.add_insecure_port(target)
    return grpc.aio.insecure_channel(target)


async def _publish_health(servicer: health.aio.HealthServicer, *, serving: bool) -> None:
    response = health_pb2.HealthCheckResponse
    for name in ("", *SERVICES):
        await servicer.set(name, response.SERVING if serving else response.NOT_SERVING)


async def _report_health(namespaces: Namespaces, servicer: health.aio.HealthServicer) -> None:
    serving = True
    while True:
        await asyncio.sleep(_HEALTH_INTERVAL)
        if serving == bool(failure := namespaces.failure):
            serving = not failure
            await _publish_health(servicer, serving=serving)
            if failure:
                log.error("not serving", cause=failure)
            else:
                log.info("serving again")
