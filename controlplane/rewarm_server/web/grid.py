"""The status page's grid of worker groups by snapshot runtimes. It uses the scheduler's code."""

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

_WORKERS_PER_BATCH = 500


class Group(NamedTuple):
    """The workers of one pool that have the same runtimes."""

    example: Worker
    slots: Slots


class Column(NamedTuple):
    """The snapshots of one runtime, whose files can be in different places."""

    runtime: Runtime
    most_common: Query
    """The query for the place that has the most snapshots."""
    can_read_any: Slots
    can_read_all: Slots


class Cell(NamedTuple):
    fitting: int
    """How many workers are candidates for at least one of the snapshots."""
    partial: int
    """How many of those are not candidates for every snapshot."""
    rejections: list[pb.Rejection]
    """Why the other workers do not fit, the most common reason first."""

    @property
    def is_compatible(self) -> bool:
        """Whether the runtimes match, even if the workers are rejected for another reason."""
        return all(miss.reason > pb.REJECTION_REASON_CPU_FEATURES for miss in self.rejections)


class Row(NamedTuple):
    example: Worker
    tally: pb.WorkerTally
    cells: list[Cell]


async def group_workers(
    fleet: Fleet, pool: str, nearest_to: Runtime | None, slicer: TimeSlicer
) -> list[Group]:
    """Return the worker groups: the worst first, or the closest to fitting `nearest_to` first."""
    workers, runtime_lists = fleet.workers, fleet.runtimes.runtime_lists
    members = defaultdict[tuple[str, str], BitMap](BitMap)
    examples: dict[tuple[str, str], Worker] = {}
    remaining = iter(BitMap(workers.by_pool.of(pool) if pool else workers.all_slots))
    while slots := list(islice(remaining, _WORKERS_PER_BATCH)):
        for slot in slots:
            if worker := workers.by_slot.get(slot):
                key = worker.pool, runtime_lists[slot]
                members[key].add(slot)
                examples.setdefault(key, worker)
        await slicer.pause()
    # Insert in order, since a single sort of very many groups would block the event loop.
    ranked: SortedList[tuple[tuple[int, ...], tuple[str, str], Group]] = SortedList()
    for key, group_slots in members.items():
        await slicer.pause()
        group = Group(examples[key], group_slots)
        ranked.add((_rank(fleet, group, nearest_to), key, group))
    return [group for _, _, group in ranked]


async def build_column(fleet: Fleet, counts: SnapshotCounts, slicer: TimeSlicer) -> Column:
    can_read_any, can_read_all = BitMap(), BitMap(fleet.workers.all_slots)
    for storage in counts.by_storage:
        await slicer.pause()
        query = queries.from_storage(counts.runtime, storage)
        readers = selection.filter_readers(fleet, query, fleet.workers.all_slots)
        can_read_any |= readers
        can_read_all &= readers
    ((most_common, _),) = counts.by_storage.most_common(1)
    query = queries.from_storage(counts.runtime, most_common)
    return Column(counts.runtime, query, can_read_any, can_read_all)


async def build_row(
    fleet: Fleet, group: Group, columns: Sequence[Column], slicer: TimeSlicer
) -> Row:
    cells = []
    for snapshots in columns:
        await slicer.pause()
        cells.append(build_cell(fleet, group, snapshots))
    return Row(group.example, summary.tally(fleet, _current_slots(fleet, group)), cells)


def build_cell(fleet: Fleet, group: Group, snapshots: Column) -> Cell:
    """Return what FindRestoreCandidates would say of the group, for a query with no resources."""
    query, slots = Query(snapshots.runtime), _current_slots(fleet, group)
    compatible = selection.find_fitting(fleet, query, selection.compatible_workers(fleet, query))
    fitting = slots & compatible & snapshots.can_read_any
    misses = rejections.explain_among(fleet, snapshots.most_common, slots - fitting, group.example)
    misses.sort(key=lambda rejection: -rejection.worker_count)
    return Cell(len(fitting), len(fitting - snapshots.can_read_all), misses)


def _current_slots(fleet: Fleet, group: Group) -> Slots:
    """Return the group's slots, except those freed or reused since the group was built."""
    slots = group.slots & fleet.workers.by_pool.of(group.example.pool)
    for named in group.example.runtimes:
        slots = slots & fleet.runtimes.by_runtime.of(named.runtime.id)
    return slots


def _rank(fleet: Fleet, group: Group, need: Runtime | None) -> tuple[int, ...]:
    if need is None:
        return summary.worst_first(fleet, group.slots)
    ready = group.slots.intersection_cardinality(fleet.workers.ready)
    miss = rejections.closest_mismatch(need, (named.runtime for named in group.example.runtimes))
    return (1, *miss.distance, -ready) if miss else (0, -ready)
