"""Prometheus metrics, and the HTTP port that serves them."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from functools import cache

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from rewarm import v1 as pb
from rewarm.addresses import Address
from rewarm.text import enum_word
from rewarm_server.namespaces.registry import Namespaces

_CALLS = Histogram(
    "rewarm_rpc_duration_seconds",
    "Unary calls and streamed heartbeats, by RPC and status code.",
    ("rpc", "code"),
    buckets=(0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60),
)


@cache
def calls(rpc: str, code: str) -> Histogram:
    return _CALLS.labels(rpc, code)


class _Gauges(Collector):
    def __init__(self, namespaces: Namespaces) -> None:
        self._namespaces = namespaces

    def collect(self) -> Iterator[GaugeMetricFamily]:
        def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"rewarm_{name}", meaning, labels=["namespace", *labels])

        workers = gauge("workers", "Registered workers.", "state")
        lag = gauge("index_lag_seconds", "Since this replica last caught up with the store.")
        revoking = gauge("pending_revocations", "Enrollments that Thunder has yet to forget.")
        for namespace in self._namespaces:
            fleet = namespace.mirror.view
            for name, state in pb.WorkerState.items()[1:]:
                labels = [namespace.name, enum_word(name, "WORKER_STATE_")]
                workers.add_metric(labels, len(fleet.workers.by_state.of(state)))
            lag.add_metric([namespace.name], namespace.mirror.lag)
            revoking.add_metric([namespace.name], len(fleet.thunder.revoking))
        yield from (workers, lag, revoking)


@contextlib.asynccontextmanager
async def serving(address: Address, namespaces: Namespaces) -> AsyncIterator[None]:
    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def is_alive(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def is_ready(_: web.Request) -> web.Response:
        # It needs no token, so the cause is for the log alone.
        failing = bool(namespaces.failure)
        return web.Response(
            status=503 if failing else 200, text="not ready\n" if failing else "ok\n"
        )

    REGISTRY.register(_Gauges(namespaces))
    app = web.Application()
    app.add_routes(
        [web.get("/metrics", metrics), web.get("/healthz", is_alive), web.get("/readyz", is_ready)]
    )
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, address.host, address.port).start()
        yield
    finally:
        await runner.cleanup()
