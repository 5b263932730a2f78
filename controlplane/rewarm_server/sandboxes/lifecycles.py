"""Decides what UpdateSandbox changes, and when the server stops, suspends or moves a sandbox."""

from copy import copy

from google.protobuf.field_mask_pb2 import FieldMask

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._values.sandboxes import has_ended, is_suspended
from rewarm._values.times import seconds, timestamp
from rewarm.errors import FailedPrecondition, InvalidArgument
from rewarm_server.fleet.state import Fleet
from rewarm_server.sandboxes import records
from rewarm_server.store.edit import Edit
from rewarm_server.thunder import meters
from rewarm_server.v1 import records_pb2 as stored
from rewarm_server.v1.records_pb2 import SandboxRecord

# Each attempt can pause the sandbox, so the wait doubles after every failure.
_FIRST_BACKOFF, _LONGEST_BACKOFF = 2, 300
# An attempt to reboot a suspended sandbox resumes it, which its owner does not expect.
_LONGEST_SUSPENDED_BACKOFF = 6 * 3600
# After a possible rollback, a timeout waits this long for a worker that can confirm it.
_CONFIRMATION_SECONDS = 86_400
# A sandbox that was resumed for a reboot is suspended again if none has begun within this time.
_REBOOT_SECONDS = 60


def set_lifecycle(sandbox: pb.Sandbox, lifecycle: pb.Lifecycle, now: float) -> None:
    sandbox.ClearField("lifecycle")
    sandbox.ClearField("timeout_time")
    if lifecycle.ListFields():
        sandbox.lifecycle.CopyFrom(lifecycle)
    if lifecycle.HasField("timeout"):
        sandbox.timeout_time.CopyFrom(timestamp(now + seconds(lifecycle.timeout)))


def can_suspend(lifecycle: pb.Lifecycle) -> bool:
    return lifecycle.HasField("idle_timeout") or lifecycle.on_timeout == pb.TIMEOUT_ACTION_SUSPEND


def update(fleet: Fleet, request: pb.UpdateSandboxRequest, now: float) -> Edit:
    record = records.find_record(fleet, request.sandbox_id, request.sandbox_uid)
    launch = record.sandbox
    _check_update(fleet, record, request)
    if request.lifecycle_fields:
        _merge_lifecycle(launch, request, now)
    elif request.HasField("lifecycle"):
        set_lifecycle(launch, request.lifecycle, now)
    if request.metadata or request.clear_metadata:
        launch.metadata.clear()
        launch.metadata.update(request.metadata)
    if request.HasField("egress"):
        launch.egress.CopyFrom(request.egress)
    launch.update_time.CopyFrom(timestamp(max(now, seconds(launch.update_time) + 0.001)))
    record.needs_sync = True
    return records.put(meters.set_metadata(Edit(), fleet, record, now), record)


def must_stop(record: SandboxRecord, now: float) -> bool:
    launch = record.sandbox
    return _has_timed_out(record, now) and launch.lifecycle.on_timeout != pb.TIMEOUT_ACTION_SUSPEND


def must_sync(record: SandboxRecord) -> bool:
    return record.needs_sync and not has_ended(record.sandbox)


def needs_confirmation(launch: pb.Sandbox, loss_time: float, now: float) -> bool:
    """Return whether an update that extended the timeout may have been lost at `loss_time`."""
    written = max(seconds(launch.create_time), seconds(launch.update_time))
    return written < loss_time and now < loss_time + _CONFIRMATION_SECONDS


def why_leave(fleet: Fleet, record: SandboxRecord, now: float) -> stored.IntentCause.ValueType:
    """Return why the sandbox should be suspended or moved now, or UNSPECIFIED."""
    launch = record.sandbox
    is_running = launch.state == pb.SANDBOX_STATE_RUNNING and records.is_live(fleet, launch)
    if not is_running or records.is_stopped(record, launch) or record.HasField("intent"):
        return stored.INTENT_CAUSE_UNSPECIFIED
    if launch.leave_reason == pb.LEAVE_REASON_TERMINATING:
        # The worker has little time left, so the wait does not grow.
        is_due = now >= record.failure.time + _FIRST_BACKOFF
        # Wait while it has a connection to a GPU node: the move would fail, and is tried only once.
        is_due = is_due and not launch.constraints.gpu_connection
        return stored.INTENT_CAUSE_TERMINATION if is_due else stored.INTENT_CAUSE_UNSPECIFIED
    # A timeout kills execs, so its suspend can succeed where another handover has just failed.
    is_waiting = is_backing_off(record, now)
    has_just_failed = is_waiting and record.failure.time >= seconds(launch.timeout_time)
    if _has_timed_out(record, now) and not has_just_failed:
        return stored.INTENT_CAUSE_TIMEOUT
    if is_waiting:
        return stored.INTENT_CAUSE_UNSPECIFIED
    if record.suspends_again and not _awaits_reboot(record, now):
        return stored.INTENT_CAUSE_RETIREMENT
    is_idle = launch.leave_reason == pb.LEAVE_REASON_IDLE and not record.needs_sync
    return stored.INTENT_CAUSE_IDLE if is_idle else stored.INTENT_CAUSE_UNSPECIFIED


def is_backing_off(record: SandboxRecord, now: float) -> bool:
    """Return whether it is too early to retry a failed handover that the server began."""
    failure = record.failure
    return failure.kind != stored.INTENT_KIND_REBOOT and _is_recent(failure, _LONGEST_BACKOFF, now)


def is_reboot_backing_off(record: SandboxRecord, now: float) -> bool:
    if record.suspends_again:
        return not _awaits_reboot(record, now)
    longest = _LONGEST_SUSPENDED_BACKOFF if is_suspended(record.sandbox) else _LONGEST_BACKOFF
    return _is_recent(record.failure, longest, now)


def _awaits_reboot(record: SandboxRecord, now: float) -> bool:
    """Return whether a sandbox that was resumed for a reboot is still waiting for it."""
    launch, created = record.sandbox, seconds(record.sandbox.create_time)
    has_been_tried = launch.start == pb.START_KIND_FILES or record.failure.time > created
    return not has_been_tried and now < created + _REBOOT_SECONDS


def _is_recent(failure: stored.HandoverFailure, longest: float, now: float) -> bool:
    backoff = min(_FIRST_BACKOFF << min(max(failure.count - 1, 0), 16), longest)
    return bool(failure.cause) and now < failure.time + backoff


def _merge_lifecycle(launch: pb.Sandbox, request: pb.UpdateSandboxRequest, now: float) -> None:
    """Replace the named fields of the lifecycle, and keep a running timeout that is not named."""
    merged, timeout_time = copy(launch.lifecycle), copy(launch.timeout_time)
    mask = FieldMask(paths=request.lifecycle_fields)
    mask.MergeMessage(request.lifecycle, merged, replace_message_field=True)
    if merged.on_timeout == pb.TIMEOUT_ACTION_SUSPEND and not merged.HasField("timeout"):
        raise InvalidArgument.of([("lifecycle.timeout", "is required with on_timeout")])
    set_lifecycle(launch, merged, now)
    if "timeout" not in mask.paths and seconds(timeout_time) > now:
        launch.timeout_time.CopyFrom(timeout_time)


def _has_timed_out(record: SandboxRecord, now: float) -> bool:
    launch = record.sandbox
    is_over = has_ended(launch) or records.is_stopped(record, launch)
    return not is_over and 0 < seconds(launch.timeout_time) <= now


def _check_update(fleet: Fleet, record: SandboxRecord, request: pb.UpdateSandboxRequest) -> None:
    launch, worker = record.sandbox, fleet.workers.get(record.sandbox.worker_id)
    shown = records.find(fleet, launch.sandbox_id)
    if has_ended(shown) or shown.state == pb.SANDBOX_STATE_STOPPING:
        raise records.not_running_error(shown)
    if worker and not is_suspended(launch) and protocol.HANDOVERS not in worker.capabilities:
        message = f'worker "{worker.id}" does not update sandboxes; upgrade rewarm-worker'
        raise FailedPrecondition("WORKER_TOO_OLD", message)
    # A suspended sandbox can resume on a newer worker, but no worker reboots a microVM.
    is_microvm = worker is not None and worker.sandbox_class == "microvm"
    needs_reboots = request.lifecycle.allow_reboot and (is_microvm or not is_suspended(launch))
    if worker and needs_reboots and protocol.REBOOTS not in worker.capabilities:
        raise records.no_reboots_error(worker)
    if request.egress.allow and not launch.constraints.has_network:
        raise InvalidArgument.of(
            [("egress.allow", "cannot give a network to a sandbox without one")]
        )
    if (why := launch.constraints.no_checkpoint_reason) and can_suspend(request.lifecycle):
        raise InvalidArgument.of([("lifecycle", f"cannot suspend this sandbox: {why}")])
