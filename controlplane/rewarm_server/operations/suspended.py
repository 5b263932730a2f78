"""Reads and deletes suspended sandboxes' snapshots through workers, which alone have access."""

import contextlib
from collections.abc import AsyncIterator

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._host import v1 as calls
from rewarm._host.locations import Location
from rewarm._values.sandboxes import is_suspended
from rewarm.errors import FailedPrecondition, Unavailable
from rewarm_server.fleet import keys
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.operations import snapshots
from rewarm_server.operations.context import Namespace
from rewarm_server.operations.reindex import Reindexer
from rewarm_server.sandboxes import records, suspensions
from rewarm_server.store.edit import Edit
from rewarm_server.worker_clients import WorkerClient, WorkerUnreachable

_MAX_WORKERS_TRIED, _CALL_SECONDS = 3, 60


@contextlib.asynccontextmanager
async def _connect_to_reader(
    namespace: Namespace, launch: pb.Sandbox
) -> AsyncIterator[WorkerClient]:
    """Yield a client of a live worker that uses the snapshot store of the launch's handover."""
    location = _find_location(namespace.mirror.view, launch)
    where = location.store_url or f'the disk of worker "{launch.worker_id}"'
    error: Unavailable = Unavailable(
        "SNAPSHOT_UNREACHABLE", f"no live worker can reach the sandbox's snapshot, in {where}"
    )
    for worker in _choose_workers(namespace.mirror.view, launch, location):
        async with contextlib.AsyncExitStack() as stack:
            try:
                client = await stack.enter_async_context(namespace.worker_clients.connect(worker))
            except WorkerUnreachable as unreachable:
                error = unreachable
                continue
            yield client
            return
    raise error


def connect(
    namespace: Namespace, launch: pb.Sandbox
) -> contextlib.AbstractAsyncContextManager[WorkerClient]:
    """Connect to the launch's worker, or if it is suspended, to one that can read its snapshot."""
    if is_suspended(launch):
        return _connect_to_reader(namespace, launch)
    return namespace.worker_clients.for_sandbox(namespace.mirror.view, launch)


def is_reachable(fleet: Fleet, launch: pb.Sandbox) -> bool:
    """Return whether `connect` has a live worker to try."""
    if is_suspended(launch):
        return has_reader(fleet, launch)
    worker = fleet.workers.get(launch.worker_id)
    return worker is not None and not worker.lost_time and records.is_live(fleet, launch)


def has_reader(fleet: Fleet, launch: pb.Sandbox) -> bool:
    """Return whether a live worker uses the snapshot store of the launch's handover."""
    location = suspensions.location_of(fleet, launch)
    return location is not None and bool(_choose_workers(fleet, launch, location))


async def reindex(namespace: Namespace, launch: pb.Sandbox) -> None:
    """Update the sandbox's record and the catalogue from its handover's snapshot."""
    async with _connect_to_reader(namespace, launch) as client:
        await Reindexer(namespace).read_one(client, launch.handover.location)


async def discard(namespace: Namespace, launch: pb.Sandbox) -> None:
    """Delete a stopped sandbox's snapshot, leaving a marker so that no reindex revives it."""
    if location := suspensions.location_of(namespace.mirror.view, launch):
        await snapshots.uncatalogue(namespace, location)
        async with _connect_to_reader(namespace, launch) as client:
            request = calls.DiscardRequest(location=str(location))
            await client.call(request, calls.DiscardResponse, _CALL_SECONDS)
    key = keys.DISCARDS + launch.handover.snapshot_id
    await namespace.mirror.write(lambda _: Edit().delete(key))


def _find_location(fleet: Fleet, launch: pb.Sandbox) -> Location:
    if location := suspensions.location_of(fleet, launch):
        return location
    message = f'worker "{launch.worker_id}" has reported a snapshot that is not this sandbox\'s'
    raise FailedPrecondition("SNAPSHOT_DAMAGED", message)


def _choose_workers(fleet: Fleet, launch: pb.Sandbox, location: Location) -> list[Worker]:
    workers, store_id = fleet.workers, launch.handover.store_id
    if location.store_url:
        slots = workers.with_snapshot_store(location.store_url, store_id)
    else:
        slots = workers.current_holders([launch.worker_id], store_id)
    slots = (slots & workers.by_capability.of(protocol.HANDOVERS)) - workers.lost
    return workers.choose_random(slots, _MAX_WORKERS_TRIED)
