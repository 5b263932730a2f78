"""How the fleet covers the snapshots. Counting reads all 256 shards, so no scrape waits for it."""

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

# Between rounds it rests this many times as long as a round takes, within these bounds.
_REST_FACTOR, INTERVAL, _LONGEST_REST = 20, 5.0, 300.0
# What is counted this quickly is counted anew for each page.
_QUICK = 0.25


class Covered(NamedTuple):
    counts: SnapshotCounts
    coverage: pb.RuntimeCoverage
    local_only: int


class Count(NamedTuple):
    runtimes: list[Covered]
    """Those that snapshots need, the worst covered first."""
    snapshots: int
    stranded: int
    on_one_worker: int
    began: float
    took: float

    @property
    def age(self) -> float:
        return time.monotonic() - self.began


class CoverageCache:
    def __init__(self, namespaces: Namespaces) -> None:
        self.latest = WeakKeyDictionary[Namespace, Count]()
        self._namespaces = namespaces

    async def make_a_round(self) -> None:
        began = time.monotonic()
        for namespace in list(self._namespaces):
            await self._count(namespace)
        rest = min((time.monotonic() - began) * _REST_FACTOR, _LONGEST_REST)
        await asyncio.sleep(rest - INTERVAL)

    async def recent(self, namespace: Namespace) -> Count:
        last = self.latest.get(namespace)
        return last if last and last.took > _QUICK else await self._count(namespace)

    async def _count(self, namespace: Namespace) -> Count:
        began = time.monotonic()
        snapshot_counts = await namespace.catalog.snapshot_counts()
        await namespace.mirror.latest()
        slicer, found = TimeSlicer(), []
        for counts in snapshot_counts:
            await slicer.pause()
            row = coverage.of_runtime(namespace.mirror.view, counts)
            local_only = sum(n for storage, n in counts.by_storage.items() if storage.local_only)
            found.append(Covered(counts, row, local_only))
        count = self.latest[namespace] = Count(
            runtimes=sorted(found, key=lambda each: coverage.worst_first(each.coverage)),
            snapshots=sum(each.coverage.snapshot_count for each in found),
            stranded=sum(each.coverage.stranded_count for each in found),
            on_one_worker=sum(each.coverage.single_worker_count for each in found),
            began=began,
            took=time.monotonic() - began,
        )
        return count
