"""How well the fleet covers the snapshots, now or after a change. Both work on counts alone."""

from collections.abc import Iterator, Sequence

from rewarm import v1 as pb
from rewarm.errors import NotFound
from rewarm_server.fleet.bitmaps import Slots, union
from rewarm_server.fleet.state import Fleet
from rewarm_server.snapshots.entries import Stock

MAX_ROWS = 10_000


def coverage(fleet: Fleet, stocks: Sequence[Stock]) -> pb.GetCoverageResponse:
    rows = []
    for stock in stocks:
        able = fleet.runtimes.warm(stock.runtime).workers & fleet.workers.ready
        row = pb.RuntimeCoverage(
            runtime_id=stock.runtime.id,
            sandbox_class=stock.runtime.sandbox_class,
            snapshot_count=stock.total,
            worker_count=len(able),
        )
        for allowed, snapshots in _groups(fleet, stock):
            workers = able.intersection_cardinality(allowed)
            row.stranded_count += snapshots if workers == 0 else 0
            row.single_worker_count += snapshots if workers == 1 else 0
        rows.append(row)
    rows.sort(key=worst_first)
    return pb.GetCoverageResponse(
        runtimes=rows[:MAX_ROWS],
        snapshot_count=sum(row.snapshot_count for row in rows),
        stranded_count=sum(row.stranded_count for row in rows),
        single_worker_count=sum(row.single_worker_count for row in rows),
    )


def worst_first(row: pb.RuntimeCoverage) -> tuple[int, int, int, str]:
    return -row.stranded_count, -row.single_worker_count, row.worker_count, row.runtime_id


def plan(
    fleet: Fleet, stocks: Sequence[Stock], change: pb.PlanChangeRequest
) -> pb.PlanChangeResponse:
    removed, retired = _removed(fleet, change), _retired(fleet, change)
    workers, rows = fleet.workers, []
    for stock in stocks:
        reach = fleet.runtimes.warm(stock.runtime)
        kept = union(map(fleet.runtimes.offering.of, reach.runtime_ids - retired))
        kept = kept & reach.workers - removed
        # A drained worker counts here: one drains first, and asks whether it may go afterwards.
        going = reach.workers - kept - workers.lost
        if not going:
            continue
        after = kept & workers.ready
        hit = [
            (going & allowed, snapshots, allowed is not workers.everyone)
            for allowed, snapshots in _groups(fleet, stock)
            if going.intersect(allowed) and not after.intersect(allowed)
        ]
        last_holders = union(slots for slots, _, confined in hit if confined)
        rows.append(
            pb.RuntimeImpact(
                runtime_id=stock.runtime.id,
                sandbox_class=stock.runtime.sandbox_class,
                snapshot_count=stock.total,
                workers_before=len(reach.workers & workers.ready),
                workers_after=len(after),
                stranded_count=sum(snapshots for _, snapshots, _ in hit),
                last_holder_worker_ids=workers.sample_ids(last_holders, 20),
            )
        )
    rows.sort(key=lambda row: (-row.stranded_count, row.workers_after, row.runtime_id))
    stranded = sum(row.stranded_count for row in rows)
    return pb.PlanChangeResponse(runtimes=rows[:MAX_ROWS], stranded_count=stranded)


def _groups(fleet: Fleet, stock: Stock) -> Iterator[tuple[Slots, int]]:
    """How many of the snapshots are allowed on which workers."""
    if portable := stock.total - stock.confined.total():
        yield fleet.workers.everyone, portable
    for holders, snapshots in stock.confined.items():
        yield fleet.workers.named(holders), snapshots


def _removed(fleet: Fleet, change: pb.PlanChangeRequest) -> Slots:
    named = fleet.workers.named(fleet.worker(each).id for each in change.remove_worker_ids)
    return named | union(map(fleet.pool_members, change.remove_pools))


def _retired(fleet: Fleet, change: pb.PlanChangeRequest) -> set[str]:
    for runtime_id in change.retire_runtime_ids:
        if runtime_id not in fleet.runtimes.by_id:
            message = (
                f"no worker has the runtime {runtime_id}; ListWorkers shows those that they have"
            )
            raise NotFound("RUNTIME_NOT_FOUND", message)
    return set(change.retire_runtime_ids)
