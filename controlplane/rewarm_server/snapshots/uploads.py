"""Decides whether the files of an unfinished checkpoint are kept or deleted.

A CreateSnapshot that has timed out may still commit. So before a worker deletes the files, their
location is fenced off, in a transaction that conflicts with that late commit.
"""

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._host.locations import Location
from rewarm.errors import InvalidArgument
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.snapshots import entries
from rewarm_server.snapshots.catalog import Catalog
from rewarm_server.store.base import Transaction


async def settle(
    request: pb.SettleUploadRequest, fleet: Fleet, catalog: Catalog, namespace: str
) -> pb.UploadOutcome.ValueType:
    """Return whether to keep an upload. Raise Conflict if its snapshot changes meanwhile."""
    worker, owner = fleet.worker(request.worker_id), fleet.workers.get(request.owner_worker_id)
    is_peer = owner and owner is not worker and owner.snapshot_store == worker.snapshot_store
    if owner and is_peer and not owner.lost_time:
        return pb.UPLOAD_OUTCOME_UNDER_WAY
    if not request.location:
        return pb.UPLOAD_OUTCOME_ABANDONED
    location = parse_location(request.location, worker, namespace)
    entry = await catalog.get_entry(location.snapshot_id)
    if entry and entry.record.snapshot.location == request.location:
        return pb.UPLOAD_OUTCOME_CATALOGUED
    await fence(catalog, location, entry)
    return pb.UPLOAD_OUTCOME_ABANDONED


def parse_location(text: str, worker: Worker, namespace: str) -> Location:
    """Parse a location that a worker has named. It must be in one of the worker's own stores."""
    location = Location.parse(text)
    if not location or location.namespace != namespace:
        rule = "must be a location that rewarm-worker has written in this namespace"
        raise InvalidArgument.of([("location", rule)])
    if location.store_url not in ("", worker.snapshot_store):
        raise InvalidArgument.of([("location", "is not in the worker's snapshot store")])
    return location


def may_spend(worker: Worker, snapshot: pb.Snapshot, location: Location) -> bool:
    """Return whether the worker may delete this snapshot: only a handover's that it can read."""
    has_files = bool(location.store_url) or worker.id in snapshot.holder_worker_ids
    return has_files and protocol.HANDOVER_LABEL in snapshot.labels


async def fence(catalog: Catalog, location: Location, entry: entries.Entry | None) -> None:
    """Have the catalogue refuse the location. Raise Conflict if its id's entry has changed."""
    unchanged = {entries.SNAPSHOTS + location.snapshot_id: entry.revision if entry else 0}
    await catalog.commit(location.snapshot_id, entries.add_fence(Transaction(unchanged), location))
