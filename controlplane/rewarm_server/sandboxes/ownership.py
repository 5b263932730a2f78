"""Decides which launch of a sandbox is the current one, and which launches must end.

The server owns the sandbox, and a worker owns only the launch that it runs:

- Of two launches with one id, the one requested last gets the record, unless it never ran.
- Every other launch that may still run has a StopRecord, until its worker confirms its end.
- The launch of a resume or a move counts only once it has started.
- An emptied store is rebuilt from reports, by the same rules.
"""

import enum
from collections.abc import Iterator
from copy import copy

from rewarm import v1 as pb
from rewarm._values.sandboxes import DEFAULT_GRACE_SECONDS, copy_settings, has_ended, is_suspended
from rewarm._values.text import shorten
from rewarm._values.times import seconds
from rewarm_server.fleet import keys
from rewarm_server.fleet.model import Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.sandboxes import duplicates, events, records, suspensions
from rewarm_server.sandboxes.records import (
    STOP_TTL,
    is_later,
    is_same_launch,
    is_same_sandbox,
    pool_of,
)
from rewarm_server.store.edit import Edit
from rewarm_server.v1.records_pb2 import (
    INTENT_CAUSE_RETIREMENT,
    INTENT_KIND_REBOOT,
    INTENT_KIND_RESUME,
    SandboxRecord,
    StopRecord,
)


class Step(enum.Enum):
    """The next action for a StopRecord whose worker is alive."""

    END = enum.auto()
    WAIT = enum.auto()
    """The later launch is still starting. If that fails, this one is the only copy."""
    REINSTATE = enum.auto()


def request_stop(
    fleet: Fleet, sandbox_id: str, grace: float, now: float
) -> tuple[Edit, list[StopRecord]]:
    """Stop every launch requested under this id so far, including any that are unknown here.

    Return the edit, and the stops of the current launch and of the next, if they may run.
    """
    # After a loss of the store, a launch may run that no worker has reported yet.
    record = fleet.sandboxes.get(sandbox_id) or records.placeholder(sandbox_id, now)
    record.stop_time = records.next_time(record, now)
    edit = Edit().essential()
    for earlier in fleet.stops.of_sandbox(sandbox_id):
        earlier.is_final = True
        put_stop(edit, earlier)
    return edit, enforce_stop(edit, record, grace, now)


def enforce_stop(edit: Edit, record: SandboxRecord, grace: float, now: float) -> list[StopRecord]:
    """Store a record whose id has been stopped, and return the stops of its launches."""
    launch, target = record.sandbox, copy(record.intent.target)
    record.ClearField("intent")
    if is_suspended(launch) or record.needs_check:
        suspensions.stop(edit, record, now)
    elif launch.HasField("handover") and not has_ended(launch):
        suspensions.put_discard(edit, launch)
    put_stopped(edit, record)
    running = (each for each in (launch, target) if each.worker_id and not has_ended(each))
    stops = [StopRecord(sandbox=each, grace_seconds=grace, is_final=True) for each in running]
    for stop in stops:
        put_stop(edit, stop)
    return stops


def replace(
    edit: Edit, fleet: Fleet, old: SandboxRecord | None, new: SandboxRecord, now: float
) -> Edit:
    """Make another launch the current one, and stop the previous one if it may still run."""
    if old:
        new.stop_time = old.stop_time
        new.previous_launches.extend(
            entry for entry in old.previous_launches if entry.launch_id != new.sandbox.launch_id
        )
        records.add_previous(new, old.sandbox)
        if is_same_sandbox(old.sandbox, new.sandbox):
            _inherit(edit, fleet, old, new, now)
        elif is_suspended(old.sandbox):
            events.record_superseded(
                edit, fleet, old.sandbox, old.sandbox.handover.snapshot_id, "", now
            )
        # A later launch is replaced only if it has not arrived. Should it arrive, it wins.
        may_run = not (has_ended(old.sandbox) or is_suspended(old.sandbox))
        if may_run and not is_later(old.sandbox, new.sandbox):
            _supersede(edit, fleet, old.sandbox, new)
    return records.put(edit, new)


def apply_report(edit: Edit, fleet: Fleet, worker: Worker, detail: pb.Sandbox, now: float) -> None:
    """Update the record and the stops from a worker's report of one launch."""
    launch = copy(detail)
    launch.worker_id = worker.id
    launch.ClearField("progress")
    if is_suspended(launch):
        return  # Only the server decides that.
    key = keys.SANDBOXES + launch.sandbox_id
    # One report can include several launches with the same id.
    written = edit.read(key, _stop_key(launch)).writes.get(key)
    stored = fleet.sandboxes.get(launch.sandbox_id)
    record = SandboxRecord.FromString(written) if written else stored
    if stop := fleet.stops.of_launch(launch):
        launch.metadata.update(stop.sandbox.metadata)
    if record and is_same_launch(record.sandbox, launch):
        _update(edit, fleet, record, launch, now)
    elif records.is_unstarted_target(launch):
        record = record or SandboxRecord()
    elif record is None or _outranks(fleet, launch, worker.pool, record):
        record = _reinstate(edit, fleet, launch, record, now)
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


def recover_suspended(
    fleet: Fleet, saved: pb.Sandbox, reader: Worker, now: float, *, is_new: bool = False
) -> Edit:
    """Bring back a sandbox that the snapshot store shows as suspended, unless it has moved on.

    `saved` is trusted only as far as the worker that has read it. `is_new` says that the catalogue
    did not have its snapshot.
    """
    edit = Edit(keys.SANDBOXES + saved.sandbox_id, keys.DISCARDS + saved.handover.snapshot_id)
    record = fleet.sandboxes.get(saved.sandbox_id) or SandboxRecord()
    current = record.sandbox
    if saved.handover.snapshot_id in fleet.discards:
        return edit
    if (location := suspensions.location_of(fleet, saved)) and location.store_url:
        # A folder that is restored from a backup may have a new id.
        saved.handover.store_id = reader.snapshot_store_id
    is_own = not current.worker_id or is_same_sandbox(current, saved)
    is_stopped = records.is_stopped(record, saved)
    if (is_stopped and is_own) or _has_later_stop(fleet, saved):
        suspensions.put_discard(edit, saved)
    elif is_stopped or not (is_own or is_later(saved, current)):
        # Another sandbox has taken the id. The snapshot is kept, and one event names it.
        if is_new:
            events.record_superseded(edit, fleet, saved, saved.handover.snapshot_id, "", now)
    elif is_same_launch(current, saved):
        suspensions.merge_saved(edit, fleet, record, saved, now)
    elif is_later(saved, current) and _outranks(fleet, saved, reader.pool, record):
        new = SandboxRecord(sandbox=saved)
        suspensions.mark_suspended(edit, fleet, new, suspensions.RECOVERED, now)
        new.needs_sync = False
        replace(edit, fleet, record if current.worker_id else None, new, now)
    return edit


def confirm_end(edit: Edit, fleet: Fleet, launch: pb.Sandbox, now: float) -> Edit:
    """Delete the launch's stop. If it was superseded, record an event that names its snapshot."""
    stop = fleet.stops.of_launch(launch)
    is_saved = launch.state == pb.SANDBOX_STATE_CHECKPOINTED
    current = (fleet.sandboxes.get(launch.sandbox_id) or SandboxRecord()).sandbox
    continues = launch.HasField("handover") and is_same_sandbox(launch, current)
    was_ended = is_saved or launch.state == pb.SANDBOX_STATE_STOPPED
    if stop and stop.is_superseded and was_ended and not continues:
        snapshot_id = (launch.handover.snapshot_id or launch.last_snapshot_id) if is_saved else ""
        events.record_superseded(edit, fleet, launch, snapshot_id, stop.checkpoint_error, now)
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
    if is_same_launch(record.sandbox, launch):
        return Step.END
    if _outranks(fleet, launch, pool_of(fleet, launch), record):
        return Step.REINSTATE
    return Step.WAIT if record.sandbox.state == pb.SANDBOX_STATE_STARTING else Step.END


def reinstate(fleet: Fleet, launch: pb.Sandbox, now: float) -> Edit:
    edit = Edit(keys.REPORTS + launch.worker_id)
    _reinstate(edit, fleet, launch, fleet.sandboxes.get(launch.sandbox_id), now)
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
    if is_same_launch(record.intent.target, launch):
        return True
    if is_later(launch, current):
        if has_ended(launch):
            return has_ended(current) or _ends_earlier_launches(fleet, launch)
        # An unsigned create_time is trusted only within its pool, which is the trust boundary.
        is_trusted = fleet.launch_ids.is_signed(launch) or pool_of(fleet, current) == pool
        return is_trusted or not (records.is_live(fleet, current) or is_suspended(current))
    if has_ended(launch) or records.is_stopped(record, launch) or (stop and stop.is_final):
        return False
    if current.state == pb.SANDBOX_STATE_STARTING:
        return not records.is_live(fleet, current)
    return has_ended(current) and not _ends_earlier_launches(fleet, current)


def _has_later_stop(fleet: Fleet, saved: pb.Sandbox) -> bool:
    """Return whether a later launch of this sandbox must stop. A stop outlasts the record."""
    stopping = (stop.sandbox for stop in fleet.stops.of_sandbox(saved.sandbox_id) if stop.is_final)
    return any(is_same_sandbox(launch, saved) and is_later(launch, saved) for launch in stopping)


def _ends_earlier_launches(fleet: Fleet, ended: pb.Sandbox) -> bool:
    """Return whether this ended launch supersedes earlier ones.

    A failed launch never ran, and an unsigned one may be a duplicate that release 0.1 stopped.
    """
    return ended.state != pb.SANDBOX_STATE_FAILED and fleet.launch_ids.is_signed(ended)


def _reinstate(
    edit: Edit, fleet: Fleet, launch: pb.Sandbox, old: SandboxRecord | None, now: float
) -> SandboxRecord:
    """Make a reported launch the current one, and cancel its stop unless a user asked for it."""
    new = SandboxRecord(sandbox=launch, stop_time=old.stop_time if old else 0)
    if records.has_handed_over(launch):
        suspensions.on_handed_over(edit, fleet, new, now)
    replace(edit, fleet, old, new, now)
    if (stop := fleet.stops.of_launch(launch)) and not stop.is_final:
        edit.delete(_stop_key(launch))
    return new


def _supersede(edit: Edit, fleet: Fleet, launch: pb.Sandbox, record: SandboxRecord) -> None:
    worker = fleet.workers.get(launch.worker_id)
    # An external worker takes no calls. It learns of duplicates from heartbeat responses.
    if worker is None or worker.access_digest:
        stop = fleet.stops.of_launch(launch) or StopRecord(is_superseded=True)
        stop.sandbox.CopyFrom(launch)
        if launch.HasField("handover") and is_same_sandbox(launch, record.sandbox):
            # This is the frozen source of a move, whose work goes on in the current launch.
            stop.is_superseded, stop.is_final = False, True
        stop.is_final |= records.is_stopped(record, launch)
        put_stop(edit, stop)


def _update(
    edit: Edit, fleet: Fleet, record: SandboxRecord, launch: pb.Sandbox, now: float
) -> None:
    """Store a new status of the current launch."""
    current, before = record.sandbox, record.SerializeToString(deterministic=True)
    if records.has_handed_over(launch) and (is_suspended(current) or has_ended(current)):
        return  # The record already reflects this handover.
    record.needs_sync = seconds(launch.update_time) < seconds(current.update_time)
    records.keep_assigned_fields(launch, current)
    current.CopyFrom(launch)
    if records.has_handed_over(launch):
        suspensions.on_handed_over(edit, fleet, record, now)
    if record.SerializeToString(deterministic=True) != before:
        records.put(edit, record)


def _inherit(edit: Edit, fleet: Fleet, old: SandboxRecord, new: SandboxRecord, now: float) -> None:
    """Copy the sandbox's lasting fields to its next launch's record, and record the handover."""
    source, launch = old.sandbox, new.sandbox
    if not launch.resumed_snapshot_id:
        return
    new.request_digest, new.request_id = old.request_digest, old.request_id
    is_for_reboot = is_suspended(source) and old.intent.cause == INTENT_CAUSE_RETIREMENT
    new.suspends_again = old.suspends_again or (
        is_for_reboot and old.intent.kind == INTENT_KIND_RESUME
    )
    if old.failure.kind == INTENT_KIND_REBOOT and launch.start != pb.START_KIND_FILES:
        # The backoff must outlast the resume that precedes each attempt.
        new.failure.CopyFrom(old.failure)
    if seconds(source.update_time) > seconds(launch.update_time):
        copy_settings(source, launch)
        new.needs_sync = True
    if not is_same_launch(old.intent.target, launch):
        records.free_target(edit, fleet, old)
    if launch.resumed_snapshot_id == source.handover.snapshot_id and not has_ended(source):
        events.record_arrival(edit, fleet, old, launch, now)


def _stop_key(launch: pb.Sandbox) -> str:
    return keys.stop(launch.worker_id, launch.launch_id)
