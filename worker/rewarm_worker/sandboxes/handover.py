"""The worker's steps in a suspend or a move, for the source launch and for the target.

The source takes a snapshot, stays paused, and records that on its disk: it is then frozen. The
sandbox continues in whichever launch claims the snapshot: the target, or the source if it is
thawed. That launch deletes the snapshot, which is then spent.
"""

import asyncio
import contextlib
import time
from copy import copy

from rewarm import v1 as pb
from rewarm._host import protocol
from rewarm._host import v1 as calls
from rewarm._host.locations import Location
from rewarm._system import tasks
from rewarm._values.sandboxes import copy_settings
from rewarm._values.text import quote, shorten
from rewarm._values.times import seconds, timestamp
from rewarm.errors import FailedPrecondition, InvalidArgument, RewarmError
from rewarm_worker.sandboxes import rootfs
from rewarm_worker.sandboxes.context import WorkerContext
from rewarm_worker.sandboxes.sandbox import Sandbox
from rewarm_worker.sandboxes.states import Event, Phase
from rewarm_worker.snapshots.handovers import HandoverSnapshot
from rewarm_worker.snapshots.object_store import ObjectStore
from rewarm_worker.system import file_ops
from rewarm_worker.system.sandbox_dir import RECORD

# The control plane holds new calls back during a handover. Those under way get this long.
_CALL_SECONDS = 5


def open_snapshot(context: WorkerContext, location: str) -> HandoverSnapshot:
    return HandoverSnapshot(context.snapshots, parse_location(location))


def parse_location(text: str) -> Location:
    if location := Location.parse(text):
        return location
    raise InvalidArgument.of([("location", "is not a snapshot's location")])


def describe_constraints(sandbox: Sandbox) -> None:
    """Fill in the status's constraints, which the control plane needs to plan a move."""
    context, status, recipe = sandbox.context, sandbox.status, sandbox.folder.record.recipe
    constraints, mounts = status.constraints, recipe.spec.mounts
    if not status.uid:
        # Release 0.1 did not keep the pool that the request named.
        constraints.pool = context.settings.pool
    if recipe.spec.HasField("egress"):
        status.egress.CopyFrom(recipe.spec.egress)
    constraints.has_network = bool(sandbox.folder.record.address)
    constraints.has_init = bool(recipe.init_command)
    constraints.mount_roots[:] = context.allowed_paths.find_roots(mount.source for mount in mounts)
    constraints.pinned_reason = constraints.no_checkpoint_reason = ""
    if writable := [mount.source for mount in mounts if not mount.read_only]:
        constraints.pinned_reason = f"it has a writable mount of {quote(writable[0])}"
    elif not context.snapshots.store_url:
        constraints.pinned_reason = "its worker has no --snapshot-store"
    try:
        sandbox.check_takes_snapshots()
    except RewarmError as error:
        # An exec's leftovers come and go, so they say nothing about a later checkpoint.
        if error.reason != "EXEC_RUNNING":
            constraints.no_checkpoint_reason = shorten(str(error), 1024)


async def hand_over(sandbox: Sandbox, request: calls.HandOverRequest) -> None:
    """Return once the launch is frozen, or for a suspend, once it has ended."""
    # The lock makes a repeated request wait for the first one.
    async with sandbox.handover_lock:
        pending = sandbox.last_handover
        if pending and pending.request.snapshot_id == request.snapshot_id:
            await sandbox.wait_checkpointed(pending)
            if sandbox.status.handover.snapshot_id != request.snapshot_id:
                raise FailedPrecondition("CHECKPOINT_FAILED", "the launch has been thawed since")
        elif sandbox.status.handover.snapshot_id != request.snapshot_id:
            await _prepare(sandbox, request)
            kind = "suspend" if request.is_suspend else "reboot" if request.is_reboot else "move"
            checkpoint = pb.CheckpointSandboxRequest(
                snapshot_id=request.snapshot_id, labels={protocol.HANDOVER_LABEL: kind}
            )
            await sandbox.checkpoint(checkpoint, request)
    if request.is_suspend:
        await sandbox.wait_for(Phase.GONE, Phase.UNKILLABLE)


async def _prepare(sandbox: Sandbox, request: calls.HandOverRequest) -> None:
    await sandbox.wait_running()
    must_leave = not (request.is_suspend or request.is_reboot)
    if (why := sandbox.status.constraints.pinned_reason) and must_leave:
        raise FailedPrecondition("SANDBOX_PINNED", f"the sandbox cannot leave its worker: {why}")
    if request.is_reboot and not sandbox.status.lifecycle.allow_reboot:
        # After a rollback, the control plane may lack the update that withdrew it.
        raise FailedPrecondition("REBOOT_NOT_ALLOWED", "the sandbox does not have allow_reboot")
    if request.only_if_idle:
        await sandbox.refresh_flows()
        sandbox.poll_idleness()
        if sandbox.status.leave_reason != pb.LEAVE_REASON_IDLE:
            raise FailedPrecondition("SANDBOX_NOT_IDLE", "the sandbox is in use again")
    calls_ended = asyncio.gather(sandbox.execs.wait_idle(), sandbox.transfers.wait_idle())
    if not await tasks.finishes_within(_CALL_SECONDS, calls_ended) and request.end_execs:
        await sandbox.check_gpus_unused()
        await sandbox.link.close("the sandbox is being suspended or moved")
        await tasks.finishes_within(_CALL_SECONDS, sandbox.execs.wait_idle())


async def freeze(sandbox: Sandbox, location: Location, *, is_suspend: bool) -> None:
    """Record that the paused launch has handed over. To run again, it must claim the snapshot."""
    folder, status = sandbox.folder, sandbox.status
    handover = pb.Handover(
        snapshot_id=location.snapshot_id,
        location=str(location),
        store_id=sandbox.context.snapshots.store_of(location).id,
        is_suspend=is_suspend,
        create_time=timestamp(time.time()),
    )
    status.handover.CopyFrom(handover)
    folder.record.spent_locations.remove(handover.location)
    try:
        folder.save()
    except OSError:
        status.ClearField("handover")
        folder.record.spent_locations.append(handover.location)
        raise
    sandbox.apply(Event.FROZEN)
    # After a loss of power, the earlier record would have this worker delete the snapshot.
    await asyncio.to_thread(file_ops.sync, folder.path / RECORD, folder.path)


async def record_suspension(sandbox: Sandbox) -> None:
    suspended = copy(sandbox.status)
    suspended.state = pb.SANDBOX_STATE_SUSPENDED
    await open_snapshot(sandbox.context, suspended.handover.location).save_suspension(suspended)


async def thaw(sandbox: Sandbox, request: calls.ThawRequest) -> None:
    """Resume a launch that is frozen in this snapshot, or end it if another has used that.

    Raise if the launch must stay frozen, as when another launch's claim is undecided.
    """
    status = sandbox.status
    async with sandbox.handover_lock:
        if status.handover.snapshot_id != request.snapshot_id:
            return
        if sandbox.state.phase is Phase.FROZEN and not status.handover.is_suspend:
            await _claim_own(sandbox, force=request.force)
        await sandbox.wait_until(
            lambda _: sandbox.is_gone or status.state == pb.SANDBOX_STATE_RUNNING
        )


async def _claim_own(sandbox: Sandbox, *, force: bool) -> None:
    handover = sandbox.status.handover
    snapshot = open_snapshot(sandbox.context, handover.location)
    if not sandbox.checkpointer.can_resume:
        # Only the snapshot is left, as when the host has restarted, so this becomes a suspend.
        await snapshot.release(sandbox.launch_id)
        handover.is_suspend = True
        sandbox.set_status(pb.SANDBOX_STATE_CHECKPOINTING)
        return
    try:
        if not force:
            # Check before claiming: if this host died, a refused claim would bar other launches.
            await snapshot.check_unclaimed(sandbox.launch_id)
        taken_at = seconds(handover.create_time)
        await snapshot.claim(sandbox.launch_id, sandbox.context.worker_id, taken_at, force=force)
    except FailedPrecondition as error:
        if error.reason != "SNAPSHOT_SPENT":
            raise
        sandbox.apply(Event.CHECKPOINTED)
        return
    if sandbox.state.phase is Phase.FROZEN:
        _note_thawed(sandbox)


def _note_thawed(sandbox: Sandbox) -> None:
    record = sandbox.folder.record
    handover = copy(record.sandbox.handover)
    record.sandbox.ClearField("handover")
    record.spent_locations.append(handover.location)
    try:
        # This save must succeed, or a restarted worker would take the running launch for frozen.
        sandbox.folder.save()
    except OSError:
        record.sandbox.handover.CopyFrom(handover)
        record.spent_locations.remove(handover.location)
        raise
    sandbox.apply(Event.THAWED)


def mark_claim_used(sandbox: Sandbox) -> None:
    """Note that the launch has started, so that the snapshot it has claimed gets deleted."""
    record = sandbox.folder.record
    if record.claimed_location:
        record.spent_locations.append(record.claimed_location)
        record.claimed_location = ""


async def release_claim(sandbox: Sandbox) -> None:
    """Let another launch use the snapshot, now that this one has ended without starting."""
    record = sandbox.folder.record
    if record.claimed_location:
        await open_snapshot(sandbox.context, record.claimed_location).release(sandbox.launch_id)
        record.claimed_location = ""


async def delete_spent(sandbox: Sandbox) -> None:
    """Delete the snapshots that this launch has resumed from, or took for a failed handover."""
    context, record = sandbox.context, sandbox.folder.record
    # The snapshot of a checkpoint that is under way is listed too, in case the worker dies.
    while record.spent_locations and sandbox.state.phase is not Phase.CHECKPOINTING:
        location = parse_location(record.spent_locations[0])
        await context.wait_reported()
        if sandbox.state.phase is Phase.RUNNING and (
            store := context.snapshots.find_store(location)
        ):
            await _hold_for_next(sandbox, store)
        await context.uploads.delete_spent(location)
        record.spent_locations.remove(str(location))
        sandbox.try_save()


async def _hold_for_next(sandbox: Sandbox, store: ObjectStore) -> None:
    """Keep the root and the base stored, or the next suspend would have to upload them again."""
    uploads, record = sandbox.context.uploads, sandbox.folder.record
    with contextlib.suppress(RewarmError, OSError):
        if record.base.id:
            await uploads.hold_base(store, record.namespace, copy(record.base), sandbox.launch_id)
        await rootfs.keep_stored(sandbox, store)
    if sandbox.is_gone:
        uploads.release_holds(sandbox.launch_id)


async def update(sandbox: Sandbox, wanted: pb.Sandbox) -> None:
    """Apply the control plane's settings, unless the launch has later ones."""
    context = sandbox.context
    async with sandbox.handover_lock:
        await sandbox.wait_running()
        status, spec = sandbox.status, sandbox.folder.record.recipe.spec
        if seconds(wanted.update_time) <= seconds(status.update_time):
            return
        if wanted.HasField("egress"):
            spec.egress.CopyFrom(wanted.egress)
            await context.network.update_rules(sandbox.folder)
        copy_settings(wanted, status)
        sandbox.poll_idleness()
        sandbox.folder.save()
        context.status_changed.set()
