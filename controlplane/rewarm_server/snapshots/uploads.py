"""Decides whether the files of an unfinished checkpoint are kept or deleted.

A CreateSnapshot that has timed out may still commit. So before a worker deletes the files, their
location is fenced off, in a transaction that conflicts with that late commit.
"""

from rewarm import v1 as pb
from rewarm._host.locations import Location
from rewarm.errors import InvalidArgument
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
    location = Location.parse(request.location)
    if not location or location.namespace != namespace:
        raise InvalidArgument.of([("location", "is not one of rewarm-worker's in this namespace")])
    if location.store_url not in ("", worker.snapshot_store):
        raise InvalidArgument.of([("location", "is not in the worker's snapshot store")])
    snapshot_id = location.snapshot_id
    entry = await catalog.get_entry(snapshot_id)
    if entry and entry.record.snapshot.location == request.location:
        return pb.UPLOAD_OUTCOME_CATALOGUED
    unchanged = {entries.SNAPSHOTS + snapshot_id: entry.revision if entry else 0}
    await catalog.commit(snapshot_id, entries.add_fence(Transaction(unchanged), location))
    return pb.UPLOAD_OUTCOME_ABANDONED
