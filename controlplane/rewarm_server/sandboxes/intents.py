"""Decides each step of a suspend, a resume, a move or a reboot.

    suspend   freeze the launch; its worker then ends it
    resume    place a target; launch it
    move      place a target; freeze the launch; launch the target; end the frozen launch
    reboot    as a move, but the target has another runtime, and may be on the same worker

The record's intent says which is under way, and the step follows from the record alone. So any
replica can take it, and several can at once. Dropping an intent is always safe: a frozen launch
without one is thawed, and the claim on its snapshot keeps that from racing with a target.
"""

import enum
from copy import copy

from google.rpc.status_pb2 import Status

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._rpc import statuses
from rewarm._values.sandboxes import has_ended, is_suspended
from rewarm._values.text import format_enum, shorten
from rewarm._values.times import seconds, timestamp
from rewarm.errors import FailedPrecondition, ResourceExhausted, RewarmError
from rewarm_server.fleet import keys
from rewarm_server.fleet.model import SnapshotFiles
from rewarm_server.fleet.state import Fleet
from rewarm_server.sandboxes import events, records, suspensions
from rewarm_server.scheduling import reservations
from rewarm_server.scheduling.reservations import ReserveSpec
from rewarm_server.snapshots.entries import RestoreRequirements
from rewarm_server.store.edit import Edit
from rewarm_server.v1 import records_pb2 as stored
from rewarm_server.v1.records_pb2 import HandoverFailure, Intent, SandboxRecord

SUSPEND, RESUME, MOVE, REBOOT = (
    stored.INTENT_KIND_SUSPEND,
    stored.INTENT_KIND_RESUME,
    stored.INTENT_KIND_MOVE,
    stored.INTENT_KIND_REBOOT,
)
# A restore that fails on this many workers is assumed to fail on all.
MAX_TARGETS = 3
# Callers that wait for capacity keep retrying, so a refusal is recorded at most this often.
_REFUSAL_SECONDS = 30
_FAILS_EVERYWHERE = {"SNAPSHOT_CLAIMED", "SNAPSHOT_SPENT", "REBOOT_FAILED"}


class Step(enum.Enum):
    CHECK = enum.auto()
    """Ask the snapshot store whether the sandbox is still suspended."""
    PLACE = enum.auto()
    FREEZE = enum.auto()
    LAUNCH = enum.auto()
    THAW = enum.auto()
    ABANDON = enum.auto()
    """The launch has ended, or its worker is gone."""


def next_step(fleet: Fleet, record: SandboxRecord) -> Step | None:
    """Return what to do next, or None if the sandbox is at rest: running, suspended or ended."""
    launch, intent, has_intent = record.sandbox, record.intent, record.HasField("intent")
    is_frozen = launch.HasField("handover") and not (has_ended(launch) or is_suspended(launch))
    if record.needs_check:
        return Step.CHECK
    if records.is_stopped(record, launch) or not (has_intent or is_frozen):
        return None
    if not (is_suspended(launch) or records.is_live(fleet, launch)):
        return Step.ABANDON
    if not has_intent:
        return Step.THAW
    if intent.kind != SUSPEND and not intent.HasField("target"):
        return Step.PLACE
    is_saved = launch.handover.snapshot_id == intent.snapshot_id
    return Step.LAUNCH if is_saved and intent.kind != SUSPEND else Step.FREEZE


def progress(record: SandboxRecord) -> tuple[object, ...]:
    """Return the parts of a record that a handover's step depends on."""
    launch = record.sandbox
    is_at_rest = is_suspended(launch), has_ended(launch), record.needs_check
    return launch.launch_id, launch.handover, record.intent, record.stop_time, *is_at_rest


def why_not_suspendable(fleet: Fleet, launch: pb.Sandbox) -> FailedPrecondition | None:
    worker = fleet.workers.get(launch.worker_id)
    if worker and protocol.HANDOVERS not in worker.capabilities:
        message = (
            f'worker "{worker.id}" neither suspends nor moves sandboxes; upgrade rewarm-worker'
        )
        return FailedPrecondition("WORKER_TOO_OLD", message)
    if why := launch.constraints.no_checkpoint_reason:
        return FailedPrecondition("SANDBOX_TAKES_NO_SNAPSHOTS", why)
    return None


def why_not_movable(fleet: Fleet, launch: pb.Sandbox) -> FailedPrecondition | None:
    why = launch.constraints.pinned_reason
    pinned = FailedPrecondition("SANDBOX_PINNED", f"the sandbox cannot leave its worker: {why}")
    error = why_not_suspendable(fleet, launch) or (pinned if why else None)
    return error or _why_no_new_client(fleet, launch)


def _why_no_new_client(fleet: Fleet, launch: pb.Sandbox) -> FailedPrecondition | None:
    """Return an error during a known outage of Thunder, since a move revokes the client."""
    inventory = fleet.thunder.inventory
    if not (inventory and launch.resources.gpu_virtualized):
        return None
    cause = "Thunder mints no tokens" if inventory.mint_failure_time else inventory.list_error
    message = f"a move would revoke its virtual GPUs, and it could get no others: {cause}"
    return FailedPrecondition("GPU_SETUP_FAILED", message) if cause else None


def why_not_rebootable(fleet: Fleet, launch: pb.Sandbox) -> FailedPrecondition | None:
    worker = None if is_suspended(launch) else fleet.workers.get(launch.worker_id)
    if worker and protocol.REBOOTS not in worker.capabilities:
        return records.no_reboots_error(worker)
    if not launch.constraints.has_init:
        return FailedPrecondition("SANDBOX_HAS_NO_INIT", "it has no init to export its files")
    if not launch.lifecycle.allow_reboot:
        return FailedPrecondition("REBOOT_NOT_ALLOWED", "it does not have allow_reboot")
    return why_not_suspendable(fleet, launch) if worker else None


def running_requirements(fleet: Fleet, launch: pb.Sandbox) -> RestoreRequirements:
    """Return what a worker would need to restore a snapshot of this launch."""
    worker = fleet.worker(launch.worker_id)
    if (stamp := fleet.report(worker.id).runtimes.get(launch.runtime_id)) is None:
        message = f"no worker has the sandbox's runtime {launch.runtime_id}"
        raise FailedPrecondition("RUNTIME_UNKNOWN", message)
    files = SnapshotFiles(
        worker.snapshot_store,
        worker.snapshot_store_id,
        max(worker.snapshot_formats, default=1),
        tuple(launch.constraints.mount_roots),
    )
    if launch.constraints.pinned_reason:
        files = files._replace(store="", store_id=worker.local_store_id)
        return RestoreRequirements(stamp, (worker.id,), True, files)
    return RestoreRequirements(stamp, files=files)


def reserve_spec(
    launch: pb.Sandbox, intent: Intent, requirements: RestoreRequirements, excluded: list[str]
) -> ReserveSpec:
    """Describe the sandbox's next launch. The plan's forecast uses this too."""
    request = pb.ReserveRequest(
        sandbox_id=launch.sandbox_id,
        snapshot_id=intent.snapshot_id,
        resources=launch.resources,
        pool=launch.constraints.pool,
        labels=launch.constraints.labels,
        exclude_worker_ids=excluded,
        worker_id=intent.worker_id,
    )
    # A worker that does not know allow_reboot could not even store it. A microVM's ignores it.
    is_microvm = requirements.stamp.runtime.sandbox_class == "microvm"
    needs_reboots = launch.lifecycle.allow_reboot and not is_microvm
    capabilities = [protocol.HANDOVERS, *[protocol.REBOOTS] * needs_reboots]
    spec = ReserveSpec(request, requirements, True, capabilities, is_handover=True)
    if intent.kind != REBOOT:
        return spec
    return spec._replace(rebooted_worker_id=launch.worker_id)


def begin_suspend(fleet: Fleet, record: SandboxRecord, now: float) -> Edit:
    """Store a suspend's intent. Raise a refusal, or record it if the server began the suspend."""
    error: RewarmError | None = why_not_suspendable(fleet, record.sandbox)
    if fleet.sandboxes.suspended_count >= suspensions.MAX_SUSPENDED:
        message = f"the namespace has {suspensions.MAX_SUSPENDED:,} suspended sandboxes; stop some"
        error = error or ResourceExhausted("TOO_MANY_SUSPENDED", message)
    if error is None:
        return records.put(Edit(), record)
    if record.intent.cause:
        return fail(fleet, record, error, now)
    raise error


def place_target(
    fleet: Fleet,
    record: SandboxRecord,
    requirements: RestoreRequirements,
    now: float,
    tie_breaker: float,
    prefer: str,
) -> Edit:
    """Reserve a worker for the next launch, and enter that launch in the record's intent."""
    launch, intent = record.sandbox, record.intent
    # A worker that lists the sandbox has its frozen launch, or one that has yet to be cleaned up.
    listing = set(fleet.reporters.get(launch.sandbox_id, ()))
    if intent.kind == REBOOT and not is_suspended(launch):
        listing.discard(launch.worker_id)
        prefer = prefer or launch.worker_id
    excluded = [*intent.failed_worker_ids, *listing]
    now, spec = records.next_time(record, now), reserve_spec(launch, intent, requirements, excluded)
    edit, reservation = reservations.reserve(fleet, spec, now, tie_breaker, prefer)
    target = _next_launch(launch, intent, reservation.worker_id, now)
    target.runtime_id = reservation.sandbox_runtime.runtime.id
    target.launch_id = fleet.launch_ids.sign(target)
    intent.target.CopyFrom(target)
    intent.target_runtime_id = reservation.runtime_id
    return records.put(edit, record)


def drop_target(fleet: Fleet, record: SandboxRecord, error: RewarmError, now: float) -> Edit:
    """Give up on the target. Keep the intent if another worker is worth a try."""
    intent, worker_id = record.intent, record.intent.target.worker_id
    error = statuses.with_message(error, f'on worker "{worker_id}": {error}')
    is_last = intent.worker_id or len(intent.failed_worker_ids) + 1 == MAX_TARGETS
    is_outage = records.has_hit_thunder_outage(fleet, intent.target, error)
    if is_last or is_outage or error.reason in _FAILS_EVERYWHERE:
        return fail(fleet, record, error, now)
    edit = records.free_target(Edit(), fleet, record)
    intent.failed_worker_ids.append(worker_id)
    intent.last_error = _encode(error)
    intent.ClearField("target")
    return records.put(edit, record)


def fail(fleet: Fleet, record: SandboxRecord, error: RewarmError, now: float) -> Edit:
    """Drop the intent, and record why it has failed."""
    launch, intent, earlier = record.sandbox, copy(record.intent), record.failure
    edit = records.free_target(Edit().essential(), fleet, record)
    record.ClearField("intent")
    if error.reason == "SNAPSHOT_SPENT" and is_suspended(launch):
        suspensions.mark_spent(record)
    elif error.reason != "SANDBOX_NOT_IDLE":
        # The backoff starts again at the timeout, so a failing evacuation does not delay it.
        is_first = earlier.time < seconds(launch.timeout_time) <= now
        failure = HandoverFailure(
            kind=intent.kind,
            cause=intent.cause,
            error=_encode(error),
            time=now,
            count=1 if is_first else earlier.count + 1,
        )
        # A waiting caller keeps retrying, so only a new kind of failure is an event.
        if (earlier.kind, decode(earlier.error).reason) != (intent.kind, error.reason):
            events.record_failure(edit, fleet, launch, failure, now)
        record.failure.CopyFrom(failure)
    return records.put(edit, record)


def refuse_resume(fleet: Fleet, record: SandboxRecord, error: RewarmError, now: float) -> Edit:
    """Record why no worker can take a suspended sandbox, unless it has a recent failure."""
    if record.failure.kind == RESUME and now < record.failure.time + _REFUSAL_SECONDS:
        return Edit(keys.SANDBOXES + record.sandbox.sandbox_id)
    record.intent.kind = RESUME
    return fail(fleet, record, error, now)


def abandon(fleet: Fleet, record: SandboxRecord, now: float) -> Edit:
    """Settle a handover whose source has ended or is gone. A frozen source becomes suspended."""
    launch = record.sandbox
    edit = Edit(keys.REPORTS + launch.worker_id)
    if launch.HasField("handover") and not has_ended(launch):
        if record.intent.snapshot_id != launch.handover.snapshot_id:
            records.free_target(edit, fleet, record)
            record.ClearField("intent")
        suspensions.mark_suspended(edit, fleet, record, "since its worker went away", now)
        # The worker may have died before it stored the record beside the snapshot.
        record.needs_sync = True
    else:
        records.free_target(edit, fleet, record)
        record.ClearField("intent")
    return records.put(edit, record)


def kind_name(kind: stored.IntentKind.ValueType) -> str:
    return format_enum(stored.IntentKind, kind)


def decode(encoded: bytes) -> RewarmError:
    return statuses.decode(Status.FromString(encoded))


def _next_launch(source: pb.Sandbox, intent: Intent, worker_id: str, now: float) -> pb.Sandbox:
    target = copy(source)
    target.state_reason = target.cold_reason = ""
    for field in ("handover", "endpoints", "warnings", "leave_reason", "is_from_standby"):
        target.ClearField(field)
    target.state = pb.SANDBOX_STATE_STARTING
    target.start = pb.START_KIND_FILES if intent.kind == REBOOT else pb.START_KIND_WARM
    target.worker_id, target.resumed_snapshot_id = worker_id, intent.snapshot_id
    target.uid = records.uid_of(source)
    target.generation = (source.generation or 1) + 1 + len(intent.failed_worker_ids)
    target.create_time.CopyFrom(timestamp(now))
    # A timeout that suspends starts again at each resume.
    restarts = is_suspended(source) and source.lifecycle.on_timeout == pb.TIMEOUT_ACTION_SUSPEND
    if restarts and (timeout := seconds(source.lifecycle.timeout)):
        target.timeout_time.CopyFrom(timestamp(now + timeout))
    return target


def _encode(error: RewarmError) -> bytes:
    brief = type(error)(error.reason, shorten(str(error), 1500))
    return statuses.encode(brief).SerializeToString()
