"""What this replica counts as it happens. `web/gauges.py` has what is read at each scrape."""

from collections import defaultdict
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

# For each namespace, so that one tenant cannot crowd out another. No pool can be named "(other)".
MAX_POOLS, OTHER_POOLS = 100, "(other)"

REGISTRY = CollectorRegistry()
_CALLS = Histogram(
    "rewarm_rpc_duration_seconds",
    "Calls that have ended, and streamed heartbeats, by RPC and status code.",
    ("rpc", "code"),
    buckets=(0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60),
    registry=REGISTRY,
)
_STARTS = Counter(
    "rewarm_starts",
    "Sandboxes reserved or created, warm or cold, and why.",
    ("namespace", "pool", "start", "reason"),
    registry=REGISTRY,
)
_FAILED_RESTORES = Counter(
    "rewarm_failed_restores",
    "Restores that failed on a worker that had been found to fit.",
    ("namespace", "pool"),
    registry=REGISTRY,
)
STORE_RISKS = Gauge(
    "rewarm_store_risks", "Masters of Redis that have this risk.", ("risk",), registry=REGISTRY
)
_pools = defaultdict[str, set[str]](set)


@cache
def calls(rpc: str, code: str) -> Histogram:
    return _CALLS.labels(rpc, code)


def count_start(namespace: str, pool: str, kind: str, reason: str) -> None:
    _STARTS.labels(namespace, _pool_label(namespace, pool), kind, reason).inc()


def count_failed_restore(namespace: str, pool: str) -> None:
    _FAILED_RESTORES.labels(namespace, _pool_label(namespace, pool)).inc()


def _pool_label(namespace: str, pool: str) -> str:
    known = _pools[namespace]
    if pool not in known and len(known) >= MAX_POOLS:
        pool = OTHER_POOLS
    if pool not in known:
        known.add(pool)
        # Prometheus sees no increase in a series that begins at 1, and the first failure matters.
        _FAILED_RESTORES.labels(namespace, pool)
    return pool
