"""The handlers of SnapshotService."""

import asyncio
import copy
from collections.abc import Iterable

from rewarm import v1 as pb
from rewarm._values.text import quote
from rewarm._values.times import seconds
from rewarm.errors import AlreadyExists, FailedPrecondition, PermissionDenied
from rewarm_server.fleet.runtimes import Named
from rewarm_server.rpc.call import Call
from rewarm_server.rpc.paging import Pager
from rewarm_server.snapshots import entries, stamping, uploads
from rewarm_server.snapshots.entries import Entry
from rewarm_server.snapshots.reindexing import Reindexing
from rewarm_server.store.base import Transaction
from rewarm_server.store.edit import until_settled
from rewarm_server.v1.records_pb2 import SnapshotRecord

_DELETION_PATIENCE = 2


async def create_snapshot(
    request: pb.CreateSnapshotRequest, call: Call
) -> pb.CreateSnapshotResponse:
    if call.caller.pool and not request.worker_id:
        raise PermissionDenied("NOT_YOUR_WORKER", "a worker's token needs worker_id, not runtime")
    await _check_workers([request.worker_id, *request.holder_worker_ids], call)

    async def attempt() -> pb.Snapshot:
        old, stamp = await _read(request.snapshot_id, call)
        if old and stamp:
            if old.record.request_digest == stamping.digest(request):
                # With nothing to write, this still waits for any replicas of the store.
                await call.namespace.catalog.commit(request.snapshot_id, Transaction())
                return _whole(old.record, stamp)
            raise AlreadyExists(
                "SNAPSHOT_EXISTS",
                f'snapshot "{request.snapshot_id}" was created by a different request, and a stamp '
                "never changes; delete it first, or use another id",
            )
        stamp = await _stamp(request, call)
        if old:
            await call.namespace.catalog.remove(old)
        record = stamping.new_record(request, stamp, call.mirror.now())
        creation = entries.creation(
            call.namespace.name, record, stamp.runtime, seconds(request.ttl)
        )
        await uploads.guard(creation, record.snapshot, call.namespace.catalog)
        await call.namespace.catalog.commit(request.snapshot_id, creation)
        return _whole(record, stamp)

    return pb.CreateSnapshotResponse(snapshot=await until_settled(attempt))


async def get_snapshot(request: pb.GetSnapshotRequest, call: Call) -> pb.GetSnapshotResponse:
    entry, stamp = await _read(request.snapshot_id, call)
    if not (entry and stamp):
        raise entries.not_found(request.snapshot_id)
    return pb.GetSnapshotResponse(snapshot=_whole(entry.record, stamp))


async def list_snapshots(request: pb.ListSnapshotsRequest, call: Call) -> pb.ListSnapshotsResponse:
    catalog, pager = call.namespace.catalog, Pager(request, call.namespace.name)
    await call.mirror.recent()
    snapshot_ids, more = await catalog.ids_after(pager.after, request.runtime_id, pager.size)
    stored, now = await catalog.entries(snapshot_ids), call.mirror.now()
    page, token = pager.take(
        (key, entry.record.snapshot) for key, entry in stored.items() if not entry.has_expired(now)
    )
    if more and not token:
        token = pager.token(snapshot_ids[-1])
    return pb.ListSnapshotsResponse(snapshots=page, next_page_token=token)


async def delete_snapshot(
    request: pb.DeleteSnapshotRequest, call: Call
) -> pb.DeleteSnapshotResponse:
    async def attempt() -> bool:
        entry, stamp = await _read(request.snapshot_id, call)
        garbage = await call.namespace.catalog.remove(entry) if entry else []
        # The leader would see to it within seconds, but most callers expect it done.
        if deleting := call.namespace.janitor.collect(garbage):
            await asyncio.wait(deleting, timeout=_DELETION_PATIENCE)
        return stamp is not None

    return pb.DeleteSnapshotResponse(deleted=await until_settled(attempt))


async def update_snapshot_holders(
    request: pb.UpdateSnapshotHoldersRequest, call: Call
) -> pb.UpdateSnapshotHoldersResponse:
    await _check_workers([*request.add_worker_ids, *request.remove_worker_ids], call)

    async def attempt() -> pb.Snapshot:
        old, stamp = await _read(request.snapshot_id, call)
        if not (old and stamp):
            raise entries.not_found(request.snapshot_id)
        if call.caller.pool and request.add_worker_ids:
            stamping.check_may_copy(call.mirror.view, old.record.snapshot, call.caller.pool)
        new = copy.copy(old.record)
        holders = {*new.snapshot.holder_worker_ids, *request.add_worker_ids}
        new.snapshot.holder_worker_ids[:] = stamping.holders(holders - {*request.remove_worker_ids})
        if new != old.record:
            change = entries.replacement(call.namespace.name, old, new)
            await call.namespace.catalog.commit(request.snapshot_id, change)
        # A worker's token may not read snapshots.
        return (
            pb.Snapshot(snapshot_id=request.snapshot_id) if call.caller.pool else _whole(new, stamp)
        )

    return pb.UpdateSnapshotHoldersResponse(snapshot=await until_settled(attempt))


async def settle_upload(request: pb.SettleUploadRequest, call: Call) -> pb.SettleUploadResponse:
    await _check_workers([request.worker_id], call)

    async def attempt() -> pb.UploadOutcome.ValueType:
        fleet = await call.mirror.latest()
        return await uploads.settle(request, fleet, call.namespace.catalog, call.namespace.name)

    return pb.SettleUploadResponse(outcome=await until_settled(attempt))


async def reindex_snapshots(
    request: pb.ReindexSnapshotsRequest, call: Call
) -> pb.ReindexSnapshotsResponse:
    return await Reindexing(call).run()


async def _read(snapshot_id: str, call: Call) -> tuple[Entry | None, Named | None]:
    """The stored entry, and its stamp unless it has expired."""
    await call.mirror.recent()
    stored = await call.namespace.catalog.entries([snapshot_id])
    need = (await call.namespace.catalog.needs_of(stored)).get(snapshot_id)
    return stored.get(snapshot_id), need.stamp if need else None


async def _stamp(request: pb.CreateSnapshotRequest, call: Call) -> Named:
    if request.HasField("runtime"):
        return Named.from_proto(request.runtime)
    stamp = stamping.stamp(await call.mirror.latest(), request)
    if isinstance(stamp, Named):
        return stamp
    if (offered := Named.from_proto(request.sandbox_runtime)).runtime.id == stamp:
        return offered
    if runtime := await call.namespace.runtime(stamp):
        return Named(runtime, "")
    raise FailedPrecondition(
        "RUNTIME_UNKNOWN",
        f'sandbox "{request.sandbox_id}" is reported under runtime {quote(stamp)}, which no worker '
        "has and no snapshot needs; create the snapshot with an explicit runtime",
    )


async def _check_workers(worker_ids: Iterable[str], call: Call) -> None:
    """A worker's token speaks only for registered workers of its own."""
    if call.caller.pool:
        fleet = await call.mirror.latest()
        for worker_id in worker_ids:
            call.caller.check_worker(worker_id, None)
            call.caller.check_worker(worker_id, fleet.worker(worker_id).pool)


def _whole(record: SnapshotRecord, stamp: Named) -> pb.Snapshot:
    snapshot = copy.copy(record.snapshot)
    snapshot.runtime.CopyFrom(stamp.to_proto())
    return snapshot
