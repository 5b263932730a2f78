"""This replica's counters and histograms. `web/gauges.py` has the values read at each scrape."""

from collections import defaultdict
from functools import cache
from itertools import product

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

# The limit is per namespace, so that one tenant cannot use up another's labels.
MAX_POOLS = 100
OTHER_POOLS = "(other)"  # No real pool can have this name.

REGISTRY = CollectorRegistry()
_RPC_DURATION = Histogram(
    "rewarm_rpc_duration_seconds",
    "Duration of calls and of streamed heartbeats, by RPC and status code.",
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
    "Restores that failed on a worker that was considered compatible.",
    ("namespace", "pool"),
    registry=REGISTRY,
)
_HANDOVERS = Histogram(
    "rewarm_handover_duration_seconds",
    "Duration of suspends, resumes, moves and reboots, by kind and outcome.",
    ("namespace", "kind", "outcome"),
    buckets=(0.25, 0.5, 1, 2.5, 10, 60, 300),
    registry=REGISTRY,
)
_GPU_SECONDS = Counter(
    "rewarm_gpu_seconds_total",
    "Virtual GPUs times the seconds for which clients held them. Only the leader counts them.",
    ("namespace", "pool", "gpu_type"),
    registry=REGISTRY,
)
GATEWAY_REQUESTS = Counter(
    "rewarm_gateway_requests_total",
    "Requests for sandboxes' URLs, by outcome: FORWARDED, or the reason of the gateway's error.",
    ("outcome",),
    registry=REGISTRY,
)
_STUCK = {
    "evacuation": Gauge(
        "rewarm_evacuation_stuck_sandboxes",
        "Sandboxes that an evacuation cannot move. Only the leader counts them.",
        ("namespace",),
        registry=REGISTRY,
    ),
    "retirement": Gauge(
        "rewarm_retirement_stuck_sandboxes",
        "Sandboxes that stay on a retired runtime. Only the leader counts them.",
        ("namespace",),
        registry=REGISTRY,
    ),
}
STORE_RISKS = Gauge(
    "rewarm_store_risks", "Redis masters that have this risk.", ("risk",), registry=REGISTRY
)
_pools = defaultdict[str, set[str]](set)
_gpu_labels = defaultdict[str, set[tuple[str, str]]](set)


@cache
def rpc_duration(rpc: str, code: str) -> Histogram:
    return _RPC_DURATION.labels(rpc, code)


def count_start(namespace: str, pool: str, kind: str, reason: str) -> None:
    _STARTS.labels(namespace, _pool_label(namespace, pool), kind, reason).inc()


def count_failed_restore(namespace: str, pool: str) -> None:
    _FAILED_RESTORES.labels(namespace, _pool_label(namespace, pool)).inc()


def init_handovers(namespace: str) -> None:
    """Start the series at 0, or Prometheus would not see the first handover as an increase."""
    for kind, outcome in product(("suspend", "resume", "move", "reboot"), ("succeeded", "failed")):
        _HANDOVERS.labels(namespace, kind, outcome)


def observe_handover(namespace: str, kind: str, outcome: str, seconds: float) -> None:
    _HANDOVERS.labels(namespace, kind, outcome).observe(seconds)


def set_stuck(namespace: str, kind: str, count: int) -> None:
    _STUCK[kind].labels(namespace).set(count)


def count_gpu_seconds(namespace: str, pool: str, gpu_type: str, amount: float) -> None:
    labelled, labels = _gpu_labels[namespace], (pool, gpu_type)
    if labels not in labelled and len(labelled) >= MAX_POOLS:
        labels = OTHER_POOLS, OTHER_POOLS
    labelled.add(labels)
    _GPU_SECONDS.labels(namespace, *labels).inc(amount)


def _pool_label(namespace: str, pool: str) -> str:
    labelled = _pools[namespace]
    if pool not in labelled and len(labelled) >= MAX_POOLS:
        pool = OTHER_POOLS
    if pool not in labelled:
        labelled.add(pool)
        # Start the series at 0, or Prometheus would not see the first failure as an increase.
        _FAILED_RESTORES.labels(namespace, pool)
    return pool
