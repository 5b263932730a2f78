"""Caches snapshot coverage. Computing it reads all 256 shards, so a scrape never waits for it."""

import asyncio
import time
from typing import NamedTuple
from weakref import WeakKeyDictionary

from rewarm import v1 as pb
from rewarm_server.namespaces.registry import Namespaces
from rewarm_server.operations.context import Namespace
from rewarm_server.planning import coverage
from rewarm_server.snapshots.entries import SnapshotCounts
from rewarm_server.time_slicing import TimeSlicer

# The pause between refreshes is this multiple of a refresh's duration, within the next two bounds.
_PAUSE_FACTOR = 20
INTERVAL = 5.0
_MAX_PAUSE = 300.0
# Coverage that takes no longer than this to compute is recomputed for each page view.
_MAX_INLINE_SECONDS = 0.25


class CoverageRow(NamedTuple):
    counts: SnapshotCounts
    coverage: pb.RuntimeCoverage
    local_only: int


class Coverage(NamedTuple):
    runtimes: list[CoverageRow]
    """The runtimes that snapshots need, the worst covered first."""
    snapshots: int
    stranded: int
    single_worker: int
    start_time: float
    duration: float

    @property
    def age(self) -> float:
        return time.monotonic() - self.start_time


class CoverageCache:
    def __init__(self, namespaces: Namespaces) -> None:
        self.latest = WeakKeyDictionary[Namespace, Coverage]()
        self._namespaces = namespaces

    async def refresh_all(self) -> None:
        start_time = time.monotonic()
        for namespace in list(self._namespaces):
            await self._refresh(namespace)
        pause = min((time.monotonic() - start_time) * _PAUSE_FACTOR, _MAX_PAUSE)
        await asyncio.sleep(pause - INTERVAL)

    async def recent(self, namespace: Namespace) -> Coverage:
        cached = self.latest.get(namespace)
        if cached and cached.duration > _MAX_INLINE_SECONDS:
            return cached
        return await self._refresh(namespace)

    async def _refresh(self, namespace: Namespace) -> Coverage:
        start_time = time.monotonic()
        snapshot_counts = await namespace.catalog.snapshot_counts()
        await namespace.mirror.latest()
        slicer, rows = TimeSlicer(), []
        for counts in snapshot_counts:
            await slicer.pause()
            covered = coverage.for_runtime(namespace.mirror.view, counts)
            local_only = sum(n for storage, n in counts.by_storage.items() if storage.local_only)
            rows.append(CoverageRow(counts, covered, local_only))
        result = self.latest[namespace] = Coverage(
            runtimes=sorted(rows, key=lambda row: coverage.worst_first(row.coverage)),
            snapshots=sum(row.coverage.snapshot_count for row in rows),
            stranded=sum(row.coverage.stranded_count for row in rows),
            single_worker=sum(row.coverage.single_worker_count for row in rows),
            start_time=start_time,
            duration=time.monotonic() - start_time,
        )
        return result
