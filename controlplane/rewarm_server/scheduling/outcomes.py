"""Decides what changes when a restore's outcome is reported."""

from typing import NamedTuple

from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition, NotFound
from rewarm_server.access.caller import Caller
from rewarm_server.fleet import history, keys
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.edit import Edit
from rewarm_server.v1.records_pb2 import FailureRecord

FAILURE_TTL = 300.0


class RestoreChanges(NamedTuple):
    """What the metrics should count. A repeated report counts nothing."""

    pool: str
    has_failed: bool = False
    has_started_cold: bool = False


def record(
    fleet: Fleet,
    request: pb.ReportRestoreRequest,
    caller: Caller,
    now: float,
    snapshot_id: str,
    demote: bool,
) -> tuple[Edit, RestoreChanges]:
    """Record a restore's outcome. `snapshot_id` is for the event, if the reservation is gone."""
    reservation = fleet.reservations.get(request.sandbox_id)
    if reservation is None and not request.worker_id:
        message = f'sandbox "{request.sandbox_id}" has no reservation; give worker_id'
        raise NotFound("RESERVATION_NOT_FOUND", message)
    worker = fleet.worker(request.worker_id or (reservation.worker_id if reservation else ""))
    caller.check_worker(worker.id, worker.pool)
    key, failures_key = keys.RESERVATIONS + request.sandbox_id, keys.FAILURES + worker.id
    edit = Edit(key, keys.WORKERS + worker.id, failures_key)
    reservation = fleet.reservation_on(worker.id, request.sandbox_id)
    if reservation and reservation.outcome == request.outcome:
        return edit, RestoreChanges(worker.pool)
    if reservation and reservation.cold_reason:
        message = f'sandbox "{request.sandbox_id}" started cold, so it has no restore to report'
        raise FailedPrecondition("NOT_A_WARM_START", message)

    failures = fleet.failures.get(worker.id, FailureRecord())
    is_counted = (
        reservation.outcome == pb.RESTORE_OUTCOME_FAILED
        if reservation
        else failures.sandbox_id == request.sandbox_id
    )
    changes = RestoreChanges(worker.pool)
    if request.outcome == pb.RESTORE_OUTCOME_SUCCEEDED:
        edit.delete(failures_key)
    elif not is_counted:
        changes = changes._replace(has_failed=True)
        if demote:
            updated = FailureRecord(count=failures.count + 1, sandbox_id=request.sandbox_id)
            edit.put(failures_key, updated).lease(failures_key, FAILURE_TTL)
        event = pb.Event(
            kind=pb.EVENT_KIND_RESTORE_FAILED,
            worker_id=worker.id,
            pool=worker.pool,
            sandbox_id=request.sandbox_id,
            snapshot_id=reservation.snapshot_id if reservation else snapshot_id,
            detail=request.detail,
        )
        history.record(edit, now, event)

    if request.outcome == pb.RESTORE_OUTCOME_STARTED_COLD:
        changes = changes._replace(has_started_cold=bool(reservation) or not is_counted)
        default = worker.runtimes[0]
        _use_default_runtime(edit, fleet, worker, request.sandbox_id)
        reservation = reservation and reservation._replace(
            cold_reason="the restore failed", sandbox_runtime=default, runtime_id=default.runtime.id
        )
    if reservation:
        edit.put(key, reservation._replace(outcome=request.outcome).to_record())
    return edit, changes


def _use_default_runtime(edit: Edit, fleet: Fleet, worker: Worker, sandbox_id: str) -> None:
    """Correct the worker's report: a sandbox that started cold runs under the default runtime."""
    edit.read(keys.REPORTS + worker.id)
    old, default = fleet.report(worker.id), worker.runtimes[0]
    if reported := old.sandboxes.get(sandbox_id):
        reported = reported._replace(runtime_id=default.runtime.id)
        new = old._replace(
            sandboxes={**old.sandboxes, sandbox_id: reported},
            runtimes={**old.runtimes, default.runtime.id: default},
        )
        if new != old:
            edit.put(keys.REPORTS + worker.id, new.to_record())
