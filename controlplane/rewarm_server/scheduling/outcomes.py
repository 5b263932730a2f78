"""What the report of a restore changes."""

from typing import NamedTuple

from rewarm import v1 as pb
from rewarm.errors import FailedPrecondition, NotFound
from rewarm_server.access.caller import Caller
from rewarm_server.fleet import history, keys
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.runtimes import NamedRuntime
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.edit import Edit
from rewarm_server.v1.records_pb2 import FailureRecord

FAILURES_REMEMBERED_FOR = 300.0


class RestoreChanges(NamedTuple):
    """What a report tells for the first time."""

    pool: str
    has_failed: bool = False
    has_started_cold: bool = False


def report(
    fleet: Fleet,
    request: pb.ReportRestoreRequest,
    caller: Caller,
    now: float,
    snapshot_id: str = "",
    *,
    blames_worker: bool = True,
) -> tuple[Edit, RestoreChanges]:
    """`snapshot_id` is for the event, should the reservation have ended."""
    held = fleet.reservations.get(request.sandbox_id)
    if held is None and not request.worker_id:
        message = f'sandbox "{request.sandbox_id}" has no reservation; give worker_id'
        raise NotFound("RESERVATION_NOT_FOUND", message)
    worker = fleet.worker(held.worker_id if held and not request.worker_id else request.worker_id)
    caller.check_worker(worker.id, worker.pool)
    key = keys.RESERVATIONS + request.sandbox_id
    edit = Edit(key, keys.WORKERS + worker.id, keys.FAILURES + worker.id)
    held = fleet.reservation_on(worker.id, request.sandbox_id)
    if held and held.outcome == request.outcome:
        return edit, RestoreChanges(worker.pool)
    if held and held.cold_reason:
        message = f'sandbox "{request.sandbox_id}" started cold, so it has no restore to report'
        raise FailedPrecondition("NOT_A_WARM_START", message)

    failures = fleet.failures.get(worker.id, FailureRecord())
    counted = (
        held.outcome == pb.RESTORE_OUTCOME_FAILED
        if held
        else failures.sandbox_id == request.sandbox_id
    )
    news = RestoreChanges(worker.pool)
    if request.outcome == pb.RESTORE_OUTCOME_SUCCEEDED:
        edit.delete(keys.FAILURES + worker.id)
    elif not counted:
        news = news._replace(has_failed=True)
        if blames_worker:
            more = FailureRecord(count=failures.count + 1, sandbox_id=request.sandbox_id)
            edit.put(keys.FAILURES + worker.id, more)
            edit.lease(keys.FAILURES + worker.id, FAILURES_REMEMBERED_FOR)
        history.record(
            edit, now, _failure(request, worker, held.snapshot_id if held else snapshot_id)
        )

    if request.outcome == pb.RESTORE_OUTCOME_STARTED_COLD:
        news = news._replace(has_started_cold=bool(held) or not counted)
        default = worker.runtimes[0]
        _restamp(edit, fleet, worker, request.sandbox_id, default)
        held = held and held._replace(
            cold_reason="the restore failed", runs_under=default, runtime_id=default.runtime.id
        )
    if held:
        edit.put(key, held._replace(outcome=request.outcome).to_record())
    return edit, news


def _restamp(
    edit: Edit, fleet: Fleet, worker: Worker, sandbox_id: str, named: NamedRuntime
) -> None:
    """Correct the worker's report: the sandbox runs under another runtime than was reserved."""
    edit.read(keys.REPORTS + worker.id)
    old = fleet.report(worker.id)
    if running := old.sandboxes.get(sandbox_id):
        new = old._replace(
            sandboxes={**old.sandboxes, sandbox_id: running._replace(runtime_id=named.runtime.id)},
            runtimes={**old.runtimes, named.runtime.id: named},
        )
        if new != old:
            edit.put(keys.REPORTS + worker.id, new.to_record())


def _failure(request: pb.ReportRestoreRequest, worker: Worker, snapshot_id: str) -> pb.Event:
    return pb.Event(
        kind=pb.EVENT_KIND_RESTORE_FAILED,
        worker_id=worker.id,
        pool=worker.pool,
        sandbox_id=request.sandbox_id,
        snapshot_id=snapshot_id,
        detail=request.detail,
    )
