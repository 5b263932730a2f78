"""The evacuations that are under way."""

from collections.abc import Iterator
from typing import NamedTuple

from rewarm import v1 as pb
from rewarm_server.fleet.state import Fleet
from rewarm_server.time_slicing import collect_in_slices
from rewarm_server.web import paging
from rewarm_server.web.visit import Context, Visit


class Progress(NamedTuple):
    drain: pb.Drain
    worker_count: int
    empty_worker_count: int
    sandbox_count: int


async def load(visit: Visit) -> Context:
    fleet = visit.fleet

    def read(after: str) -> Iterator[tuple[str, pb.Drain | None]]:
        keys = fleet.drains.irange(after, inclusive=(False, True))
        return ((key, fleet.evacuations.get(key)) for key in keys)

    found = await paging.search(read, visit.params.after)
    rows = [await _measure(fleet, visit.redacted(drain)) for drain in found.items]
    return {"found": paging.Found(rows, found.after)}


async def _measure(fleet: Fleet, drain: pb.Drain) -> Progress:
    workers = filter(None, map(fleet.workers.by_slot.get, fleet.workers.drained_by(drain)))
    counts = await collect_in_slices(map(fleet.capacity.sandbox_count, workers))
    return Progress(drain, len(counts), counts.count(0), sum(counts))
