"""How well the fleet covers the snapshots, now or after a change. Both work on counts alone."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pyroaring import BitMap

from rewarm import v1 as pb
from rewarm_server.fleet.bitmaps import Slots, union
from rewarm_server.fleet.families import Offers, workers_of
from rewarm_server.fleet.state import Fleet
from rewarm_server.planning import changes
from rewarm_server.scheduling import queries, selection
from rewarm_server.snapshots.entries import SnapshotCounts

MAX_ROWS = 10_000


class _Group(NamedTuple):
    """Snapshots of one runtime whose files are in the same place."""

    snapshot_count: int
    workers: Slots
    """Those that would be candidates if they were ready, and had room."""
    local_only: bool


def total(found: Iterable[pb.RuntimeCoverage]) -> pb.GetCoverageResponse:
    rows = sorted(found, key=worst_first)
    return pb.GetCoverageResponse(
        runtimes=rows[:MAX_ROWS],
        snapshot_count=sum(row.snapshot_count for row in rows),
        stranded_count=sum(row.stranded_count for row in rows),
        single_worker_count=sum(row.single_worker_count for row in rows),
    )


def worst_first(row: pb.RuntimeCoverage) -> tuple[int, int, int, str]:
    return -row.stranded_count, -row.single_worker_count, row.worker_count, row.runtime_id


def impacts(
    fleet: Fleet, snapshot_counts: Iterable[SnapshotCounts], change: pb.PlanChangeRequest
) -> Iterator[pb.RuntimeImpact | None]:
    """Yield once for each stock. The fleet may change in between."""
    # A worker that joins meanwhile is not counted on, since it may be in a pool that goes.
    remaining = fleet.workers.everyone - changes.removed_workers(fleet, change)
    retired = fleet.runtimes.offers_of(changes.retired_runtime_ids(fleet, change))
    for counts in snapshot_counts:
        yield _impact(fleet, counts, remaining, retired)


def plan(found: Iterable[pb.RuntimeImpact | None]) -> pb.PlanChangeResponse:
    rows = [row for row in found if row]
    rows.sort(key=lambda row: (-row.stranded_count, row.workers_after, row.runtime_id))
    stranded = sum(row.stranded_count for row in rows)
    return pb.PlanChangeResponse(runtimes=rows[:MAX_ROWS], stranded_count=stranded)


def of_runtime(fleet: Fleet, counts: SnapshotCounts) -> pb.RuntimeCoverage:
    ready, able = fleet.workers.ready, BitMap()
    row = pb.RuntimeCoverage(
        runtime_id=counts.runtime.id,
        sandbox_class=counts.runtime.sandbox_class,
        snapshot_count=counts.by_storage.total(),
    )
    for group in _groups(fleet, counts, fleet.runtimes.warm(counts.runtime).workers):
        able |= group.workers
        workers = group.workers.intersection_cardinality(ready)
        row.stranded_count += group.snapshot_count if workers == 0 else 0
        row.single_worker_count += group.snapshot_count if workers == 1 else 0
    row.worker_count = able.intersection_cardinality(ready)
    return row


def _impact(
    fleet: Fleet, counts: SnapshotCounts, remaining: Slots, retired: Offers
) -> pb.RuntimeImpact | None:
    """Say what a change does to one runtime's snapshots, or None if they lose no worker."""
    workers, reach = fleet.workers, fleet.runtimes.warm(counts.runtime)
    kept = workers_of(reach.offers - retired) & remaining
    # A drained or cold-only worker counts as a loss, since it may be so for the moment only.
    suited = union([reach.workers, *reach.cold_only.values()])
    going, staying = suited - kept - workers.lost, kept & reach.workers & workers.ready
    if not going:
        return None
    able, last_holders, stranded = BitMap(), BitMap(), 0
    for group in _groups(fleet, counts, suited):
        able |= group.workers
        if group.workers.intersect(going) and not group.workers.intersect(staying):
            stranded += group.snapshot_count
            if group.local_only:
                last_holders |= group.workers & going
    if not able.intersect(going):
        return None
    return pb.RuntimeImpact(
        runtime_id=counts.runtime.id,
        sandbox_class=counts.runtime.sandbox_class,
        snapshot_count=counts.by_storage.total(),
        workers_before=able.intersection_cardinality(reach.workers & workers.ready),
        workers_after=able.intersection_cardinality(staying),
        stranded_count=stranded,
        last_holder_worker_ids=workers.sample_ids(last_holders, 20),
    )


def _groups(fleet: Fleet, counts: SnapshotCounts, suited: Slots) -> Iterator[_Group]:
    for storage, snapshot_count in counts.by_storage.items():
        query = queries.from_storage(counts.runtime, storage)
        yield _Group(snapshot_count, selection.readers(fleet, query, suited), storage.local_only)
