"""Reads, writes and expires sandbox records."""

from copy import copy

from rewarm import v1 as pb
from rewarm._values.sandboxes import RETENTION_SECONDS, check_uid, has_ended
from rewarm._values.text import count
from rewarm._values.times import seconds, timestamp
from rewarm.errors import NotFound
from rewarm_server.fleet import keys
from rewarm_server.fleet.model import Reservation
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.edit import Edit
from rewarm_server.v1.records_pb2 import PreviousLaunch, SandboxRecord

MAX_PREVIOUS_LAUNCHES = 8


def get(fleet: Fleet, sandbox_id: str) -> pb.Sandbox | None:
    return to_api(fleet, fleet.sandboxes.get(sandbox_id))


def find(fleet: Fleet, sandbox_id: str, uid: str = "") -> pb.Sandbox:
    """Return the sandbox. Raise if it is unknown, or if `uid` is set and is not its own."""
    if sandbox := get(fleet, sandbox_id):
        check_uid(sandbox, uid)
        return sandbox
    raise NotFound("SANDBOX_NOT_FOUND", f'sandbox "{sandbox_id}" is unknown')


def find_previous(fleet: Fleet, sandbox_id: str, number: int) -> pb.Sandbox:
    """Return the ids of an earlier launch, to read its logs. Number 1 is the latest."""
    earlier = (fleet.sandboxes.get(sandbox_id) or SandboxRecord()).previous_launches
    if number > len(earlier):
        problem = f"the id has {count(len(earlier), 'earlier run')} on record"
    elif fleet.workers.get((launch := earlier[number - 1]).worker_id):
        return pb.Sandbox(
            sandbox_id=sandbox_id, worker_id=launch.worker_id, launch_id=launch.launch_id
        )
    else:
        problem = f'they were on worker "{launch.worker_id}", which is gone'
    message = f'sandbox "{sandbox_id}" has no logs for previous={number}: {problem}'
    raise NotFound("LOGS_NOT_FOUND", message)


def add_previous(record: SandboxRecord, launch: pb.Sandbox) -> bool:
    """List a launch among the record's earlier ones if it ran, and return whether that is new."""
    earlier = record.previous_launches
    if not has_run(launch) or any(entry.launch_id == launch.launch_id for entry in earlier):
        return False
    added = PreviousLaunch(
        worker_id=launch.worker_id,
        launch_id=launch.launch_id,
        create_time=seconds(launch.create_time),
    )
    earlier.append(added)
    earlier.sort(key=lambda entry: -entry.create_time)
    del earlier[MAX_PREVIOUS_LAUNCHES:]
    return added in earlier


def has_run(launch: pb.Sandbox) -> bool:
    not_started = pb.SANDBOX_STATE_STARTING, pb.SANDBOX_STATE_FAILED
    return bool(launch.worker_id) and launch.state not in not_started


def keep_assigned_fields(reported: pb.Sandbox, recorded: pb.Sandbox) -> None:
    """Copy the fields that the server assigns, which a worker of release 0.1 does not report."""
    reported.uid, reported.generation = recorded.uid, recorded.generation
    if recorded.metadata:
        reported.metadata.clear()
        reported.metadata.update(recorded.metadata)


def to_api(fleet: Fleet, record: SandboxRecord | None) -> pb.Sandbox | None:
    """Return the sandbox as the API shows it, or None if the record has no launch."""
    if record is None or not record.sandbox.worker_id:
        return None
    sandbox = copy(record.sandbox)
    # Release 0.1 stored neither field, and each of its sandboxes had one launch.
    sandbox.uid, sandbox.generation = sandbox.uid or sandbox.launch_id, sandbox.generation or 1
    if has_ended(sandbox):
        return sandbox
    if not is_live(fleet, sandbox):
        sandbox.state = pb.SANDBOX_STATE_LOST
        sandbox.state_reason = f'worker "{sandbox.worker_id}" is gone, or does not report it'
        if is_stopped(record, sandbox):
            sandbox.state_reason += "; if it still runs, it is stopped when that worker returns"
        return sandbox
    if is_stopped(record, sandbox):
        sandbox.state = pb.SANDBOX_STATE_STOPPING
    if (worker := fleet.workers.get(sandbox.worker_id)) and worker.lost_time:
        sandbox.warnings.append("its worker is LOST, so this status may be out of date")
    return sandbox


def is_live(fleet: Fleet, launch: pb.Sandbox) -> bool:
    """Return whether the launch uses capacity: its worker reports it, or it has a reservation."""
    return not has_ended(launch) and bool(
        launch.sandbox_id in fleet.report(launch.worker_id).sandboxes
        or reservation_of(fleet, launch)
    )


def reservation_of(fleet: Fleet, launch: pb.Sandbox) -> Reservation | None:
    """Return the launch's own reservation. A later one with the same id is another launch's."""
    found = fleet.reservation_on(launch.worker_id, launch.sandbox_id)
    return found if found and found.create_time <= seconds(launch.create_time) else None


def is_stopped(record: SandboxRecord, launch: pb.Sandbox) -> bool:
    """Return whether the id was stopped after this launch was requested."""
    return seconds(launch.create_time) < record.stop_time


def next_time(record: SandboxRecord | None, now: float) -> float:
    """Return a time after every time in the record, since replicas' clocks differ slightly."""
    last = max(seconds(record.sandbox.create_time), record.stop_time) if record else 0
    return max(now, last + 0.001)


def placeholder(sandbox_id: str, now: float) -> SandboxRecord:
    """Return a placeholder record, to store the stop of an id that has no known launch."""
    ended = pb.Sandbox(
        sandbox_id=sandbox_id, state=pb.SANDBOX_STATE_STOPPED, end_time=timestamp(now)
    )
    return SandboxRecord(sandbox=ended)


def put(edit: Edit, record: SandboxRecord) -> Edit:
    key = keys.SANDBOXES + record.sandbox.sandbox_id
    return edit.put(key, record).lease(key, RETENTION_SECONDS)


def expire(fleet: Fleet, record: SandboxRecord) -> Edit:
    key = keys.SANDBOXES + record.sandbox.sandbox_id
    return (
        Edit().lease(key, RETENTION_SECONDS)
        if is_live(fleet, record.sandbox)
        else Edit().delete(key)
    )
