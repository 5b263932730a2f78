"""Decides whether the files of an unfinished checkpoint are kept or deleted.

A CreateSnapshot that has timed out may still commit. So before a worker deletes the files, their
location is fenced off, in a transaction that conflicts with that late commit.
"""

from rewarm import v1 as pb
from rewarm._host.locations import Location
from rewarm.errors import FailedPrecondition, InvalidArgument
from rewarm_server.fleet.state import Fleet
from rewarm_server.snapshots.catalog import Catalog
from rewarm_server.snapshots.entries import ABANDONED, SNAPSHOTS
from rewarm_server.store.base import Transaction

_FENCE_SECONDS = 86_400


async def settle(
    request: pb.SettleUploadRequest, fleet: Fleet, catalog: Catalog, namespace: str
) -> pb.UploadOutcome.ValueType:
    """Raises Conflict if the snapshot's entry changes meanwhile."""
    asking, owner = fleet.worker(request.worker_id), fleet.workers.get(request.owner_worker_id)
    is_others = owner and owner is not asking and owner.snapshot_store == asking.snapshot_store
    if owner and is_others and not owner.lost_time:
        return pb.UPLOAD_OUTCOME_UNDER_WAY
    if not request.location:
        return pb.UPLOAD_OUTCOME_ABANDONED
    location = Location.parse(request.location)
    if not location or location.namespace != namespace:
        raise InvalidArgument.of([("location", "is not one of rewarm-worker's in this namespace")])
    if location.store not in ("", asking.snapshot_store):
        raise InvalidArgument.of([("location", "is not in the worker's snapshot store")])
    snapshot_id = location.snapshot_id
    entry = (await catalog.entries([snapshot_id])).get(snapshot_id)
    if entry and entry.record.snapshot.location == request.location:
        return pb.UPLOAD_OUTCOME_CATALOGUED
    unchanged = {SNAPSHOTS + snapshot_id: entry.revision if entry else 0}
    await catalog.commit(snapshot_id, add_fence(Transaction(unchanged), location))
    return pb.UPLOAD_OUTCOME_ABANDONED


def add_fence(transaction: Transaction, location: Location) -> Transaction:
    transaction.writes[_fence_key(location)] = b""
    transaction.leases[_fence_key(location)] = _FENCE_SECONDS
    return transaction


async def guard(creation: Transaction, snapshot: pb.Snapshot, catalog: Catalog) -> None:
    """Refuse a snapshot whose location is fenced off, now or by the time that it commits."""
    if location := Location.parse(snapshot.location):
        if await catalog.has(snapshot.snapshot_id, fence := _fence_key(location)):
            message = f"the files in {location} have been deleted"
            raise FailedPrecondition("UPLOAD_ABANDONED", message)
        creation.expect[fence] = 0


def _fence_key(location: Location) -> str:
    return f"{ABANDONED}{location.snapshot_id}/{location.digest}"
