"""The handlers of SnapshotService."""

from collections.abc import Iterable

from rewarm import v1 as pb
from rewarm.errors import PermissionDenied
from rewarm_server.api.paging import Pager
from rewarm_server.operations import snapshots
from rewarm_server.operations.reindex import Reindexer
from rewarm_server.rpc.call import Call
from rewarm_server.snapshots import uploads
from rewarm_server.store.edit import retry_on_conflict

# Labels have no index, so a page that filters by them scans up to this many snapshots.
_MAX_SCANNED = 2000


async def create_snapshot(
    request: pb.CreateSnapshotRequest, call: Call
) -> pb.CreateSnapshotResponse:
    if call.caller.pool and not request.worker_id:
        raise PermissionDenied("NOT_YOUR_WORKER", "a worker token must set worker_id, not runtime")
    await _check_workers([request.worker_id, *request.holder_worker_ids], call)
    return pb.CreateSnapshotResponse(snapshot=await snapshots.create(call.namespace, request))


async def get_snapshot(request: pb.GetSnapshotRequest, call: Call) -> pb.GetSnapshotResponse:
    return pb.GetSnapshotResponse(snapshot=await snapshots.get(call.namespace, request.snapshot_id))


async def list_snapshots(request: pb.ListSnapshotsRequest, call: Call) -> pb.ListSnapshotsResponse:
    catalog, pager = call.namespace.catalog, Pager(request, call.namespace.name)
    await call.mirror.recent()
    labels = request.labels.items()
    limit = _MAX_SCANNED if labels else pager.size
    snapshot_ids, has_more = await catalog.ids_after(pager.after, request.runtime_id, limit)
    stored, now = await catalog.get_entries(snapshot_ids), call.mirror.now()
    page, token = pager.take(
        (key, entry.record.snapshot)
        for key, entry in stored.items()
        if not entry.has_expired(now)
        and all(entry.record.snapshot.labels.get(name) == value for name, value in labels)
    )
    if has_more and not token:
        token = pager.encode_token(snapshot_ids[-1])
    return pb.ListSnapshotsResponse(snapshots=page, next_page_token=token)


async def delete_snapshot(
    request: pb.DeleteSnapshotRequest, call: Call
) -> pb.DeleteSnapshotResponse:
    deleted = await snapshots.delete(call.namespace, request.snapshot_id)
    return pb.DeleteSnapshotResponse(deleted=deleted)


async def update_snapshot_holders(
    request: pb.UpdateSnapshotHoldersRequest, call: Call
) -> pb.UpdateSnapshotHoldersResponse:
    await _check_workers([*request.add_worker_ids, *request.remove_worker_ids], call)
    snapshot = await snapshots.update_holders(call.namespace, request, call.caller.pool)
    if call.caller.pool:
        # A worker's token may not read snapshots.
        snapshot = pb.Snapshot(snapshot_id=request.snapshot_id)
    return pb.UpdateSnapshotHoldersResponse(snapshot=snapshot)


async def settle_upload(request: pb.SettleUploadRequest, call: Call) -> pb.SettleUploadResponse:
    await _check_workers([request.worker_id], call)
    if request.is_spent:
        worker = (await call.mirror.latest()).worker(request.worker_id)
        location = uploads.parse_location(request.location, worker, call.namespace.name)
        entry = await call.namespace.catalog.get_entry(location.snapshot_id)
        if entry and not uploads.may_spend(worker, entry.record.snapshot, location):
            return pb.SettleUploadResponse(outcome=pb.UPLOAD_OUTCOME_CATALOGUED)
        await snapshots.uncatalogue(call.namespace, location)
        return pb.SettleUploadResponse(outcome=pb.UPLOAD_OUTCOME_ABANDONED)

    async def attempt() -> pb.UploadOutcome.ValueType:
        fleet = await call.mirror.latest()
        return await uploads.settle(request, fleet, call.namespace.catalog, call.namespace.name)

    return pb.SettleUploadResponse(outcome=await retry_on_conflict(attempt))


async def reindex_snapshots(
    request: pb.ReindexSnapshotsRequest, call: Call
) -> pb.ReindexSnapshotsResponse:
    return await Reindexer(call.namespace).run()


async def _check_workers(worker_ids: Iterable[str], call: Call) -> None:
    """Raise if a worker token names a worker that is unregistered, or outside its scope."""
    if call.caller.pool:
        fleet = await call.mirror.latest()
        for worker_id in worker_ids:
            call.caller.find_worker(fleet, worker_id)
