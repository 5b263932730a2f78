"""Which snapshot runtimes fit which groups of workers. The scheduler's own code fills each cell."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from pyroaring import BitMap
from sortedcontainers import SortedList

from rewarm import v1 as pb
from rewarm.compat import Runtime
from rewarm_server.fleet.bitmaps import Slots
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.planning import summary
from rewarm_server.scheduling import queries, rejections, selection
from rewarm_server.scheduling.selection import Query
from rewarm_server.snapshots.entries import SnapshotCounts
from rewarm_server.time_slicing import TimeSlicer

_WORKERS_AT_A_TIME = 500


class Group(NamedTuple):
    """The workers of one pool that have the same runtimes."""

    example: Worker
    slots: Slots


class Column(NamedTuple):
    """The snapshots of one runtime, whose files can be in different places."""

    runtime: Runtime
    commonest: Query
    """The query for the place that has most of them."""
    reading_any: Slots
    reading_all: Slots


class Cell(NamedTuple):
    fitting: int
    """The workers that are candidates for at least one of the snapshots."""
    partial: int
    """Those of them that are not candidates for all."""
    against: list[pb.Rejection]
    """Why the others do not fit, the commonest first."""

    @property
    def is_compatible(self) -> bool:
        """The runtimes match, whatever else stands in the way."""
        return all(each.reason > pb.REJECTION_REASON_CPU_FEATURES for each in self.against)


class Row(NamedTuple):
    example: Worker
    tally: pb.WorkerTally
    cells: list[Cell]


async def groups(
    fleet: Fleet, pool: str, nearest_to: Runtime | None, slicer: TimeSlicer
) -> list[Group]:
    """The worst first; or, given a runtime, those that come nearest to fitting it."""
    workers, lineups = fleet.workers, fleet.runtimes.lineups
    members = defaultdict[tuple[str, str], BitMap](BitMap)
    examples: dict[tuple[str, str], Worker] = {}
    left = iter(BitMap(workers.by_pool.of(pool) if pool else workers.everyone))
    while slots := list(islice(left, _WORKERS_AT_A_TIME)):
        for slot in slots:
            if worker := workers.by_slot.get(slot):
                key = worker.pool, lineups[slot]
                members[key].add(slot)
                examples.setdefault(key, worker)
        await slicer.pause()
    # Kept in order as it grows, since one sort of very many groups could not pause.
    ranked: SortedList[tuple[tuple[int, ...], tuple[str, str], Group]] = SortedList()
    for key, slots_of_group in members.items():
        await slicer.pause()
        group = Group(examples[key], slots_of_group)
        ranked.add((_rank(fleet, group, nearest_to), key, group))
    return [group for _, _, group in ranked]


async def column(fleet: Fleet, counts: SnapshotCounts, slicer: TimeSlicer) -> Column:
    reading_any, reading_all = BitMap(), BitMap(fleet.workers.everyone)
    for storage in counts.by_storage:
        await slicer.pause()
        query = queries.from_storage(counts.runtime, storage)
        readers = selection.readers(fleet, query, fleet.workers.everyone)
        reading_any |= readers
        reading_all &= readers
    ((commonest, _),) = counts.by_storage.most_common(1)
    query = queries.from_storage(counts.runtime, commonest)
    return Column(counts.runtime, query, reading_any, reading_all)


async def row(fleet: Fleet, group: Group, columns: Sequence[Column], slicer: TimeSlicer) -> Row:
    cells = []
    for each in columns:
        await slicer.pause()
        cells.append(cell(fleet, group, each))
    return Row(group.example, summary.tally(fleet, _still_in(fleet, group)), cells)


def cell(fleet: Fleet, group: Group, snapshots: Column) -> Cell:
    """What FindRestoreCandidates says of these workers, when asked for no resources."""
    query, slots = Query(snapshots.runtime), _still_in(fleet, group)
    suited = selection.fitting(fleet, query, selection.compatible_workers(fleet, query))
    fitting = slots & suited & snapshots.reading_any
    against = rejections.among(fleet, snapshots.commonest, slots - fitting, group.example)
    against.sort(key=lambda each: -each.worker_count)
    return Cell(len(fitting), len(fitting - snapshots.reading_all), against)


def _still_in(fleet: Fleet, group: Group) -> Slots:
    """Since it was formed, a slot may have been emptied, or have gone to another worker."""
    slots = group.slots & fleet.workers.by_pool.of(group.example.pool)
    for named in group.example.runtimes:
        slots = slots & fleet.runtimes.offering.of(named.runtime.id)
    return slots


def _rank(fleet: Fleet, group: Group, need: Runtime | None) -> tuple[int, ...]:
    if need is None:
        return summary.worst_first(fleet, group.slots)
    ready = group.slots.intersection_cardinality(fleet.workers.ready)
    miss = rejections.closest(need, (each.runtime for each in group.example.runtimes))
    return (1, *miss.distance, -ready) if miss else (0, -ready)
