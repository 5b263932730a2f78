"""The list of workers, and one worker."""

from collections.abc import Iterator

from rewarm import v1 as pb
from rewarm_server import validation
from rewarm_server.fleet.state import Fleet
from rewarm_server.planning import summary
from rewarm_server.sandboxes import records
from rewarm_server.web import paging
from rewarm_server.web.pages import events
from rewarm_server.web.params import parse_enum
from rewarm_server.web.visit import Context, Visit
from rewarm_server.workers import views


async def load_list(visit: Visit) -> Context:
    fleet, params, index = visit.fleet, visit.params, visit.fleet.workers
    slots = index.by_pool.of(params.pool) if params.pool else index.all_slots
    if state := parse_enum("state", params.state, pb.WorkerState):
        slots = slots & index.by_state.of(state)
    if params.runtime:
        slots = slots & fleet.runtimes.by_runtime.of(params.runtime)

    def ids_after(after: str) -> Iterator[str]:
        return (worker.id for worker in index.in_order(params.pool, after))

    def read(after: str) -> Iterator[tuple[str, pb.Worker | None]]:
        for worker_id in paging.with_prefix(params.id, ids_after, after):
            if (slot := index.slots[worker_id]) in slots:
                worker = views.for_list(fleet, index.by_slot[slot], pb.Worker())
                yield worker_id, visit.redacted(worker)
            else:
                yield worker_id, None

    return {"total": summary.tally(fleet, slots), "found": await paging.search(read, params.after)}


async def load_one(visit: Visit) -> Context:
    fleet = visit.fleet
    worker = fleet.worker(validation.check_id("id", visit.params.id))
    ids = paging.Page(fleet.capacity.sandbox_ids(worker.id), visit.params.sandboxes_page)
    return {
        "worker": visit.redacted(views.for_list(fleet, worker, pb.Worker())),
        "runtimes": worker.runtimes,
        "sandbox_ids": ids,
        "sandboxes": [visit.redacted(_find_sandbox(fleet, worker.id, it)) for it in ids.shown],
        "events": await events.find(visit, lambda event: event.worker_id == worker.id),
    }


def _find_sandbox(fleet: Fleet, worker_id: str, sandbox_id: str) -> pb.Sandbox:
    """Return the sandbox, or only its id if the server has no record of it on this worker."""
    sandbox = records.get(fleet, sandbox_id)
    if sandbox and sandbox.worker_id == worker_id:
        return sandbox
    return pb.Sandbox(sandbox_id=sandbox_id)
