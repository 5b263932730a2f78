"""Decides how a registration, a heartbeat and a deregistration change a worker's record."""

import hashlib
from dataclasses import replace

from rewarm import v1 as pb
from rewarm._values.text import quote
from rewarm.errors import FailedPrecondition, NotFound
from rewarm_server.access.caller import Caller
from rewarm_server.fleet import history, keys
from rewarm_server.fleet.model import DEFAULT_POOL, Resources, Worker
from rewarm_server.fleet.runtimes import NamedRuntime
from rewarm_server.fleet.state import Fleet
from rewarm_server.scheduling import reservations
from rewarm_server.store.edit import Edit
from rewarm_server.v1.records_pb2 import WorkerRecord
from rewarm_server.workers import runtime_changes

Heartbeat = pb.HeartbeatRequest | pb.StreamHeartbeatsRequest

# Only this many superseded instances are remembered. An older one can take the id again.
MAX_SUPERSEDED = 256
# These exceed the age of any list of live workers, any restart, and any heartbeat interval.
REPEAT_TTL, DEPARTURE_TTL, HEARTBEAT_TTL = 86_400, 3600, 7 * 86_400


def register(
    fleet: Fleet, request: pb.RegisterWorkerRequest, caller: Caller, lease: float, now: float
) -> tuple[Edit, Worker]:
    old = fleet.workers.get(request.worker_id)
    pool = request.pool or DEFAULT_POOL
    caller.check_worker(request.worker_id, pool)
    if old:
        caller.check_worker(old.id, old.pool)
    access = request.host_access.SerializeToString()
    worker = Worker(
        id=request.worker_id,
        superseded=_superseded_instances(old, request.instance_id),
        sandbox_class=_resolve_class(old, fleet.pools.get(pool), request),
        runtimes=_runtimes(request),
        capacity=Resources.from_proto(request.capacity),
        max_sandboxes=request.capacity.max_sandboxes,
        pool=pool,
        labels=tuple(sorted(request.labels.items())),
        address=request.address,
        machine_id=request.machine_id,
        instance_id=request.instance_id,
        unhealthy_reason=request.unhealthy_reason,
        cold_only_reason=request.cold_only_reason,
        access_digest=hashlib.sha256(access).digest()[:8] if access else b"",
        snapshot_store=request.host_access.snapshot_store,
        snapshot_store_id=request.host_access.snapshot_store_id,
        local_store_id=request.host_access.local_store_id,
        allowed_paths=tuple(sorted(set(request.host_access.allowed_paths))),
        capabilities=tuple(sorted(set(request.capabilities))),
        snapshot_formats=tuple(sorted(set(request.snapshot_formats))),
        register_time=now,
    )
    key = keys.WORKERS + worker.id
    edit = Edit(key, keys.POOLS + pool, keys.REPORTS + worker.id).lease(key, lease)
    if worker == old:
        edit.lease(keys.REPEATS + worker.id, REPEAT_TTL)
    else:
        edit.put(key, worker.to_record())
        if access:
            edit.put(keys.ACCESS + worker.id, access)
        else:
            edit.delete(keys.ACCESS + worker.id)
    if old is None or (old.pool, old.runtimes) != (worker.pool, worker.runtimes):
        edit.touch(keys.mark("pool", pool))
        _record_runtime_change(edit, fleet, old, worker, now)
    return edit, worker


def heartbeat(
    fleet: Fleet, request: Heartbeat, caller: Caller, lease: float
) -> tuple[Edit, Worker]:
    worker = fleet.workers.get(request.worker_id)
    caller.check_worker(request.worker_id, worker.pool if worker else None)
    is_other = worker and request.instance_id and request.instance_id != worker.instance_id
    if worker is None or (is_other and worker.lost_time):
        message = f'worker "{request.worker_id}" is not registered; register again'
        raise NotFound("WORKER_NOT_FOUND", message)
    if is_other:
        raise _superseded_error(worker)
    if fleet.report(worker.id).sequence < request.base_report_sequence:
        message = f'the store has lost reports of worker "{worker.id}"; register again'
        raise NotFound("WORKER_NOT_FOUND", message)
    key = keys.WORKERS + worker.id
    edit = renew(Edit(keys.REPORTS + worker.id), worker, lease)
    if worker.lost_time or worker.unhealthy_reason != request.unhealthy_reason:
        reason = request.unhealthy_reason
        worker = replace(worker, lost_time=0, purge_paused=False, unhealthy_reason=reason)
        edit.put(key, worker.to_record())
    return edit, worker


def renew(edit: Edit, worker: Worker, lease: float) -> Edit:
    """Renew a worker's lease, and record the time of the heartbeat."""
    key = keys.WORKERS + worker.id
    edit.lease(keys.HEARTBEATS + worker.id, HEARTBEAT_TTL)
    return edit.read(key).lease(key, lease)


def deregister(fleet: Fleet, request: pb.DeleteWorkerRequest, caller: Caller) -> tuple[Edit, bool]:
    worker = fleet.workers.get(request.worker_id)
    caller.check_worker(request.worker_id, worker.pool if worker else None)
    if worker is None or request.instance_id not in ("", worker.instance_id):
        return Edit(keys.WORKERS + request.worker_id), False
    key, record = keys.departed(worker.id), worker.to_record()
    runtimes = WorkerRecord(
        default_runtime=record.default_runtime, restorable_runtimes=record.restorable_runtimes
    )
    return remove(fleet, worker).put(key, runtimes).lease(key, DEPARTURE_TTL), True


def remove(fleet: Fleet, worker: Worker) -> Edit:
    """Delete all of a worker's records except its drain, which only an admin removes."""
    edit = Edit().lease(keys.REPEATS + worker.id, None).lease(keys.HEARTBEATS + worker.id, None)
    for table in (keys.WORKERS, keys.ACCESS, keys.REPORTS, keys.TURNS, keys.FAILURES):
        edit.delete(table + worker.id)
    for sandbox_id in fleet.capacity.sandbox_ids(worker.id):
        reservations.free_sandbox(edit, fleet, worker.id, sandbox_id)
    return edit


def _runtimes(request: pb.RegisterWorkerRequest) -> tuple[NamedRuntime, ...]:
    """Return the default runtime, then the others sorted and without duplicates."""
    others = map(NamedRuntime.from_proto, request.restorable_runtimes)
    distinct: dict[str, NamedRuntime] = {}
    for named in sorted(others, key=lambda named: (named.runtime.id, named.name)):
        distinct.setdefault(named.runtime.id, named)
    return NamedRuntime.from_proto(request.default_runtime), *distinct.values()


def _resolve_class(
    old: Worker | None, pool: pb.Pool | None, request: pb.RegisterWorkerRequest
) -> str:
    classes = {
        "sandbox_class": request.sandbox_class,
        "default_runtime": request.default_runtime.sandbox_class,
    }
    for index, runtime in enumerate(request.restorable_runtimes):
        classes[f"restorable_runtimes[{index}]"] = runtime.sandbox_class

    def require(required: str, reason: str, owner: str, remedy: str) -> None:
        for field, actual in classes.items():
            if required and actual and actual != required:
                message = f"{owner} is of class {required}, but {field} is {actual}; {remedy}"
                raise FailedPrecondition(reason, message)

    stored = old.sandbox_class if old else ""
    bound = stored or request.sandbox_class
    remedy = "delete the worker to change its class" if stored else "leave sandbox_class out to mix"
    require(bound, "SANDBOX_CLASS_MISMATCH", f'worker "{request.worker_id}"', remedy)
    if pool:
        owner = f'pool "{pool.name}"'
        require(pool.sandbox_class, "POOL_CLASS_MISMATCH", owner, "use another pool")
    return bound


def _superseded_instances(old: Worker | None, instance_id: str) -> tuple[str, ...]:
    """Return the worker's earlier instances. Raise if one returns while the owner is alive."""
    if old is None:
        return ()
    if instance_id == old.instance_id:
        return old.superseded
    if instance_id in old.superseded and not old.lost_time:
        raise _superseded_error(old)
    earlier = [key for key in (*old.superseded, old.instance_id) if key not in ("", instance_id)]
    return tuple(earlier[-MAX_SUPERSEDED:])


def _superseded_error(owner: Worker) -> FailedPrecondition:
    where = f" on machine {owner.machine_id}" if owner.machine_id else ""
    return FailedPrecondition(
        "INSTANCE_SUPERSEDED",
        f'worker "{owner.id}" now belongs to instance {quote(owner.instance_id)}{where}, which is '
        "alive; if two machines share this id, give each its own",
    )


def _record_runtime_change(
    edit: Edit, fleet: Fleet, old: Worker | None, new: Worker, now: float
) -> None:
    """Record an event if the runtimes changed, even across a deregistration, as in an upgrade."""
    key = keys.departed(new.id)
    edit.delete(key)
    before = old.runtimes if old else fleet.departed.get(key)
    if before and (event := runtime_changes.describe(fleet, before, new)):
        history.record(edit, now, event)
