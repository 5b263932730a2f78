"""Decides when a sandbox counts as suspended, and when its snapshot must be deleted.

The snapshot store is the source of truth. A record says SUSPENDED only if the server asked for that
suspend, or if a worker has just read it in that store. So an old report cannot revive a sandbox.
"""

from collections.abc import Iterator
from copy import copy
from itertools import takewhile

from rewarm import v1 as pb
from rewarm._host.locations import Location
from rewarm._values.sandboxes import copy_settings, has_ended, is_suspended
from rewarm._values.times import seconds, timestamp
from rewarm_server.fleet import keys
from rewarm_server.fleet.model import SnapshotFiles
from rewarm_server.fleet.runtimes import NamedRuntime
from rewarm_server.fleet.state import Fleet
from rewarm_server.sandboxes import events, records
from rewarm_server.snapshots.entries import RestoreRequirements
from rewarm_server.store.edit import Edit
from rewarm_server.v1 import records_pb2 as stored
from rewarm_server.v1.records_pb2 import SandboxRecord

MAX_SUSPENDED = 1_000_000
RECOVERED = "earlier, as the snapshot store shows"
_SNAPSHOT_FORMAT = 2
# A snapshot's id starts with at most this much of its sandbox's id.
_PREFIX_LENGTH, _INFIX = 200, ".handover."


def new_snapshot_id(sandbox_id: str, token: str) -> str:
    return sandbox_id[:_PREFIX_LENGTH] + _INFIX + token


def location_of(fleet: Fleet, launch: pb.Sandbox) -> Location | None:
    """Return where the launch is frozen. A worker may name only a snapshot of this sandbox."""
    handover = launch.handover
    if handover.snapshot_id.startswith(new_snapshot_id(launch.sandbox_id, "")):
        namespace = fleet.launch_ids.namespace
        return Location.parse_for(handover.location, namespace, handover.snapshot_id)
    return None


def requirements_of(fleet: Fleet, launch: pb.Sandbox, stamp: NamedRuntime) -> RestoreRequirements:
    """Return what a worker needs to resume a suspended sandbox, without reading the catalogue."""
    location, roots = location_of(fleet, launch), tuple(launch.constraints.mount_roots)
    store_url = location.store_url if location else ""
    files = SnapshotFiles(
        store_url,
        launch.handover.store_id,
        _SNAPSHOT_FORMAT,
        roots,
        launch.resources.gpu_virtualized,
    )
    return RestoreRequirements(
        stamp, () if store_url else (launch.worker_id,), not store_url, files
    )


def find_owner(fleet: Fleet, snapshot_id: str) -> SandboxRecord | None:
    """Return the record of the sandbox that is suspended or moving in this snapshot, if any."""
    for record in filter(None, map(fleet.sandboxes.get, _owner_ids(fleet, snapshot_id))):
        in_use = record.sandbox.handover.snapshot_id, record.intent.snapshot_id
        if snapshot_id in in_use and (record.needs_check or not has_ended(record.sandbox)):
            return record
    return None


def on_handed_over(edit: Edit, fleet: Fleet, record: SandboxRecord, now: float) -> None:
    """Update a record whose launch has just been reported to have ended in a handover."""
    launch, intent = record.sandbox, record.intent
    if records.is_stopped(record, launch):
        stop(edit, record, now)
    elif intent.snapshot_id == launch.handover.snapshot_id:
        mark_suspended(edit, fleet, record, events.CAUSES[intent.cause], now)
    else:
        record.needs_check = launch.handover.is_suspend


def mark_suspended(edit: Edit, fleet: Fleet, record: SandboxRecord, why: str, now: float) -> None:
    """Make the record say SUSPENDED. A move that is under way goes on from the snapshot."""
    launch = record.sandbox
    launch.state, launch.state_reason = pb.SANDBOX_STATE_SUSPENDED, f"it was suspended {why}"
    for field in ("end_time", "endpoints", "exit_code", "leave_reason", "warnings"):
        launch.ClearField(field)
    record.needs_check = record.suspends_again = False
    if record.failure.kind != stored.INTENT_KIND_REBOOT:
        record.ClearField("failure")
    # After a move, nobody has stored the record beside the snapshot.
    record.needs_sync |= not launch.handover.is_suspend
    if record.intent.kind == stored.INTENT_KIND_SUSPEND:
        record.ClearField("intent")
    events.record_suspended(edit, fleet, launch, now)


def stop(edit: Edit, record: SandboxRecord, now: float) -> None:
    """End a sandbox that exists only in its snapshot, and have the snapshot deleted."""
    launch = record.sandbox
    launch.state, launch.state_reason = pb.SANDBOX_STATE_STOPPED, ""
    launch.end_time.CopyFrom(timestamp(now))
    record.needs_check = record.needs_sync = False
    put_discard(edit, launch)


def put_discard(edit: Edit, launch: pb.Sandbox) -> Edit:
    key = keys.DISCARDS + launch.handover.snapshot_id
    ids = pb.Sandbox(
        sandbox_id=launch.sandbox_id, worker_id=launch.worker_id, handover=launch.handover
    )
    return edit.put(key, ids).lease(key, records.STOP_TTL)


def update_discard(fleet: Fleet, location: Location, store_id: str) -> Edit:
    """Give a pending discard the id that its snapshot store has now, so that it finds a worker."""
    edit, launch = (
        Edit(keys.DISCARDS + location.snapshot_id),
        fleet.discards.get(location.snapshot_id),
    )
    if launch and launch.handover.location == str(location):
        launch = copy(launch)
        launch.handover.store_id = store_id
        put_discard(edit, launch)
    return edit


def forget(fleet: Fleet, location: Location) -> Edit:
    """Drop a suspension that a rollback has brought back, although its snapshot is deleted.

    The sandbox has since been stopped, or has a later launch that its worker will report.
    """
    record = find_owner(fleet, location.snapshot_id)
    if record is None or record.sandbox.handover.location not in ("", str(location)):
        return Edit()
    if record.intent.kind == stored.INTENT_KIND_SUSPEND and not is_suspended(record.sandbox):
        # Without the intent, a report of that suspend is checked before it counts.
        record.ClearField("intent")
    elif record.intent.HasField("target") or not (
        is_suspended(record.sandbox) or record.needs_check
    ):
        return Edit()
    else:
        mark_spent(record)
    return records.put(Edit(), record)


def mark_spent(record: SandboxRecord) -> None:
    """Record that a later launch, which is not known yet, has resumed from this snapshot."""
    record.sandbox.state = pb.SANDBOX_STATE_CHECKPOINTED
    record.sandbox.end_time.CopyFrom(record.sandbox.handover.create_time)
    record.needs_check = record.needs_sync = False
    record.ClearField("intent")


def merge_saved(
    edit: Edit, fleet: Fleet, record: SandboxRecord, saved: pb.Sandbox, now: float
) -> None:
    """Update the record of a launch that the snapshot store shows as suspended."""
    launch, before = record.sandbox, record.SerializeToString(deterministic=True)
    if seconds(saved.update_time) > seconds(launch.update_time):
        copy_settings(saved, launch)
    record.needs_sync = seconds(saved.update_time) < seconds(launch.update_time)
    # The source of a move may have been thawed since, and would report that.
    may_run = not saved.handover.is_suspend and records.is_live(fleet, launch)
    if not (is_suspended(launch) or may_run):
        launch.handover.CopyFrom(saved.handover)
        mark_suspended(edit, fleet, record, RECOVERED, now)
    elif launch.handover.location == saved.handover.location:
        launch.handover.store_id = saved.handover.store_id
    if record.SerializeToString(deterministic=True) != before:
        records.put(edit, record)


def _owner_ids(fleet: Fleet, snapshot_id: str) -> Iterator[str]:
    prefix = snapshot_id.rpartition(_INFIX)[0]
    yield prefix
    if len(prefix) == _PREFIX_LENGTH:
        yield from takewhile(lambda key: key.startswith(prefix), fleet.sandboxes.ids_after(prefix))
