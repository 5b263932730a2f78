"""Stops a sandbox: records the stop, then calls the worker. The leader retries failed calls."""

import contextlib

from rewarm import v1 as pb
from rewarm._host import v1 as calls
from rewarm._system import tasks
from rewarm._values.sandboxes import DEFAULT_GRACE_SECONDS, is_suspended
from rewarm._values.times import seconds
from rewarm.errors import NotFound, RewarmError, Unavailable
from rewarm_server.fleet import keys
from rewarm_server.fleet.state import Fleet
from rewarm_server.operations import suspended
from rewarm_server.operations.context import Namespace
from rewarm_server.sandboxes import events, launch_plan, lifecycles, ownership, records
from rewarm_server.store.edit import Edit
from rewarm_server.store.mirror import Mirror
from rewarm_server.v1.records_pb2 import SandboxRecord, StopRecord
from rewarm_server.worker_clients import WorkerClient, WorkerUnreachable

# A superseded launch's checkpoint is retried only this long, since both launches run meanwhile.
_CHECKPOINT_RETRY_SECONDS = 60
_DISCARD_SECONDS, _INSPECT_SECONDS = 10, 10
_TRANSIENT_FAILURES = {
    "CHECKPOINT_FAILED",
    "EXEC_RUNNING",
    "SANDBOX_NOT_RUNNING",
    "SNAPSHOT_EXISTS",
    "UPLOAD_ABANDONED",
    "SNAPSHOT_UNREACHABLE",
}


async def stop_sandbox(
    namespace: Namespace, sandbox_id: str, grace: float, uid: str = ""
) -> pb.Sandbox | None:
    """Stop a sandbox and return its resulting status.

    Return None if the id is unknown, or if `uid` is set and the id's sandbox has another.
    """
    mirror = namespace.mirror

    def is_other(record: SandboxRecord | None) -> bool:
        # The record counts even while the API hides it, as during the check of a suspend.
        launch = (record or SandboxRecord()).sandbox
        return bool(launch.worker_id) and uid not in ("", records.uid_of(launch))

    def request_stop(fleet: Fleet) -> tuple[Edit, list[StopRecord]]:
        if is_other(fleet.sandboxes.get(sandbox_id)):
            return Edit(keys.SANDBOXES + sandbox_id), []
        return ownership.request_stop(fleet, sandbox_id, grace, mirror.now())

    ended = None
    for stop in await mirror.transact(request_stop):
        # The call does not wait for a LOST sandbox. The leader stops it if its worker returns.
        if records.is_live(mirror.view, stop.sandbox):
            try:
                ended = await end_launch(namespace, stop) or ended
            except WorkerUnreachable as error:
                retried = "The stop is recorded, and will be retried when the worker is back"
                raise Unavailable(error.reason, f"{error} {retried}") from None
    record = mirror.view.sandboxes.get(sandbox_id)
    if record and (saved := mirror.view.discards.get(record.sandbox.handover.snapshot_id)):
        # The leader retries this. Until then, only the store knows that the sandbox is stopped.
        with contextlib.suppress(RewarmError):
            await tasks.finishes_within(_DISCARD_SECONDS, suspended.discard(namespace, saved))
    if ended and not (ended.HasField("handover") or records.is_unstarted_target(ended)):
        record = SandboxRecord(sandbox=ended)
    return None if is_other(record) else records.to_api(mirror.view, record)


async def stop_timed_out(namespace: Namespace, launch: pb.Sandbox, *, confirm: bool) -> None:
    """Stop a sandbox, unless an update has extended its timeout meanwhile.

    With `confirm`, first ask its worker or its snapshot store for the timeout, since a rollback of
    the store may have lost an extension.
    """
    mirror, sandbox_id = namespace.mirror, launch.sandbox_id
    if confirm and is_suspended(launch):
        await suspended.reindex(namespace, launch)
    elif confirm:
        await _check_is_current(namespace, launch)

    def decide(fleet: Fleet) -> tuple[Edit, list[StopRecord]]:
        record, now = fleet.sandboxes.get(sandbox_id), mirror.now()
        if not (record and lifecycles.must_stop(record, now)):
            return Edit(), []
        edit, stops = ownership.request_stop(fleet, sandbox_id, DEFAULT_GRACE_SECONDS, now)
        events.record_timed_out(edit, fleet, record.sandbox, now)
        return edit, stops

    for stop in await mirror.transact(decide):
        await end_launch(namespace, stop)


async def end_launch(namespace: Namespace, stop: StopRecord) -> pb.Sandbox | None:
    """Execute a recorded stop. Return the ended launch, or None if its worker never had it."""
    launch, mirror = stop.sandbox, namespace.mirror
    ended = None
    async with namespace.worker_clients.connect(mirror.view.worker(launch.worker_id)) as client:
        if stop.is_superseded and not launch.HasField("handover"):
            await _checkpoint_superseded(mirror, client, stop)
        request = calls.StopRequest(launch_id=launch.launch_id, grace_seconds=stop.grace_seconds)
        try:
            ended = (await client.call(request, calls.StopResponse)).sandbox
            ended.worker_id = launch.worker_id
            records.keep_assigned_fields(ended, launch)
        except NotFound:
            pass  # The worker will refuse the launch if it still arrives.

    def confirm(fleet: Fleet) -> Edit:
        reason, now = "it was stopped before it started", mirror.now()
        edit = Edit() if ended else launch_plan.abandon(fleet, launch, reason, now)
        return ownership.confirm_end(edit, fleet, ended or launch, now)

    await mirror.write(confirm)
    return ended


async def _check_is_current(namespace: Namespace, launch: pb.Sandbox) -> None:
    """Raise if the worker knows of an update or a handover that the record lacks."""
    async with namespace.worker_clients.for_sandbox(namespace.mirror.view, launch) as client:
        request = calls.InspectRequest(launch_id=launch.launch_id)
        status = (await client.call(request, calls.InspectResponse, _INSPECT_SECONDS)).sandbox
    if status.HasField("handover") or seconds(status.update_time) > seconds(launch.update_time):
        raise Unavailable("CONTENTION", "the sandbox's worker has yet to report a change")


async def _checkpoint_superseded(
    mirror: Mirror[Fleet], client: WorkerClient, stop: StopRecord
) -> None:
    """Checkpoint a superseded launch. Raise if that fails and is worth another try."""
    launch = stop.sandbox
    # An interrupted attempt may have left a snapshot, so the id changes after each failure.
    suffix = f"{launch.launch_id[:16]}-{stop.failure_count + 1}"
    request = pb.CheckpointSandboxRequest(
        sandbox_id=launch.sandbox_id, snapshot_id=f"{launch.sandbox_id[:200]}.superseded.{suffix}"
    )
    try:
        checkpoint = calls.CheckpointRequest(launch_id=launch.launch_id, request=request)
        await client.call(checkpoint, calls.CheckpointResponse)
    except NotFound:
        return
    except WorkerUnreachable:
        raise
    except RewarmError as error:
        reason = str(error)
        failing_for = await mirror.transact(
            lambda fleet: ownership.record_failed_checkpoint(fleet, launch, reason, mirror.now())
        )
        if error.reason in _TRANSIENT_FAILURES and failing_for < _CHECKPOINT_RETRY_SECONDS:
            raise
