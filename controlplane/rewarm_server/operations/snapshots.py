"""Creates, reads, changes and deletes snapshots, and checkpoints sandboxes."""

import asyncio
import copy

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._host import v1 as calls
from rewarm._host.locations import Location
from rewarm._values.text import quote
from rewarm._values.times import seconds
from rewarm.errors import AlreadyExists, FailedPrecondition
from rewarm_server.fleet.runtimes import NamedRuntime
from rewarm_server.operations.context import Namespace
from rewarm_server.sandboxes import suspensions
from rewarm_server.snapshots import entries, stamping, uploads
from rewarm_server.snapshots.entries import Entry
from rewarm_server.store.base import Transaction
from rewarm_server.store.edit import Edit, retry_on_conflict
from rewarm_server.templates import copies, rollout, versions
from rewarm_server.v1.records_pb2 import SnapshotRecord

_DELETION_WAIT_SECONDS = 2


async def checkpoint_sandbox(
    namespace: Namespace, sandbox: pb.Sandbox, request: pb.CheckpointSandboxRequest
) -> pb.Snapshot:
    """Have the sandbox's worker take a snapshot. The worker records it by calling `create`."""
    mirror, snapshot_id = namespace.mirror, request.snapshot_id
    final_snapshot_id = sandbox.state == pb.SANDBOX_STATE_CHECKPOINTED and sandbox.last_snapshot_id
    if final_snapshot_id != snapshot_id:
        if await namespace.catalog.get_requirements([snapshot_id]):
            message = f'snapshot "{snapshot_id}" exists; delete it first, or use another id'
            raise AlreadyExists("SNAPSHOT_EXISTS", message)
        async with namespace.worker_clients.for_sandbox(mirror.view, sandbox) as client:
            checkpoint = calls.CheckpointRequest(launch_id=sandbox.launch_id, request=request)
            await client.call(checkpoint, calls.CheckpointResponse)
    return await get(namespace, snapshot_id)


async def create(namespace: Namespace, request: pb.CreateSnapshotRequest) -> pb.Snapshot:
    async def attempt() -> pb.Snapshot:
        old, stamp = await _read(namespace, request.snapshot_id)
        if old and stamp:
            if old.record.request_digest == stamping.digest(request):
                # Commit nothing, so that this retry too waits for the store's replicas.
                await namespace.catalog.commit(request.snapshot_id, Transaction())
                return _to_api(old.record, stamp)
            raise AlreadyExists(
                "SNAPSHOT_EXISTS",
                f'snapshot "{request.snapshot_id}" was created by a different request; '
                "delete it first, or use another id",
            )
        stamp = await _resolve_stamp(namespace, request)
        if old:
            await namespace.catalog.remove(old)
        record = stamping.new_record(request, stamp, namespace.mirror.now())
        await namespace.catalog.add(record, stamp.runtime, seconds(request.ttl))
        return _to_api(record, stamp)

    await expire_stray_variant(namespace, request)
    return await retry_on_conflict(attempt)


async def expire_stray_variant(namespace: Namespace, snapshot: pb.CreateSnapshotRequest) -> None:
    """Schedule the deletion of a variant that belongs to no template.

    A reindex can find such a variant, and a returning worker can finish an abandoned build. The
    variant is kept if a template that lists it is recovered in time.
    """
    mirror, snapshot_id = namespace.mirror, snapshot.snapshot_id
    template_id = snapshot.labels.get(protocol.TEMPLATE_LABEL)
    if template_id and snapshot_id.startswith(copies.snapshot_prefix(template_id)):
        table = (await mirror.recent()).templates
        if snapshot_id not in table.owners and snapshot_id not in table.unused:
            due = mirror.now() + rollout.IDLE_SECONDS
            await mirror.submit(versions.schedule_clean_up(Edit(), snapshot_id, due))


async def get(namespace: Namespace, snapshot_id: str) -> pb.Snapshot:
    entry, stamp = await _read(namespace, snapshot_id)
    if not (entry and stamp):
        raise entries.not_found(snapshot_id)
    return _to_api(entry.record, stamp)


async def delete(namespace: Namespace, snapshot_id: str) -> bool:
    if owner := suspensions.find_owner(await namespace.mirror.latest(), snapshot_id):
        message = f'snapshot "{snapshot_id}" holds sandbox "{owner.sandbox.sandbox_id}"'
        raise FailedPrecondition("SNAPSHOT_IN_USE", f"{message}; stop the sandbox to delete it")
    if template_id := namespace.mirror.view.templates.owners.get(snapshot_id):
        message = f'snapshot "{snapshot_id}" is a variant of template "{template_id}"'
        raise FailedPrecondition(
            "SNAPSHOT_IN_USE", f"{message}; it is deleted once the template no longer needs it"
        )

    async def attempt() -> bool:
        entry, stamp = await _read(namespace, snapshot_id)
        garbage = await namespace.catalog.remove(entry) if entry else []
        # The leader would delete the files within seconds, but most callers expect them gone.
        if deleting := namespace.snapshot_gc.collect(garbage):
            await asyncio.wait(deleting, timeout=_DELETION_WAIT_SECONDS)
        return stamp is not None

    return await retry_on_conflict(attempt)


async def uncatalogue(namespace: Namespace, location: Location) -> None:
    """Remove a handover's snapshot from the catalogue, and keep a reindex from adding it."""
    catalog, snapshot_id = namespace.catalog, location.snapshot_id

    async def attempt() -> None:
        entry = await catalog.get_entry(snapshot_id)
        if entry and entry.record.snapshot.location == str(location):
            namespace.snapshot_gc.collect(await catalog.remove(entry))
        else:
            await uploads.fence(catalog, location, entry)

    await retry_on_conflict(attempt)


async def update_holders(
    namespace: Namespace, request: pb.UpdateSnapshotHoldersRequest, pool: str
) -> pb.Snapshot:
    """Add and remove holders. `pool` is the pool that the caller's token is limited to, if any."""

    async def attempt() -> pb.Snapshot:
        old, stamp = await _read(namespace, request.snapshot_id)
        if not (old and stamp):
            raise entries.not_found(request.snapshot_id)
        if pool and request.add_worker_ids:
            stamping.check_may_copy(namespace.mirror.view, old.record.snapshot, pool)
        new = copy.copy(old.record)
        holders = {*new.snapshot.holder_worker_ids, *request.add_worker_ids}
        holders.difference_update(request.remove_worker_ids)
        new.snapshot.holder_worker_ids[:] = stamping.sorted_holders(holders)
        if new != old.record:
            await namespace.catalog.replace(old, new)
        return _to_api(new, stamp)

    return await retry_on_conflict(attempt)


async def _read(namespace: Namespace, snapshot_id: str) -> tuple[Entry | None, NamedRuntime | None]:
    """Return the snapshot's entry, and its stamp unless the snapshot has expired."""
    await namespace.mirror.recent()
    entry, requirements = await namespace.catalog.lookup(snapshot_id)
    return entry, requirements.stamp if requirements else None


async def _resolve_stamp(namespace: Namespace, request: pb.CreateSnapshotRequest) -> NamedRuntime:
    if request.HasField("runtime"):
        return NamedRuntime.from_proto(request.runtime)
    stamp = stamping.choose_stamp(await namespace.mirror.latest(), request)
    if isinstance(stamp, NamedRuntime):
        return stamp
    if (offered := NamedRuntime.from_proto(request.sandbox_runtime)).runtime.id == stamp:
        return offered
    if runtime := await namespace.find_runtime(stamp):
        return NamedRuntime(runtime, "")
    raise FailedPrecondition(
        "RUNTIME_UNKNOWN",
        f'sandbox "{request.sandbox_id}" is reported under runtime {quote(stamp)}, which no worker '
        "has and no snapshot needs; create the snapshot with an explicit runtime",
    )


def _to_api(record: SnapshotRecord, stamp: NamedRuntime) -> pb.Snapshot:
    snapshot = copy.copy(record.snapshot)
    snapshot.runtime.CopyFrom(stamp.to_proto())
    return snapshot
