"""Reads, writes and expires sandbox records."""

from copy import copy

from google.rpc.status_pb2 import Status

from rewarm import v1 as pb
from rewarm._values.sandboxes import (
    RETENTION_SECONDS,
    check_uid,
    copy_settings,
    has_ended,
    is_suspended,
)
from rewarm._values.text import count, format_enum, shorten
from rewarm._values.times import seconds, timestamp
from rewarm.errors import FailedPrecondition, NotFound, RewarmError
from rewarm_server.fleet import keys
from rewarm_server.fleet.model import Reservation, Worker
from rewarm_server.fleet.state import Fleet
from rewarm_server.store.edit import Edit
from rewarm_server.thunder import enrollments
from rewarm_server.v1.records_pb2 import (
    INTENT_KIND_MOVE,
    INTENT_KIND_REBOOT,
    HandoverFailure,
    IntentKind,
    PreviousLaunch,
    SandboxRecord,
)

MAX_PREVIOUS_LAUNCHES = 8
# A stop is kept this long. A worker that is away for longer is assumed to be gone for good.
STOP_TTL = 90 * 86_400


def get(fleet: Fleet, sandbox_id: str) -> pb.Sandbox | None:
    return to_api(fleet, fleet.sandboxes.get(sandbox_id))


def find(fleet: Fleet, sandbox_id: str, uid: str = "") -> pb.Sandbox:
    """Return the sandbox. Raise if it is unknown, or if `uid` is set and is not its own."""
    if sandbox := get(fleet, sandbox_id):
        check_uid(sandbox, uid)
        return sandbox
    raise not_found_error(sandbox_id)


def find_record(fleet: Fleet, sandbox_id: str, uid: str = "") -> SandboxRecord:
    """Return the record of the sandbox that `find` returns."""
    find(fleet, sandbox_id, uid)
    return fleet.sandboxes.get(sandbox_id) or SandboxRecord()


def not_found_error(sandbox_id: str) -> NotFound:
    return NotFound("SANDBOX_NOT_FOUND", f'sandbox "{sandbox_id}" is unknown')


def no_reboots_error(worker: Worker) -> FailedPrecondition:
    if worker.sandbox_class == "microvm":
        return FailedPrecondition("REBOOT_NOT_ALLOWED", "a microVM cannot reboot with its files")
    message = f'worker "{worker.id}" does not reboot sandboxes; upgrade rewarm-worker'
    return FailedPrecondition("WORKER_TOO_OLD", message)


def not_running_error(sandbox: pb.Sandbox) -> FailedPrecondition:
    state = format_enum(pb.SandboxState, sandbox.state)
    why = f": {sandbox.state_reason}" if sandbox.state_reason else ""
    message = f'sandbox "{sandbox.sandbox_id}" is not running, but {state}{why}'
    return FailedPrecondition("SANDBOX_NOT_RUNNING", message)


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
    # The log of a launch that has handed over goes on in the next one.
    if has_handed_over(launch) or is_same_sandbox(launch, record.sandbox):
        return False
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


def is_unstarted_target(launch: pb.Sandbox) -> bool:
    """Return whether the launch belongs to a resume or a move, and has not started."""
    return bool(launch.resumed_snapshot_id) and not has_run(launch)


def has_handed_over(launch: pb.Sandbox) -> bool:
    """Return whether the launch has ended by a suspend or a move."""
    return launch.state == pb.SANDBOX_STATE_CHECKPOINTED and launch.HasField("handover")


def uid_of(launch: pb.Sandbox) -> str:
    # Release 0.1 stored no uid, and each of its sandboxes had one launch.
    return launch.uid or launch.launch_id


def is_same_sandbox(one: pb.Sandbox, other: pb.Sandbox) -> bool:
    return uid_of(one) == uid_of(other)


def is_same_launch(one: pb.Sandbox, other: pb.Sandbox) -> bool:
    return (one.worker_id, one.launch_id) == (other.worker_id, other.launch_id)


def is_later(one: pb.Sandbox, other: pb.Sandbox) -> bool:
    return seconds(one.create_time) > seconds(other.create_time)


def has_hit_thunder_outage(fleet: Fleet, launch: pb.Sandbox, error: RewarmError) -> bool:
    """Return whether a launch failed because Thunder mints no tokens, as it would on any worker."""
    inventory = fleet.thunder.inventory
    is_down = inventory is not None and inventory.mint_failure_time > seconds(launch.create_time)
    return is_down and error.reason == "GPU_SETUP_FAILED"


def pool_of(fleet: Fleet, launch: pb.Sandbox) -> str:
    worker = fleet.workers.get(launch.worker_id)
    return worker.pool if worker else ""


def keep_assigned_fields(reported: pb.Sandbox, recorded: pb.Sandbox) -> None:
    """Copy the fields that the server assigns, unless the worker has had a later update."""
    reported.uid, reported.generation = recorded.uid, recorded.generation
    # A worker of release 0.1 keeps neither the pool nor the labels.
    if recorded.constraints.pool:
        reported.constraints.pool = recorded.constraints.pool
    if recorded.constraints.labels:
        reported.constraints.labels.update(recorded.constraints.labels)
    if recorded.resources.gpu_virtualized:
        # These entitle the launch to an enrollment, so its worker must not raise them.
        reported.resources.CopyFrom(recorded.resources)
    if seconds(recorded.update_time) > seconds(reported.update_time):
        copy_settings(recorded, reported)
    elif recorded.metadata and not reported.HasField("update_time"):
        # A worker of release 0.1 does not report metadata.
        reported.metadata.clear()
        reported.metadata.update(recorded.metadata)


def to_api(fleet: Fleet, record: SandboxRecord | None) -> pb.Sandbox | None:
    """Return the sandbox as the API shows it, or None if the record does not say where it is."""
    if record is None or not record.sandbox.worker_id or has_handed_over(record.sandbox):
        return None
    is_resuming = is_suspended(record.sandbox) and record.intent.HasField("target")
    sandbox = copy(record.intent.target if is_resuming else record.sandbox)
    sandbox.uid, sandbox.generation = uid_of(sandbox), sandbox.generation or 1
    if record.HasField("failure") and not has_ended(sandbox):
        sandbox.warnings.append(describe_failure(record.failure))
    if is_suspended(sandbox):
        sandbox.worker_id, sandbox.last_snapshot_id = "", sandbox.handover.snapshot_id
    elif sandbox.state == pb.SANDBOX_STATE_STOPPED:
        stops = sandbox.lifecycle.on_timeout != pb.TIMEOUT_ACTION_SUSPEND
        if stops and 0 < seconds(sandbox.timeout_time) <= record.stop_time:
            sandbox.state_reason = "its timeout passed"
    elif not (has_ended(sandbox) or is_resuming):
        _describe_launch(fleet, record, sandbox)
    return sandbox


def describe_failure(failure: HandoverFailure) -> str:
    error = Status.FromString(failure.error).message
    return shorten(f"its {format_enum(IntentKind, failure.kind)} failed: {error}", 1024)


def _describe_launch(fleet: Fleet, record: SandboxRecord, sandbox: pb.Sandbox) -> None:
    """Correct the last reported status of a launch that has not ended."""
    if not is_live(fleet, sandbox):
        sandbox.state = pb.SANDBOX_STATE_LOST
        sandbox.state_reason = f'worker "{sandbox.worker_id}" is gone, or does not report it'
        if is_stopped(record, sandbox):
            sandbox.state_reason += "; if it still runs, it is stopped when that worker returns"
        return
    if is_stopped(record, sandbox):
        sandbox.state = pb.SANDBOX_STATE_STOPPING
    elif sandbox.state == pb.SANDBOX_STATE_CHECKPOINTING and not sandbox.state_reason:
        if record.intent.kind == INTENT_KIND_MOVE:
            sandbox.state_reason = f'it is moving to worker "{record.intent.target.worker_id}"'
        elif record.intent.kind == INTENT_KIND_REBOOT:
            sandbox.state_reason = f'it is rebooting on worker "{record.intent.target.worker_id}"'
        elif sandbox.HasField("handover") and not sandbox.handover.is_suspend:
            sandbox.state_reason = "it stays frozen until no other launch can be running it"
    if (worker := fleet.workers.get(sandbox.worker_id)) and worker.lost_time:
        sandbox.warnings.append("its worker is LOST, so this status may be out of date")
    client = fleet.thunder.client_of(sandbox.sandbox_id, sandbox.worker_id)
    if client and client.enrollment.problem:
        sandbox.warnings.append(client.enrollment.problem)


def is_live(fleet: Fleet, launch: pb.Sandbox) -> bool:
    """Return whether the launch uses capacity: its worker reports it, or it has a reservation."""
    return not (has_ended(launch) or is_suspended(launch)) and bool(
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
    record = record or SandboxRecord()
    launches = record.sandbox, record.intent.target
    return max(now, max(record.stop_time, *(seconds(it.create_time) for it in launches)) + 0.001)


def placeholder(sandbox_id: str, now: float) -> SandboxRecord:
    """Return a placeholder record, to store the stop of an id that has no known launch."""
    ended = pb.Sandbox(
        sandbox_id=sandbox_id, state=pb.SANDBOX_STATE_STOPPED, end_time=timestamp(now)
    )
    return SandboxRecord(sandbox=ended)


def put(edit: Edit, record: SandboxRecord) -> Edit:
    key = keys.SANDBOXES + record.sandbox.sandbox_id
    return edit.put(key, record).lease(
        key, None if is_suspended(record.sandbox) else RETENTION_SECONDS
    )


def free_target(edit: Edit, fleet: Fleet, record: SandboxRecord) -> Edit:
    """Free the capacity that is reserved for the sandbox's next launch, if any."""
    if reservation_of(fleet, record.intent.target):
        edit.delete(keys.RESERVATIONS + record.sandbox.sandbox_id)
        enrollments.end_client(
            edit, fleet, record.intent.target.worker_id, record.sandbox.sandbox_id
        )
    return edit


def expire(fleet: Fleet, record: SandboxRecord) -> Edit:
    key = keys.SANDBOXES + record.sandbox.sandbox_id
    if is_suspended(record.sandbox):
        return Edit().lease(key, None)
    is_kept = is_live(fleet, record.sandbox) or record.needs_check
    return Edit().lease(key, RETENTION_SECONDS) if is_kept else Edit().delete(key)
