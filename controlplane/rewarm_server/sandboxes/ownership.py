"""Decides which launch of a sandbox is the current one, and which launches must end.

The server owns the sandbox, and a worker owns only the launch that it runs:

- Of two launches with one id, the one requested last gets the record, unless it never ran.
- Every other launch that may still run has a StopRecord, until its worker confirms its end.
- An emptied store is rebuilt from reports, by the same rules.
"""

import enum
from collections.abc import Iterator
from copy import copy

from rewarm import v1 as pb
from rewarm._values.sandboxes import DEFAULT_GRACE_SECONDS, has_ended
from rewarm._values.text import shorten
from rewarm._values.times import seconds
from rewarm_server.fleet import history, keys
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.sandboxes import duplicates, records
from rewarm_server.store.edit import Edit
from rewarm_server.v1.records_pb2 import SandboxRecord, StopRecord

# A stop is kept this long. A worker that is away for longer is assumed to be gone for good.
STOP_TTL = 90 * 86_400


class Step(enum.Enum):
    """The next action for a StopRecord whose worker is alive."""

    END = enum.auto()
    WAIT = enum.auto()
    """The later launch is still starting. If that fails, this one is the only copy."""
    REINSTATE = enum.auto()


def request_stop(
    fleet: Fleet, sandbox_id: str, grace: float, now: float
) -> tuple[Edit, StopRecord | None]:
    """Stop every launch requested under this id so far, including any that are unknown here.

    Return the edit and the stop of the current launch, or None if that launch has ended.
    """
    # After a loss of the store, a launch may run that no worker has reported yet.
    record = fleet.sandboxes.get(sandbox_id) or records.placeholder(sandbox_id, now)
    record.stop_time = records.next_time(record, now)
    edit = put_stopped(Edit().essential(), record)
    for earlier in fleet.stops.of_sandbox(sandbox_id):
        earlier.is_final = True
        put_stop(edit, earlier)
    if has_ended(record.sandbox):
        return edit, None
    stop = StopRecord(sandbox=record.sandbox, grace_seconds=grace, is_final=True)
    return put_stop(edit, stop), stop


def replace(edit: Edit, fleet: Fleet, old: SandboxRecord | None, new: SandboxRecord) -> Edit:
    """Make another launch the current one, and stop the previous one if it may still run."""
    if old:
        new.stop_time = old.stop_time
        new.previous_launches.extend(
            entry for entry in old.previous_launches if entry.launch_id != new.sandbox.launch_id
        )
        records.add_previous(new, old.sandbox)
        # A later launch is replaced only if it has not arrived. Should it arrive, it wins.
        if not (has_ended(old.sandbox) or _is_later(old.sandbox, new.sandbox)):
            _supersede(edit, fleet, old.sandbox, old)
    return records.put(edit, new)


def apply_report(edit: Edit, fleet: Fleet, worker: Worker, detail: pb.Sandbox, now: float) -> None:
    """Update the record and the stops from a worker's report of one launch."""
    launch = copy(detail)
    launch.worker_id = worker.id
    launch.ClearField("progress")
    key = keys.SANDBOXES + launch.sandbox_id
    # One report can include several launches with the same id.
    written = edit.read(key, _stop_key(launch)).writes.get(key)
    stored = fleet.sandboxes.get(launch.sandbox_id)
    record = SandboxRecord.FromString(written) if written else stored
    if stop := fleet.stops.of_launch(launch):
        launch.metadata.update(stop.sandbox.metadata)
    if record and _is_same(record.sandbox, launch):
        records.keep_assigned_fields(launch, record.sandbox)
        if launch != record.sandbox:
            record.sandbox.CopyFrom(launch)
            records.put(edit, record)
    elif record is None or _outranks(fleet, launch, worker.pool, record):
        record = _reinstate(edit, fleet, launch, record)
    elif not has_ended(launch):
        _supersede(edit, fleet, launch, record)
        return
    elif fleet.launch_ids.is_signed(launch) and records.add_previous(record, launch):
        records.put(edit, record)
    if has_ended(launch):
        confirm_end(edit, fleet, launch, now)
    elif records.is_stopped(record, launch) and not stop:
        grace = DEFAULT_GRACE_SECONDS
        put_stop(edit, StopRecord(sandbox=launch, grace_seconds=grace, is_final=True))


def confirm_end(edit: Edit, fleet: Fleet, launch: pb.Sandbox, now: float) -> Edit:
    """Delete the launch's stop. If it was superseded, record an event that names its snapshot."""
    stop = fleet.stops.of_launch(launch)
    is_saved = launch.state == pb.SANDBOX_STATE_CHECKPOINTED
    if stop and stop.is_superseded and (is_saved or launch.state == pb.SANDBOX_STATE_STOPPED):
        work = f'its work is in snapshot "{launch.last_snapshot_id}"'
        if not is_saved:
            work = f"its work could not be saved: {stop.checkpoint_error or 'it was stopped first'}"
        event = pb.Event(
            kind=pb.EVENT_KIND_SANDBOX_SUPERSEDED,
            worker_id=launch.worker_id,
            pool=_pool_of(fleet, launch),
            sandbox_id=launch.sandbox_id,
            snapshot_id=launch.last_snapshot_id if is_saved else "",
            detail=f"it was ended, since a later launch has its id; {work}",
        )
        history.record(edit, now, event)
    return edit.delete(_stop_key(launch))


def record_failed_checkpoint(
    fleet: Fleet, launch: pb.Sandbox, error: str, now: float
) -> tuple[Edit, float]:
    """Record the error in the launch's stop, and return the seconds since its first failure."""
    if (stop := fleet.stops.of_launch(launch)) is None:
        return Edit(), 0
    stop.first_failure_time = stop.first_failure_time or now
    stop.failure_count += 1
    stop.checkpoint_error = shorten(error, 800)
    return put_stop(Edit(), stop), now - stop.first_failure_time


def next_step(fleet: Fleet, stop: StopRecord) -> Step:
    launch, record = stop.sandbox, fleet.sandboxes.get(stop.sandbox.sandbox_id)
    if stop.is_final or not records.is_live(fleet, launch):
        return Step.END
    if record is None:
        return Step.REINSTATE
    if _is_same(record.sandbox, launch):
        return Step.END
    if _outranks(fleet, launch, _pool_of(fleet, launch), record):
        return Step.REINSTATE
    return Step.WAIT if record.sandbox.state == pb.SANDBOX_STATE_STARTING else Step.END


def reinstate(fleet: Fleet, launch: pb.Sandbox) -> Edit:
    edit = Edit(keys.REPORTS + launch.worker_id)
    _reinstate(edit, fleet, launch, fleet.sandboxes.get(launch.sandbox_id))
    return edit


def supersede_for_external_workers(fleet: Fleet) -> Iterator[Edit]:
    """Supersede each launch that loses its id to a sandbox on an external worker."""
    for sandbox_id in fleet.duplicated:
        record, winner = (
            fleet.sandboxes.get(sandbox_id),
            duplicates.choose_winner(fleet, sandbox_id),
        )
        if not (record and winner) or winner.access_digest or fleet.stops.of_launch(record.sandbox):
            continue
        if records.is_live(fleet, record.sandbox):
            edit = Edit(keys.SANDBOXES + sandbox_id, keys.REPORTS + winner.id)
            _supersede(edit, fleet, record.sandbox, record)
            if edit.writes:
                yield edit


def put_stopped(edit: Edit, record: SandboxRecord) -> Edit:
    """Store the record of a stopped id. If it has no launch, keep it as long as a stop."""
    records.put(edit, record)
    if not record.sandbox.worker_id:
        edit.lease(keys.SANDBOXES + record.sandbox.sandbox_id, STOP_TTL)
    return edit


def put_stop(edit: Edit, stop: StopRecord) -> Edit:
    key = _stop_key(stop.sandbox)
    return edit.put(key, stop).lease(key, STOP_TTL)


def _outranks(fleet: Fleet, launch: pb.Sandbox, pool: str, record: SandboxRecord) -> bool:
    """Return whether this launch, which runs in `pool`, should replace the current one."""
    current, stop = record.sandbox, fleet.stops.of_launch(launch)
    if _is_later(launch, current):
        if has_ended(launch):
            return has_ended(current) or _ends_earlier_launches(fleet, launch)
        # An unsigned create_time is trusted only within its pool, which is the trust boundary.
        is_trusted = fleet.launch_ids.is_signed(launch) or _pool_of(fleet, current) == pool
        return is_trusted or not records.is_live(fleet, current)
    if has_ended(launch) or records.is_stopped(record, launch) or (stop and stop.is_final):
        return False
    if current.state == pb.SANDBOX_STATE_STARTING:
        return not records.is_live(fleet, current)
    return has_ended(current) and not _ends_earlier_launches(fleet, current)


def _ends_earlier_launches(fleet: Fleet, ended: pb.Sandbox) -> bool:
    """Return whether this ended launch supersedes earlier ones.

    A failed launch never ran, and an unsigned one may be a duplicate that release 0.1 stopped.
    """
    return ended.state != pb.SANDBOX_STATE_FAILED and fleet.launch_ids.is_signed(ended)


def _reinstate(
    edit: Edit, fleet: Fleet, launch: pb.Sandbox, old: SandboxRecord | None
) -> SandboxRecord:
    """Make a reported launch the current one, and cancel its stop unless a user asked for it."""
    replace(edit, fleet, old, new := SandboxRecord(sandbox=launch))
    if (stop := fleet.stops.of_launch(launch)) and not stop.is_final:
        edit.delete(_stop_key(launch))
    return new


def _supersede(edit: Edit, fleet: Fleet, launch: pb.Sandbox, record: SandboxRecord) -> None:
    worker = fleet.workers.get(launch.worker_id)
    # An external worker takes no calls. It learns of duplicates from heartbeat responses.
    if worker is None or worker.access_digest:
        stop = fleet.stops.of_launch(launch) or StopRecord(is_superseded=True)
        stop.sandbox.CopyFrom(launch)
        stop.is_final |= records.is_stopped(record, launch)
        put_stop(edit, stop)


def _is_later(one: pb.Sandbox, other: pb.Sandbox) -> bool:
    return seconds(one.create_time) > seconds(other.create_time)


def _is_same(one: pb.Sandbox, other: pb.Sandbox) -> bool:
    return (one.worker_id, one.launch_id) == (other.worker_id, other.launch_id)


def _pool_of(fleet: Fleet, launch: pb.Sandbox) -> str:
    worker = fleet.workers.get(launch.worker_id)
    return worker.pool if worker else ""


def _stop_key(launch: pb.Sandbox) -> str:
    return keys.stop(launch.worker_id, launch.launch_id)
