"""Chooses the runtime to stamp on a new snapshot, and builds the snapshot's record."""

import hashlib
from collections.abc import Iterable

from rewarm import v1 as pb
from rewarm._host.locations import Location
from rewarm._values.times import seconds, timestamp
from rewarm.errors import FailedPrecondition, NotFound, PermissionDenied, ResourceExhausted
from rewarm_server.fleet import runtimes
from rewarm_server.fleet.model import Resources
from rewarm_server.fleet.runtimes import NamedRuntime
from rewarm_server.fleet.state import Fleet
from rewarm_server.v1.records_pb2 import SnapshotRecord

MAX_HOLDERS = 1000


def choose_stamp(fleet: Fleet, request: pb.CreateSnapshotRequest) -> NamedRuntime | str:
    """Return the runtime to stamp, or only its id if the fleet does not have the reported one.

    A restored sandbox keeps the CPU features that it first started with. Stamping the worker's
    default on its next snapshot would leave fewer compatible workers after every move.
    """
    worker = fleet.worker(request.worker_id)
    if not request.sandbox_id:
        return worker.runtimes[0]
    if reservation := fleet.reservation_on(worker.id, request.sandbox_id):
        return reservation.sandbox_runtime
    report = fleet.report(worker.id)
    if reported := report.sandboxes.get(request.sandbox_id):
        return report.runtimes.get(reported.runtime_id, reported.runtime_id)
    raise NotFound(
        "SANDBOX_NOT_FOUND",
        f'sandbox "{request.sandbox_id}" is neither reserved on worker "{worker.id}" '
        "nor reported by it",
    )


def new_record(
    request: pb.CreateSnapshotRequest, stamp: NamedRuntime, now: float
) -> SnapshotRecord:
    if stamp.runtime.sandbox_class == "container":
        message = "the class container takes no snapshots"
        raise FailedPrecondition("CLASS_TAKES_NO_SNAPSHOTS", message)
    snapshot = pb.Snapshot(
        snapshot_id=request.snapshot_id,
        runtime_id=stamp.runtime.id,
        holder_worker_ids=sorted_holders([request.worker_id, *request.holder_worker_ids]),
        local_only=request.local_only,
        size_bytes=request.size_bytes,
        stored_bytes=request.stored_bytes,
        labels=request.labels,
        location=request.location,
        format=(request.format or 1) if Location.parse(request.location) else 0,
        store_id=request.store_id,
        mount_roots=sorted(set(request.mount_roots)),
        worker_id=request.worker_id,
        sandbox_id=request.sandbox_id,
        resources=request.resources if request.HasField("resources") else None,
        create_time=timestamp(now),
        expire_time=timestamp(now + seconds(request.ttl)) if request.HasField("ttl") else None,
    )
    return SnapshotRecord(
        snapshot=snapshot, request_digest=digest(request), runtime_name=stamp.name
    )


def digest(request: pb.CreateSnapshotRequest) -> bytes:
    """Hash the request to recognise retries, even if the worker was upgraded in between."""
    runtime_id = runtimes.parse(request.runtime).id if request.HasField("runtime") else ""
    fields = (
        *(request.worker_id, request.sandbox_id, runtime_id, request.local_only),
        *(seconds(request.ttl), request.size_bytes, request.location),
        *Resources.from_proto(request.resources),
        sorted(request.labels.items()),
        sorted_holders([request.worker_id, *request.holder_worker_ids]),
        # A request of release 0.1 must keep its digest.
        *filter(None, [request.stored_bytes]),
    )
    return hashlib.sha256(ascii(fields).encode()).digest()[:16]


def check_may_copy(fleet: Fleet, snapshot: pb.Snapshot, pool: str) -> None:
    """Raise if a pool's token tries to add holders to another pool's local_only snapshot."""
    holders = fleet.workers.slots_of(snapshot.holder_worker_ids)
    if snapshot.local_only and not holders & fleet.workers.by_pool.of(pool):
        message = f'local_only snapshot "{snapshot.snapshot_id}" has no holder in pool "{pool}"'
        raise PermissionDenied("NOT_YOUR_POOL", message)


def sorted_holders(worker_ids: Iterable[str]) -> list[str]:
    distinct = sorted(set(worker_ids) - {""})
    if len(distinct) > MAX_HOLDERS:
        message = f"the snapshot would have {len(distinct):,} holders; at most {MAX_HOLDERS:,}"
        raise ResourceExhausted("TOO_MANY_HOLDERS", message)
    return distinct
